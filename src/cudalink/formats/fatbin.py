"""Readers for the containers of device code: fatbins, host objects and archives.

A *fatbin* holds one translation unit as several alternative images, such as cubins for two GPUs and PTX for later GPUs.
Each image is an *entry* with a header of its own, and may be compressed. A host object has fatbins in one of its
sections, and an archive has host objects or cubins as its members. `read_fatbins`, `read_object` and `read_archive`
each return the translation units in their container.

The last two parts of the file handle the options that a fatbin records beside an image, and compression. Fatbins are
written by backends/nvfatbin.py.
"""

import functools
import re
import struct
import sys
from collections.abc import Mapping
from typing import NamedTuple

from cudalink.arch import Arch, Release
from cudalink.files import BINARY_LIMIT
from cudalink.formats import cubin, elf, ptx
from cudalink.formats.image import CodeUnit, Damaged, Image, Prototype, Symbols

MAGIC = b"\x50\xed\x55\xba"
# A fatbin's header has its version, its own size and the size of its entries.
_HEADER = struct.Struct("<4xHHQ")
_ENTRY = struct.Struct("<H2xIQIIHHI8xQ8xQ")
# An entry's `options_at` leads to the offset and the length of a command line. Offsets count from the entry's start.
_OFFSET_AND_LENGTH = struct.Struct("<II")
_KINDS = {1: "ptx", 2: "cubin", 8: "ltoir"}
# These are flags of an entry. cudalink cannot unpack an entry that is marked as opaque.
_LZ4, _ZSTD, _OPAQUE = 0x2000, 0x8000, 0x10000
_SUFFIXES = {0x100000: "a", 0x200000: "f"}


def read_fatbins(data: bytes, member: str = "", *, whole_program: bool = False) -> list[CodeUnit]:
    """Return a unit for each fatbin in the data. A section of a host object may hold several fatbins in a row.

    `member` and `whole_program` are passed on to the units. A fatbin of an unknown version gives an unknown unit.
    """
    units: list[CodeUnit] = []
    at = data.find(MAGIC)
    while at >= 0:
        if at + _HEADER.size > len(data):
            raise Damaged("is truncated: it ends inside a fatbin header")
        version, header_size, size = _HEADER.unpack_from(data, at)
        if version != 1:
            return [*units, CodeUnit((Image(),), member)]
        start = at + header_size
        end = start + size
        if header_size < _HEADER.size or end > len(data):
            raise Damaged(f"is truncated: its fatbin header describes {end} bytes, and it has {len(data)}")
        if images := _read_entries(data, start, end):
            units.append(CodeUnit(images, member, whole_program))
        at = data.find(MAGIC, end)
    return units


def read_object(data: bytes, member: str = "") -> list[CodeUnit]:
    """Return the translation units in a host object. An object that is not ELF, such as COFF, is one unknown unit."""
    if not elf.is_elf64(data):
        return [CodeUnit((Image(),), member)]
    host = elf.Elf(data)
    relocatable = read_fatbins(host.section("__nv_relfatbin"), member)
    # After a device link a file has both sections, and .nv_fatbin repeats the code of __nv_relfatbin.
    return relocatable or read_fatbins(host.section(".nv_fatbin"), member, whole_program=True)


def _read_entries(data: bytes, at: int, end: int) -> tuple[Image, ...]:
    """Return the entries of one fatbin, which lie from the offset `at` to the offset `end`."""
    does_not_fit = Damaged("is damaged: the entries of its fatbin do not fit inside it")
    images = []
    while at < end:
        if at + _ENTRY.size > end:
            raise does_not_fit
        entry = _EntryHeader(*_ENTRY.unpack_from(data, at))
        header_at, start = at, at + entry.header_size
        at = start + entry.payload_size
        if entry.header_size < _ENTRY.size or at > end:
            raise does_not_fit
        images.append(FatbinEntry(entry, data[header_at:start], data[start:at]))
    return tuple(images)


