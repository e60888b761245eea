"""LinkerOptions, and its flags for nvJitLink and the driver."""

from __future__ import annotations

from cudalink.arch import Arch, Release, parse_arch
from cudalink.errors import InputError, warn
from cudalink.options import values as v
from cudalink.options.program import read_arch
from cudalink.records import Record
from cudalink.toolchain import driver, probe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cudalink.options.program import ArchLike, Text, Texts

DEFAULT_NAME = "<default linker>"


class LinkerOptions(Record):
    """How to link. A field left at None leaves the choice to the linker.

    The fields are cuda.core's, followed by `extra_flags`, which reach nvJitLink as written.
    """

    name: Text | None = DEFAULT_NAME
    arch: ArchLike | None = None
    max_register_count: int | None = None
    time: bool | None = None
    verbose: bool | None = None
    link_time_optimization: bool | None = None
    ptx: bool | None = None
    optimization_level: int | None = None
    debug: bool | None = None
    lineinfo: bool | None = None
    ftz: bool | None = None
    prec_div: bool | None = None
    prec_sqrt: bool | None = None
    fma: bool | None = None
    kernels_used: Texts | None = None
    variables_used: Texts | None = None
    optimize_unused_variables: bool | None = None
    ptxas_options: Texts | None = None
    split_compile: int | None = None
    split_compile_extended: int | None = None
    no_cache: bool | None = None
    numba_debug: bool | None = None
    incremental: bool | None = None
    extra_flags: Texts | None = None

    def __post_init__(self) -> None:
        if self.name is None:
            self.name = DEFAULT_NAME
        if self.arch is not None:
            self.arch = str(parse_arch(self.arch))
        if self.numba_debug:
            warn("No linker has a numba_debug option, so it is ignored. Set it in ProgramOptions.", DeprecationWarning)

    def as_bytes(self, backend: str = "nvjitlink") -> list[bytes]:
        """nvJitLink's flags for these options. The driver takes no flags as text."""
        if str(backend).lower() != "nvjitlink":
            raise InputError(f"as_bytes() only supports the 'nvjitlink' backend, not {backend!r}.")
        values = snapshot(self)
        version = probe.nvjitlink_version() if values.get("incremental") else None
        return v.encode(nvjitlink_flags(values, driver.resolve_arch(values.get("arch")), version))


# field: (how its value is read, nvJitLink's flag), in the order that the flags are passed.
RULES: dict[str, v.Rule] = {
    "name": (v.text, ""),
    "arch": (read_arch, ""),
    "max_register_count": (v.number, "-maxrregcount="),
    "time": (v.switch, "-time"),
    "verbose": (v.switch, "-verbose"),
    "link_time_optimization": (v.switch, "-lto"),
    "incremental": (v.switch, "-r"),
    "ptx": (v.switch, "-ptx"),
    "optimization_level": (v.number, "-O"),
    "debug": (v.switch, "-g"),
    "lineinfo": (v.switch, "-lineinfo"),
    "ftz": (v.boolean, "-ftz="),
    "prec_div": (v.boolean, "-prec-div="),
    "prec_sqrt": (v.boolean, "-prec-sqrt="),
    "fma": (v.boolean, "-fma="),
    "kernels_used": (v.texts, "-kernels-used="),
    "variables_used": (v.texts, "-variables-used="),
    "optimize_unused_variables": (v.switch, "-optimize-unused-variables"),
    "ptxas_options": (v.texts, "-Xptxas="),
    "split_compile": (v.number, "-split-compile="),
    "split_compile_extended": (v.number, "-split-compile-extended="),
    "no_cache": (v.switch, "-no-cache"),
    "extra_flags": (v.texts, ""),
}
_RESERVED = {"arch": "arch", "lto": "link_time_optimization", "ptx": "ptx", "r": "incremental"}
_DRIVER_TAKES = ("max_register_count", "verbose", "optimization_level", "debug", "lineinfo", "no_cache")
_DRIVER_IGNORES = ("ftz", "prec_div", "prec_sqrt", "fma", "kernels_used", "variables_used", "optimize_unused_variables")
_DRIVER_REFUSES = (
    "time", "ptx", "incremental", "ptxas_options", "split_compile", "split_compile_extended", "extra_flags",
)  # fmt: skip


def snapshot(options: object) -> v.Values:
    return v.snapshot(options, LinkerOptions, RULES)


def nvjitlink_flags(values: v.Values, arch: Arch, version: Release | None) -> list[str]:
    if values.get("incremental") and values.get("link_time_optimization") and (version or (0, 0)) < (13, 6):
        values = {**values, "no_cache": True}  # before 13.6, nvJitLink's own cache is unsafe for this pair
    return [f"-arch={arch}", *v.render(values, RULES, ("0", "1")), *v.extra_flags(values, _RESERVED)]


def driver_flags(values: v.Values, arch: Arch) -> list[str]:
    """The driver's options as ``field=number``, which `backends.culink` translates."""
    return [f"arch={arch}", *(f"{field}={int(values[field])}" for field in _asked(values, _DRIVER_TAKES))]


def ignored_by_driver(values: v.Values) -> list[str]:
    return _asked(values, _DRIVER_IGNORES)


def refused_by_driver(values: v.Values) -> list[str]:
    return _asked(values, _DRIVER_REFUSES)


def _asked(values: v.Values, fields: tuple[str, ...]) -> list[str]:
    return [field for field in fields if field in values and (values[field] or RULES[field][0] is not v.switch)]
