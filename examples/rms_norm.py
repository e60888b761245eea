"""RMSNorm's forward and backward kernels in three dtypes: tuned, and trained under torch.compile. Needs a GPU."""

import torch

import cudalink

ops = cudalink.load(__file__.removesuffix(".py") + ".cu", flags=["-O3", "--use_fast_math"])
forward, backward = (k.tune(block=[128, 256, 512], UNROLL=[1, 4]) for k in (ops.rms_norm, ops.rms_norm_backward))


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        forward(x, w, y := torch.empty_like(x), 1e-6, H=len(w), grid=len(x))
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w = ctx.saved_tensors
        dx, dw = torch.empty_like(x), torch.zeros_like(w, dtype=torch.float32)
        backward(x, w, dy.contiguous(), dx, dw, 1e-6, H=len(w), grid=len(x))
        return dx, dw.to(w.dtype)


loss = torch.compile(lambda x, w: (RMSNorm.apply(x, w) - 2 * x).float().square().mean(0).sum(), fullgraph=True)
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    x, w = torch.randn(512, 4096, device="cuda", dtype=dtype), torch.ones(4096, device="cuda", dtype=dtype)
    for _ in range(20):
        w = w.detach() - 0.25 * torch.autograd.grad(loss(x, w.requires_grad_()), w)[0]
    print(f"{dtype}: the weights have learnt {w.mean().item():.1f}")
