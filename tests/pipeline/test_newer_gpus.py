"""A GPU that the installed compiler or linker does not know. The stand-in driver's GPU can have any architecture."""

import pytest
from support import NVJITLINK, NVRTC, TESTS, needs, needs_link, needs_nvvm, python

from cudalink.arch import NEWEST_KNOWN_RELEASE
from cudalink.backends import nvrtc

pytestmark = [
    needs_link,
    needs(NVRTC == NVJITLINK <= NEWEST_KNOWN_RELEASE, "libraries of one release that cudalink knows"),
]
NEWEST = nvrtc.supported_archs()[-1]
# No release has these: the first is of the newest family, and the second of a later one.
SAME_FAMILY, LATER_FAMILY = NEWEST // 10 * 10 + 9, 200
START = """
from cudalink.backends.base import Result
from cudalink.backends.culink import CuLink
from cudalink.cli import main
def assemble(backend, job, options):
    '''No real driver knows these GPUs. This shows what it would be given, and answers with some cubin.'''
    print("assembled", job.sources[0].units[0].images[0].arch, "for", job.arch)
    return Result(program(KERNEL).compile("cubin").code)
CuLink.run = assemble
warnings.showwarning = lambda message, *_: print("warned", "does not know" in str(message))
warnings.simplefilter("always", RuntimeWarning)
def unset(source=KERNEL, **options): return Program(source, "c++", ProgramOptions(**options))
def show(code): print(code.code_type, code.info.arch)
"""


@pytest.fixture
def on(two_gpus):
    def run(gpu, script, **environment):
        return python(f"{START}if 1:{script}", FIRST_GPU=gpu, **two_gpus(14, 0), **environment).splitlines()

    return run


def test_a_gpu_of_a_known_family_gets_that_familys_code_and_one_warning(on):
    script = """
        for target in ("cubin", "ptx", "ltoir", "cubin"):
            show(unset().compile(target, cache="cache"))
        show(Linker(unset(CALLER).compile("ltoir"), unset(CALLEE).compile("ltoir")).link("cubin"))
        show(compile_many([unset()], "cubin")[0])
        print(Kernel(unset(), "store"))
        open("k.cu", "w").write(KERNEL + "int main() {}")
        assert main("compile k.cu -o k.cubin".split()) == 0
        show(ObjectCode.from_file("k.cubin"))
        print("main" in Program.from_file("k.cu").compiled_text()["k.cu"])
    """
    shown = [f"{kind} sm_{NEWEST}" for kind in ("cubin", "ptx", "ltoir", "cubin", "cubin", "cubin")]
    assert on(SAME_FAMILY, script) == [
        "warned True", *shown, f"<Kernel store(int* out) for sm_{NEWEST}>", f"cubin sm_{NEWEST}", "False",
    ]  # fmt: skip


def test_a_gpu_of_a_later_family_gets_ptx_that_its_driver_assembles(on):
    script = """
        print(unset().compile("cubin").code_type)
        print(Linker(unset(CALLER).compile("ltoir"), unset(CALLEE).compile("ltoir")).link("cubin").code_type)
        show(unset(relocatable_device_code=True).compile("cubin"))
    """.replace("CALLER", "KERNEL")
    assembled = f"assembled sm_{NEWEST} for sm_{LATER_FAMILY}"
    assert on(LATER_FAMILY, script) == ["warned True", assembled, "cubin", assembled, "cubin", f"ptx sm_{NEWEST}"]


def test_the_report_names_both_fallbacks_and_a_bundle_keeps_neither(on):
    script = f"""
        print(unset().compile("cubin").report.fallbacks)
        with record_bundle("b"):
            unset().compile("ptx")
        report = unset(arch="compute_{NEWEST}").compile("ptx", cache=Bundle("b")).report
        print(report.origin, report.fallbacks)
    """
    assert on(LATER_FAMILY, script)[-2:] == ["('older architecture', 'PTX assembled')", "bundle ()"]


def test_the_command_line_writes_no_ptx_into_a_cubin_file(on):
    script = """
        open("k.cu", "w").write(KERNEL)
        print(main("compile k.cu -rdc -o k.cubin".split()), os.path.exists("k.cubin"))
    """
    assert on(LATER_FAMILY, script)[-1] == "1 False"


@needs_nvvm
def test_nvvm_ir(on):
    script = f"""
        sys.path.append({str(TESTS)!r})
        from released import IR
        show(Program(IR, "nvvm").compile("ptx"))
    """
    assert on(SAME_FAMILY, script) == ["warned True", f"ptx sm_{NEWEST}"]


def test_an_architecture_that_is_named_or_too_old_gets_no_other(on):
    script = f"""
        for options, variable in (({{"arch": {LATER_FAMILY}}}, ""), ({{}}, "{LATER_FAMILY}"), ({{}}, "")):
            os.environ["CUDALINK_ARCH"] = variable
            try:
                unset(**options).compile("ptx")
            except NVRTCError as error:
                print("is not supported" in str(error))
    """
    assert on(35, script) == ["True"] * 3


def test_a_handle_is_for_the_older_architecture_too(on):
    assert on(SAME_FAMILY, 'print(bool(Linker(unset().compile("ltoir")).handle))')[-1] == "True"


@pytest.mark.parametrize(("known", "shown"), [(75, "ptx sm_80"), (86, "refused")])
def test_a_bundles_build_comes_first_only_if_it_is_nearer_than_the_compilers(on, known, shown):
    """One toolchain both records and compiles here, so its list of architectures is cut short."""
    script = f"""
        from cudalink.backends.nvrtc import Nvrtc
        source = "#if __CUDA_ARCH__ != 800\\n#error\\n#endif\\n" + KERNEL
        with record_bundle("b"):
            unset(source, arch="compute_80").compile("ptx")
        Nvrtc.supported_archs = lambda self: [{known}]
        try:
            show(unset(source).compile("ptx", cache=Bundle("b")))
        except NVRTCError:
            print("refused")
    """
    assert on(LATER_FAMILY, script)[-1] == shown


@pytest.mark.parametrize(("gpu", "kind"), [(SAME_FAMILY, "cubin"), (LATER_FAMILY, "ptx")])
def test_a_recording_holds_the_architecture_that_was_built(on, gpu, kind):
    script = f"""
        with record_bundle("b"):
            unset(relocatable_device_code=True).compile("cubin")
        os.environ["CUDALINK_ON_MISS"] = "error"
        show(unset(relocatable_device_code=True).compile("cubin", cache=Bundle("b")))
        os.environ["CUDALINK_ARCH"] = "{NEWEST}"
        show(unset(relocatable_device_code=True).compile("{kind}", cache=Bundle("b")))
    """
    assert on(gpu, script) == ["warned True", *[f"{kind} sm_{NEWEST}"] * 2]


@needs(88 not in nvrtc.supported_archs(), "a toolkit that lacks sm_88")
def test_the_gpus_own_family_comes_before_a_newer_jetson(on):
    assert on(88, 'show(unset().compile("cubin"))')[-1] == "cubin sm_86"


@needs(NVRTC >= (13, 3), "Tile C++")
def test_tile_code_and_a_link_of_specific_inputs_get_no_other_architecture(on):
    script = f"""
        specific = ObjectCode.from_ptx(ptx().code.replace(b"sm_80", b"sm_{SAME_FAMILY}"))
        for build in (unset(tile=True).compile, Linker(specific, backend="nvJitLink").link):
            try:
                build("cubin")
            except CUDAError as error:
                print("sm_{SAME_FAMILY} is not supported" in str(error))
    """
    assert on(SAME_FAMILY, script) == ["True"] * 2
