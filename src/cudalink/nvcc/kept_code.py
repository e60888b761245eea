"""Answer questions about the kept code of a whole file, from its words and its text. Nothing here parses C++."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Set
from typing import NamedTuple

from cudalink.formats import cpp
from cudalink.nvcc import standard

# These words can stand before a name that is only used. After any other word, the name is being declared.
_BEFORE_A_USE = rb"(?:const|volatile|return|else|case|new|sizeof|operator|static|inline|__\w+__)"
_STARTS_A_TYPE_OR_MACRO = rb"\b(?:define|struct|class|union|enum|namespace|typename)$"
_LOOK_BEHIND_BYTES = 80


class Mention(NamedTuple):
    """Holds the text around an occurrence of an identifier, from which to guess whether it is declared there.

    `before` is the last line of code before the identifier, and `after` is the character or the ``==`` that follows it.
    """

    before: bytes
    after: bytes

    def is_type_or_macro(self) -> bool:
        """Return whether a type, a namespace or a macro is declared here. A specialisation declares nothing new."""
        return self.after != b"<" and re.search(_STARTS_A_TYPE_OR_MACRO, self.before) is not None

    def is_declaration(self) -> bool:
        """Return whether anything seems to be declared here."""
        follows_a_type = re.search(rb"[\w}]$", self.before) and not re.search(rb"\b%s$" % _BEFORE_A_USE, self.before)
        ends_a_declarator = self.after in (b";", b",", b")", b"(", b"[", b"{")
        return self.is_type_or_macro() or self.after == b"=" or bool(follows_a_type and ends_a_declarator)


class KeptCode:
    """`words` are the code's identifiers after macro expansion, and its pairs such as ``std::min``.

    `text` is that of all its files, before macro expansion. `includes` are the names of the headers that it includes.
    """

    def __init__(self, words: Set[str], texts: Iterable[bytes], pre_includes: Iterable[str]) -> None:
        self.words = set(words)
        self.text = b"\n".join(texts)
        self._directives = list(cpp.directives(self.text))
        operands = (one.operand for one in self._directives if one.name == b"include")
        self.includes = {*pre_includes, *(operand.strip(b'<>"').decode("latin-1") for operand in operands)}

    @functools.cached_property
    def tested_words(self) -> set[str]:
        """Return the identifiers in the conditions of ``#if`` and its kin."""
        conditions = b" ".join(one.operand for one in self._directives if one.name.startswith((b"if", b"elif")))
        return set(re.findall(r"\w+", conditions.decode("latin-1")))

    @functools.cached_property
    def names_in_std(self) -> set[str]:
        """Return the names that the code probably takes from the namespace std."""
        names = {word.removeprefix("std::") for word in self.words if word.startswith("std::")}
        if opens_std(self.text):
            # A plain word such as "size" is more likely the user's own variable.
            known = self.words & standard.homes_of_names_in_std().keys()
            names |= {name for name in known if "_" in name and not self.may_declare(name)}
        # A header that was written for NVRTC may have its own std::is_same.
        if re.search(rb"namespace\s++std\s*+\{", self.text):
            names = {name for name in names if not self.has_mention(name, Mention.is_type_or_macro)}
        return names

    def includes_one_like(self, pattern: str) -> bool:
        """Return whether the code includes a header whose name starts with a match of the pattern."""
        return any(re.match(pattern, header) for header in self.includes)

    def definitions_like(self, pattern: str) -> Iterator[str]:
        """Yield ``NAME=value`` for each macro of the code whose name starts with a match of the pattern."""
        for name, rest in cpp.definitions_among(self._directives):
            if re.match(pattern, name.decode("latin-1")) and not rest.startswith(b"("):
                yield (name + b"=" + rest.strip()).decode(errors="replace")

    def may_declare(self, name: str) -> bool:
        """Return whether the code seems to have its own type, variable, function or macro of this name."""
        return self.has_mention(name, Mention.is_declaration)

    def has_mention(self, name: str, fits: Callable[[Mention], bool]) -> bool:
        """Return whether the code has the identifier in a place that fits, outside comments and strings."""
        # Removing the comments is slow, and is seldom needed.
        return any(map(fits, _mentions(self.text, name))) and any(map(fits, _mentions(self._bare_text, name)))

    @functools.cached_property
    def _bare_text(self) -> bytes:
        """Return the text without its comments and literals, and with one space for each run of spaces."""
        return re.sub(rb" {2,}", b" ", cpp.without_text(self.text))


def _mentions(text: bytes, name: str) -> Iterator[Mention]:
    """Yield each place where the text has this identifier."""
    for found in re.finditer(rb"%s\b\s*+(==|.?)" % name.encode("latin-1"), text):
        before = text[max(found.start() - _LOOK_BEHIND_BYTES, 0) : found.start()]
        if not re.match(rb"\w", before[-1:]):
            yield Mention(before.rstrip().rpartition(b"\n")[2].lstrip(), found[1])


def opens_std(text: bytes) -> bool:
    """Return whether the text has ``using namespace std``."""
    return re.search(rb"namespace\s++(?:::)?std\s*+;", text) is not None
