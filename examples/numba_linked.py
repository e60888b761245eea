"""A numba-cuda kernel that calls into a .cu file. Set CUDALINK_CACHE_DIR to cache it across runs. Needs a GPU."""

import pathlib

import numpy
from numba import cuda

import cudalink.integrations.numba

cudalink.integrations.numba.install()

cube = cuda.declare_device("cube", "int32(int32)")


@cuda.jit(link=[str(pathlib.Path(__file__).with_suffix(".cu"))])
def apply(values):
    values[cuda.grid(1)] = cube(values[cuda.grid(1)])


values = cuda.to_device(numpy.arange(4, dtype=numpy.int32))
apply[1, 4](values)
print(values.copy_to_host().tolist(), cudalink.integrations.numba.counters())
