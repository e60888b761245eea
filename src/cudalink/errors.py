"""Every exception that cudalink raises, and the one way it warns."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar, cast

if TYPE_CHECKING:
    from cudalink.object_code import ObjectCode


@dataclass(frozen=True)
class Diagnostic:
    """One message of a compiler. `severity` is "error", "warning", "remark" or "note"."""

    file: str | None
    line: int | None
    severity: str
    message: str


class CUDAError(Exception):
    """The base of all cudalink errors. `log` is the native library's own text, or empty."""

    _foreign: tuple[str, ...] = ()

    def __init__(self, message: str = "", log: str = "") -> None:
        # A foreign base class may want other arguments, so its constructor is passed over.
        Exception.__init__(self, message)
        self.log = log

    def __reduce__(self) -> tuple[object, ...]:
        return _restore, (_own_class(self), self._foreign, self.args), vars(self)


class InputError(CUDAError, ValueError):
    """A source, an input or an option cannot be used as given."""


class InputTypeError(CUDAError, TypeError):
    """An argument has the wrong type."""


class ToolchainError(CUDAError, RuntimeError):
    """What is installed cannot do what was asked."""


class DriverError(ToolchainError):
    """The driver refused a call. `status` is the name of its answer."""

    status = ""


class ClosedError(CUDAError, RuntimeError):
    """A Program or Linker was used after `close()`."""


class CompileError(CUDAError):
    """A compiler refused the source. `diagnostics` is its log, parsed."""

    diagnostics: Sequence[Diagnostic] = ()
    # True if the compiler lacks the architecture, an option or one of NVIDIA's headers, and never judged the source.
    _blames_toolchain = False


class NVRTCError(CompileError):
    """NVRTC refused the source or its options."""


class LinkError(CUDAError, RuntimeError):
    """A link failed, or its result would have been wrong."""

    diagnostics: Sequence[Diagnostic] = ()


class CompileTimeout(CompileError, TimeoutError):
    """A compile took longer than it was allowed."""


class LinkTimeout(LinkError, TimeoutError):
    """A link took longer than it was allowed."""


class NotRelocatable(LinkError, InputError):
    """A link failed because the linker left out an input."""


class ForbiddenMiss(CUDAError):
    """CUDALINK_ON_MISS=error kept a build from running."""


class MissingFile(InputError, FileNotFoundError):
    """An input's file does not exist."""


class MissingPackage(ToolchainError, ImportError):
    """An optional package is not installed."""


class UnknownLanguage(InputError, RuntimeError):
    """A Program's code_type is not known. cuda.core raises a RuntimeError for that."""


class NotConstructible(InputTypeError, RuntimeError):
    """ObjectCode was called. cuda.core raises a RuntimeError for that."""


class BatchError(CUDAError):
    """Some programs of a `compile_many` call failed.

    `results` has one item per program, None where it failed; `errors` maps those positions to their exceptions.
    """

    results: list[ObjectCode | None]
    errors: dict[int, Exception]


_Error = TypeVar("_Error", bound=CUDAError)


def catchable_as(error: _Error, foreign: str) -> _Error:
    """Copy `error` so that it can also be caught as another package's exception, named as ``module:Class``."""
    if foreign in error._foreign:
        return error
    copy = _restore(_own_class(error), (*error._foreign, foreign), error.args)
    vars(copy).update(vars(error))
    return copy


def _own_class(error: _Error) -> type[_Error]:
    if error._foreign:
        return type(error).__bases__[0]
    return type(error)


def _restore(cls: type[_Error], foreign: tuple[str, ...], args: tuple[object, ...]) -> _Error:
    # Stored pickles name this function: it has to keep its name and its module.
    if foreign:
        cls = cast("type[_Error]", _blend(cast("type", cls), foreign))
    return cls(*map(str, args))


@functools.cache
def _blend(cls: type, foreign: tuple[str, ...]) -> type:
    """A subclass of ours and of the foreign classes. Naming the bindings' classes at import would import CUDA."""
    bases = [cls]
    for path in foreign:
        module, name = path.split(":")
        bases.append(getattr(import_module(module), name))
    return type(cls.__name__, tuple(bases), {"_foreign": foreign, "__module__": cls.__module__})


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the nearest line outside this package."""
    frame = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "cudalink":
        frame = frame.f_back
        level += 1
    warnings.warn(message, category, stacklevel=level)
