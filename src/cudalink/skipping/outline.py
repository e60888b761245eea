"""Answer questions about the declarations of a preprocessed source. Nothing here decides what stays.

- `Outline` parses the source, indexes its declarations by name, and has helpers to inspect their tokens.
- `spaces_of` finds the execution space of each declaration: host code, device code or a kernel.
- `ForeignNames` finds the names that the user has not declared, and the skipped header that would have declared each.
  Code that uses such a name, as in ``std::vector<int> sizes;``, cannot be compiled.
"""

from __future__ import annotations

import enum
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink.formats.text import decode_log
from cudalink.nvcc import host_compiler
from cudalink.skipping.files import FileLine
from cudalink.skipping.parsing import (
    DEVICE_MARKS,
    KERNEL_MARKS,
    Declaration,
    DeclarationKind,
    DeclarationParser,
    is_word,
    match_brackets,
)
from cudalink.skipping.preprocessing import TranslationUnit

# The compiler examines the operand of these keywords and never runs it.
_UNEVALUATING = frozenset(b"sizeof alignof decltype noexcept requires typeof __typeof__ __alignof__".split())
# Matches tokens that are joined by spaces, such as "* a , * const b = nullptr ; ".
_POINTER_DECLARATORS = (
    rb"(?:(?:\* (?:const |__restrict(?:__)? )*)+\w+ (?:= (?:0|NULL|nullptr) |\{ (?:nullptr )?\} )?[,;] )+"
)
# How many tokens are taken for the operand of a sizeof that has no parentheses.
_LONGEST_BARE_OPERAND = 4
_AFFECT_LAYOUT = frozenset(b"alignas __align__ __attribute__ [".split())
_BEFORE_A_STATEMENT = (b";", b"{", b"}", b")", b"else")

# Libraries mark device code with macros such as CUB_DEVICE, which stay unexpanded here.
_LIBRARYS_MARK = rb"_*[A-Z\d_]*(?:DEVICE|GLOBAL|KERNEL|HOSTDEV|_API|_HD)[A-Z\d_]*"
# A function with a word such as __devce__ counts as device code, so that the user sees NVRTC's error.
_MISSPELT_MARK = rb"__(?!(?:host|forceinline|noinline|inline|restrict|attribute|align|extension|typeof)__)[a-z_]+__"

# These names of host headers are known to be classes, which device code cannot have. Any other name may be an alias of
# a plain type, as pid_t is.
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


