"""`load` and its module: names, flags, constants, laziness, caches, bundles and edits. None of this needs a GPU."""

import copy
import json
import math
import os
import pathlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    KERNEL,
    NVRTC,
    TEMPLATE,
    define,
    load_text,
    needs,
    needs_cccl,
    needs_no_driver,
    program,
    python,
    without_compiler,
)

import cudalink
from cudalink import CompileError, InputError, Kernel, MissingFile, ProgramOptions, load, load_inline
from cudalink.cli import main
from cudalink.utils import Bundle, InMemoryProgramCache, record_bundle

WITH_HEADER = '#include "value.h"\ntemplate <int N, int V = VALUE> __global__ void k() {}\n'
PAIR = "template <class T, int N = 1> __global__ void pair(T *x) {}\nconstexpr int size = 12;\n"


def test_a_module_lists_the_kernels_that_the_preprocessor_leaves():
    pathlib.Path("more.cuh").write_text("__global__ void from_header() {}")
    ops = load_text("""#include <vector>
        #include "more.cuh"
        #define MAKE(name) __global__ void made_##name() {}
        MAKE(one)
        // __global__ void commented() {}
        #if __CUDA_ARCH__ < 500
        __global__ void ancient() {}
        #endif
        __global__ void declared();
        template <int N> __global__ void __launch_bounds__(N) special(int *) {}
        template <> __global__ void special<1>(int *) {}
        template __global__ void special<2>(int *);
        namespace a { __global__ void twice() {} namespace { static __global__ void inner() {} } }
        namespace a { __global__ void late(); }
        namespace b { __global__ void twice() {} }
        __global__ void a::late() {}
        extern "C" { __global__ void plain() {} }
        int main() { plain<<<1, 1>>>(); }""")
    names = ["from_header", "made_one", "special", "a::twice", "inner", "late", "b::twice", "plain"]
    assert dir(ops) == sorted([*names, "constant"])
    assert repr(ops) == f"<KernelModule '{os.path.abspath('ops.cu')}' with {', '.join(names)}>"
    assert [name for name in ("commented", "ancient", "declared", "main", "N") if hasattr(ops, name)] == []
    assert repr(ops.late.instance()).startswith("<Kernel a::late()")
    assert getattr(ops, "b::twice").instance() is ops["b :: twice"]
    with pytest.raises((AttributeError, InputError), match=r'2 kernels called(?s:.*)getattr\(ops, "a::twice"\)'):
        ops.twice.instance()
    with pytest.raises(AttributeError, match="no kernel called 'plian'. Its kernels are from_header, made_one"):
        ops.plian  # noqa: B018


def test_overloads_are_asked_for_by_a_cast():
    ops = load_text("__global__ void k(float *) {} __global__ void k(int *) {}")
    with pytest.raises(AttributeError, match=r"\(void \(\*\)\(float \*\)\)k"):
        ops.k  # noqa: B018
    with pytest.raises(AttributeError, match="2 kernels called"):
        load_text("template <int A> __global__ void k() {} template <class B> __global__ void k(B *) {}").k  # noqa: B018
    assert str(ops["(void (*)(float *))k"].parameters[0]) == "float*"


def test_constants():
    ops = load_text("""#define TILE (3 + 4)
        namespace n { template <int N> struct Traits { static constexpr int bytes = 4 * N; }; }
        enum class Mode : short { Slow = -3 }; struct Params { char c; double d; };
        constexpr float half = 0.5f;
        int main() {}""")
    expected = {
        "n::Traits<128>::bytes": 512, "TILE": 7, "Mode::Slow": -3, "sizeof(Params)": 16, "half": 0.5, "2 > 1": True,
        "~0ull": 2**64 - 1, "-(1ll << 62) - 1": -(2**62) - 1, "-2.0": -2.0, "1e300": 1e300,
        "__builtin_huge_val()": math.inf,
    }  # fmt: skip
    assert repr({expression: ops.constant(expression) for expression in expected}) == repr(expected)
    for wrong in ("missing", '"text"', "threadIdx.x"):
        with pytest.raises(InputError, match="is not a constant number"):
            ops.constant(wrong)


