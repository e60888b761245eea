"""NVRTC: C++ to PTX, a cubin or LTO-IR."""

import ctypes
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from cudalink.arch import Release
from cudalink.backends.base import Backend, Handle, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.errors import CUDAError, NVRTCError
from cudalink.formats.source import Source
from cudalink.formats.text import decode_log, encode
from cudalink.options.settings import Flag
from cudalink.options.table import Effect
from cudalink.toolchain import libraries, process
from cudalink.typing import CompilerBackendType, PCHStatusType

# Asking NVRTC for a kernel's parameter types.
#
# The name expression of a template that is never defined adds no code, and its lowered name spells its arguments. Here
# the arguments are the kernel's type, and the same type with each enumeration replaced by its integer type.
#
# A name does not give the layout of a struct. So if a parameter may be a struct or point to a struct,
# `cudalink.build.describing` finds out more and appends it to the lowered name, in the form of `formats.stored_types`.

# Keys, bundles and pickles have the expression and not the declarations. So neither may change what it means.
TEMPLATE = "__cudalink_signature"
DECLARATIONS = b"""

template <class, class> __global__ void __cudalink_signature();
template <class __Kernel> struct __cudalink_as_passed { typedef __Kernel __type; };
template <class __Type, bool = __is_enum(__Type)> struct __cudalink_plain { typedef __Type __type; };
template <class __Type> struct __cudalink_plain<__Type, true> { typedef __underlying_type(__Type) __type; };
template <class... __Type> struct __cudalink_as_passed<void(__Type...)> {
    typedef void __type(typename __cudalink_plain<__Type>::__type...);
};
template <class __Kernel> struct __cudalink_as_passed<__Kernel *> : __cudalink_as_passed<__Kernel> {};

template <class> __global__ void __cudalink_facts();
template <class __Name, unsigned long long __size, unsigned long long __alignment, int __empty> struct __cudalink_fact;
template <class __Type> struct __cudalink_bare { typedef __Type __type; };
template <class __Type> struct __cudalink_bare<__Type *> : __cudalink_bare<__Type> {};
template <class __Type> struct __cudalink_bare<__Type *__restrict__> : __cudalink_bare<__Type> {};
template <class __Type> struct __cudalink_bare<__Type &> : __cudalink_bare<__Type> {};
template <class __Type> struct __cudalink_bare<const __Type> : __cudalink_bare<__Type> {};
template <class __Type> struct __cudalink_bare<volatile __Type> : __cudalink_bare<__Type> {};
template <class __Type> struct __cudalink_bare<const volatile __Type> : __cudalink_bare<__Type> {};
template <class __Type, int __length> struct __cudalink_bare<__Type[__length]> : __cudalink_bare<__Type> {};
template <class __Type, int __length> struct __cudalink_bare<const __Type[__length]> : __cudalink_bare<__Type> {};
template <class __Type, int __length> struct __cudalink_bare<volatile __Type[__length]> : __cudalink_bare<__Type> {};
template <class __Type, int __length>
struct __cudalink_bare<const volatile __Type[__length]> : __cudalink_bare<__Type> {};
template <class __Type, class __Name, bool = __is_class(__Type) || __is_union(__Type), bool = true>
struct __cudalink_measure { typedef __cudalink_fact<__Name, 0, 1, 0> __type; };
template <class __Type, class __Name> struct __cudalink_measure<__Type, __Name, true, sizeof(__Type) != 0> {
    typedef __cudalink_fact<__Name, sizeof(__Type), alignof(__Type), __is_empty(__Type)> __type;
};
template <class __Type>
struct __cudalink_unnamed : __cudalink_measure<typename __cudalink_bare<__Type>::__type, void> {};
template <class __Type, class __Bare = typename __cudalink_bare<__Type>::__type>
struct __cudalink_named : __cudalink_measure<__Bare, typename __cudalink_plain<__Bare>::__type> {};
template <class __Kernel> struct __cudalink_measure_all { typedef void __type(); };
template <class... __Type> struct __cudalink_measure_all<void(__Type...)> {
    typedef void __type(typename __cudalink_unnamed<__Type>::__type...);
};
template <int, class> struct __cudalink_parameter;
template <class __First, class... __Rest>
struct __cudalink_parameter<0, void(__First, __Rest...)> { typedef __First __type; };
template <int __index, class __First, class... __Rest>
struct __cudalink_parameter<__index, void(__First, __Rest...)> : __cudalink_parameter<__index - 1, void(__Rest...)> {};
"""


