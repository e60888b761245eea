"""Seeded calls, made on two Kernels of one code: one that prepares fast launchers, and one that never does.

`compare` runs in a process with the stand-in driver of two_gpus.c, which records each launch. The frameworks are
pretended too, because their real arrays need a GPU. test_launch_frameworks.py compares the two paths on the real ones.
"""

import collections
import ctypes
import random
import sys
import types
from decimal import Decimal

import numpy
from support import program

import cudalink
from cudalink import CUDAError, Kernel
from cudalink.toolchain import driver

# The stand-in puts an address or a stream on GPU 1 if it has bit 44, and calls it managed if it has bit 45.
ON_GPU = (1 << 46, 1 << 46 | 1 << 44)
MANAGED = 1 << 45
SOURCES = {
    "arrays": "__global__ void k(const float *x, float2 *y, void *z) {}",
    "numbers": """#include <cuda_bf16.h>
        __global__ void k(float *x, int, unsigned char, float, double, bool, __half, __nv_bfloat16, int2) {}""",
    "members": """struct Inner { short count; const float *table; };
        struct Params {
            float *x; Inner inner; unsigned mode : 3; int shift : 7;
            union { int whole; float part; }; int sizes[2]; void *more[2];
        };
        __global__ void k(Params p, int n) {}""",
    "views": """#include <cuda/std/mdspan>
        #include <cuda/std/span>
        using namespace cuda::std;
        __global__ void k(mdspan<float, dextents<int, 2>, layout_stride> m, span<const float> s) {}""",
    "shaped": "__global__ void __launch_bounds__(128) k(float *x) { extern __shared__ float s[]; *x = *s; }",
}
CURRENT_STREAMS = {"torch": 0, "cupy": 0}


class Dtype(str):
    is_complex = property(lambda self: "complex" in self)


