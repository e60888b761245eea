"""Plans for NVRTC and libNVVM."""

import hashlib
import os
from dataclasses import dataclass
from typing import NamedTuple

from cudalink import object_code
from cudalink.arch import Arch, Release
from cudalink.backends.base import Job, Result
from cudalink.backends.nvrtc import Nvrtc
from cudalink.checks.compiles import check_compile
from cudalink.errors import InputError
from cudalink.formats import text
from cudalink.formats.source import Source
from cudalink.options.program import DEFAULT_NAME
from cudalink.options.settings import Settings
from cudalink.plans import DebugSource, Plan, read_target, require_real_arch
from cudalink.plans.inherit import origin_of
from cudalink.plans.sources import as_bytes, read_expressions


class CompileRequest(NamedTuple):
    """A compile before its target is chosen. The `companions` are headers in memory, or further modules."""

    main: Source
    companions: tuple[Source, ...]
    settings: Settings
    arch: Arch
    reads_headers: bool

    def wants_toolkit_headers(self) -> bool:
        return self.reads_headers and "use_bundled_headers" not in self.settings.fields

    def wants_debug_source(self) -> bool:
        """Only the fields ask for this. Doing it for `extra_flags` too would change the keys of stored results."""
        fields = self.settings.fields
        if not (fields.get("debug") or fields.get("lineinfo")):
            return False
        return self.main.kind == "c++" and self.main.name == DEFAULT_NAME

    def wants_libdevice(self) -> bool:
        return self.main.kind == "nvvm" and self.settings.is_on("use_libdevice")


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


class CompileFacts(NamedTuple):
    """What a compile plan has to know about the machine. Each is looked up only if the request wants it."""

    driver: Release | None = None
    toolkit_dirs: tuple[str, ...] = ()
    debug_folder: str | None = None
    libdevice: bytes | None = None


@dataclass(eq=False, repr=False, kw_only=True)
class CompilePlan(Plan):
    """`expressions` are as the user wrote them, and `driver` is the release of the installed driver."""

    expressions: tuple[str | bytes, ...] = ()
    driver: Release | None = None

    def check(self, result: Result) -> None:
        check_compile(result, self.job, self.driver)

    def wrap(self, result: Result) -> object_code.ObjectCode:
        names = dict(zip(self.expressions, result.lowered, strict=True))
        job = self.job
        return object_code.make(result.code, job.target, job.name, names, result.kernels, (origin_of(job),))


def plan_compile(request: CompileRequest, facts: CompileFacts, target_type: object, expressions: object) -> CompilePlan:
    if request.main.kind == "nvvm":
        plan = _plan_nvvm(request, facts, target_type)
    else:
        plan = _plan_nvrtc(request, facts, target_type, read_expressions(expressions))
    plan.job.backend.check(plan.job)
    return plan


def _wants_lto(settings: Settings, target: str) -> bool:
    if target == "ltoir" and settings.get("link_time_optimization") is False:
        raise InputError("The target 'ltoir' contradicts link_time_optimization=False. Leave the option unset.")
    return target == "ltoir"


def _plan_nvvm(request: CompileRequest, facts: CompileFacts, target_type: object) -> CompilePlan:
    from cudalink.backends.nvvm import Nvvm

    target = read_target(target_type, ("ptx", "ltoir"), "NVVM IR")
    sources = (request.main, *request.companions)
    if facts.libdevice is not None:
        sources += (Source("libdevice", "lazy", facts.libdevice),)
    lto = _wants_lto(request.settings, target)
    job = Job(Nvvm(), request.main.name, target, request.arch.as_virtual(), request.settings, sources, lto)
    return CompilePlan(job, driver=facts.driver)


def _plan_nvrtc(
    request: CompileRequest, facts: CompileFacts, target_type: object, expressions: tuple[str | bytes, ...]
) -> CompilePlan:
    target = read_target(target_type, ("ptx", "cubin", "ltoir"), "C++")
    lto = _wants_lto(request.settings, target)
    if not lto and request.settings.fields.get("link_time_optimization"):
        raise InputError(
            f"The target '{target}' contradicts link_time_optimization=True, with which NVRTC gives only LTO-IR. "
            "Compile to 'ltoir' and link that, or leave the option unset."
        )
    require_real_arch(request.arch, target)
    main = request.main
    debug_source = None
    if facts.debug_folder is not None:
        file_name = f"{hashlib.sha256(main.data).hexdigest()[:24]}.cu"
        debug_source = DebugSource(os.path.join(facts.debug_folder, file_name), main.data)
        main = _as_if_read_from(debug_source.path, main, reads_headers=request.reads_headers)
    job = Job(
        backend=_compiler_for(request.settings),
        name=request.main.name,
        target=target,
        arch=request.arch,
        settings=request.settings,
        sources=(main, *request.companions),
        lto=lto,
        name_expressions=tuple(map(as_bytes, expressions)),
        reads_headers=request.reads_headers,
        toolkit_dirs=facts.toolkit_dirs,
    )
    return CompilePlan(job, debug_source=debug_source, expressions=expressions, driver=facts.driver)


def _compiler_for(settings: Settings) -> Nvrtc:
    if not settings.is_on("tile"):
        return Nvrtc()
    from cudalink.backends.tile import Tile

    return Tile()


def _as_if_read_from(path: str, source: Source, *, reads_headers: bool) -> Source:
    if not reads_headers:
        return source._replace(name=path)
    # A new name would move the search for quoted includes away from the working directory.
    quoted = text.encode(path).replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    return source._replace(data=b'#line 1 "%s"\n%s' % (quoted, source.data))
