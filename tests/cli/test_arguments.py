"""How compile and link read their words, where nvcc is not the judge: errors, warnings and our own spellings."""

import os
import pathlib
import re
import shlex
import subprocess
import sys

import pytest
from support import CALLEE, CALLER, KERNEL, NOISY, NVRTC, USES_VALUE, build, needs, needs_link, needs_nvfatbin

from cudalink import ObjectCode, __version__
from cudalink.backends import nvfatbin
from cudalink.backends.base import NativeFailure
from cudalink.backends.nvjitlink import NvJitLink
from cudalink.backends.nvrtc import Nvrtc
from cudalink.cli import main
from cudalink.flags import reading
from cudalink.flags.command import Command
from cudalink.flags.table import BY_NAME, FLAGS, SECTIONS
from cudalink.nvcc import STANDARD_FOLDER
from cudalink.options.linker import LinkerOptions
from cudalink.options.program import ProgramOptions
from cudalink.options.table import rows_of
from cudalink.toolchain import toolkit


@pytest.fixture
def cli(capsys):
    sources = {"k.cu": KERNEL, "value.cu": USES_VALUE, "noisy.cu": NOISY, "caller.cu": CALLER, "callee.cu": CALLEE}
    for name, text in sources.items():
        pathlib.Path(name).write_text(text)

    def run(line, status=0):
        assert main(shlex.split(line)) == status
        return "".join(capsys.readouterr())

    return run


def read(line):
    return reading.read_command("compile", shlex.split(line))


def test_no_name_has_two_rows():
    assert len(BY_NAME) == sum(len(flag.names.split()) for flag in FLAGS)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_each_honoured_flag_ends_in_a_field_that_exists():
    options = {*rows_of(ProgramOptions), *rows_of(LinkerOptions)} - set(Command._fields)
    pathlib.Path("1").touch()
    for flag in (flag for section in SECTIONS.values() for flag in section):
        shown = flag.value.shown if flag.value else ""
        value = shown.split("|")[0] if shown.islower() else "1" if shown else ""
        assert set(read(f"{flag.names.split()[0]} {value}").options) <= options


@pytest.mark.parametrize("command", ["compile", "link"])
def test_help_names_every_flag(cli, command):
    words = cli(f"{command} --help").replace(",", " ").split()
    assert words[:3] == ["usage:", "cudalink", command]
    assert {flag.names.split()[0] for flag in FLAGS} <= set(words)
    assert cli(f"{command} -V") == f"cudalink {__version__}\n"


@pytest.mark.parametrize(
    ("line", "means"),
    [
        ("-j4 -xcu", "--jobs 4 -x cu"),
        ("-oout.cubin", "-o out.cubin"),
        ("-odir/out.ptx", "-o dir/out.ptx"),
        ("-obuild/out", "-o build/out"),
        ("-o-", "-o -"),
        ("-MFa.d -MTa -isystemdir", "-MF a.d -MT a -isystem dir"),
        ("-rdc k.cu -Werror more.cu", "k.cu more.cu -rdc=true -Werror=all-warnings"),
        ("-rdc false -Werror=", "-rdc=false -Werror all-warnings"),
        ("-lto -tile", "-dlto --enable-tile"),
        ("-Os -fPIC -Wall -Wextra -m64 -t 4 -std= -maxrregcount=0 -Ofc=0 -Xcudafe --display_error_number", ""),
    ],
)
def test_spellings_of_its_own(line, means):
    assert read(line) == read(means)


def test_all_words_after_two_dashes_are_files():
    assert read("a.cu -- -G.cu --").files == ["a.cu", "-G.cu", "--"]


def test_a_definition_after_an_undefine_replaces_the_earlier_one():
    options = read("-DA=4 -DB -UA -UC -DA=5").options
    assert (options["define_macro"], options["undefine_macro"]) == (["B", "A=5"], ["C"])


@pytest.mark.parametrize(
    "definition",
    ["T=Pair<1,2>", "T=Tuple<a,b,c>", "F(a,b)=a+b", "L={1, 2}", "C=','", "L=for(i=0,j=0;;)", r'S="a\n\"b\""', "P={}"],
)
def test_a_macro_that_only_works_whole_stays_whole(definition):
    for flag in (f"-D{definition}", f"--define-macro={definition}"):
        assert reading.read_command("compile", [flag]).options["define_macro"] == [definition]


