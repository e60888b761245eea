"""Program: one source, and how to compile it."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cudalink import files, object_code
from cudalink.arch import Arch
from cudalink.backends.base import RunOptions
from cudalink.bundles import active_spools
from cudalink.cpp.manifest import Manifest
from cudalink.errors import ClosedError, InputError, InputTypeError, UnknownLanguage, warn
from cudalink.formats.source import Source
from cudalink.linker import Linker
from cudalink.options.linker import LinkerOptions
from cudalink.options.program import DEFAULT_NAME, ProgramOptions, read_settings
from cudalink.options.settings import Settings, given_fields
from cudalink.pipeline import Built, build
from cudalink.pipeline.caches import CacheArgument, resolve_caches
from cudalink.pipeline.reusable import Reusable
from cudalink.plans import read_target
from cudalink.plans.compile import (
    LANGUAGES,
    CompileInputs,
    CompileRequest,
    language_of,
    may_read_headers,
    read_companions,
    read_path,
    read_source,
    request_for,
)
from cudalink.plans.link import LinkRequest
from cudalink.toolchain import driver, wheels
from cudalink.toolchain.libraries import warn_if_too_new
from cudalink.typing import CompilerBackendType, Log, ObjectCodeFormatType, PCHStatusType, SourceCodeType

if TYPE_CHECKING:
    from cudalink.kernel.compilations import Compilations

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
            raise UnknownLanguage(f"Unsupported code_type={code_type!r}. Choose from: c++, ptx, nvvm.")
        self._settings = read_settings(options)
        self._name: str = self._settings.fields.get("name", DEFAULT_NAME)
        main = read_source(code, self._name, self._kind)
        companions: tuple[Source, ...] = ()
        if headers or self._settings.is_on("extra_sources"):
            companions = read_companions(self._kind, self._settings, headers or {})
        # PTX goes to a linker, and the other languages to a compiler.
        self._linker: Linker | None = None
        self._inputs: CompileInputs | None = None
        if self._kind == "ptx":
            self._linker = _assembler(main, self._settings)
        else:
            arch = driver.resolve_arch(self._settings.fields.get("arch"))
            reads_headers = may_read_headers(main, self._settings)
            self._inputs = CompileInputs((main, *companions), self._settings, arch, reads_headers)
        self._pch_status: PCHStatusType | None = None
        self._run_options = RunOptions()
        self._manifest: Manifest | None = None
        self._compilations: Compilations | None = None

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        options: ProgramOptions | None = None,
        *,
        headers: Mapping[str, str | bytes] | None = None,
    ) -> Program:
        """Read a source now. Its suffix tells the language, and its path becomes the name.

        Host code in C++ is skipped, unless the options have ``skip_host_code=False``.
        """
        name = read_path(path)
        language = language_of(name)
        if language is None:
            raise UnknownLanguage(
                f"The suffix of '{name}' does not tell its language. Those that do are {', '.join(LANGUAGES)}. "
                "For any other, read the file, and pass its text to Program."
            )
        fields = {**given_fields(options, ProgramOptions), "name": name}
        if language == "c++" and fields.get("skip_host_code") is None:
            fields["skip_host_code"] = True
        return cls(files.read_file(name, files.SOURCE_LIMIT), language, ProgramOptions(**fields), headers=headers)

    def _request(self, target_type: object, name_expressions: object = ()) -> CompileRequest | LinkRequest:
        if self._linker is not None and not self._linker.is_closed:
            return self._linker._request(read_target(target_type, ("cubin",), "PTX"))
        inputs = self._inputs
        if inputs is None:
            raise ClosedError("This Program has been closed.")
        return request_for(inputs, target_type, name_expressions, driver.version())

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
        request = self._request(target_type, name_expressions)
        built = build(request, resolve_caches(cache), self._run_options)
        self._note(built)
        if logs is not None and built.result.log.strip():
            logs.write(built.result.log)
        return request.wrap(built.plan, built.result)

    def compiled_text(self, name_expressions: Sequence[str | bytes] = ()) -> dict[str, str]:
        """The C++ that NVRTC is given, by file name, with the main source first. Skipped host code is blank.

        This runs a compile, with no cache, and answers even if that fails.
        """
        from cudalink.pipeline import texts

        if self._kind != "c++":
            raise InputError(f"compiled_text is for C++, not {self._kind}.")
        request = self._request("cubin" if self._settings.is_on("tile") else self._first_target(), name_expressions)
        assert isinstance(request, CompileRequest)
        return {name: text.decode("utf-8", "surrogateescape") for name, text in texts.compiled_texts(request).items()}

    def _note(self, built: Built) -> None:
        """Keep the status of a compile, and warn if this machine cannot run what it gave."""
        self._pch_status = built.result.pch_status
        if built.result.manifest is not None:
            self._manifest = built.result.manifest
        job = built.plan.job
        # PTX has a warning of its own, and a linker or a bundle's answer was chosen to suit the driver.
        is_checked = self._linker is not None or job.target == "ptx" or built.from_bundle
        if not is_checked and not driver.can_run(wheels.MAJORS[0]) and (compiler := job.backend.identity().library):
            warn_if_too_new(compiler)

    @property
    def pch_status(self) -> PCHStatusType | None:
        """Whether the latest compile wrote a precompiled header. None unless `pch` or `create_pch` is set."""
        return self._pch_status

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
        return self._inputs is None

    def _request_for_handle(self) -> CompileRequest | LinkRequest:
        if self._linker is not None:
            return self._request("cubin")
        return self._request(self._first_target())

    def _first_target(self) -> str:
        """The least that the compiler can be asked for."""
        return "ltoir" if self._settings.is_on("link_time_optimization") else "ptx"

    def _target_to_run(self) -> str:
        """The nearest to machine code that the language and the options allow."""
        if self._inputs is None:
            return "cubin"
        # A recording for a virtual architecture gets the PTX of each cubin as well.
        records_both = bool(active_spools()) and "arch" not in self._settings.fields
        is_virtual = self._inputs.arch.virtual and not records_both
        if self._kind == "nvvm" or is_virtual or self._settings.is_on("link_time_optimization"):
            return self._first_target()
        return "cubin"

    def _texts(self) -> list[bytes]:
        """The C++ that it holds in memory."""
        sources = self._inputs.sources if self._inputs else ()
        return [source.data for source in sources if source.kind in ("c++", "header")]

    def _copy_for_kernel(self, gpu: Arch | None) -> Program:
        """Return a copy that stays open when this Program is closed, and whose `_manifest` lists the headers it reads.

        With a `gpu`, the copy compiles for that kind of GPU.
        """
        copied = copy.copy(self)
        copied._linker = copy.copy(self._linker)
        copied._handle = copied._compilations = copied._manifest = None
        copied._run_options = RunOptions(list_headers=True)
        if gpu and copied._inputs:
            copied._inputs = copied._inputs._replace(arch=gpu)
        if gpu and copied._linker and copied._linker._inputs:
            copied._linker._inputs = copied._linker._inputs._replace(arch=gpu)
        return copied

    def _make_relocatable(self) -> None:
        self._settings = self._settings.with_fields(relocatable_device_code=True)
        if self._inputs:
            self._inputs = self._inputs._replace(settings=self._settings)

    def _drop_inputs(self) -> None:
        self._inputs = None
        self._compilations = None
        if self._linker is not None:
            self._linker.close()

    def __repr__(self) -> str:
        return f"<Program backend='{self.backend}'>"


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
