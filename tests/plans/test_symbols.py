"""Faults in the symbols of a link's inputs that the linkers let pass, and reading symbols from PTX and cubins."""

import itertools
import struct
import tracemalloc

import pytest
from support import (
    KERNEL,
    NVJITLINK,
    NVRTC,
    build,
    ir,
    link,
    linker,
    needs,
    needs_link,
    needs_nvjitlink,
    needs_nvvm,
    on_one_toolchain,
    ptx,
    python,
    rdc,
)

from cudalink import InputError, LinkError, ObjectCode, formats
from cudalink.arch import KNOWN_ARCH_NUMBERS, Arch
from cudalink.formats.image import CodeUnit, Image, VariableStorage

pytestmark = pytest.mark.filterwarnings("error")
USER = 'extern __device__ int gains[8]; extern "C" __global__ void pick(int *p) { *p = gains[*p]; }'
KINDS = pytest.mark.parametrize("kinds", [("cubin", "cubin"), ("cubin", "ptx"), ("ptx", "cubin")])


@needs_link
@KINDS
def test_a_variable_in_another_memory_space(kinds):
    with pytest.raises(
        LinkError, match="'gains' is declared __device__ in 'user', but defined __constant__ in 'owner'"
    ):
        link(rdc(USER, kinds[0], name="user"), rdc("__constant__ int gains[8];", kinds[1], name="owner"))


@needs_link
@needs(NVJITLINK and NVJITLINK >= (12, 9), "an nvJitLink that links it")
@KINDS
def test_a_variable_of_another_size(kinds):
    owner = rdc("__device__ int gains[2];", kinds[1], name="owner")
    with pytest.warns(
        RuntimeWarning, match="'gains' is declared with 32 bytes in 'user', but defined with 8 in 'owner'"
    ):
        link(rdc(USER, kinds[0], name="user"), owner)
    for declared in ("gains[2]", "gains[]"):
        assert link(rdc(USER.replace("gains[8]", declared), kinds[0]), owner).info.kernels == ("pick",)


@needs_link
def test_a_mismatch_after_an_lto_link_leaves_the_process_alive():
    assert "alive" == python("""
        import contextlib
        other = 'extern "C" __device__ long shift(long a, long b) { return a + b; }'
        parts = [program(source, relocatable_device_code=True).compile("cubin") for source in (CALLER, other)]
        Linker(program(KERNEL).compile("ltoir")).link("cubin")
        for inputs in ([program(CALLER).compile("ltoir"), parts[1]], parts):
            with contextlib.suppress(LinkError):
                Linker(*inputs).link("cubin")
        print("alive")
    """)


@pytest.mark.posix
@needs_link
def test_a_clash_that_only_the_linker_sees_does_not_hang_later_links():
    """nvJitLink 12.4 refuses it, and then keeps its lock."""
    assert "('idle',)" == python("""
        import contextlib, signal
        signal.alarm(60)
        with contextlib.suppress(LinkError):
            Linker(program(KERNEL).compile("ltoir"), program(KERNEL).compile("ptx")).link("cubin")
        print(Linker(ptx()).link("cubin").info.kernels)
    """)


@needs_nvjitlink
def test_two_kernels_of_one_name():
    private = ptx().replace(b".visible ", b"")
    with pytest.warns(RuntimeWarning, match=r"More than one kernel is called 'idle' \(in 'one', 'two'\)"):
        link(ObjectCode.from_ptx(private, name="one"), ObjectCode.from_ptx(ptx(), name="two"))


@needs_link
@needs_nvvm
def test_a_kernel_in_ltoir_hides_another_of_the_same_name():
    with pytest.warns(RuntimeWarning, match="'from_ir' from 'a.ll' is used, and the definition in 'b.ptx' does not"):
        linker(build(ir(), "ltoir", "nvvm", name="a.ll"), ObjectCode.from_ptx(ptx(name="from_ir"), name="b.ptx"))


