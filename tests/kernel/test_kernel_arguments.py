"""Every check of a call, and the bytes that it gives. None of this needs a GPU."""

import ctypes
import enum
import functools
import math
import struct
import types
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import HAS_GPU, NVRTC, build, needs, needs_no_driver, program, python

from cudalink import InputError, Kernel, ObjectCode, ToolchainError, strided
from cudalink.kernel import contexts, numerics
from cudalink.kernel.errors import UnusableValue

ADDRESS = 1 << 40
HEADERS = {
    "__half": "cuda_fp16.h", "__nv_bfloat16": "cuda_bf16.h", "__nv_fp8": "cuda_fp8.h", "CUtensorMap": "cuda.h",
    "cuda::std::complex": "cuda/std/complex",
}  # fmt: skip
TYPES = "struct Pair { char tag; double value; }; struct Box { void *p; }; enum class Mode : unsigned char { On = 1 };"


@functools.cache
def taking(declared):
    includes = "".join(f"#include <{header}>\n" for name, header in HEADERS.items() if name in declared)
    source = f"{includes}{TYPES} template <class T> using Is = T; __global__ void k(Is<{declared}> x) {{}}"
    return Kernel(program(source, device_int128=True), "k")


def passed(declared, value):
    """The bytes that the driver would get."""
    kernel = taking(declared) if isinstance(declared, str) else declared
    return bytes(kernel._signature.bind([value], None).data)


def refusal(declared, value):
    kernel = taking(declared) if isinstance(declared, str) else declared
    with pytest.raises(InputError) as caught:
        kernel(value, grid=1, block=1)
    return str(caught.value)


def array(typestr="<f4", shape=(8,), address=ADDRESS, read_only=False, **more):
    interface = {"version": 3, "data": (address, read_only), "typestr": typestr, "shape": shape, **more}
    return types.SimpleNamespace(__cuda_array_interface__=interface)


def as_address(address):
    return address.to_bytes(8, "little")


INTEGERS = {
    "char": "i1", "unsigned char": "u1", "short": "i2", "unsigned short": "u2", "int": "i4", "unsigned": "u4",
    "long long": "i8", "size_t": "u8", "char16_t": "u2", "Mode": "u1",
}  # fmt: skip


@pytest.mark.parametrize(("declared", "dtype"), INTEGERS.items())
def test_integers_equal_numpys_up_to_their_ends(declared, dtype):
    ends = numpy.iinfo(dtype)
    for value in (ends.min, 0, 1, ends.max):
        assert passed(declared, value) == numpy.array(value, dtype).tobytes()
    for value in (ends.min - 1, ends.max + 1):
        assert f"is {value}, and must be from {ends.min} to {ends.max}" in refusal(declared, value)


def test_the_narrowest_and_the_widest_integers():
    assert [passed("bool", value) for value in (True, 0, numpy.True_)] == [b"\1", b"\0", b"\1"]
    assert "from 0 to 1" in refusal("bool", 2)
    assert passed("__int128", -2) == b"\xfe" + b"\xff" * 15
    assert "a number of 100001 bits" in refusal("int", 1 << 100_000)


FLOATS = {"double": numpy.float64, "float": numpy.float32, "__half": numpy.float16}


@pytest.mark.parametrize(("declared", "dtype"), FLOATS.items())
@given(value=st.floats(allow_nan=False) | st.floats(-70_000, 70_000))
def test_floats_equal_numpys(declared, dtype, value):
    with numpy.errstate(over="ignore"):
        expected = dtype(value)
    if math.isfinite(value) and numpy.isinf(expected):
        assert "too large" in refusal(declared, value)
    else:
        assert passed(declared, value) == expected.tobytes()


