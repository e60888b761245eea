"""What NVRTC's list of headers leaves out: ``__has_include``, and macros that tell the time."""

from __future__ import annotations

import re
from collections.abc import Container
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
_HEADER_NAME = rb'[ \t]*+\([ \t]*+(?:<(?P<angled>[^<>\n]++)>|"(?P<quoted>[^"\n]++)"|(?P<word>\w++)[ \t]*+\))'
_DEFINITION = rb"[ \t]*+#[ \t]*+define[ \t]++(?P<macro>\w++)(?:\((?P<parameters>[^()\n]*+)\))?[ \t]*+"
_NOT_A_USE = rb"(?:\bdefined[ \t(]*+|#[ \t]*+(?:ifn?def|undef|define)[ \t]++)\Z"
_CONDITION = rb"(?m)^[ \t]*+#[ \t]*+(?:el)?if\b[^\n]*+"
# A string that starts with a dash is a flag for __has_warning.
_ARGUMENT_START = rb'(?P<before>\w++|[^\w\s])[ \t]*+\([ \t]*+["<](?!-)|,[ \t]*+["<](?!-)|\w++'
# NVRTC's list loses the spaces that a relative path starts with.
_INDENTED_NAME = rb'#[ \t]*+include\w*+[ \t]*+" '
_TRIGRAPHS = (b"??/", b"??=", b"??'")
_LOOK_BACK = 200


@dataclass
class Findings:
    """The names probed for, in angle brackets and in quotes, and the macros that probe."""

    angled: set[bytes] = field(default_factory=set)
    quoted: set[bytes] = field(default_factory=set)
    probes: set[bytes] = field(default_factory=set)
    why_uncacheable: str | None = None


def _without_comments(text: bytes) -> bytes:
    return re.sub(_LITERAL_OR_COMMENT, lambda match: match[1] or b" ", text)


def blanked(text: bytes) -> bytes:
    """The code alone: literals and comments become spaces, so that every line and column stays where it is."""
    return re.sub(_LITERAL_OR_COMMENT, _blank, text)


def _blank(match: re.Match[bytes]) -> bytes:
    if match[0][:1].isdigit() or match[0].startswith(b"("):
        return match[0]
    return re.sub(rb"[^\n]", b" ", match[0])


def scan(texts: dict[str, bytes], probes: frozenset[bytes], toolkit: Container[str] = ()) -> Findings:
    """`probes` are the macros that are already known to stand for ``__has_include``.

    The texts named in `toolkit` are NVIDIA's, and are spared the slower searches for tricks that they do not use.
    """
    texts = {name: _spliced(text) for name, text in texts.items()}
    findings = Findings(probes=set(probes))
    for name, text in texts.items():
        if word := _untraceable_in(text):
            findings.why_uncacheable = f"'{name}' uses {word}"
    searched: set[bytes] = set()
    while pending := (_OPERATORS | findings.probes) - searched:
        searched |= pending
        for operator in pending:
            for name, text in texts.items():
                if operator in text:
                    _note_uses(operator, name, _without_comments(text), findings)
    users_texts = {name: text for name, text in texts.items() if name not in toolkit}
    findings.why_uncacheable = findings.why_uncacheable or _find_tricks(users_texts, findings)
    findings.probes -= _OPERATORS
    return findings


def _spliced(text: bytes) -> bytes:
    """Join the lines that a backslash continues, and write the digraph %: as #."""
    return text.replace(b"\\\r\n", b"").replace(b"\\\n", b"").replace(b"%:", b"#")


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
    use_pattern = re.compile(rb"\b%s\b(?:%s)?" % (operator, _HEADER_NAME))
    for line in (line for line in code.split(b"\n") if operator in line):
        definition = re.match(_DEFINITION, line)
        for use in use_pattern.finditer(line):
            if not _note_use(use, definition, findings):
                findings.why_uncacheable = (
                    f"'{name}' uses {operator.decode()} on a name that only the preprocessor can work out"
                )


def _note_use(use: re.Match[bytes], definition: re.Match[bytes] | None, findings: Findings) -> bool:
    """Returns False if what it looks for cannot be known. `definition` is the start of its line, if that is one."""
    parameters = b""
    if definition is not None:
        parameters = (definition["parameters"] or b"").strip()
    if use["quoted"]:
        findings.quoted.add(use["quoted"])
        return True
    if use["angled"]:
        findings.angled.add(use["angled"])
        # Between angle brackets in a macro's body, its parameters are replaced.
        if len(parameters) > _LOOK_BACK or b"#" in use["angled"]:
            return False
        replaced = {b"__VA_ARGS__", *re.findall(rb"\w+", parameters)}
        return replaced.isdisjoint(re.findall(rb"\w+", use["angled"]))
    if definition is not None and use.start() == definition.end() and use["word"] == parameters:
        findings.probes.add(definition["macro"])
        return True
    before = use.string[max(0, use.start() - _LOOK_BACK) : use.start()]
    return re.search(_NOT_A_USE, before) is not None


def _find_tricks(texts: dict[str, bytes], findings: Findings) -> str | None:
    """A reason to think that the preprocessor saw other directives than a search of the text does."""
    words_probed = {word for name in findings.angled for word in re.findall(rb"\w+", name)}
    for name, text in texts.items():
        if any(trigraph in text for trigraph in _TRIGRAPHS):
            return f"'{name}' has a trigraph"
        if re.search(_INDENTED_NAME, text):
            return f"'{name}' includes a name that starts with a space"
        # A name in angle brackets that goes through a macro has its own macros expanded.
        if macros := words_probed.intersection(re.findall(rb"#[ \t]*+define[ \t]++(\w++)(?!\()", text)):
            return f"'{name}' defines {min(macros).decode()}, which is also in a name that __has_include looks for"
        if _may_paste_a_probe(text, findings):
            return f"'{name}' may build __has_include or a time macro by pasting"
    return None


def _may_paste_a_probe(text: bytes, findings: Findings) -> bool:
    """Pasting needs the pieces, and a probe needs a header name in a condition. Either is a sign."""
    conditions = b"\n".join(re.findall(_CONDITION, text))
    if not _has_piece(text) and not re.search(rb'["<]', conditions):
        return False
    code = _without_comments(text)
    for condition in re.findall(_CONDITION, code):
        for match in re.finditer(_ARGUMENT_START, condition):
            is_header_name = match[0].endswith((b'"', b"<"))
            if is_header_name and match["before"] not in _OPERATORS | findings.probes:
                return True
    return _has_piece(code)


def _has_piece(text: bytes) -> bool:
    """Whether a word is the first or the last part of a name that matters here."""
    whole_names = (*_OPERATORS, *_UNTRACEABLE)
    for word in set(re.findall(rb"__(?:ha|TI|DA)\w*+", text)).difference(whole_names):
        if any(name.startswith(word) for name in whole_names):
            return True
    return re.search(rb"_include(?:(?<=\W_include)|(?<=\Whas_include)|(?<=\W_has_include))\b", text) is not None
