"""Which kernels use dynamic shared memory, which C++ declares as an ``extern __shared__`` array.

PTX and relocatable cubins name the array. In a finished cubin its address is a plain number, and a kernel that uses the
array can have the same bytes as a kernel that does not. So a build finds these kernels in its PTX or in its inputs, and
stores their names with its result.

For a finished cubin that comes with no such names, `classify_kernels` reads the machine code. That shows that most
kernels do not use the array, and that a few kernels do. The remaining kernels are *undecided*.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

from cudalink import formats
from cudalink.formats import instructions
from cudalink.formats.cubin import Cubin
from cudalink.formats.image import Damaged, Image, images_of
from cudalink.formats.nv_info import Attribute, records
from cudalink.formats.resources import static_shared_memory
from cudalink.formats.source import Source

if TYPE_CHECKING:
    from cudalink.formats.ptx import Users

# The tools align a kernel's section of shared memory to this, or to more, if dynamic shared memory may follow it.
_ALIGNMENT = 16
_DECLARATION_IN_PTX = rb"\.extern\s++\.shared\b"


def kernels_in_ptx(text: bytes) -> tuple[str, ...] | None:
    """Return the kernels that use dynamic shared memory, or None if the PTX declares none."""
    users = _users_in_ptx(text)
    return None if users is None else tuple(sorted(users.kernels))


def functions_in(image: Image) -> set[str]:
    """Return the kernels and functions of a link's input that use dynamic shared memory. LTO-IR cannot be read."""
    image = image.unpacked()
    if isinstance(image, Cubin):
        return image.functions_naming_dynamic_shared_memory()
    users = _users_in_ptx(image.text() or b"")
    return set() if users is None else users.kernels | users.others


def _users_in_ptx(text: bytes) -> Users | None:
    if not re.search(_DECLARATION_IN_PTX, text):
        return None
    # Most builds, and most cache hits, need no reader of PTX.
    from cudalink.formats import ptx

    return ptx.users_of_dynamic_shared_memory(text)


def kernels_of(cubin: Cubin, source: Source) -> Collection[str]:
    """Return the kernels of a finished cubin that are known to use dynamic shared memory.

    `source` is the code that holds the cubin. If the cubin's build stored no names, the PTX of that build is read where
    it is at hand: a fatbin may have the PTX, and a cubin with line numbers has a copy.
    """
    for users in source.facts.dynamic_shared:
        if cubin.arch is not None and users.arch_number == cubin.arch.number:
            return users.kernels
    evident, undecided = classify_kernels(cubin)
    if undecided:
        # The PTX is not what runs, so a fault in it is no reason to refuse the cubin.
        with contextlib.suppress(Damaged):
            return evident.union(kernels_in_ptx(_ptx_of(cubin, source)) or ())
    return evident


def _ptx_of(cubin: Cubin, source: Source) -> bytes:
    for image in images_of(source.units):
        if image.kind == "ptx" and image.arch == cubin.arch:
            return image.text() or b""
    return cubin.elf.section(".nv_debug_ptx_txt").replace(b"\0", b"\n")


def classify_kernels(cubin: Cubin) -> tuple[set[str], set[str]]:
    """Return the kernels that a finished cubin proves to use dynamic shared memory, and the undecided kernels.

    A kernel that uses the memory has an aligned section of shared memory, but so do many other kernels in its cubin.
    The proof is a store to shared memory by a kernel that has no static shared memory, and that does not use the shared
    memory that the driver reserves.
    """
    evident: set[str] = set()
    undecided: set[str] = set()
    if cubin.arch is None or cubin.relocatable or not cubin.elf.has_section_starting(".nv.shared."):
        return evident, undecided
    can_read_code = instructions.is_readable(cubin.arch)
    sections = cubin.elf.sections_by_name()
    for kernel in cubin.kernel_symbols:
        shared = sections.get(f".nv.shared.{kernel.name}")
        if shared is None or shared.alignment < _ALIGNMENT:
            continue
        info = sections.get(f".nv.info.{kernel.name}")
        attributes = dict(records(cubin.elf.content(info))) if info else {}
        has_other_memory = static_shared_memory(cubin, shared.size) or Attribute.USES_RESERVED_MEMORY in attributes
        if can_read_code and not has_other_memory and instructions.stores_to_shared(cubin.code_of(kernel)):
            evident.add(kernel.name)
        else:
            undecided.add(kernel.name)
    return evident, undecided


def has_undecided_kernels(code: bytes) -> bool:
    """Detect a finished cubin that does not show, for some kernel, whether it uses dynamic shared memory."""
    # The checks of a result report any damage.
    with contextlib.suppress(Damaged):
        cubin = formats.read_image(code, "cubin")
        return isinstance(cubin, Cubin) and bool(classify_kernels(cubin)[1])
    return False
