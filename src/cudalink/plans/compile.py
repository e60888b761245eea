"""Plans for NVRTC and libNVVM."""

from __future__ import annotations

import os

from cudalink import formats, object_code
from cudalink.arch import Arch, dotted
from cudalink.backends.job import Job, NativeFailure, Result, Source, c_string
from cudalink.errors import CompileError, InputError, InputTypeError, warn
from cudalink.formats import files, text
from cudalink.options import program as options
from cudalink.plans import Plan, read_target, working_directory
from cudalink.toolchain import driver, libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cudalink.options.values import Values

_PCH_FLAGS = ("--create-pch=", "--use-pch=")
# With these, the output records the working directory. `extra_flags` may use the short spellings.
_RECORDS_CWD = frozenset(("--dlink-time-opt", "--device-debug", "-G", "--generate-line-info", "-lineinfo"))


class CompilePlan(Plan):
    """`expressions` are as the user wrote them. `includes` is False when no header can be read."""

    expressions: tuple[str | bytes, ...] = ()
    includes: bool = False

    def surroundings(self) -> tuple[str, ...]:
        return () if _RECORDS_CWD.isdisjoint(map(str.strip, self.job.flags)) else (working_directory(),)

    @property
    def has_pch(self) -> bool:
        return any(flag == "--pch" or flag.startswith(_PCH_FLAGS) for flag in self.job.flags)

    def run(self, *, watch: bool = False, share_pch: bool = False) -> Result:
        """`share_pch` makes or reuses a PCH, for a worker that has more sources with the same includes to come."""
        try:
            if self.job.backend == "NVVM":
                from cudalink.backends import nvvm

                return nvvm.run(self.job)
            return self._run_nvrtc(watch, share_pch)
        except NativeFailure as failure:
            from cudalink.checks.compile_errors import explain

            raise explain(failure, self.job, self.name) from None

    def _run_nvrtc(self, watch: bool, share_pch: bool) -> Result:
        if self.has_pch or self.includes:
            from cudalink.backends import pch, traced

            if self.has_pch:
                return pch.run(self.job)
            return pch.run_shared(self.job) if share_pch else traced.run(self.job, watch=watch)
        from cudalink.backends import nvrtc

        result = nvrtc.run(self.job)
        if not watch:
            return result
        from cudalink.includes.observe import observe_text

        return result._replace(manifest=observe_text(self.job.texts()))

    def finish(self, result: Result) -> object_code.ObjectCode:
        if not result.code.strip(b"\0"):
            raise CompileError(
                f"Compiling '{self.name}' reported success, and gave no {self.job.target}. "
                f"One of these flags asks for another kind of output: {' '.join(self.job.flags)}",
                result.log,
            )
        if (
            self.job.target == "ptx"
            and result.release
            and (installed := driver.version())
            and installed < result.release
        ):
            warn(
                f"The CUDA driver version is older than the backend version ({dotted(installed)} < NVRTC "
                f"{dotted(result.release)}), so the driver cannot load this PTX as it is. Compile to a cubin, "
                "or load it with get_kernel(), which assembles it first."
            )
        if not self.includes and self.job.backend == "NVRTC" and not self.job.sources[0].data.strip():
            warn(f"The source of '{self.name}' is empty, and so is the result.")
        names = dict(zip(self.expressions, result.lowered, strict=True))
        return object_code.wrap(result.code, self.job.target, self.name, names, result.kernels)


