// numba's calling convention: the result goes through a pointer, and 0 means no exception.
extern "C" __device__ int cube(int *result, int x) {
    *result = x * x * x;
    return 0;
}
