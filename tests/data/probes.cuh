// What the probes of header_oracle.py are made of. It uses nothing of the library that they try.
#line 1 "probes.cuh"
typedef unsigned long long Bits;

// These are types for the traits to tell apart.
struct Plain { char a; double b; };
struct Empty {};
struct Derived final : Plain { constexpr __host__ __device__ int operator()(int x) const noexcept { return x + 1; } };
struct Virtual { __device__ virtual ~Virtual(); __device__ virtual void f() = 0; };
union Either { int a; float b; };
enum Unscoped { only };
enum class Colour : short { red = 3 };

// This is a program's own template beside the library's functions.
namespace own { using ::pow; template <class T> __device__ char pow(T, int); }

// The library's classes are in std under nvcc, and in cuda::std here, so their names cannot be compared.
template <int Size, int Alignment> struct Layout {};
template <class T, bool = __is_class(T) || __is_enum(T) || __is_union(T)> struct Kind { typedef T type; };
template <class T> struct Kind<T, true> { typedef Layout<sizeof(T), alignof(T)> type; };
template <class T> struct Kind<T &, false> { typedef typename Kind<T>::type &type; };
template <class T> struct Kind<T &&, false> { typedef typename Kind<T>::type &&type; };
template <class T> struct Kind<T *, false> { typedef typename Kind<T>::type *type; };

template <class T> constexpr __host__ __device__ Bits bits(T x) { return (Bits)x; }
constexpr __host__ __device__ Bits bits(float x) { return __builtin_bit_cast(unsigned, x); }
constexpr __host__ __device__ Bits bits(double x) { return __builtin_bit_cast(Bits, x); }
constexpr __host__ __device__ Bits bits(const char *text) { return *text ? *text + 256 * bits(text + 1) : 0; }
constexpr __host__ __device__ Bits bits(decltype(nullptr)) { return 0; }

// A fact is read from the mangled name of its instance.
template <int Number, class T, Bits Value> __device__ char fact;
#define LAYOUT(number, ...) template __device__ char fact<number, Kind<__VA_ARGS__>::type, 0>;
#define TYPE(number, ...) LAYOUT(number, decltype(__VA_ARGS__))
#define UNQUALIFIED(number, ...)                                                           \
  namespace opened { using namespace std; using type_##number = decltype(__VA_ARGS__); } \
  LAYOUT(number, opened::type_##number)
#define VALUE(number, ...)                       \
  constexpr auto value_##number = (__VA_ARGS__); \
  template __device__ char fact<number, Kind<decltype(value_##number)>::type, bits(value_##number)>;

// Each thread has a row of arguments, and two words for results.
struct Row { double doubles[3]; long long integers[3]; float floats[4]; };
template <class T> __device__ inline T argument(const Row &row, int n) { return (T)row.integers[n - 1]; }
template <> __device__ inline float argument(const Row &row, int n) { return row.floats[n - 1]; }
template <> __device__ inline double argument(const Row &row, int n) { return row.doubles[n - 1]; }
__device__ Row row;
__device__ Bits *second_result;
#define CODE(number, ...)                                                      \
  extern "C" __global__ void probe_##number(const Row *rows, Bits *results) {  \
    const Row &row = rows[blockIdx.x];                                         \
    Bits *second_result = results + 2 * blockIdx.x + 1;                        \
    second_result[-1] = bits(__VA_ARGS__);                                     \
  }
#define OUT(T) ((T *)second_result)

// These are for the algorithms. `after` runs one on fresh arrays, and gives a digest of all that it did.
struct Arrays { int a[8] = {5, 2, 2, 8, 1, 9, 4, 4}, sorted[8] = {1, 2, 2, 4, 5, 5, 8, 9}, out[16] = {}; };
constexpr __host__ __device__ bool odd(int x) { return x % 2; }
constexpr __host__ __device__ int seven() { return 7; }
constexpr __host__ __device__ int minus(int x, int y) { return x - y; }
constexpr __host__ __device__ Bits digest(const Arrays &x, Bits result) {
  for (int i = 0; i < 8; ++i) result = (result * 31 + x.a[i]) * 31 + x.sorted[i];
  for (int i = 0; i < 16; ++i) result = result * 31 + x.out[i];
  return result;
}
#define AFTER(...)                                                  \
  [] {                                                              \
    Arrays x;                                                       \
    int *a = x.a, *sorted = x.sorted, *out = x.out;                 \
    Bits result = bits((__VA_ARGS__));                              \
    return digest(x, result);                                       \
  }()
