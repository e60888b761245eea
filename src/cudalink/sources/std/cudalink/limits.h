// Programs specialise this for their own types, which a using-declaration does not allow.
// Not forwarded: numeric_limits
namespace std {
template <class T> class numeric_limits : public ::cuda::std::numeric_limits<T> {};
template <class T> class numeric_limits<const T> : public numeric_limits<T> {};
template <class T> class numeric_limits<volatile T> : public numeric_limits<T> {};
template <class T> class numeric_limits<const volatile T> : public numeric_limits<T> {};
}
