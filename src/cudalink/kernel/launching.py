"""The way from a call to its launch: the arguments, then the device, the context and the stream."""

from collections.abc import Callable, Sequence

from cudalink.formats.entry_points import EntryPoint
from cudalink.formats.source import Unfilled
from cudalink.kernel import contexts, streams
from cudalink.kernel.arrays import current_stream_among
from cudalink.kernel.errors import WrongCall
from cudalink.kernel.functions import Function
from cudalink.kernel.modules import Module
from cudalink.kernel.repeats import Repeat
from cudalink.kernel.shapes import Shape, check_shape
from cudalink.kernel.signature import Arguments, Signature
from cudalink.kernel.unfilled import GuardedFunction, refuse_if_never_written, used_by
from cudalink.toolchain import driver

_REPEATS_KEPT = 4


class Launcher:
    """Checks the calls of one kernel, and launches it.

    `module_for` gives the code for a device. If there is an `only_build`, every device gets that module, which is the
    one that `entry` is from. `unfilled` are the variables of the code that only skipped host code fills.
    """

    def __init__(
        self,
        signature: Signature,
        entry: EntryPoint,
        module_for: Callable[[int], Module],
        only_build: Module | None,
        unfilled: Sequence[Unfilled],
    ) -> None:
        self._signature = signature
        self._entry = entry
        self._module_for = module_for
        self._only_build = only_build
        self._unfilled = unfilled
        self._must_be_written = used_by(entry.symbol, only_build, unfilled) if only_build else []
        self._functions: dict[int, Function] = {}
        self._repeats: tuple[Repeat, ...] = ()

    def launch(self, given: Sequence[object], shape: Shape, stream: object, cooperative: bool) -> None:
        """Raises `WrongCall` or `DriverError`."""
        named = None if stream is None else streams.handle_of(stream)
        for repeat in self._repeats:
            if repeat.launch(given, shape, named, cooperative):
                return
        arguments = self._signature.bind(given, current_stream_among(given) if named is None else named)
        device = self._signature.device_of(arguments.arrays)
        self._check_early(shape)
        if 0 in shape.grid:
            if all(array.size for array in arguments.arrays.values()):
                raise WrongCall(f"grid is {shape.grid}, so nothing would run, although no array is empty. Round it up")
            return
        if self._only_build and self._must_be_written:
            refuse_if_never_written(self._only_build, self._must_be_written)
        function = self._launch_checked(arguments, shape, device, named, cooperative)
        frameworks = {array.framework for array in arguments.arrays.values()}
        if len(frameworks) == 1 and (framework := frameworks.pop()):
            latest = Repeat(function, framework, self._signature, given, arguments)
            self._repeats = (latest, *self._repeats)[:_REPEATS_KEPT]

    def _check_early(self, shape: Shape) -> None:
        """Where a GPU may get another build, with other limits, that one is the judge."""
        try:
            check_shape(self._entry, shape)
        except WrongCall:
            if self._only_build or driver.current_device() is None:
                raise

    def _launch_checked(
        self, arguments: Arguments, shape: Shape, device: int | None, named: int | None, cooperative: bool
    ) -> Function:
        arrays = arguments.arrays
        if any(array.device is None for array in arrays.values()):
            device = self._signature.device_of({index: contexts.located(array) for index, array in arrays.items()})
        with contexts.Entered(device, named) as current:
            if device is not None and device != current:
                raise WrongCall(f"stream is on GPU {current}, and the arrays are on GPU {device}")
            function = self._function_on(current)
            stream, *others = streams.streams_of(arrays.values(), current, named)
            with streams.in_order_with(stream, others):
                function.launch(arguments.values, shape, stream, cooperative)
        return function

    def _function_on(self, device: int) -> Function:
        if device not in self._functions:
            module = self._module_for(device)
            entry = module.entry_points.get(self._entry.symbol)
            if entry is None or entry.parameter_sizes != self._entry.parameter_sizes:
                raise WrongCall(
                    f"The code for GPU {device} has no such kernel as that for {self._entry.arch} has. "
                    "Make the Kernel while that GPU is current"
                )
            if variables := used_by(entry.symbol, module, self._unfilled):
                self._functions[device] = GuardedFunction(module, entry, device, variables)
            else:
                self._functions[device] = Function(module, entry, device)
        return self._functions[device]
