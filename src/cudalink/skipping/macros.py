"""The user's macros, and their expansion.

The expansions show where declarations start and end, and what they name. NVRTC still does the real preprocessing, so a
macro whose definition depends on a condition that only NVRTC can work out is a *doubt*, and no error.
"""

import functools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudalink.formats import cpp
from cudalink.nvcc.conditions import Truth
from cudalink.nvcc.lacking import ALWAYS_DEFINED
from cudalink.skipping.macro_graph import MacroGraph

# Headers define these as nothing for host compilers, which must not hide the device code.
KERNEL_MARKS = frozenset((b"__global__", b"__tile_global__"))
DEVICE_MARKS = KERNEL_MARKS | {b"__device__", b"__constant__", b"__managed__", b"__shared__", b"__tile__"}
_NEVER_EXPANDED = DEVICE_MARKS | {b"__host__"}
_OPERATORS = frozenset(b":: -> ->* .* .. ... ++ -- << >> <<< >>> <= >= <=> == != && || <<= >>=".split())
_OPERATORS |= {symbol + b"=" for symbol in b"+ - * / % & | ^".split()}
_STRUCTURE = frozenset(b"{ } ;".split())
_DEEPEST = 50
# Expansion can grow exponentially. Past this many tokens, and so many more for each one read, macros stay as they are.
_FIRST_ALLOWANCE = 200_000
_ALLOWANCE_PER_TOKEN = 10

Branches = tuple[int, ...]
"""The open branches that may or may not be taken, outermost first."""


class Lexeme(NamedTuple):
    """A token, with operators such as ``::`` in one piece. `hidden` are the macros that it came out of."""

    text: bytes
    start: int
    end: int
    hidden: frozenset[bytes] = frozenset()


class Expansion(NamedTuple):
    """What the text from `start` to `end` stands for. The macros in `doubts` may make it something else."""

    tokens: list[bytes]
    start: int
    end: int
    doubts: frozenset[bytes] = frozenset()


def lexemes_of(text: bytes) -> list[Lexeme]:
    lexemes: list[Lexeme] = []
    previous_kind = ""
    for token in cpp.tokens(text):
        if token.kind == "newline":
            continue
        touches = bool(lexemes) and lexemes[-1].end == token.start
        has_suffix = previous_kind == "literal" and token.text.startswith(b"_")
        if touches and (has_suffix or lexemes[-1].text + token.text in _OPERATORS):
            lexemes[-1] = Lexeme(lexemes[-1].text + token.text, lexemes[-1].start, token.end)
        else:
            lexemes.append(Lexeme(token.text, token.start, token.end))
        previous_kind = token.kind
    return lexemes


class _Macro:
    """One ``#define``. `rest` is what follows the name, and is None for an ``#undef``."""

    def __init__(self, rest: bytes | None, branches: Branches) -> None:
        self.rest = rest
        self.branches = branches
        self._head = re.match(rb"\(([^)]*)\)", rest or b"")

    @functools.cached_property
    def parameters(self) -> list[bytes] | None:
        if self._head is None:
            return None
        names = [name.strip() for name in self._head[1].split(b",")]
        return [name.removesuffix(b"...").strip() or b"__VA_ARGS__" for name in names if name]

    @property
    def is_variadic(self) -> bool:
        return self._head is not None and b"..." in self._head[1]

    @functools.cached_property
    def body(self) -> list[Lexeme]:
        return lexemes_of((self.rest or b"")[self._head.end() if self._head else 0 :])


