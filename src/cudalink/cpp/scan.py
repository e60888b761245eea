"""Finds the dependencies of a compile that NVRTC's list of headers leaves out.

The list lacks the files that ``__has_include`` looked for. A use of that operator is called a *probe* here, and so is
a macro that stands for it, such as ``#define HAS(x) __has_include(x)``. `scan` collects the names that are probed for,
so that the manifest can record whether they exist. It also detects what no manifest can follow, such as ``__TIME__`` or
a probe whose name comes from a macro. The scan does not evaluate ``#if``, so it errs on the side of not caching.

Lexing megabytes of headers would be slow. So each search starts with a *hint*: a regular expression for the spliced
text that may match in vain, but that never fails where the lexer would find something.
"""

import functools
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cudalink.cpp import lexer

_OPERATORS = frozenset((b"__has_include", b"__has_include_next"))
# No manifest can follow what these depend on.
_UNTRACEABLE = frozenset((b"__TIME__", b"__DATE__", b"__TIMESTAMP__", b"__has_embed"))
# The fragments from which ## could build one of the names above, such as __TI and _include.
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
class ScanFindings:
    """What `scan` found.

    Attributes:
        angled: The names that are probed for in angle brackets.
        quoted: The names that are probed for in quotes.
        probes: The macros that stand for ``__has_include``.
        why_uncacheable: The reason why the result must not be cached, or None.
    """

    angled: set[bytes] = field(default_factory=set)
    quoted: set[bytes] = field(default_factory=set)
    probes: set[bytes] = field(default_factory=set)
    why_uncacheable: str | None = None


def scan(texts: dict[str, bytes], probes: frozenset[bytes], toolkit: Container[str] = ()) -> ScanFindings:
    """Scan the texts of one compile, which are given by name.

    `probes` are the macros that are already known to stand for ``__has_include``. The texts that are named in `toolkit`
    are NVIDIA's, and are not searched for the tricks that `_trick_in` detects.
    """
    files = [_ScannedText(name, text) for name, text in texts.items()]
    findings = ScanFindings(probes=set(_OPERATORS | probes))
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


class _Passage(NamedTuple):
    """One directive, or the code between two directives.

    Attributes:
        directive: The directive's name, such as b"if". It is empty for code.
        text: The directive's operand, or the code.
    """

    directive: bytes
    text: bytes


class _DefinedMacro(NamedTuple):
    """The head of a ``#define``.

    Attributes:
        name: The macro's name.
        parameters: The names of its parameters, or None if it is not a function-like macro.
    """

    name: bytes
    parameters: frozenset[bytes] | None


class _ScannedText:
    """A source or a header. It is split into passages only once a hint has matched."""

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
        """Yield the passages in which the pattern `hint` matches."""
        search = re.compile(hint).search
        if search(self.spliced):
            yield from (passage for passage in self._passages if search(lexer.spliced(b" ".join(passage))))

    def first_of(self, words: Container[bytes], hint: bytes) -> bytes | None:
        """Return the first token that is one of the `words`, or None."""
        tokens = (token for passage in self.passages(hint) for token in lexer.tokens(passage.text))
        return next((token.text for token in tokens if token.text in words), None)


def _follow_probes(files: list[_ScannedText], findings: ScanFindings) -> None:
    """Record what ``__has_include`` looks for, and then what each macro that stands for it looks for."""
    followed: set[bytes] = set()
    while pending := findings.probes - followed:
        if len(findings.probes) > _MOST_PROBES:
            findings.why_uncacheable = f"more than {_MOST_PROBES} macros stand for __has_include"
            return
        probe = min(pending)
        followed.add(probe)
        for file in [file for file in files if probe in file.spliced]:
            for passage in file.passages(re.escape(probe)):
                if not _record_uses(probe, passage, findings):
                    findings.why_uncacheable = (
                        f"'{file.name}' uses {probe.decode(errors='replace')} "
                        "on a name that only the preprocessor can work out"
                    )