def expression_for(kernel: str) -> str:
    """Return the name expression that asks for a signature. `kernel` is a name expression too. This needs C++11."""
    return f"{TEMPLATE}<decltype({kernel}), __cudalink_as_passed<decltype({kernel})>::__type>"


def declared_in(text: bytes, expressions: Sequence[bytes]) -> bytes:
    """Return the main source, followed by whatever these name expressions need."""
    if any(expression.startswith(TEMPLATE.encode()) for expression in expressions):
        return text + DECLARATIONS
    return text


def function_type_in(expression: bytes) -> bytes | None:
    """Return the C++ for the kernel's type with enumerations as integers, if the expression asks for a signature."""
    found = re.fullmatch(
        rb"%s<(decltype\(.*\)), (__cudalink_as_passed<\1>::__type)>" % TEMPLATE.encode(), expression, re.S
    )
    return found[2] if found else None


def lacks_types(answer: bytes) -> bool:
    """Detect the lowered name of a signature that may involve a struct, and to which no types have been added."""
    if TEMPLATE.encode() not in answer or b"\0" in answer:
        return False
    # Every cache hit calls this function, but only the hit of a Kernel gets this far. A Kernel needs these anyway.
    from cudalink.formats import cpp_types, names

    spelled = names.of_signature(os.fsdecode(answer)) or ()
    return any(cpp_types.may_involve_struct(found.passed_as or "") for found in spelled)


# Keeping NVRTC from crashing when a source ends in the middle of a declaration.
#
# NVRTC reads the name expressions as if they were the last lines of the source. If it is still collecting the
# initialiser
# of a variable template at that point, and a name expression names that template, the process dies with a segmentation
# fault (seen from 12.4 to 13.5). An undefined type is enough to get there: NVRTC takes
#
#     template <int N> __global__ void k(Undefined *a) {}
#
# for a variable `k` with the initialiser `(Undefined * a)`, and reads on until it finds a semicolon outside all
# brackets.
#
# Two things prevent the crash, and neither changes the output:
#
# - The terminator follows the source, and supplies that semicolon.
# - If a bracket is still open, NVRTC swallows the terminator too. The guard is a name expression that uses a hundred
#   names from the terminator. Each is then an error, and NVRTC gives up at a hundred errors, before it reaches the
# user's
#   name expressions.

_ERROR_LIMIT = 100
_NAMES = [b"__cudalink_end_%d" % number for number in range(_ERROR_LIMIT)]

# The first line is what an error shows if the source lacks its last semicolon.
TERMINATOR = b"""

typedef int __cudalink_end_of_source;
enum { %s };
template <int> __global__ void __launch_bounds__(1) __cudalink_guard();
""" % b", ".join(_NAMES)
# NVRTC takes the name expressions in alphabetical order, and a tab comes before anything that can start a name.
GUARD = b"\t__cudalink_guard<(%s)>" % b" + ".join(_NAMES)


def was_stopped_by_guard(log: str) -> bool:
    """Detect a compile that the guard ended. Its log is mostly the guard's errors, which are of no use."""
    return 'identifier "__cudalink_end_0" is undefined' in log


# The calls into NVRTC.