def test_a_path_with_a_comma():
    assert read("-Ia,b").include_path == ["a", "b"]
    assert read(r"-I'a\,b'").include_path == ["a,b"]
    os.mkdir("a,b")
    assert read("-Ia,b").include_path == read("-isystem a,b").system_include == ["a,b"]
    pathlib.Path("a,b/c,d.h").touch()
    for way in ("-Ia,b", "-isystem a,b", "a,b/k.cu"):
        assert read(f"-include c,d.h {way}").options["pre_include"] == ["c,d.h"]
    os.mkdir("a")
    os.mkdir("b")
    assert read("-Ia,b").include_path == ["a", "b"]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("-objtmp", "-objtmp is not a flag of cudalink or of nvcc. Did you mean -objtemp?"),
        ("-maxrreg=32", "Did you mean -maxrregcount? cudalink compile --help"),
        ("-oout", "write -o out."),
        ("-optfflags.txt", "-optfflags.txt is not a flag"),
        ("-", "'-' does not exist"),
        ("-arch=lto_80", "-arch=lto_80 needs an output"),
        ("-G=1", "-G takes no value"),
        ("-I", "-I needs a value: DIR"),
        ("-ftz=1", "-ftz takes true or false, not '1'"),
        ("-j -1", "-j takes a whole number"),
        ("-o ''", "Name the output"),
        ("-gencode arch=compute_80", "-gencode takes"),
        ("-arch=80,86 -code=sm_86", "exactly one -arch"),
    ],
)
def test_misuse(cli, flags, says):
    assert says in cli(f"compile k.cu -cubin {flags}", status=2)
    assert not [name for name in os.listdir() if not name.endswith(".cu")]


def test_inputs_that_do_not_fit_the_command(cli):
    cli("compile k.cu -cubin -arch=sm_80")
    assert "not a source. Use: cudalink link" in cli("compile k.cubin -arch=sm_80 -o out.cubin", status=2)
    line = "link caller.cu callee.cu -arch=sm_80 -cubin --name-expression f"
    assert "exactly one C++ source" in cli(line, status=2)


def test_help_shows_values_and_what_is_refused(cli):
    honoured, rest = cli("compile --help").split("flags that are ignored:")
    ignored, refused = map(str.split, rest.split("flags that are refused:"))
    assert re.search(r"(?m)^  -maxrregcount N +register limit$", honoured)
    assert "-rdc, --relocatable-device-code [true|false]\n" in honoured
    assert ("-g" in ignored, "-c" in ignored, "-g" in refused, "-c" in refused) == (True, False, False, True)


@needs_link
def test_floating_point_flags_reach_the_link_of_a_ptx_file(cli, mocker):
    cli("compile k.cu -ptx -arch=sm_80")
    run = mocker.spy(NvJitLink, "run")
    cli("link k.ptx -arch=sm_80 -cubin --fmad=false")
    assert run.call_args.args[1].settings.get("fma") is False


def test_a_folder_of_the_toolkit_that_is_given_with_i_counts_as_ones_own(cli):
    pathlib.Path("k.cu").write_text(f"#include <stdint.h>\n{KERNEL}")
    for flags in ("", f"-I {shlex.quote(STANDARD_FOLDER)}"):
        cli(f"compile k.cu -cubin -arch=sm_80 -MMD {flags}")
        assert ("stdint.h" in pathlib.Path("k.d").read_text()) == bool(flags)


