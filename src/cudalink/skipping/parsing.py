"""Splitting tokens into declarations, and telling what each one declares. What is not understood is UNKNOWN."""

import enum
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from cudalink.formats.text import decode_log

# What is known of one declaration.

KERNEL_MARKS = frozenset((b"__global__", b"__tile_global__"))
DEVICE_MARKS = KERNEL_MARKS | {b"__device__", b"__constant__", b"__managed__", b"__shared__", b"__tile__"}
_TOKENS_OF_AN_EMPTY_BODY = 2


class Kind(enum.Enum):
    """What a declaration declares. An ALIAS names something else, and USING makes a whole namespace visible."""

    FUNCTION = enum.auto()
    VARIABLE = enum.auto()
    TYPE = enum.auto()
    ALIAS = enum.auto()
    USING = enum.auto()
    ASSERTION = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(eq=False)
class Declaration:
    """Describes a C++ declaration: what it declares, and where its parts are in the list of preprocessed tokens.

    Each range holds indices into that list. `tokens` covers the whole declaration, and `head` covers what comes before
    a body or an initialiser.
    `words` are the tokens of the head that are in no bracket and come before any parameters. Every operator is called
    "operator". `qualifier` is the name before the ``::`` in a qualified name, `arguments` are the template arguments
    after the name, `declaring` is the part that would declare a function or a class without defining it,
    and `scope` is the namespace.
    """

    kind: Kind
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
    declaring: range = range(0)
    qualifier: bytes = b""
    scope: tuple[bytes, ...] = ()
    owner: "Declaration | None" = None
    members: "list[Declaration]" = field(default_factory=list)

    @property
    def name(self) -> bytes:
        return self.names[0] if self.names else b""

    @property
    def qualified_name(self) -> str:
        return decode_log(b"::".join([*self.scope, self.name]))

    @property
    def has_empty_body(self) -> bool:
        return self.has_body and len(self.tokens) - len(self.head) == _TOKENS_OF_AN_EMPTY_BODY

    @property
    def is_constructor(self) -> bool:
        return self.kind is Kind.FUNCTION and self.owner is not None and self.name == self.owner.name

    @property
    def is_instance(self) -> bool:
        return self.is_instantiation or (self.is_specialisation and self.has_body)

    @property
    def is_constant(self) -> bool:
        """Return whether this is a constexpr function or a const variable. ``const char *name`` is no constant."""
        if b"constexpr" in self.words or b"consteval" in self.words:
            return True
        after_pointers = itertools.takewhile(lambda word: word != b"*", reversed(self.words))
        return self.kind is Kind.VARIABLE and b"const" in after_pointers

    @property
    def is_field(self) -> bool:
        """Return whether this declares a non-static data member, as an anonymous union also does."""
        if self.owner is None or not {b"static", b"friend", b"typedef"}.isdisjoint(self.words):
            return False
        return self.kind is Kind.VARIABLE or self.declares_objects

    @property
    def needs_an_object(self) -> bool:
        return self.is_field or (self.kind is Kind.FUNCTION and b"static" not in self.words)

    def with_members(self) -> "Iterator[Declaration]":
        yield self
        for member in self.members:
            yield from member.with_members()


# Which brackets belong together.

_OPENER_OF = {b")": b"(", b"]": b"[", b"}": b"{"}
_OPENERS = frozenset(_OPENER_OF.values())
_ANGLES_CLOSED_BY = {b">": 1, b">=": 1, b">>": 2, b">>=": 2, b">>>": 3}
_BEFORE_A_TYPE_PARAMETER = (b"class", b"typename", b"struct", b"template", b"...", b"const")


def is_word(token: bytes) -> bool:
    return re.match(rb"[A-Za-z_$\x80-\xff][^\"']*\Z", token) is not None


def closers_of(tokens: list[bytes]) -> dict[int, int]:
    """Map the index of each opening bracket to the index of its closing bracket, for angle brackets too.

    A bracket that is never closed is left out. A ``<`` is taken for a bracket if it follows a name that is not known
    to be a value, and is closed within its statement.
    """
    closers = {}
    brackets: list[int] = []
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
    """Return whether the two tokens before this one are like ``int N``."""
    kind, name = tokens[index - 2], tokens[index - 1]
    return kind not in _BEFORE_A_TYPE_PARAMETER and is_word(kind) and is_word(name)