@needs_nvjitlink
@pytest.mark.parametrize("name", ["free_node", "malloc2", "cnp_mine"])
def test_a_name_that_only_starts_like_the_drivers_is_undefined(name):
    """The first link damages nvJitLink, as another library could, so that it accepts undefined symbols."""
    text = ptx().replace(b".visible", b".extern .func NAME();\n.visible").replace(b"ret;", b"call.uni NAME, ();\nret;")
    code = f"""
        import contextlib
        with contextlib.suppress(Exception):
            run_unchecked(Linker(ptx("9.9")))
        try:
            Linker(ObjectCode.from_ptx({text.replace(b"NAME", name.encode())!r})).link("cubin")
        except LinkError as error:
            print(error)
    """
    assert f"'{name}' is undefined" in python(code)


SPELLINGS = {
    "a list": ".visible .global .u32 first, twin, last;",
    "initialisers": ".visible .global .u32 first[2] = {1, 2}, second = 3, twin[] = {4};",
    "no spaces": ".visible.global.align 4 .u32 twin;",
    "an attribute": ".visible .global .attribute(.managed) .align 4 .u32 twin;",
    "comments": ".visible /* ; { */ .const // ;\n .b8 twin /* , no */ [4];",
    "a pragma": '.visible .entry twin() .pragma "nounroll"; { ret; }',
    "tuning": ".visible .entry twin(.param .u64 .ptr .global .align 8 p) .maxntid 64, 1, 1 { ret; }",
    "a result": ".visible .func(.param .b32 r)twin(.param .b32 a){ { ret; } }",
    "after a section": ".section .debug_str { .b8 0 }\n.visible .global .u32 twin;",
    "an alias": ".visible .func real() { ret; }\n.visible .func twin();\n.alias twin, real;",
}


@needs_nvjitlink
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_duplicate_is_found_however_ptx_spells_it(spelling):
    one = ObjectCode.from_ptx(ptx() + SPELLINGS[spelling].encode() + b"\n", name="one")
    assert "idle" in link(one).info.kernels
    two = ObjectCode.from_ptx(ptx(name="other") + b".visible .global .u32 twin;\n", name="two")
    with pytest.raises(LinkError, match="'twin' is defined twice: in 'one' and in 'two'"):
        linker(one, two)


def test_the_variables_of_ptx():
    text = b""".visible .global .align 16 .v4 .f32 a[2][3], b; .extern .const .b8 c[], d[0x10];
    .weak .global .f16x2 e<2>; .global .u32 private; .extern .shared .b8 pool[]; .visible .global .texref t;"""
    symbols = formats.read_image(ptx() + text, "ptx").symbols
    assert symbols.variables == {
        "a": VariableStorage("global", 96),
        "b": VariableStorage("global", 16),
        "c": VariableStorage("const", 0),
        "d": VariableStorage("const", 0),
        "e0": VariableStorage("global", 4),
        "e1": VariableStorage("global", 4),
        "t": VariableStorage("global", 0),
    }
    assert (symbols.strong, symbols.weak, symbols.undefined) == ({"idle", "a", "b", "t"}, {"e0", "e1"}, {"c", "d"})


@pytest.mark.parametrize(
    ("before", "inside", "after"),
    [
        (b"", b"mov.b64 {a, b}, c; // c\n", b""),
        (b"// banner\n", b"", b""),
        (b"", b"", b'/**/ .file 1 "a"\r\n'),
        (b"", "// é\r\n".encode(), b""),
    ],
)
@on_one_toolchain
def test_reading_ptx_takes_at_most_three_times_its_size(before, inside, after):
    count = 50_000
    text = before * count + ptx().replace(b"ret;", inside * count) + after * count + b"\0"
    assert ObjectCode.from_ptx(ptx() + "// é".encode()).info.kernels == ("idle",)
    tracemalloc.start()
    try:
        assert ObjectCode.from_ptx(text).info.kernels == ("idle",)
        assert tracemalloc.get_traced_memory()[1] < 3 * len(text)
    finally:
        tracemalloc.stop()


