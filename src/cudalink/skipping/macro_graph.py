"""Which words each macro may lead to, by any definition that it has had."""

from collections import defaultdict
from collections.abc import Iterable, Mapping


class MacroGraph:
    """`words` has the words in each macro's definitions."""

    def __init__(self) -> None:
        self.words: dict[bytes, set[bytes]] = {}
        self._users: dict[bytes, set[bytes]] = defaultdict(set)

    def add(self, macro: bytes, words: list[bytes]) -> None:
        self.words.setdefault(macro, set()).update(words)
        for word in words:
            self._users[word].add(macro)

    def reached_from(self, words: Iterable[bytes]) -> set[bytes]:
        """The words, and all that the macros among them lead to."""
        return set(_origins(words, self.words))

    def leading_to(self, words: Iterable[bytes]) -> dict[bytes, bytes]:
        """The words and each macro that leads to one of them, with that one."""
        return _origins(words, self._users)


def _origins(starts: Iterable[bytes], edges: Mapping[bytes, set[bytes]]) -> dict[bytes, bytes]:
    origins = {start: start for start in sorted(starts)}
    pending = list(origins)
    while pending:
        word = pending.pop()
        for neighbour in edges.get(word, ()):
            if neighbour not in origins:
                origins[neighbour] = origins[word]
                pending.append(neighbour)
    return origins
