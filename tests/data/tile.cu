// tile-sm90.cubin is this file, for the GPUs whose toolkit is too old to compile it:
//     cudalink compile --enable-tile -std=c++20 -cubin -arch=sm_90 tile.cu -o tile-sm90.cubin
#include <cuda_tile.h>

__tile_global__ void count(int *out, int first) {
    auto i = cuda::tiles::iota<cuda::tiles::tile<int, cuda::tiles::shape<4>>>();
    cuda::tiles::store(out + i, i + first);
}