def test_no_file(cli):
    assert "Name a FILE to link" in cli("link -cubin", status=2)


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("-lcudart", "-lcudart is ignored: no library"),
        ("-keep", "-keep is ignored"),
        ("-Werror reorder,return-type", "-Werror return-type is ignored"),
        ("-Xcompiler -fPIC,-funsigned-char", "warning: -funsigned-char is ignored"),
        ("-Xcompiler '-iquote inc -imacros m.h'", "-iquote inc -imacros m.h is ignored"),
        (r"-Xcompiler '-Wp\,-DA'", "-Wp,-DA is ignored"),
        ("-Xcompiler -include", "-include is ignored"),
        ('-Xcompiler "-fo\'o"', "-fo'o is ignored"),
        ("-forward-unknown-to-host-compiler -fopenmp", "-fopenmp is ignored"),
        ("-arch=sm_90 -arch=sm_80", "Only the last architecture counts, which is sm_80"),
    ],
)
def test_what_may_be_missed_is_warned_of(cli, flags, says):
    assert says in cli(f"compile k.cu -cubin -arch=sm_80 {flags}")
    assert pathlib.Path("k.cubin").read_bytes() == build(KERNEL).code


def test_what_cannot_matter_is_not(cli):
    host = "-fPIC,-Wall,-Wno-psabi,-O2,-g3,-pthread,-fvisibility=hidden,-fno-strict-aliasing,/EHsc,-MDd,/W4"
    assert cli(f"compile k.cu -cubin -arch=sm_80 -arch=sm_80 -t4 -objtemp -Llib -Xcompiler {host}") == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_options_files_as_people_save_them(encoding, newline):
    pathlib.Path("flags").write_text('-I"my é" \\\n-DA=1\n', encoding=encoding, newline=newline)
    assert read("--options-file flags")._replace(options_files=[]) == read("-I'my é' -DA=1")


@pytest.mark.posix
@pytest.mark.usefixtures("cli")
def test_an_options_file_names_the_same_folder_in_any_locale():
    os.mkdir("é")
    pathlib.Path("é/value.h").write_text("#define VALUE 1")
    pathlib.Path("flags").write_text("-Ié -include value.h", encoding="utf-8")
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "cudalink", "compile", "value.cu", "-cubin", "-arch=sm_80", "-optf", "flags"]
    subprocess.run(command, env=os.environ | ascii_locale, check=True)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("-optf absent", "In 'flags': 'absent' does not exist"),
        ("-optf .", "'.' is not a file"),
        ("-optf other", "In 'flags': In 'other': The options file './flags' includes itself"),
        ('-DA="1', "'flags' has a double quote that is never closed"),
        ("-DA=1 -DB\0=2", "'flags' has a NUL byte"),
        ("-I", "In 'flags': -I needs a value"),
    ],
)
def test_a_faulty_options_file(cli, text, says):
    pathlib.Path("flags").write_text(text)
    pathlib.Path("other").write_text("-optf ./flags")
    assert says in cli("compile -optf flags k.cu -cubin", status=2)


def test_system_headers_are_quiet_on_a_hit_too(cli):
    os.mkdir("vendor")
    pathlib.Path("vendor/v.h").write_text(
        "[[deprecated]] __device__ int o();\n__device__ inline int v() { return o(); }"
    )
    pathlib.Path("k.cu").write_text(f"#include <v.h>\n{KERNEL}")
    pathlib.Path("noisy.cu").write_text(f"#include <v.h>\n{NOISY}")
    line = "-cubin -arch=sm_80 -isystem vendor -Werror all-warnings --cache-dir cache"
    for _ in range(2):
        assert cli(f"compile k.cu {line}") == ""
        report = cli(f"compile noisy.cu {line}", status=1)
        assert "'noisy.cu' has warnings" in report
        assert "noisy.cu(2): warning" in report
        assert "v.h" not in report
        assert not os.path.exists("noisy.cubin")
    assert cli(f"compile k.cu {line} -res-usage").startswith("ptxas info")


def test_a_note_goes_with_its_warning(cli):
    os.mkdir("vendor")
    pathlib.Path("vendor/v.h").write_text("[[deprecated]] __device__ inline int old() { return 1; }")
    pathlib.Path("k.cu").write_text("#include <v.h>\n__global__ void k(int *p) { *p = old(); }")
    line = "compile k.cu -cubin -arch=sm_80"
    assert cli(f"{line} -isystem vendor") == cli(f"{line} -I vendor") != ""


def test_own_headers_below_a_system_folder_are_listed(cli):
    pathlib.Path("first.h").write_text('#pragma once\n#include "second.h"')
    pathlib.Path("second.h").write_text('#pragma once\n#include "first.h"')
    cli("compile k.cu -cubin -arch=sm_80 -MMD -isystem . -include first.h")
    assert {"first.h", "second.h"} <= set(map(os.path.basename, pathlib.Path("k.d").read_text().split()))


