"""Deciding what stays: all that device code can see, unless it cannot be compiled."""

import enum
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.foreign_names import ForeignNames
from cudalink.skipping.outline import Outline
from cudalink.skipping.spaces import Space

# The language calls these without naming them.
IMPLICIT_NAMES = frozenset(b"operator begin end get".split())
NOT_EXPORTED = frozenset(b"static inline __inline__ __forceinline__".split())


class Fate(enum.Enum):
    """A function or a class that is DECLARED loses its body. A STAND_IN shapes its class as the member did."""

    KEPT = enum.auto()
    DECLARED = enum.auto()
    STAND_IN = enum.auto()


class Refusal(NamedTuple):
    """Why a declaration cannot be compiled. `cause` completes "it ...", and `error` is NVRTC's own message, if any.

    Unless it `is_total`, only the body goes. The name then stays taken, so that a use is an error.
    """

    cause: str
    is_total: bool
    error: str = ""


class _Reach(NamedTuple):
    declarations: set[Declaration]
    words: set[bytes]


class Selection:
    """`fates` has what stays, and `refusals` what cannot stay whole.

    `used_words` are those that kernels, device variables and the `wanted` words lead to. `kept_words` are those of all
    that stays, which includes device functions that nothing uses. `unevaluated` are the used ones under sizeof and
    its kin. `kept_tokens` are the indices of the tokens that stay in declarations.
    """

    def __init__(
        self,
        outline: Outline,
        spaces: Mapping[Declaration, Space],
        wanted: set[bytes],
        refusals: Mapping[Declaration, Refusal],
        *,
        is_relocatable: bool,
    ) -> None:
        self.outline = outline
        self.spaces = spaces
        self.foreign = ForeignNames(outline)
        self.refusals: dict[Declaration, Refusal] = {}
        self.fates: dict[Declaration, Fate] = {}
        self.unevaluated: set[bytes] = set()
        self._wanted = wanted
        self.is_relocatable = is_relocatable
        # What is in use is found first, with nothing refused yet, because the refusals depend on it.
        in_use = self._reach(filter(self._is_entry, outline.top), outline.named, self._members_in_use)
        self.used_words = in_use.words
        self.unevaluated = set().union(*(outline.unevaluated_in(self.visible(one)) for one in in_use.declarations))
        constants = (one for one in in_use.declarations if one.kind is Kind.VARIABLE and one.is_constant)
        self._in_constants = outline.words_in(index for one in constants for index in one.tokens[len(one.head) :])
        foreseen = {one: refusals.get(one) or self._foreseen_refusal(one) for one in outline.everything}
        self.refusals = {one: refusal for one, refusal in foreseen.items() if refusal}
        self.kept_words = self._select()
        self.kept_tokens = [index for declaration in self.kept() for index in self.visible(declaration)]

    def visible(self, declaration: Declaration) -> Iterator[int]:
        """The indices of the tokens that would stay, without those of members."""
        if self._is_declared_only(declaration):
            yield from declaration.declaring
            return
        start = declaration.tokens.start
        for gap in [member.tokens for member in declaration.members] or self.throws_in(declaration):
            yield from range(start, gap.start)
            start = gap.stop
        yield from range(start, declaration.tokens.stop)

    def throws_in(self, declaration: Declaration) -> list[range]:
        """A constexpr function may throw where no constant gets to, and device code cannot have that statement."""
        is_constexpr = self.is_host_function(declaration) and declaration.is_constant
        return list(self.outline.throws_in(declaration)) if is_constexpr else []

    def kept(self) -> Iterator[Declaration]:
        """The declarations of which the user's own tokens stay."""
        return (declaration for declaration, fate in self.fates.items() if fate is not Fate.STAND_IN)

    def is_host_function(self, declaration: Declaration) -> bool:
        return declaration.kind is Kind.FUNCTION and self.spaces[declaration] is Space.HOST

    def is_in_use(self, declaration: Declaration) -> bool:
        owner = declaration.owner
        is_owner_used = owner is None or not owner.names or not self.used_words.isdisjoint(owner.names)
        return is_owner_used and not self.used_words.isdisjoint(declaration.names)

    def can_do_without(self, declaration: Declaration, *, needs_host_code: bool) -> bool:
        """Whether it is refused if it does not compile. Otherwise its errors are the user's to see."""
        if declaration.owner is None and self._is_entry(declaration):
            return False
        if declaration.kind is Kind.UNKNOWN:
            return needs_host_code and declaration.owner is None
        if self.spaces[declaration] < Space.DEVICE:
            return True
        is_for_both = b"__host__" in declaration.words
        if not self.is_in_use(declaration):
            return needs_host_code or is_for_both
        # It may be an overload that device code never chooses.
        return any(self.foreign.of_the_host_in(declaration.head)) or (needs_host_code and is_for_both)

    def _is_declared_only(self, declaration: Declaration) -> bool:
        if not declaration.declaring:
            return False
        if declaration in self.refusals:
            return True
        if not self.is_host_function(declaration) or declaration.is_constant:
            return False
        # An empty constructor is allowed for a device variable, and only a body tells what auto stands for.
        is_deduced = b"auto" in declaration.words and declaration.name in self.unevaluated
        return not (declaration.has_empty_body or is_deduced)

    def _is_entry(self, declaration: Declaration) -> bool:
        """Whether it is in the result even if nothing names it."""
        space = self.spaces[declaration]
        if space is not Space.DEVICE or declaration.kind is not Kind.FUNCTION:
            return space >= Space.DEVICE
        is_exported = not declaration.is_template and NOT_EXPORTED.isdisjoint(declaration.words)
        return self.is_relocatable and is_exported

    def _members_in_use(self, owner: Declaration) -> Iterable[Declaration]:
        return (one for one in owner.members if one.kind is not Kind.FUNCTION or self.outline.is_virtual(one))

    def _reach(
        self,
        roots: Iterable[Declaration],
        named: Mapping[bytes, list[Declaration]],
        members_of: Callable[[Declaration], Iterable[Declaration]],
    ) -> _Reach:
        """What the roots and the wanted words lead to, through declarations and macros."""
        reach = _Reach(set(), set())
        declarations = list(roots)
        words = {*self._wanted, *IMPLICIT_NAMES}
        while declarations or words:
            if not declarations:
                word = words.pop()
                reach.words.add(word)
                declarations += named.get(word, ())
                words |= self.outline.unit.macros.words.get(word, set()) - reach.words
            elif (declaration := declarations.pop()) not in reach.declarations:
                reach.declarations.add(declaration)
                words |= self.outline.words_in(self.visible(declaration)) - reach.words
                declarations += members_of(declaration)
        return reach

    def _foreseen_refusal(self, declaration: Declaration) -> Refusal | None:
        """This spares NVRTC a try, where it is sure to fail."""
        if self._is_namesake_of_a_wanted_kernel(declaration):
            return Refusal("has the name of a kernel that is asked for", is_total=True)
        indices: Iterable[int] = self.visible(declaration)
        if declaration.kind is Kind.UNKNOWN:
            indices = declaration.tokens[:1]
        elif self.spaces[declaration] is not Space.HOST:
            # A library's macro can hide a part of a body from the device.
            indices = declaration.head
        # A plain word can be anything, so it counts only where the loss would do no harm.
        takes_words = declaration.kind is Kind.UNKNOWN or (self.is_host_function(declaration) and not declaration.owner)
        conditional = self.outline.unit.conditional
        for name in self.foreign.of_the_host_in(indices):
            if name.position not in conditional and (takes_words or "::" in name.name):
                if not self.can_do_without(declaration, needs_host_code=True):
                    return None
                is_total = name.position in declaration.declaring or not declaration.declaring
                return Refusal(f"needs {name}", is_total)
        return None

    def _is_namesake_of_a_wanted_kernel(self, declaration: Declaration) -> bool:
        """A launcher is often named as its kernel is, and would make the name expression ambiguous."""
        if not self.is_host_function(declaration) or declaration.owner or declaration.is_constant:
            return False
        names = self._wanted.intersection(declaration.names) - self.unevaluated
        return any(self.spaces[one] is Space.KERNEL for name in names for one in self.outline.named[name])

    def _select(self) -> set[bytes]:
        """A class that has lost a field stays as a scope for its constants and types, if it is used as no more."""
        without_layout = self._classes_without_layout()
        words = self._select_with(without_layout)
        if not without_layout:
            return words
        used_as_types = self._wanted | set(self._words_that_may_need_a_layout())
        for owner, refusal in without_layout.items():
            is_for_a_library = owner.is_specialisation and owner.name not in self.outline.templates
            is_a_scope = owner in self.fates and not owner.declares_objects and used_as_types.isdisjoint(owner.names)
            if is_for_a_library or not is_a_scope:
                self.refusals.setdefault(owner, refusal._replace(is_total=not owner.declaring))
        return self._select_with(without_layout)

    def _classes_without_layout(self) -> dict[Declaration, Refusal]:
        """Each class that has lost a field, with that field's refusal."""
        found: dict[Declaration, Refusal] = {}
        for declaration in reversed(self.outline.everything):
            refusal = self.refusals.get(declaration) or found.get(declaration)
            if (
                refusal
                and declaration.owner
                and declaration.is_field
                and not self.outline.is_plain_pointer(declaration)
            ):
                found[declaration.owner] = refusal
        return found

    def _words_that_may_need_a_layout(self) -> Iterator[bytes]:
        """Those that no ``::`` follows. What a host function or a friend mentions is never laid out."""
        outline = self.outline
        for one in self.kept():
            has_no_body = self.fates[one] is Fate.DECLARED or not one.has_body
            is_asked_about = one.name in self.unevaluated and not one.is_constructor
            is_for_the_host = self.is_host_function(one) and has_no_body and not is_asked_about
            if is_for_the_host or (b"friend" in one.words and one.kind is not Kind.FUNCTION):
                continue
            for index in self.visible(one):
                is_its_name = one.kind is Kind.TYPE and index in one.head and outline.tokens[index] == one.name
                if not is_its_name and outline.at(outline.closers.get(index + 1, index) + 1) != b"::":
                    yield outline.tokens[index]

    def _select_with(self, without_layout: Mapping[Declaration, Refusal]) -> set[bytes]:
        candidates = list(filter(self._can_stay, self.outline.top))
        named = defaultdict(list)
        for declaration in candidates:
            for name in declaration.names:
                named[name].append(declaration)

        def members_of(owner: Declaration) -> Iterator[Declaration]:
            members = filter(self._can_stay, owner.members if owner not in self.refusals else ())
            return (one for one in members if owner not in without_layout or not one.needs_an_object)

        reach = self._reach(filter(self._stays_unnamed, candidates), named, members_of)
        self.fates = {}
        for one in self.outline.everything:
            owner = one.owner
            is_owner_whole = owner is not None and self.fates.get(owner) is Fate.KEPT and owner not in without_layout
            if one in reach.declarations:
                self.fates[one] = Fate.DECLARED if self._is_declared_only(one) else Fate.KEPT
            elif is_owner_whole and self._shapes_its_class(one):
                self.fates[one] = Fate.STAND_IN
        return reach.words

    def _can_stay(self, declaration: Declaration) -> bool:
        if declaration in self.refusals and self.refusals[declaration].is_total:
            return False
        if declaration.qualifier and self._is_declared_only(declaration):
            # Its class or its namespace has declared it already.
            return False
        if self.spaces[declaration] is not Space.HOST:
            return True
        if declaration.kind is Kind.FUNCTION:
            return not declaration.is_instantiation
        if declaration.kind is Kind.VARIABLE and not declaration.is_field and not declaration.is_constant:
            # Device code can ask about a host variable's type, and can do no more with it.
            return any(name in self.unevaluated or name in self._in_constants for name in declaration.names)
        return True

    def _stays_unnamed(self, declaration: Declaration) -> bool:
        if declaration.kind in (Kind.USING, Kind.ASSERTION, Kind.UNKNOWN):
            return True
        if any(self.spaces[one] >= Space.DEVICE for one in declaration.with_members()):
            return True
        return declaration.is_specialisation and declaration.name not in self.outline.templates

    def _shapes_its_class(self, member: Declaration) -> bool:
        """A virtual function adds a pointer too, and a constructor changes how a class is padded and passed."""
        return member.is_constructor or self.outline.is_virtual(member) or self.outline.is_plain_pointer(member)
