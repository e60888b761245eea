"""A plan fixes the backend and the exact flags of one build. It serves the build, its cache key and its errors."""

from __future__ import annotations

import hashlib
import os

from cudalink.backends.job import Job, Result, c_string
from cudalink.errors import InputError
from cudalink.records import Frozen
from cudalink.toolchain import driver, libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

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

    def finish(self, result: Result) -> ObjectCode:
        """Check a result, fresh or cached, give its warnings, and wrap it."""
        raise NotImplementedError

    def surroundings(self) -> tuple[str, ...]:
        """What else the result depends on."""
        return ()

    def key(self) -> bytes:
        job = self.job
        context = (job.backend, job.target, *self.toolchain(), "", *self.surroundings(), "", *job.flags)
        shape = f"{len(job.sources)} " + "\0".join(f"{source.kind} {source.name}" for source in job.sources)
        parts = (c_string("\0".join(context)), c_string(shape), *(s.data for s in job.sources), *job.name_expressions)
        return digest_of(b"cudalink build 1", *parts)

    def uncacheable(self) -> str | None:
        """Why a cached result could not stand in for running this plan."""
        return next(
            (f"{flag} reads or writes files, or reports times" for flag in self.job.flags if _is_impure(flag)), None
        )


def _is_impure(flag: str) -> bool:
    name, _, value = flag.strip().lstrip("-").partition("=")
    if name in ("Xptxas", "ptxas-options"):
        return any(map(_is_impure, value.replace(",", " ").split()))
    return name.partition(" ")[0] in _WRITES_OR_READS_FILES or name.startswith("@")


def digest_of(*parts: bytes) -> bytes:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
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
