"""The mistakes that newcomers make first, and what they are told."""

import inspect
import os
import pathlib

import pytest
from support import KERNEL, bare_python, build, needs_no_driver, program

import cudalink
from cudalink import InputError, InputTypeError, Linker, LinkerOptions, Program, ProgramOptions, ToolchainError, errors
from cudalink.utils import Bundle, FileStreamProgramCache, record_bundle


@pytest.mark.parametrize(
    ("mistake", "error", "hint"),
    [
        (lambda: Program("axpy.cu", "c++"), InputError, r"Program.from_file\('axpy.cu'\)"),
        (lambda: program("/my kernels (old)/axpy.cuh"), InputError, "Program.from_file"),
        (lambda: program(b"k.ll", "nvvm"), InputError, "Program.from_file"),
        (lambda: program("k.ptx", "ptx"), InputError, "Program.from_file"),
        (lambda: program(pathlib.Path("axpy.cu")), InputTypeError, "Program.from_file"),
        (lambda: Program(KERNEL, "c++", ["-O3"]), InputTypeError, "from_flags"),
        (lambda: ProgramOptions(cache=True), InputTypeError, r"Pass it to compile\(\)"),
        (lambda: ProgramOptions(include_dirs="."), InputTypeError, "Did you mean 'include_path'"),
        (lambda: program(KERNEL, std=98), InputError, r"std='c\+\+17'"),
        (lambda: Linker(build(KERNEL), LinkerOptions()), InputTypeError, "options=LinkerOptions"),
        (lambda: Linker(program(KERNEL)), InputTypeError, r"compile\(\)"),
        (lambda: Linker("k.ptx"), InputTypeError, "ObjectCode.from_file"),
        (lambda: program(KERNEL, std=17), InputError, r"Write it as std='c\+\+17'"),
        (lambda: program(KERNEL, std="gnu++20"), InputError, r"Write it as std='c\+\+20'"),
        (lambda: ProgramOptions(line_info=True), InputTypeError, "Did you mean 'lineinfo'"),
        (lambda: ProgramOptions(rdc=True), InputTypeError, "Did you mean 'relocatable_device_code'"),
        (lambda: LinkerOptions(maxrregcount=32), InputTypeError, "Did you mean 'max_register_count'"),
        (lambda: LinkerOptions(use_fast_math=True), InputTypeError, "an option of ProgramOptions"),
        (lambda: ProgramOptions(zzz=1), InputTypeError, r"help\(ProgramOptions\)"),
        (lambda: Program(KERNEL, "c++", {"include_paths": "."}), InputTypeError, "Did you mean 'include_path'"),
        (lambda: cudalink.compile_many(None, "cubin"), InputTypeError, "a list of Programs"),
    ],
)
def test_a_mistake_gets_its_hint(mistake, error, hint):
    with pytest.raises(error, match=hint):
        mistake()


@pytest.mark.parametrize("source", ["// see axpy.cu", f"{KERNEL} // axpy.cu", "#define FILE a.cu", "/**/ //a.cu"])
def test_a_source_that_ends_like_a_path_compiles(source):
    assert build(source).code_type == "cubin"


def test_a_header_that_ends_like_a_path_compiles():
    source = 'struct S { int c; }; __global__ void k(S s, int *p) { *p =\n#include "body.h"\n; }'
    assert program(source, headers={"body.h": "s.c"}).compile("cubin").code_type == "cubin"


def test_a_misspelt_attribute_gets_a_warning_and_another_attribute_does_not():
    options = ProgramOptions(arch=80)
    options.owner = "my front end"
    Program(KERNEL, "c++", options)
    options.line_info = True
    with pytest.warns(RuntimeWarning, match="Did you mean 'lineinfo'") as caught:
        Program(KERNEL, "c++", options)
    assert len(caught) == 1


def test_the_options_keep_their_signature():
    assert list(inspect.signature(ProgramOptions).parameters)[:2] == ["name", "arch"]


def test_cache_true_is_the_users_folder_or_the_folder_that_the_environment_names(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    source = f"{KERNEL} // {tmp_path}"
    assert build(source, cache=True).report.origin == "built"
    assert build(source, cache=FileStreamProgramCache()).report.origin == "disk"
    monkeypatch.setenv("CUDALINK_CACHE_DIR", "named")
    cudalink.set_default_cache(True)
    assert [build(source).report.origin for _ in range(2)] == ["built", "disk"]
    assert os.listdir("named")


def test_cache_true_keeps_the_bundles_and_needs_no_package(monkeypatch, tmp_path):
    with record_bundle("kernels.bundle"):
        build(KERNEL)
    assert build(KERNEL, cache=[Bundle("kernels.bundle"), True]).report.origin == "bundle"
    monkeypatch.setenv("CUDALINK_BUNDLE", "kernels.bundle")
    assert build(KERNEL, cache=True).report.origin == "bundle"
    script = f"""from cudalink import Program, ProgramOptions
print(Program({KERNEL!r}, "c++", ProgramOptions(arch=80)).compile("cubin", cache=True).report.origin)"""
    assert bare_python("-c", script, cwd=tmp_path).stdout == "bundle\n"


@needs_no_driver
@pytest.mark.parametrize("use", [lambda code: code.get_kernel("store"), lambda code: code.handle])
def test_loading_with_no_driver(use):
    with pytest.raises(ToolchainError, match="needs a GPU, and no NVIDIA driver was found"):
        use(build(KERNEL))


def test_every_exception_is_public():
    classes = {name for name, value in vars(errors).items() if isinstance(value, type) and issubclass(value, Exception)}
    assert classes - set(cudalink.__all__) == set()
