"""Machine code as text, from nvdisasm."""

import pathlib
import subprocess

from cudalink.errors import ToolchainError
from cudalink.files.temporary import Folder
from cudalink.formats.cubin import Cubin
from cudalink.formats.entry_points import EntryPoint
from cudalink.formats.text import decode_log
from cudalink.toolchain import programs, wheels


def disassemble(cubin: Cubin, entry: EntryPoint | None = None) -> str:
    """One kernel, or else all the code. Where the cubin has line numbers, they are shown."""
    program = programs.find("nvdisasm")
    if program is None:
        raise ToolchainError(
            f"Showing machine code needs nvdisasm, which was not found. Install it with: "
            f"{wheels.install_extra_command('sass')}"
        )
    command = [program, "--print-code", "--print-line-info", "code.cubin"]
    if entry is not None:
        command.append(f"--cuda-function-index={entry.number}")
    folder = Folder("sass")
    try:
        pathlib.Path(folder.path, "code.cubin").write_bytes(cubin.machine_code())
        done = subprocess.run(command, cwd=folder.path, capture_output=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise ToolchainError(f"nvdisasm ({program}) cannot be run: {error}") from None
    finally:
        folder.remove()
    if done.returncode:
        log = decode_log(done.stderr)
        raise ToolchainError(
            f"nvdisasm ({program}) failed with status {done.returncode} on code for {cubin.arch}.\n{log.rstrip()}\n"
            "It has to be as new as the code. Below sm_75, only that of a CUDA 12 toolkit will do.",
            log,
        )
    return decode_log(done.stdout)
