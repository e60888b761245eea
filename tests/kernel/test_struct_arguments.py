"""Structs and views as arguments: the checks, and the bytes that they give. None of this needs a GPU."""

import array as arrays
import collections
import ctypes
import functools
import struct
from ctypes import c_bool, c_char, c_double, c_float, c_int, c_int64, c_uint, c_uint16, c_void_p

import ml_dtypes
import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import program
from test_kernel_arguments import ADDRESS, OnGpu, array, as_address, passed, refusal

from cudalink import Kernel, strided

HEADERS = {"array": "cuda/std/array", "span": "cuda/std/span", "extents": "cuda/std/mdspan", "__half": "cuda_fp16.h"}


@functools.cache
def taking(declared, before=""):
    includes = "".join(f"#include <{header}>\n" for word, header in HEADERS.items() if word in declared + before)
    source = f"{includes}namespace cs = cuda::std;" if "cs::" in declared + before else includes
    return Kernel(program(f"{source}{before}\n__global__ void k({declared} p) {{}}", std="c++20"), "k")


def with_members(members):
    return taking("P", f"struct Tag {{}}; struct Row {{ const float *x; int n; }}; struct P {{ {members} }};")


PARAMS = "int rows; float *y; Row inner; Row more[2]; float weights[2][2]; bool is_on;"
ROW = {"x": array(), "n": 3}
GOOD = {"rows": 1, "y": None, "inner": ROW, "more": [ROW, ROW], "weights": [[1, 2], [3, 4]], "is_on": True}


