// Programs specialise these for types such as __half, which a using-declaration does not allow.
// Not forwarded: is_arithmetic is_floating_point is_integral is_signed is_unsigned common_type
// Not forwarded: is_arithmetic_v is_floating_point_v is_integral_v is_signed_v is_unsigned_v common_type_t
namespace std {
template <class T> struct is_arithmetic : ::cuda::std::is_arithmetic<T> {};
template <class T> struct is_floating_point : ::cuda::std::is_floating_point<T> {};
template <class T> struct is_integral : ::cuda::std::is_integral<T> {};
template <class T> struct is_signed : ::cuda::std::is_signed<T> {};
template <class T> struct is_unsigned : ::cuda::std::is_unsigned<T> {};
template <class... T> struct common_type : ::cuda::std::common_type<T...> {};
template <class... T> using common_type_t = typename common_type<T...>::type;
#if __cplusplus >= 201402L
template <class T> constexpr bool is_arithmetic_v = is_arithmetic<T>::value;
template <class T> constexpr bool is_floating_point_v = is_floating_point<T>::value;
template <class T> constexpr bool is_integral_v = is_integral<T>::value;
template <class T> constexpr bool is_signed_v = is_signed<T>::value;
template <class T> constexpr bool is_unsigned_v = is_unsigned<T>::value;
#endif
}
