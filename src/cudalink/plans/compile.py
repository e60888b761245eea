"""Plans for NVRTC and libNVVM."""

from __future__ import annotations

import functools
import os

from cudalink import formats, object_code
from cudalink.arch import Arch, dotted, parse_arch
from cudalink.backends.job import Job, NativeFailure, Result, Source, c_string
from cudalink.errors import CompileError, InputError, InputTypeError, warn
from cudalink.formats import files, text
from cudalink.formats.image import Damaged
from cudalink.options import program as options
from cudalink.plans import Plan, read_target, require_real_arch, working_directory
from cudalink.toolchain import driver, libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from cudalink.options.values import Values

PCH_FILE_FLAGS = ("--create-pch=", "--use-pch=")
# With these, the output records the working directory. `extra_flags` may use the short spellings.
_RECORDS_CWD = frozenset(("--dlink-time-opt", "--device-debug", "-G", "--generate-line-info", "-lineinfo"))


class CompilePlan(Plan):
    """`expressions` are as the user wrote them. `includes` is False when no header can be read."""

    expressions: tuple[str | bytes, ...] = ()
    includes: bool = False

    def surroundings(self) -> tuple[str, ...]:
        return () if _RECORDS_CWD.isdisjoint(self.job.flags) else (working_directory(),)

    @property
    def has_pch(self) -> bool:
        return any(flag == "--pch" or flag.startswith(PCH_FILE_FLAGS) for flag in self.job.flags)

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

    def check(self, result: Result) -> None:
        if result.code in (b"", b"\0"):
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
        if not self.includes and self.job.backend == "NVRTC" and not self.job.sources[0].data.lstrip():
            warn(f"The source of '{self.name}' is empty, and so is the result.")

    def wrap(self, result: Result) -> object_code.ObjectCode:
        names = dict(zip(self.expressions, result.lowered, strict=True)) if result.lowered else {}
        return object_code.make(result.code, self.job.target, self.name, names, result.kernels)


def read_source(code: object, name: str, kind: str) -> Source:
    """Check a source and normalise its text."""
    if not isinstance(code, (str, bytes, bytearray)):
        raise InputTypeError(f"The code of '{name}' must be str, bytes or bytearray, not {type(code).__name__}.")
    label = f"'{name}'"
    files.check_size(len(code), files.SOURCE_LIMIT, label)
    if not isinstance(code, str):
        from cudalink.formats.nvvm_ir import is_bitcode

        code = bytes(code)
        if kind == "nvvm" and is_bitcode(code):
            return Source(name, kind, code)
        if binary := formats.sniff_binary(code):
            raise InputError(f"{label} holds {formats.NOUNS[binary]}, not source. Use ObjectCode.from_{binary}.")
    try:
        data = text.clean(code)
    except Damaged as damage:
        raise formats.blame(label, damage) from None
    files.check_size(len(data), files.SOURCE_LIMIT, label)
    if kind in ("ptx", "nvvm") and (not data or data.isspace()):
        raise InputError(f"{label} is empty: there is nothing to compile.")
    return Source(name, kind, data)


def _wants_lto(values: Values, target: str) -> bool:
    if target == "ltoir" and values.get("link_time_optimization") is False:
        raise InputError("The target 'ltoir' contradicts link_time_optimization=False. Leave the option unset.")
    return target == "ltoir"


@functools.lru_cache(maxsize=256)
def _nvrtc_flags(
    fields: tuple[tuple[str, Any], ...], arch_name: str, target_name: str
) -> tuple[str, tuple[str, ...], bool]:
    """The target, its flags, and whether they can bring in a header. Pure, and most programs share a few answers."""
    values, arch = dict(fields), parse_arch(arch_name)
    target = read_target(target_name, ("ptx", "cubin", "ltoir"), "C++")
    if _wants_lto(values, target):
        values["link_time_optimization"] = True
    elif values.get("link_time_optimization"):
        raise InputError(
            f"The target '{target}' contradicts link_time_optimization=True, with which NVRTC gives only LTO-IR. "
            "Compile to 'ltoir' and link that, or leave the option unset."
        )
    require_real_arch(arch, target)
    free_text = " ".join([*values.get("extra_flags", ()), *values.get("define_macro", ())])
    return target, tuple(options.nvrtc_flags(values, arch)), "pre_include" in values or "include" in free_text


def plan_nvrtc(
    sources: tuple[Source, ...], values: Values, arch: Arch, target_type: object, name_expressions: object
) -> CompilePlan:
    target, flags, includes = _nvrtc_flags(tuple(values.items()), arch.spelling, str(target_type))
    main = sources[0]
    spliced = main.data.replace(b"\\\n", b"")
    includes = includes or spliced.find(b"include") >= 0 or spliced.find(b"import") >= 0
    if includes and "use_bundled_headers" not in values:
        from cudalink.toolchain.headers import find_headers

        folders = dict.fromkeys(found.path for found in find_headers(libraries.require("nvrtc")))
        flags += tuple(f"--include-path={folder}" for folder in folders)
    if main.name == options.DEFAULT_NAME and (values.get("debug") or values.get("lineinfo")):
        from cudalink.plans.debug_source import on_disk

        sources = (on_disk(main, includes=includes), *sources[1:])
    expressions, encoded = ((), ()) if name_expressions == () else _read_expressions(name_expressions)
    return CompilePlan(main.name, Job("NVRTC", target, flags, sources, encoded), expressions, includes)


def _read_expressions(given: object) -> tuple[tuple[str | bytes, ...], tuple[bytes, ...]]:
    """The distinct expressions, as given and as bytes."""
    if isinstance(given, str | bytes):
        given = (given,)
    expressions = () if given is None else tuple(given) if hasattr(given, "__iter__") else (given,)
    for item in expressions:
        if not isinstance(item, str | bytes):
            raise InputTypeError(f"A name expression must be str or bytes, not {type(item).__name__}.")
        if "\0" in os.fsdecode(item):
            raise InputError(f"The name expression {item!r} contains a NUL character; remove it.")
    distinct = tuple(dict.fromkeys(expressions))
    return distinct, tuple(c_string(item) if isinstance(item, str) else item for item in distinct)


def plan_nvvm(sources: tuple[Source, ...], values: Values, arch: Arch, target_type: object) -> CompilePlan:
    target = read_target(target_type, ("ptx", "ltoir"), "NVVM IR")
    flags = options.nvvm_flags(values, arch, lto=_wants_lto(values, target))
    if values.get("use_libdevice"):
        from cudalink.toolchain.headers import find_libdevice

        libdevice = files.read_file(find_libdevice(libraries.require("nvvm")), files.BINARY_LIMIT)
        sources = (*sources, Source("libdevice", "lazy", libdevice))
    return CompilePlan(sources[0].name, Job("NVVM", target, tuple(flags), sources))