def test_a_dict_gives_the_bytes_of_its_members():
    expected = struct.pack("<i4xQ" + "Qi4x" * 3 + "4f?7x", 1, 0, *[ADDRESS, 3] * 3, 1, 2, 3, 4, True)
    assert passed(with_members(PARAMS), GOOD) == expected
    for weights in (numpy.float32([[1, 2], [3, 4]]), numpy.int8([[1, 3], [2, 4]]).T, struct.pack("4f", 1, 2, 3, 4)):
        assert passed(with_members(PARAMS), collections.OrderedDict(GOOD, weights=weights)) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rows": 0.5}, "Member 'rows' of argument 1 (P p) is 0.5, and must be a whole number"),
        ({"y": array("<f8")}, "Member 'y' of argument 1 (P p) holds float64"),
        ({"y": 1000}, "Member 'y' of argument 1 (P p) is 1000, which is too small"),
        ({"more": [ROW, {**ROW, "x": array(strides=(8,))}]}, "Member 'more[1].x' of argument 1 (P p) is a view"),
        ({"more": [ROW]}, "Member 'more' of argument 1 (P p) has 1 items, and must have 2"),
        ({"more": ROW}, "must be a list of its 2 items"),
        ({"inner": {"x": None}}, "Member 'inner' of argument 1 (P p) lacks n. The members of Row are: x, n."),
        ({"inner": 0}, "must be a dict of its members (x, n)"),
        ({"weights": [[1, 2], [3, "4"]]}, "has a component that has a component that is of type str"),
        ({"row": 1, 2: 1}, "has the unknown members 'row', 2. The members of P are: rows, y, inner, more, weights,"),
        (
            {"y": OnGpu(numpy.zeros(1, "f4")), "inner": {"x": OnGpu(numpy.zeros(1, "f4"), (2, 1)), "n": 1}},
            "Member 'y' of argument 1 (P p) is on GPU 0, and member 'inner.x' of argument 1 (P p) is on GPU 1.",
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_each_member_is_checked_as_a_parameter_is(changes, message):
    assert message in refusal(with_members(PARAMS), GOOD | changes)


def test_a_defaultdict_supplies_the_missing_members_and_is_not_changed():
    values = collections.defaultdict(int, rows=7)
    assert (passed(with_members(PARAMS), values), values) == (struct.pack("<i84x", 7), {"rows": 7})
    assert passed(taking("Row", "struct Row { int a; float b; };"), collections.defaultdict(lambda: 2)) == struct.pack(
        "if", 2, 2
    )
    assert passed(with_members(PARAMS), collections.defaultdict(float)) == bytes(88)
    assert "cannot be read: TypeError" in refusal(with_members(PARAMS), collections.defaultdict(len))
    assert "is of type NoneType" in refusal(with_members(PARAMS), collections.defaultdict(lambda: None))
    assert "unknown member 'row'. The members" in refusal(with_members(PARAMS), collections.defaultdict(int, row=1))
    assert "lacks y, inner, more, weights, is_on." in refusal(
        with_members(PARAMS), collections.defaultdict(None, values)
    )


def test_a_union_takes_exactly_one_member_and_an_empty_member_may_be_left_out():
    kernel = with_members("Tag tag; union { int whole; struct { short low, high; }; };")
    assert passed(kernel, {"whole": 0x20001}) == passed(kernel, {"low": 1, "high": 2, "tag": {}}) == b"\0\0\0\0\1\0\2\0"
    assert "has whole and low, which are in one union" in refusal(kernel, {"whole": 1, "low": 1})
    assert "lacks whole or low or high." in refusal(kernel, {})
    assert "lacks high." in refusal(kernel, {"low": 1})


def test_an_empty_member_does_not_overwrite_the_member_in_its_place():
    kernel = with_members("int n; [[no_unique_address]] Tag tag;")
    assert passed(kernel, {"n": -1, "tag": b"\0"})[:4] == b"\xff" * 4


def test_a_struct_that_wraps_an_array_takes_its_items():
    numbers, pointers = taking("cs::array<float, 3>"), taking("cs::array<float *, 2>")
    for value in ((1, 2, 3), numpy.int64([1, 2, 3]), numpy.float32([1, 2, 3]).view("u1")):
        assert passed(numbers, value) == struct.pack("3f", 1, 2, 3)
    assert passed(pointers, [None, array()]) == struct.pack("2Q", 0, ADDRESS)
    assert "Member '[1]' of argument 1 (" in refusal(pointers, [None, array("<f8")])


def test_bit_fields_share_their_bytes_and_have_their_own_ranges():
    kernel = with_members("unsigned a : 3; int b : 7; bool c : 1;")
    assert passed(kernel, {"a": 5, "b": -1, "c": False}) == struct.pack("I", 5 | 0x7F << 3)
    assert "is 8, and must be from 0 to 7" in refusal(kernel, {"a": 8, "b": 0, "c": True})
    assert "is 64, and must be from -64 to 63" in refusal(kernel, {"a": 0, "b": 64, "c": True})


def mirror(*fields, base=ctypes.Structure):
    return type("Mirror", (base,), {"_fields_": fields})


MIRRORED = "int rows; unsigned columns; float rate; bool is_on; Row row; __half2 pair; char name[4];"
ROW_MIRROR = mirror(("x", c_void_p), ("n", c_int))
FIELDS = {
    "rows": c_int, "columns": c_int, "rate": c_float, "is_on": c_bool, "row": ROW_MIRROR, "pair": c_uint16 * 2,
    "name": c_char * 4,
}  # fmt: skip


def mirrors_with(changes):
    """Return the ctypes structure, and the NumPy record, of FIELDS with other (name, type) in some places."""
    fields = [changes.get(name, (name, cls)) for name, cls in FIELDS.items()]
    cls = mirror(*fields)
    row = mirror(("x", c_int64), ("n", c_int))
    with_plain_pointers = mirror(*((name, row if name == "row" else member) for name, member in fields))
    return cls(), numpy.zeros((), numpy.dtype(with_plain_pointers))[()]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"rows": ("height", c_uint), "rate": ("step", c_float)},
        {"is_on": ("is_on", c_int)},
        {"pair": ("pair", c_uint), "name": ("name", c_int)},
        {"rate": ("rate", c_char * 4)},
    ],
    ids=["the same", "other names and signs", "an int for a bool", "packed bits", "plain bytes"],
)
def test_a_mirror_that_gives_the_right_bytes_is_taken(changes):
    for value in mirrors_with(changes):
        assert passed(with_members(MIRRORED), value) == bytes(40)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rate": ("rate", c_int)}, "'rate', a float32 at offset 8. It has 'rate', an integer of 32 bits"),
        ({"rows": ("columns", c_int), "columns": ("rows", c_int)}, "It has 'rows', an integer of 32 bits at offset 4"),
        ({"rows": ("rows", c_uint16)}, "It has 'rows', an integer of 16 bits at offset 0"),
        ({"pair": ("pair", c_float)}, "'pair[0]', a float16 at offset 32. It has 'pair', a float32"),
        ({"is_on": ("nothing", c_char * 0)}, "'is_on', an integer of 8 bits at offset 12. It has only padding there"),
    ],
)
def test_a_mirror_with_other_offsets_or_kinds_is_refused(changes, message):
    for value in mirrors_with(changes):
        assert message in refusal(with_members(MIRRORED), value)


