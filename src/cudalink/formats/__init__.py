"""Readers of bytes. NVIDIA publishes few of these formats, so what is not recognised is unknown and never a fault."""

from __future__ import annotations

from cudalink.errors import InputError
from cudalink.formats import cubin, elf, ltoir, text
from cudalink.formats.image import Damaged, Image, Unit

_MAGICS = {ltoir.MAGIC: "ltoir", b"\x50\xed\x55\xba": "fatbin", b"!<arch>\n": "library", b"!<thin>\n": "library"}
_COFF_MACHINES = (b"\x64\x86", b"\x64\xaa")
_SHORTEST = 8
NOUNS = {
    "cubin": "a cubin",
    "ptx": "PTX",
    "ltoir": "LTO-IR",
    "fatbin": "a fatbin",
    "object": "a host object",
    "library": "an archive",
}


def sniff_binary(data: bytes) -> str | None:
    """Tell a binary's kind from its first 20 bytes."""
    if data.startswith(elf.MAGIC):
        return "cubin" if data[18:20] == cubin.MACHINE else "object"
    if data.startswith(_COFF_MACHINES):
        return "object"
    return _MAGICS.get(data[:4]) or _MAGICS.get(data[:8])


def sniff(data: bytes) -> str | None:
    """Tell the kind of an input from its content."""
    if kind := sniff_binary(data):
        return kind
    from cudalink.formats import ptx

    plain = data.decode(encoding, "replace").encode() if (encoding := text.wide_encoding(data)) else data
    return "ptx" if ptx.is_ptx(plain.removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"\n")) else None


def read(data: bytes, kind: str) -> tuple[bytes, list[Unit]]:
    """Return the bytes to hand to a native library, and their translation units. Raises `Damaged`."""
    if not data:
        raise Damaged("is empty")
    if len(data) < (64 if data.startswith(elf.MAGIC) else _SHORTEST):
        raise Damaged(f"is truncated: it has only {len(data)} bytes")
    found = sniff_binary(data) if kind == "ptx" else sniff(data)
    if found not in (kind, None):
        raise Damaged(f"was given as {NOUNS[kind]}, but holds {NOUNS[found]}; use ObjectCode.from_{found}")
    if kind == "ptx":
        from cudalink.formats import ptx

        data = ptx.to_ascii(text.clean(data))
        return data, [Unit((ptx.Ptx(data),))]
    if found == "ltoir":
        return data, [Unit((ltoir.LtoIr(data),))]
    if found == "cubin" and elf.is_elf64(data):
        return data, [Unit((cubin.Cubin(data),))]
    if found in (None, "cubin"):
        return data, [Unit((Image(),))]
    from cudalink.formats import archive, fatbin

    if found == "library":
        return data, archive.read_archive(data)
    return data, fatbin.read_fatbins(data) if found == "fatbin" else fatbin.read_object(data)


def blame(label: str, damage: Damaged) -> InputError:
    advice = "" if ";" in str(damage) else " Build or copy it again."
    return InputError(f"{label} {damage}.{advice}")


class blaming:
    """Within this context, `Damaged` becomes an InputError that names the input."""

    def __init__(self, label: str) -> None:
        self._label = label

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, Damaged):
            raise blame(self._label, error) from None
