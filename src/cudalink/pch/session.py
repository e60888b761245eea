"""One compile through a PCH, which is made first if none fits. It gives a plain compile's result, or none at all.

`PchSession` finds the PCH in the store, has it made, and uses it. The second half of the file makes a PCH: it compiles
the prefix of the source alone, and learns from NVRTC's reports what the PCH may be used for.

`opening` defines the words cut, prefix, seam and hidden.
"""

import contextlib
import hashlib
import os
import pathlib
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cudalink.backends import diagnostics, nvrtc
from cudalink.backends.base import Job, NativeFailure, Result
from cudalink.backends.nvrtc_tracing import HeaderTrace
from cudalink.cpp import lexer
from cudalink.cpp.manifest import ListedHeader, Manifest
from cudalink.files import locked, remove, report_file
from cudalink.nvcc import fallbacks
from cudalink.pch import LightIncludes, PchUnusable, opening, source_names
from cudalink.pch.opening import Cut, cuts_of, heavy_cut
from cudalink.pch.store import PchRecord, PchStore
from cudalink.pch.worker import BareWorker
from cudalink.toolchain.process import working_directory

# While PCH files go unused, a new PCH is made only at the 1st, 2nd, 4th and 8th miss, and at every multiple of this.
_TRY_AGAIN_EVERY = 16
# Waiting for the PCH that another compile is making pays only if that PCH is nearly done. Both are in seconds.
_NEARLY_DONE_AFTER = 1.5
_LONGEST_WAIT = 1.5

# This #error follows a prefix that is compiled alone. NVRTC has written the PCH by then, and skips generating code.
_STOP_WORD = "cudalink_stop"
_STOP_DIRECTIVE = f"#error {_STOP_WORD}\n".encode()
_STOP_ERROR = rf"(?m)^.*#error directive: {_STOP_WORD}\n(?: .*\n)*"


class PchPlace(NamedTuple):
    """Where a PCH ends in its source, and where it is stored.

    Attributes:
        cut: The end of the PCH in the source.
        store: The folder to find it in, or to add it to.
        is_asked_for: Whether the user set ``pch=True``. The PCH is then made however little it saves.
    """

    cut: Cut
    store: PchStore
    is_asked_for: bool = False


class NewPch(NamedTuple):
    """A PCH that has just been made.

    Attributes:
        record: What it may be used for.
        listing: The headers in it.
        message: The line of NVRTC's log that says that it was created.
    """

    record: PchRecord
    listing: Sequence[ListedHeader]
    message: str


class _PendingPch(NamedTuple):
    """A PCH that a session has decided to make, which may take several attempts.

    Attributes:
        key: The key of the first attempt that found no PCH. The PCH will be stored under this key.
        logs: The errors that the includes gave in each attempt so far.
    """

    key: str
    logs: list[str]


def key_of(job: Job, cut: Cut) -> str:
    """Return a hash of what a PCH depends on. Its macros, files and address space are in its record instead."""
    main, *headers = job.sources
    parts = (
        job.backend.identity().builds,
        [flag.text for flag in job.flags if flag.field != "define_macro"],
        job.settings.flagless_values(),
        working_directory() if job.backend.records_directory(job) else "",
        os.path.dirname(main.name),
        headers,
        cut.prefix,
    )
    return hashlib.sha256(repr(parts).encode("utf-8", "backslashreplace")).hexdigest()[:32]


