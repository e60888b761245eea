"""`compile_many` and `compile_each`: compile many programs at once, in worker processes.

NVRTC gets no faster with more threads, so a batch uses processes. Each program still goes through `pipeline.build`,
with its cache and its checks, on a thread of the calling process. Only the job itself goes to a worker, and the thread
waits for it. A cache hit therefore starts no worker.

`_build_each` keeps those threads busy. `build_all` adds what a list needs: the results in order, equal programs built
once, and one error for all failures. `ExecutorRunner` sends the jobs to a user's executor in place of our own workers.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import pickle
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast

from cudalink.backends.base import Job, Result, RunOptions, WorkerLost
from cudalink.cpp.manifest import HEADERS_NOT_LISTED
from cudalink.errors import BatchError, CUDAError, InputError, InputTypeError, ToolchainError
from cudalink.linker import INSTALLED
from cudalink.object_code import ObjectCode
from cudalink.pch.opening import cuts_of
from cudalink.pipeline import build
from cudalink.pipeline.caches import CacheArgument, Caches, resolve_caches
from cudalink.pipeline.running import LocalRunner, Runner, run_job
from cudalink.plans import Built
from cudalink.plans.compile import CompileRequest
from cudalink.plans.link import LinkRequest
from cudalink.program import Program, finish_compile, note_pch_status, recipe_of
from cudalink.runners import pool
from cudalink.runners.here import Task
from cudalink.toolchain import libraries
from cudalink.typing import Log, ObjectCodeFormatType

Programs = Iterable[Program | tuple[Program, Sequence[str | bytes]]]

_FAILURES_SHOWN = 5
# An executor does not say how many workers it has, so by default it is given this many jobs at a time.
_JOBS_PER_EXECUTOR = 256
# Making a precompiled header (PCH) adds a third to one compile, and saves three quarters of each later compile.
_LATER_USES_PER_PCH = 2


def compile_many(
    programs: Programs,
    target_type: ObjectCodeFormatType | str,
    *,
    cache: CacheArgument = None,
    max_workers: int | None = None,
    executor: Executor | None = None,
    timeout: float | None = None,
    progress: bool = False,
) -> list[ObjectCode]:
    """Compile programs on all cores, and return the results in order. They equal the results of `Program.compile`.

    The script needs no ``if __name__ == "__main__"`` guard, and the call is safe after CUDA has been initialised.

    Args:
        programs: Programs, or pairs of a Program and its name expressions.
        target_type: "cubin", "ptx" or "ltoir".
        cache: The same as for `Program.compile`.
        max_workers: How many programs compile at a time. The default is one for each core, or 256 with an `executor`.
        executor: A `concurrent.futures.Executor` to use in place of new processes. It is left running. Its workers need
            the same cudalink, the same compiler and the same headers.
        timeout: The seconds that each program may take. A late program fails alone, with an error that is also a
            TimeoutError.
        progress: Whether to show a progress bar, in a terminal or a notebook.

    Raises:
        BatchError: Some programs failed. The others have finished, and are in its `results`. Its `errors` map the
            positions of the failed programs to their exceptions.
        InputError: An argument has a wrong value.
        TypeError: An argument has the wrong type.

    Example:
        >>> source = 'extern "C" __global__ void fill(int *out) { *out = VALUE; }'
        >>> programs = [Program(source, "c++", ProgramOptions(arch=80, define_macro=f"VALUE={n}")) for n in range(3)]
        >>> [code.code_type for code in compile_many(programs, "cubin")]
        ['cubin', 'cubin', 'cubin']
    """
    orders = list(_read_orders(programs, target_type))
    limits = Limits.checked(max_workers, executor, timeout)
    if not progress:
        return build_all(orders, resolve_caches(cache), limits)
    from tqdm.auto import tqdm

    with tqdm(total=len(orders), desc="compiling", unit="program") as bar:
        return build_all(orders, resolve_caches(cache), limits, on_done=bar.update)


def compile_each(
    programs: Programs,
    target_type: ObjectCodeFormatType | str,
    *,
    cache: CacheArgument = None,
    max_workers: int | None = None,
    executor: Executor | None = None,
    timeout: float | None = None,
) -> Iterator[Outcome]:
    """Compile programs on all cores, and yield an `Outcome` for each program as it finishes.

    This suits a tuner. `programs` is read only a little ahead of the work, so it may be endless, and leaving the loop
    stops the work. A program that fails raises nothing: its outcome has the error.

    The arguments are those of `compile_many`.

    Raises:
        InputError: An argument has a wrong value.
        TypeError: An argument has the wrong type.

    Example:
        >>> sources = ["__global__ void good() {}", "__global__ void bad() { oops; }"]
        >>> programs = [Program(source, "c++", ProgramOptions(arch=80)) for source in sources]
        >>> sorted((outcome.index, outcome.error is None) for outcome in compile_each(programs, "cubin"))
        [(0, True), (1, False)]
    """
    limits = Limits.checked(max_workers, executor, timeout)
    return yield_outcomes(_read_orders(programs, target_type), resolve_caches(cache), limits)


@dataclass(frozen=True)
class Outcome:
    """What became of one program of `compile_each`, whose docstring has an example.

    Attributes:
        index: The program's position among the programs that were given.
        code: The result, or None if the program failed.
        error: The exception that `Program.compile` would have raised, or None if the program compiled.
        log: What the compiler printed.
    """

    index: int
    code: ObjectCode | None
    error: Exception | None
    log: str


class Order(NamedTuple):
    """One compile of a batch. `log_filter` removes the warnings that ``warnings_as_errors`` is to ignore."""

    program: Program
    target_type: str
    name_expressions: Sequence[str | bytes] = ()
    log_filter: Callable[[str], str] | None = None


class Limits(NamedTuple):
    """Where a batch runs, and how many of its programs at a time.

    The first three fields are the arguments of `compile_many`. With `in_process`, the programs are built one by one and
    the batch has no workers of its own.
    """

    max_workers: int | None = None
    executor: Executor | None = None
    timeout: float | None = None
    in_process: bool = False

    @staticmethod
    def checked(max_workers: int | None, executor: Executor | None, timeout: float | None) -> Limits:
        """Return the limits for a user's arguments."""
        if max_workers is not None and (not isinstance(max_workers, int) or max_workers < 1):
            raise InputError(f"max_workers must be a positive int or None, not {max_workers!r}.")
        if executor is not None and not hasattr(executor, "submit"):
            raise InputTypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds or None, not {timeout!r}.")
        if timeout is not None and timeout > threading.TIMEOUT_MAX:
            timeout = None
        return Limits(max_workers, executor, timeout)

    def new_runner(self) -> Runner:
        """Return a runner for the batch's jobs, which the caller has to close."""
        if self.executor is not None:
            return ExecutorRunner(self.executor)
        return LocalRunner() if self.in_process else LocalRunner.with_own_workers()

    def builds_at_a_time(self) -> int:
        """Return how many programs are built at the same time."""
        if self.in_process:
            return 1
        if self.max_workers is not None:
            return self.max_workers
        if self.executor is not None:
            return _JOBS_PER_EXECUTOR
        try:
            # Unlike os.cpu_count, this respects the CPU quota of a container.
            from loky import cpu_count
        except ImportError:
            # An install that only serves bundles has no dependencies.
            return 1
        return int(cpu_count())


