"""A function whose type differs between the inputs of a link. nvlink is the oracle."""

import itertools
import random
import struct
import subprocess
import warnings

import pytest
from support import KERNEL, NVJITLINK, link, linker, needs, needs_link, needs_nvcc, ptx, python, rdc, tool

from cudalink import LinkError, ObjectCode, formats
from cudalink.formats.image import PassedValue, Prototype

pytestmark = [needs_link, pytest.mark.filterwarnings("error")]
needs_lax_linker = needs(NVJITLINK and NVJITLINK >= (12, 9), "an nvJitLink that links a mismatch")
KINDS = pytest.mark.parametrize("kinds", list(itertools.product(("cubin", "ptx"), repeat=2)), ids="-".join)
STRUCTS = "struct One { int a; }; struct Pair { int a, b; }; struct Wide { double a; }; struct Odd { char a[3]; };\n"
PRIVATE = ".func f(.param .b64 a) { ret; }\n.visible .func g() { .param .b64 a; call f, (a); ret; }"
TYPES = ["char", "int", "float", "double", "int *", "One", "Pair", "Wide", "Odd"]


def caller(result="int", *parameters):
    arguments = ", ".join(f"*({parameter} *)p" for parameter in parameters)
    store = "" if result == "void" else f"*({result} *)p ="
    return f"""{STRUCTS}extern "C" __device__ {result} f({", ".join(parameters)});
    extern "C" __global__ void run(void *p) {{ {store} f({arguments}); }}"""


def callee(result="int", *parameters, weak=False):
    attributes = "__attribute__((weak)) __noinline__" if weak else ""
    body = "" if result == "void" else "return {};"
    return f'{STRUCTS}extern "C" {attributes} __device__ {result} f({", ".join(parameters)}) {{ {body} }}'


def by_hand(text, name="hand"):
    return ObjectCode.from_ptx(ptx(name=f"{name}_kernel") + text.encode() + b"\n", name=name)


def verdict(*codes, **options):
    with warnings.catch_warnings(record=True, action="always") as warned:
        try:
            linker(*codes, **options)
        except LinkError:
            return "refused"
    return "warned" if warned else "accepted"


