"""Detect code that compiles only without CUDA's operators for 16-bit floats.

PyTorch builds its extensions with macros that remove those operators. So extensions define their own, and users who
compile such a file do not know that it needs the macros.
"""

import re

_MACRO_OF_TYPE = {
    "half": "__CUDA_NO_HALF_OPERATORS__",
    "half2": "__CUDA_NO_HALF2_OPERATORS__",
    "bfloat16": "__CUDA_NO_BFLOAT16_OPERATORS__",
    "bfloat162": "__CUDA_NO_BFLOAT162_OPERATORS__",
}
_MACROS_OF_PYTORCH = (
    "__CUDA_NO_HALF_OPERATORS__",
    "__CUDA_NO_HALF2_OPERATORS__",
    "__CUDA_NO_HALF_CONVERSIONS__",
    "__CUDA_NO_BFLOAT16_CONVERSIONS__",
)
_DEFINED_TWICE = "has already been defined|cannot overload functions|is incompatible with"
# This matches a whole message, with its indented lines.
_AMBIGUITY = r"error: more than one .*+(?:\n .*+)*+"
_TYPE_OF_PYTORCH = r"\b(?:c10|at)::(?:Half|BFloat16)\b"


def macros_for(log: str) -> list[str]:
    """Return the macros that remove the operators and conversions which caused errors in the log."""
    macros = [macro for name, macro in _MACRO_OF_TYPE.items() if _has_conflict(name, log)]
    if any(re.search(_TYPE_OF_PYTORCH, message) for message in re.findall(_AMBIGUITY, log)):
        macros += _MACROS_OF_PYTORCH
    return list(dict.fromkeys(macros))


def _has_conflict(type_name: str, log: str) -> bool:
    """Return whether the log shows two operators for the type that cannot both exist."""
    line_with_operator = rf".*\boperator\s*[^\w\s(]+\s*\([^()\n]*\b(?:__|nv_|__nv_)?{type_name}\b.*"
    # The operator is named in the message, or in the line of source below it.
    is_defined_twice = re.search(rf"error: (?=.*(?:{_DEFINED_TWICE}))(?:.*\n)?{line_with_operator}", log)
    is_ambiguous = re.search(rf"error: more than one operator .*\n{line_with_operator}\n{line_with_operator}", log)
    return bool(is_defined_twice or is_ambiguous)
