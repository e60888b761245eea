"""The exceptions that the checks of a call raise, and advice for the errors of the driver.

Users never see the two exceptions. Each carries part of a message, and a caller that knows more completes it:

    UnusableValue   is 300, and must be from 0 to 255
    WrongCall       Argument 1 (unsigned char n) is 300, and must be from 0 to 255
    InputError      the same, followed by the kernel's signature
"""

from cudalink.arch import dotted
from cudalink.errors import DriverError
from cudalink.toolchain import driver

# Reading a user's array or stream can raise any of these. Other packages raise them for an array that is sparse, fake,
# closed or deleted, and so does a malformed `__cuda_array_interface__`.
READ_ERRORS = (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError)


class UnusableValue(Exception):
    """A value cannot be passed to a kernel or written to a variable.

    The text is a sentence without its subject, such as "is not C-contiguous. Pass a contiguous copy". The code that
    catches the exception knows which value is meant, and adds the subject and the final full stop.
    """


class WrongCall(Exception):
    """A launch cannot be made as the user asked. `Kernel` adds the final full stop, and raises an InputError."""


# What a kernel did, for each status of the driver that reports a crash. The statuses lack their "CUDA_ERROR_".
_FAULTS = {
    "ILLEGAL_ADDRESS": "read or wrote memory that is not its own",
    "MISALIGNED_ADDRESS": "used an address that is not aligned for its type",
    "INVALID_ADDRESS_SPACE": "used an address in the wrong kind of memory",
    "ILLEGAL_INSTRUCTION": "ran an illegal instruction",
    "INVALID_PC": "jumped to a wrong address",
    "HARDWARE_STACK_ERROR": "overran its stack",
    "ASSERT": "failed an assert",
    "LAUNCH_FAILED": "trapped, as a kernel does that syncs its grid in a launch that is not cooperative",
    "LAUNCH_TIMEOUT": "ran for longer than the display allows",
}
_AFTER_A_FAULT = (
    "The context is lost until the process ends. Kernels run after their launch returns, so it may be an earlier "
    "one. To find it, set CUDA_LAUNCH_BLOCKING=1, or compile with lineinfo=True and run under compute-sanitizer."
)
_STALE_STREAM = "The stream or its context has been destroyed, or the stream is another context's."
_ADVICE = {
    **{status: f"A kernel {fault}. {_AFTER_A_FAULT}" for status, fault in _FAULTS.items()},
    **dict.fromkeys(("INVALID_HANDLE", "INVALID_CONTEXT", "CONTEXT_IS_DESTROYED"), _STALE_STREAM),
    "NO_DEVICE": "The driver sees no GPU. Check nvidia-smi, and CUDA_VISIBLE_DEVICES.",
    "NOT_INITIALIZED": driver.AFTER_A_FORK,
    "OUT_OF_MEMORY": "The GPU has no room for the code, its variables or its threads' stacks. Free some memory.",
    "COOPERATIVE_LAUNCH_TOO_LARGE": (
        "All blocks of a cooperative launch must run at once. The grid can have at most occupancy(block, "
        "shared_memory).blocks times the GPU's count of multiprocessors. A kernel that syncs its grid is launched "
        "cooperatively unless you pass cooperative=False."
    ),
    "INVALID_CLUSTER_SIZE": "This GPU cannot place such a cluster. Use a smaller cluster, or smaller blocks.",
    "LAUNCH_OUT_OF_RESOURCES": "The block needs more registers than this GPU has. Use a smaller block.",
    "STREAM_CAPTURE_INVALIDATED": "An earlier call broke the capture of this stream's graph. End it, and start again.",
    "STREAM_CAPTURE_IMPLICIT": "A graph is being captured, which the default stream cannot join. Pass that stream=.",
    "STREAM_CAPTURE_UNSUPPORTED": "This cannot be done while a graph is being captured. Do it before or after.",
}


def explain_driver_error(cause: DriverError, action: str) -> DriverError:
    """Return the driver's error with its cause and its remedy. `action` is what failed, such as "Launching k"."""
    release = driver.version()
    assert release is not None
    status, description = driver.bindings().cuGetErrorString(getattr(driver.bindings().CUresult, cause.status))
    log = "" if status else description.decode()
    lines = [
        f"{action} failed. {cause}",
        _ADVICE.get(cause.status.removeprefix("CUDA_ERROR_"), log),
        f"The driver is for CUDA {dotted(release)} ({driver.library_file().path}).",
    ]
    error = DriverError("\n".join(filter(None, lines)), log)
    error.status = cause.status
    return error
