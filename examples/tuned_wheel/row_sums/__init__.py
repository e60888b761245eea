"""A tuned kernel whose builds and winners come from the bundle in this package."""

import pathlib

import torch

import cudalink
from cudalink.utils import Bundle

FOLDER = pathlib.Path(__file__).parent
ops = cudalink.load(FOLDER / "kernels.cu", cache=Bundle(FOLDER / "kernels.bundle"))
# The key has only two values, so the bundle can have a winner for every call.
kernel = ops.row_sums.tune(block=[64, 256, 1024], UNROLL=[1, 4, 16], key=lambda x, *_: x.shape[1] > 1024)


def row_sums(x):
    """Return the sum of each row of a matrix, in float32."""
    rows, length = x.shape
    sums = torch.empty(rows, device=x.device)
    kernel(x.contiguous(), sums, rows, length, grid=lambda settings: -(-32 * rows // settings["block"]))
    return sums
