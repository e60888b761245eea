"""numba-cuda's NVRTC, libNVVM and link steps, done by cudalink."""

from __future__ import annotations

import collections
import sys
import threading
import warnings
from importlib import import_module
from typing import Any, NamedTuple

from cudalink.arch import Arch
from cudalink.backends.base import Job
from cudalink.backends.nvvm import Nvvm
from cudalink.build import build, choose_plan
from cudalink.cache.defaults import resolve_tiers
from cudalink.errors import NVRTCError, also, warn
from cudalink.formats.source import Source
from cudalink.linker import Linker
from cudalink.options.program import ProgramOptions
from cudalink.options.settings import Flag, Settings
from cudalink.plans.compile import CompilePlan
from cudalink.program import Program
from cudalink.runners import Runner
from cudalink.toolchain import libraries

__all__ = ["counters", "install", "uninstall"]

_KNOWN_SERIES = "0.30."
_NVVM = "numba.cuda.cudadrv.nvvm"
_PATCHED = {
    "Linker": "numba.cuda.cudadrv.driver",
    "_have_nvjitlink": "numba.cuda.cudadrv.driver",
    "Program": "numba.cuda.cudadrv.nvrtc",
    "CompilationUnit": _NVVM,
}


class _Swap(NamedTuple):
    name: str
    theirs: Any
    ours: Any


_lock = threading.Lock()
_swaps: list[_Swap] = []
_counts = collections.Counter({"nvrtc": 0, "nvvm": 0, "link": 0})


def install() -> bool:
    """Route numba-cuda through cudalink, and return True. Call it before the kernels are defined.

    If numba-cuda is missing, or of a version not known here, this warns, changes nothing and returns False.
    """
    with _lock:
        if _swaps:
            return True
        if problem := _obstacle():
            warn(f"numba-cuda was not patched, and compiles on its own: {problem}.")
            return False
        # These are loaded before numba asks cuda-pathfinder, which can mix CUDA 12 and 13.
        for library in ("nvrtc", "nvvm"):
            libraries.try_load(library)
        ours = {
            "Linker": _Linker,
            "_have_nvjitlink": _lto_is_available,
            "Program": _Program,
            "CompilationUnit": _compilation_unit(import_module(_NVVM)),
        }
        for name, module in _PATCHED.items():
            swap = _Swap(name, getattr(import_module(module), name), ours[name])
            _swaps.append(swap)
            _rebind(name, swap.theirs, swap.ours)
        return True


def uninstall() -> None:
    """Undo `install`. Kernels that are already compiled stay as they are."""
    with _lock:
        while _swaps:
            swap = _swaps.pop()
            _rebind(swap.name, swap.ours, swap.theirs)


def counters() -> dict[str, int]:
    """How many "nvrtc", "nvvm" and "link" steps have come through, cache hits included."""
    return dict(_counts)


def _obstacle() -> str | None:
    try:
        version = import_module("numba_cuda").__version__
        if not version.startswith(_KNOWN_SERIES):
            return f"cudalink can patch numba-cuda {_KNOWN_SERIES}x, and this is {version}"
        missing = [name for name, module in _PATCHED.items() if not hasattr(import_module(module), name)]
    except ImportError as error:
        return f"it cannot be imported ({error})"
    if missing:
        return f"numba-cuda {version} has no {', '.join(missing)} to patch (is the simulator on?)"
    return None


def _rebind(name: str, old: object, new: object) -> None:
    """Several of numba's modules import these by name, so each one that holds the old object gets the new."""
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("numba.cuda.") and ".tests." not in module_name and vars(module).get(name) is old:
            setattr(module, name, new)


def _lto_is_available() -> bool:
    return Linker.which_backend() == "nvJitLink"


# numba hands these results to its users' callbacks and pickles them, so they are cuda.core's own objects.
class _Linker(Linker):
    def link(self, *arguments: Any, **keywords: Any) -> Any:
        _counts["link"] += 1
        return super().link(*arguments, **keywords).to_cuda_core()


class _Program(Program):
    def __init__(self, code: str, *arguments: Any, **keywords: Any) -> None:
        # An empty source is how numba's users attach module callbacks, and deserves no warning.
        super().__init__(code if code.strip() else "//", *arguments, **keywords)

    def compile(self, *arguments: Any, **keywords: Any) -> Any:
        _counts["nvrtc"] += 1
        try:
            return super().compile(*arguments, **keywords).to_cuda_core()
        except NVRTCError as error:
            raise also(error, "cuda.core._utils.cuda_utils:NVRTCError") from None


class _NumbasNvvm(Nvvm):
    """libNVVM with the flags as numba spells and orders them, those for the architecture and LTO included."""

    def flags(self, job: Job) -> list[Flag]:
        wanted = [flag for flag in job.settings.extra if job.lto or flag.field != "link_time_optimization"]
        return [Flag(flag.field or "extra_flags", word) for flag in wanted for word in flag.words]


def _nvvm_job(flags: list[bytes], sources: list[Source]) -> Job:
    settings = Settings.read({"extra_flags": flags}, ProgramOptions)
    lto = settings.is_on("link_time_optimization")
    target = "ltoir" if lto else "ptx"
    # Without a flag, libNVVM takes its oldest architecture. Only messages use this one.
    arch = settings.get("arch") or Arch(75, virtual=True)
    return Job(_NumbasNvvm(), "numba's NVVM IR", target, arch, settings, tuple(sources), lto)


def _compilation_unit(nvvm: Any) -> type:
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
            """The job verifies before it compiles, which a cache hit can skip."""

        def get_log(self) -> str:
            return str(getattr(self, "log", ""))

        def compile(self) -> bytes:
            _counts["nvvm"] += 1
            job = _nvvm_job(list(self.options), self._sources)
            tiers = resolve_tiers(None)
            result = build(choose_plan(lambda portable: CompilePlan(job), tiers), tiers, Runner())
            self.log = result.log
            if result.log:
                warnings.warn(result.log, nvvm.NvvmWarning, stacklevel=2)
            return result.code

    return CompilationUnit
