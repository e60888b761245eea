"""Tile C++, whose kernels take two steps to compile: NVRTC, and then the separate program tileiras.

With `tile=True`, NVRTC produces Tile IR for the tile kernels, beside its usual cubin for the ordinary kernels. That
cubin lacks the tile kernels, so returning it would silently lose them. This backend has tileiras assemble the Tile IR
into a cubin, and returns that instead. The two cubins cannot be joined, so a source with both kinds of kernel is an
error unless the user chooses one kind.
"""

import os

from cudalink.backends import nvrtc_tracing
from cudalink.backends.base import Identity, Job, Result, RunOptions
from cudalink.backends.nvrtc import Nvrtc
from cudalink.errors import CompileError, InputError, ToolchainError
from cudalink.files import TemporaryFolder
from cudalink.formats.text import decode_log
from cudalink.toolchain import toolkit, wheels

_OLDEST_ARCH = 80
# NVRTC puts this into Tile IR that has no kernel.
_PLACEHOLDER = b"__$dummy_kernel"
# With any of these set, tileiras runs that toolkit's ptxas in place of the one beside it.
_TOOLKIT_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")


class Tile(Nvrtc):
    """The backend for Tile C++: NVRTC, followed by tileiras if the source has tile kernels."""

    def identity(self) -> Identity:
        """Return the builds of both NVRTC and tileiras, because the result depends on both."""
        compiler = super().identity()
        assembler = toolkit.find_tileiras()
        if assembler is None:
            return compiler
        return compiler._replace(builds=compiler.builds + assembler.builds)

    def supported_archs(self) -> None:
        """Return None, so that no older architecture is substituted. A tile kernel runs only on its own GPU."""

    def run(self, job: Job, options: RunOptions) -> Result:
        if job.target == nvrtc_tracing.PREPROCESSED_TARGET:
            return super().run(job, options)
        tile_only = any(flag.name == "tile-only" for flag in job.settings.extra)
        if tile_only:
            job = _with_ordinary_code_too(job)
        result = super().run(job, options)
        if tile_only:
            result = result._replace(code=b"")
        if not result.tile_ir or _PLACEHOLDER in result.tile_ir:
            return result._replace(tile_ir=b"")
        _check_target(job)
        assembled = _assemble(job, result.tile_ir)
        if ordinary := _kernel_names(result.code):
            raise InputError(
                f"'{job.name}' has tile kernels ({_kernel_names(assembled.code)}) and ordinary ones ({ordinary}), and "
                "one cubin cannot hold both. Split the source, or compile it twice: with extra_flags=['--tile-only'], "
                "and with extra_flags=['--simt-only'].",
                result.log,
            )
        return result._replace(code=assembled.code, log=result.log + assembled.log, tile_ir=b"")


def _with_ordinary_code_too(job: Job) -> Job:
    """Return the job without --tile-only, because NVRTC answers no name expression with that flag.

    The ordinary code is then compiled too, and the caller discards it.
    """
    kept = [word for flag in job.settings.extra if flag.name != "tile-only" for word in flag.words]
    return job.with_options(extra_flags=tuple(kept), tile=True)


def _kernel_names(cubin: bytes) -> str:
    """Return the names of a cubin's kernels, joined by commas, or "" if it has none or cannot be read."""
    from cudalink.formats.cubin import Cubin

    symbols = Cubin(cubin).symbols if cubin else None
    if symbols is None:
        return ""
    return ", ".join(sorted(symbols.kernels))


def _check_target(job: Job) -> None:
    """Raise InputError if the job's target or architecture cannot hold tile kernels."""
    if job.target != "cubin":
        raise InputError(
            f"'{job.name}' has tile kernels, which the target '{job.target}' cannot hold. Compile to 'cubin', or leave "
            "them out with extra_flags=['--simt-only']."
        )
    if job.arch.number < _OLDEST_ARCH:
        raise InputError(f"'{job.name}' has tile kernels, which need sm_{_OLDEST_ARCH} or newer, not {job.arch}.")


def _assemble(job: Job, tile_ir: bytes) -> Result:
    """Find tileiras, and have it assemble the Tile IR into a cubin with the job's options."""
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
        return _run_tileiras(job, command, environment, tile_ir)
    except OSError as error:
        raise ToolchainError(f"tileiras ({assembler.path}) cannot be run for '{job.name}': {error}") from None


def _run_tileiras(job: Job, command: list[str], environment: dict[str, str], tile_ir: bytes) -> Result:
    """Run the command in a temporary folder, and return its cubin and its log, or raise CompileError."""
    import pathlib
    import subprocess

    from cudalink.backends import diagnostics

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
    error.diagnostics = diagnostics.parse_log(log)
    raise error
