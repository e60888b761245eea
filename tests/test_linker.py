import io
import pickle
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from support import (
    CALLEE,
    CALLER,
    KERNEL,
    NVJITLINK,
    NVRTC,
    TEMPLATE,
    build,
    link,
    linker,
    needs,
    needs_blackwell,
    needs_link,
    needs_nvcc,
    needs_nvjitlink,
    plan_of,
    ptx,
    python,
    rdc,
    tool,
)

from cudalink import CUDAError, InputError, Linker, LinkError, ObjectCode, ToolchainError
from cudalink.pipeline.running import LocalRunner
from cudalink.toolchain import libraries

pytestmark = [needs_nvjitlink, pytest.mark.filterwarnings("error")]
# The last goes around the checks, and stands for a rejection that they did not foresee.
WAYS_IN = [
    "bad.link('cubin')",
    "bad.handle",
    "run_unchecked(bad)",
]
OTHER = KERNEL.replace("store", "other")
UNDEFINED = (
    ptx().replace(b".visible", b".extern .func absent();\n.visible").replace(b"ret;", b"call.uni absent, ();\nret;")
)


@needs_link
@pytest.mark.parametrize("first", ["cubin", "ptx", "ltoir"])
@pytest.mark.parametrize("second", ["cubin", "ptx", "ltoir"])
def test_kinds_mix(first, second):
    info = link(rdc(CALLER, first), rdc(CALLEE, second)).info
    assert (info.kernels, info.undefined_symbols, info.relocatable) == (("caller",), (), False)


@needs_link
def test_a_linker_is_reusable_and_keeps_template_names():
    with linker(build(TEMPLATE, "ltoir", names=["fill<1>", "fill<2>"]), kernels_used="fill<2>", verbose=True) as reused:
        cubin, text = reused.link("cubin"), reused.link("ptx")
        assert int(reused.handle)
    assert cubin.info.kernels == text.info.kernels == (cubin.symbol_mapping["fill<2>"].decode(),)
    assert "\0" not in reused.get_info_log()
    with pytest.raises(RuntimeError, match="closed"):
        reused.link("cubin")


def test_bad_arguments():
    with pytest.raises(ValueError, match="At least one"):
        Linker()
    with pytest.raises(TypeError, match="Unpack"):
        Linker([ObjectCode.from_ptx(ptx())])
    with pytest.raises(FileNotFoundError, match="absent.ptx"):
        linker(ObjectCode.from_ptx("absent.ptx"))
    with pytest.raises(InputError, match="Pass code as bytes"):
        linker(ObjectCode.from_ptx(ptx().decode()))


def test_lto_false_with_ltoir():
    with pytest.raises(ValueError, match="'fast' carries LTO-IR"):
        linker(build(KERNEL, "ltoir", name="fast"), link_time_optimization=False)


def test_lto_true_without_ltoir_warns_once():
    with pytest.warns(RuntimeWarning, match="no input carries LTO-IR") as caught:  # noqa: PT031
        reused = linker(ObjectCode.from_ptx(ptx()), link_time_optimization=True)
        assert reused.link("cubin") == reused.link("cubin") == link(ObjectCode.from_ptx(ptx()))
    assert [warning.filename for warning in caught] == [linker.__code__.co_filename]


@pytest.mark.parametrize(
    ("target", "options", "says"),
    [
        ("ptx", {}, "'plain' has none"),
        ("ltoir", {}, "'plain' has none"),
        ("ptx", {"ptx": False}, "contradicts"),
        ("cubin", {"ptx": True}, "contradicts"),
        ("cubin", {"arch": "compute_80"}, "use sm_80"),
    ],
)
def test_contradictions(target, options, says):
    with pytest.raises(ValueError, match=says):
        link(build(KERNEL, "ltoir"), ObjectCode.from_ptx(ptx(), name="plain"), target=target, **options)


@needs(NVJITLINK and NVJITLINK >= (13, 3), "nvJitLink 13.3")
def test_incremental_and_ltoir_outputs_link_again():
    assert link(link(rdc(CALLER), incremental=True), rdc(CALLEE)).info.kernels == ("caller",)
    assert link(link(rdc(CALLER, "ltoir"), rdc(CALLEE, "ltoir"), target="ltoir")).info.kernels == ("caller",)


