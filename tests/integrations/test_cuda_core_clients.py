"""Packages that are written for cuda.core, routed through cudalink."""

import importlib
import os
import pathlib
import sys

import pytest
from support import CALLEE, CALLER, DRIVER, HAS_GPU, KERNEL, NVRTC, installed, needs_link, needs_nvvm, python

import cudalink
from cudalink.integrations import cuda_core as integration
from cudalink.utils import InMemoryProgramCache

core = pytest.importorskip("cuda.core")
pytestmark = needs_link

CLIENT = f"""
import cuda.core
from cuda.core import Linker as Joiner, LinkerOptions, ProgramOptions

def build():
    options = ProgramOptions(arch="sm_80", link_time_optimization=True)
    parts = [cuda.core.Program(source, "c++", options).compile("ltoir") for source in {CALLER, CALLEE}]
    return Joiner(*parts, options=LinkerOptions(arch="sm_80", link_time_optimization=True)).link("cubin")
"""


@pytest.fixture(autouse=True)
def _uninstall():
    yield
    integration.uninstall()
    for name in ("before", "after"):
        sys.modules.pop(name, None)


def imported(name, monkeypatch):
    pathlib.Path(f"{name}.py").write_text(CLIENT)
    monkeypatch.syspath_prepend(os.getcwd())
    return importlib.import_module(name)


def options(**fields):
    return core.ProgramOptions(arch="sm_80", **fields)


def test_modules_imported_before_and_after_get_the_cache_and_the_same_bytes(monkeypatch):
    before = imported("before", monkeypatch)
    stock, originals, counted = before.build(), (core.Program, core.Linker), integration.counters()
    assert integration.install()
    assert integration.install()
    after = imported("after", monkeypatch)
    cudalink.set_default_cache(cache := InMemoryProgramCache())
    for result in (before.build(), after.build()):
        assert (type(result), bytes(result.code)) == (core.ObjectCode, bytes(stock.code))
    assert (cache.hits, cache.misses) == (3, 3)
    assert {step: count - counted[step] for step, count in integration.counters().items()} == {
        "nvrtc": 4,
        "nvvm": 0,
        "link": 2,
    }
    integration.uninstall()
    assert (core.Program, before.Joiner, after.Joiner) == (*originals, originals[1])


def test_types_and_enumerations_are_cuda_cores():
    from cuda.core.typing import CompilerBackendType, PCHStatusType

    older = core.Program(KERNEL, "c++", options())
    integration.install()
    program = core.Program(KERNEL, "c++", options(pch=NVRTC >= (12, 8) or None))
    linker = core.Linker(program.compile("ptx"), options=core.LinkerOptions(arch="sm_80"))
    assert all(isinstance(made, core.Program) for made in (older, program))
    assert isinstance(linker, core.Linker)
    assert not isinstance(linker, core.Program)
    assert program.backend is CompilerBackendType.NVRTC
    assert core.Linker.which_backend() is CompilerBackendType.NVJITLINK
    assert type(program.pch_status) is (PCHStatusType if NVRTC >= (12, 8) else type(None))
    assert int(program.handle)
    program.close()
    assert program.is_closed


@needs_nvvm
@pytest.mark.parametrize(
    "fail",
    [
        lambda: core.Program("nonsense", "c++", options()).compile("cubin"),
        lambda: core.Program("nonsense", "ptx", options()).compile("cubin"),
        lambda: core.Program("nonsense", "nvvm", options()).compile("ptx"),
        lambda: core.Program(KERNEL, "c++", options()).compile("jpeg"),
        lambda: core.Program(KERNEL, "fortran", options()),
        lambda: core.Linker(core.ObjectCode.from_ptx(b"junk"), options=core.LinkerOptions(arch="sm_80")).link("cubin"),
        lambda: core.Linker(),
    ],
)
def test_what_caught_cuda_cores_error_catches_ours(fail):
    with pytest.raises(Exception) as stock:
        fail()
    integration.install()
    with pytest.raises(stock.type) as ours:
        fail()
    assert isinstance(ours.value, cudalink.CUDAError)


@pytest.mark.filterwarnings("error")
def test_fallbacks_apply_and_a_lone_device_function_gives_no_warning():
    integration.install()
    part = core.Program("#include <stdint.h>\nint32_t one() { return 1; }", "c++", options()).compile("ltoir")
    assert core.Linker(part, options=core.LinkerOptions(arch="sm_80")).link("cubin").code


def test_an_unknown_version_is_left_alone(monkeypatch):
    original = core.Program
    monkeypatch.setattr(core, "__version__", "2.0.0")
    with pytest.warns(RuntimeWarning, match="not patched.*2.0.0"):
        assert not integration.install()
    assert core.Program is original


NVMATH = """
    from nvmath._utils import get_nvrtc_build_id
    from nvmath.sparse.ust import _jit
    seen = [get_nvrtc_build_id()]
    if sys.argv[2] == "True":
        import numpy
        from cuda import core
        device = core.Device()
        device.set_current()
        both = {"arch": f"sm_{device.arch}", "link_time_optimization": True}
        kernel = _jit.compile_cpp_and_link(
            src_code=[CALLER, CALLEE], function_name="caller", compiler_options=both, linker_options=both
        )
        buffer = core.LegacyPinnedMemoryResource().allocate(16)
        core.launch(device.default_stream, core.LaunchConfig(grid=1, block=4), kernel, buffer)
        device.sync()
        assert numpy.from_dlpack(buffer).view(numpy.int32).tolist() == [10, 11, 12, 13]
"""
NUMBA_MLIR = """
    from numba_cuda_mlir.linker import Linker as TheirLinker
    linker = TheirLinker(cc=(8, 0), lto=True)
    linker.add_cu(CALLER, "caller.cu")
    linker.add_cu(CALLEE, "callee.cu")
    seen = [bytes(linker.complete().code).hex()]
    if sys.argv[2] == "True":
        import numpy
        from numba_cuda_mlir import cuda

        @cuda.jit
        def square(values):
            values[cuda.threadIdx.x] = cuda.threadIdx.x ** 2

        values = cuda.to_device(numpy.zeros(4, numpy.int32))
        square[1, 4](values)
        assert values.copy_to_host().tolist() == [0, 1, 4, 9]
"""


@pytest.mark.parametrize(
    ("package", "use"), [("nvmath", NVMATH), ("numba_cuda_mlir", NUMBA_MLIR)], ids=["nvmath", "mlir"]
)
def test_real_clients_give_the_same_results_and_hit_in_a_second_process(package, use, request):
    if not installed(package):
        pytest.skip(f"needs {package}")
    # cuda.core gives no PTX unless it sees a driver.
    driver = {} if DRIVER else request.getfixturevalue("driver_of")(*NVRTC)
    script = f"""
    import cudalink.integrations.cuda_core as integration
    set_default_cache(cache := FileStreamProgramCache("cache"))
    if sys.argv[1] != "stock":
        integration.install()
    {use}
    print(seen, cache.hits, cache.misses, sep="|")
    """
    stock, cold, warm = (python(script, mode, HAS_GPU, **driver).split("|") for mode in ("stock", "cold", "warm"))
    assert stock[0] == cold[0] == warm[0]
    assert int(cold[2]) > 0
    assert (int(warm[1]), int(warm[2])) == (int(cold[1]) + int(cold[2]), 0)
