"""`Program`: one source, and how to compile it.

A Program checks what it is given and keeps it as a `Recipe`. Each compile turns the recipe into a request, passes that
to `pipeline.build`, and wraps the result as an ObjectCode. Batches, Kernels and the command line do the same with
`recipe_of(program)`, so they need none of Program's private members.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cudalink import files, object_code
from cudalink.arch import Arch
from cudalink.bundles import active_spools
from cudalink.errors import ClosedError, InputError, InputTypeError, UnknownLanguage, warn
from cudalink.formats.source import Source
from cudalink.linker import INSTALLED, Linker, link_of
from cudalink.object_code import ObjectCode
from cudalink.options.linker import LinkerOptions
from cudalink.options.program import DEFAULT_NAME, ProgramOptions, read_settings
from cudalink.options.settings import Settings, given_fields
from cudalink.pipeline import build
from cudalink.pipeline.caches import CacheArgument, resolve_caches
from cudalink.pipeline.handles import Builder
from cudalink.plans import Built, read_target
from cudalink.plans.compile import (
    LANGUAGES,
    CompileInputs,
    CompileRequest,
    compile_request,
    language_of,
    may_read_headers,
    read_companions,
    read_path,
    read_source,
)
from cudalink.plans.link import LinkRequest, inputs_for_target
from cudalink.toolchain import driver, wheels
from cudalink.toolchain.libraries import warn_if_too_new
from cudalink.typing import CompilerBackendType, Log, ObjectCodeFormatType, PCHStatusType, SourceCodeType

__all__ = ["Program", "ProgramOptions"]


class Program(Builder):
    """A source of device code, which can be compiled with no GPU.

    The source and the options are checked and copied at once. A Program can be compiled many times, and from several
    threads. It is also a context manager, which closes it.

    Args:
        code: The source's text, not its path; for a file, use `Program.from_file`. NVVM IR may also be bitcode.
        code_type: The language: "c++" for CUDA C++, "nvvm" for NVVM IR, or "ptx".
        options: How to compile. With no `arch`, the code is for ``CUDALINK_ARCH``, or else for the current GPU.
        headers: For C++, a map from include names to the text of those headers. It is searched before the disk.

    Raises:
        InputError: The source, the language or an option is not valid, or there is no architecture to compile for.

    Example:
        >>> source = 'extern "C" __global__ void fill(int *out) { out[threadIdx.x] = 42; }'
        >>> program = Program(source, "c++", ProgramOptions(arch="sm_80"))
        >>> program.compile("cubin").info.kernels
        ('fill',)
    """

    # The class that assembles PTX. The subclasses in integrations/ replace it with their own subclass of Linker.
    _linker_class = Linker

    def __init__(
        self,
        code: str | bytes | bytearray,
        code_type: SourceCodeType | str,
        options: ProgramOptions | None = None,
        *,
        headers: Mapping[str, str | bytes] | None = None,
    ) -> None:
        super().__init__(INSTALLED)
        language = str(code_type).lower()
        if language not in ("c++", "ptx", "nvvm"):
            raise UnknownLanguage(f"Unsupported code_type={code_type!r}. Choose from: c++, ptx, nvvm.")
        settings = read_settings(options)
        name = settings.fields.get("name", DEFAULT_NAME)
        main = read_source(code, name, language)
        companions: tuple[Source, ...] = ()
        if headers or settings.is_on("extra_sources"):
            companions = read_companions(language, settings, headers or {})

        # PTX is assembled by a linker, and the other languages go to a compiler.
        self._linker: Linker | None = None
        inputs: CompileInputs | LinkRequest
        if language == "ptx":
            ptx = object_code.wrap(main.data, "ptx", name)
            self._linker = self._linker_class(ptx, options=_options_for_assembling(settings))
            inputs = link_of(self._linker)
        else:
            arch = driver.resolve_arch(settings.fields.get("arch"))
            inputs = CompileInputs((main, *companions), settings, arch, may_read_headers(main, settings))
        self._recipe = Recipe(name, language, settings, inputs, {})
        self._pch_status: PCHStatusType | None = None

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        options: ProgramOptions | None = None,
        *,
        headers: Mapping[str, str | bytes] | None = None,
    ) -> Program:
        """Read a source file now, and return its Program.

        A C++ file may be one that was written for nvcc: its host code is skipped, unless the options have
        ``skip_host_code=False``.

        Args:
            path: The file. Its suffix gives the language: .cu, .cuh, .cpp, .cc, .cxx and .c are C++; .ll, .bc and .nvvm
                are NVVM IR; and .ptx is PTX. The path replaces any `name` in the options.
            options: How to compile.
            headers: Headers in memory, as for `Program`.

        Raises:
            InputError: The file cannot be read, or its suffix is not known. A missing file is also a FileNotFoundError.

        Example:
            >>> with open("whole.cu", "w") as file:
            ...     print('extern "C" __global__ void k() {}', "int main() { k<<<1, 1>>>(); }", file=file)
            >>> Program.from_file("whole.cu", ProgramOptions(arch="sm_80")).compile("cubin").info.kernels
            ('k',)
        """
        name = read_path(path)
        language = language_of(name)
        if language is None:
            raise UnknownLanguage(
                f"The language of '{name}' cannot be detected from its suffix. The known suffixes are "
                f"{', '.join(LANGUAGES)}. For any other suffix, read the file, and pass its text to Program."
            )
        fields = {**given_fields(options, ProgramOptions), "name": name}
        if language == "c++" and fields.get("skip_host_code") is None:
            fields["skip_host_code"] = True
        return cls(files.read_file(name, files.SOURCE_LIMIT), language, ProgramOptions(**fields), headers=headers)

    def compile(
        self,
        target_type: ObjectCodeFormatType | str,
        name_expressions: Sequence[str | bytes] = (),
        logs: Log | None = None,
        *,
        cache: CacheArgument = None,
    ) -> ObjectCode:
        """Compile the source, and return the code.

        Args:
            target_type: "cubin" for machine code, "ptx", or "ltoir" for a later link with link-time optimisation.
                NVVM IR cannot be compiled to a cubin, and PTX can be compiled to nothing else. Relocatable code with no
                `arch` is PTX instead of a cubin if only PTX can be had for this GPU; the result's `code_type` shows
                that.
            name_expressions: C++ names such as ``"scale<float>"``. Each is instantiated, and the result's
                `symbol_mapping` gives its mangled name.
            logs: An object with a ``write`` method, such as `sys.stderr`. It gets the compiler's warnings, if any.
            cache: Where to look for the result and to save it: a folder, a store, a Redis URL, a `Bundle`, or a list of
                those. True means the user's cache folder, or CUDALINK_CACHE_DIR if that is set, along with any bundle
                or server that the environment names. False means no cache. None means the default cache, which is off
                unless `set_default_cache` or the environment turns it on. A `cudalink.utils.Bundle` with no store
                beside it is searched before the default cache.

        Raises:
            CompileError: The source does not compile. For C++ this is an `NVRTCError`. Its `diagnostics` list the
                errors.
            LinkError: PTX cannot be assembled.
            InputError: The language or the options do not allow this target.
            ToolchainError: The compiler is not installed, or cannot honour an option.

        Example:
            >>> source = "template <class T> __global__ void zero(T *out) { *out = 0; }"
            >>> program = Program(source, "c++", ProgramOptions(arch="sm_80"))
            >>> program.compile("cubin", ["zero<float>"], cache="my-cache").symbol_mapping
            {'zero<float>': b'_Z4zeroIfEvPT_'}
        """
        if logs is not None and not hasattr(logs, "write"):
            raise InputTypeError(f"logs must have a write() method, which {type(logs).__name__} does not.")
        self._pch_status = None
        request = self._request(target_type, name_expressions)
        built = build(request, INSTALLED, resolve_caches(cache))
        self._pch_status = built.result.pch_status
        code = finish_compile(request, built)
        if logs is not None and built.result.log.strip():
            logs.write(built.result.log)
        return code

    def compiled_text(self, name_expressions: Sequence[str | bytes] = ()) -> dict[str, str]:
        """Return the C++ that NVRTC is really given, in which skipped host code is blank.

        This runs a compile with no cache to find out what has to be skipped. It answers even if that compile fails.

        Args:
            name_expressions: The same as for `compile`. They can keep code from being skipped.

        Returns:
            The texts by their file names, with the main source first.

        Raises:
            InputError: The source is not C++.

        Example:
            >>> options = ProgramOptions(arch="sm_80", name="k.cu", skip_host_code=True)
            >>> program = Program("__global__ void k() {} int main() { return 0; }", "c++", options)
            >>> "main" in program.compiled_text()["k.cu"]
            False
        """
        from cudalink.pipeline import newer_gpus, running

        recipe = self._recipe
        if recipe.language != "c++":
            raise InputError(f"compiled_text is for C++, not {recipe.language}.")
        target = "cubin" if recipe.settings.is_on("tile") else recipe.earliest_target()
        request = recipe.request(target, name_expressions)
        job = request.plan(INSTALLED).job
        if older := newer_gpus.request_for_older_arch(request, job):
            job = older.plan(INSTALLED).job
        return {
            name: text.decode("utf-8", "surrogateescape") for name, text in running.texts_given_to_nvrtc(job).items()
        }

    @property
    def pch_status(self) -> PCHStatusType | None:
        """Whether the latest compile wrote a precompiled header. It is None unless `pch` or `create_pch` is set."""
        return self._pch_status

    @property
    def backend(self) -> CompilerBackendType:
        """The library that compiles this program: "NVRTC" for C++, "NVVM" for NVVM IR, or a linker for PTX."""
        if self._linker is not None:
            return self._linker.backend
        if self._recipe.language == "nvvm":
            return CompilerBackendType.NVVM
        return CompilerBackendType.NVRTC

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._recipe.inputs is None

    def __repr__(self) -> str:
        return f"<Program backend='{self.backend}'>"

    def _request(self, target_type: object, name_expressions: object = ()) -> CompileRequest | LinkRequest:
        """Return the request for a compile to this target."""
        return self._recipe.request(target_type, name_expressions)

    def _request_for_handle(self) -> CompileRequest | LinkRequest:
        return self._request(self._recipe.earliest_target())

    def _drop_inputs(self) -> None:
        self._recipe = self._recipe._replace(inputs=None, shared_by_kernels={})
        if self._linker is not None:
            self._linker.close()


class Recipe(NamedTuple):
    """What a Program was given, checked and copied. A Kernel keeps the recipe, so the user may close the Program.

    Attributes:
        name: What messages call the program.
        language: "c++", "nvvm" or "ptx".
        settings: The checked options.
        inputs: The inputs of a compile, or for PTX the link that assembles it. It is None for a closed Program.
        shared_by_kernels: A place for the state that all Kernels of the Program share. Only kernel/ uses it.
    """

    name: str
    language: str
    settings: Settings
    inputs: CompileInputs | LinkRequest | None
    shared_by_kernels: dict[str, object]

    def request(self, target_type: object, name_expressions: object = ()) -> CompileRequest | LinkRequest:
        """Return the request for a user's target and name expressions."""
        inputs = self.inputs
        if inputs is None:
            raise ClosedError("This Program has been closed.")
        if isinstance(inputs, CompileInputs):
            return compile_request(inputs, target_type, name_expressions, driver.version())
        target = read_target(target_type, ("cubin",), "PTX")
        return inputs._replace(inputs=inputs_for_target(inputs.inputs, target))

    def earliest_target(self) -> str:
        """Return the target that takes the least work, among those that the language and the options allow."""
        if self.language == "ptx":
            return "cubin"
        return "ltoir" if self.settings.is_on("link_time_optimization") else "ptx"

    def target_to_run(self) -> str:
        """Return the target that is nearest to machine code, among those that the language and the options allow."""
        if not isinstance(self.inputs, CompileInputs):
            return "cubin"
        # While a bundle is recorded with CUDALINK_ARCH=compute_NN, the target is a cubin. The recording adds the PTX.
        records_both = bool(active_spools()) and "arch" not in self.settings.fields
        is_virtual = self.inputs.arch.virtual and not records_both
        if self.language == "nvvm" or is_virtual or self.settings.is_on("link_time_optimization"):
            return self.earliest_target()
        return "cubin"

    def cpp_texts(self) -> list[bytes]:
        """Return the C++ that is in memory: the main source and the headers."""
        if not isinstance(self.inputs, CompileInputs):
            return []
        return [source.data for source in self.inputs.sources if source.kind in ("c++", "header")]

    def for_gpu(self, gpu: Arch) -> Recipe:
        """Return the recipe for another kind of GPU."""
        if isinstance(self.inputs, LinkRequest):
            return self._replace(inputs=self.inputs.for_arch(gpu, "cubin"))
        return self._replace(inputs=self.inputs and self.inputs._replace(arch=gpu))

    def with_settings(self, settings: Settings) -> Recipe:
        """Return the recipe of a C++ or NVVM IR program with other settings."""
        assert isinstance(self.inputs, CompileInputs)
        return self._replace(settings=settings, inputs=self.inputs._replace(settings=settings))


