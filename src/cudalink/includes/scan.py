"""What NVRTC's list of headers leaves out: ``__has_include``, and macros that tell the time."""

from __future__ import annotations

import re

from cudalink.records import Frozen

_OPERATORS = frozenset((b"__has_include", b"__has_include_next"))
_UNTRACEABLE = (b"__TIME__", b"__DATE__", b"__TIMESTAMP__", b"__has_embed")
# Literals and numbers are matched only so that a quote or a slash in one does not start something else.
_LITERAL_OR_COMMENT = re.compile(
    rb"""( R"([^\s()\\]{0,16})\( .*? (?: \)\2" | \Z )
         | "(?: [^"\\\n]++ | \\. )* "?
         | \b\d[\w.']*+
         | '(?: [^'\\\n]++ | \\. )* '?
         | \( [ \t]*+ <[^<>\s]*+> )
        | //[^\n]*+ | /\* .*? (?: \*/ | \Z )""",
    re.VERBOSE | re.DOTALL,
)
_EMBED = re.compile(rb"#[ \t]*+embed\b")
_WRAPPER = re.compile(rb"#[ \t]*+define[ \t]++(\w++)\([ \t]*+(\w++)[ \t]*+\)[ \t]*+\Z")
_NOT_A_USE = re.compile(rb"(?:\bdefined[ \t(]*+|#[ \t]*+(?:ifn?def|undef|define)[ \t]++)\Z")
_LOOK_BACK = 200


class Findings(Frozen):
    """The names probed for, in angle brackets and in quotes, and the macros that probe."""

    angled: set[bytes]
    quoted: set[bytes]
    probes: frozenset[bytes]
    doubt: str | None


def _code(text: bytes) -> bytes:
    return _LITERAL_OR_COMMENT.sub(lambda match: match[1] or b" ", text)


def scan(texts: dict[str, bytes], probes: frozenset[bytes]) -> Findings:
    texts = {name: text.replace(b"\\\r\n", b"").replace(b"\\\n", b"") for name, text in texts.items()}
    angled: set[bytes] = set()
    quoted: set[bytes] = set()
    doubt = None
    for name, text in texts.items():
        if any(word in text for word in _UNTRACEABLE) or (b"embed" in text and _EMBED.search(text)):
            code = _code(text)
            if word := next((w for w in _UNTRACEABLE if w in code), b"#embed" if _EMBED.search(code) else b""):
                doubt = f"'{name}' uses {word.decode()}"
    known = set(_OPERATORS | probes)
    pending = list(known)
    while pending:
        operator = pending.pop()
        use = re.compile(rb"\b" + operator + rb'\b(?:[ \t]*+\([ \t]*+(?:<([^<>\n]++)>|"([^"\n]++)"|(\w++)[ \t]*+\)))?')
        for name, text in texts.items():
            for match in use.finditer(code := _code(text)) if operator in text else ():
                before = code[max(0, match.start() - _LOOK_BACK) : match.start()]
                if match[1] or match[2]:
                    (angled if match[1] else quoted).add(match[1] or match[2])
                elif (wrapper := _WRAPPER.search(before)) and wrapper[2] == match[3]:
                    pending += [wrapper[1]] * (wrapper[1] not in known)
                    known.add(wrapper[1])
                elif not _NOT_A_USE.search(before):
                    doubt = f"'{name}' uses {operator.decode()} on a name that only the preprocessor can work out"
    return Findings(angled, quoted, frozenset(known - _OPERATORS), doubt)
