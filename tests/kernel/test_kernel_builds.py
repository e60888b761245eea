"""The builds that a Kernel makes by itself: with the device runtime, and again for a second kind of GPU."""

import pathlib
import pickle
import textwrap

import numpy
import pytest
from support import NVRTC, needs, needs_link, on_one_toolchain, program, python, rdc, tool

from cudalink import Kernel, LinkError, NVRTCError, ToolchainError
from cudalink.toolchain import toolkit
from cudalink.utils import Bundle, InMemoryProgramCache, record_bundle

NESTED = """__device__ int out[4];
__global__ void leaf(int value) { out[threadIdx.x] = value + threadIdx.x; }
__global__ void root(int value) { leaf<<<1, 4>>>(value); }"""
WAYS = [
    {},
    {"relocatable_device_code": True},
    {"skip_host_code": True},
    {"link_time_optimization": True},
    {"arch": "compute_80"},
]


@needs_link
@needs(tool("libcudadevrt.a"), "the device runtime")
class TestAKernelThatLaunchesAnother:
    @pytest.mark.parametrize("options", WAYS, ids=str)
    def test_it_is_linked_with_the_device_runtime(self, options):
        source = program(NESTED, **options)
        root, leaf = Kernel(source, "root"), Kernel(source, "leaf")
        assert root._builds.first.module is leaf._builds.first.module
        assert "__cudaCDP2LaunchDeviceV2" in root._builds.first.module.cubin.symbols.defined
        assert repr(pickle.loads(pickle.dumps(root))).startswith("<Kernel root(int")

    @on_one_toolchain
    @pytest.mark.parametrize("options", [{}, {"link_time_optimization": True}], ids=str)
    def test_caches_and_bundles_have_all_that_it_needs(self, options, monkeypatch):
        store = InMemoryProgramCache()
        with record_bundle("bundle"):
            built = Kernel(program(NESTED, **options), "root", cache=store)
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        for cache in (store, Bundle("bundle")):
            assert Kernel(program(NESTED, **options), "root", cache=cache).resources == built.resources

    @pytest.mark.parametrize("kind", ["cubin", "ltoir"])
    def test_a_missing_runtime_has_a_remedy(self, kind, mocker):
        code = rdc(NESTED, kind)
        mocker.patch.object(toolkit, "_BESIDE_THE_HEADERS", ())
        with pytest.raises(ToolchainError, match=rf"no libcudadevrt.a of CUDA {NVRTC[0]} .*cuda-toolkit\[cudart\]=="):
            Kernel(code, "root")

    def test_other_failures_stay_as_they_are(self):
        with pytest.raises(NVRTCError, match="relocatable_device_code=True"):
            Kernel(program(NESTED, relocatable_device_code=False), "root")
        with pytest.raises(LinkError, match=r"f\(\)\) is undefined"):
            Kernel(rdc("__device__ void f(); __global__ void k() { f(); }", "ltoir"), "k")

    @pytest.mark.gpu
    @pytest.mark.parametrize("options", WAYS, ids=str)
    def test_it_runs(self, options):
        root = Kernel(program(NESTED, **{"arch": None, **options}), "root")
        root(10, grid=1, block=1)
        assert numpy.frombuffer(root.read("out"), numpy.int32).tolist() == [10, 11, 12, 13]


def test_the_runtime_is_of_the_codes_major_and_if_possible_not_newer(mocker):
    for name, number in {"old": 11080, "early": 12020, "late": 12090, "new": 13000}.items():
        for folder in ("include", "lib64"):
            pathlib.Path(name, folder).mkdir(parents=True)
        pathlib.Path(name, "include/cuda_runtime_api.h").write_text(f"#define CUDART_VERSION {number}\n")
        pathlib.Path(name, "lib64/libcudadevrt.a").touch()
    folders = [f"{name}/include" for name in ("new", "late", "early", "old")]
    mocker.patch.object(toolkit, "possible_dirs", return_value=folders)
    mocker.patch.object(toolkit, "dirs_beside", return_value=[])
    found = [pathlib.Path(toolkit.find_device_runtime("code", (12, minor))).parts[0] for minor in (0, 4, 9)]
    assert found == ["early", "early", "late"]


@needs(NVRTC >= (13, 0), "the cubins of CUDA 13")
class TestOnASecondKindOfGpu:
    PRELUDE = """
        import pathlib, pickle
        from cudalink.toolchain import driver
        def launch(kernel, device):
            driver.call("cuCtxPushCurrent", device + 1)
            try:
                kernel(None, grid=1, block=1)
            except InputError as error:
                print(str(error).splitlines()[0], flush=True)
            driver.call("cuCtxPopCurrent")
    """

    @pytest.fixture
    def run(self, two_gpus):
        def run(script):
            lines = python(textwrap.dedent(self.PRELUDE) + textwrap.dedent(script), **two_gpus(*NVRTC))
            return [line.removesuffix(" in stream 0") for line in lines.splitlines()]

        return run

    def test_it_is_built_once_for_each_kind_even_after_its_program_is_closed(self, run):
        assert run("""
            store = InMemoryProgramCache()
            for text, language in ((KERNEL, "c++"), (program(KERNEL).compile("ptx").code, "ptx")):
                with Program(text, language) as source:
                    kernel = Kernel(source, "store", cache=store)
                for device in (1, 0, 1):
                    launch(kernel, device)
            print(store.misses, store.hits)
        """) == [*["sm_90 on GPU 1", "sm_80 on GPU 0", "sm_90 on GPU 1"] * 2, "4 0"]

    def test_an_arch_or_a_pickle_rules_that_out(self, run):
        lines = run("""
            launch(Kernel(program(KERNEL), "store"), 1)
            launch(pickle.loads(pickle.dumps(Kernel(Program(KERNEL, "c++"), "store"))), 1)
        """)
        assert lines[0] == lines[1]
        assert "built for sm_80, which cannot run on GPU 1, an sm_90. Build it with arch='sm_90'" in lines[0]
        assert "a pickled Kernel has no source" in lines[0]

    def test_the_source_is_that_of_the_first_build(self, run):
        refusal, launched = run("""
            main, header = pathlib.Path("k.cu"), pathlib.Path("v.h")
            main.write_text('#include "v.h"\\n' + USES_VALUE)
            header.write_text("#define VALUE 1")
            kernel = Kernel(Program.from_file(main), "store")
            main.unlink()
            header.write_text("#define VALUE 2")
            launch(kernel, 1)
            header.write_text("#define VALUE 1")
            launch(kernel, 1)
        """)
        assert "v.h' has changed since its build for sm_80. Make the Kernel again" in refusal
        assert launched == "sm_90 on GPU 1"

    def test_a_kernel_does_not_need_the_instance_that_it_shares_its_first_build_with(self, run):
        assert run("""
            template = "template <int N> __global__ void k() { static_assert(N == __CUDA_ARCH__); }"
            source = Program(KERNEL + template, "c++")
            Kernel(source, "k<800>")
            launch(Kernel(source, "store"), 1)
        """) == ["sm_90 on GPU 1"]