class _EntryHeader(NamedTuple):
    """The header of one entry of a fatbin.

    Attributes:
        kind: The number for the kind of image. `_KINDS` has the known numbers.
        header_size: The bytes from the entry's start to its payload.
        payload_size: The bytes from the payload's start to the next entry.
        packed_size: The bytes of the payload that are compressed data, if the image is compressed.
        options_at: The offset in the header that leads to the recorded command line.
        isa_minor: The minor version of the PTX, if the image is PTX.
        isa_major: The major version of that PTX.
        arch_number: The architecture without its suffix, such as 90.
        flags: The bits that give the kind of compression and the architecture's suffix.
        unpacked_size: The size of the image after decompression, if it is compressed.
    """

    kind: int
    header_size: int
    payload_size: int
    packed_size: int
    options_at: int
    isa_minor: int
    isa_major: int
    arch_number: int
    flags: int
    unpacked_size: int


class FatbinEntry(Image):
    """One image in a fatbin.

    The entry's header gives the kind and the architecture. Other questions go to the cubin or the PTX inside,
    which is unpacked on first use. So the images that a link does not take are usually never unpacked.
    """

    def __init__(self, entry: _EntryHeader, header: bytes, payload: bytes) -> None:
        self._entry = entry
        self._header = header
        self._payload = payload
        self.kind = _KINDS.get(entry.kind)
        if self.kind:
            suffix = next((letter for bit, letter in _SUFFIXES.items() if entry.flags & bit), "")
            self.arch = Arch(entry.arch_number, suffix)

    def _unpack(self) -> bytes | None:
        """Return the bytes of the cubin or the PTX inside, or None if there is no way to read them here."""
        entry = self._entry
        if entry.flags & _OPAQUE or self.kind not in ("ptx", "cubin"):
            return None
        if not entry.flags & (_LZ4 | _ZSTD):
            return self._payload
        unpack = unpack_zstd if entry.flags & _ZSTD else unpack_lz4
        try:
            data = unpack(self._payload[: entry.packed_size], entry.unpacked_size)
        except ImportError:
            return None
        if data is None or len(data) != entry.unpacked_size:
            raise Damaged("is damaged: a compressed image in it does not unpack")
        return data

    @functools.cached_property
    def _inner(self) -> Image:
        data = self._unpack()
        if data is None:
            return Image()
        if self.kind == "ptx":
            return ptx.Ptx(data.rstrip(b"\0"))
        if elf.is_elf64(data):
            return cubin.Cubin(data)
        return Image()

    @property
    def relocatable(self) -> bool | None:
        if self.kind in ("ptx", "ltoir"):
            return True
        return self._inner.relocatable

    @property
    def toolkit(self) -> Release | None:
        return self._inner.toolkit

    @property
    def needs(self) -> Release | None:
        if self.kind == "ptx":
            return ptx.release_of_isa((self._entry.isa_major, self._entry.isa_minor))
        return self.toolkit

    @property
    def symbols(self) -> Symbols | None:
        return self._inner.symbols

    def prototype(self, name: str) -> Prototype | None:
        return self._inner.prototype(name)

    def text(self) -> bytes | None:
        return self._inner.text()

    def machine_code(self) -> bytes | None:
        return self._inner.machine_code()

    def unpacked(self) -> Image:
        return self._inner

    def as_fatbin(self) -> bytes:
        size = len(self._header) + len(self._payload)
        return b"".join([MAGIC, _HEADER.pack(1, _HEADER.size, size)[len(MAGIC) :], self._header, self._payload])

    def recorded_options(self) -> dict[str, object]:
        at = self._entry.options_at
        if not _ENTRY.size <= at <= len(self._header) - _OFFSET_AND_LENGTH.size:
            return {}
        start, length = _OFFSET_AND_LENGTH.unpack_from(self._header, at)
        return parse_recorded_options(self._header[start : start + length].decode("ascii", "replace"))

    def unpacked_size(self) -> int:
        if self._entry.flags & (_LZ4 | _ZSTD):
            return self._entry.unpacked_size
        return 0

    def is_irregular(self) -> bool:
        return self._inner.is_irregular()


