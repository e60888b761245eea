"""Make numba-cuda compile and link through cudalink.

numba-cuda uses cuda.core's Program and Linker, which get the stand-ins of patching.py. It calls libNVVM by itself, so
its CompilationUnit is replaced too. It also keeps a kernel's inputs in sets, whose order would give a new cache key in
each process, so those sets are sorted.
"""

import warnings
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

from cudalink.arch import Arch
from cudalink.backends.base import Job, Result
from cudalink.backends.nvvm import Nvvm
from cudalink.formats.source import Source
from cudalink.integrations import patching
from cudalink.integrations.patching import Obstacle, Patch, Swap
from cudalink.linker import INSTALLED, Linker
from cudalink.options.program import ProgramOptions
from cudalink.options.settings import OptionFlag, Settings
from cudalink.pipeline import build
from cudalink.pipeline.caches import resolve_caches
from cudalink.plans import Plan, Toolchain
from cudalink.plans.compile import check_compile
from cudalink.toolchain import libraries

__all__ = ["counters", "install", "uninstall"]

_KNOWN_SERIES = "0.30."
_NVVM = "numba.cuda.cudadrv.nvvm"
_HOMES = {
    "Linker": "numba.cuda.cudadrv.driver",
    "_have_nvjitlink": "numba.cuda.cudadrv.driver",
    "Program": "numba.cuda.cudadrv.nvrtc",
    "CompilationUnit": _NVVM,
    "CUDACodeLibrary": "numba.cuda.codegen",
}


def _is_numbas(module: str) -> bool:
    return module.startswith("numba.cuda.") and ".tests." not in module


_patch = Patch("numba-cuda", _is_numbas, ("nvrtc", "nvvm", "link"))


def install() -> bool:
    """Make numba-cuda compile and link through cudalink. Call this before the kernels are defined.

    Returns:
        True. If numba-cuda is missing, or is of a version that cudalink does not know, this warns, changes nothing and
        returns False.

    Example:
        >>> import cudalink.integrations.numba
        >>> cudalink.integrations.numba.install()  # doctest: +SKIP
        True
    """
    return _patch.install(_swaps)


def uninstall() -> None:
    """Give numba-cuda its own classes and functions back. What has already been compiled stays as it is."""
    _patch.uninstall()


def counters() -> dict[str, int]:
    """Return how many "nvrtc", "nvvm" and "link" steps cudalink has done for numba, cache hits included."""
    return _patch.counters()


def _swaps() -> list[Swap]:
    """Return what to replace in numba-cuda. Raise `Obstacle` if this version of it cannot be patched."""
    version = import_module("numba_cuda").__version__
    if not version.startswith(_KNOWN_SERIES):
        raise Obstacle(f"cudalink can patch numba-cuda {_KNOWN_SERIES}x, and this is {version}")
    theirs = {name: getattr(import_module(module), name, None) for name, module in _HOMES.items()}
    if missing := [name for name, found in theirs.items() if found is None]:
        raise Obstacle(f"numba-cuda {version} has no {', '.join(missing)} to patch (is the simulator on?)")
    # These are loaded before numba asks cuda-pathfinder, which can mix CUDA 12 and 13.
    for library in ("nvrtc", "nvvm"):
        libraries.try_load(library)
    ours = patching.make_stand_ins(_patch)
    return [
        Swap(theirs["Linker"], ours.linker),
        Swap(theirs["Program"], ours.program),
        Swap(theirs["_have_nvjitlink"], _lto_is_available),
        Swap(theirs["CompilationUnit"], _compilation_unit(import_module(_NVVM))),
        *_in_a_fixed_order(theirs["CUDACodeLibrary"]),
    ]


def _lto_is_available() -> bool:
    return Linker.which_backend() == "nvJitLink"


class _SortedFiles(set[object]):
    """A set of paths and of numba's LinkableCode objects that iterates in a fixed order."""

    def __iter__(self) -> Iterator[object]:
        return iter(sorted(super().__iter__(), key=_what_it_links))


