"""A forward and a backward kernel as one PyTorch operator, which also runs under torch.compile. Needs a GPU."""

import torch

from cudalink import Kernel, Program

SOURCE = """
__global__ void cube(const float *x, float *y, long long count) {
    long long i = blockIdx.x * 256ll + threadIdx.x;
    if (i < count) y[i] = x[i] * x[i] * x[i];
}
__global__ void cube_backward(const float *x, const float *dy, float *dx, long long count) {
    long long i = blockIdx.x * 256ll + threadIdx.x;
    if (i < count) dx[i] = 3 * x[i] * x[i] * dy[i];
}"""

code = Program(SOURCE, "c++").compile("cubin")
forward_kernel = Kernel(code, "cube")
backward_kernel = Kernel(code, "cube_backward")


def elementwise(kernel, *inputs):
    out = inputs[0].new_empty(inputs[0].shape)
    kernel(*(one.contiguous() for one in inputs), out, out.numel(), grid=(out.numel() + 255) // 256, block=256)
    return out


@torch.library.custom_op("example::cube", mutates_args=(), device_types="cuda")
def cube(x: torch.Tensor) -> torch.Tensor:
    return elementwise(forward_kernel, x)


# torch.compile traces the backward pass too, with tensors that have no memory. So that is an operator of its own.
@torch.library.custom_op("example::cube_backward", mutates_args=(), device_types="cuda")
def cube_backward(x: torch.Tensor, dy: torch.Tensor) -> torch.Tensor:
    return elementwise(backward_kernel, x, dy)


cube.register_fake(lambda x: x.new_empty(x.shape))
cube_backward.register_fake(lambda x, dy: x.new_empty(x.shape))
cube.register_autograd(
    lambda ctx, dy: cube_backward(*ctx.saved_tensors, dy),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

x = torch.arange(4.0, device="cuda", requires_grad=True)
print("opcheck:", *set(torch.library.opcheck(cube, (x,)).values()))

loss = torch.compile(lambda x: (cube(x) + x).sum(), fullgraph=True)(x)
loss.backward()
print(loss.item(), x.grad.tolist())
