"""Reading a source and the user's headers into one run of tokens, in the order in which the compiler meets them.

Only NVRTC knows its own macros and those of libraries. So a branch that may depend on one is read, whether or not it is
taken. Any other branch that seems dead is noted, so that a trap can be set in it.
"""

import itertools
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.errors import InputError
from cudalink.formats import cpp
from cudalink.formats.text import encode
from cudalink.nvcc import conditions, lacking, standard
from cudalink.nvcc.conditions import Truth
from cudalink.options.settings import Settings
from cudalink.skipping.headers import Header, Headers
from cudalink.skipping.macro_graph import MacroGraph
from cudalink.skipping.macros import Macros
from cudalink.skipping.places import File, Place

_OF_THE_COMPILER_OR_A_LIBRARY = rb"_[A-Z_]\w*|(?:CUDA|CUDART|CU|CUB|CCCL|CUTE|CUTLASS|CURAND|NV|THRUST)_\w+|NDEBUG"
_NESTING = {b"{": 1, b"(": 1, b"[": 1, b"}": -1, b")": -1, b"]": -1}
_DEEPEST_INCLUDE = 100
_DEEPEST_CONDITION = 1000
# A header with no guard is read at each include, until that adds up to this many bytes.
_MOST_BYTES_READ_AGAIN = 4 << 20
_BYTES_FOR_A_FILE = 100


class Include(NamedTuple):
    place: Place
    header: Header


class OtherDirective(NamedTuple):
    """A directive such as ``#pragma``, with the index of the token that follows it."""

    place: Place
    directive: cpp.Directive
    next_token: int


class MacroChange(NamedTuple):
    """A ``#define`` or an ``#undef``."""

    name: bytes


class DeadBranch(NamedTuple):
    """It seems dead if its chain's `macros` are not a library's, or because a branch before it was `read_instead`."""

    place: Place
    macros: frozenset[bytes]
    read_instead: Place | None


@dataclass
class Corrections:
    """What NVRTC has shown: whether `branches` are taken, and which `macros` a library may define after all.

    The libcu++ of older releases asks for the system's headers if it sees the system's macros, which then have to go.
    """

    branches: dict[Place, bool] = field(default_factory=dict)
    macros: set[bytes] = field(default_factory=set)
    has_system_macros: bool = True

    def note_taken(self, branch: DeadBranch) -> None:
        self.macros |= branch.macros
        self.branches[branch.place] = True
        if branch.read_instead is not None:
            self.branches.setdefault(branch.read_instead, False)


class Test(NamedTuple):
    """A condition that could not be worked out, with the macros and the headers that it asks about.

    `unknown` are those of the macros that the user has not certainly defined.
    """

    place: Place
    macros: frozenset[bytes]
    unknown: frozenset[bytes]
    headers: tuple[Header, ...]


@dataclass
class Chain:
    """From an ``#if`` to its ``#endif``. `tokens` and `directives` are the indices of the unit's that are in it."""

    place: Place
    tokens: range
    directives: range
    tests: list[Test] = field(default_factory=list)


@dataclass
class Unit:
    """`places` runs beside `tokens`. `conditional` are the indices of those in a branch that may not be taken.

    `directives` lacks those of conditions. `headers` are all that are included, and start with the `pre_includes`.
    """

    macros: MacroGraph
    files: list[File] = field(default_factory=list)
    tokens: list[bytes] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    conditional: set[int] = field(default_factory=set)
    directives: list[Include | MacroChange | OtherDirective] = field(default_factory=list)
    headers: list[Header] = field(default_factory=list)
    pre_includes: list[Header] = field(default_factory=list)
    chains: list[Chain] = field(default_factory=list)
    dead_branches: list[DeadBranch] = field(default_factory=list)

    @property
    def tested_words(self) -> set[bytes]:
        """Those that a condition which could not be worked out leads to."""
        return self.macros.reached_from(word for chain in self.chains for test in chain.tests for word in test.macros)


@dataclass
class _OpenChain:
    """`is_open` says whether a later branch can be taken, and `nesting` is that of the brackets at its start."""

    chain: Chain
    is_open: Truth
    nesting: int
    last_read: Place | None = None
    is_taken: Truth = Truth.FALSE


def macros_of_the_system(settings: Settings, corrections: Corrections) -> list[str]:
    """Those that the options leave alone."""
    if sys.platform != "linux" or not corrections.has_system_macros:
        return []
    given = {macro.partition("=")[0] for field in ("define_macro", "undefine_macro") for macro in settings.texts(field)}
    return [macro for macro in lacking.NAMES_OF_LINUX if macro not in given]


def may_be_foreign(name: bytes) -> bool:
    """Whether the compiler, or a header that is not the user's, may define this macro or ask about it."""
    is_standard = name.decode("latin-1") in standard.homes_of_global_names()
    return is_standard or re.fullmatch(_OF_THE_COMPILER_OR_A_LIBRARY, name) is not None


