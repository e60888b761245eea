"""What a tuning has found out, and the table in which `TunedKernel.results` shows it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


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


def describe_settings(settings: Mapping[str, Any]) -> str:
    """Return settings as keywords, such as "BLOCK=128, UNROLL=2"."""
    return ", ".join(f"{name}={value}" for name, value in settings.items())
