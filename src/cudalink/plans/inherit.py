"""Propagating the options of a compile to the link that generates the machine code.

A link generates the machine code of its LTO-IR and PTX inputs, and it does so with its own options. The options of the
compiles are lost. Code that was compiled with fma=False, for example, would get fused multiply-adds after all.

So compiled code remembers the options that affect its machine code, as an `Origin`. `origin_of` and `origin_of_link`
make that record, and `inherit` gives a link the remembered options wherever the link's own options are unset. If the
inputs disagree, the link takes the strictest value and warns. A fatbin or a host object that was read from a file has
no `Origin`, but it has some of those options recorded in its bytes.

The last part of this file does the same for the flags of the assembler, which are merged flag by flag.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from cudalink.arch import Arch
from cudalink.backends.base import Job
from cudalink.formats.image import images_of
from cudalink.formats.source import LinkPart, Origin, Source, parts_of
from cudalink.options.linker import LinkerOptions
from cudalink.options.settings import Settings
from cudalink.options.table import rows_of

# The options of a link that its inputs can propagate to it, with their rows in the table of options. They are the cap
# on registers and the rules for floating point.
_PROPAGATED = {field: row for field, row in rows_of(LinkerOptions).items() if row.strictest}
_REGISTER_CAP = "max_register_count"
# With fma=False the compiler fuses no multiplication and addition. But the assembler still fuses inline assembly,
# unless it gets a flag of its own. So LTO-IR remembers, under this key, that it may have inline assembly.
_HAS_ASSEMBLY = "inline_assembly"
_NO_FUSING = "--fmad=false"

# A flag of the assembler, followed by its value if that value is a word of its own.
_AssemblerFlag = tuple[str, ...]


class InheritedSettings(NamedTuple):
    """What `inherit` returns.

    Attributes:
        settings: The link's settings, including the options that it inherits.
        warnings: A message for each option that will not apply as the user asked.
    """

    settings: Settings
    warnings: list[str]


def inherit(
    settings: Settings, sources: Sequence[Source], arch: Arch, *, lto: bool, on_driver: bool
) -> InheritedSettings:
    """Return the link's settings, with the options that its inputs remember in place of the options that are unset.

    `on_driver` says that the driver's linker does the link. That linker takes no flags for the assembler.
    """
    if settings.values.keys().isdisjoint(_PROPAGATED) and not _remembers_options(sources):
        return InheritedSettings(settings, [])

    by_kind: dict[str | None, list[_CompiledPart]] = {"ltoir": [], "ptx": []}
    for part in _parts_in_use(sources, arch):
        kind = part.kind_linked(arch, lto=lto)
        by_kind.setdefault(kind, []).extend(_with_compile_options(part, kind, arch))
    through_lto = by_kind.pop("ltoir")
    plain = [item for items in by_kind.values() for item in items]
    assembled = through_lto + by_kind["ptx"]

    warnings: list[str] = []
    inherited = {}
    for field in _PROPAGATED:
        # The rules for floating point affect only LTO-IR. The cap on registers affects all the code that is assembled.
        affected = through_lto
        if field == _REGISTER_CAP:
            affected = assembled
        if settings.get(field) is None:
            value = _strictest_value(field, affected, warnings)
            if value != _PROPAGATED[field].usual:
                inherited[field] = value
        elif field != _REGISTER_CAP and not on_driver:
            _warn_if_too_late(field, settings.get(field), plain, warnings, without_ltoir=not through_lto)

    known = [_AssembledInput(item.part.label, item.assembler_flags()) for item in assembled if item.remembers_all]
    has_debug_code = any(item.flags for item in known) and any(item.is_debug() for item in assembled)
    assembler_flags = _merge_assembler_flags(
        known, settings, warnings, on_driver=on_driver, has_debug_code=has_debug_code
    )
    if not settings.get("fma") and (fusible := _find_fusible(through_lto, by_kind["ptx"])):
        if on_driver:
            warnings.append(f"The driver's linker ignores fma=False for the inline assembly of {fusible.label}.")
        else:
            assembler_flags += (_NO_FUSING,)
    if assembler_flags:
        inherited["ptxas_options"] = assembler_flags
    if inherited:
        settings = settings.with_fields(**inherited)
    return InheritedSettings(settings, warnings)


def origin_of(job: Job) -> Origin:
    """Return what the code that a job builds remembers: its architecture, and the options to propagate to a link.

    An option that has its usual value is left out.
    """
    settings = job.settings
    values = settings.values
    if values.get("use_fast_math"):
        # An option that is set overrides what use_fast_math implies, whatever the order of the flags.
        values = {**settings.row("use_fast_math").implies, **values}
    options = {}
    for field, value in values.items():
        if field in _PROPAGATED and value != _PROPAGATED[field].usual:
            options[field] = value
    assembler_flags = settings.texts("ptxas_options")
    if options.get("fma") is False and _may_have_assembly(job):
        options[_HAS_ASSEMBLY] = True
        # A link adds this flag whenever it is needed, so it is not remembered as a flag that the user gave.
        assembler_flags = tuple(flag for flag in assembler_flags if flag != _NO_FUSING)
    if settings.is_on("debug") and job.target == "ltoir":
        options["debug"] = True
    if assembler_flags and job.target != "cubin":
        options["ptxas_options"] = assembler_flags
    return Origin(job.target, job.arch, options)


def origin_of_link(job: Job) -> Origin | None:
    """Return what the result of a link remembers, or None if that is not known.

    With LTO the link generated the code, so the result remembers the link's options. Without LTO, the result remembers
    the options that all the inputs share.
    """
    if job.lto:
        return origin_of(job)
    if not all(source.origins for source in job.sources):
        return None
    first, *others = (origin.options for source in job.sources for origin in source.origins)
    shared = {field: value for field, value in first.items() if all(other.get(field) == value for other in others)}
    return Origin(job.target, job.arch, shared)


def _may_have_assembly(job: Job) -> bool:
    """Return whether the job's code may have inline assembly.

    Any job that reads headers may have some, because half-precision arithmetic is written in assembly.
    """
    for source in job.sources:
        if any(_HAS_ASSEMBLY in origin.options for origin in source.origins):
            return True
        if source.kind in ("c++", "nvvm") and b"asm" in source.data:
            return True
    return job.reads_headers


def _remembers_options(sources: Sequence[Source]) -> bool:
    """Return whether any input has an option to propagate, in its `Origin` or recorded in a fatbin."""
    if any(origin.options for source in sources for origin in source.origins):
        return True
    containers = (source for source in sources if source.kind in ("fatbin", "object", "library"))
    return any(image.recorded_options() for source in containers for image in images_of(source.units))


def _parts_in_use(sources: Sequence[Source], arch: Arch) -> list[LinkPart]:
    """Return the parts of the inputs, without the members of archives that are known to add nothing to the link."""
    parts = list(parts_of(sources))
    if all(source.kind != "library" for source in sources):
        return parts
    tables = [part.symbols(arch) for part in parts]
    known = [symbols for symbols in tables if symbols is not None]
    # The symbols of LTO-IR with no cubin or PTX beside it cannot be read, so it may need any member.
    if len(known) < len(parts):
        return parts
    wanted = {name for symbols in known for name in symbols.undefined}
    return [
        part
        for part, symbols in zip(parts, known, strict=True)
        if part.source.kind != "library" or symbols.kernels or symbols.defined & wanted
    ]


class _CompiledPart(NamedTuple):
    """One translation unit of the link, with the options that it was compiled with.

    Attributes:
        part: The translation unit.
        options: The options that differ from the usual values. This is None if the input neither remembers its
            options nor comes from a fatbin, which records some options.
        remembers_all: Whether the options come from an `Origin`. The options that a fatbin records are incomplete:
            they leave out `ptxas_options`, and for PTX most rules for floating point.
    """

    part: LinkPart
    options: dict[str, Any] | None
    remembers_all: bool = False

    def value_of(self, field: str) -> Any:
        """Return the value that an option had in the compile. An option that is not known has its usual value."""
        return (self.options or {}).get(field, _PROPAGATED[field].usual)

    def is_debug(self) -> bool:
        from cudalink.formats import ptx

        source = self.part.source
        return "debug" in (self.options or {}) or (source.kind == "ptx" and ptx.is_debug(source.data))

    def assembler_flags(self) -> dict[str, _AssemblerFlag]:
        return parse_assembler_flags((self.options or {}).get("ptxas_options", ()))


def _with_compile_options(part: LinkPart, kind: str | None, arch: Arch) -> list[_CompiledPart]:
    """Pair a part with the options of its compile.

    The result is a list, because the same bytes may have been given twice, from compiles with different options.
    """
    if origins := part.origins(kind, arch):
        return [_CompiledPart(part, origin.options, remembers_all=True) for origin in origins]
    image = part.unit.pick(arch, lto=kind == "ltoir")
    recorded = image.recorded_options() if image else None
    if recorded and kind == "ltoir" and recorded.get("fma") is False:
        # Nothing says whether LTO-IR from a file has inline assembly, so it is taken to have some.
        recorded[_HAS_ASSEMBLY] = True
    return [_CompiledPart(part, recorded)]


def _strictest_value(field: str, inputs: list[_CompiledPart], warnings: list[str]) -> Any:
    """Return the strictest value of an option among the inputs, and add a warning if that overrules some input."""
    row = _PROPAGATED[field]
    assert row.strictest is not None
    values = {item.value_of(field) for item in inputs}
    if len(values) <= 1:
        return next(iter(values), row.usual)
    chosen = row.strictest(values - {None})
    overruled = [item for item in inputs if item.options is not None and item.value_of(field) != chosen]
    if overruled:
        strict = next(item for item in inputs if item.value_of(field) == chosen)
        warnings.append(
            f"The inputs disagree on {field}: {_describe_value(field, overruled[0])}, and "
            f"{_describe_value(field, strict)}. The link uses {field}={chosen} for all of them. "
            f"To choose, set {field} in LinkerOptions."
        )
    return chosen


def _describe_value(field: str, item: _CompiledPart) -> str:
    """Return the words that say which value of an option an input was compiled with."""
    if item.options is None:
        return f"{item.part.label} does not record it"
    return f"{item.part.label} was compiled with {field}={item.value_of(field)}"


def _warn_if_too_late(
    field: str, value: object, plain: list[_CompiledPart], warnings: list[str], *, without_ltoir: bool
) -> None:
    """Add a warning if the link sets a rule for floating point that a cubin or PTX was not compiled with.

    A link applies such a rule only to LTO-IR. If the link has some LTO-IR, the user may have meant the rule for that
    code, so only an input that is known to differ gets the warning. If the link has no LTO-IR (`without_ltoir`), any
    input may be meant.
    """
    for item in plain:
        if item.value_of(field) != value and (without_ltoir or item.remembers_all):
            warnings.append(
                f"{field}={value} has no effect on {item.part.label}, because a link applies it to LTO-IR only. "
                "Set it in the ProgramOptions that compile that input."
            )
            return


def _find_fusible(through_lto: list[_CompiledPart], ptx_inputs: list[_CompiledPart]) -> LinkPart | None:
    """Return an input that was compiled with fma=False, and whose inline assembly the assembler would still fuse."""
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


# The assembler's flags, which users give as ptxas_options. A link has one set of flags for all the code it assembles.

# Each of these flags has a long and a short name, which count as the same flag.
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
_NOT_PROPAGATED = ("arch", "e")
# Each of these options of the link takes the place of a flag. The assembler refuses to optimise debug code.
_REPLACED_BY = {"debug": "O", "fma": "fmad", "max_register_count": "maxrregcount", "optimization_level": "O"}
_ONLY_ABOUT_MESSAGES = ("v", "verbose", "w", "disable-warnings", "Werror")


class _AssembledInput(NamedTuple):
    """An input that the link assembles.

    Attributes:
        label: How messages name the input.
        flags: The assembler flags of the input's compile, by name.
    """

    label: str
    flags: dict[str, _AssemblerFlag]


def parse_assembler_flags(options: Sequence[str]) -> dict[str, _AssemblerFlag]:
    """Parse ptxas_options, and return the flags by their short names.

    If a flag is given twice, the last one counts, as it does for the assembler.
    """
    flags: dict[str, _AssemblerFlag] = {}
    name = ""
    # A value can have commas of its own, as in --maxntid=64,1,1.
    for word in re.sub(",(?=-)", " ", " ".join(options)).split():
        if word.startswith("-"):
            name = _flag_name(word)
            flags[name] = ()
        flags[name] = (*flags.get(name, ()), word)
    return flags


def _merge_assembler_flags(
    inputs: Sequence[_AssembledInput], link: Settings, warnings: list[str], *, on_driver: bool, has_debug_code: bool
) -> tuple[str, ...]:
    """Return the link's ptxas_options: each flag that some input has and the link does not set, then the link's own.

    If inputs have different values for a flag, the first input that has the flag wins, and a warning is added.
    """
    decided = {*_NOT_PROPAGATED, *parse_assembler_flags(link.texts("ptxas_options"))}
    decided.update(name for field, name in _REPLACED_BY.items() if _link_sets(link, field))
    if has_debug_code:
        decided.add("O")
    words: list[str] = []
    for first in inputs:
        for name, flag in first.flags.items():
            if name in decided:
                continue
            decided.add(name)
            if _affects_code(name) and (warning := _explain_conflict(name, first, inputs, on_driver=on_driver)):
                warnings.append(warning)
            if not on_driver:
                words += flag
    return (*words, *link.fields.get("ptxas_options", ()))


def _flag_name(word: str) -> str:
    """Return the short name of a flag, without its dashes and its value. "-O3" and "--opt-level=3" both give "O"."""
    name = word.lstrip("-").partition("=")[0]
    if name.rstrip("0123456789") == "O":
        return "O"
    return _SHORT_NAMES.get(name, name)


def _link_sets(link: Settings, field: str) -> bool:
    """Return whether the link sets an option that replaces a flag. Setting debug=False replaces nothing."""
    if field == "debug":
        return link.is_on(field)
    return link.get(field) is not None


def _affects_code(name: str) -> bool:
    """Return whether a flag can change the machine code, and not only the assembler's messages."""
    return name not in _ONLY_ABOUT_MESSAGES and not name.startswith("warn")


def _explain_conflict(
    name: str, first: _AssembledInput, inputs: Sequence[_AssembledInput], *, on_driver: bool
) -> str | None:
    """Return a warning if some input will not be assembled with this flag as its compile asked, or else None.

    `first` is the first input that has the flag.
    """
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
