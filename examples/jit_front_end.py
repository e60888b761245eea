"""A small JIT front end: a Python expression becomes a device function, and is linked into a fixed kernel.

It emits LTO-IR where nvJitLink can inline the function, and PTX where only the driver's linker is to be had.
Usage: python jit_front_end.py [ARCH]
"""

import ast
import sys

from cudalink import Linker, Program, ProgramOptions

KERNEL = '__device__ float f(float); extern "C" __global__ void map(float *x) { x[threadIdx.x] = f(x[threadIdx.x]); }'
OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


def to_cxx(node):
    match node:
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return f"({to_cxx(left)} {OPERATORS[type(op)]} {to_cxx(right)})"
        case ast.Constant(int() | float() as value):
            return f"{float(value)}f"
        case ast.Name("x"):
            return "x"
    raise SyntaxError(f"not supported: {ast.unparse(node)}")


def jit(expression, arch=None):
    function = f"__device__ float f(float x) {{ return {to_cxx(ast.parse(expression, mode='eval').body)}; }}"
    target = "ltoir" if Linker.which_backend() == "nvJitLink" else "ptx"
    options = ProgramOptions(arch=arch, relocatable_device_code=True)
    parts = [Program(source, "c++", options).compile(target) for source in (KERNEL, function)]
    return target, Linker(*parts).link("cubin")


if __name__ == "__main__":
    target, cubin = jit("3 * x * x + 1", *sys.argv[1:2])
    print(f"linked from {target}: {cubin.info.kernels}")
