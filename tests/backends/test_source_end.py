"""Name expressions on a source that ends in the middle of a declaration, which crashes NVRTC."""

import io
import itertools
import json
import pathlib

import pytest
from support import TEMPLATE, build, python

from cudalink import NVRTCError
from cudalink.backends import nvrtc

# Each word in capitals is a place for a type, except CONSTANT.
SIGNATURE = (
    "template <INDEX N, class T = DEFAULT> __global__ RESULT __launch_bounds__(CONSTANT) k(FIRST, SECOND b) { BODY c; }"
)
USUAL = {"RESULT": "void", "CONSTANT": "32", "FIRST": "int *a"}
USUAL |= dict.fromkeys(("INDEX", "DEFAULT", "SECOND", "BODY"), "int")
FIRST_PARAMETERS = [
    "@ *a",
    "@ *",
    "@ a",
    "@ *__restrict__ a",
    "@ const *a",
    "const @ *a",
    "@ **a",
    "@ a[2]",
    "@ (*a)[2]",
]
# A crash ends this script, whose last line of output then names the source.
COMPILE_EACH = """
    import json
    for source, name in json.load(open("sources.json")):
        print(source, file=sys.stderr, flush=True)
        try:
            print(len(program(source, skip_host_code=bool(sys.argv[1])).compile("ptx", [name]).info.kernels))
        except NVRTCError as error:
            print("Undefined" in str(error) and "undefined" or "error")
"""


def signature(**changes):
    text = SIGNATURE
    for place, word in (USUAL | changes).items():
        text = text.replace(place, word)
    return text


def outcomes(sources, skip=""):
    with open("sources.json", "w") as file:
        json.dump(sources, file)
    return python(COMPILE_EACH, skip).split()


def with_the_type(name):
    """Sources that use the type in each place, at the end of the file and at the end of a namespace."""
    texts = [signature(FIRST=form.replace("@", name)) for form in FIRST_PARAMETERS]
    texts += [signature(**{place: name}) for place in ("INDEX", "DEFAULT", "SECOND", "BODY")]
    return [(text, "k<1>") for text in texts] + [(f"namespace n {{ {texts[0]} }}", "&n::k<1>")]


@pytest.mark.parametrize("skip", ["", "skip"])
def test_a_standard_type_needs_no_include_and_an_undefined_one_is_an_error(skip):
    valid = with_the_type("int8_t") + with_the_type("std::uint16_t")[:1]
    invalid = [source for name in ("Undefined", "Undefined::type", "Undefined<2>") for source in with_the_type(name)]
    invalid += [(signature(**{place: "Undefined"}), "k<1>") for place in ("RESULT", "CONSTANT")]
    assert outcomes(valid + invalid, skip) == ["1"] * len(valid) + ["undefined"] * len(invalid)


def test_a_source_that_is_cut_short_is_an_error():
    whole = [
        ("namespace n { template < int N > __global__ void k ( int8_t * a ) { if ( N ) { * a = N ; } } }", "n::k<1>"),
        ("template < int N > __device__ int v [ 2 ] = { N , ( 2 ) } ;", "&v<1>"),
    ]
    sources = []
    for text, name in whole:
        starts = list(itertools.accumulate(f"{word} " for word in text.split()))[:-1]
        sources += [(f"{start}// }} }} }}", name) for start in starts]
    assert set(outcomes(sources)) == {"error"}


def test_a_missing_semicolon_at_the_end_stays_an_error():
    with pytest.raises(NVRTCError):
        build(f"{TEMPLATE} struct Open {{}}", names=["fill<1>"])


def test_an_open_bracket_is_an_error_wherever_it_comes_from():
    unclosed = "template <int N> __global__ void A(int8_t *a) {"
    pathlib.Path("unclosed.h").write_text(unclosed)
    texts = ['#include "unclosed.h"', f"#if 0\n}}\n#endif\n{unclosed}", unclosed.replace("{", "<%")]
    sources = [(text, "A<1>") for text in texts] + [("template <int N> __device__ int v = (N;", " &v<1>")]
    assert outcomes(sources) == ["error"] * 4


def test_the_error_for_an_open_bracket_shows_nothing_of_the_guard():
    with pytest.raises(NVRTCError, match="closing brace") as caught:
        build(TEMPLATE.removesuffix("}"), names=["fill<1>"])
    assert "__cudalink" not in caught.value.log


def test_a_valid_source_is_compiled_once_and_with_no_warning(mocker):
    compiles = mocker.spy(nvrtc, "compile_job")
    logs = io.StringIO()
    build(f"{TEMPLATE} // {{", names=["fill<1>"], logs=logs)
    assert (compiles.call_count, logs.getvalue()) == (1, "")


@pytest.mark.parametrize("options", [{}, {"std": "c++03"}, {"lineinfo": True, "name": "k.cu"}], ids=str)
def test_the_terminator_changes_no_code(options, monkeypatch):
    terminated = build(TEMPLATE, "ptx", names=["fill<1>"], **options)
    monkeypatch.setattr(nvrtc, "TERMINATOR", b"")
    monkeypatch.setattr(nvrtc, "GUARD", b"fill<1>")
    assert build(TEMPLATE, "ptx", names=["fill<1>"], **options) == terminated
