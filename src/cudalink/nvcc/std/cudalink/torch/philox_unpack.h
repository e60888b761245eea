// at::cuda::philox::unpack. It is apart from the state, because <tuple> is slow to compile.
#pragma once
#include "../../tuple"
#include "philox.h"

namespace at::cuda::philox {
// Return the seed and the offset.
__device__ __forceinline__ ::std::tuple<uint64_t, uint64_t> unpack(PhiloxCudaState __state) {
  using _Pair = ::std::tuple<uint64_t, uint64_t>;
  if (!__state.captured_) return _Pair(__state.seed_.val, __state.offset_.val);
  const uint64_t __seed = *__state.seed_.ptr, __start_of_graph = *__state.offset_.ptr;
  return _Pair(__seed, __start_of_graph + __state.offset_intragraph_);
}
}