# Splitting tokens into declarations, and telling what each one declares. What is not understood is UNKNOWN.

_CLASS_KEYS = frozenset(b"class struct union enum".split())
# A parenthesis after one of these is no list of parameters.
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


class Parser:
    """Finds the declarations in a list of tokens. `namespaces` gets the name of each namespace that is opened.

    `is_skipped_macro` recognises the macros of skipped headers, whose uses can stand for whole declarations.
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
                names = [word for word in self._outermost(range(index, brace)) if _is_name(word)]
                self.namespaces.update(names)
                scopes.append((*scopes[-1][-_DEEPEST_SCOPE:], *names))
                index = brace + 1
            else:
                declaration = self._declaration(index, len(self._tokens), owner=None, depth=0)
                declaration.scope = scopes[-1]
                yield declaration
                index = declaration.tokens.stop

    def _at(self, index: int) -> bytes:
        return self._tokens[index] if 0 <= index < len(self._tokens) else b""

    def _after(self, index: int) -> int:
        """Return the index after this token, and after all that it encloses."""
        return self._closers.get(index, index) + 1

    def _indices(self, within: range) -> Iterator[int]:
        """Yield the indices of the tokens that are outside brackets."""
        index = within.start
        while index < within.stop:
            yield index
            index = self._after(index)

    def _outermost(self, within: range) -> list[bytes]:
        return [self._tokens[index] for index in self._indices(within)]

    def _brace_of_scope(self, index: int) -> int | None:
        if self._at(index) == b"extern" and self._at(index + 1).startswith(b'"') and self._at(index + 2) == b"{":
            return index + 2
        if b"namespace" not in (self._at(index), self._at(index + (self._at(index) == b"inline"))):
            return None
        for following in self._indices(range(index, len(self._tokens))):
            if self._tokens[following] in (b"{", b"=", b";", b"}"):
                return following if self._tokens[following] == b"{" else None
            if following > index + 1 and self._tokens[following] == b"namespace":
                break
        return None

    def _declaration(self, start: int, limit: int, owner: Declaration | None, depth: int) -> Declaration:
        is_before_another = self._at(start + 1) == b"(" and is_word(self._at(self._after(start + 1)))
        if self._at(start) == b"_Pragma" or (is_before_another and self._is_skipped_macro(self._at(start))):
            whole = range(start, min(self._after(start + 1), limit))
            return Declaration(Kind.UNKNOWN, whole, whole, owner=owner)
        found = Declaration(Kind.UNKNOWN, range(0), range(0), owner=owner)
        index = self._template_heads(found, start)
        stop = self._read_head(found, index, limit)
        found.head = range(start, stop)
        end = self._end(found, stop, limit)
        found.tokens = range(start, max(min(end, limit), start + 1))
        self._classify(found, range(index, found.tokens.stop), depth)
        return found

    def _template_heads(self, found: Declaration, index: int) -> int:
        if self._at(index) == b"extern" and self._at(index + 1) == b"template":
            index += 1
        while self._at(index) == b"template":
            if self._at(index + 1) != b"<":
                found.is_instantiation = True
                return index + 1
            is_empty = self._at(index + 2) == b">"
            found.is_specialisation |= is_empty
            found.is_template |= not is_empty
            index = self._after(index + 1)
        return index

    def _read_head(self, found: Declaration, start: int, limit: int) -> int:
        """Record the words and the parameters. Return the index of the token that ends the head."""
        index = start
        while index < limit:
            token = self._tokens[index]
            if token in (b";", b"{", b"}", b"=") or self._starts_another(index, start):
                break
            if token == b"requires":
                index = self._after_constraints(index + 1)
                continue
            if found.parameters:
                if token in (b":", b"try", b","):
                    break
            elif token == b"operator":
                index = self._read_operator(found, index, limit)
                continue
            elif token == b"(" and self._at(index - 1) not in _TAKE_AN_OPERAND and not self._is_attribute(index):
                found.parameters = range(index, self._after(index))
            elif token == b"<" and index in self._closers:
                found.arguments = range(index, self._after(index))
            elif token not in (b"(", b"["):
                found.words.append(token)
                if token == b"::" or is_word(token):
                    found.arguments = range(0)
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
        """Detect the start of a declaration that follows a library's macro with no semicolon."""
        if index == start or self._tokens[index] not in (b"namespace", b"template"):
            return False
        return self._tokens[index - 1] not in (b"using", b"::", b".", b"->")

    def _is_attribute(self, parenthesis: int) -> bool:
        """Return whether this is the argument of a macro that comes before the declared name."""
        if not re.fullmatch(rb"_*[A-Z][A-Z\d_]+", self._at(parenthesis - 1)):
            return False
        following = self._at(self._after(parenthesis))
        return is_word(following) and following not in _QUALIFIERS and following not in (b"try", b"requires")

    def _read_operator(self, found: Declaration, index: int, limit: int) -> int:
        found.words.append(b"operator")
        index += 2 if self._at(index + 1) == b"(" else 1
        while index < limit and self._tokens[index] not in (b"(", b";", b"{", b"}"):
            index += 1
        if self._at(index) != b"(":
            return index
        found.parameters = range(index, self._after(index))
        return found.parameters.stop

    def _end(self, found: Declaration, index: int, limit: int) -> int:
        """Return the index after the declaration's last token. The search starts at the end of its head."""
        found.has_body = self._at(index) in (b"{", b":", b"try") and bool(found.parameters)
        while index < limit:
            token = self._tokens[index]
            if token == b";":
                return index + 1
            if token == b"}" or (index == found.head.stop and token in (b"namespace", b"template")):
                return index
            if token in (b"{", b"(", b"[") and index not in self._closers:
                found.words.clear()
                return limit
            following = self._after(index) if token != b"<" else index + 1
            if found.has_body and token == b"{" and self._ends_function(found, following):
                return following
            index = following
        found.words.clear()
        return limit

    def _ends_function(self, found: Declaration, following: int) -> bool:
        """Return whether these braces are the function's last, and not a member's initialiser or a try block."""
        if self._at(following) == b"catch":
            return False
        if self._at(found.head.stop) == b"{":
            return True
        return self._at(following) not in _CONTINUE_AN_EXPRESSION and self._at(following) != b"..."

    def _classify(self, found: Declaration, rest: range, depth: int) -> None:
        words = found.words
        if not words or self._at(rest.start) == b"<":
            return
        if words[0] in (b"static_assert", b"_Static_assert"):
            found.kind = Kind.ASSERTION
        elif words[:2] in ([b"using", b"namespace"], [b"using", b"enum"]):
            found.kind = Kind.USING
        elif words[0] in (b"using", b"namespace", b"concept"):
            found.kind = Kind.ALIAS
            found.names = self._declarators(rest)[:1] if words[0] != b"using" else self._declarators(rest)
        elif not _CLASS_KEYS.isdisjoint(words) and not found.parameters and self._defines_type(found):
            self._read_type(found, depth)
        elif b"typedef" in words:
            found.kind = Kind.ALIAS
            found.names = self._declarators(rest)
        elif found.parameters and self._has_parameters(found):
            self._read_function(found)
        elif b"auto" in words and self._at(found.head.stop - 1) == b"]":
            found.kind = Kind.VARIABLE
            found.names = list(filter(_is_name, self._tokens[found.head.start : found.head.stop]))
        elif len(words) > 1 or found.parameters:
            found.kind = Kind.VARIABLE
            found.names = self._declarators(rest)
            found.is_specialisation |= bool(found.arguments)
            found.qualifier = words[-3] if words[-2:-1] == [b"::"] and len(words) > 2 else b""
        if not found.names and found.kind is Kind.VARIABLE and found.owner is None:
            found.kind = Kind.UNKNOWN

    def _defines_type(self, found: Declaration) -> bool:
        """Return whether this is like ``struct A {`` or ``struct A;``, and not like ``struct A a;``."""
        if self._at(found.head.stop) == b"{":
            return self._at(found.head.stop - 1) != b"]" or self._at(found.head.stop - 2) == b"]"
        names = [word for word in found.words if _is_name(word)]
        return len(names) - found.words.count(b"::") == 1 or b":" in found.words

    def _read_type(self, found: Declaration, depth: int) -> None:
        found.kind = Kind.TYPE
        before_bases = found.words[: found.words.index(b":")] if b":" in found.words else found.words
        found.names = [word for word in before_bases if _is_name(word)][-1:]
        found.qualifier = before_bases[-3] if before_bases[-2:-1] == [b"::"] and len(before_bases) > 2 else b""
        found.arguments = range(0)
        for index in self._indices(found.head):
            if self._tokens[index] == b":":
                break
            if self._tokens[index] == b"<" and self._tokens[index - 1] == found.name:
                found.is_specialisation = not found.is_instantiation
                found.arguments = range(index, self._after(index))
        brace = found.head.stop
        if self._at(brace) != b"{":
            return
        inside = range(brace + 1, self._after(brace) - 1)
        declarators = self._declarators(range(inside.stop + 1, found.tokens.stop))
        is_anonymous = not found.names and b"enum" not in found.words
        found.declares_objects = bool(declarators or is_anonymous) and b"typedef" not in found.words
        if found.names and not declarators and b"enum" not in found.words:
            ends = (index for index in self._indices(found.head) if self._tokens[index] in (b":", b"final"))
            found.declaring = range(found.tokens.start, next(ends, brace))
        found.names += declarators
        if b"enum" in found.words:
            # An enumerator's value can have a < that is no bracket, so every level is searched.
            starts = (index for index in inside if self._tokens[index - 1] in (b"{", b","))
            found.names += (self._tokens[index] for index in starts if _is_name(self._tokens[index]))
        elif depth < _DEEPEST_SCOPE:
            found.members = list(self._members(found, inside, depth))
            if not found.names:
                found.names = [name for member in found.members for name in member.names]

    def _members(self, owner: Declaration, inside: range, depth: int) -> Iterator[Declaration]:
        index = inside.start
        while index < inside.stop:
            if self._tokens[index] in (b";", b":", b"public", b"protected", b"private"):
                index += 1
                continue
            member = self._declaration(index, inside.stop, owner, depth + 1)
            yield member
            index = member.tokens.stop

    def _has_parameters(self, found: Declaration) -> bool:
        """Return whether the parentheses hold parameters, and not a pointer's name or a variable's first value."""
        first = self._at(found.parameters.start + 1)
        if found.has_body or b"operator" in found.words:
            return True
        if self._at(found.head.stop) == b",":
            return False
        if self._at(found.parameters.stop) in (b"(", b"[") and self._at(found.parameters.stop + 1) != b"[":
            return False
        return is_word(first) or first in (b")", b"::", b"...", b"[")

    def _read_function(self, found: Declaration) -> None:
        if self._at(found.parameters.start + 1) in (b"*", b"&") and _is_name(self._at(found.parameters.start + 2)):
            # This is like int (*f(int))[2], whose name and parameters are both inside the parentheses.
            name = found.parameters.start + 2
            found.words.append(self._tokens[name])
            found.parameters = range(name + 1, self._after(name + 1))
        words = found.words
        found.is_specialisation |= bool(found.arguments) and not found.is_instantiation
        before = [word for word in words[:-1] if word not in _SPECIFIERS]
        if before[-1:] == [b"~"]:
            before.pop()
        if before[-1:] == [b"::"] and len(before) > 1:
            found.qualifier = before[-2]
        is_guide = self._at(found.parameters.stop) == b"->"
        is_special = found.owner is not None and words[-1] in (found.owner.name, b"operator")
        if is_word(words[-1]) and (before or is_guide or is_special):
            found.kind = Kind.FUNCTION
            found.names = [words[-1]]
            found.is_deduction_guide = is_guide and not before and not is_special
            found.is_template |= b"auto" in self._tokens[found.parameters.start : found.parameters.stop]
            found.declaring = found.head if found.has_body else range(0)

    def _declarators(self, within: range) -> list[bytes]:
        """Return the names that a list of declarators may declare."""
        names: list[bytes] = []
        latest = b""
        is_initialiser = False
        for index in self._indices(within):
            token = self._tokens[index]
            if token == b"(" and not is_initialiser and self._at(index - 1) not in _TAKE_AN_OPERAND:
                inner = self._outermost(range(index + 1, self._after(index) - 1))
                if b"*" in inner[:3] or b"&" in inner[:1]:
                    names += filter(_is_name, inner)
            if token in (b",", b";", b"=", b"(", b"[", b"{", b":") and self._at(index - 1) not in _TAKE_AN_OPERAND:
                names += [latest] if latest else []
                latest = b""
                is_initialiser = token != b"," and (is_initialiser or token == b"=")
            elif not is_initialiser and (_is_name(token) or token == b"operator"):
                latest = token
        return names


def _is_name(token: bytes) -> bool:
    return is_word(token) and token not in _KEYWORDS
