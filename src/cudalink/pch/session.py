"""One compile through a PCH, which is made first if none fits. It gives a plain compile's result, or none at all."""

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
from cudalink.backends.nvrtc_tracing import Trace
from cudalink.cpp import lexer
from cudalink.cpp.manifest import Include
from cudalink.files import locked, remove, report_file
from cudalink.nvcc import fallbacks
from cudalink.pch import Light, Unusable, opening
from cudalink.pch.opening import Cut, cuts_of, heavy_cut
from cudalink.pch.store import PchStore, Record
from cudalink.pch.worker import BareWorker
from cudalink.toolchain.process import working_directory

# Making a PCH from the prefix of a source, and learning from NVRTC what it may be used for.

# This follows a prefix that is compiled alone, and spares NVRTC the generation of code.
_STOP_WORD = "cudalink_stop"
_STOP = f"#error {_STOP_WORD}\n".encode()
_STOP_ERROR = rf"(?m)^.*#error directive: {_STOP_WORD}\n(?: .*\n)*"


class Made(NamedTuple):
    """A PCH, with its headers and NVRTC's line about it."""

    record: Record
    listing: Sequence[Include]
    message: str


class _Compiled(NamedTuple):
    """`references` is NVRTC's report of the names that the prefix referred to."""

    log: str
    trace: Trace
    references: bytes


def failure_with(log: str) -> NativeFailure:
    """Return the failure of a compile whose includes gave these errors."""
    return NativeFailure.of_compile(log)


def create(job: Job, cut: Cut, path: str, worker: BareWorker) -> Made:
    """Write the PCH to `path`.

    Raises `NativeFailure` with the errors of the includes if they do not compile, and `Unusable` if a compile through
    the PCH could differ from a plain one.
    """
    compiled = _compile_prefix(job, cut, path, worker)
    if not os.path.exists(path):
        raise failure_with(re.sub(_STOP_ERROR, "", opening.without_messages(compiled.log)))

    creating = opening.find_message(compiled.log, "creating")
    listing = compiled.trace.listing or ()
    if creating is None or Include(0, opening.END_HEADER) not in listing:
        raise Unusable("NVRTC did not list the headers")
    listing = listing[: listing.index(Include(0, opening.END_HEADER))]
    # A warning from inside a PCH is not repeated when the PCH is used.
    if fallbacks.without_noise(job, compiled.log[: creating.start()]).strip():
        raise Unusable("its headers give warnings")
    manifest = compiled.trace.manifest(_with_text(job, cut.prefix), listing)
    if manifest.why_uncacheable:
        raise Unusable(manifest.why_uncacheable)
    main, *in_memory = job.sources
    texts = [cut.prefix, *(header.data for header in in_memory), *compiled.trace.contents.values()]
    if any(map(_defers_a_quoted_probe, texts)):
        raise Unusable("a macro looks for a header beside whichever file expands it")

    has_users_headers = in_memory or not all(nvrtc.is_toolkit_header(file, job) for file in manifest.files)
    if has_users_headers and opening.names_local_types(job) and not _ends_between_declarations(job, cut, worker):
        raise Unusable("its includes end inside a declaration")

    record = Record(
        path=path,
        process=worker.process_id(),
        definitions=opening.definitions_of(job),
        hidden=list(map(opening.form_of, _unused_macros(job, compiled.references, texts, worker))),
        # A definition in a user's header puts the name of the PCH's creator into internal symbols.
        creator=main.name if has_users_headers else None,
        manifest=manifest,
    )
    return Made(record, listing, creating[0])


def _ends_between_declarations(job: Job, cut: Cut, worker: BareWorker) -> bool:
    """Compile the prefix once more, with the strict seam. The #error is then the only fault of sound includes."""
    try:
        worker.compile(_prefix_alone(job, cut, strict=True))
    except NativeFailure as failure:
        return all(_STOP_WORD in error.message for error in diagnostics.errors_in(failure.log))
    return False


def _defers_a_quoted_probe(text: bytes) -> bool:
    """The manifest of the rest of the source would not know what such a macro looks for."""
    if b"has_include" not in text:
        return False
    return any(b"has_include" in macro.rest and b'"' in macro.rest for macro in lexer.definitions(text))


def _with_text(job: Job, text: bytes) -> Job:
    main, *headers = job.sources
    return replace(job, sources=(main._replace(data=text), *headers), name_expressions=())


def _prefix_alone(job: Job, cut: Cut, *, strict: bool = False) -> Job:
    return opening.with_seam(_with_text(job, b""), cut._replace(rest=_STOP), opening.definitions_of(job), strict=strict)


