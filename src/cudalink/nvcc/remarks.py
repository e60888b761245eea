"""Lines for the log, about text that NVRTC takes and that means something else to nvcc.

They are remarks, because `warnings_as_errors` would otherwise refuse what nvcc takes. A cached result keeps them.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cudalink.backends.base import Job, Result
from cudalink.backends.explain import diagnostics
from cudalink.backends.explain.source_lines import SourceLines
from cudalink.backends.nvrtc import api
from cudalink.formats.files import read_or_empty
from cudalink.nvcc import STANDARD_FOLDER, UNLIKE_NVCC, attributes, is_standard_header, lacking, standard
from cudalink.nvcc.conditions import Use
from cudalink.options.table import Effect

_POW_WITH_AN_INT = r'(?m)warning(?: #1444-D)?: function "pow\(float, int\)".*\n(?:(?: .*|%s.*)\n)*\n?'
_NVIDIAS_COPYRIGHT = rb"Copyright.*NVIDIA"
_NOTICE_BYTES = 1000
# A source that is compiled for a debugger starts with this line.
_LINE_DIRECTIVE = b'#line 1 "'


class _Ignored(NamedTuple):
    """`message` matches NVRTC's warning, and `word` is in the line that it is about, or in a macro there."""

    message: str
    word: bytes
    remark: str


_INSTEAD_OF = {
    "no_unique_address": "Compile as C++20.",
    "vector_size": "Use a type such as float4.",
    "packed": "Write __attribute__((packed)) before the type's name.",
    "aligned": "Write alignas before the type's name.",
}
_IN_THE_WRONG_PLACE = r"attribute .*does not apply"
_IGNORED = (
    _Ignored(
        "unknown attribute .*no_unique_address", b"",
        f"NVRTC ignores [[no_unique_address]], so the layout differs. {_INSTEAD_OF['no_unique_address']}",
    ),
    _Ignored(
        "unknown attribute .*vector_size", b"",
        f"NVRTC ignores vector_size, so the type has one element. {_INSTEAD_OF['vector_size']}",
    ),
    _Ignored(
        f"unknown attribute .*packed|{_IN_THE_WRONG_PLACE}", b"packed",
        f"NVRTC ignores this packed, so the layout differs. {_INSTEAD_OF['packed']}",
    ),
    _Ignored(
        f"unknown attribute .*aligned|{_IN_THE_WRONG_PLACE}", b"align",
        f"NVRTC ignores this aligned, so the layout differs. {_INSTEAD_OF['aligned']}",
    ),
    _Ignored(
        "unrecognized #pragma", b"pop_macro",
        "NVRTC ignores pop_macro, so the macro keeps its later definition. Use #undef and #define. "
        "If the pragma is in a header of libcu++, define your macro, such as min, after the includes.",
    ),
)  # fmt: skip


def about_pow(log: str) -> str:
    """pow.h marks this function as deprecated, which is the one way to learn where it is called."""
    remark = f"{UNLIKE_NVCC}pow(float, int) returns a float. Write std::pow for a double, or powf for speed.\n"
    return re.sub(_POW_WITH_AN_INT % re.escape(STANDARD_FOLDER), remark, log)


def added_to(result: Result, job: Job) -> Result:
    if job.settings.is_on("disable_warnings"):
        return result
    remarks = list(_about_what_is_ignored(result.log, job))
    paths = result.manifest.files if result.manifest else [include.path for include in result.listing]
    # Without a list of all the headers, nobody knows which macros there are.
    is_listed = (paths or result.listing) and not job.settings.having(Effect.NAMES_PCH)
    if is_listed or not job.reads_headers:
        remarks += about_conditions(job, paths)
    return result._replace(log=result.log + "".join(remarks))


def _about_what_is_ignored(log: str, job: Job) -> Iterator[str]:
    """A line for each thing that NVRTC has warned of, and gone on without."""
    found = diagnostics.parse(log, job.name)
    lines = SourceLines(job, log)
    for ignored in _IGNORED:
        suspects = [warning for warning in found if re.match(ignored.message, warning.message)]
        for warning in suspects:
            if ignored.word in b" ".join(lines.code_at(warning)):
                yield f"{warning.file}({warning.line}): {UNLIKE_NVCC}{ignored.remark}\n"


def about_conditions(job: Job, paths: Iterable[str]) -> Iterator[str]:
    """A line for each file's first test of each macro or attribute that only nvcc has.

    `paths` are the headers that the compile read.
    """
    on_disk = sorted(set(paths) - {source.name for source in job.sources})
    own = {source.name: source.data for source in job.sources} | _own_headers(on_disk, job)
    testing_macros = {name: text for name, text in own.items() if lacking.may_test_one(text)}
    testing_attributes = {name: text for name, text in own.items() if attributes.may_test_one(text)}
    suspects = testing_macros | testing_attributes
    if not suspects:
        return
    texts = {path: read_or_empty(path) for path in on_disk} | api.texts_of(job)
    others = [text for name, text in texts.items() if name not in suspects]
    defined = lacking.macros_defined_in(suspects.values(), others)
    yield from _about_macros(testing_macros, defined)
    if testing_attributes:
        yield from _about_attributes(testing_attributes, texts.values(), defined, job)


def _about_macros(suspects: dict[str, bytes], defined: frozenset[bytes]) -> Iterator[str]:
    for name, text in suspects.items():
        yield from _first_of_each(name, text, lacking.uses_in(text, defined), _about_macro)


def _about_attributes(
    suspects: dict[str, bytes], texts: Iterable[bytes], defined: frozenset[bytes], job: Job
) -> Iterator[str]:
    is_defined = functools.partial(lacking.is_defined, defined)
    operators = attributes.operators_by_macro(texts, is_defined)
    compiler = attributes.Compiler(api.version(), has_cpp20=job.has_cpp20)
    for name, text in suspects.items():
        denials = attributes.denials_in(text, operators, is_defined, compiler)
        yield from _first_of_each(name, text, denials, _about_attribute)


def _first_of_each(file: str, text: bytes, uses: Iterable[Use], remark_on: Callable[[str], str]) -> Iterator[str]:
    offsets: dict[str, int] = {}
    for use in uses:
        offsets.setdefault(use.name, use.offset)
    for name, offset in offsets.items():
        line = text.count(b"\n", 0, offset) + (not text.startswith(_LINE_DIRECTIVE))
        yield f"{file}({line}): {UNLIKE_NVCC}{remark_on(name)}\n"


def _about_macro(macro: str) -> str:
    return f"NVRTC does not define {macro}. {_remedy(macro)}"


def _about_attribute(attribute: str) -> str:
    remedy = f"Remove the test. {_INSTEAD_OF[attribute]}"
    return f"NVRTC gives 0 for this test of {attribute}, so a layout can differ. {remedy}"


def _own_headers(paths: list[str], job: Job) -> dict[str, bytes]:
    """The user can do nothing about an installed header, or about a copy of one of NVIDIA's."""
    texts = {}
    for path in paths:
        is_installed = re.search(r"\b(?:site|dist)-packages\b", path) or is_standard_header(path)
        if not (is_installed or api.is_toolkit_header(path, job)):
            texts[path] = read_or_empty(path)
    return {path: text for path, text in texts.items() if not re.search(_NVIDIAS_COPYRIGHT, text[:_NOTICE_BYTES])}


def _remedy(macro: str) -> str:
    if header := standard.homes_of_global_names().get(macro):
        return f"Include <{'endian.h' if header == standard.HOST_MACROS else header}> for it."
    return "If it needs nvcc's branch, test __CUDACC_RTC__ too."