_BEFORE_A_PATH = r"-I[ =]?|(?:-Xcudafe=)?--?[\w-]*(?:include|path|pch|dir|headers|output|time|trace)[ =]"
_PCH_STATUSES = {0: PCHStatusType.CREATED, 13: PCHStatusType.NOT_ATTEMPTED}


@functools.cache
def _bindings() -> Any:
    libraries.load("nvrtc")
    from cuda.bindings import nvrtc

    return nvrtc


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_bindings(), f"nvrtc{function}")(*arguments)
    if status:
        raise NativeFailure(int(status), status.name)
    return results[0] if len(results) == 1 else results


def _fetch(program: object, what: str) -> bytes:
    buffer = bytearray(_call(f"Get{what}Size", program))
    if buffer:
        _call(f"Get{what}", program, buffer)
    return bytes(buffer)


def _fetch_tile_ir(program: Any) -> bytes:
    """The bindings may be older than the library, and lack these two functions."""
    library = libraries.native("nvrtc")
    handle = ctypes.c_void_p(int(program))
    size = ctypes.c_size_t()
    status = library.nvrtcGetTileIRSize(handle, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if size.value:
        status = library.nvrtcGetTileIR(handle, buffer)
    if status:
        raise NativeFailure(status, f"status {status} from nvrtcGetTileIR")
    return buffer.raw


@functools.cache
def version() -> Release:
    major, minor = _call("Version")
    return major, minor


def supported_archs() -> list[int]:
    return sorted(_call("GetSupportedArchs"))


def reserve_pch_heap(size: int) -> None:
    """Growing the heap makes every existing PCH of this process unusable."""
    if _call("GetPCHHeapSize") < size:
        _call("SetPCHHeapSize", size)


def texts_of(job: Job) -> dict[str, bytes]:
    """All the text that the preprocessor gets from memory, by name, with the main source first."""
    pieces: dict[str, list[bytes]] = {}
    for source in job.sources:
        pieces.setdefault(source.name, []).append(source.data)
    options = [encode(flag.text) for flag in job.flags if flag.field not in ("define_macro", "extra_flags")]
    options += [encode(" ".join(flag.words)) for flag in job.settings.extra if flag.field != "define_macro"]
    options += [encode(f"#define {macro.replace('=', ' ', 1)}") for macro in job.settings.texts("define_macro")]
    options += job.name_expressions
    # Each is a text of its own, or else the /* or the last backslash of one would hide the next.
    for number, option in enumerate(options, 1):
        pieces.setdefault(f"<option {number}>", []).append(option)
    return {name: b"\n".join(texts) for name, texts in pieces.items()}


def search_dirs(job: Job) -> list[str]:
    """The folders on the include path."""
    folders = []
    if bundle := job.settings.get("use_bundled_headers"):
        folders += [bundle, os.path.join(bundle, "cccl")]
    folders += [*job.settings.texts("include_path"), *job.toolkit_dirs]
    # NVRTC trims the end of every flag.
    return [folder.rstrip(" \t\n\r\v\f") for folder in folders]


def is_toolkit_header(path: str, job: Job) -> bool:
    """Whether it came with the toolkit or with a front end, and so was written for NVRTC."""
    folders = filter(None, (*job.toolkit_dirs, *job.fixed_dirs, job.settings.get("use_bundled_headers")))
    return any(path.startswith(folder + os.sep) for folder in folders)


def sources_of(job: Job) -> list[Source]:
    """The job's sources as NVRTC gets them."""
    main, *headers = job.sources
    text = declared_in(main.data, job.name_expressions)
    if job.name_expressions:
        text += TERMINATOR
    return [main._replace(data=text), *headers]


def create(job: Job) -> Any:
    main, *headers = sources_of(job)
    texts = [header.data for header in headers]
    names = [encode(header.name) for header in headers]
    return _call("CreateProgram", main.data, process.name_to_native(main.name), len(headers), texts, names)


def destroy(program: object) -> None:
    _call("DestroyProgram", program)


def _native(flag: str) -> bytes:
    """A word that follows its flag is taken for a path if there is such a file."""
    named = None if flag.isascii() else re.match(_BEFORE_A_PATH, flag)
    if named is not None:
        return encode(named[0]) + process.to_native(flag[named.end() :])
    if not flag.startswith("-") and os.path.exists(flag):
        return process.to_native(flag)
    return encode(flag)


def needs_ptx_too(job: Job) -> bool:
    """Return whether the job gives a finished cubin, whose PTX is needed to detect dynamic shared memory."""
    return job.target == "cubin" and not job.is_relocatable


def with_facts_of_ptx(result: Result, ptx: bytes) -> Result:
    """Return the result with what the PTX of the same compile says about its kernels."""
    # A cache hit imports api.py, and should not wait for this import.
    from cudalink.formats import launch_needs

    return result._replace(dynamic_shared=launch_needs.kernels_in_ptx(ptx))


def compile_job(job: Job, more_flags: Sequence[str] = ()) -> Result:
    """Compile the job once, as it is.

    The driver's own cache is always off. NVRTC's key for it leaves out ftz, prec_div, prec_sqrt and gen_opt_lto, so it
    can answer with code that any program once built under other settings. Reaching it also starts the driver, after
    which a forked child cannot use the GPU.
    """
    arguments = [_native(flag) for flag in (*job.arguments_without_driver_cache(version()), *more_flags)]
    program = create(job)
    try:
        guard = [GUARD] if job.name_expressions else []
        for expression in (*guard, *job.name_expressions):
            _call("AddNameExpression", program, expression)
        (status,) = _bindings().nvrtcCompileProgram(program, len(arguments), arguments)
        log = decode_log(process.to_utf8(_fetch(program, "ProgramLog")))
        if status:
            raise NativeFailure(int(status), status.name, log)
        pch_status = None
        if job.settings.is_on("pch") or job.settings.is_on("create_pch"):
            (status,) = _bindings().nvrtcGetPCHCreateStatus(program)
            pch_status = _PCH_STATUSES.get(int(status), PCHStatusType.FAILED)
        lowered = tuple(_call("GetLoweredName", program, expression) for expression in job.name_expressions)
        code = _fetch(program, job.target.upper())
        tile_ir = _fetch_tile_ir(program) if job.settings.is_on("tile") else b""
        result = Result(code, log, lowered=lowered, release=version(), pch_status=pch_status, tile_ir=tile_ir)
        return with_facts_of_ptx(result, _fetch(program, "PTX")) if needs_ptx_too(job) else result
    finally:
        destroy(program)


# NVRTC: C++ to PTX, a cubin or LTO-IR.


class Nvrtc(Backend):
    kind = CompilerBackendType.NVRTC

    def identity(self) -> Identity:
        return Identity.of_library("nvrtc")

    def check(self, job: Job) -> None:
        job.settings.check_extra_flags()

    def flags(self, job: Job) -> list[Flag]:
        flags = job.settings.render(self.kind, arch=job.arch, link_time_optimization=job.lto)
        for folder in job.toolkit_dirs:
            flags.append(Flag("include_path", job.settings.row("include_path").spellings[self.kind].flag + folder))
        return flags

    def supported_archs(self) -> list[int] | None:
        return supported_archs()

    def records_directory(self, job: Job) -> bool:
        return job.lto or bool(job.settings.having(Effect.RECORDS_DIRECTORY))

    def run(self, job: Job, options: RunOptions) -> Result:
        from cudalink.backends import nvrtc_tracing

        return nvrtc_tracing.run(job, options)

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        from cudalink.backends import compile_errors

        compiler = compile_errors.Compiler("nvrtc", version, supported_archs, NVRTCError)
        return compile_errors.explain(failure, job, compiler)

    def open(self, job: Job) -> Handle:
        program = create(job)
        return Handle(program, lambda: destroy(program))
