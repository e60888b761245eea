"""The main program of an ordinary worker, which runs any job. Its argument is its temporary folder."""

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
    lifetime.serve(_run, folder)


def _run(task: Task) -> Result | Exception:
    try:
        if task.identity.library is not None:
            libraries.load_file(task.identity.library)
        task.check_this_process()
        return here.run(task.job, task.options)
    except (NativeFailure, CUDAError) as error:
        return error
