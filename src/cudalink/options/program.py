"""ProgramOptions, and its flags for NVRTC and libNVVM."""

from __future__ import annotations

import os

from cudalink.arch import Arch, parse_arch
from cudalink.errors import InputError, InputTypeError
from cudalink.options import values as v
from cudalink.records import Record
from cudalink.toolchain import driver, headers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from cudalink.typing import CompilerBackendType, ObjectCodeFormatType

    ArchLike = str | int | tuple[int, int] | tuple[int, int, str]
    Text = str | os.PathLike[str]
    Texts = Text | Sequence[Text]
    Macro = str | tuple[str, str | int]

DEFAULT_NAME = "default_program"


class ProgramOptions(Record):
    """How to compile a `Program`. A field left at None leaves the choice to the compiler.

    The fields are cuda.core's, followed by `extra_flags`, which reach the compiler as written.
    `as_bytes` shows the flags that they become.
    """

    name: Text | None = DEFAULT_NAME
    arch: ArchLike | None = None
    relocatable_device_code: bool | None = None
    extensible_whole_program: bool | None = None
    debug: bool | None = None
    lineinfo: bool | None = None
    device_code_optimize: bool | None = None
    ptxas_options: Texts | None = None
    max_register_count: int | None = None
    ftz: bool | None = None
    prec_sqrt: bool | None = None
    prec_div: bool | None = None
    fma: bool | None = None
    use_fast_math: bool | None = None
    extra_device_vectorization: bool | None = None
    link_time_optimization: bool | None = None
    gen_opt_lto: bool | None = None
    define_macro: Macro | Sequence[Macro] | None = None
    undefine_macro: Texts | None = None
    include_path: Texts | None = None
    use_bundled_headers: bool | None = None
    pre_include: Texts | None = None
    no_source_include: bool | None = None
    std: str | None = None
    builtin_move_forward: bool | None = None
    builtin_initializer_list: bool | None = None
    disable_warnings: bool | None = None
    restrict: bool | None = None
    device_as_default_execution_space: bool | None = None
    device_int128: bool | None = None
    optimization_info: str | None = None
    no_display_error_number: bool | None = None
    diag_error: int | Sequence[int] | None = None
    diag_suppress: int | Sequence[int] | None = None
    diag_warn: int | Sequence[int] | None = None
    brief_diagnostics: bool | None = None
    time: Text | None = None
    split_compile: int | None = None
    fdevice_syntax_only: bool | None = None
    minimal: bool | None = None
    no_cache: bool | None = None
    fdevice_time_trace: Text | None = None
    device_float128: bool | None = None
    frandom_seed: str | None = None
    ofast_compile: str | None = None
    pch: bool | None = None
    create_pch: Text | None = None
    use_pch: Text | None = None
    pch_dir: Text | None = None
    pch_verbose: bool | None = None
    pch_messages: bool | None = None
    instantiate_templates_in_pch: bool | None = None
    extra_sources: Sequence[tuple[str, str | bytes | bytearray]] | None = None
    use_libdevice: bool | None = None
    numba_debug: bool | None = None
    extra_flags: Texts | None = None

    def __post_init__(self) -> None:
        if self.name is None:
            self.name = DEFAULT_NAME
        if self.arch is not None:
            self.arch = parse_arch(self.arch).spelling
        if self.extra_sources is not None:
            _modules("extra_sources", self.extra_sources)

    def as_bytes(
        self, backend: CompilerBackendType | str, target_type: ObjectCodeFormatType | str | None = None
    ) -> list[bytes]:
        """The flags for `backend`, "nvrtc" or "nvvm". Only libNVVM's depend on `target_type`."""
        which = str(backend).lower()
        if which not in ("nvrtc", "nvvm"):
            raise InputError(f"Unknown backend {backend!r}; it is 'nvrtc' or 'nvvm'.")
        values = snapshot(self)
        arch = driver.resolve_arch(values.get("arch"))
        if which == "nvrtc":
            return v.encode(nvrtc_flags(values, arch))
        return v.encode(nvvm_flags(values, arch, lto=str(target_type).lower() == "ltoir"))


def read_arch(field: str, value: object) -> str:
    return parse_arch(value).spelling


def _modules(field: str, value: object) -> object:
    if value is False:
        return v.OFF
    shape = f"{field} takes a list of (name, source) pairs, where a source is str or bytes"
    if not isinstance(value, list | tuple):
        raise InputTypeError(f"{shape}, not {type(value).__name__}.")
    for index, item in enumerate(value):
        if not (isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[1], str | bytes | bytearray)):
            raise InputTypeError(f"{shape}; item {index} is not one.")
        if not item[1]:
            raise InputError(f"The source of {item[0]!r} in {field} is empty.")
    return tuple((v.string(field, n), s if isinstance(s, str) else bytes(s)) for n, s in value) or v.OFF


def _bundle_dir(field: str, value: object) -> object:
    # cuda.core's folder, so that the two libraries unpack one copy.
    folder = os.path.join(headers.user_cache_dir(), "cuda-python", "nvrtc-bundled-headers")
    return folder if v.switch(field, value) else v.OFF


