"""Split preprocessed tokens into declarations, and determine what each declares.

This is no full C++ parser. It does not look into function bodies, it knows no types, and the macros of libraries reach
it unexpanded. It only has to find where a declaration ends and which names it introduces, so it matches brackets
(`match_brackets`) and looks at the words outside them. It never fails: what it does not understand becomes a
declaration of the kind UNKNOWN, which stays in the compile unless it is found to need host code.
"""

from __future__ import annotations

import enum
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cudalink.formats.text import decode_log

# A *mark* is a specifier that says where a function runs or where a variable lives.
KERNEL_MARKS = frozenset((b"__global__", b"__tile_global__"))
DEVICE_MARKS = KERNEL_MARKS | {b"__device__", b"__constant__", b"__managed__", b"__shared__", b"__tile__"}
_TOKENS_OF_AN_EMPTY_BODY = 2

_OPENER_OF = {b")": b"(", b"]": b"[", b"}": b"{"}
_OPENERS = frozenset(_OPENER_OF.values())
_ANGLES_CLOSED_BY = {b">": 1, b">=": 1, b">>": 2, b">>=": 2, b">>>": 3}
_BEFORE_A_TYPE_PARAMETER = (b"class", b"typename", b"struct", b"template", b"...", b"const")

_CLASS_KEYS = frozenset(b"class struct union enum".split())
# A parenthesis after one of these words starts no list of parameters.
_TAKE_AN_OPERAND = frozenset(
    b"alignas alignof asm decltype explicit noexcept requires sizeof throw typeof __align__ __asm__ __attribute__ "
    b"__builtin_align__ __cluster_dims__ __declspec __launch_bounds__ __maxnreg__ __typeof__ _Pragma".split()
)
_TYPES = frozenset(b"auto bool char double float int long short signed unsigned void".split())
_SPECIFIERS = frozenset(
    b"const consteval constexpr explicit extern friend inline static virtual volatile __forceinline__ __host__ "
    b"__inline__ __noinline__ __restrict__".split()
)
_QUALIFIERS = frozenset(b"const volatile & && noexcept throw override final __attribute__".split())
_CONTINUE_AN_EXPRESSION = frozenset(b", { ( . > + - * / % ? & | ^ && || == != << >> -> = catch".split())
_KEYWORDS = _CLASS_KEYS | _TAKE_AN_OPERAND | _TYPES | _SPECIFIERS | _QUALIFIERS
_KEYWORDS |= frozenset(b"concept final namespace operator template typedef typename using".split())
_KEYWORDS |= DEVICE_MARKS
_DEEPEST_SCOPE = 50


