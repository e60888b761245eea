"""Requests for NVRTC and libNVVM: from what a Program is given to a job, and the checks of the job's result.

A Program first reads its text into `CompileInputs`. Each compile adds a target and name expressions to those inputs,
which gives a `CompileRequest`. A *name expression* is a C++ name such as ``scale<float>``. NVRTC instantiates it, and
reports its *lowered name*, which is the mangled symbol in the code.
"""

import functools
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cudalink import files, formats, object_code
from cudalink.arch import Arch, Release, dotted
from cudalink.backends.base import Job, Result
from cudalink.backends.nvrtc import Nvrtc
from cudalink.errors import CompileError, InputError, InputTypeError, NVRTCError, UnlikeNvccWarning, warn
from cudalink.formats import text
from cudalink.formats.cubin import MARK_OF_TILE_CODE
from cudalink.formats.source import LaunchFacts, Source
from cudalink.nvcc import UNLIKE_NVCC, unfilled
from cudalink.options.program import DEFAULT_NAME
from cudalink.options.settings import Settings
from cudalink.options.table import read_string
from cudalink.plans import (
    NOTHING_INSTALLED,
    PLANS_REMEMBERED,
    Built,
    DebugSource,
    Plan,
    Toolchain,
    arch_for_target,
    read_target,
)
from cudalink.plans.inherit import origin_of

LANGUAGES = {
    **dict.fromkeys((".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c"), "c++"),
    **dict.fromkeys((".ll", ".bc", ".nvvm"), "nvvm"),
    ".ptx": "ptx",
}
"""The language of a source file, by its suffix."""

# A text that ends in one of these suffixes is a path if it is one line with no comment, directive or statement.
_SUFFIXES = tuple(suffix.encode() for suffix in LANGUAGES)
_PATH = rb"(?!\s*//)[^\n#;{}*]+"

_NOT_FOR_TILE_CODE = ("max_register_count", "ptxas_options", "relocatable_device_code")
# A remembered plan keeps its source in memory, so only a source of up to this many bytes has its plan remembered.
_LARGEST_REMEMBERED = 16 << 10


class CompileInputs(NamedTuple):
    """A compile before its target is chosen.

    Attributes:
        sources: The main source, followed by headers in memory (for C++) or by further modules (for NVVM IR).
        settings: The checked options.
        arch: The architecture that the options name, or else the default architecture.
        reads_headers: Whether the compile may read a header from disk. If not, a cache need not track any file.
        toolkit_dirs: Folders of CUDA headers that CuPy supplies in place of the toolchain's folders.
        fixed_dirs: Folders of CuPy's own headers, which are assumed not to change while the process runs.
    """

    sources: tuple[Source, ...]
    settings: Settings
    arch: Arch
    reads_headers: bool
    toolkit_dirs: tuple[str, ...] = ()
    fixed_dirs: tuple[str, ...] = ()


class CompileRequest(NamedTuple):
    """A request to compile C++ or NVVM IR. Make it with `compile_request`, which checks the target.

    Attributes:
        inputs: The sources, the settings and the architecture.
        target: "cubin", "ptx" or "ltoir".
        expressions: The name expressions, as the user wrote them.
        driver: The release of the installed driver, to warn of PTX that it cannot load. None turns that warning off.
        log_filter: Removes from a log the warnings that `check` is to ignore. It is no part of any key.
    """

    inputs: CompileInputs
    target: str
    expressions: tuple[str | bytes, ...]
    driver: Release | None
    log_filter: Callable[[str], str] | None = None

    def plan(self, toolchain: Toolchain) -> Plan:
        """Return the plan for NVRTC or libNVVM. Raise if that library cannot honour the options."""
        if self.inputs.sources[0].kind == "nvvm":
            plan = _plan_nvvm(self, toolchain)
        elif _is_small_and_self_contained(self.inputs):
            plan = _remembered_plan(self.inputs, self.target, self.expressions)
        else:
            plan = _plan_nvrtc(self, toolchain)
        plan.job.backend.check(plan.job)
        return plan

    def check(self, plan: Plan, result: Result) -> None:
        """Raise if the result is empty or has forbidden warnings, and warn if it may not do what the user expects."""
        if self.log_filter:
            result = result._replace(log=self.log_filter(result.log))
        check_compile(result, plan.job, self.driver)

    def without_warnings(self) -> "CompileRequest":
        """Return the same request, with `check` ignoring the log. The result still has the whole log."""
        return self._replace(log_filter=lambda log: "")

    def for_arch(self, arch: Arch, target: str) -> "CompileRequest":
        """Return the same request for another architecture and target."""
        return self._replace(inputs=self.inputs._replace(arch=arch), target=target)

    def wrap(self, built: Built) -> object_code.ObjectCode:
        """Return the result as an ObjectCode, which remembers what a later link or launch has to know about it."""
        job, result = built.plan.job, built.result
        names = dict(zip(self.expressions, result.lowered, strict=True))
        facts = LaunchFacts(unfilled.variables_in_log(result.log), result.dynamic_shared_users(job.arch))
        origins = (_remembered_origin(job) if built.plan.is_remembered else origin_of(job),)
        name = built.plan.debug_source.path if built.plan.debug_source else job.name
        return object_code.make(
            result.code, job.target, name, names, result.kernels, origins, facts, built.served, built.report_later()
        )


