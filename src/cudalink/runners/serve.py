"""The main program of an ordinary worker, which can run any job. `cudalink.runners.pool` is the caller's side.

Its one argument is the worker's temporary folder, or an empty string if it has none.
"""

import sys
import tempfile
from typing import NoReturn

from cudalink.backends.base import NativeFailure, Result
from cudalink.errors import CUDAError
from cudalink.runners import here, lifetime
from cudalink.runners.here import Task
from cudalink.toolchain import libraries


def main() -> NoReturn:
    folder = sys.argv[1]
    tempfile.tempdir = folder or None
    lifetime.serve(_run_task, folder)


def _run_task(task: Task) -> Result | Exception:
    """Run a task with the same library file as the caller. An error is returned, for the caller to raise."""
    try:
        if task.identity.library is not None:
            libraries.load_file(task.identity.library)
        task.check_this_process()
        return here.run(task.job, task.options)
    except (NativeFailure, CUDAError) as error:
        return error
