"""The link that `get_kernel` runs for PTX that is newer than the driver. The driver is mocked, so this needs no GPU."""

import subprocess
import sys

import pytest
from support import KERNEL, NVRTC, build, needs, needs_link

from cudalink import CUDAError, ToolchainError, set_default_cache
from cudalink.arch import Arch
from cudalink.kernel import hand_over
from cudalink.toolchain import driver
from cudalink.utils import InMemoryProgramCache

pytestmark = [needs_link, needs(NVRTC[1] > 0, "an NVRTC that is newer than the first driver of its major")]


@pytest.fixture
def load(mocker):
    """Load new PTX as far as its hand-over to cuda.core, and return the kind of code that it gets."""
    ptx = build(KERNEL, "ptx")
    mocker.patch.object(driver, "version", return_value=(NVRTC[0], 0))
    mocker.patch.object(driver, "device_arch", return_value=Arch(80))
    hand_to_cuda_core = mocker.patch.object(hand_over, "to_cuda_core")

    def run():
        type(ptx).from_ptx(ptx.code).get_kernel("store")
        return hand_to_cuda_core.call_args.args[1]

    return run


def test_the_hand_over_imports_nothing_of_a_kernel():
    script = "import sys, cudalink.kernel.hand_over; print(*(n for n in sys.modules if 'cudalink.kernel.' in n))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["cudalink.kernel.hand_over"]


def test_it_is_cached(load):
    set_default_cache(store := InMemoryProgramCache())
    assert (load(), load(), store.hits) == ("cubin", "cubin", 1)


def test_a_miss_can_be_forbidden(load, monkeypatch):
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    with pytest.raises(CUDAError, match="forbids building it"):
        load()


def test_nvjitlink_can_be_ruled_out(load, monkeypatch):
    monkeypatch.setenv("CUDALINK_BACKEND", "driver")
    with pytest.raises(ToolchainError, match="CUDALINK_BACKEND=driver rules that out"):
        load()