class Memory:
    """What every pretended array is made from. Its defaults suit a `float*`, and now and then a trait is changed."""

    def __init__(self, draw, device):
        def usually(usual, *others):
            return usual if draw.random() < 0.93 else draw.choice(others)

        self.dtype = numpy.dtype(usually("f4", "f8", "c8", "c8", "c8", "i4", "u1"))
        self.device = usually(device, 1 - device)
        self.address = usually(
            ON_GPU[self.device] + 64 * draw.randrange(99), 0, MANAGED, ON_GPU[self.device] + 4, 1 << 32
        )
        self.offset = usually(0, (1 << 32) // self.dtype.itemsize)
        self.shape = usually(draw.choice([(4, 8), (2, 6)]), (0, 3), (8,), (1 << 20, 1 << 12))
        host = numpy.lib.stride_tricks.as_strided(numpy.zeros(1, self.dtype), self.shape)
        contiguous = tuple(int(numpy.prod(self.shape[axis + 1 :])) for axis in range(len(self.shape)))
        self.steps = usually(contiguous, contiguous[::-1], (0,) * len(self.shape))
        self.strides = tuple(step * self.dtype.itemsize for step in self.steps)
        self.is_contiguous = self.steps == contiguous or 0 in self.shape
        self.nbytes = host.nbytes
        self.is_on_gpu, self.is_read_only = usually(True, False), usually(False, True)
        self.is_neg, self.is_conj = usually(False, True), self.dtype.kind == "c" and draw.random() < 0.5
        self.stream = usually(0, ON_GPU[self.device], ON_GPU[self.device] + 8)


class Tensor:
    __module__ = "torch"

    def __init__(self, memory):
        self.is_cuda, self.nbytes, self.shape = memory.is_on_gpu, memory.nbytes, memory.shape
        self.device = f"cuda:{memory.device}" if memory.is_on_gpu else "cpu"
        self.dtype = Dtype(f"torch.{memory.dtype}")
        self.data_ptr, self.storage_offset = lambda: memory.address, lambda: memory.offset
        self.element_size, self.get_device = lambda: memory.dtype.itemsize, lambda: memory.device
        self.is_contiguous, self.stride = lambda: memory.is_contiguous, lambda: memory.steps
        self.is_conj, self.is_neg = lambda: memory.is_conj, lambda: memory.is_neg


class ndarray:
    __module__ = "cupy"

    def __init__(self, memory):
        self.dtype, self.shape, self.strides = memory.dtype, memory.shape, memory.strides
        self.nbytes, self.itemsize, self._c_contiguous = memory.nbytes, memory.dtype.itemsize, memory.is_contiguous
        self.flags = types.SimpleNamespace(c_contiguous=memory.is_contiguous)
        self.data = types.SimpleNamespace(ptr=memory.address, device_id=memory.device)


class Buffer:
    __module__ = "cuda.core"

    def __init__(self, memory):
        self.handle, self.size, self.is_device_accessible = memory.address, memory.nbytes, memory.is_on_gpu
        self.device_id = memory.address >> 44 & 1


class WithInterface:
    def __init__(self, memory):
        self.__cuda_array_interface__ = {
            "data": (memory.address, memory.is_read_only),
            "typestr": memory.dtype.str,
            "shape": memory.shape,
            "strides": memory.strides,
            "stream": memory.stream or None,
        }


class DeviceNDArrayBase(WithInterface):
    __module__ = "numba.cuda"

    def __init__(self, memory):
        memory.is_read_only = False
        super().__init__(memory)
        self.dtype, self.shape, self.strides, self.stream = memory.dtype, memory.shape, memory.strides, memory.stream
        self.device_ctypes_pointer = ctypes.c_void_p(memory.address)


def pretend_frameworks():
    def stream_of(package, device):
        return CURRENT_STREAMS[package] and CURRENT_STREAMS[package] + ON_GPU[device]

    raw = types.SimpleNamespace(_cuda_getCurrentRawStream=lambda device: stream_of("torch", device))
    cuda = types.SimpleNamespace(get_current_stream=lambda device: types.SimpleNamespace(ptr=stream_of("cupy", device)))
    sys.modules["torch"] = types.SimpleNamespace(_C=raw)
    sys.modules["torch.cuda"] = types.SimpleNamespace(is_initialized=lambda: True)
    sys.modules["cupy"], sys.modules["cupy.cuda"] = types.SimpleNamespace(cuda=cuda), cuda


class Caller:
    """Makes calls in one style, such as "tensors and a tuple for the grid", whose values and traits vary."""

    def __init__(self, draw, style_seed, device):
        self.draw, self.style_seed, self.device = draw, style_seed, device

    def call(self, name):
        self.style = random.Random(self.style_seed)
        arguments = getattr(self, name)()
        return arguments[: self.sometimes(None, -1)], self.keywords(name)

    def sometimes(self, usual, *others):
        return usual if self.draw.random() < 0.96 else self.draw.choice(others)

    def array(self, *others):
        kind = self.style.choice([Tensor, Tensor, ndarray, Buffer, WithInterface, DeviceNDArrayBase, *others])
        is_marked = self.sometimes(self.style.random() < 0.2, True, False)
        is_optional = self.style.random() < 0.3
        if kind is int:
            return self.sometimes(ON_GPU[0] + self.draw.randrange(99), 0, 1000, -1, 1 << 64, None)
        if kind is None or (None in others and is_optional and self.draw.random() < 0.5):
            return self.sometimes(None, 0)
        made = self.sometimes(kind, Tensor, ndarray)(Memory(self.draw, self.device))
        return cudalink.strided(made) if is_marked else made

    def pointer(self):
        return self.array(int, None)

    def number(self):
        cls = self.style.choice([int, int, float, bool, numpy.int64, numpy.float32, numpy.longdouble, Decimal])
        value = self.sometimes(self.draw.randrange(2), 2, -1, 64, 300, 70_000, 1 << 31, 1 << 62, 0.5, 1e300, "1e400")
        with numpy.errstate(all="ignore"):
            try:
                return cls(value)
            except (ValueError, OverflowError):
                return value

    def arrays(self):
        return [self.pointer() for _ in range(3)]

    def numbers(self):
        pair = self.sometimes((self.number(), 1), (1, 2, 3))
        return [self.pointer(), *(self.number() for _ in range(7)), pair]

    def members(self):
        inner = {"count": self.number(), "table": self.pointer()}
        values = {"x": self.pointer(), "inner": inner, "mode": self.number(), "shift": self.number()}
        values |= {self.sometimes("whole", "part"): self.number(), "sizes": [self.number(), 2]}
        values["more"] = [self.pointer(), None, None][: self.sometimes(2, 1, 3)]
        values |= self.sometimes({}, {"part": 1.5}, {"unknown": 1})
        if self.style.random() < 0.3:
            values.pop(self.sometimes("x", "mode", "inner"))
            default = self.sometimes(self.style.choice([0, None]), 0, 1, None)
            values = collections.defaultdict(lambda: default, values)
        values.pop(self.sometimes(None, "shift"), None)
        return [values, self.number()]

    def views(self):
        return [self.array(), self.array()]

    def shaped(self):
        return [self.pointer()]

    def lengths(self, usual, *others):
        first = self.sometimes(usual, *others)
        return self.style.choice([first, first, (first, 1), [first, self.sometimes(2, 0, 65536), 1]])

    def keywords(self, name):
        keywords = {
            "grid": self.lengths(2 * self.draw.randint(1, 9), 0, -1, 3, 2.0, 1 << 31, numpy.int64(4)),
            "block": self.lengths(self.draw.choice([32, 64]), 0, 32.0, 256, 2048),
        }
        stream = types.SimpleNamespace(
            cuda_stream=self.sometimes(self.style.choice([0, ON_GPU[self.device]]), 0, 7, *ON_GPU),
            device_index=self.sometimes(self.device, 1 - self.device),
        )
        if self.style.random() < 0.5:
            stream.__cuda_stream__ = lambda: (0, stream.cuda_stream)
        optional = {
            "shared_memory": self.sometimes(128 * self.draw.randrange(3), -1, 128.0, 1 << 20),
            "stream": stream,
            "cluster": self.lengths(2, 3, 2.0, 32),
            "cooperative": self.sometimes(True, False),
            "pdl": self.sometimes(True, False, "no"),
        }
        chances = {"shared_memory": 0.95 if name == "shaped" else 0.1, "stream": 0.3, "cluster": 0.3 * self.device}
        for keyword, value in optional.items():
            if self.sometimes(self.style.random() < chances.get(keyword, 0.1), True, False):
                keywords[keyword] = value
        return keywords


def compare(seeds):
    """Assert that both Kernels do the same for every call. Return how many calls went each way, for each kernel."""
    pretend_frameworks()
    stand_in = driver.open_library()
    record = (ctypes.c_char * (1 << 16)).in_dll(stand_in, "last_launch")
    waits = ctypes.c_int.in_dll(stand_in, "waits")
    counts = collections.Counter()

    def outcome(kernel, arguments, keywords):
        record.value, waits.value = b"", 0
        try:
            kernel(*arguments, **keywords)
        except CUDAError as error:
            return "refused", str(error)
        return "launched", record.value, waits.value

    for name, source in SOURCES.items():
        code = Kernel(program(source, arch="compute_80", std="c++20"), "k")._builds.code
        full = Kernel(code, "k")
        full._launcher._prepare = lambda *_: None
        (ctypes.c_int * 64).in_dll(stand_in, "argument_sizes")[:16] = ([p.size for p in full.parameters] + [0] * 16)[
            :16
        ]
        fast = Kernel(code, "k")
        bind, full_path_calls = fast._signature.bind, []
        fast._signature.bind = lambda *given, bind=bind, calls=full_path_calls: calls.append(1) or bind(*given)
        for seed in seeds:
            draw = random.Random(seed)
            caller = Caller(draw, style_seed=f"{name} {seed}", device=seed % 2)
            fast._launcher.__init__(fast._signature, fast._builds)
            for _ in range(40):
                CURRENT_STREAMS.update(
                    torch=caller.sometimes(8 * (seed % 5 == 0), 0, 8), cupy=caller.sometimes(0, 8, 16)
                )
                driver.call("cuCtxPushCurrent", 1 + caller.sometimes(caller.device, 1 - caller.device))
                arguments, keywords = caller.call(name)
                full_path_calls.clear()
                expected, found = outcome(full, arguments, keywords), outcome(fast, arguments, keywords)
                assert found == expected, (name, seed, found, expected)
                counts[name, "fast" if found[0] == "launched" and not full_path_calls else found[0]] += 1
                driver.call("cuCtxPopCurrent")
    return counts
