"""What `doctor` finds wrong with the installed parts, and how to fix it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from cudalink.arch import dotted
from cudalink.backends import remedies
from cudalink.backends.nvrtc import api as nvrtc
from cudalink.cli import commands
from cudalink.cli.parts import Part
from cudalink.plans import Linkers
from cudalink.plans.route import why_not_nvjitlink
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
    yield from _header_problems(parts)
    yield from _neighbour_problems(parts)


def _missing_parts(parts: dict[str, Part], major: int) -> Iterator[Problem]:
    for key in ("bindings", "pathfinder", "nvrtc", "nvvm", "nvfatbin"):
        part = parts[key]
        command = commands.install(key, major)
        if part.error:
            yield Problem(f"{part.title} is broken: {part.error}", f"{command} --force-reinstall")
        elif not part.found:
            yield Problem(f"{part.title} not found.", command)


def _header_problems(parts: dict[str, Part]) -> Iterator[Problem]:
    compiler = parts["nvrtc"].release
    if compiler is None:
        return
    fix = commands.install_headers(compiler)
    for part in (parts["headers"], parts["cccl"], parts["crt"]):
        if not part.found:
            yield Problem(f"{part.title} not found. {part.error or ''}".rstrip(), fix)
        elif part.release and part.release != compiler:
            yield Problem(f"The {part.title} are from CUDA {part.version}, but NVRTC is {dotted(compiler)}.", fix)


def _neighbour_problems(parts: dict[str, Part]) -> Iterator[Problem]:
    core = parts["cuda_core"]
    if core.error:
        problem = f"cuda-core {core.version} cannot be imported, so get_kernel() cannot load code: {core.error}"
        yield Problem(problem, commands.mend_cuda_core(parts["bindings"].release))
    elif parts["gpu"].found and not core.found:
        yield Problem("cuda-core not found, so get_kernel() cannot load code.", commands.install_launch())
    if commands.is_installed("cupy-cuda12x") and commands.is_installed(wheels.package("nvrtc", 13)):
        problem = "CuPy for CUDA 12 is installed beside the wheel of NVRTC 13, which it may load in place of its own."
        yield Problem(problem, commands.move_to(12))


def _linker_problems(parts: dict[str, Part]) -> Iterator[Problem]:
    linker = parts["nvjitlink"].release
    if linker is None:
        problem = "No nvJitLink of 12.3 or newer, so there is no LTO, and no linking without a GPU."
        yield Problem(problem, commands.upgrade_linker(None, probe.OLDEST_USABLE))
        return
    driver_major = Linkers(linker, parts["driver"].release).driver_major
    if obstacle := why_not_nvjitlink(driver_major, linker):
        yield Problem(f"nvJitLink is not used: {obstacle}.", f"Upgrade the driver, or: {commands.move_to(12)}")
    for compiler in (parts["nvrtc"], parts["nvvm"]):
        if compiler.release and compiler.release > linker:
            pair = f"{compiler.title} {dotted(compiler.release)} is newer than nvJitLink {dotted(linker)}"
            fix = commands.upgrade_linker(linker, compiler.release)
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
                f"{older}: nothing that it compiles can run.", f"Upgrade the driver, or: {commands.move_to(major)}"
            )
        else:
            matching = commands.pin(installed)
            yield Problem(f"{older}: its PTX has to be assembled first.", f"Upgrade the driver, or: {matching}")
    bindings = parts["bindings"].release
    if bindings and bindings[0] != compiler[0]:
        yield Problem(
            f"cuda-bindings {dotted(bindings)} and {title} are of different majors.",
            commands.install("bindings", compiler[0]),
        )
    arch = driver.device_arch() if parts["gpu"].found else None
    if arch and arch.number not in nvrtc.supported_archs():
        advice = remedies.arch_refused("nvrtc", title, compiler, arch, nvrtc.supported_archs())
        yield Problem("NVRTC cannot compile for this GPU.", advice)
