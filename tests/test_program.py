import io
import pathlib
import pickle
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    IR_HEAD,
    KERNEL,
    NOISY,
    NVRTC,
    TEMPLATE,
    USES_VALUE,
    build,
    ir,
    link,
    needs,
    needs_cccl,
    needs_link,
    needs_nvjitlink,
    needs_nvvm,
    program,
    ptx,
    python,
)

from cudalink import CompileError, CUDAError, Diagnostic, InputError, NVRTCError, ObjectCode, Program, files
from cudalink.toolchain import libraries, toolkit

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be, no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "latin-1": lambda text: text.encode("latin-1"),
    "trailing nul": lambda text: text.encode() + b"\0",
}


def test_a_program_is_reusable_until_closed():
    with program(TEMPLATE, name="fill.cu") as compiled:
        cubin, text = compiled.compile("cubin", ["fill<1>"]), compiled.compile("PTX", "fill<2>")
        assert int(compiled.handle)
    assert (cubin.name, cubin.symbol_mapping) == ("fill.cu", {"fill<1>": b"_Z4fillILi1EEvPi"})
    assert text.info.kernels == ("_Z4fillILi2EEvPi",)
    assert compiled.is_closed
    with pytest.raises(RuntimeError, match="closed"):
        compiled.compile("cubin")


def test_threads_share_a_program():
    shared = program(TEMPLATE)
    with ThreadPoolExecutor(4) as pool:
        kernels = list(pool.map(lambda n: shared.compile("cubin", [f"fill<{n}>"]).info.kernels, range(8)))
    assert kernels == [(f"_Z4fillILi{n}EEvPi",) for n in range(8)]


def test_logs_are_clean_and_written_only_when_there_are_any(mocker):
    logs = mocker.Mock()
    build(KERNEL, logs=logs)
    logs.write.assert_not_called()
    build(NOISY, logs=(logs := io.StringIO()))
    assert "never referenced" in logs.getvalue()
    assert "\0" not in logs.getvalue()


def test_a_target_implies_its_flag():
    assert build(KERNEL, "ltoir").code == build(KERNEL, "ltoir", link_time_optimization=True).code


@pytest.mark.parametrize(
    ("target", "options", "says"),
    [
        ("ltoir", {"link_time_optimization": False}, "contradicts"),
        ("cubin", {"link_time_optimization": True}, "contradicts"),
        ("ptx", {"link_time_optimization": True}, "contradicts"),
        ("cubin", {"arch": "compute_80"}, "use sm_80"),
        ("fatbin", {}, "Unsupported target_type"),
    ],
)
def test_contradictions(target, options, says):
    with pytest.raises(ValueError, match=says):
        build(KERNEL, target, **options)


def test_no_output_is_an_error():
    with pytest.raises(CompileError, match="gave no cubin"):
        build(KERNEL, extra_flags="--optix-ir")


def test_an_empty_source_warns():
    with pytest.warns(RuntimeWarning, match="'blank' is empty"):
        assert build("", name="blank").info.kernels == ()


def test_bad_arguments():
    for error, call in [
        (RuntimeError, lambda: program(KERNEL, "rust")),
        (TypeError, lambda: program(12)),
        (TypeError, lambda: Program(KERNEL, "c++", 3)),
        (TypeError, lambda: build(KERNEL, names=[3])),
        (TypeError, lambda: build(KERNEL, cache=3)),
        (ValueError, lambda: program(" \n", "nvvm")),
        (ValueError, lambda: program(build(KERNEL).code)),
        (ValueError, lambda: program(KERNEL, extra_sources=[("a", "b")])),
    ]:
        with pytest.raises(error) as caught:
            call()
        assert isinstance(caught.value, CUDAError)


def test_a_compile_error_has_diagnostics_and_pickles_whole():
    with pytest.raises(NVRTCError, match="NVRTC_ERROR_COMPILATION") as caught:
        build(f"{NOISY}\n__global__ void bad() {{ nope(); }}", name="my (new) file.cu")
    error = pickle.loads(pickle.dumps(caught.value))
    assert Diagnostic("my (new) file.cu", 2, "error", 'identifier "nope" is undefined') in error.diagnostics
    assert {(d.line, d.severity) for d in error.diagnostics} == {(1, "warning"), (2, "error")}
    assert (type(error), str(error), error.log) == (NVRTCError, str(caught.value), caught.value.log)
    assert libraries.load("nvrtc").path in str(error)


