"""Bundles on machines other than their author's: other GPUs, drivers, toolchains and folders."""

import copy
import json
import os
import pathlib
import random
import re
import shutil
import time
import warnings

import filelock
import pytest
from support import (
    CALLEE,
    CALLER,
    KERNEL,
    NOISY,
    NVRTC,
    TEMPLATE,
    USES_VALUE,
    bare_python,
    build,
    define,
    link,
    needs,
    needs_no_driver,
    on_one_toolchain,
    program,
    python,
    rdc,
    without_compiler,
)

import cudalink
from cudalink import CUDAError, Kernel, Linker, NVRTCError, Program, make_fatbin, object_code
from cudalink.arch import KNOWN_ARCH_NUMBERS, NEWEST_KNOWN_RELEASE, Arch
from cudalink.backends import nvrtc
from cudalink.bundles import file as bundle_file
from cudalink.bundles.writing import rows_in
from cudalink.cache import entry
from cudalink.cli import main
from cudalink.formats.text import pack_list
from cudalink.plans.compile import CompileRequest
from cudalink.toolchain import driver, libraries, toolkit
from cudalink.utils import Bundle, InMemoryProgramCache, record_bundle

pytestmark = [on_one_toolchain, pytest.mark.posix]
needs_cuda_12 = needs(os.environ.get("OLDER_MAJOR"), "CUDA 12 beside 13")
needs_older_linker = needs(os.environ.get("NVJITLINK_13_3") and NVRTC > (13, 3), "an older toolchain")

LTO_APP = """
    parts = [Program(source, "c++").compile("ltoir") for source in (CALLER, CALLEE)]
    print(Linker(*parts).link("cubin").info.arch)
"""


@pytest.fixture
def record(monkeypatch):
    """Record what a function builds, once for each default architecture."""

    def run(work, *archs, path="b"):
        with record_bundle(path), monkeypatch.context() as patch:
            for arch in archs:
                patch.setenv("CUDALINK_ARCH", arch)
                work()

    return run


def plain():
    return build(KERNEL, arch=None)


def through_lto():
    return Linker(build(CALLER, "ltoir", arch=None), build(CALLEE, "ltoir", arch=None)).link("cubin")