def packed_fatbin(kind, count, size):
    """Entries that each claim to unpack to `size` bytes. They do not unpack at all, so trying would be an error too."""
    entry = struct.pack("<H2xIQI4xHHI8xQ8xQ", kind, 64, 8, 8, 8, 7, 80, 0x8000, size) + bytes(8)
    return b"\x50\xed\x55\xba" + struct.pack("<HHQ", 1, 16, len(entry) * count) + entry * count


@pytest.mark.parametrize(
    ("data", "limit"),
    [
        (packed_fatbin(1, 1, 257 << 20), "256 MiB"),
        (packed_fatbin(1, 3, 100 << 20), "256 MiB"),
        (packed_fatbin(1, 1, 100 << 20) * 3, "256 MiB"),
        (packed_fatbin(2, 3, 1 << 30), "2 GiB"),
    ],
    ids=["one", "entries", "fatbins", "cubins"],
)
def test_packed_images_count_against_the_limits_before_they_are_unpacked(data, limit):
    with pytest.raises(InputError, match=f"'bomb' unpacks to .* over the limit of {limit}"):
        linker(ObjectCode.from_fatbin(data, name="bomb"))


@pytest.mark.parametrize(
    ("built", "target"), [(80, 87), (87, 89), (70, 72), (72, 75), (60, 62), (100, 101), (101, 103)]
)
def test_machine_code_does_not_cross_to_or_from_a_jetson(built, target):
    assert not Arch(built).serves(Arch(target), machine_code=True)
    assert Arch(built).serves(Arch(target), machine_code=False)


@needs_link
def test_a_cubin_for_a_jetsons_neighbour():
    with pytest.raises(InputError, match="built for sm_80, which cannot be linked for sm_87"):
        link(build(KERNEL), arch=87)
    # Newer linkers take it, and only change its label. The warning is an error in this module.
    with pytest.raises((LinkError, RuntimeWarning), match="built for sm_80, which cannot be linked for sm_87"):
        link(rdc(KERNEL), arch=87)


@pytest.mark.parametrize("arch", [75, 80, 90, 100, 120])
@pytest.mark.parametrize("floats", [0, 1, 256])
def test_shared_memory_is_what_the_source_declares(arch, floats):
    if arch >= 100 and NVRTC < (12, 8):
        pytest.skip("needs a newer toolkit")
    array = f"__shared__ float s[{floats}];" if floats else "extern __shared__ float s[];"
    source = f'extern "C" __global__ void k(float *p) {{ {array} s[threadIdx.x] = p[1]; __syncthreads(); *p = *s; }}'
    assert build(source, arch=arch).info.resources["k"].shared_memory == 4 * floats


def test_the_undefined_names_alone_equal_those_of_the_whole_table():
    source = """extern __device__ int gain; extern __device__ int shift(int); extern __shared__ int dynamic[];
        static __device__ int own; __device__ int defined;
        extern "C" __global__ void k(int *p) { dynamic[*p] = shift(gain + own++ + defined); printf("%d", *dynamic); }"""
    cubin = formats.read_image(rdc(source, "cubin").code, "cubin")
    assert cubin.undefined_names() == cubin.symbols.undefined == {"gain", "_Z5shifti", "vprintf"}


@pytest.mark.parametrize("kind", ["cubin", "ptx", "ltoir"])
def test_a_lone_image_is_picked_exactly_if_it_serves_the_target(kind):
    archs = [Arch(number, suffix) for number in KNOWN_ARCH_NUMBERS for suffix in ("", "a", "f")]
    image = Image()
    image.kind = kind
    for built, target in itertools.product(archs, archs):
        image.arch = built
        assert (CodeUnit((image,)).pick(target, lto=False) is image) == image.serves(target)
