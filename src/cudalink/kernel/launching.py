"""The full path from a call to its launch: check the arguments, then choose the device, the context and the stream.

Every error comes from this path. After a launch, prepared.py generates a faster launcher for calls that are like it.
"""

import contextlib
import itertools

from cudalink.errors import DriverError
from cudalink.kernel import contexts, prepared, shapes, streams
from cudalink.kernel.builds import Builds
from cudalink.kernel.errors import UNREADABLE, WrongCall
from cudalink.kernel.functions import Call, Function
from cudalink.kernel.prepared import PreparedLauncher
from cudalink.kernel.signature import Arguments, Signature

_LAUNCHERS_KEPT = 16


class Launcher:
    """Checks the calls of one kernel, and launches it. `prepared` has the fast launchers, with the newest first."""

    def __init__(self, signature: Signature, builds: Builds) -> None:
        self._signature = signature
        self._builds = builds
        self._functions: dict[int, Function] = {}
        self._calls_to_prepare = itertools.count()
        self.prepared: tuple[PreparedLauncher, ...] = ()

    def launch(self, call: Call) -> None:
        """Check a call and launch it. Raise `WrongCall` or `DriverError`."""
        grid = shapes.read_grid(call.grid)
        blocks = shapes.read_blocks(call.block, call.shared_memory, call.cluster)
        shapes.check_switches(call.cooperative, call.pdl)
        user_stream, stream_device = (None, None) if call.stream is None else streams.read_stream(call.stream)
        arguments = self._signature.bind(call.arguments, user_stream)
        self._check_without_gpu(arguments, grid, blocks)
        if 0 in grid:
            if all(array.size for array in arguments.arrays.values()):
                raise WrongCall(f"grid is {grid}, so nothing would run, although no array is empty. Round it up")
            return
        self._builds.check_without_gpu()

        devices = {path: contexts.device_of(array) for path, array in arguments.arrays.items()}
        arrays_device = self._signature.device_of(devices)
        context_of_call = contexts.Entered(arrays_device if stream_device is None else stream_device, user_stream)
        with context_of_call as device:
            all_streams = streams.streams_of(arguments.arrays.values(), device, user_stream)
            stream, *others = streams.without_waits_in_capture(all_streams, user_stream)
            for other in others:
                streams.wait(stream, other)
            # An array's stream may belong to another context than the thread's, and a launch needs the stream's.
            context_of_stream = contexts.Entered(device, stream)
            with context_of_stream as launch_device:
                if arrays_device not in (None, launch_device):
                    raise WrongCall(f"stream is on GPU {launch_device}, and the arrays are on GPU {arrays_device}")
                function = self._function_on(launch_device)
                configuration = function.configure(blocks, call.cooperative, call.pdl)
                shapes.check_grid(function.entry, grid, blocks)
                function.launch(arguments.data, grid, configuration, stream)
            for other in others:
                streams.wait(other, stream)
        if len(all_streams) == 1 and not context_of_call.has_switched and not context_of_stream.has_switched:
            self._prepare(call, arguments, function)

    def _check_without_gpu(self, arguments: Arguments, grid: shapes.Dimensions, blocks: shapes.Blocks) -> None:
        """Make the checks that need no driver, so that a machine with no GPU can test its calls."""
        self._signature.device_of({path: array.device for path, array in arguments.arrays.items()})
        try:
            shapes.check_blocks(self._builds.first.entry, blocks)
            shapes.check_grid(self._builds.first.entry, grid, blocks)
        except WrongCall:
            # A GPU may get another build, with other limits. That build is checked just before the launch.
            if self._builds.can_check_without_gpu():
                raise

    def _function_on(self, device: int) -> Function:
        """Load the kernel in the current context, which is on `device`, and set the variables that were written."""
        build, kernel = self._builds.load_in_current_context(device)
        if device not in self._functions:
            self._functions[device] = Function(kernel, build.entry, device)
        return self._functions[device]

    def _prepare(self, call: Call, arguments: Arguments, function: Function) -> None:
        """Add a fast launcher for calls like this call, which was launched in the thread's own context."""
        # A DLPack export is made for one stream and one launch.
        if any(array.capsule for array in arguments.arrays.values()):
            return
        # Preparing costs as much as several full launches. After 16 launchers, only every 16th call is prepared, in
        # case the calls cycle through more kinds than are kept.
        count = next(self._calls_to_prepare)
        if count < _LAUNCHERS_KEPT or count % _LAUNCHERS_KEPT == 0:
            # The kernel has been launched, so it is no error if the driver or an array lacks what a launcher needs.
            with contextlib.suppress(DriverError, *UNREADABLE):
                self.prepared = (prepared.prepare(call, arguments, function), *self.prepared)[:_LAUNCHERS_KEPT]
