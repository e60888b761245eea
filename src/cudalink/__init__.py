"""Compile and link CUDA device code at run time. Importing this loads no CUDA module and no CUDA library."""

from typing import TYPE_CHECKING

from cudalink.errors import (
    BatchError,
    CompileError,
    CUDAError,
    Diagnostic,
    InputError,
    LinkError,
    NVRTCError,
    ToolchainError,
)
from cudalink.fatbin import make_fatbin
from cudalink.linker import Linker, LinkerOptions
from cudalink.object_code import ObjectCode
from cudalink.program import Program, ProgramOptions
from cudalink.utils import set_default_cache

if TYPE_CHECKING:
    from cudalink.batch import Outcome, compile_each, compile_many
else:

    def __getattr__(name):
        """Import the batch machinery when it is first used, which keeps it out of a warm start."""
        if name not in ("Outcome", "compile_each", "compile_many"):
            raise AttributeError(f"module 'cudalink' has no attribute {name!r}")
        import cudalink.batch

        return getattr(cudalink.batch, name)


__version__ = "0.2.0"
__all__ = [
    "BatchError",
    "CUDAError",
    "CompileError",
    "Diagnostic",
    "InputError",
    "LinkError",
    "Linker",
    "LinkerOptions",
    "NVRTCError",
    "ObjectCode",
    "Outcome",
    "Program",
    "ProgramOptions",
    "ToolchainError",
    "compile_each",
    "compile_many",
    "make_fatbin",
    "set_default_cache",
]
