"""Link through each backend, launch, and check the numbers."""

import io
import itertools
import os
import pickle
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import program_oracle
import programs
import pytest
import whole_files
from support import (
    CALLEE,
    CALLER,
    CAN_LINK,
    DRIVER,
    KERNEL,
    NVJITLINK,
    NVRTC,
    TEMPLATE,
    build,
    ir,
    linker,
    needs,
    needs_link,
    needs_nvcc,
    needs_nvfatbin,
    needs_nvvm,
    program,
    python,
    rdc,
    tool,
)

from cudalink import (
    CUDAError,
    InputError,
    Kernel,
    Linker,
    LinkError,
    ObjectCode,
    Program,
    ToolchainError,
    compile_many,
    make_fatbin,
)
from cudalink.arch import Arch
from cudalink.backends.nvrtc import Nvrtc
from cudalink.toolchain import driver, toolkit, wheels
from cudalink.utils import InMemoryProgramCache

pytestmark = pytest.mark.gpu
SHIFTED = [10, 11, 12, 13]
DRIVER_IS_NEW_ENOUGH = needs(DRIVER and DRIVER >= NVRTC, "a driver as new as NVRTC")
BACKENDS = [pytest.param("nvJitLink", marks=needs_link), pytest.param("driver", marks=DRIVER_IS_NEW_ENOUGH)]


@pytest.fixture
def launch():
    import numpy
    from cuda import core

    device = core.Device()
    device.set_current()

    def run(code, name, block=4):
        buffer = core.LegacyPinnedMemoryResource().allocate(16)
        values = numpy.from_dlpack(buffer).view(numpy.int32)
        values[:] = 0
        core.launch(device.default_stream, core.LaunchConfig(grid=1, block=block), code.get_kernel(name), buffer)
        device.sync()
        return values.tolist()

    return run


def parts(kind="ptx", arch=None):
    return [rdc(source, kind, arch=arch, name=name) for name, source in (("caller.cu", CALLER), ("callee.cu", CALLEE))]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["ptx", "cubin"])
