"""Call the kernel once for each dtype and key that is to be shipped, and show the results of the tuning."""

import torch

from row_sums import kernel, row_sums

for dtype in (torch.float32, torch.bfloat16):
    for length in (256, 8192):
        assert (row_sums(torch.ones(4096, length, device="cuda", dtype=dtype)) == length).all()
print(kernel.results)
