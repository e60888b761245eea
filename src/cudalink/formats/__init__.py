"""Readers for the formats that CUDA code comes in: cubins, PTX, LTO-IR, fatbins, host objects and archives.

cudalink reads these formats itself for two reasons. The native linkers crash on some damaged inputs and silently drop
others, so inputs are checked before a linker sees them. And a kernel's parameters, resources and launch requirements
can be read from its code, with no GPU.

NVIDIA publishes few of these formats. A reader therefore treats what it does not recognise as unknown, and never as a
fault. It raises `Damaged` only for bytes that are in a known format and break the rules of that format.

This module has the entry points: `sniff` detects the kind of some bytes, and `read` checks the bytes and finds the
code in them. The other files, in reading order:

- image.py: what all readers return, such as `Image` and `Symbols`.
- source.py: one input of a build, with its name and with what is known about how it was built.
- text.py: converting source text to UTF-8, and other small conversions of bytes.
- elf.py and cubin.py: ELF files in general, and cubins, which hold machine code.
- ptx.py and ltoir.py: the two intermediate formats.
- fatbin.py: the containers, which are fatbins, host objects and archives.
- info.py and resources.py: the summary that `ObjectCode.info` returns, and each kernel's registers and memory.
- launch_needs.py and variables.py: what a launch has to know about a kernel, and which variables the kernel uses.
- names.py: mangled C++ names.
- cpp_types.py, dwarf.py and layouts.py: the types of a kernel's parameters, and reading them from debug information.

Every cache hit imports this module, so ptx.py and fatbin.py are imported only when an input needs them.
"""

from typing import NamedTuple

from cudalink import files
from cudalink.errors import InputError
from cudalink.formats import cubin, elf, ltoir, text
from cudalink.formats.image import CodeUnit, Damaged, Image, images_of

# How a message refers to each kind of code.
NOUNS = {
    "cubin": "a cubin",
    "ptx": "PTX",
    "ltoir": "LTO-IR",
    "fatbin": "a fatbin",
    "object": "a host object",
    "library": "an archive",
}
BITCODE_ADVICE = "is LLVM bitcode, which no linker takes; compile it first with Program(code, 'nvvm').compile('ltoir')"
_KINDS_BY_MAGIC = {
    ltoir.MAGIC: "ltoir",
    b"\x50\xed\x55\xba": "fatbin",
    b"!<arch>\n": "library",
    b"!<thin>\n": "library",
    b"\x64\x86": "object",  # COFF for x86-64
    b"\x64\xaa": "object",  # COFF for Arm
}
_SHORTEST_INPUT = 8
_SHORTEST_ELF = 64


class Contents(NamedTuple):
    """What `read` finds in an input.

    Attributes:
        data: The bytes to pass to a native library. PTX has been converted to ASCII; other kinds are unchanged.
        units: The translation units in those bytes.
    """

    data: bytes
    units: tuple[CodeUnit, ...]


def read(data: bytes, kind: str) -> Contents:
    """Check an input of the given kind, such as "cubin", and find the code in it.

    Only headers and tables are read here. Symbols are read, and compressed images are unpacked, on first use.

    Raises:
        Damaged: The input is empty, truncated, damaged, too large once it is unpacked, or of another kind.
    """
    if not data:
        raise Damaged("is empty")
    size = len(data)
    if size < _SHORTEST_INPUT or (size < _SHORTEST_ELF and data.startswith(elf.MAGIC)):
        raise Damaged(f"is truncated: it has only {size} bytes")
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
    image: Image
    if found == "cubin" and elf.is_elf64(data):
        image = cubin.Cubin(data)
    elif found == "ltoir":
        image = ltoir.LtoIr(data)
    else:
        image = Image()
    return Contents(data, (CodeUnit((image,)),))


def read_image(data: bytes, kind: str) -> Image:
    """Read a cubin, PTX or LTO-IR as `read` does, and return its only image."""
    return read(data, kind).units[0].images[0]


def sniff(data: bytes) -> str | None:
    """Detect the kind of an input from its content. Return a key of `NOUNS`, or None for an unknown format."""
    if kind := sniff_binary(data):
        return kind
    from cudalink.formats import ptx

    if ptx.is_ptx(text.to_utf8(data, errors="replace")):
        return "ptx"
    return None


def sniff_binary(data: bytes) -> str | None:
    """Detect the kind of a binary input from its first 20 bytes. Return None for text or an unknown format."""
    if data.startswith(elf.MAGIC):
        return "cubin" if cubin.is_for_gpu(data) else "object"
    for magic, kind in _KINDS_BY_MAGIC.items():
        if data.startswith(magic):
            return kind
    return None


def is_bitcode(data: bytes) -> bool:
    """Return whether the bytes are LLVM bitcode, which is the binary form of NVVM IR."""
    return data.startswith((b"BC\xc0\xde", b"\xde\xc0\x17\x0b"))


def blame(label: str, damage: Damaged) -> InputError:
    """Return the error that tells the user about a damaged input. `label` is how messages name that input."""
    has_remedy = ";" in str(damage)
    remedy = "" if has_remedy else " Build or copy it again."
    return InputError(f"{label} {damage}.{remedy}")


class blaming:
    """A context manager that turns `Damaged` into an InputError that names the input.

    The readers do not know the names of inputs, so their callers supply them: ``with blaming("'a.cubin'"): ...``.
    """

    def __init__(self, label: str) -> None:
        self._label = label

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, Damaged):
            raise blame(self._label, error) from None


def _read_ptx(data: bytes) -> Contents:
    from cudalink.formats import ptx

    data = ptx.to_ascii(text.clean(data))
    return Contents(data, (CodeUnit((ptx.Ptx(data),)),))


def _read_container(data: bytes, kind: str) -> list[CodeUnit]:
    from cudalink.formats import fatbin

    if kind == "library":
        return fatbin.read_archive(data)
    if kind == "object":
        return fatbin.read_object(data)
    return fatbin.read_fatbins(data)


def _check_unpacked_size(units: tuple[CodeUnit, ...]) -> None:
    """Refuse a container whose compressed images would exceed the limits on size, before any image is unpacked."""
    images = images_of(units)
    ptx_size = sum(image.unpacked_size() for image in images if image.kind == "ptx")
    total_size = sum(image.unpacked_size() for image in images)
    for size, limit in ((ptx_size, files.SOURCE_LIMIT), (total_size, files.BINARY_LIMIT)):
        if size > limit:
            allowed = files.LIMITS_IN_WORDS[limit]
            raise Damaged(f"unpacks to {size} bytes, over the limit of {allowed}; split it into smaller parts")