class Macros:
    """`may_be_foreign` tells the names that the compiler or a library's header may define."""

    def __init__(self, may_be_foreign: Callable[[bytes], bool]) -> None:
        self.branches: Branches = ()
        self.graph = MacroGraph()
        self._may_be_foreign = may_be_foreign
        self._candidates: dict[bytes, list[_Macro]] = {}
        self._allowance = _FIRST_ALLOWANCE
        self._doubts: set[bytes] = set()

    def define(self, name: bytes, rest: bytes | None) -> None:
        """None undefines the macro. Either replaces the definitions of the present branch, and of those in it."""
        if name in _NEVER_EXPANDED:
            return
        candidates = self._candidates.setdefault(name, [])
        while candidates and candidates[-1].branches[: len(self.branches)] == self.branches:
            candidates.pop()
        candidates.append(_Macro(rest, self.branches))
        if rest is not None:
            self.graph.add(name, re.findall(rb"[A-Za-z_]\w*", rest))

    def is_defined(self, name: bytes) -> Truth:
        if name in ALWAYS_DEFINED:
            return Truth.TRUE
        if name not in self._candidates:
            return Truth.MAYBE if self._may_be_foreign(name) else Truth.FALSE
        if not self._is_certain(name):
            return Truth.MAYBE
        return Truth.FALSE if self._candidates[name][-1].rest is None else Truth.TRUE

    def _is_certain(self, name: bytes) -> bool:
        branches = self._candidates[name][-1].branches
        return self.branches[: len(branches)] == branches

    def expand(self, text: bytes) -> Iterator[Expansion]:
        """Each token of the text, and each use of a macro with its arguments."""
        lexemes = lexemes_of(text)
        self._allowance += _ALLOWANCE_PER_TOKEN * len(lexemes)
        pending = lexemes[::-1]
        while pending:
            first = pending[-1]
            if first.text not in self._candidates:
                pending.pop()
                yield Expansion([first.text], first.start, first.end)
                continue
            self._doubts = set()
            tokens = [lexeme.text for lexeme in self._expand_first(pending, depth=0)]
            last = lexemes[len(lexemes) - len(pending) - 1]
            yield Expansion(tokens, first.start, last.end, frozenset(self._doubts))

    def _expand_all(self, lexemes: list[Lexeme], depth: int) -> list[Lexeme]:
        pending = lexemes[::-1]
        done: list[Lexeme] = []
        while pending:
            done += self._expand_first(pending, depth)
        return done

    def _expand_first(self, pending: list[Lexeme], depth: int) -> list[Lexeme]:
        """Take the next lexeme off the stack, with all that its expansion needs as arguments."""
        done = []
        untouched = len(pending) - 1
        while len(pending) > untouched:
            lexeme = pending.pop()
            replacement = self._replacement(lexeme, pending, depth) if lexeme.text in self._candidates else None
            untouched = min(untouched, len(pending))
            if replacement is None:
                done.append(lexeme)
            else:
                pending += reversed(replacement)
        return done

    def _replacement(self, name: Lexeme, pending: list[Lexeme], depth: int) -> list[Lexeme] | None:
        # If this name were written into the text, NVRTC would expand it where this does not.
        if name.text in name.hidden or self._allowance < 0 or depth + len(name.hidden) > _DEEPEST:
            self._doubts.add(name.text)
            return None
        macro = self._choose(name.text)
        if macro is None:
            return None
        arguments: dict[bytes, list[Lexeme]] | None = {}
        if macro.parameters is not None:
            arguments = self._take_arguments(macro, pending)
        if arguments is None:
            return None
        if not self._is_certain(name.text):
            self._doubts.add(name.text)
        hidden = name.hidden | {name.text}
        substituted = self._substitute(macro, arguments, depth)
        self._allowance -= len(substituted) + 1
        return [Lexeme(text, start, end, hidden | earlier) for text, start, end, earlier in substituted]

    def _choose(self, name: bytes) -> _Macro | None:
        """A macro that is in doubt is expanded only if the declarations cannot be told apart without that."""
        candidates = self._candidates[name]
        if self._is_certain(name):
            return None if candidates[-1].rest is None else candidates[-1]
        self._allowance -= len(candidates)
        fullest = max(candidates, key=lambda macro: len(macro.rest or b""))
        is_needed = fullest.parameters is not None or any(lexeme.text in _STRUCTURE for lexeme in fullest.body)
        return fullest if is_needed else None

    def _take_arguments(self, macro: _Macro, pending: list[Lexeme]) -> dict[bytes, list[Lexeme]] | None:
        """The stack is left as it was unless it starts with a whole list of arguments."""
        parameters = macro.parameters or []
        if not pending or pending[-1].text != b"(":
            return None
        arguments: list[list[Lexeme]] = [[]]
        depth = 1
        for index in range(len(pending) - 2, -1, -1):
            self._allowance -= 1
            lexeme = pending[index]
            depth += (lexeme.text == b"(") - (lexeme.text == b")")
            if depth == 0:
                del pending[index:]
                arguments += [[] for _ in parameters[len(arguments) :]]
                return dict(zip(parameters, arguments, strict=False))
            takes_the_rest = macro.is_variadic and len(arguments) == len(parameters)
            if lexeme.text == b"," and depth == 1 and not takes_the_rest:
                arguments.append([])
            else:
                arguments[-1].append(lexeme)
        return None

    def _substitute(self, macro: _Macro, arguments: dict[bytes, list[Lexeme]], depth: int) -> list[Lexeme]:
        expanded: dict[bytes, list[Lexeme]] = {}
        body = _without_unused_options(macro.body, has_more=bool(arguments.get(b"__VA_ARGS__")))
        texts = [b"", *(lexeme.text for lexeme in body), b""]
        result: list[Lexeme] = []
        left: list[Lexeme] = []
        for before, lexeme, after in zip(texts, body, texts[2:], strict=False):
            if lexeme.text == b"##" or (lexeme.text == b"#" and after in arguments):
                continue
            if lexeme.text not in arguments:
                operand = [lexeme]
            elif before == b"#":
                operand = [lexeme._replace(text=_as_string(self._spelled(arguments[lexeme.text])))]
            elif b"##" in (before, after):
                operand = self._spelled(arguments[lexeme.text])
            else:
                if lexeme.text not in expanded:
                    expanded[lexeme.text] = self._expand_all(arguments[lexeme.text], depth + 1)
                operand = expanded[lexeme.text]
            if before == b"##" and left:
                operand = _pasted(result.pop(), operand)
            result += operand
            left = operand
            if len(result) > self._allowance:
                self._doubts.update(texts)
                break
        return result

    def _spelled(self, argument: list[Lexeme]) -> list[Lexeme]:
        """An argument whose spelling matters. NVRTC may have expanded macros in it that are not known here."""
        for lexeme in argument:
            if lexeme.text in ALWAYS_DEFINED or self.is_defined(lexeme.text) is Truth.MAYBE:
                self._doubts.add(lexeme.text)
        return argument


