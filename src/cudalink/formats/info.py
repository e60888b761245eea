"""The summary behind `ObjectCode.info`."""

from __future__ import annotations

from cudalink import formats
from cudalink.formats.image import Damaged, KernelResources, Unit
from cudalink.records import Frozen


class CodeInfo(Frozen):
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


def summarise(data: bytes, kind: str) -> CodeInfo:
    try:
        return _summarise(formats.read(data, kind)[1], kind)
    except Damaged:
        return CodeInfo(kind)


def _summarise(units: list[Unit], kind: str) -> CodeInfo:
    images = [image for unit in units for image in unit.images]
    archs = tuple(map(str, sorted({i.arch for i in images if i.arch}, key=lambda arch: (arch.number, arch.suffix))))
    relocatable = {image.relocatable for image in images} | {False for unit in units if unit.whole_program}
    kinds = {image.kind for image in images}
    info = CodeInfo(
        kind,
        arch=archs[0] if len(archs) == 1 else None,
        archs=archs if archs or not images else None,
        toolkit=max((image.toolkit for image in images if image.toolkit), default=None),
        relocatable=False if False in relocatable else True if relocatable == {True} else None,
        has_ltoir=True if "ltoir" in kinds else None if None in kinds else False,
        resources=images[0].resources() if kind == "cubin" else None,
    )
    if not all(any(image.symbols for image in unit.images) for unit in units):
        return info
    tables = [image.symbols for image in images if image.symbols]
    defined = {name for table in tables for name in table.strong | table.weak}
    return info._replace(
        kernels=tuple(sorted({name for table in tables for name in table.kernels})),
        defined_symbols=tuple(sorted(defined)),
        undefined_symbols=tuple(sorted({name for table in tables for name in table.undefined} - defined)),
    )
