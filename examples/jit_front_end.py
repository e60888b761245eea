"""A small JIT front end: a Python function becomes a device function, and is linked into a fixed kernel.

It has two code generators, for C++ and for NVVM IR. It emits LTO-IR where nvJitLink can inline the function, and PTX
where only the driver's linker is available. A mistake in the Python function is reported at its Python line.
Usage: python jit_front_end.py [ARCH]
"""

import ast
import inspect
import json
import os
import struct
import sys
import textwrap

from cudalink import CompileError, Linker, LinkError, Program, ProgramOptions

KERNEL = """extern "C" __device__ float f(float);
extern "C" __global__ void map(float *x) { x[threadIdx.x] = f(x[threadIdx.x]); }"""
IR_HEAD = """target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-\
f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}"""
# Each operator in C++, and in NVVM IR.
OPERATORS = {ast.Add: ("+", "fadd"), ast.Sub: ("-", "fsub"), ast.Mult: ("*", "fmul"), ast.Div: ("/", "fdiv")}


class JitError(Exception):
    """The Python function cannot be compiled."""

    def __init__(self, file, line, problem):
        super().__init__(f"{file}:{line}: {problem}")


class Generator:
    """Walks a function of one float, which has assignments and a return. A subclass writes the code for each step."""

    def __init__(self, function):
        lines, first_line = inspect.getsourcelines(function)
        # The file's name goes into the source, and so into the key. A whole path would miss the cache after a move.
        self.file = os.path.basename(inspect.getsourcefile(function))
        self.tree = ast.increment_lineno(ast.parse(textwrap.dedent("".join(lines))), first_line - 1).body[0]
        self.values = {self.tree.args.args[0].arg: self.parameter}
        self.body = []
        # This has the line of the first call of each external function, by its symbol.
        self.calls = {}

    def source(self):
        for statement in self.tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    self.values[name] = self.value_of(value)
                case ast.Return(ast.expr() as value):
                    return self.finish(self.value_of(value))
                case _:
                    raise JitError(self.file, statement.lineno, "this statement is not supported")
        raise JitError(self.file, self.tree.lineno, "the function returns nothing")

    def value_of(self, node):
        match node:
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                return self.binary(OPERATORS[type(operator)], self.value_of(left), self.value_of(right), node.lineno)
            case ast.Call(ast.Name(name), [argument], []):
                return self.call(name, self.value_of(argument), node.lineno)
            case ast.Constant(int() | float() as number):
                return self.constant(float(number))
            case ast.Name(name) if name in self.values:
                return self.values[name]
        raise JitError(self.file, node.lineno, f"{ast.unparse(node)} is not supported")


class CppGenerator(Generator):
    language, parameter = "c++", "x"

    def constant(self, number):
        return f"{number}f"

    def binary(self, operator, left, right, line):
        return self.emit(f"{left} {operator[0]} {right}", line)

    def call(self, name, argument, line):
        return self.emit(f"{name}f({argument})", line)

    def emit(self, expression, line):
        # With #line, the compiler's messages and the code's line information name the Python file.
        variable = f"v{len(self.body)}"
        self.body.append(f"#line {line} {json.dumps(self.file, ensure_ascii=False)}\nfloat {variable} = {expression};")
        return variable

    def finish(self, result):
        return "\n".join(['extern "C" __device__ float f(float x) {', *self.body, f"return {result}; }}"])


class IrGenerator(Generator):
    language, parameter = "nvvm", "%x"

    def constant(self, number):
        # The IR writes a float as the bits of the equal double.
        (rounded,) = struct.unpack("f", struct.pack("f", number))
        return f"0x{struct.pack('>d', rounded).hex()}"

    def binary(self, operator, left, right, line):
        return self.emit(f"{operator[1]} float {left}, {right}")

    def call(self, name, argument, line):
        # The math functions of NVVM IR are in libdevice.
        self.calls.setdefault(f"__nv_{name}f", line)
        return self.emit(f"call float @__nv_{name}f(float {argument})")

    def emit(self, instruction):
        variable = f"%v{len(self.body)}"
        self.body.append(f"{variable} = {instruction}")
        return variable

    def finish(self, result):
        declarations = [f"declare float @{symbol}(float)" for symbol in self.calls]
        return "\n".join([IR_HEAD, *declarations, "define float @f(float %x) {", *self.body, f"ret float {result} }}"])


def jit(function, generator_class, arch=None):
    """Return the cubin of the kernel `map`, which applies the function to each element of an array."""
    generator = generator_class(function)
    target = "ltoir" if Linker.which_backend() == "nvJitLink" else "ptx"
    options = ProgramOptions(name=function.__name__, arch=arch, relocatable_device_code=True)
    options.use_libdevice = generator.language == "nvvm"
    try:
        generated = Program(generator.source(), generator.language, options).compile(target)
        kernel = Program(KERNEL, "c++", ProgramOptions(arch=arch, relocatable_device_code=True)).compile(target)
        return Linker(kernel, generated).link("cubin")
    except CompileError as error:
        for found in error.diagnostics:
            if found.severity == "error" and found.file == generator.file:
                raise JitError(found.file, found.line, found.message) from error
        raise
    except LinkError as error:
        # IR has no #line, and an unknown function shows only at the link. So the symbol leads back to the Python line.
        for symbol in generator.calls.keys() & error.symbols:
            raise JitError(generator.file, generator.calls[symbol], f"{symbol} is undefined") from error
        raise


def hypotenuse(x):
    square = x * x + 9
    return sqrt(square)  # noqa: F821


def misspelt(x):
    square = x * x + 9
    return sqroot(square)  # noqa: F821


if __name__ == "__main__":
    for generator_class in (CppGenerator, IrGenerator):
        cubin = jit(hypotenuse, generator_class, *sys.argv[1:2])
        print(f"{generator_class.language}: {cubin.info.kernels}, linked by {cubin.report.backend}")
        try:
            jit(misspelt, generator_class, *sys.argv[1:2])
        except JitError as error:
            print(f"{generator_class.language}: {error}")
