"""The host's time for one launch of a Kernel, beside other launchers. Needs a GPU, nvcc and a host compiler.

Usage: launches.py [ROW ...]. With no name it measures every row.

Each contestant is a loop over calls whose tensors, scalars and grid change from call to call. The arguments are made
beforehand in the form that suits the contestant best, such as NumPy scalars for CuPy and a LaunchConfig for cuda.core.
A round is too short to fill the driver's queue, and the wait for the GPU after a round is not timed.
"""

import ctypes
import functools
import pathlib
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy
import torch
from cuda import core
from cuda.bindings import driver
from torch.utils import cpp_extension

import cudalink

SOURCES = pathlib.Path(__file__).resolve().with_name("launched")
PLAIN_SOURCE = (SOURCES / "plain.cuh").read_text()
# The order is that of the parameter `type` in dtypes.cu.
DTYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "__half",
    torch.bfloat16: "__nv_bfloat16",
    torch.int32: "int",
    torch.int64: "long long",
}
BLOCK = 256
CASES = 12
LENGTH = CASES * BLOCK
# A round goes through the cases this often. The driver's queue holds about 1,000 launches.
REPEATS = 16
ROUNDS = 101


class Case(NamedTuple):
    """The values of one launch, which sets the first `count` elements of `out` to a weighted sum of `inputs`."""

    inputs: list[torch.Tensor]
    out: torch.Tensor
    weights: list[float]
    count: int

    @property
    def tensors(self):
        return (*self.inputs, self.out)

    @property
    def grid(self):
        return (self.count + BLOCK - 1) // BLOCK

    def has_right_result(self):
        expected = sum(weight * tensor.cpu() for weight, tensor in zip(self.weights, self.inputs, strict=True))
        expected[self.count :] = 0
        return self.out.tolist() == expected.tolist()


class Contestant(NamedTuple):
    """A function that does one round of launches, and the cases that it launches."""

    run: Callable[[], None]
    cases: list[Case]


def make_case(number, terms=2, dtype=torch.float32):
    """Return a case whose numbers are so small that each dtype holds the result exactly. Its last weight is 1."""
    inputs = [torch.randint(8, (LENGTH,)).to(dtype).cuda() for _ in range(terms)]
    weights = [float(number + term) for term in range(2, terms + 1)] + [1.0]
    return Case(inputs, torch.zeros_like(inputs[0]), weights, number * BLOCK + 101)


def make_cases(terms=2):
    return [make_case(number, terms) for number in range(CASES)]


def make_cases_of_six_dtypes():
    return [make_case(number, dtype=dtype) for number, dtype in enumerate(list(DTYPES) * 2)]


def make_calls(cases, convert=lambda tensor: tensor, real=float, whole=int):
    """Return the arguments of `two_terms` and the grid, for each call of a round."""
    calls = [(*map(convert, case.tensors), real(case.weights[0]), whole(case.count), case.grid) for case in cases]
    return calls * REPEATS


def load_kernel(file, name):
    """Return a new Kernel, so that no row's time depends on the calls of an earlier row."""
    return cudalink.Kernel(cudalink.Program.from_file(SOURCES / file), name)


@functools.cache
def start_extension_build():
    """Start to build the PyTorch extension in the background, and return the future of its module."""
    files = [str(SOURCES / "bindings.cpp"), str(SOURCES / "extension.cu")]
    return ThreadPoolExecutor().submit(cpp_extension.load, "cudalink_launches", files, extra_cflags=["-O2"])


def start_cuda_core():
    """Return cuda.core's device, after making its context current."""
    device = core.Device()
    device.set_current()
    return device


def load_with_cuda_core():
    options = core.ProgramOptions(arch=f"sm_{start_cuda_core().arch}")
    return core.Program(PLAIN_SOURCE, "c++", options).compile("cubin").get_kernel("two_terms")


def with_cudalink(cases, calls, stream=None, kernel=None):
    kernel = kernel or load_kernel("plain.cuh", "two_terms")

    def run():
        for x, y, out, a, count, grid in calls:
            kernel(x, y, out, a, count, grid=grid, block=BLOCK)

    def run_on_stream():
        for x, y, out, a, count, grid in calls:
            kernel(x, y, out, a, count, grid=grid, block=BLOCK, stream=stream)

    return Contestant(run if stream is None else run_on_stream, cases)


