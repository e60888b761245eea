"""`environment`: what is installed, which linker is used, what is wrong, and how to fix it.

The files, in reading order:

- parts.py: examines the driver, the libraries, the packages and the headers.
- problems.py: finds what is wrong with those parts.
- examination.py: puts both together, as the text and the JSON of ``cudalink doctor``.
"""

from __future__ import annotations

import contextlib
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cudalink.backends import nvrtc
from cudalink.errors import CUDAError
from cudalink.toolchain import driver, probe

if TYPE_CHECKING:
    from cudalink.doctor.examination import Examination


def environment() -> Environment:
    """Return an `Environment` with the releases of this machine's CUDA libraries and driver, and what is wrong.

    This neither raises nor warns if something is missing. It loads NVRTC and may load nvJitLink, but does not start
    the driver.

    Example:
        >>> from cudalink.linker import choose_backend
        >>> found = cudalink.environment()
        >>> "sm_90" in found.archs
        True
        >>> choose_backend(found.driver_major, found.nvjitlink, False, False) == Linker.which_backend()
        True
    """
    compiler = None
    archs: tuple[str, ...] = ()
    # A library that is missing or broken is None here, and `problems` says why.
    with contextlib.suppress(CUDAError, ImportError, OSError):
        compiler = nvrtc.version()
        archs = tuple(f"sm_{number}" for number in nvrtc.supported_archs())
    linker = None
    with contextlib.suppress(CUDAError, OSError):
        linker = probe.quiet_nvjitlink_version()
    return Environment(compiler, linker, driver.version(), driver.major(), archs)


@dataclass(frozen=True)
class Environment:
    """What `environment` returns. Its `str` is the text that ``cudalink doctor`` prints, which suits a bug report.

    The `str` and `problems` come from a full examination, which runs when either is first used. It loads every library
    and starts the driver, after which a forked child cannot use the GPU.

    Attributes:
        nvrtc: NVRTC's release as (major, minor), or None if it is not installed.
        nvjitlink: nvJitLink's release, or None if it is not installed or is older than 12.3.
        driver: The newest CUDA release that the driver supports, or None if there is no driver.
        driver_major: The major of that release, or None.
        archs: The architectures that NVRTC can compile for, such as "sm_90", from oldest to newest.
    """

    nvrtc: tuple[int, int] | None
    nvjitlink: tuple[int, int] | None
    driver: tuple[int, int] | None
    driver_major: int | None
    archs: tuple[str, ...]

    @property
    def problems(self) -> tuple[str, ...]:
        """A text for each thing that is wrong with the installation, ending in the command or advice that fixes it."""
        return tuple(f"{found.problem} Fix: {found.fix}" for found in self._examination.problems)

    def __str__(self) -> str:
        return self._examination.as_text()

    @functools.cached_property
    def _examination(self) -> Examination:
        from cudalink.doctor.examination import examine

        return examine()
