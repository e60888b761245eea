"""Where a batch's plans run. A lane runs one plan at a time, so a crash is known to belong to that plan."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import tempfile
import threading

from cudalink.backends.job import Result
from cudalink.batch import worker
from cudalink.errors import CompileError, CUDAError, ToolchainError
from cudalink.includes.manifest import NO_LIST
from cudalink.plans import Plan
from cudalink.plans.compile import PCH_FILE_FLAGS, CompilePlan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from concurrent.futures import Executor, Future
    from typing import Any

_DIRECTIVES = re.compile(rb"(?:\s++|//[^\n]*+|/\*.*?\*/|#(?:[^\n\\]++|\\.)*)*", re.DOTALL)
_IDLE_SECONDS = 30  # after which a worker whose parent was killed ends by itself


def cores() -> int:
    import loky

    return int(loky.cpu_count())


def pch_group(plan: Plan) -> object:
    """Equal for plans that can share a PCH: the same flags and the same opening directives. None if it has no use."""
    if not isinstance(plan, CompilePlan) or not plan.includes or plan.has_pch or plan.uncacheable():
        return None
    opening = _DIRECTIVES.match(plan.job.sources[0].data)
    directives = tuple(re.findall(rb"^[ \t]*+#.*", opening[0], re.MULTILINE)) if opening else ()
    return (plan.job.flags, plan.job.sources[1:], directives) if b"include" in b"".join(directives) else None


class Lane:
    """A process of our own, started by the first plan that needs it, and again after a crash."""

    def __init__(self, scratch: str | None) -> None:
        self._scratch = scratch
        self._executor: Any = None
        self._future: Future[Result] | None = None
        self._lock = threading.Lock()
        self._stopped = False

    def run(self, plan: Plan, share_pch: bool, *, watch: bool) -> Result:
        if any(flag.startswith(PCH_FILE_FLAGS) for flag in plan.job.flags):
            return plan.run(watch=watch)  # a PCH file is of use only in the process that made it
        try:
            return self._run(plan, share_pch, watch)
        except CUDAError:
            raise
        except Exception as cause:
            self._discard(kill=True)
            reason = f"{type(cause).__name__}: {' '.join(str(cause).split())}"
            raise CompileError(f"The worker compiling '{plan.name}' crashed or was lost. {reason}") from cause

    def _run(self, plan: Plan, share_pch: bool, watch: bool) -> Result:
        return self._wait(worker.Task.of(plan, watch=watch, share_pch=share_pch, local=True))

    def _wait(self, task: worker.Task) -> Result:
        with self._lock:
            if self._stopped:
                raise CompileError("The batch was interrupted.")
            # As opaque bytes, and with a nonce: Dask would look inside, and reuse the result of an equal call.
            future: Future[Result] = self._start().submit(worker.run, pickle.dumps(task), os.urandom(16))
            self._future = future
        return future.result()

    def _start(self) -> Any:
        if self._executor is None:
            from loky import ProcessPoolExecutor
            from loky.backend import get_context

            # loky neither forks, which is unsafe once CUDA is up, nor imports __main__ again.
            self._executor = ProcessPoolExecutor(
                1,
                context=get_context("loky"),
                timeout=_IDLE_SECONDS,
                initializer=worker.prepare,
                initargs=(self._scratch,),
            )
        return self._executor

    def _discard(self, *, kill: bool) -> None:
        with self._lock:
            executor, self._executor = self._executor, None
            if executor is not None:
                executor.shutdown(wait=True, kill_workers=kill)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            busy = self._future is not None and not self._future.done()
        self._discard(kill=busy)


class _BorrowedLane(Lane):
    """A share of the user's executor, whose workers may be on other machines."""

    def __init__(self, executor: Executor) -> None:
        super().__init__(None)
        self._executor = executor

    def _run(self, plan: Plan, share_pch: bool, watch: bool) -> Result:
        result = self._wait(worker.Task.of(plan, watch=True, share_pch=False, local=False))
        manifest = result.manifest
        if manifest is not None and manifest.doubt == NO_LIST.doubt:
            raise ToolchainError(f"The worker's headers for '{plan.name}' cannot be checked: {manifest.doubt}.")
        if manifest is not None and (path := manifest.first_change()):
            raise ToolchainError(
                f"The worker that compiled '{plan.name}' has other headers than this process: '{path}' differs. "
                "Give the workers the same files at the same paths, or pass the text with Program(headers=...)."
            )
        return result

    def _discard(self, *, kill: bool) -> None:
        if kill and self._future is not None:
            self._future.cancel()


@contextlib.contextmanager
def opened(count: int, executor: Executor | None) -> Iterator[list[Lane]]:
    """Lanes that are all stopped on exit, with their temporary files removed."""
    with contextlib.ExitStack() as stack:
        scratch = None
        if executor is None:
            with contextlib.suppress(OSError):
                scratch = stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="cudalink-", ignore_cleanup_errors=True)
                )
        pool = [Lane(scratch) if executor is None else _BorrowedLane(executor) for _ in range(count)]
        try:
            yield pool
        finally:
            stoppers = [threading.Thread(target=lane.stop) for lane in pool]
            for thread in stoppers:
                thread.start()
            for thread in stoppers:
                thread.join()
