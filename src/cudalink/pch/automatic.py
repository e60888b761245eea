"""Deciding which compiles go through a PCH. Any doubt leaves a source to a plain compile."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from cudalink.arch import Release, dotted
from cudalink.backends.base import Job, Result, RunOptions, TimedOut
from cudalink.backends.nvrtc.traced import can_be_traced
from cudalink.errors import InputError
from cudalink.files.temporary import Folder
from cudalink.includes.manifest import Include
from cudalink.pch import Light, Unusable, addresses, store
from cudalink.pch.opening import Cut, cuts_of, heavy_cut
from cudalink.pch.session import Place, Session, key_of
from cudalink.pch.store import PchStore
from cudalink.pch.worker import BareWorker
from cudalink.runners.pool import Pool, pool_of_this_process
from cudalink.runners.worker import NotTaken, Worker
from cudalink.toolchain import libraries
from cudalink.typing import PCHStatusType

# NVRTC 12.8 has a PCH too, which is used only when it is asked for.
_OLDEST_NVRTC = (12, 9)
_ADDRESSES_VARY = "this system refuses to fix the addresses of a process (address randomisation cannot be turned off)"
_PCH_OPTIONS = ("pch", "pch_dir", "pch_verbose", "pch_messages", "instantiate_templates_in_pch")
_log = logging.getLogger("cudalink.pch")

Plainly = Callable[[Job], Result]
"""Compiles a job with no PCH."""


class PchRunner:
    """The bare workers of a process or of a batch, and the PCH files that last as long as they do."""

    def __init__(self, pool: Pool, *, is_capped: bool) -> None:
        self._pool = pool
        self._is_capped = is_capped
        self._lock = threading.Lock()
        self._folders: dict[str | None, Folder] = {}
        self._light_keys: set[str] = set()

    def run(self, job: Job, options: RunOptions, plainly: Plainly) -> Result:
        """Compile a job for NVRTC, through a PCH where that pays. Raises `NativeFailure`."""
        if job.settings.is_on("pch") and _release() >= job.settings.row("pch").since:
            return self._run_as_asked(job, options, plainly)
        if not _suits_a_worker(job):
            return plainly(job)
        if obstacle := _why_none_is_made(_release()):
            _say_why_not(job, obstacle)
            return plainly(job)
        cuts = cuts_of(job.sources[0].data)
        kept = _kept_store(job) if options.keep_pch else None
        session = None
        with _or_plainly(job):
            if place := self._choose(job, cuts, options.shared_opening, kept):
                session = Session(place)
        result = (session and self._through_pch(job, session, options.timeout)) or plainly(job)
        if kept is not None:
            with _or_plainly(job):
                _mark_if_heavy(job, cuts, result.listing, kept)
        return result

    def _run_as_asked(self, job: Job, options: RunOptions, plainly: Plainly) -> Result:
        """With ``pch=True``, all of the leading includes go into a PCH at the first compile."""
        asked = job.settings
        try:
            temporary = self._temporary_store(asked.get("pch_dir"))
        except OSError as error:
            parent = asked.get("pch_dir") or "the temporary folder"
            raise InputError(f"A PCH cannot be written in '{parent}': {error}") from None
        job = replace(job, settings=asked.without(*_PCH_OPTIONS))
        session = Session(Place(cuts_of(job.sources[0].data)[-1], temporary, is_asked_for=True))
        result = (_suits_a_worker(job) and self._through_pch(job, session, options.timeout)) or plainly(job)
        if asked.get("pch_messages") is not False:
            result = result._replace(log=session.message + result.log)
        return result._replace(pch_status=PCHStatusType.CREATED if session.made else PCHStatusType.NOT_ATTEMPTED)

    def _choose(self, job: Job, cuts: Sequence[Cut], shared_opening: int, kept: PchStore | None) -> Place | None:
        """Making a PCH adds a third to a compile, so that waits until there is a sign that it will be used."""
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
                self._folders[parent] = Folder("pch", parent)
            return PchStore(self._folders[parent].path, store.configured_cap() if self._is_capped else None)

    def _through_pch(self, job: Job, session: Session, timeout: float | None) -> Result | None:
        deadline = None if timeout is None else time.monotonic() + timeout

        def compile_on(worker: Worker) -> Result | None:
            assert isinstance(worker, BareWorker)
            worker.deadline = deadline
            worker.temporary_folders = [folder.path for folder in list(self._folders.values())]
            try:
                return session.compile(job, worker)
            except Light as reason:
                self._light_keys.add(key_of(job, session.place.cut))
                _say_why_not(job, reason)
            except (Unusable, OSError) as reason:
                _say_why_not(job, reason)
            if worker.timed_out:
                raise TimedOut.because(f"it gave no answer in {timeout:g} seconds, and was stopped")
            return None

        try:
            result = self._pool.lend(compile_on)
        except NotTaken:
            _say_why_not(job, "no worker can be started")
            return None
        if result is not None:
            _log.debug("'%s' %s a PCH", job.name, "made" if session.made else "reused")
        return result

    def close(self) -> None:
        self._pool.close()
        for folder in self._folders.values():
            folder.remove()


def for_batch() -> PchRunner:
    # Workers that cannot share need one PCH each, however many they are.
    return PchRunner(Pool(BareWorker), is_capped=addresses.can_be_fixed())


def for_this_process() -> PchRunner:
    return _for_process(os.getpid())


@functools.cache
def _for_process(pid: int) -> PchRunner:
    return PchRunner(pool_of_this_process(BareWorker), is_capped=True)


def why_none_is_kept(nvrtc: Release | None) -> str | None:
    """Why no PCH outlives its process on this machine, if none does."""
    return _why_none_is_made(nvrtc) or (None if addresses.can_be_fixed() else _ADDRESSES_VARY)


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
    if not addresses.can_be_fixed():
        _log.debug("'%s' gets no PCH that outlives the process: %s", job.name, _ADDRESSES_VARY)
        return None
    with _or_plainly(job):
        return PchStore(store.default_folder(), store.configured_cap())
    return None


def _mark_if_heavy(job: Job, cuts: Sequence[Cut], listing: Sequence[Include], kept: PchStore) -> None:
    cut = heavy_cut(job, cuts, listing)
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