@given(bits=st.integers(0, 0xFFFF), rest=st.sampled_from([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]))
@example(bits=0x7F7F, rest=0x8000)
@example(bits=0x7F80, rest=0)
@example(bits=0x8000, rest=1)
def test_bfloat16_equals_that_of_ml_dtypes(bits, rest):
    (value,) = struct.unpack("<f", struct.pack("<HH", rest, bits))
    with numpy.errstate(all="ignore"):
        expected = numpy.float32(value).astype(ml_dtypes.bfloat16)
    if math.isnan(value):
        assert numpy.isnan(numpy.frombuffer(passed("__nv_bfloat16", value), ml_dtypes.bfloat16).astype("f4")).all()
    elif math.isfinite(value) and math.isinf(expected):
        assert "too large" in refusal("__nv_bfloat16", value)
    else:
        assert passed("__nv_bfloat16", value) == expected.tobytes()


@pytest.mark.parametrize("element", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_every_half_rounds_to_the_8_bit_float_that_ml_dtypes_gives(element):
    halves = numpy.arange(1 << 16, dtype="u2").view("f2")[::4].astype("f4")
    with numpy.errstate(all="ignore"):
        rounded = halves.astype(getattr(ml_dtypes, element))
    encode = numerics.encoder_for(element)
    for value, expected in zip(halves.tolist(), rounded, strict=True):
        if math.isnan(value):
            assert math.isnan(numpy.frombuffer(encode(value), rounded.dtype)[0])
        elif math.isfinite(expected) or value == float(expected):
            assert encode(value) == expected.tobytes(), value
        else:
            with pytest.raises(UnusableValue, match="too large"):
                encode(value)


def test_the_8_bit_float_that_holds_powers_of_two():
    encode = numerics.encoder_for("float8_e8m0fnu")
    for value in (2.0**-126, 0.3, 1, 1.4, 1.5, 3, 2.0**127, math.nan):
        assert encode(value) == ml_dtypes.float8_e8m0fnu(value).tobytes(), value
    for value, message in ((0, "must be positive"), (-1, "must be positive"), (2.0**128, "too large")):
        with pytest.raises(UnusableValue, match=message):
            encode(value)


def test_an_8_bit_float_takes_a_number_or_its_bits():
    one = ml_dtypes.float8_e4m3fn(1).tobytes()
    for value in (1, 1.0, numpy.int32(1), ml_dtypes.float8_e5m2(1), one):
        assert passed("__nv_fp8_e4m3", value) == one
    assert passed("__nv_fp8x2_e4m3", (1, 0)) == one + b"\0"
    for value in (numpy.uint8(56), ctypes.c_uint8(56)):
        assert "may mean a number or its bits" in refusal("__nv_fp8_e4m3", value)


def test_a_pointer_to_8_bit_floats_takes_only_that_type_or_plain_bytes():
    def of(dtype):
        values = array(numpy.dtype(dtype).str)
        values.dtype = numpy.dtype(dtype)
        return values

    for dtype in (ml_dtypes.float8_e4m3fn, "u1", "i1"):
        assert passed("const __nv_fp8_e4m3*", of(dtype)) == as_address(ADDRESS)
    for values in (of(ml_dtypes.float8_e5m2), array("<f1"), of(ml_dtypes.float8_e4m3fnuz), of("f2"), of("V4")):
        assert "must hold float8_e4m3fn or plain bytes" in refusal("const __nv_fp8_e4m3*", values)
    assert "holds float8_e5m2," in refusal("__nv_fp8x4_e4m3*", Capsule(kind=12, bits=8))
    assert passed("__nv_fp8_e5m2*", Capsule(kind=12, bits=8)) == as_address(ADDRESS)


def test_bfloat16_is_rounded_once():
    assert passed("__nv_bfloat16", 1 + 2**-8 + 2**-40) == passed("__nv_bfloat16", 1 + 2**-7)


@pytest.mark.parametrize(
    "eight",
    [8, 8.0, numpy.int8(8), numpy.float64(8), ctypes.c_long(8), ctypes.c_float(8), Fraction(8), Decimal(8)]
    + [numpy.array(8), ml_dtypes.bfloat16(8), enum.IntEnum("Level", {"HIGH": 8}).HIGH],
    ids=repr,
)
def test_every_kind_of_number_becomes_the_declared_type(eight):
    assert (passed("int", eight), passed("float", eight)) == (struct.pack("<i", 8), struct.pack("<f", 8))


@pytest.mark.parametrize(
    ("declared", "value", "message"),
    [
        ("int", 8.5, "is 8.5, and must be a whole number"),
        ("int", math.nan, "must be a whole number"),
        ("long long", Fraction(2**60 * 2 + 1, 2), "must be a whole number"),
        ("double", 10**400, "too large"),
        ("float", "2", "is of type str, and must be a number"),
        ("float", None, "is of type NoneType"),
        ("float", numpy.complex64(1j), "must be a real number"),
        ("float", array(), "is an array"),
        ("float", numpy.ones(1), "is an array"),
        ("float4", (1, 2, 3), "has 3 components, and must have 4"),
        ("int2", (1, 1 << 31), "has a component that is 2147483648"),
        ("float2", (1, 1e300), "has a component that is 1e+300"),
        ("int2", (1, 2.5), "has a component that is 2.5"),
        ("int2", numpy.float64(2), "Pass a tuple of its 2 components"),
        ("float2", 2.0, "Pass a tuple"),
        ("float4", numpy.complex128(1j), "Pass a tuple"),
        ("float1", ctypes.c_int(2), "Pass a tuple"),
        ("float4", numpy.ones(2), "has 2 components"),
        ("float2", bytes(4), "has 4 bytes"),
        ("float2", numpy.zeros(1, "i4,i4"), "has another layout"),
        ("double", Decimal("1e400"), "too large"),
        ("double", Decimal("sNaN"), "cannot be read"),
        ("Pair", numpy.float32, "cannot be read"),
        ("Pair", bytes(9), "has 9 bytes, and must have 16"),
        ("Pair", numpy.zeros(1, "i1,f8")[0], "has 9 bytes, and must have 16"),
        ("Pair", (1, 2.0), "a ctypes structure"),
        ("Pair", numpy.array([None, None]), "a ctypes structure"),
        ("Box", array(), "a ctypes structure"),
        ("float*", numpy.zeros(8, "f4"), "in the host's memory"),
        ("float*", [1.0], "is of type list, and must be an array on a GPU"),
        ("float*", 2.0, "is of type float"),
        ("float*", True, "is of type bool"),
        ("float*", -1, "must be from 0 to"),
        ("float*", 1000, "is 1000, which is too small to be an address"),
        ("void*", numpy.int64((1 << 32) - 1), "too small to be an address"),
        ("Pair*", array("|V16", address=ADDRESS + 4), "multiple of 8"),
        ("float2", {"x": 1, "y": 2}, "Pass a tuple"),
        ("float*", strided([1.0]), "is of type list"),
        ("float*", strided(array("<f8", strides=(16,))), "holds float64"),
        ("float*", strided(array(strides=(8,), read_only=True)), "is read-only"),
        ("float*", array(strides=(8,)), "pass cudalink.strided(view)"),
        ("CUtensorMap", {}, "must be cuda-bindings' CUtensorMap"),
        ("float*", array(read_only=True), "is read-only"),
        ("void*", array(read_only=True), "is read-only"),
        ("const float**", array("<u8", read_only=True), "is read-only"),
        ("float*", array(mask=array("|b1")), "has a mask"),
        ("float*", array(shape=None), "cannot be read"),
        ("float4*", array(address=ADDRESS + 8), "multiple of 16"),
        ("double*", array("<f8", address=ADDRESS + 4), "multiple of 8"),
    ],
    ids=str,
)
def test_what_is_refused(declared, value, message):
    assert message in refusal(declared, value)


def test_vectors_and_structs():
    class Pair(ctypes.Structure):
        _fields_ = (("tag", ctypes.c_char), ("value", ctypes.c_double))

    record = numpy.zeros(1, numpy.dtype("i1,f8", align=True))
    record[0] = (65, 2)
    for value in (Pair(b"A", 2), record, record[0], struct.pack("bd", 65, 2)):
        assert struct.unpack("bd", passed("Pair", value)) == (65, 2)
    for value in ((1, 2), [1.0, 2.0], 1 + 2j, numpy.int32([1, 2]), (ctypes.c_int * 2)(1, 2), struct.pack("ff", 1, 2)):
        assert passed("float2", value) == passed("cuda::std::complex<float>", value) == struct.pack("ff", 1, 2)
    assert passed("__half2", (1, 2)) == numpy.float16([1, 2]).tobytes()
    assert passed("cuda::std::complex<float>", 2) == struct.pack("ff", 2, 0)
    assert passed("dim3", (1, 2, 3)) == struct.pack("III", 1, 2, 3)
    assert passed("int1", [3]) == struct.pack("i", 3)


EVERY = {
    "|b1",
    "|i1",
    "|u1",
    "<i2",
    "<i4",
    "<u4",
    "<i8",
    "<u8",
    "<f2",
    "<V2",
    "<f4",
    ">f4",
    "<f8",
    "<c8",
    "<c16",
    "|V12",
    "|V16",
}
TAKES = {
    "float*": {"<f4"}, "const volatile double*": {"<f8"}, "int*": {"<i4"}, "unsigned*": {"<u4"}, "bool*": {"|b1"},
    "long long*": {"<i8"}, "size_t*": {"<u8"}, "__half*": {"<f2"}, "const __nv_bfloat16*": {"<V2"}, "float4*": {"<f4"},
    "__half2*": {"<f2"}, "uchar4*": {"|u1"}, "float2*": {"<f4", "<c8"}, "cuda::std::complex<double>*": {"<f8", "<c16"},
    "float (*)[2][3]": {"<f4"}, "const short&": {"<i2"}, "float**": {"<i8", "<u8"}, "void*": EVERY, "char*": EVERY,
    "const unsigned char*": EVERY, "void (*)(int)": EVERY, "void (**)(int)": EVERY,
    "signed char*": {"|b1", "|i1", "|u1"}, "Pair*": EVERY - {"|V12"},
}  # fmt: skip


@pytest.mark.parametrize(("declared", "taken"), TAKES.items(), ids=TAKES)
def test_the_elements_that_a_pointer_takes(declared, taken):
    for typestr in taken:
        assert passed(declared, array(typestr)) == as_address(ADDRESS)
    for typestr in EVERY - taken:
        assert "and must hold" in refusal(declared, array(typestr))


def test_addresses_and_read_only_arrays():
    from cuda.bindings.driver import CUdeviceptr

    for value in (ADDRESS + 3, numpy.uint64(ADDRESS + 3), ctypes.c_void_p(ADDRESS + 3), CUdeviceptr(ADDRESS + 3)):
        assert passed("float4*", value) == as_address(ADDRESS + 3)
    assert passed("float*", None) == passed("float*", ctypes.c_void_p()) == as_address(0)
    assert passed("const float*", array(read_only=True)) == as_address(ADDRESS)
    assert passed("float3*", array(address=ADDRESS + 4)) == as_address(ADDRESS + 4)
    assert passed("float*", ctypes.c_void_p(8)) == passed("void (*)(int)", 8) == as_address(8)


def test_a_strided_view_gives_the_address_of_its_first_element():
    values = numpy.zeros((4, 4), "f4")[::-1, 1]
    assert passed("float*", strided(OnGpu(values))) == as_address(values.ctypes.data)
    assert passed("float*", strided(array(strides=(0,)))) == as_address(ADDRESS)
    assert passed("float*", strided(None)) == as_address(0)


def test_handles_and_tensor_maps_of_cuda_bindings():
    from cuda.bindings import driver, runtime

    classes = (driver.CUtexObject, driver.CUsurfObject, driver.CUgraphConditionalHandle, runtime.cudaTextureObject_t)
    for handle in (*(cls(5) for cls in classes), type("TextureObject", (), {"ptr": 5})()):
        assert passed("unsigned long long", handle) == passed(foreign("long"), handle) == as_address(5)
        assert "must be a number" in refusal("int", handle)
        assert "must be an array on a GPU" in refusal("float*", handle)
    assert passed("struct CUgraphExec_st*", driver.CUgraphExec(5)) == as_address(5)
    tensor_map = driver.CUtensorMap()
    ctypes.memmove(tensor_map.getPtr(), bytes(range(128)), 128)
    assert passed("CUtensorMap", tensor_map) == bytes(range(128))


def test_a_broadcast_numba_array_is_not_contiguous():
    devicearray = pytest.importorskip("numba.cuda.cudadrv.devicearray")
    memory = types.SimpleNamespace(device_ctypes_pointer=ctypes.c_void_p(ADDRESS))
    whole, broadcast = (devicearray.DeviceNDArray((4, 8), (row, 4), "f4", gpu_data=memory) for row in (32, 0))
    assert passed("float*", whole) == passed("float*", strided(broadcast)) == as_address(ADDRESS)
    assert "not C-contiguous" in refusal("float*", broadcast)


def test_a_buffer_that_no_gpu_can_reach():
    from cuda.core import Buffer, Device, MemoryResource

    if HAS_GPU:
        # With a GPU, cuda.core makes a Buffer only in a thread that has a context.
        Device().set_current()

    class HostMemory(MemoryResource):
        is_device_accessible, is_host_accessible, device_id = False, True, -1

        def deallocate(self, *arguments, **keywords):
            pass

    assert "host's memory" in refusal("float*", Buffer.from_handle(ADDRESS, 16, HostMemory()))


class OnGpu:
    """NumPy's export through DLPack, which is said to be on a GPU."""

    def __init__(self, values, device=(2, 0), copy=None):
        self.values, self.copy, self.streams = values, copy, []
        self.__dlpack_device__ = lambda: device

    def __dlpack__(self, *, stream, max_version=None):
        self.streams.append(stream)
        return self.values.__dlpack__(max_version=max_version, copy=self.copy)


class OnGpuBeforeVersion1(OnGpu):
    def __dlpack__(self, *, stream):
        return self.values.__dlpack__()


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    values = numpy.zeros(shape, "f4").transpose(draw(st.permutations(range(len(shape)))))
    return values[(*(draw(st.slices(length)) for length in values.shape), ...)]


@given(views())
def test_contiguity_is_numpys(view):
    for value in (
        array(shape=view.shape, strides=view.strides, address=view.ctypes.data),
        OnGpu(view),
        OnGpuBeforeVersion1(view),
    ):
        if view.flags.c_contiguous:
            assert passed("float*", value) == as_address(view.ctypes.data)
        else:
            assert "not C-contiguous" in refusal("float*", value)


def test_dlpack():
    frozen = numpy.zeros(4, "f4")
    frozen.flags.writeable = False
    assert passed("const float*", OnGpu(frozen, (13, 0))) == as_address(frozen.ctypes.data)
    assert "is read-only" in refusal("float*", OnGpu(frozen))
    assert "cannot be read: BufferError" in refusal("const float*", OnGpuBeforeVersion1(frozen))
    assert "exports a copy" in refusal("const float*", OnGpu(frozen, copy=True))
    assert "host's memory" in refusal("const float*", OnGpu(frozen, (3, 0)))
    for dtype in ("bool", "int16", "uint8", "float64", "complex64"):
        assert f"holds {dtype}," in refusal("float*", OnGpu(numpy.zeros(4, dtype)))


class Capsule:
    """An export through DLPack that no installed package can make. With no `major`, it is older than version 1."""

    def __init__(self, kind, bits, major=None):
        self.length = ctypes.c_int64(8)
        tensor = struct.pack("<QiiiBBHQQQ", ADDRESS, 2, 0, 1, kind, bits, 1, ctypes.addressof(self.length), 0, 0)
        header = b"" if major is None else struct.pack("<II24x", major, 0)
        self.memory = ctypes.create_string_buffer(header + tensor + bytes(16))
        self.name = b"dltensor_versioned" if header else b"dltensor"

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **keywords):
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return new(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(self.memory), self.name, None)


