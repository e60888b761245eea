"""The backend for NVRTC, which compiles C++ to PTX, a cubin or LTO-IR.

A compile goes from `Nvrtc.run` to `compile_job`, which translates the job for `nvrtc_calls.compile_program` and
translates the answer back. `nvrtc_tracing` adds the flags that make NVRTC list the headers that it reads.

After the compile itself, this file has three more parts:

- facts about a job that other packages need, such as its include path;
- the name expressions that ask for a kernel's parameter types, a constant's value, or the list of kernels;
- the text that is appended to a source to keep NVRTC from crashing on name expressions.

Every cache hit imports this file, so whatever only a compile needs is imported inside the functions.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cudalink.arch import Release
from cudalink.backends.base import Backend, Handle, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.errors import CUDAError, NVRTCError
from cudalink.formats.text import decode_log, encode
from cudalink.options.settings import OptionFlag
from cudalink.options.table import Effect
from cudalink.toolchain import libraries, process
from cudalink.typing import CompilerBackendType, PCHStatusType

if TYPE_CHECKING:
    import ctypes

    from cudalink.backends.nvrtc_calls import NvrtcInput, NvrtcOutput

# This matches the start of a flag whose remainder is a path, such as "-I" or "--pch-dir=".
_BEFORE_A_PATH = r"-I[ =]?|(?:-Xcudafe=)?--?[\w-]*(?:include|path|pch|dir|headers|output|time|trace)[ =]"
# These are answers of nvrtcGetPCHCreateStatus. Any other answer is a failure.
_PCH_STATUSES = {0: PCHStatusType.CREATED, 13: PCHStatusType.NOT_ATTEMPTED}


class Nvrtc(Backend):
    """The backend that compiles C++."""

    kind = CompilerBackendType.NVRTC

    def run(self, job: Job, options: RunOptions) -> Result:
        """Compile or preprocess the job in this process, and find out which headers it depends on."""
        from cudalink.backends import nvrtc_tracing

        call_nvrtc = nvrtc_tracing.preprocess if job.target == nvrtc_tracing.PREPROCESSED_TARGET else compile_job
        if not (job.reads_headers and options.may_trace):
            return nvrtc_tracing.finish_untraced(call_nvrtc(job), job, options)
        trace = nvrtc_tracing.HeaderTrace(job, for_manifest=options.list_headers)
        with trace.recording() as listing_flags:
            result = call_nvrtc(job, listing_flags)
        trace.finish(result.log)
        return nvrtc_tracing.finish_traced(result, job, options, trace)

    def identity(self) -> Identity:
        return Identity.of_library("nvrtc")

    def check(self, job: Job) -> None:
        job.settings.check_extra_flags()

    def flags(self, job: Job) -> list[OptionFlag]:
        flags = job.settings.render(self.kind, arch=job.arch, link_time_optimization=job.lto)
        for folder in job.toolkit_dirs:
            flags.append(
                OptionFlag("include_path", job.settings.row("include_path").spellings[self.kind].flag + folder)
            )
        return flags

    def supported_archs(self) -> list[int] | None:
        return supported_archs()

    def records_directory(self, job: Job) -> bool:
        return job.lto or bool(job.settings.having(Effect.RECORDS_DIRECTORY))

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        from cudalink.backends import compile_errors

        compiler = compile_errors.FailedCompiler("nvrtc", version, supported_archs, NVRTCError)
        return compile_errors.explain_compile_failure(failure, job, compiler)

    def open(self, job: Job) -> Handle:
        """Return a program that is not compiled, as an ``nvrtcProgram`` of cuda-bindings, for `Program.handle`."""
        library = _library()
        # The bindings use whichever NVRTC is loaded, so they are imported after ours.
        from cuda.bindings.nvrtc import nvrtcProgram

        from cudalink.backends import nvrtc_calls

        try:
            program = nvrtc_calls.create_program(library, _native_sources(job))
        except nvrtc_calls.NvrtcCallError as error:
            raise NativeFailure(error.status, error.name) from None
        return Handle(nvrtcProgram(program.value), lambda: nvrtc_calls.destroy_program(library, program))


def compile_job(job: Job, more_flags: Sequence[str] = ()) -> Result:
    """Compile the job once in this process, exactly as it is. Raise `NativeFailure` if NVRTC refuses it."""
    from cudalink.backends import nvrtc_calls

    release = version()
    output = nvrtc_calls.compile_program(_library(), input_for(job, release, more_flags))
    return result_from(output, job, release)


def input_for(job: Job, release: Release, more_flags: Sequence[str] = ()) -> NvrtcInput:
    """Translate a job into what this release of NVRTC must be given.

    The driver's own cache is always turned off. NVRTC's key for that cache leaves out ftz, prec_div, prec_sqrt and
    gen_opt_lto, so the cache can return code that any program once built under other settings. Reaching the cache also
    starts the driver, after which a forked child cannot use the GPU.
    """
    flags = [*job.arguments_without_driver_cache(release), *more_flags]
    outputs = [job.target.upper()]
    if needs_ptx_too(job):
        outputs.append("PTX")
    if job.settings.is_on("tile"):
        outputs.append("TileIR")
    return {
        "sources": _native_sources(job),
        "flags": [_native_flag(flag) for flag in flags],
        "expressions": [GUARD, *job.name_expressions] if job.name_expressions else [],
        "outputs": outputs,
        "wants_pch_status": job.settings.is_on("pch") or job.settings.is_on("create_pch"),
    }


def result_from(output: NvrtcOutput, job: Job, release: Release) -> Result:
    """Translate NVRTC's answer to `input_for(job)` into a result, or raise its `NativeFailure`."""
    log = decode_log(process.restore_paths(output["log"]))
    if output["status"]:
        raise NativeFailure(output["status"], output["status_name"], log)
    pch_status = None
    if output["pch_status"] is not None:
        pch_status = _PCH_STATUSES.get(output["pch_status"], PCHStatusType.FAILED)
    dynamic_shared = None
    if needs_ptx_too(job):
        from cudalink.formats import launch_needs

        dynamic_shared = launch_needs.dynamic_shared_kernels(output["outputs"]["PTX"])
    return Result(
        output["outputs"][job.target.upper()],
        log,
        # The first lowered name is the guard's.
        lowered=tuple(output["lowered"][1:]),
        release=release,
        pch_status=pch_status,
        tile_ir=output["outputs"].get("TileIR", b""),
        dynamic_shared=dynamic_shared,
    )