def _record_uses(probe: bytes, passage: _Passage, findings: ScanFindings) -> bool:
    """Record what each use of `probe` in a passage looks for. Return False if that cannot be known for some use."""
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
    """Return whether the macro at this index is being defined or tested, rather than called."""
    if index == 0:
        return passage.directive in _TAKE_A_MACRO_NAME
    before = [token.text for token in tokens[max(0, index - 2) : index]]
    return before[-1] == b"defined" or before == [b"defined", b"("]


def _argument_after(passage: _Passage, tokens: list[lexer.Token], index: int) -> bytes:
    """Return the text in the parentheses after the token at `index`. It is empty if no parentheses follow."""
    if index + 1 == len(tokens) or tokens[index + 1].text != b"(":
        return b""
    for later in range(index + 2, len(tokens)):
        if tokens[later].text == b")":
            return lexer.spliced(passage.text[tokens[index + 1].end : tokens[later].start]).strip()
    return b""


def _macro_defined_by(passage: _Passage) -> _DefinedMacro:
    """Return the macro that a passage defines. Its name is empty if the passage is not a ``#define``."""
    tokens = lexer.tokens(passage.text)
    name = next(tokens, None)
    if passage.directive != b"define" or name is None:
        return _DefinedMacro(b"", None)
    if not passage.text.startswith(b"(", name.end):
        return _DefinedMacro(name.text, None)
    parameters = set()
    for token in tokens:
        if token.text == b")":
            break
        if token.kind == "word":
            parameters.add(token.text)
        elif token.text == b".":
            parameters.add(b"__VA_ARGS__")
    return _DefinedMacro(name.text, frozenset(parameters))


def _untraceable_in(file: _ScannedText) -> str | None:
    """Return a phrase such as "uses __TIME__" if the text depends on something that no manifest can follow."""
    if word := file.first_of(_UNTRACEABLE, _UNTRACEABLE_HINT):
        return f"uses {word.decode()}"
    if any(passage.directive == b"embed" for passage in file.passages(rb"embed\b")):
        return "uses #embed"
    return None


def _trick_in(file: _ScannedText, probes: set[bytes], words_probed: set[bytes]) -> str | None:
    """Return a reason to think that the preprocessor saw other directives than the lexer does, or None.

    `words_probed` are the words in the names that are probed for in angle brackets, such as "sys" in <sys/types.h>.
    """
    if any(trigraph in file.spliced for trigraph in _TRIGRAPHS):
        return "has a trigraph"
    # NVRTC's list loses the spaces that a relative path starts with.
    for passage in file.passages(_INDENTED_NAME_HINT):
        if passage.directive.startswith(b"include") and passage.text.startswith(b'" '):
            return "includes a name that starts with a space"
    # A name in angle brackets that goes through a macro has its own macros expanded.
    if macro := _first_defined(file, words_probed):
        return f"defines {macro.decode()}, which is also in a name that __has_include looks for"
    # A probe or a time macro that ## builds cannot be seen. But it needs the fragments of its name, and a probe also
    # needs a header name in a condition. Either is taken as a sign of it.
    has_stray_name = any(_has_stray_header_name(passage, probes) for passage in file.passages(_HEADER_NAME_HINT))
    if has_stray_name or file.first_of(_PIECES, _PIECE_HINT):
        return "may build __has_include or a time macro by pasting"
    return None


def _first_defined(file: _ScannedText, names: set[bytes]) -> bytes | None:
    """Return the first of the `names` that the text defines as a macro without parameters, or None."""
    after_define = set(re.findall(rb"define\s*+(\w++|/\*)", file.spliced))
    if names.isdisjoint(after_define) and b"/*" not in after_define:
        return None
    macros = map(_macro_defined_by, file.passages(b"define"))
    return next((macro.name for macro in macros if macro.name in names and macro.parameters is None), None)


def _has_stray_header_name(passage: _Passage, probes: set[bytes]) -> bool:
    """Return whether a passage is a condition that passes a header name to anything but a known probe."""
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
