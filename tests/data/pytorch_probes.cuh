// What the probes of pytorch_probes.py are made of, besides probes.cuh.
#line 1 "pytorch_probes.cuh"
typedef unsigned long long Word;

// The name of a class is compared too, if it is hidden in the type of a function.
template <class T> using Exactly = T (*)();

template <class T> __device__ inline T of_bits(int bits) { return T(bits, T::from_bits()); }

// This gives an operator such as += something to change.
template <class T> struct Copy { T value; __device__ Copy &self() { return *this; } };
template <class T> __device__ inline Copy<T> copied(T value) { return {value}; }
#define copy(...) copied(__VA_ARGS__).self()

template <class T> __device__ inline Word word(T value) {
  Word words[2] = {};
  memcpy(words, &value, sizeof(T));
  return words[0] + 3 * words[1];
}

// This marks a probe that would read nonsense on a GPU. Only its instructions are compared.
template <class T> __device__ inline T unrun(T value) { return value; }

// This converts the 65,536 floats that have these upper bits.
template <class T> __device__ inline Word every_float(unsigned upper) {
  Word digest = 0;
#pragma unroll 1
  for (unsigned lower = 0; lower < 65536; ++lower) digest = digest * 65599 + T(__uint_as_float(upper << 16 | lower)).x;
  return digest;
}

// The call changes one of the elements in the second result. The first result is what it returns, if anything.
template <class T> struct Returned { T value; };
struct Nothing {};
template <class T> __device__ inline Returned<T> operator,(T value, Nothing) { return {value}; }
__device__ inline Word word(Nothing) { return 0; }
#define ATOMIC(old, ...)                                              \
  [&] {                                                               \
    auto *start = OUT(decltype(old));                                 \
    const int count = 8 / sizeof(*start), place = blockIdx.x % count; \
    auto *element = start + place;                                    \
    *second_result = 0x8000800080008000;                              \
    *element = old;                                                   \
    __threadfence();                                                  \
    return word((__VA_ARGS__, Nothing()));                            \
  }()

// These probes run with two warps, and each thread adds its share to the second result.
#define OF_ALL_THREADS(...) (atomicAdd(second_result, word(__VA_ARGS__) * (2 * threadIdx.x + 1)), 0)
template <class T> __device__ inline T of_this_thread(T value) { return value * T(float(threadIdx.x % 7) - 3); }
template <class T> __device__ inline T *shared() {
  __shared__ Word words[32];
  return (T *)words;
}

template <class Index> using Info = at::cuda::detail::TensorInfo<float, Index>;
template <class Index, int Rank, class Row> __device__ inline Word offset_of(const Row &row) {
  alignas(8) char bytes[sizeof(Info<Index>)];
  Info<Index> &info = *(Info<Index> *)bytes;
  info.dims = 1 + (row.integers[0] & 1);
  for (int axis = 0; axis < 3; ++axis) info.sizes[axis] = 1 + (row.integers[axis] & 7), info.strides[axis] = 100 - axis;
  return at::cuda::detail::IndexToOffset<float, Index, Rank>::get(row.integers[1] & 1023, info);
}

template <int Part, class Row> __device__ inline Word unpacked(const Row &row) {
  at::PhiloxCudaState state;
  state.captured_ = row.integers[0] & 1;
  state.seed_.ptr = (int64_t *)&row.integers[1];
  state.offset_.ptr = (int64_t *)&row.integers[2];
  if (!state.captured_) state.seed_.val = 5, state.offset_.val = 6;
  state.offset_intragraph_ = 7;
  return std::get<Part>(at::cuda::philox::unpack(state));
}

__device__ inline int sum_of_loop(int more) {
  int sum = 0;
  CUDA_KERNEL_LOOP(i, 30 * (more + 32768)) sum += i;
  return sum;
}

__device__ inline int asserted(int x) {
  CUDA_KERNEL_ASSERT(x > 0);
  CUDA_KERNEL_ASSERT_MSG(x < 9, "too large");
  return x;
}

#define DIGIT_OF_DTYPE(Type, Name) +sizeof(Type) * (1 + int(at::ScalarType::Name))
