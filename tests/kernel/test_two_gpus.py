"""Launches on a machine with two kinds of GPU. No test machine has that, so these use a stand-in driver."""

import pathlib
import textwrap

import pytest
from support import NVRTC, build, needs, python

from cudalink import make_fatbin

pytestmark = needs(NVRTC >= (13, 0), "the cubins of CUDA 13")
SOURCE = "__global__ void k(float *a, float *b) {}"
PRELUDE = """
import types
from cudalink.toolchain import driver
ON_0, ON_1, MANAGED = 1 << 40, 1 << 44, 1 << 45

def array(address):
    return types.SimpleNamespace(__cuda_array_interface__={"data": (address, False), "shape": (1,), "typestr": "<f4"})

class Tensor:
    __module__, is_cuda, nbytes = "torch", True, 4
    dtype = type("dtype", (str,), {"is_complex": False})("torch.float32")
    def __init__(self, device): self.device, self.get_device = device, lambda: device
    storage_offset = element_size = lambda _: 0
    data_ptr, is_contiguous, is_conj, is_neg = lambda _: ON_0, lambda _: True, lambda _: False, lambda _: False

sys.modules["torch"] = types.SimpleNamespace(_C=types.SimpleNamespace(_cuda_getCurrentRawStream=lambda n: 0xA0 + n))
enter = lambda device: driver.call("cuCtxPushCurrent", device + 1)

def launch(*arguments, **keywords):
    before = int(driver.call("cuCtxGetCurrent"))
    try:
        k(*arguments, **{"grid": 1, "block": 1, **keywords})
    except CUDAError as error:
        print(str(error).splitlines()[0], flush=True)
    assert int(driver.call("cuCtxGetCurrent")) == before

k = Kernel(ObjectCode.from_file("code"), "k")
"""


@pytest.fixture
def run(two_gpus):
    def run(script, archs=(80, 90), release=(13, 0), source=SOURCE):
        pathlib.Path("code").write_bytes(make_fatbin(*(build(source, arch=arch) for arch in archs)).code)
        return python(PRELUDE + textwrap.dedent(script), **two_gpus(*release)).splitlines()

    return run


def test_it_runs_where_the_arrays_are_with_the_code_for_that_gpu(run):
    assert run("""
        launch(array(ON_1), None)
        launch(None, ON_1)
        enter(0)
        launch(array(ON_1), array(MANAGED))
        enter(1)
        launch(array(ON_0), array(0))
        launch(None, array(MANAGED))
    """) == [f"sm_{80 + 10 * gpu} on GPU {gpu} in stream 0" for gpu in (1, 0, 1, 0, 1)]


def test_ptx_is_assembled_for_each_gpu(run):
    script = """
        os.environ["CUDALINK_ARCH"] = "sm_80"
        k = Kernel(program("__global__ void k(float *a) {}").compile("ptx"), "k")
        launch(array(ON_0))
        launch(array(ON_1))
    """
    assert run(script, release=NVRTC) == ["sm_80 on GPU 0 in stream 0", "sm_90 on GPU 1 in stream 0"]


def test_arrays_on_two_gpus_are_refused(run):
    message = "Argument 1 (float*) is on GPU 0, and argument 2 (float*) is on GPU 1."
    lines = run("launch(array(ON_0), array(ON_1)); launch(Tensor(0), array(ON_1)); launch(Tensor(0), Tensor(1))")
    assert [line[: len(message)] for line in lines] == [message] * 3


def test_a_stream_brings_its_gpu(run):
    assert run("enter(0); launch(None, None, stream=ON_1); launch(array(ON_0), None, stream=ON_1)") == [
        "sm_90 on GPU 1 in stream 100000000000",
        "stream is on GPU 1, and the arrays are on GPU 0.",
    ]