class DeclarationParser:
    """Finds the declarations in a list of tokens.

    Args:
        tokens: The preprocessed tokens.
        closers: The result of `match_brackets` for the tokens.
        is_skipped_macro: Recognises the macros of skipped headers, whose uses can stand for whole declarations.

    Attributes:
        namespaces: The name of each namespace that `declarations` has met.
    """

    def __init__(self, tokens: list[bytes], closers: dict[int, int], is_skipped_macro: Callable[[bytes], bool]) -> None:
        self._is_skipped_macro = is_skipped_macro
        self.namespaces: set[bytes] = set()
        self._tokens = tokens
        self._closers = closers

    def declarations(self) -> Iterator[Declaration]:
        """Yield the declarations of every namespace. The tokens that open and close a namespace belong to none."""
        scopes: list[tuple[bytes, ...]] = [()]
        index = 0
        while index < len(self._tokens):
            token = self._tokens[index]
            if token in (b";", b"}"):
                if token == b"}" and len(scopes) > 1:
                    scopes.pop()
                index += 1
            elif brace := self._brace_of_scope(index):
                names = [word for word in self._outermost(range(index, brace)) if is_name(word)]
                self.namespaces.update(names)
                scopes.append((*scopes[-1][-_DEEPEST_SCOPE:], *names))
                index = brace + 1
            else:
                declaration = self._parse_declaration(index, len(self._tokens), owner=None, depth=0)
                declaration.scope = scopes[-1]
                yield declaration
                index = declaration.tokens.stop

    def _at(self, index: int) -> bytes:
        return self._tokens[index] if 0 <= index < len(self._tokens) else b""

    def _after(self, index: int) -> int:
        """Return the index after this token, and after all that it encloses."""
        return self._closers.get(index, index) + 1

    def _outermost_indices(self, within: range) -> Iterator[int]:
        """Yield the indices of the tokens that are outside brackets."""
        index = within.start
        while index < within.stop:
            yield index
            index = self._after(index)

    def _outermost(self, within: range) -> list[bytes]:
        return [self._tokens[index] for index in self._outermost_indices(within)]

    def _brace_of_scope(self, index: int) -> int | None:
        """Return the index of the brace, if a namespace or an ``extern "C"`` block starts at this index."""
        if self._at(index) == b"extern" and self._at(index + 1).startswith(b'"') and self._at(index + 2) == b"{":
            return index + 2
        if b"namespace" not in (self._at(index), self._at(index + (self._at(index) == b"inline"))):
            return None
        for following in self._outermost_indices(range(index, len(self._tokens))):
            if self._tokens[following] in (b"{", b"=", b";", b"}"):
                return following if self._tokens[following] == b"{" else None
            if following > index + 1 and self._tokens[following] == b"namespace":
                break
        return None

    def _parse_declaration(self, start: int, limit: int, owner: Declaration | None, depth: int) -> Declaration:
        """Parse the declaration that starts at `start`. It has at least one token, and does not pass `limit`."""
        is_before_another = self._at(start + 1) == b"(" and is_word(self._at(self._after(start + 1)))
        if self._at(start) == b"_Pragma" or (is_before_another and self._is_skipped_macro(self._at(start))):
            whole = range(start, min(self._after(start + 1), limit))
            return Declaration(DeclarationKind.UNKNOWN, whole, whole, owner=owner)
        declaration = Declaration(DeclarationKind.UNKNOWN, range(0), range(0), owner=owner)
        index = self._read_template_heads(declaration, start)
        stop = self._read_head(declaration, index, limit)
        declaration.head = range(start, stop)
        end = self._find_end(declaration, stop, limit)
        declaration.tokens = range(start, max(min(end, limit), start + 1))
        self._classify(declaration, range(index, declaration.tokens.stop), depth)
        return declaration

    def _read_template_heads(self, declaration: Declaration, index: int) -> int:
        """Record what any leading ``template <...>`` says about the declaration, and return the index after it."""
        if self._at(index) == b"extern" and self._at(index + 1) == b"template":
            index += 1
        while self._at(index) == b"template":
            if self._at(index + 1) != b"<":
                declaration.is_instantiation = True
                return index + 1
            is_empty = self._at(index + 2) == b">"
            declaration.is_specialisation |= is_empty
            declaration.is_template |= not is_empty
            index = self._after(index + 1)
        return index

    def _read_head(self, declaration: Declaration, start: int, limit: int) -> int:
        """Record the words, template arguments and parameters. Return the index of the token that ends the head."""
        index = start
        while index < limit:
            token = self._tokens[index]
            if token in (b";", b"{", b"}", b"=") or self._starts_another(index, start):
                break
            if token == b"requires":
                index = self._after_constraints(index + 1)
                continue
            if declaration.parameters:
                if token in (b":", b"try", b","):
                    break
            elif token == b"operator":
                index = self._read_operator(declaration, index, limit)
                continue
            elif token == b"(" and self._at(index - 1) not in _TAKE_AN_OPERAND and not self._is_attribute(index):
                declaration.parameters = range(index, self._after(index))
            elif token == b"<" and index in self._closers:
                declaration.arguments = range(index, self._after(index))
            elif token not in (b"(", b"["):
                declaration.words.append(token)
                if token == b"::" or is_word(token):
                    declaration.arguments = range(0)
            index = self._after(index)
        return min(index, limit)

    def _after_constraints(self, index: int) -> int:
        """Return the index after the constraints of a requires-clause, which can have braces of their own."""
        while True:
            if self._at(index) == b"requires":
                index = self._after(self._after(index + 1) if self._at(index + 1) == b"(" else index + 1)
            elif self._at(index) == b"(":
                index = self._after(index)
            else:
                index = self._after_name(index)
            if self._at(index) not in (b"&&", b"||", b"and", b"or"):
                return index
            index += 1

    def _after_name(self, index: int) -> int:
        """Return the index after a name such as ``a::b<c>::d``."""
        while True:
            index += self._at(index) == b"::"
            index += self._at(index) == b"template"
            index += is_word(self._at(index))
            if self._at(index) in (b"<", b"("):
                index = self._after(index)
            if self._at(index) != b"::":
                return index

    def _starts_another(self, index: int, start: int) -> bool:
        """Return whether a new declaration starts here, as it can after a library's macro with no semicolon."""
        if index == start or self._tokens[index] not in (b"namespace", b"template"):
            return False
        return self._tokens[index - 1] not in (b"using", b"::", b".", b"->")

    def _is_attribute(self, parenthesis: int) -> bool:
        """Return whether this parenthesis belongs to a macro before the declared name, as in ``void BOUNDS(1) f()``."""
        if not re.fullmatch(rb"_*[A-Z][A-Z\d_]+", self._at(parenthesis - 1)):
            return False
        following = self._at(self._after(parenthesis))
        return is_word(following) and following not in _QUALIFIERS and following not in (b"try", b"requires")

    def _read_operator(self, declaration: Declaration, index: int, limit: int) -> int:
        """Record the parameters of the operator whose keyword is at this index, and return the index after them."""
        declaration.words.append(b"operator")
        index += 2 if self._at(index + 1) == b"(" else 1
        while index < limit and self._tokens[index] not in (b"(", b";", b"{", b"}"):
            index += 1
        if self._at(index) != b"(":
            return index
        declaration.parameters = range(index, self._after(index))
        return declaration.parameters.stop

    def _find_end(self, declaration: Declaration, index: int, limit: int) -> int:
        """Return the index after the declaration's last token. The search starts at the end of its head.

        A declaration that never ends loses its words, which makes it UNKNOWN.
        """
        declaration.has_body = self._at(index) in (b"{", b":", b"try") and bool(declaration.parameters)
        while index < limit:
            token = self._tokens[index]
            if token == b";":
                return index + 1
            if token == b"}" or (index == declaration.head.stop and token in (b"namespace", b"template")):
                return index
            if token in (b"{", b"(", b"[") and index not in self._closers:
                declaration.words.clear()
                return limit
            following = self._after(index) if token != b"<" else index + 1
            if declaration.has_body and token == b"{" and self._ends_function(declaration, following):
                return following
            index = following
        declaration.words.clear()
        return limit

    def _ends_function(self, declaration: Declaration, following: int) -> bool:
        """Return whether the braces before `following` end the function, not a member's initialiser or a try block."""
        if self._at(following) == b"catch":
            return False
        if self._at(declaration.head.stop) == b"{":
            return True
        return self._at(following) not in _CONTINUE_AN_EXPRESSION and self._at(following) != b"..."

    def _classify(self, declaration: Declaration, rest: range, depth: int) -> None:
        """Set the declaration's kind and names. `rest` has its tokens after any ``template <...>``."""
        words = declaration.words
        if not words or self._at(rest.start) == b"<":
            return
        if words[0] in (b"static_assert", b"_Static_assert"):
            declaration.kind = DeclarationKind.ASSERTION
        elif words[:2] in ([b"using", b"namespace"], [b"using", b"enum"]):
            declaration.kind = DeclarationKind.USING
        elif words[0] in (b"using", b"namespace", b"concept"):
            declaration.kind = DeclarationKind.ALIAS
            declaration.names = self._declarators(rest)[:1] if words[0] != b"using" else self._declarators(rest)
        elif not _CLASS_KEYS.isdisjoint(words) and not declaration.parameters and self._defines_type(declaration):
            self._read_type(declaration, depth)
        elif b"typedef" in words:
            declaration.kind = DeclarationKind.ALIAS
            declaration.names = self._declarators(rest)
        elif declaration.parameters and self._has_parameters(declaration):
            self._read_function(declaration)
        elif b"auto" in words and self._at(declaration.head.stop - 1) == b"]":
            # This is a structured binding, as in auto [a, b] = pair.
            declaration.kind = DeclarationKind.VARIABLE
            declaration.names = list(filter(is_name, self._tokens[declaration.head.start : declaration.head.stop]))
        elif len(words) > 1 or declaration.parameters:
            declaration.kind = DeclarationKind.VARIABLE
            declaration.names = self._declarators(rest)
            declaration.is_specialisation |= bool(declaration.arguments)
            declaration.qualifier = _qualifier_in(words)
        if not declaration.names and declaration.kind is DeclarationKind.VARIABLE and declaration.owner is None:
            declaration.kind = DeclarationKind.UNKNOWN

    def _defines_type(self, declaration: Declaration) -> bool:
        """Return whether this is like ``struct A {`` or ``struct A;``, and not like ``struct A a;``."""
        if self._at(declaration.head.stop) == b"{":
            return self._at(declaration.head.stop - 1) != b"]" or self._at(declaration.head.stop - 2) == b"]"
        names = [word for word in declaration.words if is_name(word)]
        return len(names) - declaration.words.count(b"::") == 1 or b":" in declaration.words

    def _read_type(self, declaration: Declaration, depth: int) -> None:
        """Fill in the declaration of a class, a union or an enum, and parse the members of a class or a union."""
        declaration.kind = DeclarationKind.TYPE
        before_bases = (
            declaration.words[: declaration.words.index(b":")] if b":" in declaration.words else declaration.words
        )
        declaration.names = [word for word in before_bases if is_name(word)][-1:]
        declaration.qualifier = _qualifier_in(before_bases)
        declaration.arguments = range(0)
        for index in self._outermost_indices(declaration.head):
            if self._tokens[index] == b":":
                break
            if self._tokens[index] == b"<" and self._tokens[index - 1] == declaration.name:
                declaration.is_specialisation = not declaration.is_instantiation
                declaration.arguments = range(index, self._after(index))
        brace = declaration.head.stop
        if self._at(brace) != b"{":
            return
        inside = range(brace + 1, self._after(brace) - 1)
        declarators = self._declarators(range(inside.stop + 1, declaration.tokens.stop))
        is_anonymous = not declaration.names and b"enum" not in declaration.words
        declaration.declares_objects = bool(declarators or is_anonymous) and b"typedef" not in declaration.words
        if declaration.names and not declarators and b"enum" not in declaration.words:
            ends = (
                index for index in self._outermost_indices(declaration.head) if self._tokens[index] in (b":", b"final")
            )
            declaration.forward_declaration = range(declaration.tokens.start, next(ends, brace))
        declaration.names += declarators
        if b"enum" in declaration.words:
            # An enumerator's value can have a < that is no bracket, so every level is searched.
            starts = (index for index in inside if self._tokens[index - 1] in (b"{", b","))
            declaration.names += (self._tokens[index] for index in starts if is_name(self._tokens[index]))
        elif depth < _DEEPEST_SCOPE:
            declaration.members = list(self._parse_members(declaration, inside, depth))
            if not declaration.names:
                declaration.names = [name for member in declaration.members for name in member.names]

    def _parse_members(self, owner: Declaration, inside: range, depth: int) -> Iterator[Declaration]:
        index = inside.start
        while index < inside.stop:
            if self._tokens[index] in (b";", b":", b"public", b"protected", b"private"):
                index += 1
                continue
            member = self._parse_declaration(index, inside.stop, owner, depth + 1)
            yield member
            index = member.tokens.stop

    def _has_parameters(self, declaration: Declaration) -> bool:
        """Return whether the parentheses hold parameters, and not a pointer's name or a variable's first value."""
        first = self._at(declaration.parameters.start + 1)
        if declaration.has_body or b"operator" in declaration.words:
            return True
        if self._at(declaration.head.stop) == b",":
            return False
        if self._at(declaration.parameters.stop) in (b"(", b"[") and self._at(declaration.parameters.stop + 1) != b"[":
            return False
        return is_word(first) or first in (b")", b"::", b"...", b"[")

    def _read_function(self, declaration: Declaration) -> None:
        """Fill in the declaration of a function. What lacks a return type, like ``TEST(a) {}``, stays UNKNOWN."""
        if self._at(declaration.parameters.start + 1) in (b"*", b"&") and is_name(
            self._at(declaration.parameters.start + 2)
        ):
            # This is like int (*f(int))[2], whose name and parameters are both inside the parentheses.
            name = declaration.parameters.start + 2
            declaration.words.append(self._tokens[name])
            declaration.parameters = range(name + 1, self._after(name + 1))
        words = declaration.words
        declaration.is_specialisation |= bool(declaration.arguments) and not declaration.is_instantiation
        before = [word for word in words[:-1] if word not in _SPECIFIERS]
        if before[-1:] == [b"~"]:
            before.pop()
        if before[-1:] == [b"::"] and len(before) > 1:
            declaration.qualifier = before[-2]
        is_guide = self._at(declaration.parameters.stop) == b"->"
        is_special = declaration.owner is not None and words[-1] in (declaration.owner.name, b"operator")
        if is_word(words[-1]) and (before or is_guide or is_special):
            declaration.kind = DeclarationKind.FUNCTION
            declaration.names = [words[-1]]
            declaration.is_deduction_guide = is_guide and not before and not is_special
            declaration.is_template |= (
                b"auto" in self._tokens[declaration.parameters.start : declaration.parameters.stop]
            )
            declaration.forward_declaration = declaration.head if declaration.has_body else range(0)

    def _declarators(self, within: range) -> list[bytes]:
        """Return the names that a list of declarators may declare, such as a, b and c in ``int a = 1, *b, (*c)();``."""
        names: list[bytes] = []
        latest = b""
        is_initialiser = False
        for index in self._outermost_indices(within):
            token = self._tokens[index]
            if token == b"(" and not is_initialiser and self._at(index - 1) not in _TAKE_AN_OPERAND:
                inner = self._outermost(range(index + 1, self._after(index) - 1))
                if b"*" in inner[:3] or b"&" in inner[:1]:
                    names += filter(is_name, inner)
            if token in (b",", b";", b"=", b"(", b"[", b"{", b":") and self._at(index - 1) not in _TAKE_AN_OPERAND:
                names += [latest] if latest else []
                latest = b""
                is_initialiser = token != b"," and (is_initialiser or token == b"=")
            elif not is_initialiser and (is_name(token) or token == b"operator"):
                latest = token
        return names