# Archives (static libraries), in the format of the `ar` tool.

_ARCHIVE_MAGIC_SIZE = 8
_MEMBER_HEADER_SIZE = 60
_LONGEST_NAME = 4096


def read_archive(data: bytes) -> list[CodeUnit]:
    """Return the units of device code in all the members of an archive. Each unit has the name of its member."""
    if data.startswith(b"!<thin>"):
        raise Damaged("is a thin archive, which holds only the paths of its members; make it without ar's T flag")
    units = []
    long_names = b""
    at = _ARCHIVE_MAGIC_SIZE
    while at < len(data):
        header = data[at : at + _MEMBER_HEADER_SIZE]
        size = header[48:58].strip()
        if len(header) < _MEMBER_HEADER_SIZE or not header.endswith(b"`\n") or not size.isdigit():
            raise Damaged(f"is truncated or damaged: the member header at byte {at} is incomplete")
        start = at + _MEMBER_HEADER_SIZE
        end = start + int(size)
        if end > len(data):
            raise Damaged(f"is truncated: a member ends at byte {end}, and it has {len(data)}")
        name = header[:16].rstrip()
        body = data[start:end]
        # The members "//", "/" and "/SYM64/" are the table of long names and the two forms of the index of symbols.
        if name == b"//":
            long_names = body
        elif name == b"/" and at == _ARCHIVE_MAGIC_SIZE:
            _check_index(body, len(data))
        elif name not in (b"/", b"/SYM64/"):
            units += _read_member(body, _member_name(name, long_names))
        # Members start at even offsets.
        at = end + end % 2
    return units


def _member_name(name: bytes, long_names: bytes) -> str:
    """Return the name of a member. A long name is stored as a slash and an offset into the table of long names."""
    if name.startswith(b"/") and name[1:].isdigit():
        offset = int(name[1:])
        name = long_names[offset : offset + _LONGEST_NAME].partition(b"\n")[0]
    return name.rstrip(b"/").decode("utf-8", "replace")


def _read_member(body: bytes, name: str) -> list[CodeUnit]:
    if elf.is_elf64(body) and cubin.is_for_gpu(body):
        return [CodeUnit((cubin.Cubin(body),), name)]
    return read_object(body, name)


def _check_index(index: bytes, size: int) -> None:
    """Detect an archive that was cut off between two members. Only its index of symbols shows the loss."""
    count = int.from_bytes(index[:4], "big")
    if count and int.from_bytes(index[4 * count : 4 * count + 4], "big") >= size:
        raise Damaged("is truncated: its index lists members past its end")


# The command line that a fatbin records beside each PTX or LTO-IR image, for the tool that later generates its code.
#
# nvcc writes these command lines, and its own linker and the driver read them. nvJitLink ignores them, so cudalink
# reads them on its behalf. Beside LTO-IR, nvcc writes "-maxreg 32 -ftz=0 -prec_div=1 -prec_sqrt=1 -fmad=0". Beside PTX
# it writes the assembler's flags, such as "--fmad false -maxrregcount=32".

# For each option that is a rule of floating point: its flag, and its usual value.
_FLOAT_RULES = {
    "ftz": ("ftz", False),
    "prec_div": ("prec_div", True),
    "prec_sqrt": ("prec_sqrt", True),
    "fma": ("fmad", True),
}
_REGISTER_CAP = "max_register_count"
# nvFatbin's documentation has other spellings than nvcc: -fma, -prec-div and -prec-sqrt.
_FLOAT_FLAG = r"(?<![^\s,])--?(ftz|prec[-_]div|prec[-_]sqrt|fma)d?[= ]+(0|1|false|true)\b"
_REGISTER_FLAG = r"(?<![^\s,])--?(?:maxreg|maxrregcount)[= ]+([1-9]\d{0,3})\b"


