"""What `doctor` finds wrong with the installed parts, and how to fix it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from cudalink.arch import dotted
from cudalink.backends import nvrtc, remedies
from cudalink.cli.parts import Part
from cudalink.plans.route import Linkers, nvjitlink_remedy, why_not_nvjitlink
from cudalink.toolchain import driver, libraries, probe, wheels


class Problem(NamedTuple):
    problem: str
    fix: str


def find_problems(parts: dict[str, Part]) -> Iterator[Problem]:
    major = libraries.preferred_major()
    if installed := parts["driver"].release:
        major = min(major, max(12, installed[0]))
    yield from _missing_parts(parts, major)
    yield from _linker_problems(parts)
    yield from _compiler_problems(parts, major)
    if parts["gpu"].found and not parts["cuda_core"].found:
        yield Problem("cuda-core not found, so get_kernel() cannot load code.", 'pip install "cudalink[launch]"')


def _install_extra(major: int) -> str:
    return f'pip install "cudalink[cu{major}]"'


def _missing_parts(parts: dict[str, Part], major: int) -> Iterator[Problem]:
    commands = {
        "bindings": f'pip install "cuda-bindings=={major}.*"',
        "pathfinder": "pip install cuda-pathfinder",
        "nvrtc": wheels.install_command("nvrtc", major),
        "nvvm": wheels.install_command("nvvm", major),
        "nvfatbin": wheels.install_command("nvfatbin", major),
        "headers": _install_extra(major),
        "cccl": _install_extra(major),
    }
    for key, command in commands.items():
        part = parts[key]
        if part.error:
            yield Problem(f"{part.title} is broken: {part.error}", f"{command} --force-reinstall")
        elif not part.found:
            yield Problem(f"{part.title} not found.", command)


def _linker_problems(parts: dict[str, Part]) -> Iterator[Problem]:
    linker = parts["nvjitlink"].release
    if linker is None:
        problem = "No nvJitLink of 12.3 or newer, so there is no LTO, and no linking without a GPU."
        yield Problem(problem, probe.upgrade_command())
        return
    driver_major = Linkers(linker, parts["driver"].release).driver_major
    if obstacle := why_not_nvjitlink(driver_major, linker):
        yield Problem(f"nvJitLink is not used: {obstacle}.", nvjitlink_remedy(driver_major, linker))
    for compiler in (parts["nvrtc"], parts["nvvm"]):
        if compiler.release and compiler.release > linker:
            pair = f"{compiler.title} {dotted(compiler.release)} is newer than nvJitLink {dotted(linker)}"
            fix = remedies.upgrade("nvJitLink", linker, compiler.release)
            yield Problem(f"{pair}, which cannot link its output.", fix)


def _compiler_problems(parts: dict[str, Part], major: int) -> Iterator[Problem]:
    compiler = parts["nvrtc"].release
    if compiler is None:
        return
    title = f"NVRTC {dotted(compiler)}"
    installed = parts["driver"].release
    if installed and installed < compiler:
        older = f"The driver (CUDA {dotted(installed)}) is older than {title}"
        if installed[0] < compiler[0]:
            yield Problem(
                f"{older}: nothing that it compiles can run.", f"Upgrade the driver, or: {_install_extra(major)}"
            )
        else:
            matching = f'pip install "cuda-toolkit[nvrtc,nvjitlink]=={dotted(installed)}.*"'
            yield Problem(f"{older}: its PTX has to be assembled first.", f"Upgrade the driver, or: {matching}")
    bindings = parts["bindings"].release
    if bindings and bindings[0] != compiler[0]:
        yield Problem(f"cuda-bindings {dotted(bindings)} and {title} are of different majors.", _install_extra(major))
    arch = driver.device_arch() if parts["gpu"].found else None
    if arch and arch.number not in nvrtc.supported_archs():
        advice = remedies.arch_refused("nvrtc", title, compiler, arch, nvrtc.supported_archs())
        yield Problem("NVRTC cannot compile for this GPU.", advice)
