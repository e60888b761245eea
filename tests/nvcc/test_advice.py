"""Errors lead to the fix: each test follows the advice, and the build then works."""

import os
import pathlib

import pytest
from support import (
    CALLEE,
    CALLER,
    NVJITLINK,
    NVRTC,
    build,
    ir,
    link,
    needs,
    needs_blackwell,
    needs_link,
    needs_nvjitlink,
    needs_nvvm,
    ptx,
    python,
    rdc,
)

from cudalink import CompileError, CUDAError, InputError, LinkError, ObjectCode, ToolchainError
from cudalink.formats import names

FENCE = 'extern "C" __global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }'
BITCODE = b"BC\xc0\xde" + bytes(range(60))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_an_instruction_that_needs_a_suffix(arch):
    with pytest.raises(CompileError, match="'wgmma.fence' is not available on .* arch='sm_90a'"):
        build(FENCE, arch=arch)
    assert build(FENCE, arch="sm_90a").info.kernels == ("fence",)


@needs_link
@pytest.mark.parametrize("kind", ["ptx", "ltoir"])
def test_such_an_instruction_in_a_link(kind):
    code = ObjectCode.from_ptx(ptx("8.0", target="sm_90").replace(b"ret;", b"wgmma.fence.sync.aligned;"))
    if kind == "ltoir":
        code = build(FENCE, kind, arch=90)
    with pytest.raises(LinkError, match="arch='sm_90a'"):
        link(code, arch=90)


@needs_link
@needs_nvvm
@pytest.mark.parametrize("kind", ["ptx", pytest.param("ltoir", marks=needs(NVRTC >= (12, 9), "names in the log"))])
def test_libdevice_forgotten(kind):
    source = ir("%x = load i32, i32* %out\n%y = call i32 @__nv_popc(i32 %x)\nstore i32 %y, i32* %out")
    source += "declare i32 @__nv_popc(i32)\n"
    with pytest.raises(LinkError, match="use_libdevice=True"):
        link(build(source, kind, "nvvm"))
    assert link(build(source, kind, "nvvm", use_libdevice=True)).info.kernels == ("from_ir",)


@needs_nvjitlink
@pytest.mark.parametrize("kind", ["ltoir", "ptx", "cubin", "file"])
def test_bitcode_as_the_input_of_a_link(kind):
    pathlib.Path("k.bc").write_bytes(BITCODE)
    with pytest.raises(CUDAError, match=r"'k.bc' is LLVM bitcode.*Program\(code, 'nvvm'\)"):
        link(getattr(ObjectCode, f"from_{kind}")("k.bc"))


@needs_nvvm
@needs_blackwell
def test_opaque_pointers_below_sm_100():
    source = ir().replace("void (i32*)*", "ptr").replace("i32*", "ptr")
    with pytest.raises(CompileError, match="no opaque pointers .* typed pointers .* arch='sm_100'"):
        build(source, "ptx", "nvvm")
    assert build(source, "ptx", "nvvm", arch=100).info.kernels == ("from_ir",)


@pytest.mark.posix
@needs_link
@pytest.mark.parametrize(
    ("definition", "near"),
    [
        ("__device__ int shift(float x) { return x; }", r"'_Z5shiftf' \(shift\(float\)\)"),
        ("namespace util { __device__ int shift(int x) { return x; } }", r"'\w+' \(util::shift\(int\)\)"),
        (CALLEE, "'shift':"),
    ],
)
def test_a_near_match_for_an_undefined_name(definition, near):
    caller = rdc(CALLER.replace('extern "C" __device__', "__device__"))
    with pytest.raises(LinkError, match=rf"'_Z5shifti' \(shift\(int\)\) is undefined.*\n'near.cu' defines {near}"):
        link(caller, rdc(definition, name="near.cu"))


@pytest.mark.parametrize(
    ("symbol", "plain"),
    [
        ("scale", "scale"),
        ("_Z5scalePf", "scale"),
        ("_Z5scale3Box", "scale"),
        ("_ZL5scalePf", "scale"),
        ("_Z5scaleILi3EEvPi", "scale"),
        ("_ZN3lib2v25scaleIfEEvPT_", "lib::v2::scale"),
        ("_ZN40_GLOBAL__N__2a2e3d1c_8_scale_cu_f2b1a1c05scaleEv", "scale"),
        ("_Zpl3BoxS_", "_Zpl3BoxS_"),
    ],
)
def test_plain_names(symbol, plain):
    assert names.plain_name(symbol) == plain


@needs(os.environ.get("NVJITLINK_13_3"), "the first nvJitLink 13.3, in the folder that NVJITLINK_13_3 names")
def test_ltoir_output_on_13_3():
    code = """
        sys.path.insert(0, sys.argv[1])
        try:
            Linker(program(KERNEL).compile("ltoir")).link("ltoir")
        except LinkError as error:
            print(error)
    """
    message = python(code, os.environ["NVJITLINK_13_3"])
    assert message.startswith("LTO-IR output is broken in nvJitLink 13.3")
    assert "nvidia-nvjitlink>=13.4" in message


@needs(NVJITLINK and NVJITLINK < (13, 3), "an nvJitLink with no LTO-IR output")
def test_an_older_linker_is_sent_past_13_3():
    with pytest.raises(ToolchainError, match="LTO-IR output needs nvJitLink 13.4"):
        link(rdc(CALLEE, "ltoir"), target="ltoir")


def test_ptx_to_ptx_is_not_sent_in_a_circle():
    for target in ("ptx", "ltoir"):
        with pytest.raises(InputError, match=r"for PTX\. Choose from: cubin\.$"):
            build(ptx(), target, "ptx")


@pytest.mark.parametrize(
    ("source", "field"),
    [
        ("__global__ void k(__int128 *p) { *p = 1; }", "device_int128"),
        (CALLER, "relocatable_device_code"),
    ],
)
def test_a_remedy_names_the_field_and_not_the_flag(source, field):
    with pytest.raises(CompileError, match=f"{field}=True"):
        build(source, **{field: False})
    assert build(source, **{field: True}).info.kernels


def test_a_name_of_the_device_runtime_needs_its_header():
    source = "__global__ void k() { cudaGridDependencySynchronize(); }"
    with pytest.raises(CompileError, match="needs #include <cuda_device_runtime_api.h>"):
        build(source, arch=90)
    assert build(f"#include <cuda_device_runtime_api.h>\n{source}", arch=90).info.kernels
