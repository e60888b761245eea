"""Complete programs, and how to compare their kernels with nvcc's.

Each has something that a careless way of skipping host code would get wrong. The host's main function is added.
"""

import pathlib
import re
import subprocess
import tempfile
from typing import NamedTuple

from support import NVCC, plan_of, program

from cudalink import Program, ProgramOptions, skipping
from cudalink.backends.base import RunOptions
from cudalink.pipeline.running import LocalRunner

MAIN = "\nint main() { return 0; }\n"


class Sample(NamedTuple):
    """The kernel `got` stores `value`, which nvcc works out as `expected`. `files` are headers, by their paths."""

    text: str
    value: str
    expected: int
    files: dict[str, str] = {}  # noqa: RUF012

    def save(self):
        for path, text in self.files.items():
            write(path, text)
        return write("whole.cu", f'{self.text}\nextern "C" __global__ void got(int *p) {{ *p = {self.value}; }}{MAIN}')


def write(path, text):
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def whole(path, headers=None, **options):
    return Program.from_file(path, ProgramOptions(**{"arch": "sm_80", **options}), headers=headers)


def first_attempt(text, **options):
    """Return the attempt that skipping the text's host code starts with."""
    job = plan_of(program(text, skip_host_code=True, **options)).job
    return skipping.first_attempt(job, RunOptions(), LocalRunner().run_once)


