"""Run a job that no cache has: choose where it runs, retry after a failure that can be fixed, and explain errors.

There are three levels. Only a compile of C++ needs the second level; any other job goes from the first to the third.

1. `run_job` runs the job and the further jobs that a launch of its code needs, and turns a failure into an error.
2. `LocalRunner.compile` runs a compile of C++ until it succeeds. Each try is an *attempt*. An attempt that fails
   returns the next attempt, for example with a header that replaces a missing standard header. The loop is
   `_run_attempts`, and the interface of an attempt is `nvcc.fallbacks.Attempt`. The cache key is made before any
   attempt runs, so the result is stored under the key of the original job.
3. `LocalRunner.run_once` gives the job to the native library unchanged, in this process or in a worker process.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from cudalink import formats
from cudalink.arch import Release
from cudalink.backends import nvrtc
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions, TimedOut, WorkerLost
from cudalink.errors import CompileError
from cudalink.formats import launch_needs
from cudalink.formats.cubin import CallGraph, Cubin
from cudalink.formats.source import Source, parts_of
from cudalink.options.table import Effect
from cudalink.runners import here
from cudalink.runners.pool import Pool, pool_of_this_process
from cudalink.typing import CompilerBackendType

if TYPE_CHECKING:
    from cudalink.nvcc.fallbacks import Attempt, RunOnce
    from cudalink.pch.automatic import PchRunner

# A link that could crash can also hang, so its worker is killed after this long. No valid link takes nearly as long.
_RISKY_JOB_SECONDS = 3600


def run_job(job: Job, options: RunOptions, runner: Runner | None = None) -> Result:
    """Run a job, and return its result with the facts that a launch of the code needs.

    If the job fails, raise a CUDAError that names the input, the cause and the remedy.
    """
    runner = runner or LocalRunner()
    try:
        if not isinstance(runner, LocalRunner):
            return runner.run(job, options)
        if job.backend.kind is not CompilerBackendType.NVRTC:
            return _add_dynamic_shared_users(runner.run_once(job, options), job, options, runner)
        if job.name_expressions == (nvrtc.KERNEL_LIST.encode(),):
            from cudalink.pipeline import kernel_lists

            return kernel_lists.list_kernels(job, options, runner)
        attempt = first_attempt(job, options, runner)
        if not any(map(nvrtc.function_type_in, job.name_expressions)):
            return runner.compile(attempt).result
        # The compile is for a Kernel, which asks for its signature.
        from cudalink.pipeline import struct_layouts

        return struct_layouts.compile_with_layouts(attempt, runner)
    except NativeFailure as failure:
        if job.backend.kind is CompilerBackendType.NVRTC and not isinstance(failure, WorkerLost):
            from cudalink.nvcc import advice

            failure.about_source = advice.explain_source_failure(job, failure.log)
        error = job.backend.explain(failure, job)
        if failure.attempted is not None:
            error._flags = _flags_given(failure.attempted, nvrtc.version())
        raise error from failure.__cause__


class RemoteRunner(Protocol):
    """Sends whole jobs to other processes, which call `run_job` for them. It may be used from several threads."""

    def run(self, job: Job, options: RunOptions) -> Result:
        """Return the job's result. Raise the job's CUDAError, or `WorkerLost` if no answer came."""

    def close(self) -> None:
        """Stop the jobs that have not finished."""


class LocalRunner:
    """Runs jobs on this machine. It may be used from several threads.

    By default a job runs in this process, and only a job that could crash the process goes to a worker, which the
    process keeps for such jobs. A batch uses `with_own_workers`.
    """

    def __init__(self, pool: Pool | None = None, pch: PchRunner | None = None) -> None:
        self._pool = pool
        self._pch = pch

    @staticmethod
    def with_own_workers() -> LocalRunner:
        """Return a runner that sends every job to a worker process. The workers end when the runner is closed."""
        from cudalink.pch import automatic

        return LocalRunner(Pool(), automatic.for_batch())

    def compile(self, first: Attempt) -> FinishedAttempt:
        """Compile C++, starting with the attempt `first`, through a precompiled header (PCH) if that saves time."""
        job, options = first.job, first.options
        may_use_pch = job.reads_headers and (options.keep_pch or options.shared_opening)
        if not (may_use_pch or job.settings.having(Effect.USES_PCH)):
            return _run_attempts(first, self.run_once)

        from cudalink.pch import automatic

        if job.settings.having(Effect.NAMES_PCH):
            # The user has named a PCH file with create_pch or use_pch.
            return _run_attempts(first, automatic.run_with_named_pch)
        choice = (self._pch or automatic.for_this_process()).choose(job, options)
        finished = None
        if choice.involves_pch:
            with choice.trying_pch():
                finished = _run_attempts(first, choice.run_once)
        if finished is None:
            # A compile that fails through a PCH is judged by a plain compile. That compile starts from the first
            # attempt again, because the later attempts were reactions to errors that the PCH may have caused.
            finished = _run_attempts(first, choice.plain_run(self.run_once))
        return finished._replace(result=choice.finish(finished.result))

    def run_once(self, job: Job, options: RunOptions) -> Result:
        """Run the job exactly as it is: with no PCH, and with no retry after a failure.

        If the backend suspects the result that this process gave, the same job is run again in a worker.
        """
        if self._pool is not None:
            return self._pool.run(job, options)
        if not job.backend.is_risky(job):
            result = here.run(job, options)
            if not job.backend.needs_rerun_in_worker(job, result):
                return result
        return pool_of_this_process().run(job, options._replace(timeout=options.timeout or _RISKY_JOB_SECONDS))

    def close(self) -> None:
        """End this runner's own workers, and remove their files."""
        if self._pool is not None:
            self._pool.close()
        if self._pch is not None:
            self._pch.close()


