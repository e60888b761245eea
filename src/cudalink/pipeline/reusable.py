"""What Program and Linker have in common: they build many times until they are closed, and lend a native handle."""

import abc
import threading
from typing import Any, Self

from cudalink.backends.base import Handle
from cudalink.pipeline import write_debug_source
from cudalink.pipeline.installed import Installed
from cudalink.plans import Request
from cudalink.typing import CompilerBackendType


class Reusable(abc.ABC):
    def __init__(self) -> None:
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
        """The request whose sources and options a native handle gets."""

    @abc.abstractmethod
    def _drop_inputs(self) -> None:
        """Become closed."""

    @property
    def handle(self) -> Any:
        """A native handle that holds the inputs, for the caller's own use: builds work on others. 0 once closed."""
        with self._lock:
            if self.is_closed:
                return 0
            if self._handle is None:
                from cudalink.pipeline.making import open_handle
                from cudalink.pipeline.newer_gpus import older_request

                request = self._request_for_handle()
                plan = request.plan(Installed())
                if (older := older_request(request, plan.job)) and older.target == plan.job.target:
                    request, plan = older, older.plan(Installed())
                write_debug_source(plan)
                self._handle = open_handle(request, plan)
            return self._handle.value

    def close(self) -> None:
        """Let go of the inputs. A build that is under way finishes, and logs stay readable."""
        with self._lock:
            self._handle = None
            self._drop_inputs()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