def test_another_major_version_of_dlpack():
    assert passed("float*", Capsule(kind=2, bits=32, major=1)) == as_address(ADDRESS)
    assert "exports version 2.0 of DLPack" in refusal("float*", Capsule(kind=2, bits=32, major=2))


def test_a_jax_array_is_read_only_although_its_export_does_not_say_so():
    values = type("Array", (Capsule,), {"__module__": "jax"})(kind=4, bits=16)
    assert passed("const __nv_bfloat16*", values) == as_address(ADDRESS)
    assert "is read-only" in refusal("__nv_bfloat16*", values)


def test_a_producer_is_given_the_stream():
    values = OnGpu(numpy.zeros(4, "f4"))
    for stream in (None, 0, ADDRESS):
        taking("float*")._signature.bind([values], stream)
    assert values.streams == [1, 1, ADDRESS]


def test_dlpack_orders_an_array_whose_interface_cannot():
    values = OnGpu(numpy.zeros(4, "f4"))
    values.__cuda_array_interface__ = array(read_only=True).__cuda_array_interface__
    assert ("is read-only" in refusal("float*", values), values.streams) == (True, [1])
    values.__cuda_array_interface__["stream"] = None
    assert (passed("const float*", values), values.streams) == (as_address(ADDRESS), [1])


