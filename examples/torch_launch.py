"""Launch a kernel on PyTorch tensors, in PyTorch's current stream. Needs a GPU."""

import pathlib

import torch

from cudalink import Kernel, Program

axpy = Kernel(Program.from_file(pathlib.Path(__file__).with_name("axpy.cu")), "axpy<float>")

x = torch.arange(4, dtype=torch.float32, device="cuda")
y = torch.ones_like(x)
axpy(2.0, x, y, x.numel(), grid=(x.numel() + 255) // 256, block=256)
print(y.tolist())
