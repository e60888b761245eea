"""Tile C++: NVRTC makes Tile IR beside its usual output, and tileiras makes a cubin of that."""

import os
import pathlib
import subprocess

from cudalink.backends import diagnostics, nvrtc_tracing
from cudalink.backends.base import Identity, Job, Result, RunOptions
from cudalink.backends.nvrtc import Nvrtc
from cudalink.errors import CompileError, InputError, ToolchainError
from cudalink.files import TemporaryFolder
from cudalink.formats.cubin import Cubin
from cudalink.formats.text import decode_log
from cudalink.toolchain import toolkit, wheels

_OLDEST_ARCH = 80
# NVRTC puts this into Tile IR that has no kernel.
_PLACEHOLDER = b"__$dummy_kernel"
# With any of these set, tileiras runs that toolkit's ptxas in place of the one beside it.
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")


class Tile(Nvrtc):
    def identity(self) -> Identity:
        compiler = super().identity()
        assembler = toolkit.find_tileiras()
        if assembler is None:
            return compiler
        return compiler._replace(builds=compiler.builds + assembler.builds)

    def supported_archs(self) -> None:
        """A tile kernel runs only on the GPU that it was built for, so no other architecture can replace that one."""

    def run(self, job: Job, options: RunOptions) -> Result:
        if job.target == nvrtc_tracing.TARGET:
            return super().run(job, options)
        tile_only = any(flag.name == "tile-only" for flag in job.settings.extra)
        if tile_only:
            job = _with_both_kinds(job)
        result = super().run(job, options)
        if tile_only:
            result = result._replace(code=b"")
        if not result.tile_ir or _PLACEHOLDER in result.tile_ir:
            return result._replace(tile_ir=b"")
        _check_target(job)
        assembled = _assemble(job, result.tile_ir)
        if ordinary := _kernels_of(result.code):
            raise InputError(
                f"'{job.name}' has tile kernels ({_kernels_of(assembled.code)}) and ordinary ones ({ordinary}), and "
                "one cubin cannot hold both. Split the source, or compile it twice: with extra_flags=['--tile-only'], "
                "and with extra_flags=['--simt-only'].",
                result.log,
            )
        return result._replace(code=assembled.code, log=result.log + assembled.log, tile_ir=b"")


def _with_both_kinds(job: Job) -> Job:
    """With --tile-only NVRTC answers no name expression, so the ordinary code is compiled too, and left out here."""
    kept = [word for flag in job.settings.extra if flag.name != "tile-only" for word in flag.words]
    return job.with_options(extra_flags=tuple(kept), tile=True)


def _kernels_of(cubin: bytes) -> str:
    symbols = Cubin(cubin).symbols if cubin else None
    if symbols is None:
        return ""
    return ", ".join(sorted(symbols.kernels))


def _check_target(job: Job) -> None:
    if job.target != "cubin":
        raise InputError(
            f"'{job.name}' has tile kernels, which the target '{job.target}' cannot hold. Compile to 'cubin', or leave "
            "them out with extra_flags=['--simt-only']."
        )
    if job.arch.number < _OLDEST_ARCH:
        raise InputError(f"'{job.name}' has tile kernels, which need sm_{_OLDEST_ARCH} or newer, not {job.arch}.")


def _assemble(job: Job, tile_ir: bytes) -> Result:
    assembler = toolkit.find_tileiras()
    if assembler is None:
        raise ToolchainError(
            f"'{job.name}' has tile kernels, and their assembler, tileiras, was not found. "
            f"Install it with: {wheels.install_extra_command('tile')}"
        )
    # tileiras takes no suffix, and adds "a" by itself.
    command = [assembler.path, f"--gpu-name=sm_{job.arch.number}", "kernels.tileir", "-o", "kernels.cubin"]
    if job.settings.is_on("debug"):
        command += ["--device-debug", "--opt-level=0"]
    elif job.settings.is_on("lineinfo"):
        command.append("--lineinfo")
    environment = {name: value for name, value in os.environ.items() if name not in _TOOLKIT_VARIABLES}
    try:
        return _call(job, command, environment, tile_ir)
    except OSError as error:
        raise ToolchainError(f"tileiras ({assembler.path}) cannot be run for '{job.name}': {error}") from None


def _call(job: Job, command: list[str], environment: dict[str, str], tile_ir: bytes) -> Result:
    folder = TemporaryFolder("tile")
    try:
        pathlib.Path(folder.path, "kernels.tileir").write_bytes(tile_ir)
        done = subprocess.run(command, cwd=folder.path, env=environment, capture_output=True, stdin=subprocess.DEVNULL)
        log = decode_log(done.stdout + done.stderr)
        if done.returncode == 0:
            return Result(pathlib.Path(folder.path, "kernels.cubin").read_bytes(), log)
    finally:
        folder.remove()
    error = CompileError(
        f"Assembling the tile kernels of '{job.name}' failed with status {done.returncode}.\n{log.rstrip()}\n"
        f"The assembler is {command[0]}. It needs a ptxas and a libNVVM beside it, and must be as new as NVRTC: "
        f"{wheels.install_extra_command('tile')}",
        log,
    )
    error.diagnostics = diagnostics.parse(log, job.name)
    raise error
