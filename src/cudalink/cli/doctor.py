"""The doctor command. Each part is examined on its own, so that one broken part does not hide the rest."""

import argparse
import json
import warnings
from typing import NamedTuple

from cudalink.build.installed import read_override
from cudalink.cli.parts import Part, examine_parts
from cudalink.cli.problems import find_problems
from cudalink.errors import CUDAError
from cudalink.pch import automatic
from cudalink.plans import Linkers
from cudalink.plans.route import choose_route


class _Choice(NamedTuple):
    backend: str | None
    why: str


class _Pch(NamedTuple):
    is_kept: bool
    why: str


def _choose(parts: dict[str, Part], *, lto: bool) -> _Choice:
    try:
        linkers = Linkers(parts["nvjitlink"].release, parts["driver"].release, read_override())
        route = choose_route(linkers, lto_requested=lto)
    except CUDAError as error:
        return _Choice(None, str(error))
    if route.backend.needs_gpu and not parts["gpu"].found:
        return _Choice(route.backend.kind, f"{route.reason}; with no GPU, such a link will fail")
    return _Choice(route.backend.kind, route.reason)


def _about_pch(parts: dict[str, Part]) -> _Pch:
    if obstacle := automatic.why_none_is_kept(parts["nvrtc"].release):
        return _Pch(False, f"{obstacle}, so each edit compiles its headers again")
    return _Pch(True, "with a disk cache, heavy headers are compiled once")


def _row(part: Part) -> str:
    if not part.found:
        return f"{part.title:16}{'not found':11}{part.error or ''}".rstrip()
    return f"{part.title:16}{part.version or 'found':11}{part.name or part.path} ({part.found_via})"


def run(arguments: argparse.Namespace) -> None:
    with warnings.catch_warnings(action="ignore"):
        parts = examine_parts()
        choices = {"plain": _choose(parts, lto=False), "lto": _choose(parts, lto=True)}
        problems = list(find_problems(parts))
    pch = _about_pch(parts)
    if arguments.json:
        report: dict[str, object] = {key: part.as_json() for key, part in parts.items()}
        report["backends"] = {key: choice._asdict() for key, choice in choices.items()}
        report["pch"] = pch._asdict()
        report["problems"] = [problem._asdict() for problem in problems]
        print(json.dumps(report, indent=2))
        return
    for part in parts.values():
        print(_row(part))
    print()
    for title, choice in (("plain link", choices["plain"]), ("LTO link", choices["lto"])):
        print(f"{title:16}{choice.backend or 'none':11}{choice.why}")
    print(f"{'PCH':16}{'on' if pch.is_kept else 'off':11}{pch.why}")
    print()
    for problem in problems:
        print(f"- {problem.problem}\n  {problem.fix}")
    if not problems:
        print("No problems found.")
