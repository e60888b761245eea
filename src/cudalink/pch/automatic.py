"""Deciding which compiles go through a PCH. Any doubt leaves a source to a plain compile.

The pipeline gets a `PchRunner` from `for_this_process` or `for_batch`, and asks it for a `PchChoice` for each compile::

    choice = runner.choose(job, options)
    result = None
    if choice.involves_pch:
        with choice.trying_pch():
            result = ...    # the retry loop, with choice.run_once for each attempt
    if result is None:
        result = ...        # the retry loop, with choice.plain_run for each attempt
    return choice.finish(result)

The compile that has to make a PCH would be slower than a plain compile. So where the machine has a core and memory to
spare, it gets a `_BackgroundChoice`: the result comes from a plain compile, while a worker makes the PCH beside it.

The last part of the file, `run_with_named_pch`, is for the PCH files that users name themselves.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from cudalink.arch import Release, dotted
from cudalink.backends import nvrtc
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions, TimedOut
from cudalink.backends.nvrtc_tracing import can_be_traced
from cudalink.cpp.manifest import ListedHeader, Manifest
from cudalink.errors import CompileError, CUDAError, InputError
from cudalink.files import TemporaryFolder
from cudalink.nvcc.fallbacks import RunOnce
from cudalink.pch import LightIncludes, PchUnusable, store, worker
from cudalink.pch.opening import Cut, cuts_of, heavy_cut
from cudalink.pch.serve import HEAP_BYTES
from cudalink.pch.session import PchPlace, PchSession, key_of
from cudalink.pch.store import PchStore
from cudalink.pch.worker import BareWorker
from cudalink.runners import here, pool
from cudalink.runners.pool import Pool, TaskNotTaken, Worker, pool_of_this_process
from cudalink.toolchain import libraries, process
from cudalink.typing import PCHStatusType

# NVRTC 12.8 can make a PCH too, but there a PCH is used only when the user asks for it.
_OLDEST_NVRTC = (12, 9)
_ADDRESSES_VARY = "this system refuses to fix the addresses of a process (address randomisation cannot be turned off)"
_PCH_OPTIONS = ("pch", "pch_dir", "pch_verbose", "pch_messages", "instantiate_templates_in_pch")
# A PCH that is made in the background is given up after this long, because the exit of the process waits for it.
_BACKGROUND_SECONDS = 60

_log = logging.getLogger("cudalink.pch")
_Value = TypeVar("_Value")


def for_this_process() -> PchRunner:
    """Return the runner for compiles outside a batch. A forked child gets a runner of its own."""
    return _for_process(os.getpid())


@functools.cache
def _for_process(pid: int) -> PchRunner:
    return PchRunner(pool_of_this_process(BareWorker), is_capped=True, may_use_background=True)


def for_batch() -> PchRunner:
    """Return a new runner for one batch, which must close it."""
    # Workers that cannot share a PCH need one each, however many they are. A batch keeps every core busy already.
    return PchRunner(Pool(BareWorker), is_capped=worker.addresses_can_be_fixed(), may_use_background=False)


def why_no_pch_is_kept(nvrtc: Release | None) -> str | None:
    """Return why no PCH can outlive its process on this machine with this release of NVRTC, or None if a PCH can."""
    if obstacle := _why_none_is_made(nvrtc):
        return obstacle
    return None if worker.addresses_can_be_fixed() else _ADDRESSES_VARY


class PchRunner:
    """The bare workers of a process or of a batch, and the temporary PCH files that last as long as they do.

    A PCH is either in the *kept* store, in the user's cache folder, or in one of this runner's temporary stores.
    With `is_capped`, the size limit applies to the temporary stores too.
    """

    def __init__(self, workers: Pool, *, is_capped: bool, may_use_background: bool) -> None:
        self._workers = workers
        self._is_capped = is_capped
        self._may_use_background = may_use_background
        self._lock = threading.Lock()
        self._folders: dict[str | None, TemporaryFolder] = {}
        self._light_keys: set[str] = set()
        self._background_threads: dict[str, threading.Thread] = {}

    def choose(self, job: Job, options: RunOptions) -> PchChoice:
        """Decide whether a compile goes through a PCH. `job` is the job of its first attempt."""
        if job.settings.is_on("pch") and _nvrtc_release() >= job.settings.row("pch").since:
            return self._choose_as_asked(job)
        if not _suits_a_bare_worker(job):
            return PchChoice(self, job)
        if obstacle := _why_none_is_made(_nvrtc_release()):
            _log_why_not(job, obstacle)
            return PchChoice(self, job)
        kept = _kept_store(job) if options.keep_pch else None
        with _ignoring_folder_errors(job):
            if place := self._place_for(job, options.shared_opening, kept):
                key = key_of(job, place.cut)
                # An earlier compile may have left this PCH unfinished. Waiting for it is quicker than a plain compile.
                if thread := self._background_threads.get(key):
                    thread.join()
                if self._should_make_in_background(key, place.store, options):
                    return _BackgroundChoice(self, job, place, kept)
                return PchChoice(self, job, place, kept)
        return PchChoice(self, job, None, kept)

    def close(self) -> None:
        """End the workers, and remove the temporary PCH files."""
        self._workers.close()
        for folder in self._folders.values():
            folder.remove()

    def call_with_worker(self, work: Callable[[BareWorker], _Value], timeout: float | None) -> _Value:
        """Call `work` with a bare worker, which is killed after `timeout` seconds.

        Raise `NativeFailure`, `PchUnusable` or `OSError` if the work fails.
        """

        def call_and_catch(bare: Worker) -> _Value | Exception:
            assert isinstance(bare, BareWorker)
            start = time.monotonic()
            bare.deadline = None if timeout is None else start + timeout
            bare.temporary_folders = [folder.path for folder in list(self._folders.values())]
            try:
                return work(bare)
            except (NativeFailure, PchUnusable, OSError) as error:
                if bare.timed_out:
                    raise TimedOut.because(f"it gave no answer in {timeout:g} seconds, and was stopped") from None
                if isinstance(error, NativeFailure):
                    error.seconds = time.monotonic() - start
                # The pool would end the worker if this were raised here, and the worker can be used again.
                return error

        try:
            outcome = self._workers.call_with_worker(call_and_catch)
        except TaskNotTaken:
            raise PchUnusable("no worker can be started") from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def note_as_light(self, job: Job, cut: Cut) -> None:
        """Remember that these includes need no PCH, so that the rest of a batch does not try to make one."""
        self._light_keys.add(key_of(job, cut))

    def leave_in_background(self, key: str, thread: threading.Thread) -> None:
        """Take over a thread that is still waiting for the PCH with this key, although its compile has returned."""
        with self._lock:
            running = {other: earlier for other, earlier in self._background_threads.items() if earlier.is_alive()}
            self._background_threads = running | {key: thread}

    def _choose_as_asked(self, job: Job) -> PchChoice:
        """Put all of the leading includes into a PCH at the first compile, as ``pch=True`` asks."""
        try:
            temporary = self._temporary_store(job.settings.get("pch_dir"))
        except OSError as error:
            parent = job.settings.get("pch_dir") or "the temporary folder"
            raise InputError(
                f"A PCH cannot be written in '{parent}': {error}. Set pch_dir to a folder that exists and is writable."
            ) from None
        place = None
        if _suits_a_bare_worker(_without_pch_options(job)):
            place = PchPlace(cuts_of(job.sources[0].data)[-1], temporary, is_asked_for=True)
        return PchChoice(self, job, place, is_asked_for=True)

    def _place_for(self, job: Job, shared_opening: int, kept: PchStore | None) -> PchPlace | None:
        """Return the place of the job's PCH, or None if there is no sign yet that a PCH would be used again.

        Making a PCH costs more than a compile. The signs that it will pay are that later sources of the batch open with
        the same `shared_opening` bytes, or that an earlier compile marked the same includes as heavy.
        """
        cuts = cuts_of(job.sources[0].data)[1:]
        for cut in cuts:
            if len(cut.prefix) == shared_opening and key_of(job, cut) not in self._light_keys:
                return PchPlace(cut, kept or self._temporary_store(None))
        for cut in reversed(cuts):
            if kept is not None and kept.is_marked(key_of(job, cut)):
                return PchPlace(cut, kept)
        return None

    def _should_make_in_background(self, key: str, pch_store: PchStore, options: RunOptions) -> bool:
        """Return whether the PCH certainly has to be made, and a plain compile can run in this process meanwhile."""
        # Only a worker can be stopped at a timeout.
        if not self._may_use_background or options.timeout is not None or options.shared_opening:
            return False
        # Once the main thread has ended, as in an atexit handler, Python waits for no new thread.
        if not threading.main_thread().is_alive():
            return False
        # Some exits wait for no thread, such as the exit of a multiprocessing worker. If one has cut an earlier try
        # short, this process may well end in the same way, so it makes the PCH first.
        if pch_store.has_records(key) or pch_store.has_unfinished_try(key):
            return False
        return process.can_run_two_compiles() and process.has_idle_core()

    def _temporary_store(self, parent: str | None) -> PchStore:
        """Return this runner's store inside the folder `parent`, or inside the temporary directory for None."""
        with self._lock:
            if parent not in self._folders or not os.path.isdir(self._folders[parent].path):
                self._folders[parent] = TemporaryFolder("pch", parent)
            return PchStore(self._folders[parent].path, store.configured_cap() if self._is_capped else None)


