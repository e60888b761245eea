"""Sentences that compile errors and link errors share."""

import re
from collections.abc import Sequence

from cudalink.arch import EVERY_NUMBER, Arch, Release, dotted
from cudalink.options.settings import Flag, Settings
from cudalink.toolchain import wheels

_INSTRUCTION = r"(?:Instruction|Feature|Modifier) '([^'\n]+)'[^\n]* (?:not supported on|requires) \.target"
# The instructions that one family of GPUs has, and no later one.
_ARCH_OF_INSTRUCTION = {"wgmma": Arch(90, "a"), "tcgen05": Arch(100, "a")}


def instruction_refused(log: str, arch: Arch) -> str | None:
    """The remedy for a PTX instruction that `arch` lacks, if the log tells of one."""
    match = re.search(_INSTRUCTION, log)
    if match is None:
        return None
    problem = f"'{match[1]}' is not available on {arch}."
    home = _ARCH_OF_INSTRUCTION.get(match[1].lstrip(".").partition(".")[0])
    if home and home.number // 10 != arch.number // 10:
        return f"{problem} It needs arch='{home}', and a GPU of that kind."
    if arch.number >= 90 and arch.suffix != "a" and match[0].endswith("on .target"):
        specific = arch.as_specific()
        return f"{problem} Instructions that are specific to one GPU need a suffix: use arch='{specific}'."
    return f"{problem} Set arch to a GPU that has it."


def upgrade(library: str, installed: Release | None, needed: Release) -> str:
    """`library` is a wheel's library, or "driver"."""
    if library == "driver":
        return f"Upgrade the driver to one for CUDA {dotted(needed)} or newer."
    command = wheels.install_command(library, needed[0], needed)
    if installed and needed[0] > installed[0]:
        extra = wheels.install_extra_command(f"cu{needed[0]}")
        return f"Move to CUDA {needed[0]}, which needs a driver for it, with: {extra} && {command}"
    return f"Upgrade with: {command}"


def option_refused(library: str, in_use: str, installed: Release | None, settings: Settings, flag: Flag) -> str:
    """`in_use` describes the library: its name, version and file."""
    needed = settings.row(flag.field).since
    option = f"The option {flag.field} ({flag.text})"
    if installed and installed < needed:
        return (
            f"{option} needs CUDA {dotted(needed)} or newer, but this is {in_use}. "
            f"Leave the option out, or: {upgrade(library, installed, needed)}"
        )
    return f"{option} is not accepted by {in_use}. Check its value, leave it out, or upgrade."


def arch_refused(library: str, in_use: str, installed: Release | None, arch: Arch, supported: Sequence[int]) -> str:
    if installed and arch.introduced > installed:
        remedy = f"It needs CUDA {dotted(arch.introduced)}. {upgrade(library, installed, arch.introduced)}"
    elif supported and arch.number > supported[-1] and arch.number not in EVERY_NUMBER:
        remedy = "If that is a new GPU, upgrade CUDA's wheels. Otherwise choose one of those for arch=."
    elif arch.number in supported:
        remedy = "The suffix 'a' starts with sm_90, and 'f' with sm_100."
    elif installed and installed >= (13, 0) and 50 <= arch.number < 75:
        remedy = "CUDA 12 supports older GPUs: install cudalink's cu12 extra."
    else:
        remedy = "Choose one of those for arch=."
    span = "other architectures"
    if supported:
        span = f"sm_{supported[0]} to sm_{supported[-1]} ({', '.join(map(str, supported))})"
    return f"{arch} is not supported by {in_use}, which knows {span}. {remedy}"