class Outline:
    """The declarations of a translation unit, with ways to look at their tokens.

    Attributes:
        unit: The preprocessed source.
        tokens: The unit's tokens.
        closers: The index of the closing bracket for the index of each opening bracket.
        top_level: The declarations that are directly in a namespace, in order.
        all_declarations: Those declarations, each followed by its members.
        by_name: The declarations that have each name, in any scope.
        own_names: All the names that the user declares outside functions, including namespaces.
        types: The names of the user's types.
        templates: The names of the user's primary templates.
    """

    def __init__(self, unit: TranslationUnit) -> None:
        self.unit = unit
        self.tokens = unit.tokens
        self.closers = match_brackets(unit.tokens)
        parser = DeclarationParser(unit.tokens, self.closers, self.is_skipped_macro)
        self.top_level = list(parser.declarations())
        self.all_declarations = [other for declaration in self.top_level for other in declaration.with_members()]
        self.by_name: dict[bytes, list[Declaration]] = defaultdict(list)
        for declaration in self.all_declarations:
            for name in declaration.names:
                self.by_name[name].append(declaration)
        self.own_names = {*self.by_name, *parser.namespaces}
        self.types = {
            other.name
            for other in self.all_declarations
            if other.kind is DeclarationKind.TYPE and not other.is_specialisation
        }
        self.templates = {
            other.name for other in self.all_declarations if other.is_template and not other.is_specialisation
        }
        self._virtual_names = {other.name for other in self.all_declarations if b"virtual" in other.words}

    @functools.cached_property
    def last_declared(self) -> dict[tuple[tuple[bytes, ...], bytes], int]:
        """Return the index of the last declaration of each name in each namespace, apart from specialisations."""
        primary = (declaration for declaration in self.top_level if not declaration.is_specialisation)
        return {(found.scope, name): found.tokens.start for found in primary for name in found.names}

    def at(self, index: int) -> bytes:
        """Return the token at this index, or an empty token if the index is out of range."""
        return self.tokens[index] if 0 <= index < len(self.tokens) else b""

    def after(self, index: int) -> int:
        """Return the index after this token, and after all that it encloses."""
        return self.closers.get(index, index) + 1

    def words_in(self, indices: Iterable[int]) -> set[bytes]:
        """Return the distinct tokens at these indices. Punctuation is included."""
        return set(map(self.tokens.__getitem__, indices))

    def line_of(self, declaration: Declaration) -> FileLine:
        return self.unit.line_of(declaration.tokens.start)

    def label(self, declaration: Declaration) -> str:
        """Return what messages call the declaration, such as "'count' of main.cu(6)"."""
        name = declaration.name or self.tokens[declaration.tokens.start]
        return f"'{decode_log(name)}' of {self.line_of(declaration)}"

    def specialises_a_librarys_template(self, declaration: Declaration) -> bool:
        return declaration.is_specialisation and declaration.name not in self.templates

    def is_skipped_macro(self, word: bytes) -> bool:
        """Return whether the word looks like a macro of one of the host headers that the unit includes."""
        name = word.decode("latin-1")
        return name[:2].isupper() and any(
            re.fullmatch(host_group.macros, name) for host_group, _ in self.unit.skipped_groups
        )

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
        """Return whether the member may be a virtual function.

        An override need not say so. So a method of a derived class counts if any virtual function has its name.
        """
        if member.owner is None or member.kind is not DeclarationKind.FUNCTION:
            return False
        qualifiers = self.tokens[member.parameters.stop : member.head.stop]
        if b"virtual" in member.words or b"override" in qualifiers or b"final" in qualifiers:
            return True
        is_plain = not member.is_template and {b"static", b"friend"}.isdisjoint(member.words)
        is_named_so = member.name in self._virtual_names or (b"~" in member.words and bool(self._virtual_names))
        return is_plain and is_named_so and b":" in member.owner.words

    def pointer_declarators(self, field: Declaration) -> bytes:
        """Return ``* p ;`` for a field such as ``T *p;``, or nothing if the field is not a plain pointer.

        Such a field has the same layout whatever T is, so its class can keep its layout even if T is skipped.
        """
        if not field.is_field or field.parameters or not _AFFECT_LAYOUT.isdisjoint(self.words_in(field.tokens)):
            return b""
        first_item = next(self.items_in(range(field.tokens.start - 1, field.tokens.stop + 1)))
        star = next((index for index in first_item if self.tokens[index] == b"*"), None)
        if star is None or self.tokens[star - 1] == b"::":
            return b""
        declarators = b" ".join([*self.tokens[star : field.tokens.stop], b""])
        return declarators if re.fullmatch(_POINTER_DECLARATORS, declarators) else b""

    def throws_in(self, function: Declaration) -> Iterator[range]:
        """Yield the indices of each throw statement in the function, without its semicolon."""
        start = None
        for index in range(function.head.stop, function.tokens.stop):
            if start is None and self.tokens[index] == b"throw" and self.at(index - 1) in _BEFORE_A_STATEMENT:
                start = index
            elif start is not None and self.tokens[index] == b";":
                yield range(start, index)
                start = None

    def unevaluated_among(self, indices: Iterable[int], keywords: frozenset[bytes] = _UNEVALUATING) -> Iterator[int]:
        """Yield those of the indices that are in an unevaluated operand, as ``f(x)`` is in ``sizeof(f(x))``.

        Device code cannot call a host function, but it can depend on its declaration through such an operand.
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


class ExecutionSpace(enum.IntEnum):
    """Where a declaration runs or lives. The order matters: DEVICE and above are explicitly device code.

    Attributes:
        HOST: Has no device mark. Types and constants are HOST too, although device code can use them.
        BY_DEFAULT: Has no mark, and is device code because of the option `device_as_default_execution_space`.
        DEVICE: Has a mark such as ``__device__`` or ``__constant__``, perhaps together with ``__host__``.
        KERNEL: Has the mark of a kernel, such as ``__global__``.
    """

    HOST = 0
    BY_DEFAULT = 1
    DEVICE = 2
    KERNEL = 3


def spaces_of(outline: Outline, *, device_is_default: bool) -> dict[Declaration, ExecutionSpace]:
    """Return the execution space of every declaration."""
    spaces = {declaration: _marked_space(outline, declaration) for declaration in outline.all_declarations}
    _inherit_spaces(outline, spaces)
    if device_is_default:
        for declaration in filter(_takes_the_default, outline.all_declarations):
            spaces[declaration] = max(spaces[declaration], ExecutionSpace.BY_DEFAULT)
    return spaces


def _marked_space(outline: Outline, declaration: Declaration) -> ExecutionSpace:
    """Return the execution space that the declaration's own marks give it."""
    # The whole declaration is searched, so that a kernel is not lost even if the parser took it for part of a body.
    tokens = outline.tokens[declaration.tokens.start : declaration.tokens.stop] if not declaration.members else ()
    if not KERNEL_MARKS.isdisjoint(tokens):
        return ExecutionSpace.KERNEL
    if declaration.kind is DeclarationKind.TYPE and not declaration.declares_objects:
        return ExecutionSpace.HOST
    head = outline.words_in(declaration.head)
    if declaration.members:
        head |= outline.words_in(range(declaration.members[-1].tokens.stop, declaration.tokens.stop))
    if b"__attribute__" in head:
        # The marks are macros for attributes such as __attribute__((global)), which a source can also write out.
        attributes = (index for index in declaration.head if outline.at(index - 2) == outline.at(index - 1) == b"(")
        head |= {b"__%s__" % outline.tokens[index] for index in attributes}
    if not KERNEL_MARKS.isdisjoint(head):
        return ExecutionSpace.KERNEL
    if not DEVICE_MARKS.isdisjoint(head):
        return ExecutionSpace.DEVICE
    specifiers = (word for word in declaration.words[:-1] if word not in outline.own_names)
    marks = (word for word in specifiers if re.fullmatch(_LIBRARYS_MARK, word) or re.fullmatch(_MISSPELT_MARK, word))
    is_marked = any(not outline.is_skipped_macro(word) for word in marks)
    return ExecutionSpace.DEVICE if is_marked and declaration.kind is DeclarationKind.FUNCTION else ExecutionSpace.HOST