def needs_ptx_too(job: Job) -> bool:
    """Return whether the job gives a finished cubin, whose PTX is needed to detect dynamic shared memory."""
    return job.target == "cubin" and not job.is_relocatable


def _native_sources(job: Job) -> list[tuple[bytes, bytes]]:
    """Return the name and text of each source. The main text is followed by whatever its name expressions need."""
    main, *headers = job.sources
    text = main.data
    if any(expression.startswith(SIGNATURE_TEMPLATE.encode()) for expression in job.name_expressions):
        text += SIGNATURE_DECLARATIONS
    if any(expression.startswith(CONSTANT_TEMPLATE.encode()) for expression in job.name_expressions):
        text += _CONSTANT_DECLARATION
    if job.name_expressions:
        text += TERMINATOR
    return [(process.encode_source_name(main.name), text), *((encode(header.name), header.data) for header in headers)]


def _native_flag(flag: str) -> bytes:
    """Encode a flag for NVRTC. On Windows, a path inside the flag needs another encoding than the rest."""
    if not flag.isascii() and (start := re.match(_BEFORE_A_PATH, flag)):
        return encode(start[0]) + process.encode_path(flag[start.end() :])
    # A value that follows its flag as a separate word is taken for a path if there is such a file.
    if not flag.startswith("-") and os.path.exists(flag):
        return process.encode_path(flag)
    return encode(flag)


# Questions for the library itself. Each of them loads NVRTC.


