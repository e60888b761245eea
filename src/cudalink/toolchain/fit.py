"""The warning for a compiler whose code this machine's driver cannot run."""

import threading

from cudalink.arch import dotted
from cudalink.errors import warn
from cudalink.toolchain import driver, libraries, wheels

_warned = threading.Event()


def warn_if_too_new(compiler: libraries.Library) -> None:
    """Warn, once per process."""
    installed = driver.version()
    major = libraries.major_of(compiler)
    if installed is None or driver.can_run(major) or _warned.is_set():
        return
    _warned.set()
    warn(
        f"{wheels.title(compiler.name)} ({compiler}) is from CUDA {major}, so what it compiles cannot run under this "
        f"machine's CUDA {dotted(installed)} driver. Run 'cudalink doctor' for the packages to remove and add. "
        "To build for another machine, set CUDALINK_BACKEND=nvJitLink."
    )
