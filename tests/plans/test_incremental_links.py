"""Incremental links pin their constants. A later link has to equal one link of all the inputs, or be refused."""

import functools
import itertools
import warnings

import pytest
from support import NVJITLINK, link, needs, needs_link, needs_nvfatbin, rdc

from cudalink import LinkError, formats, make_fatbin

pytestmark = [needs_link, needs(NVJITLINK and NVJITLINK >= (13, 2), "incremental links")]
FUNCTIONS = ["sinf", "expf", "logf", "tanhf", "sqrtf", "cbrtf"]
CASES = "".join(f"case {number}: x = {function}(x) * #; break;" for number, function in enumerate(FUNCTIONS))
# Declarations and a body. In each, @ is the function's name, and # is a digit that differs between functions.
USES = {
    "nothing": ("", "x *= #;"),
    "a variable": ("__constant__ float c_@[4] = {#};", "x *= c_@[1];"),
    "a static variable": ("static __constant__ float c[4];", "x *= c[(int)x];"),
    "a literal": ("", "x = x * 1.23456789# + 9.87654321#;"),
    "a switch": ("", f"switch ((int)x) {{ {CASES} }}"),
    "other memory": (
        "__device__ float v_@;",
        "__shared__ float s[64]; s[threadIdx.x] = x; __syncthreads(); x = s[#] * v_@;",
    ),
}
HEADS = {
    "f": 'extern "C" __device__ float f(float x) { BODY return x; }',
    "g": 'extern "C" __device__ float g(float x) { BODY return x; }',
    "k": """extern "C" __device__ float f(float), g(float);
    extern "C" __global__ void k(float *p) { float x = *p; BODY *p = f(x) + g(x); }""",
}


@functools.cache
def unit(name, use, arch):
    before, body = USES[use]
    source = before + HEADS[name].replace("BODY", body)
    return rdc(source.replace("@", name).replace("#", str("fgk".index(name) + 1)), arch=arch, name=f"{name}.cu")


def partly(*codes, arch):
    with warnings.catch_warnings(action="ignore"):
        return link(*codes, arch=arch, incremental=True, name="partly linked")


def instructions(code):
    cubin = formats.read_image(code.code, "cubin")
    return [cubin.elf.section(f".text.{name}") for name in "fgk"]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("use", list(USES)[1:])
def test_a_link_is_refused_exactly_if_its_machine_code_differs(use, arch, mocker):
    for users, early in itertools.product(("g", "fg", "gk"), ("g", "k", "fgk")):
        units = {name: unit(name, use if name in users else "nothing", arch) for name in "fgk"}
        # The order stays the same, so that each constant has the same place in both results.
        inputs = [partly(code, arch=arch) if name in early else code for name, code in units.items()]
        if early == "fgk":
            inputs = [partly(*units.values(), arch=arch)]
        unchecked = mocker.patch("cudalink.plans.link_checks._check_constants")
        is_right = instructions(link(*inputs, arch=arch)) == instructions(link(*units.values(), arch=arch))
        mocker.stop(unchecked)
        try:
            link(*inputs, arch=arch)
        except LinkError as error:
            assert "'partly linked' is the result of an incremental link" in str(error)  # noqa: PT017
            assert not is_right, (users, early)
        else:
            assert is_right, (users, early)


@needs_nvfatbin
def test_a_moved_constant_is_found_inside_a_fatbin_and_by_a_second_incremental_link():
    first, second = (unit(name, "a variable", "sm_80") for name in "fg")
    with pytest.raises(LinkError, match="the __constant__ variable 'c_g'"):
        partly(first, make_fatbin(partly(second, arch="sm_80")), arch="sm_80")


def test_a_function_behind_a_pointer_counts():
    kernel = """extern "C" __device__ float f(float), g(float);
    extern "C" __global__ void k(float *p) { float (*volatile both[])(float) = {f, g}; *p = both[threadIdx.x](*p); }"""
    parts = [partly(unit(name, "a literal", "sm_80"), arch="sm_80") for name in "fg"]
    with pytest.raises(LinkError, match="the literals and switch tables of"):
        link(*parts, rdc(kernel))


def test_variables_that_no_code_of_their_own_reads_may_move():
    tables = [partly(rdc(f"__constant__ int {name}[4] = {{1}};"), arch="sm_80") for name in "ab"]
    reader = rdc('extern __constant__ int a[4], b[4]; extern "C" __global__ void k(int *p) { *p = a[*p] + b[*p]; }')
    assert link(*tables, reader).info.kernels == ("k",)


def test_only_a_result_with_pinned_constants_warns():
    for use in ("a variable", "a literal"):
        with pytest.warns(RuntimeWarning, match="other linkers give wrong code"):
            link(unit("f", use, "sm_80"), incremental=True)
    with warnings.catch_warnings(action="error"):
        link(unit("f", "other memory", "sm_80"), incremental=True)