class PchSession:
    """The attempts of one compile, each through a PCH.

    The session retries nothing. After a failure, the caller's retry loop may add a fallback, such as the standard
    headers, and call `compile` again with the changed job. Each such call is an *attempt*.

    If the includes themselves need a fallback, the first attempts fail while making the PCH. The PCH that a later
    attempt makes is then stored under the key of the first failed attempt, with the logs of the failures. A later
    session *replays* those failures from the record, without compiling. That leads the retry loop to the job that the
    PCH was made for.

    Attributes:
        place: Where the PCH ends, and where it is stored.
        made: The latest PCH that this session made, or None.
        message: The line of NVRTC's log about the PCH that gave the result.
        must_agree_with: If set, a new PCH is kept only if its manifest does not contradict this manifest.
    """

    def __init__(self, place: PchPlace) -> None:
        self.place = place
        self.made: NewPch | None = None
        self.message = ""
        self.must_agree_with: Manifest | None = None
        self._store = place.store
        self._pending: _PendingPch | None = None
        self._lock = contextlib.ExitStack()
        self._replayed_record: PchRecord | None = None
        self._logs_to_replay: list[str] = []

    def compile(self, job: Job, worker: BareWorker) -> Result:
        """Run one attempt. Raise `NativeFailure`, or `PchUnusable` if only a plain compile can be trusted."""
        return self._use(job, self.prepare(job, worker), worker)

    def prepare(self, job: Job, worker: BareWorker) -> PchRecord:
        """Return the PCH for one attempt, making it if the store has none that fits. It raises as `compile` does."""
        if worker.library.build != job.backend.identity().builds[0]:
            worker.is_reusable = False
            raise PchUnusable("the worker has another NVRTC")
        self._store.open()
        cut = self._cut_of(job)
        record = self._take_replayed_record(job, cut, worker) or self._find_or_make(job, cut, worker)
        if self._logs_to_replay:
            self._replayed_record = record
            raise _failure_of_includes(job, self._logs_to_replay.pop(0))
        return record

    def release_lock(self) -> None:
        """Let other compiles make the PCH. The session holds the lock between the attempts to make it."""
        self._lock.close()

    def _cut_of(self, job: Job) -> Cut:
        """Return the place's cut in the text of this attempt, which skipping host code may have changed."""
        return [cut for cut in cuts_of(job.sources[0].data) if cut.lines <= self.place.cut.lines][-1]

    def _take_replayed_record(self, job: Job, cut: Cut, worker: BareWorker) -> PchRecord | None:
        """Return the record whose failures the earlier attempts replayed, unless they led to another job."""
        record, self._replayed_record = self._replayed_record, None
        if record is None or self._logs_to_replay:
            return record
        if record.made_for == key_of(job, cut) and record.process == worker.address_space_id() and _fits(record, job):
            return record
        return None

    def _find_or_make(self, job: Job, cut: Cut, worker: BareWorker) -> PchRecord:
        if self._pending is None:
            key = key_of(job, cut)
            if record := self._find(job, key, worker) or self._lock_and_find(job, key, worker):
                self._logs_to_replay = list(record.logs)
                return record
            misses = self._store.count_miss(key)
            # While a heavy header is being edited, each PCH is out of date before its first use. So make fewer.
            is_time_to_try = misses.bit_count() <= 1 or misses % _TRY_AGAIN_EVERY == 0
            if not (is_time_to_try or self.place.is_asked_for):
                raise PchUnusable("the recent PCH files for these includes were never reused")
            self._pending = _PendingPch(key, [])
        record = self._make(job, cut, self._pending, worker)
        self._pending = None
        self.release_lock()
        return record

    def _find(self, job: Job, key: str, worker: BareWorker) -> PchRecord | None:
        """Return a stored PCH that this worker can use for the job. Remove those whose headers have changed."""
        digests: dict[str, bytes] = {}
        for record in self._store.records(key):
            if not _fits(record, job):
                continue
            if record.manifest.first_change(digests):
                self._store.discard(record.path)
            elif record.process == worker.address_space_id():
                self._store.note_use(key, record)
                return record
        return None

    def _lock_and_find(self, job: Job, key: str, worker: BareWorker) -> PchRecord | None:
        """Return the PCH that another compile made meanwhile. If there is none, keep the lock for making it."""
        lock = self._store.lock_path(key, worker.address_space_id())
        if not self._lock.enter_context(locked(lock, wait=_seconds_worth_waiting(lock))):
            raise PchUnusable("another compile is making it")
        record = self._find(job, key, worker)
        if record is not None:
            self.release_lock()
        return record

    def _make(self, job: Job, cut: Cut, pending: _PendingPch, worker: BareWorker) -> PchRecord:
        """Make a PCH and store it. If the includes do not compile, add their errors to `pending`, and raise."""
        path = self._store.new_path(pending.key)
        try:
            made = _create_pch(job, cut, path, worker)
            if not self.place.is_asked_for and heavy_cut(job, cuts_of(cut.prefix), made.listing) is None:
                raise LightIncludes("its includes are light")
            if self.must_agree_with is not None and made.record.manifest.contradicts(self.must_agree_with):
                raise PchUnusable("its headers are not those that the plain compile read")
            record = self._store.add(made.record._replace(logs=pending.logs, made_for=key_of(job, cut)))
        except NativeFailure as failure:
            pending.logs.append(failure.log)
            raise _failure_of_includes(job, failure.log) from None
        finally:
            remove(path)
        self.made = made
        self._discard_superseded(job, pending.key, record)
        return record

    def _discard_superseded(self, job: Job, key: str, new: PchRecord) -> None:
        """Remove each older PCH of this key that was made for macros which the new PCH serves too."""
        for old in self._store.records(key):
            is_rival = old.path != new.path and (old.process, old.creator) == (new.process, new.creator)
            if is_rival and _fits(new, job.with_options(define_macro=tuple(old.definitions))):
                self._store.discard(old.path)

    def _use(self, job: Job, record: PchRecord, worker: BareWorker) -> Result:
        """Compile the whole source through a PCH, and return the result as a plain compile would give it."""
        directives = opening.redefinitions(record.hidden, opening.moved_definitions(job, record.hidden))
        seamed = opening.with_seam(job, self._cut_of(job), record.definitions, directives)
        trace = HeaderTrace(job, for_manifest=True)
        try:
            with trace.recording() as listing_flags:
                result = worker.compile(seamed, [f"--use-pch={record.path}", *opening.PCH_FLAGS, *listing_flags])
        except NativeFailure as failure:
            failure.log = opening.without_pch_messages(failure.log)
            # A compile through a PCH is always traced, so repeating it without tracing cannot help.
            failure.may_be_due_to_tracing = False
            raise
        trace.finish(result.log)

        using = opening.find_pch_message(result.log, "using")
        if using is None:
            self._store.discard(record.path)
            worker.is_reusable = False
            raise PchUnusable("NVRTC did not take it")
        if trace.listing is None:
            raise PchUnusable("NVRTC did not list the headers")
        log = result.log.replace(using[0], "")
        texts = [*(source.data for source in job.sources), *trace.contents.values()]
        if record.logs and any(b"__tile_global__" in text for text in texts):
            raise PchUnusable("its includes need a fallback, which its tile code may rule out")
        # Such a warning says where the first definition is, which can have moved, or be in the PCH's creator.
        if "redefinition of macro" in fallbacks.without_noise(job, log):
            raise PchUnusable("a macro is defined again")

        self.message = self.made.message if self.made else using[0]
        manifest = record.manifest.merge(trace.manifest(job, trace.listing, record.manifest.probes))
        # NVRTC does not list the headers inside a PCH that it reads.
        listing_of_pch = self.made.listing if self.made else ()
        return result._replace(log=log, listing=(*listing_of_pch, *trace.listing), manifest=manifest)