Runner = LocalRunner | RemoteRunner


class FinishedAttempt(NamedTuple):
    """The attempt that succeeded, and its result."""

    attempt: Attempt
    result: Result


def first_attempt(job: Job, options: RunOptions, runner: LocalRunner) -> Attempt:
    """Return the attempt that a compile of C++ starts with. Skipping host code runs NVRTC's preprocessor for that."""
    if job.settings.is_on("skip_host_code"):
        from cudalink import skipping

        return _QuirkAwareAttempt.around(skipping.first_attempt(job, options, runner.run_once))
    # A link never needs this module, so it does not wait for the import.
    from cudalink.nvcc.fallbacks import PlainAttempt

    return _QuirkAwareAttempt.around(PlainAttempt(job, options))


def _run_attempts(attempt: Attempt, run_once: RunOnce) -> FinishedAttempt:
    """Run one attempt after another until an attempt succeeds. `next_after` raises when there is nothing left to try.

    All the attempts share one timeout.
    """
    seconds_spent = 0.0
    while True:
        options = attempt.options
        timeout = options.timeout
        if timeout is not None and seconds_spent:
            if seconds_spent >= timeout:
                raise _out_of_time(timeout)
            options = options._replace(timeout=timeout - seconds_spent)
        try:
            result = attempt.finish(run_once(attempt.job, options))
            return FinishedAttempt(attempt, _with_flags_and_fallbacks(result, attempt.job))
        except TimedOut:
            # The worker's own message would give only the time that was left for this attempt.
            if timeout is not None and seconds_spent:
                raise _out_of_time(timeout) from None
            raise
        except WorkerLost:
            # A crash says nothing about the source, so no other attempt would do better.
            raise
        except NativeFailure as failure:
            seconds_spent += failure.seconds
            failure.attempted = attempt.job
            attempt = attempt.next_after(failure)


def _with_flags_and_fallbacks(result: Result, job: Job) -> Result:
    """Return the result with the flags and the fallbacks of the attempt that succeeded, for the build's report."""
    return result._replace(flags=_flags_given(job, result.release), fallbacks=tuple(dict.fromkeys(job.fallbacks)))


def _flags_given(job: Job, release: Release | None) -> tuple[str, ...]:
    """Return the flags that this release of NVRTC gets for a job. cudalink carries out ``--pch`` itself."""
    flags = job.arguments_without_driver_cache(release) if release else job.arguments
    return tuple(flag for flag in flags if flag != "--pch")


def _out_of_time(timeout: float) -> WorkerLost:
    return TimedOut.because(f"its attempts gave no result in {timeout:g} seconds, and it was stopped")