def parse_recorded_options(command_line: str) -> dict[str, object]:
    """Return the options in a recorded command line, as fields of LinkerOptions.

    These are the cap on registers, and the rules of floating point that do not have their usual values.
    """
    flags = re.findall(_FLOAT_FLAG, command_line)
    rules = {name.replace("-", "_"): value in ("1", "true") for name, value in flags}
    options: dict[str, object] = {field: value for field, value in rules.items() if value != _FLOAT_RULES[field][1]}
    if caps := re.findall(_REGISTER_FLAG, command_line):
        options[_REGISTER_CAP] = int(caps[-1])
    return options


def format_recorded_options(kind: str, options: Mapping[str, object]) -> str:
    """Return the command line that records these options beside an image, or "" if there is nothing to record."""
    cap = options.get(_REGISTER_CAP)
    words = []
    if kind == "ptx":
        if options.get("fma") is False:
            words.append("--fmad false")
        if cap:
            words.append(f"-maxrregcount={cap}")
    elif kind == "ltoir" and (cap or options.keys() & _FLOAT_RULES.keys()):
        if cap:
            words.append(f"-maxreg {cap}")
        words += [f"-{flag}={options.get(field, usual):d}" for field, (flag, usual) in _FLOAT_RULES.items()]
    return " ".join(words)


# The two ways in which a fatbin compresses an image.

_LZ4_BEST_RATIO = 256
_LZ4_SHORTEST_MATCH = 4
# A length of 15 in a token means that more bytes of the length follow.
_LZ4_MORE = 15


def unpack_zstd(payload: bytes, size: int) -> bytes | None:
    """Decompress a Zstandard frame. Return None if the frame is damaged or does not end within about `size` bytes.

    Raises:
        ImportError: Python is older than 3.14, and the package backports.zstd is not installed.
    """
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    decompressor = zstd.ZstdDecompressor()
    try:
        data = decompressor.decompress(payload, max_length=size + 1)
    except zstd.ZstdError:
        return None
    if not decompressor.eof:
        return None
    return data


def unpack_lz4(payload: bytes, size: int) -> bytes | None:
    """Decompress an LZ4 block that should give `size` bytes. Return None if the block is damaged or gives too much.

    A block is a list of sequences. Each sequence has a token with two lengths, then literal bytes, and then a *match*,
    which repeats some of the earlier output. The package lz4 is faster, but needs a C compiler on the newer Pythons.
    """
    if not 0 < size < min(BINARY_LIMIT, _LZ4_BEST_RATIO * len(payload)):
        return None
    data = bytearray()
    at = 0
    try:
        while True:
            literal_length, match_length = divmod(payload[at], 16)
            at += 1
            if literal_length == _LZ4_MORE:
                more, at = _read_lz4_length(payload, at)
                literal_length += more
            data += payload[at : at + literal_length]
            at += literal_length
            # The last sequence has no match.
            if at == len(payload):
                return bytes(data)
            distance = payload[at] | payload[at + 1] << 8
            at += 2
            if match_length == _LZ4_MORE:
                more, at = _read_lz4_length(payload, at)
                match_length += more
            match_length += _LZ4_SHORTEST_MATCH
            if not 0 < distance <= len(data) or len(data) + match_length > size:
                return None
            start = len(data) - distance
            match = data[start : start + match_length]
            # A match may overlap the bytes that it produces, which repeats them.
            if distance < match_length:
                match = (match * (match_length // distance + 1))[:match_length]
            data += match
    except IndexError:
        return None


def _read_lz4_length(payload: bytes, at: int) -> tuple[int, int]:
    """Return the sum of the bytes up to and including the first byte below 255, and the offset after those bytes."""
    length = 0
    while payload[at] == 255:
        length += 255
        at += 1
    return length + payload[at], at + 1
