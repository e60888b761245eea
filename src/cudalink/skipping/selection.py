"""Deciding what stays: all that device code can reach by name, unless it cannot be compiled."""

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from cudalink.skipping.outline import ForeignNames, Outline, Space
from cudalink.skipping.parsing import Declaration, Kind

# Following names from declaration to declaration. A name reaches every declaration that has it, in any scope.

# The language calls these without naming them.
IMPLICIT_NAMES = frozenset(b"operator begin end get".split())
_NAMES_OF_CHRONO = frozenset(
    b"duration duration_cast time_point hours minutes seconds milliseconds microseconds nanoseconds system_clock "
    b"high_resolution_clock".split()
)


class Reach(NamedTuple):
    """The declarations that were reached, and all the words in them."""

    declarations: set[Declaration]
    words: set[bytes]


def reach_from(
    outline: Outline,
    roots: Iterable[Declaration],
    words: Iterable[bytes],
    candidates: Iterable[Declaration],
    visible: Callable[[Declaration], Iterable[int]],
    members_of: Callable[[Declaration], Iterable[Declaration]],
) -> Reach:
    """Return the candidates that the roots and the words lead to.

    Only the `visible` tokens of a declaration lead further. A class brings along its `members_of`.
    """
    by_word = defaultdict(list)
    for candidate in candidates:
        for word in _keys_of(outline, candidate):
            by_word[word].append(candidate)
    reach = Reach(set(), set())
    pending = list(roots)
    new_words = {*words, *IMPLICIT_NAMES}
    # These have been named, and wait for a type that they need.
    waiting: dict[bytes, list[Declaration]] = defaultdict(list)
    while pending or new_words:
        if not pending:
            word = new_words.pop()
            reach.words.add(word)
            pending += waiting.pop(word, ())
            for named in by_word.get(word, ()):
                types = types_needed_by(outline, named)
                if types and types.isdisjoint(reach.words):
                    for name in types:
                        waiting[name].append(named)
                else:
                    pending.append(named)
        elif (declaration := pending.pop()) not in reach.declarations:
            reach.declarations.add(declaration)
            new_words |= outline.words_in(visible(declaration)) - reach.words
            pending += members_of(declaration)
    return reach


def _keys_of(outline: Outline, declaration: Declaration) -> set[bytes]:
    """Return the words that lead to the declaration.

    A library can name a declaration where the user does not: it can use a specialisation of its own template, and find
    a constexpr function through the types of the arguments. The user's types in such a declaration lead to it.
    """
    keys = set(declaration.names)
    if declaration.kind is Kind.USING and b"chrono" in declaration.words:
        return set(_NAMES_OF_CHRONO)
    if outline.specialises_a_librarys_template(declaration):
        keys |= outline.words_in(declaration.arguments) & outline.types
    if declaration.kind is Kind.FUNCTION and declaration.is_constant and declaration.owner is None:
        keys |= outline.words_in(declaration.parameters) & outline.types
    return keys


def types_needed_by(outline: Outline, declaration: Declaration) -> set[bytes]:
    """Return the user's types of which device code must have one before it can use the declaration."""
    if declaration.owner is not None:
        return set(declaration.owner.names)
    if declaration.qualifier in outline.types:
        return {declaration.qualifier}
    if declaration.name == b"operator" and not declaration.is_constant and b"__device__" not in declaration.words:
        return outline.words_in(declaration.parameters) & outline.types
    return set()


# Deciding what stays: all that device code can reach by name, unless it cannot be compiled.

NOT_EXPORTED = frozenset(b"static inline __inline__ __forceinline__".split())


class Fate(enum.Enum):
    """What becomes of a declaration that is not removed.

    A function or a class that is DECLARED loses its body. A member that is LAYOUT_ONLY is replaced by a dummy, which
    gives its class the same layout.
    """

    KEPT = enum.auto()
    DECLARED = enum.auto()
    LAYOUT_ONLY = enum.auto()


class Refusal(NamedTuple):
    """Why a declaration cannot be compiled. `cause` completes "it ...", and `error` is NVRTC's own message, if any.

    Unless the refusal `is_total`, only the body is removed. The name then stays declared, so that a use is an error.
    `missing_name` is the name that NVRTC does not have, if that is the cause.
    """

    cause: str
    is_total: bool
    error: str = ""
    missing_name: str = ""


