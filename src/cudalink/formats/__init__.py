"""Readers of bytes. NVIDIA publishes few of these formats, so what is not recognised is unknown and never a fault."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.errors import InputError
from cudalink.formats import archive, cubin, elf, fatbin, ltoir, ptx, text
from cudalink.formats.image import Damaged, Image, Unit

NOUNS = {
    "cubin": "a cubin",
    "ptx": "PTX",
    "ltoir": "LTO-IR",
    "fatbin": "a fatbin",
    "object": "a host object",
    "library": "an archive",
}
_MAGICS = {
    ltoir.MAGIC: "ltoir",
    fatbin.MAGIC: "fatbin",
    b"!<arch>\n": "library",
    b"!<thin>\n": "library",
    b"\x64\x86": "object",  # COFF for x86-64
    b"\x64\xaa": "object",  # COFF for Arm
}
_SHORTEST = 8
_SHORTEST_ELF = 64


class Contents(NamedTuple):
    """The bytes to hand to a native library, and their translation units."""

    data: bytes
    units: tuple[Unit, ...]


def sniff_binary(data: bytes) -> str | None:
    """Tell a binary's kind from its first 20 bytes."""
    if data.startswith(elf.MAGIC):
        return "cubin" if cubin.is_for_gpu(data) else "object"
    for magic, kind in _MAGICS.items():
        if data.startswith(magic):
            return kind
    return None


def sniff(data: bytes) -> str | None:
    """Tell the kind of an input from its content."""
    if kind := sniff_binary(data):
        return kind
    if ptx.is_ptx(text.decode(data, errors="replace").replace("\r", "\n").encode()):
        return "ptx"
    return None


def read(data: bytes, kind: str) -> Contents:
    """Check an input of the given kind, and find what is in it. Raises `Damaged`."""
    if not data:
        raise Damaged("is empty")
    if len(data) < _SHORTEST or (data.startswith(elf.MAGIC) and len(data) < _SHORTEST_ELF):
        raise Damaged(f"is truncated: it has only {len(data)} bytes")
    found = sniff_binary(data) if kind == "ptx" else sniff(data)
    if found is not None and found != kind:
        raise Damaged(f"was given as {NOUNS[kind]}, but holds {NOUNS[found]}; use ObjectCode.from_{found}")
    if kind == "ptx":
        data = ptx.to_ascii(text.clean(data))
        found = "ptx"
    return Contents(data, tuple(_read_units(data, found)))


def _read_units(data: bytes, kind: str | None) -> list[Unit]:
    match kind:
        case "library":
            return archive.read_archive(data)
        case "object":
            return fatbin.read_object(data)
        case "fatbin":
            return fatbin.read_fatbins(data)
        case "ptx":
            return [Unit((ptx.Ptx(data),))]
        case "ltoir":
            return [Unit((ltoir.LtoIr(data),))]
        case "cubin" if elf.is_elf64(data):
            return [Unit((cubin.Cubin(data),))]
    return [Unit((Image(),))]


def read_image(data: bytes, kind: str) -> Image:
    """The one image of a cubin, PTX or LTO-IR."""
    return read(data, kind).units[0].images[0]


@contextlib.contextmanager
def blaming(label: str) -> Iterator[None]:
    """Within this context, `Damaged` becomes an InputError that names the input."""
    try:
        yield
    except Damaged as damage:
        has_remedy = ";" in str(damage)
        remedy = "" if has_remedy else " Build or copy it again."
        raise InputError(f"{label} {damage}.{remedy}") from None
