"""What NVRTC's list of headers leaves out: ``__has_include``, and macros that tell the time."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

_OPERATORS = frozenset((b"__has_include", b"__has_include_next"))
_UNTRACEABLE = (b"__TIME__", b"__DATE__", b"__TIMESTAMP__", b"__has_embed")
# Literals and numbers are matched only so that a quote or a slash in one does not start something else.
_LITERAL_OR_COMMENT = rb"""(?sx)
    ( R"([^\s()\\]{0,16})\( .*? (?: \)\2" | \Z )
    | "(?: [^"\\\n]++ | \\. )* "?
    | \b\d[\w.']*+
    | '(?: [^'\\\n]++ | \\. )* '?
    | \( [ \t]*+ <[^<>\s]*+> )
    | //[^\n]*+ | /\* .*? (?: \*/ | \Z )"""
_EMBED = rb"#[ \t]*+embed\b"
_ARGUMENT = rb'\b(?:[ \t]*+\([ \t]*+(?:<(?P<angled>[^<>\n]++)>|"(?P<quoted>[^"\n]++)"|(?P<word>\w++)[ \t]*+\)))?'
_WRAPPER = rb"#[ \t]*+define[ \t]++(?P<macro>\w++)\([ \t]*+(?P<parameter>\w++)[ \t]*+\)[ \t]*+\Z"
_NOT_A_USE = rb"(?:\bdefined[ \t(]*+|#[ \t]*+(?:ifn?def|undef|define)[ \t]++)\Z"
_LOOK_BACK = 200


@dataclass
class Findings:
    """The names probed for, in angle brackets and in quotes, and the macros that probe."""

    angled: set[bytes] = field(default_factory=set)
    quoted: set[bytes] = field(default_factory=set)
    probes: set[bytes] = field(default_factory=set)
    doubt: str | None = None


def _without_comments(text: bytes) -> bytes:
    return re.sub(_LITERAL_OR_COMMENT, lambda match: match[1] or b" ", text)


def scan(texts: dict[str, bytes], probes: frozenset[bytes]) -> Findings:
    """`probes` are the macros that are already known to stand for ``__has_include``."""
    texts = {name: text.replace(b"\\\r\n", b"").replace(b"\\\n", b"") for name, text in texts.items()}
    findings = Findings(probes=set(probes))
    for name, text in texts.items():
        if word := _untraceable_in(text):
            findings.doubt = f"'{name}' uses {word}"
    searched: set[bytes] = set()
    while pending := (_OPERATORS | findings.probes) - searched:
        searched |= pending
        for operator in pending:
            for name, text in texts.items():
                if operator in text:
                    _note_uses(operator, name, _without_comments(text), findings)
    findings.probes -= _OPERATORS
    return findings


def _untraceable_in(text: bytes) -> str | None:
    # Removing comments is slow, so it waits until there is a suspect.
    if _first_untraceable(text) is None:
        return None
    return _first_untraceable(_without_comments(text))


def _first_untraceable(text: bytes) -> str | None:
    for word in _UNTRACEABLE:
        if word in text:
            return word.decode()
    if b"embed" in text and re.search(_EMBED, text):
        return "#embed"
    return None


def _note_uses(operator: bytes, name: str, code: bytes, findings: Findings) -> None:
    for use in re.finditer(rb"\b" + operator + _ARGUMENT, code):
        before = code[max(0, use.start() - _LOOK_BACK) : use.start()]
        if use["angled"]:
            findings.angled.add(use["angled"])
        elif use["quoted"]:
            findings.quoted.add(use["quoted"])
        elif (wrapper := re.search(_WRAPPER, before)) and wrapper["parameter"] == use["word"]:
            findings.probes.add(wrapper["macro"])
        elif not re.search(_NOT_A_USE, before):
            findings.doubt = f"'{name}' uses {operator.decode()} on a name that only the preprocessor can work out"
