"""A reader for LTO-IR, the intermediate code that a link with link-time optimisation (LTO) takes.

Only the header can be read, which gives the architecture and the toolkit. So the symbols of LTO-IR are unknown, except
that cudalink remembers the kernels of the LTO-IR that it compiles from NVVM IR.
"""

import struct

from cudalink.arch import Arch, Release
from cudalink.formats.image import Damaged, Image

MAGIC = b"\xed\x43\x4e\x7f"
_HEADER_SIZE = 24
# The header is followed by pairs of a tag and a value. Reading stops at a value that does not fit in such a pair.
_ARCH_TAG, _SUFFIX_A_TAG, _LONG_VALUE = 1, 0x20, 0xFFFF
# Byte 7 of the header, as written by the NVRTC of each release.
_RELEASES: dict[int, Release] = {
    51: (12, 0), 53: (12, 1), 58: (12, 2), 63: (12, 3), 71: (12, 4), 83: (12, 5), 84: (12, 6), 89: (12, 8),
    93: (12, 9), 98: (13, 0), 107: (13, 1), 114: (13, 2), 115: (13, 3), 120: (13, 4), 131: (13, 5),
}  # fmt: skip


class LtoIr(Image):
    """An LTO-IR module. Its header records the suffix "a" of an architecture, but not the suffix "f"."""

    kind = "ltoir"

    def __init__(self, data: bytes) -> None:
        if len(data) < _HEADER_SIZE:
            raise Damaged("is truncated: it ends inside its LTO-IR header")
        self._release_byte = data[7]
        start, _, end = struct.unpack_from("<HHI", data, 12)
        # The tags lie from `start` to `end`. With another version of the header, the architecture stays unknown.
        if data[4] != 1 or start != _HEADER_SIZE:
            return
        if end + 4 >= len(data) and self.toolkit:
            raise Damaged("is truncated: nothing follows its LTO-IR header")
        tags: dict[int, int] = {}
        for at in range(start, min(end, len(data)) - 3, 4):
            tag, value = struct.unpack_from("<HH", data, at)
            if value == _LONG_VALUE:
                break
            tags.setdefault(tag, value)
        # sm_80 is stored as 800.
        if tags.get(_ARCH_TAG, 0) >= 100:
            self.arch = Arch(tags[_ARCH_TAG] // 10, "a" if tags.get(_SUFFIX_A_TAG) else "")

    @property
    def relocatable(self) -> bool:
        return True

    @property
    def toolkit(self) -> Release | None:
        return _RELEASES.get(self._release_byte)