def _compile_prefix(job: Job, cut: Cut, path: str, worker: BareWorker) -> _Compiled:
    prefix = _prefix_alone(job, cut)
    trace = Trace(job, for_manifest=True)
    with report_file() as report:
        flags = [f"--create-pch={path}", *opening.FLAGS]
        if opening.movable(job):
            flags.append(f"-Xcudafe=--xref={report}")
        try:
            log = trace.compile(lambda more: worker.compile(prefix, [*flags, *more])).log
        except NativeFailure as failure:
            log = failure.log
        return _Compiled(log, trace, pathlib.Path(report).read_bytes())


def _unused_macros(job: Job, references: bytes, texts: Sequence[bytes], worker: BareWorker) -> list[str]:
    # The report is undocumented, and a full disk can cut it short.
    if opening.END_MACRO not in references:
        return []
    unused = opening.unreferenced(opening.movable(job), references, texts)
    if not unused:
        return []
    # The text of NVRTC's built-in header is not at hand, so NVRTC is asked whether that defines any of them.
    bare = replace(job, settings=job.settings.without("define_macro", "pre_include"))
    try:
        worker.compile(_with_text(bare, opening.refusing(unused)))
    except NativeFailure:
        return []
    return unused


# One compile through a PCH, which is made first if none fits. It gives a plain compile's result, or none at all.

_TRY_AGAIN_EVERY = 16
# Waiting for another's PCH pays only if it is nearly done.
_NEARLY_DONE_AFTER, _LONGEST_WAIT = 1.5, 1.5


class Place(NamedTuple):
    """Where a PCH ends, and where it is kept. One that `is_asked_for` is made however little it saves."""

    cut: Cut
    store: PchStore
    is_asked_for: bool = False


def key_of(job: Job, cut: Cut) -> str:
    """What a PCH depends on, apart from macros, files and the process that reads it."""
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


class _Making(NamedTuple):
    """A PCH that is being made. It will be stored under `key`, which is that of the attempt that first missed it."""

    key: str
    logs: list[str]


