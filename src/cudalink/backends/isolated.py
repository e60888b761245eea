"""nvJitLink in a child process, for inputs that it may reject.

Two rejections damage the process for good (seen from 12.9 to 13.5). After a cubin is rejected, a process-wide lock
stays held, and every other thread that links waits for ever. After a PTX version is rejected, later links accept
undefined symbols in silence. An unknown architecture, or an input of unknown layout, can also crash the library.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys

from cudalink.backends import nvjitlink
from cudalink.backends.job import Job, NativeFailure, Result
from cudalink.toolchain import libraries

_START = f"import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as m; m.serve()"
_READY = b"ready"
_INTERNAL_ERROR = 6


def run(job: Job) -> Result:
    request = pickle.dumps(sys.path) + pickle.dumps((libraries.load("nvJitLink"), job))
    answer = b""
    if sys.executable and not getattr(sys, "frozen", False):
        try:
            child = subprocess.run([sys.executable, "-P", "-c", _START], input=request, capture_output=True)
            answer = child.stdout
        except OSError:
            pass
    if _READY not in answer:  # there is no interpreter to start, as in an embedded Python
        return nvjitlink.run(job)
    if child.returncode:
        raise NativeFailure(_INTERNAL_ERROR, "A crash", child.stderr.decode("utf-8", "replace"))
    outcome: Result | NativeFailure = pickle.loads(answer.partition(_READY)[2])
    if isinstance(outcome, NativeFailure):
        raise outcome
    return outcome


def serve() -> None:
    library, job = pickle.load(sys.stdin.buffer)
    libraries.load_file(library)
    with open(os.dup(1), "wb") as out:
        os.dup2(2, 1)  # the library prints too
        out.write(_READY)
        out.flush()
        try:
            outcome: Result | NativeFailure = nvjitlink.run(job)
        except NativeFailure as failure:
            outcome = failure
        pickle.dump(outcome, out)
