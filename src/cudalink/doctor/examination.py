"""The full examination of a machine, and the text and the JSON in which ``cudalink doctor`` shows it."""

from __future__ import annotations

import os
import platform
import warnings
from typing import NamedTuple

import cudalink
from cudalink.doctor.parts import InstalledPart, examine_parts
from cudalink.doctor.problems import Problem, find_problems
from cudalink.errors import CUDAError
from cudalink.linker import choose_linker, read_override
from cudalink.pch import automatic


def examine() -> Examination:
    """Examine every part and every choice. This loads all the libraries, and starts the driver."""
    # Whatever would be a warning is listed as a problem instead.
    with warnings.catch_warnings(action="ignore"):
        parts = examine_parts()
        linkers = {"plain": _about_linker(parts, lto=False), "lto": _about_linker(parts, lto=True)}
        return Examination(parts, linkers, _about_pch(parts), list(find_problems(parts)))


class Examination(NamedTuple):
    """What `examine` found.

    Attributes:
        parts: Each part, under its key in the JSON report.
        linkers: The linker for a "plain" link and for a link with "lto".
        pch: Whether precompiled headers are kept.
        problems: What is wrong.
    """

    parts: dict[str, InstalledPart]
    linkers: dict[str, _LinkerReport]
    pch: _PchReport
    problems: list[Problem]

    def as_json(self) -> dict[str, object]:
        return {
            **{key: part.as_json() for key, part in self.parts.items()},
            "backends": {key: linker._asdict() for key, linker in self.linkers.items()},
            "pch": self.pch._asdict(),
            "problems": [problem._asdict() for problem in self.problems],
        }

    def as_text(self) -> str:
        python = f"{platform.python_implementation()} {platform.python_version()}"
        lines = [f"{'cudalink':16}{cudalink.__version__:11}{python}, {platform.platform()}"]
        lines += [*map(_format_part, self.parts.values()), ""]
        for title, linker in (("plain link", self.linkers["plain"]), ("LTO link", self.linkers["lto"])):
            lines.append(f"{title:16}{linker.backend or 'none':11}{linker.why}")
        lines += [f"{'PCH':16}{'on' if self.pch.is_kept else 'off':11}{self.pch.why}", ""]
        if variables := _variables_that_are_set():
            lines += [*variables, ""]
        lines += [f"- {problem.problem}\n  {problem.fix}" for problem in self.problems] or ["No problems found."]
        return "\n".join(lines)


def _variables_that_are_set() -> list[str]:
    """Return "NAME=value" for each of cudalink's variables. A URL is hidden, because it may have a password."""
    shown = []
    for name, value in sorted(os.environ.items()):
        if name.startswith("CUDALINK_") and value:
            may_be_a_url = name.endswith("_URL") or ":/" in value or "@" in value
            shown.append(f"{name}={'(not shown)' if may_be_a_url else value}")
    return shown


class _LinkerReport(NamedTuple):
    """The linker that a link would use, or None if no linker can be used, and the reason."""

    backend: str | None
    why: str


class _PchReport(NamedTuple):
    """Whether precompiled headers are kept on this machine, and the reason."""

    is_kept: bool
    why: str


def _about_linker(parts: dict[str, InstalledPart], *, lto: bool) -> _LinkerReport:
    try:
        route = choose_linker(override=read_override(), lto_requested=lto)
    except CUDAError as error:
        return _LinkerReport(None, str(error))
    except ImportError as error:
        return _LinkerReport(None, f"both linkers need cuda-bindings and cuda-pathfinder ({error})")
    if route.backend.needs_gpu and not parts["gpu"].found:
        return _LinkerReport(route.backend.kind, f"{route.reason}; with no GPU, such a link will fail")
    return _LinkerReport(route.backend.kind, route.reason)


def _about_pch(parts: dict[str, InstalledPart]) -> _PchReport:
    if obstacle := automatic.why_no_pch_is_kept(parts["nvrtc"].release):
        return _PchReport(False, f"{obstacle}, so each edit compiles its headers again")
    return _PchReport(True, "with a disk cache, heavy headers are compiled once")


def _format_part(part: InstalledPart) -> str:
    if not part.found:
        return f"{part.title:16}{'not found':11}{part.error or ''}".rstrip()
    return f"{part.title:16}{part.version or 'found':11}{part.name or part.path} ({part.found_via})"
