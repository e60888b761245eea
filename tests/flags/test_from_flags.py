"""`ProgramOptions.from_flags`. Its oracles are `as_bytes` for NVRTC's flags, and the command line for nvcc's."""

import pathlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import define

from cudalink import InputError, InputTypeError, Program, ProgramOptions
from cudalink.cli import main
from cudalink.options import table

SAMPLES = {
    table.SWITCH: [True],
    table.BOOLEAN: [True, False],
    table.NUMBER: [32],
    table.THREADS: [0, 4],
    table.REPORT_FILE: ["times.csv"],
    table.TEXT: ["some file"],
    table.DIALECT: ["c++20"],
    table.TEXTS: ["first", ["first", "second one"]],
    table.MACROS: ["A", ["A=1", "TYPES=int,float", "T=Pair<1, 2>", 'S="a b"']],
    table.ASSEMBLER_FLAGS: ["-v"],
    table.ARCH: ["sm_90a", "compute_80"],
}
OWN_SAMPLES = {
    "optimization_info": ["inline"],
    "ofast_compile": ["max"],
    "use_bundled_headers": [True],
    "relocatable_device_code": [True],
    "undefine_macro": ["U"],
    "diag_warn": [177],
    "diag_suppress": [[550, 186]],
}
# nvcc's flag for a whole program stands for more flags than NVRTC's.
VALUES = {
    field: OWN_SAMPLES.get(field) or SAMPLES[row.kind]
    for field, row in table.rows_of(ProgramOptions).items()
    if "NVRTC" in row.spellings and field != "extensible_whole_program"
}


def flags_of(options):
    return options.as_bytes("nvrtc")


@given(st.fixed_dictionaries({}, optional={field: st.sampled_from(values) for field, values in VALUES.items()}))
def test_nvrtcs_flags_give_the_options_that_they_came_from(fields):
    flags = flags_of(ProgramOptions(**{"arch": "sm_80"} | fields))
    assert flags_of(ProgramOptions.from_flags(flags)) == flags


@pytest.mark.parametrize(
    "flags",
    [
        ["-O3", "--use_fast_math", "-std=c++17", "-Xcompiler", "-fPIC,-DVALUE=3", "--expt-relaxed-constexpr"],
        ["-DVALUE=1", "-UVALUE", "-D", "VALUE=2", "-rdc=true", "-maxrregcount", "32", "-Xptxas", "-O1"],
        ["-isystem", "include", "-include", "value.h", "--fmad=false", "-lineinfo"],
    ],
)
def test_nvccs_flags_give_the_command_lines_code(flags):
    define("include/value.h", 5)
    pathlib.Path("k.cu").write_text("__global__ void k(float *x) { *x = x[1] / VALUE * x[2] + x[3]; }")
    flags = [*flags, "-gencode", "arch=compute_80,code=sm_80"]
    assert main(["compile", "k.cu", "-o", "k.cubin", *flags]) == 0
    code = Program.from_file("k.cu", ProgramOptions.from_flags(flags)).compile("cubin")
    assert code.code == pathlib.Path("k.cubin").read_bytes()


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ([], {}),
        (["-c", "-o", "k.o", "-ptx", "", "-arch=native"], {}),
        (["-dc", "-default-device"], {"relocatable_device_code": True, "device_as_default_execution_space": True}),
        (["-dlto", "-minimal"], {"link_time_optimization": True, "minimal": True}),
        (["-I my folder", b"-Iother", "-I", pathlib.Path("third")], {"include_path": ["my folder", "other", "third"]}),
        (["-arch=sm_80", "--gpu-architecture", "sm_90"], {"arch": "sm_90"}),
        (["-gencode arch=compute_90a,code=[sm_90a,compute_90a]"], {"arch": "sm_90a"}),
        (["-gencode=arch=compute_90,code=compute_90"], {"arch": "compute_90"}),
        (["-arch=lto_90"], {"arch": "sm_90", "link_time_optimization": True}),
        (["-gencode=arch=compute_90,code=lto_90"], {"arch": "sm_90", "link_time_optimization": True}),
        (["-DA=1,B=2", "-DC,D", "-DE=F\\,G"], {"define_macro": ["A=1", "B=2", "C", "D", "E=F,G"]}),
        (["--warning-as-error=all-warnings"], {"warnings_as_errors": True}),
        (["-Xnvrtc", "--unheard-of"], {"extra_flags": ["--unheard-of"]}),
    ],
)
def test_spellings(flags, fields):
    assert ProgramOptions.from_flags(flags) == ProgramOptions(**fields)


def test_keywords_replace_flags():
    flags = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=sm_90", "-ftz=true"]
    with pytest.raises(InputError, match=r"several architectures \(sm_80, sm_90\).*arch=None"):
        ProgramOptions.from_flags(flags)
    assert ProgramOptions.from_flags(flags, arch=None, ftz=False, name="k") == ProgramOptions(ftz=False, name="k")


def test_the_environment_is_not_read(monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-G")
    monkeypatch.setenv("CPATH", ".")
    assert ProgramOptions.from_flags([]) == ProgramOptions()


@pytest.mark.parametrize(
    ("flags", "error", "message"),
    [
        (["--use_fastmath"], InputError, "Did you mean --use_fast_math"),
        (["--device-int-128"], InputError, "Did you mean --device-int128"),
        (["--maxrregcount=many"], InputError, "a whole number"),
        (["-I"], InputError, "needs a value"),
        (["-E"], InputError, "only preprocesses"),
        (["k.cu"], InputError, "Program.from_file"),
        (["--name-expression=k<1>"], InputError, "not an option of a Program"),
        (["--help"], InputError, "not an option of a Program"),
        (["-DDIMS=NX,NY"], InputError, "write --define-macro=DIMS=NX,NY"),
        (["-D", "DIMS=NX,NY"], InputError, "one macro for NVRTC"),
        ("-O3 -G", InputTypeError, "shlex.split"),
        (None, InputTypeError, "a list of strings"),
        ([None], InputTypeError, "flags takes a str"),
    ],
)
def test_misuse(flags, error, message):
    with pytest.raises(error, match=message):
        ProgramOptions.from_flags(flags)