@functools.cache
def version() -> Release:
    """Return the major and minor version of the NVRTC in use."""
    import ctypes

    major, minor = ctypes.c_int(), ctypes.c_int()
    _call("Version", ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def supported_archs() -> list[int]:
    """Return the numbers of the architectures that NVRTC can compile for, such as 90, from oldest to newest."""
    import ctypes

    count = ctypes.c_int()
    _call("GetNumSupportedArchs", ctypes.byref(count))
    numbers = (ctypes.c_int * count.value)()
    _call("GetSupportedArchs", numbers)
    return sorted(numbers)


def reserve_pch_heap(size: int) -> None:
    """Make NVRTC's heap for precompiled headers at least `size` bytes.

    Call this before the first PCH is made: growing the heap makes every existing PCH of this process unusable.
    """
    import ctypes

    current = ctypes.c_size_t()
    _call("GetPCHHeapSize", ctypes.byref(current))
    if current.value < size:
        _call("SetPCHHeapSize", ctypes.c_size_t(size))


def _call(function: str, *arguments: object) -> None:
    """Call a function of NVRTC, named without its "nvrtc" prefix. Raise `NativeFailure` if it fails."""
    from cudalink.backends import nvrtc_calls

    try:
        nvrtc_calls.call(_library(), function, *arguments)
    except nvrtc_calls.NvrtcCallError as error:
        raise NativeFailure(error.status, error.name) from None


@functools.cache
def _library() -> ctypes.CDLL:
    return libraries.load_handle("nvrtc")


# Facts about a job, which need no library.


def texts_of(job: Job) -> dict[str, bytes]:
    """Return all the text that the preprocessor gets from memory, by name, with the main source first.

    Flags, macro definitions and name expressions count as text too, under names such as "<option 1>".
    """
    pieces: dict[str, list[bytes]] = {}
    for source in job.sources:
        pieces.setdefault(source.name, []).append(source.data)
    options = [encode(flag.text) for flag in job.flags if flag.field not in ("define_macro", "extra_flags")]
    options += [encode(" ".join(flag.words)) for flag in job.settings.extra if flag.field != "define_macro"]
    options += [encode(f"#define {macro.replace('=', ' ', 1)}") for macro in job.settings.texts("define_macro")]
    options += job.name_expressions
    # Each option is a separate text. If they were joined, a /* or a final backslash would hide the next option.
    for number, option in enumerate(options, 1):
        pieces.setdefault(f"<option {number}>", []).append(option)
    return {name: b"\n".join(texts) for name, texts in pieces.items()}


def search_dirs(job: Job) -> list[str]:
    """Return the folders on the job's include path, in the order in which NVRTC searches them."""
    folders = []
    if bundled_headers := job.settings.get("use_bundled_headers"):
        folders += [bundled_headers, os.path.join(bundled_headers, "cccl")]
    folders += [*job.settings.texts("include_path"), *job.toolkit_dirs]
    # NVRTC trims white space from the end of every flag.
    return [folder.rstrip(" \t\n\r\v\f") for folder in folders]


def is_toolkit_header(path: str, job: Job) -> bool:
    """Return whether a header came with the toolkit or with a front end such as CuPy, and so was written for NVRTC."""
    folders = filter(None, (*job.toolkit_dirs, *job.fixed_dirs, job.settings.get("use_bundled_headers")))
    return any(path.startswith(folder + os.sep) for folder in folders)


# Asking NVRTC for a kernel's parameter types.
#
# A name expression asks NVRTC for the lowered (mangled) name of a template instance. If the template is never defined,
# the expression adds no code, and the lowered name spells out the template's arguments. Here the arguments are the
# kernel's type, and the same type with each enumeration replaced by its integer type.
#
# A name does not give the layout of a struct. So if a parameter may be a struct or point to a struct, the pipeline
# measures the struct with the second half of the declarations, and appends what it found to the lowered name.
#
# Cache keys, bundles and pickles contain the expression but not the declarations. So the meaning of neither may change.

SIGNATURE_TEMPLATE = "__cudalink_signature"
SIGNATURE_DECLARATIONS = b"""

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


def signature_expression_for(kernel: str) -> str:
    """Return the name expression that asks for a kernel's signature. It needs C++11.

    `kernel` is a name expression too, such as "fill<1>".
    """
    return f"{SIGNATURE_TEMPLATE}<decltype({kernel}), __cudalink_as_passed<decltype({kernel})>::__type>"


def function_type_in(expression: bytes) -> bytes | None:
    """Return the C++ for the kernel's type with enumerations as integers, if the expression asks for a signature."""
    found = re.fullmatch(
        rb"%s<(decltype\(.*\)), (__cudalink_as_passed<\1>::__type)>" % SIGNATURE_TEMPLATE.encode(), expression, re.S
    )
    return found[2] if found else None


def lacks_types(answer: bytes) -> bool:
    """Detect the lowered name of a signature that may involve a struct, and to which no layouts have been appended."""
    if SIGNATURE_TEMPLATE.encode() not in answer or b"\0" in answer:
        return False
    # Every cache hit calls this function, but only the hit of a Kernel gets this far. A Kernel needs these anyway.
    from cudalink.formats import cpp_types, names

    parameters = names.parameters_of_signature(os.fsdecode(answer)) or ()
    return any(cpp_types.may_involve_struct(parameter.passed_as or "") for parameter in parameters)


# Two more name expressions, for `cudalink.load`. The meaning of these may never change either.

# All of cudalink's own name expressions start with this.
OWN_PREFIX = "__cudalink_"
# NVRTC never sees this expression. pipeline/kernel_lists.py answers it with a `formats.kernel_list.KernelList`.
KERNEL_LIST = "__cudalink_kernel_list_1"
CONSTANT_TEMPLATE = "__cudalink_constant"
_CONSTANT_DECLARATION = b"""

template <class, unsigned long long, unsigned long long> __global__ void __cudalink_constant();
template <class __Type> __device__ constexpr __Type __cudalink_by_value(__Type __value) { return __value; }
template <class __Type> __device__ constexpr unsigned long long __cudalink_whole(__Type __value) {
    return static_cast<unsigned long long>(__value);
}
__device__ constexpr unsigned long long __cudalink_whole(float) { return 0; }
__device__ constexpr unsigned long long __cudalink_whole(double) { return 0; }
"""


def constant_expression_for(expression: str) -> str:
    """Return the name expression that asks for the value of a constant expression. It needs C++11.

    The lowered name has three template arguments: the value's type, the bits of the value as a double, and the value
    as an unsigned integer, which is 0 for a float.
    """
    value_type = f"decltype(__cudalink_by_value(({expression})))"
    bits = f"__builtin_bit_cast(unsigned long long, static_cast<double>(({expression})))"
    return f"{CONSTANT_TEMPLATE}<{value_type}, {bits}, __cudalink_whole(({expression}))>"


# Keeping NVRTC from crashing when a source ends in the middle of a declaration.
#
# NVRTC reads the name expressions as if they were the last lines of the source. If it is still collecting the
# initialiser of a variable template at that point, and a name expression names that template, the process dies with a
# segmentation fault (seen from 12.4 to 13.5). An undefined type is enough to get there: NVRTC takes
#
#     template <int N> __global__ void k(Undefined *a) {}
#
# for a variable `k` with the initialiser `(Undefined * a)`, and reads on until it finds a semicolon outside all
# brackets.
#
# Two things prevent the crash, and neither changes the output:
#
# - The *terminator* is text that follows the source, and supplies that semicolon.
# - If a bracket is still open, NVRTC swallows the terminator too. The *guard* is a name expression that uses a hundred
#   names from the terminator. Each name is then an error, and NVRTC gives up at a hundred errors, before it reaches
#   the user's name expressions.

_ERROR_LIMIT = 100
_GUARD_NAMES = [b"__cudalink_end_%d" % number for number in range(_ERROR_LIMIT)]

# The first line is what an error shows if the source lacks its last semicolon.
TERMINATOR = b"""

typedef int __cudalink_end_of_source;
enum { %s };
template <int> __global__ void __launch_bounds__(1) __cudalink_guard();
""" % b", ".join(_GUARD_NAMES)
# NVRTC takes the name expressions in alphabetical order, and a tab comes before anything that can start a name.
GUARD = b"\t__cudalink_guard<(%s)>" % b" + ".join(_GUARD_NAMES)


def was_stopped_by_guard(log: str) -> bool:
    """Detect a compile that the guard ended. Its log is mostly the guard's errors, which are of no use."""
    return 'identifier "__cudalink_end_0" is undefined' in log
