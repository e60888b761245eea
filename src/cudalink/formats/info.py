"""The summary of compiled code that `ObjectCode.info` returns and that `cudalink inspect` prints.

`summarise` asks each image in the code the same questions, and combines the answers into one `CodeInfo`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cudalink import formats
from cudalink.formats.cubin import Cubin
from cudalink.formats.image import CodeUnit, Damaged, Image, archs_of, images_of
from cudalink.formats.resources import KernelResources, ResourcesByName, read_resources
from cudalink.formats.source import Origin, restore_suffixes


@dataclass(frozen=True)
class CodeInfo:
    """What can be read from compiled code with no GPU. `ObjectCode.info` returns this record.

    A field that cannot be read is None, and for damaged code that is every field except `kind`. For a fatbin, a host
    object or an archive, the fields describe all the code in it together.

    Attributes:
        kind: The `code_type` of the code, such as "cubin" or "ptx".
        arch: The architecture, such as "sm_90a". It is None if the code has several architectures.
        archs: All the architectures, with the newest last.
        toolkit: The CUDA release that produced the code, such as (12, 9). If there are several, this is the newest.
        relocatable: Whether the code can be linked with other code. PTX and LTO-IR always can.
        has_ltoir: Whether the code has LTO-IR, which link-time optimisation needs.
        kernels: The sorted, mangled names of the kernels. LTO-IR hides its names, except for the kernels of NVVM IR
            that cudalink compiled.
        defined_symbols: The sorted, mangled names that the code defines for other code to use.
        undefined_symbols: The sorted, mangled names that the code needs and does not define.
        resources: For a cubin, a dict from each kernel's symbol to its `KernelResources`. A kernel can also be looked
            up by any name that `ObjectCode.get_kernel` takes. The figures of a relocatable cubin are not final.

    Example:
        >>> source = "__global__ void fill(int *p) { *p = 1; }"
        >>> info = Program(source, "c++", ProgramOptions(arch="sm_80")).compile("cubin").info
        >>> info.kind, info.arch, info.relocatable, info.kernels
        ('cubin', 'sm_80', False, ('_Z4fillPi',))
        >>> info.resources["fill"].shared_memory
        0
    """

    kind: str
    arch: str | None = None
    archs: tuple[str, ...] | None = None
    toolkit: tuple[int, int] | None = None
    relocatable: bool | None = None
    has_ltoir: bool | None = None
    kernels: tuple[str, ...] | None = None
    defined_symbols: tuple[str, ...] | None = None
    undefined_symbols: tuple[str, ...] | None = None
    resources: dict[str, KernelResources] | None = None


def summarise(data: bytes, kind: str, origins: Sequence[Origin], lowered: Mapping[Any, Any]) -> CodeInfo:
    """Return the summary of some code of the given kind. For damaged code, the summary has only the kind.

    `origins` is what the code remembers of its build, and `lowered` maps its name expressions to their symbols.
    """
    try:
        units = formats.read(data, kind).units
        restore_suffixes(units, origins)
        return _summarise_units(units, kind, lowered)
    except Damaged:
        return CodeInfo(kind)


def _summarise_units(units: Sequence[CodeUnit], kind: str, lowered: Mapping[Any, Any]) -> CodeInfo:
    images = images_of(units)
    info = CodeInfo(
        kind,
        archs=_arch_names(images),
        toolkit=max((image.toolkit for image in images if image.toolkit), default=None),
        relocatable=_is_relocatable(units, images),
        has_ltoir=_has_ltoir(images),
    )
    if info.archs and len(info.archs) == 1:
        info = replace(info, arch=info.archs[0])
    if kind == "cubin" and isinstance(images[0], Cubin) and images[0].arch:
        info = replace(info, resources=ResourcesByName(read_resources(images[0]).items(), lowered))
    # If the symbols of any unit are hidden, the lists would be incomplete, so they stay None.
    if not all(any(image.symbols for image in unit.images) for unit in units):
        return info
    tables = [image.symbols for image in images if image.symbols]
    kernels = {name for table in tables for name in table.kernels}
    defined = {name for table in tables for name in table.defined}
    undefined = {name for table in tables for name in table.undefined} - defined
    return replace(
        info,
        kernels=tuple(sorted(kernels)),
        defined_symbols=tuple(sorted(defined)),
        undefined_symbols=tuple(sorted(undefined)),
    )


def _arch_names(images: list[Image]) -> tuple[str, ...] | None:
    """Return the names of the images' architectures, or None if there are images and no architecture can be read."""
    archs = archs_of(images)
    if images and not archs:
        return None
    return tuple(map(str, archs))


def _is_relocatable(units: Sequence[CodeUnit], images: list[Image]) -> bool | None:
    """Return False if any of the code is not relocatable, True if all of it is, and None if that is not known."""
    answers = {image.relocatable for image in images}
    if False in answers or any(unit.whole_program for unit in units):
        return False
    if answers == {True}:
        return True
    return None


def _has_ltoir(images: list[Image]) -> bool | None:
    """Return whether any image is LTO-IR, or None if only an unknown image could be."""
    kinds = {image.kind for image in images}
    if "ltoir" in kinds:
        return True
    if None in kinds:
        return None
    return False
