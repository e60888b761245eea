"""The integration with CuPy. Its compiler needs no GPU, and its operations do."""

import json
import os
import pathlib
import shutil

import pytest
from support import REPOSITORY, TEMPLATE, define, installed, needs, python

from cudalink.cli import main

RELEASES = os.environ.get("CUPY_RELEASES")
pytestmark = needs(RELEASES or installed("cupy"), "CuPy")
BENCHMARKS = REPOSITORY / "benchmarks"

# With no GPU, nothing can be loaded. This gives what CuPy would load, after all of its own steps before that.
START = """
import contextlib, io, json, types
from cudalink.toolchain import libraries
libraries.load("nvrtc")
import cupy
from cupy._core import core
from cupy.cuda import compiler
import cudalink.integrations.cupy as integration
class Loaded(Exception):
    mapping = None
    def _set_mapping(self, mapping): self.mapping = mapping
    def load(self, code): self.code = code; raise self
compiler.function = types.SimpleNamespace(Module=Loaded)
compiler._get_arch_for_options_for_nvrtc = lambda arch: (f"-arch=sm_{arch}", "cubin")
def module(source, *options, headers=False, **keywords):
    try:
        core.compile_with_cache(source, options, arch="80", prepend_cupy_headers=headers, **keywords)
    except Loaded as loaded:
        return loaded
WITH_HEADER = "#include <v.h>\\n" + USES_VALUE
def define(path, value): open(path, "w").write(f"#define VALUE {value}\\n")
"""


@pytest.fixture(params=["13", "14"] if RELEASES else [""])
def home(request):
    """The folder that has one release of CuPy."""
    return f"{RELEASES}/{request.param}" if RELEASES else ""


@pytest.fixture
def run(home, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "theirs"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))

    def run(script, *arguments, home=home, **variables):
        path = os.pathsep.join(filter(None, [str(home), os.environ.get("PYTHONPATH")]))
        return python(f"{START}if 1:{script}", *arguments, PYTHONPATH=path, **variables)

    return run


def test_the_code_is_cupys_own_and_uninstall_restores_it(run):
    script = f"""
        from elftools.elf.elffile import ELFFile
        def machine_code(loaded):
            # Internal names come from the source's, and CuPy 13 takes a cubin's last byte for a NUL and drops it.
            sections = ELFFile(io.BytesIO(loaded.code + bytes(1))).iter_sections()
            return [section.data() for section in sections if section.name.startswith(".text")]
        def builds():
            template = module({TEMPLATE!r}, name_expressions=["fill<1>", "fill<2>"])
            log = io.StringIO()
            noisy = KERNEL.replace("42", "complex<float>(out[1], 1).real(); int unused")
            own = module(noisy, headers=True, log_stream=log)
            ptx, _ = compiler._NVRTCProgram(KERNEL).compile(("-arch=compute_80",))
            return machine_code(template), template.mapping, machine_code(own), ptx, "unused" in log.getvalue()
        before = dict(vars(compiler))
        stock = builds()
        assert integration.install() and integration.install()
        assert builds() == builds() == stock
        integration.uninstall()
        assert all(getattr(compiler, name) is before[name] for name in integration._PATCHED)
        module(KERNEL)
        print(integration.counters())
    """
    assert run(script) == "{'nvrtc': 6, 'nvvm': 0, 'link': 0}"


def test_a_header_edit_is_seen_though_cupys_cache_has_the_kernel(run):
    os.mkdir("inc")
    script = """
        define("inc/v.h", 1)
        stale = module(WITH_HEADER, "-Iinc").code
        integration.install()
        first = module(WITH_HEADER, "-Iinc").code
        define("inc/v.h", 2)
        # CuPy does not look in the working directory.
        define("v.h", 1)
        codes = [module(source, "-Iinc").code for source in (WITH_HEADER, WITH_HEADER.replace("<v.h>", '"v.h"'))]
        print(first.startswith(stale), codes[0] == codes[1] != first, len(os.listdir("theirs")))
    """
    assert run(script) == "True True 1"


def test_its_own_headers_are_checked_once_in_each_process(run, home, tmp_path):
    if not home:
        pytest.skip("needs a CuPy of its own")
    shutil.copytree(home, "site", copy_function=os.symlink)
    header = pathlib.Path("site/cupy/_core/include/cupy/v.h")
    script = """
        integration.install()
        opened = []
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
        codes = {module(WITH_HEADER.replace("v.h", "cupy/v.h")).code for _ in range(3)}
        print(hash(codes.pop()), sum(path.endswith("v.h") for path in opened))
    """
    seen = []
    for value in (1, 1, 2):
        define(header, value)
        seen.append(run(script, home=tmp_path / "site", PYTHONHASHSEED=0).split())
    assert (seen[0][0] == seen[1][0] != seen[2][0], seen[1][1]) == (True, "1")


def test_it_has_a_disk_cache_unless_told_otherwise(run):
    script = """
        integration.install()
        for setting in ([], False, InMemoryProgramCache(), None):
            set_default_cache(setting)
            os.environ["CUPY_CACHE_IN_MEMORY"] = "1" if setting is None else "0"
            module(KERNEL)
        print(os.path.exists("home/cudalink/programs"))
        os.environ["CUPY_CACHE_IN_MEMORY"] = "0"
        module(KERNEL)
        os.environ["CUDALINK_ON_MISS"] = "error"
        print(module(KERNEL, "--pch").code[:4], __import__("glob").glob("theirs/*"))
    """
    assert run(script).splitlines() == ["False", "b'\\x7fELF' []"]