def test_a_non_relocatable_cubin_is_refused_unless_alone():
    whole = build(KERNEL, name="whole")
    assert link(whole, arch=86).code == whole.code
    with pytest.raises(InputError, match="'whole' is not relocatable.*relocatable_device_code=True"):
        link(ObjectCode.from_ptx(ptx()), whole)
    with pytest.raises(InputError, match="'whole' was built for sm_80.*sm_90"):
        link(whole, arch=90)


@pytest.mark.parametrize("kinds", [("cubin", "cubin"), ("cubin", "ptx"), ("ptx", "ptx")])
@pytest.mark.parametrize(
    ("source", "symbol"), [(CALLEE, "shift"), ("__device__ int table[2] = {10};", "table"), (KERNEL, "store")]
)
def test_a_strong_symbol_defined_twice(kinds, source, symbol):
    changed = source.replace("10", "11").replace("42", "43")
    with pytest.raises(LinkError, match=f"'{symbol}' is defined twice: in 'one' and in 'two'"):
        link(rdc(source, kinds[0], name="one"), rdc(changed, kinds[1], name="two"))


@needs_link
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", pytest.param("sm_100", marks=needs_blackwell)])
@pytest.mark.parametrize("kind", ["cubin", "ptx"])
def test_weak_static_and_shared_symbols_may_repeat(arch, kind):
    common = """template <class T> __noinline__ __device__ T twice(T x) { return x + x; }
    static __device__ int counter; inline __device__ int total; extern __shared__ int pool[];
    extern "C" __global__ void NAME(int *p) {
        *p = twice(*p) + counter++ + total++ + pool[0] + 1.0 / p[1]; printf(".");
    }"""
    parts = [
        rdc(common.replace("NAME", name), target, arch=arch, name=name)
        for name, target in (("a", "cubin"), ("b", kind))
    ]
    assert link(*parts, arch=arch).info.kernels == ("a", "b")


@needs_link
@pytest.mark.parametrize("kind", ["cubin", "ptx", "ltoir"])
def test_identical_inputs_are_linked_once(kind):
    assert link(rdc(CALLER, kind), rdc(CALLEE, kind), rdc(CALLEE, kind)) == link(rdc(CALLER, kind), rdc(CALLEE, kind))


@needs_link
@pytest.mark.parametrize("kind", ["cubin", "ltoir"])
def test_kernels_used(kind):
    parts = rdc(KERNEL, kind), rdc(OTHER, kind)
    assert link(*parts, kernels_used="s*re").info.kernels == ("store",)
    with pytest.warns(RuntimeWarning, match="'typo', which matches no kernel"):
        assert link(*parts, kernels_used=["store", "typo"]).info.kernels == ("store",)
    with pytest.raises(InputError, match="'typo', 'slip', which matches no kernel"):
        link(*parts, kernels_used=["typo", "slip"])


@needs_link
def test_a_kernel_that_does_not_come_out(mocker):
    run = LocalRunner.run_once
    mocker.patch.object(
        LocalRunner, "run_once", lambda self, job, how: run(self, replace(job, sources=job.sources[:1]), how)
    )
    with pytest.raises(LinkError, match="'other' of 'second' is missing"):
        link(rdc(KERNEL), rdc(OTHER, name="second"))


@needs_link
def test_a_link_that_leaves_nothing_is_not_silent():
    with pytest.warns(RuntimeWarning, match="left no kernel"):
        link(rdc(CALLEE, "ltoir", arch=90), arch=90)
    with pytest.raises(LinkError, match="variables_used"):
        link(rdc(KERNEL, "ltoir"), rdc("__device__ int flag;"), variables_used="flag")


@needs_link
@pytest.mark.parametrize("kind", ["cubin", "ptx", "ltoir"])
@pytest.mark.parametrize("keep", [0, 0.003, 0.02, 0.5, 0.97])
def test_a_cut_short_input_is_named(kind, keep):
    data = rdc(KERNEL, kind).code
    cut = getattr(ObjectCode, f"from_{kind}")(data[: int(len(data) * keep)], name="cut")
    with pytest.raises(CUDAError, match="'cut'") as caught:
        link(rdc(OTHER, kind, name="fine"), cut)
    assert "'fine'" not in str(caught.value)


@pytest.mark.parametrize("label", ["ptx", "ltoir", "fatbin", "object", "library"])
def test_a_mislabelled_input(label):
    with pytest.raises(InputError, match="'odd' was given as .* holds a cubin; use ObjectCode.from_cubin"):
        link(getattr(ObjectCode, f"from_{label}")(rdc(KERNEL).code, name="odd"))


