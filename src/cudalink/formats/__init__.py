"""Readers of bytes. NVIDIA publishes few of these formats, so what is not recognised is unknown and never a fault."""

from typing import NamedTuple

from cudalink import files
from cudalink.errors import InputError
from cudalink.formats import cubin, elf, ltoir, text
from cudalink.formats.image import Damaged, Image, Unit, images_of

NOUNS = {
    "cubin": "a cubin",
    "ptx": "PTX",
    "ltoir": "LTO-IR",
    "fatbin": "a fatbin",
    "object": "a host object",
    "library": "an archive",
}
BITCODE_ADVICE = "is LLVM bitcode, which no linker takes; compile it first with Program(code, 'nvvm').compile('ltoir')"
_MAGICS = {
    ltoir.MAGIC: "ltoir",
    b"\x50\xed\x55\xba": "fatbin",
    b"!<arch>\n": "library",
    b"!<thin>\n": "library",
    b"\x64\x86": "object",  # COFF for x86-64
    b"\x64\xaa": "object",  # COFF for Arm
}
_SHORTEST = 8
_SHORTEST_ELF = 64


class Contents(NamedTuple):
    """The bytes to hand to a native library, and their translation units."""

    data: bytes
    units: tuple[Unit, ...]


def sniff_binary(data: bytes) -> str | None:
    """Tell a binary's kind from its first 20 bytes."""
    if data.startswith(elf.MAGIC):
        return "cubin" if cubin.is_for_gpu(data) else "object"
    for magic, kind in _MAGICS.items():
        if data.startswith(magic):
            return kind
    return None


def is_bitcode(data: bytes) -> bool:
    """Whether NVVM IR is in its binary form."""
    return data.startswith((b"BC\xc0\xde", b"\xde\xc0\x17\x0b"))


def sniff(data: bytes) -> str | None:
    """Tell the kind of an input from its content."""
    if kind := sniff_binary(data):
        return kind
    from cudalink.formats import ptx

    if ptx.is_ptx(text.to_utf8(data, errors="replace")):
        return "ptx"
    return None


def read(data: bytes, kind: str) -> Contents:
    """Check an input of the given kind, and find what is in it. Raises `Damaged`."""
    if not data:
        raise Damaged("is empty")
    if len(data) < _SHORTEST or (data.startswith(elf.MAGIC) and len(data) < _SHORTEST_ELF):
        raise Damaged(f"is truncated: it has only {len(data)} bytes")
    if kind == "ptx" and is_bitcode(data):
        raise Damaged(BITCODE_ADVICE)
    found = sniff_binary(data) if kind == "ptx" else sniff(data)
    if found is not None and found != kind:
        raise Damaged(f"was given as {NOUNS[kind]}, but holds {NOUNS[found]}; use ObjectCode.from_{found}")
    if kind == "ptx":
        return _read_ptx(data)
    if found in ("fatbin", "object", "library"):
        units = tuple(_read_container(data, kind))
        _check_unpacked_size(units)
        return Contents(data, units)
    image = Image()
    if found == "ltoir":
        image = ltoir.LtoIr(data)
    elif found == "cubin" and elf.is_elf64(data):
        image = cubin.Cubin(data)
    return Contents(data, (Unit((image,)),))


def _read_ptx(data: bytes) -> Contents:
    from cudalink.formats import ptx

    data = ptx.to_ascii(text.clean(data))
    return Contents(data, (Unit((ptx.Ptx(data),)),))


def _read_container(data: bytes, kind: str) -> list[Unit]:
    from cudalink.formats import fatbin

    if kind == "library":
        return fatbin.read_archive(data)
    if kind == "object":
        return fatbin.read_object(data)
    return fatbin.read_fatbins(data)


def _check_unpacked_size(units: tuple[Unit, ...]) -> None:
    images = images_of(units)
    of_ptx = sum(image.unpacked_size() for image in images if image.kind == "ptx")
    of_all = sum(image.unpacked_size() for image in images)
    for size, limit in ((of_ptx, files.SOURCE_LIMIT), (of_all, files.BINARY_LIMIT)):
        if size > limit:
            allowed = files.LIMITS_IN_WORDS[limit]
            raise Damaged(f"unpacks to {size} bytes, over the limit of {allowed}; split it into smaller parts")


def read_image(data: bytes, kind: str) -> Image:
    """The one image of a cubin, PTX or LTO-IR."""
    return read(data, kind).units[0].images[0]


def blame(label: str, damage: Damaged) -> InputError:
    has_remedy = ";" in str(damage)
    remedy = "" if has_remedy else " Build or copy it again."
    return InputError(f"{label} {damage}.{remedy}")


class blaming:
    """Within this context, `Damaged` becomes an InputError that names the input."""

    def __init__(self, label: str) -> None:
        self._label = label

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, Damaged):
            raise blame(self._label, error) from None
