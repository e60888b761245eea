// A PyTorch extension with the usual checks. <torch/extension.h> would give the same code, and take a minute to build.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/utils/pybind.h>

void launch_two_terms(const float *, const float *, float *, float, int, cudaStream_t);
void launch_five_terms(const float *, const float *, const float *, const float *, const float *, float *, float, float,
                       float, float, float, int, cudaStream_t);

using Tensor = const at::Tensor &;

// Check a tensor's device, layout and elements, and return its address.
static float *checked(Tensor tensor, Tensor out) {
    TORCH_CHECK(tensor.is_cuda() && tensor.device() == out.device(), "The tensors must be on one GPU.");
    TORCH_CHECK(tensor.is_contiguous(), "The tensors must be contiguous.");
    return tensor.data_ptr<float>();
}

static void call_two_terms(Tensor x, Tensor y, Tensor out, float a, int count) {
    c10::cuda::CUDAGuard guard(out.device());
    launch_two_terms(checked(x, out), checked(y, out), checked(out, out), a, count, c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
}

static void call_five_terms(Tensor v, Tensor w, Tensor x, Tensor y, Tensor z, Tensor out, float a, float b, float c,
                            float d, float e, int count) {
    c10::cuda::CUDAGuard guard(out.device());
    launch_five_terms(checked(v, out), checked(w, out), checked(x, out), checked(y, out), checked(z, out),
                      checked(out, out), a, b, c, d, e, count, c10::cuda::getCurrentCUDAStream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
    module.def("two_terms", call_two_terms);
    module.def("five_terms", call_five_terms);
}