def test_a_repeated_call_follows_the_tensors_the_context_and_the_stream(run):
    assert run("""
        enter(0)
        for device in (0, 0, 1, 1, 0):
            launch(Tensor(device), Tensor(device))
        launch(Tensor(0), Tensor(0), stream=2)
        launch(Tensor(0), Tensor(0), stream=ON_1)
        launch(Tensor(0), Tensor(0), grid=0)
        launch(Tensor(0), Tensor(0), None)
        launch(Tensor(0), None)
        launch(Tensor(0), -1)
        launch(Tensor(0), 0)
        launch(Tensor(0), -1)
        launch(Tensor(0), Tensor(1))
    """) == [
        *(f"sm_{80 + 10 * gpu} on GPU {gpu} in stream a{gpu}" for gpu in (0, 0, 1, 1, 0)),
        "sm_80 on GPU 0 in stream 2",
        "stream is on GPU 1, and the arrays are on GPU 0.",
        "grid is 0, so nothing would run, although no array is empty. Round it up.",
        "k takes 2 arguments, and got 3.",
        *["sm_80 on GPU 0 in stream a0", f"Argument 2 (float*) is -1, and must be from 0 to {2**64 - 1}."] * 2,
        "Argument 1 (float*) is on GPU 0, and argument 2 (float*) is on GPU 1. "
        "Copy one of them, or for peer access pass its address as an int.",
    ]


def test_calls_that_alternate_each_take_the_full_path_once(run):
    lines = run("""
        enter(0)
        full_path_calls = []
        bind = k._signature.bind
        k._signature.bind = lambda *arguments: full_path_calls.append(1) or bind(*arguments)
        for second in [ON_0, Tensor(0)] * 3:
            launch(Tensor(0), second)
        print(len(full_path_calls))
    """)
    assert lines == ["sm_80 on GPU 0 in stream a0"] * 6 + ["2"]


def test_resources_are_those_of_the_current_gpus_code(run):
    assert run('print(k); enter(1); print(Kernel(ObjectCode.from_file("code"), "k"))') == [
        "<Kernel k(float*, float*) for sm_80>",
        "<Kernel k(float*, float*) for sm_90>",
    ]


def test_each_gpus_own_build_decides_which_blocks_are_allowed(run):
    source = SOURCE.replace("void", "void __launch_bounds__(__CUDA_ARCH__ == 900 ? 512 : 128)")
    assert run("launch(array(ON_1), None, block=512); launch(array(ON_0), None, block=512)", source=source) == [
        "sm_90 on GPU 1 in stream 0",
        "block has 512 threads, and the kernel's __launch_bounds__ allow 128.",
    ]


def test_the_block_is_checked_once_for_the_first_build_and_again_for_another_build(run):
    assert run("""
        from cudalink.kernel import shapes
        check = shapes.check_blocks
        shapes.check_blocks = lambda entry, blocks: print(entry.arch, flush=True) or check(entry, blocks)
        launch(array(ON_0), None)
        launch(array(ON_1), None)
    """) == ["sm_80", "sm_80 on GPU 0 in stream 0", "sm_80", "sm_90", "sm_90 on GPU 1 in stream 0"]


def test_a_build_with_other_parameters_is_refused(run):
    source = 'extern "C" __global__ void k(float *a,\n#if __CUDA_ARCH__ == 900\nint n,\n#endif\nfloat *b) {}'
    (line,) = run("launch(array(ON_1), None)", source=source)
    assert line.startswith("This kernel is missing from the build for GPU 1, or has different parameters there")


def test_code_is_read_and_linked_once(run):
    assert run("""
        from cudalink.backends.nvjitlink import NvJitLink
        k = Kernel(ObjectCode.from_fatbin("code"), "k")
        os.remove("code")
        launch(None, None)
        text = "__device__ int v; __global__ void a() {} __global__ void b() {}"
        source = Program(text, "c++", ProgramOptions(arch="compute_80"))
        k = Kernel(source, "a")
        enter(1)
        launch()
        k = Kernel(source, "b", cache=False)
        NvJitLink.run = None
        launch()
    """) == ["sm_80 on GPU 0 in stream 0", "sm_90 on GPU 1 in stream 0", "sm_90 on GPU 1 in stream 0"]


def test_addresses_go_on_the_current_stream_of_a_framework_that_has_started(run):
    assert run("""
        for has_started in (False, True):
            sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: has_started)
            launch(ON_0, None)
        launch(array(ON_0), None)
        sys.modules["cupy.cuda"] = types.SimpleNamespace(get_current_stream=lambda n: types.SimpleNamespace(ptr=0))
        sys.modules["cupy"] = types.SimpleNamespace(cuda=sys.modules["cupy.cuda"])
        launch(ON_0, None)
    """) == [f"sm_80 on GPU 0 in stream {stream}" for stream in ("0", "a0", "0", "a0")]


