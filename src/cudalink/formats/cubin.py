"""Cubins: ELF files for machine 190."""

from __future__ import annotations

import functools
import struct

from cudalink.arch import Arch, Release
from cudalink.formats.elf import Elf
from cudalink.formats.image import Image, KernelResources, Symbols
from cudalink.formats.text import release_in

MACHINE = b"\xbe\0"
_LOCAL, _GLOBAL = 0, 1
_FUNCTION, _SECTION, _FILE = 2, 3, 4
_UNDEFINED, _COMMON = 0, 0xFFF2
_ENTRY, _SHARED, _SPACE_MASK = 0x10, 0x40, 0xE0
_RESERVED = ("__nv_reservedSMEM", ".nv.")  # the assembler's own symbols
_SIZED_ATTRIBUTE, _REGISTER_COUNT = 4, 0x2F


class Cubin(Image):
    """Layouts 7 (CUDA 12) and 8 (CUDA 13, and sm_100 up) are read. Of another, only the length is checked."""

    kind = "cubin"

    def __init__(self, data: bytes) -> None:
        self._elf = elf = Elf(data)
        self._layout = data[8]
        if self._layout == 7:
            self.arch = Arch(elf.flags & 0xFF, "a" if elf.flags & 0x800 else "")
        elif self._layout == 8:
            number = elf.flags >> 8 & 0xFF
            # The suffix is recorded in the command lines of the tools that built it.
            suffix = elf.section(".note.nv.tkinfo").partition(b"-arch sm_%d" % number)[2][:1]
            self.arch = Arch(number, suffix.decode() if suffix in (b"a", b"f") else "")
        if self.arch is not None:
            self.relocatable = {1: True, 2: False}.get(elf.type)

    @functools.cached_property
    def toolkit(self) -> Release | None:
        if self.arch is None:
            return None
        if self._layout == 7:
            number = self._elf.version
        else:
            number = int.from_bytes(self._elf.section(".note.nv.cuinfo")[28:32], "little")
        return divmod(number, 10) if 100 <= number < 1000 else release_in(self._elf.section(".note.nv.tkinfo"))

    @functools.cached_property
    def symbols(self) -> Symbols | None:
        if self.arch is None:
            return None
        kernels, strong, weak, undefined = [], [], [], []
        names, rows = self._elf.symbols()
        for offset, info, other, section, _, _ in rows:
            binding, kind = divmod(info, 16)
            if kind in (_SECTION, _FILE):
                continue
            if section == _UNDEFINED:
                if binding == _GLOBAL and other & _SPACE_MASK != _SHARED:
                    undefined.append(names[offset])
                continue
            if kind == _FUNCTION and other & _ENTRY:
                kernels.append(names[offset])
            if binding == _GLOBAL and section != _COMMON:
                strong.append(names[offset])
            elif binding != _LOCAL:
                weak.append(names[offset])
        tables = (frozenset(n for n in table if not n.startswith(_RESERVED)) for table in (strong, weak, undefined))
        return Symbols(frozenset(kernels), *tables)

    def resources(self) -> dict[str, KernelResources] | None:
        if self.arch is None:
            return None
        registers = self._register_counts()
        names, rows = self._elf.symbols()
        kernels = {
            names[offset]: registers.get(index)
            for index, (offset, info, other, section, _, _) in enumerate(rows)
            if info % 16 == _FUNCTION and other & _ENTRY and section != _UNDEFINED
        }
        return {k: KernelResources(count, self._elf.section_size(f".nv.shared.{k}")) for k, count in kernels.items()}

    def _register_counts(self) -> dict[int, int]:
        """Registers by symbol index, from the (format, attribute, size) records of .nv.info."""
        info, at, counts = self._elf.section(".nv.info"), 0, {}
        while at + 4 <= len(info):
            form, attribute, size = struct.unpack_from("<BBH", info, at)
            if form == _SIZED_ATTRIBUTE and attribute == _REGISTER_COUNT and at + 12 <= len(info):
                symbol, count = struct.unpack_from("<II", info, at + 4)
                counts[symbol] = count
            at += 4 + (size if form == _SIZED_ATTRIBUTE else 0)
        return counts
