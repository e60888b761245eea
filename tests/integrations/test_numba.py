"""What can be shown of the numba-cuda integration with no GPU. numba_suite.py does the rest."""

import sys

import pytest
from support import CALLEE, CALLER, IR_HEAD, ir, ptx, python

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


@pytest.mark.parametrize("options", ["lto=True", "lto=False", "lto=False, nvvm_options={'g': None}"])
def test_every_process_after_the_first_hits_whatever_order_its_sets_have(options):
    script = f"""
        import cudalink.integrations.numba
        from numba import cuda
        from numba.cuda.codegen import CUDACodeLibrary
        cudalink.integrations.numba.install()
        set_default_cache(cache := FileStreamProgramCache("cache"))

        class Module(str):
            functions = ()

        def library(name, text):
            made = CUDACodeLibrary(None, name, {options})
            made._module = Module(text)
            return made

        kernel = library("kernel", sys.argv[1])
        for number in range(5):
            caller = library("caller", sys.argv[2] + sys.argv[3].replace("#", str(number)))
            caller.add_linking_library(library("callee", sys.argv[2] + sys.argv[4].replace("#", str(number))))
            kernel.add_linking_library(caller)
            kernel.add_linking_file(cuda.CUSource(KERNEL.replace("store", f"store{{number}}"), f"{{number}}.cu"))
            open(f"file{{number}}.cu", "w").write(KERNEL.replace("store", f"filed{{number}}"))
            kernel.add_linking_file(f"file{{number}}.cu")
        print(len(ObjectCode.from_cubin(kernel.get_cubin((8, 0)).code).info.kernels), cache.misses)
    """
    # The text of each callee sorts before that of its caller.
    callee = "; A\ndefine linkonce_odr void @inner#(i32* %p) {\n store i32 #, i32* %p\n ret void\n}"
    if "'g'" in options:
        # With debug information, numba compiles each module by itself, and so makes its functions weak.
        callee = callee.replace("linkonce_odr", "weak_odr")
    caller = "declare void @inner#(i32*)\ndefine void @outer#(i32* %p) {\n call void @inner#(i32* %p)\n ret void\n}"
    kernel = ir("call void @outer3(i32* %out)", "declare void @outer3(i32*)", used=True)
    seen = [python(script, kernel, IR_HEAD, caller, callee, PYTHONHASHSEED=seed).split() for seed in range(2)]
    assert int(seen[0][1]) > 10
    assert seen[1] == ["11", "0"]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_lone_device_function_gives_no_warning():
    integration.install()
    linker = driver._Linker(cc=(8, 0), lto=True)
    linker.add_cu(CALLEE, "callee.cu")
    assert linker.complete().code