class PchChoice:
    """What one compile does about a PCH, in all of its attempts. The module's docstring shows how it is used.

    `job` is the job of the first attempt. With no `place`, the compile is plain. If its includes turn out to be heavy,
    they are marked in the `kept` store. `is_asked_for` means that the user set ``pch=True``.
    """

    def __init__(
        self,
        runner: PchRunner,
        job: Job,
        place: PchPlace | None = None,
        kept: PchStore | None = None,
        *,
        is_asked_for: bool = False,
    ) -> None:
        self._runner = runner
        self._job = job
        self._session = PchSession(place) if place else None
        self._kept = kept
        self._is_asked_for = is_asked_for

    @property
    def involves_pch(self) -> bool:
        """Return whether the compile should first be tried with `run_once`, which uses a PCH or has one made."""
        return self._session is not None

    @contextlib.contextmanager
    def trying_pch(self) -> Iterator[None]:
        """Log and swallow every failure but a timeout, so that the caller goes on to a plain compile.

        A compile error that the user sees thus always comes from a plain compile.
        """
        session = self._session
        assert session is not None
        try:
            yield
        except TimedOut:
            raise
        except (NativeFailure, CompileError):
            _log_why_not(self._job, "the compile failed with the PCH")
        except (PchUnusable, OSError) as reason:
            if isinstance(reason, LightIncludes):
                self._runner.note_as_light(self._job, session.place.cut)
            _log_why_not(self._job, reason)
        else:
            _log.debug("'%s' %s a PCH", self._job.name, "made" if session.made else "reused")
            return
        finally:
            session.release_lock()
        # The result will come from a plain compile, so its log must not mention a PCH.
        session.message = ""

    def run_once(self, job: Job, options: RunOptions) -> Result:
        """Run one attempt through the PCH. Call this only inside `trying_pch`."""
        assert self._session is not None
        attempt = functools.partial(self._session.compile, self._job_for_nvrtc(job))
        return self._runner.call_with_worker(attempt, options.timeout)

    def plain_run(self, run_once: RunOnce) -> RunOnce:
        """Return how to run an attempt with no PCH, given the runner's usual way of running a job."""
        if not self._is_asked_for:
            return run_once
        return lambda job, options: run_once(self._job_for_nvrtc(job), options)

    def _job_for_nvrtc(self, job: Job) -> Job:
        """Return the job as NVRTC gets it. cudalink carries out ``pch=True`` itself, so NVRTC must not see that."""
        return _without_pch_options(job) if self._is_asked_for else job

    def finish(self, result: Result) -> Result:
        """Mark the includes if they are heavy, and return the result with what ``pch=True`` reports."""
        job, session = self._job, self._session
        if self._kept is not None:
            with _ignoring_folder_errors(job):
                _mark_if_heavy(job, result.listing, self._kept)
        if not self._is_asked_for:
            return result
        if session and job.settings.get("pch_messages") is not False:
            result = result._replace(log=session.message + result.log)
        is_made = session is not None and session.made is not None
        return result._replace(pch_status=PCHStatusType.CREATED if is_made else PCHStatusType.NOT_ATTEMPTED)