def test_a_constant_of_over_64_bits_is_refused():
    with pytest.raises(InputError, match="at most 64 bits"):
        load_text(KERNEL, options=ProgramOptions(device_int128=True)).constant("(__int128)1 << 70")


@needs_cccl
def test_instances_that_need_different_headers_are_known_to_be_of_one_file():
    k = load_text("__device__ int calls; template <class T> __global__ void k(T *) { ++calls; }").k
    k.instance(T="float")
    with pytest.warns(RuntimeWarning, match="its own copy"):
        k.instance(T="__half")


def test_flags_and_options_are_joined(monkeypatch, tmp_path):
    define("include/value.h", 5)
    pathlib.Path("a.h").write_text("#define A 1")
    flags = ["-O3", "-DONE=1", "-Iinclude", "-include", "a.h", "-std=c++14", "-Xcompiler", "-fPIC", "-arch=sm_80"]
    options = ProgramOptions(define_macro={"B": "ONE + ONE"}, std="c++17")
    ops = load_text(
        "#include <value.h>\n#include <c.h>", flags=iter(flags), options=options, headers={"c.h": "#define C 3"}
    )
    monkeypatch.chdir(tmp_path / "include")
    assert ops.constant("VALUE * 1000 + A * 100 + (B) * 10 + C") == 5123
    assert ops.constant("__cplusplus") == 201703


@needs_no_driver
@pytest.mark.parametrize(
    ("gpu", "expected"), [("", "sm_90a"), ("sm_90", "sm_90a"), ("sm_86", "sm_86"), ("sm_75", "sm_75")]
)
def test_the_flags_architectures_give_a_suffix_or_stand_in_for_the_gpu(monkeypatch, gpu, expected):
    monkeypatch.setenv("CUDALINK_ARCH", gpu)
    flags = ["-gencode=arch=compute_90a,code=sm_90a", "-gencode", "arch=compute_80,code=[sm_80,compute_80]"]
    assert repr(load_text(KERNEL, flags=flags)["store"]).endswith(f"for {expected}>")
    assert repr(load_text(KERNEL, flags=flags, options=ProgramOptions(arch=80))["store"]).endswith("for sm_80>")


def test_bad_arguments_are_refused_at_once():
    pathlib.Path("k.ptx").touch()
    pathlib.Path("k.cu").touch()
    with pytest.raises(MissingFile):
        load("missing.cu")
    with pytest.raises(InputError, match="load takes CUDA C"):
        load("k.ptx")
    with pytest.raises(InputError, match="--no-such"):
        load("k.cu", flags=["--no-such"])
    with pytest.raises(TypeError, match=r"shlex\.split"):
        load("k.cu", flags="-O3")
    with pytest.raises(TypeError, match="cache must be"):
        load("k.cu", cache=3)
    with pytest.raises(InputError, match="use load_inline"):
        load(KERNEL)
    with pytest.raises(InputError, match="is a path"):
        load_inline("k.cu")


@needs_cccl
def test_load_inline_implies_pytorchs_headers_and_keeps_the_line_numbers():
    text = "__global__ void k(at::BFloat16 *x, int64_t n) {}\nvoid f(torch::Tensor t) { k<<<1, 1>>>(nullptr, 0); }\n"
    assert str(load_inline(text, flags=["-arch=sm_80"], cache=False)["k"].parameters[0]) == "c10::BFloat16*"
    broken = load_inline("\n__global__ void k() { oops; }", options=ProgramOptions(arch=80, name="a.cu"), cache=False)
    with pytest.raises(CompileError, match=r"a\.cu\(2\)"):
        broken.k.instance()


@pytest.mark.posix
def test_loading_and_asking_to_tune_neither_compile_nor_start_the_driver(two_gpus):
    pathlib.Path("ops.cu").write_text("#include <vector>\n#if 1\n#endif\n" + TEMPLATE)
    script = """
        from cudalink.toolchain import driver
        driver.has_started = lambda: False
        driver.call = lambda *arguments: print("the driver was called")
        load("ops.cu", flags=["-arch=all"]).fill.tune(N=[1, 2])
        print("libnvrtc" in open("/proc/self/maps").read())
    """
    assert python(script, **two_gpus(13, 0)) == "False"