class Selection:
    """The declarations that stay in the compile.

    `fates` has the declarations that stay, and `refusals` has those that cannot be compiled as they are.
    `wanted` are the words that must be declared although no kernel may name them, as those of the name expressions.
    `kept_words` are the words of all that stays, which includes device functions that nothing uses.
    `unevaluated` are the words that code in use has under sizeof and its kin.
    """

    def __init__(
        self,
        outline: Outline,
        spaces: Mapping[Declaration, Space],
        wanted: Set[bytes],
        refusals: Mapping[Declaration, Refusal],
        *,
        is_relocatable: bool,
    ) -> None:
        self.outline = outline
        self.spaces = spaces
        self.wanted = wanted
        self.is_relocatable = is_relocatable
        self.foreign = ForeignNames(outline)
        self.refusals: dict[Declaration, Refusal] = {}
        self.fates: dict[Declaration, Fate] = {}
        self.unevaluated: set[bytes] = set()
        # What may be used is found first, with nothing refused yet, because the refusals depend on it.
        self._may_be_used = self.reach_from(filter(self.is_entry, outline.top), wanted, outline.everything).declarations
        operands = (outline.unevaluated_among(self.visible(declaration)) for declaration in self._may_be_used)
        self.unevaluated = outline.words_in(index for indices in operands for index in indices)
        constants = (
            declaration
            for declaration in self._may_be_used
            if declaration.kind is Kind.VARIABLE and declaration.is_constant
        )
        self._in_constants = outline.words_in(
            index for declaration in constants for index in declaration.tokens[len(declaration.head) :]
        )
        foreseen = {
            declaration: refusals.get(declaration) or self._foreseen_refusal(declaration)
            for declaration in outline.everything
        }
        self.refusals = {declaration: refusal for declaration, refusal in foreseen.items() if refusal}
        self.kept_words = self._select()

    @functools.cached_property
    def used(self) -> Reach:
        """Return the part of what stays that kernels, device variables and the wanted words lead to."""
        kept = list(self.kept())
        entries = (declaration for declaration in kept if declaration.owner is None and self.is_entry(declaration))
        return self.reach_from(entries, self.wanted, kept)

    @functools.cached_property
    def kept_tokens(self) -> list[int]:
        """Return the indices of the tokens that stay in declarations."""
        return [index for declaration in self.kept() for index in self.visible(declaration)]

    def reach_from(self, roots: Iterable[Declaration], words: Set[bytes], candidates: list[Declaration]) -> Reach:
        """Return the candidates that code may use if it uses the roots. A method is used only if it is named."""
        allowed = set(candidates)

        def members_of(owner: Declaration) -> Iterator[Declaration]:
            members = (declaration for declaration in owner.members if declaration in allowed)
            return (
                declaration
                for declaration in members
                if declaration.kind is not Kind.FUNCTION or self.outline.is_virtual(declaration)
            )

        return reach_from(self.outline, roots, words, candidates, self.visible, members_of)

    def visible(self, declaration: Declaration) -> Iterator[int]:
        """Yield the indices of the declaration's tokens that would stay, without those of its members."""
        if self._is_declared_only(declaration):
            yield from declaration.declaring
            return
        start = declaration.tokens.start
        members = [member.tokens for member in declaration.members]
        for gap in [*members, *self.throws_in(declaration), *self._host_initialiser_of(declaration)]:
            yield from range(start, gap.start)
            start = gap.stop
        yield from range(start, declaration.tokens.stop)

    def throws_in(self, declaration: Declaration) -> list[range]:
        """Return the throw statements of a constexpr function. No constant gets there, and NVRTC refuses them."""
        is_constexpr = self.is_host_function(declaration) and declaration.is_constant
        return list(self.outline.throws_in(declaration)) if is_constexpr else []

    def kept(self) -> Iterator[Declaration]:
        """Yield the declarations of which the user's own tokens stay."""
        return (declaration for declaration, fate in self.fates.items() if fate is not Fate.LAYOUT_ONLY)

    def is_host_function(self, declaration: Declaration) -> bool:
        return declaration.kind is Kind.FUNCTION and self.spaces[declaration] is Space.HOST

    def is_entry(self, declaration: Declaration) -> bool:
        """Return whether the declaration is in the result even if nothing names it."""
        space = self.spaces[declaration]
        if space is not Space.DEVICE or declaration.kind is not Kind.FUNCTION:
            return space >= Space.DEVICE
        return self._is_exported(declaration)

    def can_do_without(self, declaration: Declaration, *, needs_host_code: bool) -> bool:
        """Return whether the declaration may be removed if it does not compile. Otherwise the user sees its errors."""
        if declaration.owner is None and self.is_entry(declaration):
            return False
        if declaration.kind is Kind.UNKNOWN:
            return needs_host_code and declaration.owner is None
        if self.spaces[declaration] < Space.DEVICE:
            return True
        # It may be an overload or a method that device code never calls.
        is_for_both = b"__host__" in declaration.words
        return needs_host_code or (is_for_both and declaration not in self._may_be_used)

    def _host_initialiser_of(self, declaration: Declaration) -> list[range]:
        """Return ``= f()`` for a host variable that stays only for its type, as in ``enum { A } level = f();``."""
        if not declaration.declares_objects or declaration.owner or self.spaces[declaration] is not Space.HOST:
            return []
        outline = self.outline
        declarators = range(outline.after(declaration.head.stop) - 1, declaration.tokens.stop)
        first, *others = outline.items_in(declarators)
        signs = [index for index in first if outline.tokens[index] == b"="]
        is_constant = not {b"const", b"constexpr"}.isdisjoint(declaration.words)
        return [range(signs[0], declarators.stop - 1)] if signs and not others and not is_constant else []

    def _is_exported(self, function: Declaration) -> bool:
        return self.is_relocatable and not function.is_template and NOT_EXPORTED.isdisjoint(function.words)

    def _is_declared_only(self, declaration: Declaration) -> bool:
        if not declaration.declaring:
            return False
        if declaration in self.refusals:
            return True
        if not self.is_host_function(declaration) or declaration.is_constant:
            return False
        # A device variable may have an empty host constructor, and only a body tells what auto stands for.
        is_special = declaration.is_constructor or declaration.name == declaration.qualifier
        is_deduced = b"auto" in declaration.words and declaration.name in self.unevaluated
        return not ((is_special and declaration.has_empty_body) or is_deduced)

    def _foreseen_refusal(self, declaration: Declaration) -> Refusal | None:
        """Return a refusal for a declaration that is sure not to compile. This spares NVRTC a try."""
        if self._is_namesake_of_a_wanted_kernel(declaration):
            return Refusal("has the name of a kernel that is asked for", is_total=True)
        if (
            declaration.is_specialisation
            and declaration.name == b"hash"
            and b"std" in (declaration.qualifier, *declaration.scope)
        ):
            return Refusal("needs std::hash, from <functional>", is_total=True, missing_name="std::hash")
        indices: Iterable[int] = self.visible(declaration)
        if declaration.kind is Kind.UNKNOWN:
            indices = declaration.tokens[:1]
        elif self.spaces[declaration] is not Space.HOST:
            # A library's macro can hide a part of a body from the device.
            indices = declaration.head
        # A plain word may be a variable of the user's, so it counts only where a mistake would do no harm.
        takes_words = declaration.kind is Kind.UNKNOWN or self.is_host_function(declaration)
        for name in self.foreign.of_the_host_in(indices):
            is_qualified = self.outline.at(name.position + 1) == b"::"
            if is_qualified or (name.position in declaration.head and (takes_words or "::" in name.name)):
                if not self.can_do_without(declaration, needs_host_code=True):
                    return None
                is_total = name.position in declaration.declaring or not declaration.declaring
                return Refusal(f"needs {name}", is_total, missing_name=name.name)
        return None

    def _is_namesake_of_a_wanted_kernel(self, declaration: Declaration) -> bool:
        """Detect a launcher that is named like its kernel, and would make a name expression ambiguous."""
        if not self.is_host_function(declaration) or declaration.owner or declaration.is_constant:
            return False
        names = self.wanted & set(declaration.names) - self.unevaluated
        return any(self.spaces[other] is Space.KERNEL for name in names for other in self.outline.named[name])

    def _select(self) -> set[bytes]:
        """Decide the fates, and return the words that stay.

        A class that has lost a field stays as a scope for its constants and types, if it is used as nothing more.
        """
        without_layout = self._classes_without_layout()
        words = self._select_with(without_layout)
        if not without_layout:
            return words
        used_as_types = {*self.wanted, *self._words_that_may_need_a_layout()}
        for owner, refusal in without_layout.items():
            is_for_a_library = self.outline.specialises_a_librarys_template(owner)
            is_a_scope = owner in self.fates and not owner.declares_objects and used_as_types.isdisjoint(owner.names)
            if is_for_a_library or not is_a_scope:
                self.refusals.setdefault(owner, refusal._replace(is_total=not owner.declaring))
        return self._select_with(without_layout)

    def _classes_without_layout(self) -> dict[Declaration, Refusal]:
        """Return each class that has lost a field, with the refusal of that field."""
        found: dict[Declaration, Refusal] = {}
        for member in reversed(self.outline.everything):
            refusal = self.refusals.get(member) or found.get(member)
            if refusal and member.owner and member.is_field and not self.outline.pointer_declarators(member):
                found[member.owner] = refusal
        return found

    def _words_that_may_need_a_layout(self) -> Iterator[bytes]:
        """Yield the words that no ``::`` follows. What a host function or a friend mentions is never laid out."""
        outline = self.outline
        for declaration in self.kept():
            has_no_body = self.fates[declaration] is Fate.DECLARED or not declaration.has_body
            is_asked_about = declaration.name in self.unevaluated and not declaration.is_constructor
            is_for_the_host = self.is_host_function(declaration) and has_no_body and not is_asked_about
            if is_for_the_host or (b"friend" in declaration.words and declaration.kind is not Kind.FUNCTION):
                continue
            for index in self.visible(declaration):
                is_its_name = (
                    declaration.kind is Kind.TYPE
                    and index in declaration.head
                    and outline.tokens[index] == declaration.name
                )
                following = outline.after(index + 1) if outline.at(index + 1) == b"<" else index + 1
                if not is_its_name and outline.at(following) != b"::":
                    yield outline.tokens[index]

    def _select_with(self, without_layout: Mapping[Declaration, Refusal]) -> set[bytes]:
        def members_of(owner: Declaration) -> Iterator[Declaration]:
            members = filter(self._can_stay, owner.members if owner not in self.refusals else ())
            return (
                declaration for declaration in members if owner not in without_layout or not declaration.needs_an_object
            )

        candidates = list(filter(self._can_stay, self.outline.top))
        roots = filter(self._stays_without_a_reference, candidates)
        reach = reach_from(self.outline, roots, self.wanted, candidates, self.visible, members_of)
        self.fates = {}
        for declaration in self.outline.everything:
            owner = declaration.owner
            is_owner_whole = owner is not None and self.fates.get(owner) is Fate.KEPT and owner not in without_layout
            if declaration in reach.declarations:
                self.fates[declaration] = Fate.DECLARED if self._is_declared_only(declaration) else Fate.KEPT
            elif is_owner_whole and self._shapes_its_class(declaration):
                self.fates[declaration] = Fate.LAYOUT_ONLY
        return reach.words

    def _can_stay(self, declaration: Declaration) -> bool:
        if declaration in self.refusals and self.refusals[declaration].is_total:
            return False
        if declaration.qualifier and not declaration.is_specialisation and self._is_declared_only(declaration):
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

    def _stays_without_a_reference(self, declaration: Declaration) -> bool:
        """Return whether the declaration stays even if no other declaration names it."""
        if declaration.kind in (Kind.ASSERTION, Kind.UNKNOWN):
            return True
        if declaration.kind is Kind.USING:
            # Device code seldom needs <chrono>, which takes seconds to compile.
            return b"chrono" not in declaration.words
        if any(self.spaces[other] >= Space.DEVICE for other in declaration.with_members()):
            return True
        if self.spaces[declaration] is Space.BY_DEFAULT:
            return declaration.kind is Kind.VARIABLE or self._is_exported(declaration)
        is_for_a_library = self.outline.specialises_a_librarys_template(declaration)
        return is_for_a_library and self.outline.types.isdisjoint(self.outline.words_in(declaration.arguments))

    def _shapes_its_class(self, member: Declaration) -> bool:
        """Detect a member that affects the layout. A constructor does, because it changes how a class is padded."""
        return (
            member.is_constructor or self.outline.is_virtual(member) or bool(self.outline.pointer_declarators(member))
        )
