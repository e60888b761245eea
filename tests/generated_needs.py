"""Generating sources whose kernels use dynamic shared memory, sync their grid, or only seem to."""

import random
from typing import NamedTuple

HEAD = """#include <cooperative_groups.h>
namespace cg = cooperative_groups;
extern __shared__ float temp[];
namespace pool { extern __shared__ __align__(32) char bytes[]; }
template <class T> struct Shared { __device__ operator T *() { extern __shared__ int raw[]; return (T *)raw; } };
"""
DYNAMIC = [
    "temp[threadIdx.x] = p[1]; __syncthreads(); p[2] += temp[3];",
    "p[3] += pool::bytes[threadIdx.x];",
    "atomicAdd((int *)Shared<int>() + threadIdx.y, 1);",
    "*(void **)p = temp;",
]
SYNCING = [
    "p[4] += 1; cg::this_grid().sync(); p[5] += p[6];",
    "for (int i = 0; i < p[7]; i++) { p[i] += 1; cg::sync(cg::this_grid()); }",
    "auto grid = cg::this_grid(); if (grid.is_valid()) grid.sync();",
    "auto grid = cg::this_grid(); auto token = grid.barrier_arrive(); p[8] += 1;"
    " grid.barrier_wait(static_cast<decltype(token) &&>(token));",
]
NEITHER = [
    "p[cg::this_grid().thread_rank()] += 1;",
    "p[9] += cg::this_grid().is_valid(); cg::this_thread_block().sync();",
    "__shared__ float own[33]; own[threadIdx.x] = p[1]; __syncthreads(); p[2] += own[threadIdx.y];",
    "__shared__ float4 wide[8]; wide[threadIdx.x].x = p[1]; __syncthreads(); p[2] += wide[threadIdx.y].x;",
    "__threadfence(); p[10] = atomicXor((unsigned *)p + cg::this_grid().block_rank(), 0x80000000); __syncthreads();",
    'int r; asm volatile("{ .reg .b32 temp; mov.b32 temp, 5; add.s32 %0, temp, temp; }" : "=r"(r)); p[11] += r;',
    "atomicAdd(*(double **)p, 1.0);",
    "\n#if __CUDA_ARCH__ >= 900\np[cg::this_grid().thread_rank()] += 1; cg::this_cluster().sync();\n#endif\n",
]


class Needs(NamedTuple):
    uses_dynamic_shared_memory: bool = False
    syncs_grid: bool = False


class Generated(NamedTuple):
    """`functions` and `kernels` can be compiled apart or as one `whole`. `needs` has each kernel's name expression."""

    functions: str
    kernels: str
    needs: dict[str, Needs]

    @property
    def whole(self):
        return self.functions + self.kernels.removeprefix(HEAD)


def generate(seed, kernel_count=12):
    chance = random.Random(seed)
    pieces = [(text, Needs(uses_dynamic_shared_memory=True)) for text in DYNAMIC]
    pieces += [(text, Needs(syncs_grid=True)) for text in SYNCING]
    pieces += [(text, Needs()) for text in NEITHER]
    calls = []

    def body():
        chosen = chance.sample(pieces, chance.randint(1, 2)) + chance.sample(
            calls, min(len(calls), chance.randint(0, 1))
        )
        needs = Needs(*map(any, zip(*(needs for _, needs in chosen), strict=True)))
        return "{" + "".join(f"\n  {{ {text} }}" for text, _ in chosen) + "\n}\n", needs

    functions = kernels = HEAD
    for number in range(kernel_count // 3):
        text, needs = body()
        heading = f"__device__ __noinline__ void function{number}(float *p)"
        functions += f"{heading} {text}"
        kernels += f"{heading};\n"
        calls.append((f"function{number}(p);", needs))
    needs_by_name = {}
    for number in range(kernel_count):
        text, needs = body()
        heading = f"__global__ void kernel{number}(float *p)"
        instance = f"template __global__ void kernel{number}<2>(float *);"
        name, definition = chance.choice([
            (f"kernel{number}", f'extern "C" {heading} {text}'),
            (f"space::kernel{number}", f"namespace space {{ {heading} {text} }}"),
            (f"kernel{number}<2>", f"template <int> {heading} {text} {instance}"),
        ])  # fmt: skip
        kernels += definition + "\n"
        needs_by_name[name] = needs
    return Generated(functions, kernels, needs_by_name)
