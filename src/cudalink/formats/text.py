"""Conversions between text and the bytes that the native libraries take and give.

People save sources in many encodings and with several kinds of line ending. The compilers want UTF-8 with LF. They
fail on a byte-order mark, and silently drop the text after a NUL. `clean` converts a source that cudalink passes to a
compiler, and `fault_on_disk` explains what is wrong with a header that the compiler opens itself.

The file ends with `pack_list` and `unpack_list`, the format in which caches and bundles store a list of byte strings.
"""

import re
import struct
from collections.abc import Sequence

from cudalink.arch import Release
from cudalink.formats.image import Damaged


def clean(source: str | bytes) -> bytes:
    """Return a source as UTF-8 with LF line endings, without a byte-order mark or NULs at its end.

    Raises:
        Damaged: The source is not valid text, or it has a NUL before its end.
    """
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
    if fault := _describe_nul(data):
        raise Damaged(fault)
    return data


def fault_on_disk(data: bytes) -> str | None:
    """Return why a compiler that opens this file itself would misread it, or None if the file is fine.

    The reason completes a sentence that starts with the file's name.
    """
    data = data.rstrip(b"\0")
    encoding = _detect_encoding(data)
    if encoding == "utf-8-sig":
        return "starts with a byte-order mark (BOM); save it as UTF-8 without one"
    if encoding != "utf-8":
        return f"is {encoding[:6].upper()} text; save it as UTF-8"
    if b"\r" in data.replace(b"\r\n", b"").rstrip():
        return "ends lines with a bare carriage return (CR); save it with LF or CRLF"
    return _describe_nul(data)


def to_utf8(data: bytes, errors: str = "surrogateescape") -> bytes:
    """Return the text in UTF-8, without a byte-order mark. `errors` is as for `bytes.decode`."""
    encoding = _detect_encoding(data)
    # Decoding and encoding UTF-8 would only copy a large text twice.
    if encoding == "utf-8":
        return data
    return encode(data.decode(encoding, errors))


def encode(text: str) -> bytes:
    """Return a string as the bytes that a native library gets. Bytes that "surrogateescape" preserved are restored."""
    return text.encode("utf-8", "surrogateescape")


def decode_log(raw: bytes | bytearray) -> str:
    """Return the output of a native library as a string, without NULs. Invalid UTF-8 is replaced."""
    return raw.replace(b"\0", b"").decode("utf-8", "replace")


def release_in(data: bytes) -> Release | None:
    """Return the release that NVIDIA's tools write into their output, as in "tools, release 12.9", or else None."""
    match = re.search(rb"tools, release (\d{1,3})\.(\d{1,3})", data)
    if match is None:
        return None
    return int(match[1]), int(match[2])


def _detect_encoding(data: bytes) -> str:
    """Return the encoding of a source: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    JSON's rule suits source code, which also starts with ASCII. It never guesses at an 8-bit encoding, so the bytes of
    a Latin-1 string literal reach the compiler unchanged.
    """
    from json import detect_encoding

    return detect_encoding(data)


def _describe_nul(data: bytes) -> str | None:
    """Return the fault of a text that contains a NUL, or None if it contains no NUL."""
    at = data.find(b"\0")
    if at < 0:
        return None
    line = data.count(b"\n", 0, at) + 1
    return f"has a NUL byte on line {line}, and the compiler would drop the text after it; remove the NUL"


def pack_list(items: Sequence[bytes]) -> bytes:
    """Join byte strings as cudalink stores them: their count, their sizes, and then the strings themselves."""
    sizes = struct.pack(f"<Q{len(items)}Q", len(items), *map(len, items))
    return b"".join([sizes, *items])


def unpack_list(data: bytes) -> list[bytes]:
    """Return the byte strings that `pack_list` joined."""
    count = int.from_bytes(data[:8], "little")
    at = 8 + 8 * count
    items = []
    for size in struct.unpack_from(f"<{count}Q", data, 8):
        items.append(data[at : at + size])
        at += size
    return items
