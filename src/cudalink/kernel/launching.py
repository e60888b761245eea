"""The full path from a call to its launch: check the arguments, then choose the device, the context and the stream.

Every error comes from this path. After a launch, prepared.py writes a faster launcher for calls that are like it.
"""

import contextlib
import itertools

from cudalink.errors import DriverError
from cudalink.formats import cpp_types
from cudalink.kernel import contexts, prepared, shapes, streams
from cudalink.kernel.builds import Builds
from cudalink.kernel.description import Description
from cudalink.kernel.errors import UNREADABLE, WrongCall
from cudalink.kernel.functions import Function
from cudalink.kernel.prepared import Call, PreparedLauncher
from cudalink.kernel.signature import Arguments, Signature
from cudalink.toolchain import driver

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
        named, stream_device = (None, None) if call.stream is None else streams.read_stream(call.stream)
        arguments = self._signature.bind(call.arguments, named)
        self._check_without_gpu(arguments, grid, blocks)
        if 0 in grid:
            if all(array.size for array in arguments.arrays.values()):
                raise WrongCall(f"grid is {grid}, so nothing would run, although no array is empty. Round it up")
            return
        self._builds.check_without_gpu()

        devices = {path: contexts.device_of(array) for path, array in arguments.arrays.items()}
        arrays_device = self._signature.device_of(devices)
        with (outer := contexts.Entered(arrays_device if stream_device is None else stream_device, named)) as device:
            all_streams = streams.streams_of(arguments.arrays.values(), device, named)
            stream, *others = streams.without_waits_in_capture(all_streams, named)
            for other in others:
                streams.wait(stream, other)
            # An array's stream may belong to another context than the thread's, and a launch needs the stream's.
            with (inner := contexts.Entered(device, stream)) as device:
                if arrays_device not in (None, device):
                    raise WrongCall(f"stream is on GPU {device}, and the arrays are on GPU {arrays_device}")
                function = self._function_on(device)
                configuration = function.configure(blocks, call.cooperative, call.pdl)
                shapes.check_grid(function.entry, grid, blocks)
                function.launch(arguments.data, grid, configuration, stream)
            for other in others:
                streams.wait(other, stream)
        if len(all_streams) == 1 and not outer.has_switched and not inner.has_switched:
            self._prepare(call, arguments, function)

    def _check_without_gpu(self, arguments: Arguments, grid: shapes.Dimensions, blocks: shapes.Blocks) -> None:
        """Make the checks that need no driver, so that a machine with no GPU can test its calls."""
        self._signature.device_of({path: array.device for path, array in arguments.arrays.items()})
        try:
            shapes.check_blocks(self._builds.first.entry, blocks)
            shapes.check_grid(self._builds.first.entry, grid, blocks)
        except WrongCall:
            # A GPU may get another build, with other limits. That build is checked just before the launch.
            if self._builds.has_one_build or driver.current_device() is None:
                raise

    def _function_on(self, device: int) -> Function:
        build, kernel = self._builds.load_in_current_context(device)
        if device not in self._functions:
            if _differ(build.description, self._builds.first.description):
                raise WrongCall(
                    f"The kernel's parameters have other types in the build for GPU {device} than in the build for "
                    f"{self._builds.first.entry.arch}. Make another Kernel while that GPU is current"
                )
            self._functions[device] = Function(kernel, build.entry, device)
        return self._functions[device]

    def _prepare(self, call: Call, arguments: Arguments, function: Function) -> None:
        """Add a fast launcher for calls like this call, which was launched in the thread's own context."""
        # A DLPack export is made for one stream and one launch.
        if any(array.capsule for array in arguments.arrays.values()):
            return
        # Preparing takes as long as ten full launches. If more kinds of call take turns than are kept, do it seldom.
        count = next(self._calls_to_prepare)
        if count < _LAUNCHERS_KEPT or count % _LAUNCHERS_KEPT == 0:
            # The kernel has been launched, so it is no error if the driver or an array lacks what a launcher needs.
            with contextlib.suppress(DriverError, *UNREADABLE):
                self.prepared = (prepared.prepare(call, arguments, function), *self.prepared)[:_LAUNCHERS_KEPT]


def _differ(first: Description, second: Description) -> bool:
    """Detect parameters that differ between two builds. Either build may know less about a type than the other."""
    return any(
        ours.type != theirs.type and _is_known(ours.type) and _is_known(theirs.type)
        for ours, theirs in zip(first.parameters, second.parameters, strict=True)
    )


def _is_known(cpp_type: cpp_types.CppType) -> bool:
    if isinstance(cpp_type, cpp_types.Pointer):
        return cpp_type.pointee is not None
    if isinstance(cpp_type, cpp_types.Struct):
        return cpp_type.members is not None
    return not isinstance(cpp_type, cpp_types.Unknown)
