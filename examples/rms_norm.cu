// RMSNorm on rows of H elements, with one block for each row. T is float, __half or __nv_bfloat16.

// Returns the sum of `value` over the block, to every thread.
__device__ float block_sum(float value) {
    __shared__ float of_warps[32];
    for (int lanes = 16; lanes; lanes /= 2) value += __shfl_xor_sync(~0u, value, lanes);
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += of_warps[warp];
    return sum;
}

template <class T, int H, int UNROLL = 1>
__global__ void rms_norm(const T *x, const T *w, T *y, float eps) {
    x += size_t(blockIdx.x) * H, y += size_t(blockIdx.x) * H;
    float squares = 0;
#pragma unroll UNROLL
    for (int i = threadIdx.x; i < H; i += blockDim.x) squares += float(x[i]) * float(x[i]);
    const float scale = rsqrtf(block_sum(squares) / H + eps);
#pragma unroll UNROLL
    for (int i = threadIdx.x; i < H; i += blockDim.x) y[i] = T(float(x[i]) * scale * float(w[i]));
}

// Every row adds to dw, which has to start as zeros.
template <class T, int H, int UNROLL = 1>
__global__ void rms_norm_backward(const T *x, const T *w, const T *dy, T *dx, float *dw, float eps) {
    x += size_t(blockIdx.x) * H, dy += size_t(blockIdx.x) * H, dx += size_t(blockIdx.x) * H;
    float squares = 0, dot = 0;
#pragma unroll UNROLL
    for (int i = threadIdx.x; i < H; i += blockDim.x) {
        squares += float(x[i]) * float(x[i]);
        dot += float(x[i]) * float(w[i]) * float(dy[i]);
    }
    const float scale = rsqrtf(block_sum(squares) / H + eps);
    const float along_x = block_sum(dot) * scale * scale / H;
#pragma unroll UNROLL
    for (int i = threadIdx.x; i < H; i += blockDim.x) {
        dx[i] = T(scale * (float(dy[i]) * float(w[i]) - float(x[i]) * along_x));
        atomicAdd(dw + i, float(dy[i]) * float(x[i]) * scale);
    }
}