def build_all(
    orders: Sequence[Order],
    caches: Caches,
    limits: Limits,
    *,
    list_headers: bool = False,
    logs: Log | None = None,
    on_done: Callable[[int], object] = lambda count: None,
    on_result: Callable[[Result], object] = lambda result: None,
) -> list[ObjectCode]:
    """Build the orders, equal orders only once, and return their code in order. Raise a BatchError if any order fails.

    Args:
        orders: What to compile.
        caches: The bundles and stores to use.
        limits: Where to compile.
        list_headers: Whether each result is to have the manifest of the headers that it read.
        logs: Gets the logs of the compiles that succeeded, in order.
        on_done: Is told how many more orders have finished, to show progress.
        on_result: Is given the Result of each build that succeeded.
    """
    groups: dict[object, list[_Ticket]] = {}
    for position, order in enumerate(orders):
        ticket = _Ticket.of(position, order)
        groups.setdefault(ticket.identity(), []).append(ticket)
    outcomes = []
    first_of_each_group = (group[0] for group in groups.values())
    with contextlib.closing(_build_each(first_of_each_group, caches, limits, list_headers=list_headers)) as finished:
        for first, built in finished:
            group = groups[first.identity()]
            outcomes += [ticket.outcome(built) for ticket in group]
            on_done(len(group))
            if isinstance(built, Built):
                on_result(built.result)
    outcomes.sort(key=lambda outcome: outcome.index)
    if logs is not None:
        logs.write("".join(outcome.log for outcome in outcomes if outcome.code and outcome.log.strip()))
    if any(outcome.error for outcome in outcomes):
        raise _batch_error(orders, outcomes)
    return [outcome.code for outcome in outcomes if outcome.code]


def yield_outcomes(orders: Iterable[Order], caches: Caches, limits: Limits) -> Iterator[Outcome]:
    """Do the work of `compile_each`. That function is no generator itself, so that it checks its arguments at once."""
    tickets = itertools.starmap(_Ticket.of, enumerate(orders))
    with contextlib.closing(_build_each(tickets, caches, limits)) as finished:
        for ticket, built in finished:
            yield ticket.outcome(built)


