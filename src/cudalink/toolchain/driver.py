"""The NVIDIA driver, if there is one. Asking for its version neither initialises it nor imports the bindings."""

import ctypes
import functools
import os
from typing import Any, NamedTuple

from cudalink.arch import Arch, Release, parse_arch
from cudalink.errors import DriverError, InputError, ToolchainError
from cudalink.toolchain import loader, wheels

AFTER_A_FORK = (
    "CUDA does not survive a fork, and this looks like the child of a process that had already used it. "
    "Start the process with multiprocessing's 'spawn' method, or fork before the first use of the GPU."
)
_NO_DEVICE = 100
_PASS_ARCH = "Pass arch= in the options (for example arch='sm_90'), or set CUDALINK_ARCH."


class StartFailure(NamedTuple):
    """Why cuInit failed, and what to do about it."""

    problem: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}"


# The statuses that cuInit fails with: the name of each, and its cause and remedy.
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


def has_started() -> bool:
    """Detect whether something in this process has initialised the driver. Asking does not initialise it."""
    count_devices = getattr(native(), "cuDeviceGetCount", None) if version() else None
    return count_devices is not None and count_devices(ctypes.byref(ctypes.c_int())) == 0


def start_failure() -> StartFailure | None:
    """Try to start the driver, and return the problem and its remedy if that fails.

    A machine with no driver, or with a driver and no GPU, gives None: nothing is wrong with it.
    """
    library = native()
    status = 0 if library is None else library.cuInit(0)
    if status in (0, _NO_DEVICE):
        return None
    name, advice = _START_FAILURES.get(status, _OTHER_FAILURE)
    return StartFailure(f"The driver did not start: cuInit in {identity().path} returned {name} ({status}).", advice)


def missing_arch_message(remedy: str = _PASS_ARCH) -> str:
    """Return the message for a build that names no architecture, on a machine where no GPU can supply one."""
    if failure := start_failure():
        return f"The architecture cannot be taken from the GPU. {failure}\nTo build without the GPU: {remedy}"
    return f"There is no GPU to take the architecture from. {remedy}"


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
        raise InputError(missing_arch_message())
    return arch
