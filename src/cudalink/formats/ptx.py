"""A reader for PTX, the assembly language that a compiler writes and that a linker or the driver turns into a cubin.

`Ptx` reads what a link asks about: the version, the architecture, the symbols and the prototypes of functions.
`PtxReferences` also looks into the functions, to find the names that each function uses. Both build on `_statements`,
which splits the text, and on `_SymbolTable`, which reads the declarations. Neither is a full parser.

PTX can be very large, and damaged or hand-written. So the text is read in place, without a list of tokens, and every
pattern is written to take linear time whatever the input.
"""

from __future__ import annotations

import functools
import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.arch import Arch, Release
from cudalink.formats.image import Damaged, Image, PassedValue, Prototype, Symbols, VariableStorage, reachable
from cudalink.formats.text import release_in

_COMMENT = rb"//[^\r\n]*+|(?s:/\*.*?(?:\*/|\Z))"
# The patterns call a string or a comment "noise": it may contain anything, so a search has to step over it.
_STRING_OR_COMMENT = rb'"[^"\n]*+"?|' + _COMMENT
_NOT_ASCII = rb"[\x80-\xff]"
# A repeated group takes memory for each round, so the next two match a bounded stretch, and `_skip` repeats them.
_SPACE_OR_COMMENTS = re.compile(rb"(?:\s++|%s){1,256}" % _COMMENT)
_UP_TO_BRACE = re.compile(rb'(?:[^{}"/]++|%s|/){1,256}' % _STRING_OR_COMMENT)
_PIECE = re.compile(rb'(?P<noise>%s)|(?P<mark>[{};])|[^{};"/]++|/' % _STRING_OR_COMMENT)

_VERSION = re.compile(rb"\.version\s++(\d{1,4})\.(\d{1,4})")
_TARGET = re.compile(rb"\.target\s++(?:sm|compute)_(\d{2,4})([af]?)\b")
# The banner is the comment before .version, in which the compiler gives its release.
_BANNER_SIZE = 4096

# The parts of a declaration. A function's heading is its results, its name and its parameters.
_NAME = rb"[A-Za-z_$%][\w$]*+"
_PARENTHESES = rb"\([^()]*+(?:\([^()]*+\)[^()]*+){0,8}\)"
_KEYWORD = re.compile(rb"\.(entry|func|global|const|shared|alias|section)\b")
_LINKAGE = re.compile(rb"\.(visible|weak|common|extern)\b")
_FUNCTION_NAME = re.compile(rb"(?:\s++|\.attribute|%s){0,16}(%s)" % (_PARENTHESES, _NAME))
_QUALIFIERS = re.compile(rb"(?:\s++|\.align\s*+\w++|\.\w++|%s){0,32}" % _PARENTHESES)
_DECLARATOR = re.compile(rb"\s*+(?P<name>%s)\s*+(?:<(?P<count>\d{1,2})>)?(?P<shape>[^=,]*+)[^,]*+,?" % _NAME)
_ELEMENT_TYPE = re.compile(rb"\.(?:[bsuf]|bf)(\d{1,3})(x2)?\b")
_VECTOR_LENGTH = re.compile(rb"\.v(\d)\b")
_PLAIN_BOUNDS = re.compile(rb"\s*+(?:\[\s*+[1-9]\d{0,18}\s*+\]\s*+){0,8}")
_DIGITS = re.compile(rb"\d+")
_HEADING = re.compile(rb"\s*+(?:\((?P<results>[^()]*+)\)\s*+)?%s\s*+(?:\((?P<parameters>[^()]*+)\)|(?!\())" % _NAME)
_SCALAR = re.compile(rb"\s*+\.(?:param|reg)\s*+\.(?P<type>[bsuf])(?P<bits>32|64)\s++%s\s*+" % _NAME)
_STRUCT = re.compile(rb"\s*+\.param\s*+(?:\.align\s*+\d++\s*+)?\.b8\s++%s\s*+\[(?P<size>[1-9]\d{0,8})\]\s*+" % _NAME)
_CALL = rb"\bcall(?:\.uni)?\s*+(?:\([^()]*+\)\s*+,\s*+)?(%s)" % _NAME
# An operand's name follows punctuation or "call", and an opcode does not. Registers with a % are left out, for speed.
_PLAIN_NAME = rb"[A-Za-z_$][\w$]*+"
_SCOPE_OR_OPERAND = (
    rb"(?P<open>\{)(?:\s*+(?P<first>%s)(?=\s*+[,}]))?|(?P<close>\})"
    rb"|\.(?<![\w:]\.)(?:reg|param|local|shared)\b(?P<locals>[^;{}()]*+)"
    rb"|(?:[,\[(=]|call(?:\.uni)?\s)\s*+(?P<operand>%s)|%s"
) % (_PLAIN_NAME, _PLAIN_NAME, _STRING_OR_COMMENT)
_FUSIBLE_MULTIPLY = rb"\bmul(?:\.ftz|\.sat){0,2}\.b?f\d\d"

