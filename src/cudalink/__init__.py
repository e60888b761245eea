"""Compile, link and launch CUDA device code at run time.

`Program` compiles a source, `Linker` links the results, and `Kernel` launches one with its arguments checked. `load`
puts those together for a .cu file, with templates and tuning. Only a launch needs a GPU. Importing cudalink loads no
CUDA module and no CUDA library.

Example:
    >>> source = 'extern "C" __global__ void fill(int *out) { out[threadIdx.x] = 42; }'
    >>> Program(source, "c++", ProgramOptions(arch="sm_80")).compile("cubin").info.kernels
    ('fill',)

To read the source, start with program.py and linker.py, and follow them into `pipeline.build`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from cudalink.errors import (
    BatchError,
    ClosedError,
    CompileError,
    CompileTimeout,
    CUDAError,
    Diagnostic,
    DriverError,
    ForbiddenMiss,
    InputError,
    InputTypeError,
    LinkError,
    LinkTimeout,
    MissingFile,
    MissingPackage,
    NotConstructible,
    NotRelocatable,
    NVRTCError,
    ToolchainError,
    UnknownLanguage,
    UnlikeNvccWarning,
)
from cudalink.fatbin import make_fatbin
from cudalink.linker import Linker, LinkerOptions
from cudalink.object_code import ObjectCode
from cudalink.program import Program, ProgramOptions
from cudalink.utils import set_default_cache

if TYPE_CHECKING:
    from cudalink.batch import Outcome, compile_each, compile_many
    from cudalink.doctor import Environment, environment
    from cudalink.kernel import Kernel, strided
    from cudalink.module.kernel_module import KernelModule, load, load_inline
    from cudalink.module.module_kernel import ModuleKernel
    from cudalink.module.results import Trial
    from cudalink.module.tuned_kernel import TunedKernel
    from cudalink.report import BuildReport
else:

    def __getattr__(name):
        """Import these names when they are first used, so that a cache hit does not wait for them."""
        homes = {
            **dict.fromkeys(("Kernel", "strided"), "kernel"),
            **dict.fromkeys(("Outcome", "compile_each", "compile_many"), "batch"),
            **dict.fromkeys(("Environment", "environment"), "doctor"),
            **dict.fromkeys(("KernelModule", "load", "load_inline"), "module.kernel_module"),
            "ModuleKernel": "module.module_kernel",
            "TunedKernel": "module.tuned_kernel",
            "Trial": "module.results",
            "BuildReport": "report",
        }
        if name not in homes:
            raise AttributeError(f"module 'cudalink' has no attribute {name!r}")
        # Keeping the result spares `cudalink.strided` this slow lookup at each launch.
        return globals().setdefault(name, getattr(import_module(f"cudalink.{homes[name]}"), name))


__version__ = "0.4.0"
__all__ = [
    "BatchError",
    "BuildReport",
    "CUDAError",
    "ClosedError",
    "CompileError",
    "CompileTimeout",
    "Diagnostic",
    "DriverError",
    "Environment",
    "ForbiddenMiss",
    "InputError",
    "InputTypeError",
    "Kernel",
    "KernelModule",
    "LinkError",
    "LinkTimeout",
    "Linker",
    "LinkerOptions",
    "MissingFile",
    "MissingPackage",
    "ModuleKernel",
    "NVRTCError",
    "NotConstructible",
    "NotRelocatable",
    "ObjectCode",
    "Outcome",
    "Program",
    "ProgramOptions",
    "ToolchainError",
    "Trial",
    "TunedKernel",
    "UnknownLanguage",
    "UnlikeNvccWarning",
    "compile_each",
    "compile_many",
    "environment",
    "load",
    "load_inline",
    "make_fatbin",
    "set_default_cache",
    "strided",
]
