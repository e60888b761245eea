"""The ``#if`` directives that ask about something which nvcc has, and which the skipped text lacks."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudalink.skipping.headers import Header
from cudalink.skipping.reading import Chain, Include, Other, Place, Test, Unit, may_be_foreign
from cudalink.sources import conditions, lacking, standard


class Lack(NamedTuple):
    """`name` is the macro that the directive tests, or is empty if it looks for the header itself."""

    place: Place
    name: str
    header: str


class Chains:
    """`idle` are those that decide nothing for device code, so that they can go. `lacks` are in the others.

    `stays` says which tokens do, `seen` are the words that those lead to, and `is_needed` which directives stay.
    """

    def __init__(
        self, unit: Unit, stays: list[bool], seen: set[bytes], is_needed: Callable[[Include | Other], bool]
    ) -> None:
        self.idle: list[Chain] = []
        self.lacks: list[Lack] = []
        self._unit = unit
        self._skipped = list({header.row.macros: header for header in reversed(unit.headers) if header.row}.values())
        self._origins = self._origins_of_macros()
        in_use = seen | self._tested()

        def matters(act: Include | Other | bytes) -> bool:
            return act in in_use or may_be_foreign(act) if isinstance(act, bytes) else is_needed(act)

        tokens_before = [0, *itertools.accumulate(stays)]
        acts_before = [0, *itertools.accumulate(map(matters, unit.acts))]
        idle_everywhere: dict[Place, bool] = {}
        for chain in unit.chains:
            has_tokens = tokens_before[chain.tokens.stop] > tokens_before[chain.tokens.start]
            has_acts = acts_before[chain.acts.stop] > acts_before[chain.acts.start]
            idle_everywhere[chain.place] = idle_everywhere.get(chain.place, True) and not (has_tokens or has_acts)
        for chain in unit.chains:
            lacks = [lack for test in chain.tests for lack in self._lacks_in(test)]
            if not idle_everywhere[chain.place]:
                self.lacks += lacks
            elif lacks or any(lacking.is_nvccs(name) for test in chain.tests for name in test.macros):
                self.idle.append(chain)

    def _tested(self) -> set[bytes]:
        """The words in conditions, and in the macros there. A test that only guards a default does not count."""
        words = set()
        for file in self._unit.files:
            for directive, following in itertools.pairwise(file.directives):
                names = set(re.findall(rb"\w+", conditions.condition_of(directive)))
                words |= names - set(re.findall(rb"^\w+", following.operand) if following.name == b"define" else ())
        pending = list(words)
        while pending:
            fresh = self._unit.macro_words.get(pending.pop(), set()) - words
            words |= fresh
            pending += fresh
        return words

    def _origins_of_macros(self) -> dict[bytes, bytes]:
        """For each macro of the user's that is made from one of a skipped header, that one."""
        origins: dict[bytes, bytes] = {}
        for macro, words in self._unit.macro_words.items():
            made_from = (origins.get(word, word) for word in sorted(words) if word in origins or self._home_of(word))
            if origin := next(made_from, None):
                origins[macro] = origin
        return origins

    def _home_of(self, macro: bytes) -> Header | None:
        name = macro.decode("latin-1")
        # Any host header may include those of the C library. The ones that nvcc always includes get another remark.
        is_standard = name in standard.homes_of_global_names() and name.isupper() and not lacking.is_nvccs(macro)
        homes = (one for one in self._skipped if one.row and (is_standard or re.fullmatch(one.row.macros, name)))
        return next(homes, None)

    def _lacks_in(self, test: Test) -> Iterator[Lack]:
        for header in test.headers:
            if header.row is not None and not header.is_found:
                yield Lack(test.place, "", header.name)
        for word in sorted(test.macros):
            macro = self._origins.get(word, word)
            if (word in self._origins or word in test.unknown) and (home := self._home_of(macro)):
                yield Lack(test.place, macro.decode("latin-1"), home.name)
