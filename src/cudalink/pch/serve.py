"""The main program of a bare worker, which only calls NVRTC. Its arguments are NVRTC's files.

A PCH can be used only where NVRTC and its heap have the addresses that they had when it was made. So both are set up
before anything else can take memory. Importing cudalink and the bindings would also take a quarter of the time that a
PCH leaves, so this runs as a script and imports neither.
"""

import ctypes
import os
import sys

# The heap is address space. Memory is taken only as it is used.
HEAP = 1 << 30


class _Program:
    def __init__(self, nvrtc: ctypes.CDLL, sources: list[tuple[bytes, bytes]]) -> None:
        """`sources` are pairs of a name and a text, with the main source first."""
        names, texts = zip(*sources, strict=True)
        self._nvrtc = nvrtc
        self._handle = ctypes.c_void_p()
        count = len(sources) - 1
        nvrtc.nvrtcCreateProgram(
            ctypes.byref(self._handle), texts[0], names[0], count, _array(*texts[1:]), _array(*names[1:])
        )

    def call(self, function: str, *arguments: object) -> int:
        return int(getattr(self._nvrtc, f"nvrtc{function}")(self._handle, *arguments))

    def compile(self, flags: list[bytes]) -> int:
        return self.call("CompileProgram", len(flags), _array(*flags))

    def fetch(self, what: str) -> bytes:
        size = ctypes.c_size_t()
        self.call(f"Get{what}Size", ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        if size.value:
            self.call(f"Get{what}", buffer)
        return buffer.raw

    def lowered(self, expression: bytes) -> bytes | None:
        name = ctypes.c_char_p()
        self.call("GetLoweredName", expression, ctypes.byref(name))
        return name.value

    def destroy(self) -> None:
        self._nvrtc.nvrtcDestroyProgram(ctypes.byref(self._handle))


def _array(*items: bytes) -> object:
    return (ctypes.c_char_p * len(items))(*items)


def _compile(
    nvrtc: ctypes.CDLL,
    sources: list[tuple[bytes, bytes]],
    flags: list[bytes],
    expressions: list[bytes],
    outputs: list[str],
) -> dict[str, object]:
    program = _Program(nvrtc, sources)
    for expression in expressions:
        program.call("AddNameExpression", expression)
    status = program.compile(flags)
    answer: dict[str, object] = {"status": status, "log": program.fetch("ProgramLog")}
    if status == 0:
        answer["outputs"] = list(map(program.fetch, outputs))
        answer["lowered"] = tuple(map(program.lowered, expressions))
    program.destroy()
    return answer


def main() -> None:
    nvrtc = [ctypes.CDLL(file) for file in sys.argv[1:]][-1]
    nvrtc.nvrtcSetPCHHeapSize(ctypes.c_size_t(HEAP))
    # NVRTC maps the heap at the first compile that mentions a PCH, even one that is not there.
    _compile(nvrtc, [(b"start", b"")], [b"--use-pch=/dev/null/none", b"--no-cache"], [], ["PTX"])
    sys.path.insert(0, os.path.join(os.path.dirname(os.path.dirname(__file__)), "runners"))
    lifetime = __import__("lifetime")

    def answer(task: dict[str, list[object]] | None) -> object:
        """No task asks where NVRTC is in memory."""
        if task is None:
            return ctypes.cast(nvrtc.nvrtcVersion, ctypes.c_void_p).value
        lifetime.leftovers[:] = task.pop("leftovers")
        return _compile(nvrtc, **task)  # type: ignore[arg-type]

    lifetime.serve(answer, "")


if __name__ == "__main__":
    main()
