"""A kernel is not launched while a variable that only skipped host code fills still holds zeros.

These tests report the variables themselves, so that they can try every kind. test_skipping.py tests their detection.
"""

import pathlib
import pickle
import textwrap
import warnings

import numpy
import pytest
from support import NVRTC, build, link, needs, needs_link, needs_nvfatbin, program, python, rdc

from cudalink import InputError, Kernel, ToolchainError, compile_many, make_fatbin
from cudalink.cli import main
from cudalink.nvcc import unfilled
from cudalink.pipeline import running
from cudalink.toolchain import driver
from cudalink.utils import Bundle, FileStreamProgramCache, record_bundle

pytestmark = pytest.mark.filterwarnings("ignore:.*under nvcc")
SOURCE = """__constant__ float taps[4];
__managed__ float gain;
__device__ float result;
__device__ float tap(int i) { return taps[i]; }
__global__ void filter() { result = tap(1); }
__global__ void amplify() { result = gain; }
__global__ void other() { result = 1; }
// unfilled: taps filter
// unfilled: gain amplify
"""
REFUSAL = r'only the skipped host code fills.*Call kernel\.write\("%s", value\) first'


@pytest.fixture(autouse=True)
def _report_the_variables_that_comments_name(monkeypatch):
    def run_with_remarks(job, *arguments, run=running.run_job):
        result = run(job, *arguments)
        if job.sources[0].kind != "c++":
            return result
        text = pathlib.Path("k.cu").read_text() if job.name == "k.cu" else job.sources[0].data.decode()
        named = [line.split()[2:] for line in text.splitlines() if line.startswith("// unfilled:")]
        remarks = [unfilled.format_remark(job.name, 1, variable, kernels) for variable, *kernels in named]
        return result._replace(log=result.log + "".join(remarks))

    monkeypatch.setattr(running, "run_job", run_with_remarks)


def refused(code, name, variable="taps"):
    """Check whether a launch is refused for the variable. Any other launch runs, or fails for the lack of a GPU."""
    try:
        (code if isinstance(code, Kernel) else Kernel(code, name))(grid=1, block=1)
    except (InputError, ToolchainError) as error:
        return f'kernel.write("{variable}", value)' in str(error)
    return False


def test_the_compile_warns_and_only_the_kernels_that_use_the_variable_are_refused():
    cache = FileStreamProgramCache("cache")
    for hits in (0, 1):
        with pytest.warns(RuntimeWarning, match=r"\(1\): 'taps' holds zeros.* Kernel.write before you launch filter"):
            code = build(SOURCE, cache=cache)
        assert cache.hits == hits
        assert [refused(code, name) for name in ("filter", "amplify", "other")] == [True, False, False]
        assert refused(code, "amplify", "gain")


def test_disable_warnings_silences_the_warning_and_not_the_refusal():
    with warnings.catch_warnings(action="error"):
        assert refused(program(SOURCE, disable_warnings=True), "filter")


@pytest.mark.parametrize(("flags", "is_told"), [([], True), (["-w"], False)])
def test_the_command_line_reports_it(capsys, flags, is_told):
    pathlib.Path("k.cu").write_text(SOURCE)
    main(["compile", "k.cu", "--arch", "sm_80", "-o", "k.cubin", *flags])
    assert ("'taps' holds zeros" in capsys.readouterr().err) == is_told


def test_pickles_batches_and_bundles_remember():
    assert refused(pickle.loads(pickle.dumps(build(SOURCE))), "filter")
    assert refused(pickle.loads(pickle.dumps(Kernel(program(SOURCE), "filter"))), None)
    assert refused(compile_many([program(SOURCE)], "cubin")[0], "filter")
    with record_bundle("b"):
        build(SOURCE)
    bundle = Bundle("b")
    assert refused(build(SOURCE, cache=bundle), "filter")
    assert bundle.hits == 1


@pytest.mark.parametrize(
    ("declaration", "use", "reported", "shown"),
    [
        ("static __constant__ int v;", "v", "v", "v"),
        ("namespace a { namespace { __device__ int v; } }", "a::v", "a::v", "a::v"),
        ('namespace a { extern "C" { __constant__ int v; } }', "a::v", "a::v", "v"),
        ("__constant__ int v; namespace a { __constant__ int v; }", "v + a::v", "a::v", "a::v"),
        ("template <class T> __constant__ T v;", "v<int> + v<char>", "v", "_Z1vIcE"),
    ],
)
@pytest.mark.parametrize("head", ["template <int> __global__", 'extern "C" __global__'])
def test_every_kind_of_name(declaration, use, reported, shown, head):
    source = f"""{declaration} __device__ int out; namespace n {{ {head} void k() {{ out = {use}; }} }}
        namespace m {{ __global__ void k() {{}} }}\n// unfilled: {reported} n::k"""
    name = "n::k<1>" if "template" in head else "n::k"
    code = build(source, names=[name])
    assert refused(code, name, shown)
    assert not refused(code, "m::k", shown)