@needs_no_driver
class TestNearest:
    def test_it_is_what_a_fatbin_would_give(self, record):
        archs = ["sm_75", "sm_80", "sm_86", "sm_87", "sm_90a", "sm_100f", "sm_103", "sm_120a"]
        cubins = {arch: build(KERNEL, arch=arch) for arch in archs}
        expected = {}
        for arch in archs:
            record(plain, arch, path=arch)
        for seed in range(12):
            chosen = random.Random(seed).sample(archs, 3)
            assert main(["bundle", "merge", "-o", f"{seed}", *chosen]) == 0
            (fatbin,) = object_code.read_sources([make_fatbin(*map(cubins.get, chosen))])
            picks = [fatbin.units[0].pick_to_run(Arch(number)) for number in KNOWN_ARCH_NUMBERS]
            expected[f"{seed}"] = [pick and pick.arch.number for pick in picks]
        script = """
            import json
            from cudalink.arch import KNOWN_ARCH_NUMBERS, parse_arch
            def served(path, number):
                os.environ["CUDALINK_ARCH"] = str(number)
                try:
                    return parse_arch(Program(KERNEL, "c++").compile("cubin", cache=Bundle(path)).info.arch).number
                except ToolchainError:
                    return None
            print(json.dumps({path: [served(path, number) for number in KNOWN_ARCH_NUMBERS] for path in sys.argv[1:]}))
        """
        assert json.loads(without_compiler(script, *expected)) == expected

    def test_the_gpu_decides_and_the_lookup_counts_once(self, record, two_gpus):
        record(plain, "sm_80", "sm_90")
        script = """
            bundle = Bundle("b")
            print(Program(KERNEL, "c++").compile("cubin", cache=bundle).info.arch, bundle.hits, bundle.misses)
        """
        assert without_compiler(script, FIRST_GPU=86, CUDALINK_ON_MISS="error", **two_gpus(13, 0)) == "sm_80 1 0"

    def test_an_architecture_that_is_given_gets_no_other(self, record):
        record(plain, "sm_80")
        with pytest.raises(AssertionError, match="-arch=sm_86 is new"):
            without_compiler('Program(KERNEL, "c++", ProgramOptions(arch=86)).compile("cubin")', CUDALINK_BUNDLE="b")

    @pytest.mark.parametrize("policy", ["", "error"])
    def test_a_gpu_that_nothing_serves_is_told_what_there_is(self, record, policy):
        record(plain, "sm_80", "sm_90a", "compute_100")
        variables = {"CUDALINK_BUNDLE": "b", "CUDALINK_ARCH": "sm_75", "CUDALINK_ON_MISS": policy}
        with pytest.raises(AssertionError, match="has this build for sm_80, sm_90a, sm_100, compute_100"):
            without_compiler('Program(KERNEL, "c++").compile("cubin")', **variables)

    def test_a_compiler_gives_the_exact_build(self, record, monkeypatch):
        record(plain, "sm_80")
        monkeypatch.setenv("CUDALINK_ARCH", "sm_86")
        bundle = Bundle("b")
        assert (build(KERNEL, arch=None, cache=bundle).info.arch, bundle.hits, bundle.misses) == ("sm_86", 0, 1)
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        with pytest.raises(CUDAError, match="forbids"):
            build(KERNEL, arch=None, cache=bundle)

    def test_a_virtual_architecture_is_exact_for_its_own_gpu(self, record, monkeypatch):
        def work():
            return build(KERNEL, "ptx", arch=None).code, through_lto().code

        record(work, "compute_90")
        monkeypatch.setenv("CUDALINK_ARCH", "sm_90")
        expected = work()
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        cudalink.utils.set_default_cache(Bundle("b"))
        assert work() == expected

    @pytest.mark.parametrize(
        "fault",
        ["#error not here --gpu-architecture", '#include "not here"', "not here", "not here;\n#include <nccl.h>"],
    )
    def test_no_stand_in_hides_a_compile_error(self, record, monkeypatch, fault):
        source = f"#if __CUDA_ARCH__ == 860\n{fault}\n#endif\n{KERNEL}"
        record(lambda: build(source, arch=None), "compute_80")
        monkeypatch.setenv("CUDALINK_ARCH", "sm_86")
        with pytest.raises(NVRTCError, match="not here"):
            build(source, arch=None, cache=Bundle("b"))

    def test_a_compiler_whose_output_is_of_no_use_checks_only_a_source_that_may_refuse(
        self, record, monkeypatch, mocker
    ):
        """With no linker, LTO-IR is left to the bundle, although there is a compiler."""
        pathlib.Path("gate.h").write_text("#if __CUDA_ARCH__ == 860\n#error not here\n#endif\n")
        gated = f'#include "gate.h"\n{KERNEL}'
        record(lambda: [build(source, "ltoir", arch=None) for source in (gated, KERNEL)], "compute_80")
        mocker.patch("cudalink.toolchain.probe.quiet_nvjitlink_version", return_value=None)
        compiles = mocker.spy(nvrtc, "compile_job")
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        monkeypatch.setenv("CUDALINK_ARCH", "sm_89")
        assert (build(KERNEL, "ltoir", arch=None, cache=Bundle("b")).info.arch, compiles.call_count) == ("sm_80", 0)
        assert build(gated, "ltoir", arch=None, cache=Bundle("b")).info.arch == "sm_80"
        monkeypatch.setenv("CUDALINK_ARCH", "sm_86")
        with pytest.raises(NVRTCError, match="not here"):
            build(gated, "ltoir", arch=None, cache=Bundle("b"))

    @pytest.mark.parametrize(("gpu", "lacking"), [("sm_86", "#include <nccl.h>"), ("sm_200", "")])
    def test_a_compiler_that_lacks_nvidias_header_or_the_gpu_leaves_the_nearest(
        self, record, monkeypatch, gpu, lacking
    ):
        source = f"#if __CUDA_ARCH__ > 800\n{lacking}\n#endif\n{KERNEL}"
        record(lambda: build(source, "ptx", arch=None), "sm_80")
        monkeypatch.setenv("CUDALINK_ARCH", gpu)
        assert build(source, "ptx", arch=None, cache=Bundle("b")).info.arch == "sm_80"

    def test_specific_code_comes_before_that_of_the_family(self, record):
        record(plain, "sm_100f", "sm_100a")
        script = 'print(Program(KERNEL, "c++").compile("cubin").info.arch)'
        assert without_compiler(script, CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_100") == "sm_100a"

    def test_an_error_says_why_the_nearest_was_refused(self, record, two_gpus):
        record(plain, "sm_80")
        with pytest.raises(AssertionError, match=r"which this driver, for CUDA 12\.8, cannot run"):
            without_compiler(
                'Program(KERNEL, "c++").compile("cubin")', CUDALINK_BUNDLE="b", FIRST_GPU=86, **two_gpus(12, 8)
            )

    def test_ptx_that_nothing_can_assemble_says_so(self, record):
        record(plain, "compute_80")
        script = f"import cudalink; cudalink.Program({KERNEL!r}, 'c++').compile('cubin')"
        done = bare_python("-c", script, cwd=os.getcwd(), CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_90")
        assert "For sm_90, the bundle has only the PTX" in done.stderr

    @pytest.mark.parametrize("gpu", ["sm_80", "sm_90"])
    def test_a_kernel_under_a_virtual_architecture_records_its_cubin(self, record, gpu):
        record(lambda: Kernel(Program(KERNEL, "c++"), "store"), "sm_80", "compute_90")
        assert main(["bundle", "info", "b", "--require", "sm_80,sm_90,sm_120"]) == 0
        script = 'print(Kernel(Program(KERNEL, "c++"), "store"))'
        assert without_compiler(script, CUDALINK_BUNDLE="b", CUDALINK_ARCH=gpu).endswith(f"for {gpu}>")

    def test_a_kernel_is_found_in_a_plain_build_only_if_its_symbol_has_its_types(self, record):
        source = f"namespace lib {{ __global__ void scale(float *x) {{ *x *= 2; }} }}\n{KERNEL}"
        record(lambda: build(source, arch=None), "sm_80")
        script = f'print(*Kernel(Program({source!r}, "c++"), sys.argv[1]).parameters)'
        assert without_compiler(script, "scale", CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_80") == "float*"
        with pytest.raises(AssertionError, match="is a miss"):
            without_compiler(script, "store", CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_80")

    def test_a_link_to_lto_ir_under_a_virtual_architecture(self, record):
        def work():
            parts = [build(source, "ltoir", arch=None) for source in (CALLER, CALLEE)]
            Linker(Linker(*parts).link("ltoir")).link("cubin")

        record(work, "compute_80")
        script = LTO_APP.replace("Linker(*parts)", 'Linker(Linker(*parts).link("ltoir"))')
        assert without_compiler(script, CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_86") == "sm_80"

    @needs(NVRTC <= NEWEST_KNOWN_RELEASE, "a release that cudalink knows")
    def test_a_gpu_after_every_known_one_is_left_to_its_driver(self, two_gpus):
        script = 'print(Linker(program(KERNEL).compile("ptx")).backend)'
        backends = [python(script, FIRST_GPU=gpu, **two_gpus(14, 0)) for gpu in (120, 130)]
        assert backends == ["nvJitLink", "driver"]

    def test_a_compiler_with_no_linker_leaves_lto_to_the_bundle(self, record, monkeypatch, mocker):
        record(through_lto, "sm_80")
        mocker.patch("cudalink.toolchain.probe.quiet_nvjitlink_version", return_value=None)
        monkeypatch.setenv("CUDALINK_ARCH", "sm_86")
        cudalink.set_default_cache(Bundle("b"))
        assert through_lto().info.arch == "sm_80"

    def test_it_holds_through_lto(self, record):
        """The LTO-IR of sm_87 is nearer, and its cubin runs on no other GPU."""
        record(through_lto, "sm_80", "sm_87")
        assert without_compiler(LTO_APP, CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_89") == "sm_80"

    def test_a_kernel_of_lto_ir(self, record):
        record(lambda: Kernel(program(KERNEL, arch=None, link_time_optimization=True), "store"), "sm_80")
        script = 'print(Kernel(Program(KERNEL, "c++", ProgramOptions(link_time_optimization=True)), "store"))'
        assert without_compiler(script, CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_86").endswith("for sm_80>")

    def test_ptx_serves_any_newer_gpu(self, record):
        record(lambda: build(KERNEL, "ptx", arch=None), "sm_75", "compute_80", "sm_90a", "sm_100f")
        script = """
            for gpu in (75, 89, 90, 103, 120):
                os.environ["CUDALINK_ARCH"] = str(gpu)
                print(Program(KERNEL, "c++").compile("ptx").code.split(b".target ")[1].split()[0].decode())
        """
        assert without_compiler(script, CUDALINK_BUNDLE="b").split() == ["sm_75", "sm_80", "sm_90a", "sm_100f", "sm_80"]

    def test_a_virtual_architecture_gives_ptx_to_assemble(self, record, monkeypatch, mocker):
        """Here there is a linker, and no compiler."""
        record(lambda: build(TEMPLATE, names=["fill<2>"], arch=None, max_register_count=32), "compute_80")
        record(lambda: build(KERNEL, arch=None, relocatable_device_code=True), "compute_80")
        locate = libraries.locate
        mocker.patch("cudalink.toolchain.libraries.locate", lambda name: None if name == "nvrtc" else locate(name))
        monkeypatch.setenv("CUDALINK_ARCH", "sm_120")
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        code = build(TEMPLATE, names=["fill<2>"], arch=None, max_register_count=32, cache=Bundle("b"))
        assert (code.code_type, code.info.arch, code.info.kernels) == ("cubin", "sm_120", ("_Z4fillILi2EEvPi",))
        assert code.symbol_mapping == {"fill<2>": b"_Z4fillILi2EEvPi"}
        assert build(KERNEL, arch=None, relocatable_device_code=True, cache=Bundle("b")).code_type == "ptx"

    def test_an_lto_link_gives_ptx_too(self, record, two_gpus):
        """The stand-in driver cannot assemble, which shows that the link's PTX got as far as that."""
        record(through_lto, "compute_80", "sm_90")
        with pytest.raises(AssertionError, match="undefined symbol: cuLinkCreate"):
            without_compiler(LTO_APP, CUDALINK_BUNDLE="b", FIRST_GPU=120, **two_gpus(*NVRTC))

    def test_a_link_with_no_lto_needs_no_ptx_of_its_own(self, record):
        with warnings.catch_warnings(action="error"):
            record(
                lambda: Linker(rdc(CALLER, "ptx", arch=None), rdc(CALLEE, "ptx", arch=None)).link("cubin"), "compute_80"
            )
        assert main(["bundle", "info", "b", "--require", "sm_120"]) == 0

    def test_a_link_that_has_no_ptx_says_so(self, record):
        with pytest.warns(RuntimeWarning, match="gets no PTX of this link"):
            record(
                lambda: link(build(CALLER, "ltoir"), build(CALLEE, "ptx", relocatable_device_code=True), arch=None),
                "compute_80",
            )


@needs_cuda_12
class TestTwoMajors:
    APP = """
        parts = [Program(source, "c++").compile("ltoir") for source in (CALLER, CALLEE)]
        print(*(code.info.toolkit[0] for code in (*parts, Linker(*parts).link("cubin"))), end=" ")
        print(Program(KERNEL, "c++").compile("ptx").info.toolkit[0])
    """
    RECORD = 'with record_bundle("b"): exec("if 1:" + sys.argv[1])'

    @pytest.mark.parametrize("step", [1, -1])
    def test_each_driver_gets_its_own(self, driver_of, monkeypatch, step):
        monkeypatch.setenv("CUDALINK_ARCH", "sm_80")
        for path in [os.environ["OLDER_MAJOR"], ""][::step]:
            python(self.RECORD, self.APP, PYTHONPATH=path)
        monkeypatch.setenv("CUDALINK_BUNDLE", "b")
        served = [without_compiler(self.APP, **driver_of(*release)) for release in ((12, 9), (13, 0), NVRTC)]
        assert served == ["12 12 12 12", "13 13 13 12", "13 13 13 13"]
        assert python(self.APP, PYTHONPATH=os.environ["OLDER_MAJOR"], CUDALINK_ON_MISS="error") == "12 12 12 12"

    def test_the_older_serves_where_the_link_of_the_newer_cannot(self, driver_of):
        """The PTX of the newer link is too new for this driver, which only shows once its inputs have been served."""
        script = LTO_APP.replace('"cubin").info.arch', '"ptx").info.toolkit[0]')
        for path in (os.environ["OLDER_MAJOR"], ""):
            python(self.RECORD, script, PYTHONPATH=path, CUDALINK_ARCH="compute_80")
        variables = {"CUDALINK_BUNDLE": "b", "CUDALINK_ARCH": "sm_120"}
        assert [without_compiler(script, **variables, **driver_of(*one)) for one in ((13, 0), NVRTC)] == ["12", "13"]

    def test_a_gpu_that_only_the_newer_serves_is_pointed_out(self, capfd):
        script = 'Program(KERNEL, "c++").compile("cubin")'
        for path, arch in ((os.environ["OLDER_MAJOR"], "sm_80"), ("", "sm_90")):
            python(self.RECORD, script, PYTHONPATH=path, CUDALINK_ARCH=arch)
        assert main(["bundle", "info", "b", "--require", "sm_80,sm_90"]) == 0
        assert re.findall(r"sm_\d+ needs a driver for CUDA \d+", capfd.readouterr().err) == [
            "sm_90 needs a driver for CUDA 13"
        ]

    def test_a_compiler_whose_code_cannot_run_is_passed_over(self, driver_of):
        script = 'print(Program(KERNEL, "c++").compile("cubin").info.arch)'
        python(self.RECORD, script, PYTHONPATH=os.environ["OLDER_MAJOR"], CUDALINK_ARCH="sm_80")
        variables = {"CUDALINK_BUNDLE": "b", "CUDALINK_ARCH": "sm_86", "PYTHONWARNINGS": "error"}
        assert python(script, **variables, **driver_of(12, 9)) == "sm_80"


class TestInstances:
    SOURCE = """template <class T> struct Wide { typedef double type; };
    template <class T> __global__ void scale(T *x, typename Wide<T>::type by) { *x *= by; }"""
    NAMES = ("scale<float>", "scale<int>", "scale<short>")

    def test_some_are_served_from_all(self, mocker):
        with record_bundle("b"):
            whole = build(self.SOURCE, names=self.NAMES)
        assert whole == build(self.SOURCE, names=self.NAMES)
        plainly = Kernel(program(self.SOURCE), "scale<int>").parameters
        compiles = mocker.spy(nvrtc, "compile_job")
        bundle = Bundle("b")
        for names in (self.NAMES, self.NAMES[1:2], self.NAMES[::-2]):
            code = build(self.SOURCE, names=names, cache=bundle)
            assert (code.code, code.symbol_mapping) == (
                whole.code,
                {name: whole.symbol_mapping[name] for name in names},
            )
        served = Kernel(program(self.SOURCE), "scale<int>", cache=bundle).parameters
        assert list(map(str, served)) == list(map(str, plainly)) == ["int*", "double"]
        assert (compiles.call_count, bundle.hits) == (0, 4)

    def test_instances_of_different_builds_are_not_mixed(self):
        with record_bundle("b"):
            for name in self.NAMES[:2]:
                build(self.SOURCE, names=[name])
        bundle = Bundle("b")
        for names in (self.NAMES[:2], self.NAMES[::2]):
            assert len(build(self.SOURCE, names=names, cache=bundle).info.kernels) == 2
        assert (bundle.hits, bundle.misses) == (0, 2)

    def test_the_newest_recording_of_an_instance_wins(self):
        for count in (1, 3, 2):
            with record_bundle("b"):
                build(self.SOURCE, names=self.NAMES[:count])
            assert len(build(self.SOURCE, names=self.NAMES[:1], cache=Bundle("b")).info.kernels) == count

    def test_a_build_that_a_link_takes_keeps_its_place(self):
        def linked(names, cache=None):
            return link(build(self.SOURCE, "ltoir", names=names, cache=cache), cache=cache)

        for count in (1, 2):
            with record_bundle("b"):
                linked(self.NAMES[:count])
        bundle = Bundle("b")
        assert (linked(self.NAMES[:1], bundle), bundle.hits) == (linked(self.NAMES[:1]), 2)


class TestHeaders:
    SOURCE = f"#include <cuda_fp16.h>\n#include <cuda/std/cstdint>\n#include <dep.h>\n{USES_VALUE}"

    @pytest.fixture
    def toolkit(self, tmp_path, mocker):
        """A folder of the toolkit's that may be written to, as a conda prefix has."""
        folders = (str(tmp_path / "prefix"), *toolkit.toolkit_dirs())
        mocker.patch.object(toolkit, "toolkit_dirs", return_value=folders)
        return tmp_path / "prefix"

    def test_a_dependency_may_leave_the_source_tree(self, tmp_path):
        def built(source_folder, include_folder, source=self.SOURCE, cache=None):
            return build(
                source, name=f"{tmp_path}/{source_folder}/k.cu", include_path=tmp_path / include_folder, cache=cache
            )

        through_the_tree = self.SOURCE.replace("<dep.h>", '"dep/include/dep.h"')
        for path, value in (("checkout/dep/include", 1), ("site/dep", 1), ("site/pkg/dep/include", 2)):
            define(f"{path}/dep.h", value)
        with record_bundle("b"):
            one = built("checkout", "checkout/dep/include")
            built("checkout", "checkout/dep/include", through_the_tree)
        bundle = Bundle("b")
        two = built("site/pkg", "site/dep", through_the_tree, bundle)
        assert (two.code, bundle.hits) == (built("site/pkg", "site/dep", through_the_tree).code, 0)
        shutil.rmtree("site/pkg/dep")
        assert (built("site/pkg", "site/dep", cache=bundle).code, bundle.hits) == (one.code, 1)

    def test_folders_that_were_one_do_not_part(self, tmp_path):
        source = f'#include "v.h"\n{USES_VALUE}'
        for folder, value in (("one", 1), ("source", 2), ("include", 1)):
            define(f"{folder}/v.h", value)
        with record_bundle("b"):
            build(source, name=f"{tmp_path}/one/k.cu", include_path=tmp_path / "one")
        apart = {"name": f"{tmp_path}/source/k.cu", "include_path": tmp_path / "include"}
        assert build(source, cache=Bundle("b"), **apart) == build(source, **apart)

    def test_a_bundle_of_0_2_with_nested_folders_still_serves(self, second_release):
        define("inc/v.h", 1)
        script = """
            options = dict(name=os.path.abspath("k.cu"), include_path=os.path.abspath("inc"))
            with record_bundle("b") if sys.argv[1:] else warnings.catch_warnings():
                print(program("#include <v.h>\\n" + USES_VALUE, **options).compile("cubin").info.kernels)
        """
        assert python(script, "record", **second_release) == without_compiler(script, CUDALINK_BUNDLE="b")

    @pytest.mark.parametrize("is_named", [False, True])
    def test_the_users_own_among_the_toolkits_are_checked(self, toolkit, is_named):
        options = {"include_path": toolkit} if is_named else {}
        define(toolkit / "dep.h", 1)
        with record_bundle("b"):
            one = build(self.SOURCE, **options)
        bundle = Bundle("b")
        assert (build(self.SOURCE, cache=bundle, **options), bundle.hits) == (one, 1)
        define(toolkit / "dep.h", 2)
        assert build(self.SOURCE, cache=bundle, **options) == build(self.SOURCE, **options) != one
        (toolkit / "dep.h").unlink()
        assert build(self.SOURCE, cache=bundle, **options) == one

    @needs_no_driver
    def test_a_machine_with_no_toolkit_needs_none_of_them(self, toolkit):
        define(toolkit / "dep.h", 1)
        with record_bundle("b"):
            build(self.SOURCE)
        assert (
            without_compiler(f"print(program({self.SOURCE!r}).compile('cubin').info.arch)", CUDALINK_BUNDLE="b")
            == "sm_80"
        )

    @needs_no_driver
    def test_they_are_checked_with_no_compiler_too(self, tmp_path, mocker):
        mocker.patch.object(toolkit, "toolkit_dirs", return_value=(str(tmp_path / "conda/include"),))
        source = f"#include <dep.h>\n{USES_VALUE}"
        define("conda/include/dep.h", 1)
        with record_bundle("b"):
            build(source)
        define("conda/include/dep.h", 2)
        with pytest.raises(AssertionError, match=r"dep\.h' has changed"):
            without_compiler(
                f"program({source!r}).compile('cubin')", CUDALINK_BUNDLE="b", CONDA_PREFIX=tmp_path / "conda"
            )

    @pytest.mark.parametrize("name", ["dep.h", "cub/dep.h"])
    def test_nvidias_are_not_checked_and_recording_again_takes_their_change(self, toolkit, name):
        source = f"#include <{name}>\n{USES_VALUE}"
        notice = "" if "/" in name else "/* NOTICE TO LICENSEE: */\n"
        (toolkit / "cub").mkdir(parents=True)
        bundle = Bundle("b")
        recorded = None
        for value in (1, 2):
            (toolkit / name).write_text(f"{notice}#define VALUE {value}\n")
            if recorded:
                assert build(source, cache=bundle) == recorded
            with record_bundle("b"), warnings.catch_warnings(action="error"):
                recorded = build(source, cache=bundle)
            assert build(source, cache=bundle) == recorded == build(source)

    def test_a_recording_replaces_what_could_not_be_told_from_it(self, toolkit):
        """The toolkit's new header takes in one of the user's, so both manifests hold."""
        source = f"#include <cub/dep.h>\n{USES_VALUE}"
        define("inc/v.h", 2)
        define(toolkit / "cub/dep.h", 1)
        for _ in range(2):
            with record_bundle("b"):
                build(source, include_path="inc")
            (toolkit / "cub/dep.h").write_text("#include <v.h>\n")
        assert len(list(rows_in("b"))) == 1
        assert build(source, include_path="inc", cache=Bundle("b")) == build(source, include_path="inc")

    def test_builds_with_different_headers_stay_side_by_side(self):
        source = f'#include "v.h"\n{USES_VALUE}'
        for value in (1, 2):
            define("v.h", value)
            with record_bundle("b"):
                build(source)
        bundle = Bundle("b")
        for value in (1, 2):
            define("v.h", value)
            assert build(source, cache=bundle) == build(source)
        assert bundle.hits == 2


@needs_older_linker
class TestAnotherToolchain:
    def older(self, script, **variables):
        return python(script, PYTHONPATH=os.environ["NVJITLINK_13_3"], PYTHONWARNINGS="error", **variables)

    def test_the_newest_recording_wins(self):
        script = """
            with record_bundle("b"):
                print(program(KERNEL).compile("cubin", cache=Bundle("b")).info.toolkit)
            print(program(KERNEL).compile("cubin", cache=Bundle("b")).info.toolkit)
        """
        assert [python(script), self.older(script)] == [f"{NVRTC}\n{NVRTC}", "(13, 3)\n(13, 3)"]

    def test_lto_ir_that_is_too_new_to_link_is_not_served(self):
        with record_bundle("b"):
            build(KERNEL, "ltoir")
        script = 'print(program(KERNEL).compile("ltoir").info.toolkit)'
        assert self.older(script, CUDALINK_BUNDLE="b") == "(13, 3)"
        assert self.older(script, CUDALINK_BUNDLE="b", CUDALINK_ON_MISS="error") == str(NVRTC)

    def test_only_the_input_that_was_served_is_compiled_again(self):
        with record_bundle("b"):
            build(KERNEL, "ptx")
        script = """
            served = program(KERNEL).compile("ptx")
            linked = Linker(served).link("cubin")
            assert linked.report.fallbacks == ("inputs from a bundle replaced",)
            print(served.info.toolkit, linked.info.toolkit)
            try:
                Linker(ObjectCode.from_ptx(served.code)).link("cubin")
            except LinkError as error:
                print("pip install" in str(error))
        """
        assert self.older(script, CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_80") == f"{NVRTC} (13, 3)\nTrue"

    def test_served_ptx_that_stands_in_for_a_cubin_may_be_replaced(self, driver_of):
        """The newer PTX suits the driver, and not the nvJitLink that assembles it."""
        script = 'print(Program(KERNEL, "c++").compile(sys.argv[1]).info.toolkit)'
        for path in (os.environ["OLDER_MAJOR"], ""):
            python(f'with record_bundle("b"): {script}', "ptx", PYTHONPATH=path, CUDALINK_ARCH="compute_80")
        hide_nvrtc = "from cudalink.toolchain import libraries; locate = libraries.locate\n"
        hide_nvrtc += "libraries.locate = lambda name: None if name == 'nvrtc' else locate(name)\n"
        variables = {"CUDALINK_BUNDLE": "b", "CUDALINK_ARCH": "sm_90", **driver_of(*NVRTC)}
        variables |= {"CUDALINK_BACKEND": "nvJitLink", "PYTHONPATH": os.environ["NVJITLINK_13_3"]}
        assert python(hide_nvrtc + script, "cubin", **variables) == "(13, 3)"

    def test_a_front_end_may_keep_only_the_bytes(self):
        with record_bundle("b"):
            build(KERNEL, "ptx")
        script = """
            from cuda import core
            from cudalink.integrations import cuda_core
            cuda_core.install()
            served = core.Program(KERNEL, "c++", ProgramOptions(arch="sm_80")).compile("ptx").code
            linked = core.Linker(core.ObjectCode.from_ptx(served.decode().encode())).link("cubin")
            print(ObjectCode.from_ptx(served).info.toolkit, ObjectCode.from_cubin(linked.code).info.toolkit)
        """
        assert self.older(script, CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_80") == f"{NVRTC} (13, 3)"

    @pytest.mark.parametrize("target", ["ltoir", "ptx"])
    def test_served_code_in_a_fatbin_still_links(self, target):
        with record_bundle("b"):
            link(rdc(CALLER, target), rdc(CALLEE, target))
        script = f"""
            parts = [program(source, relocatable_device_code=True).compile({target!r}) for source in (CALLER, CALLEE)]
            print(parts[0].info.toolkit, Linker(*map(make_fatbin, parts)).link("cubin").info.toolkit)
        """
        assert self.older(script, CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_80") == f"{NVRTC} (13, 3)"

    @pytest.mark.parametrize("target", ["ltoir", "ptx", "cubin"])
    def test_a_link_that_was_not_recorded_still_works(self, target):
        """With no external symbol beside it, the name of an anonymous namespace differs in each process."""
        source = f"namespace {{ {TEMPLATE} }}"
        script = f"""
            options = dict(relocatable_device_code=True)
            parts = [program({source!r}, **options).compile({target!r}, ["fill<1>"])]
            parts += [program(text, **options).compile({target!r}) for text in (CALLER, CALLEE)]
            for registers in sys.argv[1:]:
                code = Linker(*parts, options=LinkerOptions(arch=80, max_register_count=int(registers))).link("cubin")
                print(code.info.toolkit, code.symbol_mapping["fill<1>"].decode() in code.info.kernels)
        """
        python(TestTwoMajors.RECORD, script.replace("sys.argv[1:]", "[40]"))
        os.mkdir("elsewhere")
        served = self.older(script.replace("sys.argv[1:]", "[40, 48]"), CUDALINK_BUNDLE="../b", cwd="elsewhere")
        assert served.splitlines() == [f"{NVRTC} True", "(13, 3) True"]


class TestWhileRecording:
    def test_a_source_that_no_longer_builds_fails(self, monkeypatch, mocker, tmp_path):
        mocker.patch.object(toolkit, "toolkit_dirs", return_value=(str(tmp_path / "prefix"),))
        source = f"#include <cub/dep.h>\n{USES_VALUE}"
        define("prefix/cub/dep.h", 1)
        with record_bundle("b"):
            build(source)
        pathlib.Path("prefix/cub/dep.h").write_text("#error gone\n")
        with pytest.raises(CUDAError, match="gone"), record_bundle("b", fresh=True):
            build(source, cache=Bundle("b"))

    @needs_no_driver
    def test_with_no_compiler_it_takes_the_very_build_and_no_other(self, record):
        record(plain, "sm_80")
        os.symlink(filelock.__path__[0], "filelock")
        script = 'with record_bundle("copy"): print(Program(KERNEL, "c++").compile("cubin").info.arch)'
        assert without_compiler(script, CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_80") == "sm_80"
        with pytest.raises(AssertionError, match="has this build for sm_80"):
            without_compiler(script, CUDALINK_BUNDLE="b", CUDALINK_ARCH="sm_86")

    @needs_no_driver
    def test_it_does_not_copy_what_an_earlier_release_may_have_got_wrong(self, monkeypatch):
        source = f'#include "site-packages/v.h"\n{USES_VALUE}'
        define("site-packages/v.h", 1)
        with monkeypatch.context() as patch, record_bundle("b"):
            patch.setattr(entry, "VERSION", 3)
            build(source)
        os.symlink(filelock.__path__[0], "filelock")
        with pytest.raises(AssertionError, match="may have got it wrong"):
            without_compiler(f'with record_bundle("copy"): program({source!r}).compile("cubin")', CUDALINK_BUNDLE="b")

    def test_a_warning_is_given_once(self, record):
        source = f"#ifdef __GNUC__\n#endif\n{TEMPLATE}"
        with warnings.catch_warnings(record=True, action="always") as plainly:
            build(source, names=["fill<2>"])
        with warnings.catch_warnings(record=True, action="always") as recording:
            record(lambda: build(source, names=["fill<2>"], arch=None), "compute_80")
        assert len(recording) == len(plainly) > 0


class TestBesideOtherCaches:
    @pytest.fixture
    def bundles(self):
        for path, source in (("one", KERNEL), ("two", NOISY)):
            with record_bundle(path):
                build(source)
        return Bundle("one"), Bundle("two")

    def test_the_default_keeps_what_a_bundle_lacks(self, bundles):
        one, two = bundles
        store = InMemoryProgramCache()
        cudalink.set_default_cache([two, store])
        for source in (KERNEL, NOISY, CALLEE, CALLEE):
            build(source, cache=one)
        assert (one.hits, two.hits, store.hits, store.misses) == (1, 1, 1, 1)
        build(CALLEE, cache=[one, InMemoryProgramCache()])
        assert store.hits == 1

    def test_a_default_bundle_leaves_the_environments_cache_on(self, bundles, monkeypatch):
        monkeypatch.setenv("CUDALINK_CACHE_DIR", "cache")
        cudalink.set_default_cache(bundles[0])
        build(CALLEE)
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        assert build(CALLEE)

    def test_two_libraries_keep_apart(self, bundles):
        one, two = bundles
        for bundle in (one, two, one):
            for source in (KERNEL, NOISY):
                assert build(source, cache=bundle) == build(source)
        assert (one.hits, one.misses, two.hits, two.misses) == (2, 2, 1, 1)


def test_a_linker_of_served_code_gives_no_warning_about_nvjitlink(driver_of):
    with record_bundle("b"):
        rdc(CALLEE)
    script = 'print(Linker(program(CALLEE, relocatable_device_code=True).compile("cubin")).is_closed)'
    assert without_compiler(script, CUDALINK_BUNDLE="b", **driver_of(*NVRTC)) == "False"


@needs(NVRTC >= (13, 1), "a toolkit that is newer than 13.0")
def test_served_ptx_gives_no_warning_about_its_compiler(driver_of):
    with record_bundle("b"):
        link(build(KERNEL, "ptx"))
    script = 'print(Linker(program(KERNEL).compile("ptx")).link("cubin").info.kernels)'
    assert without_compiler(script, CUDALINK_BUNDLE="b", **driver_of(13, 0)) == "('store',)"


@pytest.mark.parametrize("policy", ["", "error"])
def test_a_miss_costs_no_more_among_ten_thousand_builds_of_its_source(policy, monkeypatch, mocker):
    with record_bundle("b"):
        build(KERNEL, define_macro="N=0")
    (stored,) = rows_in("b")
    row = stored.row
    value, _, result, _ = stored.read()
    monkeypatch.setenv("CUDALINK_ON_MISS", policy)

    reads = mocker.spy(bundle_file, "read_value")

    def cost(count):
        packed = []
        for key in (number.to_bytes(32) for number in range(count)):
            copy = value._replace(entry=entry.encode_result(key, result))
            packed.append(bundle_file.pack_row(key, row.variant, row.family, pack_list(copy)))
        rows, values = zip(*packed, strict=True)
        pathlib.Path("many").write_bytes(bundle_file.head_for(rows) + b"".join(values))
        reads.reset_mock()
        start = time.process_time()
        with pytest.raises(CUDAError, match="N=1 is new") if policy else warnings.catch_warnings(action="error"):
            build(KERNEL, define_macro="N=1", cache=Bundle("many"))
        assert reads.call_count <= (32 if policy else 0)
        return time.process_time() - start

    assert cost(10_000) - cost(10) < 0.1


def test_a_miss_and_its_explanation_make_few_plans(monkeypatch, mocker):
    with record_bundle("b"):
        build(KERNEL, arch="sm_90")
    plans = mocker.spy(CompileRequest, "plan")
    build(KERNEL, cache=Bundle("b"))
    assert plans.call_count == 2
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    with pytest.raises(CUDAError, match="it has this build for sm_90"):
        build(KERNEL, cache=Bundle("b"))
    assert plans.call_count <= 2 + 6


def test_a_build_that_no_bundle_can_have_is_not_sent_to_be_recorded_again(record):
    record(plain, "sm_80")
    with pytest.raises(AssertionError, match=r"because time reads .* Leave that option out\."):
        without_compiler("program(KERNEL, time='times.csv').compile('cubin')", CUDALINK_BUNDLE="b")


class TestAssemblingServedPtxIsNoMiss:
    @pytest.fixture
    def served(self, monkeypatch):
        with record_bundle("b"):
            build(KERNEL, "ptx")
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        return build(KERNEL, "ptx", cache=Bundle("b"))

    @pytest.mark.parametrize("passed_on", [copy.copy, copy.deepcopy, cudalink.ObjectCode.to_cuda_core])
    def test_in_a_link(self, served, passed_on):
        assert link(passed_on(served)).info.kernels == served.info.kernels
        with pytest.raises(CUDAError, match="CUDALINK_ON_MISS"):
            link(cudalink.ObjectCode.from_ptx(served.code))

    def test_on_the_way_to_cuda_core(self, served, mocker):
        """The PTX is newer than this driver, so `get_kernel` has to assemble it."""
        mocker.patch.object(driver, "version", return_value=(NVRTC[0], 0))
        mocker.patch.object(driver, "device_arch", return_value=Arch(80))
        assert served._load()._code.code_type == "cubin"
