"""Deciding which compiles go through a PCH. Any doubt leaves a source to a plain compile."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cudalink.arch import Release, dotted
from cudalink.backends import nvrtc
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions, TimedOut
from cudalink.backends.nvrtc_tracing import can_be_traced
from cudalink.cpp.manifest import Include, Manifest
from cudalink.errors import CompileError, InputError
from cudalink.files import TemporaryFolder
from cudalink.pch import Light, Unusable, store, worker
from cudalink.pch.opening import Cut, cuts_of, heavy_cut
from cudalink.pch.serve import HEAP
from cudalink.pch.session import Place, Session, key_of
from cudalink.pch.store import PchStore
from cudalink.pch.worker import BareWorker
from cudalink.runners import here
from cudalink.runners.pool import NotTaken, Pool, Worker, pool_of_this_process
from cudalink.toolchain import libraries
from cudalink.toolchain.process import working_directory
from cudalink.typing import PCHStatusType

# Deciding which compiles go through a PCH. Any doubt leaves a source to a plain compile.

# NVRTC 12.8 has a PCH too, which is used only when it is asked for.
_OLDEST_NVRTC = (12, 9)
_ADDRESSES_VARY = "this system refuses to fix the addresses of a process (address randomisation cannot be turned off)"
_PCH_OPTIONS = ("pch", "pch_dir", "pch_verbose", "pch_messages", "instantiate_templates_in_pch")
_log = logging.getLogger("cudalink.pch")


class PchRunner:
    """The bare workers of a process or of a batch, and the PCH files that last as long as they do."""

    def __init__(self, pool: Pool, *, is_capped: bool) -> None:
        self._pool = pool
        self._is_capped = is_capped
        self._lock = threading.Lock()
        self._folders: dict[str | None, TemporaryFolder] = {}
        self._light_keys: set[str] = set()

    def choose(self, job: Job, options: RunOptions) -> Choice:
        """Decide whether a compile goes through a PCH. `job` is that of its first attempt."""
        if job.settings.is_on("pch") and _release() >= job.settings.row("pch").since:
            return self._choose_as_asked(job)
        if not _suits_a_worker(job):
            return Choice(self, job)
        if obstacle := _why_none_is_made(_release()):
            _say_why_not(job, obstacle)
            return Choice(self, job)
        kept = _kept_store(job) if options.keep_pch else None
        place = None
        with _or_plainly(job):
            place = self._place_for(job, options.shared_opening, kept)
        return Choice(self, job, place, kept)

    def _choose_as_asked(self, job: Job) -> Choice:
        """Put all of the leading includes into a PCH at the first compile, as ``pch=True`` asks."""
        try:
            temporary = self._temporary_store(job.settings.get("pch_dir"))
        except OSError as error:
            parent = job.settings.get("pch_dir") or "the temporary folder"
            raise InputError(f"A PCH cannot be written in '{parent}': {error}") from None
        place = None
        if _suits_a_worker(_without_pch_options(job)):
            place = Place(cuts_of(job.sources[0].data)[-1], temporary, is_asked_for=True)
        return Choice(self, job, place, is_asked_for=True)

    def _place_for(self, job: Job, shared_opening: int, kept: PchStore | None) -> Place | None:
        """Making a PCH adds a third to a compile, so that waits until there is a sign that it will be used."""
        cuts = cuts_of(job.sources[0].data)
        for cut in cuts[1:]:
            if len(cut.prefix) == shared_opening and key_of(job, cut) not in self._light_keys:
                return Place(cut, kept or self._temporary_store(None))
        for cut in reversed(cuts[1:]):
            if kept is not None and kept.is_marked(key_of(job, cut)):
                return Place(cut, kept)
        return None

    def _temporary_store(self, parent: str | None) -> PchStore:
        with self._lock:
            if parent not in self._folders or not os.path.isdir(self._folders[parent].path):
                self._folders[parent] = TemporaryFolder("pch", parent)
            return PchStore(self._folders[parent].path, store.configured_cap() if self._is_capped else None)

    def compile(self, job: Job, session: Session, timeout: float | None) -> Result:
        """Run one attempt of the session in a bare worker. Raises `NativeFailure`, `Unusable` or `OSError`."""

        def compile_on(worker: Worker) -> Result | Exception:
            assert isinstance(worker, BareWorker)
            start = time.monotonic()
            worker.deadline = None if timeout is None else start + timeout
            worker.temporary_folders = [folder.path for folder in list(self._folders.values())]
            try:
                return session.compile(job, worker)
            except (NativeFailure, Unusable, OSError) as error:
                if worker.timed_out:
                    raise TimedOut.because(f"it gave no answer in {timeout:g} seconds, and was stopped") from None
                if isinstance(error, NativeFailure):
                    error.seconds = time.monotonic() - start
                # The pool would end a worker whose use raises, and this worker is sound.
                return error

        try:
            outcome = self._pool.lend(compile_on)
        except NotTaken:
            raise Unusable("no worker can be started") from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def note_as_light(self, job: Job, cut: Cut) -> None:
        self._light_keys.add(key_of(job, cut))

    def close(self) -> None:
        self._pool.close()
        for folder in self._folders.values():
            folder.remove()


class Choice:
    """What one compile does about a PCH, in all of its attempts.

    `job` is that of the first attempt. With no `place`, the compile is a plain one. Its includes are marked in the
    `kept` store if they turn out to be heavy.
    """

    def __init__(
        self,
        runner: PchRunner,
        job: Job,
        place: Place | None = None,
        kept: PchStore | None = None,
        *,
        is_asked_for: bool = False,
    ) -> None:
        self._runner = runner
        self._job = job
        self._session = Session(place) if place else None
        self._kept = kept
        self._is_asked_for = is_asked_for

    @property
    def has_pch(self) -> bool:
        return self._session is not None

    def plain_job(self, job: Job) -> Job:
        """Return the job as NVRTC gets it: cudalink carries out ``pch=True`` itself."""
        return _without_pch_options(job) if self._is_asked_for else job

    def run_once(self, job: Job, options: RunOptions) -> Result:
        """Run one attempt through the PCH. Call this only inside `trying_pch`."""
        assert self._session is not None
        return self._runner.compile(self.plain_job(job), self._session, options.timeout)

    @contextlib.contextmanager
    def trying_pch(self) -> Iterator[None]:
        """Swallow every failure but a timeout, so that the caller goes on to a plain compile, which judges it."""
        session = self._session
        assert session is not None
        try:
            with contextlib.closing(session):
                yield
        except TimedOut:
            raise
        except (NativeFailure, CompileError):
            _say_why_not(self._job, "it does not compile with one")
        except (Unusable, OSError) as reason:
            if isinstance(reason, Light):
                self._runner.note_as_light(self._job, session.place.cut)
            _say_why_not(self._job, reason)
        else:
            _log.debug("'%s' %s a PCH", self._job.name, "made" if session.made else "reused")
        session.message = ""

    def finish(self, result: Result) -> Result:
        """Mark the includes if they are heavy, and add to the result what ``pch=True`` reports."""
        job, session = self._job, self._session
        if self._kept is not None:
            with _or_plainly(job):
                _mark_if_heavy(job, result.listing, self._kept)
        if not self._is_asked_for:
            return result
        if session and job.settings.get("pch_messages") is not False:
            result = result._replace(log=session.message + result.log)
        is_made = session is not None and session.made is not None
        return result._replace(pch_status=PCHStatusType.CREATED if is_made else PCHStatusType.NOT_ATTEMPTED)


def _without_pch_options(job: Job) -> Job:
    return replace(job, settings=job.settings.without(*_PCH_OPTIONS))


def for_batch() -> PchRunner:
    # Workers that cannot share need one PCH each, however many they are.
    return PchRunner(Pool(BareWorker), is_capped=worker.can_be_fixed())


def for_this_process() -> PchRunner:
    return _for_process(os.getpid())


@functools.cache
def _for_process(pid: int) -> PchRunner:
    return PchRunner(pool_of_this_process(BareWorker), is_capped=True)


def why_none_is_kept(nvrtc: Release | None) -> str | None:
    """Why no PCH outlives its process on this machine, if none does."""
    return _why_none_is_made(nvrtc) or (None if worker.can_be_fixed() else _ADDRESSES_VARY)


def _why_none_is_made(nvrtc: Release | None) -> str | None:
    if os.environ.get("CUDALINK_PCH") == "0":
        return "CUDALINK_PCH=0 turns it off"
    if nvrtc is None or nvrtc < _OLDEST_NVRTC:
        return f"it needs NVRTC {dotted(_OLDEST_NVRTC)} or newer"
    return None


def _release() -> Release:
    return libraries.release_of_nvrtc(libraries.require("nvrtc")) or (0, 0)


def _suits_a_worker(job: Job) -> bool:
    return can_be_traced(job) and not job.settings.is_on("tile") and not job.settings.untraceable()


def _kept_store(job: Job) -> PchStore | None:
    if not worker.can_be_fixed():
        _log.debug("'%s' gets no PCH that outlives the process: %s", job.name, _ADDRESSES_VARY)
        return None
    with _or_plainly(job):
        return PchStore(store.default_folder(), store.configured_cap())
    return None


def _mark_if_heavy(job: Job, listing: Sequence[Include], kept: PchStore) -> None:
    cut = heavy_cut(job, cuts_of(job.sources[0].data), listing)
    if cut is not None and not kept.is_marked(key_of(job, cut)):
        kept.mark(key_of(job, cut))
        _log.debug("'%s' will get a PCH at its next compile: its heavy includes are new", job.name)


@contextlib.contextmanager
def _or_plainly(job: Job) -> Iterator[None]:
    """A folder that cannot be used costs the PCH, and never the build."""
    try:
        yield
    except OSError as error:
        _say_why_not(job, error)


def _say_why_not(job: Job, reason: object) -> None:
    _log.debug("'%s' is compiled without a PCH: %s", job.name, reason)


# The PCH files that users name with create_pch and use_pch, made to notice edits.
#
# NVRTC uses such a file whatever has happened to its headers, and only in the process that made it.

_lock = threading.Lock()
_manifests: dict[str, Manifest] = {}


def run(job: Job, options: RunOptions) -> Result:
    def path_of(name: str) -> str:
        return os.path.normpath(os.path.join(working_directory(), job.settings.get("pch_dir") or "", name))

    with _lock:
        if nvrtc.version() >= job.settings.row("pch").since:
            nvrtc.reserve_pch_heap(HEAP)
        if used := job.settings.get("use_pch"):
            manifest = _manifests.get(path_of(used))
            if manifest and (changed := manifest.first_change()):
                raise InputError(f"use_pch='{used}' is out of date: '{changed}' has changed. Run create_pch again.")
        result = here.run(job, options._replace(list_headers=True))
        if (created := job.settings.get("create_pch")) and result.manifest:
            _manifests[path_of(created)] = result.manifest
        return result