def _inherit_spaces(outline: Outline, spaces: dict[Declaration, ExecutionSpace]) -> None:
    """Give each unmarked definition, redeclaration or specialisation the space of the function that it repeats."""
    of_prototypes: dict[_OverloadKey, ExecutionSpace] = {}
    of_definitions: dict[_OverloadKey, ExecutionSpace] = {}
    # The keys are a class and a name. The class is empty for a template in a namespace.
    specialisable: dict[tuple[bytes, bytes], ExecutionSpace] = {}
    for function in (
        declaration for declaration in outline.all_declarations if declaration.kind is DeclarationKind.FUNCTION
    ):
        signature = _overload_key_of(outline, function)
        if spaces[function] is not ExecutionSpace.HOST:
            (of_definitions if function.has_body else of_prototypes)[signature] = spaces[function]
            if function.is_template or function.owner:
                specialisable[signature.owner, function.name] = spaces[function]
        elif b"__host__" in function.words:
            continue
        elif function.is_instantiation or function.is_specialisation:
            spaces[function] = specialisable.get((signature.owner, function.name), ExecutionSpace.HOST)
        elif function.owner is None:
            # A second definition can only be an overload whose signature looks the same here.
            defined = ExecutionSpace.HOST if function.has_body else of_definitions.get(signature, ExecutionSpace.HOST)
            spaces[function] = of_prototypes.get(signature, defined)


class _OverloadKey(NamedTuple):
    """Roughly identifies one overload of a function.

    Attributes:
        owner: The name of the function's class, or nothing.
        name: The function's name.
        parameters: The first word of each parameter, apart from ``const``.
    """

    owner: bytes
    name: bytes
    parameters: tuple[bytes, ...]


def _overload_key_of(outline: Outline, function: Declaration) -> _OverloadKey:
    parameters = ([outline.tokens[index] for index in item] for item in outline.items_in(function.parameters))
    first_words = (next((word for word in words if word not in (b"const", b"void")), b"") for words in parameters)
    owner = function.qualifier if function.qualifier in outline.types else b""
    if function.owner is not None and b"friend" not in function.words:
        owner = function.owner.name
    return _OverloadKey(owner, function.name, tuple(first_words))


def _takes_the_default(declaration: Declaration) -> bool:
    """Return whether `device_as_default_execution_space` applies to the declaration."""
    if declaration.kind is DeclarationKind.FUNCTION:
        return b"__host__" not in declaration.words
    return declaration.kind is DeclarationKind.VARIABLE and declaration.owner is None and not declaration.is_constant


