"""The declarations of a unit, and questions about their tokens."""

import enum
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink.formats.text import decode_log
from cudalink.nvcc import host_compiler
from cudalink.skipping.files import Line
from cudalink.skipping.parsing import DEVICE_MARKS, KERNEL_MARKS, Declaration, Kind, Parser, closers_of, is_word
from cudalink.skipping.preprocessing import Unit

# The declarations of a unit, and questions about their tokens.

_UNEVALUATING = frozenset(b"sizeof alignof decltype noexcept requires typeof __typeof__ __alignof__".split())
_POINTER_DECLARATORS = (
    rb"(?:(?:\* (?:const |__restrict(?:__)? )*)+\w+ (?:= (?:0|NULL|nullptr) |\{ (?:nullptr )?\} )?[,;] )+"
)
_LONGEST_BARE_OPERAND = 4
_BEARING_ON_LAYOUT = frozenset(b"alignas __align__ __attribute__ [".split())
_BEFORE_A_STATEMENT = (b";", b"{", b"}", b")", b"else")


class Outline:
    """The declarations of a unit, with ways to look at their tokens.

    `top` are the declarations in namespaces, and `everything` has their members too.
    `own_names` are all the names that the user declares outside functions. `types` are the names of the user's types,
    and `templates` those of the user's primary templates.
    """

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.tokens = unit.tokens
        self.closers = closers_of(unit.tokens)
        parser = Parser(unit.tokens, self.closers, self.is_skipped_macro)
        self.top = list(parser.declarations())
        self.everything = [other for declaration in self.top for other in declaration.with_members()]
        self.named: dict[bytes, list[Declaration]] = defaultdict(list)
        for declaration in self.everything:
            for name in declaration.names:
                self.named[name].append(declaration)
        self.own_names = {*self.named, *parser.namespaces}
        self.types = {
            other.name for other in self.everything if other.kind is Kind.TYPE and not other.is_specialisation
        }
        self.templates = {other.name for other in self.everything if other.is_template and not other.is_specialisation}
        self._virtual_names = {other.name for other in self.everything if b"virtual" in other.words}

    def at(self, index: int) -> bytes:
        return self.tokens[index] if 0 <= index < len(self.tokens) else b""

    def after(self, index: int) -> int:
        """Return the index after this token, and after all that it encloses."""
        return self.closers.get(index, index) + 1

    def words_in(self, indices: Iterable[int]) -> set[bytes]:
        return set(map(self.tokens.__getitem__, indices))

    def line_of(self, declaration: Declaration) -> Line:
        return self.unit.line_of(declaration.tokens.start)

    def label(self, declaration: Declaration) -> str:
        """Return what messages call the declaration."""
        name = declaration.name or self.tokens[declaration.tokens.start]
        return f"'{decode_log(name)}' of {self.line_of(declaration)}"

    def specialises_a_librarys_template(self, declaration: Declaration) -> bool:
        return declaration.is_specialisation and declaration.name not in self.templates

    def is_skipped_macro(self, word: bytes) -> bool:
        """Return whether the word looks like a macro of one of the host headers that the unit includes."""
        name = word.decode("latin-1")
        return name[:2].isupper() and any(re.fullmatch(row.macros, name) for row, _ in self.unit.skipped_rows)

    def items_in(self, brackets: range) -> Iterator[list[int]]:
        """Yield each parameter or template argument between these brackets, as the indices of its outermost tokens."""
        item: list[int] = []
        index = brackets.start + 1
        while index < brackets.stop - 1:
            if self.tokens[index] == b",":
                yield item
                item = []
            else:
                item.append(index)
            index = self.after(index)
        yield item

    def template_parameters_of(self, declaration: Declaration) -> set[bytes]:
        """Return the names of the type parameters of the declaration and of the classes that it is in."""
        names = self.template_parameters_of(declaration.owner) if declaration.owner else set()
        index = declaration.tokens.start
        while self.at(index) == b"template" and self.at(index + 1) == b"<":
            for item in self.items_in(range(index + 1, self.after(index + 1))):
                words = [word for word in map(self.at, item) if word not in (b"...", b"template", b"<")]
                if len(words) > 1 and words[0] in (b"class", b"typename") and words[2:3] != [b"::"]:
                    names.add(words[1])
            index = self.after(index + 1)
        return names

    def is_virtual(self, member: Declaration) -> bool:
        """Return whether the member may be virtual. An override need not say so, so a namesake of one counts."""
        if member.owner is None or member.kind is not Kind.FUNCTION:
            return False
        qualifiers = self.tokens[member.parameters.stop : member.head.stop]
        if b"virtual" in member.words or b"override" in qualifiers or b"final" in qualifiers:
            return True
        is_plain = not member.is_template and {b"static", b"friend"}.isdisjoint(member.words)
        is_named_so = member.name in self._virtual_names or (b"~" in member.words and bool(self._virtual_names))
        return is_plain and is_named_so and b":" in member.owner.words

    def pointer_declarators(self, field: Declaration) -> bytes:
        """Return ``*p;`` for a field such as ``T *p;``, whose layout does not depend on T, or else nothing."""
        if not field.is_field or field.parameters or not _BEARING_ON_LAYOUT.isdisjoint(self.words_in(field.tokens)):
            return b""
        first_item = next(self.items_in(range(field.tokens.start - 1, field.tokens.stop + 1)))
        star = next((index for index in first_item if self.tokens[index] == b"*"), None)
        if star is None or self.tokens[star - 1] == b"::":
            return b""
        declarators = b" ".join([*self.tokens[star : field.tokens.stop], b""])
        return declarators if re.fullmatch(_POINTER_DECLARATORS, declarators) else b""

    def throws_in(self, function: Declaration) -> Iterator[range]:
        """Yield each throw statement, without its semicolon."""
        start = None
        for index in range(function.head.stop, function.tokens.stop):
            if start is None and self.tokens[index] == b"throw" and self.at(index - 1) in _BEFORE_A_STATEMENT:
                start = index
            elif start is not None and self.tokens[index] == b";":
                yield range(start, index)
                start = None

    def unevaluated_among(self, indices: Iterable[int], keywords: frozenset[bytes] = _UNEVALUATING) -> Iterator[int]:
        """Yield the indices of the tokens that are only asked about, as in ``sizeof(f(x))``.

        Through those tokens, device code can depend on the declarations of host code.
        """
        until = -1
        for index in indices:
            if index <= until:
                yield index
            elif self.tokens[index] in keywords:
                until = self.after(index + 1) - 1
                if self.tokens[index] == b"requires" and self.at(until + 1) == b"{":
                    until = self.after(until + 1) - 1
                elif self.at(index + 1) not in (b"(", b"{"):
                    # This is like sizeof *a.b, whose end is not marked.
                    until = index + _LONGEST_BARE_OPERAND