def foreign(declared):
    return Kernel(ObjectCode.from_cubin(build(f'extern "C" __global__ void k({declared} x) {{}}').code), "k")


def test_with_only_sizes_a_number_needs_a_type_of_its_own():
    narrow, wide = foreign("float"), foreign("double")
    for kernel, value in ((narrow, 2.0), (narrow, 2), (narrow, None), (narrow, array()), (wide, 2.0), (wide, 2)):
        assert "must come with a type of its own, such as numpy.float32(2)" in refusal(kernel, value)
    assert "has 8 bytes, and must have 4" in refusal(narrow, numpy.float64(2))
    assert "host's memory" in refusal(wide, numpy.zeros(2, "f4"))
    assert passed(narrow, numpy.float32(2)) == passed(narrow, ctypes.c_float(2)) == struct.pack("f", 2)
    assert passed(wide, numpy.float64(2)) == passed(wide, numpy.array([(2,)], [("d", "f8")])) == struct.pack("d", 2)
    assert passed(wide, array("<i4")) == passed(wide, ADDRESS) == as_address(ADDRESS)
    assert passed(wide, None) == passed(wide, 0) == as_address(0)


AXPY = "template <class T> __global__ void axpy(T a, const T *x, T *y, int count) {}"
SIGNATURE = "\nThe kernel is axpy<float>(float a, const float* x, float* y, int count)."


