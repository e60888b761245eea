"""Warnings for the lines of NVRTC's log that mean other numbers than nvcc's. Few people read the log."""

import re

from cudalink.backends.base import Job
from cudalink.backends.explain import diagnostics
from cudalink.errors import Diagnostic, warn

_UNKNOWN_ATTRIBUTE = r'unknown attribute "(?:gnu::)?_*(\w+?)_*"'
_IGNORED_ATTRIBUTES = {
    "no_unique_address": 'NVRTC ignores [[no_unique_address]], so the layout differs. Set std="c++20".',
    "vector_size": "NVRTC ignores vector_size, so the type has one element. Use a type such as float4.",
    "packed": "NVRTC ignores this spelling of packed, so the layout differs. Use #pragma pack.",
    "aligned": "NVRTC ignores this spelling of aligned, so the layout differs. Use alignas.",
}


def check_log(log: str, job: Job) -> None:
    """There is one warning, which has the first place of each difference."""
    lines = diagnostics.SourceLines(job.sources)
    places: dict[str, str] = {}
    for found in diagnostics.parse(log, job.name):
        if difference := _difference_in(found, lines):
            places.setdefault(difference, f"{found.file}({found.line})")
    if places:
        listed = "".join(f"\n{place}: {difference}" for difference, place in places.items())
        warn(f"'{job.name}' may not do what it does under nvcc.{listed}")


def _difference_in(found: Diagnostic, lines: diagnostics.SourceLines) -> str | None:
    if found.message.startswith(diagnostics.UNLIKE_NVCC):
        return found.message.removeprefix(diagnostics.UNLIKE_NVCC)
    if attribute := re.fullmatch(_UNKNOWN_ATTRIBUTE, found.message):
        return _IGNORED_ATTRIBUTES.get(attribute[1])
    if found.message == "unrecognized #pragma" and b"pop_macro" in lines.of(found):
        return "NVRTC ignores pop_macro, so the macro keeps its later definition. Use #undef and #define."
    return None
