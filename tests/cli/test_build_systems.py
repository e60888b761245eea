"""The command line where nvcc would stand: its flags, and dependency files."""

import json
import os
import pathlib
import shlex
import shutil
import subprocess
import sys
import time

import pytest
from support import (
    HAS_GPU,
    KERNEL,
    NOISY,
    NVRTC,
    TEMPLATE,
    USES_VALUE,
    build,
    needs,
    needs_link,
    needs_nvfatbin,
)

from cudalink import ObjectCode
from cudalink.backends import nvrtc
from cudalink.cli import main
from cudalink.flags.command import Command, wanted_images

DIVIDES = 'extern "C" __global__ void divide(float *p) { p[0] = p[1] * p[2] + p[3] / sqrtf(p[4]); }'
ODD = "my inc#1$"


@pytest.fixture
def cli(capsys):
    for name, text in {"k.cu": KERNEL, "divide.cu": DIVIDES, "noisy.cu": NOISY, "fill.cu": TEMPLATE}.items():
        pathlib.Path(name).write_text(text)

    def run(line, status=0):
        assert main(["compile", *shlex.split(line)]) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def project():
    os.mkdir(ODD)
    os.mkdir("system")
    pathlib.Path(ODD, "outer.h").write_text('#include "inner.h"\n#include <vendor.h>\n#include <stdint.h>\n')
    pathlib.Path(ODD, "inner.h").write_text("#define VALUE 1\n")
    pathlib.Path("system/vendor.h").touch()
    pathlib.Path("main.cu").write_text(f"#include <outer.h>\n{USES_VALUE}")
    return f"main.cu -I '{ODD}' -isystem system -arch=sm_80"


def test_a_depfile_on_a_miss_on_a_hit_and_with_no_cache(cli, project):
    for cache in ("--cache-dir cache", "--cache-dir cache", ""):
        cli(f"{project} -o out.cubin -MMD -MP {cache}")
        headers = [rf"my\ inc\#1$$/{name}.h" for name in ("inner", "outer")]
        rules = ["out.cubin: " + " \\\n  ".join(["main.cu", *headers]), *(f"{header}:" for header in headers)]
        assert pathlib.Path("out.d").read_text() == "\n\n".join(rules) + "\n"
        os.unlink("out.d")
    cli(f"{project} -o out.cubin -MD -MFall.dep -MT one -MT '$(two)'")
    listed = pathlib.Path("all.dep").read_text()
    assert listed.startswith("one $(two): main.cu")
    assert "system/vendor.h" in listed
    assert "std/cstdint" in listed


@pytest.mark.parametrize("tool", ["make", "ninja"])
def test_a_header_edit_rebuilds(project, tool):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    command = f"{sys.executable} -m cudalink compile {project} -MD -MF out.d -o out.cubin --cache-dir cache"
    command = command.replace("$", "$$")
    pathlib.Path("Makefile").write_text(f"out.cubin: main.cu\n\t{command}\n-include out.d\n")
    rule = f"rule cu\n  command = {command}\n  depfile = out.d\n  deps = gcc\nbuild out.cubin: cu main.cu\n"
    pathlib.Path("build.ninja").write_text(rule)

    def rebuilds():
        return "cudalink" in subprocess.check_output([tool], text=True)

    assert (rebuilds(), rebuilds()) == (True, False)
    # The second edit is a hit.
    for value in (2, 1):
        time.sleep(0.05)
        pathlib.Path(ODD, "inner.h").write_text(f"#define VALUE {value}\n")
        assert (rebuilds(), rebuilds()) == (True, False)
        assert pathlib.Path("out.cubin").read_bytes() == build(USES_VALUE, define_macro={"VALUE": value}).code