# Deciding where each declaration runs.

# Libraries mark device code with macros, which stay unexpanded here. Their names are like this.
_LIBRARYS_MARK = rb"_*[A-Z\d_]*(?:DEVICE|GLOBAL|KERNEL|HOSTDEV|_API|_HD)[A-Z\d_]*"
_MISSPELT_MARK = rb"__(?!(?:host|forceinline|noinline|inline|restrict|attribute|align|extension|typeof)__)[a-z_]+__"


class Space(enum.IntEnum):
    """A declaration that is on the device BY_DEFAULT has no mark, and is there because of an option."""

    HOST = 0
    BY_DEFAULT = 1
    DEVICE = 2
    KERNEL = 3


class _Signature(NamedTuple):
    """Enough to tell overloads apart. `parameters` has the first word of each parameter."""

    owner: bytes
    name: bytes
    parameters: tuple[bytes, ...]


def spaces_of(outline: Outline, *, device_is_default: bool) -> dict[Declaration, Space]:
    """Return the space of every declaration."""
    spaces = {declaration: _marked_space(outline, declaration) for declaration in outline.everything}
    _inherit(outline, spaces)
    if device_is_default:
        for declaration in filter(_takes_the_default, outline.everything):
            spaces[declaration] = max(spaces[declaration], Space.BY_DEFAULT)
    return spaces


def _marked_space(outline: Outline, declaration: Declaration) -> Space:
    # A kernel is never lost, even in what has been taken for the body of something else.
    tokens = outline.tokens[declaration.tokens.start : declaration.tokens.stop] if not declaration.members else ()
    if not KERNEL_MARKS.isdisjoint(tokens):
        return Space.KERNEL
    if declaration.kind is Kind.TYPE and not declaration.declares_objects:
        return Space.HOST
    head = outline.words_in(declaration.head)
    if declaration.members:
        head |= outline.words_in(range(declaration.members[-1].tokens.stop, declaration.tokens.stop))
    if b"__attribute__" in head:
        # The marks stand for __attribute__((global)) and its kin.
        attributes = (index for index in declaration.head if outline.at(index - 2) == outline.at(index - 1) == b"(")
        head |= {b"__%s__" % outline.tokens[index] for index in attributes}
    if not KERNEL_MARKS.isdisjoint(head):
        return Space.KERNEL
    if not DEVICE_MARKS.isdisjoint(head):
        return Space.DEVICE
    specifiers = (word for word in declaration.words[:-1] if word not in outline.own_names)
    marks = (word for word in specifiers if re.fullmatch(_LIBRARYS_MARK, word) or re.fullmatch(_MISSPELT_MARK, word))
    is_marked = any(not outline.is_skipped_macro(word) for word in marks)
    return Space.DEVICE if is_marked and declaration.kind is Kind.FUNCTION else Space.HOST


