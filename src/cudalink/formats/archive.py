"""Static libraries, in the `ar` format."""

from cudalink.formats import cubin, elf
from cudalink.formats.fatbin import read_object
from cudalink.formats.image import Damaged, Unit

_MAGIC_SIZE = 8
_HEADER_SIZE = 60
_LONGEST_NAME = 4096


def read_archive(data: bytes) -> list[Unit]:
    if data.startswith(b"!<thin>"):
        raise Damaged("is a thin archive, which holds only the paths of its members; make it without ar's T flag")
    units = []
    long_names = b""
    at = _MAGIC_SIZE
    while at < len(data):
        header = data[at : at + _HEADER_SIZE]
        size = header[48:58].strip()
        if len(header) < _HEADER_SIZE or not header.endswith(b"`\n") or not size.isdigit():
            raise Damaged(f"is truncated or damaged: the member header at byte {at} is incomplete")
        start = at + _HEADER_SIZE
        end = start + int(size)
        if end > len(data):
            raise Damaged(f"is truncated: a member ends at byte {end}, and it has {len(data)}")
        name = header[:16].rstrip()
        body = data[start:end]
        if name == b"//":
            long_names = body
        elif name == b"/" and at == _MAGIC_SIZE:
            _check_index(body, len(data))
        elif name not in (b"/", b"/SYM64/"):
            units += _read_member(body, _member_name(name, long_names))
        # Members start at even offsets.
        at = end + end % 2
    return units


def _member_name(name: bytes, long_names: bytes) -> str:
    """A long name is written as a slash and its offset in the table of long names."""
    if name.startswith(b"/") and name[1:].isdigit():
        offset = int(name[1:])
        name = long_names[offset : offset + _LONGEST_NAME].partition(b"\n")[0]
    return name.rstrip(b"/").decode("utf-8", "replace")


def _read_member(body: bytes, name: str) -> list[Unit]:
    if elf.is_elf64(body) and cubin.is_for_gpu(body):
        return [Unit((cubin.Cubin(body),), name)]
    return read_object(body, name)


def _check_index(index: bytes, size: int) -> None:
    """An archive cut between two members looks whole, but for its symbol index."""
    count = int.from_bytes(index[:4], "big")
    if count and int.from_bytes(index[4 * count : 4 * count + 4], "big") >= size:
        raise Damaged("is truncated: its index lists members past its end")
