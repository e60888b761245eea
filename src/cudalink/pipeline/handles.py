"""The base class of Program and Linker: they build many times until they are closed, and give out a native handle."""

import abc
import threading
from typing import Any, Self

from cudalink import files
from cudalink.backends.base import Handle, NativeFailure, RunOptions
from cudalink.errors import LinkError
from cudalink.plans import Request, Toolchain
from cudalink.typing import CompilerBackendType


class Builder(abc.ABC):
    """What Program and Linker have in common."""

    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain = toolchain
        self._handle: Handle | None = None
        self._lock = threading.Lock()

    @property
    @abc.abstractmethod
    def backend(self) -> CompilerBackendType:
        """The native library that does the work."""

    @property
    @abc.abstractmethod
    def is_closed(self) -> bool:
        """Whether `close` has been called."""

    @abc.abstractmethod
    def _request_for_handle(self) -> Request:
        """Return the request whose sources and options a native handle gets."""

    @abc.abstractmethod
    def _drop_inputs(self) -> None:
        """Release the inputs, which makes `is_closed` true."""

    @property
    def handle(self) -> Any:
        """A native handle that holds the inputs, such as an ``nvrtcProgram``. It is 0 once the object is closed.

        The handle is only for your own calls of the native library. cudalink builds with handles of its own, so nothing
        that you do with this handle changes a result.
        """
        with self._lock:
            if self.is_closed:
                return 0
            if self._handle is None:
                self._handle = _open_handle(self._request_for_handle(), self._toolchain.without_guessing())
            return self._handle.value

    def close(self) -> None:
        """Release the inputs and the native handle. A build that is under way finishes, and the logs stay readable.

        Leaving a ``with`` block calls this. It is safe to call it more than once.
        """
        with self._lock:
            self._handle = None
            self._drop_inputs()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _open_handle(request: Request, toolchain: Toolchain) -> Handle:
    """Return a native handle that holds the request's sources. The handle has to be made in this process."""
    from cudalink.pipeline import newer_gpus, running
    from cudalink.runners import here

    plan = request.plan(toolchain)
    older = newer_gpus.request_for_older_arch(request, plan.job)
    if older and older.target == request.target:
        request, plan = older, older.plan(toolchain)
    job = plan.job
    if plan.debug_source is not None:
        files.write_debug_source(*plan.debug_source)
    if job.backend.is_risky(job):
        # If the inputs would crash the library, this raises after crashing only a worker.
        request.check(plan, plan.finished or running.run_job(job, RunOptions()))
    try:
        return here.open_handle(job)
    except NativeFailure as failure:
        message = f"{job.backend.kind} gave no handle ({failure.name}). Call link() for the cause.\n{failure.log}"
        raise LinkError(message, failure.log) from None