@pytest.mark.parametrize(
    "options",
    [{}, {"debug": True, "verbose": True}, {"lineinfo": True, "max_register_count": 32, "optimization_level": 3}],
)
def test_both_backends(launch, backend, kind, options):
    chosen = linker(*parts(kind), arch=None, backend=backend, **options)
    assert launch(chosen.link("cubin"), "caller") == SHIFTED
    assert (chosen.backend, bool(int(chosen.handle))) == (backend, True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_arch_specific_link(launch, backend):
    arch = driver.device_arch()
    if arch.number < 90:
        pytest.skip("needs sm_90 or newer")
    result = linker(*parts(arch=f"{arch}a"), arch=f"{arch}a", backend=backend).link("cubin")
    assert (result.info.arch, launch(result, "caller")) == (f"{arch}a", SHIFTED)


def test_the_automatic_choice(launch):
    chosen = Linker(*parts())
    assert chosen.backend == ("nvJitLink" if CAN_LINK else "driver")
    assert launch(chosen.link("cubin"), "caller") == SHIFTED


def test_lto(launch):
    if NVJITLINK is None:
        with pytest.raises(ToolchainError, match="pip install"):
            Linker(*parts("ltoir"))
    elif CAN_LINK:
        assert launch(Linker(*parts("ltoir")).link("cubin"), "caller") == SHIFTED
    else:
        with pytest.raises(LinkError, match="too new for nvJitLink"):
            Linker(*parts("ltoir")).link("cubin")


@needs(NVJITLINK and not CAN_LINK, "an nvJitLink older than NVRTC")
@DRIVER_IS_NEW_ENOUGH
def test_the_driver_rescues_an_old_nvjitlink(launch):
    rescued = Linker(*parts())
    assert (Linker.which_backend(), rescued.backend) == ("nvJitLink", "driver")
    assert launch(rescued.link("cubin"), "caller") == SHIFTED
    with pytest.raises(LinkError, match="too new for nvJitLink"):
        Linker(*parts(), backend="nvJitLink").link("cubin")


@needs(DRIVER and NVJITLINK and DRIVER < NVJITLINK and DRIVER[0] == NVJITLINK[0], "an nvJitLink newer than the driver")
def test_ptx_newer_than_the_driver_loads(launch, monkeypatch):
    text = re.sub(
        rb"\.version \S+", b".version %d.%d" % (NVJITLINK[0] - 4, min(NVJITLINK[1], 8)), build(KERNEL, "ptx").code
    )
    code = ObjectCode.from_ptx(text)
    with pytest.raises(Exception, match="UNSUPPORTED_PTX_VERSION"):
        launch(code.to_cuda_core(), "store")
    assert launch(code, "store") == [42] * 4
    assert code.code == text
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    with pytest.raises(CUDAError, match="forbids building it"):
        ObjectCode.from_ptx(text).get_kernel("store")


def test_template_names_and_handles(launch):
    cubin = Linker(rdc(TEMPLATE, names=["fill<7>"], arch=None)).link("cubin")
    assert launch(cubin, "fill<7>") == launch(cubin, b"fill<7>") == [7] * 4
    assert int(cubin.handle)
    assert int(cubin.get_module())


@needs_nvvm
@needs_link
@pytest.mark.parametrize("target", ["ptx", "ltoir"])
def test_nvvm_ir(launch, target):
    assert launch(Linker(Program(ir(), "nvvm").compile(target)).link("cubin"), "from_ir") == [5, 0, 0, 0]


@needs_nvfatbin
def test_a_fatbin(launch):
    assert (
        launch(make_fatbin(*(build(KERNEL, arch=arch) for arch in (80, 90)), build(KERNEL, "ptx")), "store") == [42] * 4
    )


@needs_nvcc
@pytest.mark.parametrize("backend", BACKENDS)
def test_nvcc_objects_and_archives(launch, nvcc, backend):
    callee = nvcc(CALLEE, ".o", "-dc", "-arch=native")
    subprocess.run(["ar", "rcs", "callee.a", callee], check=True)
    for path in (callee, "callee.a", nvcc(CALLEE, ".fatbin", "-fatbin", "-rdc=true", "-arch=native")):
        inputs = (parts()[0], ObjectCode.from_file(path), ObjectCode.from_file(tool("libcudadevrt.a")))
        assert launch(Linker(*inputs, backend=backend).link("cubin"), "caller") == SHIFTED


@DRIVER_IS_NEW_ENOUGH
def test_culink_leaves_the_thread_as_it_found_it(launch):
    def link_and_look():
        return Linker(*parts(), backend="driver").link("cubin"), int(driver.call("cuCtxGetCurrent"))

    context = int(driver.call("cuCtxGetCurrent"))
    with ThreadPoolExecutor(1) as pool:
        cubin, after = pool.submit(link_and_look).result()
    assert (after, link_and_look()[1], launch(cubin, "caller")) == (0, context, SHIFTED)
    assert "('idle',) 0" == python("""
        from cuda.bindings import driver
        print(Linker(ptx(), backend="driver").link("cubin").info.kernels, driver.cuDevicePrimaryCtxGetState(0)[2])
    """)


@DRIVER_IS_NEW_ENOUGH
def test_culink_errors_are_explained():
    with pytest.raises(LinkError, match="'shift' is undefined, and 'caller.cu' uses it"):
        Linker(parts()[0], backend="driver").link("cubin")
    with pytest.raises(LinkError, match="'old' was built for sm_75"):
        Linker(parts()[0], rdc(CALLEE, arch=75, name="old"), backend="driver").link("cubin")
    with pytest.raises(LinkError, match="sm_999 is not supported"):
        linker(*parts(), arch=999, backend="driver").link("cubin")
    newer = re.sub(rb"\.version \S+", b".version 9.9", parts()[1].code)
    with pytest.raises(LinkError, match="'new' is PTX from CUDA 13.9, too new for the linker of the CUDA"):
        Linker(ObjectCode.from_ptx(newer, name="new"), backend="driver").link("cubin")


@DRIVER_IS_NEW_ENOUGH
def test_culink_is_cached_and_refuses_on_a_hit_too(launch):
    cache = InMemoryProgramCache()
    miss = Linker(*parts(), backend="driver").link("cubin", cache=cache)
    with pytest.warns(DeprecationWarning, match="ftz"):
        hit = linker(*parts(), arch=None, backend="driver", ftz=True).link("cubin", cache=cache)
    assert (hit, cache.hits, launch(hit, "caller")) == (miss, 1, SHIFTED)
    with pytest.raises(InputError, match="split_compile"):
        linker(*parts(), arch=None, backend="driver", split_compile=2).link("cubin", cache=cache)


def test_compile_many_after_cuda_is_up(launch):
    results = compile_many([(program(TEMPLATE, arch=None), [f"fill<{n}>"]) for n in range(3)], "cubin")
    assert [launch(code, f"fill<{n}>") for n, code in enumerate(results)] == [[n] * 4 for n in range(3)]


@DRIVER_IS_NEW_ENOUGH
@pytest.mark.parametrize("how", ["code", "Linker(code, backend='driver').link('cubin')", "Linker(code).link('cubin')"])
def test_a_decimal_comma_changes_no_number_on_the_gpu(german, how):
    code = f"""
        import locale, numpy
        from cuda import core
        device = core.Device()
        device.set_current()
        source = 'extern "C" __global__ void put(float *p) {{ asm("mov.f32 %0, 2.625;" : "=f"(*p)); }}'
        code = program(source).compile("ptx")
        locale.setlocale(locale.LC_ALL, "de_DE.UTF-8")
        buffer = core.LegacyPinnedMemoryResource().allocate(4)
        core.launch(device.default_stream, core.LaunchConfig(grid=1, block=1), {how}.get_kernel("put"), buffer)
        device.sync()
        print(float(numpy.from_dlpack(buffer).view(numpy.float32)[0]), locale.str(0.5))
    """
    assert python(code, CUDA_CACHE_DISABLE=1, **german) == "2.625 0,5"


@needs_link
@pytest.mark.parametrize("kind", ["ltoir", "ptx"])
@pytest.mark.parametrize(
    "body",
    ["r = a * a + c;", 'asm("{ .reg .f32 t; mul.f32 t, %1, %1; add.f32 %0, t, %2; }" : "=f"(r) : "f"(a), "f"(c));'],
)
def test_fma_false_gives_the_numbers_of_a_direct_compile(launch, kind, body):
    """(1 + 2^-12)^2 - (1 + 2^-11) is 2^-24 when fused, and 0 when the product is rounded first."""
    source = f"""extern "C" __global__ void fuse(int *out) {{
        float a = __int_as_float(0x3F800800 + out[threadIdx.x]), c = __int_as_float(0xBF801000 + out[threadIdx.x]), r;
        {body}
        out[threadIdx.x] = r * (1 << 24);
    }}"""
    for fma, expected in ((False, 0), (None, 1)):
        linked = Linker(rdc(source, kind, arch=None, fma=fma)).link("cubin")
        assert launch(linked, "fuse") == launch(build(source, arch=None, fma=fma), "fuse") == [expected] * 4


@needs_nvcc
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_override_of_a_weak_function(launch, nvcc, backend):
    number = driver.device_arch().number
    library = """__attribute__((nv_weak)) __device__ int hook() { return 1; }
    extern "C" __global__ void ask(int *p) { *p = hook(); }"""
    paths = (
        nvcc(library, ".o", "-dc", f"-gencode=arch=compute_{number},code=[sm_{number},lto_{number}]"),
        nvcc("__device__ int hook() { return 2; }", ".o", "-dc", "-arch=native"),
    )
    assert launch(Linker(*map(ObjectCode.from_file, paths), backend=backend).link("cubin"), "ask") == [2, 0, 0, 0]


@needs_nvcc
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_archive_with_a_member_that_is_not_relocatable(launch, nvcc, backend):
    members = nvcc(CALLEE, ".o", "-dc", "-arch=native"), nvcc(KERNEL, ".o", "-c", "-arch=native")
    subprocess.run(["ar", "rcs", "mixed.a", *members], check=True)
    with pytest.warns(RuntimeWarning, match="'store' is left out"):
        chosen = Linker(parts()[0], ObjectCode.from_file("mixed.a"), backend=backend)
    assert launch(chosen.link("cubin"), "caller") == SHIFTED


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_suffix_comes_from_the_inputs(launch, backend):
    arch = driver.device_arch()
    if arch.number < 90:
        pytest.skip("needs sm_90 or newer")
    assert launch(Linker(*parts("cubin", arch=f"{arch}a"), backend=backend).link("cubin"), "caller") == SHIFTED


def test_shared_memory_agrees_with_the_driver(launch):
    source = 'extern "C" __global__ void k(int *p) { __shared__ int s[99]; s[*p] = 1; __syncthreads(); *p = s[p[1]]; }'
    code = build(source, arch=None)
    assert code.info.resources["k"].shared_memory == code.get_kernel("k").attributes.shared_size_bytes == 396


def test_a_report_from_ptxas_is_repeated(launch):
    for _ in range(3):
        logs = io.StringIO()
        build(KERNEL, arch=None, ptxas_options="-v", logs=logs)
        assert "registers" in logs.getvalue()


@needs_link
@pytest.mark.parametrize("kind", ["ptx", "ltoir"])
def test_a_report_from_a_link_is_repeated(launch, kind):
    for _ in range(3):
        chosen = linker(*parts(kind), arch=None, ptxas_options="-v", verbose=True)
        chosen.link("cubin")
        assert "ptxas info" in chosen.get_info_log() + chosen.get_error_log()


@pytest.mark.parametrize("kind", ["cubin", pytest.param("ptx", marks=DRIVER_IS_NEW_ENOUGH)])
def test_a_kernel_by_its_plain_name(launch, kind):
    source = """namespace lib { __global__ void scale(int *p) { *p = 3; } }
    __global__ void twin(int *p) {} __global__ void twin(float *p) {}"""
    code = build(source, kind, arch=None, name="k.cu")
    assert launch(code, "scale") == launch(code, b"lib::scale") == [3, 0, 0, 0]
    with pytest.raises(InputError, match=r"'k.cu' has 2 kernels called 'twin'.*twin\(float\*\).*twin\(int\*\)"):
        code.get_kernel("twin")
    with pytest.raises(InputError, match=r"no kernels called 'typo'.*lib::scale\(int\*\)") as caught:
        code.get_kernel("typo")
    with pytest.raises(Exception, match="NOT_FOUND") as theirs:
        code.to_cuda_core().get_kernel("typo")
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), theirs.type)


