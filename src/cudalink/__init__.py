"""Compile and link CUDA device code at run time. Importing this loads no CUDA module and no CUDA library."""

from cudalink.batch import compile_many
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

__version__ = "0.1.0"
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
    "Program",
    "ProgramOptions",
    "ToolchainError",
    "compile_many",
    "make_fatbin",
    "set_default_cache",
]