@pytest.mark.parametrize(
    ("arguments", "start"),
    [
        ((2, array("<f8"), None, 1), "Argument 2 (const float* x) holds float64, and must hold float32."),
        ((2, None), "axpy<float> takes 4 arguments, and got 2. Argument 3 (float* y) is the first that is missing."),
        ((2, None, None, 1, 1), "axpy<float> takes 4 arguments, and got 5.\n"),
        (([2, None, None, 1],), "axpy<float> takes 4 arguments, and got 1. Unpack a list with *."),
        (
            (2, OnGpu(numpy.zeros(1, "f4")), OnGpu(numpy.zeros(1, "f4"), (2, 1)), 1),
            "Argument 2 (const float* x) is on GPU 0, and argument 3 (float* y) is on GPU 1.",
        ),
    ],
)
def test_a_message_names_the_parameter_and_shows_the_signature(arguments, start):
    with pytest.raises(InputError) as caught:
        Kernel(program(AXPY), "axpy<float>")(*arguments, grid=1, block=1)
    assert str(caught.value).startswith(start)
    assert str(caught.value).endswith(SIGNATURE)


HUNGRY = """float v[100]; _Pragma("unroll") for (int j = 0; j < 100; ++j) v[j] = p[j]; __syncthreads();
    _Pragma("unroll") for (int j = 0; j < 100; ++j) p[j] = v[99 - j];"""
