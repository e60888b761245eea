"""A bare worker, as its caller sees it. `cudalink.pch.serve` is the other side."""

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
from cudalink.backends.base import Job, NativeFailure, Result, WorkerLost
from cudalink.formats.text import decode_log, encode
from cudalink.pch import Unusable
from cudalink.runners.here import call_on_new_thread
from cudalink.runners.pool import Worker
from cudalink.toolchain import libraries

# Starting a process without address randomisation, which is what lets it use another process's PCH.

BOOT_ID = "/proc/sys/kernel/random/boot_id"
_ADDR_NO_RANDOMIZE = 0x0040000
_ONLY_ASK = 0xFFFFFFFF

_Value = TypeVar("_Value")


@functools.cache
def can_be_fixed() -> bool:
    """Containers often refuse it."""
    return sys.platform == "linux" and os.access(BOOT_ID, os.R_OK) and call_on_new_thread(_fix_for_this_thread)


def call_with_fixed(start: Callable[[], _Value]) -> _Value:
    """The setting belongs to one thread and to the programs that it starts, so the caller's own never changes."""

    def fix_and_start() -> _Value:
        _fix_for_this_thread()
        return start()

    return call_on_new_thread(fix_and_start)


def _fix_for_this_thread() -> bool:
    personality = ctypes.CDLL(None).personality
    personality.argtypes = [ctypes.c_ulong]
    current = personality(_ONLY_ASK)
    if current == -1 or personality(current | _ADDR_NO_RANDOMIZE) == -1:
        return False
    return bool(personality(_ONLY_ASK) & _ADDR_NO_RANDOMIZE)


# A bare worker, as its caller sees it. `cudalink.pch.serve` is the other side.

_WRITES_A_FILE = ("--create-pch=", "-Xcudafe=--error_output=", "-Xcudafe=--xref=")


class BareWorker(Worker):
    """It is killed at `deadline`, a monotonic time. It removes `temporary_folders` if this process dies."""

    deadline: float | None = None
    temporary_folders: Sequence[str] = ()

    def _make_files(self) -> None:
        """It needs none: what it prints as it crashes is of no use, because a plain compile follows."""

    def _start(self, folder: str) -> subprocess.Popen[bytes]:
        self.library = libraries.require("nvrtc")
        self.release = libraries.release_of_nvrtc(self.library)
        self._process_id: str | None = None
        script = os.path.join(os.path.dirname(__file__), "serve.py")
        start = functools.partial(self._spawn, "-S", script, *libraries.files_of(self.library))
        if can_be_fixed():
            return call_with_fixed(start)
        return start()

    def _greet(self) -> None:
        """It imports nothing that it would have to find."""

    def _ask(self, task: object) -> Any:
        timeout = None if self.deadline is None else max(0, self.deadline - time.monotonic())
        try:
            return self.run(task, timeout)
        except WorkerLost as lost:
            self.is_sound = False
            raise Unusable(f"the worker was lost: {lost.name}") from None

    def process_id(self) -> str:
        """A name that is equal for workers that can use each other's PCH files. This waits for the worker to start."""
        if self._process_id is None:
            # Some systems accept the request for fixed addresses, and ignore it.
            address = self._ask(None)
            place = os.urandom(16)
            if can_be_fixed():
                boot = pathlib.Path(BOOT_ID).read_text()
                place = os.fsencode(f"{boot} {os.path.realpath(sys.executable)} {address}")
            self._process_id = hashlib.sha256(place).hexdigest()[:12]
        return self._process_id

    def compile(self, job: Job, more_flags: Sequence[str] = ()) -> Result:
        """Raises `NativeFailure` if NVRTC refuses the job, and `Unusable` if the worker gives no answer."""
        assert self.release is not None
        flags = [*job.arguments_without_driver_cache(self.release), *more_flags]
        written = [
            flag.removeprefix(start) for flag in more_flags for start in _WRITES_A_FILE if flag.startswith(start)
        ]
        task = {
            "sources": [(encode(source.name), source.data) for source in nvrtc.sources_of(job)],
            "flags": list(map(encode, flags)),
            "expressions": list(job.name_expressions),
            "outputs": ["CUBIN", "PTX"] if nvrtc.needs_ptx_too(job) else [job.target.upper()],
            "leftovers": [*written, *self.temporary_folders],
        }
        answer = self._ask(task)
        log = decode_log(answer["log"])
        if answer["status"] or None in answer["lowered"]:
            raise NativeFailure(answer["status"], "NVRTC_ERROR", log)
        code, *ptx = answer["outputs"]
        result = Result(code, log, lowered=answer["lowered"], release=self.release)
        return nvrtc.with_facts_of_ptx(result, *ptx) if ptx else result