def recipe_of(program: Program) -> Recipe:
    """Return what a Program was given, for code that makes the Program's requests by itself."""
    return program._recipe


def note_pch_status(program: Program, built: Built) -> None:
    """Set the `pch_status` of a Program whose request was built by other code than `Program.compile`."""
    program._pch_status = built.result.pch_status


def finish_compile(request: CompileRequest | LinkRequest, built: Built) -> ObjectCode:
    """Return the build of a Program's request as an ObjectCode, and warn if the driver cannot run the code."""
    job = built.plan.job
    # PTX has a warning of its own. A linker and a bundle's build were both chosen to suit the driver.
    needs_no_warning = isinstance(request, LinkRequest) or job.target == "ptx" or built.from_bundle
    # Under a driver that supports the newest CUDA major, no compiler is too new.
    if not (needs_no_warning or driver.can_run(max(wheels.MAJORS))) and (compiler := job.backend.identity().library):
        warn_if_too_new(compiler)
    return request.wrap(built)


def _options_for_assembling(settings: Settings) -> LinkerOptions:
    """Return the linker's options for a Program of PTX, and warn about the options that the linker ignores."""
    if settings.is_on("numba_debug"):
        warn("numba_debug is ignored for PTX, which goes to the linker.", UserWarning)
    if settings.is_on("relocatable_device_code"):
        warn("relocatable_device_code is ignored for PTX. To link PTX with more, use ObjectCode.from_ptx.", UserWarning)
    shared = {field: value for field, value in settings.fields.items() if settings.row(field).for_ptx}
    # The compiler's `time` names a file, and the linker's `time` is a switch.
    shared["time"] = "time" in shared
    if settings.is_on("warnings_as_errors"):
        shared["ptxas_options"] = (*shared.get("ptxas_options", ()), "--warning-as-error")
    return LinkerOptions(**shared)
