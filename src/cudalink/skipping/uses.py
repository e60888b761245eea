"""The ways in which device code uses each name: in a call, in a template's condition, or under sizeof."""

import functools
import re

from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.reach import IMPLICIT_NAMES
from cudalink.skipping.selection import Selection

_MEMBER_ACCESS = (b".", b"->", b"::")
_TRAIT = rb"(?:__)?is_\w*(?:constructible|convertible|assignable|abstract|invocable|swappable)\w*"


class Uses:
    """The ways in which the code in use spells each word. Functions that only the host calls do not count."""

    def __init__(self, selection: Selection) -> None:
        self._outline = outline = selection.outline
        self._indices: list[int] = []
        self._in_conditions: list[int] = []
        self.in_device_functions: set[bytes] = set()
        # A template's parameter hides any outer name.
        self._of_parameters: set[int] = set()
        for declaration in selection.used.declarations:
            if (
                selection.is_host_function(declaration)
                and not declaration.is_constant
                and declaration.name not in selection.unevaluated
            ):
                continue
            indices = [
                index for index in selection.visible(declaration) if not _is_its_name(selection, declaration, index)
            ]
            self._indices += indices
            if declaration.kind is Kind.FUNCTION and not selection.is_host_function(declaration):
                self.in_device_functions |= outline.words_in(indices)
            parameters = outline.template_parameters_of(declaration)
            self._of_parameters.update(index for index in indices if outline.tokens[index] in parameters)
            self._in_conditions += outline.unevaluated_among(indices, frozenset([b"requires"]))
            if declaration.is_template:
                self._in_conditions += (
                    index for index in indices if index in declaration.head or declaration.kind is Kind.ALIAS
                )
        self._indices.sort()
        self.spelled = outline.words_in(self._indices) | selection.wanted
        self.in_conditions = outline.words_in(self._in_conditions)
        self.asks_traits = any(re.fullmatch(_TRAIT, word) for word in self.spelled)
        self._wanted = selection.wanted

    @functools.cached_property
    def called(self) -> set[bytes]:
        """Return the words that may name a function which is called, or whose address is taken."""
        return self._outline.words_in(filter(self._is_call, self._indices)) | IMPLICIT_NAMES

    @functools.cached_property
    def asked_about(self) -> set[bytes]:
        """Return the functions that are named without being called, as in ``decltype(f(x))`` or in a condition."""
        indices = [*self._outline.unevaluated_among(self._indices), *self._in_conditions]
        return self._outline.words_in(filter(self._is_call, indices)) | self.detected_members

    @functools.cached_property
    def detected_members(self) -> set[bytes]:
        """Return the members that a template's condition looks for in a type that it is given, as in ``T::name``."""
        at = self._outline.at
        operands = set(self._outline.unevaluated_among(self._in_conditions))
        members = (index for index in self._in_conditions if at(index - 1) in _MEMBER_ACCESS)
        in_a_requirement = b"requires" in self.spelled
        return {at(i) for i in members if i in operands or in_a_requirement or i - 2 in self._of_parameters}

    @functools.cached_property
    def in_template_arguments(self) -> set[bytes]:
        """Return the words between the angle brackets of any template."""
        words = set(self._wanted)
        until = -1
        for index in self._indices:
            if index < until:
                words.add(self._outline.tokens[index] if index not in self._of_parameters else b"")
            elif self._outline.tokens[index] == b"<":
                until = self._outline.closers.get(index, index)
        return words

    @functools.cached_property
    def unevaluated(self) -> set[bytes]:
        return self._outline.words_in(self._outline.unevaluated_among(self._indices))

    def _is_call(self, index: int) -> bool:
        at = self._outline.at
        return at(index + 1) in (b"(", b"<") or at(index - 1) in (b"&", b"::")


def _is_its_name(selection: Selection, declaration: Declaration, index: int) -> bool:
    is_named = declaration.kind in (Kind.FUNCTION, Kind.TYPE) and selection.outline.tokens[index] == declaration.name
    return is_named and index in declaration.head and index not in declaration.parameters
