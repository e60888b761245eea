"""What NVRTC's list of headers leaves out: ``__has_include``, and macros that tell the time.

Lexing megabytes of headers would be slow. So each search starts with a hint: a pattern for the spliced text that may
match in vain, but never fails where the lexer would find something.
"""

import functools
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cudalink.cpp import lexer

_OPERATORS = frozenset((b"__has_include", b"__has_include_next"))
_UNTRACEABLE = frozenset((b"__TIME__", b"__DATE__", b"__TIMESTAMP__", b"__has_embed"))
_FIRST_PIECES = {name[:length] for name in _OPERATORS | _UNTRACEABLE for length in range(4, len(name))} - _OPERATORS
_PIECES = _FIRST_PIECES | {b"_include", b"has_include", b"_has_include"}
_TAKE_A_MACRO_NAME = (b"define", b"undef", b"ifdef", b"ifndef", b"elifdef", b"elifndef")
_TRIGRAPHS = (b"??/", b"??=", b"??'")
# Each macro that probes costs a pass over every text.
_MOST_PROBES = 100

_UNTRACEABLE_HINT = rb"__(?:TIME|DATE|has_embed)"
_PIECE_HINT = rb"_(?:_TI|_DA|_has?_?\b|_has_[ie]|include\b)"
_INDENTED_NAME_HINT = rb'include(?:_next)?\s*+(?:" |/\*)'
# Each attempt ends at the next "if", which keeps the search linear.
_HEADER_NAME_HINT = rb'if\b(?<!endif)(?:(?!if\b(?<!endif)).)*?(?:"|/\*|[(,]\s*+<(?![,=]))'


@dataclass
class Findings:
    """The names probed for, in angle brackets and in quotes, and the macros that probe."""

    angled: set[bytes] = field(default_factory=set)
    quoted: set[bytes] = field(default_factory=set)
    probes: set[bytes] = field(default_factory=set)
    why_uncacheable: str | None = None


class _Passage(NamedTuple):
    """A directive's name and operand, or the code between two directives, which has no name."""

    directive: bytes
    text: bytes


class _Macro(NamedTuple):
    """`parameters` is None for a macro that is not like a function."""

    name: bytes
    parameters: frozenset[bytes] | None


class _File:
    def __init__(self, name: str, text: bytes) -> None:
        self.name = name
        self.text = text
        self.spliced = lexer.spliced(text)

    @functools.cached_property
    def _passages(self) -> list[_Passage]:
        passages = []
        offset = 0
        for directive in lexer.directives(self.text):
            passages.append(_Passage(b"", self.text[offset : directive.start]))
            passages.append(_Passage(directive.name, directive.operand))
            offset = directive.end
        passages.append(_Passage(b"", self.text[offset:]))
        return passages

    def passages(self, hint: bytes) -> Iterator[_Passage]:
        search = re.compile(hint).search
        if search(self.spliced):
            yield from (passage for passage in self._passages if search(lexer.spliced(b" ".join(passage))))

    def first_of(self, words: Container[bytes], hint: bytes) -> bytes | None:
        tokens = (token for passage in self.passages(hint) for token in lexer.tokens(passage.text))
        return next((token.text for token in tokens if token.text in words), None)


def scan(texts: dict[str, bytes], probes: frozenset[bytes], toolkit: Container[str] = ()) -> Findings:
    """`probes` are the macros that are already known to stand for ``__has_include``.

    The texts named in `toolkit` are NVIDIA's, and are spared the searches for tricks.
    """
    files = [_File(name, text) for name, text in texts.items()]
    findings = Findings(probes=set(_OPERATORS | probes))
    _follow_probes(files, findings)
    words_probed = {word for name in findings.angled for word in re.findall(rb"\w+", name)}
    for file in files:
        reason = _untraceable_in(file)
        if reason is None and file.name not in toolkit:
            reason = _trick_in(file, findings.probes, words_probed)
        if reason is not None:
            findings.why_uncacheable = f"'{file.name}' {reason}"
            break
    findings.probes -= _OPERATORS
    return findings


def _follow_probes(files: list[_File], findings: Findings) -> None:
    """Note what ``__has_include`` looks for, and then what each macro that stands for it does."""
    followed: set[bytes] = set()
    while pending := findings.probes - followed:
        if len(findings.probes) > _MOST_PROBES:
            findings.why_uncacheable = f"more than {_MOST_PROBES} macros stand for __has_include"
            return
        probe = min(pending)
        followed.add(probe)
        for file in [file for file in files if probe in file.spliced]:
            for passage in file.passages(re.escape(probe)):
                if not _note_uses(probe, passage, findings):
                    findings.why_uncacheable = (
                        f"'{file.name}' uses {probe.decode(errors='replace')} "
                        "on a name that only the preprocessor can work out"
                    )


