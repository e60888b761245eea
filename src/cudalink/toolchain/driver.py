"""Ask the NVIDIA driver about itself and about the GPU. A machine need not have a driver at all.

The driver is reached in two ways, because *starting* it (calling cuInit) is slow and keeps a forked child from using
CUDA:

- Questions about the driver itself, such as `version`, go through ctypes. They import no bindings, and only
  `start_failure` starts the driver. A warm start can afford them.
- Questions about a GPU, and all launches, go through cuda-bindings with `call`.

A build that names its architecture needs only the first kind. Otherwise `resolve_arch` asks the GPU.
"""

import ctypes
import functools
import os
from typing import Any, NamedTuple

from cudalink.arch import Arch, Release, parse_arch, release_from_number
from cudalink.errors import DriverError, InputError, ToolchainError
from cudalink.toolchain import loader, wheels

NOT_FOUND = "no NVIDIA driver was found. Install one, or in a container, give it the GPU (docker run --gpus all)."
AFTER_A_FORK = (
    "CUDA does not survive a fork, and this looks like the child of a process that had already used it. "
    "Start the process with multiprocessing's 'spawn' method, or fork before the first use of the GPU."
)
_CUDA_ERROR_NO_DEVICE = 100
_HOW_TO_NAME_AN_ARCH = "Pass arch= in the options (for example arch='sm_90'), or set CUDALINK_ARCH."


class StartFailure(NamedTuple):
    """The explanation of a failure of cuInit, for the user.

    Attributes:
        problem: A sentence with the driver's file and the status that it returned.
        remedy: Sentences that say what to do about it.
    """

    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


# Each status that cuInit can fail with has a name, and a text with its cause and remedy.
# "That file" and "that library" refer to the driver's path, which comes earlier in the message.
_START_FAILURES = {
    2: ("CUDA_ERROR_OUT_OF_MEMORY", "Free some memory, and lift any limit on address space (ulimit -v)."),
    3: ("CUDA_ERROR_NOT_INITIALIZED", AFTER_A_FORK),
    34: (
        "CUDA_ERROR_STUB_LIBRARY",
        "That file is the CUDA toolkit's stub, which is only for linking programs, and it hides the real driver. "
        "Take its folder out of LD_LIBRARY_PATH or the loader's configuration.",
    ),
    101: ("CUDA_ERROR_INVALID_DEVICE", "Check CUDA_VISIBLE_DEVICES, which may name a GPU twice."),
    802: ("CUDA_ERROR_SYSTEM_NOT_READY", "Start nvidia-fabricmanager, in the driver's own version."),
    803: (
        "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
        "That library and the driver's kernel module are of different versions. After an upgrade, reboot. "
        "In a container, remove its own copy of the library, such as that of cuda-compat.",
    ),
    804: (
        "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE",
        "That library is newer than the driver's kernel module, which only data-centre GPUs allow. After an upgrade, "
        "reboot. Otherwise remove cuda-compat, or take its folder out of LD_LIBRARY_PATH.",
    ),
}
_OTHER_FAILURE = ("an error", "Check that nvidia-smi works. If it does not, reboot or reinstall the driver.")


# The architecture to build for.


def resolve_arch(given: Arch | None) -> Arch:
    """Return the given architecture, or else `default_arch`. Raise an InputError if both are None."""
    arch = given or default_arch()
    if arch is None:
        raise InputError(missing_arch_message())
    return arch


def default_arch() -> Arch | None:
    """Return the architecture in CUDALINK_ARCH, or else that of the current GPU, or else None."""
    if setting := os.environ.get("CUDALINK_ARCH"):
        return parse_arch(setting, "CUDALINK_ARCH")
    return device_arch()


def device_arch() -> Arch | None:
    """Return the architecture of `current_device`, or None if there is no GPU."""
    device = current_device()
    if device is None:
        return None
    return arch_of(device)


def arch_of(device: object) -> Arch:
    """Return the architecture of a device, such as sm_90 for compute capability 9.0."""
    return Arch(
        10 * device_attribute("COMPUTE_CAPABILITY_MAJOR", device) + device_attribute("COMPUTE_CAPABILITY_MINOR", device)
    )


