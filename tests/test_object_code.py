import contextlib
import io
import pathlib
import pickle
import re
import subprocess
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    CALLEE,
    CALLER,
    CAN_LINK,
    KERNEL,
    NVRTC,
    build,
    link,
    linker,
    needs,
    needs_blackwell,
    needs_link,
    needs_nvcc,
    needs_nvfatbin,
    on_one_toolchain,
    ptx,
    rdc,
    tool,
)

from cudalink import CUDAError, InputError, ObjectCode, files, make_fatbin
from cudalink.backends import nvvm
from cudalink.cpp.scan import scan
from cudalink.toolchain import libraries

MIXED = """extern "C" { __device__ int shift(int); extern __device__ int theirs; __device__ int mine = 1;
__global__ void first(int *p) { __shared__ int s[100]; s[*p] = theirs; __syncthreads(); *p = shift(s[3]) + mine; }
__global__ void second() {} }"""
WHOLE = MIXED.replace("extern __device__", "__device__") + CALLEE


def test_value_semantics():
    code = ObjectCode.from_cubin(bytearray(b"abc"), name="n", symbol_mapping={"a": "b"})
    assert len({code, pickle.loads(pickle.dumps(code))}) == 1
    assert code != ObjectCode.from_ptx(b"abc", name="n", symbol_mapping={"a": "b"})
    code.symbol_mapping.clear()
    assert (code.code, code.symbol_mapping, repr(code)) == (b"abc", {"a": "b"}, "<ObjectCode cubin name='n' 3 bytes>")
    with pytest.raises(RuntimeError, match="from_"):
        ObjectCode()


@pytest.mark.parametrize("arch", ["sm_75", "sm_90a", pytest.param("sm_100", marks=needs_blackwell)])
@pytest.mark.parametrize("kind", ["cubin", "ptx", "ltoir"])
def test_info_of_a_file(kind, arch, tmp_path):
    (tmp_path / "no suffix").write_bytes(rdc(MIXED, kind, arch=arch).code)
    info = ObjectCode.from_file("no suffix").info
    assert (info.kind, info.arch, info.toolkit, info.relocatable) == (kind, arch, NVRTC, True)
    names = (("first", "second"), ("first", "mine", "second"), ("shift", "theirs"))
    assert (info.kernels, info.defined_symbols, info.undefined_symbols) == ((None,) * 3 if kind == "ltoir" else names)


def test_symbols_agree_with_pyelftools():
    elffile = pytest.importorskip("elftools.elf.elffile")
    code = rdc(MIXED)
    table = elffile.ELFFile(io.BytesIO(code.code)).get_section_by_name(".symtab").iter_symbols()
    exported = {s.name: s["st_shndx"] != "SHN_UNDEF" for s in table if s["st_info"]["bind"] == "STB_GLOBAL"}
    assert exported == dict.fromkeys(code.info.defined_symbols, True) | dict.fromkeys(
        code.info.undefined_symbols, False
    )


