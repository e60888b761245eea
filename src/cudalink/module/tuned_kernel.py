"""`TunedKernel`: find the fastest variant for each call, by a lookup if possible and otherwise by tuning.

A call looks for its winner in three places, from the quickest to the slowest:

1. among the earlier calls with exactly the same dtypes, shapes, devices and settings;
2. among the winners of this process, under the call's *key*, in which the shapes are rounded;
3. in the module's bundles and caches, under the same key.

Only then does it tune: source.py compiles the variants, and trials.py times them.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import itertools
import math
import numbers
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from cudalink.bundles import active_spools
from cudalink.errors import (
    CompileError,
    CUDAError,
    DriverError,
    ForbiddenMiss,
    InputError,
    InputTypeError,
    ToolchainError,
)
from cudalink.kernel import contexts, shapes, tracing
from cudalink.kernel.arrays import DeviceArray
from cudalink.kernel.errors import READ_ERRORS, WrongCall, explain_driver_error
from cudalink.kernel.kernel import KernelLauncher, launch_keywords
from cudalink.kernel.loading import LAUNCH_KEYWORDS, KernelCall
from cudalink.kernel.shapes import DimensionsArgument
from cudalink.module import agreement, trials, winners
from cudalink.module.copying import SharedByCopies
from cudalink.module.instances import Instance, KernelFamily
from cudalink.module.module_kernel import BytesOrFunction, DimensionsOrFunction
from cudalink.module.results import Trial, TrialTable, describe_settings
from cudalink.module.trials import Contestant
from cudalink.module.tuning_keys import arrays_in, describe_key, traits_of
from cudalink.toolchain import driver

_MOST_VARIANTS = 4096
_CALLS_REMEMBERED = 4096
_ERRORS_SHOWN = 5
_SECONDS_BEFORE_PROGRESS = 2

# Two tunings at once would disturb each other's times.
_tuning_lock = threading.RLock()


class TunedKernel(SharedByCopies):
    """A kernel that uses the fastest of its variants for each key. `ModuleKernel.tune` returns it.

    At the first call for a key, the variants are compiled on every core, and are timed on the call's own arrays. A
    variant that does not compile or cannot be launched is left out. That call waits for the GPU, and needs memory for
    two copies of the arrays that the kernel may write.

    Example:
        >>> source = "template <int N> __global__ void clear(float *x) { x[blockIdx.x * N + threadIdx.x] = 0; }"
        >>> load_inline(source).clear.tune(N=[64, 256])
        <TunedKernel clear with 2 variants>
    """

    def __init__(
        self,
        family: KernelFamily,
        choices: Mapping[str, Sequence[object]],
        key: Callable[..., Hashable] | None,
        tolerance: float | None,
        restore: bool,
    ) -> None:
        if key is not None and not callable(key):
            raise InputTypeError(f"key must be a function of the kernel's arguments, not {type(key).__name__}.")
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
            raise InputError(f"tolerance is {tolerance!r}, and must be a number that is not negative, or None.")
        super().__init__(f"tuned {family.name}", family.source.digest + repr(choices).encode())
        self._family = family
        self._source = family.source
        self._choices = [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]
        self._key = key
        if not restore:
            tolerance = math.inf
        self._rules = trials.Rules(bool(restore), None if tolerance is None else float(tolerance))
        self._lock = threading.RLock()
        self._by_call: dict[Hashable, _Variant] = {}
        self._by_key: dict[str, _Variant] = {}
        self._trials: dict[str, list[Trial]] = {}

    def __call__(
        self,
        /,
        *arguments: object,
        grid: DimensionsOrFunction,
        block: DimensionsOrFunction | None = None,
        shared_memory: BytesOrFunction | None = None,
        stream: object = None,
        cluster: DimensionsArgument | None = None,
        cooperative: bool | None = None,
        pdl: bool = False,
        **settings: object,
    ) -> None:
        """Launch the winner for this call's key, after tuning if no winner is known. torch.compile traces this call.

        The arguments are those of `ModuleKernel.__call__`, without the keywords that are tuned. The functions that are
        given as `grid`, `block` or `shared_memory` get each variant's settings, including its "block" if that is tuned.

        Raises:
            InputError: The call is wrong for every variant, or the variants disagree about the result. It is also
                raised if tuning is needed while a graph is being captured, or if the kernel may write to a plain
                address.
            CompileError: No variant compiles.
            ToolchainError: There is no GPU, or the driver fails.
        """
        # As in a Kernel, `tracing.is_traced()` is written out for speed.
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            launch = launch_keywords(grid, block, shared_memory, stream, cluster, cooperative, pdl)
            tracing.trace_call(self, arguments, launch, settings)
            return
        own_key = self._key(*arguments) if self._key else None
        try:
            traits = traits_of(arguments, self._key is None)
            call_key: Any = (own_key, "function" if callable(block) else block, traits, *settings.items())
            variant = self._by_call.get(call_key)
        except READ_ERRORS:
            call_key = variant = None
        if variant is None:
            call = KernelCall(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl)
            variant = self._find_winner(call, settings, own_key, call_key)
        grid, block, shared_memory = variant.shape_of_launch(grid, block, shared_memory)
        variant.instance.launcher.launch(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl)

    @property
    def results(self) -> Sequence[Trial]:
        """A `Trial` for each variant and each key that this kernel has been called with. It prints as a table.

        The trials of a winner that came from a cache or a bundle are included.

        Example:
            >>> load_inline("__global__ void k(float *x) {}").k.tune(block=[64, 256]).results
            Nothing has been tuned yet.
        """
        return TrialTable(itertools.chain.from_iterable(list(self._trials.values())))

    def __repr__(self) -> str:
        return f"<TunedKernel {self._family.name} with {len(self._choices)} variants>"

    def _variant(self, choice: Mapping[str, Any], arguments: Sequence[object], settings: Mapping[str, Any]) -> _Variant:
        if both := settings.keys() & choice.keys():
            raise self._family.template.error(f"{min(both)} is tuned, so a call cannot give it too")
        tuned = {name: value for name, value in choice.items() if name != "block"}
        return _Variant(choice, self._family.instance_for(arguments, {**settings, **tuned}))

    def _variants(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> list[_Variant]:
        return [self._variant(choice, arguments, settings) for choice in self._choices]

    def _find_winner(
        self, call: KernelCall, settings: Mapping[str, Any], own_key: object, call_key: Hashable | None
    ) -> _Variant:
        """Return the winner for a call that is not exactly like an earlier call, and remember it under `call_key`."""
        template = self._family.template
        first = self._variant(self._choices[0], call.arguments, settings)
        if ("block" in first.choice) == (call.block is not None):
            raise template.error("block is not given" if call.block is None else "block is tuned, and is given too")
        try:
            passed = list(arrays_in(call.arguments))
            if driver.current_device() is None:
                # A launch checks the call, and then says that there is no GPU.
                return self._first_that_compiles(self._variants(call.arguments, settings))
            with trials.entering_context_of(passed, call.stream) as (device, streams):
                key = self._describe_key(first, call, passed, own_key, device)
                variant = self._by_key.get(key) or self._look_up_or_tune(key, call, settings, device, streams)
        except WrongCall as wrong:
            raise template.error(str(wrong)) from wrong.__cause__
        except DriverError as error:
            # An error that has a log has been explained already.
            raise error if error.log else explain_driver_error(error, f"Tuning {self._family.name}") from None
        # With no array, the traits do not identify the device, so the call is not remembered.
        if call_key is not None and key in self._by_key and passed and template.can_compare_by_equality(settings):
            if len(self._by_call) >= _CALLS_REMEMBERED:
                self._by_call.clear()
            self._by_call[call_key] = variant
        return variant

    def _describe_key(
        self, first: _Variant, call: KernelCall, passed: Sequence[DeviceArray], own_key: object, device: int
    ) -> str:
        """Return the key of a call as text, such as "NVIDIA H200; T=float, H=4096; float32[512, 4096]"."""
        settings = {name: value for name, value in first.instance.name.settings.items() if name not in first.choice}
        if call.block is not None and not callable(call.block):
            settings["block"] = shapes.read_dimensions("block", call.block)
        return describe_key(device, settings, passed, [own_key] if self._key else [])

    def _look_up_or_tune(
        self, key: str, call: KernelCall, settings: Mapping[str, Any], device: int, streams: Sequence[int]
    ) -> _Variant:
        """Return the winner for a key that is new to this process."""
        variants = self._variants(call.arguments, settings)
        caches, name = self._source.caches, self._family.template.declared.name
        identities = [f"{variant.instance.name.expression} {variant.choice.get('block')}" for variant in variants]
        storage = winners.storage_key(self._source.portable_digest, identities, key, self._rules.tolerance)
        with self._lock:
            if key in self._by_key:
                return self._by_key[key]
            if active_spools():
                # With all of these in the bundle, a machine with no compiler can tune for the keys that it lacks.
                self._compile(variants)
                agreement.build_kernels(caches)
            found = winners.find(caches, storage, self._choices)
            if found is None or not _winner_among(variants, found).compiles():
                if any(map(contexts.is_capturing, streams)):
                    raise WrongCall(
                        f"No winner is known for ({key}), and tuning is not possible while a graph is being captured. "
                        "Call the kernel once with such arguments before the capture"
                    )
                if not all(array.size for array in arrays_in(call.arguments)):
                    # The times of an empty grid would say nothing about other calls.
                    variant = self._first_that_compiles(variants)
                    if 0 in shapes.read_grid(variant.call_like(call).grid):
                        return variant
                found, is_complete = self._tune(key, variants, call, device, streams)
                if is_complete:
                    winners.save(caches, storage, name, found)
            winners.record(storage, name, found)
            self._trials[key] = found
            winner = self._by_key[key] = _winner_among(variants, found)
            return winner

    def _tune(
        self, key: str, variants: Sequence[_Variant], call: KernelCall, device: int, streams: Sequence[int]
    ) -> tuple[list[Trial], bool]:
        """Compile and time the variants, or raise if no variant can run.

        Return a trial for each variant, and False if a variant was left out only because this machine cannot compile
        it.
        """
        steps = len({variant.instance.name.expression for variant in variants}) + len(variants)
        with _tuning_lock, _progress(f"tuning {self._family.name}", steps) as on_done:
            errors = self._compile(variants, on_done)
            contestants = {
                variant: Contestant(variant.label, variant.instance.launcher, variant.call_like(call))
                for variant in variants
                if variant not in errors
            }
            for _ in errors:
                on_done()
            entered = list(contestants.values())
            winner = trials.run_trials(entered, device, streams, self._rules, self._source.caches, on_done)
        is_complete = not any(isinstance(error, ToolchainError | ForbiddenMiss) for error in errors.values())
        errors |= {variant: contestant.error for variant, contestant in contestants.items() if contestant.error}
        if winner is None:
            raise self._error_for_all({variant: errors[variant] for variant in variants})
        found = [_trial_of(key, variant, contestants.get(variant), winner, errors.get(variant)) for variant in variants]
        return found, is_complete

    def _compile(
        self, variants: Sequence[_Variant], on_done: Callable[[], object] = lambda: None
    ) -> dict[_Variant, CUDAError]:
        """Compile the variants on every core, and return the errors of those that fail."""
        results = self._source.kernels([variant.instance.name.expression for variant in variants], on_done)
        outcomes = {variant: results[variant.instance.name.expression] for variant in variants}
        return {variant: outcome for variant, outcome in outcomes.items() if isinstance(outcome, CUDAError)}

    def _first_that_compiles(self, variants: Sequence[_Variant]) -> _Variant:
        """Return a variant that compiles. If the first does not, all the others are compiled together."""
        return variants[0] if variants[0].compiles() else self._all_that_compile(variants)[0]

    def _all_that_compile(self, variants: Sequence[_Variant]) -> list[_Variant]:
        """Compile the variants, and return the variants that succeed. Raise if all of them fail."""
        errors = self._compile(variants)
        if len(errors) == len(variants):
            raise self._error_for_all(errors)
        return [variant for variant in variants if variant not in errors]

    def _error_for_all(self, errors: Mapping[_Variant, CUDAError]) -> CUDAError:
        """Return the error for a call that no variant can make. Variants with the same error are listed together."""
        labels_by_message: dict[str, list[str]] = {}
        for variant, error in errors.items():
            labels_by_message.setdefault(str(error), []).append(f"({variant.label})")
        details = [f"{', '.join(labels)}: {message}" for message, labels in labels_by_message.items()]
        if len(details) > _ERRORS_SHOWN:
            details[_ERRORS_SHOWN:] = [f"{len(details) - _ERRORS_SHOWN} more errors are in this exception's log."]
        kinds = (
            kind
            for kind in (CompileError, ToolchainError, ForbiddenMiss)
            if all(isinstance(e, kind) for e in errors.values())
        )
        summary = f"None of the {len(errors)} variants of {self._family.name} can run."
        return next(kinds, InputError)("\n\n".join([summary, *details]), "\n\n".join(labels_by_message))

    def _launchers_of_call(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> list[KernelLauncher]:
        return [variant.instance.launcher for variant in self._all_that_compile(self._variants(arguments, settings))]

    def _settings_of_call(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        variants = self._variants(arguments, settings)
        errors = self._compile([variant for variant in variants if variant.instance.name.unknown])
        return [variant.settings for variant in variants if variant not in errors]


class _Variant:
    """Holds one candidate of a tuning, such as BLOCK=128 with UNROLL=2, and works out how to launch that candidate.

    The template's instance also depends on a call's dtypes and on the settings that are not tuned. So the same choice
    has a separate _Variant for float32 and for float16.

    Attributes:
        choice: The value for each name that was passed to `tune`.
        instance: The instance of the template. Variants that differ only in their block share its Kernel.
    """

    def __init__(self, choice: Mapping[str, Any], instance: Instance) -> None:
        self.choice = choice
        self.instance = instance

    @property
    def label(self) -> str:
        return describe_settings(self.choice)

    @functools.cached_property
    def settings(self) -> Mapping[str, Any]:
        """Return what the user's functions get: the instance's settings, and the block if that is tuned."""
        if "block" not in self.choice:
            return self.instance.settings
        return MappingProxyType({**self.instance.settings, "block": self.choice["block"]})

    def compiles(self) -> bool:
        """Compile the instance if necessary, and return whether that has succeeded."""
        with contextlib.suppress(CUDAError):
            return self.instance.launcher is not None
        return False

    def shape_of_launch(self, grid: Any, block: Any, shared_memory: Any) -> tuple[Any, Any, Any]:
        """Return the values that these keywords of a call have for this variant."""
        if callable(grid):
            grid = grid(self.settings)
        if block is None:
            block = self.choice["block"]
        elif callable(block):
            block = block(self.settings)
        if callable(shared_memory):
            shared_memory = shared_memory(self.settings)
        return grid, block, shared_memory

    def call_like(self, call: KernelCall) -> KernelCall:
        """Return the user's call with this variant's grid, block and shared memory."""
        grid, block, shared_memory = self.shape_of_launch(call.grid, call.block, call.shared_memory)
        return call._replace(grid=grid, block=block, shared_memory=shared_memory)


def read_choices(choices: Mapping[str, object]) -> dict[str, list[object]]:
    """Check the choices that were passed to `tune`, and return each as a list."""
    listed = {}
    for name, values in choices.items():
        if name != "block" and name in LAUNCH_KEYWORDS:
            raise InputError(
                f"{name} cannot be tuned. Tune template parameters or block. The grid, the block and "
                "shared_memory of a call may be functions of the tuned values."
            )
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise InputTypeError(f"The choices for {name} must be a list, not {type(values).__name__}.")
        # A set's order differs between processes, and the order is part of what identifies a stored winner.
        in_order = sorted(values, key=repr) if isinstance(values, set | frozenset) else values
        items = itertools.islice(in_order, _MOST_VARIANTS + 1)
        listed[name] = [tuple(item) if isinstance(item, list) else item for item in items]
        if not listed[name]:
            raise InputError(f"The list of choices for {name} is empty.")
    if not listed:
        raise InputError("tune needs a list of choices for a template parameter or for block, as in block=[128, 256].")
    if math.prod(map(len, listed.values())) > _MOST_VARIANTS:
        raise InputError(f"The choices have over {_MOST_VARIANTS:,} combinations. Tune fewer values at a time.")
    return listed


def _winner_among(variants: Sequence[_Variant], found: Sequence[Trial]) -> _Variant:
    return next(variant for variant, trial in zip(variants, found, strict=True) if trial.is_winner)


def _trial_of(
    key: str, variant: _Variant, contestant: Contestant | None, winner: Contestant, error: CUDAError | None
) -> Trial:
    """Return a variant's row of the results. A variant that did not compile has no `contestant`."""
    microseconds = registers = occupancy = None
    if contestant is not None:
        entry = contestant.launcher.builds.first.entry
        registers = entry.resources.registers
        if error is None:
            microseconds = round(contestant.microseconds, 3)
            blocks = shapes.read_blocks(contestant.call.block, contestant.call.shared_memory, None)
            # The limits of a new GPU may not be known.
            with contextlib.suppress(InputError):
                occupancy = shapes.occupancy_of(entry, blocks.block.volume, blocks.shared_memory or 0).fraction
    problem = None if error is None else str(error)
    return Trial(key, variant.choice, contestant is winner, microseconds, registers, occupancy, problem)


@contextlib.contextmanager
def _progress(description: str, steps: int) -> Iterator[Callable[[], object]]:
    """Yield a function to call after each step. On a terminal, a bar appears if the steps take long."""
    if not (sys.stderr and sys.stderr.isatty() and importlib.util.find_spec("tqdm")):
        yield lambda: None
        return
    from tqdm import tqdm

    with tqdm(total=steps, desc=description, unit="step", delay=_SECONDS_BEFORE_PROGRESS, leave=False) as bar:
        yield bar.update