@pytest.mark.parametrize("use", [lambda code: code.get_kernel("store"), ObjectCode.get_module])
def test_a_load_that_fails_names_both_architectures(launch, use):
    device = driver.device_arch()
    other = 75 if device.number >= 80 else 80
    with pytest.raises(InputError, match=f"'k.cu' was built for sm_{other}, which cannot run on this GPU, an {device}"):
        use(build(KERNEL, arch=other, name="k.cu"))


TILE_IOTA = """#include <cuda_tile.h>
extern "C" __tile_global__ void count(int *out) {
    auto i = cuda::tiles::iota<cuda::tiles::tile<int, cuda::tiles::shape<4>>>();
    cuda::tiles::store(out + i, i + 10);
}"""
WRITTEN_FOR_NVCC = """#include <algorithm>
#include <array>
#include <complex>
#include <math.h>
#include <stdint.h>
using namespace std;
int32_t nearest(double x) { return lround(x); }
extern "C" __global__ void mixed(int32_t *out) {
    complex<float> z(3, 4);
    array<int32_t, 4> values{nearest(100 * M_PI), nearest(abs(z)), isinf(-INFINITY), nearest(sqrt(81))};
    out[threadIdx.x] = max(values[threadIdx.x], INT8_MIN);
}"""


def test_standard_headers(launch):
    assert launch(build(WRITTEN_FOR_NVCC, arch=None), "mixed") == [314, 5, 1, 9]


