"""PTX text. Every pattern here runs in linear time, whatever the input."""

from __future__ import annotations

import functools
import re

from cudalink.arch import Arch, Release
from cudalink.formats.image import Damaged, Image, Symbols
from cudalink.formats.text import release_in

_COMMENT = rb"//[^\n]*+|/\*.*?(?:\*/|\Z)"
_GAP = rb"(?>(?:\s++|" + _COMMENT + rb")*)"  # not (...)*+, which Python before 3.11.5 gets wrong
_NOISE = re.compile(rb'"[^"\n]*+"?|' + _COMMENT, re.DOTALL)
_HEAD = re.compile(
    _GAP + rb"\.version\s++(\d{1,4})\.(\d{1,4})(?:" + _GAP + rb"\.target\s++(?:sm|compute)_(\d{2,4})([af]?)\b)?",
    re.DOTALL,
)
_DECLARATION = re.compile(
    rb"\.(?:(visible|weak|common|extern)\s++\.)?(?:entry|func)\b([^{;]*+)([{;]?)"
    rb"|\.(visible|weak|common|extern)\s++\.(global|const|shared)\b([^;=\[]*+)"
)
_PARENTHESES = re.compile(rb"\([^()]*+\)")
_NAME = re.compile(rb"(?<![.\w$%:])[A-Za-z_$%][\w$]*+")

# ISA x.y came with CUDA (x + 4).y, except for these.
_IRREGULAR_ISA = {(8, 6): (12, 7), (8, 7): (12, 8), (8, 8): (12, 9)}


def release_of_isa(isa: tuple[int, int]) -> Release | None:
    """The CUDA release that introduced a PTX ISA version."""
    return _IRREGULAR_ISA.get(isa, (isa[0] + 4, isa[1])) if 7 <= isa[0] <= 9 else None


def is_ptx(text: bytes) -> bool:
    return _HEAD.match(text) is not None


def to_ascii(text: bytes) -> bytes:
    """Blank non-ASCII bytes in comments and escape them in strings: some assemblers refuse them anywhere."""

    def mend(match: re.Match[bytes]) -> bytes:
        if match[0].isascii():
            return match[0]
        quoted = match[0].startswith(b'"')
        return re.sub(rb"[\x80-\xff]", lambda byte: b"\\%o" % byte[0][0] if quoted else b" ", match[0])

    return text if text.isascii() else _NOISE.sub(mend, text)


class Ptx(Image):
    kind = "ptx"
    relocatable = True

    def __init__(self, text: bytes) -> None:
        self._text = text
        head = _HEAD.match(text)
        self._isa = (int(head[1]), int(head[2])) if head else None
        self._banner = text[: head.end()] if head else b""
        if head and head[3]:
            self.arch = Arch(int(head[3]), head[4].decode())

    @functools.cached_property
    def toolkit(self) -> Release | None:
        return release_in(self._banner)

    @property
    def needs(self) -> Release | None:
        return self._isa and (release_of_isa(self._isa) or self.toolkit)

    def text(self) -> bytes | None:
        return self._text

    @functools.cached_property
    def symbols(self) -> Symbols | None:
        if self._isa is None:
            return None
        code = _NOISE.sub(b" ", self._text)
        if code.count(b"{") > code.count(b"}"):
            raise Damaged("is truncated: a '{' is never closed")
        kernels: set[str] = set()
        by_linkage: dict[bytes | None, set[str]] = {k: set() for k in (b"visible", b"weak", b"common", b"extern", None)}
        for found in _DECLARATION.finditer(code):
            linkage, signature, end, variable_linkage, space, declarator = found.groups()
            name = _NAME.search(_PARENTHESES.sub(b" ", signature or declarator or b""))
            if name is None:
                continue
            if space is not None:
                if (variable_linkage, space) != (b"extern", b"shared"):  # dynamic shared memory: nobody defines it
                    by_linkage[variable_linkage].add(name[0].decode())
            elif end == b"{" or linkage == b"extern":
                by_linkage[linkage].add(name[0].decode())
                if end == b"{" and code.endswith(b"entry", 0, found.start(2)):
                    kernels.add(name[0].decode())
        strong, weak = by_linkage[b"visible"], by_linkage[b"weak"] | by_linkage[b"common"]
        undefined = by_linkage[b"extern"] - strong - weak - by_linkage[None]
        return Symbols(frozenset(kernels), frozenset(strong), frozenset(weak), frozenset(undefined))
