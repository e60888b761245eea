"""Run the variants of a tuned kernel on the user's own arrays, check that they agree, and time them.

Before every run, the memory that a variant may write is put back as it was. So an in-place kernel always sees its true
input, and the arrays are unchanged when the trials end. There are two phases:

1. Each variant runs once. A variant that cannot be launched is left out. The first result is the *reference*, and every
   later result has to agree with it. For these runs, the floats in the written arrays are halved first. An output may
   hold the right result already, from an earlier call, and a variant that skips work would then seem to agree.
2. The variants are timed in a random order, so that a change of the GPU's clock affects them all alike. After each
   round, the variants that are clearly slower than the best are dropped. Each run starts with a cold L2 cache.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import random
import statistics
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cudalink.errors import CUDAError, DriverError, InputError, ToolchainError
from cudalink.kernel import contexts
from cudalink.kernel.arrays import ELEMENTS_OF_TABLES, DeviceArray, extreme_offsets, is_array, read_array
from cudalink.kernel.converters import LOWEST_ADDRESS
from cudalink.kernel.errors import WrongCall, explain_driver_error
from cudalink.kernel.kernel import KernelLauncher
from cudalink.kernel.loading import KernelCall
from cudalink.kernel.signature import Signature
from cudalink.module.agreement import ANSWER_SIZE, Change, Comparer, ElementFormat, rounding_noise
from cudalink.module.tuning_keys import arrays_in
from cudalink.pipeline.caches import Caches
from cudalink.toolchain import driver

# Each round is a pair: the runs of each variant, and a cutoff. A variant that is slower than the cutoff times the best
# time is dropped.
_ROUNDS = ((3, 1.5), (16, 1.2), (48, 1.08), (160, 1.0))
# A round of slow kernels gets fewer runs, so that it takes about this long.
_MICROSECONDS_FOR_A_ROUND = 500_000
# Writing this many times the size of the L2 cache evicts all that is in it. That also keeps the GPU busy while Python
# queues the launch, so the launch's own cost is not timed.
_L2_SIZES_WRITTEN = 4
# The numbers of elements that two variants change may differ by this share, and by a few elements, through rounding.
_SHARE_OF_CHANGES, _FEW_CHANGES = 0.05, 8
# This many bytes at the start of an array are searched for addresses.
_BYTES_SEARCHED = 512


class Rules(NamedTuple):
    """The `restore` and the `tolerance` that were passed to `tune`. Without `restore`, the tolerance is infinite."""

    restore: bool
    tolerance: float | None


@dataclass(eq=False)
class Contestant:
    """A variant that has compiled, with the launch that it is to be timed on.

    Attributes:
        label: What messages call the variant, such as "BLOCK=128".
        launcher: The launcher of its Kernel.
        call: Its arguments, grid and block.
        error: Why the variant cannot be launched, once that is known.
        samples: The microseconds of each timed run.
        variables: The saved copies of the ``__device__`` variables that the variant may write.
    """

    label: str
    launcher: KernelLauncher
    call: KernelCall
    error: CUDAError | None = None
    samples: list[float] = field(default_factory=list)
    variables: list[_SavedMemory] = field(default_factory=list)

    @property
    def microseconds(self) -> float:
        """Return the mean of the middle half of the samples. A median would show the steps of the GPU's timer."""
        quarter = (len(self.samples) + 1) // 4
        return statistics.fmean(sorted(self.samples)[quarter : len(self.samples) - quarter])


@dataclass(eq=False)
class _SavedMemory:
    """Memory that a variant may write.

    Attributes:
        address: Where the memory starts.
        size: Its number of bytes.
        original: The address of a copy of what it held before the trials.
        label: For an array, what messages call it.
        number: For an array, the format of its elements.
        reference: For an array, the address of a copy of the reference result.
        change: What the reference did to the array.
        is_small_update: Whether the reference changed no value by more than the tolerance.
    """

    address: int
    size: int
    original: int
    label: str = ""
    number: ElementFormat = field(default=ElementFormat(1))
    reference: int = 0
    change: Change = field(default=Change())
    is_small_update: bool = False


