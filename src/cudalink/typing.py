"""Types of the public API. Each member of an enumeration equals its string, and cuda.core's member of that name."""

from enum import StrEnum
from typing import Protocol

__all__ = ["CompilerBackendType", "ObjectCodeFormatType", "PCHStatusType", "SourceCodeType"]


class Log(Protocol):
    """Where a compiler's messages go, such as `sys.stderr` or an `io.StringIO`."""

    def write(self, text: str, /) -> object: ...


class SourceCodeType(StrEnum):
    """What a `Program` is written in."""

    CXX = "c++"
    PTX = "ptx"
    NVVM = "nvvm"


class ObjectCodeFormatType(StrEnum):
    """What an `ObjectCode` holds."""

    PTX = "ptx"
    CUBIN = "cubin"
    LTOIR = "ltoir"
    FATBIN = "fatbin"
    OBJECT = "object"
    LIBRARY = "library"


class CompilerBackendType(StrEnum):
    """The native library that does the work."""

    NVRTC = "NVRTC"
    NVVM = "NVVM"
    NVJITLINK = "nvJitLink"
    DRIVER = "driver"


class PCHStatusType(StrEnum):
    """Whether a compile wrote a precompiled header."""

    CREATED = "created"
    NOT_ATTEMPTED = "not_attempted"
    FAILED = "failed"
