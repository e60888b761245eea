"""Decide which declarations stay in the compile: all that device code can reach by name, unless it cannot be compiled.

The search starts at the device code, and follows each word in it to every declaration of that name, in any scope
(`_follow_names`). That keeps more than is needed, which is safe, and needs no knowledge of C++'s rules of lookup.

A declaration that is not reached is removed. A declaration that is reached gets a `Fate`, which says how much of it
stays. A declaration that cannot be compiled gets a `Refusal`, and loses its body or is removed even if it is reached.
Whether device code could notice a refusal is not decided here, but in hazards.py.
"""

from __future__ import annotations

import enum
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from cudalink.skipping.outline import ExecutionSpace, ForeignNames, Outline
from cudalink.skipping.parsing import Declaration, DeclarationKind

# C++ calls these functions without naming them: in an expression, a range-based for or a structured binding.
IMPLICIT_NAMES = frozenset(b"operator begin end get".split())
# "using namespace std::chrono" stays only if the code that stays has one of these words.
_NAMES_OF_CHRONO = frozenset(
    b"duration duration_cast time_point hours minutes seconds milliseconds microseconds nanoseconds system_clock "
    b"high_resolution_clock".split()
)

# A function with one of these specifiers is not emitted for other files to link against.
NOT_EXPORTED = frozenset(b"static inline __inline__ __forceinline__".split())


