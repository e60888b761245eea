"""The figures in `info.resources`, compared with those of cuobjdump and of the driver."""

import pathlib
import re
import subprocess

import pytest
from support import NVRTC, build, needs, tool

SOURCE = """
__constant__ float table[100];
__device__ __noinline__ float pick(int i) {
    float v[24];
    for (int j = 0; j < 24; ++j) v[j] = table[j + i];
    return v[i];
}
extern "C" __global__ void plain(float *p) { *p = 1; }
extern "C" __global__ void __launch_bounds__(192) bounded(float *p, int i, double scale) {
    __shared__ float tile[50];
    float own[40];
    for (int j = 0; j < 40; ++j) own[j] = p[j] * scale;
    tile[threadIdx.x] = own[i];
    __syncthreads();
    *p = tile[i] + pick(i);
}"""
SPILLS = """extern "C" __global__ void spills(float *p) {
    float v[64];
    _Pragma("unroll") for (int j = 0; j < 64; ++j) v[j] = p[j];
    __syncthreads();
    _Pragma("unroll") for (int j = 0; j < 64; ++j) p[j] = v[63 - j];
}"""


@needs(tool("cuobjdump") and NVRTC >= (13, 0), "cuobjdump")
@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 100, 120])
def test_every_figure_equals_cuobjdumps(arch):
    code = build(SOURCE, arch=arch)
    pathlib.Path("k.cubin").write_bytes(code.code)
    usage = subprocess.check_output([tool("cuobjdump"), "-res-usage", "k.cubin"], text=True)
    tables = subprocess.check_output([tool("cuobjdump"), "-elf", "k.cubin"], text=True)
    for name, ours in code.info.resources.items():
        line = re.search(rf"Function {name}:\n(.*)", usage)[1]
        theirs = {key: int(value) for key, value in re.findall(r"(\S+):(\d+)", line)}
        assert ours.registers == theirs["REG"]
        assert ours.stack_frame == theirs["STACK"]
        assert ours.parameter_memory == theirs["CONSTANT[0]"]
        assert ours.constant_memory == int(re.search(r"CONSTANT\[3\]:(\d+)", usage)[1]) == 400
        # cuobjdump counts the reserved kilobyte too.
        assert ours.shared_memory == theirs["SHARED"] - 1024 * (arch >= 90 and theirs["SHARED"] > 0)
    bounds = {int(bound, 16) for bound in re.findall(r"EIATTR_MAX_THREADS\s+Format:\s+\w+\s+Value:\s+(\w+)", tables)}
    assert {used.launch_bound for used in code.info.resources.values()} == {None, *bounds} == {None, 192}
    assert code.info.resources["bounded"].stack_frame >= 160


def test_the_stack_frame_shows_spills():
    frames = [build(SPILLS, max_register_count=cap).info.resources["spills"].stack_frame for cap in (128, 32)]
    assert frames[0] == 0 < frames[1]


@pytest.mark.gpu
def test_every_figure_equals_the_drivers():
    from cuda.core import Device

    Device().set_current()
    code = build(SOURCE + SPILLS, arch=None, max_register_count=32)
    for name, ours in code.info.resources.items():
        kernel = code.get_kernel(name)

        def theirs(attribute, kernel=kernel):
            value = getattr(kernel.attributes, attribute)
            return value() if callable(value) else value

        assert ours.registers == theirs("num_regs")
        assert ours.shared_memory == theirs("shared_size_bytes")
        assert ours.stack_frame == theirs("local_size_bytes")
        assert ours.constant_memory == theirs("const_size_bytes")
        assert (ours.launch_bound or 1024) == theirs("max_threads_per_block")


def test_resources_are_equal_only_if_every_figure_is():
    source = 'extern "C" __global__ void __launch_bounds__(BOUND) k(int *p) { *p = 1; }'
    small, again, large = (build(source.replace("BOUND", bound)).info.resources["k"] for bound in ("64", "64", "128"))
    assert (small.registers, small.shared_memory) == (large.registers, large.shared_memory)
    assert small == again != large
