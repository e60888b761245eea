"""The assembler's flags for a link. It takes one set for all the code that the link assembles."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cudalink.options.settings import Settings

Flag = tuple[str, ...]
"""A flag, and its value if that is a word of its own."""

_SHORT_NAMES = {
    "def-load-cache": "dlcm",
    "def-store-cache": "dscm",
    "entry": "e",
    "force-load-cache": "flcm",
    "force-store-cache": "fscm",
    "gpu-name": "arch",
    "opt-level": "O",
}
# These flags say what to assemble, which is for the link to decide.
_LEFT_BEHIND = ("arch", "e")
# Each of these options of the link takes the place of a flag. The assembler refuses to optimise debug code.
_REPLACED_BY = {"debug": "O", "fma": "fmad", "max_register_count": "maxrregcount", "optimization_level": "O"}
_ABOUT_MESSAGES = ("v", "verbose", "w", "disable-warnings", "Werror")


class Input(NamedTuple):
    """Code that the link assembles, and the flags of its compile by name."""

    label: str
    flags: dict[str, Flag]


def read(options: Sequence[str]) -> dict[str, Flag]:
    """The flags by name. Of two with one name the last counts, as it does for the assembler."""
    flags: dict[str, Flag] = {}
    name = ""
    # A value can have commas of its own, as in --maxntid=64,1,1.
    for word in re.sub(",(?=-)", " ", " ".join(options)).split():
        if word.startswith("-"):
            name = _name_of(word)
            flags[name] = ()
        flags[name] = (*flags.get(name, ()), word)
    return flags


def merge(
    inputs: Sequence[Input], link: Settings, warnings: list[str], *, on_driver: bool, has_debug_code: bool
) -> tuple[str, ...]:
    """Each flag that some input has and the link does not set, followed by the link's own."""
    settled = {*_LEFT_BEHIND, *read(link.texts("ptxas_options"))}
    settled.update(name for field, name in _REPLACED_BY.items() if _sets(link, field))
    if has_debug_code:
        settled.add("O")
    words: list[str] = []
    for first in inputs:
        for name, flag in first.flags.items():
            if name in settled:
                continue
            settled.add(name)
            if _shapes_code(name) and (warning := _objection(name, first, inputs, on_driver=on_driver)):
                warnings.append(warning)
            if not on_driver:
                words += flag
    return (*words, *link.fields.get("ptxas_options", ()))


def _name_of(word: str) -> str:
    name = word.lstrip("-").partition("=")[0]
    if name.rstrip("0123456789") == "O":
        return "O"
    return _SHORT_NAMES.get(name, name)


def _sets(link: Settings, field: str) -> bool:
    if field == "debug":
        return link.is_on(field)
    return link.get(field) is not None


def _shapes_code(name: str) -> bool:
    return name not in _ABOUT_MESSAGES and not name.startswith("warn")


def _objection(name: str, first: Input, inputs: Sequence[Input], *, on_driver: bool) -> str | None:
    """Why some input will not be assembled as its compile asked."""
    chosen = " ".join(first.flags[name])
    if on_driver:
        return (
            f"The driver's linker takes no ptxas_options, so it ignores '{chosen}' of {first.label}. "
            "Compile that input to 'cubin' with relocatable_device_code=True, or link with nvJitLink."
        )
    for other in inputs:
        if other.flags.get(name) != first.flags[name]:
            theirs = f"with '{' '.join(other.flags[name])}'" if name in other.flags else "without it"
            return (
                f"The inputs disagree on ptxas_options: {first.label} was compiled with '{chosen}', and {other.label} "
                f"{theirs}. The link uses '{chosen}' for all of them. To choose, give that flag in LinkerOptions."
            )
    return None
