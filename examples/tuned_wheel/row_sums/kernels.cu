// Each warp adds up one row, and loads UNROLL elements at a time.
template <class T, int UNROLL>
__global__ void row_sums(const T *x, float *sums, int rows, int length) {
    const int row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (row >= rows) return;
    float sum = 0;
#pragma unroll UNROLL
    for (int i = threadIdx.x % 32; i < length; i += 32) sum += float(x[size_t(row) * length + i]);
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    if (threadIdx.x % 32 == 0) sums[row] = sum;
}
