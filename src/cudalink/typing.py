"""The enumerations and protocols of the public API.

Each member of an enumeration is a str, and equals both its plain string and cuda.core's member of the same name. So
wherever a member is accepted, its string is accepted too.
"""

from enum import StrEnum
from typing import Protocol

__all__ = ["CompilerBackendType", "ObjectCodeFormatType", "PCHStatusType", "SourceCodeType"]


class Log(Protocol):
    """Anything with a ``write(text)`` method, to pass as ``logs=`` and receive a compiler's messages.

    `sys.stderr`, an open text file and an `io.StringIO` all qualify. `write` is called only if there are messages.

    Example:
        >>> import io
        >>> logs = io.StringIO()
        >>> source = "__global__ void k() { int unused; }"
        >>> cubin = Program(source, "c++", ProgramOptions(arch=80)).compile("cubin", logs=logs)
        >>> "never referenced" in logs.getvalue()
        True
    """

    def write(self, text: str, /) -> object:
        """Receive the messages of one compile."""


class SourceCodeType(StrEnum):
    """The language of a `Program`'s source, given as its `code_type`.

    Attributes:
        CXX: CUDA C++, which NVRTC compiles.
        PTX: NVIDIA's assembly language for a virtual GPU, which the linker assembles.
        NVVM: NVVM IR, a form of LLVM IR, as text or bitcode, which libNVVM compiles.

    Example:
        >>> from cudalink.typing import SourceCodeType
        >>> SourceCodeType.CXX == "c++"
        True
    """

    CXX = "c++"
    PTX = "ptx"
    NVVM = "nvvm"


class ObjectCodeFormatType(StrEnum):
    """The kind of code in an `ObjectCode`. PTX, CUBIN and LTOIR are also the targets of a compile or a link.

    Attributes:
        PTX: Assembly text for a virtual GPU, which is turned into machine code when it is linked or loaded.
        CUBIN: Machine code for one GPU architecture.
        LTOIR: The intermediate code for link-time optimisation. It has to be linked before it can run.
        FATBIN: A container of cubins, PTX and LTO-IR, usually for several architectures.
        OBJECT: A host object file that has device code in it, as ``nvcc -dc`` writes.
        LIBRARY: A static library of such object files.

    Example:
        >>> from cudalink.typing import ObjectCodeFormatType
        >>> program = Program("__global__ void k() {}", "c++", ProgramOptions(arch=80))
        >>> program.compile(ObjectCodeFormatType.PTX).code_type == "ptx"
        True
    """

    PTX = "ptx"
    CUBIN = "cubin"
    LTOIR = "ltoir"
    FATBIN = "fatbin"
    OBJECT = "object"
    LIBRARY = "library"


class CompilerBackendType(StrEnum):
    """The native library that does the work of a `Program` or a `Linker`, as their `backend` reports it.

    Attributes:
        NVRTC: The compiler for CUDA C++.
        NVVM: libNVVM, the compiler for NVVM IR.
        NVJITLINK: The toolkit's linker, which needs no GPU and can do link-time optimisation.
        DRIVER: The linker in the GPU driver, which needs a GPU and cannot do link-time optimisation.

    Example:
        >>> from cudalink.typing import CompilerBackendType
        >>> Program("__global__ void k() {}", "c++", ProgramOptions(arch=80)).backend == CompilerBackendType.NVRTC
        True
    """

    NVRTC = "NVRTC"
    NVVM = "NVVM"
    NVJITLINK = "nvJitLink"
    DRIVER = "driver"


class PCHStatusType(StrEnum):
    """Whether a compile wrote a precompiled header (PCH), as `Program.pch_status` reports it.

    Attributes:
        CREATED: The compile wrote a precompiled header.
        NOT_ATTEMPTED: The compile did not try to write one, for example because it could use an existing one.
        FAILED: The compile tried to write one and could not. Its code is still valid.

    Example:
        >>> from cudalink.typing import PCHStatusType
        >>> PCHStatusType.CREATED == "created"
        True
    """

    CREATED = "created"
    NOT_ATTEMPTED = "not_attempted"
    FAILED = "failed"
