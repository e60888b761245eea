"""The exceptions that cudalink raises, and `warn`, through which it gives every warning.

All of the exceptions derive from `CUDAError`. Most also derive from the built-in exception that cuda.core raises in the
same situation, so that code written for cuda.core still catches them. The package `cudalink` exports them all.
"""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar, cast

if TYPE_CHECKING:
    from cudalink.object_code import ObjectCode


@dataclass(frozen=True)
class Diagnostic:
    """One message from the log of a compiler or a linker.

    `CompileError`, `LinkError` and `BuildReport` list their `diagnostics` in the order of the log. In C++, a ``#line``
    directive changes the `file` and the `line`. Two diagnostics are equal if their first four attributes are equal.

    Attributes:
        file: The file that the message is about, or None if the message names no file.
        line: The line in that file, counted from 1, or None if the message names no line of your own. An error in
            inline assembly has no line, because it is found only in the generated PTX.
        severity: "error", "warning", "remark" or "note".
        message: The first line of the message, without its place and its severity.
        column: The character of the compiled line that the message points at, counted from 1, or None if the log does
            not show it. ``#line`` does not change the column.
        notes: For a message inside a template, the instantiations that led there, as diagnostics of severity "note".
            Each has the place that asked for the instantiation, so the last note is the nearest to your own code.

    Example:
        >>> source = '''template <class T> __device__ int size(T t) { return t.size; }
        ... #line 40 "model.py"
        ... __global__ void k(int *out) { *out = size(1); }'''
        >>> try:
        ...     Program(source, "c++", ProgramOptions(name="k.cu", arch=80)).compile("ptx")
        ... except CompileError as error:
        ...     first = error.diagnostics[0]
        >>> first.file, first.line, first.column, first.severity
        ('k.cu', 1, 54, 'error')
        >>> [(note.file, note.line, note.message) for note in first.notes]
        [('model.py', 40, 'instantiation of "int size(T) [with T=int]"')]
    """

    file: str | None
    line: int | None
    severity: str
    message: str
    column: int | None = field(default=None, compare=False)
    notes: tuple[Diagnostic, ...] = field(default=(), compare=False)


class CUDAError(Exception):
    """The base class of every exception that cudalink raises.

    The message names the input, the cause and the remedy. An error can be pickled with all of its attributes, so it
    can be passed from one process to another.

    Args:
        message: What went wrong.
        log: The native library's own text.

    Attributes:
        log: The complete log of the native library, or "" if there is none. The message may show only part of it.

    Example:
        >>> try:
        ...     Program("#error stop", "c++", ProgramOptions(arch=80)).compile("ptx")
        ... except CUDAError as error:
        ...     print("#error directive: stop" in error.log)
        True
    """

    # The exception classes of other packages that this class also derives from, as "module:Class". See `catchable_as`.
    _foreign: tuple[str, ...] = ()
    # The flags of the compile that failed, for CUDALINK_DUMP_DIR. They are empty if they are those of the planned job.
    _flags: tuple[str, ...] = ()

    def __init__(self, message: str = "", log: str = "") -> None:
        # A foreign base class may want other arguments, so its constructor is not called.
        Exception.__init__(self, message)
        self.log = log

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (_own_class(self), self._foreign, self.args), vars(self)


class InputError(CUDAError, ValueError):
    """A source, a link input, an option or an argument of a launch cannot be used as it was given.

    It is also a ValueError. The remedy is to change the call, and the message says how.

    Example:
        >>> try:
        ...     ProgramOptions(arch="fast")
        ... except InputError as error:
        ...     print(str(error).partition(".")[0])
        arch='fast' is not a GPU architecture
    """


class InputTypeError(CUDAError, TypeError):
    """An argument has the wrong type. It is also a TypeError."""


class ToolchainError(CUDAError, RuntimeError):
    """The CUDA libraries or the driver on this machine cannot do what was asked.

    It is also a RuntimeError. A library may be missing or too old, or the driver may have refused a call. Where
    installing a package would help, the message has the command. ``cudalink doctor`` shows what is installed.

    Example:
        >>> part = Program("__global__ void k() {}", "c++", ProgramOptions(arch=80)).compile("ltoir")
        >>> try:
        ...     Linker(part, backend="driver").link("cubin")
        ... except ToolchainError as error:
        ...     print("only nvJitLink can do LTO" in str(error))
        True
    """


class DriverError(ToolchainError):
    """The GPU driver refused a call.

    Attributes:
        status: The name of the driver's error code, such as "CUDA_ERROR_INVALID_VALUE".
    """

    status = ""


class ClosedError(CUDAError, RuntimeError):
    """A Program or Linker was used after `close()`. It is also a RuntimeError."""


class CompileError(CUDAError):
    """A compile failed, because the compiler refused the source or its options.

    NVRTC's failures have the subclass `NVRTCError`. libNVVM's can also be caught as cuda-bindings' `nvvmError`.

    Attributes:
        diagnostics: The messages in the log, as a list of `Diagnostic`.
        log: The compiler's complete log. If that is long, the error's message shows only the first errors.

    Example:
        >>> try:
        ...     Program("__global__ void k() { x = 1; }", "c++", ProgramOptions(arch=80)).compile("ptx")
        ... except CompileError as error:
        ...     print([(found.line, found.severity) for found in error.diagnostics])
        [(1, 'error')]
    """

    diagnostics: Sequence[Diagnostic] = ()
    # True if the compiler lacks the architecture, an option or one of NVIDIA's headers, so the source may be fine.
    _blames_toolchain = False


