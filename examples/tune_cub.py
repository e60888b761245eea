"""Tune a CUB kernel: compile its variants, prune them by their resources, and time the rest if there is a GPU."""

import ctypes
import itertools

from cudalink import InputError, Program, ProgramOptions, compile_each

SOURCE = """#include <cub/block/block_reduce.cuh>
extern "C" __global__ void __launch_bounds__(WIDTH, 1024 / WIDTH) total(const int *values, int *sum) {
    using Reduce = cub::BlockReduce<int, WIDTH>;
    __shared__ Reduce::TempStorage storage;
    int own[DEPTH];
    _Pragma("unroll") for (int i = 0; i < DEPTH; ++i) own[i] = values[(blockIdx.x * DEPTH + i) * WIDTH + threadIdx.x];
    int block_sum = Reduce(storage).Sum(own);
    if (threadIdx.x == 0) atomicAdd(sum, block_sum);
}"""
COUNT = 1 << 26
MOST_REGISTERS = 32
SETTINGS = [{"WIDTH": width, "DEPTH": depth} for width, depth in itertools.product((128, 512), (1, 8, 64))]


def survivors(arch):
    programs = (Program(SOURCE, "c++", ProgramOptions(arch=arch, define_macro=macros)) for macros in SETTINGS)
    for outcome in compile_each(programs, "cubin", timeout=120):
        if outcome.error:
            print(outcome.error)
            continue
        used = outcome.code.info.resources["total"]
        keep = used.stack_frame == 0 and used.registers <= MOST_REGISTERS
        print(SETTINGS[outcome.index], f"{used.registers} registers:", "kept" if keep else "pruned")
        if keep:
            yield SETTINGS[outcome.index], outcome.code


def call(function, *arguments):
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status!r}")
    return results[0] if results else None


def fastest(variants):
    from cuda.bindings import driver

    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, 0))
    values, total = call(driver.cuMemAlloc, 4 * COUNT), call(driver.cuMemAlloc, 4)
    call(driver.cuMemsetD32, values, 1, COUNT)
    start, end = call(driver.cuEventCreate, 0), call(driver.cuEventCreate, 0)
    arguments = ((int(values), int(total)), (ctypes.c_void_p, ctypes.c_void_p))

    def milliseconds(macros, code):
        kernel = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, code.code), b"total")
        blocks = COUNT // (macros["WIDTH"] * macros["DEPTH"])
        # The first launch warms up, and the second is timed.
        for _ in range(2):
            call(driver.cuMemsetD32, total, 0, 1)
            call(driver.cuEventRecord, start, 0)
            call(driver.cuLaunchKernel, kernel, blocks, 1, 1, macros["WIDTH"], 1, 1, 0, 0, arguments, 0)
            call(driver.cuEventRecord, end, 0)
        found = ctypes.c_int()
        call(driver.cuMemcpyDtoH, ctypes.addressof(found), total, 4)
        assert found.value == COUNT
        return call(driver.cuEventElapsedTime, start, end)

    return min(((milliseconds(macros, code), macros) for macros, code in variants), key=lambda timed: timed[0])


try:
    Program("", "c++")
except InputError:
    print(f"There is no GPU to time the {len(list(survivors('sm_90')))} that are left.")
else:
    best_time, best = fastest(list(survivors(None)))
    print(f"The fastest is {best}, at {best_time:.3f} ms.")