@pytest.mark.parametrize("label", ["cubin", "ptx", "ltoir", "fatbin", "object", "library"])
def test_junk_is_named(label):
    with pytest.raises(CUDAError, match="'junk'"):
        link(ObjectCode.from_ptx(ptx()), getattr(ObjectCode, f"from_{label}")(b"not device code " * 20, name="junk"))


def test_a_fatbin_header_over_noise():
    header = bytes.fromhex("50ed55ba01001000") + (512).to_bytes(8, "little")
    with pytest.raises(InputError, match="'noise' is damaged"):
        link(ObjectCode.from_fatbin(header + bytes(range(256)) * 2, name="noise"))


def test_an_undefined_symbol_is_blamed_on_its_user():
    from cuda.bindings.nvjitlink import nvJitLinkError

    failing = linker(ObjectCode.from_ptx(UNDEFINED, name="user"), ObjectCode.from_ptx(ptx(name="b"), name="bystander"))
    with pytest.raises(nvJitLinkError, match="'absent' is undefined, and 'user' uses it") as caught:
        failing.link("cubin")
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, LinkError)
    assert isinstance(error, nvJitLinkError)
    assert (str(error), error.log) == (str(caught.value), failing.get_error_log())
    assert "bystander" not in str(error)
    assert "\0" not in str(error)
    assert libraries.load("nvJitLink").path in str(error)


@needs_link
@pytest.mark.parametrize("kind", ["cubin", "ptx", "ltoir"])
def test_an_input_for_another_arch(kind):
    with pytest.raises(LinkError, match="'hopper' was built for sm_90, which cannot be linked for sm_80"):
        link(rdc(OTHER, kind), rdc(KERNEL, kind, arch=90, name="hopper"))


@pytest.mark.parametrize("arch", ["sm_10", "sm_77", "sm_999", "sm_80a"])
def test_an_arch_that_the_linker_lacks(arch):
    with pytest.raises(LinkError, match=rf"{arch} is not supported by nvJitLink .* knows sm_\d+ to sm_\d+"):
        link(ObjectCode.from_ptx(ptx()), arch=arch, backend="nvJitLink")


def test_ptx_newer_than_the_linker():
    with pytest.raises(
        LinkError, match=r"(?s)'new' is PTX from CUDA 13.9, too new for nvJitLink {}\.{}.*pip".format(*NVJITLINK)
    ):
        link(ObjectCode.from_ptx(ptx("9.9"), name="new"))


@needs(NVJITLINK and NVJITLINK < NVRTC, "an nvJitLink older than NVRTC")
@pytest.mark.parametrize("kind", ["cubin", "ptx", "ltoir"])
def test_nvrtc_newer_than_the_linker(kind):
    versions = r"CUDA {}\.{}, too new for nvJitLink {}\.{}".format(*NVRTC, *NVJITLINK)
    with pytest.raises(LinkError, match=rf"(?s)'new' is .* from {versions}.*nvidia-nvjitlink-cu12>="):
        link(rdc(KERNEL, kind, name="new"), backend="nvJitLink")


@needs(NVJITLINK == (12, 4), "nvJitLink 12.4")
def test_options_newer_than_the_linker():
    with pytest.raises(LinkError, match="no_cache .* needs CUDA 12.5 .* nvJitLink 12.4"):
        link(ObjectCode.from_ptx(ptx()), no_cache=True)
    with pytest.raises(ToolchainError, match="incremental needs nvJitLink 13.2 .* 12.4"):
        link(ObjectCode.from_ptx(ptx()), incremental=True)


def test_an_unknown_flag_is_named():
    with pytest.raises(LinkError, match=r"extra_flags \(-bogus\)"):
        link(ObjectCode.from_ptx(ptx()), lineinfo=True, extra_flags="-bogus")


@pytest.mark.parametrize("call", ["link('cubin')", "handle"])
def test_an_unknown_flag_in_an_lto_link_leaves_the_process_alive(call):
    code = f"""
        try:
            Linker(program(KERNEL).compile("ltoir"), options=LinkerOptions(extra_flags="-bogus")).{call}
        except LinkError as error:
            print(error)
    """
    assert "-bogus" in python(code)


