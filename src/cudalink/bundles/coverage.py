"""Which GPUs and drivers the builds in a bundle serve."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink.arch import EVERY_NUMBER, Arch, Release, arch_named
from cudalink.bundles.file import Recorded, key_of_input
from cudalink.cache.misses import Note
from cudalink.formats.text import unpack_list

_ARCH_FACT = "the option -arch="
_LTO_FACT = "the option -lto"
_PTX_FACT = "the option -ptx"


class Code(NamedTuple):
    """One image of a build. PTX and LTO-IR become machine code only where they are used."""

    arch: Arch
    kind: str | None
    needs: Release

    def runs_on(self, gpu: Arch) -> bool:
        return self.arch.runs_on(gpu, machine_code=self.kind == "cubin")


class Build(NamedTuple):
    """What is known of one build without its code. A link's `inputs` are the `key` of the builds that gave them."""

    note: Note
    codes: list[Code]
    needs: Release
    key: bytes
    inputs: list[bytes]

    @staticmethod
    def of(recorded: Recorded) -> "Build":
        note = recorded.note
        # The header of LTO-IR lacks the suffix "f", which the flag has.
        asked = [arch_named(fact.removeprefix(_ARCH_FACT)) for fact in note.facts if fact.startswith(_ARCH_FACT)]
        needs = recorded.needs()
        codes = []
        for image in recorded.images():
            if arch := (asked[0] if asked else image.arch):
                codes.append(Code(arch, image.kind, image.needs or needs))
        key = key_of_input(recorded.result.code)
        return Build(note, codes, needs, key, unpack_list(recorded.value.inputs))

    def runs_on(self, gpu: Arch) -> bool:
        return any(code.runs_on(gpu) for code in self.codes)

    def gpus(self) -> list[Arch]:
        """Those that are known today."""
        return [gpu for gpu in map(Arch, EVERY_NUMBER) if self.runs_on(gpu)]

    def serves_future_gpus(self) -> bool:
        return self.runs_on(Arch(10 * EVERY_NUMBER[-1]))

    def oldest_driver(self) -> Release:
        """Return the oldest driver on which the build serves all of its GPUs.

        PTX needs a driver that knows its exact release. Other code needs only a driver of its CUDA major.
        """
        return max((code.needs for code in self.codes if code.kind == "ptx"), default=(self.needs[0], 0))

    def oldest_driver_for_cubins(self) -> Release | None:
        """Return the oldest driver that runs the build's cubins, or None if the build has no cubin."""
        return max(((code.needs[0], 0) for code in self.codes if code.kind == "cubin"), default=None)


class _Program(NamedTuple):
    """What the builds have in common that differ only in their architecture."""

    backend: str
    target: str
    names: tuple[str, ...]
    facts: tuple[str, ...]
    sources: Hashable


class Coverage:
    """Whether each GPU has a build of each program."""

    def __init__(self, builds: Sequence[Build]) -> None:
        self._by_key = {build.key: build for build in builds}
        self._programs: dict[_Program, list[Build]] = {}
        for build in builds:
            self._programs.setdefault(self._program_of(build), []).append(build)

    def lacking(self, gpu: Arch) -> Iterator[list[Build]]:
        """For each program that leaves the GPU out, the builds of the architectures that have all of it.

        One architecture has several builds of a program if they differ in a header, or in an input from elsewhere.
        """
        for builds in self._programs.values():
            by_arch: dict[Hashable, list[Build]] = {}
            for build in builds:
                images = ((code.arch, code.kind) for code in build.codes)
                by_arch.setdefault((build.note.target, build.needs[0], *images), []).append(build)
            most = max(map(len, by_arch.values()))
            complete = [build for group in by_arch.values() if len(group) == most for build in group]
            if not any(self._serves(build, gpu) for build in complete):
                yield complete

    def major_needed(self, gpu: Arch) -> int:
        """The oldest CUDA major whose drivers get every program on a GPU that lacks none."""
        serving = ([one for one in builds if self._serves(one, gpu)] for builds in self._programs.values())
        return max(min(build.needs[0] for build in builds) for builds in serving)

    def _program_of(self, build: Build) -> _Program:
        note = build.note
        facts = tuple(fact for fact in note.facts if not fact.startswith(_ARCH_FACT) and fact != _PTX_FACT)
        # PTX stands in for a cubin.
        target = "cubin" if note.target == "ptx" else note.target
        sources: Hashable = note.family
        if note.kind in ("nvJitLink", "nvFatbin"):
            # The inputs' bytes differ with the architecture. A link can give back the very bytes that it took.
            sources = tuple(self._program_of(one) for one in self._inputs_of(build) if one.key != build.key)
        return _Program(note.kind, target, tuple(note.names), facts, sources)

    def _inputs_of(self, build: Build) -> Iterable[Build]:
        return (self._by_key[key] for key in build.inputs if key in self._by_key)

    def _serves(self, build: Build, gpu: Arch) -> bool:
        if build.runs_on(gpu):
            return True
        if build.note.kind != "nvJitLink" or _LTO_FACT in build.note.facts or not build.inputs:
            return False
        # With no LTO, the driver links whatever the bundle gives it.
        return all(key in self._by_key and self._is_there_for(self._by_key[key], gpu) for key in build.inputs)

    def _is_there_for(self, build: Build, gpu: Arch) -> bool:
        return any(one.runs_on(gpu) for one in self._programs[self._program_of(build)])
