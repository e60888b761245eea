// at::acc_type and at::opmath_type: the wider types in which PyTorch sums and computes.
#pragma once
#include "traits.h"

struct __half;

namespace c10 {
enum class DeviceType : int8_t {
  CPU, CUDA, MKLDNN, OPENGL, OPENCL, IDEEP, HIP, FPGA, MAIA, XLA, Vulkan, Metal, XPU, MPS, Meta, HPU, VE, Lazy, IPU,
  MTIA, PrivateUse1
};
constexpr DeviceType kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA;
}

namespace at {
template <class _Tp, DeviceType _Device> struct AccumulateTypeDevice {};
template <class _Tp, DeviceType _Device> using acc_type_device = typename AccumulateTypeDevice<_Tp, _Device>::type;
template <class _Tp, bool _IsCuda> struct AccumulateType {
  using type = acc_type_device<_Tp, _IsCuda ? DeviceType::CUDA : DeviceType::CPU>;
};
template <class _Tp, bool _IsCuda> using acc_type = typename AccumulateType<_Tp, _IsCuda>::type;

#define __CUDALINK_TORCH_SUM(_Type, _OnCuda, _OnCpu)                                          \
  template <> struct AccumulateTypeDevice<_Type, DeviceType::CUDA> { using type = _OnCuda; }; \
  template <> struct AccumulateTypeDevice<_Type, DeviceType::CPU> { using type = _OnCpu; };
__CUDALINK_TORCH_SUM(bool, bool, bool)
__CUDALINK_TORCH_SUM(char, int64_t, int64_t)
__CUDALINK_TORCH_SUM(signed char, int64_t, int64_t)
__CUDALINK_TORCH_SUM(unsigned char, int64_t, int64_t)
__CUDALINK_TORCH_SUM(short, int64_t, int64_t)
__CUDALINK_TORCH_SUM(int, int64_t, int64_t)
__CUDALINK_TORCH_SUM(int64_t, int64_t, int64_t)
__CUDALINK_TORCH_SUM(Float8_e4m3fn, float, float)
__CUDALINK_TORCH_SUM(Float8_e4m3fnuz, float, float)
__CUDALINK_TORCH_SUM(Float8_e5m2, float, float)
__CUDALINK_TORCH_SUM(Float8_e5m2fnuz, float, float)
__CUDALINK_TORCH_SUM(Half, float, float)
__CUDALINK_TORCH_SUM(BFloat16, float, float)
__CUDALINK_TORCH_SUM(float, float, double)
__CUDALINK_TORCH_SUM(double, double, double)
__CUDALINK_TORCH_SUM(c10::complex<Half>, c10::complex<float>, c10::complex<float>)
__CUDALINK_TORCH_SUM(c10::complex<float>, c10::complex<float>, c10::complex<double>)
__CUDALINK_TORCH_SUM(c10::complex<double>, c10::complex<double>, c10::complex<double>)
#undef __CUDALINK_TORCH_SUM
template <> struct AccumulateTypeDevice<__half, DeviceType::CUDA> { using type = float; };

template <class _Tp> struct OpMathType { using type = _Tp; };
template <> struct OpMathType<Half> { using type = float; };
template <> struct OpMathType<BFloat16> { using type = float; };
template <> struct OpMathType<Float8_e4m3fn> { using type = float; };
template <> struct OpMathType<Float8_e4m3fnuz> { using type = float; };
template <> struct OpMathType<Float8_e5m2> { using type = float; };
template <> struct OpMathType<Float8_e5m2fnuz> { using type = float; };
template <> struct OpMathType<Float8_e8m0fnu> { using type = float; };
template <> struct OpMathType<c10::complex<Half>> { using type = c10::complex<float>; };
template <class _Tp> using opmath_type = typename OpMathType<_Tp>::type;
}
