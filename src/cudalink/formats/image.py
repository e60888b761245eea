"""The types that all readers return, whatever the format that they read.

An *image* is one piece of device code for one architecture: a cubin, a PTX text or an LTO-IR module. A *unit* is the
code of one translation unit: a single image, or the alternative images in one fatbin. An input of a link has one unit,
or several if it is, for example, an archive.

Each format has a subclass of `Image`, so the checks of a link can ask any image the same questions. An answer of None
always means "could not be read", and never "absent".
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from cudalink.arch import Arch, Release

# The driver supplies these functions, the names that are reserved for it, and the device runtime's entry points.
_SUPPLIED_BY_DRIVER = r"vprintf|malloc|free|__assertfail|__cuda_syscall\w*|__profile\w*|(?:cnp|cnpv2|cudaGraph)[A-Z]\w*"

_Node = TypeVar("_Node")


class Damaged(Exception):
    """The bytes are in a known format, and break its rules.

    The text completes a sentence that starts with the input's name, as in "is empty". A remedy may follow a semicolon.
    `formats.blaming` turns this exception into the error that the user sees.
    """


class Image:
    """One cubin, PTX text or LTO-IR module. The base class itself stands for an image that no reader recognises.

    Attributes:
        kind: "cubin", "ptx" or "ltoir".
        arch: The architecture that the image was built for.
    """

    kind: str | None = None
    arch: Arch | None = None

    @property
    def relocatable(self) -> bool | None:
        """Whether the image can be linked with other code. A cubin that cannot be is called *finished*."""
        return None

    @property
    def toolkit(self) -> Release | None:
        """The CUDA release that produced the image."""
        return None

    @property
    def needs(self) -> Release | None:
        """The release of the oldest linker that is sure to read the image."""
        return self.toolkit

    @property
    def symbols(self) -> "Symbols | None":
        """The names that the image defines and uses."""
        return None

    def prototype(self, name: str) -> "Prototype | None":
        """Return the prototype of a device function that the image defines or declares."""
        return None

    def text(self) -> bytes | None:
        """Return the text of the image if it is PTX."""
        return None

    def machine_code(self) -> bytes | None:
        """Return all the bytes of the image if it is a cubin."""
        return None

    def unpacked(self) -> "Image":
        """Return the cubin or the PTX inside an entry of a fatbin. Any other image returns itself."""
        return self

    def as_fatbin(self) -> bytes | None:
        """Return a fatbin that holds only this image, if the image is an entry of a fatbin."""
        return None

    def recorded_options(self) -> dict[str, object] | None:
        """Return the options that a fatbin records beside the image, as fields of LinkerOptions.

        Return None for an image that is not in a fatbin.
        """
        return None

    def unpacked_size(self) -> int:
        """Return the size of a compressed image once it is unpacked, or 0 if the image is not compressed."""
        return 0

    def is_irregular(self) -> bool:
        """Return whether the image's tables have indices or sizes that no known toolkit writes.

        Such an image is not refused, because a newer toolkit may have written it. But a linker may crash on it.
        """
        return False

    def serves(self, target: Arch) -> bool:
        """Return whether the image can be linked for the architecture `target`."""
        return self.arch is not None and self.arch.serves(target, machine_code=self.kind == "cubin")


class CodeUnit(NamedTuple):
    """The device code of one translation unit.

    Attributes:
        images: A single image, or the alternative images of one fatbin. A linker takes only one of them.
        member: The name of the unit's file within an archive, or "" outside an archive.
        whole_program: Whether the unit is from a host object that was compiled without ``-dc``.
    """

    images: tuple[Image, ...]
    member: str = ""
    whole_program: bool = False

    def pick(self, target: Arch, *, lto: bool) -> Image | None:
        """Return the image that nvJitLink takes when it links for `target`, or None if no image serves `target`.

        With LTO, any LTO-IR comes first, and without LTO it comes last. After that, the newest architecture wins, then
        a cubin over PTX, and then the most specific suffix: "a", then "f".
        """
        # A link asks this several times for each input, and most inputs are one image for exactly that architecture.
        if len(self.images) == 1 and self.images[0].arch == target:
            return self.images[0]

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
        """Return the image to read the unit's symbols from.

        That is the image for `target` if its symbols can be read, and otherwise any image whose symbols can be read.
        """
        if len(self.images) > 1:
            for image in (self.pick(target, lto=False), *self.images):
                if image is not None and image.symbols is not None:
                    return image
        return self.images[0]

    def has_ltoir(self, target: Arch) -> bool | None:
        """Return whether the unit has LTO-IR, or None if it has only other images and one of them is unknown.

        Among several images, LTO-IR that does not serve `target` does not count.
        """
        answer: bool | None = False
        for image in self.images:
            if image.kind == "ltoir" and (len(self.images) == 1 or image.serves(target)):
                return True
            if image.kind is None:
                answer = None
        return answer

    def has_plain_code(self, target: Arch) -> bool:
        """Return whether the unit can be linked for `target` without LTO. *Plain code* is a cubin or PTX."""
        image = self.pick(target, lto=False)
        return image is not None and image.kind != "ltoir" and image.relocatable is not False


class VariableStorage(NamedTuple):
    """Where a variable is stored, according to its definition or its extern declaration.

    Attributes:
        space: The memory space, which is "global", "const" or "shared".
        size: The size in bytes, or 0 if it is not given.
    """

    space: str
    size: int


class PassedValue(NamedTuple):
    """A parameter or a result of a compiled device function.

    Compilers pass their floats as plain scalars, and widen any value that is narrower than 4 bytes.

    Attributes:
        form: "scalar", "float" or "struct".
        size: The size in bytes.
    """

    form: str
    size: int


class Prototype(NamedTuple):
    """What is left of a device function's type once the function is compiled.

    Attributes:
        results: What the function returns. This is empty for void.
        parameters: What the function takes, in order.
    """

    results: tuple[PassedValue, ...]
    parameters: tuple[PassedValue, ...]


class Symbols(NamedTuple):
    """The names in one image.

    Attributes:
        kernels: All kernels, including static kernels.
        strong: The definitions that other inputs can see, and that no other input may repeat.
        weak: The definitions that other inputs can see and may repeat, such as inline functions and templates.
        undefined: The names that another input, or the driver, has to define.
        variables: The storage of each strong, weak or undefined name that is a variable.
        duplicate_kernels: The names that more than one kernel has.
    """

    kernels: frozenset[str]
    strong: frozenset[str]
    weak: frozenset[str]
    undefined: frozenset[str]
    variables: Mapping[str, VariableStorage]
    duplicate_kernels: frozenset[str] = frozenset()

    @property
    def defined(self) -> frozenset[str]:
        """All the definitions that other inputs can see."""
        return self.strong | self.weak


def images_of(units: Iterable[CodeUnit]) -> list[Image]:
    return [image for unit in units for image in unit.images]


def archs_of(images: Iterable[Image]) -> list[Arch]:
    """Return the images' architectures, as far as they can be read, without duplicates and with the newest last."""
    return sorted({image.arch for image in images if image.arch}, key=Arch.order)


def is_supplied_by_driver(name: str) -> bool:
    """Return whether a symbol, such as vprintf, may stay undefined until the driver loads the code."""
    return re.fullmatch(_SUPPLIED_BY_DRIVER, name) is not None


def reachable(starts: Iterable[_Node], successors: Callable[[_Node], Iterable[_Node]]) -> set[_Node]:
    """Return the starts, their successors, the successors of those successors, and so on.

    This follows references from name to name, as in a call graph. The graph may have cycles.
    """
    reached: set[_Node] = set()
    pending = list(starts)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += successors(node)
    return reached