def compile_request(
    inputs: CompileInputs, target_type: object, expressions: object, driver: Release | None
) -> CompileRequest:
    """Return the request for a user's target and name expressions. Raise if the language or the options forbid it."""
    is_nvvm = inputs.sources[0].kind == "nvvm"
    if is_nvvm:
        target = read_target(target_type, ("ptx", "ltoir"), "NVVM IR")
    else:
        target = read_target(target_type, ("ptx", "cubin", "ltoir"), "C++")
    if target == "ltoir" and inputs.settings.get("link_time_optimization") is False:
        raise InputError("The target 'ltoir' contradicts link_time_optimization=False. Leave the option unset.")
    if is_nvvm:
        return CompileRequest(inputs, target, (), driver)
    # Here only the field counts. With -dlto in `extra_flags`, `check_compile` refuses the empty result.
    if target != "ltoir" and inputs.settings.fields.get("link_time_optimization"):
        raise InputError(
            f"The target '{target}' contradicts link_time_optimization=True, with which NVRTC gives only LTO-IR. "
            "Compile to 'ltoir' and link that, or leave the option unset."
        )
    if inputs.arch.virtual:
        inputs = inputs._replace(arch=arch_for_target(target, inputs.arch, inputs.settings))
    return CompileRequest(inputs, target, read_expressions(expressions), driver)


def _plan_nvvm(request: CompileRequest, toolchain: Toolchain) -> Plan:
    """Return the plan for libNVVM, which always builds for a virtual architecture."""
    from cudalink.backends.nvvm import Nvvm

    sources, settings, arch, *_ = request.inputs
    if settings.is_on("use_libdevice") and (libdevice := toolchain.libdevice()) is not None:
        sources += (Source("libdevice", "lazy", libdevice),)
    lto = request.target == "ltoir"
    return Plan(Job(Nvvm(), sources[0].name, request.target, arch.as_virtual(), settings, sources, lto))


def _plan_nvrtc(request: CompileRequest, toolchain: Toolchain) -> Plan:
    """Return the plan for NVRTC. The toolkit's header folders are added only if the source may include a header."""
    sources, settings, arch, reads_headers, toolkit_dirs, fixed_dirs = request.inputs
    main = sources[0]
    name = main.name
    debug_source = None
    if _wants_debug_source(main, settings) and (folder := toolchain.debug_folder()):
        debug_source = DebugSource(files.debug_source_path(folder, main.data), main.data)
        sources = (_as_if_read_from(debug_source.path, main, reads_headers=reads_headers), *sources[1:])
    wants_toolkit = reads_headers and "use_bundled_headers" not in settings.fields
    job = Job(
        backend=_compiler_for(settings),
        name=name,
        target=request.target,
        arch=arch,
        settings=settings,
        sources=sources,
        lto=request.target == "ltoir",
        name_expressions=tuple(map(as_bytes, request.expressions)),
        reads_headers=reads_headers,
        toolkit_dirs=(toolkit_dirs or toolchain.toolkit_dirs()) if wants_toolkit else (),
        fixed_dirs=fixed_dirs,
    )
    return Plan(job, debug_source=debug_source)


def _is_small_and_self_contained(inputs: CompileInputs) -> bool:
    """Return whether the C++ is one small text whose plan needs no folder of the toolchain, and so never changes."""
    if inputs.reads_headers or len(inputs.sources) > 1:
        return False
    main = inputs.sources[0]
    return len(main.data) <= _LARGEST_REMEMBERED and not _wants_debug_source(main, inputs.settings)