def _read_orders(programs: Programs, target_type: str) -> Iterator[Order]:
    """Return an order for each of a user's programs. The programs are read only as the orders are taken."""
    if isinstance(programs, Program):
        raise InputTypeError("programs must be a list of Programs, not one Program.")
    if not isinstance(programs, Iterable) and not hasattr(programs, "__getitem__"):
        raise InputTypeError(f"programs must be a list of Programs, not {type(programs).__name__}.")
    return (_read_order(index, item, target_type) for index, item in enumerate(programs))


def _read_order(index: int, item: object, target_type: str) -> Order:
    match item:
        case Program():
            return Order(item, target_type)
        case (Program() as program, expressions):
            return Order(program, target_type, cast("Sequence[str | bytes]", expressions))
    raise InputTypeError(f"Item {index} is {item!r}, not a Program or a (Program, name_expressions) pair.")


def _batch_error(orders: Sequence[Order], outcomes: list[Outcome]) -> BatchError:
    """Return the error that names every failed program, shows the first few errors, and carries all the results."""
    errors = {outcome.index: outcome.error for outcome in outcomes if outcome.error}
    labels = {position: f"'{recipe_of(orders[position].program).name}' (program {position})" for position in errors}
    summary = f"{len(errors)} of {len(orders)} programs failed: {', '.join(labels.values())}."
    details = [f"{labels[position]}: {error}" for position, error in errors.items()]
    log = "".join(outcome.log for outcome in outcomes if outcome.error)
    failure = BatchError("\n\n".join([summary, *details[:_FAILURES_SHOWN]]), log)
    failure.results = [outcome.code for outcome in outcomes]
    failure.errors = errors
    return failure


class _Ticket(NamedTuple):
    """An order's position in its batch, with its request, or with the error that making the request raised."""

    position: int
    program: Program
    request: CompileRequest | LinkRequest | CUDAError

    @staticmethod
    def of(position: int, order: Order) -> _Ticket:
        try:
            request = recipe_of(order.program).request(order.target_type, order.name_expressions)
        except CUDAError as error:
            return _Ticket(position, order.program, error)
        if isinstance(request, CompileRequest):
            request = request._replace(log_filter=order.log_filter)
        return _Ticket(position, order.program, request)

    def identity(self) -> object:
        """Return a value that is equal for all the tickets that one build can answer."""
        request = self.request
        # An option that writes a file or reports a time has to take effect for each ticket.
        if isinstance(request, CUDAError) or request.inputs.settings.first_uncacheable_option():
            return self.position
        inputs = request.inputs
        sources = tuple((source.name, source.kind, source.data) for source in inputs.sources)
        expressions = request.expressions if isinstance(request, CompileRequest) else ()
        return sources, repr(inputs.settings.fields), inputs.arch, request.target, expressions

    def build(self, caches: Caches, options: RunOptions, runner: Runner) -> Built | Exception:
        """Build the request on this thread, and return the build or the exception."""
        try:
            if isinstance(self.request, CUDAError):
                raise self.request
            with pool.blocking_forks():
                return build(self.request, INSTALLED, caches, options, runner)
        except Exception as error:
            # The programs of a batch often differ in nothing but their macros, so the error lists those.
            if isinstance(error, CUDAError) and (macros := recipe_of(self.program).settings.texts("define_macro")):
                error.args = (f"{error}\nThe macros are: {', '.join(macros)}",)
            return error

    def outcome(self, built: Built | Exception) -> Outcome:
        """Return the ticket's outcome for its own build, or for the build of an equal ticket."""
        if isinstance(built, Exception):
            return Outcome(self.position, None, built, getattr(built, "log", ""))
        assert not isinstance(self.request, CUDAError)
        note_pch_status(self.program, built)
        return Outcome(self.position, finish_compile(self.request, built), None, built.result.log)


def _build_each(
    tickets: Iterable[_Ticket], caches: Caches, limits: Limits, *, list_headers: bool = False
) -> Generator[tuple[_Ticket, Built | Exception], None, None]:
    """Yield each ticket with its build or its exception, as they finish. Closing the generator stops the work."""
    at_a_time = limits.builds_at_a_time()
    pool.install_fork_hooks()
    upcoming = iter(tickets)
    waiting: collections.deque[_Ticket] = collections.deque()
    openings = _SharedOpenings(uses_needed=at_a_time - 1 + _LATER_USES_PER_PCH)
    finished: queue.SimpleQueue[tuple[_Ticket, Built | Exception]] = queue.SimpleQueue()
    under_way = 0

    def build_and_report(ticket: _Ticket, options: RunOptions) -> None:
        finished.put((ticket, ticket.build(caches, options, runner)))

    def start_builds() -> None:
        nonlocal under_way
        while under_way < at_a_time:
            # Read just far enough ahead to see whether a PCH would pay.
            for ticket in itertools.islice(upcoming, at_a_time + _LATER_USES_PER_PCH - len(waiting)):
                waiting.append(ticket)
                openings.add(ticket)
            if not waiting:
                return
            options = RunOptions(list_headers, shared_opening=openings.take_first(), timeout=limits.timeout)
            threading.Thread(target=build_and_report, args=(waiting.popleft(), options), daemon=True).start()
            under_way += 1

    with contextlib.closing(limits.new_runner()) as runner:
        start_builds()
        while under_way:
            try:
                # On Windows, Ctrl-C does not interrupt a wait that has no timeout.
                done = finished.get(timeout=0.2)
            except queue.Empty:
                continue
            under_way -= 1
            # The next build starts first, so that the workers stay busy while the caller looks at this build.
            start_builds()
            yield done


