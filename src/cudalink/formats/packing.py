"""The two ways in which a fatbin compresses an image. Each gives None for bytes that do not unpack within `size`."""

import sys

from cudalink.formats.files import BINARY_LIMIT

_LZ4_BEST_RATIO = 256
_LZ4_SHORTEST_MATCH = 4
_LZ4_MORE = 15


def unpack_zstd(payload: bytes, size: int) -> bytes | None:
    """Raises ImportError where the package is not installed."""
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
    """A block is a row of sequences: a token with two lengths, literal bytes, and a match in the earlier output.

    The package lz4 is faster, but needs a C compiler on the newer Pythons.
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
                more, at = _read_length(payload, at)
                literal_length += more
            data += payload[at : at + literal_length]
            at += literal_length
            # The last sequence has no match.
            if at == len(payload):
                return bytes(data)
            distance = payload[at] | payload[at + 1] << 8
            at += 2
            if match_length == _LZ4_MORE:
                more, at = _read_length(payload, at)
                match_length += more
            match_length += _LZ4_SHORTEST_MATCH
            if not 0 < distance <= len(data) or len(data) + match_length > size:
                return None
            start = len(data) - distance
            match = data[start : start + match_length]
            # A match that runs into itself repeats.
            if distance < match_length:
                match = (match * (match_length // distance + 1))[:match_length]
            data += match
    except IndexError:
        return None


def _read_length(payload: bytes, at: int) -> tuple[int, int]:
    """The sum of the bytes up to the first that is below 255, and the offset after them."""
    length = 0
    while payload[at] == 255:
        length += 255
        at += 1
    return length + payload[at], at + 1
