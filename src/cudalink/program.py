"""Program: one source, and how to compile it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cudalink import object_code
from cudalink.backends.base import Result
from cudalink.build import build, choose_plan
from cudalink.cache.defaults import CacheArgument, resolve_tiers
from cudalink.cache.tiers import Tiers
from cudalink.errors import ClosedError, InputError, InputTypeError, also, warn
from cudalink.formats import files
from cudalink.formats.source import Source
from cudalink.linker import Linker
from cudalink.options.linker import LinkerOptions
from cudalink.options.program import DEFAULT_NAME, ProgramOptions, read_settings
from cudalink.options.settings import Settings
from cudalink.plans import Plan, read_target
from cudalink.plans.compile import CompileFacts, CompileRequest, may_read_headers, plan_compile
from cudalink.plans.sources import read_companions, read_source
from cudalink.reusable import Reusable
from cudalink.runners import Runner
from cudalink.toolchain import driver, libraries, wheels
from cudalink.typing import CompilerBackendType, Log, ObjectCodeFormatType, PCHStatusType, SourceCodeType

__all__ = ["Program", "ProgramOptions"]


class Program(Reusable):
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
        super().__init__()
        self._kind = str(code_type).lower()
        if self._kind not in ("c++", "ptx", "nvvm"):
            error = InputError(f"Unsupported code_type={code_type!r}. Choose from: c++, ptx, nvvm.")
            raise also(error, "builtins:RuntimeError")
        self._settings = read_settings(options)
        self._name: str = self._settings.fields.get("name", DEFAULT_NAME)
        main = read_source(code, self._name, self._kind)
        companions: tuple[Source, ...] = ()
        if headers or self._settings.is_on("extra_sources"):
            companions = read_companions(self._kind, self._settings, headers or {})
        # PTX goes to a linker, and the other languages to a compiler.
        self._linker: Linker | None = None
        self._request: CompileRequest | None = None
        if self._kind == "ptx":
            self._linker = _assembler(main, self._settings)
        else:
            arch = driver.resolve_arch(self._settings.fields.get("arch"))
            self._request = CompileRequest(
                main, companions, self._settings, arch, may_read_headers(main, self._settings)
            )
        self._pch_status: str | None = None

    def _plan(self, target_type: object, name_expressions: object = (), portable: bool = False) -> Plan:
        """A `portable` plan rests on nothing that is installed."""
        if self._linker is not None and not self._linker.is_closed:
            return self._linker._plan(read_target(target_type, ("cubin",), "PTX"), portable)
        request = self._request
        if request is None:
            raise ClosedError("This Program has been closed.")
        facts = CompileFacts(driver.version()) if portable else _find_facts(request)
        return plan_compile(request, facts, target_type, name_expressions)

    def _choose_plan(self, target_type: object, name_expressions: Any, tiers: Tiers) -> Plan:
        if hasattr(name_expressions, "__next__"):
            name_expressions = list(name_expressions)
        return choose_plan(lambda portable: self._plan(target_type, name_expressions, portable), tiers)

    def compile(
        self,
        target_type: ObjectCodeFormatType | str,
        name_expressions: Sequence[str | bytes] = (),
        logs: Log | None = None,
        *,
        cache: CacheArgument = None,
    ) -> object_code.ObjectCode:
        """Compile to "cubin", "ptx" or "ltoir". NVVM IR has no cubin target, and PTX has no other.

        `name_expressions` are C++ names, such as ``"scale<float>"``, to instantiate and to find in the result.
        `logs` has a ``write`` method, which is called only if the compiler said something.
        `cache` is a store, a Bundle, a directory, a Redis URL or a list of those; False for none; None for the default.
        """
        if logs is not None and not hasattr(logs, "write"):
            raise InputTypeError(f"logs must have a write() method, which {type(logs).__name__} does not.")
        self._pch_status = None
        tiers = resolve_tiers(cache)
        plan = self._choose_plan(target_type, name_expressions, tiers)
        result = build(plan, tiers, Runner())
        self._note(plan, result, logs)
        return plan.wrap(result)

    def _note(self, plan: Plan, result: Result, logs: Log | None = None) -> None:
        """Tell the user what a compile had to say."""
        self._pch_status = result.pch_status
        # PTX has a warning of its own, and a linker or a bundle's answer was chosen to suit the driver.
        is_checked = self._linker is not None or plan.job.target == "ptx" or plan.from_bundle
        if not is_checked and not driver.can_run(wheels.MAJORS[0]):
            from cudalink.toolchain.fit import warn_if_too_new

            if compiler := plan.job.backend.identity().library:
                warn_if_too_new(compiler)
        if logs is not None and result.log.strip():
            logs.write(result.log)

    @property
    def pch_status(self) -> PCHStatusType | None:
        """Whether the latest compile wrote a precompiled header. None unless `pch` or `create_pch` is set."""
        if self._pch_status is None:
            return None
        return PCHStatusType(self._pch_status)

    @property
    def backend(self) -> CompilerBackendType:
        """The library that compiles this program."""
        if self._linker is not None:
            return self._linker.backend
        if self._kind == "nvvm":
            return CompilerBackendType.NVVM
        return CompilerBackendType.NVRTC

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        if self._linker is not None:
            return self._linker.is_closed
        return self._request is None

    def _plan_for_handle(self) -> Plan:
        if self._linker is not None:
            return self._plan("cubin")
        if self._settings.is_on("link_time_optimization"):
            return self._plan("ltoir")
        return self._plan("ptx")

    def _drop_inputs(self) -> None:
        self._request = None
        if self._linker is not None:
            self._linker.close()

    def __repr__(self) -> str:
        return f"<Program backend='{self.backend}'>"


def _find_facts(request: CompileRequest) -> CompileFacts:
    facts = CompileFacts(driver=driver.version())
    if request.wants_toolkit_headers():
        from cudalink.toolchain.headers import toolkit_dirs

        facts = facts._replace(toolkit_dirs=toolkit_dirs())
    if request.wants_libdevice():
        from cudalink.toolchain.headers import find_libdevice

        path = find_libdevice(libraries.require("nvvm"))
        facts = facts._replace(libdevice=files.read_file(path, files.BINARY_LIMIT))
    if request.wants_debug_source():
        from cudalink.scratch import debug_sources

        facts = facts._replace(debug_folder=debug_sources.folder())
    return facts


def _assembler(source: Source, settings: Settings) -> Linker:
    if settings.is_on("numba_debug"):
        warn("numba_debug is ignored for PTX, which goes to the linker.", UserWarning)
    if settings.is_on("relocatable_device_code"):
        warn("relocatable_device_code is ignored for PTX. To link PTX with more, use ObjectCode.from_ptx.", UserWarning)
    shared = {field: value for field, value in settings.fields.items() if settings.row(field).for_ptx}
    # The compiler's `time` names a file, and the linker's is a switch.
    shared["time"] = "time" in shared
    if settings.is_on("warnings_as_errors"):
        shared["ptxas_options"] = (*shared.get("ptxas_options", ()), "--warning-as-error")
    return Linker(object_code.wrap(source.data, "ptx", source.name), options=LinkerOptions(**shared))
