"""The libraries and headers are chosen to match the driver and each other, and `doctor` says how to fix a mismatch."""

import json
import os
import pathlib
import tomllib

import pytest
from packaging.requirements import Requirement
from support import NVRTC, REPOSITORY, installed, needs, needs_cccl, python

from cudalink.toolchain import libraries, toolkit, wheels

ROOTS = wheels.roots()
needs_both = needs(all(wheels.find_library("nvrtc", major, ROOTS) for major in (12, 13)), "CUDA 12 and 13 wheels")
needs_13_alone = needs(NVRTC[0] == 13 and not wheels.find_library("nvrtc", 12, ROOTS), "CUDA 13 wheels alone")
COUNT_WARNINGS = """
    with warnings.catch_warnings(record=True, action="always") as caught:
        codes = [program(KERNEL).compile(target) for target in ("cubin", "ltoir", "cubin")]
    print(codes[0].info.toolkit[0], sum("cannot run under" in str(w.message) for w in caught))
"""


def doctor(setup="", **environment):
    report = python(f"{setup}\nimport cudalink.cli; cudalink.cli.main(['doctor', '--json'])", **environment)
    return {entry["problem"]: entry["fix"] for entry in json.loads(report)["problems"]}


def fix_for(problems, words):
    (fix,) = {fix for problem, fix in problems.items() if words in problem}
    return fix


def pretend_installed(name, version):
    folder = pathlib.Path(f"site/{name.replace('-', '_')}-{version}.dist-info")
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return "sys.path.insert(0, 'site')"


@needs_13_alone
def test_code_that_the_driver_cannot_run_warns_once_on_a_hit_too(driver_of):
    for _ in range(2):
        assert python(COUNT_WARNINGS, CUDALINK_CACHE_DIR="cache", **driver_of(12, 8)) == "13 1"
    assert python(COUNT_WARNINGS, **driver_of(13, 0)) == "13 0"
    assert python(COUNT_WARNINGS, CUDALINK_BACKEND="nvJitLink", **driver_of(12, 8)) == "13 0"


@needs_both
@pytest.mark.parametrize(("driver", "chosen"), [(12, 12), (13, 13)])
def test_the_major_that_the_driver_can_run_is_preferred(driver_of, driver, chosen):
    as_if_bindings_13 = "\n    cudalink.toolchain.wheels.bindings_major = lambda: 13"
    assert python(as_if_bindings_13 + COUNT_WARNINGS, **driver_of(driver, 9)) == f"{chosen} 0"


@pytest.mark.posix
@needs_both
def test_an_installed_toolkit_is_preferred_to_wheels_that_are_too_new(driver_of, tmp_path):
    (tmp_path / "toolkit/lib64").mkdir(parents=True)
    for library in ("nvrtc", "nvJitLink"):
        for file in pathlib.Path(wheels.find_library(library, 12, ROOTS)).parent.glob("*.so*"):
            (tmp_path / "toolkit/lib64" / file.name).symlink_to(file)
    (tmp_path / "nvidia").mkdir()
    (tmp_path / "nvidia/cu13").symlink_to(os.path.join(ROOTS[0], "cu13"))
    code = f"""
        cudalink.toolchain.wheels.roots = lambda: [{str(tmp_path / "nvidia")!r}]
        print(Linker(program(KERNEL).compile("ltoir"), backend="nvJitLink").link("cubin").info.toolkit[0])
    """
    assert [python(code, CUDA_HOME=tmp_path / "toolkit", **driver_of(major, 9)) for major in (12, 13)] == ["12", "13"]


@needs_13_alone
def test_doctor_names_the_wheels_to_remove_and_add(driver_of):
    fix = fix_for(doctor(**driver_of(12, 8)), "nothing that it compiles can run")
    assert "pip uninstall nvidia-cuda-nvrtc nvidia-nvjitlink" in fix
    assert fix.endswith('&& pip install "cudalink[cu12]"')


@needs_13_alone
def test_doctor_gives_condas_command_in_a_conda_environment(driver_of):
    os.mkdir("conda-meta")
    fix = fix_for(doctor("sys.prefix = os.getcwd()", **driver_of(12, 8)), "nothing that it compiles can run")
    assert "&& conda install -c conda-forge " in fix
    assert fix.endswith('"cuda-version=12"')


@needs_13_alone
def test_doctor_sees_cupy_for_another_major():
    assert "pip uninstall nvidia-cuda-nvrtc" in fix_for(doctor(pretend_installed("cupy-cuda12x", "13.6.0")), "CuPy")


@needs(installed("cuda.core"), "cuda-core")
def test_doctor_imports_cuda_core():
    assert not any("cuda-core" in problem for problem in doctor())
    assert "cuda-bindings" in fix_for(doctor("sys.modules['cuda.core'] = None"), "cannot be imported")


@pytest.fixture
def older_headers(tmp_path):
    """A wheel's folder from the first release of NVRTC's major, with one header that fails to compile."""
    folder = tmp_path / "site/nvidia" / ("cuda_runtime" if NVRTC[0] == 12 else "cu13") / "include"
    folder.mkdir(parents=True)
    (folder / "cuda_runtime_api.h").write_text(f"#define CUDART_VERSION  {NVRTC[0]}000\n")
    (folder / "cuda_fp16.h").write_text("#error written for another compiler\n")
    return f"sys.path.insert(0, {str(tmp_path / 'site')!r})"


INCLUDE_FP16 = """
try:
    print(program("#include <cuda_fp16.h>\\n" + KERNEL).compile("cubin").info.kernels)
except NVRTCError as error:
    print(error)
"""


@needs((12, 0) < NVRTC < (13, 0), "an NVRTC with no headers of its own")
def test_headers_of_another_release_are_named(older_headers):
    releases = "from CUDA 12.0, but NVRTC is {}.{}".format(*NVRTC)
    command = '"cuda-toolkit[cudart,cccl,nvcc]=={}.{}.*"'.format(*NVRTC)
    message = python(older_headers + INCLUDE_FP16)
    assert (releases in message, command in message) == (True, True)
    assert command in fix_for(doctor(older_headers), releases)


@pytest.mark.posix
@needs_cccl
@needs(NVRTC[1] > 0, "an NVRTC that is not the first of its major")
def test_headers_of_nvrtcs_own_release_are_preferred(older_headers, tmp_path):
    (tmp_path / "toolkit").mkdir()
    (tmp_path / "toolkit/include").symlink_to(toolkit.find_headers(libraries.load("nvrtc"))[0].path)
    environment = {"CUDA_HOME": tmp_path / "toolkit", "XDG_CACHE_HOME": tmp_path / "cache"}
    assert python(older_headers + INCLUDE_FP16, **environment) == "('store',)"


def test_doctor_reports_missing_headers():
    problems = doctor("import cudalink.toolchain.toolkit as h; h.find_headers = lambda nvrtc: ()")
    assert '=={}.{}.*"'.format(*NVRTC) in fix_for(problems, "headers not found")


@pytest.mark.parametrize(
    ("bindings", "fits"), [("12.9.7", False), ("12.9.8", True), ("13.4.1", False), ("13.5.0", True)]
)
def test_the_launch_extra_needs_the_bindings_that_cuda_core_imports_with(bindings, fits):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    required = [Requirement(line) for line in project["optional-dependencies"]["launch"]]
    assert all(bindings in package.specifier for package in required if package.name == "cuda-bindings") == fits
