"""With --warm-up or --no-launch, this only builds the kernel."""

import array
import ctypes
import sys

import gain


def call(function, *arguments):
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status!r}")
    return results[0] if results else None


def launch(cubin):
    from cuda.bindings import driver

    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, 0))
    module = call(driver.cuModuleLoadData, cubin.code)
    kernel = call(driver.cuModuleGetFunction, module, cubin.symbol_mapping[gain.NAME])
    out = call(driver.cuMemAlloc, 16)
    call(driver.cuLaunchKernel, kernel, 1, 1, 1, 4, 1, 1, 0, 0, ((int(out),), (ctypes.c_void_p,)), 0)
    values = array.array("i", [0] * 4)
    call(driver.cuMemcpyDtoH, values, out, 16)
    return values.tolist()


cubin = gain.build(use_bundle="--warm-up" not in sys.argv)
print(cubin.info.arch if sys.argv[1:] else launch(cubin))
