"""LinkerOptions: the options of a link, with one row of the option table for each option of the two linkers.

nvJitLink takes flags as text. The driver's linker takes numbered options, and a row's `driver=` is that number.
"""

from __future__ import annotations

from dataclasses import dataclass

from cudalink.arch import Arch, Release, parse_arch
from cudalink.errors import InputError, warn
from cudalink.options.settings import OptionFlag, Settings, encode_flags
from cudalink.options.table import (
    ARCH,
    BOOLEAN,
    NUMBER,
    SWITCH,
    TEXT,
    TEXTS,
    THREADS,
    ArchLike,
    Effect,
    OnDriver,
    OptionsBase,
    Spelling,
    Text,
    Texts,
    checking_keywords,
    documented,
    option,
)
from cudalink.toolchain import driver, probe
from cudalink.typing import CompilerBackendType

DEFAULT_NAME = "<default linker>"
# Before this release, nvJitLink's own cache is unsafe for an incremental link with LTO.
_CACHES_INCREMENTAL_LTO = (13, 6)


@documented
@checking_keywords
@dataclass(repr=False, eq=False)
class LinkerOptions(OptionsBase):
    """The options of a `Linker`, which say how its inputs are linked.

    Every field is optional. None leaves the choice to the linker, and False turns an option off. Any sequence
    does for a list, and a path for a string. The fields up to `extra_flags` are the same as in cuda.core.
    LTO is link-time optimisation, in which the link generates the machine code from its inputs' LTO-IR.

    This is an ordinary dataclass. A Linker checks and copies its options when it is made, so changing them
    afterwards does not affect that Linker.

    Args:

    Raises:
        ValueError: `arch` is not a GPU architecture. The other fields are checked when a Linker is made.

    Example:
        >>> part = Program('extern "C" __global__ void k() {}', "c++", ProgramOptions(arch=90)).compile("ltoir")
        >>> options = LinkerOptions(arch=90, max_register_count=32)
        >>> Linker(part, options=options).link("cubin").info.kernels
        ('k',)
    """

    name: Text | None = option("What messages call the result.", TEXT, driver=OnDriver.HONOURED, default=DEFAULT_NAME)
    arch: ArchLike | None = option(
        "The GPU to link for. The default is CUDALINK_ARCH, the current device, or the newest among the inputs.",
        ARCH,
        nvjitlink="-arch=",
        driver=OnDriver.HONOURED,
        field_only=True,
    )
    max_register_count: int | None = option(
        "The most registers that a thread may use, in code that the link generates.",
        NUMBER,
        nvjitlink="-maxrregcount=",
        driver=0,
        strictest=min,
    )
    time: bool | None = option(
        "Put the time of each phase in the info log.", SWITCH, Effect.SIDE_EFFECT, nvjitlink="-time"
    )
    verbose: bool | None = option(
        "Put the linker's report, with each kernel's resources, in the info log.",
        SWITCH,
        Effect.REPORTS,
        nvjitlink="-verbose",
        driver=12,
    )
    link_time_optimization: bool | None = option(
        "Optimise across the inputs. Unset, that is done if an input has only LTO-IR.",
        SWITCH,
        nvjitlink="-lto",
        field_only=True,
    )
    ptx: bool | None = option("Stop at PTX. The target 'ptx' implies it.", SWITCH, nvjitlink="-ptx", field_only=True)
    optimization_level: int | None = option(
        "From 0 to 3, for code that the link generates.", NUMBER, nvjitlink="-O", driver=7
    )
    debug: bool | None = option("Keep and generate debug information.", SWITCH, nvjitlink="-g", driver=11)
    lineinfo: bool | None = option("Keep and generate line numbers.", SWITCH, nvjitlink="-lineinfo", driver=13)
    ftz: bool | None = option(
        "Under LTO, flush single-precision denormals to zero. The default comes from the inputs.",
        BOOLEAN,
        nvjitlink="-ftz=",
        driver=OnDriver.IGNORED,
        strictest=min,
        usual=False,
    )
    prec_div: bool | None = option(
        "Under LTO, round single-precision division correctly. The default comes from the inputs.",
        BOOLEAN,
        nvjitlink="-prec-div=",
        driver=OnDriver.IGNORED,
        strictest=max,
        usual=True,
    )
    prec_sqrt: bool | None = option(
        "Under LTO, round single-precision square roots correctly. The default comes from the inputs.",
        BOOLEAN,
        nvjitlink="-prec-sqrt=",
        driver=OnDriver.IGNORED,
        strictest=max,
        usual=True,
    )
    fma: bool | None = option(
        "Under LTO, fuse a multiplication and an addition. The default comes from the inputs.",
        BOOLEAN,
        nvjitlink="-fma=",
        driver=OnDriver.IGNORED,
        strictest=min,
        usual=True,
    )
    kernels_used: Texts | None = option(
        "The kernels to keep, as parts of mangled names or as name expressions.",
        TEXTS,
        nvjitlink="-kernels-used=",
        driver=OnDriver.IGNORED,
    )
    variables_used: Texts | None = option(
        "The variables to keep. Give kernels_used with it.",
        TEXTS,
        nvjitlink="-variables-used=",
        driver=OnDriver.IGNORED,
    )
    optimize_unused_variables: bool | None = option(
        "Remove the variables that no device code uses, even if the host does.",
        SWITCH,
        nvjitlink="-optimize-unused-variables",
        driver=OnDriver.IGNORED,
    )
    ptxas_options: Texts | None = option("Flags for the assembler.", TEXTS, Effect.REPORTS, nvjitlink="-Xptxas=")
    split_compile: int | None = option(
        "How many threads may optimise at once under LTO. True or 0 means one per core.",
        THREADS,
        nvjitlink="-split-compile=",
    )
    split_compile_extended: int | None = option(
        "As split_compile, but the assembler is split too, which can cost some speed of the code.",
        THREADS,
        Effect.OWN_THREADS,
        nvjitlink="-split-compile-extended=",
    )
    no_cache: bool | None = option(
        "Bypass the driver's own cache of links. It has no effect on cudalink's.",
        SWITCH,
        nvjitlink="-no-cache",
        driver=OnDriver.IGNORED,
        since=(12, 5),
    )
    numba_debug: bool | None = option(
        "Ignored, with a warning: it belongs in ProgramOptions.", SWITCH, driver=OnDriver.HONOURED
    )
    incremental: bool | None = option(
        "Give a result that can be linked again, and may have undefined symbols.",
        SWITCH,
        nvjitlink=Spelling("-r", follows="link_time_optimization"),
        since=(13, 2),
        field_only=True,
    )
    extra_flags: Texts | None = option("Flags that reach nvJitLink as written.", TEXTS)
    ofast_compile: str | None = option(
        "Link sooner and optimise less: 'min', 'mid' or 'max'.",
        TEXT,
        nvjitlink=Spelling("-Ofc=", "--Ofast-compile"),
        since=(12, 6),
    )

    def __post_init__(self) -> None:
        if self.name is None:
            self.name = DEFAULT_NAME
        if self.arch is not None:
            self.arch = str(parse_arch(self.arch))
        if self.numba_debug:
            warn("No linker has a numba_debug option, so it is ignored. Set it in ProgramOptions.", DeprecationWarning)

    def as_bytes(self, backend: str = "nvjitlink") -> list[bytes]:
        """Return the nvJitLink flags that these options become.

        Args:
            backend: Only "nvjitlink", because the driver's linker takes no flags as text.

        Returns:
            The flags, in the order that nvJitLink gets them. A link may add more, such as the options that
            propagate from the compiles of its inputs.

        Raises:
            InputError: The backend is not "nvjitlink", an option has a bad value, or `arch` is not set and there is
                neither a CUDALINK_ARCH nor a GPU.
            TypeError: An option has a value of the wrong type.

        Example:
            >>> LinkerOptions(arch="sm_90", link_time_optimization=True, ftz=True).as_bytes()
            [b'-arch=sm_90', b'-lto', b'-ftz=1']
        """
        if str(backend).lower() != "nvjitlink":
            raise InputError(f"as_bytes() only supports the 'nvjitlink' backend, not {backend!r}.")
        settings = Settings.read(self, LinkerOptions)
        settings.check_extra_flags()
        arch = driver.resolve_arch(settings.get("arch"))
        # Only an incremental link has flags that depend on the release.
        release = probe.nvjitlink_version() if settings.is_on("incremental") else None
        lto = settings.is_on("link_time_optimization")
        return encode_flags(nvjitlink_flags(settings, arch, release, lto=lto, ptx=settings.is_on("ptx")))


def nvjitlink_flags(
    settings: Settings, arch: Arch, release: Release | None, *, lto: bool, ptx: bool
) -> list[OptionFlag]:
    """Return the flags for an nvJitLink of this `release`. `lto` and `ptx` replace the fields of those options."""
    overrides = {"arch": arch, "link_time_optimization": lto, "ptx": ptx}
    if lto and settings.is_on("incremental") and (release is None or release < _CACHES_INCREMENTAL_LTO):
        overrides["no_cache"] = True
    return settings.render(CompilerBackendType.NVJITLINK, **overrides)
