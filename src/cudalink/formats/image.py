"""What the readers return. None always means "could not be read", never "absent"."""

import re
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from cudalink.arch import Arch, Release

# What the readers return. None always means "could not be read", never "absent".

# The driver supplies these functions, the names that are reserved for it, and the device runtime's entry points.
_SUPPLIED_BY_DRIVER = r"vprintf|malloc|free|__assertfail|__cuda_syscall\w*|__profile\w*|(?:cnp|cnpv2|cudaGraph)[A-Z]\w*"


def is_supplied_by_driver(name: str) -> bool:
    """Whether a symbol may stay undefined until the code is loaded."""
    return re.fullmatch(_SUPPLIED_BY_DRIVER, name) is not None


class Damaged(Exception):
    """The bytes are in a known format, and break its rules.

    The text completes the sentence "the input ...". A remedy may follow a semicolon.
    """


class Variable(NamedTuple):
    """`space` is "global", "const" or "shared". `size` is in bytes, and 0 if it is not given."""

    space: str
    size: int


class Value(NamedTuple):
    """A parameter or a result. `form` is "scalar", "float" or "struct", and `size` is in bytes.

    Compilers pass their floats as plain scalars, and widen what is narrower than 4 bytes.
    """

    form: str
    size: int


class Prototype(NamedTuple):
    """What is left of a device function's type once it is compiled. One that returns void has no `results`."""

    results: tuple[Value, ...]
    parameters: tuple[Value, ...]


class Symbols(NamedTuple):
    """The names in one image. `strong` and `weak` are those that other inputs can see.

    `variables` describes those of the strong, weak and undefined names that are not functions.
    `namesakes` are the names that more than one kernel has.
    """

    kernels: frozenset[str]
    strong: frozenset[str]
    weak: frozenset[str]
    undefined: frozenset[str]
    variables: Mapping[str, Variable]
    namesakes: frozenset[str] = frozenset()

    @property
    def defined(self) -> frozenset[str]:
        return self.strong | self.weak


class Image:
    """One cubin, PTX text or LTO-IR module. The base class stands for an image that no reader recognises."""

    kind: str | None = None
    arch: Arch | None = None

    @property
    def relocatable(self) -> bool | None:
        return None

    @property
    def toolkit(self) -> Release | None:
        """The release that produced it."""
        return None

    @property
    def needs(self) -> Release | None:
        """The oldest linker that is sure to read it."""
        return self.toolkit

    @property
    def symbols(self) -> Symbols | None:
        return None

    def prototype(self, name: str) -> Prototype | None:
        """That of a device function which the image defines or declares."""
        return None

    def text(self) -> bytes | None:
        """The text of a PTX image."""
        return None

    def machine_code(self) -> bytes | None:
        """The bytes of a cubin."""
        return None

    def unpacked(self) -> "Image":
        """Return the cubin or the PTX inside an entry of a fatbin. Any other image returns itself."""
        return self

    def as_fatbin(self) -> bytes | None:
        """Return a fatbin that holds only this image, if the image is an entry of a fatbin."""
        return None

    def recorded_options(self) -> dict[str, object] | None:
        """Return the options that a fatbin records beside the image, as fields of LinkerOptions. None if it is bare."""
        return None

    def unpacked_size(self) -> int:
        """The bytes that unpacking it would take."""
        return 0

    def is_irregular(self) -> bool:
        """Whether its tables point where those of no known toolkit do. A linker may crash on such an image."""
        return False

    def serves(self, target: Arch) -> bool:
        return self.arch is not None and self.arch.serves(target, machine_code=self.kind == "cubin")


class Unit(NamedTuple):
    """One translation unit: a bare image, or the alternative images of one fatbin.

    `member` names it within an archive. `whole_program` marks a host object compiled without ``-dc``.
    """

    images: tuple[Image, ...]
    member: str = ""
    whole_program: bool = False

    def pick(self, target: Arch, *, lto: bool) -> Image | None:
        """Return the image that nvJitLink takes when it links for `target`.

        With LTO, any LTO-IR comes first, and without LTO it comes last. After that, the newest architecture wins, then
        a cubin over PTX, and then the most specific suffix: "a", then "f".
        """

        def rank(image: Image, arch: Arch) -> tuple[object, ...]:
            return (image.kind == "ltoir") == lto, arch.number, image.kind == "cubin", arch.order()

        return self._best(target, rank)

    def pick_to_run(self, gpu: Arch) -> Image | None:
        """Return the image that the driver loads on this GPU, or else the LTO-IR that can be linked for it.

        Unlike a linker, the driver takes any cubin that the GPU can run before any PTX.
        """

        def rank(image: Image, arch: Arch) -> tuple[object, ...]:
            return image.kind == "cubin", image.kind == "ptx", arch.order()

        return self._best(gpu.as_specific(), rank)

    def _best(self, target: Arch, rank: Callable[[Image, Arch], Any]) -> Image | None:
        """Return the image with the highest rank among the images that serve `target`."""
        if len(self.images) == 1:
            return self.images[0] if self.images[0].serves(target) else None
        ranks = {image: rank(image, image.arch) for image in self.images if image.arch and image.serves(target)}
        return max(ranks, key=ranks.__getitem__, default=None)

    def readable(self, target: Arch) -> Image:
        """The image to read names from: the one for `target`, or failing that any whose names can be read."""
        if len(self.images) > 1:
            for image in (self.pick(target, lto=False), *self.images):
                if image is not None and image.symbols is not None:
                    return image
        return self.images[0]

    def has_ltoir(self, target: Arch) -> bool | None:
        """None when the unit holds something unknown. In a fatbin, LTO-IR for another architecture does not count."""
        is_bare = len(self.images) == 1
        for image in self.images:
            if image.kind == "ltoir" and (is_bare or image.serves(target)):
                return True
        if any(image.kind is None for image in self.images):
            return None
        return False

    def has_plain_code(self, target: Arch) -> bool:
        """Whether it can be linked for `target` without LTO."""
        image = self.pick(target, lto=False)
        return image is not None and image.kind != "ltoir" and image.relocatable is not False


def images_of(units: Iterable[Unit]) -> list[Image]:
    return [image for unit in units for image in unit.images]


def archs_of(images: Iterable[Image]) -> list[Arch]:
    """Those that can be read, each once, with the newest last."""
    return sorted({image.arch for image in images if image.arch}, key=Arch.order)


def __getattr__(name: str) -> object:
    """Pickles of the first release look for `KernelResources` in this module."""
    if name != "KernelResources":
        raise AttributeError(name)
    return import_module("cudalink.formats.resources").KernelResources


# Following references from name to name, as in a call graph.

Node = TypeVar("Node")


def reachable(starts: Iterable[Node], successors: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return the starts, their successors, the successors of those, and so on. The graph may have cycles."""
    reached: set[Node] = set()
    pending = list(starts)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += successors(node)
    return reached
