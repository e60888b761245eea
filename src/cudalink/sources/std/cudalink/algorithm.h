// A using-declaration would also bring the move of one argument, which NVRTC has in std already.
// Being variadic, this one yields where argument-dependent lookup finds that of libcu++ too.
namespace std {
template <class First, class Second, class... Rest>
__device__ constexpr auto move(First first, Second second, Rest... rest)
    -> decltype(::cuda::std::move(first, second, rest...)) {
  return ::cuda::std::move(first, second, rest...);
}
}
