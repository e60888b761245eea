"""libNVVM, the compiler from NVVM IR (a form of LLVM IR) to PTX or LTO-IR.

The second half of this module works around one quirk. An LTO link silently drops every kernel that the IR does not list
in the array ``@llvm.used``. So before a compile to LTO-IR, cudalink finds such kernels and adds a small module that
lists them.
"""

import functools
import re
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from cudalink import formats
from cudalink.arch import KNOWN_ARCH_NUMBERS, Arch, Release
from cudalink.backends.base import Backend, Handle, Identity, Job, NativeFailure, Result, RunOptions, WorkerLost
from cudalink.errors import CompileError, CUDAError, catchable_as
from cudalink.formats.source import Source
from cudalink.formats.text import decode_log, release_in
from cudalink.options.program import ProgramOptions, check_for_nvvm, nvvm_flags
from cudalink.options.settings import OptionFlag, Settings
from cudalink.toolchain import libraries
from cudalink.typing import CompilerBackendType


class Nvvm(Backend):
    """The backend for libNVVM."""

    kind = CompilerBackendType.NVVM

    def identity(self) -> Identity:
        return Identity.of_library("nvvm")

    def check(self, job: Job) -> None:
        check_for_nvvm(job.settings)
        job.settings.check_extra_flags()

    def flags(self, job: Job) -> list[OptionFlag]:
        return nvvm_flags(job.settings, job.arch, lto=job.lto)

    def supported_archs(self) -> list[int]:
        return supported_archs()

    def run(self, job: Job, options: RunOptions) -> Result:
        """Compile the job. For LTO-IR, also keep every kernel through the link, and return the names of the kernels."""
        if not job.lto:
            return _compile(job)
        found = _find_kernels(job)
        if found.unlisted:
            keeper = _module_that_keeps(sorted(found.unlisted), like=job.sources[0].data)
            job = replace(job, sources=(*job.sources, keeper))
        names = sorted(name.decode("utf-8", "replace") for name in found.exported)
        return _compile(job)._replace(kernels=tuple(names))

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        from cudalink.backends import compile_errors

        error = compile_errors.explain_compile_failure(
            failure, job, compile_errors.FailedCompiler("nvvm", version, supported_archs, CompileError)
        )
        if isinstance(failure, WorkerLost):
            return error
        return catchable_as(error, "cuda.bindings.nvvm:nvvmError")

    def open(self, job: Job) -> Handle:
        program = _create_program(job)
        return Handle(program, lambda: _bindings().destroy_program(program))


def version() -> Release | None:
    """Return libNVVM's CUDA release, read from the comment at the top of its PTX. No function of libNVVM reports it."""
    return release_in(_compile_empty_module(90))


@functools.cache
def supported_archs() -> list[int]:
    """Return the numbers of the architectures that libNVVM accepts, found by trying each."""
    return [number for number in KNOWN_ARCH_NUMBERS if _compile_empty_module(number)]


def _bindings() -> ModuleType:
    """Load the libNVVM that cudalink chose, and return cuda-bindings' module for it."""
    libraries.load("nvvm")
    return import_module("cuda.bindings.nvvm")


def _compile(job: Job) -> Result:
    """Verify and compile the job's modules, or raise NativeFailure."""
    nvvm = _bindings()
    arguments = job.arguments
    program = _create_program(job)
    try:
        nvvm.verify_program(program, len(arguments), arguments)
        # libdevice does not pass verification, so it is added afterwards.
        for source in job.sources:
            if source.kind == "lazy":
                nvvm.lazy_add_module_to_program(program, source.data, len(source.data), source.name)
        nvvm.compile_program(program, len(arguments), arguments)
        return Result(_read_output(program, "compiled_result"), decode_log(_read_output(program, "program_log")))
    except nvvm.nvvmError as error:
        name = f"NVVM_{nvvm.Result(error.status).name}"
        raise NativeFailure(int(error.status), name, decode_log(_read_output(program, "program_log"))) from None
    finally:
        nvvm.destroy_program(program)


def _create_program(job: Job) -> int:
    """Return a new nvvmProgram that has the job's modules of IR, but not libdevice."""
    program: int = _bindings().create_program()
    for source in job.sources:
        if source.kind == "nvvm":
            _bindings().add_module_to_program(program, source.data, len(source.data), source.name)
    return program


def _read_output(program: int, what: str) -> bytes:
    """Return a program's "compiled_result" or its "program_log"."""
    buffer = bytearray(getattr(_bindings(), f"get_{what}_size")(program))
    if buffer:
        getattr(_bindings(), f"get_{what}")(program, buffer)
    return bytes(buffer)


