"""The warning and the error for code that is too new for this machine's driver."""

import threading

from cudalink.arch import Release, dotted
from cudalink.errors import ToolchainError, warn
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


def check_major(subject: str, release: Release | None) -> None:
    """Raise if code from this CUDA release has a newer major version than the driver. `subject` starts the message."""
    installed = driver.version()
    if release and installed and release[0] > installed[0]:
        raise ToolchainError(
            f"{subject} from CUDA {dotted(release)}, but the driver supports CUDA {dotted(installed)}. "
            f"Upgrade the driver, or compile with cudalink's cu{installed[0]} extra."
        )