def test_flags_about_diagnostics_keep_the_cache(cli):
    pathlib.Path("noisy.cu").write_text(f"#include <stdint.h>\n{NOISY}")
    flags = "-Xcudafe --diag_suppress=declared_but_not_referenced -Wconversion -ftemplate-depth=99 -Werror"
    assert cli(f"compile noisy.cu -cubin -arch=sm_80 {flags} -MD --cache-dir cache") == ""
    assert "stdint.h" in pathlib.Path("noisy.d").read_text()
    assert "entries:  0" not in cli("cache info --cache-dir cache")


def test_the_depth_of_templates(cli):
    deep = "template <int N> struct D : D<N - 1> {}; template <> struct D<0> {}; static_assert(sizeof(D<600>));"
    pathlib.Path("k.cu").write_text(deep + KERNEL)
    assert "excessive recursion" in cli("compile k.cu -cubin -arch=sm_80", status=1)
    assert cli("compile k.cu -cubin -arch=sm_80 -ftemplate-depth=700") == ""


@needs_link
@needs(NVRTC >= (12, 9), "a toolkit with these flags")
def test_flags_that_leave_no_mark_reach_the_libraries(cli, mocker):
    compiles = mocker.spy(Nvrtc, "flags")
    links = mocker.spy(NvJitLink, "flags")
    flags = (
        "-Ofc=min -split-compile=0 -split-compile-extended=2 -gen-opt-lto -extra-device-vectorization -frandom-seed=7"
    )
    cli(f"link caller.cu callee.cu -dlto -j1 -arch=sm_80 -o out.cubin {flags}")
    for_nvrtc = {"--Ofast-compile=min", "--split-compile=0", "--gen-opt-lto", "--extra-device-vectorization"}
    assert {flag.text for flag in compiles.spy_return} >= {*for_nvrtc, "--frandom-seed=7"}
    assert {flag.text for flag in links.spy_return} >= {"-Ofc=min", "-split-compile=0", "-split-compile-extended=2"}


@needs_link
@needs(NVRTC >= (12, 9), "a toolkit with this flag")
def test_jump_tables_are_made_under_lto_too(cli):
    cases = " ".join(f"case {n}: p[{n * n}] = p[{n}] + {n}; p[{n + 9}] = {n}; break;" for n in range(8))
    pathlib.Path("k.cu").write_text(f"__global__ void k(volatile int *p) {{ switch (p[0]) {{ {cases} }} }}")
    for density, has_table in ((101, False), (7, True)):
        cli(f"link k.cu -dlto -arch=sm_80 -ptx -jtd {density}")
        assert ("brx.idx" in pathlib.Path("k.ptx").read_text()) == has_table


def test_an_older_virtual_architecture_needs_no_link(cli):
    checks = "#ifdef __CUDACC_RDC__\n#error\n#endif\nstatic_assert(__CUDA_ARCH__ == 750);\n"
    pathlib.Path("k.cu").write_text(checks + KERNEL)
    assert cli("compile k.cu -cubin -gencode code=[sm_86,lto_86],arch=compute_75 -Werror") == ""
    info = ObjectCode.from_file("k.cubin").info
    assert (info.archs, info.relocatable) == (("sm_86",), False)


@needs(NVRTC >= (13, 3) and toolkit.find_tileiras(), "the tile extra")
def test_tile_kernels_are_not_passed_off_as_a_newer_architecture(cli):
    pathlib.Path("k.cu").write_text("__tile_global__ void k() {}")
    assert "has tile kernels" in cli("compile k.cu --tile -cubin -gencode arch=compute_80,code=sm_86", status=1)


@needs_nvfatbin
def test_with_code_only_the_last_architecture_counts_in_a_fatbin_too(cli):
    assert "which is compute_80" in cli("compile k.cu -fatbin -arch=compute_75 -arch=compute_80 -code=sm_86")
    assert ObjectCode.from_file("k.fatbin").info.archs == ("sm_86",)