def _fits(record: PchRecord, job: Job) -> bool:
    """Return whether a PCH serves the job's name and macros. The macros that are not hidden must be an exact match."""
    if not source_names.serves(record, job.sources[0].name):
        return False
    moved = opening.moved_definitions(job, record.hidden)
    needed = [definition for definition in opening.definitions_of(job) if definition not in moved]
    built_in = [definition for definition in record.definitions if opening.form_of(definition) not in record.hidden]
    return needed == built_in


def _failure_of_includes(job: Job, log: str) -> Exception:
    """Return the exception for an attempt whose includes, compiled alone, gave this log."""
    # The errors that distinguish host code from plain functions are not in this log.
    if not job.host_code_is_skipped and fallbacks.host_code_in_text(job):
        return PchUnusable("its includes need a fallback, which its host code may rule out")
    return NativeFailure.of_compile(log)


def _seconds_worth_waiting(lock: str) -> float:
    """Return how long to wait for a lock, judging by how long its holder has been making the PCH."""
    try:
        is_nearly_done = time.time() - os.path.getmtime(lock) > _NEARLY_DONE_AFTER
    except OSError:
        return 0
    return _LONGEST_WAIT if is_nearly_done else 0


# Making a PCH.


class _CompiledPrefix(NamedTuple):
    """What NVRTC reported while it compiled a prefix alone.

    Attributes:
        log: Its errors and warnings.
        trace: The headers that it read.
        references: Its cross-reference report, which has each use of a macro. It is empty if no macro is movable.
    """

    log: str
    trace: HeaderTrace
    references: bytes