def _inherit(outline: Outline, spaces: dict[Declaration, Space]) -> None:
    """Give each unmarked definition, redeclaration or specialisation the space of the function that it repeats."""
    of_prototypes: dict[_Signature, Space] = {}
    of_definitions: dict[_Signature, Space] = {}
    # The keys are a class and a name. The class is empty for a template in a namespace.
    specialisable: dict[tuple[bytes, bytes], Space] = {}
    for function in (declaration for declaration in outline.everything if declaration.kind is Kind.FUNCTION):
        signature = _signature_of(outline, function)
        if spaces[function] is not Space.HOST:
            (of_definitions if function.has_body else of_prototypes)[signature] = spaces[function]
            if function.is_template or function.owner:
                specialisable[signature.owner, function.name] = spaces[function]
        elif b"__host__" in function.words:
            continue
        elif function.is_instantiation or function.is_specialisation:
            spaces[function] = specialisable.get((signature.owner, function.name), Space.HOST)
        elif function.owner is None:
            # A second definition can only be an overload whose signature looks the same here.
            defined = Space.HOST if function.has_body else of_definitions.get(signature, Space.HOST)
            spaces[function] = of_prototypes.get(signature, defined)


def _signature_of(outline: Outline, function: Declaration) -> _Signature:
    parameters = ([outline.tokens[index] for index in item] for item in outline.items_in(function.parameters))
    first_words = (next((word for word in words if word not in (b"const", b"void")), b"") for words in parameters)
    owner = function.qualifier if function.qualifier in outline.types else b""
    if function.owner is not None and b"friend" not in function.words:
        owner = function.owner.name
    return _Signature(owner, function.name, tuple(first_words))


def _takes_the_default(declaration: Declaration) -> bool:
    if declaration.kind is Kind.FUNCTION:
        return b"__host__" not in declaration.words
    return declaration.kind is Kind.VARIABLE and declaration.owner is None and not declaration.is_constant


# The names in a unit that the user has not declared, and the host headers that would have declared them.

# These are known to be classes. Any other name of a host header may be an alias of a plain type, as pid_t is.
_HOST_CLASSES = (
    r"std::(?:any|deque|exception|function|(?:forward_)?list|[io]?(?:f|string)?stream|iostream|(?:basic_|w)?string"
    r"|basic_[io]stream|(?:unordered_)?(?:multi)?(?:map|set)|mutex|(?:priority_)?queue|(?:shared|weak)_ptr|stack"
    r"|thread|valarray|vector|(?:runtime|logic)_error)"
    r"|(?:at|c10|torch)::(?:Tensor(?:Base|List|Options|Iterator)?|(?:Int)?ArrayRef|Scalar|Device|Generator|IValue"
    r"|Float[48]_\w+|qu?int\d\w*|bits\d\w*)"
    r"|thrust::(?:device|host|universal)_vector|cv::Mat|(?:py|pybind11)::(?:array|array_t|module_?|object)"
    r"|FILE|DIR|timeval|timespec"
)
_TOKENS_OF_A_PAIR = 3
_MOST_NAME_PARTS = 5
_AFTER_A_TYPE = (b"<", b"&", b"&&", b"*")


class HostName(NamedTuple):
    """A name that a skipped header would have declared. `position` is the index of its first token."""

    name: str
    position: int
    header: str

    def __str__(self) -> str:
        return f"{self.name}, from <{self.header}>"


