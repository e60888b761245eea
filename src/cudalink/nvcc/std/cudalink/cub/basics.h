// Device code gets these from <cub/cub.cuh> as soon as it names anything of CUB.
#pragma once
#include <cub/thread/thread_operators.cuh>
#include <cub/util_ptx.cuh>
#include <cub/util_type.cuh>
#include <cub/version.cuh>

// After "using namespace cub", cudalink cannot see which names are CUB's.
#ifdef __CUDALINK_ALL_OF_CUB
#include "all.h"
#endif
