"""Launch a kernel on PyTorch tensors, in PyTorch's current stream."""

import numpy
import torch
from cuda.core import Device, LaunchConfig, Stream, launch

from cudalink import Program

SOURCE = """
template <class T> __global__ void axpy(T a, const T *x, T *y, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] += a * x[i];
}"""

x = torch.arange(4, dtype=torch.float32, device="cuda")
y = torch.ones_like(x)
Device(x.device.index).set_current()

kernel = Program(SOURCE, "c++").compile("cubin", ["axpy<float>"]).get_kernel("axpy<float>")
stream = Stream.from_handle(torch.cuda.current_stream().cuda_stream)
count = x.numel()
config = LaunchConfig(grid=(count + 255) // 256, block=256)
launch(stream, config, kernel, numpy.float32(2), x.data_ptr(), y.data_ptr(), numpy.int32(count))
print(y.tolist())
