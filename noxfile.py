"""`nox` runs the linters, builds the manual, and tests on each toolchain. `nox -l` lists the other sessions."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "docs", "plain_install", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")
PURE_PYTHON_NEEDS = [name for name in PROJECT["project"]["dependencies"] if not name.startswith("cuda-")]
# Everything that CI installs has a fixed version. The versions that differ between toolchains are in this file, and
# all others are in constraints.txt, which `nox -s pin` writes.
CONSTRAINTS = "constraints.txt"
BINDINGS_12, BINDINGS_13 = "cuda-bindings==12.9.11", "cuda-bindings==13.5.1"
TOOLKIT_13 = "13.5.1"
CUDA_12 = [BINDINGS_12, "cuda-toolkit[nvrtc,nvcc,nvfatbin,cudart,cccl]==12.9.2.0"]
CUDA_13 = [BINDINGS_13, f"cuda-toolkit[nvrtc,nvjitlink,nvvm,nvfatbin,cudart,cccl,crt]=={TOOLKIT_13}"]
NVJITLINK_12_9 = "nvidia-nvjitlink-cu12==12.9.86"
NEWEST_PYTHON = "3.15"
NVCC_PARTS = (
    "nvcc-tools",
    "nvcc-dev_linux-64",
    "nvvm-tools",
    "nvvm-impl",
    "cudart-dev_linux-64",
    "cccl_linux-64",
    "cuobjdump",
)


def group(name):
    return nox.project.dependency_groups(PROJECT, name)


# name: (what to install, the nvJitLink that the tests must then find)
TOOLCHAINS = {
    "cu13": ([*CUDA_13, *group("neighbours")], "13"),
    "cu12.9": ([*CUDA_12, NVJITLINK_12_9], "12.9"),
    # This is what older PyTorch installs.
    "cu12.4": ([BINDINGS_12, "cuda-toolkit[nvrtc,nvjitlink,nvcc,nvfatbin,cudart,cccl]==12.4.1"], "12.4"),
    "nvjitlink12.4": ([*CUDA_12, "nvidia-nvjitlink-cu12==12.4.127"], "12.4"),
    "nvjitlink12.0": ([*CUDA_12, "nvidia-nvjitlink-cu12==12.0.140"], "too old"),
    "no-nvjitlink": (CUDA_12, "not available"),
    "cu12-and-cu13": ([*CUDA_12, NVJITLINK_12_9, "nvidia-cuda-nvrtc", "nvidia-nvjitlink", "nvidia-nvvm"], "12.9"),
}

# A file of tests runs on every toolchain, unless it is listed here. That keeps the whole run under 20 minutes.
EACH_NVRTC = ("cu13", "cu12.9", "cu12.4")
ON_CUDA_13 = (
    "arguments", "build_systems", "bundle_commands", "compression", "cuda_core_clients", "cupy", "kernel_arguments",
    "launch_structs", "lexer", "manifests", "moved_and_shared", "occupancy", "output_files", "prepared", "processes",
    "redis", "refusals", "remedies", "requirements", "resources", "serving", "skipping_steps", "struct_arguments",
    "structure", "two_gpus", "unfilled", "windows", "from_flags", "hints", "manual",
    "tuning", "tracing",
)  # fmt: skip
ON_EACH_NVRTC = (
    "driver_start", "fatbin_images", "launch_needs", "newer_gpus", "older_releases", "fallbacks", "standard_headers",
    "struct_layouts", "tile", "unlike_nvcc", "whole_file_headers", "whole_files",
)  # fmt: skip
ON_NEWEST_AND_OLDEST_NVRTC = (
    "batch",
    "load",
    "templates",
    "replay",
    "report",
    "kernel_builds",
    "hits_and_misses",
    "kernel",
    "object_code",
    "workers",
    "scan",
    "skipping",
    "source_end",
    "stores",
    "variable_uses",
    "variables",
)
ONLY_ON = {
    **dict.fromkeys(ON_CUDA_13, ("cu13",)),
    **dict.fromkeys(("recording", "differential", "nvcc_flags", "nvcc_headers", "pch"), ("cu13", "cu12.9")),
    **dict.fromkeys(ON_EACH_NVRTC, EACH_NVRTC),
    **dict.fromkeys(ON_NEWEST_AND_OLDEST_NVRTC, ("cu13", "cu12.4")),
    "pytorch": ("cu13", "cu12.4"),
    "pytorch_oracle": ("cu13",),
    "released": (*EACH_NVRTC, "no-nvjitlink"),
}


def install_pinned(session, *arguments):
    session.install("-c", CONSTRAINTS, *arguments, env={"UV_BUILD_CONSTRAINT": CONSTRAINTS})


def install(session, *packages):
    """The project's own CUDA dependencies are skipped, so that `packages` alone decide the toolchain."""
    install_pinned(session, *packages, *PURE_PYTHON_NEEDS)
    install_pinned(session, "--no-deps", "-e", ".")


