"""What a miss does with the cache: it says why the build has to run, and then stores the result.

A key is a hash, so it cannot show why it differs from another key. To explain misses, each build therefore also leaves
a short `BuildNote` of what it was asked. A later miss compares its own note with the notes on the same source, and can
say, for example, "the option -DN=2 is new". A store keeps its notes apart from its entries, in 256 buckets of limited
size. Losing notes loses nothing but explanations. Bundles hold the same notes.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cudalink.backends.base import Result
from cudalink.cache.base import ProgramCacheResource, guarded
from cudalink.cache.key import (
    Asked,
    asked_of,
    circumstances_of,
    digest_of,
    exact_key_of,
    is_tied_to_paths,
    portable_name,
    toolchain_of,
)
from cudalink.errors import ForbiddenMiss, InputError, warn
from cudalink.formats.source import Source
from cudalink.plans import Plan

if TYPE_CHECKING:
    from cudalink.cache.lookup import Lookup

_LOGGER_NAME = "cudalink.cache"
# Sources of these kinds come along with the main source: headers in memory, and libraries that are linked on demand.
_COMPANIONS = ("header", "lazy")
_NOTES_IN_A_BUCKET = 32
_LONGEST_NOTE = 8192
NEVER_BUILT = "nothing was built from this source or these inputs, so they are new or have been edited"


def report(name: str, explain: Callable[[], str], *, is_cache_on: bool = True) -> None:
    """Log a miss of the build `name`, and warn or raise if CUDALINK_ON_MISS asks for that.

    `explain` returns the reason for the miss. That takes time, so it is called only if the message will be seen.
    Without `is_cache_on`, nobody expected a hit, so the miss is reported only to CUDALINK_ON_MISS.
    """
    # A bundle's hit imports this module for its notes, and should not wait for `logging`.
    import logging

    log = logging.getLogger(_LOGGER_NAME)
    policy = os.environ.get("CUDALINK_ON_MISS", "").strip().lower()
    if policy not in ("", "warn", "error"):
        raise InputError(f"CUDALINK_ON_MISS={policy!r} must be 'warn' or 'error'.")
    if not policy and not (is_cache_on and log.isEnabledFor(logging.DEBUG)):
        return
    message = f"'{name}' is a cache miss: {explain()}."
    log.debug("%s", message)
    if policy == "warn":
        warn(message)
    elif policy == "error":
        raise ForbiddenMiss(f"{message} CUDALINK_ON_MISS=error forbids building it.")


def explain(lookup: Lookup) -> str:
    """Return the reason why `lookup.find()` found nothing."""
    if lookup.found_outdated:
        return "an earlier version of cudalink built it, and may have got it wrong"
    if header := lookup.changed_header:
        return f"the header '{header}' has changed, or was added or removed"
    wanted = _note_of_plan(lookup.plan)
    lines = [line for store in lookup.stores for line in _read_bucket(store, wanted)]
    return describe_difference(wanted, filter(None, map(BuildNote.from_json, lines)))


def save(lookup: Lookup, result: Result) -> None:
    """Write a new result to every store of the lookup, or log why the result must not be cached."""
    reason = result.manifest and result.manifest.why_uncacheable
    if circumstances_of(lookup.plan.job) != lookup.circumstances:
        reason = "the library or the working directory changed during the build"
    if reason:
        import logging

        logging.getLogger(_LOGGER_NAME).debug("'%s' is not cached: %s", lookup.plan.job.name, reason)
        return
    for store in lookup.stores:
        if lookup.write(store, result):
            _add_note(store, _note_of_plan(lookup.plan))


class BuildNote(NamedTuple):
    """What one build was asked, in a form that can be compared with another build and shown to the user.

    Attributes:
        family: A digest that is the same for all builds of one source, or of one set of link inputs. It has
            nothing to do with a family of GPUs.
        kind: The backend, such as NVRTC.
        target: The kind of output, such as "cubin".
        names: The names of the source or of the inputs.
        facts: All else that was asked, as phrases such as "the option -DN=2".
        toolchain: The builds of the libraries. It is empty where they do not matter.
        paths: A digest that covers the paths, for a build whose debug information records them.
    """

    family: str
    kind: str
    target: str
    names: list[str]
    facts: list[str]
    toolchain: list[str]
    paths: str = ""

    @property
    def bucket(self) -> str:
        """Return which of a store's 256 buckets the note belongs in. A family always shares a bucket."""
        return self.family[:2]

    def as_json(self) -> str:
        return json.dumps(self._asdict(), sort_keys=True)

    @staticmethod
    def from_json(text: str | bytes) -> BuildNote | None:
        """Return the note in a line of JSON, or None if the line is damaged."""
        try:
            return BuildNote(**json.loads(text))
        except (ValueError, TypeError):
            return None


