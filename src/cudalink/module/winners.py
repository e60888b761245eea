"""How caches and bundles keep the results of a tuning.

A tuning is stored as JSON under a key of its own, which covers the source, the options, the user's headers, the
variants and the tuning's key. So an edit of the kernel tunes again. The compiler is not in the key, because a bundle
has to answer on a machine with any compiler or with none. docs/developers/formats.md has the layout.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from cudalink.bundles import active_spools
from cudalink.cache.base import BuildKey, guarded, write_guarded
from cudalink.cache.key import digest_of
from cudalink.module.results import Trial, describe_settings
from cudalink.pipeline.caches import Caches

_VERSION = 1


def storage_key(source_digest: bytes, variants: Iterable[str], key: str, tolerance: float | None) -> bytes:
    """Return the key under which a tuning is stored. `variants` has a text that identifies each variant."""
    return digest_of("\0".join([f"cudalink winner {_VERSION}", key, repr(tolerance), *variants]), [source_digest])


def find(caches: Caches, storage: bytes, choices: Sequence[Mapping[str, Any]]) -> list[Trial] | None:
    """Return the stored trials, which are in the order of the variants' `choices`, or None if there are none."""
    for data in _stored_under(caches, storage):
        if trials := _decode(storage, data, choices):
            return trials
    return None


def save(caches: Caches, storage: bytes, kernel: str, trials: Sequence[Trial]) -> None:
    """Write a tuning to every store."""
    for store in caches.stores:
        write_guarded(store, storage, _encode(storage, kernel, trials))


def record(storage: bytes, kernel: str, trials: Sequence[Trial]) -> None:
    """Add a tuning to the bundles that are being recorded, if there are any."""
    if active_spools():
        from cudalink.bundles import recording

        recording.record_winner(storage, _encode(storage, kernel, trials))


def describe_stored(data: bytes) -> dict[str, str] | None:
    """Return the kernel, the key and the winner of a stored tuning, or None if it has a format that is not known."""
    stored = _parse(data)
    return stored and {name: stored[name] for name in ("kernel", "key", "winner")}


def _stored_under(caches: Caches, storage: bytes) -> Iterator[bytes]:
    if caches.bundles:
        from cudalink.bundles import matching

        yield from matching.find_winners(caches.bundles, storage)
    for store in caches.stores:
        if data := guarded(store, "read", store.get, BuildKey(storage)):
            yield data


def _encode(storage: bytes, kernel: str, trials: Sequence[Trial]) -> bytes:
    stored = {
        "version": _VERSION,
        "stored_under": storage.hex(),
        "kernel": kernel,
        "key": trials[0].key,
        "winner": next(describe_settings(trial.choice) for trial in trials if trial.is_winner),
        # The choices are in the storage key, so a trial is identified by its position.
        "trials": [trial[2:] for trial in trials],
    }
    return json.dumps(stored).encode()


def _parse(data: bytes) -> dict[str, Any] | None:
    try:
        stored = json.loads(data)
    except ValueError:
        return None
    return stored if isinstance(stored, dict) and stored.get("version") == _VERSION else None


def _decode(storage: bytes, data: bytes, choices: Sequence[Mapping[str, Any]]) -> list[Trial] | None:
    """Return the trials in a stored tuning, or None if it is damaged or has another format."""
    stored = _parse(data)
    if stored is None or stored.get("stored_under") != storage.hex():
        return None
    try:
        trials = [Trial(stored["key"], choice, *row) for choice, row in zip(choices, stored["trials"], strict=True)]
    except (KeyError, TypeError, ValueError):
        return None
    return trials if sum(trial.is_winner is True for trial in trials) == 1 else None
