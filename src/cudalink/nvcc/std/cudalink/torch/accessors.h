// Tensor accessors. A packed accessor holds its sizes and strides, and a plain one points to those of another.
//
// The classes have the names and template parameters of recent PyTorch, because those are part of a kernel's symbol.
#pragma once
#include "../../cstdint"
#include "namespaces.h"

namespace c10 {
template <class _Tp> class ArrayRef;
}

namespace torch::headeronly {
template <class _Tp> struct DefaultPtrTraits { using PtrType = _Tp *; };
template <class _Tp> struct RestrictPtrTraits { using PtrType = _Tp *__restrict__; };

namespace detail {
template <class _HostSizes, class _Tp, size_t _Rank, template <class> class _Traits, class _Index>
class TensorAccessor {
  using _Row = TensorAccessor<_HostSizes, _Tp, _Rank - 1, _Traits, _Index>;

 public:
  using PtrType = typename _Traits<_Tp>::PtrType;

  __device__ TensorAccessor(PtrType __data, const _Index *__sizes, const _Index *__strides)
      : data_(__data), sizes_(__sizes), strides_(__strides) {}
  __device__ _Index size(_Index __axis) const { return sizes_[__axis]; }
  __device__ _Index stride(_Index __axis) const { return strides_[__axis]; }
  __device__ _Tp *data() const { return data_; }

  __device__ decltype(auto) operator[](_Index __at) {
    if constexpr (_Rank == 1) return data_[strides_[0] * __at];
    else return _Row(data_ + strides_[0] * __at, sizes_ + 1, strides_ + 1);
  }
  __device__ decltype(auto) operator[](_Index __at) const {
    if constexpr (_Rank == 1) return static_cast<const _Tp &>(data_[strides_[0] * __at]);
    else return static_cast<const _Row>(_Row(data_ + strides_[0] * __at, sizes_ + 1, strides_ + 1));
  }

 protected:
  PtrType data_;
  const _Index *sizes_;
  const _Index *strides_;
};

template <class _Row, class _HostCheck, class _Tp, size_t _Rank, template <class> class _Traits, class _Index>
class GenericPackedTensorAccessor {
 public:
  using PtrType = typename _Traits<_Tp>::PtrType;

  // Only host code makes one.
  GenericPackedTensorAccessor() = delete;
  __device__ _Index size(_Index __axis) const { return sizes_[__axis]; }
  __device__ _Index stride(_Index __axis) const { return strides_[__axis]; }
  __device__ _Tp *data() const { return data_; }

  __device__ decltype(auto) operator[](_Index __at) {
    if constexpr (_Rank == 1) return data_[strides_[0] * __at];
    else return _Row(data_ + strides_[0] * __at, sizes_ + 1, strides_ + 1);
  }
  __device__ decltype(auto) operator[](_Index __at) const {
    if constexpr (_Rank == 1) return static_cast<const _Tp &>(data_[strides_[0] * __at]);
    else return static_cast<const _Row>(_Row(data_ + strides_[0] * __at, sizes_ + 1, strides_ + 1));
  }

 protected:
  PtrType data_;
  _Index sizes_[_Rank];
  _Index strides_[_Rank];
};
}
}

namespace at {
using torch::headeronly::DefaultPtrTraits;
using torch::headeronly::RestrictPtrTraits;

namespace detail {
template <size_t _Rank, class _Index> struct IndexBoundsCheck;
}

template <class _Tp, size_t _Rank, template <class> class _Traits = DefaultPtrTraits, class _Index = int64_t>
using TensorAccessor = torch::headeronly::detail::TensorAccessor<c10::ArrayRef<int64_t>, _Tp, _Rank, _Traits, _Index>;

template <class _Tp, size_t _Rank, template <class> class _Traits = DefaultPtrTraits, class _Index = int64_t>
using GenericPackedTensorAccessor =
    torch::headeronly::detail::GenericPackedTensorAccessor<TensorAccessor<_Tp, _Rank - 1, _Traits, _Index>,
                                                           detail::IndexBoundsCheck<_Rank, _Index>, _Tp, _Rank, _Traits,
                                                           _Index>;

template <class _Tp, size_t _Rank, template <class> class _Traits = DefaultPtrTraits, class _Index = int64_t>
using PackedTensorAccessor = GenericPackedTensorAccessor<_Tp, _Rank, _Traits, _Index>;
template <class _Tp, size_t _Rank, template <class> class _Traits = DefaultPtrTraits>
using PackedTensorAccessor32 = GenericPackedTensorAccessor<_Tp, _Rank, _Traits, int32_t>;
template <class _Tp, size_t _Rank, template <class> class _Traits = DefaultPtrTraits>
using PackedTensorAccessor64 = GenericPackedTensorAccessor<_Tp, _Rank, _Traits, int64_t>;
}
