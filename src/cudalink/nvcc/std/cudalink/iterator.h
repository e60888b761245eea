// Programs specialise this for their own iterators, which a using-declaration does not allow.
// Not forwarded: iterator_traits
namespace std {
template <class _Tp> struct iterator_traits : ::cuda::std::iterator_traits<_Tp> {};
}
