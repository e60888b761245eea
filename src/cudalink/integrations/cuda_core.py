"""cuda.core's Program and Linker, done by cudalink for every package that uses them."""

from importlib import import_module

from cudalink.integrations import patching
from cudalink.integrations.patching import Obstacle, Patch, Swap

__all__ = ["counters", "install", "uninstall"]

_KNOWN_SERIES = "1."
_patch = Patch("cuda.core", lambda module: module.partition(".")[0] != "cudalink", ("nvrtc", "nvvm", "link"))


def install() -> bool:
    """Route ``cuda.core.Program`` and ``cuda.core.Linker`` through cudalink, and return True.

    It holds for modules that were imported before, and for those that are imported later.
    If cuda.core is missing, or of a version not known here, this warns, changes nothing and returns False.
    """
    return _patch.install(_swaps)


def uninstall() -> None:
    """Undo `install`. Programs and Linkers that exist keep working."""
    _patch.uninstall()


def counters() -> dict[str, int]:
    """How many "nvrtc", "nvvm" and "link" steps have come through, cache hits included."""
    return _patch.counters()


def _swaps() -> list[Swap]:
    core = import_module("cuda.core")
    version = getattr(core, "__version__", "older")
    if not version.startswith(_KNOWN_SERIES):
        raise Obstacle(f"cudalink can patch cuda-core {_KNOWN_SERIES}x, and this is {version}")
    ours = patching.make(_patch)
    return [Swap(core.Program, ours.program), Swap(core.Linker, ours.linker)]