@needs_no_driver
def test_a_module_can_be_listed_with_no_architecture():
    ops = load_text(TEMPLATE, flags=[])
    assert repr(ops).endswith("with fill>")
    assert repr(ops.fill) == "<ModuleKernel template <int N> fill(int* out)>"
    with pytest.raises(InputError, match="no GPU to take the architecture from"):
        ops.fill.instance(N=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#error stop", "stop"),
        ('#include "kernels.cuh"', "kernels.cuh"),
        ("__global__ void k(float *x) { if (x) { *x = 1; }", "never closed"),
        ("__device__ void f() { if (1) { }\n__global__ void k() {}", "error"),
        ("struct P { int a; }\ntemplate <class T> __global__ void k(T *x) {}", r"ops\.cu\(2\): error"),
        ("template <class T> __global__ void k(T *x { }", "expected"),
    ],
)
def test_a_kernel_that_is_missing_because_of_an_error_gives_that_error(text, message):
    assert "cannot be listed" in repr(load_text(text))
    with pytest.raises(CompileError, match=message):
        load_text(text).k.instance()


@needs(NVRTC >= (13, 0), "the cubins of CUDA 13")
def test_each_gpu_gets_its_own_build(two_gpus):
    pathlib.Path("ops.cu").write_text(PAIR)
    script = """
        import types
        ops = load("ops.cu", flags=["-arch=sm_80"], cache=False)
        for address in (1 << 40, 1 << 44, 1 << 40):
            interface = {"data": (address, False), "shape": (1,), "typestr": "<f4"}
            ops.pair(types.SimpleNamespace(__cuda_array_interface__=interface), grid=1, block=1)
    """
    expected = [f"sm_{80 + 10 * gpu} on GPU {gpu} in stream 0" for gpu in (0, 1, 0)]
    assert python(script, **two_gpus(*NVRTC)).splitlines() == expected


def test_the_default_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))

    def use(**keywords):
        load_text(TEMPLATE, **{"cache": None, **keywords}).fill.instance(N=1)
        return (tmp_path / "home").exists()

    assert not use(cache=False)
    cudalink.set_default_cache(False)
    assert not use()
    cudalink.set_default_cache(store := InMemoryProgramCache())
    assert not use()
    assert store.misses == 2
    cudalink.set_default_cache(None)
    with record_bundle("other.bundle"):
        program(KERNEL).compile("ptx")
    assert use(cache=Bundle("other.bundle"))
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    assert use()


def test_a_bundle_serves_with_no_compiler_whatever_the_spacing(capsys):
    ops = load_text(PAIR)
    assert "pair" in repr(ops)
    with record_bundle("ops.bundle"):
        ops["pair< unsigned  int,2 >"], ops.pair.instance(T="float"), ops.constant("size")
    pathlib.Path("moved").mkdir()
    os.rename("ops.cu", "moved/ops.cu")
    script = """
        ops = load("moved/ops.cu", flags=["-arch=sm_80"], cache=Bundle("ops.bundle"))
        print(ops.pair.instance(T="unsigned int", N=2).parameters, ops["pair <float>"].parameters, ops.constant("size"))
    """
    assert without_compiler(script) == "(<Parameter unsigned int*>,) (<Parameter float*>,) 12"

    assert main(["bundle", "info", "ops.bundle"]) == 0
    listed = capsys.readouterr().out
    assert "kernel pair<unsigned int, 2>(unsigned int*)" in listed
    assert listed.count("the list of kernels") == 1
    assert main(["bundle", "info", "ops.bundle", "--json"]) == 0
    assert ["void pair<float, 1>(float*)"] in [entry["kernels"] for entry in json.loads(capsys.readouterr().out)]


def test_a_bundle_that_kept_the_spacing_of_its_names_still_serves_one_of_them(fourth_release):
    script = f"""
        with record_bundle("old.bundle"):
            program({TEMPLATE!r}).compile("cubin", ["fill< 1 >", "fill< 2 >"])
    """
    python(script, **fourth_release)
    assert program(TEMPLATE).compile("cubin", ["fill< 2 >"], cache=Bundle("old.bundle")).report.origin == "bundle"