def with_cuda_core(cases, convert, stream):
    kernel, launch = load_with_cuda_core(), core.launch
    calls = [
        (*arguments, core.LaunchConfig(grid=grid, block=BLOCK))
        for *arguments, grid in make_calls(cases, convert, numpy.float32, numpy.int32)
    ]

    def run():
        for x, y, out, a, count, config in calls:
            launch(stream, config, kernel, x, y, out, a, count)

    return Contestant(run, cases)


def first_row():
    """Return cudalink on three PyTorch tensors and two Python numbers, which several rows have as their peer."""
    cases = make_cases()
    return with_cudalink(cases, make_calls(cases))


# Each function from here to ROWS makes one row, and returns two contestants: cudalink, and the peer.


def against_extension():
    cases, two_terms = make_cases(), start_extension_build().result().two_terms
    calls = make_calls(cases)

    def run():
        for x, y, out, a, count, _ in calls:
            two_terms(x, y, out, a, count)

    return first_row(), Contestant(run, cases)


def against_triton():
    import triton
    import triton.language as tl

    @triton.jit
    def two_terms(x, y, out, a, count, block: tl.constexpr):
        i = tl.program_id(0) * block + tl.arange(0, block)
        tl.store(out + i, a * tl.load(x + i, i < count) + tl.load(y + i, i < count), i < count)

    cases = make_cases()
    calls = make_calls(cases)

    def run():
        for x, y, out, a, count, grid in calls:
            two_terms[(grid,)](x, y, out, a, count, BLOCK)

    return first_row(), Contestant(run, cases)


def against_driver():
    class Arguments(ctypes.Structure):
        _fields_ = (("arrays", ctypes.c_void_p * 3), ("a", ctypes.c_float), ("count", ctypes.c_int))

    cases, kernel = make_cases(), load_with_cuda_core()
    function, stream = driver.cuKernelGetFunction(kernel.handle)[1], driver.CUstream(0)
    memory, calls = [], []
    for x, y, out, a, count, grid in make_calls(cases, torch.Tensor.data_ptr):
        arguments = Arguments((x, y, out), a, count)
        pointers = (ctypes.c_void_p * 5)(*(ctypes.addressof(arguments) + offset for offset in (0, 8, 16, 24, 28)))
        memory.append((arguments, pointers))
        calls.append((grid, ctypes.addressof(pointers)))

    def run(launch=driver.cuLaunchKernel, keep_alive=(kernel, memory)):
        for grid, pointers in calls:
            launch(function, grid, 1, 1, BLOCK, 1, 1, 0, stream, pointers, 0)

    return first_row(), Contestant(run, cases)


def twelve_arguments():
    cases, kernel = make_cases(terms=5), load_kernel("plain.cuh", "five_terms")
    five_terms = start_extension_build().result().five_terms
    calls = [(*case.tensors, *case.weights, case.count, case.grid) for case in cases] * REPEATS

    def ours():
        for v, w, x, y, z, out, a, b, c, d, e, count, grid in calls:
            kernel(v, w, x, y, z, out, a, b, c, d, e, count, grid=grid, block=BLOCK)

    def theirs():
        for v, w, x, y, z, out, a, b, c, d, e, count, _ in calls:
            five_terms(v, w, x, y, z, out, a, b, c, d, e, count)

    return Contestant(ours, cases), Contestant(theirs, cases)


def cupy_arrays():
    import cupy

    cases, raw_kernel = make_cases(), cupy.RawKernel(PLAIN_SOURCE, "two_terms")
    calls = make_calls(cases, cupy.asarray, numpy.float32, numpy.int32)

    def run():
        for x, y, out, a, count, grid in calls:
            raw_kernel((grid,), (BLOCK,), (x, y, out, a, count))

    return with_cudalink(cases, make_calls(cases, cupy.asarray)), Contestant(run, cases)


def cuda_core_row(cases, convert, own_stream):
    """Return both contestants on a new stream, or else on the default stream, which only cuda.core must be given."""
    device = start_cuda_core()
    stream = device.create_stream() if own_stream else None
    ours = with_cudalink(cases, make_calls(cases, convert), stream)
    return ours, with_cuda_core(cases, convert, stream or device.default_stream)


def addresses(own_stream=False):
    return cuda_core_row(make_cases(), torch.Tensor.data_ptr, own_stream)


def buffers(own_stream=False):
    device, by_address = start_cuda_core(), {}

    def move_to_buffer(tensor):
        buffer = device.allocate(tensor.nbytes, stream=device.default_stream)
        moved = torch.from_dlpack(buffer).view(tensor.dtype).copy_(tensor)
        by_address[moved.data_ptr()] = buffer
        return moved

    cases = [
        case._replace(inputs=list(map(move_to_buffer, case.inputs)), out=move_to_buffer(case.out))
        for case in make_cases()
    ]
    return cuda_core_row(cases, lambda tensor: by_address[tensor.data_ptr()], own_stream)


