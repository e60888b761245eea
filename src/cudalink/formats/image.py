"""What the readers return. None always means "could not be read", never "absent"."""

from __future__ import annotations

import functools

from cudalink.arch import Arch, Release
from cudalink.records import Frozen


class Damaged(Exception):
    """The bytes are in a known format, and break its rules. The text completes "the input ...", with any
    remedy after a semicolon.
    """


class KernelResources(Frozen):
    """Registers per thread, and bytes of static shared memory per block."""

    registers: int | None
    shared_memory: int


class Symbols(Frozen):
    """The names in one image. `strong` and `weak` are those that other inputs can see."""

    kernels: frozenset[str]
    strong: frozenset[str]
    weak: frozenset[str]
    undefined: frozenset[str]


class Image:
    """One cubin, PTX text or LTO-IR module. The base class stands for an image that no reader recognises."""

    kind: str | None = None
    arch: Arch | None = None
    relocatable: bool | None = None

    @functools.cached_property
    def toolkit(self) -> Release | None:
        """The release that produced it."""
        return None

    @property
    def needs(self) -> Release | None:
        """The oldest linker that is sure to read it."""
        return self.toolkit

    @functools.cached_property
    def symbols(self) -> Symbols | None:
        return None

    def resources(self) -> dict[str, KernelResources] | None:
        return None

    def text(self) -> bytes | None:
        """The text of a PTX image."""
        return None

    def serves(self, target: Arch) -> bool:
        return self.arch is not None and self.arch.serves(target, machine_code=self.kind == "cubin")


class Unit(Frozen):
    """One translation unit: a bare image, or the alternative images of one fatbin.

    `member` names it within an archive. `whole_program` marks a host object compiled without ``-dc``.
    """

    images: tuple[Image, ...]
    member: str = ""
    whole_program: bool = False

    def pick(self, target: Arch, *, lto: bool) -> Image | None:
        """The image that a linker takes for `target`."""
        if len(self.images) == 1:
            return self.images[0] if self.images[0].serves(target) else None
        order = ("ptx", "cubin", "ltoir") if lto else ("ltoir", "ptx", "cubin")
        usable = [
            (order.index(i.kind), i.arch.number, i) for i in self.images if i.kind and i.arch and i.serves(target)
        ]
        return max(usable, key=lambda row: row[:2])[2] if usable else None

    def symbols(self, target: Arch) -> Symbols | None:
        """The names in the image for `target`, or failing that in any readable one."""
        if len(self.images) == 1:
            return self.images[0].symbols
        candidates = (self.pick(target, lto=False), *self.images)
        return next((image.symbols for image in candidates if image and image.symbols), None)