SHAPED = f"""__global__ void plain(float *p) {{}}
__global__ void hungry(float *p) {{ {HUNGRY} }}
__global__ void tiled(float *p) {{ __shared__ volatile float t[1000]; t[int(*p)] = 1; }}
__global__ void dynamic(float *p) {{ extern __shared__ float d[]; *p = d[threadIdx.x]; }}
#if __CUDA_ARCH__ >= 900
__global__ void __launch_bounds__(128, 1, 2) bounded(float *p) {{}}
__global__ void __cluster_dims__(2, 2, 1) paired(float *p) {{}}
__global__ void __cluster_dims__() clustered(float *p) {{}}
__global__ void __block_size__((8, 4, 1), (2, 1, 1)) sized(float *p) {{}}
#endif"""


@functools.cache
def shaped(name, arch=90):
    return Kernel(build(SHAPED, arch=arch), name)


@needs(NVRTC >= (13, 0), "__block_size__")
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("plain", {"block": 0}, "block is 0, and must be at least 1"),
        ("plain", {"block": 32.0}, "block is 32.0, and must be counted in ints"),
        ("plain", {"block": (1, 1, 65)}, r"block is \(1, 1, 65\), and can be at most \(1024, 1024, 64\)"),
        ("plain", {"block": (32, 33)}, "block has 1056 threads, and can have at most 1024"),
        ("plain", {"grid": ()}, "grid has 0 dimensions"),
        ("plain", {"grid": (1, 1, 1, 1)}, "grid has 4 dimensions"),
        ("plain", {"grid": -1}, "grid is -1"),
        ("plain", {"grid": 1 << 31}, "grid is 2147483648, and can be at most"),
        ("plain", {"grid": (1, 65536)}, "can be at most"),
        ("plain", {"grid": (4, 0)}, "nothing would run"),
        ("plain", {"shared_memory": -1}, "must be a count of bytes"),
        ("plain", {"grid": 3, "cluster": 2}, "must be a multiple of the cluster"),
        ("plain", {"grid": 32, "cluster": 32}, "can have at most 16"),
        ("plain", {"pdl": "no"}, "pdl is 'no', and must be True or False"),
        ("plain", {"cooperative": numpy.zeros(2)}, "cooperative is array"),
        ("plain", {"stream": "default"}, "stream is of type str"),
        ("plain", {"stream": True}, "stream is of type bool"),
        ("plain", {"stream": types.SimpleNamespace(ptr=ADDRESS)}, "stream is of type SimpleNamespace"),
        ("plain", {"stream": types.SimpleNamespace(__cuda_stream__=lambda: 1)}, "stream cannot be read"),
        ("bounded", {"grid": 4, "cluster": 4}, "__launch_bounds__ allow 2"),
        ("plain", {"stream": 7}, "no stream's handle"),
        ("plain", {"stream": -1}, "no stream's handle"),
        ("bounded", {"block": 129}, "__launch_bounds__ allow 128"),
        ("hungry", {"block": 1024}, r"registers each there is room for \d+.*__launch_bounds__\(1024\)"),
        ("tiled", {"shared_memory": 228_449}, "at most 228448: a block on sm_90 has 232448 bytes.* declares 4000"),
        ("paired", {"grid": (4, 3)}, r"multiple of the cluster, \(2, 2, 1\)"),
        ("paired", {"grid": 4, "cluster": 4}, r"compiled for \(2, 2, 1\)"),
        ("dynamic", {}, "shared_memory is not given, and the kernel uses an extern __shared__ array"),
        ("clustered", {}, "needs cluster="),
        ("sized", {"block": 32}, r"compiled for \(8, 4, 1\)"),
    ],
)
def test_a_shape_that_the_kernel_cannot_have(name, shape, message):
    with pytest.raises(InputError, match=rf"{message}.*\nThe kernel is {name}\(float\*\)"):
        shaped(name)(array(), **{"grid": 1, "block": 1, **shape})


