"""Sentences that compile errors and link errors share."""

from __future__ import annotations

from collections.abc import Sequence

from cudalink.arch import Arch, Release, dotted
from cudalink.toolchain import wheels

# The first release that takes an option, where that is after 12.0.
_OPTIONS_SINCE: dict[str, dict[Release, tuple[str, ...]]] = {
    "nvrtc": {
        (12, 1): ("brief_diagnostics", "time"),
        (12, 4): ("minimal", "fdevice_syntax_only"),
        (12, 5): ("fdevice_time_trace",),
        (12, 8): (
            "pch", "create_pch", "use_pch", "pch_dir", "pch_verbose", "pch_messages", "instantiate_templates_in_pch",
        ),
        (12, 9): ("ofast_compile", "frandom_seed", "no_cache"),
        (13, 3): ("use_bundled_headers",),
    },
    "nvJitLink": {(12, 5): ("no_cache",)},
}  # fmt: skip


def option_since(library: str, field: str) -> Release | None:
    return next((release for release, fields in _OPTIONS_SINCE.get(library, {}).items() if field in fields), None)


def upgrade(library: str, installed: Release | None, needed: Release) -> str:
    """`library` is a wheel's library, or "driver"."""
    if library == "driver":
        return f"Upgrade the driver to one for CUDA {dotted(needed)} or newer."
    if installed and needed[0] > installed[0]:
        command = f'pip install "cudalink[cu{needed[0]}]" && {wheels.install_command(library, needed[0], needed)}'
        return f"Move to CUDA {needed[0]}, which needs a driver for it, with: {command}"
    return f"Upgrade with: {wheels.install_command(library, needed[0], needed)}"


def option_refused(library: str, in_use: str, installed: Release | None, field: str, flag: str) -> str:
    """`in_use` describes the library: its name, version and file."""
    needed = option_since(library, field)
    if needed and installed and installed < needed:
        return (
            f"The option {field} ({flag}) needs CUDA {dotted(needed)} or newer, but this is {in_use}. "
            f"Leave the option out, or: {upgrade(library, installed, needed)}"
        )
    return f"The option {field} ({flag}) is not accepted by {in_use}. Check its value, leave it out, or upgrade."


def arch_refused(library: str, in_use: str, installed: Release | None, arch: Arch, supported: Sequence[int]) -> str:
    if installed and arch.introduced > installed:
        remedy = f"It needs CUDA {dotted(arch.introduced)}. {upgrade(library, installed, arch.introduced)}"
    elif arch.number in supported:
        remedy = "The suffix 'a' starts with sm_90, and 'f' with sm_100."
    elif installed and installed >= (13, 0) and 50 <= arch.number < 75:
        remedy = "CUDA 12 supports older GPUs: install cudalink's cu12 extra."
    else:
        remedy = "Choose one of those for arch=."
    listed = ", ".join(map(str, supported))
    span = f"sm_{supported[0]} to sm_{supported[-1]} ({listed})" if supported else "other architectures"
    return f"{arch} is not supported by {in_use}, which knows {span}. {remedy}"