@functools.lru_cache(PLANS_REMEMBERED)
def _remembered_plan(inputs: CompileInputs, target: str, expressions: tuple[str | bytes, ...]) -> Plan:
    """Return the same plan for all equal requests, whose inputs must be small and self-contained.

    For a program that compiles the same small source again and again, making the plan and its key would be about a
    quarter of each cache hit. The result is not remembered, so the store is still read at every hit.
    """
    request = CompileRequest(inputs, target, expressions, driver=None)
    return _plan_nvrtc(request, NOTHING_INSTALLED)._replace(is_remembered=True)


# The hits of a remembered plan all have the same Job, so its origin is worked out only once.
_remembered_origin = functools.lru_cache(PLANS_REMEMBERED)(origin_of)


def _wants_debug_source(main: Source, settings: Settings) -> bool:
    """Return whether the code gets debug information for a source that has no file which a debugger could show.

    Only the fields ``debug`` and ``lineinfo`` count. Doing this for the same flags in ``extra_flags`` would change the
    keys of stored results.
    """
    return main.name == DEFAULT_NAME and bool(settings.fields.get("debug") or settings.fields.get("lineinfo"))


def _compiler_for(settings: Settings) -> Nvrtc:
    if not settings.is_on("tile"):
        return Nvrtc()
    from cudalink.backends.tile import Tile

    return Tile()


def _as_if_read_from(path: str, source: Source, *, reads_headers: bool) -> Source:
    """Return the source, changed so that its debug information names the file at `path`."""
    if not reads_headers:
        return source._replace(name=path)
    from cudalink.cpp import lexer

    # A new name would move the search for quoted includes away from the working directory.
    return source._replace(data=lexer.line_directive(text.encode(path)) + source.data)


def check_compile(result: Result, job: Job, driver: Release | None) -> None:
    """Raise or warn about what the compilers report as a success, although the result is empty or misleading."""
    if result.code in (b"", b"\0"):
        raise CompileError(
            f"Compiling '{job.name}' reported success, and gave no {job.target}. "
            f"One of these flags asks for another kind of output: {' '.join(job.arguments)}",
            result.log,
        )
    if job.target == "ptx" and driver and result.release and driver < result.release:
        warn(
            f"The CUDA driver version is older than the backend version ({dotted(driver)} < NVRTC "
            f"{dotted(result.release)}), so the driver cannot load this PTX as it is. Compile to a cubin, "
            "or load it with get_kernel(), which assembles it first."
        )
    if result.log and job.settings.is_on("warnings_as_errors"):
        _refuse_warnings(result, job)
    if UNLIKE_NVCC in result.log and not job.settings.is_on("disable_warnings"):
        _warn_of_remarks(result.log, job)
    if job.settings.is_on("tile"):
        _check_tile_options(result, job)
    elif "Tile constructs is not enabled" in result.log:
        warn(f"'{job.name}' has Tile C++, whose kernels are left out of the result. Set tile=True in ProgramOptions.")
    main = job.sources[0]
    if main.kind == "c++" and not job.reads_headers and not main.data.lstrip():
        warn(f"The source of '{job.name}' is empty, and so is the result.")


def _refuse_warnings(result: Result, job: Job) -> None:
    """Raise if the log has a warning, as ``warnings_as_errors`` asks.

    Only the newest releases of NVRTC have a flag for this. Reading the log works for every release, and for ptxas and
    libNVVM too.
    """
    from cudalink.backends import diagnostics

    found = diagnostics.parse_log(result.log)
    if not any(diagnostic.severity == "warning" for diagnostic in found):
        return
    error_class = NVRTCError if job.sources[0].kind == "c++" else CompileError
    error = error_class(f"'{job.name}' has warnings, and warnings_as_errors=True.\n{result.log.rstrip()}", result.log)
    error.diagnostics = found
    raise error


def _warn_of_remarks(log: str, job: Job) -> None:
    """Warn about the lines that NVRTC compiles differently from nvcc, each difference once with its first place.

    The log has them too, but they can change a kernel's results, and few people read the log.
    """
    places: dict[str, str] = {}
    for line in log.splitlines():
        place, _, remark = line.partition(UNLIKE_NVCC)
        if remark:
            places.setdefault(remark, place)
    listed = "".join(f"\n{place}{remark}" for remark, place in places.items())
    warn(f"'{job.name}' may not do what it does under nvcc.{listed}", UnlikeNvccWarning)


def _check_tile_options(result: Result, job: Job) -> None:
    """Warn about the options that tileiras, the assembler of tile kernels, ignores."""
    if MARK_OF_TILE_CODE not in result.code:
        return
    for field in filter(job.settings.is_on, _NOT_FOR_TILE_CODE):
        warn(f"{field} has no effect on the tile kernels of '{job.name}'.")
    if job.arch.suffix == "f":
        warn(f"The tile kernels of '{job.name}' run on sm_{job.arch.number} alone, and not on the rest of its family.")