@needs(NVRTC >= (13, 0), "__block_size__")
@needs_no_driver
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("plain", {"grid": [(1 << 31) - 1, 65535, numpy.int64(65535)], "block": (4, 4, 64)}),
        ("bounded", {"block": (64, 2)}),
        ("tiled", {"shared_memory": 228_448}),
        ("dynamic", {"shared_memory": 0}),
        ("paired", {"grid": (4, 2)}),
        ("clustered", {"grid": 16, "cluster": 16}),
        ("sized", {"grid": 3, "block": (8, 4)}),
    ],
)
def test_a_right_call_gets_as_far_as_the_missing_gpu(name, shape):
    with pytest.raises(ToolchainError, match="no NVIDIA driver was found"):
        shaped(name)(array(), **{"grid": 1, "block": 1, **shape})


@needs_no_driver
def test_with_no_gpu_ptx_is_judged_by_its_own_architecture():
    with pytest.raises(InputError, match="allow 128"):
        Kernel(build(SHAPED, "ptx", arch=90), "bounded")(None, grid=1, block=256)


def test_clusters_need_sm_90():
    with pytest.raises(InputError, match="cluster needs sm_90 or newer, and the code is for sm_80"):
        shaped("plain", 80)(None, grid=2, block=1, cluster=2)


