"""What to write in place of the GNU extensions that nvcc takes, and that no fallback can give NVRTC."""

import re
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.backends.explain import diagnostics
from cudalink.backends.explain.source_lines import SourceLines
from cudalink.formats import cpp


class Extension(NamedTuple):
    """`error` is in NVRTC's message, and `code` is in the line at fault or in a macro that it uses."""

    error: str
    code: bytes
    what: str
    remedy: str


_NO_EXPRESSION = "expected an expression"
_EXTENSIONS = (
    Extension(_NO_EXPRESSION, rb"\(\s*+\{(?:[^{};]*+[;{]|\s*+\Z)", "a statement expression, ({ ... })",
              "a lambda: [&] { ...; return x; }()"),
    Extension(_NO_EXPRESSION, rb"\?\s*:(?!:)", "x ?: y", "x ? x : y"),
    Extension(_NO_EXPRESSION, rb"[{,]\s*\.[a-zA-Z_]", "a designated initialiser",
              "the values alone, or compile as C++20"),
    Extension(_NO_EXPRESSION, rb"[{,]\s*\[\w+\]\s*=", "an initialiser with an index", "the values in order"),
    Extension(_NO_EXPRESSION, rb"[=,(]\s*+\([\w \[\]]++\)\s*+\{", "a compound literal, (T){ ... }", "T{ ... }"),
    Extension("", rb"\[[&=]?\]\s*<\s*(?:class|typename|int)", "a template lambda",
              "auto parameters, or compile as C++20"),
    Extension('expected a ":"', rb"\.\.\.", "a range of cases", "each case, or an if"),
    Extension("incomplete type", rb"\w\s*\[\s*\]\s*;", "a flexible array member", "a pointer, or an array of 1"),
    Extension("greater than zero", rb"\[\s*0\s*\]", "an array of no elements", "a pointer, or an array of 1"),
    Extension("pointer to a complete object type", rb"[-+]", "arithmetic on void *", "a cast to char * first"),
    Extension("type name is not allowed", rb"typeof", "typeof of a type", "the type itself"),
    Extension("", rb"\b(?:_Complex|__complex__|__real__|__imag__)\b", "_Complex", "std::complex"),
    Extension("", rb"\b(?:__label__\b|goto\s*\*)", "a local or computed label", "a switch, or a plain label"),
    Extension("", rb"\b__COUNTER__\b", "__COUNTER__", "__LINE__"),
    Extension("", rb"\b__FILE_NAME__\b", "__FILE_NAME__", "__FILE__"),
    Extension("", rb"\b__VA_OPT__\b", "__VA_OPT__", "##__VA_ARGS__, or compile as C++20"),
    Extension("", rb"\b__auto_type\b", "__auto_type", "auto"),
    Extension("function call is not allowed", rb"\b__has_(?:attribute|builtin)\b", "__has_attribute or __has_builtin",
              "the attribute with no test if it changes a layout, or else an #ifdef of it around the test"),
    Extension("unrecognized token", rb"\$", "$ in a name", "_"),
    Extension('identifier "__builtin_', b"", "this __builtin_ function", "CUDA's function for the same job"),
)  # fmt: skip
_ERRORS_EXAMINED = 10


def advice(job: Job, log: str) -> str | None:
    lines = SourceLines(job, log)
    errors = [found for found in diagnostics.parse(log, job.name) if found.severity == "error"]
    for error in errors[:_ERRORS_EXAMINED]:
        code = b"\n".join(map(cpp.blanked, lines.code_at(error)))
        for extension in _EXTENSIONS:
            if extension.error in error.message and re.search(extension.code, code):
                return (
                    f"{error.file}({error.line}) seems to have {extension.what}, which nvcc takes as a GNU extension "
                    f"and NVRTC does not. Write {extension.remedy}."
                )
    return None
