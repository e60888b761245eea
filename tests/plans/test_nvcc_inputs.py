"""Objects, archives and fatbins as nvcc makes them: when LTO is used, and what nvlink does with the same files."""

import glob
import pathlib
import random
import struct
import subprocess
import warnings

import pytest
from support import CALLEE, CALLER, KERNEL, link, linker, needs_nvcc, rdc, tool

from cudalink import CUDAError, InputError, LinkError, ObjectCode, formats
from cudalink.arch import Arch
from cudalink.cli import main

pytestmark = [needs_nvcc, pytest.mark.filterwarnings("error")]
PLAIN = ("-dc", "-arch=sm_80")
DUAL = ("-dc", "-gencode=arch=compute_80,code=[sm_80,lto_80]")
WHOLE = ("-c", "-arch=sm_80")
WITH_HOOK = """__attribute__((nv_weak)) __device__ int hook() { return 0x11111111; }
extern "C" __global__ void ask(int *p) { *p = hook(); }"""
OVERRIDE = "__device__ int hook() { return 0x22222222; }"


def archive(name, *members):
    subprocess.run(["ar", "qcs", name, *members], check=True)
    return name


def device_linked(name, *objects):
    subprocess.run([tool("nvcc"), "-dlink", "-arch=sm_80", "-cudadevrt=none", *objects, "-o", name], check=True)
    return name


def read(*paths):
    return [ObjectCode.from_file(path) for path in paths]


@pytest.mark.parametrize("lto", [None, False])
def test_an_override_of_a_weak_function_wins_unless_lto_is_asked_for(nvcc, lto):
    inputs = read(nvcc(WITH_HOOK, ".o", *DUAL), nvcc(OVERRIDE, ".o", *PLAIN))
    assert struct.pack("<I", 0x22222222) in link(*inputs, link_time_optimization=lto).code
    assert linker(*inputs, link_time_optimization=lto, backend="driver").backend == "driver"


@pytest.mark.parametrize("why", ["asked for", "needed"])
def test_an_override_that_lto_discards_is_reported(nvcc, why):
    inputs = read(nvcc(WITH_HOOK, ".o", *DUAL), nvcc(OVERRIDE, ".o", *PLAIN))
    more = [rdc(KERNEL, "ltoir")] if why == "needed" else []
    with pytest.warns(RuntimeWarning, match="Under LTO, '_Z4hookv' from .* is used"):
        result = link(*inputs, *more, link_time_optimization=why == "asked for" or None)
    assert struct.pack("<I", 0x11111111) in result.code


def test_the_target_turns_lto_on_for_inputs_that_have_both(nvcc):
    inputs = read(nvcc(CALLER, ".o", *DUAL), nvcc(CALLEE, ".o", *DUAL))
    assert "shift" in link(*inputs).info.defined_symbols
    assert "shift" not in link(*inputs, link_time_optimization=True).info.defined_symbols
    assert b"shift" not in link(*inputs, target="ptx").code
    with pytest.raises(InputError, match="contradicts link_time_optimization=False"):
        link(*inputs, target="ptx", link_time_optimization=False)


def test_an_object_with_nothing_but_ltoir_needs_lto(nvcc):
    (callee,) = read(nvcc(CALLEE, ".o", "-dc", "-gencode=arch=compute_80,code=lto_80"))
    assert link(rdc(CALLER, "ltoir"), callee).info.kernels == ("caller",)
    with pytest.raises(InputError, match="carries LTO-IR and no other code"):
        link(rdc(CALLER), callee, link_time_optimization=False)


def test_an_archive_with_a_member_that_is_not_relocatable(nvcc):
    (library,) = read(archive("mixed.a", nvcc(CALLEE, ".o", *PLAIN), nvcc(KERNEL, ".o", *WHOLE)))
    with pytest.warns(RuntimeWarning, match=r"\(member unit\d+.o\) is not relocatable, so its kernel 'store' is left"):
        assert link(rdc(CALLER), library).info.kernels == ("caller",)


def test_an_archive_with_its_own_device_link(nvcc):
    members = [nvcc(CALLEE, ".o", *PLAIN), nvcc(KERNEL, ".o", *PLAIN)]
    (library,) = read(archive("linked.a", *members, device_linked("dlink.o", *members)))
    assert "caller" in link(rdc(CALLER), library).info.kernels


def test_a_symbol_that_is_only_in_such_a_member(nvcc):
    (library,) = read(archive("whole.a", nvcc(CALLEE, ".o", *WHOLE)))
    with pytest.raises(
        InputError, match=r"(?s)'shift' is undefined.*\(member unit\d+.o\) is not relocatable"
    ) as caught:
        link(rdc(CALLER), library)
    assert isinstance(caught.value, LinkError)