def test_spaces_that_mean_something_are_kept():
    ops = load_text("template <int N> __global__ void k() {}")
    names = ["k<' '>", "k<'\\t'>", "k<1 - -1>", "k<sizeof(long long)>"]
    assert len({id(ops[name]) for name in names}) == 4
    for wrong in ("k<''>", "k<1--1>", "k<sizeof(longlong)>"):
        with pytest.raises((InputError, CompileError)):
            ops[wrong]


def value_in(ops, number):
    return int(ops.k.instance(N=number)._entry.symbol.split("ELi")[1].partition("E")[0])


@pytest.mark.parametrize(
    "text",
    [WITH_HEADER, WITH_HEADER.replace("value.h", "outer.h"), WITH_HEADER.replace('"value.h"', "HEADER")],
    ids=["direct", "nested", "computed"],
)
def test_a_new_module_sees_an_edit_and_an_old_module_never_mixes(text):
    pathlib.Path("outer.h").write_text('#include "value.h"', encoding="utf-16")
    define("value.h", 1)
    keywords = {"cache": "cache", "options": ProgramOptions(define_macro='HEADER="value.h"')}
    used, unused = load_text(text, **keywords), load_text(text, **keywords)
    assert value_in(used, 0) == 1
    define("value.h", 2)
    assert value_in(used, 0) == 1
    for old in (used, unused):
        for use in (lambda ops: value_in(ops, 1), lambda ops: ops["k<1>"], lambda ops: ops.constant("VALUE")):
            with pytest.raises(InputError, match=r"value\.h' has changed since"):
                use(old)
    assert value_in(load_text(text, **keywords), 0) == 2
    assert value_in(load_text(text.replace("= VALUE", "= 10 * VALUE"), **keywords), 0) == 20
    define("value.h", 1)
    assert value_in(used, 1) == 1


def test_a_time_in_the_future_and_another_working_directory_are_no_change(monkeypatch, tmp_path):
    define("value.h", 1)
    os.utime("value.h", (2**32, 2**32))
    computed = load_text('#define HEADER "value.h"\n#include HEADER')
    inline = load_inline(['#include "value.h"', ""], flags=["-arch=sm_80"], cache=False)
    monkeypatch.chdir(tmp_path.parent)
    assert computed.constant("VALUE") == inline.constant("VALUE") == 1


def test_the_includes_of_a_librarys_headers_are_not_followed():
    define("torch/torch/types.h", 1)
    pathlib.Path("torch/torch/extension.h").write_text("#include <torch/types.h>")
    assert len(load_text("#include <torch/extension.h>", flags=["-Itorch"])._source._snapshot.digests) == 1


def test_a_header_that_now_comes_first_is_a_change():
    define("include/value.h", 1)
    ops = load_text(WITH_HEADER, flags=["-Iinclude", "-arch=sm_80"])
    define("value.h", 2)
    with pytest.raises(InputError, match="has changed since"):
        ops["k<0>"]


def test_a_header_that_is_edited_during_a_compile_is_a_change(mocker):
    define("value.h", 1)
    ops = load_text(WITH_HEADER)
    mocker.patch("cudalink.module.source.Kernel", lambda *given, **more: define("value.h", 2) or Kernel(*given, **more))
    with pytest.raises(InputError, match="has changed since"):
        ops["k<0>"]


def test_headers_that_include_each_other_by_ever_longer_paths():
    pathlib.Path("a").mkdir()
    pathlib.Path("a/x.h").write_text('#pragma once\n#include "../a/x.h"\n#include "./x.h"\n#define VALUE 4\n')
    assert load_text('#include "a/x.h"').constant("VALUE") == 4


def test_threads_get_one_kernel_and_copies_share_the_module():
    ops = load_text(TEMPLATE)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: ops.fill.instance(N=3), range(4)))) == 1
    owner = [ops, ops.fill, ops.fill.tune(N=[1])]
    assert copy.deepcopy(owner) == owner
    with pytest.raises(TypeError, match=r"Call cudalink\.load in each process"):
        pickle.dumps(ops.fill)
    assert pickle.loads(pickle.dumps(ops["fill<3>"])).parameters[0].size == 8
