"""nvcc's command line, as far as argparse cannot read it: what is dropped, refused or respelled."""

import re
from collections.abc import Iterator

from cudalink.cli.output import Misuse
from cudalink.errors import warn

# These concern host code or nvcc itself, or ask for what NVRTC does anyway.
_IGNORED = (
    r"-O[0-3s]|-g|--debug|-pg|-m64|-fPIC|-Wall|-Wextra|--?Wno-deprecated-gpu-targets|--?expt-relaxed-constexpr"
    r"|--?(expt-)?extended-lambda|--?forward-unknown-(to-host-(compiler|linker)|opts)|--?allow-unsupported-compiler"
)
_IGNORED_WITH_A_VALUE = frozenset((
    "-Xcompiler", "--compiler-options", "-Xlinker", "--linker-options", "-ccbin", "--compiler-bindir", "-O",
    "--optimize", "-t", "--threads", "-cudart", "--cudart", "-default-stream", "--default-stream",
    "-Xfatbin", "--fatbin-options",
))  # fmt: skip
_HOST_OUTPUT = "makes host code, and cudalink makes only device code. Use -cubin, -ptx, -ltoir or -fatbin"
_REFUSED = {
    r"-c|--compile|-dw|--device-w|-dlink|--device-link|--?lib|--?shared|--?link|--?run|--?cuda": _HOST_OUTPUT,
    r"-dc|--device-c": f"{_HOST_OUTPUT}, with -rdc for code that can be linked again",
    r"-E|--preprocess|-M|-MM|--generate-(nonsystem-)?dependencies": "only preprocesses, which NVRTC cannot. See -MD",
    r"--?optix-ir": "is not supported",
    r"-L.*|-l(?!ineinfo$|toir$|to$).*|--library(-path)?": "searches for libraries. Give cudalink link the file",
    r"-optf|--options-file|-odir|--output-directory": "is not supported. Write out the options and paths",
}
# Their values can start with a dash.
_TAKE_A_FLAG = ("-Xptxas", "--ptxas-options", "-Xnvrtc", "--nvrtc-options")
_KINDS_OF_WARNING = r"all-warnings|cross-execution-space-call|reorder|deprecated-declarations|[a-z]+(-[a-z]+){2,}"


def respell(words: list[str]) -> list[str]:
    rest = list(reversed(words))
    result: list[str] = []
    while rest and rest[-1] != "--":
        result += _read_one(rest)
    return result + rest[::-1]


def _read_one(rest: list[str]) -> Iterator[str]:
    """Take one argument, with its value, from the end of `rest`."""
    word = rest.pop()
    flag, has_value, value = word.partition("=")
    following = rest[-1] if rest else ""
    for pattern, reason in _REFUSED.items():
        if re.fullmatch(pattern, flag):
            raise Misuse(f"{flag} {reason}.")
    if flag in (*_IGNORED_WITH_A_VALUE, *_TAKE_A_FLAG, "-Xcudafe") and not has_value:
        if not rest:
            raise Misuse(f"{flag} needs a value.")
        value = rest.pop()
    if flag in _TAKE_A_FLAG:
        yield f"{flag}={value}"
    elif flag == "-Xcudafe" and not re.match(r'"?--(diag_suppress|display_error_number)', value):
        yield f"-Xnvrtc=-Xcudafe={value}"
    elif flag in ("-Xcompiler", "--compiler-options") and re.search(r"(^|[\s,\"])-[DUI]", value):
        warn(f"{flag} {value} is ignored. Give -D, -U and -I directly.")
    elif flag in ("-Werror", "--Werror"):
        if not has_value and re.fullmatch(_KINDS_OF_WARNING, following.split(",")[0]):
            value = rest.pop()
        yield from _warnings_as_errors(value)
    elif word in ("-rdc", "--relocatable-device-code") and following not in ("true", "false"):
        yield "-rdc=true"
    elif word in ("-res-usage", "--resource-usage"):
        yield "-Xptxas=-v"
    elif joined := re.fullmatch(r"(-MF|-MT|-isystem)([^=].*)", word):
        yield f"{joined[1]}={joined[2]}"
    elif flag not in (*_IGNORED_WITH_A_VALUE, "-Xcudafe") and not re.fullmatch(_IGNORED, word):
        yield word


def _warnings_as_errors(kinds: str) -> Iterator[str]:
    if not kinds or "all-warnings" in kinds.split(","):
        yield "-Werror"
    elif kinds != "cross-execution-space-call":
        warn(f"-Werror {kinds} is ignored: only all-warnings is supported.")
