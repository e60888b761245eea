"""The way from a call to its launch: the arguments, then the device, the context and the stream."""

from collections.abc import Callable, Sequence

from cudalink.gpu import Refused, contexts, streams
from cudalink.gpu.functions import Function
from cudalink.gpu.repeats import Repeat
from cudalink.gpu.shapes import Shape
from cudalink.gpu.signature import Arguments, Signature


class Launcher:
    """`load` gives the kernel for a device, and is called with a context of that device current."""

    def __init__(self, signature: Signature, load: Callable[[int], Function]) -> None:
        self._signature = signature
        self._load = load
        self._repeats: dict[tuple[type, ...], Repeat] = {}

    def launch(self, given: Sequence[object], shape: Shape, stream: object, cooperative: bool) -> None:
        """Raises `InputError`, `DriverError`, or `Refused` with a whole sentence."""
        named = None if stream is None else streams.handle_of(stream)
        types = tuple(map(type, given))
        repeat = self._repeats.get(types)
        if repeat is not None and repeat.launch(given, shape, named, cooperative):
            return
        arguments = self._signature.bind(given, named)
        device = self._signature.device_of(arguments.arrays)
        if 0 in shape.grid:
            if all(array.size for array in arguments.arrays.values()):
                raise Refused(f"grid is {shape.grid}, so nothing would run, although no array is empty. Round it up")
            return
        function = self._launch_checked(arguments, shape, device, named, cooperative)
        frameworks = {array.framework for array in arguments.arrays.values()}
        if len(frameworks) == 1 and (framework := frameworks.pop()):
            self._repeats[types] = Repeat(function, framework, self._signature, given, arguments)

    def _launch_checked(
        self, arguments: Arguments, shape: Shape, device: int | None, named: int | None, cooperative: bool
    ) -> Function:
        arrays = arguments.arrays
        if any(array.device is None for array in arrays.values()):
            device = self._signature.device_of({at: contexts.located(array) for at, array in arrays.items()})
        with contexts.Entered(device, named) as current:
            if device is not None and device != current:
                raise Refused(f"stream is on GPU {current}, and the arrays are on GPU {device}")
            function = self._load(current)
            stream, *others = streams.streams_of(arrays.values(), current, named)
            with contexts.in_order_with(stream, others):
                function.launch(arguments.values, shape, stream, cooperative)
        return function
