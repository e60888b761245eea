"""The command line that a fatbin records beside each PTX or LTO-IR image, for whatever generates its code later.

nvcc writes these, and its own linker and the driver read them. nvJitLink ignores them, so cudalink reads them for it.
Beside LTO-IR, nvcc writes "-maxreg 32 -ftz=0 -prec_div=1 -prec_sqrt=1 -fmad=0". Beside PTX it writes the assembler's
flags, such as "--fmad false -maxrregcount=32".
"""

import re
from collections.abc import Mapping

# The flag for each rule of floating point, and its value where nothing was asked for.
_FLOAT_RULES = {
    "ftz": ("ftz", False),
    "prec_div": ("prec_div", True),
    "prec_sqrt": ("prec_sqrt", True),
    "fma": ("fmad", True),
}
_REGISTER_CAP = "max_register_count"
# nvFatbin's documentation has other spellings than nvcc: -fma, -prec-div and -prec-sqrt.
_FLOAT_FLAG = r"(?<![^\s,])--?(ftz|prec[-_]div|prec[-_]sqrt|fma)d?[= ]+(0|1|false|true)\b"
_REGISTER_FLAG = r"(?<![^\s,])--?(?:maxreg|maxrregcount)[= ]+([1-9]\d{0,3})\b"


def read(command_line: str) -> dict[str, object]:
    """Return the rules of floating point that are not the usual ones, and the register cap, as options of a link."""
    flags = re.findall(_FLOAT_FLAG, command_line)
    rules = {name.replace("-", "_"): value in ("1", "true") for name, value in flags}
    options: dict[str, object] = {field: value for field, value in rules.items() if value != _FLOAT_RULES[field][1]}
    if caps := re.findall(_REGISTER_FLAG, command_line):
        options[_REGISTER_CAP] = int(caps[-1])
    return options


def write(kind: str, options: Mapping[str, object]) -> str:
    """Return the command line that records these options beside an image. It is empty if there is nothing to record."""
    cap = options.get(_REGISTER_CAP)
    words = []
    if kind == "ptx":
        if options.get("fma") is False:
            words.append("--fmad false")
        if cap:
            words.append(f"-maxrregcount={cap}")
    elif kind == "ltoir" and (cap or options.keys() & _FLOAT_RULES.keys()):
        if cap:
            words.append(f"-maxreg {cap}")
        words += [f"-{flag}={options.get(field, usual):d}" for field, (flag, usual) in _FLOAT_RULES.items()]
    return " ".join(words)