class _SharedOpenings:
    """Detects the includes with which enough waiting sources begin to make a PCH of those includes worthwhile.

    An *opening* is the text of a source up to the end of one of its leading includes. The other workers start their
    sources before a PCH is ready, so `uses_needed` has to count those sources too.
    """

    def __init__(self, uses_needed: int) -> None:
        self._uses_needed = uses_needed
        self._waiting: collections.deque[Sequence[bytes]] = collections.deque()
        self._shared: set[bytes] = set()

    def add(self, ticket: _Ticket) -> None:
        """Note the openings of a source that has begun to wait."""
        cuts = []
        if isinstance(ticket.request, CompileRequest) and ticket.request.inputs.reads_headers:
            cuts = cuts_of(ticket.request.inputs.sources[0].data)[1:]
        self._waiting.append([cut.prefix for cut in cuts])

    def take_first(self) -> int:
        """Remove the source that has waited longest, and return the length of its longest shared opening, or 0."""
        for opening in reversed(self._waiting.popleft()):
            if opening in self._shared or sum(opening in later for later in self._waiting) >= self._uses_needed:
                self._shared.add(opening)
                return len(opening)
        return 0


class Executor(Protocol):
    """The one method of a `concurrent.futures.Executor` that a batch uses."""

    def submit(self, function: Callable[[bytes, bytes], Result], /, *arguments: bytes) -> Future[Result]: ...


class ExecutorRunner:
    """Runs jobs on a user's executor, whose workers may be on other machines.

    The executor is only borrowed: closing this runner cancels the jobs that wait in it, and leaves it running.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock = threading.Lock()
        self._futures: set[Future[Result]] = set()
        self._is_closed = False

    def run(self, job: Job, options: RunOptions) -> Result:
        """Return the job's result, once it is clear that the worker read the same headers as this process would."""
        task = Task.of(job, RunOptions(list_headers=True, timeout=options.timeout))
        try:
            # A process pool forks its workers as tasks are submitted.
            with pool.allowing_forks():
                result = self._submit_and_wait(task)
        except CUDAError:
            raise
        except Exception as cause:
            raise WorkerLost.because(f"{type(cause).__name__}: {' '.join(str(cause).split())}") from cause
        _check_workers_headers(job, result)
        return result

    def close(self) -> None:
        """Cancel the jobs that have not started, and refuse further jobs."""
        with self._lock:
            self._is_closed = True
            for future in self._futures:
                future.cancel()

    def _submit_and_wait(self, task: Task) -> Result:
        with self._lock:
            if self._is_closed:
                raise CUDAError("The build was interrupted.")
            # Dask would look inside a task that is not opaque bytes, and would reuse the result of an equal call.
            future = self._executor.submit(run_on_executor, pickle.dumps(task), os.urandom(16))
            self._futures.add(future)
        try:
            return future.result()
        finally:
            with self._lock:
                self._futures.remove(future)


def run_on_executor(pickled_task: bytes, nonce: bytes) -> Result:
    """Run a task in the executor's worker, with that worker's own libraries. `nonce` only makes each call unique."""
    task: Task = pickle.loads(pickled_task)
    if task.identity.library is not None:
        libraries.load(task.identity.library.name)
    task.check_this_process()
    # Only a job in a further process can be killed when its time is up.
    runner = LocalRunner() if task.options.timeout is None else LocalRunner.with_own_workers()
    with contextlib.closing(runner):
        return run_job(task.job, task.options, runner)


def _check_workers_headers(job: Job, result: Result) -> None:
    """Raise if a header that the worker read differs from the file of that path on this machine."""
    manifest = result.manifest
    if manifest is None:
        return
    if manifest.why_uncacheable == HEADERS_NOT_LISTED.why_uncacheable:
        raise ToolchainError(f"The worker's headers for '{job.name}' cannot be checked: {manifest.why_uncacheable}.")
    if path := manifest.first_change():
        raise ToolchainError(
            f"The worker that compiled '{job.name}' has other headers than this process: '{path}' differs. "
            "Give the workers the same files at the same paths, or pass the text with Program(headers=...)."
        )