def nvlink_accepts(*paths):
    command = [tool("nvcc"), "-dlink", "-cubin", "-arch=sm_80", *paths, "-o", "linked.cubin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 or "doesn't match" in done.stderr
    return done.returncode == 0


@KINDS
def test_a_call_that_cannot_work_is_refused(kinds):
    user = rdc(caller("int", "int"), kinds[0], name="user")
    owner = rdc(callee("double", "double", "Odd"), kinds[1], name="owner")
    for codes in ((user, owner), (owner, user)):
        with pytest.raises(LinkError) as raised:
            linker(*codes)
        assert str(raised.value).startswith(
            "'f' is declared in 'user' as (4-byte scalar) -> 4-byte scalar, "
            "but defined in 'owner' as (8-byte scalar, 3-byte struct) -> 8-byte scalar. "
        )


@KINDS
@pytest.mark.parametrize(
    ("called", "defined", "expected"),
    [
        (("int", "int"), ("int", "int"), "accepted"),
        (("void",), ("void",), "accepted"),
        (("int", "char"), ("float", "float"), "accepted"),
        (("int", "Pair"), ("int", "Wide"), "accepted"),
        (("void", "int"), ("int", "int"), "warned"),
        (("int", "int", "int"), ("int", "int"), "warned"),
        (("int", "One"), ("int", "int"), "warned"),
        (("int", "int"), ("void", "int"), "refused"),
        (("int", "int"), ("int", "int", "int"), "refused"),
        (("int", "int"), ("int", "int *"), "refused"),
        (("Pair", "int"), ("One", "int"), "refused"),
    ],
)
def test_a_call_that_may_work_is_only_warned_about(kinds, called, defined, expected):
    assert verdict(rdc(caller(*called), kinds[0]), rdc(callee(*defined), kinds[1])) == expected


@needs_nvcc
def test_a_mismatch_is_reported_exactly_where_nvlink_reports_it(tmp_path):
    chance = random.Random(1)
    seen = set()
    for _ in range(20):
        called = [chance.choice(["void", *TYPES]), *chance.choices(TYPES, k=chance.randrange(4))]
        defined = list(called)
        defined[chance.randrange(len(called))] = chance.choice(TYPES)
        sources = caller(*called), callee(*defined[: chance.choice([None, None, 2])], weak=chance.random() < 0.3)
        paths = [tmp_path / "caller.cubin", tmp_path / "callee.cubin"]
        for path, source in zip(paths, sources, strict=True):
            path.write_bytes(rdc(source).code)
        (found,) = {verdict(*(rdc(source, kind) for source in sources)) for kind in ("cubin", "ptx")}
        assert (found == "accepted") == nvlink_accepts(*paths), sources
        seen.add(found)
    assert seen == {"accepted", "warned", "refused"}


@needs_nvcc
@needs(tool("libnvvm.so.4") and tool("libcudadevrt.a"), "the wheels of libNVVM and the runtime")
def test_objects_of_nvcc_are_refused_unless_lto_takes_them(nvcc, tmp_path):
    flags = ("-dc", "-gencode=arch=compute_80,code=[sm_80,lto_80]")
    paths = [nvcc(source, ".o", *flags) for source in (caller("int", "int"), callee("int", "double"))]
    codes = [ObjectCode.from_file(path) for path in paths]
    assert (nvlink_accepts(*paths), verdict(*codes)) == (False, "refused")
    # The wheels do not put libNVVM where nvlink looks for it.
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64/libnvvm.so").symlink_to(tool("libnvvm.so.4"))
    with_lto = ["-dlto", "-nvvmpath", tmp_path, tool("libcudadevrt.a")]
    subprocess.run([tool("nvlink"), "-arch=sm_80", *paths, *with_lto, "-o", "linked.cubin"], check=True)
    with pytest.warns(RuntimeWarning, match="'f' is declared") as warned:
        link(codes[0], rdc(callee("int", "double")), link_time_optimization=True)
    assert len(warned) == 1
    assert verdict(*codes, link_time_optimization=True) == "warned"


def test_the_result_type_of_a_mangled_name():
    sources = caller("int", "int"), callee("double", "int")
    with pytest.raises(LinkError, match=r"'_Z1fi' \(f.*\) is declared"):
        linker(*(rdc(source.replace('extern "C" __device__', "__device__").replace('"C"  ', "")) for source in sources))


@KINDS
def test_a_variable_that_is_called(kinds):
    owner = rdc("__device__ int f;", kinds[1], name="owner")
    with pytest.raises(LinkError, match="'f' is declared .* but defined in 'owner' as a variable"):
        linker(rdc(caller(), kinds[0]), owner)


@KINDS
def test_a_function_that_is_declared_as_a_variable(kinds):
    """nvJitLink would crash the process."""
    user = rdc("extern __device__ int f; __global__ void k(int *p) { *p = f; }", kinds[0])
    with pytest.raises(LinkError, match="'f' is declared .* as a variable"):
        linker(user, rdc('extern "C" __device__ int f() { return 1; }', kinds[1]))


@pytest.mark.parametrize("kind", ["cubin", "ptx"])
def test_the_definition_that_wins_is_the_one_that_counts(kind):
    user = rdc(caller("int", "int"), kind)
    weak = by_hand(".weak .func f(.param .b64 a) { ret; }", name="weak")
    assert verdict(user, weak) == "refused"
    with pytest.warns(RuntimeWarning, match="'f' is defined in 'weak' as .* but defined in 'strong' as"):
        linker(user, weak, rdc(callee("int", "int"), kind, name="strong"))


def test_declarations_that_differ_with_no_definition_in_sight():
    other = rdc(caller("int", "double").replace("run", "walk"))
    assert verdict(rdc(caller("int", "int")), other, rdc(callee("int", "int"), "ltoir")) == "warned"


def test_a_private_function_of_the_same_name_is_another_function():
    assert verdict(rdc(caller()), by_hand(PRIVATE), rdc(callee())) == "accepted"


@needs(NVJITLINK and NVJITLINK >= (13, 2), "incremental links")
@pytest.mark.parametrize("step", [1, -1])
def test_one_cubin_may_have_a_private_and_a_public_function_of_one_name(step):
    both = link(*[by_hand(PRIVATE), rdc(callee())][::step], incremental=True)
    assert verdict(rdc(caller()), both) == "accepted"


def test_ptx_that_only_declares_it_is_not_refused():
    """nvlink accepts that, because the assembler leaves the declaration out."""
    declares = by_hand(".extern .func f(.param .b64 a); // call f, (a);\n.func g() { ret; }\n.func h() { call g; }")
    assert verdict(declares, rdc(callee("int", "int", "int"))) == "warned"


@pytest.mark.parametrize("arch", [80, 90])
@KINDS
def test_what_cannot_be_read_is_not_judged(kinds, arch):
    user = caller("int", "int").replace("f(int)", "f(int, ...)")
    codes = rdc(user, kinds[0], arch=arch), rdc(callee("int", "int", "..."), kinds[1], arch=arch)
    assert link(*codes, arch=arch).info.kernels == ("run",)


def test_one_side_that_cannot_be_read_is_enough():
    """To the assembler, a vector of two words is one 64-bit scalar."""
    assert verdict(rdc(caller("void", "double")), by_hand(".visible .func f(.reg .v2 .b32 a) { ret; }")) == "accepted"
    assert verdict(by_hand(".extern .func f(.reg .v2 .b32 a);"), rdc(callee("void", "double"))) == "accepted"


def test_a_table_of_prototypes_with_another_layout_is_not_read():
    code = rdc(callee()).code
    table = formats.read_image(code, "cubin").elf.sections_by_name()[".nv.prototype"]
    changed = code.replace(struct.pack("<QQ", table.offset, table.size), struct.pack("<QQ", table.offset, 12))
    assert formats.read_image(changed, "cubin").prototype("f") is None


@pytest.mark.parametrize(
    ("heading", "expected"),
    [
        ("f", Prototype((), ())),
        ("f( ) .noreturn", Prototype((), ())),
        ("(.reg .u32 r)f(.reg.f64 a)", Prototype((PassedValue("scalar", 4),), (PassedValue("float", 8),))),
        ("f(.param .align 8 /* , */\n.b8 a [12])", Prototype((), (PassedValue("struct", 12),))),
        ("f(.param .b32 a[3])", None),
        ("f(.reg .v2 .b32 a)", None),
        ("f(.param .b8 rest[])", None),
        (".attribute(.unified(1, 2)) f(.param .b32 a)", None),
    ],
)
def test_the_headings_of_ptx(heading, expected):
    image = formats.read_image(by_hand(f".visible .func {heading} {{ ret; }}").code, "ptx")
    assert image.prototype("f") == expected


@needs_lax_linker
@pytest.mark.parametrize("kinds", [("ltoir", "cubin"), ("ptx", "ltoir")])
def test_a_mismatch_between_ltoir_and_plain_code_warns_on_a_hit_too(kinds, tmp_path):
    sources = caller("int", "int"), callee("double", "double")
    codes = [rdc(source, kind, name=kind) for source, kind in zip(sources, kinds, strict=True)]
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="'f' has other .* in '(cubin|ptx)' than in the LTO-IR of 'ltoir'"):
            link(*codes, cache=tmp_path)
    assert link(rdc(sources[0], kinds[0]), rdc(callee("int", "int"), kinds[1])).info.kernels == ("run",)


@needs_lax_linker
@KINDS
def test_ltoir_is_not_blamed_for_a_mismatch_between_other_inputs(kinds):
    codes = rdc(KERNEL, "ltoir"), rdc(caller("void", "int"), kinds[0]), rdc(callee("int", "int"), kinds[1])
    with pytest.warns(RuntimeWarning) as warned:
        link(*codes)
    assert len(warned) == 1


@needs_lax_linker
@pytest.mark.parametrize("with_lto", [False, True])
def test_a_mismatch_that_is_let_through_after_an_lto_link_leaves_the_process_alive(with_lto):
    assert "alive" == python(f"""
        sources = {caller("void", "int"), callee("int", "int")!r}
        parts = [program(source, relocatable_device_code=True).compile("cubin") for source in sources]
        ltoir = program(KERNEL).compile("ltoir")
        Linker(ltoir, options=LinkerOptions(arch=80)).link("cubin")
        Linker(*parts, *[ltoir] * {with_lto}, options=LinkerOptions(arch=80)).link("cubin")
        print("alive")
    """)
