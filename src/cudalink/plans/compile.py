"""Requests for NVRTC and libNVVM."""

import hashlib
import os
from collections.abc import Callable
from typing import NamedTuple

from cudalink import object_code
from cudalink.arch import Arch, Release
from cudalink.backends.base import Job, Result
from cudalink.backends.nvrtc import Nvrtc
from cudalink.checks.compiles import check_compile
from cudalink.errors import InputError
from cudalink.formats import cpp, text
from cudalink.formats.source import LaunchFacts, Source
from cudalink.nvcc import unfilled
from cudalink.options.program import DEFAULT_NAME
from cudalink.options.settings import Settings
from cudalink.plans import DebugSource, Plan, Toolchain, arch_for, read_target
from cudalink.plans.inherit import origin_of
from cudalink.plans.sources import as_bytes, read_expressions


class CompileInputs(NamedTuple):
    """A compile before its target is chosen. After the main source come headers in memory, or further modules.

    A front end may bring `toolkit_dirs` in place of the toolchain's, and `fixed_dirs` as a Job has them.
    """

    sources: tuple[Source, ...]
    settings: Settings
    arch: Arch
    reads_headers: bool
    toolkit_dirs: tuple[str, ...] = ()
    fixed_dirs: tuple[str, ...] = ()


class CompileRequest(NamedTuple):
    """`expressions` are as the user wrote them, and `driver` is the release of the installed driver.

    `log_filter` takes out of a log the warnings that are not to count. It has no part in the key.
    """

    inputs: CompileInputs
    target: str
    expressions: tuple[str | bytes, ...]
    driver: Release | None
    log_filter: Callable[[str], str] | None = None

    def plan(self, toolchain: Toolchain) -> Plan:
        if self.inputs.sources[0].kind == "nvvm":
            plan = _plan_nvvm(self, toolchain)
        else:
            plan = _plan_nvrtc(self, toolchain)
        plan.job.backend.check(plan.job)
        return plan

    def check(self, plan: Plan, result: Result) -> None:
        if self.log_filter:
            result = result._replace(log=self.log_filter(result.log))
        check_compile(result, plan.job, self.driver)

    def without_warnings(self) -> "CompileRequest":
        """The result keeps its log, but nothing in that counts as a warning."""
        return self._replace(log_filter=lambda log: "")

    def for_arch(self, arch: Arch, target: str) -> "CompileRequest":
        return self._replace(inputs=self.inputs._replace(arch=arch), target=target)

    def wrap(self, plan: Plan, result: Result) -> object_code.ObjectCode:
        """The result as the user gets it."""
        names = dict(zip(self.expressions, result.lowered, strict=True))
        job = plan.job
        facts = LaunchFacts(unfilled.in_log(result.log), result.dynamic_shared_users(job.arch))
        return object_code.make(result.code, job.target, job.name, names, result.kernels, (origin_of(job),), facts)


def may_read_headers(main: Source, settings: Settings) -> bool:
    """Any mention of an include counts, because a wrong no would hide headers from the cache."""
    if main.kind != "c++":
        return False
    if "pre_include" in settings.values:
        return True
    if "include" in " ".join(settings.fields.get("extra_flags", ()) + settings.fields.get("define_macro", ())):
        return True
    # In the older dialects, the trigraph ??/ is a backslash.
    code = main.data.replace(b"??/\n", b"").replace(b"\\\n", b"")
    return code.find(b"include") >= 0 or code.find(b"import") >= 0


def request_for(
    inputs: CompileInputs, target_type: object, expressions: object, driver: Release | None
) -> CompileRequest:
    """Check the target against the language and the options."""
    is_nvvm = inputs.sources[0].kind == "nvvm"
    if is_nvvm:
        target = read_target(target_type, ("ptx", "ltoir"), "NVVM IR")
    else:
        target = read_target(target_type, ("ptx", "cubin", "ltoir"), "C++")
    if target == "ltoir" and inputs.settings.get("link_time_optimization") is False:
        raise InputError("The target 'ltoir' contradicts link_time_optimization=False. Leave the option unset.")
    if is_nvvm:
        return CompileRequest(inputs, target, (), driver)
    if target != "ltoir" and inputs.settings.fields.get("link_time_optimization"):
        raise InputError(
            f"The target '{target}' contradicts link_time_optimization=True, with which NVRTC gives only LTO-IR. "
            "Compile to 'ltoir' and link that, or leave the option unset."
        )
    inputs = inputs._replace(arch=arch_for(target, inputs.arch, inputs.settings))
    return CompileRequest(inputs, target, read_expressions(expressions), driver)


def _plan_nvvm(request: CompileRequest, toolchain: Toolchain) -> Plan:
    from cudalink.backends.nvvm import Nvvm

    sources, settings, arch, *_ = request.inputs
    if settings.is_on("use_libdevice") and (libdevice := toolchain.libdevice()) is not None:
        sources += (Source("libdevice", "lazy", libdevice),)
    lto = request.target == "ltoir"
    return Plan(Job(Nvvm(), sources[0].name, request.target, arch.as_virtual(), settings, sources, lto))


def _plan_nvrtc(request: CompileRequest, toolchain: Toolchain) -> Plan:
    (main, *headers), settings, arch, reads_headers, toolkit_dirs, fixed_dirs = request.inputs
    name = main.name
    debug_source = None
    if _wants_debug_source(main, settings) and (folder := toolchain.debug_folder()):
        debug_source = DebugSource(os.path.join(folder, f"{hashlib.sha256(main.data).hexdigest()[:24]}.cu"), main.data)
        main = _as_if_read_from(debug_source.path, main, reads_headers=reads_headers)
    wants_toolkit = reads_headers and "use_bundled_headers" not in settings.fields
    job = Job(
        backend=_compiler_for(settings),
        name=name,
        target=request.target,
        arch=arch,
        settings=settings,
        sources=(main, *headers),
        lto=request.target == "ltoir",
        name_expressions=tuple(map(as_bytes, request.expressions)),
        reads_headers=reads_headers,
        toolkit_dirs=(toolkit_dirs or toolchain.toolkit_dirs()) if wants_toolkit else (),
        fixed_dirs=fixed_dirs,
    )
    return Plan(job, debug_source=debug_source)


def _wants_debug_source(main: Source, settings: Settings) -> bool:
    """Only the fields ask for this. Doing it for `extra_flags` too would change the keys of stored results."""
    return main.name == DEFAULT_NAME and bool(settings.fields.get("debug") or settings.fields.get("lineinfo"))


def _compiler_for(settings: Settings) -> Nvrtc:
    if not settings.is_on("tile"):
        return Nvrtc()
    from cudalink.backends.tile import Tile

    return Tile()


def _as_if_read_from(path: str, source: Source, *, reads_headers: bool) -> Source:
    if not reads_headers:
        return source._replace(name=path)
    # A new name would move the search for quoted includes away from the working directory.
    return source._replace(data=cpp.line_directive(text.encode(path)) + source.data)
