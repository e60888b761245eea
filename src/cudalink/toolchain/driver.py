"""The NVIDIA driver, if there is one. Asking for its version neither initialises it nor imports the bindings."""

import ctypes
import functools
import os
from typing import Any

from cudalink.arch import Arch, Release, parse_arch
from cudalink.errors import DriverError, InputError, ToolchainError
from cudalink.toolchain import loader, wheels

NO_ARCH = (
    "There is no GPU to take the architecture from. "
    "Pass arch= in the options (for example arch='sm_90'), or set CUDALINK_ARCH."
)


def native() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if wheels.WINDOWS else "libcuda.so.1")
    except OSError:
        return None


@functools.cache
def version() -> Release | None:
    """The newest CUDA release that the driver supports. The toolkit's stub libcuda counts as no driver."""
    library = native()
    number = ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.byref(number)) or not number.value:
        return None
    return number.value // 1000, number.value % 1000 // 10


def major() -> int | None:
    installed = version()
    return installed[0] if installed else None


def can_run(major: int) -> bool:
    """Whether code from this CUDA major suits the machine.

    It does if there is no driver, or if CUDALINK_BACKEND names nvJitLink, which is how one builds for another machine.
    """
    installed = version()
    if installed is None or major <= installed[0]:
        return True
    return os.environ.get("CUDALINK_BACKEND", "").strip().lower() == "nvjitlink"


@functools.cache
def identity() -> loader.LoadedFile:
    """The path and the build of the driver's library. Both are empty when there is none."""
    library = native()
    if library is None:
        return loader.LoadedFile("", "")
    return loader.identify(library)


@functools.cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def call(function: str, *arguments: object) -> Any:
    """Call the driver through the bindings, and return the result that follows the status."""
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        raise refusal(function, status)
    return results[0] if results else None


def refusal(function: str, status: object) -> DriverError:
    name = getattr(status, "name", str(status))
    error = DriverError(f"The driver answered {function} with {name}.")
    error.status = name
    return error


def attribute(name: str, device: object) -> int:
    return int(
        call("cuDeviceGetAttribute", getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
    )


def has_context() -> bool:
    return bool(int(call("cuCtxGetCurrent")))


def current_device() -> object:
    """The device of this thread's context, or else the first. None when there is no GPU."""
    if version() is None:
        return None
    try:
        call("cuInit", 0)
        if has_context():
            return call("cuCtxGetDevice")
        return call("cuDeviceGet", 0)
    except ToolchainError:
        return None


def device_arch() -> Arch | None:
    device = current_device()
    if device is None:
        return None
    return arch_of(device)


def arch_of(device: object) -> Arch:
    return Arch(10 * attribute("COMPUTE_CAPABILITY_MAJOR", device) + attribute("COMPUTE_CAPABILITY_MINOR", device))


def default_arch() -> Arch | None:
    if setting := os.environ.get("CUDALINK_ARCH"):
        return parse_arch(setting, "CUDALINK_ARCH")
    return device_arch()


def resolve_arch(given: Arch | None) -> Arch:
    arch = given or default_arch()
    if arch is None:
        raise InputError(NO_ARCH)
    return arch
