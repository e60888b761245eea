"""cudalink's versions of PyTorch's device types, against nvcc with PyTorch's own headers. `-rP` shows the counts."""

import collections
import functools
import pathlib
import re

import pytest
import pytorch_probes
from header_oracle import REFUSED, Comparison, ask, needs_oracle
from pytorch_probes import DEFAULT_FLAGS, TORCH_INCLUDE, cudalink_with, needs_torch_headers, nvcc_with, version_macros

from cudalink.nvcc import host_compiler, pytorch

pytestmark = [needs_oracle, needs_torch_headers]

# These are written in another way than PyTorch's, or use libcu++, which has other code for NVRTC than for nvcc.
# Only the test on a GPU compares them.
OTHER_INSTRUCTIONS = (
    r"Float8_|complex<at::Half>|^code word\(std::\w+\(.*c10::complex<|[=!]= c10::complex|unpacked|Reduce(Sum|Max)"
    r"|getLaneId|gpuAtomic(Mul|Max|Min)|ATOMIC\((u?int8_t|int16_t|bool)|fastAtomicAdd.*of_bits.*true"
)


@functools.cache
def comparison_of(suite, arch):
    nvccs = ask(nvcc_with(arch, DEFAULT_FLAGS), suite, dict.fromkeys(suite.probes))
    assert [probe for probe, answer in nvccs.by_probe.items() if answer == REFUSED] == []
    return Comparison(nvccs, ask(cudalink_with(arch, DEFAULT_FLAGS + version_macros()), suite, nvccs.by_probe))


def test_layouts_types_constants_and_instructions_are_nvccs():
    whole = pytorch_probes.suite()
    compared = [
        probe for probe in whole.probes if not (probe.startswith("code") and re.search(OTHER_INSTRUCTIONS, probe))
    ]
    comparison = comparison_of(whole._replace(probes=tuple(compared)), 80)
    print(f"\n{collections.Counter(probe.split()[0] for probe in compared)}")
    assert not comparison.differing, "\n".join(map(comparison.describe, comparison.differing))


def test_the_maths_of_bfloat16_math_h_has_nvccs_types():
    differing = comparison_of(pytorch_probes.narrow_math_suite(), 80).differing
    assert [probe for probe in differing if probe.startswith("layout")] == []


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("ATen/cuda/Atomic.cuh", "atomics.h"),
        ("ATen/cuda/DeviceUtils.cuh", "shuffles.h"),
        ("ATen/NumericUtils.h", "fast_math.h"),
        ("ATen/ceil_div.h", "ceil_div.h"),
        ("ATen/cuda/NumericLimits.cuh", "bounds.h"),
        ("ATen/native/cuda/block_reduce.cuh", "block_reduce.h"),
        ("c10/util/BFloat16-math.h", "narrow_math.h"),
    ],
)
def test_a_part_that_can_change_a_program_comes_with_the_headers_that_include_it(theirs, ours):
    if "TORCH_VERSION_MINOR=13" not in version_macros():
        pytest.skip("needs PyTorch 2.13, because each release has slightly other includes")
    root = pathlib.Path(TORCH_INCLUDE)

    @functools.cache
    def includes_of(header):
        text = (root / header).read_text(errors="replace") if (root / header).is_file() else ""
        return re.findall(r"(?m)^\s*#\s*include\s*<(\S+)>", text)

    def reaches_theirs(header):
        seen, waiting = {header}, [header]
        while waiting:
            new = set(includes_of(waiting.pop())) - seen
            seen |= new
            waiting += new
        return theirs in seen

    def brings_ours(header):
        return any(
            f"cudalink/torch/{ours}" in brought for brought in host_compiler.find_host_header(header).brings.values()
        )

    patterns = ("ATen/cuda/**/*h", "ATen/native/cuda/*h", "c10/cuda/*h", "THC/*h")
    headers = {path.relative_to(root).as_posix() for pattern in patterns for path in root.glob(pattern)}
    headers |= {"torch/extension.h", "ATen/ATen.h", *filter(includes_of, pytorch.HEADERS_WITH_EXTRAS)}
    assert set(filter(brings_ours, headers)) == set(filter(reaches_theirs, headers))


def rows_of_arguments():
    """Return each 16-bit pattern beside an edge value and beside random bits, and each pair of 8-bit patterns."""
    import numpy

    random = numpy.random.default_rng(0)
    patterns = numpy.arange(65536)
    edges = [0, 1, 0x8000, 0x3C00, 0x3F80, 0x7BFF, 0x7C00, 0x7E00, 0x7F7F, 0x7F80, 0x7FC0, 0xFC00, 0xFF80, -1, 2049]
    seconds = [patterns >> 8, random.choice(edges, 65536), random.integers(-(2**40), 2**40, 65536)]
    rows = numpy.zeros(3 * 65536, [("doubles", "f8", 3), ("integers", "i8", 3), ("floats", "f4", 4)])
    rows["integers"][:, 0] = numpy.tile(patterns, 3)
    rows["integers"][:, 1] = numpy.concatenate(seconds)
    rows["integers"][:, 2] = random.integers(-9, 9, len(rows))
    shape = rows["doubles"].shape
    sizes = [0, 0.5, 1, 2, 448, 464, 57344, 65504, 65520, 1e-45, 1e-38, 3e38, 1e300, numpy.inf, numpy.nan]
    special = random.choice(sizes, shape) * random.choice([-1, 1], shape)
    plain = random.normal(size=shape) * 10.0 ** random.integers(-6, 7, shape)
    rows["doubles"] = numpy.where(random.random(shape) < 0.2, special, plain)
    with numpy.errstate(over="ignore"):
        rows["floats"][:, :3] = rows["doubles"]
    return rows


def differing_on_the_gpu(suite, arch):
    """Return the probes whose results differ, with the number of such rows and the first of them."""
    import cupy

    comparison, rows = comparison_of(suite, arch), rows_of_arguments()
    on_device = cupy.asarray(rows.view("uint8"))
    modules = [cupy.cuda.Module(), cupy.cuda.Module()]
    for module, answers in zip(modules, comparison, strict=True):
        module.load(answers.ptx.encode())
    differing = {}
    for number, probe in enumerate(suite.probes):
        results = cupy.zeros((2, len(rows), 2), "uint64")
        threads = 64 if "OF_ALL_THREADS" in probe else 1
        for module, words in zip(modules, results, strict=True):
            module.get_function(f"probe_{number}")((len(rows),), (threads,), (on_device, words))
        if len(wrong := cupy.flatnonzero((results[0] != results[1]).any(axis=1)).get()):
            differing[probe] = f"{len(wrong)} rows, {rows[wrong[0]]}, {[*map(hex, results[:, wrong[0]].get().flat)]}"
    print(f"\nsm_{arch}: {len(suite.probes)} kernels on {len(rows)} rows.")
    return differing


@pytest.mark.gpu
@pytest.mark.parametrize("arch", [75, 80])
@pytest.mark.parametrize("make_suite", [pytorch_probes.suite, pytorch_probes.narrow_math_suite])
def test_the_numbers_are_nvccs_bit_for_bit(make_suite, arch):
    suite = make_suite()
    runnable = tuple(probe for probe in suite.probes if re.match(r"code (?!unrun)", probe))
    differing = differing_on_the_gpu(suite._replace(probes=runnable), arch)
    assert not differing, "\n".join(f"{probe}: {where}" for probe, where in differing.items())