def damaged_cubins():
    """A relocatable cubin, again and again, each time with one entry of a table pointing far outside the file."""
    source = '__device__ int t[4] = {1}; extern "C" __global__ void k(int *p) { *p = t[*p]; }'
    whole = rdc(source).code
    elf = pytest.importorskip("elftools.elf.elffile").ELFFile(io.BytesIO(whole))
    code, info, symbols = (
        elf["e_shoff"] + 64 * elf.get_section_index(name) for name in (".text.k", ".nv.info", ".symtab")
    )
    places = {
        "section name": code,
        "section info": code + 44,
        "alignment": code + 48,
        "offset": info + 24,
        "entry size": symbols + 56,
        "symbol name": elf.get_section_by_name(".symtab")["sh_offset"] + 24,
        "relocation": elf.get_section_by_name(".rel.text.k")["sh_offset"] + 12,
    }
    for what, at in places.items():
        data = bytearray(whole)
        struct.pack_into("<I", data, at, 0x7FFFFFF0)
        yield what, data


@needs_link
def test_a_cubin_whose_tables_point_outside_it_leaves_the_process_alive(tmp_path):
    for what, data in damaged_cubins():
        (tmp_path / what).write_bytes(data)
    code = """
        for name in os.listdir():
            try:
                Linker(ptx(), ObjectCode.from_cubin(name), options=LinkerOptions(arch=80)).link("cubin")
            except CUDAError as error:
                assert f"'{name}'" in str(error), error
                print(name, "damaged" in str(error), sep=": ")
    """
    refused = python(code).splitlines()
    assert {"section name: True", "alignment: True", "relocation: True"} <= set(refused)


@needs_link
@pytest.mark.parametrize("arch", [80, 90, pytest.param(100, marks=needs_blackwell)])
@pytest.mark.parametrize("options", [{}, {"debug": True}, {"lineinfo": True}])
def test_sound_inputs_are_linked_in_this_process(arch, options, monkeypatch):
    # An earlier test may have left every link of this process risky. This one runs none.
    monkeypatch.setattr("cudalink.backends.nvjitlink.stuck_thread", None)
    source = f"""{CALLEE} __constant__ int c[2]; __device__ int zeros[99999]; extern __shared__ int pool[];
    __global__ void k(int *p) {{
        __shared__ int s[9999]; s[*p] = 1; printf("%d", s[1] + c[*p] + zeros[*p] + *pool);
    }}"""
    job = plan_of(linker(rdc(CALLER, "ptx", arch=arch), rdc(source, arch=arch, **options), arch=arch)).job
    assert not job.backend.is_risky(job)


def test_accents_in_ptx_paths_and_strings(tmp_path):
    path = tmp_path / "mon répertoire" / "noyau é.ptx"
    path.parent.mkdir()
    path.write_bytes(ptx() + '.file 1 "/données/é.cu" // naïve\n'.encode())
    assert link(ObjectCode.from_ptx(path), lineinfo=True).info.kernels == ("idle",)


