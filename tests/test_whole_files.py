"""The kernels of whole files are nvcc's."""

import random

import pytest
from support import needs_cccl, needs_cub, needs_nvcc, on_one_toolchain
from whole_files import MAIN, SAMPLES, by_nvcc, kernels_of, stored_by_got, whole, write

pytestmark = needs_cccl


@pytest.mark.parametrize("name", SAMPLES)
def test_device_code_sees_all_that_it_sees_under_nvcc(name):
    sample = SAMPLES[name]
    ptx = whole(sample.save(), include_path="inc", warnings_as_errors=True).compile("ptx").code
    assert stored_by_got(ptx) == sample.expected


@needs_nvcc
@pytest.mark.parametrize("name", SAMPLES)
def test_nvcc_gives_the_same_kernels(name):
    path = SAMPLES[name].save()
    assert kernels_of(whole(path, include_path="inc").compile("ptx").code) == kernels_of(by_nvcc(path))


def generated(seed, count):
    """A program whose declarations use earlier ones, in the main file and in headers. Each has a kernel to show it."""
    choose = random.Random(seed)
    values, types = ["1"], ["int", "char", "double"]
    parts = []
    for n in range(count):
        value, other, kind = choose.choice(values), choose.choice(values), choose.choice(types)
        host = choose.choice([
            f"std::string s{n}() const {{ return std::to_string({value}); }}", f"S{n}(std::vector<{kind}> v);",
            f"virtual void v{n}(FILE *) {{}}", f"__host__ int h{n}() {{ return puts(\"}}\"); }}", "",
            f"static std::vector<int> all{n};", f"friend bool operator<(const S{n} &, std::string) {{ throw 1; }}",
        ])  # fmt: skip
        text, gives, is_type = choose.choice([
            (f"constexpr int c{n} = ({value} + {other}) % 97;", f"c{n}", False),
            (f"enum {{ e{n} = {value} % 89 }};", f"e{n}", False),
            (f"#define M{n} ({value} % 83)\n", f"M{n}", False),
            (f"namespace n{n} {{ const int c = {value}; std::string d; }}", f"n{n}::c", False),
            (f"constexpr int f{n}(int a) {{ return a % 79; }}", f"f{n}({value})", False),
            (f"char o{n}(...); {kind} *o{n}(int) {{ throw 1; }}", f"(int)sizeof(o{n}(1))", False),
            (f"template <class T> constexpr int v{n} = 1; template <> constexpr int v{n}<{kind}> = {value};",
             f"v{n}<{kind}>", False),
            (f"template <class T> struct S{n} {{ enum {{ n = 1 }}; }};\n"
             f"template <class T> struct S{n}<T *> {{ enum {{ n = {value} }}; {host} }};", f"S{n}<int *>::n", False),
            (f"struct S{n} {{ {kind} a; {host} char b; }};", f"S{n}", True),
            (f"struct B{n} {{ {kind} a; char b; B{n}(std::string); }}; struct S{n} : B{n} {{ {host} char c; }};",
             f"S{n}", True),
            (f"#if __CUDA_ARCH__ > 700\ntypedef {kind} T{n};\n#else\ntypedef short T{n};\n#endif\n", f"T{n}", True),
        ])  # fmt: skip
        (types if is_type else values).append(gives)
        shown = f"sizeof({gives})" if is_type else gives
        if choose.random() < 0.5:
            text += f' extern "C" __global__ void k{n}(int *p) {{ *p = {shown}; }}'
            text += f" void run{n}(std::vector<int> v) {{ k{n}<<<{shown}, 1>>>(v.data()); }}"
        if choose.random() < 0.2:
            write(f"inc/part{n}.h", f"#pragma once\n{text}\n")
            text = f"#include <part{n}.h>\n"
        parts.append(f"\n{text}" if text.startswith("#") else text + choose.choice([" ", "\n"]))
    return write("whole.cu", "#include <cstdio>\n#include <string>\n#include <vector>\n" + "".join(parts) + MAIN)


@needs_nvcc
@pytest.mark.parametrize("seed", range(4))
def test_nvcc_gives_the_same_kernels_for_generated_programs(seed):
    path = generated(seed, 80)
    assert kernels_of(whole(path, include_path="inc").compile("ptx").code) == kernels_of(by_nvcc(path))


LIBRARIES = """#include <cooperative_groups.h>
#include <cub/cub.cuh>
#include <iostream>
#include <mma.h>
#include <thrust/device_vector.h>
#include <thrust/sort.h>
extern "C" __global__ void total(int *p) {
  using Reduce = cub::BlockReduce<int, 128>;
  __shared__ Reduce::TempStorage block;
  __shared__ cub::WarpScan<int>::TempStorage warp;
  int sum = Reduce(block).Sum(p[threadIdx.x]);
  cooperative_groups::this_thread_block().sync();
  cub::WarpScan<int>(warp).InclusiveSum(sum, p[threadIdx.x]);
}
extern "C" __global__ void pairs(int *p) { *p = thrust::make_pair(1, 2).second; }
extern "C" __global__ void tiles(float *p) {
  nvcuda::wmma::fragment<nvcuda::wmma::accumulator, 16, 16, 16, float> c;
  nvcuda::wmma::fill_fragment(c, 1.f);
  nvcuda::wmma::store_matrix_sync(p, c, 16, nvcuda::wmma::mem_row_major);
}
int main() {
  thrust::device_vector<int> v(128);
  total<<<1, 128>>>(thrust::raw_pointer_cast(v.data()));
  std::cout << v[0];
}
"""


@needs_cub
def test_the_umbrella_headers_give_what_device_code_uses():
    kernels = kernels_of(whole(write("whole.cu", LIBRARIES)).compile("ptx").code)
    assert {"total", "pairs", "tiles"} <= kernels.keys()
    assert any(word.startswith(("redux.sync", "shfl.sync")) for word in kernels["total"])
    assert any(word.startswith("wmma.store") for word in kernels["tiles"])


@on_one_toolchain
def test_the_device_runtime_needs_no_include():
    text = "__global__ void set(cudaGraphConditionalHandle handle) { cudaGraphSetConditional(handle, 1); }"
    assert b"cudaGraphSetConditional" in whole(write("whole.cu", text + MAIN)).compile("ptx").code
