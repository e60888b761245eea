"""The summary behind `ObjectCode.info`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cudalink import formats
from cudalink.formats.cubin import Cubin
from cudalink.formats.image import Damaged, Image, Unit, archs_of, images_of
from cudalink.formats.resources import KernelResources, ResourcesByName, read_resources
from cudalink.formats.source import Origin, restore_suffixes


@dataclass(frozen=True)
class CodeInfo:
    """What can be read from code with no GPU. A field that cannot be read is None.

    `arch` is set when there is exactly one in `archs`. For a container, the names are those of all its images.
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
    try:
        units = formats.read(data, kind).units
        restore_suffixes(units, origins)
        return _summarise(units, kind, lowered)
    except Damaged:
        return CodeInfo(kind)


def _summarise(units: Sequence[Unit], kind: str, lowered: Mapping[Any, Any]) -> CodeInfo:
    images = images_of(units)
    info = CodeInfo(
        kind,
        archs=_archs(images),
        toolkit=max((image.toolkit for image in images if image.toolkit), default=None),
        relocatable=_relocatable(units, images),
        has_ltoir=_has_ltoir(images),
    )
    if info.archs and len(info.archs) == 1:
        info = replace(info, arch=info.archs[0])
    if kind == "cubin" and isinstance(images[0], Cubin) and images[0].arch:
        info = replace(info, resources=ResourcesByName(read_resources(images[0]).items(), lowered))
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


def _archs(images: list[Image]) -> tuple[str, ...] | None:
    archs = archs_of(images)
    if images and not archs:
        return None
    return tuple(map(str, archs))


def _relocatable(units: Sequence[Unit], images: list[Image]) -> bool | None:
    answers = {image.relocatable for image in images}
    if False in answers or any(unit.whole_program for unit in units):
        return False
    if answers == {True}:
        return True
    return None


def _has_ltoir(images: list[Image]) -> bool | None:
    kinds = {image.kind for image in images}
    if "ltoir" in kinds:
        return True
    if None in kinds:
        return None
    return False
