"""Keeping the name of a removed type, alias or variable taken, so that a use of it cannot find an outer declaration."""

from collections import defaultdict
from collections.abc import Iterator

from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.selection import Fate, Selection

# Two overloads and an incomplete class make every use of a name an error, be it as a value, a type or a scope.
_PLACEHOLDER = b"struct %(name)s; __device__ void %(name)s(char(*)[%(n)d]), %(name)s(int(*)[%(n)d]);"


class Placeholders:
    """The placeholders that one selection needs."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        # The keys are a scope, which is a class or a namespace, and a name.
        self._kinds_that_stay: dict[tuple[object, bytes], set[Kind]] = defaultdict(set)
        for declaration in selection.kept():
            for name in declaration.names:
                self._kinds_that_stay[declaration.owner or declaration.scope, name].add(declaration.kind)
            if declaration.kind is Kind.TYPE:
                self._kinds_that_stay[declaration, declaration.name].add(declaration.kind)

    def texts(self) -> Iterator[tuple[Declaration, bytes]]:
        """Yield the text of each placeholder, with the declaration in whose place it is to stand."""
        selection = self._selection
        for number, declaration in enumerate(filter(self._may_hide_a_name, selection.outline.everything), 1):
            for name in dict.fromkeys(declaration.names):
                if name in selection.kept_words and name != b"operator" and not self.is_taken(declaration, name):
                    yield declaration, _PLACEHOLDER % {b"name": name, b"n": number}

    def is_taken(self, declaration: Declaration, name: bytes) -> bool:
        """Return whether a declaration that stays has this name in the same scope, so that no placeholder fits."""
        kinds = self._kinds_that_stay[declaration.owner or declaration.scope, name]
        if declaration.kind in (Kind.TYPE, Kind.ALIAS) and not declaration.scope:
            # This is another declaration of the same class, as in typedef struct A A.
            kinds = kinds - {Kind.TYPE}
        return bool(kinds)

    def _may_hide_a_name(self, declaration: Declaration) -> bool:
        """Detect a removed declaration that introduces names into a scope which has another around it."""
        fates = self._selection.fates
        if declaration in fates or declaration.kind not in (Kind.VARIABLE, Kind.TYPE, Kind.ALIAS):
            return False
        is_an_instance = declaration.is_specialisation or declaration.is_instantiation
        if is_an_instance or declaration.qualifier or b"friend" in declaration.words:
            return False
        if declaration.owner is None:
            return bool(declaration.scope)
        return fates.get(declaration.owner) is Fate.KEPT
