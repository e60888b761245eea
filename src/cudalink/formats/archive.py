"""Static libraries, in the `ar` format."""

from __future__ import annotations

from cudalink.formats import cubin, elf
from cudalink.formats.fatbin import read_object
from cudalink.formats.image import Damaged, Unit

_HEADER_SIZE = 60
_LONGEST_NAME = 4096


def read_archive(data: bytes) -> list[Unit]:
    if data.startswith(b"!<thin>"):
        raise Damaged("is a thin archive, which holds only the paths of its members; make it without ar's T flag")
    units, at, long_names = [], 8, b""
    while at < len(data):
        header = data[at : at + _HEADER_SIZE]
        size = header[48:58].strip()
        if len(header) < _HEADER_SIZE or not header.endswith(b"`\n") or not size.isdigit():
            raise Damaged(f"is truncated or damaged: the member header at byte {at} is incomplete")
        start, end = at + _HEADER_SIZE, at + _HEADER_SIZE + int(size)
        if end > len(data):
            raise Damaged(f"is truncated: a member ends at byte {end}, and it has {len(data)}")
        name, body = header[:16].rstrip(), data[start:end]
        if name == b"//":
            long_names = body
        elif name == b"/" and at == 8:
            _check_index(body, len(data))
        elif name not in (b"/", b"/SYM64/"):
            if name[:1] == b"/" and name[1:].isdigit():
                name = long_names[int(name[1:]) : int(name[1:]) + _LONGEST_NAME].partition(b"\n")[0]
            member = name.rstrip(b"/").decode("utf-8", "replace")
            is_cubin = elf.is_elf64(body) and body[18:20] == cubin.MACHINE
            units += [Unit((cubin.Cubin(body),), member)] if is_cubin else read_object(body, member)
        at = end + end % 2
    return units


def _check_index(index: bytes, size: int) -> None:
    """An archive cut between two members looks whole, but for its symbol index."""
    count = int.from_bytes(index[:4], "big")
    if count and int.from_bytes(index[4 * count : 4 * count + 4], "big") >= size:
        raise Damaged("is truncated: its index lists members past its end")