def test_a_line_as_cmake_writes_it(cli):
    ignored = "-forward-unknown-to-host-compiler -O3 -g -Xcompiler -fPIC -Xcompiler=-Wall --expt-relaxed-constexpr -m64"
    os.rename("k.cu", "k.txt")
    line = f"{ignored} '--generate-code=arch=compute_80,code=[compute_80,sm_80]' -MD -MT k.ptx -MF k.ptx.d -x cu"
    assert cli(f"{line} -Werror all-warnings -ptx k.txt") == ""
    assert pathlib.Path("k.ptx").read_bytes() == build(KERNEL, "ptx").code.rstrip(b"\0")
    assert cli(f"{line} -cubin k.txt -o k.bin") == ""
    assert pathlib.Path("k.bin").read_bytes() == build(KERNEL).code


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--fmad=false --ftz true", {"fma": False, "ftz": True}),
        ("-prec-div=false --prec-sqrt=false", {"prec_div": False, "prec_sqrt": False}),
        ("-Xptxas -O0,-dlcm=cg", {"ptxas_options": ["-O0", "-dlcm=cg"]}),
        ("-Xnvrtc --use_fast_math", {"use_fast_math": True}),
    ],
)
def test_flags_reach_the_compiler(cli, flags, options):
    cli(f"divide.cu -arch sm_80 -cubin {flags}")
    assert pathlib.Path("divide.cubin").read_bytes() == build(DIVIDES, **options).code != build(DIVIDES).code


def test_warnings(cli):
    assert "never referenced" in cli("noisy.cu -arch=sm_80 -cubin")
    assert cli("noisy.cu -arch=sm_80 -cubin -w") == cli("noisy.cu -arch=sm_80 -cubin -diag-suppress 177,550") == ""
    assert "never referenced" in cli("-Werror noisy.cu -arch=sm_80 -cubin", status=1)


@needs_nvfatbin
@needs_link
def test_gencode_compiles_as_for_its_virtual_architecture(cli):
    pathlib.Path("k.cu").write_text(f"static_assert(__CUDA_ARCH__ == 750 || __CUDA_ARCH__ == 900);\n{KERNEL}")
    cli(
        """k.cu -fatbin -gencode arch=compute_75,code=sm_80 -gencode 'arch=compute_90,code="sm_90,compute_90,lto_90"'"""
    )
    info = ObjectCode.from_file("k.fatbin").info
    assert (info.archs, info.has_ltoir) == (("sm_80", "sm_90"), True)


def test_only_a_cubin_takes_on_the_family_of_its_source():
    command = Command("link", {}, gencodes=["arch=compute_100f,code=[sm_103,compute_103,lto_103]"])
    assert [str(one.arch) for one in wanted_images(command, "fatbin")] == ["sm_103f", "compute_103", "sm_103"]


@needs_nvfatbin
@needs(NVRTC >= (13, 0), "an nvFatbin that knows every architecture")
def test_all_and_all_major(cli):
    cli("k.cu -fatbin -arch=all")
    assert ObjectCode.from_file("k.fatbin").info.archs == tuple(f"sm_{number}" for number in nvrtc.supported_archs())
    cli("k.cu -fatbin -arch=all-major")
    assert ObjectCode.from_file("k.fatbin").info.archs == ("sm_75", "sm_80", "sm_90", "sm_100", "sm_110", "sm_120")


def test_native(cli):
    if HAS_GPU:
        cli("k.cu -cubin -arch=native")
        assert pathlib.Path("k.cubin").read_bytes() == build(KERNEL, arch=None).code
    else:
        assert "needs a GPU" in cli("k.cu -cubin -arch=native", status=2)


def test_name_expressions(cli):
    printed = cli("fill.cu -arch=sm_80 -cubin --name-expression 'fill<3>'")
    assert json.loads(printed) == {"fill<3>": "_Z4fillILi3EEvPi"}
    assert ObjectCode.from_file("fill.cubin").info.kernels == ("_Z4fillILi3EEvPi",)
    assert cli("fill.cu -arch=sm_80 -cubin --name-expression 'fill<3>' --lowered-names names.json") == ""
    assert pathlib.Path("names.json").read_text() == printed


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("-c -o k.o", "-c makes host code"),
        ("-dc -o k.o", "-dc makes host code"),
        ("-o k.o", "no host objects"),
        ("-cubin --frobnicate", "--frobnicate"),
        ("-ptx -o k.cubin", "both cubin and ptx"),
        ("-cubin -MD -MF k.cu", "also an input"),
        ("-fatbin -gencode arch=compute_90,code=sm_80", "cannot be made into sm_80"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(cli, flags, says):
    assert says in cli(f"k.cu -arch=sm_80 {flags}", status=2)
    assert pathlib.Path("k.cu").read_text() == KERNEL
