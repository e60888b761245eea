import importlib
import os
import pathlib
import runpy
import shutil
import subprocess
import sys

import pytest
from support import (
    CAN_LINK,
    HAS_CCCL,
    HAS_GPU,
    NVRTC,
    installed,
    needs,
    needs_cccl,
    needs_hopper_gpu,
    needs_link,
    needs_nvvm,
)

from cudalink import Kernel

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    return subprocess.check_output([sys.executable, EXAMPLES / name, *arguments], text=True)


@needs_link
def test_no_gpu():
    output = run("no_gpu.py")
    assert "with kernels ('apply',)" in output
    assert ("result: [0.0, 3.0, 6.0, 9.0, 12.0, 15.0, 18.0, 21.0]" in output) == HAS_GPU


@needs(CAN_LINK or HAS_GPU, "a linker")
@needs_nvvm
def test_jit_front_end(monkeypatch):
    path = EXAMPLES / "jit_front_end.py"
    line = next(number for number, text in enumerate(path.read_text().splitlines(), 1) if "sqroot" in text)

    def expected(linker):
        return [
            f"c++: ('map',), linked by {linker}",
            f'c++: {path.name}:{line}: identifier "sqrootf" is undefined',
            f"nvvm: ('map',), linked by {linker}",
            f"nvvm: {path.name}:{line}: __nv_sqrootf is undefined",
        ]

    if CAN_LINK:
        assert run("jit_front_end.py", "sm_80").splitlines() == expected("nvJitLink")
    if HAS_GPU:
        monkeypatch.setenv("CUDALINK_BACKEND", "driver")
        assert run("jit_front_end.py").splitlines() == expected("driver")


@pytest.mark.gpu
@needs(installed("torch"), "PyTorch")
@pytest.mark.parametrize("generator", ["CppGenerator", "IrGenerator"])
def test_the_jit_front_ends_kernels_compute_the_function(generator):
    import torch

    example = runpy.run_path(str(EXAMPLES / "jit_front_end.py"))
    values = torch.tensor([0.0, 4.0], device="cuda")
    Kernel(example["jit"](example["hypotenuse"], example[generator]), "map")(values, grid=1, block=2)
    assert values.tolist() == [3.0, 5.0]


@pytest.mark.gpu
@needs_link
def test_lto_launch():
    assert run("lto_launch.py") == "[100, 101, 104, 109]\n"


@pytest.mark.gpu
@needs(installed("cupy"), "CuPy")
def test_cupy_launch():
    assert run("cupy_launch.py") == "[0, 2, 4, 6]\n"


@pytest.mark.gpu
@needs_link
@needs(installed("numba_cuda"), "numba-cuda")
def test_numba_linked():
    if not hasattr(pytest.importorskip("numpy"), "row_stack"):
        pytest.skip("numba-cuda 0.30 cannot compile with NumPy 2.5")
    assert run("numba_linked.py") == "[0, 1, 8, 27] {'nvrtc': 1, 'nvvm': 2, 'link': 1}\n"


@pytest.mark.gpu
def test_variables():
    assert run("variables.py") == "[100, 101, 104, 109]\n"


@pytest.mark.gpu
@needs_cccl
@needs(installed("torch"), "PyTorch")
def test_structs():
    assert run("structs.py").splitlines() == [
        "clamped: [1.5, 2.0, 2.5]",
        "sums: [5.0, 7.0, 9.0]",
        "negated: [[1.0, -2.0, 3.0], [4.0, -5.0, 6.0]]",
    ]


@pytest.mark.gpu
@needs(HAS_CCCL and NVRTC >= (12, 8), "the <cuda/ptx> of CUDA 12.8")
@needs_hopper_gpu
@needs(installed("torch") and installed("cuda.core"), "PyTorch and cuda.core")
def test_tensor_map():
    assert run("tensor_map.py") == "[1.0, 129.0, 257.0, 385.0]\n"


def test_rms_norm_is_short():
    assert len([line for line in (EXAMPLES / "rms_norm.py").read_text().splitlines() if line]) <= 25


@pytest.mark.gpu
@needs(installed("torch"), "PyTorch")
def test_rms_norm(capsys, monkeypatch):
    import torch

    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    example = importlib.import_module("rms_norm")
    dtypes = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
    assert capsys.readouterr().out.splitlines() == [f"{dtype}: the weights have learnt 2.0" for dtype in dtypes]
    for dtype, tolerance in dtypes.items():
        x, w, dy = (torch.randn(*shape, 1000, device="cuda", dtype=dtype) for shape in ([7], [], [7]))
        inputs = [x.requires_grad_(), w.requires_grad_()]
        ours = torch.compile(example.RMSNorm.apply, fullgraph=True)(*inputs)
        theirs = torch.rms_norm(x.double(), [1000], w.double(), 1e-6).to(dtype)
        results = [[y, *torch.autograd.grad(y, inputs, dy)] for y in (ours, theirs)]
        torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.gpu
@needs(installed("torch") and installed("hatchling"), "PyTorch and hatchling")
def test_tuned_wheel(tmp_path):
    source = shutil.copytree(EXAMPLES / "tuned_wheel", tmp_path / "source")

    def run_module(*words, cwd=source, **variables):
        return subprocess.check_output([sys.executable, "-m", *words], cwd=cwd, env=os.environ | variables, text=True)

    record = ["cudalink", "bundle", "record", "-o", "row_sums/kernels.bundle", "--"]
    tables = run_module(*record, sys.executable, "-m", "row_sums")
    assert tables.count("winner") == 4
    run_module("hatchling", "build", "-t", "wheel")
    shutil.unpack_archive(*source.glob("dist/*.whl"), tmp_path / "installed", "zip")
    shutil.rmtree(source)
    # The same times show that nothing was tuned again.
    elsewhere = {"cwd": tmp_path / "installed", "XDG_CACHE_HOME": str(tmp_path / "empty"), "CUDALINK_ON_MISS": "error"}
    assert run_module("row_sums", **elsewhere) == tables