@dataclass(eq=False)
class Declaration:
    """A C++ declaration: what it declares, and where its parts are. Each range holds indices of preprocessed tokens.

    The examples are for ``template <> __device__ int A::f<int>(int n) const { return n; }``.

    Attributes:
        kind: What is declared.
        tokens: The whole declaration.
        head: The part before a body, an initialiser or the semicolon: here, up to and including ``const``.
        names: The declared names: here, ``f``. An enum also declares its enumerators. Every operator is called
            "operator".
        words: The tokens of the head that are outside brackets, after any ``template <...>`` and before any parameters:
            here, ``__device__ int A :: f``.
        parameters: The parameters with their parentheses. For a variable, the parentheses around its first value.
        has_body: Whether this is a function with a body.
        is_template: Whether there are template parameters, or ``auto`` parameters.
        is_specialisation: Whether this is an explicit or a partial specialisation of a template.
        is_instantiation: Whether this is an explicit instantiation, such as ``template void f<int>();``.
        is_deduction_guide: Whether this is like ``A(int) -> A<int>;``.
        declares_objects: Whether a type also declares variables, as ``struct {} a;`` and an anonymous union do.
        arguments: The template arguments after the name, with their brackets: here, ``<int>``.
        forward_declaration: The part that declares a function or a class without defining it, once a semicolon is
            added. It is empty if there is no body that can be removed.
        qualifier: The name before the last ``::`` of a qualified name: here, ``A``.
        scope: The names of the enclosing namespaces. It is empty for a member.
        owner: The class that this is a member of, or None.
        members: The members of a class.
    """

    kind: DeclarationKind
    tokens: range
    head: range
    names: list[bytes] = field(default_factory=list)
    words: list[bytes] = field(default_factory=list)
    parameters: range = range(0)
    has_body: bool = False
    is_template: bool = False
    is_specialisation: bool = False
    is_instantiation: bool = False
    is_deduction_guide: bool = False
    declares_objects: bool = False
    arguments: range = range(0)
    forward_declaration: range = range(0)
    qualifier: bytes = b""
    scope: tuple[bytes, ...] = ()
    owner: Declaration | None = None
    members: list[Declaration] = field(default_factory=list)

    @property
    def name(self) -> bytes:
        return self.names[0] if self.names else b""

    @property
    def qualified_name(self) -> str:
        """Return the name with its namespaces, such as ``ops::add``."""
        return decode_log(b"::".join([*self.scope, self.name]))

    @property
    def has_empty_body(self) -> bool:
        return self.has_body and len(self.tokens) - len(self.head) == _TOKENS_OF_AN_EMPTY_BODY

    @property
    def is_constructor(self) -> bool:
        return self.kind is DeclarationKind.FUNCTION and self.owner is not None and self.name == self.owner.name

    @property
    def is_instance(self) -> bool:
        """Return whether this makes the compiler emit one instance of a template."""
        return self.is_instantiation or (self.is_specialisation and self.has_body)

    @property
    def is_constant(self) -> bool:
        """Return whether this is a constexpr function or a const variable. ``const char *name`` is no constant."""
        if b"constexpr" in self.words or b"consteval" in self.words:
            return True
        after_pointers = itertools.takewhile(lambda word: word != b"*", reversed(self.words))
        return self.kind is DeclarationKind.VARIABLE and b"const" in after_pointers

    @property
    def is_field(self) -> bool:
        """Return whether this declares a non-static data member, as an anonymous union also does."""
        if self.owner is None or not {b"static", b"friend", b"typedef"}.isdisjoint(self.words):
            return False
        return self.kind is DeclarationKind.VARIABLE or self.declares_objects

    @property
    def needs_an_object(self) -> bool:
        """Return whether this member is a field or a non-static method."""
        return self.is_field or (self.kind is DeclarationKind.FUNCTION and b"static" not in self.words)

    def with_members(self) -> Iterator[Declaration]:
        """Yield this declaration, and then its members at every depth."""
        yield self
        for member in self.members:
            yield from member.with_members()


