"""The ``#if`` directives that ask about something which nvcc has, and which the skipped text lacks."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudalink.nvcc import conditions, lacking, standard
from cudalink.skipping.foreign_names import skipped_rows
from cudalink.skipping.places import Place
from cudalink.skipping.reading import Chain, Include, MacroChange, OtherDirective, Test, Unit, may_be_foreign


class DoubtfulTest(NamedTuple):
    """A test that a skipped header could have turned. `macro` is empty if it looks for the header itself."""

    place: Place
    macro: str
    header: str


class Chains:
    """Such a chain is `removable` if it decides nothing for device code. The others have the `doubtful` tests.

    `stays` says which tokens do, `kept_words` are those that they lead to, and `is_needed` which directives stay.
    """

    def __init__(
        self,
        unit: Unit,
        stays: list[bool],
        kept_words: set[bytes],
        is_needed: Callable[[Include | OtherDirective], bool],
    ) -> None:
        self.removable: list[Chain] = []
        self.doubtful: list[DoubtfulTest] = []
        self._unit = unit
        self._rows = skipped_rows(unit)
        self._included = {header.name for header in unit.headers}
        in_macros = set().union(*unit.macros.words.values())
        self._origins = unit.macros.leading_to(filter(self._home_of, in_macros - unit.macros.words.keys()))
        in_use = kept_words | unit.macros.reached_from(self._tested_words())

        def matters(directive: Include | MacroChange | OtherDirective) -> bool:
            if isinstance(directive, MacroChange):
                return directive.name in in_use or may_be_foreign(directive.name)
            return is_needed(directive)

        tokens_before = [0, *itertools.accumulate(stays)]
        directives_before = [0, *itertools.accumulate(map(matters, unit.directives))]
        for chain in unit.chains:
            doubtful = [found for test in chain.tests for found in self._doubts_about(test)]
            has_tokens = tokens_before[chain.tokens.stop] > tokens_before[chain.tokens.start]
            has_directives = directives_before[chain.directives.stop] > directives_before[chain.directives.start]
            if has_tokens or has_directives:
                self.doubtful += doubtful
            elif doubtful or any(lacking.is_nvccs(name) for test in chain.tests for name in test.macros):
                self.removable.append(chain)

    def _tested_words(self) -> Iterator[bytes]:
        """The words in conditions. A test that does no more than guard its macro's default does not count."""
        for file in self._unit.files:
            directives = file.directives
            for test, second, third in zip(directives, directives[1:], [*directives[2:], None], strict=False):
                is_default = second.name == b"define" and third is not None and third.name == b"endif"
                defaulted = re.findall(rb"^\w+", second.operand) if is_default else []
                yield from (
                    word for word in re.findall(rb"\w+", conditions.condition_of(test)) if word not in defaulted
                )

    def _home_of(self, macro: bytes) -> str | None:
        """A skipped header that may define the macro."""
        name = macro.decode("latin-1")
        in_c_library = standard.homes_of_global_names().get(name) if name.isupper() else None
        if in_c_library and (lacking.is_nvccs(macro) or {in_c_library, f"{in_c_library[1:]}.h"} & self._included):
            return None
        # Any host header may include those of the C library.
        return next((header.name for row, header in self._rows if in_c_library or re.fullmatch(row.macros, name)), None)

    def _doubts_about(self, test: Test) -> Iterator[DoubtfulTest]:
        for header in test.headers:
            if header.row is not None and not header.is_found:
                yield DoubtfulTest(test.place, "", header.name)
        for word in sorted(test.macros):
            macro = self._origins.get(word, word)
            if (word in self._origins or word in test.unknown) and (home := self._home_of(macro)):
                yield DoubtfulTest(test.place, macro.decode("latin-1"), home)
