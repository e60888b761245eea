// A PyTorch extension with one kernel template.
#include <ATen/cuda/CUDAContext.h>
#include <torch/extension.h>

template <typename scalar_t>
__global__ void leaky_relu(const scalar_t *x, scalar_t *y, scalar_t slope, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] > 0 ? x[i] : slope * x[i];
}

torch::Tensor forward(torch::Tensor x, double slope) {
    TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a contiguous tensor on the GPU");
    auto y = torch::empty_like(x);
    const int n = x.numel();
    AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "leaky_relu", [&] {
        leaky_relu<scalar_t><<<(n + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
            x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), slope, n);
    });
    return y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("forward", &forward); }
