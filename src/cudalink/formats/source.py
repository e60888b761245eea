"""One input of a build, and questions about the inputs of a link."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudalink.arch import Arch
from cudalink.formats import blaming
from cudalink.formats.image import Symbols, Unit


class Source(NamedTuple):
    """`kind` is an ObjectCode format, or "c++", "header", "nvvm", or "lazy" for NVVM IR that is linked as needed.

    The input of a link also has a `label`, which is how messages name it, and its translation `units`.
    `kernels` is what its compiler knew of code whose symbols cannot be read back.
    """

    name: str
    kind: str
    data: bytes
    label: str = ""
    units: tuple[Unit, ...] = ()
    kernels: tuple[str, ...] | None = None


class Part(NamedTuple):
    """A translation unit, with the input that holds it."""

    source: Source
    unit: Unit

    @property
    def label(self) -> str:
        if self.unit.member:
            return f"{self.source.label} (member {self.unit.member})"
        return self.source.label

    def symbols(self, arch: Arch) -> Symbols | None:
        with blaming(self.label):
            return self.unit.symbols(arch)

    def wrong_arch(self, arch: Arch) -> str | None:
        """What to tell the user if none of its images can be linked for `arch`."""
        images = self.unit.images
        if self.unit.pick(arch, lto=True) or not all(image.arch for image in images):
            return None
        built_for = ", ".join(dict.fromkeys(str(image.arch) for image in images))
        return (
            f"{self.label} was built for {built_for}, which cannot be linked for {arch}. "
            f"Compile it with arch='{arch}', or link for the architecture that it has."
        )


def parts_of(sources: Sequence[Source]) -> Iterator[Part]:
    for source in sources:
        for unit in source.units:
            yield Part(source, unit)


def labels_of(sources: Sequence[Source]) -> str:
    return ", ".join(source.label for source in sources)