def read_source(code: object, name: str, kind: str) -> Source:
    """Check a source and normalise its text."""
    if not isinstance(code, str | bytes | bytearray):
        raise InputTypeError(f"The code of '{name}' must be str, bytes or bytearray, not {type(code).__name__}.")
    label = f"'{name}'"
    files.check_size(len(code), files.SOURCE_LIMIT, label)
    code = code if isinstance(code, str) else bytes(code)
    if kind == "nvvm" and isinstance(code, bytes):
        from cudalink.formats.nvvm_ir import is_bitcode

        if is_bitcode(code):
            return Source(name, kind, code)
    with formats.blaming(label):
        if isinstance(code, bytes) and (binary := formats.sniff_binary(code)):
            raise InputError(f"{label} holds {formats.NOUNS[binary]}, not source. Use ObjectCode.from_{binary}.")
        data = text.clean(code)
    files.check_size(len(data), files.SOURCE_LIMIT, label)
    if kind in ("ptx", "nvvm") and (not data or data.isspace()):
        raise InputError(f"{label} is empty: there is nothing to compile.")
    return Source(name, kind, data)


def _wants_lto(values: Values, target: str) -> bool:
    if target == "ltoir" and values.get("link_time_optimization") is False:
        raise InputError("The target 'ltoir' contradicts link_time_optimization=False. Leave the option unset.")
    return target == "ltoir"


def plan_nvrtc(
    sources: tuple[Source, ...], values: Values, arch: Arch, target_type: object, name_expressions: object
) -> CompilePlan:
    target = read_target(target_type, ("ptx", "cubin", "ltoir"), "C++")
    if _wants_lto(values, target):
        values = {**values, "link_time_optimization": True}
    elif values.get("link_time_optimization"):
        raise InputError(
            f"The target '{target}' contradicts link_time_optimization=True, with which NVRTC gives only LTO-IR. "
            "Compile to 'ltoir' and link that, or leave the option unset."
        )
    if target == "cubin" and arch.virtual:
        raise InputError(
            f"The target 'cubin' needs a real architecture: use {arch._replace(virtual=False)}, not {arch}."
        )
    flags, main = options.nvrtc_flags(values, arch), sources[0]
    includes = _mentions_include(main.data) or "pre_include" in values or "include" in str(values.get("extra_flags"))
    includes = includes or "include" in str(values.get("define_macro"))
    if includes and "use_bundled_headers" not in values:
        from cudalink.toolchain.headers import find_headers

        folders = dict.fromkeys(found.path for found in find_headers(libraries.require("nvrtc")))
        flags += [f"--include-path={folder}" for folder in folders]
    if main.name == options.DEFAULT_NAME and (values.get("debug") or values.get("lineinfo")):
        from cudalink.plans.debug_source import on_disk

        sources = (on_disk(main, includes=includes), *sources[1:])
    expressions = _read_expressions(name_expressions)
    encoded = tuple(c_string(item) if isinstance(item, str) else item for item in expressions)
    return CompilePlan(main.name, Job("NVRTC", target, tuple(flags), sources, encoded), expressions, includes)


def _mentions_include(source: bytes) -> bool:
    source = source.replace(b"\\\n", b"")
    return b"include" in source or b"import" in source


def _read_expressions(given: object) -> tuple[str | bytes, ...]:
    if isinstance(given, str | bytes):
        given = (given,)
    expressions = () if given is None else tuple(given) if hasattr(given, "__iter__") else (given,)
    for item in expressions:
        if not isinstance(item, str | bytes):
            raise InputTypeError(f"A name expression must be str or bytes, not {type(item).__name__}.")
        if "\0" in os.fsdecode(item):
            raise InputError(f"The name expression {item!r} contains a NUL character; remove it.")
    return tuple(dict.fromkeys(expressions))


def plan_nvvm(sources: tuple[Source, ...], values: Values, arch: Arch, target_type: object) -> CompilePlan:
    target = read_target(target_type, ("ptx", "ltoir"), "NVVM IR")
    flags = options.nvvm_flags(values, arch, lto=_wants_lto(values, target))
    if values.get("use_libdevice"):
        from cudalink.toolchain.headers import find_libdevice

        libdevice = files.read_file(find_libdevice(libraries.require("nvvm")), files.BINARY_LIMIT)
        sources = (*sources, Source("libdevice", "lazy", libdevice))
    return CompilePlan(sources[0].name, Job("NVVM", target, tuple(flags), sources))
