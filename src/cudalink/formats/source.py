"""`Source`, which is one input of a build, and what an input of a link remembers about how it was built.

A link has to know more about its inputs than their bytes say. An ObjectCode therefore carries `Origin`s and
`LaunchFacts`, which become part of its Source when it is linked.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cudalink.arch import Arch
from cudalink.formats import blame, blaming
from cudalink.formats.image import CodeUnit, Damaged, Prototype, Symbols, archs_of, images_of

if TYPE_CHECKING:
    from cudalink.plans import ServedCode


class Origin(NamedTuple):
    """How one image was built.

    Attributes:
        kind: The image's format, such as "ltoir".
        arch: Its exact architecture, with the suffix that the bytes may lack.
        options: The options of its compile that a link has to repeat, such as ``fma``. See plans/inherit.py.
    """

    kind: str
    arch: Arch
    options: dict[str, object]


class Unfilled(NamedTuple):
    """A variable that only skipped host code fills, and the kernels that may use it. None stands for every kernel.

    Both go by their qualified C++ names, without template arguments.
    """

    variable: str
    kernels: tuple[str, ...] | None


class DynamicSharedUsers(NamedTuple):
    """The symbols of all the kernels that use dynamic shared memory, in the finished cubin for one architecture."""

    arch_number: int
    kernels: tuple[str, ...]


class LaunchFacts(NamedTuple):
    """Facts that a launch needs and that the bytes of the code do not show. A build finds them out."""

    unfilled: tuple[Unfilled, ...] = ()
    dynamic_shared: tuple[DynamicSharedUsers, ...] = ()


def joined_facts(several: Iterable[LaunchFacts]) -> LaunchFacts:
    """Return the facts of several ObjectCodes together, without duplicates."""
    unfilled: list[Unfilled] = []
    dynamic_shared: list[DynamicSharedUsers] = []
    for facts in several:
        unfilled += facts.unfilled
        dynamic_shared += facts.dynamic_shared
    return LaunchFacts(tuple(dict.fromkeys(unfilled)), tuple(dict.fromkeys(dynamic_shared)))


class Source(NamedTuple):
    """One input of a build. A compile's inputs have only the first three fields.

    Attributes:
        name: The name that the native library is given.
        kind: The format of an ObjectCode, or "c++", "header", "nvvm", or "lazy" for NVVM IR that is linked as needed.
        data: The text or the code.
        label: How messages name the input.
        units: Its translation units. A static library has one for each member.
        kernels: Its kernels, if its symbols cannot be read from its bytes and its compiler knew them.
        origins: How its images were built.
        facts: What a launch of its kernels has to know.
        served: Where the code came from, if it came from a bundle.
    """

    name: str
    kind: str
    data: bytes
    label: str = ""
    units: tuple[CodeUnit, ...] = ()
    kernels: tuple[str, ...] | None = None
    origins: tuple[Origin, ...] = ()
    facts: LaunchFacts = LaunchFacts()
    served: "ServedCode | None" = None


class LinkPart(NamedTuple):
    """One translation unit of a link, with the input that holds it."""

    source: Source
    unit: CodeUnit

    @property
    def label(self) -> str:
        """How messages name the unit."""
        if self.unit.member:
            return f"{self.source.label} (member {self.unit.member})"
        return self.source.label

    def symbols(self, arch: Arch) -> Symbols | None:
        """Return the symbols that the unit defines and needs, or None if they cannot be read."""
        try:
            return self.unit.readable(arch).symbols
        except Damaged as damage:
            raise blame(self.label, damage) from None

    def prototype(self, name: str, arch: Arch) -> Prototype | None:
        """Return the type that the unit gives a function, or None if that cannot be read."""
        with blaming(self.label):
            return self.unit.readable(arch).prototype(name)

    def kind_linked(self, arch: Arch, *, lto: bool) -> str | None:
        """Return the kind of image that the linker takes from the unit, or None if that is not known."""
        if self.source.kind in ("cubin", "ptx", "ltoir"):
            return self.source.kind
        image = self.unit.pick(arch, lto=lto)
        return image.kind if image else None

    def origins(self, kind: str | None, arch: Arch) -> list[Origin]:
        """Return what the input remembers about the build of its image of this kind that serves `arch`."""
        origins = [origin for origin in self.source.origins if origin.kind == kind]
        if len(self.unit.images) > 1 and (image := self.unit.pick(arch, lto=kind == "ltoir")) and image.arch:
            of_that_gpu = [origin for origin in origins if origin.arch.number == image.arch.number]
            return [origin for origin in of_that_gpu if origin.arch.suffix == image.arch.suffix] or of_that_gpu
        return origins

    def is_dropped(self, arch: Arch, *, lto: bool) -> bool:
        """Return whether the linker would silently leave the unit out, because it is not relocatable."""
        if self.unit.whole_program:
            return True
        image = self.unit.pick(arch, lto=lto)
        try:
            return image is not None and image.relocatable is False
        except Damaged as damage:
            raise blame(self.label, damage) from None

    def wrong_arch(self, arch: Arch) -> str | None:
        """Return the error message if none of the unit's images can be linked for `arch`, and else None."""
        images = self.unit.images
        if self.unit.pick(arch, lto=True) or not all(image.arch for image in images):
            return None
        built_for = ", ".join(dict.fromkeys(str(image.arch) for image in images))
        return (
            f"{self.label} was built for {built_for}, which cannot be linked for {arch}. "
            f"Compile it with arch='{arch}', or link for the architecture that it has."
        )


def parts_of(sources: Sequence[Source]) -> Iterator[LinkPart]:
    """Yield every translation unit of a link's inputs."""
    for source in sources:
        for unit in source.units:
            yield LinkPart(source, unit)


def about_wrong_gpu(source: Source, which: str, gpu: Arch) -> str:
    """Return the sentence that says that the code cannot run on a GPU. `which` names that GPU."""
    built_for = ", ".join(map(str, archs_of(images_of(source.units))))
    return f"{source.label} was built for {built_for}, which cannot run on {which}, an {gpu}."


def name_of_handwritten_ptx(sources: Sequence[Source]) -> str | None:
    """Return the name of a link's only input, if that is PTX which cudalink did not compile from another language.

    Only then is a line number from the assembler a line of a text that the user knows by that name.
    """
    if len(sources) == 1 and sources[0].kind == "ptx" and not sources[0].origins:
        return sources[0].name or None
    return None


def labels_of(sources: Sequence[Source]) -> str:
    """Return the names of the inputs, as a list for a message."""
    return ", ".join(source.label for source in sources)


def restore_suffixes(units: Sequence[CodeUnit], origins: Sequence[Origin]) -> None:
    """Give images of LTO-IR the suffix "f" where their origins have it. The header of LTO-IR does not record it."""
    for origin in origins:
        if origin.kind == "ltoir" and origin.arch.suffix == "f":
            images = {image.arch: image for image in images_of(units) if image.kind == "ltoir"}
            # The entries of a fatbin do record it, and one with no suffix may lie beside the one that has it.
            if origin.arch.as_real() not in images and (image := images.get(Arch(origin.arch.number))):
                image.arch = origin.arch.as_real()
