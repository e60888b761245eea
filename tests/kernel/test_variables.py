"""Which Kernels share a variable, which are refused, and which copies a write reaches."""

import concurrent.futures
import contextlib
import pathlib
import pickle
import textwrap
import types
import warnings

import numpy
import pytest
from support import (
    KERNEL,
    NVRTC,
    installed,
    needs,
    needs_cccl,
    needs_cub,
    needs_link,
    on_one_toolchain,
    program,
    python,
    without_compiler,
)

from cudalink import InputError, Kernel, Program, ProgramOptions, object_code, strided
from cudalink.backends import nvrtc, nvrtc_tracing
from cudalink.kernel import contexts
from cudalink.toolchain import driver
from cudalink.utils import Bundle

PRIVATE = """#include <cuda_fp16.h>
namespace {
__constant__ float gain;
__device__ int calls;
struct Pair { float *p; };
__global__ void forward(Pair a) { *a.p *= gain; ++calls; }
__global__ void backward(float *p, int n) { *p /= gain; calls += n; }
}
template <int N> __global__ void scale(float *p) { *p *= N * gain; }
int main() {}
"""
APART = r"a<1> and b<1> are built apart, so each gets its own copy of '%s'.*one copy, instantiate the templates"


def module_of(kernel):
    return kernel._builds.first.module


def code_of(kernel):
    return kernel.__reduce__()[1][0].code


def whole_file(text, **options):
    pathlib.Path("k.cu").write_text(text)
    return Program.from_file("k.cu", ProgramOptions(**{"arch": 80, **options}))


def templates(declarations, in_a, in_b, **options):
    head = "template <int N> __global__ void"
    return program(f"{declarations}\n{head} a(int *p) {{ {in_a}; }}\n{head} b(int *p) {{ {in_b}; }}", **options)


@needs_cccl
@pytest.mark.parametrize("store", ["cache", "bundle"])
def test_plain_kernels_share_when_another_process_built_one_of_them(store):
    source = whole_file(PRIVATE)
    python("""
        with record_bundle("bundle"):
            Kernel(Program.from_file("k.cu", ProgramOptions(arch=80)), "forward", cache="cache")
    """)
    cache = Bundle(store) if store == "bundle" else store
    forward, backward = (Kernel(source, name, cache=cache) for name in ("forward", "backward"))
    assert module_of(forward) is module_of(backward)
    assert code_of(forward) == code_of(backward) != source.compile("cubin").code
    for kernel in (backward, pickle.loads(pickle.dumps(backward))):
        assert [parameter.size for parameter in kernel.parameters] == [8, 4]
        assert str(kernel.parameters[0]) == "float*"


@pytest.mark.parametrize("order", ["t<1> a b c", "a t<1> b c", "a b t<1> t<2> c"])
@pytest.mark.parametrize(
    "options", [{}, {"skip_host_code": True}, pytest.param({"link_time_optimization": True}, marks=needs_link)]
)
def test_plain_kernels_share_in_any_order(order, options):
    source = program(
        """__device__ int next() { static int n; return ++n; }
        __global__ void a(int *p) { *p = next(); }
        static __global__ void b(int *p) { *p = next(); }
        extern "C" __global__ void c(int *p) { *p = next(); }
        template <int N> __global__ void t(int *p) { *p = N; }""",
        **options,
    )
    kernels = {name: Kernel(source, name) for name in order.split()}
    assert len({module_of(kernels[name]) for name in "abc"}) == 1


def test_threads_share():
    plain = "".join(f"__global__ void k{number}() {{ ++v; }}" for number in range(4))
    source = program(f"__device__ int v; template <int> __global__ void t() {{}} {plain}")
    names = ["t<1>", "k0", "k1", "t<2>", "k2", "k3"]
    with concurrent.futures.ThreadPoolExecutor(len(names)) as pool:
        kernels = dict(zip(names, pool.map(lambda name: Kernel(source, name), names), strict=True))
    assert len({module_of(kernels[f"k{number}"]) for number in range(4)}) == 1


@pytest.mark.parametrize("cache", [False, "cache"])
def test_a_kernel_that_is_made_after_an_edit_has_the_new_code(cache):
    source = program(
        '#include "v.h"\n__device__ int n; __global__ void a() { n += V; } __global__ void b() { n -= V; }',
        include_path=".",
    )
    modules = []
    for value in (1, 2, 1):
        pathlib.Path("v.h").write_text(f"#define V {value}\n")
        a, b = (Kernel(source, name, cache=cache) for name in "ab")
        assert code_of(a) == code_of(b) == source.compile("cubin").code
        modules.append(module_of(b))
    assert modules[0] is modules[2]