def read(job: Job, main: File, headers: Headers, corrections: Corrections) -> Unit:
    reader = _Reader(headers, corrections, looks_beside=not job.settings.is_on("no_source_include"))
    for given in (*macros_of_the_system(job.settings, corrections), *job.settings.texts("define_macro")):
        head, equals, body = given.partition("=")
        for name, rest in cpp.definitions(encode(f"#define {head} {body if equals else 1}")):
            reader.macros.define(name, rest)
    for given in job.settings.texts("undefine_macro"):
        reader.macros.define(encode(given), None)
    for path in job.settings.texts("pre_include"):
        reader.unit.pre_includes.append(reader.admit(headers.find(path, beside="")))
        reader.enter(reader.unit.pre_includes[-1])
    reader.read_file(main)
    return reader.unit


class _Reader:
    def __init__(self, headers: Headers, corrections: Corrections, *, looks_beside: bool) -> None:
        self.macros = Macros(self._may_be_foreign)
        self.unit = Unit(self.macros.graph)
        self._headers = headers
        self._corrections = corrections
        self._looks_beside = looks_beside
        self._open_files: list[str] = []
        self._open_chains: list[_OpenChain] = []
        self._readings: Counter[File] = Counter()
        self._guarded: set[File] = set()
        self._macros_of_host_headers: set[str] = set()
        self._bytes_read_again = 0
        self._nesting = 0
        self._branch_numbers = itertools.count()

    def _may_be_foreign(self, name: bytes) -> bool:
        if may_be_foreign(name) or name in self._corrections.macros:
            return True
        return any(re.fullmatch(macros, name.decode("latin-1")) for macros in self._macros_of_host_headers)

    def admit(self, header: Header) -> Header:
        """The header with the file that this include is to get."""
        file = header.file
        if (
            file is not None
            and file not in self._guarded
            and self._readings[file]
            and file.name not in self._open_files
        ):
            self._bytes_read_again += len(file.data) + _BYTES_FOR_A_FILE
            if self._bytes_read_again > _MOST_BYTES_READ_AGAIN:
                raise InputError(f"'{header.name}' is included too often to skip its host code. Give it #pragma once.")
            self._readings[file] += 1
            header = header._replace(file=self._headers.copy_of(file, self._readings[file]))
        if header.row is not None:
            self._macros_of_host_headers.add(header.row.macros)
        self.unit.headers.append(header)
        return header

    def enter(self, header: Header) -> None:
        if header.file is None or self._readings[header.file]:
            return
        if len(self._open_files) > _DEEPEST_INCLUDE:
            raise InputError(f"'{header.name}' is included more than {_DEEPEST_INCLUDE} headers deep. Nest fewer.")
        self.read_file(header.file)

    def read_file(self, file: File) -> None:
        self.unit.files.append(file)
        self._readings[file] += 1
        directives = file.directives
        ends = _ends_of_branches(directives)
        guard = _guard_of(directives, ends)
        if guard and self.macros.is_defined(guard) is not Truth.TRUE:
            self._guarded.add(file)
            del ends[0]
        closers = set(ends.values())
        self._open_files.append(file.name)
        offset = index = 0
        while index < len(directives):
            directive = directives[index]
            self._read_code(file, offset, directive.start)
            offset = directive.end
            following = index + 1
            if index in ends:
                branch = Place(file, directive.end, directives[ends[index]].start)
                if not self._open_branch(directive, branch):
                    offset = branch.end
                    following = ends[index]
            elif index in closers:
                self._close_chain(directive)
            else:
                self._carry_out(directive, file)
            index = following
        self._read_code(file, offset, len(file.data))
        self._open_files.pop()

    def _read_code(self, file: File, start: int, end: int) -> None:
        first_token = len(self.unit.tokens)
        for tokens, first, last, doubts in self.macros.expand(file.data[start:end]):
            place = Place(file, start + first, start + last, doubts)
            for token in tokens:
                self.unit.tokens.append(token)
                self.unit.places.append(place)
                self._nesting += _NESTING.get(token, 0)
        if self.macros.branches:
            self.unit.conditional.update(range(first_token, len(self.unit.tokens)))

    def _open_branch(self, directive: cpp.Directive, branch: Place) -> bool:
        """Returns whether the branch is to be read."""
        place = Place(branch.file, directive.start, directive.end)
        if directive.name.startswith(b"if"):
            if len(self._open_chains) > _DEEPEST_CONDITION:
                raise InputError(f"'{branch.file.name}' has #if more than {_DEEPEST_CONDITION} deep. Nest fewer.")
            chain = Chain(place, range(len(self.unit.tokens), 0), range(len(self.unit.directives), 0))
            self._open_chains.append(_OpenChain(chain, Truth.TRUE, self._nesting))
        opened = self._close_branch()
        # Two branches that each open a bracket cannot both be read.
        if opened.nesting != self._nesting:
            opened.is_open = Truth.FALSE
        condition = conditions.condition_of(directive) or b"1"
        holds = conditions.truth(condition, self.macros.is_defined)
        if opened.is_open and holds is Truth.MAYBE:
            opened.chain.tests.append(self._test(place, condition))
        opened.is_taken = min(opened.is_open, holds)
        if branch in self._corrections.branches:
            opened.is_taken = Truth.MAYBE if self._corrections.branches[branch] else Truth.FALSE
            holds = opened.is_taken
        opened.is_open = min(opened.is_open, holds.negated)
        if opened.is_taken is Truth.MAYBE:
            self.macros.branches += (next(self._branch_numbers),)
        if opened.is_taken:
            opened.last_read = branch
        else:
            tested = frozenset(re.findall(rb"\w+", condition))
            self.unit.dead_branches.append(DeadBranch(branch, tested, opened.last_read))
        return bool(opened.is_taken)

    def _close_branch(self) -> _OpenChain:
        opened = self._open_chains[-1]
        if opened.is_taken is Truth.MAYBE:
            self.macros.branches = self.macros.branches[:-1]
        return opened

    def _test(self, place: Place, condition: bytes) -> Test:
        words = re.findall(rb"[A-Za-z_]\w*", condition)
        probed = re.findall(rb'__has_include\s*\(\s*([<"])([^<>"]+)', condition)
        headers = tuple(self._find(place.file, bracket, name) for bracket, name in probed)
        unknown = frozenset(word for word in words if self.macros.is_defined(word) is Truth.MAYBE)
        return Test(place, frozenset(words), unknown, headers)

    def _close_chain(self, endif: cpp.Directive) -> None:
        chain = self._close_branch().chain
        self._open_chains.pop()
        chain.place = chain.place._replace(end=endif.end)
        chain.tokens = range(chain.tokens.start, len(self.unit.tokens))
        chain.directives = range(chain.directives.start, len(self.unit.directives))
        self.unit.chains.append(chain)

    def _carry_out(self, directive: cpp.Directive, file: File) -> None:
        if directive.name == b"include":
            self._include(directive, file)
        elif directive.name == b"undef":
            self.unit.directives.append(MacroChange(directive.operand))
            self.macros.define(directive.operand, None)
        elif directive.name == b"pragma" and directive.operand == b"once":
            self._guarded.add(file)
        elif directive.name not in (b"define", b"error", b"warning", b"ifndef", b"if", b"endif"):
            self._note(directive, file)
        for name, rest in cpp.definitions_among([directive]):
            self.unit.directives.append(MacroChange(name))
            self.macros.define(name, rest)

    def _note(self, directive: cpp.Directive, file: File) -> None:
        self.unit.directives.append(
            OtherDirective(Place(file, directive.start, directive.end), directive, len(self.unit.tokens))
        )

    def _include(self, directive: cpp.Directive, file: File) -> None:
        operand = directive.operand
        if not operand.startswith((b"<", b'"')):
            expansions = list(self.macros.expand(operand))
            if not any(expansion.doubts for expansion in expansions):
                operand = b"".join(token for expansion in expansions for token in expansion.tokens)
        spelled = re.match(rb'([<"])([^<>"]+)[>"]', operand)
        if spelled is None:
            self._note(directive, file)
            return
        header = self.admit(self._find(file, spelled[1], spelled[2]))
        place = Place(file, directive.start, directive.end)
        self.unit.directives.append(Include(place, header))
        self.enter(header)

    def _find(self, includer: File, bracket: bytes, name: bytes) -> Header:
        beside = os.path.dirname(includer.name) if bracket == b'"' and self._looks_beside else None
        return self._headers.find(name.decode("utf-8", "surrogateescape"), beside)