class _BackgroundChoice(PchChoice):
    """A plain compile in this process, beside which a worker makes the PCH for later compiles.

    Making a PCH and then compiling through it takes about half as long again as a plain compile. Here the caller gets
    its result as soon as the plain compile ends, and a thread waits for the rest of the worker's job. That thread is
    not a daemon, so Python waits for it at exit, and even a short script leaves a PCH for its next edit.

    The caller may change the working directory while the thread is still hashing the headers. So a PCH is finished in
    the background only if it can be checked against the manifest of the plain compile. A compile that fails has no
    manifest, and waits for the PCH.
    """

    _session: PchSession
    _thread: threading.Thread | None = None
    _worker: BareWorker | None = None
    _has_given_up = False

    @contextlib.contextmanager
    def trying_pch(self) -> Iterator[None]:
        """Let every failure propagate, because it comes from a plain compile already. Ctrl-C stops the worker."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            self._has_given_up = True
            if self._worker is not None:
                self._worker.kill()
            raise
        finally:
            if self._session.must_agree_with is not None and (thread := _start_thread(self._end_session)):
                self._runner.leave_in_background(key_of(self._job, self._session.place.cut), thread)
            else:
                self._end_session()

    def run_once(self, job: Job, options: RunOptions) -> Result:
        """Run one attempt plainly, while the worker tries to make the PCH with the same job."""
        # Only one thread may use the session at a time.
        self._wait_for_worker()
        self._session.must_agree_with = None
        if not self._has_given_up:
            self._thread = _start_thread(functools.partial(self._make, job))
        result = here.run(job, options)
        if result.manifest is not None and not result.manifest.why_uncacheable:
            self._session.must_agree_with = result.manifest
        return result

    def _make(self, job: Job) -> None:
        """Have a worker make the PCH, and log the outcome. This runs on a background thread."""

        def prepare(worker: BareWorker) -> None:
            self._worker = worker
            if not self._has_given_up:
                self._session.prepare(job, worker)

        with pool.blocking_forks():
            try:
                self._runner.call_with_worker(prepare, _BACKGROUND_SECONDS)
            except (PchUnusable, TimedOut, CUDAError, OSError) as reason:
                self._has_given_up = True
                _log_why_not(job, reason)
            except NativeFailure:
                # The plain compile fails in the same includes. Its next attempt may have the fallback that they need.
                _log.debug("'%s' has includes that do not compile as they are", job.name)
            else:
                if self._session.made:
                    _log.debug("'%s' made a PCH in the background", job.name)
            finally:
                self._worker = None

    def _wait_for_worker(self) -> None:
        if self._thread is not None:
            self._thread.join()

    def _end_session(self) -> None:
        """Wait for the last attempt to make the PCH, and then let other compiles try to make it."""
        self._wait_for_worker()
        with pool.blocking_forks():
            self._session.release_lock()


def _start_thread(work: Callable[[], None]) -> threading.Thread | None:
    """Start a thread that Python waits for at exit. Return None if the interpreter is already shutting down."""
    pool.install_fork_hooks()
    thread = threading.Thread(target=work, name="cudalink-pch", daemon=False)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def _why_none_is_made(nvrtc: Release | None) -> str | None:
    """Return why no PCH is made unless an option asks for it, or None if automatic PCH files are on."""
    if os.environ.get("CUDALINK_PCH") == "0":
        return "CUDALINK_PCH=0 turns it off"
    if nvrtc is None or nvrtc < _OLDEST_NVRTC:
        return f"it needs NVRTC {dotted(_OLDEST_NVRTC)} or newer"
    return None


def _nvrtc_release() -> Release:
    """Return the release of NVRTC without loading the library, or (0, 0) if its files do not show the release."""
    return libraries.release_of_nvrtc(libraries.require("nvrtc")) or (0, 0)


def _suits_a_bare_worker(job: Job) -> bool:
    """Return whether the job's headers can be listed, and it has no tile code and no option with a side effect."""
    return can_be_traced(job) and not job.settings.is_on("tile") and not job.settings.first_uncacheable_option()