def by_nvcc(path, *flags, kind="ptx", arch="sm_80"):
    command = [NVCC, f"-{kind}", f"-arch={arch}", "-std=c++17", "--expt-relaxed-constexpr", "-Iinc", *flags]
    with tempfile.TemporaryDirectory() as folder:
        output = pathlib.Path(folder, f"nvcc.{kind}")
        done = subprocess.run([*command, path, "-o", output], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return output.read_bytes()


def kernels_of(ptx):
    """Each kernel's parameters and instructions. Each compiler names labels and unnamed namespaces its own way."""
    text = re.sub(r"//.*|(?<=\$L__BB)\d+|\d+_GLOBAL__N_\w+?_cu_[\da-f]{8}(?:_\d+?(?=\d[a-z]))?", "", ptx.decode())
    return {name: body.split() for name, body in re.findall(r"(?s)\.entry (\w+)(.*?)\n}\n", text)}


def stored_by_got(ptx):
    return int(re.search(r"(?:mov\.[bu]32 %r\d+,|st\.global\.\w+ \S+) (-?\d+);", " ".join(kernels_of(ptx)["got"]))[1])


SAMPLES = {
    "variable template": Sample(
        "template <class T> constexpr int width = 1;\ntemplate <> constexpr int width<float> = 4;\n"
        "template <class T> constexpr int width<T *> = 8;",
        "width<float> + width<int *> + width<char>", 13,
    ),
    "overload under sizeof": Sample(
        "#include <string>\n__device__ char pick(...);\nlong pick(int n) { return std::to_string(n).size(); }",
        "sizeof(pick(1))", 8,
    ),
    "overload in a trait": Sample(
        "#include <iostream>\nstruct Tag {};\nchar probe(...);\ninline double probe(Tag) { std::cout << 1; return 0; "
        "}\n"
        "template <class T> struct Size { static constexpr int value = sizeof(decltype(probe(T()))); };",
        "Size<Tag>::value", 8,
    ),
    "deduced return type": Sample("auto wide() { return 1.0; }", "sizeof(wide())", 8),
    "host variable under sizeof": Sample(
        "#define COUNT(a) (sizeof(a) / sizeof(*a))\n__device__ int table[2];\nnamespace n { int table[5];\n"
        "constexpr int count = COUNT(table); }",
        "n::count", 5,
    ),
    "host and device members": Sample(
        "#include <iostream>\n#include <string>\n#include <vector>\nstruct Grid { char tag; double step; int n = 3;\n"
        "  Grid(const std::vector<int> &v) : tag{'a'}, step(v.size()) {}\n  __host__ __device__ Grid() {}\n"
        "  __host__ void print() const { std::cout << n; }\n  std::string name() const;\n"
        "  friend std::ostream &operator<<(std::ostream &out, const Grid &g) { return out << g.n; }\n"
        "  __device__ int size() const { return n; } };\nstd::string Grid::name() const { return \"grid\"; }",
        "sizeof(Grid) + Grid().size()", 27,
    ),
    "members on one line": Sample(
        "#include <cstdio>\nstruct A { static constexpr int n = 7; void save(FILE *f); using T = short; };",
        "A::n + sizeof(A::T)", 9,
    ),
    "virtual host method": Sample(
        "#include <string>\nstruct Shape { int sides; virtual std::string name() const { return {}; } };\n"
        "struct Plain { char c; virtual int f() { return std::string().size(); } virtual void g();\n"
        "  __device__ Plain() {} };\nvoid Plain::g() {}\n"
        "__global__ void make(Plain *p) { *p = Plain(); }",
        "sizeof(Shape) + sizeof(Plain)", 32,
    ),
    "host constructor pads a base": Sample(
        "#include <string>\nstruct Base { Base() = default; Base(std::string s) {} long a; char b; };\n"
        "struct Other { Other(const std::string &); long a; char b; };\n"
        "struct Derived : Other { char c; };",
        "sizeof(Derived) + sizeof(Base)", 32,
    ),
    "empty constructor": Sample(
        "struct Cell { int n; Cell() {} };\n__device__ Cell cell;", "sizeof(cell)", 4
    ),
    "host class as a scope": Sample(
        "#include <vector>\nclass Solver { std::vector<int> v; public: enum { TILE = 16 };\n"
        "  struct Params { int a, b; }; static constexpr int pad = 3; int size() { return v.size(); } };",
        "Solver::TILE + Solver::pad + sizeof(Solver::Params)", 27,
    ),
    "specialisation with host members": Sample(
        "#include <string>\ntemplate <class T> struct Traits { static constexpr int n = 1; };\n"
        "template <> struct Traits<float> { static constexpr int n = 2;\n"
        '  static std::string name() { return "float"; } };\n'
        "template <> struct Traits<std::string> { static constexpr int n = 3; };",
        "Traits<float>::n", 2,
    ),
    "specialisation of a library's template": Sample(
        "#include <limits>\n#include <vector>\nstruct Fixed {};\nnamespace std {\n"
        "template <> struct numeric_limits<Fixed> { static constexpr int digits = 11; }; }",
        "std::numeric_limits<Fixed>::digits", 11,
    ),
    "constexpr function": Sample(
        "constexpr int twice(int n) { return 2 * n; }\nconst int base = twice(4);", "twice(base)", 16
    ),
    "namesakes of host things": Sample(
        '#include <string>\n#include <cstdlib>\nint width = rand();\nconst std::string name = "x";\n'
        "struct Config { std::string path; };\nstruct Job { Config config; };\n"
        "template <class Job> __device__ int f(int width, Job name) { return width + name; }",
        "f(2, 3)", 5,
    ),
    "pack": Sample(
        "void before() {\n#pragma pack(push, 1)\n}\nstruct Tight { char c; int n; };\n#pragma pack(pop)\n"
        "void loops() {\n#pragma unroll\nfor (int i = 0; i < 3; i++) {}\n#pragma omp parallel\n{} }",
        "sizeof(Tight)", 5,
    ),
    "a macro with both kinds": Sample(
        "#include <cstdio>\n#define OP(name, n) __device__ int name##_of() { return sizeof(#n) + (n >> 1); } \\\n"
        "  void name() { fflush(stdout); }\nOP(add, 4+4)\nOP(mul,\n  2)",
        "add_of() + mul_of()", 11,
    ),
    "macros for marks and namespaces": Sample(
        "#ifdef __CUDACC__\n#define HD __host__ __device__\n#else\n#define HD\n#endif\n"
        "#define OPEN(n) namespace n {\n#define CLOSE }\n#define KERNEL(n) extern \"C\" __global__ void n(int *p)\n"
        "OPEN(a) HD int one() { return 1; } void host() { throw 1; } CLOSE\nKERNEL(k) { *p = a::one(); }",
        "a::one()", 1,
    ),
    "a mark that depends on the compiler": Sample(
        "#if __CUDA_ARCH__ >= 700\n#define FN __device__\n#else\n#define FN static inline constexpr\n#endif\n"
        "FN int one() { return 1; }\n#ifndef __device__\n#define __device__\n#endif\n"
        "__device__ int two() { return 2; }",
        "one() + two()", 3,
    ),
    "marks as attributes": Sample("__attribute__((device)) int f() { return 6; }", "f()", 6),
    "pasted name": Sample(
        "#define CAT2(a, b) a##b\n#define CAT(a, b) CAT2(a, b)\nconstexpr int tile_800 = 6;",
        "CAT(tile_, __CUDA_ARCH__)", 6,
    ),
    "a list of types": Sample(
        "#include <cstdio>\n#define TYPES(X, ...) X(float, ##__VA_ARGS__) X(int, ##__VA_ARGS__)\n"
        "template <class T> __global__ void k(T *p) { *p = 1; }\ntemplate <class T> void run(T *p) { fflush(stdout); "
        "}\n"
        "#define BOTH(T) template __global__ void k<T>(T *); template void run<T>(T *);\nTYPES(BOTH)",
        "1", 1,
    ),
    "two heads": Sample(
        "#if __CUDA_ARCH__ < 700\n__device__ int f(int) {\n#else\n__device__ int f(long) {\n#endif\n  return 2; }\n"
        "#if __CUDA_ARCH__ < 700\nvoid host(int) {\n#else\nvoid host(long) {\n#endif\n  throw 1; }",
        "f(0)", 2,
    ),
    "a library's macro with a plain name": Sample(
        "#include <cuComplex.h>\nconstexpr int n = 9;\n#ifdef cudaStreamDefault\n"
        "void host() { throw 1; }\n__device__ int f() { return n; }\n#endif",
        "f() + sizeof(cuComplex)", 17,
    ),
    "dead text": Sample("#if 0\nit's { not code\n#elif defined(UNSET)\n}}\n#endif", "1", 1),
    "the system's macros": Sample(
        '#ifdef __linux__\n#include <unistd.h>\n#define N 4\n#else\n#error "unknown"\n#endif\n'
        "#ifdef __GNUC__\nvoid gnu() {}\n#else\n#error \"no GNU\"\n#endif\n#ifndef PATH_MAX\n#define PATH_MAX 9\n"
        "#endif",
        "N", 4,
    ),
    "the driver's header": Sample(
        "#include <cuda.h>\n#include <vector>\n#if CUDA_VERSION >= 12000\nconstexpr int n = 12;\n#else\n"
        "constexpr int n = 11;\n#endif",
        "n", 12,
    ),
    "literals and comments": Sample(
        'const char *text() { return R"x(} __global__ void no() {)x" "}"; /* } */ }\n// {\nchar brace = \'{\';',
        "1'0", 10,
    ),
    "marked only where declared": Sample(
        "struct S { __device__ int f(int n); int f(float); };\nint S::f(float) { throw 1; }\n"
        "int S::f(int n) { return n; }\ntemplate <class T> __device__ int g(T) { return 1; }\n"
        "template <> int g<int>(int) { return 2; }",
        "S().f(3) + g(0)", 5,
    ),
    "kinds of declarator": Sample(
        "typedef struct { int a; } Pair, *PairPointer;\ntypedef int (*Callback)(int), Row[3];\nenum Mode : char { A, "
        "B };\n"
        "const int first(2), second{3}, third = 4;\nnamespace real { using Big = double; }\nnamespace alias = real;\n"
        "int (*hook)(int) = nullptr;\nauto lambda = [](int n) { throw n; };\nunion __align__(16) U { char c; };",
        "sizeof(PairPointer) + sizeof(Callback) + sizeof(Row) + B + first + second + third "
        "+ sizeof(alias::Big) + sizeof(U)",
        62,
    ),
    "comparisons in template heads": Sample(
        "#include <type_traits>\n#include <vector>\n"
        "template <int N, typename std::enable_if<N < 4, int>::type = 0> __device__ int f() { return 1; }\n"
        "template <int N, std::enable_if_t<(N >= 4), int>* = nullptr> __device__ int f() { return 2; }\n"
        "template <int N, bool small = N < 2, "
        "class V = std::vector<std::vector<int>>> int host() { return V().size(); }",
        "f<1>() + f<5>()", 3,
    ),
    "ways to end a function": Sample(
        "#include <vector>\nstruct A { int n; int m;\n  A(int) try : n{1}, m(2) { throw 1; } catch (...) { }\n"
        "  auto f() const noexcept -> int { return std::vector<int>().size(); }\n"
        "  operator bool() const { throw 1; }\n  int operator()(int) { throw 1; } };\n"
        'extern "C" { void c() { throw 1; } }\nextern "C" void d() { throw 1; };',
        "sizeof(A)", 8,
    ),
    "runtime types": Sample(
        "struct Job { cudaStream_t stream; cudaPitchedPtr at; cudaEvent_t done;\n"
        "  void wait() { cudaEventSynchronize(done); } };\n"
        "__global__ void read(cudaTextureObject_t t, float *p) { *p = tex2D<float>(t, 0.5f, 0.5f); }",
        "sizeof(Job)", 48,
    ),
    "unused device code that needs the host": Sample(
        "#include <cstdio>\n__host__ __device__ void report(FILE *f) { }\n", "1", 1
    ),
    "a header that comes with another": Sample(
        "#include <functional>\n#include <chrono>\n#include <vector>\nusing std::vector;",
        "sizeof(std::tuple<int, int>)", 8,
    ),
    "own headers": Sample(
        '#include "lib/util.h"\n#include <deep.h>\n#include "lib/../lib/util.h"\n#define WHICH "util.h"\n'
        '#include WHICH',
        "A + B + C + D", 15,
        {
            "lib/util.h": '#pragma once\n#include <map>\n#include "signal.h"\nconstexpr int A = 1;\nstd::map<int, '
            'int> m;',
            "lib/signal.h": "#ifndef __SIGNAL__\n#define __SIGNAL__\nconst int B = 2;\nvoid f() { throw 1; }\n#endif",
            "inc/deep.h": "enum { C = 4 };\ninline void g() { throw 1; }",
            "util.h": "#define D 8\ninline void h() { throw 1; }",
        },
    ),
    "a header included twice": Sample(
        '#define NAME one\n#define MARK __device__\n#include "body.h"\n#undef NAME\n#define NAME two\n'
        '#include "body.h"',
        "one() + two()", 6,
        {"body.h": "MARK int NAME() { return 3; }\nvoid NAME(int) { throw 1; }"},
    ),
    "a list for both sides": Sample(
        'enum Colour {\n#define X(name) name,\n#include "colours.def"\n#undef X\n};\n'
        'const char *names[] = {\n#define X(name) #name,\n#include "colours.def"\n};',
        "BLUE", 2, {"colours.def": "X(RED) X(GREEN) X(BLUE)"},
    ),
    "own headers with a library's names": Sample(
        '#include "png.h"\n#include <torch/mine.h>\n#include <thread>', "A + B + C", 7,
        {"inc/png.h": "#define A 1", "inc/torch/mine.h": "#define B 2", "inc/thread": "#define C 4"},
    ),
    "host code that a condition hides": Sample(
        "#include <iostream>\n#include <string>\n#define DEBUG 0\nstruct A { int n;\n#if DEBUG\nstd::string s;\n"
        "#endif\n"
        "__host__ __device__ A &operator=(const A &a) {\n#if DEBUG\nstd::cout << 1;\n#endif\n"
        "n = a.n + 10; return *this; } };\n__device__ int f() { A a{1}, b{2}; a = b; return a.n; }",
        "f() + sizeof(A)", 16,
    ),
    "host code that a macro hides": Sample(
        "#include <iostream>\n#include <nv/target>\n__host__ __device__ int f() {\n"
        "NV_IF_ELSE_TARGET(NV_IS_HOST, (std::cout << 1; return 1;), (return 2;)) }",
        "f()", 2,
    ),
    "a function for both sides that only the host can run": Sample(
        "#include <iostream>\nstruct A { int n; __host__ __device__ void print() {\n#ifndef __CUDA_ARCH__\n"
        "std::cout << n;\n#endif\n} };\ntemplate <class T> __host__ __device__ void fail(T) { std::cerr << 1; }",
        "sizeof(A)", 4,
    ),
    "pack as an operator": Sample(
        'void before() { _Pragma("pack(push, 1)") throw 1; }\nstruct Tight { char c; int n; };\n_Pragma("pack(pop)")',
        "sizeof(Tight)", 5,
    ),
    "pointers to host types": Sample(
        "#include <cstdio>\n#include <vector>\nstruct Owner { std::vector<int> v; };\n"
        "struct View { char c; Owner *owner;\nstd::vector<int> *all = nullptr;\nFILE *log; char d; };\n"
        "struct More : View { char e; };",
        "sizeof(More)", 40,
    ),
    "a host class that host functions mention": Sample(
        "#include <vector>\nstruct Grid { std::vector<int> v; static constexpr int n = 5; static Grid &get();\n"
        "  struct View { friend struct Grid; View(Grid &); int a; }; };",
        "Grid::n + sizeof(Grid::View)", 9,
    ),
    "a constexpr function that throws": Sample(
        "#include <stdexcept>\nconstexpr int half(int n) { if (n % 2) throw std::invalid_argument(\"odd\");\n"
        "  return n / 2; }\nconstexpr int n = half(8);",
        "n", 4,
    ),
    "a host variable in a constant": Sample(
        "const char table = 4;\nnamespace a { double table[7];\n"
        "template <class T> constexpr int size(T &) { return sizeof(T); }\nconstexpr int n = size(table); }",
        "a::n", 56,
    ),
    "constants that call the host": Sample(
        "#include <unistd.h>\n#include <utility>\nconst int a = getpid();\nconst int b = getpid();\n"
        "auto [c, d] = std::make_pair(1, 2);\n__device__ int f(int a, int b, int c) { return a + b + c; }",
        "f(1, 2, 3)", 6,
    ),
    "what nvcc includes by itself": Sample(
        "#include <iostream>\n#include <version>\n#ifndef M_PI\n#define M_PI 3.14f\n#endif\nusing namespace std;",
        "sizeof(M_PI) + sizeof(fmax(1.f, 0)) + numeric_limits<char>::digits / 7 + CLOCKS_PER_SEC", 1000017,
    ),
    "specialisations for the host's library": Sample(
        "#include <functional>\n#include <limits>\nstruct F {};\nnamespace std { template <> struct hash<F> {}; "
        "template <> struct numeric_limits<F> { static constexpr int digits = 9; }; }",
        "std::numeric_limits<F>::digits", 9,
    ),
    "a default after its own header": Sample(
        "#include <float.h>\n#include <iostream>\n#ifndef FLT_DIG\n#define FLT_DIG 1\n#endif", "FLT_DIG", 6
    ),
    "renumbered lines": Sample(
        '#include <cstdio>\n#line 500 "made.cu"\nstruct A { char c;\nvoid save(FILE *f); };', "sizeof(A)", 1
    ),
}  # fmt: skip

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
extern "C" __global__ void pairs(int *p) { *p = thrust::make_pair(1, 2).second + cub::LowerBound(p, 4, 1); }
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
