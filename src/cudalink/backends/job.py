"""What a backend is asked, and what it answers. Both can be pickled."""

from __future__ import annotations

from cudalink.arch import Release
from cudalink.records import Frozen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cudalink.includes.manifest import Manifest


class Source(Frozen):
    """`kind` is an ObjectCode format, or "c++", "header", "nvvm", or "lazy" for NVVM IR that is linked as needed."""

    name: str
    kind: str
    data: bytes


class Job(Frozen):
    """Everything that is passed to one native library."""

    backend: str
    target: str
    flags: tuple[str, ...]
    sources: tuple[Source, ...]
    name_expressions: tuple[bytes, ...] = ()

    def texts(self) -> dict[str, bytes]:
        """All the text that NVRTC's preprocessor gets from memory, the main source first."""
        texts: dict[str, bytes] = {}
        options = b"\n".join([*map(c_string, self.flags), *self.name_expressions])
        for name, data in (*((source.name, source.data) for source in self.sources), ("<options>", options)):
            texts[name] = texts[name] + b"\n" + data if name in texts else data
        return texts


class Result(Frozen):
    """`lowered` answers the job's name expressions, `release` is NVRTC's, and `manifest` lists what it read."""

    code: bytes
    log: str = ""
    error_log: str = ""
    lowered: tuple[bytes, ...] = ()
    kernels: tuple[str, ...] | None = None
    release: Release | None = None
    pch_status: str | None = None
    manifest: Manifest | None = None


class NativeFailure(Exception):
    """A status other than success. `culprit` is the index of the source being added, if it failed there."""

    def __init__(self, status: int, name: str, log: str = "", culprit: int | None = None) -> None:
        super().__init__(status, name, log, culprit)
        self.status, self.name, self.log, self.culprit = status, name, log, culprit


def c_string(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
