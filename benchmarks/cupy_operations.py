"""A broad sample of CuPy's operations. Each gives an array, and none depends on the order of atomic additions."""

import cupy
import numpy

AXPY = (
    """extern "C" __global__ void axpy(float a, const float *x, float *y) { y[threadIdx.x] += a * x[threadIdx.x]; }"""
)
FILL = "template <class T, int N> __global__ void fill(T *out) { out[threadIdx.x] = N; }"


def raw_kernel(x):
    y = x.copy()
    cupy.RawKernel(AXPY, "axpy")((1,), (x.size,), (numpy.float32(3), x, y))
    return y


def cooperative(x):
    y = x.copy()
    source = "#include <cooperative_groups.h>\n" + AXPY.replace("; }", "; cooperative_groups::this_grid().sync(); }")
    cupy.RawKernel(source, "axpy", enable_cooperative_groups=True)((1,), (x.size,), (numpy.float32(3), x, y))
    return y


def raw_module(x):
    names = ["fill<float, 3>", "fill<int, 4>"]
    y = x.copy()
    cupy.RawModule(code=FILL, name_expressions=names).get_function(names[0])((1,), (x.size,), (y,))
    return y


def dot_plus_one(a, b):
    return cupy.sum(a * b + 1, axis=0)


def flip_small(a):
    return a if a > 0.5 else -a


def thirty():
    random = numpy.random.default_rng(0)
    x = cupy.asarray(random.random(256, dtype=numpy.float32))
    whole = cupy.asarray(random.integers(0, 16, 256))
    square = x.reshape(16, 16)
    yield x + 1
    yield x * x
    yield cupy.sin(x)
    yield cupy.exp(x)
    yield cupy.sqrt(x)
    yield x.astype(cupy.float16)
    yield x.astype(cupy.complex64) * 1j
    yield x > 0.5
    yield cupy.where(whole % 2, x, 0)
    yield cupy.clip(x, 0.2, 0.8)
    yield cupy.arange(100)
    yield cupy.linspace(0, 1, 50)
    yield square.T.copy()
    yield square.sum(axis=0)
    yield square.max(axis=0)
    yield square.argmin(axis=0)
    yield square.mean(axis=0)
    yield square.var(axis=0)
    yield square.cumsum(axis=0)
    yield x[whole]
    yield cupy.bincount(whole)
    yield cupy.concatenate([square.T, square])
    yield cupy.tril(square)
    yield cupy.roll(x, 3)
    yield cupy.isclose(x, 0.5, atol=0.1)
    yield cupy.searchsorted(x[:1], x)
    yield cupy.ElementwiseKernel("T x", "T y", "y = x * x - 1", "less_one")(x)
    yield cupy.ReductionKernel("T x", "T y", "x * x", "a + b", "y = sqrt(a)", "0", "length")(square, axis=0)
    yield raw_kernel(x)
    yield raw_module(x)


def others():
    """These reach the rest of CuPy's ways to the compiler: CUB, fusion, its own JIT, and the kernels of cupyx."""
    from cupyx import jit
    from cupyx.scipy import ndimage, signal, sparse, special

    @jit.rawkernel()
    def twice(values):
        values[jit.threadIdx.x] *= 2

    random = numpy.random.default_rng(1)
    x = cupy.asarray(random.random(256))
    square = x.reshape(16, 16)
    doubled = x.copy()
    twice[1, 256](doubled)
    yield doubled
    yield cupy.fuse(dot_plus_one)(square, square)
    yield cupy.vectorize(flip_small)(x)
    yield cupy.nansum(x)
    yield cupy.unique((x * 9).astype(cupy.int8))
    yield cupy.partition(x, 3)[3]
    yield cupy.nonzero(x > 0.5)[0]
    yield cupy.histogram(x, 8)[0]
    yield cupy.interp(x, cupy.sort(x), x)
    yield cupy.pad(square, 2, "reflect")
    yield cupy.packbits(x > 0.5)
    yield cupy.einsum("ij,kj->ik", *[(square * 9).astype(cupy.int32)] * 2)
    yield cupy.fft.fft(x)
    yield cupy.random.RandomState(3).poisson(4, 64)
    yield special.gammaln(x)
    yield special.erf(x.astype(cupy.float16))
    yield ndimage.gaussian_filter(square, 1)
    yield ndimage.median_filter(square, 3)
    yield signal.lfilter(x[:2], x[2:4] + 1, x)
    yield sparse.csr_matrix(square * (square > 0.5)).multiply(square).toarray()
    yield cooperative(x.astype(cupy.float32))