def _what_it_links(file: Any) -> str:
    """Return a sort key for a path or a LinkableCode that is the same in every process."""
    return repr((file.name, file.data) if hasattr(file, "data") else file)


def _in_a_fixed_order(library: Any) -> list[Swap]:
    """Return the swaps that sort the sets in which numba keeps a kernel's device functions and files.

    A set's order changes from one process to the next, and so would the cache key. Only those sets are sorted, so the
    link gets an order that it could have had anyway.
    """
    their_modules = vars(library)["llvm_strs"]
    their_link = vars(library)["_link_all"]

    def texts_of(node: Any) -> list[str]:
        """Return a library's module, followed by the modules of its callees.

        A caller has to stay before its callees, because libNVVM drops an inline function that no earlier module calls.
        """
        if not isinstance(node, library):
            return list(map(str, node.modules))
        callees = sorted(map(texts_of, node._linking_libraries))
        return [str(node._module), *(text for callee in callees for text in callee)]

    def llvm_strs(self: Any) -> list[str]:
        if self._llvm_strs is None:
            self._llvm_strs = texts_of(self)
        return list(self._llvm_strs)

    def link_all(self: Any, *arguments: object, **keywords: object) -> object:
        self._linking_files = _SortedFiles(self._linking_files)
        return their_link(self, *arguments, **keywords)

    return [Swap(their_modules, property(llvm_strs), library), Swap(their_link, link_all, library)]


class _NumbasNvvm(Nvvm):
    """libNVVM with the flags as numba spells and orders them, those for the architecture and LTO included."""

    def flags(self, job: Job) -> list[OptionFlag]:
        wanted = [flag for flag in job.settings.extra if job.lto or flag.field != "link_time_optimization"]
        return [OptionFlag(flag.field or "extra_flags", word) for flag in wanted for word in flag.words]


class _NvvmRequest(NamedTuple):
    """A request for numba's NVVM IR. numba brings its own libdevice, so the job is the same with any toolchain."""

    job: Job

    @property
    def target(self) -> str:
        return self.job.target

    def plan(self, toolchain: Toolchain) -> Plan:
        return Plan(self.job)

    def check(self, plan: Plan, result: Result) -> None:
        check_compile(result, plan.job, None)


def _nvvm_job(flags: list[bytes], sources: list[Source]) -> Job:
    """Return the job for numba's modules and flags."""
    settings = Settings.read({"extra_flags": flags}, ProgramOptions)
    lto = settings.is_on("link_time_optimization")
    target = "ltoir" if lto else "ptx"
    # Without a flag, libNVVM takes its oldest architecture. Only messages use this default.
    arch = settings.get("arch") or Arch(75, virtual=True)
    return Job(_NumbasNvvm(), "numba's NVVM IR", target, arch, settings, tuple(sources), lto)


def _compilation_unit(nvvm: Any) -> type:
    """Return the replacement for the CompilationUnit in numba's module `nvvm`."""

    class CompilationUnit(nvvm.CompilationUnit):  # type: ignore[misc]
        """Keeps numba's spelling of the options, and collects the modules for one cudalink job."""

        def __init__(self, options: dict[str, object]) -> None:
            super().__init__(options)
            self._sources: list[Source] = []

        def add_module(self, buffer: bytes) -> None:
            self._sources.append(Source("", "nvvm", bytes(buffer)))

        def lazy_add_module(self, buffer: bytes) -> None:
            self._sources.append(Source("", "lazy", bytes(buffer)))

        def verify(self) -> None:
            """Do nothing. The job verifies the modules before it compiles them, and a cache hit can skip both."""

        def get_log(self) -> str:
            return str(getattr(self, "log", ""))

        def compile(self) -> bytes:
            _patch.count("nvvm")
            request = _NvvmRequest(_nvvm_job(list(self.options), self._sources))
            built = build(request, INSTALLED, resolve_caches(None))
            result = built.result
            _patch.remember_origin(result.code, built.served)
            self.log = result.log
            if result.log:
                warnings.warn(result.log, nvvm.NvvmWarning, stacklevel=2)
            return result.code

    return CompilationUnit
