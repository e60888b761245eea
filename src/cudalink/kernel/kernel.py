"""The public class `Kernel`, and the steps of a call.

A `Kernel` has three parts. Its `KernelBuilds` has the machine code, its `Signature` checks and converts arguments, and
its `KernelLauncher` takes a call through every check to the driver. That way is called the *full path*, and every
error comes from it. After a launch, prepared.py generates a faster launcher for similar calls, which is tried first.
Under torch.compile, a call goes to tracing.py, and comes back here when the graph runs.

`disassemble`, at the end, serves both `Kernel.sass` and ``cudalink inspect --sass``.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from cudalink import object_code
from cudalink.errors import DriverError, InputTypeError, ToolchainError
from cudalink.files import TemporaryFolder
from cudalink.formats.cubin import Cubin
from cudalink.formats.launch_needs import EntryPoint
from cudalink.formats.resources import KernelResources
from cudalink.formats.text import decode_log
from cudalink.kernel import contexts, prepared, shapes, tracing
from cudalink.kernel.arrays import strided
from cudalink.kernel.builds import KernelBuilds
from cudalink.kernel.errors import READ_ERRORS, WrongCall, explain_driver_error
from cudalink.kernel.loading import LAUNCH_KEYWORDS, Function, KernelCall
from cudalink.kernel.prepared import PreparedLauncher
from cudalink.kernel.shapes import DimensionsArgument, Occupancy, occupancy_of
from cudalink.kernel.signature import BoundArguments, Parameter, Signature
from cudalink.object_code import ObjectCode
from cudalink.options.table import is_cuda_core
from cudalink.pipeline.caches import CacheArgument, resolve_caches
from cudalink.program import Program
from cudalink.toolchain import toolkit, wheels

# How many prepared launchers a Kernel keeps. A call tries each in turn.
_LAUNCHERS_KEPT = 16

__all__ = ["Kernel", "strided"]


class Kernel(tracing.Traceable):
    """A kernel that knows its signature, checks each call against it, and launches on any framework's arrays.

    Making a Kernel needs no GPU. On a machine without a GPU, give the Program an `arch` or set CUDALINK_ARCH. The code
    is loaded at the first call, and stays loaded until the process ends. A Kernel can be called from any thread, and
    can be pickled.

    Args:
        code: A `Program`, which is compiled for this kernel, or an `ObjectCode` of any kind that contains the kernel.
            Code that is not a finished cubin is linked. A C++ Program gives the most exact checks, because the compiler
            reports the types of the parameters. For an ObjectCode, the types are read from the kernel's symbol.
        name: For a C++ Program, a name expression such as "lib::scale<float>". Otherwise a symbol, a C++ name that only
            one kernel has, or a name expression that the code was compiled with.
        cache: The cache for the compile and for any link, as for `Program.compile`.

    Raises:
        InputError: An argument has the wrong type, or `name` does not name exactly one kernel. It is also raised if
            this kernel would get its own copy of a variable that it has to share with an earlier Kernel of the Program.
        CompileError: The Program does not compile.
        LinkError: The code cannot be linked to a cubin.
        ToolchainError: A library that the build needs is missing or too old.

    Example:
        >>> source = "template <class T> __global__ void scale(T a, T *x) { x[threadIdx.x] *= a; }"
        >>> scale = Kernel(Program(source, "c++", ProgramOptions(arch="sm_80")), "scale<float>")
        >>> scale
        <Kernel scale<float>(float a, float* x) for sm_80>
        >>> x = torch.ones(32, device="cuda")  # doctest: +SKIP
        >>> scale(2.0, x, grid=1, block=32)  # doctest: +SKIP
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
        self._builds = KernelBuilds(code, name, resolve_caches(cache))
        self._entry = self._builds.first.entry
        self._signature = Signature(name, self._builds.first.description)
        self._launcher = KernelLauncher(self._signature, self._builds)
        super().__init__(name, self._builds.code.code)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The kernel's parameters, in order.

        A parameter's `str` is its C++ type, or a text such as "<4 bytes>" if the type is not known. Its `size` is in
        bytes.

        Example:
            >>> program = Program("__global__ void k(const float *x, int n) {}", "c++", ProgramOptions(arch="sm_80"))
            >>> [(str(parameter), parameter.size) for parameter in Kernel(program, "k").parameters]
            [('const float*', 8), ('int', 4)]
        """
        return self._signature.parameters

    @property
    def resources(self) -> KernelResources:
        """The registers and the memory that the kernel uses, as a `KernelResources`.

        Like `occupancy` and `sass`, this describes the code's own architecture. For PTX, LTO-IR or a fatbin, that is
        CUDALINK_ARCH or the current GPU's if the code can run there, and otherwise the newest architecture in the code.

        Example:
            >>> program = Program("__global__ void __launch_bounds__(128) k() {}", "c++", ProgramOptions(arch="sm_80"))
            >>> Kernel(program, "k").resources.launch_bound
            128
        """
        return self._entry.resources

    def occupancy(self, block: DimensionsArgument, shared_memory: int = 0) -> Occupancy:
        """Calculate how many blocks of this kernel one multiprocessor can run at once. This needs no GPU.

        The result is that of NVIDIA's cuda_occupancy.h for the code's architecture, with the default carve-out of
        shared memory and no clusters. Like that header, it ignores ``__launch_bounds__``.

        Args:
            block: The threads of a block, as an int or as a tuple or list of up to three ints.
            shared_memory: The bytes of dynamic shared memory of each block.

        Returns:
            A named tuple. `blocks` is the number of blocks, and `fraction` is the share of the multiprocessor's threads
                that their warps take. `limited_by` is "threads", "blocks", "registers", "shared_memory" or "barriers".

        Raises:
            InputError: An argument is not valid, or cudalink does not know the limits of the architecture.

        Example:
            >>> kernel = Kernel(Program("__global__ void k() {}", "c++", ProgramOptions(arch="sm_80")), "k")
            >>> kernel.occupancy(256, shared_memory=40_000)
            Occupancy(blocks=4, fraction=0.5, limited_by='shared_memory')
        """
        try:
            threads = shapes.read_dimensions("block", block).volume
            return occupancy_of(self._entry, threads, shapes.read_shared_memory(shared_memory))
        except WrongCall as wrong:
            raise self._signature.error(wrong) from wrong.__cause__

    def sass(self) -> str:
        """Disassemble the kernel's machine code (SASS) with nvdisasm. This needs no GPU.

        Returns:
            The instructions as text, with their source lines if the code was compiled with `lineinfo`.

        Raises:
            ToolchainError: nvdisasm is missing, or cannot read this code. cudalink's `sass` extra installs it.

        Example:
            >>> kernel = Kernel(Program("__global__ void k() {}", "c++", ProgramOptions(arch="sm_80")), "k")
            >>> "EXIT" in kernel.sass()  # doctest: +SKIP
            True
        """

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

        torch.compile traces a call on tensors without a graph break. It assumes that the kernel writes every tensor
        whose pointer is not const.

        Args:
            *arguments: A value for each parameter. A number must fit its C++ type. A pointer takes an array on a GPU,
                None, or an address as an int. An array is a PyTorch tensor, a CuPy or numba array, cuda.core's Buffer,
                or anything with ``__cuda_array_interface__`` or DLPack. A struct takes a dict of its members, and a
                vector such as float4 takes a tuple. An accessor, a span or an mdspan takes an array.
            grid: The number of blocks, as an int or as a tuple or list of up to three ints.
            block: The number of threads in each block, in the same form.
            shared_memory: The bytes of dynamic shared memory of each block. It is required if the kernel uses an
                ``extern __shared__`` array.
            stream: An object with ``__cuda_stream__``, PyTorch's or CuPy's stream, or a handle. By default the kernel
                runs on the arrays' device, in the current stream of their framework.
            cluster: The number of blocks in each cluster, in the same form as `grid`. This needs sm_90 or newer.
            cooperative: Whether the launch is cooperative. By default it is if the kernel syncs its grid with
                cooperative groups.
            pdl: Whether the kernel may start before the previous kernel on its stream has finished (programmatic
                dependent launch). It is ignored below sm_90.

        Raises:
            InputError: The call is wrong. The message names the argument and shows the signature. Most such errors are
                raised even on a machine with no GPU.
            ToolchainError: There is no GPU, or the driver fails.

        Example:
            >>> source = "__global__ void fill(int *x, int value) { x[threadIdx.x] = value; }"
            >>> fill = Kernel(Program(source, "c++", ProgramOptions(arch="sm_80")), "fill")
            >>> fill(cupy.empty(32, "int32"), 7, grid=1, block=32)  # doctest: +SKIP
            >>> try:
            ...     fill(None, 0.5, grid=1, block=32)
            ... except cudalink.InputError as error:
            ...     print(error)
            Argument 2 (int value) is 0.5, and must be a whole number.
            The kernel is fill(int* x, int value).
        """
        # This is `tracing.is_traced()` written out, because calling that function would slow down every launch.
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            launch = launch_keywords(grid, block, shared_memory, stream, cluster, cooperative, pdl)
            tracing.trace_call(self, arguments, launch, {})
        else:
            self._launcher.launch(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl)

    def write(self, name: str, value: object) -> None:
        """Set a ``__constant__``, ``__device__`` or ``__managed__`` variable on the current device.

        This first waits for all the work on the device, so it cannot be called while a graph is being captured. Every
        Kernel that shares the variable sees the value, in every context of the device.

        Args:
            name: The variable's C++ name, such as "state::calls", or its symbol.
            value: A NumPy array or scalar, a ctypes value, bytes, or a contiguous array on the GPU. It must have
                exactly the variable's size. Its type is not checked.

        Raises:
            InputError: `name` does not name exactly one variable, or the value is of the wrong kind or size.
            ToolchainError: There is no GPU, or the driver fails.

        Example:
            >>> source = "__constant__ float taps[2]; __global__ void k(float *x) { *x = taps[1]; }"
            >>> kernel = Kernel(Program(source, "c++", ProgramOptions(arch="sm_80")), "k")
            >>> kernel.write("taps", numpy.float32([1, 2]))  # doctest: +SKIP
        """
        write = tracing.untraced(self._builds.write) if tracing.is_traced() else self._builds.write
        write(name, value)

    def read(self, name: str) -> bytes:
        """Read a ``__constant__``, ``__device__`` or ``__managed__`` variable on the current device.

        This first waits for the work on the device, so it cannot be called while a graph is being captured.

        Args:
            name: The variable's C++ name, such as "state::calls", or its symbol.

        Returns:
            The variable's bytes.

        Raises:
            InputError: `name` does not name exactly one variable.
            ToolchainError: There is no GPU, or the driver fails.

        Example:
            >>> source = "__device__ int calls; __global__ void count() { atomicAdd(&calls, 1); }"
            >>> count = Kernel(Program(source, "c++", ProgramOptions(arch="sm_80")), "count")
            >>> count(grid=1, block=32)  # doctest: +SKIP
            >>> int.from_bytes(count.read("calls"), "little")  # doctest: +SKIP
            32
        """
        read = tracing.untraced(self._builds.read) if tracing.is_traced() else self._builds.read
        return read(name)

    def __reduce__(self) -> tuple[Any, ...]:
        # The pickle of the ObjectCode has the version of the format, and its `symbol_mapping` has the signature.
        return Kernel, (self._builds.code, self._signature.name)

    def __repr__(self) -> str:
        return f"<Kernel {self._signature} for {self._entry.arch}>"

    def _launchers_of_call(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> list[KernelLauncher]:
        if settings:
            raise WrongCall(f"A Kernel takes no keyword {next(iter(settings))}")
        return [self._launcher]


def launcher_of(kernel: Kernel) -> KernelLauncher:
    """Return the launcher of a Kernel, for the kernels of `cudalink.load`, which have a `__call__` of their own."""
    return kernel._launcher


def launch_keywords(*values: object) -> dict[str, Any]:
    """Return a dict of the keywords of a launch, given their values in the order of `KernelCall`."""
    return dict(zip(LAUNCH_KEYWORDS, values, strict=True))


class KernelLauncher:
    """Launches the calls of one Kernel, through a prepared launcher or else through the full path.

    Attributes:
        signature: The kernel's signature.
        builds: The kernel's machine code.
    """

    def __init__(self, signature: Signature, builds: KernelBuilds) -> None:
        self.signature = signature
        self.builds = builds
        self._functions: dict[int, Function] = {}
        self._calls_to_prepare = itertools.count()
        # The newest launcher is first.
        self._prepared: tuple[PreparedLauncher, ...] = ()

    def launch(
        self,
        arguments: tuple[object, ...],
        grid: object,
        block: object,
        shared_memory: object,
        stream: object,
        cluster: object,
        cooperative: object,
        pdl: object,
    ) -> None:
        """Check a call and launch it, or raise the user's error. The arguments are the fields of a `KernelCall`."""
        for launch in self._prepared:
            if launch(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl):
                return
        try:
            self._take_full_path(KernelCall(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl))
        except WrongCall as wrong:
            raise self.signature.error(wrong) from wrong.__cause__
        except DriverError as error:
            raise explain_driver_error(error, f"Launching {self.signature}") from None

    def _take_full_path(self, call: KernelCall) -> None:
        """Check a call and launch it. Raise `WrongCall` or `DriverError`."""
        # Check everything that needs no GPU, and convert the arguments to bytes.
        grid = shapes.read_grid(call.grid)
        blocks = shapes.read_blocks(call.block, call.shared_memory, call.cluster)
        shapes.check_flags(call.cooperative, call.pdl)
        user_stream, stream_device = (None, None) if call.stream is None else contexts.read_stream(call.stream)
        arguments = self.signature.bind(call.arguments, user_stream)
        checked_entry = self._check_without_gpu(arguments, grid, blocks)
        if 0 in grid:
            if all(array.size for array in arguments.arrays.values()):
                raise WrongCall(f"grid is {grid}, so nothing would run, although no array is empty. Round it up")
            return
        self.builds.check_without_gpu()

        # Choose the device, the context and the stream, and launch in order with the work on the arrays' other streams.
        devices = {path: contexts.device_of(array) for path, array in arguments.arrays.items()}
        arrays_device = self.signature.device_of(devices)
        context_of_call = contexts.EnteredContext(
            arrays_device if stream_device is None else stream_device, user_stream
        )
        with context_of_call as device:
            all_streams = contexts.streams_of(arguments.arrays.values(), device, user_stream)
            stream, *others = contexts.drop_waits_during_capture(all_streams, user_stream)
            for other in others:
                contexts.make_stream_wait(stream, other)
            # An array's stream may belong to another context than the thread's, and a launch needs the stream's.
            context_of_stream = contexts.EnteredContext(device, stream)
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
                contexts.make_stream_wait(other, stream)

        # A prepared launcher never switches contexts and never waits for another stream.
        if len(all_streams) == 1 and not context_of_call.has_switched and not context_of_stream.has_switched:
            self._prepare(call, arguments, function)

    def _check_without_gpu(
        self, arguments: BoundArguments, grid: shapes.Dimensions, blocks: shapes.BlockSettings
    ) -> EntryPoint | None:
        """Make the checks that need no driver, so that a machine with no GPU can test its calls.

        Return the machine code that the grid and the blocks were found to suit, which need not be checked again. Return
        None if they do not suit the first build, but the GPU may get a build that they suit.
        """
        self.signature.device_of({path: array.device for path, array in arguments.arrays.items()})
        try:
            shapes.check_blocks(self.builds.first.entry, blocks)
            shapes.check_grid(self.builds.first.entry, grid, blocks)
        except WrongCall:
            # A GPU may get another build, with other limits. That build is checked just before the launch.
            if self.builds.can_check_without_gpu():
                raise
            return None
        return self.builds.first.entry

    def _function_on(self, device: int) -> Function:
        """Load the kernel in the current context, which is on `device`, and set the variables that were written."""
        build, kernel = self.builds.load_in_current_context(device)
        if device not in self._functions:
            self._functions[device] = Function(kernel, build.entry, device)
        return self._functions[device]

    def _prepare(self, call: KernelCall, arguments: BoundArguments, function: Function) -> None:
        """Add a fast launcher for calls like this call, which was launched in the thread's own context."""
        # A DLPack export is made for one stream and one launch.
        if any(array.capsule for array in arguments.arrays.values()):
            return
        # Preparing costs as much as several full launches. After 16 launchers, only every 16th call is prepared, in
        # case the calls cycle through more kinds than are kept.
        count = next(self._calls_to_prepare)
        if count < _LAUNCHERS_KEPT or count % _LAUNCHERS_KEPT == 0:
            # The kernel has been launched, so it is no error if the driver or an array lacks what a launcher needs.
            with contextlib.suppress(DriverError, *READ_ERRORS):
                self._prepared = (prepared.prepare(call, arguments, function), *self._prepared)[:_LAUNCHERS_KEPT]


def disassemble(cubin: Cubin, entry: EntryPoint | None = None) -> str:
    """Return the machine code of one kernel as text, or that of the whole cubin if `entry` is None.

    If the cubin has line numbers, they are shown.
    """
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
            "It has to be as new as the code. Code below sm_75 needs the nvdisasm of a CUDA 12 toolkit.",
            log,
        )
    return decode_log(done.stdout)
