"""The scan for what NVRTC's list of headers leaves out, with NVRTC as the judge of what a source depends on."""

import glob
import os
import pathlib
import shutil

import pytest
from support import KERNEL, build, needs_cccl, needs_cub, on_one_toolchain

from cudalink.cpp.scan import scan
from cudalink.toolchain import libraries, toolkit
from cudalink.utils import InMemoryProgramCache


def scanned(text, probes=()):
    return scan({"text": text.encode()}, frozenset(probes))


def condition(start):
    return f"{start}\n__device__ int found;\n#endif"


def served(source, cache, **options):
    """Compile through the cache, check the result against a plain compile, and say how it was served."""
    hits = cache.hits
    assert build(source, "ptx", cache=cache, **options) == build(source, "ptx", **options)
    return "hit" if cache.hits > hits else "miss"


def assert_the_header_matters(source, **options):
    """Make inc/opt.h, and check that a plain compile notices."""
    before = build(source, "ptx", **options)
    pathlib.Path("inc/opt.h").touch()
    assert build(source, "ptx", **options) != before


FOLLOWED = {
    "in code": "__device__ int found = __has_include(<opt.h>);",
    "in code, over lines": '__device__ int found = __has_in\\\nclude(\n"op\\\nt.h");',
    "in an elif": condition("#if 0\n#elif __has_include(<opt.h>)"),
    "within a macro": condition("#define HAS(x) (1 && __has_include(x))\n#if HAS(<opt.h>)"),
    "through a variadic macro": condition('#define HAS(...) __has_include(__VA_ARGS__)\n#if HAS("opt.h")'),
    "after a test for it": condition(
        "#ifdef __has_include\n#endif\n#if defined __has_include && __has_include(<opt.h>)"
    ),
    "after a bare carriage return": condition("// a\r#if __has_include(<opt.h>)"),
    "after a raw string": condition('#define A R"(")" /*"*/\n#if __has_include(<opt.h>)'),
    "named like a function": condition("#define opt(x) x\n#define HAS(x) __has_include(x)\n#if HAS(<opt.h>)"),
    "beside a comparison": condition("#define IS(a, op, b) a op b\n#if IS(1, <, 2) && __has_include(<opt.h>)"),
}


@pytest.mark.parametrize("way", FOLLOWED)
def test_a_probe_is_followed(way):
    source = f"{FOLLOWED[way]}\n{KERNEL}"
    cache = InMemoryProgramCache()
    os.mkdir("inc")
    assert [served(source, cache, include_path="inc") for _ in range(2)] == ["miss", "hit"]
    assert_the_header_matters(source, include_path="inc")
    assert [served(source, cache, include_path="inc") for _ in range(2)] == ["miss", "hit"]


PASTED = "#define HAS(x) _##_##h##as_in##clude(x)\n#define SECOND(a, x) HAS(x)\n"
NOT_FOLLOWED = {
    "pasted, with quotes": f'{PASTED}#if HAS("opt.h")',
    "pasted, in an elif": f"{PASTED}#if 0\n#elif HAS(<opt.h>)",
    "pasted, as a later argument": f"{PASTED}#if SECOND(1, <opt.h>)",
    "pasted, after a comment": f"{PASTED}#if HAS(/*\n*/<opt.h>)",
    "pasted, after the word endif": f"{PASTED}#if endif || HAS(<opt.h>)",
    "an alias": "#define HAS __has_include\n#if HAS(<opt.h>)",
    "one of two parameters": "#define HAS(x, y) __has_include(y)\n#define NAME <opt.h>\n#if HAS(<a.h>, NAME)",
    "a macro in a macro": "#define NAME <opt.h>\n#define HAS(x) __has_include(NAME)\n#if HAS(<a.h>)",
    "pasting in the name": "#define HAS __has_include(<op##t.h>)\n#if HAS",
    "a macro in the name, after a comment": "#define/**/other opt\n#define HAS(x) __has_include(x)\n#if HAS(<other.h>)",
}


@pytest.mark.parametrize("way", NOT_FOLLOWED)
def test_a_probe_that_cannot_be_followed_is_not_cached(way):
    source = f"{condition(NOT_FOLLOWED[way])}\n{KERNEL}"
    cache = InMemoryProgramCache()
    os.mkdir("inc")
    build(source, "ptx", include_path="inc", cache=cache)
    assert len(cache) == 0
    assert_the_header_matters(source, include_path="inc")


def test_a_predefined_macro_in_a_probed_name():
    source = condition("#define HAS(x) __has_include(x)\n#if HAS(<__CUDA_ARCH__/opt.h>)")
    cache = InMemoryProgramCache()
    os.makedirs("inc/800")
    before = build(source, "ptx", include_path="inc", cache=cache)
    pathlib.Path("inc/800/opt.h").touch()
    assert build(source, "ptx", include_path="inc") != before
    assert served(source, cache, include_path="inc") == "miss"


