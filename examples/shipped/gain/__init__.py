"""A kernel that is built at run time, unless the bundle in this package has it."""

from importlib import resources

from cudalink import Linker, Program, ProgramOptions
from cudalink.utils import Bundle

KERNEL = """#include <cuda_fp16.h>
#include <gain.h>
__device__ int offset();
__device__ int out[4];
template <int N> __global__ void amplify() {
    out[threadIdx.x] = GAIN * __half2int_rn(__int2half_rn(threadIdx.x)) + N * offset();
}"""
HELPER = "__device__ int offset() { return 100; }"
NAME = "amplify<2>"

FILES = resources.files(__name__)
BUNDLE = Bundle(FILES / "kernels.bundle")


def build():
    """With no arch in the options, that is the GPU's, or the one that `cudalink bundle record` names."""
    options = ProgramOptions(include_path=str(FILES / "include"))
    kernel = Program(KERNEL, "c++", options).compile("ltoir", [NAME], cache=BUNDLE)
    helper = Program(HELPER, "c++", options).compile("ltoir", cache=BUNDLE)
    return Linker(kernel, helper).link("cubin", cache=BUNDLE)
