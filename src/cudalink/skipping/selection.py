"""Deciding what stays: all that device code can see, unless it cannot be compiled."""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.outline import Outline, Space

# The language calls these without naming them.
_IMPLICIT_NAMES = frozenset(b"operator begin end get".split())
_CONSTANT = frozenset(b"constexpr consteval".split())
_NOT_EXPORTED = frozenset(b"static inline __inline__ __forceinline__".split())


class Fate(enum.Enum):
    """A function that is DECLARED loses its body. A STAND_IN shapes its class as the member did, without its types."""

    KEPT = enum.auto()
    DECLARED = enum.auto()
    STAND_IN = enum.auto()


class Refusal(NamedTuple):
    """Why a declaration cannot be compiled. `cause` completes "it ...", and `error` is NVRTC's own message, if any."""

    cause: str
    error: str = ""


class _Reach(NamedTuple):
    declarations: set[Declaration]
    words: set[bytes]


class Selection:
    """`fates` has what stays, and `refusals` what cannot. `used` are the words that kernels and device variables reach.

    `asked` are the words of the name expressions, and of whatever else NVRTC turned out to need.
    """

    def __init__(
        self,
        outline: Outline,
        asked: set[bytes],
        refusals: Mapping[Declaration, Refusal],
        *,
        is_relocatable: bool,
    ) -> None:
        self._outline = outline
        self._is_relocatable = is_relocatable
        self.refusals: dict[Declaration, Refusal] = {}
        self.unevaluated: set[bytes] = set()
        roots = [one for one in outline.top if self._is_entry(one)]
        in_use = self._reach(roots, asked, outline.named, self._members_in_use)
        self.used = in_use.words
        self.unevaluated = set().union(*(outline.unevaluated_in(self.visible(one)) for one in in_use.declarations))
        for declaration in outline.everything:
            if refusal := refusals.get(declaration) or self._foreseen_refusal(declaration):
                self.refusals[declaration] = refusal
        self.fates: dict[Declaration, Fate] = {}
        self.seen = self._select(asked)

    def visible(self, declaration: Declaration) -> Iterator[int]:
        """The indices of the tokens that would stay, without those of members."""
        if self._is_declared_only(declaration):
            yield from declaration.head
            return
        start = declaration.tokens.start
        for member in declaration.members:
            yield from range(start, member.tokens.start)
            start = member.tokens.stop
        yield from range(start, declaration.tokens.stop)

    def staying(self) -> Iterator[int]:
        """The indices of the tokens that stay in declarations."""
        for declaration, fate in self.fates.items():
            if fate is not Fate.STAND_IN:
                yield from self.visible(declaration)

    def is_host_function(self, declaration: Declaration) -> bool:
        return declaration.kind is Kind.FUNCTION and self._outline.spaces[declaration] is Space.HOST

    def _is_declared_only(self, function: Declaration) -> bool:
        if not function.has_body or not self.is_host_function(function) or not _CONSTANT.isdisjoint(function.words):
            return False
        # An empty constructor is allowed for a device variable, and only a body tells what auto stands for.
        is_empty = function.tokens.stop - function.head.stop == 2
        is_deduced = b"auto" in function.words and function.name in self.unevaluated
        return not (is_empty or is_deduced)

    def _is_entry(self, declaration: Declaration) -> bool:
        """Whether it is in the result even if nothing names it."""
        space = self._outline.spaces[declaration]
        if space is not Space.DEVICE or declaration.kind is not Kind.FUNCTION:
            return space >= Space.DEVICE
        is_exported = not declaration.is_template and _NOT_EXPORTED.isdisjoint(declaration.words)
        return self._is_relocatable and is_exported

    def _members_in_use(self, owner: Declaration) -> Iterable[Declaration]:
        return (one for one in owner.members if one.kind is not Kind.FUNCTION or b"virtual" in one.words)

    def _reach(
        self,
        roots: Iterable[Declaration],
        words: set[bytes],
        named: Mapping[bytes, list[Declaration]],
        members_of: Callable[[Declaration], Iterable[Declaration]],
    ) -> _Reach:
        """What the roots and the words lead to, through declarations and macros."""
        reached: set[Declaration] = set()
        seen: set[bytes] = set()
        declarations = list(roots)
        fresh = {*words, *_IMPLICIT_NAMES}
        while declarations or fresh:
            if declarations:
                declaration = declarations.pop()
                if declaration not in reached:
                    reached.add(declaration)
                    fresh |= self._outline.words_in(self.visible(declaration)) - seen
                    declarations += members_of(declaration)
            else:
                word = fresh.pop()
                seen.add(word)
                declarations += named.get(word, ())
                fresh |= self._outline.unit.macro_words.get(word, set()) - seen
        return _Reach(reached, seen)

    def can_do_without(self, declaration: Declaration, *, needs_host_header: bool) -> bool:
        """Whether it is skipped if it does not compile. Otherwise its errors are the user's to see."""
        if self._is_entry(declaration) and declaration.owner is None:
            return False
        if declaration.kind is Kind.UNKNOWN:
            return needs_host_header and declaration.owner is None
        if self._outline.spaces[declaration] < Space.DEVICE:
            return True
        is_for_both = b"__host__" in declaration.words
        if declaration.name not in self.used:
            return needs_host_header or is_for_both
        return any(self._outline.host_names_in(declaration.head)) or (needs_host_header and is_for_both)

    def _foreseen_refusal(self, declaration: Declaration) -> Refusal | None:
        """This spares NVRTC a try. A plain word can be anything, so it counts only where the loss would be no harm."""
        is_harmless = self.is_host_function(declaration) and declaration.owner is None
        if declaration.kind is Kind.UNKNOWN:
            found = self._outline.host_names_in(declaration.tokens[:1])
        else:
            found = self._outline.host_names_in(self.visible(declaration))
            found = (one for one in found if is_harmless or "::" in one.name)
        name = next(found, None)
        if name is None or not self.can_do_without(declaration, needs_host_header=True):
            return None
        return Refusal(f"needs {name}")

    def _select(self, asked: set[bytes]) -> set[bytes]:
        """A class that has lost a field stays as a scope for its constants and types, if it is used as no more."""
        hollow = self._spread_refusals()
        seen = self._select_with(asked, hollow)
        if not hollow:
            return seen
        as_types = asked | set(self._not_as_scopes())
        for owner, refusal in list(hollow.items()):
            is_for_a_library = owner.is_specialisation and owner.name not in self._outline.templates
            is_a_scope = owner in self.fates and not owner.declares_objects and as_types.isdisjoint(owner.names)
            if is_for_a_library or not is_a_scope:
                self.refusals[owner] = refusal
        return self._select_with(asked, self._spread_refusals())

    def _spread_refusals(self) -> dict[Declaration, Refusal]:
        """The classes that have lost a field."""
        hollow: dict[Declaration, Refusal] = {}
        for declaration in reversed(self._outline.everything):
            refusal = self.refusals.get(declaration)
            if declaration in hollow and _is_field(declaration):
                refusal = refusal or hollow[declaration]
            if refusal and declaration.owner and _is_field(declaration):
                hollow[declaration.owner] = refusal
        return hollow

    def _not_as_scopes(self) -> Iterator[bytes]:
        tokens = self._outline.tokens
        for declaration, fate in self.fates.items():
            for index in self.visible(declaration) if fate is not Fate.STAND_IN else ():
                following = self._outline.closers.get(index + 1, index) + 1
                is_its_name = declaration.kind is Kind.TYPE and index in declaration.head
                if tokens[following : following + 1] != [b"::"] and not (
                    is_its_name and tokens[index] == declaration.name
                ):
                    yield tokens[index]

    def _select_with(self, asked: set[bytes], hollow: Mapping[Declaration, Refusal]) -> set[bytes]:
        outline = self._outline
        candidates = [one for one in outline.top if one not in self.refusals and self._can_be_seen(one)]
        named = defaultdict(list)
        for declaration in candidates:
            for name in declaration.names:
                named[name].append(declaration)

        def members_of(owner: Declaration) -> Iterator[Declaration]:
            members = (one for one in owner.members if one not in self.refusals and self._can_be_seen(one))
            return (one for one in members if owner not in hollow or not _needs_an_object(one))

        reached, seen = self._reach(filter(self._stays_unnamed, candidates), asked, named, members_of)
        self.fates = {}
        for declaration in outline.everything:
            owner = declaration.owner
            if declaration in reached:
                self.fates[declaration] = Fate.DECLARED if self._is_declared_only(declaration) else Fate.KEPT
            elif owner in reached and owner not in hollow and self._shapes_its_class(declaration):
                self.fates[declaration] = Fate.STAND_IN
        return seen

    def _can_be_seen(self, declaration: Declaration) -> bool:
        """Device code has no other way to a host variable than sizeof and its kin, and none to a host definition."""
        if self._outline.spaces[declaration] is not Space.HOST:
            return True
        if declaration.kind is Kind.FUNCTION:
            is_repeated = declaration.is_instantiation or (declaration.qualifier and declaration.has_body)
            return not is_repeated or not _CONSTANT.isdisjoint(declaration.words)
        if declaration.kind is Kind.VARIABLE and not _is_field(declaration):
            return _is_constant(declaration) or not self.unevaluated.isdisjoint(declaration.names)
        return True

    def _stays_unnamed(self, declaration: Declaration) -> bool:
        if declaration.kind in (Kind.USING, Kind.ASSERTION, Kind.UNKNOWN):
            return True
        if any(self._outline.spaces[one] >= Space.DEVICE for one in declaration.with_members()):
            return True
        return declaration.is_specialisation and declaration.name not in self._outline.templates

    def _shapes_its_class(self, member: Declaration) -> bool:
        """A virtual function adds a pointer to a class, and a constructor changes how it is padded and passed."""
        if member.kind is not Kind.FUNCTION or member.owner is None:
            return False
        return member.name == member.owner.name or is_virtual(member, self._outline.tokens)


def is_virtual(member: Declaration, tokens: list[bytes]) -> bool:
    qualifiers = tokens[member.parameters.stop : member.head.stop]
    return b"virtual" in member.words or b"override" in qualifiers or b"final" in qualifiers


def _is_field(declaration: Declaration) -> bool:
    """An anonymous union is one, and so is a type whose definition goes on to declare one."""
    if declaration.owner is None or not {b"static", b"friend", b"typedef"}.isdisjoint(declaration.words):
        return False
    if declaration.kind is Kind.TYPE:
        return declaration.declares_objects
    return declaration.kind is Kind.VARIABLE


def _needs_an_object(member: Declaration) -> bool:
    return _is_field(member) or (member.kind is Kind.FUNCTION and b"static" not in member.words)


def _is_constant(variable: Declaration) -> bool:
    """In ``const char *name``, the variable is not what is constant."""
    words = variable.words
    after_pointers = words[len(words) - words[::-1].index(b"*") :] if b"*" in words else words
    return b"constexpr" in words or b"const" in after_pointers
