"""The kernels of whole files are nvcc's."""

import pytest
from support import needs_cccl, needs_cub, needs_nvcc, on_one_toolchain
from whole_files import LIBRARIES, MAIN, SAMPLES, by_nvcc, generated, kernels_of, stored_by_got, whole, write

from cudalink import compile_many
from cudalink.utils import Bundle, record_bundle

pytestmark = [needs_cccl, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.mark.parametrize("name", SAMPLES)
def test_device_code_sees_all_that_it_sees_under_nvcc(name):
    sample = SAMPLES[name]
    ptx = whole(sample.save(), include_path="inc", warnings_as_errors=True).compile("ptx").code
    assert stored_by_got(ptx) == sample.expected


@needs_nvcc
@pytest.mark.parametrize("name", SAMPLES)
def test_nvcc_gives_the_same_kernels(name):
    path = SAMPLES[name].save()
    assert kernels_of(whole(path, include_path="inc").compile("ptx").code) == kernels_of(by_nvcc(path))


@needs_nvcc
@pytest.mark.parametrize("seed", range(4))
def test_nvcc_gives_the_same_kernels_for_generated_programs(seed):
    path = generated(seed, 80)
    assert kernels_of(whole(path, include_path="inc").compile("ptx").code) == kernels_of(by_nvcc(path))


@on_one_toolchain
def test_a_hit_a_batch_and_a_bundle_give_what_a_plain_compile_gives():
    for seed in range(2):
        source = whole(generated(seed, 40), include_path="inc")
        plain = source.compile("cubin", cache=False).code
        with record_bundle("kernels.bundle"):
            assert compile_many([source], "cubin", cache="cache")[0].code == plain
        bundle = Bundle("kernels.bundle")
        assert source.compile("cubin", cache="cache").code == source.compile("cubin", cache=bundle).code == plain
        assert bundle.hits == 1


@needs_cub
def test_the_umbrella_headers_give_what_device_code_uses():
    kernels = kernels_of(whole(write("whole.cu", LIBRARIES)).compile("ptx").code)
    assert {"total", "pairs", "tiles"} <= kernels.keys()
    assert any(word.startswith(("redux.sync", "shfl.sync")) for word in kernels["total"])
    assert any(word.startswith("wmma.store") for word in kernels["tiles"])


@on_one_toolchain
def test_the_device_runtime_needs_no_include():
    text = "__global__ void set(cudaGraphConditionalHandle handle) { cudaGraphSetConditional(handle, 1); }"
    assert b"cudaGraphSetConditional" in whole(write("whole.cu", text + MAIN)).compile("ptx").code
