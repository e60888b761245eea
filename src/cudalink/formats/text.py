"""Text as people save it, turned into the plain UTF-8 with LF that the compilers want."""

import re
import struct
from collections.abc import Sequence

from cudalink.arch import Release
from cudalink.formats.image import Damaged

# Text as people save it, turned into the plain UTF-8 with LF that the compilers want.


def _encoding_of(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    JSON's rule suits source code, which also starts with ASCII. It never guesses at an 8-bit encoding, so the bytes of
    a Latin-1 string literal reach the compiler unchanged.
    """
    from json import detect_encoding

    return detect_encoding(data)


def to_utf8(data: bytes, errors: str = "surrogateescape") -> bytes:
    encoding = _encoding_of(data)
    # A large text is not worth copying twice to no effect.
    if encoding == "utf-8":
        return data
    return encode(data.decode(encoding, errors))


def encode(text: str) -> bytes:
    """The bytes that a native library gets. This restores what a decoder could not read."""
    return text.encode("utf-8", "surrogateescape")


def clean(source: str | bytes) -> bytes:
    """Normalise a source. Raises `Damaged` for one that a compiler would misread."""
    try:
        if isinstance(source, bytes):
            data = to_utf8(source)
        else:
            data = encode(source.removeprefix("\ufeff"))
    except UnicodeError as error:
        raise Damaged(f"is not valid text ({error}); save it as UTF-8") from None
    data = data.rstrip(b"\0")
    data = data.replace(b"\r\n", b"\n")
    data = data.replace(b"\r", b"\n")
    if fault := _nul_fault(data):
        raise Damaged(fault)
    return data


def fault_on_disk(data: bytes) -> str | None:
    """Why a compiler that opens this file itself would misread it."""
    data = data.rstrip(b"\0")
    encoding = _encoding_of(data)
    if encoding == "utf-8-sig":
        return "starts with a byte-order mark (BOM); save it as UTF-8 without one"
    if encoding != "utf-8":
        return f"is {encoding[:6].upper()} text; save it as UTF-8"
    if b"\r" in data.replace(b"\r\n", b"").rstrip():
        return "ends lines with a bare carriage return (CR); save it with LF or CRLF"
    return _nul_fault(data)


def _nul_fault(data: bytes) -> str | None:
    at = data.find(b"\0")
    if at < 0:
        return None
    line = data.count(b"\n", 0, at) + 1
    return f"has a NUL byte on line {line}, and the compiler would drop the text after it; remove the NUL"


def decode_log(raw: bytes | bytearray) -> str:
    return raw.replace(b"\0", b"").decode("utf-8", "replace")


def release_in(data: bytes) -> Release | None:
    """Find the "release 12.9" that NVIDIA's tools sign their output with."""
    match = re.search(rb"tools, release (\d{1,3})\.(\d{1,3})", data)
    if match is None:
        return None
    return int(match[1]), int(match[2])


# A list of byte strings as cudalink stores it: a count, the sizes, then the items.


def pack_list(items: Sequence[bytes]) -> bytes:
    sizes = struct.pack(f"<Q{len(items)}Q", len(items), *map(len, items))
    return b"".join([sizes, *items])


def unpack_list(data: bytes) -> list[bytes]:
    count = int.from_bytes(data[:8], "little")
    at = 8 + 8 * count
    items = []
    for size in struct.unpack_from(f"<{count}Q", data, 8):
        items.append(data[at : at + size])
        at += size
    return items