def _without_unused_options(body: list[Lexeme], *, has_more: bool) -> list[Lexeme]:
    """Carry out each ``__VA_OPT__``."""
    kept = []
    depth = 0
    is_in_option = False
    for lexeme in body:
        if lexeme.text == b"__VA_OPT__":
            is_in_option = True
        elif not is_in_option:
            kept.append(lexeme)
        else:
            was_inside = depth > 0
            depth += (lexeme.text == b"(") - (lexeme.text == b")")
            is_in_option = depth > 0
            if has_more and was_inside and is_in_option:
                kept.append(lexeme)
    return kept


def _pasted(left: Lexeme, right: list[Lexeme]) -> list[Lexeme]:
    # After a comma, ## is GNU's way to drop that comma when there are no more arguments.
    if left.text == b",":
        return [left, *right] if right else []
    if not right:
        return [left]
    return [Lexeme(left.text + right[0].text, left.start, right[0].end), *right[1:]]


def _as_string(argument: list[Lexeme]) -> bytes:
    pieces = []
    for previous, lexeme in zip([None, *argument], argument, strict=False):
        if previous is not None and previous.end != lexeme.start:
            pieces.append(b" ")
        pieces.append(lexeme.text.replace(b"\\", b"\\\\").replace(b'"', b'\\"'))
    return b'"%s"' % b"".join(pieces)
