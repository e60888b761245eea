"""What a miss does with the cache: it says why the build has to run, and stores the result."""

import logging
import os
from collections.abc import Callable

from cudalink.backends.base import Result
from cudalink.cache import notes
from cudalink.cache.key import circumstances_of
from cudalink.cache.lookup import Lookup
from cudalink.errors import ForbiddenMiss, InputError, warn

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
    return notes.explain(lookup.stores, lookup.plan)


def save(lookup: Lookup, result: Result) -> None:
    reason = result.manifest and result.manifest.why_uncacheable
    if circumstances_of(lookup.plan.job) != lookup.circumstances:
        reason = "the library or the working directory changed during the build"
    if reason:
        _log.debug("'%s' is not cached: %s", lookup.plan.job.name, reason)
        return
    for tier in lookup.stores:
        if lookup.write(tier, result):
            notes.add(tier, lookup.plan)