# field: (how its value is read, NVRTC's flag), in the order that the flags are passed.
RULES: dict[str, v.Rule] = {
    "name": (v.text, ""),
    "arch": (read_arch, ""),
    "relocatable_device_code": (v.boolean, "--relocatable-device-code="),
    "extensible_whole_program": (v.switch, "--extensible-whole-program"),
    "debug": (v.switch, "--device-debug"),
    "lineinfo": (v.switch, "--generate-line-info"),
    "device_code_optimize": (v.switch, "--dopt=on"),
    "ptxas_options": (v.texts, "--ptxas-options="),
    "max_register_count": (v.number, "--maxrregcount="),
    "ftz": (v.boolean, "--ftz="),
    "prec_sqrt": (v.boolean, "--prec-sqrt="),
    "prec_div": (v.boolean, "--prec-div="),
    "fma": (v.boolean, "--fmad="),
    "use_fast_math": (v.switch, "--use_fast_math"),
    "extra_device_vectorization": (v.switch, "--extra-device-vectorization"),
    "link_time_optimization": (v.switch, "--dlink-time-opt"),
    "gen_opt_lto": (v.switch, "--gen-opt-lto"),
    "define_macro": (v.macros, "--define-macro="),
    "undefine_macro": (v.texts, "--undefine-macro="),
    "use_bundled_headers": (_bundle_dir, "--use-bundled-headers="),
    "include_path": (v.texts, "--include-path="),
    "pre_include": (v.texts, "--pre-include="),
    "no_source_include": (v.switch, "--no-source-include"),
    "std": (v.text, "--std="),
    "builtin_move_forward": (v.boolean, "--builtin-move-forward="),
    "builtin_initializer_list": (v.boolean, "--builtin-initializer-list="),
    "disable_warnings": (v.switch, "--disable-warnings"),
    "restrict": (v.switch, "--restrict"),
    "device_as_default_execution_space": (v.switch, "--device-as-default-execution-space"),
    "device_int128": (v.switch, "--device-int128"),
    "device_float128": (v.switch, "--device-float128"),
    "optimization_info": (v.text, "--optimization-info="),
    "no_display_error_number": (v.switch, "--no-display-error-number"),
    "diag_error": (v.texts, "--diag-error="),
    "diag_suppress": (v.texts, "--diag-suppress="),
    "diag_warn": (v.texts, "--diag-warn="),
    "brief_diagnostics": (v.boolean, "--brief-diagnostics="),
    "time": (v.text, "--time="),
    "split_compile": (v.number, "--split-compile="),
    "fdevice_syntax_only": (v.switch, "--fdevice-syntax-only"),
    "minimal": (v.switch, "--minimal"),
    "no_cache": (v.switch, "--no-cache"),
    "fdevice_time_trace": (v.text, "--fdevice-time-trace="),
    "frandom_seed": (v.text, "--frandom-seed="),
    "ofast_compile": (v.text, "--Ofast-compile="),
    "pch": (v.switch, "--pch"),
    "create_pch": (v.text, "--create-pch="),
    "use_pch": (v.text, "--use-pch="),
    "pch_dir": (v.text, "--pch-dir="),
    "pch_verbose": (v.boolean, "--pch-verbose="),
    "pch_messages": (v.boolean, "--pch-messages="),
    "instantiate_templates_in_pch": (v.boolean, "--instantiate-templates-in-pch="),
    "numba_debug": (v.switch, "--numba-debug"),
    "extra_sources": (_modules, ""),
    "use_libdevice": (v.switch, ""),
    "extra_flags": (v.texts, ""),
}
_NVVM_RULES: dict[str, v.Rule] = {
    "debug": (v.switch, "-g"),
    "numba_debug": (v.switch, "-numba-debug"),
    "device_code_optimize": (v.number, "-opt="),
    "ftz": (v.boolean, "-ftz="),
    "prec_sqrt": (v.boolean, "-prec-sqrt="),
    "prec_div": (v.boolean, "-prec-div="),
    "fma": (v.boolean, "-fma="),
    "link_time_optimization": (v.switch, "-gen-lto"),
}
_RESERVED = {
    **dict.fromkeys(("arch", "gpu-architecture"), "arch"),
    **dict.fromkeys(("dlto", "dlink-time-opt", "gen-lto"), "link_time_optimization"),
    **{flag: flag.replace("-", "_") for flag in ("pch", "create-pch", "use-pch", "pch-dir")},
}


def snapshot(options: object) -> v.Values:
    return v.snapshot(options, ProgramOptions, RULES)


def nvrtc_flags(values: v.Values, arch: Arch) -> list[str]:
    return [f"-arch={arch}", *v.render(values, RULES, ("false", "true")), *v.extra_flags(values, _RESERVED)]


def nvvm_flags(values: v.Values, arch: Arch, *, lto: bool) -> list[str]:
    refused = [f for f, value in values.items() if value is not False and RULES[f][1] and f not in _NVVM_RULES]
    if refused:
        raise InputError(f"These options are not supported by the NVVM backend: {', '.join(refused)}. Leave them out.")
    values = {**values, "link_time_optimization": lto}
    if "device_code_optimize" in values:
        values["device_code_optimize"] = 3 if values["device_code_optimize"] else 0
    virtual = arch._replace(virtual=True)
    return [f"-arch={virtual}", *v.render(values, _NVVM_RULES, ("0", "1")), *v.extra_flags(values, _RESERVED)]
