"""Kernel: one kernel, its signature, and checked launches of it."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from cudalink import object_code
from cudalink.errors import DriverError, InputTypeError, ToolchainError
from cudalink.files import TemporaryFolder
from cudalink.formats.cubin import Cubin
from cudalink.formats.launch_needs import EntryPoint
from cudalink.formats.resources import KernelResources
from cudalink.formats.text import decode_log
from cudalink.kernel import contexts, prepared, shapes
from cudalink.kernel.arrays import strided
from cudalink.kernel.builds import Builds
from cudalink.kernel.errors import UNREADABLE, WrongCall, explain
from cudalink.kernel.loading import Call, Function
from cudalink.kernel.prepared import PreparedLauncher
from cudalink.kernel.shapes import DimensionsArgument, Occupancy, occupancy_of
from cudalink.kernel.signature import Arguments, Parameter, Signature
from cudalink.object_code import ObjectCode
from cudalink.options.table import is_cuda_core
from cudalink.pipeline.caches import CacheArgument, resolve_caches
from cudalink.program import Program
from cudalink.toolchain import toolkit, wheels

# The full path from a call to its launch: check the arguments, then choose the device, the context and the stream.
#
# Every error comes from this path. After a launch, prepared.py generates a faster launcher for calls that are like it.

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
        user_stream, stream_device = (None, None) if call.stream is None else contexts.read_stream(call.stream)
        arguments = self._signature.bind(call.arguments, user_stream)
        checked_entry = self._check_without_gpu(arguments, grid, blocks)
        if 0 in grid:
            if all(array.size for array in arguments.arrays.values()):
                raise WrongCall(f"grid is {grid}, so nothing would run, although no array is empty. Round it up")
            return
        self._builds.check_without_gpu()

        devices = {path: contexts.device_of(array) for path, array in arguments.arrays.items()}
        arrays_device = self._signature.device_of(devices)
        context_of_call = contexts.Entered(arrays_device if stream_device is None else stream_device, user_stream)
        with context_of_call as device:
            all_streams = contexts.streams_of(arguments.arrays.values(), device, user_stream)
            stream, *others = contexts.without_waits_in_capture(all_streams, user_stream)
            for other in others:
                contexts.wait(stream, other)
            # An array's stream may belong to another context than the thread's, and a launch needs the stream's.
            context_of_stream = contexts.Entered(device, stream)
            with context_of_stream as launch_device:
                if arrays_device not in (None, launch_device):
                    raise WrongCall(f"stream is on GPU {launch_device}, and the arrays are on GPU {arrays_device}")
                function = self._function_on(launch_device)
                if function.entry is not checked_entry:
                    shapes.check_blocks(function.entry, blocks)
                    shapes.check_grid(function.entry, grid, blocks)
                configuration = function.configure(blocks, call.cooperative, call.pdl)
                function.launch(arguments.data, grid, configuration, stream)
            for other in others:
                contexts.wait(other, stream)
        if len(all_streams) == 1 and not context_of_call.has_switched and not context_of_stream.has_switched:
            self._prepare(call, arguments, function)

    def _check_without_gpu(
        self, arguments: Arguments, grid: shapes.Dimensions, blocks: shapes.Blocks
    ) -> EntryPoint | None:
        """Make the checks that need no driver, so that a machine with no GPU can test its calls."""
        self._signature.device_of({path: array.device for path, array in arguments.arrays.items()})
        try:
            shapes.check_blocks(self._builds.first.entry, blocks)
            shapes.check_grid(self._builds.first.entry, grid, blocks)
        except WrongCall:
            # A GPU may get another build, with other limits. That build is checked just before the launch.
            if self._builds.can_check_without_gpu():
                raise
            return None
        return self._builds.first.entry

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


# Machine code as text, from nvdisasm.


def disassemble(cubin: Cubin, entry: EntryPoint | None = None) -> str:
    """One kernel, or else all the code. Where the cubin has line numbers, they are shown."""
    # A launch needs neither of these modules, and both are slow to import.
    import pathlib
    import subprocess

    program = toolkit.find_program("nvdisasm")
    if program is None:
        raise ToolchainError(
            f"Showing machine code needs nvdisasm, which was not found. Install it with: "
            f"{wheels.install_extra_command('sass')}"
        )
    command = [program, "--print-code", "--print-line-info", "code.cubin"]
    if entry is not None:
        command.append(f"--cuda-function-index={entry.number}")
    folder = TemporaryFolder("sass")
    try:
        pathlib.Path(folder.path, "code.cubin").write_bytes(cubin.machine_code())
        done = subprocess.run(command, cwd=folder.path, capture_output=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise ToolchainError(f"nvdisasm ({program}) cannot be run: {error}") from None
    finally:
        folder.remove()
    if done.returncode:
        log = decode_log(done.stderr)
        raise ToolchainError(
            f"nvdisasm ({program}) failed with status {done.returncode} on code for {cubin.arch}.\n{log.rstrip()}\n"
            "It has to be as new as the code. Below sm_75, only that of a CUDA 12 toolkit will do.",
            log,
        )
    return decode_log(done.stdout)


# Kernel: one kernel, its signature, and checked launches of it.

__all__ = ["Kernel", "strided"]
_Result = TypeVar("_Result")


class Kernel:
    """A kernel that knows its signature, checks each call against it, and launches on any framework's arrays.

    `code` is a Program, which is compiled for the kernel called `name`, or an ObjectCode that has that kernel. `cache`
    is as for `Program.compile`. No GPU is needed until the Kernel is called.

        axpy = Kernel(Program.from_file("axpy.cu"), "axpy<float>")
        axpy(2.0, x, y, x.numel(), grid=blocks, block=256)
    """

    # Pickles name the class by this module, which stays the same if the file moves.
    __module__ = "cudalink.kernel"

    def __init__(self, code: Program | ObjectCode, name: str | bytes, *, cache: CacheArgument = None) -> None:
        if not isinstance(code, Program | ObjectCode) and not is_cuda_core(code, "ObjectCode"):
            raise InputTypeError(
                f"A Kernel is made from cudalink's Program or an ObjectCode, not from {type(code).__name__}. "
                "For a file, use Program.from_file."
            )
        if not isinstance(name, str | bytes):
            raise InputTypeError(f"A kernel's name must be a str, not {type(name).__name__}.")
        name = os.fsdecode(name)
        if not isinstance(code, Program | ObjectCode):
            code = object_code.lasting_wrapper_of(code)
        self._builds = Builds(code, name, resolve_caches(cache))
        self._entry = self._builds.first.entry
        self._signature = Signature(name, self._builds.first.description)
        self._launcher = Launcher(self._signature, self._builds)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """Return the kernel's parameters in order. A parameter's `str` is its C++ type, and its `size` is in bytes."""
        return self._signature.parameters

    @property
    def resources(self) -> KernelResources:
        """Return the registers and the memory that the kernel uses."""
        return self._entry.resources

    def occupancy(self, block: DimensionsArgument, shared_memory: int = 0) -> Occupancy:
        """Return how many such blocks fit on one multiprocessor of the architecture that the code is for."""
        try:
            threads = shapes.read_dimensions("block", block).volume
            return occupancy_of(self._entry, threads, shapes.read_shared_memory(shared_memory))
        except WrongCall as wrong:
            raise self._signature.error(wrong) from wrong.__cause__

    def sass(self) -> str:
        """Return the machine code as text. This needs nvdisasm, which the `sass` extra brings."""

        return disassemble(self._builds.first.module.cubin, self._entry)

    def __call__(
        self,
        *arguments: object,
        grid: DimensionsArgument,
        block: DimensionsArgument,
        shared_memory: int | None = None,
        stream: object = None,
        cluster: DimensionsArgument | None = None,
        cooperative: bool | None = None,
        pdl: bool = False,
    ) -> None:
        """Check the arguments, and launch the kernel. This does not wait for the kernel to finish.

        A pointer or an accessor takes an array on a GPU, and a struct takes a dict of its members. `grid` and `cluster`
        count blocks. `shared_memory` is the dynamic bytes of each block, and a kernel that uses any must be given it.
        With no `stream`, the kernel runs on the arrays' device, in the current stream of their framework. The launch
        is `cooperative` by default if the kernel syncs its grid. With `pdl` (programmatic dependent launch), the kernel
        may start before the previous kernel on its stream has finished.

        Raises InputError if the call is wrong, and ToolchainError if there is no GPU or the driver fails.
        """
        # This is `_is_traced()`, whose call would slow down every launch.
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            keywords = {"shared_memory": shared_memory, "cluster": cluster, "cooperative": cooperative, "pdl": pdl}
            _untraced(self.__call__)(*arguments, grid=grid, block=block, stream=stream, **keywords)
            return
        for launch in self._launcher.prepared:
            if launch(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl):
                return
        try:
            self._launcher.launch(Call(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl))
        except WrongCall as wrong:
            raise self._signature.error(wrong) from wrong.__cause__
        except DriverError as error:
            raise explain(error, f"Launching {self._signature}") from None

    def write(self, name: str, value: object) -> None:
        """Set a __constant__, __device__ or __managed__ variable on the current device, once its work is done.

        `value` is a NumPy array or scalar, a ctypes value, bytes or an array on the GPU, of just the variable's size.
        """
        write = _untraced(self._builds.write) if _is_traced() else self._builds.write
        write(name, value)

    def read(self, name: str) -> bytes:
        """Return the bytes of a variable on the current device, once the device's work is done."""
        read = _untraced(self._builds.read) if _is_traced() else self._builds.read
        return read(name)

    def __reduce__(self) -> tuple[Any, ...]:
        # The ObjectCode has the format's version, and its `symbol_mapping` has the signature.
        return Kernel, (self._builds.code, self._signature.name)

    def __repr__(self) -> str:
        return f"<Kernel {self._signature} for {self._entry.arch}>"


def _is_traced() -> bool:
    """Detect that torch.compile is tracing the caller."""
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def _untraced(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Make torch.compile, which cannot trace calls of the driver, break its graph and run the method as it is."""
    wrapped: Callable[..., _Result] = sys.modules["torch"].compiler.disable(method)
    return wrapped