class Selection:
    """The declarations that stay in the compile. The constructor makes all the decisions.

    Args:
        outline: The parsed source.
        spaces: The execution space of each declaration.
        wanted: The words that must stay declared even if no kernel names them, such as those of the name expressions.
        refusals: The refusals that earlier compiles have led to.
        is_relocatable: Whether the code is for a link, so that other files may call its device functions.

    Attributes:
        fates: The fate of each declaration that stays, in the order of the source.
        refusals: The given refusals, and those that can be foreseen without a compile.
        kept_words: The words of all that stays. That includes device functions that nothing uses, unlike `used`.
        unevaluated: The words that code in use has in unevaluated operands, such as that of ``sizeof``.
        foreign: Finds the names that the user has not declared.
    """

    def __init__(
        self,
        outline: Outline,
        spaces: Mapping[Declaration, ExecutionSpace],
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

        # The refusals depend on what may be used, so that is found first, with nothing refused yet.
        entries = filter(self.is_entry, outline.top_level)
        self._may_be_used = self.reach_from(entries, wanted, outline.all_declarations).declarations

        unevaluated: set[bytes] = set()
        # The initialiser of a constant can depend on the type of a host variable, which then has to stay.
        self._in_constants: set[bytes] = set()
        for declaration in self._may_be_used:
            unevaluated |= outline.words_in(outline.unevaluated_among(self.tokens_that_stay(declaration)))
            if declaration.kind is DeclarationKind.VARIABLE and declaration.is_constant:
                self._in_constants |= outline.words_in(declaration.tokens[len(declaration.head) :])
        # `tokens_that_stay` reads `unevaluated` and `refusals`, so each is assigned only once it is complete.
        self.unevaluated = unevaluated

        all_refusals = {}
        for declaration in outline.all_declarations:
            if refusal := refusals.get(declaration) or self._foreseen_refusal(declaration):
                all_refusals[declaration] = refusal
        self.refusals = all_refusals
        self.kept_words = self._select()

    @functools.cached_property
    def used(self) -> ReachedCode:
        """Return the *code in use*: the part of what stays that the entries and the wanted words lead to."""
        kept = list(self.kept())
        entries = (declaration for declaration in kept if declaration.owner is None and self.is_entry(declaration))
        return self.reach_from(entries, self.wanted, kept)

    @functools.cached_property
    def kept_tokens(self) -> list[int]:
        """Return the indices of the tokens that stay in declarations."""
        return [index for declaration in self.kept() for index in self.tokens_that_stay(declaration)]

    def reach_from(self, roots: Iterable[Declaration], words: Set[bytes], candidates: list[Declaration]) -> ReachedCode:
        """Return the candidates that code may use if it uses the roots. A method is used only if it is named."""
        allowed = set(candidates)

        def members_of(owner: Declaration) -> Iterator[Declaration]:
            members = (declaration for declaration in owner.members if declaration in allowed)
            return (
                declaration
                for declaration in members
                if declaration.kind is not DeclarationKind.FUNCTION or self.outline.is_virtual(declaration)
            )

        return _follow_names(self.outline, roots, words, candidates, self.tokens_that_stay, members_of)

    def tokens_that_stay(self, declaration: Declaration) -> Iterator[int]:
        """Yield the indices of the tokens that stay if the declaration does, without the tokens of its members."""
        if self._is_declared_only(declaration):
            yield from declaration.forward_declaration
            return
        start = declaration.tokens.start
        members = [member.tokens for member in declaration.members]
        for gap in [*members, *self.throws_in(declaration), *self._host_initialiser_of(declaration)]:
            yield from range(start, gap.start)
            start = gap.stop
        yield from range(start, declaration.tokens.stop)

    def throws_in(self, declaration: Declaration) -> list[range]:
        """Return the throw statements to remove from a constexpr host function.

        NVRTC rejects them, and the evaluation of a valid constant never reaches them.
        """
        if self.is_host_function(declaration) and declaration.is_constant:
            return list(self.outline.throws_in(declaration))
        return []

    def kept(self) -> Iterator[Declaration]:
        """Yield the declarations that stay with the user's own tokens, which leaves out the dummies."""
        return (declaration for declaration, fate in self.fates.items() if fate is not Fate.LAYOUT_ONLY)

    def is_host_function(self, declaration: Declaration) -> bool:
        return declaration.kind is DeclarationKind.FUNCTION and self.spaces[declaration] is ExecutionSpace.HOST

    def is_entry(self, declaration: Declaration) -> bool:
        """Return whether the declaration is an *entry*, which is in the compiled code even if nothing names it.

        Kernels and device variables are entries, and so are the device functions that relocatable code exports.
        """
        space = self.spaces[declaration]
        if space is not ExecutionSpace.DEVICE or declaration.kind is not DeclarationKind.FUNCTION:
            return space >= ExecutionSpace.DEVICE
        return self._is_exported(declaration)

    def can_do_without(self, declaration: Declaration, *, needs_host_code: bool) -> bool:
        """Return whether the declaration may be removed if it does not compile. Otherwise the user sees its errors."""
        if declaration.owner is None and self.is_entry(declaration):
            return False
        if declaration.kind is DeclarationKind.UNKNOWN:
            return needs_host_code and declaration.owner is None
        if self.spaces[declaration] < ExecutionSpace.DEVICE:
            return True
        # It may be an overload or a method that device code never calls.
        is_for_both = b"__host__" in declaration.words
        return needs_host_code or (is_for_both and declaration not in self._may_be_used)

    def _host_initialiser_of(self, declaration: Declaration) -> list[range]:
        """Return ``= f()`` for a host variable that stays only for its type, as in ``enum { A } level = f();``."""
        if not declaration.declares_objects or declaration.owner or self.spaces[declaration] is not ExecutionSpace.HOST:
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
        """Return whether the declaration loses its body if it stays. Refused code does, as do most host functions."""
        if not declaration.forward_declaration:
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
        """Return a refusal if the declaration is sure not to compile, or else None. This saves a failed compile."""
        if self._is_namesake_of_a_wanted_kernel(declaration):
            return Refusal("has the name of a kernel that is asked for", is_total=True)
        if (
            declaration.is_specialisation
            and declaration.name == b"hash"
            and b"std" in (declaration.qualifier, *declaration.scope)
        ):
            return Refusal("needs std::hash, from <functional>", is_total=True, missing_name="std::hash")
        indices: Iterable[int] = self.tokens_that_stay(declaration)
        if declaration.kind is DeclarationKind.UNKNOWN:
            indices = declaration.tokens[:1]
        elif self.spaces[declaration] is not ExecutionSpace.HOST:
            # A library's macro can hide a part of a body from the device.
            indices = declaration.head
        # An unqualified word may be a local name of the user's, so it counts only where a mistake would do no harm.
        takes_words = declaration.kind is DeclarationKind.UNKNOWN or self.is_host_function(declaration)
        for name in self.foreign.skipped_names_in(indices):
            is_qualified = self.outline.at(name.position + 1) == b"::"
            if is_qualified or (name.position in declaration.head and (takes_words or "::" in name.name)):
                if not self.can_do_without(declaration, needs_host_code=True):
                    return None
                is_total = name.position in declaration.forward_declaration or not declaration.forward_declaration
                return Refusal(f"needs {name}", is_total, missing_name=name.name)
        return None

    def _is_namesake_of_a_wanted_kernel(self, declaration: Declaration) -> bool:
        """Return whether this host function is named like a wanted kernel, making a name expression ambiguous."""
        if not self.is_host_function(declaration) or declaration.owner or declaration.is_constant:
            return False
        names = self.wanted & set(declaration.names) - self.unevaluated
        return any(
            self.spaces[other] is ExecutionSpace.KERNEL for name in names for other in self.outline.by_name[name]
        )

    def _select(self) -> set[bytes]:
        """Decide the fates, and return the words that stay.

        A class that has lost a field has the wrong layout. It can stay as a scope for its constants and types if it is
        only used before ``::``. A first pass shows how such classes are used. Those that are used as types are refused,
        and a second pass selects again.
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
                self.refusals.setdefault(owner, refusal._replace(is_total=not owner.forward_declaration))
        return self._select_with(without_layout)

    def _classes_without_layout(self) -> dict[Declaration, Refusal]:
        """Return each class that has lost a field other than a plain pointer, with the refusal of that field."""
        found: dict[Declaration, Refusal] = {}
        for member in reversed(self.outline.all_declarations):
            refusal = self.refusals.get(member) or found.get(member)
            if refusal and member.owner and member.is_field and not self.outline.pointer_declarators(member):
                found[member.owner] = refusal
        return found

    def _words_that_may_need_a_layout(self) -> Iterator[bytes]:
        """Yield the words in the code that stays that may use a class as a type: those that no ``::`` follows.

        A class that only a host function's declaration or a friend declaration mentions is never laid out.
        """
        outline = self.outline
        for declaration in self.kept():
            has_no_body = self.fates[declaration] is Fate.DECLARED or not declaration.has_body
            is_asked_about = declaration.name in self.unevaluated and not declaration.is_constructor
            is_for_the_host = self.is_host_function(declaration) and has_no_body and not is_asked_about
            if is_for_the_host or (b"friend" in declaration.words and declaration.kind is not DeclarationKind.FUNCTION):
                continue
            for index in self.tokens_that_stay(declaration):
                is_its_name = (
                    declaration.kind is DeclarationKind.TYPE
                    and index in declaration.head
                    and outline.tokens[index] == declaration.name
                )
                following = outline.after(index + 1) if outline.at(index + 1) == b"<" else index + 1
                if not is_its_name and outline.at(following) != b"::":
                    yield outline.tokens[index]

    def _select_with(self, without_layout: Mapping[Declaration, Refusal]) -> set[bytes]:
        """Set `fates` under the present refusals, and return the words that stay.

        The classes in `without_layout` lose their fields and their non-static methods.
        """

        def members_of(owner: Declaration) -> Iterator[Declaration]:
            members = filter(self._can_stay, owner.members if owner not in self.refusals else ())
            return (
                declaration for declaration in members if owner not in without_layout or not declaration.needs_an_object
            )

        candidates = list(filter(self._can_stay, self.outline.top_level))
        roots = filter(self._stays_without_a_reference, candidates)
        reach = _follow_names(self.outline, roots, self.wanted, candidates, self.tokens_that_stay, members_of)
        self.fates = {}
        for declaration in self.outline.all_declarations:
            owner = declaration.owner
            is_owner_whole = owner is not None and self.fates.get(owner) is Fate.KEPT and owner not in without_layout
            if declaration in reach.declarations:
                self.fates[declaration] = Fate.DECLARED if self._is_declared_only(declaration) else Fate.KEPT
            elif is_owner_whole and self._affects_layout(declaration):
                self.fates[declaration] = Fate.LAYOUT_ONLY
        return reach.words

    def _can_stay(self, declaration: Declaration) -> bool:
        """Return whether the declaration may stay if it is reached."""
        if declaration in self.refusals and self.refusals[declaration].is_total:
            return False
        if declaration.qualifier and not declaration.is_specialisation and self._is_declared_only(declaration):
            # Its class or its namespace has declared it already.
            return False
        if self.spaces[declaration] is not ExecutionSpace.HOST:
            return True
        if declaration.kind is DeclarationKind.FUNCTION:
            return not declaration.is_instantiation
        if declaration.kind is DeclarationKind.VARIABLE and not declaration.is_field and not declaration.is_constant:
            # Device code can ask about a host variable's type, and can do no more with it.
            return any(name in self.unevaluated or name in self._in_constants for name in declaration.names)
        return True

    def _stays_without_a_reference(self, declaration: Declaration) -> bool:
        """Return whether the declaration stays even if no other declaration names it."""
        if declaration.kind in (DeclarationKind.ASSERTION, DeclarationKind.UNKNOWN):
            return True
        if declaration.kind is DeclarationKind.USING:
            # Device code seldom needs <chrono>, which takes seconds to compile.
            return b"chrono" not in declaration.words
        if any(self.spaces[other] >= ExecutionSpace.DEVICE for other in declaration.with_members()):
            return True
        if self.spaces[declaration] is ExecutionSpace.BY_DEFAULT:
            return declaration.kind is DeclarationKind.VARIABLE or self._is_exported(declaration)
        is_for_a_library = self.outline.specialises_a_librarys_template(declaration)
        return is_for_a_library and self.outline.types.isdisjoint(self.outline.words_in(declaration.arguments))

    def _affects_layout(self, member: Declaration) -> bool:
        """Return whether a removed member needs a dummy, because it affects the layout of its class.

        Pointer fields and virtual functions do. So does a constructor, because it changes how a class is padded.
        """
        return (
            member.is_constructor or self.outline.is_virtual(member) or bool(self.outline.pointer_declarators(member))
        )


class Fate(enum.Enum):
    """What becomes of a declaration that is not removed.

    Attributes:
        KEPT: It stays with its body. The members of a class have fates of their own.
        DECLARED: The function or class loses its body.
        LAYOUT_ONLY: The member is replaced by a dummy, which gives its class the same layout.
    """

    KEPT = enum.auto()
    DECLARED = enum.auto()
    LAYOUT_ONLY = enum.auto()


class Refusal(NamedTuple):
    """Why a declaration cannot be compiled, and how much of it has to be removed.

    Attributes:
        cause: The reason, worded to follow "it", such as "needs std::vector, from <vector>".
        is_total: Whether the whole declaration is removed. Otherwise only the body is, and the name stays declared, so
            that a use is an error and cannot find another declaration.
        error: NVRTC's own message, if a compile led to the refusal.
        missing_name: The name that NVRTC does not have, if that is the cause.
    """

    cause: str
    is_total: bool
    error: str = ""
    missing_name: str = ""


class ReachedCode(NamedTuple):
    """The result of following names.

    Attributes:
        declarations: The declarations that were reached.
        words: The words that the search started from, and all the words in those declarations.
    """

    declarations: set[Declaration]
    words: set[bytes]


def _follow_names(
    outline: Outline,
    roots: Iterable[Declaration],
    words: Iterable[bytes],
    candidates: Iterable[Declaration],
    tokens_that_stay: Callable[[Declaration], Iterable[int]],
    members_of: Callable[[Declaration], Iterable[Declaration]],
) -> ReachedCode:
    """Return the roots, and the candidates that the roots and the words lead to, directly or not.

    Args:
        outline: The parsed source.
        roots: The declarations to start from.
        words: More words to start from.
        candidates: The declarations that a word can lead to.
        tokens_that_stay: Gives the indices of the tokens of a declaration that lead further.
        members_of: Gives the members that are reached together with their class.
    """
    by_word = defaultdict(list)
    for candidate in candidates:
        for word in _words_leading_to(outline, candidate):
            by_word[word].append(candidate)
    reach = ReachedCode(set(), set())
    pending = list(roots)
    new_words = {*words, *IMPLICIT_NAMES}
    # Declarations that have been named, but are not reached until a type that they need is. The key is the type.
    waiting: dict[bytes, list[Declaration]] = defaultdict(list)
    while pending or new_words:
        if not pending:
            word = new_words.pop()
            reach.words.add(word)
            pending += waiting.pop(word, ())
            for named in by_word.get(word, ()):
                types = _types_needed_by(outline, named)
                if types and types.isdisjoint(reach.words):
                    for name in types:
                        waiting[name].append(named)
                else:
                    pending.append(named)
        elif (declaration := pending.pop()) not in reach.declarations:
            reach.declarations.add(declaration)
            new_words |= outline.words_in(tokens_that_stay(declaration)) - reach.words
            pending += members_of(declaration)
    return reach


def _words_leading_to(outline: Outline, declaration: Declaration) -> set[bytes]:
    """Return the words that lead to the declaration. Usually those are just its names.

    A library can use a declaration that the user's code never names: it can use a specialisation of its own template,
    and find a constexpr function through the types of the arguments. So the user's types in such a declaration lead to
    it too.
    """
    keys = set(declaration.names)
    if declaration.kind is DeclarationKind.USING and b"chrono" in declaration.words:
        return set(_NAMES_OF_CHRONO)
    if outline.specialises_a_librarys_template(declaration):
        keys |= outline.words_in(declaration.arguments) & outline.types
    if declaration.kind is DeclarationKind.FUNCTION and declaration.is_constant and declaration.owner is None:
        keys |= outline.words_in(declaration.parameters) & outline.types
    return keys


def _types_needed_by(outline: Outline, declaration: Declaration) -> set[bytes]:
    """Return the user's types of which code must name at least one to use the declaration, such as a method's class."""
    if declaration.owner is not None:
        return set(declaration.owner.names)
    if declaration.qualifier in outline.types:
        return {declaration.qualifier}
    if declaration.name == b"operator" and not declaration.is_constant and b"__device__" not in declaration.words:
        return outline.words_in(declaration.parameters) & outline.types
    return set()
