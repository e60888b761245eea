"""The options that travel from a compile to the link.

LTO generates code at the link, with the link's options, and PTX is assembled there. So an ObjectCode remembers the
options that shape its code, and a link takes them wherever its own are unset. A fatbin or a host object that came
through a file has some of those options recorded in its bytes.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudalink.arch import Arch
from cudalink.backends.base import Job
from cudalink.formats.image import images_of
from cudalink.formats.source import Origin, Part, Source, parts_of
from cudalink.options.linker import LinkerOptions
from cudalink.options.settings import Settings
from cudalink.options.table import rows_of

# The assembler's flags for a link. It takes one set for all the code that the link assembles.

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


# The options that travel from a compile to the link.

_TRAVELLING = {field: row for field, row in rows_of(LinkerOptions).items() if row.strictest}
_REGISTER_CAP = "max_register_count"
# The assembler fuses inline assembly unless it is told about fma=False too, so LTO-IR remembers that it may have some.
_HAS_ASSEMBLY = "inline_assembly"
_NO_FUSING = "--fmad=false"


class Inherited(NamedTuple):
    settings: Settings
    warnings: list[str]


def origin_of(job: Job) -> Origin:
    """What code that was built by this job remembers: the travelling options that are not as usual."""
    settings = job.settings
    values = settings.values
    if values.get("use_fast_math"):
        # An option that is set overrides what this implies, whatever the order of the flags.
        values = {**settings.row("use_fast_math").implies, **values}
    options = {}
    for field, value in values.items():
        if field in _TRAVELLING and value != _TRAVELLING[field].usual:
            options[field] = value
    assembler_flags = settings.texts("ptxas_options")
    if options.get("fma") is False and _may_have_assembly(job):
        options[_HAS_ASSEMBLY] = True
        # Each link adds this flag for itself.
        assembler_flags = tuple(flag for flag in assembler_flags if flag != _NO_FUSING)
    if settings.is_on("debug") and job.target == "ltoir":
        options["debug"] = True
    if assembler_flags and job.target != "cubin":
        options["ptxas_options"] = assembler_flags
    return Origin(job.target, job.arch, options)


def _may_have_assembly(job: Job) -> bool:
    """Headers count, because half-precision arithmetic is written in assembly."""
    for source in job.sources:
        if any(_HAS_ASSEMBLY in origin.options for origin in source.origins):
            return True
        if source.kind in ("c++", "nvvm") and b"asm" in source.data:
            return True
    return job.reads_headers


def inherit(settings: Settings, sources: Sequence[Source], arch: Arch, *, lto: bool, on_driver: bool) -> Inherited:
    """The link's settings, with what its inputs remember in place of those that are unset."""
    if settings.values.keys().isdisjoint(_TRAVELLING) and not _remembers_options(sources):
        return Inherited(settings, [])
    by_kind: dict[str | None, list[_Input]] = {"ltoir": [], "ptx": []}
    for part in _parts_in_use(sources, arch):
        kind = part.kind_linked(arch, lto=lto)
        by_kind.setdefault(kind, []).extend(_inputs_of(part, kind, arch))
    through_lto = by_kind.pop("ltoir")
    plain = [item for items in by_kind.values() for item in items]
    assembled = through_lto + by_kind["ptx"]

    warnings: list[str] = []
    inherited = {}
    for field in _TRAVELLING:
        reached = through_lto
        if field == _REGISTER_CAP:
            reached = assembled
        if settings.get(field) is None:
            value = _settle(field, reached, warnings)
            if value != _TRAVELLING[field].usual:
                inherited[field] = value
        elif field != _REGISTER_CAP and not on_driver:
            _warn_if_too_late(field, settings.get(field), plain, warnings, is_idle=not through_lto)
    known = [Input(item.part.label, item.assembler_flags()) for item in assembled if item.remembers_all]
    has_debug_code = any(item.flags for item in known) and any(item.is_debug() for item in assembled)
    assembler_flags = merge(known, settings, warnings, on_driver=on_driver, has_debug_code=has_debug_code)
    if not settings.get("fma") and (fusible := _fusible(through_lto, by_kind["ptx"])):
        if on_driver:
            warnings.append(f"The driver's linker ignores fma=False for the inline assembly of {fusible.label}.")
        else:
            assembler_flags += (_NO_FUSING,)
    if assembler_flags:
        inherited["ptxas_options"] = assembler_flags
    if inherited:
        settings = settings.with_fields(**inherited)
    return Inherited(settings, warnings)


def _remembers_options(sources: Sequence[Source]) -> bool:
    if any(origin.options for source in sources for origin in source.origins):
        return True
    containers = (source for source in sources if source.kind in ("fatbin", "object", "library"))
    return any(image.recorded_options() for source in containers for image in images_of(source.units))


