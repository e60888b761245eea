"""The one C++ lexer. It takes any bytes, never raises, and is linear in time and memory.

cudalink often has to find directives or words in a source without being misled by comments and string literals.
`tokens` gives every token. The other functions answer narrower questions much more quickly, because a regular
expression skips all that they do not need: `directives` and `definitions` read only directives, `blanked` and
`without_text` remove comments and literals, and `code_tokens` and `separators` are for code without directives.

The lexer works on the text as it stands, so that offsets are those of the file. That is why its patterns allow for a
*splice*, a backslash that ends a line, between any two characters. The patterns are kept as bytes, which `re` compiles
at their first use, so importing this module is quick.

Lines end with LF or CRLF. A literal that is not closed ends with its line, and a comment or a raw string that is not
closed ends with the text. Trigraphs are not read.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Token(NamedTuple):
    """One preprocessing token.

    Attributes:
        kind: "word", "number", "literal", "header_name", "punctuator" or "newline". A punctuator is one character, or
            ``##``.
        text: The spelling, without splices, and with # in place of the digraph ``%:``.
        start: The offset of the token's first byte.
        end: The offset just past its last byte.
    """

    kind: str
    text: bytes
    start: int
    end: int


class Directive(NamedTuple):
    """One preprocessor directive.

    Attributes:
        name: The word after the #, such as b"include". It is empty for a line marker, such as ``# 7``.
        operand: The rest of the logical line: without splices, stripped, and with one space for each comment.
        start: The offset of the #.
        end: The offset just past the closing newline.
    """

    name: bytes
    operand: bytes
    start: int
    end: int


class Definition(NamedTuple):
    """One ``#define``.

    Attributes:
        name: The macro's name.
        rest: All that follows the name: the parameters, if there are any, and the body.
    """

    name: bytes
    rest: bytes


def _any_number_of(*choices: bytes) -> bytes:
    """Return a pattern that repeats the choices and never backtracks.

    Without the empty last choice, Python before 3.11.5 ends such a repeat in the wrong place.
    """
    return b"(?:%s|)*+" % b"|".join(choices)


def _sequence(*parts: bytes) -> bytes:
    """Return a pattern for the parts in order, with any number of splices between them."""
    return _any_number_of(_SPLICE).join(parts)


def _quoted(quote: bytes) -> bytes:
    """Return the pattern of a string or character literal, whose closing quote may be missing."""
    escape = _sequence(rb"\\", rb"[^\n]?")
    return quote + _any_number_of(rb"[^%s\\\n]++" % quote, _SPLICE, escape) + quote + b"?"


# The patterns, from the smallest parts up to a whole token.
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_SPLICE = rb"\\\r?\n"
_SPACE = rb"[ \t\f\v\r]++|" + _SPLICE
_HASH = b"(?:#|%s)" % _sequence(b"%", b":")

_LINE_COMMENT = _sequence(b"/", b"/") + _any_number_of(rb"[^\\\n]++", _SPLICE, rb"\\")
_COMMENT_TEXT = _any_number_of(rb"[^*]++", rb"\*(?!%s)" % _sequence(b"", b"/"))
_BLOCK_COMMENT = _sequence(b"/", rb"\*") + _COMMENT_TEXT + b"(?:%s)?" % _sequence(rb"\*", b"/")

_LETTER = rb"[\w$\x80-\xff]"
_WORD = _LETTER + _any_number_of(_LETTER + b"++", _sequence(_SPLICE, _LETTER))
_NUMBER_PART = b"(?:%s|%s|%s|[.])" % (_sequence(b"[eEpP]", b"[-+]"), _sequence(b"'", rb"\w"), _LETTER)
_NUMBER = rb"(?:\d|%s)" % _sequence(b"[.]", rb"\d") + _any_number_of(_sequence(b"", _NUMBER_PART))

_ENCODING = b"(?:%s|%s)?" % (_sequence(b"u", b"8", b""), _sequence(b"[uUL]", b""))
_STRING_OR_CHARACTER = b"%s|%s" % (_quoted(b'"'), _quoted(b"'"))
# An R that touches the end of a literal is that literal's suffix, and starts no raw string.
_RAW_PREFIX = b"(?<![\"'])" + _ENCODING + _sequence(b"R", b'"')
_RAW_STRING = _RAW_PREFIX + rb'(?P<delimiter>[^\s()\\]{0,16}+)\((?s:.*?)(?:\)(?P=delimiter)"|\Z)'

_TOKEN = b"|".join((
    b"(?P<space>%s)" % _SPACE,
    rb"(?P<newline>\n)",
    b"(?P<comment>%s|%s)" % (_LINE_COMMENT, _BLOCK_COMMENT),
    b"(?P<raw_string>%s)" % _RAW_STRING,
    b"(?P<literal>%s(?:%s))" % (_ENCODING, _STRING_OR_CHARACTER),
    b"(?P<number>%s)" % _NUMBER,
    b"(?P<word>%s)" % _WORD,
    b"(?P<punctuator>%s|%s|.)" % (_sequence(_HASH, _HASH), _HASH),
))  # fmt: skip
_HEADER_NAME = b'(?P<header_name><%s>|"%s")' % (
    _any_number_of(_SPLICE, rb"[^<>\n]"),
    _any_number_of(_SPLICE, rb'[^"\n]'),
)
# After these two tokens, <a/b.h> is one token, and a backslash between quotes is not an escape.
_BEFORE_HEADER_NAME = frozenset((
    (b"#", b"include"), (b"#", b"include_next"), (b"#", b"embed"),
    (b"__has_include", b"("), (b"__has_include_next", b"("), (b"__has_embed", b"("),
))  # fmt: skip
_BLANK_KINDS = ("space", "comment")

# These let `directives` pass over most of a text without making tokens.
_DIRECTIVE_START = _any_number_of(_SPACE, _BLOCK_COMMENT) + b"(?!%s)(?=%s)" % (_sequence(_HASH, _HASH), _HASH)
_UNTIL_DIRECTIVE_OR_RAW_STRING = _any_number_of(
    rb"""\n(?!%s)(?:[^"'/\\\n]*+(?=[/\n]))?""" % _DIRECTIVE_START,
    _SPLICE,
    _LINE_COMMENT,
    _BLOCK_COMMENT,
    _STRING_OR_CHARACTER,
    _NUMBER,
    b"(?!%s)%s" % (_RAW_PREFIX, _WORD),
    rb"(?!%s)[^\n]" % _LETTER,
)
# Most directives are so simple that this pattern reads them without making tokens.
_PLAIN_DIRECTIVE = (
    rb"#[ \t]*+(?P<name>[a-z_]++)(?!%s)" % _LETTER
    + rb"""(?P<operand>[^"'/\\\n<%]*+|[ \t]*+<[^<>\\\n]*+>[ \t\r]*+)(?://[^\\\n]*+)?\n"""
)

# These are for code whose directives have been dealt with. Operators of several characters are one token here.
_DIGRAPHS = {b"<%": b"{", b"%>": b"}", b"<:": b"[", b":>": b"]"}
_OPERATOR = rb"<%|%>|<:(?!:[^:>])|:>|<<<|>>>|<=>|<<=|>>=|->\*|\.\.\.|::|->|\.\*|\+\+|--|<<|>>|&&|\|\||[-+*/%&|^<>=!]="
_IGNORED = rb"(?m:^)#[^\n]*+|%s|%s|%s" % (_LINE_COMMENT, _BLOCK_COMMENT, _SPLICE)
_LITERAL = b"%s|%s(?:%s)" % (_RAW_STRING, _ENCODING, _STRING_OR_CHARACTER)
_CODE_TOKEN = rb"\s*+(?:%s|(?P<token>(?:%s)%s*+|%s|%s|%s|\S)|\Z)" % (
    _IGNORED, _LITERAL, _LETTER, _NUMBER, _WORD, _OPERATOR,
)  # fmt: skip
_UNTIL_SEPARATOR = _any_number_of(
    rb"""[^;{}()"'/\w]++""", _LINE_COMMENT, _BLOCK_COMMENT, _LITERAL, _NUMBER, _WORD, b"/"
)
_CODE_AND_TEXT = b"(%s)(?:%s|%s|%s)?" % (
    _any_number_of(rb"""[^"'/\w]++""", _NUMBER, b"(?!%s)%s" % (_RAW_PREFIX, _WORD), rb"/(?![/*])"),
    _LINE_COMMENT,
    _BLOCK_COMMENT,
    _LITERAL,
)
# A table is a braced list of nothing but numbers, nested at most three deep.
_NUMBERS = (rb"[\s,+-]++", rb"\.?\d[\w.]*+", _LINE_COMMENT, _BLOCK_COMMENT)
_ROW = rb"\{%s\}" % _any_number_of(*_NUMBERS, rb"\{%s\}" % _any_number_of(*_NUMBERS))
_TABLE = rb"\{%s\}" % _any_number_of(*_NUMBERS, _ROW)


def spliced(text: bytes) -> bytes:
    """Join the lines that a backslash continues. A word that is not in the result cannot be a token of the text."""
    return re.sub(_SPLICE, b"", text)


def tokens(text: bytes) -> Iterator[Token]:
    """Yield every token. Comments and spaces are left out, but newlines are not."""
    return _lex(text, _first_offset(text), with_blanks=False)


def blanked(text: bytes) -> bytes:
    """Return the text with spaces in place of its literals and comments, so that every line and column is kept."""
    code = bytearray(text)
    for token in _lex(text, _first_offset(text)):
        if token.kind in ("comment", "literal") or token.text.startswith(b'"'):
            lines = text[token.start : token.end].split(b"\n")
            code[token.start : token.end] = b"\n".join(b" " * len(line) for line in lines)
    return bytes(code)


def without_text(code: bytes) -> bytes:
    """Return the code without its comments and literals. This is quicker than `blanked`, and keeps no offsets."""
    return b" ".join(kept for kept, _ in re.findall(_CODE_AND_TEXT, code))


def code_tokens(code: bytes) -> list[bytes]:
    """Return the tokens of code that has been preprocessed, or whose directives are blank.

    Lines that start with # are passed over, and a digraph becomes the bracket that it stands for.
    """
    return [_DIGRAPHS.get(token, token) for token, _ in re.findall(_CODE_TOKEN, code) if token]


def code_token_spans(code: bytes) -> list[tuple[int, int]]:
    """Return the start and the end of each token that `code_tokens` finds."""
    return [match.span("token") for match in re.finditer(_CODE_TOKEN, code) if match["token"]]


def separators(text: bytes, start: int, end: int) -> Iterator[range]:
    """Yield the offsets of each semicolon, brace and parenthesis in a part of the text that has no directive.

    A table of numbers in braces is yielded as one range, so that a large table takes little time.
    """
    skip = re.compile(_UNTIL_SEPARATOR).match
    match_table = re.compile(_TABLE).match
    while (skipped := skip(text, start, end)) and skipped.end() < end:
        table = match_table(text, skipped.end(), end)
        start = table.end() if table else skipped.end() + 1
        yield range(skipped.end(), start)


def directives(text: bytes) -> Iterator[Directive]:
    """Yield every directive, even those that an ``#if`` would skip."""
    find_start = re.compile(_DIRECTIVE_START).match
    skip_code = re.compile(_UNTIL_DIRECTIVE_OR_RAW_STRING).match
    offset = _first_offset(text)
    while offset < len(text):
        if start := find_start(text, offset):
            directive = _read_directive(text, start.end())
            yield directive
            offset = directive.end
            continue
        while (code := skip_code(text, offset)) and code.end() < len(text):
            stop = next(_lex(text, code.end()))
            offset = stop.end
            if stop.kind == "newline":
                break
        else:
            return


def definitions(text: bytes) -> Iterator[Definition]:
    """Yield every ``#define`` of a text, even those that an ``#if`` would skip."""
    return definitions_among(directives(text))


def definitions_among(candidates: Iterable[Directive]) -> Iterator[Definition]:
    """Yield a Definition for each of these directives that is a ``#define``."""
    for directive in candidates:
        if directive.name == b"define" and (name := re.match(_WORD, directive.operand)):
            yield Definition(name[0], directive.operand[name.end() :])


def leading_directives(text: bytes) -> Iterator[Directive]:
    """Yield the directives that come before the first token of code. The rest of the text is not read."""
    offset = _first_offset(text)
    while True:
        significant = (token for token in _lex(text, offset) if token.kind not in (*_BLANK_KINDS, "newline"))
        first = next(significant, None)
        if first is None or first.text != b"#":
            return
        directive = _read_directive(text, first.start)
        yield directive
        offset = directive.end


def line_directive(file_name: bytes) -> bytes:
    """Return the ``#line`` directive that makes the text after it seem to be the start of this file."""
    return b'#line 1 "%s"\n' % file_name.replace(b"\\", b"\\\\").replace(b'"', b'\\"')


def _first_offset(text: bytes) -> int:
    """Return the offset at which the text starts, which is after any byte-order mark."""
    return len(_BYTE_ORDER_MARK) if text.startswith(_BYTE_ORDER_MARK) else 0


def _lex(text: bytes, offset: int, *, with_blanks: bool = True) -> Iterator[Token]:
    """Yield every token from `offset` on. `with_blanks` includes tokens of the kinds "comment" and "space"."""
    match_token = re.compile(_TOKEN).match
    match_header_name = re.compile(_HEADER_NAME).match
    last_two = (b"", b"")
    while match := (last_two in _BEFORE_HEADER_NAME and match_header_name(text, offset)) or match_token(text, offset):
        kind = match.lastgroup or ""
        if not with_blanks and kind in _BLANK_KINDS:
            offset = match.end()
            continue
        spelling = match[0]
        if kind == "raw_string":
            # Between the quotes of a raw string, a backslash does not join lines.
            prefix, quote, rest = spelling.partition(b'"')
            kind = "literal"
            spelling = spliced(prefix) + quote + rest
        elif b"\n" in spelling and kind != "newline":
            spelling = spliced(spelling)
        if kind == "punctuator":
            spelling = spelling.replace(b"%:", b"#")
        if kind not in _BLANK_KINDS:
            last_two = (last_two[1], spelling)
        yield Token(kind, spelling, offset, match.end())
        offset = match.end()


def _read_directive(text: bytes, start: int) -> Directive:
    """Return the directive whose # is at the offset `start`."""
    if plain := re.compile(_PLAIN_DIRECTIVE).match(text, start):
        return Directive(plain["name"], plain["operand"].strip(), start, plain.end())
    line = _lex(text, start)
    end = next(line).end
    name = b""
    operand = bytearray()
    awaits_name = True
    for token in line:
        end = token.end
        if token.kind == "newline":
            break
        if awaits_name and token.kind == "word":
            name = token.text
        else:
            operand += b" " if token.kind == "comment" else token.text
        awaits_name = awaits_name and token.kind in _BLANK_KINDS
    return Directive(name, bytes(operand.strip()), start, end)