def numba_arrays():
    # numba-cuda 0.30 needs this name, which NumPy 2.5 has removed.
    numpy.row_stack = numpy.vstack
    from numba import cuda

    # The warning is about a small grid, and the check for it costs time.
    cuda.config.CUDA_LOW_OCCUPANCY_WARNINGS = False

    @cuda.jit
    def two_terms(x, y, out, a, count):
        i = cuda.grid(1)
        if i < count:
            out[i] = a * x[i] + y[i]

    cases = make_cases()
    calls = make_calls(cases, cuda.as_cuda_array)

    def run():
        for x, y, out, a, count, grid in calls:
            two_terms[grid, BLOCK](x, y, out, a, count)

    return with_cudalink(cases, calls), Contestant(run, cases)


def numpy_scalars():
    cases = make_cases()
    return with_cudalink(cases, make_calls(cases, real=numpy.float32, whole=numpy.int32)), first_row()


def explicit_stream():
    cases = make_cases()
    return with_cudalink(cases, make_calls(cases), torch.cuda.Stream()), first_row()


def mixed_frameworks():
    import cupy

    cases = make_cases()
    return with_cudalink(cases, [(x, cupy.asarray(y), *rest) for x, y, *rest in make_calls(cases)]), first_row()


def six_instances():
    cases = make_cases_of_six_dtypes()
    kernels = {dtype: load_kernel("dtypes.cu", f"typed<{name}>") for dtype, name in DTYPES.items()}
    calls = [(kernels[call[0].dtype], *call) for call in make_calls(cases)]

    def run():
        for kernel, x, y, out, a, count, grid in calls:
            kernel(x, y, out, a, count, grid=grid, block=BLOCK)

    return Contestant(run, cases), first_row()


def six_dtypes_for_void():
    cases, kernel = make_cases_of_six_dtypes(), load_kernel("dtypes.cu", "untyped")
    calls = [(list(DTYPES).index(call[0].dtype), *call) for call in make_calls(cases)]

    def run():
        for type_number, x, y, out, a, count, grid in calls:
            kernel(x, y, out, a, count, type_number, grid=grid, block=BLOCK)

    return Contestant(run, cases), first_row()


def dict_of_twenty():
    cases = make_cases(terms=5)
    members, parameters = load_kernel("structs.cu", "members"), load_kernel("structs.cu", "parameters")
    arrays = (*"vwxyz", "out")
    names = (*arrays, *"abcde", "count", *(f"{array}_step" for array in arrays), "first", "enabled")
    as_tuples = [((*case.tensors, *case.weights, case.count, *[1] * 6, 0, True), case.grid) for case in cases] * REPEATS
    as_dicts = [(dict(zip(names, values, strict=True)), grid) for values, grid in as_tuples]

    def with_dicts():
        for values, grid in as_dicts:
            members(values, grid=grid, block=BLOCK)

    def with_parameters():
        for values, grid in as_tuples:
            parameters(*values, grid=grid, block=BLOCK)

    return Contestant(with_dicts, cases), Contestant(with_parameters, cases)


def accessors():
    cases, kernel = make_cases(), load_kernel("structs.cu", "accessors")
    return with_cudalink(cases, make_calls(cases, lambda tensor: tensor.view(-1, BLOCK)), kernel=kernel), first_row()


def strided_view():
    cases, kernel, strided = make_cases(), load_kernel("structs.cu", "view"), cudalink.strided
    calls = [(torch.stack([x, y], dim=1)[:, 0], y, *rest) for x, y, *rest in make_calls(cases)]

    def run():
        for x, y, out, a, count, grid in calls:
            kernel(strided(x), y, out, a, count, 2, grid=grid, block=BLOCK)

    return Contestant(run, cases), first_row()


def dependent_launch():
    cases, kernel = make_cases(), load_kernel("plain.cuh", "two_terms")
    calls = make_calls(cases)

    def run():
        for x, y, out, a, count, grid in calls:
            kernel(x, y, out, a, count, grid=grid, block=BLOCK, pdl=True)

    return Contestant(run, cases), first_row()


class Row(NamedTuple):
    """A line of the table. `goal` is the most that cudalink's time may be, as a multiple of the peer's."""

    title: str
    peer: str
    goal: float | None
    make_contestants: Callable[[], tuple[Contestant, Contestant]]


