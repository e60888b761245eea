"""`BuildReport`: what one build did, for front ends that want to tell their own users."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from cudalink.errors import Diagnostic

ReportedOrigin = Literal["built", "memory", "disk", "redis", "bundle", "store"]


@dataclass(frozen=True)
class BuildReport:
    """A record of how an ObjectCode was made, which `ObjectCode.report` gives. Its `str` is a summary on one line.

    A result from a cache or a bundle has the flags, the fallbacks and the diagnostics of the build that made it. If
    an earlier release of cudalink stored it, the report has only the flags that were asked for, and no fallbacks.

    Attributes:
        origin: "built" if no cache had the code. Otherwise where it was found: "memory", "disk", "redis", "bundle",
            or "store" for any other kind of store, such as a dict.
        seconds: How long the build took, with the search of the caches and any wait for another process.
        backend: The native library for this build: "NVRTC", "NVVM", "nvJitLink", "driver" or "nvFatbin".
        library: The path of that library's file, or None if the search of the bundles answered the build.
        flags: The flags that the library was given, with those that cudalink added. The flags that only make NVRTC
            list its headers or use a precompiled header are left out. In a result from a bundle, a folder of the
            toolkit is shown as a placeholder, such as ``<toolkit 0>``.
        fallbacks: The names of the changes that cudalink made to get a result, such as "standard headers".
        diagnostics: The warnings and remarks in the build's log, as a tuple of `Diagnostic`.

    Example:
        >>> program = Program("__global__ void k() { int unused; }", "c++", ProgramOptions(arch="sm_80"))
        >>> first, second = (program.compile("cubin", cache="my-cache") for _ in range(2))
        >>> first.report.origin, second.report.origin
        ('built', 'disk')
        >>> second.report.diagnostics[0].message
        'variable "unused" was declared but never referenced'
    """

    origin: ReportedOrigin
    seconds: float
    backend: str
    library: str | None
    flags: tuple[str, ...]
    fallbacks: tuple[str, ...]
    diagnostics: tuple[Diagnostic, ...]

    def __str__(self) -> str:
        return (
            f"origin={self.origin} seconds={self.seconds:.3g} backend={self.backend} library={self.library!r} "
            f"flags={list(self.flags)} fallbacks={list(self.fallbacks)} diagnostics={len(self.diagnostics)}"
        )
