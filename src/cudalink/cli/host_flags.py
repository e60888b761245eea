"""The flags that are meant for the host's compiler. nvcc has it preprocess device code too, so they can matter."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cudalink.errors import warn

_FOR_THE_PREPROCESSOR = r"(?s)(-D|-U|-I|-isystem|-include)(.*)"
# These concern the host's warnings, debug information, machine code and link. The last line has MSVC's.
_FOR_THE_HOST_ALONE = (
    r"-W(?!p\b).*|-w|-pedantic(-errors)?|-f(no-)?diagnostics-.*|-fmessage-length=.*",
    r"-g.*|-fdebug-prefix-map=.*",
    r"-O.*|-m64|-mtune=.*|-pipe|-pthread|-rdynamic|-f(no-)?(pic|PIC|pie|PIE|plt|lto.*|visibility.*|stack-.*)",
    r"-f(no-)?(omit-frame-pointer|strict-aliasing|(function|data)-sections|(asynchronous-)?unwind-tables)",
    r"[-/](M[DT]d?|EH\w+|w[de]\d+|Z[i7]|F[dS].*|RTC\w+|bigobj|nologo|utf-8)|/[WO]\w+",
)


class PreprocessorFlag(NamedTuple):
    name: str
    value: str


def preprocessor_flags(words: Sequence[str]) -> list[PreprocessorFlag]:
    """The flags that cudalink honours. It warns of any other that is not known to be harmless."""
    flags = []
    dropped = []
    rest = iter(words)
    for word in rest:
        match = re.fullmatch(_FOR_THE_PREPROCESSOR, word)
        if match and (value := match[2] or next(rest, "")):
            flags.append(PreprocessorFlag(match[1], value))
        elif not re.fullmatch("|".join(_FOR_THE_HOST_ALONE), word):
            dropped.append(word)
    if dropped:
        warn(
            f"{' '.join(dropped)} is ignored: there is no host compiler. Under nvcc, its flags can change how device "
            "code is preprocessed. Of those, only -D, -U, -I, -isystem and -include are honoured."
        )
    return flags
