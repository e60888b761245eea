// at::cuda::detail::TensorInfo, a tensor of up to 25 dimensions, and the offset of its n-th element.
#pragma once
#include "namespaces.h"

namespace at::cuda::detail {
template <class _Tp, class _Index> struct TensorInfo {
  __device__ TensorInfo() : data(nullptr), dims(0) {}
  __device__ bool isContiguous() const { return dims == 1 && strides[0] == 1; }

  _Tp *data;
  _Index sizes[25];
  _Index strides[25];
  int dims;
};

// A rank of -1 is read from the tensor at run time.
template <class _Tp, class _Index, int _Rank> struct IndexToOffset {
  __device__ static _Index get(_Index __element, const TensorInfo<_Tp, _Index> &__tensor) {
    _Index __offset = 0;
    for (int __axis = (_Rank == -1 ? __tensor.dims : _Rank) - 1; __axis > 0; --__axis) {
      __offset += __element % __tensor.sizes[__axis] * __tensor.strides[__axis];
      __element /= __tensor.sizes[__axis];
    }
    return __offset + __element * __tensor.strides[0];
  }
};
}