def _without_pch_options(job: Job) -> Job:
    return replace(job, settings=job.settings.without(*_PCH_OPTIONS))


def _kept_store(job: Job) -> PchStore | None:
    """Return the store whose PCH files outlive the process, or None if this machine can have none."""
    if not worker.addresses_can_be_fixed():
        _log.debug("'%s' gets no PCH that outlives the process: %s", job.name, _ADDRESSES_VARY)
        return None
    with _ignoring_folder_errors(job):
        return PchStore(store.default_folder(), store.configured_cap())
    return None


def _mark_if_heavy(job: Job, listing: Sequence[ListedHeader], kept: PchStore) -> None:
    cut = heavy_cut(job, cuts_of(job.sources[0].data), listing)
    if cut is not None and not kept.is_marked(key_of(job, cut)):
        kept.mark(key_of(job, cut))
        _log.debug("'%s' will get a PCH at its next compile: its heavy includes are new", job.name)


@contextlib.contextmanager
def _ignoring_folder_errors(job: Job) -> Iterator[None]:
    """Log and swallow an OSError. A folder that cannot be used costs the PCH, and never the build."""
    try:
        yield
    except OSError as error:
        _log_why_not(job, error)


def _log_why_not(job: Job, reason: object) -> None:
    _log.debug("'%s' is compiled without a PCH: %s", job.name, reason)