# ISA x.y came with CUDA (x + 4).y, except for these.
_IRREGULAR_ISA = {(8, 6): (12, 7), (8, 7): (12, 8), (8, 8): (12, 9)}


class Ptx(Image):
    """A PTX text. Its version and its architecture are read at once, and its symbols on first use."""

    kind = "ptx"

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._isa: tuple[int, int] | None = None
        self._banner = b""
        if version := _match_version(text):
            self._isa = (int(version[1]), int(version[2]))
            self._banner = text[: min(version.start(), _BANNER_SIZE)]
            if target := _TARGET.match(text, _skip(_SPACE_OR_COMMENTS, text, version.end())):
                self.arch = Arch(int(target[1]), target[2].decode())

    @property
    def relocatable(self) -> bool:
        return True

    @property
    def toolkit(self) -> Release | None:
        return release_in(self._banner)

    @property
    def needs(self) -> Release | None:
        if self._isa is None:
            return None
        return release_of_isa(self._isa) or self.toolkit

    def text(self) -> bytes:
        return self._text

    @functools.cached_property
    def _table(self) -> _SymbolTable:
        table = _SymbolTable()
        for statement in _statements(self._text):
            table.read(statement.outline)
        return table

    @functools.cached_property
    def symbols(self) -> Symbols | None:
        if self._isa is None:
            return None
        return self._table.symbols()

    def prototype(self, name: str) -> Prototype | None:
        heading = _HEADING.match(self._table.headings.get(name, b""))
        if heading is None:
            return None
        results = _read_values(heading["results"])
        parameters = _read_values(heading["parameters"])
        if results is None or parameters is None:
            return None
        return Prototype(results, parameters)


def is_ptx(text: bytes) -> bool:
    """Return whether the text starts as PTX does, with a .version directive."""
    return _match_version(text) is not None


def to_ascii(text: bytes) -> bytes:
    """Return the PTX with the non-ASCII bytes blanked in its comments and escaped in its strings.

    Some assemblers refuse such bytes anywhere.
    """
    if text.isascii():
        return text
    fixed = io.BytesIO()
    view = memoryview(text)
    copied = 0
    for match in re.finditer(_STRING_OR_COMMENT, text):
        noise = match[0]
        if noise.isascii():
            continue
        fixed.write(view[copied : match.start()])
        if noise.startswith(b'"'):
            fixed.write(re.sub(_NOT_ASCII, lambda byte: b"\\%o" % ord(byte[0]), noise))
        else:
            fixed.write(noise.translate(bytes(range(128)) + b" " * 128))
        copied = match.end()
    fixed.write(view[copied:])
    return fixed.getvalue()


def release_of_isa(isa: tuple[int, int]) -> Release | None:
    """Return the CUDA release that introduced a version of PTX, such as (12, 9) for (8, 8), or else None."""
    major, minor = isa
    if not 7 <= major <= 9:
        return None
    return _IRREGULAR_ISA.get(isa, (major + 4, minor))


def is_debug(text: bytes) -> bool:
    """Return whether the PTX was compiled for debugging, which its .target directive says."""
    return re.search(rb"(?m)^\.target[\w \t,]{0,64}\bdebug\b", text) is not None


def could_be_fused(text: bytes) -> bool:
    """Detect a multiplication with no rounding mode, which the assembler may fuse with an addition."""
    return re.search(_FUSIBLE_MULTIPLY, text) is not None


def calls(text: bytes, name: str) -> bool:
    """Return whether some instruction calls this function by its name."""
    wanted = name.encode()
    return any(match[1] == wanted for match in re.finditer(_STRING_OR_COMMENT + b"|" + _CALL, text))


class PtxUsers(NamedTuple):
    """The parts of a PTX text that use something.

    Attributes:
        kernels: The names of the kernels that use it.
        others: The names of the functions, and of the tables of functions, that use it.
    """

    kernels: set[str]
    others: set[str]


def users_of_dynamic_shared_memory(text: bytes) -> PtxUsers:
    """Return the kernels, functions and tables of functions that use dynamic shared memory.

    They use that memory if they name one of its arrays, or if they name a function or a table that uses it.
    """
    references = PtxReferences(text)
    users_of: dict[str, list[str]] = defaultdict(list)
    for user, names in references.names_used_by.items():
        # A kernel that launches another kernel does not share that kernel's memory.
        for name in names - references.kernels:
            users_of[name].append(user)
    users = reachable(references.dynamic_shared, users_of.__getitem__) - references.dynamic_shared
    return PtxUsers(users & references.kernels, users - references.kernels)


