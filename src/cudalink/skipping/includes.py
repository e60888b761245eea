"""What takes the place of each include."""

import re

from cudalink.nvcc import standard
from cudalink.nvcc.host_headers import HostHeaders
from cudalink.skipping.declarations import Kind
from cudalink.skipping.foreign_names import skipped_rows
from cudalink.skipping.headers import Header
from cudalink.skipping.selection import Selection

_STAND_INS = "cudalink/instead_of/"


class Includes:
    """`stand_ins` are headers that give what device code would have got through host headers, by their names.

    `implied` are the standard headers that it would have got through those, or from nvcc itself.
    `expressions` are the names in the name expressions.
    """

    def __init__(self, selection: Selection, expressions: set[str]) -> None:
        outline = selection.outline
        in_macros = selection.kept_words - outline.own_names - outline.words_in(selection.kept_tokens)
        self._names = {found.name for found in selection.foreign.all_in(selection.kept_tokens)}
        self._names |= expressions | {word.decode("latin-1") for word in in_macros}

        in_std = {name.removeprefix("std::") for name in self._names if name.startswith("std::")}
        usings = (outline.words_in(one.tokens) for one in selection.fates if one.kind is Kind.USING)
        is_std_open = b"std" in in_macros or any(b"std" in words for words in usings)
        maybe_in_std = in_std | self._names if is_std_open else in_std
        forwarded = {header.name for header in outline.unit.headers if header.is_forwarded}
        self._needed = {name for name in forwarded if not maybe_in_std.isdisjoint(standard.names_in_std(name))}

        # A plain word such as "size" is more likely the user's own variable.
        in_std |= {name for name in maybe_in_std if "_" in name and name in standard.homes_of_names_in_std()}
        words = {word.decode("latin-1") for word in selection.kept_words | outline.unit.tested_words}
        self.implied = sorted(self._homes_in_std(in_std) | _implicit_headers(words))

        self.stand_ins: dict[str, bytes] = {}
        self._stand_in_of_row: dict[str, str] = {}
        for row, header in skipped_rows(outline.unit):
            if text := self._stand_in_for(row):
                self._stand_in_of_row[row.headers] = _STAND_INS + header.name
                self.stand_ins[_STAND_INS + header.name] = text.encode()

    def replacement(self, header: Header) -> str | None:
        """The name to include in its place, or None if nothing is."""
        if header.file is not None:
            return header.file.alias
        if header.row is not None:
            return self._stand_in_of_row.get(header.row.headers)
        return None if header.is_forwarded and header.name not in self._needed else header.name

    def _stand_in_for(self, row: HostHeaders) -> str:
        lines = []
        for names, brought in row.brings.items():
            if any(re.fullmatch(names, name) for name in self._names):
                lines += [f"#include <{name}>\n" for name in brought]
        lines += [f"#define {name} {value}\n" for name, value in row.definitions.items() if name in self._names]
        return "".join(lines)

    def _homes_in_std(self, names: set[str]) -> set[str]:
        """One header of the C++ library includes others, so a source can use ``std::array`` without its own."""
        # Another header may only declare a class such as std::tuple.
        homes = names & standard.forwarded_headers() - self._needed
        for name in names.difference(*map(standard.names_in_std, self._needed)):
            candidates = [header for header in standard.forwarded_headers() if name in standard.names_in_std(header)]
            if name in standard.homes_of_names_in_std():
                homes.add(standard.homes_of_names_in_std()[name])
            elif candidates:
                homes.add(min([header for header in candidates if header in name] or candidates))
        return homes


def _implicit_headers(words: set[str]) -> set[str]:
    """Without <cmath>, a call such as ``fmax(x, 0)`` compiles too, but works in float."""
    headers = {header for header in standard.WITH_IMPLICIT_MACROS if not words.isdisjoint(standard.macros_of(header))}
    return headers if words.isdisjoint(standard.names_in_std("cmath")) else headers | {"cmath"}
