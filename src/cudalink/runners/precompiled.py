"""Compiling a source with heavy includes in a bare worker, through a PCH. Any doubt leaves it to a plain compile."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import subprocess
import sys
import threading
import time

from cudalink.backends.base import Job, NativeFailure, Result, TimedOut, WorkerLost
from cudalink.backends.nvrtc import fallbacks
from cudalink.formats.text import decode_log, encode
from cudalink.precompiled import store
from cudalink.precompiled.attempt import Attempt, Mismatch, Unusable, key_of
from cudalink.precompiled.opening import Cut, Estimate, cuts_of
from cudalink.precompiled.store import PchStore
from cudalink.runners import addresses
from cudalink.runners.pool import Pool, pool_of_this_process
from cudalink.runners.worker import NotTaken, Worker
from cudalink.scratch.folders import Folder
from cudalink.toolchain import libraries

# The bare worker calls NVRTC with --no-cache, which is newer than PCH itself.
_OLDEST_NVRTC = (12, 9)
_COMPILATION_FAILED = 6
_WRITES_A_FILE = ("--create-pch=", "-Xcudafe=--error_output=")


class BareWorker(Worker):
    """`process` is equal for workers that can use each other's PCH files."""

    def _make_files(self) -> None:
        """It needs none: what it prints as it crashes is of no use, because a plain compile follows."""

    def _start(self, folder: str) -> subprocess.Popen[bytes]:
        script = os.path.join(os.path.dirname(__file__), "serve_bare.py")
        files = libraries.files_of(libraries.require("nvrtc"))
        start = functools.partial(self._spawn, "-S", script, *files)
        self.builds = libraries.require("nvrtc").build
        self.process = _shared_process() or os.urandom(16).hex()
        return addresses.call_with_fixed(start) if _shared_process() else start()

    def _greet(self) -> None:
        """It imports nothing that it would have to find."""


class BatchPlaces:
    """The bare workers of one batch, and a folder for PCH files that need not outlast it."""

    def __init__(self) -> None:
        self.pool = Pool(BareWorker)
        self._lock = threading.Lock()
        self._folder: Folder | None = None

    def store(self) -> PchStore:
        with self._lock:
            self._folder = self._folder or Folder("pch")
        # Workers that cannot share need one PCH each, however many they are.
        return PchStore(self._folder.path, store.configured_cap() if _shared_process() else None, is_temporary=True)

    def close(self) -> None:
        self.pool.close()
        if self._folder is not None:
            self._folder.remove()


# This process made these PCH files. If a worker refuses one, the system ignored the request for fixed addresses.
_made_here: set[str] = set()
_addresses_vary = threading.Event()


def _shared_process() -> str | None:
    """What decides the addresses in a worker, or None if they differ from one to the next."""
    if _addresses_vary.is_set() or not addresses.can_be_fixed():
        return None
    return _this_boot()


@functools.cache
def _this_boot() -> str | None:
    try:
        boot = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return None
    return f"{boot} {os.path.realpath(sys.executable)}"


def run(job: Job, batch: BatchPlaces | None, timeout: float | None) -> Result | None:
    """None if the job has to be compiled plainly. Raises `NativeFailure`."""
    cuts = cuts_of(job.sources[0].data) if _may_use_a_pch(job) else []
    keep = job.keep_pch and bool(cuts) and _shared_process() is not None
    if not cuts or not (keep or batch):
        return None
    try:
        folder = batch.store() if batch and not keep else PchStore(store.default_folder(), store.configured_cap())
        route = _Route(job, cuts, folder, may_make=keep or job.share_pch, timeout=timeout)
        if not route.is_worth_a_worker():
            return None
        pool = batch.pool if batch else pool_of_this_process(BareWorker)
        outcome = pool.lend(route.compile_on)
    except TimedOut:
        raise TimedOut.because(f"it gave no answer in {timeout:g} seconds, and was stopped") from None
    except (NotTaken, WorkerLost, OSError) as error:
        outcome = Unusable(repr(error))
    if isinstance(outcome, Unusable):
        _log(job, f"is compiled without a PCH: {outcome}")
        return None
    if isinstance(outcome, NativeFailure):
        raise outcome
    return outcome


def prepare(job: Job) -> None:
    """If a PCH is there for the job, have a worker start up while the caller does other things."""
    process = _shared_process() if _may_use_a_pch(job) else None
    folder = PchStore(store.default_folder())
    with contextlib.suppress(NotTaken, OSError):
        if process and any(folder.has(key_of(job, cut, process)) for cut in cuts_of(job.sources[0].data)):
            pool_of_this_process(BareWorker).lend(lambda worker: None)


