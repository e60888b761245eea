"""What takes the place of each include."""

import re

from cudalink.skipping.declarations import Kind
from cudalink.skipping.headers import Header
from cudalink.skipping.outline import Outline
from cudalink.skipping.selection import Selection
from cudalink.sources import standard

_STAND_INS = "cudalink/instead_of/"


class Includes:
    """`stand_ins` has the text of each header that gives what device code would have got through a host header."""

    def __init__(self, outline: Outline, selection: Selection, expressions: set[str]) -> None:
        self.stand_ins: dict[str, bytes] = {}
        self._names = {*outline.foreign_names_in(selection.staying()), *expressions}
        in_macros = selection.seen - outline.own_names - outline.words_in(selection.staying())
        self._names.update(word.decode("latin-1") for word in in_macros)
        self._in_std = {name.removeprefix("std::") for name in self._names if name.startswith("std::")}
        usings = (outline.words_in(one.tokens) for one in selection.fates if one.kind is Kind.USING)
        is_std_open = b"std" in in_macros or any(b"std" in words for words in usings)
        self._maybe_in_std = self._in_std | self._names if is_std_open else self._in_std
        forwarded = {header.name for header in outline.unit.headers if header.is_forwarded}
        self._needed = {name for name in forwarded if not self._maybe_in_std.isdisjoint(standard.names_in_std(name))}
        self._homes = self._homes_of_the_rest()
        self._replacements: dict[str, str | None] = {}

    def replacement(self, header: Header) -> str | None:
        """The name to include in its place, or None if nothing is."""
        if header.file is not None:
            return header.file.alias
        if header.row is None and (not header.is_forwarded or header.name in self._needed):
            return header.name
        if header.name not in self._replacements:
            self._replacements[header.name] = self._stand_in(header)
        return self._replacements[header.name]

    def _stand_in(self, header: Header) -> str | None:
        lines = [f"#include <{home}>" for home in self._homes]
        if row := header.row:
            for names, brought in row.brings.items():
                if any(re.fullmatch(names, name) for name in self._names):
                    lines += [f"#include <{name}>" for name in brought]
            lines += [f"#define {name} {value}" for name, value in row.definitions.items() if name in self._names]
        if not lines:
            return None
        self.stand_ins[_STAND_INS + header.name] = "\n".join([*lines, ""]).encode()
        return _STAND_INS + header.name

    def _homes_of_the_rest(self) -> list[str]:
        """One header of the C++ library includes others, so a source can use ``std::array`` without its own."""
        if not self._in_std:
            return []
        homeless = self._in_std - standard.homes_of_names_in_std().keys()
        homeless = homeless.difference(*map(standard.names_in_std, self._needed))
        homes = set()
        for name in homeless:
            candidates = [header for header in standard.forwarded_headers() if name in standard.names_in_std(header)]
            homes.update([name] if name in candidates else sorted(candidates)[:1])
        return sorted(homes)