def current_device() -> object:
    """Start the driver, and return the device of this thread's context, or else the first device.

    Return None if there is no driver or no GPU, or if the driver fails to start.
    """
    if version() is None:
        return None
    try:
        call("cuInit", 0)
        if has_context():
            return call("cuCtxGetDevice")
        return call("cuDeviceGet", 0)
    except ToolchainError:
        return None


def missing_arch_message(remedy: str = _HOW_TO_NAME_AN_ARCH) -> str:
    """Return the message for a build that names no architecture, on a machine where no GPU can supply one."""
    if failure := start_failure():
        return f"The architecture cannot be taken from the GPU. {failure}\nTo build without the GPU: {remedy}"
    return f"There is no GPU to take the architecture from. {remedy}"


# The driver itself, through ctypes.


@functools.cache
def version() -> Release | None:
    """Return the newest CUDA release that the driver supports, or None if there is no driver.

    The toolkit's stub of libcuda counts as no driver.
    """
    library = open_library()
    number = ctypes.c_int()
    if library is None or library.cuDriverGetVersion(ctypes.byref(number)) or not number.value:
        return None
    return release_from_number(number.value)


def major() -> int | None:
    """Return the newest CUDA major that the driver supports, or None if there is no driver."""
    release = version()
    return release[0] if release else None


def can_run(major: int) -> bool:
    """Return whether the driver is no obstacle to building with this CUDA major.

    That is so if the driver supports the major, or if there is no driver. It is also so if CUDALINK_BACKEND names
    nvJitLink, which is how a user says that the code is for another machine.
    """
    release = version()
    if release is None or major <= release[0]:
        return True
    return os.environ.get("CUDALINK_BACKEND", "").strip().lower() == "nvjitlink"


@functools.cache
def library_file() -> loader.LoadedFile:
    """Return the path and the build of the driver's library. Both are empty if there is no such library."""
    library = open_library()
    if library is None:
        return loader.LoadedFile("", "")
    return loader.identify(library)


def has_started() -> bool:
    """Return whether something in this process has started the driver. Asking does not start it."""
    if version() is None:
        return False
    # This function fails until cuInit has been called.
    count_devices = getattr(open_library(), "cuDeviceGetCount", None)
    return count_devices is not None and count_devices(ctypes.byref(ctypes.c_int())) == 0


def start_failure() -> StartFailure | None:
    """Try to start the driver, and return the problem and its remedy if that fails.

    A machine with no driver, or with a driver and no GPU, gives None: nothing is wrong with it.
    """
    library = open_library()
    if library is None:
        return None
    status = library.cuInit(0)
    if status in (0, _CUDA_ERROR_NO_DEVICE):
        return None
    name, remedy = _START_FAILURES.get(status, _OTHER_FAILURE)
    return StartFailure(
        f"The driver did not start: cuInit in {library_file().path} returned {name} ({status}).", remedy
    )


def open_library() -> ctypes.CDLL | None:
    """Load the driver's library for ctypes, without starting the driver. Return None if there is no such library."""
    try:
        return ctypes.CDLL("nvcuda.dll" if wheels.WINDOWS else "libcuda.so.1")
    except OSError:
        return None


# Calls through cuda-bindings.


def call(function: str, *arguments: object) -> Any:
    """Call the driver's function of this name through cuda-bindings, and return its first result, if it has any.

    For example, ``call("cuDeviceGet", 0)`` returns the first device. A failure raises a DriverError.
    """
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        name = getattr(status, "name", str(status))
        error = DriverError(f"The driver answered {function} with {name}.")
        error.status = name
        raise error
    return results[0] if results else None


def device_attribute(name: str, device: object) -> int:
    """Return an attribute of a device. `name` is the part after CU_DEVICE_ATTRIBUTE_, such as "WARP_SIZE"."""
    which = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", which, device))


def has_context() -> bool:
    """Return whether a CUDA context is current on this thread."""
    return bool(int(call("cuCtxGetCurrent")))


@functools.cache
def bindings() -> Any:
    """Import and return the module cuda.bindings.driver."""
    from cuda.bindings import driver

    return driver