class PtxReferences:
    """The functions and variables of a PTX text, and the names that each of them uses.

    Attributes:
        names_used_by: The names in each function's body and in each variable's initialiser. A name that a local
            declaration hides is left out, and so are the words in comments.
        kernels: The names of the kernels.
        variables: The names of the variables, except for dynamic shared memory.
        dynamic_shared: The names of the arrays of dynamic shared memory.
    """

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._with_bodies: dict[str, _PtxStatement] = {}
        self.names_used_by: dict[str, set[str]] = {}
        table = _SymbolTable()
        for statement in _statements(text):
            # A compiler declares one name in each statement. If there are more, the first gets all the references.
            for name in table.read(statement.outline)[:1]:
                self.names_used_by.setdefault(name, set()).update(_outer_names_in(text, statement))
                if statement.outline.endswith(b"{"):
                    self._with_bodies[name] = statement
        self.kernels = table.kernels
        self.variables = table.variable_names
        self.dynamic_shared = table.dynamic_shared

    def body_of(self, function: str) -> str:
        """Return the body of a function without comments and strings, or "" if the PTX has no such body."""
        statement = self._with_bodies.get(function)
        if statement is None:
            return ""
        plain = re.sub(_STRING_OR_COMMENT, b" ", self._text[statement.start : statement.end])
        return plain.partition(b"{")[2].decode("utf-8", "replace")


def _outer_names_in(text: bytes, statement: _PtxStatement) -> set[str]:
    """Return the names that a statement uses and does not declare.

    Scopes matter here. Inline assembly often declares a register such as "temp", which hides a variable of that name.
    """
    names = set()
    scopes: list[list[bytes]] = [[]]
    hidden: Counter[bytes] = Counter()
    for match in re.compile(_SCOPE_OR_OPERAND).finditer(text, statement.start, statement.end):
        name = match["operand"] or match["first"]
        if name and not hidden[name]:
            names.add(name)
        if match["open"]:
            scopes.append([])
        elif match["close"] and len(scopes) > 1:
            hidden.subtract(scopes.pop())
        elif match["locals"]:
            declared = re.findall(rb"(?<![\w$.%%])%s" % _PLAIN_NAME, match["locals"])
            scopes[-1] += declared
            hidden.update(declared)
    return {name.decode() for name in names}


class _PtxStatement(NamedTuple):
    """A statement outside functions: a declaration, or a whole function with its body.

    Attributes:
        outline: The statement without comments, strings or anything in braces. It ends in "{" if there is a body.
        start: The offset in the text at which the statement starts.
        end: The offset after the statement.
    """

    outline: bytearray
    start: int
    end: int


def _statements(text: bytes) -> Iterator[_PtxStatement]:
    """Yield the statements outside functions. A directive that needs no semicolon stays with the next statement."""
    view = memoryview(text)
    statement = bytearray()
    has_initialiser = False
    ends_in_pragma = False
    at = statement_start = 0
    while piece := _PIECE.match(text, at):
        start, at = piece.span()
        mark = piece["mark"]
        if mark is None and piece.lastgroup == "noise":
            statement += b" "
        elif mark is None:
            statement += view[start:at]
            has_initialiser = has_initialiser or text.find(b"=", start, at) >= 0
            ends_in_pragma = ends_in_pragma or text.find(b".pragma", start, at) >= 0
        elif mark == b";" and ends_in_pragma:
            # A pragma may stand between a kernel's parameters and its body.
            ends_in_pragma = False
        elif mark == b"{" and has_initialiser:
            at = _end_of_block(text, at)
        else:
            if mark == b"{":
                at = _end_of_block(text, at)
                statement += mark
            yield _PtxStatement(statement, statement_start, at)
            statement_start = at
            statement = bytearray()
            has_initialiser = False


def _end_of_block(text: bytes, at: int) -> int:
    """Return the offset after the closing brace of a block. `at` is the offset after its opening brace."""
    depth = 1
    while depth:
        at = _skip(_UP_TO_BRACE, text, at)
        if at == len(text):
            raise Damaged("is truncated: a '{' is never closed")
        depth += 1 if text.startswith(b"{", at) else -1
        at += 1
    return at


