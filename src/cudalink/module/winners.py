"""The results of a tuning, and how caches and bundles keep them.

A tuning is stored as JSON under a key of its own, which covers the source, the options, the user's headers, the
variants and the tuning's key. So an edit of the kernel tunes again. The compiler is not in the key, because a bundle
has to answer on a machine with any compiler or with none. docs/developers/formats.md has the layout.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cudalink.bundles import active_spools
from cudalink.cache.base import BuildKey, guarded, write_guarded
from cudalink.cache.key import digest_of
from cudalink.pipeline.caches import Caches

_VERSION = 1


class Trial(NamedTuple):
    """What a tuning found out about one variant. `TunedKernel.results` has an example.

    Attributes:
        key: The key that was tuned for, as text.
        choice: The variant's value for each of the names that were passed to `tune`.
        is_winner: Whether this variant is the one that is used.
        microseconds: The kernel's time with a cold L2 cache, or None if the variant was left out. The time of a clear
            loser is from only a few runs.
        registers: The registers of each thread, or None if the variant did not compile.
        occupancy: The `fraction` of `Kernel.occupancy`, or None if that is not known.
        error: Why the variant was left out, or None.
    """

    key: str
    choice: Mapping[str, Any]
    is_winner: bool
    microseconds: float | None
    registers: int | None
    occupancy: float | None
    error: str | None


class TrialTable(tuple[Trial, ...]):
    """A tuple of Trials that is shown as a table for each key, with the fastest variant first."""

    __slots__ = ()

    def __repr__(self) -> str:
        keys = dict.fromkeys(trial.key for trial in self)
        tables = [_format_table(key, [trial for trial in self if trial.key == key]) for key in keys]
        return "\n\n".join(tables) or "Nothing has been tuned yet."


def _format_table(key: str, trials: Sequence[Trial]) -> str:
    rows = [[*trials[0].choice, "time (us)", "registers", "occupancy"]]
    notes = [""]
    for trial in sorted(
        trials, key=lambda trial: (not trial.is_winner, trial.error is not None, trial.microseconds or 0)
    ):
        figures = [(trial.microseconds, ".2f"), (trial.registers, "d"), (trial.occupancy, ".0%")]
        rows.append([*map(str, trial.choice.values()), *("-" if x is None else format(x, how) for x, how in figures)])
        notes.append("winner" if trial.is_winner else _summary_of(trial.error or ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([*map(str.rjust, row, widths), note]).rstrip() for row, note in zip(rows, notes, strict=True)]
    return "\n".join([key, *lines])


def _summary_of(error: str) -> str:
    """Return the compiler's first error in a message, or else the message's first line."""
    lines = error.splitlines() or [""]
    return next((line.partition("error: ")[2] for line in lines if "error: " in line), lines[0])


def describe_choice(choice: Mapping[str, Any]) -> str:
    """Return a variant's choice as its keywords, such as "BLOCK=128, UNROLL=2"."""
    return ", ".join(f"{name}={value}" for name, value in choice.items())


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
        "winner": next(describe_choice(trial.choice) for trial in trials if trial.is_winner),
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