def test_with_no_list_of_headers_only_equal_code_is_shared(mocker):
    mocker.patch.object(nvrtc_tracing, "listing_works", return_value=False)
    source = program('#include "v.h"\n__global__ void a(int *p) { *p = V; }', include_path=".")
    for value in (1, 2):
        pathlib.Path("v.h").write_text(f"#define V {value}\n")
        assert code_of(Kernel(source, "a")) == source.compile("cubin").code


REFUSED = {
    "plain": ("__device__ int v;", "atomicAdd(&v, 1)", "*p = v", "v"),
    "only written from the host": ("__device__ int v;", "*p = v", "*p = v", "v"),
    "a reserved name": ("__device__ int __v = 1;", "++__v", "*p = __v", "__v"),
    "a library's namespace": ("namespace cub { __device__ int v; }", "++cub::v", "*p = cub::v", "cub::v"),
    "one byte": ("__device__ bool v;", "*p = v", "v = true", "v"),
    "initialised": ("__device__ int v[4] = {1};", "v[*p] = 2", "*p = v[*p]", "v"),
    "managed": ("__managed__ int v = 3;", "++v", "*p = v", "v"),
    "anonymous": ("namespace n1 { namespace { __device__ int v; } }", "++n1::v", "*p = n1::v", "n1::v"),
    "static": ("__device__ int f() { static int n = 5; return ++n; }", "*p = f()", "*p = f()", r"f\(\)::n"),
    "callee": ("__device__ int v = 1; __device__ __noinline__ void f(int *q) { ++*q; }", "f(&v)", "*p = v", "v"),
    "pointer": ("__device__ int v = 1; __device__ int *to = &v;", "*to = 2", "*p = v", "v"),
    "constant pointer": ("__device__ int v = 1; __constant__ int *to = &v;", "*to = 2", "*p = v", "v"),
}
ACCEPTED = {
    "unused": ("__device__ int v;", "*p = 1", "*p = 2"),
    "used by one": ("__device__ int v;", "++v", "*p = 2"),
    "a variable each": ("__device__ int v, w;", "++v", "++w"),
    "a static each": ("", "static int n; *p = ++n", "static int n; *p = ++n"),
    "constant memory": ("__constant__ int v[4];", "*p = v[*p]", "*p = v[*p]"),
    "int const": ("int const v = 3; __device__ int f(const volatile int &x) { return x; }", "*p = f(v)", "*p = f(v)"),
    "const table": ("__device__ const int v[4] = {1, 5};", "*p = v[*p]", "p[v[*p]] = 1"),
    "const zeros": ("__device__ const int v[4] = {};", "*p = v[*p]", "*p = v[*p]"),
    "table that is only read": ("__device__ int v[4] = {1, 5};", "*p = v[*p]", "*p = v[*p]"),
    "table in a callee": (
        "__device__ int v[2] = {1}; __device__ __noinline__ void f(int *to, int *from) { *to = from[*to]; }",
        "f(p, v)",
        "f(p, v)",
    ),
    "texts": (
        '__device__ const char v[] = "v"; __device__ void f(int i) { printf("%s", v); assert(i); }',
        "f(*p)",
        "f(*p)",
    ),
    "the compiler's tables": ("", "*p = sin(double(*p))", "*p = 9 * sin(double(*p))"),
    "empty struct": ("struct Tag {}; __device__ const Tag v{};", "*p = (long long)&v", "*p = (long long)&v"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_different_kernels_that_would_split_a_variable_are_refused(case):
    *texts, shown = REFUSED[case]
    source = templates(*texts)
    first = Kernel(source, "a<1>")
    for _ in range(2):
        with pytest.raises(InputError, match=APART % shown):
            Kernel(source, "b<1>")
    assert module_of(Kernel(source, "a< 1 >")) is module_of(first)


@pytest.mark.parametrize("case", ACCEPTED)
def test_constants_and_variables_that_are_not_in_common_do_not_count(case):
    source = templates(*ACCEPTED[case])
    with warnings.catch_warnings(action="error"):
        assert len({module_of(Kernel(source, name)) for name in ("a<1>", "b<1>")}) == 2


@needs_link
@pytest.mark.parametrize(
    "options",
    [{"debug": True}, {"relocatable_device_code": True}, {"link_time_optimization": True}, {"arch": "compute_80"}],
    ids=str,
)
def test_the_rule_holds_for_every_kind_of_build(options):
    source = templates(*REFUSED["callee"][:3], **options)
    Kernel(source, "a<1>")
    with pytest.raises(InputError, match=APART % "v"):
        Kernel(source, "b<1>")
    source = templates(*ACCEPTED["table in a callee"], **options)
    assert module_of(Kernel(source, "a<1>")) is not module_of(Kernel(source, "b<1>"))


@needs_cub
@on_one_toolchain
def test_the_constants_of_libraries_do_not_count():
    body = "__shared__ Sum::TempStorage t; *p = Sum(t).Sum(*p) + cuda::std::numeric_limits<int>::max()"
    source = templates("#include <cub/warp/warp_reduce.cuh>\nusing Sum = cub::WarpReduce<int>;", body, body)
    assert module_of(Kernel(source, "a<1>")) is not module_of(Kernel(source, "b<1>"))


def test_every_earlier_kernel_counts():
    source = templates("__device__ int v; __global__ void first() {}", "if (N == 1) ++v", "*p = v")
    for name in ("first", "a<2>", "a<1>"):
        Kernel(source, name)
    with pytest.raises(InputError, match=APART % "v"):
        Kernel(source, "b<1>")


def test_the_remedies_work():
    instances = "; } template __global__ void a<1>(int *); template __global__ void b<1>(int *); namespace {"
    source = templates("__device__ int v;", "++v", f"*p = v{instances}")
    assert module_of(Kernel(source, "a<1>")) is module_of(Kernel(source, "b<1>"))
    code = templates("__device__ int v;", "++v", "*p = v").compile("cubin", ["a<1>", "b<1>"])
    assert module_of(Kernel(code, "a<1>")) is module_of(Kernel(code, "b<1>"))


@pytest.mark.parametrize("before", [[], ["other"], ["idle<1>"]], ids=str)
def test_a_plain_kernel_joins_an_instance_that_was_made_first(before):
    declarations = """__device__ int v; __global__ void plain() { ++v; }
        __global__ void other() {} template <int> __global__ void idle() {}"""
    source = templates(declarations, "*p = v", "*p = v")
    for name in [*before, "plain"]:
        Kernel(source, name)
    with pytest.raises(InputError, match="make the Kernel for a<1> first"):
        Kernel(source, "a<1>")
    source = templates(declarations, "*p = v", "*p = v")
    *_, instance, plain, again = (Kernel(source, name) for name in [*before, "a<1>", "plain", "plain"])
    assert module_of(instance) is module_of(plain) is module_of(again)


def test_kernels_of_an_object_code_of_cuda_core_share_while_it_lives():
    ours = program("__device__ int v; __global__ void a() { ++v; } __global__ void b() { --v; }").compile("cubin")
    theirs, other = ours.to_cuda_core(), ours.to_cuda_core()
    assert module_of(Kernel(theirs, "a")) is module_of(Kernel(theirs, "b")) is not module_of(Kernel(other, "b"))
    key = id(theirs)
    del theirs
    assert key not in object_code._wrappers


@pytest.mark.parametrize("mark", [lambda view: view, strided], ids=["plain", "strided"])
@pytest.mark.parametrize("stride", [0, 8, -4])
def test_a_value_that_is_not_contiguous_is_refused(mark, stride):
    kernel = Kernel(program("__constant__ float table[8];" + KERNEL), "store")
    interface = {"data": (1 << 46, False), "typestr": "<f4", "shape": (8,), "strides": (stride,)}
    with pytest.raises(InputError, match=r"^The value for 'table' is not C-contiguous. Pass a contiguous copy\.$"):
        kernel.write("table", mark(types.SimpleNamespace(__cuda_array_interface__=interface)))


def test_instances_of_one_template_get_a_warning_only_if_they_store_to_the_variable():
    source = templates("__device__ int v, w;", "*p = w", "atomicAdd(&v, N)")
    with warnings.catch_warnings(action="error"):
        for name in ("a<1>", "a<2>", "b<1>", "b<1>"):
            Kernel(source, name)
    with pytest.warns(RuntimeWarning, match="b<1> and b<2> are built apart, so each gets its own copy of 'v'"):
        Kernel(source, "b<2>")


def test_variables_that_are_not_in_common_cost_no_compile(mocker):
    compiles = mocker.spy(nvrtc, "compile_job")
    source = templates("constexpr int tile = 4; __device__ int v, w;", "v += tile", "w += tile")
    Kernel(source, "a<1>"), Kernel(source, "b<1>")
    assert compiles.call_count == 2


@on_one_toolchain
@pytest.mark.posix
def test_a_bundle_gives_the_same_answers_with_no_compiler():
    script = """
        for declaration in ("int v[2] = {1}", "int v[2]"):
            head = "template <int> __global__ void"
            text = f"__device__ {declaration}; {head} a(int *p) {{ *p = v[*p]; }} {head} b(int *p) {{ *p = v[*p]; }}"
            shared = program(text)
            try:
                print(len([Kernel(%s, name) for name in ("a<1>", "b<1>")]))
            except InputError as error:
                print("refused" if "own copy" in str(error) else error)
    """
    # Kernels of separate Programs ask for no PTX, so this bundle has only the cubins.
    recording = f"with record_bundle('bundle'):\n{textwrap.indent(textwrap.dedent(script % 'program(text)'), ' ')}"
    python(recording)
    assert without_compiler(script % "shared", CUDALINK_BUNDLE="bundle") == "2\nrefused"


@needs(NVRTC >= (13, 0), "the cubins of CUDA 13")
class TestOnTwoPretendedGpus:
    """The stand-in driver copies nothing, so the calls that would copy are printed."""

    PRELUDE = """
        import types
        from cudalink.toolchain import driver
        real_call = driver.call
        def call(function, *arguments):
            device = lambda: int(real_call("cuCtxGetDevice"))
            if function.startswith("cuMemcpyHtoD"):
                print("set", arguments[1][0], "on", device(), flush=True)
            elif function == "cuMemcpyDtoH":
                print("fetch on", device(), "after waiting on", sorted(waited), flush=True)
            elif function == "cuCtxSynchronize":
                waited.add(device())
            elif function in ("cuThreadExchangeStreamCaptureMode", "cuStreamCreate", "cuStreamSynchronize"):
                return arguments[0]
            else:
                return real_call(function, *arguments)
        driver.call, waited = call, set()
        enter = lambda device: real_call("cuCtxPushCurrent", device + 1)
        source = Program(sys.argv[1], "c++")
        def launch(kernel):
            try:
                kernel(None, grid=1, block=1)
            except InputError as error:
                print(str(error).split(". ")[0], flush=True)
    """
    READERS = "template <int N> __global__ void k(int *p) { *p = v + N; }"

    def run(self, two_gpus, source, script):
        lines = python(textwrap.dedent(self.PRELUDE) + textwrap.dedent(script), source, **two_gpus(13, 0))
        return [line.removesuffix(" in stream 0") for line in lines.splitlines()]

    def test_a_write_reaches_the_copies_on_its_own_gpu(self, two_gpus):
        script = """
            first, second, later = (Kernel(source, f"k<{n}>") for n in (1, 2, 3))
            launch(second)
            first.write("v", bytes([7, 0, 0, 0]))
            launch(later), launch(later)
            enter(1)
            launch(first)
        """
        assert self.run(two_gpus, f"__constant__ int v; {self.READERS}", script) == [
            "sm_80 on GPU 0",
            *["set 7 on 0"] * 3,
            *["sm_80 on GPU 0"] * 2,
            "sm_90 on GPU 1",
        ]

    def test_a_kernel_that_does_not_use_a_variable_reads_the_copy_that_is_in_use(self, two_gpus):
        script = """
            idle, first, second = (Kernel(source, name) for name in ("idle", "k<1>", "k<2>"))
            for kernel, name in ((idle, "idle"), (first, "first"), (second, "second")):
                kernel._builds.first.module.address_of = lambda variable, name=name: print(name) or 0
            idle.read("v")
            launch(idle), launch(first), launch(second)
            idle.read("v"), second.read("v")
        """
        lines = self.run(two_gpus, f"__device__ int v; __global__ void idle(int *) {{}} {self.READERS}", script)
        assert [line for line in lines if " " not in line] == ["idle", "first", "second"]

    @pytest.mark.parametrize(
        ("steps", "owner", "is_set_again"),
        [
            ("use(PRIMARY), use(GREEN), write(PRIMARY)", None, False),
            ("write(GREEN), use(PRIMARY)", None, False),
            ("write(GREEN)", "PRIMARY", False),
            # This is a context that has a copy of its own, whose address is then used again.
            ("write(GREEN)", "GREEN", True),
        ],
    )
    def test_a_copy_stays_set_while_any_of_its_contexts_lives(self, two_gpus, steps, owner, is_set_again):
        script = f"""
            from cudalink.kernel import contexts
            PRIMARY, GREEN = 1, 5
            contexts.current_device, contexts.owner_at = lambda: 0, lambda address: {owner}
            kernel = Kernel(program(sys.argv[1]), "k<1>")
            def use(context):
                with contexts.pushed(context):
                    kernel.read("v")
            def write(context):
                with contexts.pushed(context):
                    kernel.write("v", bytes(4))
            {steps}
            contexts.id_of = lambda context: None if context == GREEN else context
            print("destroyed")
            use(PRIMARY)
        """
        lines = self.run(two_gpus, f"__device__ int v; {self.READERS}", script)
        assert ("set 0 on 0" in lines[lines.index("destroyed") :]) == is_set_again

    def test_a_write_converts_its_value_once(self, two_gpus):
        script = """
            from cudalink.kernel import variables
            convert = variables.host_bytes
            variables.host_bytes = lambda value: print("converted", flush=True) or convert(value)
            Kernel(program("__device__ int v; __global__ void k() { v++; }"), "k").write("v", bytes(4))
        """
        assert self.run(two_gpus, f"__constant__ int v; {self.READERS}", script).count("converted") == 1

    def test_a_write_waits_for_a_source_on_another_gpu(self, two_gpus):
        script = """
            interface = {"data": (1 << 44, False), "shape": (1,), "typestr": "<i4"}
            Kernel(source, "k<1>").write("v", types.SimpleNamespace(__cuda_array_interface__=interface))
        """
        fetch, copy = self.run(two_gpus, f"__constant__ int v; {self.READERS}", script)
        assert (fetch.startswith("fetch on 1 "), fetch.endswith("1]"), copy) == (True, True, "set 0 on 0")

    def test_a_managed_variable_is_not_split_between_two_builds(self, two_gpus):
        script = """
            user, other = Kernel(source, "k<1>"), Kernel(source, "other")
            launch(user)
            enter(1)
            launch(other), launch(user)
        """
        assert self.run(two_gpus, f"__managed__ int v; __global__ void other(int *) {{}} {self.READERS}", script) == [
            "sm_80 on GPU 0",
            "sm_90 on GPU 1",
            "The __managed__ variable 'v' is in use on GPU 0",
        ]

    def test_kernels_that_share_their_first_build_share_the_second(self, two_gpus):
        script = """
            kernels = [Kernel(source, name) for name in ("k<1>", "plain")]
            enter(1)
            print(len({kernel._builds.load_in_current_context(1)[0].module for kernel in reversed(kernels)}))
        """
        source = f"__device__ int v; __global__ void plain(int *) {{ ++v; }} {self.READERS}"
        assert self.run(two_gpus, source, script) == ["1"]

    def test_a_variable_that_only_the_second_builds_would_split(self, two_gpus):
        script = """
            kernels = [Kernel(source, name) for name in ("add<1>", "k<1>")]
            enter(1)
            launch(kernels[0]), launch(kernels[1])
        """
        add = "template <int> __global__ void add(int *) { if (__CUDA_ARCH__ == 900) ++v; }"
        launched, refusal = self.run(two_gpus, f"__device__ int v; {add} {self.READERS}", script)
        assert (launched, refusal[:32]) == ("sm_90 on GPU 1", "add<1> and k<1> are built apart,")


@contextlib.contextmanager
def second_context():
    parameters = [None] if driver.bindings().CUDA_VERSION >= 13000 else []
    context = driver.call("cuCtxCreate", *parameters, 0, 0)
    try:
        yield context
    finally:
        driver.call("cuCtxDestroy", context)


@contextlib.contextmanager
def green_context():
    """Give a green context of GPU 0, as a context's handle, and destroy it afterwards."""
    api = driver.bindings()
    resource = driver.call("cuDeviceGetDevResource", 0, api.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    status, parts, _, _ = api.cuDevSmResourceSplitByCount(1, resource, 0, 8)
    assert not status
    description = driver.call("cuDevResourceGenerateDesc", parts[:1], 1)
    green = driver.call("cuGreenCtxCreate", description, 0, api.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    try:
        yield driver.call("cuCtxFromGreenCtx", green)
    finally:
        driver.call("cuGreenCtxDestroy", green)


@pytest.mark.gpu
class TestOnAGpu:
    SOURCE = """namespace { __constant__ int gain; }
    __managed__ int bias = 0;
    __device__ int calls;
    template <int N> __device__ int out;
    template <int N> __global__ void k() { out<N> = N * gain; }
    __global__ void count() { ++calls; ++bias; }"""

    @pytest.fixture
    def source(self):
        return program(self.SOURCE, arch=None)

    def number(self, kernel, name):
        return int(numpy.frombuffer(kernel.read(name), numpy.int32)[0])

    def result_of(self, kernel):
        kernel(grid=1, block=1)
        return self.number(kernel, "out")

    def test_a_write_sets_the_copies_of_earlier_and_later_instances(self, source):
        first, second = Kernel(source, "k<1>"), Kernel(source, "k<2>")
        assert self.result_of(second) == self.result_of(second) == 0
        first.write("gain", numpy.int32(5))
        later = Kernel(source, "k<3>")
        assert [self.result_of(kernel) for kernel in (first, second, later)] == [5, 10, 15]
        later.write("gain", numpy.int32(1))
        assert [self.result_of(kernel) for kernel in (first, second, later)] == [1, 2, 3]

    def test_any_kernel_reads_what_an_instance_has_stored(self):
        source = program("__device__ int v; template <int N> __global__ void k() { v = N; } " + KERNEL, arch=None)
        plain, instance = Kernel(source, "store"), Kernel(source, "k<4>")
        instance(grid=1, block=1)
        assert self.number(plain, "v") == 4

    def test_a_write_reaches_every_context_of_the_gpu(self, source):
        kernel = Kernel(source, "k<1>")
        kernel.write("gain", numpy.int32(1))
        for value in (2, 4, 6):
            with second_context() as context:
                assert self.result_of(kernel) == value - 1
                kernel.write("gain", numpy.int32(value))
                driver.call("cuCtxPopCurrent")
                assert self.result_of(kernel) == value
                kernel.write("gain", numpy.int32(value + 1))
                driver.call("cuCtxPushCurrent", context)
                assert self.result_of(kernel) == value + 1

    def test_what_a_kernel_has_stored_is_not_overwritten_by_an_old_write(self, source):
        count = Kernel(source, "count")
        with second_context():
            count.write("calls", numpy.int32(10))
            count.write("bias", numpy.int32(20))
            count(grid=1, block=1)
            Kernel(source, "count")(grid=1, block=1)
            assert self.number(count, "calls") == 12
        assert (self.number(count, "calls"), self.number(count, "bias")) == (10, 22)

    @needs(NVRTC >= (12, 8), "green contexts")
    @pytest.mark.parametrize("primary_comes", ["first", "second", "after the destruction"])
    def test_destroying_a_green_context_does_not_bring_an_old_write_back(self, source, primary_comes):
        count = Kernel(source, "count")
        contexts.start_driver()
        with contexts.pushed(contexts.primary_context(0)):
            if primary_comes == "first":
                assert self.number(count, "calls") == 0
            with green_context() as green:
                with contexts.pushed(green):
                    count.write("calls", numpy.int32(10))
                    count(grid=1, block=1)
                    assert self.number(count, "calls") == 11
                if primary_comes == "second":
                    assert self.number(count, "calls") == 11
            assert self.number(count, "calls") == 11

    @needs(installed("torch"), "PyTorch")
    def test_a_later_copy_gets_its_value_during_a_capture(self, source):
        import torch

        Kernel(source, "k<1>").write("gain", numpy.int32(7))
        later, graph = Kernel(source, "k<2>"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            later(grid=1, block=1, stream=torch.cuda.current_stream())
        assert self.number(later, "out") == 0
        graph.replay()
        assert self.number(later, "out") == 14

    @needs(installed("torch"), "PyTorch")
    def test_a_write_waits_for_a_source_that_another_context_fills(self, source):
        import torch

        kernel, value = Kernel(source, "k<1>"), torch.zeros(1, dtype=torch.int32, device="cuda").add_(0)
        with second_context() as context:
            assert self.result_of(kernel) == 0
            driver.call("cuCtxPopCurrent")
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(500_000_000)
                value.add_(9)
            driver.call("cuCtxPushCurrent", context)
            kernel.write("gain", value)
            assert self.result_of(kernel) == 9
