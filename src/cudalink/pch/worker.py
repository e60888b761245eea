"""A bare worker, as its caller sees it. `cudalink.pch.serve` is the program that the worker runs.

A PCH holds pointers, so it works only in a process where NVRTC has the same addresses as in the process that made it.
Linux normally gives each process random addresses. A bare worker is started with that turned off, which is called
*fixed addresses* here. Workers with fixed addresses can use each other's PCH files until the machine restarts.
"""

import ctypes
import functools
import hashlib
import os
import pathlib
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from cudalink.backends import nvrtc
from cudalink.backends.base import Job, Result, WorkerLost
from cudalink.pch import PchUnusable
from cudalink.runners.here import call_on_new_thread
from cudalink.runners.pool import Worker
from cudalink.toolchain import libraries

# The rest of each of these flags is the path of a file that NVRTC writes.
_FLAGS_THAT_WRITE = ("--create-pch=", "-Xcudafe=--error_output=", "-Xcudafe=--xref=")
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
# These are arguments of Linux's personality(2).
_ADDR_NO_RANDOMIZE = 0x0040000
_QUERY_PERSONALITY = 0xFFFFFFFF

_Value = TypeVar("_Value")


class BareWorker(Worker):
    """A worker process that only calls NVRTC, with fixed addresses where the system allows them.

    Attributes:
        library: The NVRTC that the worker has loaded.
        deadline: The `time.monotonic` time at which a worker that is still compiling is killed, or None.
        temporary_folders: The caller's folders that the worker removes if the caller dies.
    """

    deadline: float | None = None
    temporary_folders: Sequence[str] = ()
    _address_space_id: str | None = None

    def compile(self, job: Job, more_flags: Sequence[str] = ()) -> Result:
        """Compile in the worker. Raise `NativeFailure` if NVRTC refuses the job, or `PchUnusable` if it is lost."""
        assert self._release is not None
        leftovers = list(self.temporary_folders)
        for flag in more_flags:
            leftovers += [flag.removeprefix(start) for start in _FLAGS_THAT_WRITE if flag.startswith(start)]
        output = self._ask({**nvrtc.input_for(job, self._release, more_flags), "leftovers": leftovers})
        return nvrtc.result_from(output, job, self._release)

    def address_space_id(self) -> str:
        """Return a name that is equal for workers that can use each other's PCH files. Waits for the worker's start."""
        if self._address_space_id is None:
            # The real address is part of the name, because some systems accept the request to fix it, and ignore it.
            address = self._ask(None)
            if addresses_can_be_fixed():
                boot = pathlib.Path(_BOOT_ID).read_text()
                description = os.fsencode(f"{boot} {os.path.realpath(sys.executable)} {address}")
            else:
                description = os.urandom(16)
            self._address_space_id = hashlib.sha256(description).hexdigest()[:12]
        return self._address_space_id

    def _ask(self, task: object) -> Any:
        """Send a task to the worker, and return its answer."""
        timeout = None if self.deadline is None else max(0, self.deadline - time.monotonic())
        try:
            return self.run(task, timeout)
        except WorkerLost as lost:
            self.is_reusable = False
            raise PchUnusable(f"the worker was lost: {lost.name}") from None

    def _start(self, folder: str) -> subprocess.Popen[bytes]:
        self.library = libraries.require("nvrtc")
        self._release = libraries.release_of_nvrtc(self.library)
        script = os.path.join(os.path.dirname(__file__), "serve.py")
        start = functools.partial(self._spawn, "-S", script, *libraries.files_of(self.library))
        if addresses_can_be_fixed():
            return call_with_fixed_addresses(start)
        return start()

    def _make_files(self) -> None:
        """Make no files. What a bare worker prints as it crashes is of no use, because a plain compile follows."""

    def _send_import_path(self) -> None:
        """Send nothing, because a bare worker imports only the standard library."""


@functools.cache
def addresses_can_be_fixed() -> bool:
    """Return whether this system can start a process with fixed addresses. Containers often refuse to."""
    return sys.platform == "linux" and os.access(_BOOT_ID, os.R_OK) and call_on_new_thread(_fix_for_this_thread)


def call_with_fixed_addresses(start: Callable[[], _Value]) -> _Value:
    """Call `start` so that any process that it starts has fixed addresses.

    The setting belongs to one thread and to the programs that the thread starts. So `start` runs on a new thread, and
    the caller's own setting never changes.
    """

    def fix_and_start() -> _Value:
        _fix_for_this_thread()
        return start()

    return call_on_new_thread(fix_and_start)


def _fix_for_this_thread() -> bool:
    """Turn off address randomisation for the programs that this thread starts. Return whether that worked."""
    personality = ctypes.CDLL(None).personality
    personality.argtypes = [ctypes.c_ulong]
    current = personality(_QUERY_PERSONALITY)
    if current == -1 or personality(current | _ADDR_NO_RANDOMIZE) == -1:
        return False
    return bool(personality(_QUERY_PERSONALITY) & _ADDR_NO_RANDOMIZE)
