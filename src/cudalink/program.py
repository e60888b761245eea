"""Program: one source, and how to compile it."""

from __future__ import annotations

import threading

from cudalink import object_code
from cudalink.cache import lookup, settings
from cudalink.errors import ClosedError, InputError, InputTypeError, also, warn
from cudalink.options import program as program_options
from cudalink.options.program import ProgramOptions
from cudalink.options.values import string
from cudalink.plans import Plan, read_target
from cudalink.plans import compile as plans
from cudalink.toolchain import driver
from cudalink.typing import CompilerBackendType, ObjectCodeFormatType, PCHStatusType, SourceCodeType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any, Self

    from cudalink.backends.job import Result, Source
    from cudalink.cache.settings import CacheArgument
    from cudalink.linker import Linker
    from cudalink.options.values import Values

__all__ = ["Program", "ProgramOptions"]

# PTX is assembled by the linker, which has these options in common with the compiler.
_LINKER_FIELDS = (
    "name", "arch", "max_register_count", "time", "link_time_optimization", "debug", "lineinfo", "ftz", "prec_div",
    "prec_sqrt", "fma", "split_compile", "ptxas_options", "no_cache", "extra_flags",
)  # fmt: skip


class Program:
    """Source in CUDA C++ ("c++"), NVVM IR ("nvvm", text or bitcode) or PTX ("ptx").

    The options are copied. `headers` maps include names to their text, and is searched before the disk.
    A Program can be compiled many times, and from several threads.
    """

    def __init__(
        self,
        code: str | bytes | bytearray,
        code_type: SourceCodeType | str,
        options: ProgramOptions | None = None,
        *,
        headers: Mapping[str, str | bytes] | None = None,
    ) -> None:
        self._kind = kind = str(code_type).lower()
        if kind not in ("c++", "ptx", "nvvm"):
            error = InputError(f"Unsupported code_type={code_type!r}. Choose from: c++, ptx, nvvm.")
            raise also(error, "builtins:RuntimeError")
        self._values = values = program_options.snapshot(options)
        self._name = name = values.get("name", program_options.DEFAULT_NAME)
        self._sources: tuple[Source, ...] | None = (plans.read_source(code, name, kind),)
        if headers or "extra_sources" in values:
            self._sources += _companions(kind, values, headers or {})
        self._linker = _assembler(self._sources[0], values) if kind == "ptx" else None
        if self._linker is None:
            self._arch = driver.resolve_arch(values.get("arch"))
        self._pch_status: str | None = None
        self._native: Any = None
        self._lock = threading.Lock()

    def _plan(self, target_type: object, name_expressions: object = ()) -> Plan:
        sources = self._sources
        if sources is None:
            raise ClosedError("This Program has been closed.")
        if self._linker is not None:
            return self._linker._plan(read_target(target_type, ("cubin", "ptx"), "PTX"))
        if self._kind == "nvvm":
            return plans.plan_nvvm(sources, self._values, self._arch, target_type)
        return plans.plan_nvrtc(sources, self._values, self._arch, target_type, name_expressions)

    def compile(
        self,
        target_type: ObjectCodeFormatType | str,
        name_expressions: Sequence[str | bytes] = (),
        logs: Any = None,
        *,
        cache: CacheArgument = None,
    ) -> object_code.ObjectCode:
        """Compile to "cubin", "ptx" or "ltoir". NVVM IR has no cubin target, and PTX has no other.

        `name_expressions` are C++ names, such as ``"scale<float>"``, to instantiate and to find in the result.
        `logs` has a ``write`` method, which is called only if the compiler said something.
        `cache` is a store, False for none, or None for the default.
        """
        if logs is not None and not hasattr(logs, "write"):
            raise InputTypeError(f"logs must have a write() method, which {type(logs).__name__} does not.")
        self._pch_status = None
        plan = self._plan(target_type, name_expressions)
        result = lookup.build(plan, settings.resolve(cache))
        self._note(result, logs)
        return plan.wrap(result)

    def _note(self, result: Result, logs: Any = None) -> None:
        self._pch_status = result.pch_status
        if logs is not None and result.log.strip():
            logs.write(result.log)

    @property
    def pch_status(self) -> PCHStatusType | None:
        """Whether the latest compile wrote a precompiled header. None unless `pch` or `create_pch` is set."""
        return PCHStatusType(self._pch_status) if self._pch_status else None

    @property
    def backend(self) -> CompilerBackendType:
        """The library that compiles this program."""
        if self._linker is not None:
            return self._linker.backend
        return CompilerBackendType.NVVM if self._kind == "nvvm" else CompilerBackendType.NVRTC

    @property
    def handle(self) -> Any:
        """A native handle that holds the source, for the caller's own use: `compile` works on others. 0 once closed."""
        if self._linker is not None:
            return self._linker.handle
        with self._lock:
            if self._sources is None:
                return 0
            if self._native is None:
                from cudalink.plans.handles import Handle

                self._native = Handle(self._plan("ltoir" if self._values.get("link_time_optimization") else "ptx"))
            return self._native.value

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._sources is None

    def close(self) -> None:
        """Let go of the source. A compile that is under way finishes."""
        with self._lock:
            self._sources = self._native = None
        if self._linker is not None:
            self._linker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Program backend='{self.backend}'>"


def _companions(kind: str, values: Values, headers: Mapping[str, str | bytes]) -> tuple[Source, ...]:
    if "extra_sources" in values and kind != "nvvm":
        raise InputError(f"extra_sources is not supported for {kind}: it takes NVVM IR modules. Use a Linker.")
    if headers and kind != "c++":
        raise InputError(f"headers= is for C++, not {kind}.")
    if not hasattr(headers, "items"):
        raise InputTypeError(f"headers must map names to text, not be a {type(headers).__name__}.")
    return (
        *(plans.read_source(text, label, "nvvm") for label, text in values.get("extra_sources", ())),
        *(plans.read_source(text, string("headers", label), "header") for label, text in headers.items()),
    )


def _assembler(source: Source, values: Values) -> Linker:
    from cudalink.linker import Linker, LinkerOptions

    if values.get("numba_debug"):
        warn("numba_debug is ignored for PTX, which goes to the linker.", UserWarning)
    if values.get("relocatable_device_code"):
        warn("relocatable_device_code is ignored for PTX. To link PTX with more, use ObjectCode.from_ptx.", UserWarning)
    shared = {field: values[field] for field in _LINKER_FIELDS if field in values}
    shared["time"] = "time" in shared
    return Linker(object_code.wrap(source.data, "ptx", source.name), options=LinkerOptions(**shared))