@needs(os.environ.get("CUTLASS_INCLUDE"), "CUTLASS")
def test_cute(launch):
    source = """#include <cute/tensor.hpp>
    extern "C" __global__ void transposed(int *out) {
        auto layout = cute::make_layout(cute::make_shape(cute::_2{}, cute::_2{}), cute::LayoutRight{});
        cute::make_tensor(cute::make_gmem_ptr(out), layout)(threadIdx.x) = 10 + threadIdx.x;
    }"""
    assert launch(build(source, arch=None, include_path=os.environ["CUTLASS_INCLUDE"]), "transposed") == [
        10,
        12,
        11,
        13,
    ]


@needs(wheels.folder_with_header("curand_kernel.h", NVRTC[0]), "the cuRAND wheel")
def test_curand(launch):
    source = """#include <curand_kernel.h>
    extern "C" __global__ void roll(unsigned *out) {
        curandStatePhilox4_32_10_t state;
        curand_init(0, 0, threadIdx.x, &state);
        out[threadIdx.x] = curand(&state);
    }"""
    # This is the published answer of Philox4x32-10 for a key and a counter of zero.
    expected = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert [value % 2**32 for value in launch(build(source, arch=None), "roll")] == expected


@needs(NVRTC >= (13, 3) and toolkit.find_tileiras(), "the tile extra")
def test_a_tile_kernel(launch):
    assert launch(build(TILE_IOTA, arch=None, tile=True), "count", block=1) == SHIFTED


