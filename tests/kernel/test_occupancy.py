"""`Kernel.occupancy` against NVIDIA's cuda_occupancy.h."""

import pathlib
import random
import shutil
import subprocess
from dataclasses import replace

import pytest
from support import KERNEL, NVRTC, build, needs, tool

from cudalink import InputError, Kernel
from cudalink.arch import Arch
from cudalink.kernel.shapes import occupancy_of

# The header has the rules, and takes these from the device: threads, and KiB of shared memory.
DEVICES = {
    70: (2048, 96), 72: (2048, 96), 75: (1024, 64), 80: (2048, 164), 86: (1536, 100), 87: (1536, 164), 88: (1536, 100),
    89: (1536, 100), 90: (2048, 228), 100: (2048, 228), 101: (1536, 228), 103: (2048, 228), 107: (1024, 228),
    110: (1536, 228), 120: (1536, 100), 121: (1536, 100),
}  # fmt: skip
FACTORS = {"threads": 1, "registers": 2, "shared_memory": 4, "blocks": 8, "barriers": 16}
CALCULATOR = """#include <cuda_occupancy.h>
#include <iostream>
int main() {
    cudaOccDeviceProp device; cudaOccFuncAttributes kernel; cudaOccDeviceState state; cudaOccResult result;
    int arch, block; size_t dynamic;
    while (std::cin >> arch >> device.maxThreadsPerMultiprocessor >> device.sharedMemPerMultiprocessor >> kernel.numRegs
                    >> kernel.sharedSizeBytes >> kernel.numBlockBarriers >> block >> dynamic) {
        device.computeMajor = arch / 10, device.computeMinor = arch % 10, device.warpSize = 32, device.numSms = 1;
        device.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
        device.regsPerBlock = device.regsPerMultiprocessor = 65536;
        device.sharedMemPerBlock = 49152, device.reservedSharedMemPerBlock = arch >= 80 ? 1024 : 0;
        device.sharedMemPerBlockOptin = device.sharedMemPerMultiprocessor - device.reservedSharedMemPerBlock;
        kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
        kernel.maxDynamicSharedSizeBytes = device.sharedMemPerBlockOptin - kernel.sharedSizeBytes;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &device, &kernel, &state, block, dynamic)) return 1;
        std::cout << result.activeBlocksPerMultiprocessor << ' ' << result.limitingFactors << '\\n';
    }
}"""


@needs(shutil.which("c++") and NVRTC >= (13, 4), "a C++ compiler, and a header that knows every architecture")
def test_generated_kernels_on_every_architecture():
    folder = pathlib.Path(tool("cuda_occupancy.h")).parent
    subprocess.run(["c++", "-xc++", "-", f"-I{folder}", "-o", "calculator"], input=CALCULATOR, text=True, check=True)
    entry = Kernel(build(KERNEL), "store")._entry
    draw = random.Random(1).choice
    lines, answers = [], []
    for arch, (threads, kibibytes) in [*DEVICES.items()] * 2000:
        registers = draw([draw(range(1, 40)), draw(range(1, 256))])
        static = draw([0, draw(range(49153))])
        barriers = draw([0, 1, draw(range(17))])
        block = draw([draw(range(1, 129)), draw(range(1, 1100))])
        dynamic = draw([0, draw(range(8000)), draw(range(240_000)), (kibibytes - 1) * 1024 - static + draw([0, 1])])
        lines.append(f"{arch} {threads} {kibibytes << 10} {registers} {static} {barriers} {block} {dynamic}")
        resources = replace(entry.resources, registers=registers, shared_memory=static)
        answer = occupancy_of(entry._replace(arch=Arch(arch), resources=resources, barriers=barriers), block, dynamic)
        assert answer.fraction == answer.blocks * -(-block // 32) / (threads // 32)
        answers.append(answer)
    output = subprocess.check_output(["./calculator"], input="\n".join(lines), text=True)
    for line, ours, theirs in zip(lines, answers, output.splitlines(), strict=True):
        blocks, factors = map(int, theirs.split())
        assert ours.blocks == blocks, line
        assert FACTORS[ours.limited_by] & factors, line
    assert {answer.limited_by for answer in answers} == set(FACTORS)


def test_a_compiled_kernel():
    source = "__global__ void k(int *p) { __shared__ int t[5000]; t[*p] = 1; __syncthreads(); *p = t[p[1]]; }"
    kernel = Kernel(build(source, arch=90), "k")
    assert kernel.occupancy(1024) == (2, 1.0, "threads")
    assert kernel.occupancy((8, 4)) == (11, 11 / 64, "shared_memory")
    assert kernel.occupancy(32, shared_memory=220_000) == (0, 0.0, "shared_memory")


@pytest.mark.parametrize(("block", "shared"), [(0, 0), (32, -1), (1.5, 0), (32, (1, 2))])
def test_what_is_no_block(block, shared):
    with pytest.raises(InputError, match="must be"):
        Kernel(build(KERNEL), "store").occupancy(block, shared)


def test_an_architecture_whose_limits_are_not_known():
    entry = Kernel(build(KERNEL), "store")._entry
    with pytest.raises(InputError, match="limits of sm_130 are not known"):
        occupancy_of(entry._replace(arch=Arch(130)), 32, 0)