SOURCES = [
    CALLER,
    CALLEE,
    WITH_HOOK,
    OVERRIDE,
    """template <int N> __global__ void fill(int *p) { *p = N; } static __global__ void hidden() {}
    __constant__ int table[4] = {1}; void host() { fill<1><<<1, 1>>>(0); hidden<<<1, 1>>>(); }""",
    'extern __constant__ int table[4]; extern "C" __global__ void look(int *p) { *p = table[*p]; }',
]
NEED_ANOTHER = (SOURCES[0], SOURCES[-1])
FORMS = [
    (".o", PLAIN),
    (".o", PLAIN),
    (".o", DUAL),
    (".o", WHOLE),
    (".fatbin", ("-fatbin", "-rdc=true", "-gencode=arch=compute_75,code=[sm_75,sm_80]")),
]


def random_inputs(generator, nvcc, stem):
    """Some of the sources, each built in some way, and some of those gathered in an archive."""
    loose, members = [], []
    for source in generator.sample(SOURCES, generator.randint(2, 6)):
        suffix, flags = generator.choice(FORMS)
        if flags == WHOLE and source in NEED_ANOTHER:
            flags = PLAIN
        path = nvcc(source, suffix, *flags)
        (members if suffix == ".o" and generator.random() < 0.5 else loose).append(path)
    if members and generator.random() < 0.3:
        command = [tool("nvcc"), "-dlink", "-arch=sm_80", "-cudadevrt=none", *members, "-o", f"{stem}-dlink.o"]
        if subprocess.run(command, capture_output=True).returncode == 0:
            members.append(f"{stem}-dlink.o")
    return [*loose, archive(f"{stem}.a", *members)] if members else loose


def relocatable_kernels(path):
    (code,) = read(path)
    for unit in formats.read(code.code, code.code_type).units:
        if not unit.whole_program:
            yield from unit.readable(Arch(80)).symbols.kernels


def test_nothing_is_refused_that_nvlink_accepts_and_keeps_whole(nvcc):
    generator = random.Random(7)
    compared = 0
    for number in range(200):
        paths = random_inputs(generator, nvcc, f"case{number}")
        command = [tool("nvlink"), "-arch=sm_80", *paths, "-o", "theirs.cubin"]
        if subprocess.run(command, capture_output=True).returncode:
            continue
        theirs = ObjectCode.from_cubin(pathlib.Path("theirs.cubin").read_bytes()).info
        # nvlink drops code that is not relocatable, and kernels that the host code does not launch.
        inputs = [code.info for code in read(*paths)]
        if not all(set(info.kernels) <= set(theirs.kernels) for info in inputs if info.kind != "library"):
            continue
        if not all(name in theirs.kernels for name in relocatable_kernels(paths[-1])):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                ours = link(*read(*paths)).info
        except CUDAError as error:
            pytest.fail(f"nvlink took {paths}, but: {error}")
        assert (ours.kernels, ours.defined_symbols) == (theirs.kernels, theirs.defined_symbols), paths
        compared += 1
    assert compared >= 40


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        ("-Iown", {"CPATH": "cpath"}),
        ("-isystem system", {"CPATH": "absent:cpath:own"}),
        ("-isystem system", {"CPLUS_INCLUDE_PATH": "cpath"}),
        ("", {"CPLUS_INCLUDE_PATH": "own", "CPATH": "/usr/include:cpath"}),
        ("", {"CPLUS_INCLUDE_PATH": "own", "CPATH": "absent:"}),
        ("", {"CPLUS_INCLUDE_PATH": "own", "CPATH": ""}),
        ("-Iown", {"CPLUS_INCLUDE_PATH": ":".join(glob.glob("/usr/include/c++/*"))}),
        ("-Iown", {"NVCC_PREPEND_FLAGS": "-Isystem", "NVCC_APPEND_FLAGS": "-Icpath"}),
    ],
    ids=str,
)
def test_the_environment_finds_the_header_that_nvcc_finds(flags, variables, monkeypatch):
    for folder in ("own", "system", "cpath", "."):
        pathlib.Path(folder).mkdir(exist_ok=True)
        pathlib.Path(folder, "v.h").write_text(f'extern "C" __global__ void from_{folder.strip(".")}(int8_t *) {{}}')
    # A cluster's CPATH often has another toolkit, whose headers must not hide the compiler's own.
    pathlib.Path("cpath/library_types.h").write_text("#error from another toolkit")
    pathlib.Path("k.cu").write_text(
        "#include <stdint.h>\n#include <cstdint>\n#include <library_types.h>\n#include <v.h>"
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if "-Icpath" in variables.values():
        pathlib.Path("cpath/library_types.h").unlink()
    line = ["k.cu", "-arch=compute_80", "-ptx", *flags.split(), "-o"]
    subprocess.run([tool("nvcc"), *line, "theirs.ptx"], check=True)
    assert main(["compile", *line, "ours.ptx"]) == 0
    assert ObjectCode.from_file("ours.ptx").info.kernels == ObjectCode.from_file("theirs.ptx").info.kernels