@needs(NVRTC >= (12, 9), "an NVRTC that uses the driver's cache")
@pytest.mark.parametrize("option", [{"prec_div": False}, {"prec_sqrt": False}, {"ftz": True}], ids=str)
def test_the_drivers_cache_never_answers_with_other_float_rules(option):
    script = f"""
        def source(number): return "__global__ void k(float *p) {{ *p = p[%d] / sqrtf(*p); }}" % number
        def code(number, cache=None, **options):
            return program(source(number), **options).compile("cubin", cache=cache).code
        assert code(1, **{option}) != code(1) == code(1, no_cache=True)
        assert code(2) != code(2, **{option}) == code(2, no_cache=True, **{option})
        from cuda import core
        core.Program(source(3), "c++", core.ProgramOptions(arch="sm_80", **{option})).compile("cubin")
        print(code(3) == code(3, no_cache=True) != code(3, **{option}))
    """
    assert python(script, CUDA_CACHE_PATH=os.getcwd()) == "True"


@needs_nvcc
def test_kernels_of_whole_files_give_the_numbers_of_nvccs_builds(launch):
    arch = str(driver.device_arch())
    files = [
        (whole_files.SAMPLES["host and device members"].save, ["got"]),
        (lambda: whole_files.write("whole.cu", whole_files.LIBRARIES), ["pairs"]),
        (lambda: program_oracle.save(programs.whole_group("basics", 1), "."), None),
    ]
    for save, names in files:
        path = save()
        ours = whole_files.whole(path, arch=arch, include_path="inc").compile("cubin")
        theirs = ObjectCode.from_cubin(whole_files.by_nvcc(path, kind="cubin", arch=arch))
        numbers = [launch(theirs, name) for name in names or theirs.info.kernels]
        assert any(map(any, numbers))
        assert [launch(ours, name) for name in names or theirs.info.kernels] == numbers