# The PCH files that users name with create_pch and use_pch.

_named_pch_lock = threading.Lock()
# This has the manifest of each file that this process created, by its path.
_named_pch_manifests: dict[str, Manifest] = {}


def run_with_named_pch(job: Job, options: RunOptions) -> Result:
    """Run a job that has `create_pch` or `use_pch`. Raise `InputError` if the headers of `use_pch` have changed.

    NVRTC itself uses such a file whatever has happened to its headers. The file works only in the process that made
    it, so the job always runs in this process.
    """

    def path_of(name: str) -> str:
        return os.path.normpath(os.path.join(process.working_directory(), job.settings.get("pch_dir") or "", name))

    with _named_pch_lock:
        if nvrtc.version() >= job.settings.row("pch").since:
            nvrtc.reserve_pch_heap(HEAP_BYTES)
        if used := job.settings.get("use_pch"):
            manifest = _named_pch_manifests.get(path_of(used))
            if manifest and (changed := manifest.first_change()):
                raise InputError(f"use_pch='{used}' is out of date: '{changed}' has changed. Run create_pch again.")
        result = here.run(job, options._replace(list_headers=True))
        if (created := job.settings.get("create_pch")) and result.manifest:
            _named_pch_manifests[path_of(created)] = result.manifest
        return result
