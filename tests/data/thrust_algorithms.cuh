// This runs each of Thrust's sequential algorithms, and folds all that they did into one number.
#include <thrust/binary_search.h>
#include <thrust/copy.h>
#include <thrust/count.h>
#include <thrust/execution_policy.h>
#include <thrust/extrema.h>
#include <thrust/fill.h>
#include <thrust/find.h>
#include <thrust/for_each.h>
#include <thrust/reduce.h>
#include <thrust/reverse.h>
#include <thrust/scan.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>
#include <thrust/transform.h>
#include <thrust/transform_reduce.h>
#include <thrust/unique.h>

struct Odd { __host__ __device__ constexpr bool operator()(int x) const { return x % 2; } };
struct Halve { __host__ __device__ constexpr float operator()(int x) const { return x * .5f; } };
struct Minus { __host__ __device__ constexpr int operator()(int x, int y) const { return x - y; } };
struct ByTens { __host__ __device__ constexpr bool operator()(int x, int y) const { return x / 10 > y / 10; } };
struct Triple { __host__ __device__ constexpr void operator()(int &x) const { x *= 3; } };

struct Data {
  static constexpr int most = 150;
  int keys[most] = {}, other[most] = {};
  unsigned digest = 0;

  __host__ __device__ constexpr void note(long result) {
    digest = digest * 31 + result;
    for (int i = 0; i < most; ++i) digest = (digest * 31 + keys[i]) * 31 + other[i];
  }
  __host__ __device__ constexpr void shuffle() {
    for (unsigned i = 0, state = digest; i < most; ++i) keys[i] = (state = state * 1664525 + 1013904223) >> 25;
  }
};

__host__ __device__ CONSTEXPR unsigned digest_of_algorithms(int size) {
  Data data;
  int *a = data.keys, *end = a + size, *out = data.other;
  data.shuffle();
  data.note(thrust::copy(thrust::seq, a, end, out) - out);
  data.note(thrust::copy_n(thrust::seq, a + 1, size / 2, out) - out);
  data.note(thrust::copy_if(thrust::seq, a, end, out, Odd()) - out);
  data.note(thrust::count(thrust::seq, a, end, a[0]) + 1000 * thrust::count_if(thrust::seq, a, end, Odd()));
  data.note(thrust::find(thrust::seq, a, end, a[9]) - thrust::find_if(thrust::seq, a, end, Odd()));
  data.note(thrust::min_element(thrust::seq, a, end) - a + 1000 * (thrust::max_element(thrust::seq, a, end) - a));
  data.note(thrust::min_element(thrust::seq, a, end, ByTens()) - thrust::max_element(thrust::seq, a, end, ByTens()));
  data.note(thrust::reduce(thrust::seq, a, end) + thrust::reduce(thrust::seq, a, end, (unsigned char)1));
  data.note(thrust::reduce(thrust::seq, a, end, 5, Minus()));
  data.note(thrust::transform_reduce(thrust::seq, a, end, Halve(), 1, Minus()));
  data.note(thrust::transform(thrust::seq, a, end, out, Halve()) - out);
  data.note(thrust::transform(thrust::seq, a, end, out, out, Minus()) - out);
  data.note(thrust::inclusive_scan(thrust::seq, a, end, out) - out);
  data.note(thrust::inclusive_scan(thrust::seq, out, out + size, out, Minus()) - out);
  data.note(thrust::exclusive_scan(thrust::seq, a, end, out) - out);
  data.note(thrust::exclusive_scan(thrust::seq, out, out + size, out, (unsigned char)3, Minus()) - out);
  data.note(thrust::for_each(thrust::seq, out, out + size, Triple()) - out);
  data.note((thrust::fill(thrust::seq, out, out + size, 7), thrust::fill_n(thrust::seq, out, size / 2, 8) - out));
  data.note((thrust::sequence(thrust::seq, out, out + size, 2.f, .5f), 0));
  data.note((thrust::sequence(thrust::seq, out, out + size), thrust::reverse(thrust::seq, a, end), 0));
  data.note((thrust::sort_by_key(thrust::seq, a, end, out, ByTens()), 0));
  data.note(thrust::lower_bound(thrust::seq, a, end, 55, ByTens()) - a);
  data.note(thrust::upper_bound(thrust::seq, a, end, 55, ByTens()) - a);
  data.shuffle();
  data.note((thrust::stable_sort(thrust::seq, a, end, ByTens()), 0));
  data.note((thrust::stable_sort_by_key(thrust::seq, a, end, out), 0));
  data.shuffle();
  data.note((thrust::sort(thrust::seq, a, end), 0));
  for (int x = 60; x < 64; ++x) data.note(thrust::binary_search(thrust::seq, a, end, x));
  data.note(thrust::upper_bound(thrust::seq, a, end, a[0]) - thrust::lower_bound(thrust::seq, a, end, a[0]));
  data.note(thrust::unique(thrust::seq, a, end) - a);
  return data.digest >> 1;
}
