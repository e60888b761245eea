"""Compressed images in fatbins, which have to unpack on every Python with no package that needs a C compiler."""

import contextlib
import random
import sys

import pytest
from support import KERNEL, NVRTC, build, needs, needs_nvcc, needs_nvfatbin

from cudalink import InputError, Linker, LinkError, ObjectCode, make_fatbin
from cudalink.formats import fatbin

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


@needs_nvcc
@pytest.mark.parametrize("mode", ["speed", "size"], ids=["lz4", "zstd"])
@pytest.mark.parametrize("code", ["sm_80", "compute_80"])
def test_what_nvcc_packs_is_read(nvcc, mode, code):
    flags = ("-fatbin", "-rdc=true", f"-gencode=arch=compute_80,code={code}", f"-compress-mode={mode}")
    packed = nvcc(KERNEL, ".fatbin", *flags).read_bytes()
    assert ObjectCode.from_fatbin(packed).info.kernels == ("store",)
    with pytest.raises(InputError, match="a compressed image in it does not unpack"):
        Linker(ObjectCode.from_fatbin(packed[:-200] + bytes(200)))


def test_lz4_agrees_with_the_library():
    block = pytest.importorskip("lz4.block")
    chance = random.Random(1)
    for data in (build(KERNEL).code, build(KERNEL, "ptx").code, chance.randbytes(1000), bytes(70_000), b"abc" * 999):
        packed = block.compress(data, store_size=False)
        assert fatbin.unpack_lz4(packed, len(data)) == data
        for _ in range(100):
            damaged = bytearray(packed[: chance.choice([None, chance.randrange(1, len(packed))])])
            damaged[chance.randrange(len(damaged))] = chance.randrange(1, 256)
            ours = fatbin.unpack_lz4(bytes(damaged), len(data))
            # The library also refuses a match that ends too near the end.
            with contextlib.suppress(block.LZ4BlockError):
                assert ours in (block.decompress(bytes(damaged), uncompressed_size=len(data)), None)


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (b"\x21ab\x02\x00\x10c", b"abababac"),
        (b"\x21ab\x00\x00\x10c", None),
        (b"\x21ab\x03\x00\x10c", None),
        (b"\x2fab\x02\x00\xff\x00\x10c", None),
        (b"\x21ab\x02\x00\x20c", None),
        (b"\x21ab\x02\x00", None),
    ],
    ids=["whole", "no distance", "before the start", "too long", "cut in literals", "cut after a match"],
)
def test_lz4(payload, expected):
    assert fatbin.unpack_lz4(payload, 8) == expected


def test_zstd_stops_at_the_size_and_needs_a_whole_frame():
    packed = zstd.compress(bytes(1000), options={zstd.CompressionParameter.checksum_flag: 1})
    assert fatbin.unpack_zstd(packed, 1000) == bytes(1000)
    assert fatbin.unpack_zstd(packed, 10) is None
    assert fatbin.unpack_zstd(packed[:-1], 1000) is None
    assert fatbin.unpack_zstd(b"not a frame", 1000) is None


@needs_nvfatbin
@needs(NVRTC >= (13, 0), "cubins in the newer format")
def test_an_input_that_nvfatbin_refuses_is_named():
    cubin = bytearray(build(KERNEL).code)
    # This is the ELF header's ABI.
    cubin[7] = 0x7F
    with pytest.raises(LinkError, match="refused 'odd.cubin'"):
        make_fatbin(build(KERNEL, arch="sm_90"), ObjectCode.from_cubin(bytes(cubin), name="odd.cubin"))
