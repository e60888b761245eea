"""The main program of a bare worker: a process that only calls NVRTC. `cudalink.pch.worker` is the caller's side.

Its arguments are the files of NVRTC to load, in order.

A PCH can be used only where NVRTC and its heap have the addresses that they had when the PCH was made. So every bare
worker must allocate the same memory until both are in place. Importing cudalink and cuda-bindings would also add a
quarter to the time of a compile through a PCH. So this file runs as a script, and imports neither.
"""

import ctypes
import os
import sys
import types
from typing import Any

# The size of NVRTC's heap for a PCH. It is only address space: memory is taken as it is used.
HEAP_BYTES = 1 << 30


def main() -> None:
    nvrtc_calls = _load_module("backends", "nvrtc_calls.py")
    nvrtc = [ctypes.CDLL(file) for file in sys.argv[1:]][-1]
    nvrtc.nvrtcSetPCHHeapSize(ctypes.c_size_t(HEAP_BYTES))
    # NVRTC maps the heap at the first compile that mentions a PCH, even a PCH that does not exist.
    empty_compile = nvrtc_calls.NvrtcInput(
        sources=[(b"start", b"")],
        flags=[b"--use-pch=/dev/null/none", b"--no-cache"],
        expressions=[],
        outputs=[],
        wants_pch_status=False,
    )
    nvrtc_calls.compile_program(nvrtc, empty_compile)
    lifetime = _load_module("runners", "lifetime.py")

    def answer(task: dict[str, Any] | None) -> object:
        """Compile a task, which is an `NvrtcInput` with one more key. A task of None asks for NVRTC's address."""
        if task is None:
            return ctypes.cast(nvrtc.nvrtcVersion, ctypes.c_void_p).value
        lifetime.leftovers[:] = task.pop("leftovers")
        return nvrtc_calls.compile_program(nvrtc, task)

    lifetime.serve(answer, "")


def _load_module(package: str, file_name: str) -> types.ModuleType:
    """Run one file of cudalink as a module, without importing the packages around it.

    The file is always compiled from its source. An import would use cached bytecode whenever there is some, so it
    would not allocate the same memory in every worker.
    """
    path = os.path.join(os.path.dirname(os.path.dirname(__file__)), package, file_name)
    module = types.ModuleType(file_name.removesuffix(".py"))
    with open(path, "rb") as file:
        exec(compile(file.read(), path, "exec"), vars(module))
    return module


if __name__ == "__main__":
    main()