def install_apart(session, name, *packages):
    """Install packages, without their dependencies, into a folder that only some tests use. Returns its path."""
    folder = str(session.cache_dir.resolve() / name)
    session.install("--no-deps", "--target", folder, *packages)
    return folder


def nvcc_12_9(session):
    """The wheels of CUDA 12 have no nvcc, and conda-forge has one. Without it, the tests that ask nvcc are skipped."""
    if not shutil.which("micromamba"):
        return {}
    prefix = session.cache_dir.resolve() / "nvcc-12.9"
    if not (prefix / "bin/nvcc").exists():
        command = ["micromamba", "create", "-yq", "-p", str(prefix), "--override-channels", "-c", "conda-forge"]
        session.run(*command, *(f"cuda-{part}=12.9" for part in NVCC_PARTS), external=True)
    return {"ORACLE_NVCC": str(prefix / "bin/nvcc")}


def headers_of_pytorch(session):
    """Return the folder of PyTorch's headers. The wheel for Windows has the same ones, and is much smaller."""
    is_uv = session.venv_backend == "uv"
    platform = ("--python-platform", "windows") if is_uv else ("--platform", "win_amd64", "--no-compile")
    return os.path.join(install_apart(session, "torch", *platform, "torch==2.13.0"), "torch", "include")


def changes_in_tree():
    status = subprocess.run(["git", "status", "--porcelain", "--untracked-files=all"], capture_output=True, text=True)
    return set(status.stdout.splitlines())


@nox.session
def lint(session):
    """ruff on all code, strict mypy on the source, and mypy and pyright on a user's script."""
    install_pinned(session, *group("lint"), *PURE_PYTHON_NEEDS)
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    # The script imports the package as its users do.
    session.run("mypy", "tests/typed_usage.py", env={"MYPYPATH": "src"})
    session.run("pyright", env={"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"})


@nox.session
def docs(session):
    """Build the manual as a site in build/site. A broken link or an outdated API page is an error."""
    install(session, *group("docs"))
    session.run("python", "tools/api_docs.py", "--check")
    session.run("sphinx-build", "--quiet", "--fresh-env", "--fail-on-warning", "-c", "docs", ".", "build/site")
    session.log("Open build/site/index.html in a browser.")


@nox.session(reuse_venv=False)
def plain_install(session):
    """With no extra, and so no cuda.core and no header wheel, it compiles and links."""
    install_pinned(session, ".", BINDINGS_13, f"cuda-toolkit=={TOOLKIT_13}")
    session.run("python", "examples/no_gpu.py")
    include = "cudalink.Program('#include <cuda_fp16.h>', 'c++', cudalink.ProgramOptions(arch=90)).compile('ptx')"
    session.run("python", "-c", f"import cudalink; {include}", env={"XDG_CACHE_HOME": session.create_tmp()})


