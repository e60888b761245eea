"""Replace cuda.core's Program and Linker with cudalink's, for every package that uses them."""

from importlib import import_module

from cudalink.integrations import patching
from cudalink.integrations.patching import Obstacle, Patch, Swap

__all__ = ["counters", "install", "uninstall"]

_KNOWN_SERIES = "1."
_patch = Patch("cuda.core", lambda module: module.partition(".")[0] != "cudalink", ("nvrtc", "nvvm", "link"))


def install() -> bool:
    """Make ``cuda.core.Program`` and ``cuda.core.Linker`` compile and link through cudalink.

    This affects the modules that have already imported those names, and the modules that import them later.

    Returns:
        True. If cuda.core is missing, or is of a version that cudalink does not know, this warns, changes nothing and
        returns False.

    Example:
        >>> import cudalink.integrations.cuda_core
        >>> cudalink.integrations.cuda_core.install()  # doctest: +SKIP
        True
    """
    return _patch.install(_swaps)


def uninstall() -> None:
    """Give cuda.core its own classes and functions back. What has already been compiled stays as it is."""
    _patch.uninstall()


def counters() -> dict[str, int]:
    """Return how many "nvrtc", "nvvm" and "link" steps cudalink has done for cuda.core, cache hits included."""
    return _patch.counters()


def _swaps() -> list[Swap]:
    """Return what to replace in cuda.core. Raise `Obstacle` if this version of it cannot be patched."""
    core = import_module("cuda.core")
    version = getattr(core, "__version__", "older")
    if not version.startswith(_KNOWN_SERIES):
        raise Obstacle(f"cudalink can patch cuda-core {_KNOWN_SERIES}x, and this is {version}")
    ours = patching.make_stand_ins(_patch)
    return [Swap(core.Program, ours.program), Swap(core.Linker, ours.linker)]
