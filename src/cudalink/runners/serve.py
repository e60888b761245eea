"""The main program of a worker process: it reads tasks from stdin, and writes their outcomes to stdout.

It ends, and removes its temporary folder, when its caller is gone or has had no work for it for a while.
"""

from __future__ import annotations

import os
import pickle
import queue
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
from typing import NoReturn

from cudalink.backends.base import NativeFailure, Result
from cudalink.errors import CUDAError
from cudalink.runners import here
from cudalink.runners.task import Task
from cudalink.toolchain import libraries

TAKEN = b"cudalink took the task\n"
IDLE_SECONDS = 30
_WATCH_SECONDS = 0.5


def main() -> NoReturn:
    # The caller decides when its workers end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.argv[1:]:
        tempfile.tempdir = sys.argv[1]
    tasks: queue.SimpleQueue[Task] = queue.SimpleQueue()
    threading.Thread(target=_read_tasks, args=(tasks,), daemon=True).start()
    threading.Thread(target=_watch_parent, args=(os.getppid(),), daemon=True).start()
    try:
        _serve(tasks)
    except queue.Empty:
        _leave(0)
    except BaseException:
        traceback.print_exc()
    _leave(1)


def _serve(tasks: queue.SimpleQueue[Task]) -> None:
    with open(os.dup(1), "wb") as answers:
        # The libraries print to stdout too.
        os.dup2(2, 1)
        while True:
            task = tasks.get(timeout=IDLE_SECONDS)
            answers.write(TAKEN)
            answers.flush()
            pickle.dump(_run(task), answers)
            answers.flush()


def _run(task: Task) -> Result | Exception:
    try:
        if task.identity.library is not None:
            libraries.load_file(task.identity.library)
        task.check_this_process()
        return here.run(task.job)
    except (NativeFailure, CUDAError) as error:
        return error


def _read_tasks(tasks: queue.SimpleQueue[Task]) -> None:
    """The pipe closes when the caller dies. Reading it on this thread shows that in the middle of a job too."""
    try:
        while True:
            tasks.put(pickle.load(sys.stdin.buffer))
    finally:
        _leave(0)


def _watch_parent(parent: int) -> None:
    """A forked child of the caller can keep the pipe open after the caller's death."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    _leave(0)


def _leave(status: int) -> NoReturn:
    # A compile that is still under way may add a file during the first pass.
    for folder in sys.argv[1:] * 2:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(status)
