"""The way from a call to its launch: the arguments, then the device, the context and the stream."""

from collections.abc import Sequence

from cudalink.kernel import contexts, streams
from cudalink.kernel.arrays import current_stream_among
from cudalink.kernel.builds import Builds
from cudalink.kernel.errors import WrongCall
from cudalink.kernel.functions import Function
from cudalink.kernel.repeats import Repeat
from cudalink.kernel.shapes import Shape, check_shape
from cudalink.kernel.signature import Arguments, Signature
from cudalink.toolchain import driver

_REPEATS_KEPT = 4


class Launcher:
    """Checks the calls of one kernel, and launches it."""

    def __init__(self, signature: Signature, builds: Builds) -> None:
        self._signature = signature
        self._builds = builds
        self._entry = builds.first.entry
        self._only_build = builds.has_one_build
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
        self._builds.check_without_gpu()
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
        build, kernel = self._builds.load_in_current_context(device)
        if device not in self._functions:
            self._functions[device] = Function(kernel, build.entry, device)
        return self._functions[device]