@needs(tool("cuobjdump"), "cuobjdump")
@pytest.mark.parametrize("arch", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("relocatable", [False, True])
def test_resources_agree_with_cuobjdump(arch, relocatable):
    code = build(WHOLE, arch=arch, relocatable_device_code=relocatable)
    pathlib.Path("k.cubin").write_bytes(code.code)
    report = subprocess.check_output([tool("cuobjdump"), "-res-usage", "k.cubin"], text=True)
    theirs = {
        n: (int(r), int(s)) for n, r, s in re.findall(r"Function (first|second):\s+REG:(\d+) .*SHARED:(\d+)", report)
    }
    # From sm_90, cuobjdump counts the reserved kilobyte too, where ptxas and the driver do not.
    reserved = 0 if relocatable or arch == "sm_75" else 1024
    theirs["first"] = (theirs["first"][0], theirs["first"][1] - reserved)
    assert {name: (used.registers, used.shared_memory) for name, used in code.info.resources.items()} == theirs
    assert code.info.relocatable == relocatable


@needs_nvcc
@needs(tool("cuobjdump"), "cuobjdump")
def test_containers_agree_with_cuobjdump(nvcc):
    flags = ("-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90a,code=sm_90a", "-rdc=true")
    paths = {"object": nvcc(MIXED, ".o", "-c", *flags), "fatbin": nvcc(MIXED, ".fatbin", "-fatbin", *flags)}
    for kind, path in {**paths, "library": tool("libcudadevrt.a")}.items():
        report = subprocess.check_output([tool("cuobjdump"), "-all", "-symbols", path], text=True)
        info = ObjectCode.from_file(path).info
        assert (info.kind, set(info.archs)) == (kind, set(re.findall(r"arch = (\w+)", report)))
        assert set(info.kernels) == set(re.findall(r"ENTRY +(\S+)", report))


def test_what_is_not_recognised_is_none_and_not_refused():
    future = bytearray(rdc(KERNEL).code)
    future[8] = 9
    code = ObjectCode.from_cubin(future)
    assert (code.info.arch, code.info.toolkit, code.info.kernels, code.info.relocatable) == (None,) * 4
    assert linker(code, backend="driver").backend == "driver"
    ltoir = bytearray(build(KERNEL, "ltoir").code)
    ltoir[7] = 250
    assert ObjectCode.from_ltoir(ltoir).info.toolkit is None


def test_ptx_comments_and_strings_hide_nothing_and_add_nothing():
    text = ptx() + b'/* .visible .entry no() { */ // {\n.file 1 "a//b { .entry"\n.visible .func declared();\n'
    info = ObjectCode.from_ptx(text + b".weak .func (.param .b32 r) w(.param .b32 a) { ret; }").info
    assert (info.kernels, info.defined_symbols) == (("idle",), ("idle", "w"))


def test_from_file_explains_what_it_cannot_take(tmp_path):
    for content, says in ((b"", "is empty"), (KERNEL.encode(), "is not PTX"), (rdc(KERNEL).code[:500], "is truncated")):
        (tmp_path / "input").write_bytes(content)
        with pytest.raises(InputError, match=f"'input' {says}"):
            ObjectCode.from_file("input")
    with pytest.raises(InputError, match="not a regular file"):
        ObjectCode.from_file(tmp_path)


def test_oversized_files_are_refused_unread():
    with open("huge", "wb") as file:
        file.truncate(files.BINARY_LIMIT + 1)
    with pytest.raises(InputError, match="2 GiB"):
        linker(ObjectCode.from_cubin("huge"))
    with pytest.raises(InputError, match="256 MiB"):
        linker(ObjectCode.from_ptx("huge"))


@pytest.fixture(scope="module")
def specimens(nvcc):
    found = [rdc(MIXED, kind) for kind in ("cubin", "ptx", "ltoir")]
    if libraries.locate("nvfatbin"):
        found.append(make_fatbin(*found))
    if tool("nvcc") and CAN_LINK:
        path = nvcc(MIXED, ".o", "-dc", "-arch=sm_80")
        subprocess.run(["ar", "rcs", path.with_suffix(".a"), path], check=True)
        found += [ObjectCode.from_file(path), ObjectCode.from_file(path.with_suffix(".a"))]
    return found


@settings(max_examples=1500)
@given(st.randoms(use_true_random=False))
def test_mangled_bytes_raise_only_our_errors(specimens, random):
    original = random.choice(specimens)
    data = bytearray(original.code)
    for _ in range(random.randrange(6)):
        at = random.choice(
            [random.randrange(min(160, len(data))), -1 - random.randrange(len(data)) // random.choice([1, 4])]
        )
        data[at] = random.choice([0, 255, random.randrange(256)])
    code = getattr(ObjectCode, f"from_{original.code_type}")(data[: random.choice([None, random.randrange(len(data))])])
    assert code.info.kind == original.code_type
    with contextlib.suppress(CUDAError):
        linker(code, ObjectCode.from_ptx(ptx()), backend="driver")


@pytest.mark.parametrize(
    "piece",
    [
        b"/*",
        b'"',
        b".func (",
        b".entry ",
        b".visible ",
        b".extern .global ",
        b" ",
        b"(",
        b"\ndefine ",
        b"\n@llvm.used = ",
        b'R"(',
        b"__has_include(<",
        b"(<",
        b",a",
        b"{}",
        b"a",
        b"__has_include(a) ",
    ],
)
@on_one_toolchain
def test_hostile_text_takes_linear_time(piece):
    text, start = ptx() + piece * 50_000, time.process_time()
    assert ObjectCode.from_ptx(text).info.kind == "ptx"
    nvvm.kernels_in_text(text)
    assert ObjectCode.from_ptx(text + b";").info.kind == "ptx"
    scan({"text": text + b"__has_include", "line": b"#if " + text.replace(b"\n", b" ")}, frozenset())
    assert time.process_time() - start < 10


@needs_nvfatbin
class TestMakeFatbin:
    def test_it_holds_every_image(self):
        fatbin = make_fatbin(
            build(KERNEL), build(KERNEL, arch="90a"), build(KERNEL, "ptx", arch=75), build(KERNEL, "ltoir")
        )
        info = fatbin.info
        assert (info.kind, info.archs, info.kernels, info.has_ltoir) == (
            "fatbin",
            ("sm_75", "sm_80", "sm_90a"),
            ("store",),
            True,
        )

    @needs_link
    @pytest.mark.parametrize("kind", ["cubin", "ptx", "ltoir"])
    def test_it_links(self, kind):
        fatbin = make_fatbin(rdc(CALLEE, kind), rdc(CALLEE, kind, arch=90))
        assert link(rdc(CALLER, kind, arch=90), fatbin, arch=90).info.kernels == ("caller",)

    def test_it_refuses_what_would_be_lost(self):
        with pytest.raises(InputError, match="'a' and 'b' are both a cubin for sm_80"):
            make_fatbin(rdc(CALLER, name="a"), rdc(CALLEE, name="b"))
        with pytest.raises(InputError, match="is a fatbin"):
            make_fatbin(make_fatbin(rdc(CALLER)))