@pytest.mark.parametrize("options", [{"include_path": ["inc", "a/*"]}, {"define_macro": ["A=1 \\"]}], ids=str)
def test_one_option_does_not_hide_the_next(options):
    macros = [*options.get("define_macro", ()), "HAS(x)=__has_include(<x>)"]
    options = {"include_path": "inc", **options, "define_macro": macros}
    source = condition("#if HAS(opt.h)")
    cache = InMemoryProgramCache()
    os.mkdir("inc")
    build(source, "ptx", cache=cache, **options)
    assert_the_header_matters(source, **options)
    assert served(source, cache, **options) == "miss"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        *((word, f"uses {word}") for word in ("__TIME__", "__DATE__", "__TIMESTAMP__", "__has_embed")),
        ("__TI\\\nME__", "uses __TIME__"),
        ('%: /**/ embed "a.bin"', "uses #embed"),
        *((f"a ??{last} b", "has a trigraph") for last in "/='"),
        ('#include_next /**/ " a.h"', "starts with a space"),
        ("#if __has_include_next(NAME)", "uses __has_include_next on a name"),
        ("#if __has_include", "on a name"),
        ("#define SECOND(x, y) __has_include(y)", "on a name"),
        *((f"CAT(A, {last})", "by pasting") for last in ("_include", "has_include", "_has_include")),
        ("#if __has_include(<a.h>", "on a name"),
        ("ID(__has_include, <a.h>)", "on a name"),
        ("#if HAS(<a/**/b.h>)", "on a name"),
        ("#define HAS __has_include(<a%:%:b.h>)", "on a name"),
        ("int a = HAS(<a b.h>);", "on a name"),
        ("int a = HAS(<a%:%:b.h>);", "on a name"),
    ],
)
def test_reasons(text, reason):
    assert reason in scanned(text, [b"HAS"]).why_uncacheable


@pytest.mark.parametrize("name", ["__has_include", "__has_include_next", "__has_embed", "__DATE__", "__TIMESTAMP__"])
def test_a_name_pasted_from_two_pieces_is_noticed(name):
    for cut in range(4, len(name)):
        assert scanned(f"CAT({name[:cut]}, {name[cut:]})").why_uncacheable, cut


@pytest.mark.parametrize(
    "text",
    [
        '// __TIME__\n"__DATE__ __has_include(A)" MY__TIME__ R"(\n#embed <a>\n)"',
        'int embed; f(a, <b>); f("a");',
        "#if COMPILER(GCC, <, 9) || COMPILER(GCC, <=, 9) || COMPARE(1, 2, <) /**/",
        '#if __has_warning("-Wshadow")',
        "#if __has_include(<a.h>)\n#define\n#define a(x)",
        '#define LOG(x) if (x) print("a")',
        "#define /* __has_include */\n#undef a\n#if __has_include(<a.h>)",
        "#if __has_include(<a.h>)\n#undef a /* \n*/\n#pragma a define a",
        "#ifndef __has_include\n#define __has_include(x) 0\n#endif",
    ],
)
def test_what_is_harmless(text):
    assert scanned(text).why_uncacheable is None


def test_the_toolkit_is_spared_only_the_search_for_tricks():
    assert scan({"a.h": b"??/"}, frozenset(), {"a.h"}).why_uncacheable is None
    assert scan({"a.h": b"__TIME__"}, frozenset(), {"a.h"}).why_uncacheable == "'a.h' uses __TIME__"


def test_macros_that_probe_are_passed_on_and_followed():
    first = scanned("#define HAS(x) __has_include(x)")
    later = scanned('#if HAS(<a.h>) || HAS("b.h") || __has_include_next(<c.h>)', first.probes)
    assert (later.angled, later.quoted, later.probes) == ({b"a.h", b"c.h"}, {b"b.h"}, {b"HAS"})


def test_an_endless_chain_of_probes_is_given_up():
    chain = "".join(f"#define HAS{number + 1}(x) HAS{number}(x)\n" for number in range(200))
    assert "more than 100 macros" in scanned(chain, [b"HAS0"]).why_uncacheable


@pytest.fixture
def cccl():
    """The folder that has the toolkit's CCCL."""
    return next(found.path for found in toolkit.find_headers(libraries.load("nvrtc")) if found.part == "CCCL")


@needs_cccl
def test_no_header_of_cccl_looks_like_a_trick(cccl):
    paths = [path for top in ("cuda", "cub", "thrust", "nv") for path in glob.glob(f"{cccl}/{top}/**", recursive=True)]
    texts = {path: pathlib.Path(path).read_bytes() for path in paths if os.path.isfile(path)}
    assert len(texts) > 500
    assert scan(texts, frozenset()).why_uncacheable is None


@needs_cub
@on_one_toolchain
def test_a_copy_of_cccl_is_cached_and_watched(cccl):
    for top in ("cuda", "nv"):
        shutil.copytree(f"{cccl}/{top}", f"copy/{top}")
    source = f"#include <cuda/std/type_traits>\n{KERNEL}"
    cache = InMemoryProgramCache()
    assert [served(source, cache, include_path="copy") for _ in range(2)] == ["miss", "hit"]
    with open("copy/cuda/std/__cccl/compiler.h", "a") as header:
        header.write("#ifndef EDITED\n#define EDITED\n__device__ int edited;\n#endif\n")
    assert [served(source, cache, include_path="copy") for _ in range(2)] == ["miss", "hit"]
    # CCCL probes for this header.
    real = next(filter(os.path.exists, (f"{folder}/cuda_fp8.h" for folder in toolkit.toolkit_dirs())))
    shutil.copy(real, "copy")
    assert served(source, cache, include_path="copy") == "miss"