def test_a_missing_header_gets_its_remedy():
    with pytest.raises(NVRTCError, match="include_path"):
        build(f"#include <mine.h>\n{KERNEL}")


@pytest.mark.parametrize("arch", ["sm_35", "sm_999", "sm_80a"])
@pytest.mark.parametrize("language", ["c++", pytest.param("nvvm", marks=needs_nvvm)])
def test_an_unsupported_arch_gives_the_range(arch, language):
    with pytest.raises(CompileError, match=rf"{arch[3:]} is not supported by \w+ 1\d\.\d .* knows sm_\d+ to sm_\d+"):
        build(KERNEL if language == "c++" else ir(), "ptx", language, arch=arch)


@needs(NVRTC < (13, 3), "an older NVRTC")
def test_an_option_newer_than_nvrtc():
    with pytest.raises(NVRTCError, match=r"use_bundled_headers.*needs CUDA 13.3.*NVRTC {}\.{}".format(*NVRTC)):
        build(KERNEL, use_bundled_headers=True)


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize(
    ("language", "text", "target"),
    [
        ("c++", f"// naïve\n{KERNEL}\n", "cubin"),
        pytest.param("nvvm", f"; naïve\n{ir()}", "ptx", marks=needs_nvvm),
        pytest.param("ptx", f"// naïve\n{ptx().decode()}", "cubin", marks=needs_nvjitlink),
    ],
    ids=["c++", "nvvm", "ptx"],
)
def test_text_as_people_save_it(form, language, text, target):
    assert build(SAVED_AS[form](text), target, language) == build(text.replace("ï", "i"), target, language)


@pytest.mark.parametrize("language", ["c++", "nvvm", "ptx"])
def test_text_after_a_nul_is_refused(language):
    with pytest.raises(InputError, match="'lossy' has a NUL byte on line 2"):
        program("first\nsecond\0third", language, name="lossy")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\xef\xbb\xbf#define VALUE 2\n", "byte-order mark"),
        ("#define VALUE 2\n".encode("utf-16"), "UTF-16"),
        (b"#define VALUE 1\n// new\r#undef VALUE\r#define VALUE 2\r", "carriage return"),
        (b"#define VALUE 1\n\0#undef VALUE\n#define VALUE 2\n", "NUL"),
    ],
)
def test_a_header_that_nvrtc_would_misread_is_refused(content, cause):
    pathlib.Path("value.h").write_bytes(content)
    with pytest.raises(InputError, match=f"value.h.*{cause}"):
        build(f'#include "value.h"\n{USES_VALUE}')


def test_headers_in_memory_and_in_awkward_folders(tmp_path):
    folder = tmp_path / "my héaders, v=2"
    folder.mkdir()
    (folder / "outer.h").write_bytes(b'#include "inner.h"\r\n')
    result = build(
        f"#include <outer.h>\n{USES_VALUE}", include_path=folder, headers={"inner.h": "\ufeff#define VALUE 7"}
    )
    assert result.code == build(USES_VALUE, define_macro="VALUE=7").code


@needs_cccl
@pytest.mark.parametrize("header", ["cuda_fp16.h", "cooperative_groups.h", "cuda/std/cstdint", "mma.h"])
def test_toolkit_headers_need_no_option(header):
    assert build(f"#include <{header}>\n{KERNEL}").info.kernels == ("store",)


@needs_cccl
def test_the_users_paths_come_first(tmp_path):
    (tmp_path / "cuda_fp16.h").write_text("#define VALUE 3")
    assert build(f"#include <cuda_fp16.h>\n{USES_VALUE}", include_path=tmp_path).info.kernels == ("store",)


def test_a_source_without_includes_looks_for_no_headers(mocker):
    looks = mocker.spy(toolkit, "toolkit_dirs")
    build(KERNEL)
    assert looks.call_count == 0