class ForeignNames:
    """Finds foreign names. Each is a word, or two neighbouring parts of a qualified name such as ``at::Half``.

    `open_namespaces` are those whose names the code may use unqualified.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._rows = outline.unit.skipped_rows
        self.header_of = functools.cache(self._header_of)
        self.is_brought = functools.cache(self._is_brought)
        after_keyword = (index + 1 for index, token in enumerate(outline.tokens) if token == b"namespace")
        names = (outline.at(index + (outline.at(index) == b"::")) for index in after_keyword)
        self.open_namespaces = {name.decode("latin-1") for name in names if is_word(name)}

    def all_in(self, indices: Sequence[int]) -> set[str]:
        """Return the foreign words at these indices, and the pairs that start there."""
        # The padding lets every token have two neighbours. The first token's neighbour at -1 is padding too.
        tokens = [*self._outline.tokens, b"", b""]
        names = {tokens[index] for index in indices if tokens[index - 1] not in (b".", b"->")} - self._outline.own_names
        names |= {b"::".join(tokens[index : index + 3 : 2]) for index in indices if tokens[index + 1] == b"::"}
        return {name.decode("latin-1") for name in names if is_word(name)}

    def of_the_host_in(self, indices: Iterable[int]) -> Iterator[HostName]:
        """Yield the names of skipped headers that start at these indices, unless cudalink has them for device code."""
        tokens = self._outline.tokens
        for index in indices if self._first_words else ():
            if tokens[index] in self._first_words and self._starts_a_name(index):
                name = self._name_at(index)
                if name and (header := self.header_of(name)):
                    yield HostName(name, index, header)

    @functools.cached_property
    def _first_words(self) -> set[bytes]:
        """Return the words that can start a name of a skipped header. Most tokens need no closer look."""
        if not self._rows:
            return set()
        tokens = self._outline.tokens
        words = {before for before, token in itertools.pairwise(tokens) if token == b"::" and is_word(before)}
        for word in filter(is_word, set(tokens) - self._outline.own_names):
            name = word.decode("latin-1")
            if self.header_of(name) or self._class_named(name):
                words.add(word)
        return words

    def _class_named(self, word: str) -> str | None:
        """Return the host class that this word names through an open namespace, if there is one."""
        candidates = (f"{namespace}::{word}" for namespace in self.open_namespaces & {"std", "at", "torch"})
        return next(filter(is_a_class, candidates), None)

    def has_a_host_class(self, declaration: Declaration, brackets: range) -> bool:
        """Return whether one of these parameters or template arguments needs a class that device code cannot have.

        Nothing in device code can select such an overload or specialisation. A class inside a condition, as in
        ``enable_if_t<...>``, does not count, and neither does a parameter with a default.
        """
        outline = self._outline
        for item in outline.items_in(brackets):
            tokens = outline.words_in(item)
            is_a_null_pointer = b"*" in tokens and brackets is declaration.parameters
            if tokens.isdisjoint((b"=", b"(", b"...")) and not is_a_null_pointer:
                for name in self.of_the_host_in(item):
                    length = _TOKENS_OF_A_PAIR if outline.at(name.position + 1) == b"::" else 1
                    rest = [index for index in item if index >= name.position + length]
                    if is_a_class(name.name) and b"::" not in outline.words_in(rest):
                        return True
        return False

    def _starts_a_name(self, index: int) -> bool:
        """Return whether this word is no member, and no later part of a qualified name. ``::std`` starts a name."""
        if self._outline.at(index - 1) != b"::":
            return self._outline.at(index - 1) not in (b".", b"->")
        before = self._outline.at(index - 2)
        return before in (b"const", b"return", b"typename") or not (is_word(before) or before in (b">", b">>", b")"))

    def _name_at(self, index: int) -> str | None:
        """Return the foreign name that starts here, with its namespace if it is a known class of an open namespace."""
        at = self._outline.at
        own = self._outline.own_names
        parts = [at(index)]
        while at(index + 2 * len(parts) - 1) == b"::" and len(parts) < _MOST_NAME_PARTS:
            parts.append(at(index + 2 * len(parts)))
        if own.issuperset(parts[:2]):
            return None
        names = [part.decode("latin-1") for part in parts]
        if len(names) > 1:
            pairs = [f"{outer}::{inner}" for outer, inner in itertools.pairwise(names)]
            return None if any(map(self.is_brought, pairs)) else pairs[0]
        if at(index + 1) in _AFTER_A_TYPE or is_word(at(index + 1)):
            return self._class_named(names[0]) or names[0]
        return names[0]

    def _is_brought(self, name: str) -> bool:
        return any(re.fullmatch(names, name) for row, _ in self._rows for names in row.brings)

    def _header_of(self, name: str) -> str | None:
        """Return the skipped header that would have declared the name, or None if there is none."""
        for row, header in self._rows:
            if re.fullmatch(row.names, name) and not self.is_brought(name):
                namesake = name.removeprefix("std::")
                return namesake if host_compiler.is_of_the_system(namesake) else header.name
        return None


def is_a_class(name: str) -> bool:
    return re.fullmatch(_HOST_CLASSES, name) is not None