class NVRTCError(CompileError):
    """NVRTC refused a C++ source or its options.

    It is a `CompileError`, and so has `diagnostics` and `log`.

    Example:
        >>> try:
        ...     Program("__global__ void k() { x = 1; }", "c++", ProgramOptions(arch=80)).compile("ptx")
        ... except NVRTCError as error:
        ...     print(error.diagnostics[0].message)
        identifier "x" is undefined
    """


class LinkError(CUDAError, RuntimeError):
    """A link failed, or the linker reported success for a result that would have been wrong.

    It is also a RuntimeError. nvJitLink's own failures can also be caught as cuda-bindings' `nvJitLinkError`.

    Attributes:
        diagnostics: The messages in the log, as a list of `Diagnostic`.
        log: The linker's error log, or "" if cudalink found the fault itself.
        symbols: The mangled names of the functions and variables at fault, as a tuple: those that are undefined,
            defined twice, declared with different types, or missing from the result. It is empty if no symbol is known
            to be at fault. With link-time optimisation, the linker stops at the first such symbol.

    Example:
        >>> source = "__device__ int helper(); __global__ void k(int *p) { *p = helper(); }"
        >>> part = Program(source, "c++", ProgramOptions(arch=80, relocatable_device_code=True)).compile("cubin")
        >>> try:
        ...     Linker(part, options=LinkerOptions(arch=80)).link("cubin")
        ... except LinkError as error:
        ...     print(error.symbols)
        ('_Z6helperv',)
    """

    diagnostics: Sequence[Diagnostic] = ()
    symbols: tuple[str, ...] = ()

    def __init__(self, message: str = "", log: str = "", *, symbols: Sequence[str] = ()) -> None:
        CUDAError.__init__(self, message, log)
        self.symbols = tuple(symbols)


class CompileTimeout(CompileError, TimeoutError):
    """A compile took longer than its `timeout`, and was killed. It is also a TimeoutError."""


class LinkTimeout(LinkError, TimeoutError):
    """A link took longer than it was allowed, and was killed. It is also a TimeoutError."""


class NotRelocatable(LinkError, InputError):
    """A link failed because the linker left out an input that was not compiled as relocatable code."""


class ForbiddenMiss(CUDAError):
    """No cache or bundle had the build, and CUDALINK_ON_MISS=error forbids building it."""


class MissingFile(InputError, FileNotFoundError):
    """An input's file does not exist. It is also a FileNotFoundError."""


class MissingPackage(ToolchainError, ImportError):
    """An optional package is not installed. It is also an ImportError."""


class UnknownLanguage(InputError, RuntimeError):
    """A Program's code_type is not known. cuda.core raises a RuntimeError for that."""


class NotConstructible(InputTypeError, RuntimeError):
    """`ObjectCode(...)` was called in place of a `from_` method. cuda.core raises a RuntimeError for that."""


class BatchError(CUDAError):
    """Some programs of a `compile_many` call failed.

    It is raised after all of the programs have finished, so the results of the others are not lost.

    Attributes:
        results: One item for each program, in order: its ObjectCode, or None if it failed.
        errors: The exception of each program that failed, by the program's position.

    Example:
        >>> sources = ["__global__ void k() {}", "#error stop"]
        >>> try:
        ...     compile_many([Program(source, "c++", ProgramOptions(arch=80)) for source in sources], "ptx")
        ... except BatchError as error:
        ...     print([result is not None for result in error.results], list(error.errors))
        [True, False] [1]
    """

    results: list[ObjectCode | None]
    errors: dict[int, Exception]


class UnlikeNvccWarning(RuntimeWarning):
    """A warning about lines that NVRTC compiles differently from nvcc. It lists the remarks in a compile's log."""


_Error = TypeVar("_Error", bound=CUDAError)


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Give a warning that points at the caller's line: the nearest line on the stack that is outside cudalink."""
    frame = sys._getframe()
    level = 1
    # The frames of functools are those of cudalink's cached properties.
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("cudalink", "functools"):
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)


def catchable_as(error: _Error, foreign: str) -> _Error:
    """Return a copy of `error` that can also be caught as another package's exception, named as ``module:Class``.

    Code written for cuda.core catches the exceptions of cuda-bindings, such as `nvJitLinkError`. Our classes cannot
    simply derive from those, because `import cudalink` would then import CUDA. So a class with both bases is made when
    such an error is raised.
    """
    if foreign in error._foreign:
        return error
    copy = _restore(_own_class(error), (*error._foreign, foreign), error.args)
    vars(copy).update(vars(error))
    return copy


def _own_class(error: _Error) -> type[_Error]:
    """Return the class of this module that `error` has, without the bases that `catchable_as` added."""
    if error._foreign:
        return type(error).__bases__[0]
    return type(error)


def _restore(cls: type[_Error], foreign: tuple[str, ...], args: tuple[object, ...]) -> _Error:
    """Make an error of class `cls` with the `foreign` base classes added. Unpickling an error calls this."""
    # Stored pickles name this function, so it has to keep its name and its module.
    if foreign:
        cls = cast("type[_Error]", _with_foreign_bases(cast("type", cls), foreign))
    return cls(*map(str, args))


@functools.cache
def _with_foreign_bases(cls: type, foreign: tuple[str, ...]) -> type:
    """Return a subclass of `cls` and of the `foreign` classes, which has the same name as `cls`."""
    bases = [cls]
    for path in foreign:
        module, name = path.split(":")
        bases.append(getattr(import_module(module), name))
    return type(cls.__name__, tuple(bases), {"_foreign": foreign, "__module__": cls.__module__})