def language_of(path: str) -> str | None:
    """Return the language that a file's suffix stands for, or None for an unknown suffix."""
    return LANGUAGES.get(os.path.splitext(path)[1].lower())


def read_path(path: object) -> str:
    """Return a user's path as a str."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputTypeError(f"A path must be a str or a Path, not {type(path).__name__}.")
    return os.fsdecode(path)


def read_source(code: object, name: str, kind: str) -> Source:
    """Check a user's source, and return it as UTF-8 with plain line ends. NVVM bitcode is returned as it is."""
    label = f"'{name}'"
    if not isinstance(code, (str, bytes, bytearray)):
        hint = " To compile a file, use Program.from_file(path)." if isinstance(code, os.PathLike) else ""
        raise InputTypeError(f"The code of {label} must be str, bytes or bytearray, not {type(code).__name__}.{hint}")
    files.check_size(len(code), files.SOURCE_LIMIT, label)
    if not isinstance(code, str):
        code = bytes(code)
        if kind == "nvvm" and formats.is_bitcode(code):
            return Source(name, kind, code)
        if binary := formats.sniff_binary(code):
            raise InputError(f"{label} holds {formats.NOUNS[binary]}, not source. Use ObjectCode.from_{binary}.")
    with formats.blaming(label):
        data = text.clean(code)
    files.check_size(len(data), files.SOURCE_LIMIT, label)
    if kind in ("ptx", "nvvm") and not data.strip():
        raise InputError(f"{label} is empty: there is nothing to compile.")
    # A header may be any fragment of code, even "s.x + s.h".
    if kind != "header" and data.endswith(_SUFFIXES) and re.fullmatch(_PATH, data):
        path = os.fsdecode(data)
        raise InputError(
            f"The code {path!r} is a path, not a source. To compile a file, use Program.from_file({path!r})."
        )
    return Source(name, kind, data)


def read_companions(kind: str, settings: Settings, headers: Mapping[str, str | bytes]) -> tuple[Source, ...]:
    """Return the sources that follow the main source: headers in memory for C++, or further modules of NVVM IR."""
    modules = settings.get("extra_sources") or ()
    if modules and kind != "nvvm":
        raise InputError(f"extra_sources is not supported for {kind}: it takes NVVM IR modules. Use a Linker.")
    if headers and kind != "c++":
        raise InputError(f"headers= is for C++, not {kind}.")
    if not hasattr(headers, "items"):
        raise InputTypeError(f"headers must map names to text, not be a {type(headers).__name__}.")
    sources = [read_source(code, name, "nvvm") for name, code in modules]
    sources += [read_source(code, read_string("headers", name), "header") for name, code in headers.items()]
    return tuple(sources)


def read_expressions(given: Any) -> tuple[str | bytes, ...]:
    """Check a user's name expressions, and return them without duplicates. A lone string counts as a list of one."""
    if given is None or (isinstance(given, tuple) and not given):
        return ()
    if isinstance(given, (str, bytes)) or not hasattr(given, "__iter__"):
        given = [given]
    expressions: list[Any] = list(given)
    for expression in expressions:
        if not isinstance(expression, str | bytes):
            raise InputTypeError(f"A name expression must be str or bytes, not {type(expression).__name__}.")
        if b"\0" in as_bytes(expression):
            raise InputError(f"The name expression {expression!r} contains a NUL character; remove it.")
    return tuple(dict.fromkeys(expressions))


def as_bytes(expression: str | bytes) -> bytes:
    """Return a name expression as NVRTC takes it."""
    if isinstance(expression, str):
        return text.encode(expression)
    return expression


def may_read_headers(main: Source, settings: Settings) -> bool:
    """Return whether a compile may read a header.

    Any mention of an include counts, even in a comment. A wrong yes only costs a little time, but a wrong no would let
    the cache miss an edit of a header.
    """
    if main.kind != "c++":
        return False
    if "pre_include" in settings.values:
        return True
    if "include" in " ".join(settings.fields.get("extra_flags", ()) + settings.fields.get("define_macro", ())):
        return True
    # In the older dialects, the trigraph ??/ is a backslash.
    code = main.data.replace(b"??/\n", b"").replace(b"\\\n", b"")
    return code.find(b"include") >= 0 or code.find(b"import") >= 0
