"""Tune a CUB kernel: compile its variants, prune them by their occupancy, and with a GPU and CuPy time the rest."""

import itertools

from cudalink import InputError, Kernel, Program, ProgramOptions, compile_each

SOURCE = """#include <cub/block/block_reduce.cuh>
__global__ void __launch_bounds__(WIDTH, 1024 / WIDTH) total(const int *values, int *sum) {
    using Reduce = cub::BlockReduce<int, WIDTH>;
    __shared__ Reduce::TempStorage storage;
    int own[DEPTH];
    _Pragma("unroll") for (int i = 0; i < DEPTH; ++i) own[i] = values[(blockIdx.x * DEPTH + i) * WIDTH + threadIdx.x];
    int block_sum = Reduce(storage).Sum(own);
    if (threadIdx.x == 0) atomicAdd(sum, block_sum);
}"""
COUNT = 1 << 26
SETTINGS = [{"WIDTH": width, "DEPTH": depth} for width, depth in itertools.product((128, 512), (1, 8, 64))]


def survivors(arch):
    programs = (Program(SOURCE, "c++", ProgramOptions(arch=arch, define_macro=macros)) for macros in SETTINGS)
    for outcome in compile_each(programs, "cubin", timeout=120):
        if outcome.error:
            print(outcome.error)
            continue
        macros, kernel = SETTINGS[outcome.index], Kernel(outcome.code, "total")
        occupancy = kernel.occupancy(macros["WIDTH"]).fraction
        keep = kernel.resources.stack_frame == 0 and occupancy == 1
        print(macros, f"{occupancy:.0%} occupancy:", "kept" if keep else "pruned")
        if keep:
            yield macros, kernel


def milliseconds(macros, kernel):
    import cupy
    from cupyx.profiler import benchmark

    values, total = cupy.ones(COUNT, cupy.int32), cupy.zeros(1, cupy.int32)
    shape = {"grid": COUNT // (macros["WIDTH"] * macros["DEPTH"]), "block": macros["WIDTH"]}
    kernel(values, total, **shape)
    assert total.item() == COUNT
    return 1e3 * benchmark(kernel, (values, total), shape, n_repeat=10, name="total").gpu_times.min()


try:
    Program("", "c++")
except InputError:
    print(f"There is no GPU to time the {len(list(survivors('sm_90')))} that are left.")
else:
    timed = [(milliseconds(macros, kernel), str(macros)) for macros, kernel in list(survivors(None))]
    print("The fastest is {1}, at {0:.3f} ms.".format(*min(timed)))
