"""Every exception that cudalink raises, and the one way it warns."""

from __future__ import annotations

import functools
import sys

from cudalink.records import Frozen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any, TypeVar

    E = TypeVar("E", bound="CUDAError")


class Diagnostic(Frozen):
    """One message of a compiler. `severity` is "error", "warning", "remark" or "note"."""

    file: str | None
    line: int | None
    severity: str
    message: str


class CUDAError(Exception):
    """The base of all cudalink errors. `log` is the native library's own text, or empty."""

    _foreign: tuple[str, ...] = ()

    def __init__(self, message: str = "", log: str = "") -> None:
        Exception.__init__(self, message)  # not super(): a foreign base may want other arguments
        self.log = log

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (_own_class(self), self._foreign, self.args), vars(self)


class InputError(CUDAError, ValueError):
    """A source, an input or an option cannot be used as given."""


class InputTypeError(CUDAError, TypeError):
    """An argument has the wrong type."""


class ToolchainError(CUDAError, RuntimeError):
    """What is installed cannot do what was asked."""


class ClosedError(CUDAError, RuntimeError):
    """A Program or Linker was used after `close()`."""


class CompileError(CUDAError):
    """A compiler refused the source. `diagnostics` is its log, parsed."""

    diagnostics: Sequence[Diagnostic] = ()


class NVRTCError(CompileError):
    """NVRTC refused the source or its options."""


class LinkError(CUDAError, RuntimeError):
    """A link failed, or its result would have been wrong."""

    diagnostics: Sequence[Diagnostic] = ()


class BatchError(CUDAError):
    """Some programs of a `compile_many` call failed.

    `results` has one item per program, None where it failed; `errors` maps those positions to their exceptions.
    """

    results: list[Any]
    errors: dict[int, Exception]


def also(error: E, foreign: str) -> E:
    """Copy `error` so that it can also be caught as another package's exception, named as ``module:Class``."""
    copy: E = _restore(_own_class(error), (*error._foreign, foreign), error.args)
    vars(copy).update(vars(error))
    return copy


def _own_class(error: CUDAError) -> type[CUDAError]:
    return type(error).__bases__[0] if error._foreign else type(error)


def _restore(cls: type[CUDAError], foreign: tuple[str, ...], args: tuple[object, ...]) -> Any:
    blended = _blend(cls, foreign) if foreign else cls  # type: ignore[arg-type]
    return blended(*map(str, args))


@functools.cache
def _blend(cls: type[CUDAError], foreign: tuple[str, ...]) -> type[CUDAError]:
    # Made on demand, because naming the bindings' classes at import would import CUDA.
    from importlib import import_module

    bases = [getattr(import_module(module), name) for module, name in (spec.split(":") for spec in foreign)]
    return type(cls.__name__, (cls, *bases), {"_foreign": foreign, "__module__": cls.__module__})


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the nearest line outside this package."""
    import warnings

    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "cudalink":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