@needs(NVRTC >= (12, 8), "PCH")
def test_pch_is_reused_and_sees_edits():
    statuses = []
    for value in (1, 1, 2, 2, 1):
        pathlib.Path("value.h").write_text(f"constexpr int VALUE = {value};\n")
        compiled = program(f'#include "value.h"\n{USES_VALUE}', pch=True, no_cache=NVRTC >= (12, 9))
        assert compiled.compile("cubin").code == build(f'#include "value.h"\n{USES_VALUE}').code
        statuses.append(compiled.pch_status)
    assert statuses == ["created", "not_attempted", "created", "not_attempted", "created"]
    assert not list(pathlib.Path().glob("*.pch"))


@needs(NVRTC >= (12, 8), "PCH")
def test_an_explicit_pch_is_refused_once_stale():
    source, header = f'#include "value.h"\n{USES_VALUE}', pathlib.Path("value.h")
    header.write_text("constexpr int VALUE = 1;\n")
    creator = program(source, create_pch="mine.pch", no_cache=NVRTC >= (12, 9))
    assert creator.compile("cubin").code == build(source, use_pch="mine.pch").code
    assert creator.pch_status == "created"
    header.write_text("constexpr int VALUE = 2;\n")
    with pytest.raises(InputError, match="out of date: 'value.h'"):
        build(source, use_pch="mine.pch")


@pytest.mark.parametrize("prefix", ["", '#include "value.h"\n'])
def test_debug_builds_name_a_file_that_holds_the_source(prefix, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "value.h").write_text("")
    text = build(prefix + KERNEL, "ptx", debug=True).code.decode()
    used = set(re.findall(r"\.loc\s+(\d+)", text))
    paths = [path for number, path in re.findall(r'\.file\s+(\d+) "(.*)"', text) if number in used]
    assert [pathlib.Path(path).read_text() for path in paths] == [prefix + KERNEL]


@needs_nvvm
def test_nvvm_with_libdevice_and_extra_sources():
    body = """%x = call float @__nv_sinf(float 1.0)
      %y = call i32 @convert(float %x)
      store i32 %y, i32* %out"""
    helper = IR_HEAD + "define i32 @convert(float %x) {\n %y = fptosi float %x to i32\n ret i32 %y\n}"
    source = ir(body, "declare float @__nv_sinf(float)\ndeclare i32 @convert(float)")
    assert build(source, "ptx", "nvvm").info.undefined_symbols == ("__nv_sinf", "convert")
    assert (
        build(source, "ptx", "nvvm", use_libdevice=True, extra_sources=[("helper", helper)]).info.undefined_symbols
        == ()
    )


@needs_nvvm
def test_an_nvvm_error_is_the_bindings_error_too():
    from cuda.bindings.nvvm import nvvmError

    with pytest.raises(nvvmError) as caught:
        build("\nnonsense", "ptx", "nvvm", name="bad.ll")
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, nvvmError)
    assert isinstance(error, CompileError)
    assert (error.diagnostics[0].file, error.diagnostics[0].line, error.status) == ("bad.ll", 2, caught.value.status)


@needs_nvvm
@needs_link
@pytest.mark.parametrize("form", ["unlisted", "listed", "commented out", "bitcode"])
def test_an_nvvm_kernel_survives_lto(form):
    source = ir(used=form != "unlisted").replace(
        "@llvm.used", "; @llvm.used" if form == "commented out" else "@llvm.used"
    )
    if form == "bitcode":
        source = pytest.importorskip("llvmlite.binding").parse_assembly(ir()).as_bitcode()
    code = pickle.loads(pickle.dumps(build(source, "ltoir", "nvvm", arch=100 if form == "bitcode" else 80)))
    assert code.info.kernels == link(ObjectCode.from_ltoir(code.code), arch=code.info.arch).info.kernels == ("from_ir",)


def test_oversized_source_is_refused():
    with pytest.raises(InputError, match="256 MiB"):
        program(bytes(files.SOURCE_LIMIT + 1))


@pytest.mark.parametrize("blank", ["", " ", ["-O3", ""]])
def test_a_blank_flag_for_the_assembler_is_left_out(blank):
    assert python(f"print(program(KERNEL, ptxas_options={blank!r}).compile('cubin').info.kernels)") == "('store',)"