@pytest.mark.parametrize("through", WAYS_IN)
def test_a_rejected_cubin_does_not_hang_other_threads(through):
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        hopper = Program(KERNEL, "c++", ProgramOptions(arch=90, relocatable_device_code=True)).compile("cubin")
        bad = Linker(hopper, options=LinkerOptions(arch=80), backend="nvJitLink")
        try:
            {through}
        except (LinkError, cudalink.backends.base.NativeFailure):
            print(ThreadPoolExecutor().submit(Linker(ptx()).link, "cubin").result(60).info.kernels, flush=True)
        os._exit(0)
    """
    assert python(code) == "('idle',)"


@pytest.mark.parametrize("through", WAYS_IN)
def test_rejected_ptx_does_not_make_undefined_symbols_legal(through):
    code = f"""
        undefined = ObjectCode.from_ptx({UNDEFINED!r})
        bad = Linker(ptx("9.9"))
        for attempt in (lambda: {through},
                        lambda: Linker(undefined).link("cubin")):
            try:
                attempt()
            except (LinkError, cudalink.backends.base.NativeFailure):
                print("refused")
    """
    assert python(code).split() == ["refused"] * 2


@needs_link
def test_a_cubin_that_cannot_be_read_still_links(mocker):
    parts = rdc(CALLER), rdc(CALLEE)
    expected = link(*parts)
    mocker.patch("cudalink.formats.cubin.Cubin.toolkit", None)
    assert link(*parts) == expected


def test_threads_share_a_linker_while_it_is_closed():
    shared, started = linker(ObjectCode.from_ptx(ptx())), threading.Semaphore(0)
    expected = shared.link("cubin")

    def link_until_closed():
        with pytest.raises(RuntimeError, match="closed"):  # noqa: PT012
            while True:
                assert shared.link("cubin") == expected
                started.release()

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(link_until_closed) for _ in range(4)]
        for _ in range(20):
            started.acquire(timeout=5)
        shared.close()
        assert [future.result() for future in futures] == [None] * 4


@needs_nvcc
class TestNvccOutput:
    HOSTED = f"""{CALLEE} {TEMPLATE} template __global__ void fill<1>(int *);
    static __global__ void hidden() {{}} void host() {{ hidden<<<1, 1>>>(); }}"""

    @pytest.mark.parametrize(
        ("suffix", "flags"),
        [
            (".o", ["-dc", "-arch=sm_80"]),
            (".o", ["-dc", "-arch=sm_80", "-G"]),
            (".o", ["-dc", "-arch=compute_75"]),
            (".o", ["-dc", "-dlto", "-arch=sm_80"]),
            (".fatbin", ["-fatbin", "-rdc=true", "-arch=sm_80", "-compress-mode=speed"]),
            (".fatbin", ["-fatbin", "-rdc=true", "-gencode=arch=compute_75,code=[sm_75,sm_80,sm_90]"]),
        ],
    )
    @pytest.mark.parametrize("caller", ["cubin", "ltoir"])
    def test_valid_links(self, nvcc, suffix, flags, caller):
        assert (
            "caller" in link(rdc(CALLER, caller), ObjectCode.from_file(nvcc(self.HOSTED, suffix, *flags))).info.kernels
        )

    def test_archives_with_host_only_members(self, nvcc):
        members = [
            nvcc(self.HOSTED, ".o", "-dc", "-arch=sm_80"),
            nvcc("int plain() { return 1; }", ".o", "-c", "-arch=sm_90"),
            nvcc("int plainer() { return 2; }", ".o", "-c", "-x", "c++"),
        ]
        subprocess.run(["ar", "rcs", "all.a", *members], check=True)
        assert "caller" in link(rdc(CALLER), ObjectCode.from_library("all.a")).info.kernels
        with pytest.raises(LinkError, match=r"defined twice: in 'mine' and in 'all.a' \(member unit\d+.o\)"):
            link(rdc(CALLEE, name="mine"), ObjectCode.from_library("all.a"))
        with pytest.raises(InputError, match="no device code"):
            link(ObjectCode.from_object(members[2]))

    @pytest.mark.parametrize("kind", ["cubin", "ltoir"])
    @pytest.mark.parametrize("arch", [80, 90])
    def test_the_device_runtime(self, kind, arch):
        source = '__global__ void child() {} extern "C" __global__ void parent() { child<<<1, 1>>>(); }'
        parent = rdc(source, kind, arch=arch)
        assert "parent" in link(parent, ObjectCode.from_file(tool("libcudadevrt.a")), arch=arch).info.kernels
        with pytest.raises(LinkError, match="libcudadevrt.a"):
            link(parent, arch=arch)

    def test_ltoir_inside_an_object_counts(self, nvcc):
        parts = [
            ObjectCode.from_object(nvcc(source, ".o", "-dc", "-dlto", "-arch=sm_80")) for source in (CALLER, CALLEE)
        ]
        assert b"call" not in link(*parts, target="ptx").code.replace(b"caller", b"")

    @pytest.mark.parametrize(("suffix", "flag"), [(".o", "-c"), (".fatbin", "-fatbin")])
    def test_whole_program_containers_are_refused(self, nvcc, suffix, flag):
        with pytest.raises(InputError, match=f"{suffix}' is not relocatable"):
            link(rdc(OTHER), ObjectCode.from_file(nvcc(KERNEL, suffix, flag, "-arch=sm_80")))

    def test_cut_short_containers_are_refused(self, nvcc, tmp_path):
        members = [nvcc(source, ".o", "-dc", "-arch=sm_80") for source in (CALLER, CALLEE)]
        subprocess.run(["ar", "rcs", "two.a", *members], check=True)
        archive, member = (tmp_path / "two.a").read_bytes(), members[1].read_bytes()
        for cut in (
            ObjectCode.from_object(member[: len(member) // 2]),
            ObjectCode.from_library(archive[: len(archive) // 2]),
            ObjectCode.from_library(archive[: archive.index(member) - 60]),
        ):
            with pytest.raises(InputError, match=r"input 2 \(unnamed\) is truncated"):
                link(rdc(OTHER), cut)
