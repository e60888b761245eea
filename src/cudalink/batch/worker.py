"""The worker's side of a batch."""

from __future__ import annotations

import pickle
import signal
import tempfile

from cudalink.backends.job import Result
from cudalink.errors import ToolchainError
from cudalink.plans import Plan
from cudalink.plans.compile import CompilePlan
from cudalink.records import Frozen
from cudalink.toolchain import libraries


class Task(Frozen):
    """A plan, with what the caller would have run it on. A `local` worker loads the caller's very library."""

    plan: Plan
    library: libraries.Library | None
    toolchain: tuple[str, ...]
    surroundings: tuple[str, ...]
    watch: bool
    share_pch: bool
    local: bool

    @staticmethod
    def of(plan: Plan, *, watch: bool, share_pch: bool, local: bool) -> Task:
        return Task(plan, plan.library(), plan.toolchain(), plan.surroundings(), watch, share_pch, local)


def prepare(scratch: str | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller decides when its workers end
    tempfile.tempdir = scratch


def run(pickled_task: bytes, nonce: bytes) -> Result:
    task: Task = pickle.loads(pickled_task)
    plan = task.plan
    if task.library is not None:
        libraries.load_file(task.library) if task.local else libraries.load(task.library.name)
    if plan.toolchain() != task.toolchain:
        raise ToolchainError(
            f"The worker for '{plan.name}' has another toolchain than the caller: its {plan.job.backend} is "
            f"{plan.library() or 'another driver'} (build {plan.toolchain()[0]}), and the caller's is "
            f"{task.library or 'its driver'} (build {task.toolchain[0]}). Install the same version on both."
        )
    if plan.surroundings() != task.surroundings:
        raise ToolchainError(
            f"The worker for '{plan.name}' runs in '{plan.surroundings()[0]}' and the caller in "
            f"'{task.surroundings[0]}'. LTO-IR and debug information record that folder: start the workers in it."
        )
    if isinstance(plan, CompilePlan):
        return plan.run(watch=task.watch, share_pch=task.share_pch)
    return plan.run()