@nox.session
@nox.parametrize("toolchain", [nox.param(name, id=name) for name in TOOLCHAINS])
def tests(session, toolchain):
    """The tests, on one real toolchain."""
    packages, expected = TOOLCHAINS[toolchain]
    install(session, *packages, *group("test"))
    # The tests start many interpreters. Without bytecode, each would compile all that it imports.
    env = {"EXPECTED_NVJITLINK": expected, "PYTHONDONTWRITEBYTECODE": None}
    if toolchain == "cu13":
        # Some tests upgrade a wheel, give a worker another toolchain, or need one faulty build.
        env["OLDER_NVRTC"] = install_apart(session, "older-nvrtc", "nvidia-cuda-nvrtc==13.1.115")
        cuda_13_3 = ("nvidia-cuda-nvrtc==13.3.33", "nvidia-nvjitlink==13.3.33")
        env["NVJITLINK_13_3"] = install_apart(session, "nvjitlink-13.3", *cuda_13_3)
        env["OLDER_MAJOR"] = str(session.cache_dir.resolve() / "cuda-12")
        install_pinned(session, "--target", env["OLDER_MAJOR"], *CUDA_12, NVJITLINK_12_9)
        env["OLDER_REDIS"] = install_apart(session, "older-redis", "redis==5.0.0")
        install_apart(session, "cupy/13", "cupy-cuda13x==13.6.0", "fastrlock==0.8.4")
        env["CUPY_RELEASES"] = os.path.dirname(install_apart(session, "cupy/14", "cupy-cuda13x==14.3.0"))
        # The manual's install commands make environments of their own too.
        env["MANUAL_INSTALLS"] = "1"
        env["TORCH_INCLUDE"] = headers_of_pytorch(session)
        # The tests of remedies make environments of their own, and run each message's pip command in them.
        env["UV_FOR_REMEDIES"] = shutil.which("uv", path=os.path.dirname(sys.executable)) or ""
    if toolchain in ("cu13", "cu12.9"):
        install_apart(session, "curand/12", "nvidia-curand-cu12==10.3.10.19")
        env["CURAND_WHEELS"] = os.path.dirname(install_apart(session, "curand/13", "nvidia-curand==10.4.5.76"))
    if toolchain == "cu12.9":
        env |= nvcc_12_9(session)
        # This CUTLASS does not compile with the newest CCCL.
        cutlass = install_apart(session, "cutlass", "nvidia-cutlass==4.2.0.0")
        env["CUTLASS_INCLUDE"] = os.path.join(cutlass, "cutlass_library/source/include")
    ignored = [f"--ignore-glob=*/test_{name}.py" for name, runs_on in ONLY_ON.items() if toolchain not in runs_on]
    before = changes_in_tree()
    session.run("pytest", "-q", "-n", "auto", *ignored, *session.posargs, env=env)
    if left := changes_in_tree() - before:
        session.error(f"The tests changed the working tree: {', '.join(sorted(left))}")


@nox.session(python=NEWEST_PYTHON, reuse_venv=False)
def newest(session):
    """The tests on the newest Python, with the newest release of every package, as a new user would get them."""
    # numba-cuda and the other clients of cuda.core are left out, because they hold NumPy back.
    unpinned = [name.partition("==")[0] for name in group("test")]
    session.install("-e", ".[tile,launch,sass]", "cuda-toolkit[cuobjdump,nvcc]", "cupy-cuda13x", *unpinned)
    session.run("pytest", "-q", "-n", "auto", *session.posargs, env={"PYTHONDONTWRITEBYTECODE": None})