class DeclarationKind(enum.Enum):
    """What a declaration declares.

    Attributes:
        FUNCTION: A function, a method, an operator or a deduction guide.
        VARIABLE: One or more variables or fields.
        TYPE: A class, a union or an enum.
        ALIAS: A name for something else: a typedef, ``using A = B``, ``using n::a``, a namespace alias or a concept.
        USING: ``using namespace`` or ``using enum``, which makes many names visible.
        ASSERTION: A ``static_assert``.
        UNKNOWN: Anything else, such as the use of a library's macro.
    """

    FUNCTION = enum.auto()
    VARIABLE = enum.auto()
    TYPE = enum.auto()
    ALIAS = enum.auto()
    USING = enum.auto()
    ASSERTION = enum.auto()
    UNKNOWN = enum.auto()


def match_brackets(tokens: list[bytes]) -> dict[int, int]:
    """Map the index of each opening bracket to the index of its closing bracket, for angle brackets too.

    A bracket that is never closed is left out. A ``<`` may also mean "less than". It is taken for a bracket if it
    follows a name that is not known to be a value, and is closed within its statement.
    """
    closers = {}
    brackets: list[int] = []
    # The open angle brackets, in one list for the outermost level and one for each open bracket of another kind.
    angles: list[list[int]] = [[]]
    values = {b"value", b"operator"}
    for index, token in enumerate(tokens):
        if token in _OPENERS:
            brackets.append(index)
            angles.append([])
        elif token in _OPENER_OF:
            if brackets and tokens[brackets[-1]] == _OPENER_OF[token]:
                closers[brackets.pop()] = index
                angles.pop()
        elif token == b"<":
            if index and tokens[index - 1] not in values and is_word(tokens[index - 1]):
                angles[-1].append(index)
        elif token == b";":
            angles[-1].clear()
            values = {b"value", b"operator"}
        elif angles[-1] and (token in _ANGLES_CLOSED_BY or token in (b",", b"=")):
            if _ends_value_parameter(tokens, index):
                values.add(tokens[index - 1])
            for _ in angles[-1][: _ANGLES_CLOSED_BY.get(token, 0)]:
                closers[angles[-1].pop()] = index
    return closers


def _ends_value_parameter(tokens: list[bytes], index: int) -> bool:
    """Return whether the two tokens before this index declare a template parameter that is a value, like ``int N``."""
    kind, name = tokens[index - 2], tokens[index - 1]
    return kind not in _BEFORE_A_TYPE_PARAMETER and is_word(kind) and is_word(name)


def is_word(token: bytes) -> bool:
    """Return whether the token is an identifier or a keyword."""
    return re.match(rb"[A-Za-z_$\x80-\xff][^\"']*\Z", token) is not None


def is_name(token: bytes) -> bool:
    """Return whether the token is an identifier, and not a keyword that a declaration can have."""
    return is_word(token) and token not in _KEYWORDS


def _qualifier_in(words: list[bytes]) -> bytes:
    """Return ``A`` if the words end like ``A :: b``, or else nothing."""
    if words[-2:-1] == [b"::"] and len(words) > 2:
        return words[-3]
    return b""
