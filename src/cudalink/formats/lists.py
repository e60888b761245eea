"""A list of byte strings as cudalink stores it: a count, the sizes, then the items."""

import struct
from collections.abc import Sequence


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