@contextlib.contextmanager
def entering_context_of(arrays: Collection[DeviceArray], stream: object) -> Iterator[tuple[int, list[int]]]:
    """Enter the context that a Kernel would launch in. Yield its device and the streams. The launch is on the first."""
    user_stream, device = (None, None) if stream is None else contexts.read_stream(stream)
    if device is None:
        device = next((found for found in map(contexts.device_of, arrays) if found is not None), None)
    with contexts.EnteredContext(device, user_stream) as device:
        streams = contexts.streams_of(arrays, device, user_stream)
        with contexts.EnteredContext(device, streams[0]) as device:
            yield device, streams


def run_trials(
    contestants: Sequence[Contestant],
    device: int,
    streams: Sequence[int],
    rules: Rules,
    caches: Caches,
    on_done: Callable[[], object],
) -> Contestant | None:
    """Give each contestant its samples or its error, and return the winner, or None if no contestant can be launched.

    The context that `entering_context_of` enters must be current. `on_done` is called after each contestant's first
    run. Raise `WrongCall` if the variants disagree, or if what they write cannot be saved.
    """
    for other in streams[1:]:
        contexts.make_stream_wait(streams[0], other)
    with contextlib.ExitStack() as cleanup:
        runner = _TrialRunner(device, streams[0], rules.tolerance, cleanup)
        if rules.restore:
            runner.save_memory(contestants)
        comparer = Comparer(caches, streams[0], runner.allocate(ANSWER_SIZE)) if rules.tolerance != math.inf else None
        for contestant in contestants:
            runner.run_first(contestant, comparer)
            on_done()
        return runner.race([contestant for contestant in contestants if contestant.error is None])