@nox.session(venv_backend="none")
def pin(session):
    """Write constraints.txt again, with the newest releases that fit together."""
    wanted = ["nox", "uv", *PROJECT["build-system"]["requires"], "editables", *PURE_PYTHON_NEEDS, *CUDA_13]
    wanted += [*group("docs"), *group("lint"), *group("test"), *group("neighbours")]
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--no-header", "--no-annotate"]
    command += ["--universal", "--python-version", PROJECT["project"]["requires-python"].removeprefix(">=")]
    resolved = subprocess.check_output(command, input="\n".join(wanted), text=True)
    # A constraint installs nothing, so it needs a marker only if its version depends on Python's.
    same_on_every_toolchain = re.sub(r"(?m)^cuda-(bindings|toolkit)==.*\n| ;(?!.*python_).*", "", resolved)
    heading = "# The versions that CI installs. `nox -s pin` writes this file, and noxfile.py pins each toolchain.\n"
    pathlib.Path(CONSTRAINTS).write_text(heading + same_on_every_toolchain)


@nox.session
@nox.parametrize("toolchain", [nox.param(name, id=name) for name in ONLY_ON["differential"]])
def differential(session, toolchain):
    """Every shortcut against a plain compile, on many more seeds than CI has. DIFFERENTIAL_SEEDS=A:B chooses them."""
    packages, _ = TOOLCHAINS[toolchain]
    install(session, *packages, *group("test"))
    env = {"DIFFERENTIAL_SEEDS": os.environ.get("DIFFERENTIAL_SEEDS", "0:200")}
    session.run("pytest", "-q", "-n", "auto", "tests/pipeline/test_differential.py", *session.posargs, env=env)


@nox.session
def programs(session):
    """Whole files against nvcc, on many more generated programs than CI has. It prints the counts."""
    packages, _ = TOOLCHAINS["cu13"]
    install(session, *packages, *group("test"))
    kept = session.cache_dir.resolve() / "programs"
    folders = ["--answers", str(kept / "answers"), "--failures", str(kept / "failures")]
    seeds = session.posargs or ["--each", "0:4", "--seeds", "0:500"]
    session.run("python", "tests/program_oracle.py", *folders, *seeds)


@nox.session
def numba(session):
    """numba-cuda's own tests: stock, then through cudalink with the cache off, cold and warm. Needs a GPU."""
    install(session, *CUDA_13, *group("test"), *group("neighbours"), "cffi", "filecheck")
    session.run("python", "tests/numba_suite.py", *session.posargs)


@nox.session(venv_backend="none")
def headers(session):
    """Write the headers that forward to libcu++ again, from every release of it. Needs g++, and takes a while."""
    session.run("python", "tools/forward_headers.py", str(session.cache_dir / "releases"))


@nox.session(reuse_venv=False)
def benchmarks(session):
    """cudalink beside cuda.core, CuPy and nvcc. Arguments name the benchmarks to run."""
    # numba-cuda adds an import hook to every interpreter, which would blur the start-up times of the other runs.
    numba = ["numba-cuda==0.30.4", "numpy<2.5"] if {"gpu", "launches"} & set(session.posargs) else []
    session.install(".[cu13,launch]", "pyelftools", *numba)
    if {"first_result", "cupy", "launches", "modules"} & set(session.posargs):
        session.install("cupy-cuda13x>=14")
    if {"extension", "launches", "modules"} & set(session.posargs):
        # load_inline also needs a CUDA toolkit and a host compiler.
        session.install("torch>=2.11", "ninja", "setuptools")
    if "modules" in session.posargs:
        session.install("apache-tvm-ffi")
    if "cute" in session.posargs:
        session.install("cuda-toolkit[nvrtc,nvjitlink,cccl,cudart,crt]==13.0.*")
        session.install("--no-deps", "nvidia-cutlass==4.2.0.0")
    if {"whole", "whole_extension", "skipping"} & set(session.posargs):
        session.install("cuda-toolkit[nvcc]==13.*")
    if "whole_extension" in session.posargs:
        # nvcc needs the headers of PyTorch and of the libraries that those include. Nothing of them is run.
        session.install("--no-deps", "torch==2.9.*", *(f"nvidia-{name}" for name in ("cublas", "cusparse", "cusolver")))
    session.run("python", "benchmarks/run.py", *session.posargs)