def _create_pch(job: Job, cut: Cut, path: str, worker: BareWorker) -> NewPch:
    """Write a PCH of the cut's prefix to `path`.

    Raise `NativeFailure` with the errors of the includes if they do not compile, and `PchUnusable` if a compile
    through the PCH could differ from a plain compile.
    """
    compiled = _compile_prefix(job, cut, path, worker)
    if not os.path.exists(path):
        raise NativeFailure.of_compile(re.sub(_STOP_ERROR, "", opening.without_pch_messages(compiled.log)))

    creating = opening.find_pch_message(compiled.log, "creating")
    listing = compiled.trace.listing or ()
    end_of_pch = ListedHeader(0, opening.END_HEADER)
    if creating is None or end_of_pch not in listing:
        raise PchUnusable("NVRTC did not list the headers")
    listing = listing[: listing.index(end_of_pch)]
    # A warning from inside a PCH is not repeated when the PCH is used.
    if fallbacks.without_noise(job, compiled.log[: creating.start()]).strip():
        raise PchUnusable("its headers give warnings")
    prefix_job = _with_main_text(job, cut.prefix)
    manifest = compiled.trace.manifest(prefix_job, listing)
    if manifest.why_uncacheable:
        raise PchUnusable(manifest.why_uncacheable)
    main, *in_memory = job.sources
    texts = [cut.prefix, *(header.data for header in in_memory), *compiled.trace.contents.values()]
    if any(map(_has_macro_with_quoted_probe, texts)):
        raise PchUnusable("a macro looks for a header beside whichever file expands it")

    users_files = [file for file in manifest.files if not nvrtc.is_toolkit_header(file, job)]
    users_texts = [*nvrtc.texts_of(prefix_job).values(), *(compiled.trace.contents[file] for file in users_files)]
    has_users_headers = in_memory or users_files
    # Such a job was compiled with the empty declaration in its seam, which does not detect an open declaration.
    if has_users_headers and opening.numbers_local_types(job) and not _ends_between_declarations(job, cut, worker):
        raise PchUnusable("its includes end inside a declaration")

    record = PchRecord(
        path=path,
        process=worker.address_space_id(),
        definitions=opening.definitions_of(job),
        hidden=list(map(opening.form_of, _unused_definitions(job, compiled.references, texts, worker))),
        creator=main.name if source_names.depends_on_name(path, main.name, manifest, users_texts) else None,
        manifest=manifest,
    )
    return NewPch(record, listing, creating[0])


def _compile_prefix(job: Job, cut: Cut, path: str, worker: BareWorker) -> _CompiledPrefix:
    """Compile the prefix alone. The compile fails at the #error, but writes the PCH first if the includes compile."""
    prefix = _prefix_alone(job, cut)
    trace = HeaderTrace(job, for_manifest=True)
    with report_file() as references:
        flags = [f"--create-pch={path}", *opening.PCH_FLAGS]
        if opening.movable_definitions(job):
            flags.append(f"-Xcudafe=--xref={references}")
        try:
            with trace.recording() as listing_flags:
                log = worker.compile(prefix, [*flags, *listing_flags]).log
            trace.finish(log)
        except NativeFailure as failure:
            log = failure.log
        return _CompiledPrefix(log, trace, pathlib.Path(references).read_bytes())


def _ends_between_declarations(job: Job, cut: Cut, worker: BareWorker) -> bool:
    """Return whether the includes leave no declaration open.

    This compiles the prefix once more, with the strict seam. If nothing is open, the #error is the only error.
    """
    try:
        worker.compile(_prefix_alone(job, cut, strict=True))
    except NativeFailure as failure:
        return all(_STOP_WORD in error.message for error in diagnostics.errors_in(failure.log))
    return False


def _unused_definitions(job: Job, references: bytes, texts: Sequence[bytes], worker: BareWorker) -> list[str]:
    """Return the job's definitions that can be hidden, because nothing in the PCH used them."""
    # The report is undocumented, and a full disk can cut it short.
    if opening.END_MACRO not in references:
        return []
    unused = opening.unreferenced_definitions(opening.movable_definitions(job), references, texts)
    if not unused:
        return []
    # The text of NVRTC's built-in header is not at hand, so NVRTC is asked whether that header defines any of them.
    without_macros = replace(job, settings=job.settings.without("define_macro", "pre_include"))
    try:
        worker.compile(_with_main_text(without_macros, opening.source_that_refuses(unused)))
    except NativeFailure:
        return []
    return unused


def _has_macro_with_quoted_probe(text: bytes) -> bool:
    """Detect a macro such as ``#define HAS_TUNING __has_include("tuning.h")``.

    It looks beside whichever file expands it. The manifest of the rest of the source would not know what it looks for.
    """
    if b"has_include" not in text:
        return False
    return any(b"has_include" in macro.rest and b'"' in macro.rest for macro in lexer.definitions(text))


def _prefix_alone(job: Job, cut: Cut, *, strict: bool = False) -> Job:
    """Return the job whose source is only the prefix, the seam and the #error that stops the compile."""
    stopping = cut._replace(rest=_STOP_DIRECTIVE)
    return opening.with_seam(_with_main_text(job, b""), stopping, opening.definitions_of(job), strict=strict)


def _with_main_text(job: Job, text: bytes) -> Job:
    """Return the job with another text for its main source, and so with no name expressions."""
    main, *headers = job.sources
    return replace(job, sources=(main._replace(data=text), *headers), name_expressions=())