@needs_nvfatbin
def test_a_fatbin_asks_for_the_flags_of_ptx_only_if_it_has_some(cli, mocker):
    """A bundle that was recorded before PTX had flags still answers for the others."""
    packs = mocker.spy(nvfatbin, "_pack")
    cli("compile k.cu -fatbin -arch=sm_80 -lineinfo")
    assert packs.call_args.args[-1] == nvfatbin.Packing()


@needs_nvfatbin
def test_a_flag_that_nvfatbin_refuses_is_named(cli, mocker):
    mocker.patch.object(nvfatbin, "_pack", side_effect=NativeFailure(1, "NVFATBIN_ERROR_UNRECOGNIZED_OPTION"))
    assert "refused -compress-mode=size" in cli("compile k.cu -fatbin -arch=sm_80 -compress-mode size", status=1)


@needs_nvfatbin
def test_a_bundle_tells_fatbins_apart_by_the_flags_of_their_ptx(cli, monkeypatch):
    line = "compile k.cu -arch=compute_80 -Xptxas -O{0} -o {0}.fatbin"
    for level in (1, 2):
        cli(f"bundle record -o b -- {shlex.quote(sys.executable)} -m cudalink {line.format(level)}")
    monkeypatch.setenv("CUDALINK_BUNDLE", "b")
    for level in (1, 2):
        cli(line.format(level))
        assert f"-O{level}".encode() in pathlib.Path(f"{level}.fatbin").read_bytes()


@needs_link
@needs_nvfatbin
def test_lines_of_the_second_release_give_its_bytes_from_its_cache(cli, second_release):
    """That release skipped no host code. With skipping, a source means what it means to nvcc, and is built again."""
    lines = [
        "compile value.cu -DVALUE=1 -UOTHER -DMORE -I. -isystem inc -diag-suppress 177,550 --arch 80 -oa.cubin",
        "link caller.cu callee.cu -lto -j1 -use_fast_math -Xptxas -O1 -Werror --arch 80 --arch 86 -o b.fatbin",
    ]
    for line in lines:
        command = [sys.executable, "-m", "cudalink", *line.split(), "--cache-dir", "cache"]
        subprocess.run(command, env=os.environ | second_release, check=True)
    outputs = {path: path.read_bytes() for path in map(pathlib.Path, ("a.cubin", "b.fatbin"))}
    entries = cli("cache info --cache-dir cache")
    for line, (path, made) in zip(lines, outputs.items(), strict=True):
        path.unlink()
        cli(f"{line} --skip-host-code=false --cache-dir cache")
        assert path.read_bytes() == made
    assert cli("cache info --cache-dir cache") == entries


def test_nvccs_variables_surround_the_line(monkeypatch):
    monkeypatch.setenv("NVCC_PREPEND_FLAGS", '-DA=1 -I"first folder" --fmad=false -ftz=true -ccbin g++')
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-UB -Ilast\t-ftz=false")
    command = read("-DB -Iown --fmad=true -ftz=true -- k.cu")
    monkeypatch.delenv("NVCC_PREPEND_FLAGS")
    monkeypatch.delenv("NVCC_APPEND_FLAGS")
    expected = read('-DA=1 -I"first folder" -DB -Iown --fmad=true -UB -Ilast -ftz=false -- k.cu')
    assert command == expected


@pytest.mark.parametrize(
    ("flags", "says"), [("--odd", "NVCC_APPEND_FLAGS adds: --odd"), ('"', "NVCC_APPEND_FLAGS has a")]
)
def test_a_fault_in_such_a_variable_is_blamed_on_it(cli, monkeypatch, flags, says):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", flags)
    assert says in cli("compile k.cu --arch 80 -o k.ptx", status=2)


@pytest.mark.parametrize("copies", [1, 2])
def test_options_files_have_a_limit(cli, copies):
    for number in range(2000):
        pathlib.Path(f"{number}").write_text(f"-optf {number + 1} " * copies)
    pathlib.Path("2000").write_text("-DDEEP")
    message = cli(f"compile k.cu -optf {0 if copies == 1 else 1960}", status=2)
    assert "More than 100 options files" in message
    assert len(message) < 200
    assert read(f"-optf {1901 if copies == 1 else 1996}").options["define_macro"][0] == "DEEP"
