"""A plan fixes the backend and the exact flags of one build. It serves the build, its cache key and its errors."""

from __future__ import annotations

import functools
import hashlib
import os

from cudalink.backends.job import Job, Result
from cudalink.errors import InputError
from cudalink.records import Frozen
from cudalink.toolchain import driver, libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from cudalink.arch import Arch
    from cudalink.object_code import ObjectCode

_LIBRARIES = {"NVRTC": "nvrtc", "NVVM": "nvvm", "nvJitLink": "nvJitLink"}
_WRITES_OR_READS_FILES = (
    "time", "fdevice-time-trace", "pch", "create-pch", "use-pch", "Xcudafe", "options-file", "optf", "apply-controls",
    "output-file", "o", "keep", "dump", "save-temps",
)  # fmt: skip


class Plan(Frozen):
    """Immutable and picklable, so that a worker process can run it."""

    name: str
    job: Job

    def library(self) -> libraries.Library | None:
        """The library that would run the job in this process. None for the driver."""
        name = _LIBRARIES.get(self.job.backend)
        return libraries.require(name) if name else None

    def toolchain(self) -> tuple[str, ...]:
        """Its exact build."""
        library = self.library()
        return (library.build,) if library else (driver.identity()[1], str(driver.version()))

    def run(self, *, watch: bool = False) -> Result:
        """Call the backend. With `watch`, the result's manifest lists the files that it depends on."""
        raise NotImplementedError

    def check(self, result: Result) -> None:
        """Refuse a result, fresh or cached, or warn about it."""
        raise NotImplementedError

    def wrap(self, result: Result) -> ObjectCode:
        raise NotImplementedError

    def surroundings(self) -> tuple[str, ...]:
        """What else the result depends on."""
        return ()

    def key(self) -> bytes:
        job = self.job
        header = _key_prefix(job.backend, job.target, job.flags, self.toolchain(), self.surroundings())
        parts = [*job.name_expressions]
        for source in job.sources:
            header += f"\0{source.kind}\0{source.name}"
            parts.append(source.data)
        return digest_of(header, parts)

    def uncacheable(self) -> str | None:
        """Why a cached result could not stand in for running this plan."""
        return _impurity(self.job.flags)


@functools.lru_cache(maxsize=256)
def _impurity(flags: tuple[str, ...]) -> str | None:
    return next((f"{flag} reads or writes files, or reports times" for flag in flags if _is_impure(flag)), None)


def _is_impure(flag: str) -> bool:
    name, _, value = flag.strip().lstrip("-").partition("=")
    if name in ("Xptxas", "ptxas-options"):
        return any(map(_is_impure, value.replace(",", " ").split()))
    return name.partition(" ")[0] in _WRITES_OR_READS_FILES or name.startswith("@")


@functools.lru_cache(maxsize=256)
def _key_prefix(backend: str, target: str, *groups: tuple[str, ...]) -> str:
    words = [word for group in groups for word in (str(len(group)), *group)]
    return "\0".join(["cudalink build 1", backend, target, *words])


def digest_of(header: str, parts: list[bytes]) -> bytes:
    hasher = hashlib.sha256(f"{len(header)} {header}".encode("utf-8", "surrogateescape"))
    for part in parts:
        hasher.update(len(part).to_bytes(8))
        hasher.update(part)
    return hasher.digest()


def working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return ""


def read_target(target_type: object, allowed: Iterable[str], of: str) -> str:
    target = str(target_type).lower()
    if target not in allowed:
        raise InputError(f"Unsupported target_type={target_type!r} for {of}. Choose from: {', '.join(allowed)}.")
    return target


def require_real_arch(arch: Arch, target: str) -> None:
    if target == "cubin" and arch.virtual:
        real = arch._replace(virtual=False)
        raise InputError(f"The target 'cubin' needs a real architecture: use {real}, not {arch}.")
