"""Lines for the log, about text that NVRTC takes and that means something else to nvcc.

They are remarks, because `warnings_as_errors` would otherwise refuse what nvcc takes. A cached result keeps them.
"""

import re
from collections.abc import Iterable, Iterator

from cudalink.backends.base import Job, Result
from cudalink.backends.explain.diagnostics import UNLIKE_NVCC
from cudalink.backends.nvrtc import api
from cudalink.formats.files import read_or_empty
from cudalink.sources import STANDARD_FOLDER, lacking, standard

_MARK = f"remark: {UNLIKE_NVCC}"
_POW_WITH_AN_INT = r'(?m)warning #1444-D: function "pow\(float, int\)".*\n(?:(?: .*|%s.*)\n)*\n?'
_NVIDIAS_COPYRIGHT = rb"Copyright.*NVIDIA"
_NOTICE_BYTES = 1000
# A source that is compiled for a debugger starts with this line.
_LINE_DIRECTIVE = b'#line 1 "'


def about_pow(log: str) -> str:
    """<cmath> marks this function as deprecated, which is the one way to learn where it is called."""
    remark = f"{_MARK}pow(float, int) returns a float. Write std::pow for a double, or powf for speed.\n"
    return re.sub(_POW_WITH_AN_INT % re.escape(STANDARD_FOLDER), remark, log)


def with_those_about_macros(job: Job, result: Result) -> Result:
    paths = result.manifest.files if result.manifest else [include.path for include in result.listing]
    # Without the list of headers, nobody knows which macros there are.
    if job.settings.is_on("disable_warnings") or (job.reads_headers and not (paths or result.listing)):
        return result
    return result._replace(log=result.log + "".join(about_macros(job, paths)))


def about_macros(job: Job, paths: Iterable[str]) -> Iterator[str]:
    """A line for the first test of each macro that the compile lacks. `paths` are the headers that it read."""
    on_disk = sorted(set(paths) - {source.name for source in job.sources})
    own = {source.name: source.data for source in job.sources} | _own_headers(on_disk, job)
    suspects = {name: text for name, text in own.items() if lacking.may_test_one(text)}
    if not suspects:
        return
    defined = lacking.macros_defined_in([*api.texts_of(job).values(), *map(read_or_empty, on_disk)])
    reported = set()
    for name, text in suspects.items():
        for test in lacking.tests_in(text, defined):
            if test.macro not in reported:
                reported.add(test.macro)
                line = text.count(b"\n", 0, test.offset) + (not text.startswith(_LINE_DIRECTIVE))
                yield f"{name}({line}): {_MARK}NVRTC does not define {test.macro}. {_remedy(test.macro)}\n"


def _own_headers(paths: list[str], job: Job) -> dict[str, bytes]:
    """The user can do nothing about an installed header, or about a copy of one of NVIDIA's."""
    texts = {}
    for path in paths:
        is_installed = re.search(r"\b(?:site|dist)-packages\b", path) or path.startswith(STANDARD_FOLDER)
        if not (is_installed or api.is_toolkit_header(path, job)):
            texts[path] = read_or_empty(path)
    return {path: text for path, text in texts.items() if not re.search(_NVIDIAS_COPYRIGHT, text[:_NOTICE_BYTES])}


def _remedy(macro: str) -> str:
    if header := standard.homes_of_global_names().get(macro):
        return f"Include <{'endian.h' if header == standard.HOST_MACROS else header}> for it."
    return "Test __CUDACC__ too, or add it to define_macro."