def test_a_cubin_does_not_start_the_driver_until_it_is_called(two_gpus):
    pathlib.Path("code").write_bytes(build(SOURCE).code)
    script = 'Kernel(ObjectCode.from_file("code"), "k").occupancy(32); print("cuda.bindings" in sys.modules)'
    assert python(script, **two_gpus(13, 0)) == "False"


def test_a_gpu_that_the_code_does_not_serve(run):
    assert run("launch(array(ON_1), None); launch(array(ON_0), None)", archs=(90, 100)) == [
        "sm_90 on GPU 1 in stream 0",
        "'code' was built for sm_90, sm_100, which cannot run on GPU 0, an sm_80. "
        "Build it with arch='sm_80', or make the Kernel from a Program that has no arch. "
        "An ObjectCode or a pickled Kernel has no source to build again.",
    ]


def test_a_driver_of_an_older_major(run):
    (line,) = run("launch(None, None)", release=(12, 8))
    assert "but the driver supports CUDA 12.8. Upgrade the driver, or compile with cudalink's cu12 extra" in line


def test_a_gpu_with_less_shared_memory_than_the_code_allows(run):
    assert run("launch(None, None, shared_memory=120_000)") == [
        "shared_memory is 120000, and GPU 0 allows at most 101376."
    ]


def test_an_answer_with_no_advice_still_names_the_call(run):
    assert run("launch(None, None, shared_memory=60_000)") == [
        "Launching k(float*, float*) failed. The driver answered cuKernelSetAttribute with CUDA_ERROR_NOT_SUPPORTED."
    ]


def test_the_default_stream_of_another_gpu_brings_that_gpu(run):
    assert run("""
        enter(0)
        for device in (0, 0, 1):
            launch(None, None, stream=types.SimpleNamespace(cuda_stream=0, device_index=device))
        launch(None, None, stream=type("Stream", (), {"ptr": 0, "device_id": -1})())
        launch(array(ON_0), None, stream=type("ExternalStream", (), {"ptr": 0, "device_id": 1})())
    """) == [
        *(f"sm_{80 + 10 * gpu} on GPU {gpu} in stream 0" for gpu in (0, 0, 1, 0)),
        "stream is on GPU 1, and the arrays are on GPU 0.",
    ]


def test_a_cupy_that_cannot_start_does_not_break_a_launch(run):
    assert (
        run("""
        def fail(device): raise RuntimeError("cudaErrorInsufficientDriver")
        sys.modules["cupy.cuda"] = types.SimpleNamespace(get_current_stream=fail)
        launch(ON_0, None)
        sys.modules["cupy"] = types.SimpleNamespace(cuda=sys.modules["cupy.cuda"])
        launch(ON_0, None)
    """)
        == ["sm_80 on GPU 0 in stream 0"] * 2
    )


def test_pdl_is_asked_for_only_on_a_gpu_that_has_it(run):
    assert run("launch(array(ON_0), None, pdl=True); launch(array(ON_1), None, pdl=True)") == [
        "sm_80 on GPU 0 in stream 0",
        "sm_90 on GPU 1 in stream 0, attribute 6 is 1",
    ]


def test_a_kernel_that_syncs_its_grid_is_cooperative_unless_told_otherwise(run):
    source = "#include <cooperative_groups.h>\n__global__ void k() { cooperative_groups::this_grid().sync(); }"
    assert run("enter(0); launch(); launch(); launch(cooperative=False)", archs=(80,), source=source) == [
        *["sm_80 on GPU 0 in stream 0, attribute 2 is 1"] * 2,
        "sm_80 on GPU 0 in stream 0",
    ]


def test_a_struct_with_another_layout_on_the_second_gpu_is_refused(run):
    lines = run("""
        source = "#if __CUDA_ARCH__ == 900\\n#define float int\\n#endif\\nstruct P {float a;}; __global__ void k(P) {}"
        k = Kernel(Program(source, "c++"), "k")
        launch({"a": 1})
        enter(1)
        launch({"a": 1})
    """, release=NVRTC)  # fmt: skip
    assert lines[0] == "sm_80 on GPU 0 in stream 0"
    assert "the build for GPU 1, or has different parameters there than for sm_80" in lines[1]
