// at::PhiloxCudaState, the seed and offset of PyTorch's random numbers. In a CUDA graph it holds their addresses.
#pragma once
#include "../../cstdint"
#include "namespaces.h"

namespace at {
struct PhiloxCudaState {
  union Payload {
    uint64_t val;
    int64_t *ptr;
  };
  Payload seed_{};
  Payload offset_{};
  uint64_t offset_intragraph_ = 0;
  bool captured_ = false;
};
}
