// Programs specialise these for types such as __half, which a using-declaration does not allow.
// Not forwarded: is_arithmetic is_floating_point is_integral is_signed is_unsigned common_type
// Not forwarded: is_arithmetic_v is_floating_point_v is_integral_v is_signed_v is_unsigned_v common_type_t
namespace std {
template <class _Tp> struct is_arithmetic : ::cuda::std::is_arithmetic<_Tp> {};
template <class _Tp> struct is_floating_point : ::cuda::std::is_floating_point<_Tp> {};
template <class _Tp> struct is_integral : ::cuda::std::is_integral<_Tp> {};
template <class _Tp> struct is_signed : ::cuda::std::is_signed<_Tp> {};
template <class _Tp> struct is_unsigned : ::cuda::std::is_unsigned<_Tp> {};
template <class... _Tp> struct common_type : ::cuda::std::common_type<_Tp...> {};
template <class... _Tp> using common_type_t = typename common_type<_Tp...>::type;
#if __cplusplus >= 201402L
template <class _Tp> constexpr bool is_arithmetic_v = is_arithmetic<_Tp>::value;
template <class _Tp> constexpr bool is_floating_point_v = is_floating_point<_Tp>::value;
template <class _Tp> constexpr bool is_integral_v = is_integral<_Tp>::value;
template <class _Tp> constexpr bool is_signed_v = is_signed<_Tp>::value;
template <class _Tp> constexpr bool is_unsigned_v = is_unsigned<_Tp>::value;
#endif
}
