"""Functions whose type differs between the inputs of a link. nvlink refuses them, and nvJitLink from 12.9 does not."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from cudalink.arch import Arch
from cudalink.errors import LinkError
from cudalink.formats.image import Prototype, Symbols, Value
from cudalink.formats.names import quoted
from cudalink.formats.source import Part, Source, parts_of

_LOGGED = r"Prototype doesn't match for '([^'\n]+)'"
_REMEDY = "Give it the same type everywhere, best in a header that all of them include."
_Type = Prototype | Literal["variable"]


class _Mention(NamedTuple):
    """A name in one input, which either defines or declares it."""

    name: str
    part: Part
    symbols: Symbols

    @property
    def is_definition(self) -> bool:
        return self.name not in self.symbols.undefined

    def type(self, arch: Arch) -> _Type | None:
        if self.name in self.symbols.variables:
            return "variable"
        return self.part.prototype(self.name, arch)


def check_calls(inputs: Sequence[tuple[Part, Symbols]], arch: Arch, *, lto: bool) -> list[str]:
    """Raises for a call that cannot work, and returns warnings about the other mismatches."""
    warnings = []
    for reference, *others in _shared_names(inputs):
        expected = reference.type(arch)
        for other in others:
            found = other.type(arch)
            if found is None or expected is None or found == expected:
                continue
            message = f"{quoted(other.name)} is {_told(other, found)}, but {_told(reference, expected)}. {_REMEDY}"
            if _is_sure_call(other, reference, arch, lto=lto) and not _may_work(found, expected):
                raise LinkError(message)
            warnings.append(message)
    return warnings


def logged_mismatches(error_log: str, sources: Sequence[Source], arch: Arch) -> Iterator[str]:
    """LTO-IR hides its functions, but nvJitLink logs those that differ from the ones in other code."""
    for name in dict.fromkeys(re.findall(_LOGGED, error_log)):
        hidden = ", ".join(part.label for part in parts_of(sources) if part.symbols(arch) is None)
        plain = ", ".join(part.label for part in parts_of(sources) if part.prototype(name, arch))
        # If every input can be read, `check_calls` has said it.
        if hidden:
            yield (
                f"{quoted(name)} has other parameters or another result in {plain or 'plain code'} than in the "
                f"LTO-IR of {hidden}, so a call to it may go wrong. {_REMEDY}"
            )


def _shared_names(inputs: Sequence[tuple[Part, Symbols]]) -> Iterator[list[_Mention]]:
    """The mentions of each name that is in several inputs. The definition that wins comes first."""
    mentions: dict[str, list[_Mention]] = {}
    for part, symbols in inputs:
        for name in symbols.weak | symbols.undefined:
            mentions.setdefault(name, []).append(_Mention(name, part, symbols))
    for part, symbols in inputs:
        for name in symbols.strong:
            if name in mentions:
                mentions[name].insert(0, _Mention(name, part, symbols))
    for name in sorted(mentions):
        if len(mentions[name]) > 1:
            yield sorted(mentions[name], key=lambda mention: not mention.is_definition)


def _is_sure_call(caller: _Mention, callee: _Mention, arch: Arch, *, lto: bool) -> bool:
    """Whether one input uses the other's definition, and in a way that nvlink sees."""
    if caller.is_definition or not callee.is_definition:
        return False
    if any(mention.part.kind_linked(arch, lto=lto) == "ltoir" for mention in (caller, callee)):
        return False
    text = caller.part.unit.readable(arch).text()
    if text is None:
        return True
    from cudalink.formats import ptx

    # PTX may declare what it never uses, and a cubin does not.
    return ptx.calls(text, caller.name)


def _may_work(called: _Type, defined: _Type) -> bool:
    """Whether each side gets all that it reads. A caller may pass more, or ignore the result."""
    if called == "variable" or defined == "variable":
        return False
    return _starts_with(called.parameters, defined.parameters) and _starts_with(defined.results, called.results)


def _starts_with(given: Sequence[Value], read: Sequence[Value]) -> bool:
    return [value.size for value in given[: len(read)]] == [value.size for value in read]


def _told(mention: _Mention, its_type: _Type) -> str:
    verb = "defined" if mention.is_definition else "declared"
    if its_type == "variable":
        return f"{verb} in {mention.part.label} as a variable"
    result = _listed(its_type.results) or "void"
    return f"{verb} in {mention.part.label} as ({_listed(its_type.parameters)}) -> {result}"


def _listed(values: Sequence[Value]) -> str:
    return ", ".join(f"{value.size}-byte {value.form}" for value in values)
