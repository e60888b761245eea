"""Launch through cuda-bindings alone, which starts sooner than cuda.core. This also reads a __device__ variable."""

import array
import ctypes

from cuda.bindings import driver

from cudalink import Program

SOURCE = """
__device__ int calls;
extern "C" __global__ void square(int *out) {
    out[threadIdx.x] = threadIdx.x * threadIdx.x;
    atomicAdd(&calls, 1);
}"""


def call(function, *arguments):
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status!r}")
    return results[0] if results else None


def read_ints(address, count):
    values = array.array("i", [0] * count)
    call(driver.cuMemcpyDtoH, values, address, values.itemsize * count)
    return values.tolist()


call(driver.cuInit, 0)
call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, 0))

# A name expression gives the symbol of a variable, whatever its namespace.
cubin = Program(SOURCE, "c++").compile("cubin", ["&calls"])
module = call(driver.cuModuleLoadData, cubin.code)
kernel = call(driver.cuModuleGetFunction, module, b"square")

out = call(driver.cuMemAlloc, 16)
call(driver.cuLaunchKernel, kernel, 1, 1, 1, 4, 1, 1, 0, 0, ((int(out),), (ctypes.c_void_p,)), 0)
print(read_ints(out, 4))
print("calls:", *read_ints(call(driver.cuModuleGetGlobal, module, cubin.symbol_mapping["&calls"]), 1))