class _QuirkAwareAttempt(NamedTuple):
    """Wraps an attempt, and repeats it if its failure was caused by something that cudalink added to the compile.

    cudalink adds flags that make NVRTC list its headers, which an NVRTC may refuse. It also adds a name
    expression, the *guard*, which stops NVRTC before it can crash on a source that ends inside a declaration (see the
    end of backends/nvrtc.py). Either addition can hide the real errors, so the compile is repeated without it before
    the `inner` attempt gets to see a log. Leaving out the guard means leaving out all name expressions, so that retry
    serves only to get a log.

    Attributes:
        inner: The wrapped attempt.
        job: The job to run, which is that of `inner` until an addition has to be left out.
        options: How to run the job.
        guard_failure: The failure that the guard caused. If it is set, the job runs only to get a better log.
    """

    inner: Attempt
    job: Job
    options: RunOptions
    guard_failure: NativeFailure | None = None

    @staticmethod
    def around(inner: Attempt) -> _QuirkAwareAttempt:
        return _QuirkAwareAttempt(inner, inner.job, inner.options)

    def next_after(self, failure: NativeFailure) -> Attempt:
        if failure.may_be_due_to_tracing:
            return self._replace(options=self.options._replace(may_trace=False))
        if self.job.name_expressions and nvrtc.was_stopped_by_guard(failure.log):
            return self._replace(job=replace(self.job, name_expressions=()), guard_failure=failure)
        return _QuirkAwareAttempt.around(self.inner.next_after(failure))

    def finish(self, result: Result) -> Result:
        if self.guard_failure is not None:
            raise self.guard_failure
        return self.inner.finish(result)


def texts_given_to_nvrtc(job: Job) -> dict[str, bytes]:
    """Return each text that NVRTC gets for a job of C++, by its name, with the main source first.

    Only a compile can show which host code has to be skipped, so this runs the attempts and notes the last job.
    """
    runner = LocalRunner()
    last_job = job

    def run_and_note(attempted: Job, options: RunOptions) -> Result:
        nonlocal last_job
        last_job = attempted
        return runner.run_once(attempted, options)

    if job.settings.is_on("skip_host_code"):
        # The text is most wanted when it does not compile.
        with contextlib.suppress(NativeFailure, CompileError):
            _run_attempts(first_attempt(job, RunOptions(), runner), run_and_note)
    return {source.name: source.data for source in last_job.sources}


def _add_dynamic_shared_users(result: Result, job: Job, options: RunOptions, runner: LocalRunner) -> Result:
    """Return a link's result with the list of its kernels that use dynamic shared memory, if any input uses it.

    A Kernel needs that list to detect a launch that forgot ``shared_memory``. The inputs are always read, because
    nvJitLink 13 can leave no trace in the cubin of an array that is aligned to 32 or more.
    """
    if job.target != "cubin" or job.settings.is_on("incremental"):
        return result
    functions: set[str] = set()
    for part in parts_of(job.sources):
        if image := part.unit.pick(job.arch, lto=job.lto):
            with formats.blaming(part.label):
                functions |= launch_needs.dynamic_shared_functions(image)
    ltoir = tuple(source for source in job.sources if job.lto and _is_linked_as_ltoir(source, job))
    if ltoir and launch_needs.has_undecided_kernels(result.code):
        # A link to a cubin does not give its PTX, so the LTO-IR is linked again, to PTX. The user's link has succeeded,
        # so a failure of this second link is ignored.
        with contextlib.suppress(NativeFailure):
            ptx = runner.run_once(replace(job, target="ptx", sources=ltoir), options).code
            functions |= launch_needs.dynamic_shared_functions(formats.read_image(ptx, "ptx"))
    if not functions:
        return result
    return result._replace(dynamic_shared=_kernels_that_reach(functions, Cubin(result.code)))


def _kernels_that_reach(functions: set[str], cubin: Cubin) -> tuple[str, ...]:
    """Return the kernels that may run any of these functions, and the kernels whose code shows the memory's use."""
    graph = CallGraph(cubin)
    numbers = {symbol.number for symbol in cubin.function_symbols if symbol.name in functions}
    reaching = {kernel.name for kernel in cubin.kernel_symbols if numbers & graph.reached_from([kernel.number])}
    evident, _ = launch_needs.classify_kernels(cubin)
    return tuple(sorted(reaching | evident))


def _is_linked_as_ltoir(source: Source, job: Job) -> bool:
    """Return whether all of an input is LTO-IR. Any other input to a link to PTX corrupts nvJitLink 12.4's state."""
    return {part.kind_linked(job.arch, lto=True) for part in parts_of([source])} == {"ltoir"}