@needs_link
def test_a_child_that_is_forked_after_a_compile_and_a_link_can_use_the_gpu():
    script = f"""
        options = ProgramOptions(arch="{driver.device_arch()}", relocatable_device_code=True)
        for kind in ("ptx", "ltoir"):
            parts = [Program(source, "c++", options).compile(kind) for source in (CALLER, CALLEE)]
            Linker(*parts, options=LinkerOptions(arch=options.arch)).link("cubin")
        source = "__device__ int v; __global__ void k() {{ v = 7; }}"
        kernel = Kernel(Program(source, "c++", ProgramOptions(arch=options.arch)), "k")
        def in_a_child(action):
            if os.fork() == 0:
                try:
                    print(action(), flush=True)
                except CUDAError as error:
                    print("'spawn'" in str(error) and "CUDA_ERROR_NOT_INITIALIZED" in str(error), flush=True)
                os._exit(0)
            os.wait()
        def launch():
            kernel(grid=1, block=1)
            return kernel.read("v")[0]
        in_a_child(launch)
        launch()
        in_a_child(launch), in_a_child(lambda: Program(KERNEL, "c++"))
    """
    assert python(script).split() == ["7", "True", "True"]


@needs_link
@needs(NVJITLINK and NVJITLINK >= (12, 9), "an nvJitLink that uses the driver's cache")
def test_a_link_uses_the_drivers_cache_only_once_the_driver_has_started():
    script = """
        import glob
        from cudalink.toolchain import driver
        for number in range(2):
            Linker(program(KERNEL).compile("ltoir"), options=LinkerOptions(arch=80)).link("cubin")
            print(driver.has_started(), bool(glob.glob("cache/*/*/*")))
            driver.call("cuInit", 0)
    """
    assert python(script, CUDA_CACHE_PATH=os.path.abspath("cache")).splitlines() == ["False False", "True True"]


@needs_link
@needs_nvfatbin
@needs(driver.device_arch() and driver.device_arch().number >= 90, "a GPU that has specific code")
def test_a_kernel_runs_the_image_that_the_driver_runs(launch):
    import cuda.core
    import numpy

    gpu = driver.device_arch().number
    kinds = [("ptx", "compute_80"), *((kind, f"sm_{gpu}{suffix}") for kind in ("cubin", "ptx") for suffix in ("", "a"))]
    images = [build(KERNEL.replace("42", str(number)), kind, arch=arch) for number, (kind, arch) in enumerate(kinds, 1)]
    buffer = cuda.core.LegacyPinnedMemoryResource().allocate(16)
    for pair in itertools.permutations(images, 2):
        fatbin = make_fatbin(*pair)
        Kernel(fatbin, "store")(buffer, grid=1, block=4)
        cuda.core.Device().sync()
        assert numpy.from_dlpack(buffer).view(numpy.int32).tolist() == launch(fatbin, "store"), fatbin.info


@needs_nvcc
@needs(driver.device_arch() == Arch(90), "an sm_90")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_link_of_nvccs_object_runs_the_specific_code(launch, nvcc, backend):
    source = f"#ifndef __CUDA_ARCH_FEAT_SM90_ALL\n{KERNEL.replace('42', '1')}\n#else\n{KERNEL}\n#endif"
    code = ObjectCode.from_file(nvcc(source, ".o", "-dc", "-arch=sm_90a"))
    assert launch(Linker(code, backend=backend).link("cubin"), "store") == [42] * 4


@needs_link
@pytest.mark.filterwarnings("ignore:This GPU is an")
def test_a_compiler_that_does_not_know_the_gpu(launch, mocker):
    """No NVRTC that runs here is that old, so the list of its architectures is cut short."""
    mocker.patch("cudalink.pipeline.newer_gpus._OLDEST_RELEASE", (11, 0))
    mocker.patch.object(Nvrtc, "supported_archs", return_value=[75])
    source = KERNEL.replace("42", "__CUDA_ARCH__")
    code = build(source, arch=None)
    assert (code.code_type, launch(code, "store")) == ("cubin", [750] * 4)