def _may_use_a_pch(job: Job) -> bool:
    if os.environ.get("CUDALINK_PCH") == "0" or job.settings.is_on("tile") or job.settings.untraceable():
        return False
    release = libraries.release_of_nvrtc(libraries.require("nvrtc"))
    return release is not None and release >= _OLDEST_NVRTC


class _Route:
    """One job's way through the PCH files of a store."""

    def __init__(self, job: Job, cuts: list[Cut], folder: PchStore, *, may_make: bool, timeout: float | None) -> None:
        self._job = job
        self._cuts = cuts
        self._store = folder
        self._may_make = may_make
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._estimate = Estimate(job)

    def is_worth_a_worker(self) -> bool:
        """Making a PCH adds a third to a compile, so that waits until there is a sign that it will be used."""
        process = _shared_process()
        keys = [key_of(self._job, cut, process or "") for cut in self._cuts]
        # The estimate reads the headers, so a PCH that exists is taken as the answer.
        if process and any(map(self._store.has, keys)):
            return True
        if not self._may_make and (process or not self._store.has("")):
            return False
        if not self._estimate.is_heavy(self._cuts):
            return False
        if self._job.share_pch or not self._may_make or self._store.was_seen(keys[0]):
            return True
        _log(self._job, "is compiled without a PCH: its includes are new")
        return False

    def compile_on(self, worker: Worker) -> Result | NativeFailure | Unusable:
        assert isinstance(worker, BareWorker)
        try:
            return self._with_fallbacks(worker)
        except Unusable as reason:
            if isinstance(reason, Mismatch) and str(reason) in _made_here:
                _addresses_vary.set()
            # The next job gets a worker that is known to be whole.
            worker.is_sound = not isinstance(reason, Mismatch)
            return reason

    def _with_fallbacks(self, worker: BareWorker) -> Result | NativeFailure:
        if worker.builds != self._job.backend.identity().builds[0]:
            raise Mismatch("the worker has another NVRTC")
        job = self._job
        while True:
            attempt = Attempt(job, self._store, worker.process, functools.partial(self._compile, worker))
            outcome = self._reuse_or_make(attempt)
            if isinstance(outcome, Result) or (helped := fallbacks.next_attempt(attempt.job, outcome.log)) is None:
                break
            job = helped
        if attempt.job is self._job:
            return outcome
        if isinstance(outcome, Result):
            return outcome._replace(log=fallbacks.without_noise(outcome.log))
        return NativeFailure(outcome.status, outcome.name, fallbacks.without_noise(outcome.log))

    def _reuse_or_make(self, attempt: Attempt) -> Result | NativeFailure:
        if outcome := attempt.reuse(self._cuts):
            _log(self._job, "reused a PCH")
            return outcome
        if not self._may_make:
            raise Unusable("none fits")
        outcome = attempt.make(self._cuts, self._estimate)
        if attempt.made:
            _made_here.add(attempt.made)
        _log(self._job, attempt.story)
        return outcome

    def _leftovers(self, flags: tuple[str, ...]) -> list[str]:
        """The files that these flags have NVRTC write, and the whole store if it lasts only for a batch."""
        paths = [flag.removeprefix(start) for flag in flags for start in _WRITES_A_FILE if flag.startswith(start)]
        if self._store.is_temporary:
            paths.append(self._store.folder)
        return paths

    def _compile(self, worker: Worker, job: Job, more_flags: tuple[str, ...]) -> Result | NativeFailure:
        release = libraries.release_of_nvrtc(libraries.require("nvrtc")) or _OLDEST_NVRTC
        # The driver's cache would have the worker start the driver, which takes longer than that cache can save.
        flags = [*job._replace(afresh=True).arguments_for(release), *more_flags]
        task = {
            "sources": [(encode(source.name), source.data) for source in job.sources],
            "flags": list(map(encode, flags)),
            "expressions": list(job.name_expressions),
            "output": job.target.upper(),
            "leftovers": self._leftovers(more_flags),
        }
        answer = worker.run(task, None if self._deadline is None else max(0, self._deadline - time.monotonic()))
        log = decode_log(answer["log"])
        if answer["status"] == _COMPILATION_FAILED:
            return NativeFailure(_COMPILATION_FAILED, "NVRTC_ERROR_COMPILATION", log)
        if answer["status"] or None in answer["lowered"]:
            raise Unusable(f"NVRTC answered with status {answer['status']}")
        return Result(answer["code"], log, lowered=answer["lowered"], release=release)


def _log(job: Job, what: str) -> None:
    # Nobody can be listening unless logging has been imported, which takes a while.
    if logging := sys.modules.get("logging"):
        logging.getLogger("cudalink.pch").debug("'%s' %s", job.name, what)
