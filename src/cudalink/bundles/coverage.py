"""Which GPUs and drivers the builds in a bundle serve, for `cudalink bundle info`.

`BuildSummary` answers that for one build. `Coverage` answers it for a whole bundle, for `--require`. It groups the
builds into *programs*: the builds of a program are the same compile or link, for different architectures. A GPU is
covered if every program has a build that runs on it.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink.arch import KNOWN_ARCH_NUMBERS, Arch, Release, try_parse_arch
from cudalink.bundles.file import RecordedBuild, key_of_input
from cudalink.cache.misses import BuildNote
from cudalink.formats.text import unpack_list

# A note describes each flag of its build as a "fact", in these words.
_ARCH_FACT = "the option -arch="
_LTO_FACT = "the option -lto"
_PTX_FACT = "the option -ptx"


class ImageSummary(NamedTuple):
    """One image of a build. A fatbin has several images, and other code has one.

    Attributes:
        arch: The architecture that the image was built for.
        kind: "cubin", "ptx" or "ltoir", or None if that is not known.
        needs: The oldest CUDA release that is sure to read the image.
    """

    arch: Arch
    kind: str | None
    needs: Release

    def runs_on(self, gpu: Arch) -> bool:
        """Return whether the image serves `gpu`. PTX and LTO-IR also serve GPUs of newer majors."""
        return self.arch.runs_on(gpu, machine_code=self.kind == "cubin")


class BuildSummary(NamedTuple):
    """What is known about one recorded build, without its code.

    Attributes:
        note: What was asked.
        codes: The images in the code.
        needs: The oldest CUDA release that is sure to read all of the code.
        key: The `key_of_input` of the code, by which a link refers to this build.
        inputs: For a link or a fatbin, the `key` of each input.
    """

    note: BuildNote
    codes: list[ImageSummary]
    needs: Release
    key: bytes
    inputs: list[bytes]

    @staticmethod
    def of(recorded: RecordedBuild) -> "BuildSummary":
        """Summarise a build that was read from a bundle."""
        note = recorded.note
        # The flag is preferred to the image's own architecture, because the header of LTO-IR lacks the suffix "f".
        asked = [try_parse_arch(fact.removeprefix(_ARCH_FACT)) for fact in note.facts if fact.startswith(_ARCH_FACT)]
        needs = recorded.needs()
        codes = []
        for image in recorded.images():
            if arch := (asked[0] if asked else image.arch):
                codes.append(ImageSummary(arch, image.kind, image.needs or needs))
        key = key_of_input(recorded.result.code)
        return BuildSummary(note, codes, needs, key, unpack_list(recorded.value.inputs))

    def runs_on(self, gpu: Arch) -> bool:
        return any(code.runs_on(gpu) for code in self.codes)

    def gpus(self) -> list[Arch]:
        """Return the GPUs that the build serves, among those that cudalink knows."""
        return [gpu for gpu in map(Arch, KNOWN_ARCH_NUMBERS) if self.runs_on(gpu)]

    def serves_future_gpus(self) -> bool:
        """Return whether the build serves a GPU that is far newer than any known today, as plain PTX does."""
        return self.runs_on(Arch(10 * KNOWN_ARCH_NUMBERS[-1]))

    def oldest_driver(self) -> Release:
        """Return the oldest driver on which the build serves all of its GPUs.

        PTX needs a driver that knows its exact release. Other code needs only a driver of its CUDA major.
        """
        return max((code.needs for code in self.codes if code.kind == "ptx"), default=(self.needs[0], 0))

    def oldest_driver_for_cubins(self) -> Release | None:
        """Return the oldest driver that runs the build's cubins, or None if the build has no cubin."""
        return max(((code.needs[0], 0) for code in self.codes if code.kind == "cubin"), default=None)


class _ProgramIdentity(NamedTuple):
    """What the builds of one program have in common, which is everything but the architecture.

    Attributes:
        backend: The native library that made the builds.
        target: The kind of code, where "ptx" counts as "cubin".
        names: The names of the sources or the inputs.
        facts: The options and the name expressions, without the architecture.
        sources: For a compile, a digest of the source. For a link or a fatbin, the identities of its inputs.
    """

    backend: str
    target: str
    names: tuple[str, ...]
    facts: tuple[str, ...]
    sources: Hashable


class Coverage:
    """Detects the programs of a bundle that have no build for a GPU."""

    def __init__(self, builds: Sequence[BuildSummary]) -> None:
        self._by_key = {build.key: build for build in builds}
        self._programs: dict[_ProgramIdentity, list[BuildSummary]] = {}
        for build in builds:
            self._programs.setdefault(self._program_of(build), []).append(build)

    def lacking(self, gpu: Arch) -> Iterator[list[BuildSummary]]:
        """For each program that has no build for `gpu`, yield the builds that it has for other architectures.

        One architecture can have several builds of a program, which differ in a header, or in an input that was not
        recorded. Only the architectures with the most builds count, because the others lack some of those variants.
        """
        for builds in self._programs.values():
            by_arch: dict[Hashable, list[BuildSummary]] = {}
            for build in builds:
                images = ((code.arch, code.kind) for code in build.codes)
                by_arch.setdefault((build.note.target, build.needs[0], *images), []).append(build)
            most = max(map(len, by_arch.values()))
            complete = [build for group in by_arch.values() if len(group) == most for build in group]
            if not any(self._serves(build, gpu) for build in complete):
                yield complete

    def major_needed(self, gpu: Arch) -> int:
        """Return the oldest CUDA major whose drivers can run every program on `gpu`. The GPU must lack no program."""
        serving = ([build for build in builds if self._serves(build, gpu)] for builds in self._programs.values())
        return max(min(build.needs[0] for build in builds) for builds in serving)

    def _program_of(self, build: BuildSummary) -> _ProgramIdentity:
        note = build.note
        facts = tuple(fact for fact in note.facts if not fact.startswith(_ARCH_FACT) and fact != _PTX_FACT)
        # PTX can be served in place of a cubin, so the two count as one program.
        target = "cubin" if note.target == "ptx" else note.target
        sources: Hashable = note.family
        if note.kind in ("nvJitLink", "nvFatbin"):
            # The bytes of the inputs differ with the architecture, so a link is identified by its inputs' programs.
            # A link can return its input unchanged, and must not then count as an input of itself.
            sources = tuple(self._program_of(part) for part in self._inputs_of(build) if part.key != build.key)
        return _ProgramIdentity(note.kind, target, tuple(note.names), facts, sources)

    def _inputs_of(self, build: BuildSummary) -> Iterable[BuildSummary]:
        """Return the inputs of a link or a fatbin that are themselves recorded in the bundle."""
        return (self._by_key[key] for key in build.inputs if key in self._by_key)

    def _serves(self, build: BuildSummary, gpu: Arch) -> bool:
        """Return whether a machine with this GPU and no toolchain gets the build, or can link an equivalent itself."""
        if build.runs_on(gpu):
            return True
        if build.note.kind != "nvJitLink" or _LTO_FACT in build.note.facts or not build.inputs:
            return False
        # A link with no LTO need not be recorded for this GPU, because the driver can link the recorded inputs.
        return all(key in self._by_key and self._has_version_for(self._by_key[key], gpu) for key in build.inputs)

    def _has_version_for(self, build: BuildSummary, gpu: Arch) -> bool:
        """Return whether any build of the same program as `build` runs on `gpu`."""
        return any(version.runs_on(gpu) for version in self._programs[self._program_of(build)])
