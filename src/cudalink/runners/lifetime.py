"""The life of a worker process: the loop that answers tasks, and the ways in which the process ends.

The caller writes pickled tasks to the worker's stdin. For each task, the worker writes the line `TAKEN` to its stdout,
and then the pickled answer. That line lets the caller distinguish a task that crashed the worker from a task that never
started, which is safe to send to another worker.

A worker ends, and removes its temporary folder, when its caller is gone or has sent no task for `IDLE_SECONDS`.

This module imports nothing of cudalink, so that the bare worker of `cudalink.pch.serve` can use it too.
"""

import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

TAKEN = b"cudalink took the task\n"
IDLE_SECONDS = 30
_PARENT_CHECK_SECONDS = 0.5

leftovers: list[str] = []
"""The caller's own files and folders, which the worker removes if the caller dies."""


def serve(answer: Callable[[Any], object], folder: str) -> NoReturn:
    """Call `answer` for each task until the worker ends. `folder` is its temporary folder, or an empty string."""
    # Ctrl-C is for the caller, which decides when its workers end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_tasks, args=(tasks, folder), daemon=True).start()
    if hasattr(os, "fork"):
        threading.Thread(target=_watch_parent, args=(os.getppid(), folder), daemon=True).start()
    try:
        _answer_each(tasks, answer)
    except queue.Empty:
        _clean_up_and_exit(0, folder)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    _clean_up_and_exit(1, folder)


def _answer_each(tasks: queue.SimpleQueue[Any], answer: Callable[[Any], object]) -> None:
    """Answer the tasks in order. Raise `queue.Empty` once the worker has been idle for too long."""
    with open(os.dup(1), "wb") as answers:
        # The native libraries print to stdout, which would corrupt the answers. So their output goes to stderr.
        os.dup2(2, 1)
        while True:
            task = tasks.get(timeout=IDLE_SECONDS)
            answers.write(TAKEN)
            answers.flush()
            pickle.dump(answer(task), answers)
            answers.flush()


def _read_tasks(tasks: queue.SimpleQueue[Any], folder: str) -> None:
    """Queue the tasks from stdin, and exit when that pipe closes, as it does when the caller dies.

    This has a thread of its own, so that the caller's death is detected in the middle of a job too.
    """
    try:
        while True:
            tasks.put(pickle.load(sys.stdin.buffer))
    finally:
        _clean_up_and_exit(0, folder, *leftovers)


def _watch_parent(parent: int, folder: str) -> None:
    """Exit when the caller dies. The pipe does not always show that: a forked child of the caller can keep it open."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    _clean_up_and_exit(0, folder, *leftovers)


def _clean_up_and_exit(status: int, *paths: str) -> NoReturn:
    """Remove these files and folders, and end the process at once, even if another thread is compiling."""
    import contextlib
    import shutil

    # A compile that is still under way may add a file during the first pass, so there are two passes.
    for path in paths * 2:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(path)
    os._exit(status)
