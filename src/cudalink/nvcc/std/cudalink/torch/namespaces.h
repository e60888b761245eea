// PyTorch's namespaces, and the names of its number types. Every other header in this folder starts with this one.
//
// The folder holds cudalink's own versions of what PyTorch's headers give device code. nvcc/pytorch.py says which name
// brings which header. Parameters have reserved names, because programs have macros such as T, N and real.
#pragma once

namespace c10 {
struct Half;
struct BFloat16;
struct Float8_e4m3fn;
struct Float8_e4m3fnuz;
struct Float8_e5m2;
struct Float8_e5m2fnuz;
struct Float8_e8m0fnu;
template <class _Tp> struct complex;
namespace cuda {}
}

namespace at {
using namespace c10;
namespace cuda {
using namespace c10::cuda;
}
namespace native {}
}

namespace caffe2 {
using namespace c10;
}

namespace torch {
using namespace at;
namespace headeronly {
using namespace c10;
}
}