def _ends_of_branches(directives: list[cpp.Directive]) -> dict[int, int]:
    """The index of the directive that ends each branch, by that of the one that starts it.

    A chain that is not closed is left out, for NVRTC to report.
    """
    ends: dict[int, int] = {}
    chains: list[list[int]] = []
    for index, directive in enumerate(directives):
        if directive.name in (b"if", b"ifdef", b"ifndef"):
            chains.append([index])
        elif directive.name in (b"elif", b"elifdef", b"elifndef", b"else") and chains:
            chains[-1].append(index)
        elif directive.name == b"endif" and chains:
            ends.update(itertools.pairwise([*chains.pop(), index]))
    return ends


def _guard_of(directives: list[cpp.Directive], ends: Mapping[int, int]) -> bytes | None:
    """The macro that the first directive asks for and the second defines, if the last one closes the first."""
    if len(directives) < 3 or ends.get(0) != len(directives) - 1 or directives[1].name != b"define":
        return None
    tested = re.fullmatch(rb"!\s*defined[\s(]+(\w+)[\s)]*", conditions.condition_of(directives[0]))
    name, *value = directives[1].operand.split() or [b""]
    # With a value and no other directive, it is more likely a default.
    is_guard = not value or (value == [b"1"] and len(directives) > 3)
    return name if tested and tested[1] == name and is_guard else None