class _TrialRunner:
    """The steps of `run_trials`, and the memory that they share. `cleanup` restores and frees memory."""

    def __init__(self, device: int, stream: int, tolerance: float | None, cleanup: contextlib.ExitStack) -> None:
        self._device = device
        self._stream = stream
        self._cleanup = cleanup
        self._arrays: list[_SavedMemory] = []
        self._tolerance = tolerance
        self._reference: Contestant | None = None

    def allocate(self, size: int) -> int:
        """Return the address of new memory on the GPU, which lasts until the trials end."""
        status, address = driver.bindings().cuMemAlloc(size)
        if status and "torch.cuda" in sys.modules:
            # PyTorch keeps the memory of deleted tensors, often until no other memory is left.
            sys.modules["torch.cuda"].empty_cache()
            status, address = driver.bindings().cuMemAlloc(size)
        if status:
            raise ToolchainError(
                f"Tuning cannot get {size / 2**20:,.0f} MiB more on GPU {self._device} ({status.name}). It needs two "
                "copies of each array that the kernel may write. Make the inputs const, or see restore= of tune."
            )
        self._cleanup.callback(driver.bindings().cuMemFree, address)
        return int(address)

    def save_memory(self, contestants: Sequence[Contestant]) -> None:
        """Save every array and variable that a contestant may write. A wrong call gives its contestant an error."""
        arrays: dict[range, _SavedMemory] = {}
        has_searched = False
        for contestant in contestants:
            signature, arguments = contestant.launcher.signature, contestant.call.arguments
            try:
                signature.bind(arguments, self._stream)
                variables = contestant.launcher.builds.variables_in_current_context(self._device)
            except WrongCall as wrong:
                contestant.error = signature.error(wrong)
                continue
            contestant.variables = [self._save(address, size) for address, size in variables]
            try:
                writable = signature.writable_values(arguments, must_see_reads=False)
                if not has_searched:
                    has_searched = True
                    self._refuse_tables_of_addresses(signature, arguments)
            except WrongCall as wrong:
                raise WrongCall(
                    f"{wrong}, so tuning could not undo what the kernel writes. Pass arrays, and a dict for a struct, "
                    "or make the pointer const. If launching the kernel many times is harmless, tune with restore=False"
                ) from None
            for value in writable:
                array = read_array(value.given, self._stream, any_strides=True)
                if array and array.size and (span := _bytes_spanned_by(array)) not in arrays:
                    saved = arrays[span] = self._save(span.start, len(span))
                    saved.label, saved.number = signature.describe(value.path), ElementFormat.of(array.element)
        self._arrays = list(arrays.values())

    def run_first(self, contestant: Contestant, comparer: Comparer | None) -> None:
        """Run a contestant once, and take its result as the reference or compare it with the reference."""
        if contestant.error is not None or not self._run_and_wait(contestant, comparer) or comparer is None:
            return
        if self._reference is None:
            self._take_as_reference(contestant, comparer)
            return
        for array in self._arrays:
            if problem := self._find_disagreement(array, comparer):
                raise WrongCall(
                    f"The variants ({self._reference.label}) and ({contestant.label}) disagree about {array.label}. "
                    f"{problem}. Check that the grid and the block suit every variant. If the difference is expected, "
                    "pass a larger tolerance= to tune"
                )

    def race(self, contestants: Sequence[Contestant]) -> Contestant | None:
        """Time the contestants in rounds, and return the fastest."""
        if not contestants:
            return None
        flushed_size = _L2_SIZES_WRITTEN * driver.device_attribute("L2_CACHE_SIZE", self._device)
        flushed = self.allocate(flushed_size), flushed_size
        self._time(contestants, *flushed)
        shuffler = random.Random(0)
        for runs, margin in _ROUNDS:
            affordable = _MICROSECONDS_FOR_A_ROUND // sum(max(found.microseconds, 1) for found in contestants)
            turns = [*contestants] * max(1, min(runs, int(affordable)))
            # A short kernel's time depends by several percent on which kernel ran before it.
            shuffler.shuffle(turns)
            self._time(turns, *flushed)
            best = min(found.microseconds for found in contestants)
            contestants = [found for found in contestants if found.microseconds <= margin * best]
            if len(contestants) == 1:
                break
        return contestants[0]

    def _refuse_tables_of_addresses(self, signature: Signature, arguments: Sequence[object]) -> None:
        """Raise `WrongCall` for an array that starts with addresses on a GPU, such as structs with pointers."""
        for value in signature.values_of(arguments):
            table = read_array(value.given, self._stream, any_strides=True) if is_array(value.given) else None
            if table and table.size and table.element in ELEMENTS_OF_TABLES:
                span = _bytes_spanned_by(table)
                words = (ctypes.c_uint64 * (min(len(span), _BYTES_SEARCHED) // 8))()
                driver.call("cuMemcpyDtoHAsync", ctypes.addressof(words), span.start, 8 * len(words), self._stream)
                driver.call("cuStreamSynchronize", self._stream)
                if any(word >= LOWEST_ADDRESS and contexts.device_at(word) is not None for word in words):
                    raise WrongCall(f"The array for {signature.describe(value.path)} holds addresses of other memory")

    def _take_as_reference(self, contestant: Contestant, comparer: Comparer) -> None:
        """Copy the result that a contestant has just given, and note how it differs from the state before."""
        self._reference = contestant
        for array in self._arrays:
            array.reference = self.allocate(array.size)
            self._copy(array.reference, array.address, array.size)
            array.change = comparer.survey(array.reference, array.original, array.size, array.number)
        self._prepare_first_run(comparer)
        for array in self._arrays:
            update = comparer.difference(array.address, array.reference, array.size, array.number, array.change.typical)
            array.is_small_update = update <= array.number.default_tolerance

    def _find_disagreement(self, array: _SavedMemory, comparer: Comparer) -> str | None:
        """Return how the array's present values differ too much from the reference, or None if they agree."""
        allowed = array.number.default_tolerance if self._tolerance is None else self._tolerance
        difference = comparer.difference(array.address, array.reference, array.size, array.number, array.change.typical)
        if difference > allowed:
            if self._tolerance is None and self._differs_by_noise(array, comparer):
                return None
            amount = f"by up to {difference:.2g} of their size" if difference <= 2 else "in a NaN or an infinity"
            return f"Their values differ {amount}, and the tolerance is {allowed:.2g}"
        # An optimiser's step can be so small that leaving it out is within the tolerance.
        if difference and array.is_small_update and self._tolerance is None:
            first = array.change.elements
            second = comparer.survey(array.address, array.original, array.size, array.number).elements
            if abs(first - second) > _SHARE_OF_CHANGES * max(first, second) + _FEW_CHANGES:
                return f"The first changes {first:,} of its elements, and the second changes {second:,}"
        return None

    def _differs_by_noise(self, array: _SavedMemory, comparer: Comparer) -> bool:
        """Detect a reference that is only rounding errors, from which the array differs by no more than such errors."""
        assert self._reference is not None
        changed = [saved.address for saved in self._arrays if saved.change.elements]
        typical_inputs = []
        for given in arrays_in(self._reference.call.arguments):
            span, number = _bytes_spanned_by(given), ElementFormat.of(given.element)
            if given.size and span.start not in changed:
                typical_inputs.append(comparer.survey(span.start, 0, len(span), number).typical)
        noise = rounding_noise(array.number, min(filter(None, typical_inputs), default=0))
        # Zeros beside small values are more likely a variant that has not done its work.
        own = comparer.survey(array.address, array.original, array.size, array.number)
        if not 0 < array.change.typical <= noise or not own.typical:
            return False
        allowed = array.number.default_tolerance
        return comparer.difference(array.address, array.reference, array.size, array.number, noise / allowed) <= allowed

    def _prepare_first_run(self, comparer: Comparer | None) -> None:
        """Restore the arrays, and halve their floats if the results are to be compared."""
        self._restore(self._arrays)
        for saved in self._arrays:
            if comparer is not None and saved.number.exponent_bits:
                comparer.halve(saved.address, saved.size, saved.number)

    def _run_and_wait(self, contestant: Contestant, comparer: Comparer | None) -> bool:
        """Run a contestant. If it cannot be launched, give it its error and return False. Raise if it crashes."""
        self._prepare_first_run(comparer)
        self._restore(contestant.variables)
        try:
            contestant.launcher.launch(*contestant.call)
        except (InputError, DriverError) as error:
            contestant.error = error
        try:
            driver.call("cuStreamSynchronize", self._stream)
        except DriverError as error:
            raise explain_driver_error(error, f"Running the variant ({contestant.label})") from None
        return contestant.error is None

    def _time(self, turns: Sequence[Contestant], flushed: int, flushed_size: int) -> None:
        """Queue a timed run for each turn, wait for all of them, and add the times to the contestants' samples."""
        with contextlib.ExitStack() as cleanup:
            events = [(_new_event(cleanup), _new_event(cleanup)) for _ in turns]
            for contestant, (start, end) in zip(turns, events, strict=True):
                self._restore([*self._arrays, *contestant.variables])
                driver.call("cuMemsetD8Async", flushed, 0, flushed_size, self._stream)
                driver.call("cuEventRecord", start, self._stream)
                contestant.launcher.launch(*contestant.call)
                driver.call("cuEventRecord", end, self._stream)
            driver.call("cuStreamSynchronize", self._stream)
            for contestant, (start, end) in zip(turns, events, strict=True):
                contestant.samples.append(1e3 * driver.call("cuEventElapsedTime", start, end))

    def _save(self, address: int, size: int) -> _SavedMemory:
        """Copy memory, and arrange for it to be restored when the trials end, however they end."""
        saved = _SavedMemory(address, size, self.allocate(size))
        self._copy(saved.original, address, size)
        self._cleanup.callback(self._restore_at_the_end, saved)
        return saved

    def _restore_at_the_end(self, saved: _SavedMemory) -> None:
        # After a kernel has crashed, this fails too, and would hide the error that names the variant. Such a failure
        # is not lost, because every later call of the driver reports it.
        with contextlib.suppress(DriverError):
            self._restore([saved])
            driver.call("cuStreamSynchronize", self._stream)

    def _restore(self, memory: Sequence[_SavedMemory]) -> None:
        for saved in memory:
            self._copy(saved.address, saved.original, saved.size)

    def _copy(self, target: int, source: int, size: int) -> None:
        driver.call("cuMemcpyAsync", target, source, size, self._stream)


def _bytes_spanned_by(array: DeviceArray) -> range:
    """Return the addresses from an array's lowest byte to its highest."""
    lowest, highest = extreme_offsets(array.shape, array.strides)
    return range(array.address + lowest, array.address + highest + array.element_size)


def _new_event(cleanup: contextlib.ExitStack) -> object:
    event = driver.call("cuEventCreate", 0)
    cleanup.callback(driver.bindings().cuEventDestroy, event)
    return event
