"""The records of a cubin's .nv.info sections, in which ptxas tells the driver about its kernels."""

import struct
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

_HEAD = struct.Struct("<BBH")
_SIZED_FORM = 4


class Attribute(IntEnum):
    MAX_THREADS = 0x05
    REQUIRED_THREADS = 0x10
    FRAME_SIZE = 0x11
    STACK_SIZE = 0x12
    PARAMETER = 0x17
    REGISTER_COUNT = 0x2F
    REQUIRED_CLUSTER = 0x3D
    EXPLICIT_CLUSTER = 0x3E
    MAX_CLUSTER_BLOCKS = 0x3F
    USES_RESERVED_MEMORY = 0x41
    # Every parameter of a kernel has this form once they take more than 4 KiB.
    LARGE_PARAMETER = 0x45
    BARRIER_COUNT = 0x4C
    GRID_COUNTS_CLUSTERS = 0x5B


class Record(NamedTuple):
    attribute: int
    words: tuple[int, ...]


def records(section: bytes) -> Iterator[Record]:
    """Each starts with its form, its attribute and a number. That is the size of its body, or else its one value."""
    at = 0
    while at + _HEAD.size <= len(section):
        form, attribute, number = _HEAD.unpack_from(section, at)
        at += _HEAD.size
        if form != _SIZED_FORM:
            yield Record(attribute, (number,))
        elif at + number <= len(section):
            yield Record(attribute, struct.unpack_from(f"<{number // 4}I", section, at))
            at += number
