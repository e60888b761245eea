"""A kernel that is built at run time, unless the bundle in this package has it."""

from importlib import resources

from cudalink import Linker, Program, ProgramOptions
from cudalink.utils import Bundle

KERNEL = """#include <cuda_fp16.h>
#include <gain.h>
__device__ int offset();
template <int N> __global__ void amplify(int *out) {
    out[threadIdx.x] = GAIN * __half2int_rn(__int2half_rn(threadIdx.x)) + N * offset();
}"""
HELPER = "__device__ int offset() { return 100; }"
NAME = "amplify<2>"


def build(*, use_bundle=True):
    """The architecture is the GPU's, or the one that `cudalink bundle record` names."""
    files = resources.files(__name__)
    cache = Bundle(files / "kernels.bundle") if use_bundle else False
    options = ProgramOptions(include_path=str(files / "include"))
    kernel = Program(KERNEL, "c++", options).compile("ltoir", [NAME], cache=cache)
    helper = Program(HELPER, "c++", options).compile("ltoir", cache=cache)
    return Linker(kernel, helper).link("cubin", cache=cache)
