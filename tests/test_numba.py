"""What can be shown of the numba-cuda integration with no GPU. numba_suite.py does the rest."""

import sys

import pytest
from support import CALLEE, CALLER, ir, ptx

from cudalink import LinkError, NVRTCError, set_default_cache
from cudalink.integrations import numba as integration
from cudalink.utils import InMemoryProgramCache

numba_cuda = pytest.importorskip("numba_cuda")
driver, nvrtc, nvvm = (pytest.importorskip(f"numba.cuda.cudadrv.{name}") for name in ("driver", "nvrtc", "nvvm"))


@pytest.fixture(autouse=True)
def _uninstall():
    yield
    integration.uninstall()


def bindings():
    names = ("Linker", "Program", "CompilationUnit", "_have_nvjitlink")
    modules = {name: module for name, module in sys.modules.items() if name.startswith("numba.cuda")}
    return {
        (module, name): vars(modules[module])[name]
        for module in modules
        for name in names
        if name in vars(modules[module])
    }


def link_in_numba():
    linker = driver._Linker(cc=(8, 0), lto=True)
    linker.add_ltoir(nvvm.compile_ir(ir(used=True), arch="compute_80", gen_lto=None))
    linker.add_cu(CALLER, "caller.cu")
    linker.add_cu(CALLEE, "callee.cu")
    return linker.complete()


def test_all_three_steps_come_through_and_are_cached():
    stock, before = link_in_numba(), integration.counters()
    assert integration.install()
    set_default_cache(cache := InMemoryProgramCache())
    for result in (link_in_numba(), link_in_numba()):
        assert (type(result), result.code) == (type(stock), bytes(stock.code))
    assert {step: count - before[step] for step, count in integration.counters().items()} == {
        "nvrtc": 4,
        "nvvm": 2,
        "link": 2,
    }
    assert (cache.hits, cache.misses) == (4, 4)


def test_uninstall_restores_everything():
    stock = bindings()
    assert integration.install()
    assert integration.install()
    assert bindings() != stock
    integration.uninstall()
    assert bindings() == stock


def test_the_lto_default_follows_the_backend(monkeypatch):
    integration.install()
    monkeypatch.setenv("CUDALINK_BACKEND", "driver")
    assert {function() for (_, name), function in bindings().items() if name == "_have_nvjitlink"} == {False}


def test_errors_are_ours_and_still_numbas():
    from cuda.core._utils.cuda_utils import NVRTCError as TheirError

    integration.install()
    with pytest.raises(TheirError, match="host header") as caught:
        nvrtc.compile("#include <vector>", "host.cu", (8, 0), ltoir=True)
    assert isinstance(caught.value, NVRTCError)
    with pytest.raises(nvvm.nvvmError):
        nvvm.compile_ir("nonsense")
    linker = driver._Linker(cc=(8, 0))
    linker.add_ptx(ptx(), "one")
    linker.add_ptx(ptx() + b"\n", "two")
    with pytest.raises(LinkError, match="defined twice"):
        linker.complete()


def test_an_unknown_version_is_left_alone(monkeypatch):
    stock = bindings()
    monkeypatch.setattr(numba_cuda, "__version__", "9.0.0")
    with pytest.warns(RuntimeWarning, match="not patched.*9.0.0"):
        assert not integration.install()
    assert bindings() == stock