def _note_uses(probe: bytes, passage: _Passage, findings: Findings) -> bool:
    """Returns False if what one of the uses looks for cannot be known."""
    tokens = list(lexer.tokens(passage.text))
    macro = _macro_defined_by(passage)
    parameters = macro.parameters or frozenset()
    for index, token in enumerate(tokens):
        if token.text != probe or _is_only_named(passage, tokens, index):
            continue
        argument = _argument_after(passage, tokens, index)
        if re.fullmatch(rb'"[^"]+"', argument):
            findings.quoted.add(argument[1:-1])
        elif re.fullmatch(rb"<[^<>\s#%]+>", argument):
            findings.angled.add(argument[1:-1])
            # Between angle brackets in a macro's body, its parameters are replaced.
            if not parameters.isdisjoint(re.findall(rb"\w+", argument)):
                return False
            # The compiler's own macros, such as __CUDA_ARCH__, are replaced too.
            if re.search(rb"\b__\w+__\b", argument):
                return False
        elif parameters == {argument}:
            findings.probes.add(macro.name)
        else:
            return False
    return True


def _is_only_named(passage: _Passage, tokens: list[lexer.Token], index: int) -> bool:
    """Whether the macro at this index is being defined or tested, rather than called."""
    if index == 0:
        return passage.directive in _TAKE_A_MACRO_NAME
    before = [token.text for token in tokens[max(0, index - 2) : index]]
    return before[-1] == b"defined" or before == [b"defined", b"("]


def _argument_after(passage: _Passage, tokens: list[lexer.Token], index: int) -> bytes:
    """What stands in the parentheses after this token. It is empty if there are none."""
    if index + 1 == len(tokens) or tokens[index + 1].text != b"(":
        return b""
    for later in range(index + 2, len(tokens)):
        if tokens[later].text == b")":
            return lexer.spliced(passage.text[tokens[index + 1].end : tokens[later].start]).strip()
    return b""


def _macro_defined_by(passage: _Passage) -> _Macro:
    """The name is empty if the passage is no definition."""
    tokens = lexer.tokens(passage.text)
    name = next(tokens, None)
    if passage.directive != b"define" or name is None:
        return _Macro(b"", None)
    if not passage.text.startswith(b"(", name.end):
        return _Macro(name.text, None)
    parameters = set()
    for token in tokens:
        if token.text == b")":
            break
        if token.kind == "word":
            parameters.add(token.text)
        elif token.text == b".":
            parameters.add(b"__VA_ARGS__")
    return _Macro(name.text, frozenset(parameters))


def _untraceable_in(file: _File) -> str | None:
    if word := file.first_of(_UNTRACEABLE, _UNTRACEABLE_HINT):
        return f"uses {word.decode()}"
    if any(passage.directive == b"embed" for passage in file.passages(rb"embed\b")):
        return "uses #embed"
    return None


def _trick_in(file: _File, probes: set[bytes], words_probed: set[bytes]) -> str | None:
    """A reason to think that the preprocessor saw other directives than the lexer does."""
    if any(trigraph in file.spliced for trigraph in _TRIGRAPHS):
        return "has a trigraph"
    # NVRTC's list loses the spaces that a relative path starts with.
    for passage in file.passages(_INDENTED_NAME_HINT):
        if passage.directive.startswith(b"include") and passage.text.startswith(b'" '):
            return "includes a name that starts with a space"
    # A name in angle brackets that goes through a macro has its own macros expanded.
    if macro := _first_defined(file, words_probed):
        return f"defines {macro.decode()}, which is also in a name that __has_include looks for"
    # Pasting needs the pieces, and a probe needs a header name in a condition. Either is a sign.
    has_stray_name = any(_has_stray_header_name(passage, probes) for passage in file.passages(_HEADER_NAME_HINT))
    if has_stray_name or file.first_of(_PIECES, _PIECE_HINT):
        return "may build __has_include or a time macro by pasting"
    return None


def _first_defined(file: _File, names: set[bytes]) -> bytes | None:
    """One of the names, if the file defines it as a macro that is not like a function."""
    after_define = set(re.findall(rb"define\s*+(\w++|/\*)", file.spliced))
    if names.isdisjoint(after_define) and b"/*" not in after_define:
        return None
    macros = map(_macro_defined_by, file.passages(b"define"))
    return next((macro.name for macro in macros if macro.name in names and macro.parameters is None), None)


def _has_stray_header_name(passage: _Passage, probes: set[bytes]) -> bool:
    """Whether this is a condition that gives a header name to anything but a known probe."""
    if passage.directive not in (b"if", b"elif"):
        return False
    words = [token.text for token in lexer.tokens(passage.text)]
    for callee, opener, first, second in zip(words, words[1:], words[2:], words[3:], strict=False):
        starts_argument = opener == b"," or (opener == b"(" and callee not in probes)
        # A string that starts with a dash is a flag for __has_warning.
        is_quoted = first.startswith(b'"') and not first.startswith(b'"-')
        # CCCL passes comparisons to its macros, as in COMPILER(GCC, <, 9).
        is_angled = first == b"<" and second not in (b",", b"=", b")")
        if starts_argument and (is_quoted or is_angled):
            return True
    return False
