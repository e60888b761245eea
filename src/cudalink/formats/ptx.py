"""PTX text. Every pattern here runs in linear time, whatever the input."""

from __future__ import annotations

import functools
import re

from cudalink.arch import Arch, Release
from cudalink.formats.image import Damaged, Image, Symbols
from cudalink.formats.text import release_in

_COMMENT = rb"//[^\n]*+|/\*.*?(?:\*/|\Z)"
# This is an atomic group, because Python before 3.11.5 gets the equivalent (...)*+ wrong.
_GAP = rb"(?>(?:\s++|" + _COMMENT + rb")*)"
_NOT_ASCII = rb"[\x80-\xff]"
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
    major, minor = isa
    if not 7 <= major <= 9:
        return None
    return _IRREGULAR_ISA.get(isa, (major + 4, minor))


def is_ptx(text: bytes) -> bool:
    return _HEAD.match(text) is not None


def to_ascii(text: bytes) -> bytes:
    """Blank non-ASCII bytes in comments and escape them in strings: some assemblers refuse them anywhere."""

    def mend(match: re.Match[bytes]) -> bytes:
        if match[0].startswith(b'"'):
            return re.sub(_NOT_ASCII, lambda byte: b"\\%o" % ord(byte[0]), match[0])
        return re.sub(_NOT_ASCII, b" ", match[0])

    if text.isascii():
        return text
    return _NOISE.sub(mend, text)


class Ptx(Image):
    kind = "ptx"

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._isa: tuple[int, int] | None = None
        self._banner = b""
        if head := _HEAD.match(text):
            self._isa = (int(head[1]), int(head[2]))
            self._banner = head[0]
            if head[3]:
                self.arch = Arch(int(head[3]), head[4].decode())

    @property
    def relocatable(self) -> bool:
        return True

    @property
    def toolkit(self) -> Release | None:
        return release_in(self._banner)

    @property
    def needs(self) -> Release | None:
        if self._isa is None:
            return None
        return release_of_isa(self._isa) or self.toolkit

    def text(self) -> bytes:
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