def test_an_empty_grid_for_an_empty_array_does_nothing():
    assert shaped("plain", 80)(array(shape=(0,), address=0), grid=0, block=32) is None


def test_every_spelling_of_a_stream():
    from cuda.bindings.driver import CUstream

    spellings = [
        ADDRESS,
        CUstream(ADDRESS),
        ctypes.c_void_p(ADDRESS),
        types.SimpleNamespace(__cuda_stream__=lambda: (0, ADDRESS)),
        types.SimpleNamespace(__cuda_stream__=(0, ADDRESS)),
        types.SimpleNamespace(cuda_stream=ADDRESS),
        type("Stream", (), {"native_handle": ADDRESS})(),
        type("ExternalStream", (), {"ptr": ADDRESS})(),
    ]
    assert [contexts.read_stream(stream) for stream in spellings] == [(ADDRESS, None)] * len(spellings)
    assert contexts.read_stream(types.SimpleNamespace(cuda_stream=0, device_id=None)) == (0, None)


def test_a_driver_with_no_gpu(driver_of):
    message = python(
        """
        try:
            Kernel(program(KERNEL), "store")(None, grid=1, block=1)
        except ToolchainError as error:
            print(error)
        """,
        **driver_of(13, 0),
    )
    assert "CUDA_ERROR_NO_DEVICE.\nThe driver sees no GPU. Check nvidia-smi" in message
    assert "The driver is for CUDA 13.0 (" in message


def as_in_numpy_2_6(kind, value):
    """From NumPy 2.6 a scalar has the DLPack methods, and indexing it gives itself. CI has an older NumPy."""
    methods = {"__dlpack__": None, "__dlpack_device__": lambda self: (1, 0), "__getitem__": lambda self, index: self}
    return kind(value) if hasattr(kind, "__dlpack__") else type("Scalar", (kind,), methods)(value)


def test_numpys_scalars_are_numbers_and_addresses_although_they_have_dlpack():
    assert passed("float", as_in_numpy_2_6(numpy.float32, 2)) == struct.pack("<f", 2)
    assert passed("int", as_in_numpy_2_6(numpy.int64, 8)) == struct.pack("<i", 8)
    assert passed("float *", as_in_numpy_2_6(numpy.uint64, ADDRESS)) == as_address(ADDRESS)
    untyped = Kernel(build('extern "C" __global__ void k(double x) {}'), "k")
    assert passed(untyped, as_in_numpy_2_6(numpy.float64, 3)) == struct.pack("<d", 3)
