"""Writing the files again without their host code.

Every line stays where it was. So does every column, except after a text that is longer than what it replaces.
"""

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.formats import cpp
from cudalink.formats.text import encode
from cudalink.skipping.chains import Chains
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.includes import Includes
from cudalink.skipping.places import File, Place
from cudalink.skipping.reading import Include, OtherDirective
from cudalink.skipping.selection import NOT_EXPORTED, Fate, Selection

# NVRTC stops here if it takes a branch that was not read. Then the branch is read, and the compile is tried again.
TRAP = "cudalink did not expect branch"
_TO_SPACES = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))
_LASTING_PRAGMA = rb'"?\s*(?:pack|push_macro|pop_macro|(?:nv_)?diag|GCC\s+diagnostic)'
_PRAGMA_OPERATOR_TOKENS = 4


class _Edit(NamedTuple):
    """The place becomes spaces, and then starts with this text."""

    place: Place
    text: bytes


class Rewriting:
    """`new_tokens` runs beside the unit's tokens, and is empty for each that goes."""

    def __init__(self, selection: Selection, includes: Includes) -> None:
        self._outline = selection.outline
        self._unit = selection.outline.unit
        self._selection = selection
        self._includes = includes
        self.new_tokens = list(self._unit.tokens)
        for declaration in self._outline.top:
            self.new_tokens[declaration.tokens.start : declaration.tokens.stop] = [b""] * len(declaration.tokens)
        self._restore_lasting_pragmas()
        for number, (declaration, fate) in enumerate(selection.fates.items(), 1):
            if fate is Fate.STAND_IN:
                self.new_tokens[declaration.tokens.start] = self._stand_in(declaration, number)
            else:
                self._restore(declaration, fate)
        self.chains = Chains(self._unit, list(map(bool, self.new_tokens)), selection.kept_words, self._is_needed)

    def _restore_lasting_pragmas(self) -> None:
        for index, token in enumerate(self._unit.tokens):
            if token == b"_Pragma" and re.match(_LASTING_PRAGMA, self._outline.at(index + 2)):
                whole = slice(index, index + _PRAGMA_OPERATOR_TOKENS)
                self.new_tokens[whole] = self._unit.tokens[whole]

    def _restore(self, declaration: Declaration, fate: Fate) -> None:
        is_host_function = self._selection.is_host_function(declaration)
        unwanted = {b"__host__"} if is_host_function else set()
        is_bodiless = fate is Fate.DECLARED or (is_host_function and not declaration.has_body)
        # NVRTC wants a body for a static or inline function that anything names, even code that is never used.
        if is_bodiless and declaration.kind is Kind.FUNCTION:
            unwanted |= NOT_EXPORTED - {b"static"} if declaration.owner else NOT_EXPORTED
        for index in self._selection.visible(declaration):
            if self._unit.tokens[index] not in unwanted:
                self.new_tokens[index] = self._unit.tokens[index]
        if fate is Fate.DECLARED:
            self.new_tokens[declaration.declaring.stop] = b";"
        else:
            for statement in self._selection.throws_in(declaration):
                self.new_tokens[statement.start] = b"__trap()"
        # A table of virtual functions points at each of them, so each needs a body.
        is_undefined = self.new_tokens[declaration.head.stop : declaration.head.stop + 1] == [b";"]
        if is_host_function and is_undefined and self._outline.is_virtual(declaration):
            self.new_tokens[declaration.head.stop] = b"{__trap();}"

    def _stand_in(self, member: Declaration, number: int) -> bytes:
        if member.is_field:
            return b" ".join([b"struct _skipped *", *self._unit.tokens[member.head.stop - 1 : member.tokens.stop]])
        if self._outline.is_virtual(member):
            return b"virtual void _%d(){}" % number
        return b"%s(char(*)[%d],int**);" % (member.name, number)

    def _is_needed(self, found: Include | OtherDirective) -> bool:
        if isinstance(found, Include):
            return found.header.row is None and self._includes.replacement(found.header) is not None
        if found.directive.name != b"pragma" or re.match(_LASTING_PRAGMA, found.directive.operand):
            return True
        # Any other pragma belongs to what follows it.
        return self.new_tokens[found.next_token : found.next_token + 1] != [b""]

    def texts(self) -> dict[File, bytes]:
        edits: dict[File, list[_Edit]] = defaultdict(list)
        for edit in itertools.chain(self._edits_of_tokens(), self._edits_of_directives()):
            edits[edit.place.file].append(edit)
        return {file: _naming(file) + _edited(file.data, edits[file]) for file in self._unit.files}

    def _edits_of_tokens(self) -> Iterator[_Edit]:
        """The use of a macro that stays in part is written out, unless its expansion is in doubt."""
        rows = zip(self._unit.places, self._unit.tokens, self.new_tokens, strict=True)
        for place, group in itertools.groupby(rows, key=operator.itemgetter(0)):
            _, old, new = zip(*group, strict=True)
            if new != old and not (place.doubts and any(new)):
                yield _Edit(place, b" ".join(filter(None, new)))

    def _edits_of_directives(self) -> Iterator[_Edit]:
        for found in self._unit.directives:
            if isinstance(found, OtherDirective) and not self._is_needed(found):
                yield _Edit(found.place, b"")
            elif isinstance(found, Include) and (name := self._includes.replacement(found.header)) != found.header.name:
                yield _Edit(found.place, _including(name))
        for chain in self.chains.removable:
            yield _Edit(chain.place, b"")
        for number, branch in enumerate(self._unit.dead_branches):
            text = branch.place.file.data[branch.place.start : branch.place.end]
            if any(token.kind != "newline" for token in cpp.tokens(text)):
                yield _Edit(branch.place, f"#error {TRAP} {number}".encode())


def _including(name: str | None) -> bytes:
    if name is None:
        return b""
    return encode(f"#include <{name}>" if '"' in name else f'#include "{name}"')


def _naming(file: File) -> bytes:
    if file.alias == file.name:
        return b""
    return cpp.line_directive(encode(file.name))


def _edited(data: bytes, edits: list[_Edit]) -> bytes:
    """An edit inside another is passed over. A new text uses up the spaces after it, and then moves the rest along."""
    blanked = bytearray(data)
    insertions = []
    done = 0
    for edit in sorted(edits, key=lambda edit: (edit.place.start, -edit.place.end)):
        if edit.place.start >= done:
            done = edit.place.end
            blanked[edit.place.start : done] = data[edit.place.start : done].translate(_TO_SPACES)
            if edit.text:
                insertions.append(edit)
    starts = [edit.place.start for edit in insertions] + [len(data)]
    pieces = [bytes(blanked[: starts[0]])]
    for edit, (start, end) in zip(insertions, itertools.pairwise(starts), strict=True):
        covered = blanked[start : min(start + len(edit.text), end)]
        pieces.append(edit.text + covered.lstrip(b" ") + blanked[start + len(covered) : end])
    return b"".join(pieces)