def _parts_in_use(sources: Sequence[Source], arch: Arch) -> list[Part]:
    """Return the parts, less the members of archives that are known to add nothing to the link."""
    parts = list(parts_of(sources))
    if all(source.kind != "library" for source in sources):
        return parts
    tables = [part.symbols(arch) for part in parts]
    known = [symbols for symbols in tables if symbols is not None]
    # LTO-IR with no plain code beside it may need any member.
    if len(known) < len(parts):
        return parts
    wanted = {name for symbols in known for name in symbols.undefined}
    return [
        part
        for part, symbols in zip(parts, known, strict=True)
        if part.source.kind != "library" or symbols.kernels or symbols.defined & wanted
    ]


class _Input(NamedTuple):
    """`options` is None if the input neither remembers its options nor comes from a fatbin, which records some.

    `remembers_all` is False for those recorded options: they leave out `ptxas_options`, and for PTX most float rules.
    """

    part: Part
    options: dict[str, Any] | None
    remembers_all: bool = False

    def value_of(self, field: str) -> Any:
        return (self.options or {}).get(field, _TRAVELLING[field].usual)

    def is_debug(self) -> bool:
        from cudalink.formats import ptx

        source = self.part.source
        return "debug" in (self.options or {}) or (source.kind == "ptx" and ptx.is_debug(source.data))

    def assembler_flags(self) -> dict[str, Flag]:
        return read((self.options or {}).get("ptxas_options", ()))


def _inputs_of(part: Part, kind: str | None, arch: Arch) -> list[_Input]:
    """Pair the part with its compile's options. The same bytes may have been given twice, with other options."""
    if origins := part.origins(kind, arch):
        return [_Input(part, origin.options, remembers_all=True) for origin in origins]
    image = part.unit.pick(arch, lto=kind == "ltoir")
    recorded = image.recorded_options() if image else None
    if recorded and kind == "ltoir" and recorded.get("fma") is False:
        # Nothing says whether LTO-IR from a file has inline assembly, so it is taken to have some.
        recorded[_HAS_ASSEMBLY] = True
    return [_Input(part, recorded)]


def _settle(field: str, inputs: list[_Input], warnings: list[str]) -> Any:
    """The strictest value that any of the inputs was compiled with."""
    row = _TRAVELLING[field]
    assert row.strictest is not None
    values = {item.value_of(field) for item in inputs}
    if len(values) <= 1:
        return next(iter(values), row.usual)
    chosen = row.strictest(values - {None})
    overruled = [item for item in inputs if item.options is not None and item.value_of(field) != chosen]
    if overruled:
        strict = next(item for item in inputs if item.value_of(field) == chosen)
        warnings.append(
            f"The inputs disagree on {field}: {_describe(field, overruled[0])}, and {_describe(field, strict)}. "
            f"The link uses {field}={chosen} for all of them. To choose, set {field} in LinkerOptions."
        )
    return chosen


def _describe(field: str, item: _Input) -> str:
    if item.options is None:
        return f"{item.part.label} does not record it"
    return f"{item.part.label} was compiled with {field}={item.value_of(field)}"


def _warn_if_too_late(field: str, value: object, plain: list[_Input], warnings: list[str], *, is_idle: bool) -> None:
    """A rule for floating point reaches LTO-IR alone. With `is_idle` there is none, so any input may be meant."""
    for item in plain:
        if item.value_of(field) != value and (is_idle or item.remembers_all):
            warnings.append(
                f"{field}={value} has no effect on {item.part.label}, because a link applies it to LTO-IR only. "
                "Set it in the ProgramOptions that compile that input."
            )
            return


def _fusible(through_lto: list[_Input], ptx_inputs: list[_Input]) -> Part | None:
    """An input that was compiled with fma=False, and whose inline assembly the assembler would fuse all the same."""
    for item in through_lto:
        if _HAS_ASSEMBLY in (item.options or {}):
            return item.part
    for item in ptx_inputs:
        if item.value_of("fma"):
            continue
        from cudalink.formats import ptx

        if any(ptx.could_be_fused(image.text() or b"") for image in item.part.unit.images):
            return item.part
    return None


def origin_of_link(job: Job) -> Origin | None:
    """What the result of a link remembers. Without LTO, that is what all of its inputs do."""
    if job.lto:
        return origin_of(job)
    if not all(source.origins for source in job.sources):
        return None
    first, *others = (origin.options for source in job.sources for origin in source.origins)
    shared = {field: value for field, value in first.items() if all(other.get(field) == value for other in others)}
    return Origin(job.target, job.arch, shared)
