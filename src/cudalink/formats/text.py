"""Text as people save it, turned into the plain UTF-8 with LF that the compilers want."""

from __future__ import annotations

from cudalink.formats.image import Damaged

_MARKS = (
    (b"\xef\xbb\xbf", "utf-8"),
    (b"\xff\xfe\0\0", "utf-32-le"),
    (b"\0\0\xfe\xff", "utf-32-be"),
    (b"\xff\xfe", "utf-16-le"),
    (b"\xfe\xff", "utf-16-be"),
)


def wide_encoding(data: bytes) -> str | None:
    """UTF-16 or UTF-32, told by the byte-order mark or by the zeros between the first characters."""
    for mark, encoding in _MARKS[1:]:
        if data.startswith(mark):
            return encoding
    even, odd = data[0:8:2], data[1:8:2]
    if len(odd) == 4 and all(even) and not any(odd):
        return "utf-16-le"
    return "utf-16-be" if len(odd) == 4 and all(odd) and not any(even) else None


def clean(text: str | bytes) -> bytes:
    """Normalise a source. Bytes that are not UTF-8, such as a Latin-1 comment, pass through."""
    if isinstance(text, str) and text.isascii() and "\r" not in text and "\0" not in text:
        return text.encode()
    try:
        if isinstance(text, str):
            data = text.encode("utf-8", "surrogateescape")
        elif encoding := wide_encoding(text):
            data = text.decode(encoding).encode()
        else:
            data = text
    except UnicodeError as error:
        raise Damaged(f"is not valid text ({error}); save it as UTF-8") from None
    data = data.removeprefix(_MARKS[0][0]).rstrip(b"\0")
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if fault := _nul_fault(data):
        raise Damaged(fault)
    return data


def fault_on_disk(data: bytes) -> str | None:
    """Why a compiler that opens this file itself would misread it."""
    if encoding := wide_encoding(data):
        return f"is {encoding[:6].upper()} text; save it as UTF-8"
    if data.startswith(_MARKS[0][0]):
        return "starts with a byte-order mark (BOM); save it as UTF-8 without one"
    if b"\r" in data and b"\r" in data.replace(b"\r\n", b"").rstrip():
        return "ends lines with a bare carriage return (CR); save it with LF or CRLF"
    return _nul_fault(data.rstrip(b"\0"))


def _nul_fault(data: bytes) -> str | None:
    if (at := data.find(b"\0")) < 0:
        return None
    line = data.count(b"\n", 0, at) + 1
    return f"has a NUL byte on line {line}, and the compiler would drop the text after it; remove the NUL"


def decode_log(raw: bytes | bytearray) -> str:
    return raw.replace(b"\0", b"").decode("utf-8", "replace")


def release_in(data: bytes) -> tuple[int, int] | None:
    """Find the "release 12.9" that NVIDIA's tools sign their output with."""
    major, _, rest = data.partition(b"tools, release ")[2][:8].partition(b".")
    minor = rest.partition(b",")[0]
    return (int(major), int(minor)) if major.isdigit() and minor.isdigit() else None
