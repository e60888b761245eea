"""ProgramOptions: the options of a compile, with one row of the option table for each option of NVRTC and libNVVM.

The functions after the class turn a user's options into `Settings`, and check and render those for libNVVM.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from cudalink.arch import Arch, parse_arch
from cudalink.errors import InputError
from cudalink.options.settings import OptionFlag, Settings, encode_flags
from cudalink.options.table import (
    ARCH,
    ASSEMBLER_FLAGS,
    BOOLEAN,
    DIALECT,
    MACROS,
    MODULES,
    NUMBER,
    REPORT_FILE,
    SWITCH,
    TEXT,
    TEXTS,
    THREADS,
    ArchLike,
    Effect,
    Macro,
    MacroValue,
    Option,
    OptionsBase,
    Spelling,
    Text,
    Texts,
    ValueKind,
    checking_keywords,
    documented,
    option,
    read_truth,
)
from cudalink.toolchain import driver
from cudalink.toolchain.process import user_cache_dir
from cudalink.typing import CompilerBackendType, ObjectCodeFormatType

DEFAULT_NAME = "default_program"


def _read_bundled_headers_folder(field: str, value: object) -> str | None:
    """Read `use_bundled_headers`: turn True into the folder that NVRTC is to unpack its own headers to.

    It is the folder that cuda.core uses, so that the two libraries share one copy of the headers.
    """
    if not read_truth(field, value):
        return None
    return os.path.join(user_cache_dir(), "cuda-python", "nvrtc-bundled-headers")


@documented
@checking_keywords
@dataclass(repr=False, eq=False)
class ProgramOptions(OptionsBase):
    """The options of a `Program`, which say how its source is compiled.

    Every field is optional. None leaves the choice to the compiler, and False turns an option off. Any sequence
    does for a list, and a path for a string. The fields up to `extra_flags` are the same as in cuda.core.

    This is an ordinary dataclass. A Program checks and copies its options when it is made, so changing them
    afterwards does not affect that Program.

    Args:

    Raises:
        ValueError: `arch` is not a GPU architecture, or a source in `extra_sources` is empty.
        TypeError: `extra_sources` is not a list of pairs. The other fields are checked when a Program is made.

    Example:
        >>> options = ProgramOptions(arch=90, define_macro={"TILE": 16}, use_fast_math=True)
        >>> options.arch
        'sm_90'
        >>> Program("__global__ void k(int *p) { *p = TILE; }", "c++", options).compile("cubin").info.arch
        'sm_90'
    """

    name: Text | None = option(
        "What messages and debug information call the source. Its folder is searched for quoted includes.",
        TEXT,
        default=DEFAULT_NAME,
        for_ptx=True,
        for_nvvm=True,
    )
    arch: ArchLike | None = option(
        "The GPU to compile for, such as 'sm_90'. The default is CUDALINK_ARCH, or else the current device.",
        ARCH,
        nvrtc=Spelling("-arch=", "--gpu-architecture"),
        nvvm="-arch=",
        field_only=True,
        for_ptx=True,
    )
    relocatable_device_code: bool | None = option(
        "Make code that can be linked with more, and may call what it does not define. NVVM IR always gives such code.",
        BOOLEAN,
        nvrtc=Spelling("--relocatable-device-code=", "-rdc"),
        for_nvvm=True,
    )
    extensible_whole_program: bool | None = option(
        "Optimise as a whole program, but allow calls into the device runtime.",
        SWITCH,
        nvrtc=Spelling("--extensible-whole-program", "-ewp"),
    )
    debug: bool | None = option(
        "Full debug information. It turns optimisation off, unless device_code_optimize is set.",
        SWITCH,
        Effect.RECORDS_DIRECTORY,
        nvrtc=Spelling("--device-debug", "-G"),
        nvvm="-g",
        for_ptx=True,
    )
    lineinfo: bool | None = option(
        "Line numbers for profilers, with optimisation left on. For NVVM IR, only its debug metadata decides.",
        SWITCH,
        Effect.RECORDS_DIRECTORY,
        nvrtc=Spelling("--generate-line-info", "-lineinfo"),
        for_ptx=True,
        for_nvvm=True,
    )
    device_code_optimize: bool | None = option(
        "Optimise even with debug. For NVVM IR, False turns optimisation off.",
        SWITCH,
        nvrtc="--dopt=on",
        nvvm=Spelling("-opt=", truth=("0", "3")),
    )
    ptxas_options: Texts | None = option(
        "Flags for the assembler, such as '-v' for a report on registers.",
        ASSEMBLER_FLAGS,
        Effect.REPORTS,
        nvrtc=Spelling("--ptxas-options=", "-Xptxas"),
        for_ptx=True,
        for_nvvm=True,
    )
    max_register_count: int | None = option(
        "The most registers that a thread may use.", NUMBER, nvrtc="--maxrregcount=", for_ptx=True, for_nvvm=True
    )
    ftz: bool | None = option(
        "Flush single-precision denormals to zero. Off by default.",
        BOOLEAN,
        nvrtc="--ftz=",
        nvvm="-ftz=",
        for_ptx=True,
    )
    prec_sqrt: bool | None = option(
        "Round single-precision square roots correctly. On by default; False is faster.",
        BOOLEAN,
        nvrtc="--prec-sqrt=",
        nvvm="-prec-sqrt=",
        for_ptx=True,
    )
    prec_div: bool | None = option(
        "Round single-precision division correctly. On by default; False is faster.",
        BOOLEAN,
        nvrtc="--prec-div=",
        nvvm="-prec-div=",
        for_ptx=True,
    )
    fma: bool | None = option(
        "Fuse a multiplication and an addition into one rounding. On by default.",
        BOOLEAN,
        nvrtc="--fmad=",
        nvvm="-fma=",
        for_ptx=True,
    )
    use_fast_math: bool | None = option(
        "Faster and less exact: ftz, fma, approximate division and roots, and in C++, transcendental functions.",
        SWITCH,
        nvrtc="--use_fast_math",
        for_nvvm=True,
        implies={"ftz": True, "prec_div": False, "prec_sqrt": False, "fma": True},
    )
    extra_device_vectorization: bool | None = option(
        "Try harder to merge loads and stores into vectors.", SWITCH, nvrtc="--extra-device-vectorization"
    )
    link_time_optimization: bool | None = option(
        "Compile to LTO-IR. The target 'ltoir' implies it.",
        SWITCH,
        nvrtc=Spelling("--dlink-time-opt", "-dlto"),
        nvvm="-gen-lto",
        field_only=True,
        for_ptx=True,
    )
    gen_opt_lto: bool | None = option(
        "Optimise before making LTO-IR, and not only at the link.",
        SWITCH,
        nvrtc="--gen-opt-lto",
        nvvm="-gen-opt-lto",
    )
    define_macro: Macro | Sequence[Macro] | Mapping[str, MacroValue | None] | None = option(
        "Macros: 'A', 'A=1', ('A', '1'), a list of those, or a dict.", MACROS, nvrtc=Spelling("--define-macro=", "-D")
    )
    undefine_macro: Texts | None = option(
        "Macros to remove before the source is read.", TEXTS, nvrtc=Spelling("--undefine-macro=", "-U")
    )
    include_path: Texts | None = option(
        "Folders to search for headers, before the toolkit's.",
        TEXTS,
        Effect.READS_HEADERS,
        nvrtc=Spelling("--include-path=", "-I"),
    )
    use_bundled_headers: bool | None = option(
        "Use the CUDA headers inside NVRTC, in place of installed ones.",
        ValueKind(_read_bundled_headers_folder, str),
        nvrtc=Spelling("--use-bundled-headers=", follows="undefine_macro"),
        since=(13, 3),
    )
    pre_include: Texts | None = option(
        "Headers to include before the first line.",
        TEXTS,
        Effect.READS_HEADERS,
        nvrtc=Spelling("--pre-include=", "-include"),
    )
    no_source_include: bool | None = option(
        "Do not look beside the including file for a quoted include.", SWITCH, nvrtc="--no-source-include"
    )
    std: str | None = option("The dialect, such as 'c++20'. The default is 'c++17'.", DIALECT, nvrtc="--std=")
    builtin_move_forward: bool | None = option(
        "Have std::move and std::forward without an include. On by default.", BOOLEAN, nvrtc="--builtin-move-forward="
    )
    builtin_initializer_list: bool | None = option(
        "Have std::initializer_list without an include. On by default.", BOOLEAN, nvrtc="--builtin-initializer-list="
    )
    disable_warnings: bool | None = option(
        "Give no warnings.", SWITCH, nvrtc=Spelling("--disable-warnings", "-w"), nvvm="-w"
    )
    restrict: bool | None = option(
        "Promise that no two pointer parameters of a kernel overlap.", SWITCH, nvrtc="--restrict"
    )
    device_as_default_execution_space: bool | None = option(
        "Treat what has no __device__ as if it had. Unset, that is done if the source needs it.",
        SWITCH,
        Effect.NO_FLAG,
        nvrtc=Spelling("--device-as-default-execution-space", "-default-device"),
    )
    device_int128: bool | None = option(
        "Allow __int128. Unset, it is allowed if the source needs it.", SWITCH, Effect.NO_FLAG, nvrtc="--device-int128"
    )
    optimization_info: str | None = option(
        "Report on one kind of optimisation in the log: 'inline'.",
        TEXT,
        Effect.REPORTS,
        nvrtc=Spelling("--optimization-info=", "-opt-info"),
    )
    no_display_error_number: bool | None = option(
        "Leave the numbers of diagnostics out of the log.",
        SWITCH,
        nvrtc=Spelling("--no-display-error-number", "-no-err-no"),
    )
    diag_error: int | Sequence[int] | None = option(
        "Numbers of diagnostics to treat as errors.", TEXTS, nvrtc="--diag-error="
    )
    diag_suppress: int | Sequence[int] | None = option(
        "Numbers of diagnostics to drop.", TEXTS, nvrtc="--diag-suppress="
    )
    diag_warn: int | Sequence[int] | None = option(
        "Numbers of diagnostics to treat as warnings.", TEXTS, nvrtc="--diag-warn="
    )
    brief_diagnostics: bool | None = option(
        "Leave the source line and its marker out of each diagnostic.",
        BOOLEAN,
        nvrtc=Spelling("--brief-diagnostics=", "-brief-diag"),
        since=(12, 1),
    )
    time: Text | bool | None = option(
        "A CSV file to add the time of each phase to, or True for the standard output.",
        REPORT_FILE,
        Effect.SIDE_EFFECT,
        nvrtc="--time=",
        since=(12, 1),
        for_ptx=True,
    )
    split_compile: int | None = option(
        "How many threads may optimise at once. True or 0 means one per core.",
        THREADS,
        nvrtc="--split-compile=",
        nvvm="-split-compile=",
        for_ptx=True,
    )
    fdevice_syntax_only: bool | None = option(
        "Only check the source. The result cannot be run.", SWITCH, nvrtc="--fdevice-syntax-only", since=(12, 4)
    )
    minimal: bool | None = option(
        "Compile sooner, without textures, surfaces and the device runtime.", SWITCH, nvrtc="--minimal", since=(12, 4)
    )
    no_cache: bool | None = option(
        "Bypass the driver's own cache. A C++ compile always does. It has no effect on cudalink's cache.",
        SWITCH,
        nvrtc="--no-cache",
        since=(12, 9),
        for_ptx=True,
        for_nvvm=True,
    )
    fdevice_time_trace: Text | None = option(
        "A file to write a trace of the compile to, for a flame graph.",
        TEXT,
        Effect.SIDE_EFFECT,
        nvrtc="--fdevice-time-trace=",
        since=(12, 5),
    )
    device_float128: bool | None = option(
        "Allow __float128 and _Float128, from sm_100.",
        SWITCH,
        nvrtc=Spelling("--device-float128", follows="device_int128"),
        since=(12, 6),
    )
    frandom_seed: str | None = option(
        "A seed that makes the names of internal symbols the same in every process.",
        TEXT,
        nvrtc="--frandom-seed=",
        since=(12, 9),
    )
    ofast_compile: str | None = option(
        "Compile sooner and optimise less: 'min', 'mid', 'max', or '0' for off.",
        TEXT,
        nvrtc=Spelling("--Ofast-compile=", "-Ofc"),
        since=(12, 5),
    )
    pch: bool | None = option(
        "Make and reuse precompiled headers within this process. A disk cache needs no such option.",
        SWITCH,
        Effect.USES_PCH,
        nvrtc="--pch",
        since=(12, 8),
        field_only=True,
    )
    create_pch: Text | None = option(
        "A file to write a precompiled header to.",
        TEXT,
        Effect.USES_PCH,
        Effect.NAMES_PCH,
        Effect.SIDE_EFFECT,
        nvrtc="--create-pch=",
        since=(12, 8),
        field_only=True,
    )
    use_pch: Text | None = option(
        "A precompiled header that this process made with create_pch.",
        TEXT,
        Effect.USES_PCH,
        Effect.NAMES_PCH,
        nvrtc="--use-pch=",
        since=(12, 8),
        field_only=True,
    )
    pch_dir: Text | None = option(
        "The folder for the files of pch, create_pch and use_pch.",
        TEXT,
        Effect.READS_HEADERS,
        nvrtc="--pch-dir=",
        since=(12, 8),
        field_only=True,
    )
    pch_verbose: bool | None = option(
        "Say in the log why the file of use_pch was passed over.", BOOLEAN, nvrtc="--pch-verbose=", since=(12, 8)
    )
    pch_messages: bool | None = option(
        "Say in the log when a precompiled header is made or used. On by default.",
        BOOLEAN,
        nvrtc="--pch-messages=",
        since=(12, 8),
    )
    instantiate_templates_in_pch: bool | None = option(
        "Instantiate templates before create_pch writes its file. On by default, and always off for pch.",
        BOOLEAN,
        nvrtc="--instantiate-templates-in-pch=",
        since=(12, 8),
    )
    extra_sources: Sequence[tuple[str, str | bytes | bytearray]] | None = option(
        "More modules of NVVM IR to compile with the first, as (name, source) pairs.", MODULES, for_nvvm=True
    )
    use_libdevice: bool | None = option(
        "Link NVVM IR with libdevice, which defines the __nv_ functions.", SWITCH, for_nvvm=True
    )
    numba_debug: bool | None = option(
        "Debug information in the form that numba's front end needs.",
        SWITCH,
        nvrtc="--numba-debug",
        nvvm=Spelling("-numba-debug", follows="debug"),
        since=(13, 2),
    )
    extra_flags: Texts | None = option("Flags that reach the compiler as written.", TEXTS, for_ptx=True, for_nvvm=True)
    fallbacks: bool | None = option(
        "False compiles the source only as it is: no standard headers, no other wheels, no second try.",
        SWITCH,
        Effect.NO_FLAG,
    )
    tile: bool | None = option(
        "Compile Tile C++ kernels, to a cubin.", SWITCH, nvrtc=Spelling("--enable-tile", "--tile-only"), since=(13, 3)
    )
    warnings_as_errors: bool | None = option(
        "Fail if the compile gives a warning. A later link is not affected.",
        SWITCH,
        Effect.NO_FLAG,
        Effect.REPORTS,
        for_nvvm=True,
    )
    skip_host_code: bool | None = option(
        "Compile the kernels of a source that also has host code. The default for `Program.from_file`.",
        SWITCH,
        Effect.NO_FLAG,
    )

    def __post_init__(self) -> None:
        if self.name is None:
            self.name = DEFAULT_NAME
        if self.arch is not None:
            self.arch = str(parse_arch(self.arch))
        if self.extra_sources is not None:
            MODULES.read("extra_sources", self.extra_sources)

    @classmethod
    def from_flags(cls, flags: Iterable[str | bytes | os.PathLike[str]], **fields: Any) -> Self:
        """Return the options that a list of nvcc's or NVRTC's flags stands for.

        The flags are read as ``cudalink compile`` reads them. So a flag that matters only to host code, such as ``-O3``
        or ``-Xcompiler -fPIC``, is ignored, and so is a flag about the output's file or kind, such as ``-ptx``.
        nvcc's environment variables are not read.

        nvcc reads ``-DX=A,B`` as two macros and NVRTC reads it as one, so that flag is refused. Write two flags, or
        write ``--define-macro=X=A,B`` for one macro. ``-DA=1,B=2`` is two macros.

        Args:
            flags: The flags, as the words of a command line. A value may follow its flag after "=", after a space, or
                as the next word.
            **fields: Further options, such as `name`. They replace what the flags say.

        Raises:
            InputError: A flag is unknown, cannot be honoured or has a bad value, or a word is not a flag. Or the flags
                name several architectures and `fields` has no `arch`; pass ``arch=None`` for this machine's GPU.

        Example:
            >>> options = ProgramOptions.from_flags(["-O3", "-arch=sm_90", "--use_fast_math", "-D", "N=4"], name="k.cu")
            >>> options
            ProgramOptions(name='k.cu', arch='sm_90', use_fast_math=True, define_macro=['N=4'])
        """
        from cudalink.flags.program_options import fields_of_flags

        return cls(**fields_of_flags(flags, needs_arch="arch" not in fields) | fields)

    def as_bytes(
        self, backend: CompilerBackendType | str, target_type: ObjectCodeFormatType | str | None = None
    ) -> list[bytes]:
        """Return the compiler flags that these options become.

        Args:
            backend: "nvrtc" or "nvvm".
            target_type: What would be compiled, such as "ptx" or "ltoir". Only libNVVM's flags depend on it.

        Returns:
            The flags, in the order that the compiler gets them. A compile may add more, such as the folders of
            the CUDA headers.

        Raises:
            InputError: The backend is unknown, an option has a bad value or is not supported by libNVVM, or `arch` is
                not set and there is neither a CUDALINK_ARCH nor a GPU.
            TypeError: An option has a value of the wrong type.

        Example:
            >>> ProgramOptions(arch="sm_90", ftz=True, define_macro=("N", 4)).as_bytes("nvrtc")
            [b'-arch=sm_90', b'--ftz=true', b'--define-macro=N=4']
        """
        which = str(backend).lower()
        if which not in ("nvrtc", "nvvm"):
            raise InputError(f"Unknown backend {backend!r}; it is 'nvrtc' or 'nvvm'.")
        settings = read_settings(self)
        settings.check_extra_flags()
        arch = driver.resolve_arch(settings.get("arch"))
        if which == "nvrtc":
            return encode_flags(settings.render(CompilerBackendType.NVRTC, arch=arch))
        check_for_nvvm(settings)
        return encode_flags(nvvm_flags(settings, arch, lto=str(target_type).lower() == "ltoir"))


def read_settings(options: object) -> Settings:
    """Check and copy a Program's options, and add the values that other options or the environment imply."""
    settings = Settings.read(options, ProgramOptions)
    # Tile C++ needs C++20.
    if settings.fields.get("tile") and "std" not in settings.values:
        settings = settings.with_fields(std="c++20")
    if os.environ.get("CUDALINK_FALLBACKS") == "0" and "fallbacks" not in settings.fields:
        settings = settings.with_fields(fallbacks=False)
    # False asks for the same compile as None, so the two must have the same cache key.
    if settings.get("skip_host_code") is False:
        settings = settings.without("skip_host_code")
    return settings


def is_for_nvvm(row: Option) -> bool:
    """Return whether NVVM IR takes an option, because libNVVM, the link or cudalink honours it."""
    return row.for_nvvm or CompilerBackendType.NVVM in row.spellings


def check_for_nvvm(settings: Settings) -> None:
    """Raise InputError if a field is set that only NVRTC can honour."""
    refused = []
    for field, value in settings.fields.items():
        row = settings.row(field)
        if value is not False and row.spellings and not is_for_nvvm(row):
            refused.append(field)
    if refused:
        raise InputError(f"These options are not supported by the NVVM backend: {', '.join(refused)}. Leave them out.")


def nvvm_flags(settings: Settings, arch: Arch, *, lto: bool) -> list[OptionFlag]:
    """Return libNVVM's flags. libNVVM makes no machine code, so it always gets the virtual architecture."""
    implied = {}
    if settings.is_on("use_fast_math"):
        # libNVVM has no such flag, so it gets the flags that this stands for. As in C++, an option that is set wins.
        implies = settings.row("use_fast_math").implies
        implied = {field: value for field, value in implies.items() if field not in settings.values}
    return settings.render(CompilerBackendType.NVVM, arch=arch.as_virtual(), link_time_optimization=lto, **implied)