THREE_TENSORS, EXTENSION, OURSELVES = "Three tensors and two scalars", "A pybind11 extension", "Our first row"
ROWS = {
    "tensors": Row(THREE_TENSORS, EXTENSION, 1.5, against_extension),
    "triton": Row(THREE_TENSORS, "Triton", None, against_triton),
    "driver": Row(THREE_TENSORS, "A bare `cuLaunchKernel`", None, against_driver),
    "twelve": Row("Six tensors and six scalars", EXTENSION, 1.8, twelve_arguments),
    "cupy": Row("CuPy's arrays", "`RawKernel`", 1.1, cupy_arrays),
    "addresses": Row("Addresses", "cuda.core", 1.3, addresses),
    "addresses_stream": Row("Addresses and a stream", "cuda.core", 1.3, lambda: addresses(own_stream=True)),
    "buffers": Row("cuda.core's Buffers", "cuda.core", 1.3, buffers),
    "buffers_stream": Row("cuda.core's Buffers and a stream", "cuda.core", 1.3, lambda: buffers(own_stream=True)),
    "numba": Row("numba's arrays", "numba", 1, numba_arrays),
    "numpy": Row("NumPy scalars", OURSELVES, 1.5, numpy_scalars),
    "stream": Row("An explicit stream", OURSELVES, 1.5, explicit_stream),
    "mixed": Row("PyTorch's and CuPy's arrays together", OURSELVES, 1.5, mixed_frameworks),
    "instances": Row("Six instances of a template in turn", OURSELVES, 1.5, six_instances),
    "void": Row("Six dtypes in turn for `void*`", OURSELVES, 1.5, six_dtypes_for_void),
    "dict": Row("A dict of 20 members", "The same as parameters", 1.5, dict_of_twenty),
    "accessors": Row("Three accessors of rank 2", OURSELVES, None, accessors),
    "strided": Row("A strided view", OURSELVES, None, strided_view),
    "pdl": Row("`pdl=True`", OURSELVES, None, dependent_launch),
}


def time_round(contestant):
    """Return the microseconds for each launch of a round that starts on an idle GPU."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    contestant.run()
    seconds = time.perf_counter() - start
    torch.cuda.synchronize()
    return 1e6 * seconds / (CASES * REPEATS)


def gives_right_results(contestant):
    for case in contestant.cases:
        case.out.zero_()
    time_round(contestant)
    return all(case.has_right_result() for case in contestant.cases)


def measure(row):
    """Return the median microseconds of cudalink and of the peer, which take turns at going first."""
    contestants = row.make_contestants()
    times = ([], [])
    for number in range(ROUNDS):
        for index in (number % 2, 1 - number % 2):
            times[index].append(time_round(contestants[index]))
    for name, contestant in zip(("cudalink", row.peer), contestants, strict=True):
        if not gives_right_results(contestant):
            sys.exit(f"{row.title}: {name} gives a wrong result")
    return [statistics.median(rounds) for rounds in times]


def measure_cells(row):
    """Return the cells of a row. A row that fails says why, so that older releases of cudalink can be measured too."""
    try:
        ours, theirs = measure(row)
    except Exception as error:
        print(f"{row.title}, against {row.peer}: {type(error).__name__}: {error}", file=sys.stderr)
        return row.title, "", row.peer, "", "", f"not measured: {type(error).__name__}"
    goal = ""
    if row.goal:
        goal = f"{row.goal}, {'met' if ours <= row.goal * theirs else 'missed'}"
    return row.title, f"{ours:.2f}", row.peer, f"{theirs:.2f}", f"{ours / theirs:.2f}", goal


def main(names):
    if unknown := set(names) - set(ROWS):
        sys.exit(f"No such row: {', '.join(unknown)}. Choose from: {', '.join(ROWS)}.")
    rows = [ROWS[name] for name in names or ROWS]
    if any(row.peer == EXTENSION for row in rows):
        start_extension_build()
    # The rows that need the extension come last, so that the other rows run while it builds.
    cells = {row: measure_cells(row) for row in sorted(rows, key=lambda row: row.peer == EXTENSION)}
    print("\n| Host time of one launch | cudalink (µs) | Peer | The peer (µs) | Ours over the peer's | Goal |")
    print("|---" * 6 + "|")
    for row in rows:
        print(f"| {' | '.join(cells[row])} |")


if __name__ == "__main__":
    main(sys.argv[1:])
