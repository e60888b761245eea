"""A user's script. It is never run: `nox -s lint` has strict mypy and pyright check it."""

import io
import pathlib
import sys
from importlib import resources

import cudalink
from cudalink import BatchError, Linker, LinkerOptions, ObjectCode, Program, ProgramOptions
from cudalink.utils import Bundle, FileStreamProgramCache, Store, record_bundle


class Mine:
    def __init__(self) -> None:
        self.entries: dict[bytes, bytes] = {}

    def get(self, key: bytes) -> bytes | None:
        return self.entries.get(key)

    def __setitem__(self, key: bytes, value: bytes) -> None:
        self.entries[key] = value


store: Store = Mine()
options = ProgramOptions(arch="sm_90", define_macro={"N": 4}, include_path=[pathlib.Path("include")])
program = Program("__global__ void k() {}", "c++", options)
part = program.compile("ltoir", ["k"], logs=io.StringIO(), cache=store)
bundle = Bundle(resources.files("mine") / "kernels.bundle")
cubin = Linker(part, options=LinkerOptions(arch=90)).link(
    "cubin", cache=[bundle, FileStreamProgramCache(), "redis://cache"]
)
pathlib.Path("k.cubin").write_bytes(cubin.code)
with open("k.ptx", "wb") as file, record_bundle("kernels.bundle"):
    file.write(program.compile("ptx", logs=sys.stderr).code)

try:
    results: list[ObjectCode] = cudalink.compile_many([program], "cubin", timeout=5, progress=True)
except BatchError as error:
    results = [code for code in error.results if code is not None]
    print(error.results[0].name)  # type: ignore[union-attr]

for outcome in cudalink.compile_each([(program, ["k"])], "cubin"):
    if outcome.code is not None and outcome.code.info.resources:
        print(outcome.index, outcome.log, outcome.code.info.resources["k"].stack_frame)

program.compile("ptx", logs="file.log")  # type: ignore[arg-type]

kernel = cudalink.Kernel(program, "k", cache=store)
kernel(2.0, None, grid=(4, 2), block=256, shared_memory=1024)
types: list[str] = [f"{parameter} has {parameter.size} bytes" for parameter in kernel.parameters]
blocks: int = kernel.occupancy(256).blocks + kernel.resources.shared_memory + len(kernel.read("table"))
kernel(block=256)  # type: ignore[call-arg]

ops = cudalink.load(pathlib.Path("ops.cu"), flags=["-O3"], cache=bundle)
ops.scale(None, N=4, grid=lambda settings: settings["N"], block=256, shared_memory=ops.constant("SIZE"))
tuned = ops.scale.tune(N=range(1, 5), block=[128, 256], key=len, tolerance=0.1)
tuned(None, grid=1)
times: list[float | None] = [trial.microseconds for trial in tuned.results]
kernels: list[cudalink.Kernel] = [ops["scale<4>"], ops.scale.instance(N=4)]
ops.scale(block=256)  # type: ignore[call-arg]
