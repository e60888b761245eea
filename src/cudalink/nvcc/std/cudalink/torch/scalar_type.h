// c10::ScalarType, which is a tensor's dtype, with its constants and the C++ type of each.
#pragma once
#include "storage.h"
#include "traits.h"

namespace c10 {
enum class ScalarType : int8_t {
  Byte, Char, Short, Int, Long, Half, Float, Double, ComplexHalf, ComplexFloat, ComplexDouble, Bool, QInt8, QUInt8,
  QInt32, BFloat16, QUInt4x2, QUInt2x4, Bits1x8, Bits2x4, Bits4x2, Bits8, Bits16, Float8_e5m2, Float8_e4m3fn,
  Float8_e5m2fnuz, Float8_e4m3fnuz, UInt16, UInt32, UInt64, UInt1, UInt2, UInt3, UInt4, UInt5, UInt6, UInt7, Int1,
  Int2, Int3, Int4, Int5, Int6, Int7, Float8_e8m0fnu, Float4_e2m1fn_x2, Undefined, NumOptions
};

template <class _Tp> struct CppTypeToScalarType;
namespace impl {
template <ScalarType _Dtype> struct ScalarTypeToCPPType;
template <ScalarType _Dtype> using ScalarTypeToCPPTypeT = typename ScalarTypeToCPPType<_Dtype>::type;
}

#define __CUDALINK_TORCH_DTYPE(_Name, _Type)                                                                         \
  constexpr ScalarType k##_Name = ScalarType::_Name;                                                                 \
  template <> struct CppTypeToScalarType<_Type> : ::__cudalink::torch::__constant<ScalarType, ScalarType::_Name> {}; \
  template <> struct impl::ScalarTypeToCPPType<ScalarType::_Name> {                                                  \
    using type = _Type;                                                                                              \
  };
__CUDALINK_TORCH_DTYPE(Byte, uint8_t)
__CUDALINK_TORCH_DTYPE(Char, int8_t)
__CUDALINK_TORCH_DTYPE(Short, int16_t)
__CUDALINK_TORCH_DTYPE(Int, int)
__CUDALINK_TORCH_DTYPE(Long, int64_t)
__CUDALINK_TORCH_DTYPE(Half, Half)
__CUDALINK_TORCH_DTYPE(Float, float)
__CUDALINK_TORCH_DTYPE(Double, double)
__CUDALINK_TORCH_DTYPE(ComplexHalf, complex<Half>)
__CUDALINK_TORCH_DTYPE(ComplexFloat, complex<float>)
__CUDALINK_TORCH_DTYPE(ComplexDouble, complex<double>)
__CUDALINK_TORCH_DTYPE(Bool, bool)
__CUDALINK_TORCH_DTYPE(QInt8, qint8)
__CUDALINK_TORCH_DTYPE(QUInt8, quint8)
__CUDALINK_TORCH_DTYPE(QInt32, qint32)
__CUDALINK_TORCH_DTYPE(BFloat16, BFloat16)
__CUDALINK_TORCH_DTYPE(QUInt4x2, quint4x2)
__CUDALINK_TORCH_DTYPE(QUInt2x4, quint2x4)
__CUDALINK_TORCH_DTYPE(Float8_e5m2, Float8_e5m2)
__CUDALINK_TORCH_DTYPE(Float8_e4m3fn, Float8_e4m3fn)
__CUDALINK_TORCH_DTYPE(Float8_e5m2fnuz, Float8_e5m2fnuz)
__CUDALINK_TORCH_DTYPE(Float8_e4m3fnuz, Float8_e4m3fnuz)
__CUDALINK_TORCH_DTYPE(UInt16, uint16_t)
__CUDALINK_TORCH_DTYPE(UInt32, uint32_t)
__CUDALINK_TORCH_DTYPE(UInt64, uint64_t)
__CUDALINK_TORCH_DTYPE(Float8_e8m0fnu, Float8_e8m0fnu)
__CUDALINK_TORCH_DTYPE(Float4_e2m1fn_x2, Float4_e2m1fn_x2)
#undef __CUDALINK_TORCH_DTYPE
}

namespace torch {
using Dtype = c10::ScalarType;
constexpr Dtype kUInt8 = c10::kByte, kUInt16 = c10::kUInt16, kUInt32 = c10::kUInt32, kUInt64 = c10::kUInt64;
constexpr Dtype kInt8 = c10::kChar, kInt16 = c10::kShort, kInt32 = c10::kInt, kInt64 = c10::kLong;
constexpr Dtype kFloat16 = c10::kHalf, kFloat32 = c10::kFloat, kFloat64 = c10::kDouble;
constexpr Dtype kU8 = kUInt8, kU16 = kUInt16, kU32 = kUInt32, kU64 = kUInt64;
constexpr Dtype kI8 = kInt8, kI16 = kInt16, kI32 = kInt32, kI64 = kInt64;
constexpr Dtype kF16 = kFloat16, kF32 = kFloat32, kF64 = kFloat64;
}