def test_mirrors_with_bases_nesting_and_the_wrong_byte_order():
    kernel = with_members("float2 z; double d;")
    derived = mirror(("d", c_double), base=mirror(("z", mirror(("x", c_float), ("y", c_float)))))
    assert passed(kernel, derived(d=1)) == passed(kernel, numpy.array([(0, 1)], "c8,f8")) == struct.pack("ffd", 0, 0, 1)
    assert "another layout" in refusal(kernel, mirror(("d", c_double), base=mirror(("z", c_double)))())
    assert "big-endian" in refusal(kernel, numpy.zeros(1, "c8,>f8"))
    assert "It has 'row.n', a float" in refusal(
        with_members("Row row;"), mirror(("row", mirror(("x", c_void_p), ("n", c_float))))()
    )


def test_mirrors_whose_bytes_would_mean_other_numbers():
    halves = taking("P", "#include <cuda_bf16.h>\nstruct P { __nv_bfloat16 a; __half b; };")
    assert passed(halves, numpy.zeros(1, [("a", ml_dtypes.bfloat16), ("b", "f2")])) == bytes(4)
    for element in ("f2", ml_dtypes.bfloat16):
        assert "another layout" in refusal(halves, numpy.zeros(1, [("a", element), ("b", element)]))
    padded = with_members("int n; float *x;")
    assert "an integer of 64 bits" in refusal(padded, mirror(("n", c_int64), ("x", c_void_p))())
    assert "big-endian" in refusal(padded, mirror(("n", c_int), ("x", c_int64), base=ctypes.BigEndianStructure)())
    assert passed(padded, mirror(("n", type("Count", (c_int,), {})), ("x", c_void_p))()) == bytes(16)
    swapped = mirror(("b", c_int), ("a", c_int))
    assert "It has 'a', an integer of 32 bits at offset 4" in refusal(with_members("int a, b;"), swapped())


def test_typed_values_that_only_have_the_right_size_are_refused():
    floats, ints = taking("cs::array<float, 3>"), with_members("int a, b;")
    assert passed(floats, (c_int * 3)(1, 2, 3)) == struct.pack("3f", 1, 2, 3)
    assert passed(ints, numpy.int32([1, 2])) == struct.pack("ii", 1, 2)
    assert "another layout" in refusal(floats, numpy.ones(6, "f2"))
    assert "cannot be checked" in refusal(floats, arrays.array("i", [1, 2, 3]))
    for value in (numpy.float64(1), c_double(1), numpy.float32([1, 2])):
        assert "another layout" in refusal(ints, value)
    rows = with_members("Row rows[2]; int n;")
    for value in ((mirror(("x", c_double), ("n", c_int)) * 2)(), numpy.ones(2, numpy.dtype("f8,i4", align=True))):
        assert "Member 'rows' of argument 1 (P p) has another layout" in refusal(rows, {"rows": value, "n": 1})
    assert passed(rows, {"rows": (ROW_MIRROR * 2)(), "n": 0}) == bytes(40)


STRIDED = "cs::mdspan<float, cs::dextents<int, 2>, cs::layout_stride>"