class _SymbolTable:
    """Collects what the statements of a PTX text declare.

    Attributes:
        kernels: The names of the kernels that are defined.
        variable_names: The names of the variables, except for dynamic shared memory.
        dynamic_shared: The names of the arrays of dynamic shared memory.
        headings: What follows ".func" in the declaration of each device function.
    """

    def __init__(self) -> None:
        self.kernels: set[str] = set()
        self.variable_names: set[str] = set()
        self.dynamic_shared: set[str] = set()
        # The linkage of each name that is defined, and of each name that is only declared, such as b"visible".
        self._defined: dict[str, bytes] = {}
        self._declared: dict[str, bytes] = {}
        self._variables: dict[str, VariableStorage] = {}
        self.headings: dict[str, bytes] = {}

    def read(self, statement: bytearray) -> list[str]:
        """Add what the statement declares to the table, and return those names."""
        keyword = _KEYWORD.search(statement)
        if keyword is None:
            return []
        found = _LINKAGE.search(statement, 0, keyword.start())
        linkage = bytes(found[1]) if found else b""
        word = keyword[1].decode()
        if word in ("global", "const", "shared"):
            return self._read_variables(statement, keyword.end(), word, linkage)
        match = _FUNCTION_NAME.match(statement, keyword.end())
        if word == "section" or match is None:
            return []
        name = match[1].decode()
        self._note_function(name, word, linkage, has_body=statement.endswith(b"{"))
        if word == "func":
            self.headings[name] = bytes(statement[keyword.end() :])
        return [name]

    def _note_function(self, name: str, word: str, linkage: bytes, *, has_body: bool) -> None:
        if word == "alias":
            self._defined[name] = self._declared.get(name, b"")
        elif has_body:
            self._defined[name] = linkage
            if word == "entry":
                self.kernels.add(name)
        else:
            self._declared[name] = linkage

    def _read_variables(self, statement: bytearray, at: int, space: str, linkage: bytes) -> list[str]:
        """Add the variables that are declared from the offset `at` of the statement, and return their names."""
        qualifiers = _QUALIFIERS.match(statement, at)
        if qualifiers is None:
            return []
        declared = []
        element_size = _element_size(qualifiers[0])
        at = qualifiers.end()
        while declarator := _DECLARATOR.match(statement, at):
            at = declarator.end()
            stem = declarator["name"].decode()
            names = [stem]
            # "x<3>" declares x0, x1 and x2.
            if declarator["count"]:
                names = [f"{stem}{number}" for number in range(int(declarator["count"]))]
            # Dynamic shared memory is an extern array with no size, and no input is expected to define it.
            if space == "shared" and linkage == b"extern":
                if re.match(rb"\s*+\[\s*+\]", declarator["shape"]):
                    self.dynamic_shared.update(names)
                continue
            declared += names
            self.variable_names.update(names)
            for name in names:
                if linkage == b"extern":
                    self._declared[name] = linkage
                else:
                    self._defined[name] = linkage
                if linkage:
                    self._variables[name] = VariableStorage(space, element_size * _element_count(declarator["shape"]))
        return declared

    def symbols(self) -> Symbols:
        strong = frozenset(name for name, linkage in self._defined.items() if linkage == b"visible")
        weak = frozenset(name for name, linkage in self._defined.items() if linkage in (b"weak", b"common"))
        external = frozenset(name for name, linkage in self._declared.items() if linkage == b"extern")
        return Symbols(frozenset(self.kernels), strong, weak, external.difference(self._defined), self._variables)


def _element_size(qualifiers: bytes) -> int:
    """Return the bytes of one element, given a variable's qualifiers such as ".v4 .f32", or 0 for an opaque type."""
    scalar = _ELEMENT_TYPE.search(qualifiers)
    if scalar is None:
        return 0
    size = int(scalar[1]) // 8
    if scalar[2]:
        size *= 2
    if vector := _VECTOR_LENGTH.search(qualifiers):
        size *= int(vector[1])
    return size


def _element_count(shape: bytes) -> int:
    """Return the product of an array's bounds, or 0 if a bound is left out or is not a plain decimal number."""
    if not _PLAIN_BOUNDS.fullmatch(shape):
        return 0
    return math.prod(map(int, _DIGITS.findall(shape)))


def _read_values(listed: bytes | None) -> tuple[PassedValue, ...] | None:
    """Parse parameters or results. Return None unless each is a scalar or a struct, as compilers write them."""
    if not listed or listed.isspace():
        return ()
    values = []
    for declaration in listed.split(b","):
        if scalar := _SCALAR.fullmatch(declaration):
            form = "float" if scalar["type"] == b"f" else "scalar"
            values.append(PassedValue(form, int(scalar["bits"]) // 8))
        elif struct := _STRUCT.fullmatch(declaration):
            values.append(PassedValue("struct", int(struct["size"])))
        else:
            return None
    return tuple(values)


def _match_version(text: bytes) -> re.Match[bytes] | None:
    """Match the .version directive, which is the first thing in PTX apart from comments."""
    return _VERSION.match(text, _skip(_SPACE_OR_COMMENTS, text, 0))


def _skip(pattern: re.Pattern[bytes], text: bytes, at: int) -> int:
    """Return the offset after all the matches of the pattern that follow each other from the offset `at`."""
    while match := pattern.match(text, at):
        at = match.end()
    return at
