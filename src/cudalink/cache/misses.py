"""What a miss does with the cache: it says why the build has to run, and stores the result."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cudalink.backends.base import Result
from cudalink.cache.base import Tier, guarded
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
from cudalink.cache.lookup import Lookup
from cudalink.errors import ForbiddenMiss, InputError, warn
from cudalink.formats.source import Source
from cudalink.plans import Plan

# Short notes on what was built, from which a later miss can tell what changed.
#
# A store keeps them apart from its entries, on a fixed number of shelves. Losing them loses nothing but explanations.

_COMPANIONS = ("header", "lazy")
_KEPT_ON_A_SHELF = 32
_LONGEST_NOTE = 8192
NEVER_BUILT = "nothing was built from this source or these inputs, so they are new or have been edited"


class Note(NamedTuple):
    """`family` is equal for builds of one source, or of one set of inputs. `facts` is all else that was asked."""

    family: str
    kind: str
    target: str
    names: list[str]
    facts: list[str]
    toolchain: list[str]
    paths: str = ""

    def as_json(self) -> str:
        return json.dumps(self._asdict(), sort_keys=True)

    @staticmethod
    def from_json(text: str | bytes) -> Note | None:
        try:
            return Note(**json.loads(text))
        except (ValueError, TypeError):
            return None


def family_of(sources: Iterable[Source]) -> str:
    return digest_of("family", sorted(source.data for source in sources if source.kind not in _COMPANIONS)).hex()[:16]


def note_of(asked: Asked, toolchain: list[str]) -> Note:
    names = [portable_name(source) for source in asked.sources if source.kind not in _COMPANIONS]
    facts = [f"the option {flag}" for flag in asked.flags]
    facts += [f"the name expression {text.decode('utf-8', 'replace')}" for text in asked.expressions]
    for source in asked.sources:
        if source.kind in _COMPANIONS:
            facts.append(f"the text of '{source.name}' ({digest_of('', [source.data]).hex()[:8]})")
    return Note(family_of(asked.sources), str(asked.kind), asked.target, names, facts, toolchain)


def _note_of_plan(plan: Plan) -> Note:
    paths = exact_key_of(plan).hex()[:16] if is_tied_to_paths(plan.job) else ""
    return note_of(asked_of(plan.job), toolchain_of(plan, plan.job.backend.identity().builds))._replace(paths=paths)


def add(tier: Tier, plan: Plan) -> None:
    note = _note_of_plan(plan)
    line = note.as_json().encode()
    if len(line) <= _LONGEST_NOTE:
        kept = list(dict.fromkeys([line, *_shelf_of(note, tier)]))[:_KEPT_ON_A_SHELF]
        guarded(tier, "written", lambda: tier.write_notes(note.family[:2], b"\n".join(kept)))


def _shelf_of(note: Note, tier: Tier) -> list[bytes]:
    return (guarded(tier, "read", lambda: tier.read_notes(note.family[:2])) or b"").splitlines()


def explain_from_notes(tiers: Iterable[Tier], plan: Plan) -> str:
    wanted = _note_of_plan(plan)
    lines = [line for tier in tiers for line in _shelf_of(wanted, tier)]
    return difference(wanted, filter(None, map(Note.from_json, lines)))


def difference(wanted: Note, known: Iterable[Note]) -> str:
    """What tells a build from the nearest one that is known."""
    candidates = [_differences(wanted, note) for note in known if note.family == wanted.family]
    if not candidates:
        return NEVER_BUILT
    nearest = min(candidates, key=len)
    return "; ".join(nearest) or "its entry was evicted or damaged, or its inputs were reordered"


def _differences(now: Note, then: Note) -> list[str]:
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


# What a miss does with the cache: it says why the build has to run, and stores the result.

_log = logging.getLogger("cudalink.cache")


def report(name: str, explain: Callable[[], str], *, is_cache_on: bool = True) -> None:
    """Tell the debug log, and do as CUDALINK_ON_MISS asks. `explain` is called only if somebody listens."""
    policy = os.environ.get("CUDALINK_ON_MISS", "").strip().lower()
    if policy not in ("", "warn", "error"):
        raise InputError(f"CUDALINK_ON_MISS={policy!r} must be 'warn' or 'error'.")
    if not policy and not (is_cache_on and _log.isEnabledFor(logging.DEBUG)):
        return
    message = f"'{name}' is a cache miss: {explain()}."
    _log.debug("%s", message)
    if policy == "warn":
        warn(message)
    elif policy == "error":
        raise ForbiddenMiss(f"{message} CUDALINK_ON_MISS=error forbids building it.")


def explain(lookup: Lookup) -> str:
    if lookup.found_outdated:
        return "an earlier release built it, and may have got it wrong"
    if header := lookup.changed_header:
        return f"the header '{header}' has changed, or has come or gone"
    return explain_from_notes(lookup.stores, lookup.plan)


def save(lookup: Lookup, result: Result) -> None:
    reason = result.manifest and result.manifest.why_uncacheable
    if circumstances_of(lookup.plan.job) != lookup.circumstances:
        reason = "the library or the working directory changed during the build"
    if reason:
        _log.debug("'%s' is not cached: %s", lookup.plan.job.name, reason)
        return
    for tier in lookup.stores:
        if lookup.write(tier, result):
            add(tier, lookup.plan)
