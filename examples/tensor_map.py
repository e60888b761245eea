"""Load tiles through a tensor map (TMA), in a kernel that starts while the kernel before it still runs.

Needs a GPU from sm_90, PyTorch and cuda.core. cuda-bindings' CUtensorMap can be passed in the same way.
"""

import torch
from cuda.core import Device
from cuda.core.utils import StridedMemoryView

from cudalink import Kernel, Program

SOURCE = """#include <cuda.h>
#include <cuda_device_runtime_api.h>
#include <cuda/ptx>
namespace ptx = cuda::ptx;

__global__ void count_up(float *matrix) {
    cudaTriggerProgrammaticLaunchCompletion();  // The next kernel may start now.
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    matrix[i] = i;
}

__global__ void transpose(const __grid_constant__ CUtensorMap matrix, float *out) {
    __shared__ alignas(128) float tile[16][16];
    __shared__ cuda::std::uint64_t loaded;
    int corner[] = {16 * int(blockIdx.x), 16 * int(blockIdx.y)};  // The column comes first.
    bool is_leader = threadIdx.x == 0 && threadIdx.y == 0;
    if (is_leader) {
        ptx::mbarrier_init(&loaded, 1);
        ptx::fence_proxy_async();
    }
    __syncthreads();

    cudaGridDependencySynchronize();  // Wait until count_up has finished, and its writes can be read.
    if (is_leader) {
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &loaded, sizeof(tile));
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, tile, &matrix, corner, &loaded);
    }
    while (!ptx::mbarrier_try_wait_parity(&loaded, 0)) {}
    out[(corner[0] + threadIdx.y) * 16 * gridDim.y + corner[1] + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}"""
ROWS, COLUMNS = 64, 128

program = Program(SOURCE, "c++")
count_up, transpose = Kernel(program, "count_up"), Kernel(program, "transpose")

matrix = torch.zeros(ROWS, COLUMNS, device="cuda")
out = torch.zeros(COLUMNS, ROWS, device="cuda")
Device().set_current()
tensor_map = StridedMemoryView.from_dlpack(matrix, stream_ptr=-1).as_tensor_map(box_dim=(16, 16))

count_up(matrix, grid=ROWS, block=COLUMNS)
transpose(tensor_map, out, grid=(COLUMNS // 16, ROWS // 16), block=(16, 16), pdl=True)

assert torch.equal(out, matrix.T)
print(out[1, :4].tolist())