@given(st.data())
def test_a_view_gets_numpys_shape_and_strides(data):
    whole = numpy.zeros((5, 7), "f4").transpose(data.draw(st.permutations([0, 1])))
    view = whole[data.draw(st.slices(whole.shape[0])), data.draw(st.slices(whole.shape[1]))]
    for value in (array(shape=view.shape, strides=view.strides, address=view.ctypes.data), strided(OnGpu(view))):
        address, *numbers = struct.unpack("Q4i", passed(taking(STRIDED), value))
        assert (address, tuple(numbers[:2])) == (view.ctypes.data, view.shape)
        used = [axis for axis in range(2) if view.shape[axis] > 1 and view.size]
        assert [4 * numbers[2 + axis] for axis in used] == [view.strides[axis] for axis in used]


def test_contiguous_views_take_their_own_order():
    right, left = (
        taking(f"cs::mdspan<float, cs::extents<long, 2, -1ul>, cs::layout_{side}>") for side in ("right", "left")
    )
    rows, columns = array(shape=(2, 3)), array(shape=(2, 3), strides=(4, 8))
    assert passed(right, rows) == passed(left, columns) == struct.pack("Qq", ADDRESS, 3)
    assert "contiguous in row-major (C) order" in refusal(right, columns)
    assert "contiguous in column-major (Fortran) order" in refusal(left, rows)
    assert "has the length 3 in dimension 0, and must have 2" in refusal(right, array(shape=(3, 2)))


def test_a_span_counts_its_own_elements_in_an_array_of_any_rank():
    assert passed(taking("cs::span<const float4>"), array(shape=(3, 4))) == struct.pack("QQ", ADDRESS, 3)
    assert passed(taking("cs::span<float, 6>"), array(shape=(2, 3))) == as_address(ADDRESS)
    assert "not a whole number of 16-byte elements" in refusal(taking("cs::span<const float4>"), array(shape=(6,)))
    assert "must have 6" in refusal(taking("cs::span<float, 6>"), array(shape=(8,)))
    assert "must be contiguous" in refusal(taking("cs::span<float, 6>"), array(shape=(6,), strides=(8,)))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (array(), "has 1 dimension, and must have 2"),
        (array("<f8", (2, 2)), "holds float64"),
        (array(shape=(2, 2), read_only=True), "is read-only"),
        (array(shape=(2, 2), strides=(10, 4)), "a stride of 10 bytes"),
        (array(shape=(1 << 31, 1)), "needs the index 2147483648, which does not fit its int32"),
        (array(shape=(1 << 16, 1 << 16), strides=(0, 0)), "needs the index 4294967296"),
        (array(shape=(3, 1), strides=(4 << 30, 4)), "needs the index 2147483648"),
        (array(shape=(4, 1), strides=(-4 << 30, 4)), "needs the index -3221225472"),
        (ADDRESS, "must be an array on a GPU"),
        (numpy.zeros((2, 3), "f4"), "in the host's memory"),
        (mirror(("data", c_void_p), ("sizes", c_int64 * 2))(), "another layout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_view_refuses(value, message):
    assert message in refusal(taking(STRIDED), value)


def test_a_view_takes_a_stride_that_is_never_used_a_mirror_and_none():
    assert passed(taking(STRIDED), None) == bytes(24)
    assert passed(taking(STRIDED), array(shape=(1, 2), strides=(1 << 40, 4))) == struct.pack("Q4i", ADDRESS, 1, 2, 1, 1)
    assert passed(taking(STRIDED), mirror(("data", c_void_p), ("numbers", c_int * 4))()) == bytes(24)


def test_a_view_of_vectors_needs_elements_of_that_size():
    kernel = taking("cs::mdspan<float2, cs::dextents<int, 1>>")
    assert passed(kernel, array("<c8"))[:12] == struct.pack("Qi", ADDRESS, 8)
    assert "has elements of 4 bytes, and must have elements of 8 bytes" in refusal(kernel, array("<f4"))