@needs_link
class TestLinks:
    CALLER = "__device__ float tap(int); __device__ float out; __global__ void caller() { out = tap(0); }"

    @pytest.mark.parametrize("kind", ["cubin", "ptx", "ltoir"])
    def test_a_kernel_of_another_input_may_reach_the_variable(self, kind):
        linked = link(*(rdc(text, kind) for text in (SOURCE, self.CALLER, "__global__ void apart() {}")))
        assert refused(linked, "filter")
        assert refused(linked, "caller")
        # Nobody can read what LTO-IR refers to.
        assert refused(linked, "apart", "gain") == (kind == "ltoir")

    def test_one_input_keeps_its_kernels(self):
        linked = link(rdc(SOURCE, "ltoir"))
        assert (refused(linked, "filter"), refused(linked, "other")) == (True, False)

    def test_an_input_that_is_given_twice(self):
        code = rdc(SOURCE)
        assert refused(link(type(code).from_cubin(code.code), code), "filter")


@needs(NVRTC >= (13, 0), "the cubins of CUDA 13")
class TestOnTwoPretendedGpus:
    PRELUDE = """
        import pickle
        from cudalink.toolchain import driver
        code = pickle.load(open("code", "rb"))
        kernels = {name: Kernel(code, name) for name in ("filter", "amplify", "other")}
        def launch(name):
            try:
                kernels[name](grid=1, block=1)
            except InputError as error:
                print("refused" if "kernel.write" in str(error) else error, flush=True)
    """

    def run(self, code, script, environment):
        pathlib.Path("code").write_bytes(pickle.dumps(code))
        lines = python(textwrap.dedent(self.PRELUDE) + textwrap.dedent(script), **environment).splitlines()
        return [line.removesuffix(" in stream 0") for line in lines]

    @needs_nvfatbin
    def test_each_build_of_a_fatbin_needs_its_own_write(self, two_gpus):
        script = """
            launch("filter")
            kernels["other"].write("taps", bytes(16))
            launch("filter")
            driver.call("cuCtxPushCurrent", 2)
            launch("filter")
            kernels["filter"].write("taps", kernels["filter"].read("taps"))
            launch("filter")
        """
        code = make_fatbin(build(SOURCE, arch=80), build(SOURCE, arch=90))
        assert self.run(code, script, two_gpus(13, 0)) == ["refused", "sm_80 on GPU 0", "refused", "sm_90 on GPU 1"]

    def test_so_does_each_gpu_that_shares_a_build_unless_the_variable_is_managed(self, two_gpus):
        script = """
            driver.arch_of = lambda device, first=driver.arch_of: first(0)
            kernels["other"].write("taps", bytes(16))
            kernels["other"].write("gain", bytes(4))
            driver.call("cuCtxPushCurrent", 2)
            launch("filter")
            launch("amplify")
        """
        assert self.run(build(SOURCE), script, two_gpus(13, 0)) == ["refused", "sm_80 on GPU 1"]


@pytest.mark.gpu
class TestOnAGpu:
    def result_of(self, kernel):
        kernel(grid=1, block=1)
        return numpy.frombuffer(kernel.read("result"), numpy.float32)[0]

    @pytest.mark.parametrize("linkage", ["", "static "])
    @pytest.mark.parametrize("kind", ["cubin", "ptx", pytest.param("ltoir", marks=needs_link)])
    def test_the_kernel_runs_once_another_has_written_the_variable(self, kind, linkage):
        code = build(linkage + SOURCE, kind, arch=None)
        kernel = Kernel(code, "filter")
        with pytest.raises(InputError, match=REFUSAL % "taps"):
            kernel(grid=1, block=1)
        Kernel(code, "other").write("taps", numpy.float32([1, 2, 3, 4]))
        assert self.result_of(kernel) == 2
        assert refused(pickle.loads(pickle.dumps(kernel)), None)

    def test_a_write_counts_for_a_second_context_on_the_gpu(self):
        code = build(SOURCE, arch=None)
        filter_, amplify = Kernel(code, "filter"), Kernel(code, "amplify")
        filter_.write("taps", numpy.float32([1, 2, 3, 4]))
        amplify.write("gain", numpy.float32(5))
        assert self.result_of(filter_) == 2
        parameters = [None] if driver.bindings().CUDA_VERSION >= 13000 else []
        context = driver.call("cuCtxCreate", *parameters, 0, 0)
        try:
            assert (self.result_of(filter_), self.result_of(amplify)) == (2, 5)
        finally:
            driver.call("cuCtxDestroy", context)
        assert self.result_of(filter_) == 2