def _compile_empty_module(number: int) -> bytes:
    """Return the PTX of an empty module for one architecture, or b"" if libNVVM refuses that architecture."""
    job = Job(Nvvm(), "nothing", "ptx", Arch(number), Settings.read(None, ProgramOptions), (_module_that_keeps([]),))
    try:
        return _compile(job).code
    except NativeFailure:
        return b""


# Finding the kernels of NVVM IR, and keeping them through an LTO link.

_NAME = rb'@(?:([-\w$.]++)|"([^"\n]*+)")'
_STRING_OR_COMMENT = rb'("[^"\n]*+"?)|;[^\n]*+'
_ANNOTATION = rb"(?m)^[ \t]*+!\d++ *+= *+(?:distinct )?!\{[^@\n]*+" + _NAME + rb"([^\n]*+)"
_IS_KERNEL = rb'!"kernel", *+i32 1\b'
_DEFINITION = rb"(?m)^[ \t]*+define\b([^@\n]*+)" + _NAME
_USED = rb'(?m)^[ \t]*+@"?llvm\.used"? *+=[^\[\n]*+\[[^\]\n]*+\]([^\]]*+)'
_DATA_LAYOUT = rb'(?m)^[ \t]*+target datalayout *+= *+"[^"\n]*+"'
_DEFAULT_LAYOUT = (
    b'target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-'
    b'f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"'
)


class _IrKernels(NamedTuple):
    """The kernels that NVVM IR defines.

    Attributes:
        exported: The kernels that are visible outside their module.
        unlisted: The exported kernels that ``@llvm.used`` does not list.
    """

    exported: set[bytes]
    unlisted: set[bytes]


def _find_kernels(job: Job) -> _IrKernels:
    """Return the kernels of all of the job's modules, whether those are text or bitcode."""
    exported: set[bytes] = set()
    unlisted: set[bytes] = set()
    bitcode = []
    for module in (source.data for source in job.sources if source.kind == "nvvm"):
        if formats.is_bitcode(module):
            bitcode.append(module)
        else:
            found = kernels_in_text(module)
            exported |= found.exported
            unlisted |= found.unlisted
    if bitcode:
        # cudalink cannot read bitcode, so it compiles the job to PTX and reads the kernels from that.
        symbols = formats.read_image(_compile(replace(job, target="ptx", lto=False)).code, "ptx").symbols
        if symbols is not None:
            in_bitcode = {name.encode() for name in symbols.kernels & symbols.defined} - exported
            exported |= in_bitcode
            if not all(b"llvm.used" in module for module in bitcode):
                unlisted |= in_bitcode
    return _IrKernels(exported, unlisted)


def kernels_in_text(text: bytes) -> _IrKernels:
    """Return the kernels of one module of IR that is given as text.

    A function is a kernel if it has the calling convention ``ptx_kernel``, or if the metadata annotates it as one.
    """
    # Remove the comments. Strings are matched too, and kept, because a semicolon in a string starts no comment.
    code = re.sub(_STRING_OR_COMMENT, rb"\1", text)
    annotated = set()
    for plain, quoted, rest in re.findall(_ANNOTATION, code):
        if re.search(_IS_KERNEL, rest):
            annotated.add(plain or quoted)
    exported = set()
    for prefix, plain, quoted in re.findall(_DEFINITION, code):
        name = plain or quoted
        is_kernel = b"ptx_kernel" in prefix or name in annotated
        if is_kernel and {b"internal", b"private"}.isdisjoint(prefix.split()):
            exported.add(name)
    used = {plain or quoted for listed in re.findall(_USED, code) for plain, quoted in re.findall(_NAME, listed)}
    return _IrKernels(exported, exported - used)


def _module_that_keeps(names: list[bytes], like: bytes = b"") -> Source:
    """Return a module of IR that only lists `names` in ``@llvm.used``. libNVVM merges the lists of all modules.

    The module gets the data layout of the module `like`, if that is text and declares a layout.
    """
    layout = _DEFAULT_LAYOUT
    if not formats.is_bitcode(like) and (match := re.search(_DATA_LAYOUT, like)):
        layout = match[0]
    lines = [layout, b'target triple = "nvptx64-nvidia-cuda"']
    lines += [b'declare void @"%s"()' % name for name in names]
    if names:
        listed = b", ".join(b'i8* bitcast (void ()* @"%s" to i8*)' % name for name in names)
        lines.append(b'@llvm.used = appending global [%d x i8*] [%s], section "llvm.metadata"' % (len(names), listed))
    major, minor, *_ = _bindings().ir_version()
    lines += [b"!nvvmir.version = !{!0}", b"!0 = !{i32 %d, i32 %d}\n" % (major, minor)]
    return Source("<kernels to keep>", "nvvm", b"\n".join(lines))