def test_errors_are_cupys(run):
    script = """
        integration.install()
        cases = [("nonsense", "-DA", "nonsense"), (KERNEL, "--odd", "--odd"), (KERNEL, "-dlto", "LTO")]
        for source, option, cause in cases:
            try:
                module(source, option)
            except compiler.CompileException as error:
                print(error.source == source, error.backend, cause in error.get_message())
    """
    assert run(script).splitlines() == ["True nvrtc True"] * 3


def test_errors_and_logs_have_cupys_name_for_the_source(run):
    script = """
        integration.install()
        log = io.StringIO()
        compiler.compile_using_nvrtc("__global__ void k() { int unused; }", arch="80", filename="a.cu", log_stream=log)
        try:
            compiler.compile_using_nvrtc("oops", arch="80")
        except compiler.CompileException as error:
            print("kern.cu(1)" in str(error), "a.cu(1)" in log.getvalue(), "cupy-kernel" in f"{error}{log.getvalue()}")
    """
    assert run(script) == "True True False"


def test_a_suffix_among_the_options_holds_as_it_does_in_stock_cupy(run):
    script = """
        def archs():
            for gpu, *options in map(str.split, ["90 sm_90a", "100 compute_90a", "103 sm_100f", "100 sm_100a sm_100f"]):
                flags = tuple(f"-arch={option}" for option in options)
                code, _ = compiler.compile_using_nvrtc(KERNEL, flags, gpu)
                print(ObjectCode.from_cubin(code + bytes(1)).info.arch)
        archs()
        integration.install()
        archs()
    """
    assert run(script).split() == ["sm_90a", "sm_100a", "sm_103f", "sm_100a"] * 2


def test_a_recording_keeps_the_suffix_for_each_gpu_that_has_it(run, capfd):
    script = """
        integration.install()
        with record_bundle("b"):
            for os.environ["CUDALINK_ARCH"] in ("sm_80", "sm_100"):
                compiler.compile_using_nvrtc(KERNEL, ("-arch=sm_90a",), "90")
    """
    run(script)
    assert main(["bundle", "info", "b", "--json"]) == 0
    assert [entry["archs"] for entry in json.loads(capfd.readouterr().out)] == [["sm_100a"], ["sm_90a"]]


def test_a_bundle_serves_another_install_and_has_the_architecture_that_was_named(run, home, tmp_path, capfd):
    if not home:
        pytest.skip("needs a CuPy of its own")
    script = """
        from cudalink.backends import nvrtc as api
        warnings.simplefilter("error")
        integration.install()
        with record_bundle("b") if sys.argv[1:] else contextlib.nullcontext():
            module("#include <cuda_fp16.h>\\n#ifdef __NVCC__\\n#endif\\n" + KERNEL, headers=True)
        # From 14.3, CuPy imports NVRTC's bindings itself. This shows whether cudalink has called NVRTC.
        print(api._library.cache_info().misses > 0)
    """
    assert run(script, "record", CUDALINK_ARCH="sm_90") == "True"
    assert main(["bundle", "info", "b", "--json"]) == 0
    assert [entry["archs"] for entry in json.loads(capfd.readouterr().out)] == [["sm_80"], ["sm_90"]]
    shutil.copytree(home, "site", copy_function=os.symlink)
    shutil.rmtree("home")
    assert run(script, home=tmp_path / "site", CUDALINK_BUNDLE="b", CUDALINK_ON_MISS="error") == "False"


def test_an_edit_of_a_cub_kernel_reuses_a_pch(run, can_fix_addresses):
    if not can_fix_addresses:
        pytest.skip("needs fixed addresses")
    script = """
        import logging
        logging.basicConfig(stream=sys.stdout, level="DEBUG")
        integration.install()
        for value in "123":
            module("#include <cub/util_type.cuh>\\n" + KERNEL.replace("42", value), "--std=c++17")
    """
    assert "reused a PCH" in run(script)


def test_a_release_that_is_not_known_is_left_alone(run):
    script = """
        for cupy.__version__, name in (("15.0.0", "_preprocess"), ("14.9.0", "gone")):
            with warnings.catch_warnings(record=True) as caught:
                print(integration.install(), caught[0].message)
            vars(compiler).pop(name, None)
    """
    first, second = run(script).splitlines()
    assert first.startswith("False CuPy was not patched")
    assert first.endswith("this is 15.0.0.")
    assert second.endswith("has no _preprocess to patch.")


@pytest.mark.gpu
def test_operations_give_the_same_results_stock_cold_warm_and_from_a_bundle(home, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "theirs"))
    path = os.pathsep.join(filter(None, [home, str(BENCHMARKS), os.environ.get("PYTHONPATH")]))
    script = """
        import contextlib, hashlib
        from cudalink.toolchain import libraries
        libraries.load("nvrtc")
        import cupy_operations as sample, cudalink.integrations.cupy as integration
        assert sys.argv[1] == "stock" or integration.install()
        warnings.filterwarnings("error", category=RuntimeWarning)
        with record_bundle("b") if sys.argv[1] == "record" else contextlib.nullcontext():
            for result in (*sample.thirty(), *sample.others()):
                print(hashlib.sha256(result.get().tobytes()).hexdigest()[:8])
        assert (integration.counters()["nvrtc"] > 60) == (sys.argv[1] != "stock")
    """
    stock = python(script, "stock", PYTHONPATH=path)
    assert len(stock.split()) == 51
    assert python(script, "record", PYTHONPATH=path, CUDALINK_CACHE_DIR="cache") == stock
    for cache in ({"CUDALINK_CACHE_DIR": "cache"}, {"CUDALINK_BUNDLE": "b"}):
        assert python(script, "served", PYTHONPATH=path, CUDALINK_ON_MISS="error", **cache) == stock
