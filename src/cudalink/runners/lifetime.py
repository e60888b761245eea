"""The life of a worker process: it reads tasks from stdin, and writes their outcomes to stdout.

It ends, and removes its temporary folder, when its caller is gone or has had no work for it for a while.
This module imports nothing of cudalink, so that a bare worker can use it too.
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
_WATCH_SECONDS = 0.5

leftovers: list[str] = []
"""The caller's own files and folders, which are removed if it dies."""


def serve(answer: Callable[[Any], object], folder: str) -> NoReturn:
    """`folder` is empty if the worker has none."""
    # The caller decides when its workers end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_tasks, args=(tasks, folder), daemon=True).start()
    if hasattr(os, "fork"):
        threading.Thread(target=_watch_parent, args=(os.getppid(), folder), daemon=True).start()
    try:
        _answer_each(tasks, answer)
    except queue.Empty:
        _leave(0, folder)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    _leave(1, folder)


def _answer_each(tasks: queue.SimpleQueue[Any], answer: Callable[[Any], object]) -> None:
    with open(os.dup(1), "wb") as answers:
        # The libraries print to stdout too.
        os.dup2(2, 1)
        while True:
            task = tasks.get(timeout=IDLE_SECONDS)
            answers.write(TAKEN)
            answers.flush()
            pickle.dump(answer(task), answers)
            answers.flush()


def _read_tasks(tasks: queue.SimpleQueue[Any], folder: str) -> None:
    """The pipe closes when the caller dies. Reading it on this thread shows that in the middle of a job too."""
    try:
        while True:
            tasks.put(pickle.load(sys.stdin.buffer))
    finally:
        _leave(0, folder, *leftovers)


def _watch_parent(parent: int, folder: str) -> None:
    """A forked child of the caller can keep the pipe open after the caller's death."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    _leave(0, folder, *leftovers)


def _leave(status: int, *paths: str) -> NoReturn:
    import contextlib
    import shutil

    # A compile that is still under way may add a file during the first pass.
    for path in paths * 2:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(path)
    os._exit(status)