class Session:
    """The attempts of one compile, each through a PCH. It retries nothing: the caller's loop answers each failure.

    Where the includes need fallbacks, the first attempts fail in them. The PCH is then stored under the key of the
    first such attempt, with the logs of those failures. A later session raises the same failures from that record
    without compiling, which leads the loop to the job that the PCH was made for.

    `made` is the latest PCH that it made, and `message` is NVRTC's line about the one that gave the result.
    """

    def __init__(self, place: Place) -> None:
        self.place = place
        self._store = place.store
        self.made: Made | None = None
        self.message = ""
        self._making: _Making | None = None
        self._lock = contextlib.ExitStack()
        self._found: Record | None = None
        self._logs_to_replay: list[str] = []

    def close(self) -> None:
        self._lock.close()

    def compile(self, job: Job, worker: BareWorker) -> Result:
        """Run one attempt. Raises `NativeFailure`, or `Unusable` if only a plain compile can be trusted."""
        if worker.library.build != job.backend.identity().builds[0]:
            worker.is_sound = False
            raise Unusable("the worker has another NVRTC")
        self._store.open()
        cut = self._cut_of(job)
        record = self._remembered(job, cut, worker) or self._find_or_make(job, cut, worker)
        if self._logs_to_replay:
            self._found = record
            raise _failure_of_includes(job, self._logs_to_replay.pop(0))
        return self._use(job, cut, record, worker)

    def _cut_of(self, job: Job) -> Cut:
        """Return the place's cut in the text of this attempt, which skipping host code may have changed."""
        return [cut for cut in cuts_of(job.sources[0].data) if cut.lines <= self.place.cut.lines][-1]

    def _remembered(self, job: Job, cut: Cut, worker: BareWorker) -> Record | None:
        """Return the record whose failures the earlier attempts replayed, unless they led to another job."""
        record, self._found = self._found, None
        if record is None or self._logs_to_replay:
            return record
        if (record.made_for, record.process) == (key_of(job, cut), worker.process_id()) and _fits(record, job):
            return record
        return None

    def _find_or_make(self, job: Job, cut: Cut, worker: BareWorker) -> Record:
        if self._making is None:
            key = key_of(job, cut)
            if record := self._find(job, key, worker) or self._lock_and_find(job, key, worker):
                self._logs_to_replay = list(record.logs)
                return record
            misses = self._store.count_miss(key)
            # Where each PCH is out of date before it is used again, they are made less and less often.
            if misses.bit_count() > 1 and misses % _TRY_AGAIN_EVERY and not self.place.is_asked_for:
                raise Unusable("the last ones were never used")
            self._making = _Making(key, [])
        record = self._make(job, cut, self._making, worker)
        self._making = None
        self._lock.close()
        return record

    def _lock_and_find(self, job: Job, key: str, worker: BareWorker) -> Record | None:
        """Return the PCH that another compile made meanwhile. If there is none, keep the lock for making it."""
        lock = self._store.lock_path(key, worker.process_id())
        if not self._lock.enter_context(locked(lock, wait=_worth_waiting_for(lock))):
            raise Unusable("another compile is making it")
        record = self._find(job, key, worker)
        if record is not None:
            self._lock.close()
        return record

    def _find(self, job: Job, key: str, worker: BareWorker) -> Record | None:
        digests: dict[str, bytes] = {}
        for record in self._store.records(key):
            if not _fits(record, job):
                continue
            if record.manifest.first_change(digests):
                self._store.discard(record.path)
            elif record.process == worker.process_id():
                self._store.note_use(key, record)
                return record
        return None

    def _make(self, job: Job, cut: Cut, making: _Making, worker: BareWorker) -> Record:
        key = making.key
        path = self._store.new_path(key)
        try:
            made = create(job, cut, path, worker)
            if not self.place.is_asked_for and heavy_cut(job, cuts_of(cut.prefix), made.listing) is None:
                raise Light("its includes are light")
            record = self._store.add(made.record._replace(logs=making.logs, made_for=key_of(job, cut)))
        except NativeFailure as failure:
            making.logs.append(failure.log)
            raise _failure_of_includes(job, failure.log) from None
        finally:
            remove(path)
        self.made = made
        for other in self._store.records(key):
            is_rival = other.path != record.path and (other.process, other.creator) == (record.process, record.creator)
            if is_rival and _fits(record, job.with_options(define_macro=tuple(other.definitions))):
                self._store.discard(other.path)
        return record

    def _use(self, job: Job, cut: Cut, record: Record, worker: BareWorker) -> Result:
        directives = opening.redefinitions(record.hidden, opening.moved(job, record.hidden))
        seamed = opening.with_seam(job, cut, record.definitions, directives)
        flags = [f"--use-pch={record.path}", *opening.FLAGS]
        trace = Trace(job, for_manifest=True)
        try:
            result = trace.compile(lambda more: worker.compile(seamed, [*flags, *more]))
        except NativeFailure as failure:
            failure.log = opening.without_messages(failure.log)
            raise
        using = opening.find_message(result.log, "using")
        if using is None:
            self._store.discard(record.path)
            worker.is_sound = False
            raise Unusable("NVRTC did not take it")
        if trace.listing is None:
            raise Unusable("NVRTC did not list the headers")
        log = result.log.replace(using[0], "")
        texts = [*(source.data for source in job.sources), *trace.contents.values()]
        if record.logs and any(b"__tile_global__" in text for text in texts):
            raise Unusable("its includes need a fallback, which its tile code may rule out")
        # Such a warning says where the first definition is, which can have moved, or be in the PCH's creator.
        if "redefinition of macro" in fallbacks.without_noise(job, log):
            raise Unusable("a macro is defined again")
        self.message = self.made.message if self.made else using[0]
        manifest = record.manifest.merge(trace.manifest(job, trace.listing, record.manifest.probes))
        # NVRTC does not list the headers inside a PCH that it reads.
        listing = (*(self.made.listing if self.made else ()), *trace.listing)
        return result._replace(log=log, listing=listing, manifest=manifest)


def _failure_of_includes(job: Job, log: str) -> Exception:
    """Return the exception for an attempt whose includes, compiled alone, gave this log."""
    # The errors that distinguish host code from plain functions are not in this log.
    if not job.host_code_is_skipped and fallbacks.in_text(job):
        return Unusable("its includes need a fallback, which its host code may rule out")
    return failure_with(log)


def _fits(record: Record, job: Job) -> bool:
    if record.creator not in (None, job.sources[0].name):
        return False
    moved = opening.moved(job, record.hidden)
    needed = [definition for definition in opening.definitions_of(job) if definition not in moved]
    return needed == [
        definition for definition in record.definitions if opening.form_of(definition) not in record.hidden
    ]


def _worth_waiting_for(lock: str) -> float:
    try:
        is_nearly_done = time.time() - os.path.getmtime(lock) > _NEARLY_DONE_AFTER
    except OSError:
        return 0
    return _LONGEST_WAIT if is_nearly_done else 0