class ForeignNames:
    """Finds *foreign* names, which the user's files use and do not declare.

    A foreign name is a single word, or a *pair*: two neighbouring parts of a qualified name, such as ``at::Half``.

    Attributes:
        open_namespaces: The namespaces whose names the code may use unqualified, as after ``using namespace std``.
        header_of: `_header_of`, with its answers remembered.
        is_provided: `_is_provided`, with its answers remembered.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._skipped_groups = outline.unit.skipped_groups
        self.header_of = functools.cache(self._header_of)
        self.is_provided = functools.cache(self._is_provided)
        after_keyword = (index + 1 for index, token in enumerate(outline.tokens) if token == b"namespace")
        names = (outline.at(index + (outline.at(index) == b"::")) for index in after_keyword)
        self.open_namespaces = {name.decode("latin-1") for name in names if is_word(name)}

    def names_in(self, indices: Sequence[int]) -> set[str]:
        """Return the foreign words at these indices, and the pairs that start there."""
        # The padding lets every token have two neighbours. The first token's neighbour at -1 is padding too.
        tokens = [*self._outline.tokens, b"", b""]
        names = {tokens[index] for index in indices if tokens[index - 1] not in (b".", b"->")} - self._outline.own_names
        names |= {b"::".join(tokens[index : index + 3 : 2]) for index in indices if tokens[index + 1] == b"::"}
        return {name.decode("latin-1") for name in names if is_word(name)}

    def skipped_names_in(self, indices: Iterable[int]) -> Iterator[SkippedName]:
        """Yield the names of skipped headers that start at these indices, unless `is_provided` is true of them."""
        if not self._first_words:
            return
        tokens = self._outline.tokens
        for index in indices:
            if tokens[index] in self._first_words and self._starts_a_name(index):
                name = self._name_at(index)
                if name and (header := self.header_of(name)):
                    yield SkippedName(name, index, header)

    @functools.cached_property
    def _first_words(self) -> set[bytes]:
        """Return the words that can start a name of a skipped header. Most tokens need no closer look."""
        if not self._skipped_groups:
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
        return next(filter(is_host_class, candidates), None)

    def has_a_host_class(self, declaration: Declaration, brackets: range) -> bool:
        """Return whether one of the parameters or template arguments in `brackets` needs a class of a skipped header.

        Device code cannot have such a class, so it cannot select this overload or specialisation. These do not count,
        because device code could still match them: a class inside a condition such as ``enable_if_t<...>``, a parameter
        with a default, a pack, and a pointer parameter, which accepts ``nullptr``.
        """
        outline = self._outline
        for item in outline.items_in(brackets):
            tokens = outline.words_in(item)
            accepts_nullptr = b"*" in tokens and brackets is declaration.parameters
            if tokens.isdisjoint((b"=", b"(", b"...")) and not accepts_nullptr:
                for name in self.skipped_names_in(item):
                    length = _TOKENS_OF_A_PAIR if outline.at(name.position + 1) == b"::" else 1
                    rest = [index for index in item if index >= name.position + length]
                    if is_host_class(name.name) and b"::" not in outline.words_in(rest):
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
            return None if any(map(self.is_provided, pairs)) else pairs[0]
        if at(index + 1) in _AFTER_A_TYPE or is_word(at(index + 1)):
            return self._class_named(names[0]) or names[0]
        return names[0]

    def _is_provided(self, name: str) -> bool:
        """Return whether a header that NVRTC can compile declares the name in place of a skipped header."""
        return any(re.fullmatch(names, name) for host_group, _ in self._skipped_groups for names in host_group.brings)

    def _header_of(self, name: str) -> str | None:
        """Return the skipped header that would have declared the name, or None if there is none."""
        for host_group, header in self._skipped_groups:
            if re.fullmatch(host_group.names, name) and not self.is_provided(name):
                namesake = name.removeprefix("std::")
                return namesake if host_compiler.is_system_header(namesake) else header.name
        return None


class SkippedName(NamedTuple):
    """A use of a name that a skipped header would have declared.

    Attributes:
        name: The name, such as ``std::vector``.
        position: The index of the name's first token.
        header: The skipped header.
    """

    name: str
    position: int
    header: str

    def __str__(self) -> str:
        return f"{self.name}, from <{self.header}>"


def is_host_class(name: str) -> bool:
    """Return whether this name from a host header is known to be a class."""
    return re.fullmatch(_HOST_CLASSES, name) is not None