def family_of(sources: Iterable[Source]) -> str:
    """Return the digest that all builds of these sources share, whatever their options, names and order."""
    return digest_of("family", sorted(source.data for source in sources if source.kind not in _COMPANIONS)).hex()[:16]


def note_of(asked: Asked, toolchain: Sequence[str]) -> BuildNote:
    """Return the note on a build that was asked this, and that this toolchain answers."""
    names = [portable_name(source) for source in asked.sources if source.kind not in _COMPANIONS]
    facts = [f"the option {flag}" for flag in asked.flags]
    facts += [f"the name expression {text.decode('utf-8', 'replace')}" for text in asked.expressions]
    for source in asked.sources:
        if source.kind in _COMPANIONS:
            facts.append(f"the text of '{source.name}' ({digest_of('', [source.data]).hex()[:8]})")
    return BuildNote(family_of(asked.sources), str(asked.kind), asked.target, names, facts, list(toolchain))


def describe_difference(wanted: BuildNote, known: Iterable[BuildNote]) -> str:
    """Describe how the `wanted` build differs from the most similar of the `known` builds of its family."""
    candidates = [_differences(wanted, note) for note in known if note.family == wanted.family]
    if not candidates:
        return NEVER_BUILT
    nearest = min(candidates, key=len)
    return "; ".join(nearest) or "its entry was evicted or damaged, or its inputs were reordered"


def _differences(now: BuildNote, then: BuildNote) -> list[str]:
    """Return a phrase for each way in which a build differs from an earlier build."""
    found = [f"{fact} is new" for fact in now.facts if fact not in then.facts]
    found += [f"{fact} is gone" for fact in then.facts if fact not in now.facts]
    if not found and now.facts != then.facts:
        found.append("the options are in another order")
    if now.target != then.target:
        found.append(f"the target was {then.target}")
    if sorted(now.names) != sorted(then.names):
        found.append(f"the name was {', '.join(map(repr, then.names))}")
    if now.toolchain and (now.kind, now.toolchain) != (then.kind, then.toolchain):
        found.append(f"the library changed: this {now.kind} is not the build of {then.kind} that made the entry")
    if not found and now.paths != then.paths:
        found.append("a path or the working directory changed, and debug information records those")
    return found


def _note_of_plan(plan: Plan) -> BuildNote:
    paths = exact_key_of(plan).hex()[:16] if is_tied_to_paths(plan.job) else ""
    return note_of(asked_of(plan.job), toolchain_of(plan, plan.job.backend.identity().builds))._replace(paths=paths)


def _add_note(store: ProgramCacheResource, note: BuildNote) -> None:
    """Put a note first in its bucket, which pushes the oldest note out of a full bucket."""
    line = note.as_json().encode()
    if len(line) <= _LONGEST_NOTE:
        kept = list(dict.fromkeys([line, *_read_bucket(store, note)]))[:_NOTES_IN_A_BUCKET]
        guarded(store, "written", store._write_build_notes, note.bucket, b"\n".join(kept))


def _read_bucket(store: ProgramCacheResource, note: BuildNote) -> list[bytes]:
    """Return the stored notes that share a bucket with `note`, as lines of JSON."""
    notes = guarded(store, "read", store._read_build_notes, note.bucket)
    return notes.splitlines() if notes else []
