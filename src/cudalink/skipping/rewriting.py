"""Writing the files again without their host code. Every line and column that stays is where it was."""

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.formats import cpp
from cudalink.formats.text import encode
from cudalink.skipping.chains import Chains
from cudalink.skipping.declarations import Declaration
from cudalink.skipping.headers import File
from cudalink.skipping.includes import Includes
from cudalink.skipping.outline import Outline
from cudalink.skipping.reading import Include, Other, Place
from cudalink.skipping.selection import Fate, Selection, is_virtual

# NVRTC stops here if it takes a branch that was not read. Then the branch is read, and the compile is tried again.
TRAP = "cudalink took this branch for dead"
_TO_SPACES = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))
_LASTING_PRAGMA = rb"pack|push_macro|pop_macro|(?:nv_)?diag|GCC\s+diagnostic|once"


class _Edit(NamedTuple):
    """The place becomes spaces, and then starts with this text."""

    place: Place
    text: bytes


class Rewriting:
    """`tokens` are the unit's, with nothing for each that goes."""

    def __init__(self, outline: Outline, selection: Selection, includes: Includes) -> None:
        self._outline = outline
        self._unit = outline.unit
        self._selection = selection
        self._includes = includes
        self.tokens = list(outline.tokens)
        for declaration in outline.top:
            for index in declaration.tokens:
                self.tokens[index] = b""
        for number, (declaration, fate) in enumerate(selection.fates.items(), 1):
            self._restore(declaration, fate, number)
        self.chains = Chains(self._unit, list(map(bool, self.tokens)), selection.seen, self._is_needed)

    def _restore(self, declaration: Declaration, fate: Fate, number: int) -> None:
        if fate is Fate.STAND_IN:
            self.tokens[declaration.tokens.start] = self._stand_in(declaration, number)
            return
        is_host_function = self._selection.is_host_function(declaration)
        for index in self._selection.visible(declaration):
            if not (is_host_function and self._outline.tokens[index] == b"__host__"):
                self.tokens[index] = self._outline.tokens[index]
        # A table of virtual functions points at each of them, so each needs a body.
        if is_host_function and is_virtual(declaration, self._outline.tokens):
            if self.tokens[declaration.head.stop] in (b"", b";"):
                self.tokens[declaration.head.stop] = b"{}"
        elif fate is Fate.DECLARED:
            self.tokens[declaration.head.stop] = b";"

    def _stand_in(self, member: Declaration, number: int) -> bytes:
        if is_virtual(member, self._outline.tokens):
            return b"virtual void _%d(){}" % number
        return b"%s(char(*)[%d],int**);" % (member.name, number)

    def _is_needed(self, act: Include | Other) -> bool:
        if isinstance(act, Include):
            return act.header.row is None and self._includes.replacement(act.header) is not None
        # Most pragmas belong to what follows them.
        if act.directive.name != b"pragma" or re.match(_LASTING_PRAGMA, act.directive.operand):
            return True
        return any(self.tokens[act.next_token : act.next_token + 1]) or act.next_token == len(self.tokens)

    def texts(self) -> dict[File, bytes]:
        edits: dict[File, list[_Edit]] = defaultdict(list)
        for edit in itertools.chain(self._edits_of_tokens(), self._edits_of_directives()):
            edits[edit.place.file].append(edit)
        return {file: _naming(file) + _edited(file.data, edits[file]) for file in self._unit.files}

    def _edits_of_tokens(self) -> Iterator[_Edit]:
        """A file that is included twice has one text, so what stays in either reading stays."""
        texts: dict[Place, bytes | None] = {}
        rows = zip(self._unit.places, self._outline.tokens, self.tokens, strict=True)
        for place, group in itertools.groupby(rows, key=operator.itemgetter(0)):
            _, old, new = zip(*group, strict=True)
            text = None if new == old or (place.doubts and any(new)) else b" ".join(filter(None, new))
            place = place._replace(doubts=frozenset()) if place.doubts else place
            earlier = texts.setdefault(place, text)
            if text not in (earlier, b""):
                texts[place] = text if earlier == b"" else None
        return (_Edit(place, text) for place, text in texts.items() if text is not None)

    def _edits_of_directives(self) -> Iterator[_Edit]:
        needed = {act.place for act in self._unit.acts if isinstance(act, Other) and self._is_needed(act)}
        for act in self._unit.acts:
            if isinstance(act, Other) and act.place not in needed:
                yield _Edit(act.place, b"")
            elif isinstance(act, Include) and (name := self._includes.replacement(act.header)) != act.header.name:
                yield _Edit(act.place, b"" if name is None else b'#include "%s"' % encode(name))
        for chain in self.chains.idle:
            yield _Edit(chain.place, b"")
        for place in self._unit.dead_branches:
            if any(token.kind != "newline" for token in cpp.tokens(place.file.data[place.start : place.end])):
                yield _Edit(place, f"#error {TRAP}".encode())


def _naming(file: File) -> bytes:
    return b"" if file.alias == file.name else b'#line 1 "%s"\n' % encode(file.name)


def _edited(data: bytes, edits: list[_Edit]) -> bytes:
    blanked = bytearray(data)
    insertions = []
    done = 0
    for place, text in sorted(edits, key=lambda edit: (edit.place.start, -edit.place.end)):
        if place.start >= done:
            blanked[place.start : place.end] = data[place.start : place.end].translate(_TO_SPACES)
            done = place.end
            insertions += [_Edit(place, text)] if text else []
    pieces: list[bytes | bytearray] = []
    done = 0
    for (place, text), following in zip(insertions, [*insertions[1:], None], strict=False):
        room = blanked[place.start : min(place.start + len(text), following.place.start if following else len(data))]
        pieces += [blanked[done : place.start], text]
        done = place.start + len(room) - len(room.lstrip(b" "))
    return b"".join([*pieces, blanked[done:]])
