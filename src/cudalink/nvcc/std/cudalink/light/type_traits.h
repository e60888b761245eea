// The traits that kernels use most, for a whole file that needs nothing else of libcu++, which takes a second to read.
// Declares: integral_constant bool_constant true_type false_type enable_if enable_if_t conditional conditional_t void_t
// Declares: is_same is_same_v is_void is_void_v is_const is_const_v is_pointer is_pointer_v is_reference is_reference_v
// Declares: is_integral is_integral_v is_floating_point is_floating_point_v is_arithmetic is_arithmetic_v
// Declares: is_signed is_signed_v is_unsigned is_unsigned_v is_enum is_enum_v is_class is_class_v
// Declares: is_base_of is_base_of_v is_trivially_copyable is_trivially_copyable_v alignment_of alignment_of_v
// Declares: remove_const remove_const_t remove_volatile remove_volatile_t remove_cv remove_cv_t
// Declares: remove_reference remove_reference_t remove_pointer remove_pointer_t decay decay_t
// Declares: aligned_storage aligned_storage_t declval
#pragma once

namespace std {
template <class _Tp, _Tp _Value> struct integral_constant {
  static constexpr _Tp value = _Value;
  typedef _Tp value_type;
  typedef integral_constant type;
  __device__ constexpr operator _Tp() const noexcept { return _Value; }
  __device__ constexpr _Tp operator()() const noexcept { return _Value; }
};
template <bool _Value> using bool_constant = integral_constant<bool, _Value>;
typedef bool_constant<true> true_type;
typedef bool_constant<false> false_type;

template <bool, class _Tp = void> struct enable_if {};
template <class _Tp> struct enable_if<true, _Tp> { typedef _Tp type; };
template <bool _If, class _Tp = void> using enable_if_t = typename enable_if<_If, _Tp>::type;

template <bool, class _Then, class _Else> struct conditional { typedef _Then type; };
template <class _Then, class _Else> struct conditional<false, _Then, _Else> { typedef _Else type; };
template <bool _If, class _Then, class _Else> using conditional_t = typename conditional<_If, _Then, _Else>::type;

template <class...> using void_t = void;

template <class _Tp> struct remove_const { typedef _Tp type; };
template <class _Tp> struct remove_const<const _Tp> { typedef _Tp type; };
template <class _Tp> using remove_const_t = typename remove_const<_Tp>::type;

template <class _Tp> struct remove_volatile { typedef _Tp type; };
template <class _Tp> struct remove_volatile<volatile _Tp> { typedef _Tp type; };
template <class _Tp> using remove_volatile_t = typename remove_volatile<_Tp>::type;

template <class _Tp> struct remove_cv { typedef remove_const_t<remove_volatile_t<_Tp>> type; };
template <class _Tp> using remove_cv_t = typename remove_cv<_Tp>::type;

template <class _Tp> struct remove_reference { typedef _Tp type; };
template <class _Tp> struct remove_reference<_Tp &> { typedef _Tp type; };
template <class _Tp> struct remove_reference<_Tp &&> { typedef _Tp type; };
template <class _Tp> using remove_reference_t = typename remove_reference<_Tp>::type;

template <class _Tp, class _Unqualified> struct __pointee { typedef _Tp type; };
template <class _Tp, class _Up> struct __pointee<_Tp, _Up *> { typedef _Up type; };
template <class _Tp> struct remove_pointer : __pointee<_Tp, remove_cv_t<_Tp>> {};
template <class _Tp> using remove_pointer_t = typename remove_pointer<_Tp>::type;

template <class _Tp, class _Up> struct is_same : false_type {};
template <class _Tp> struct is_same<_Tp, _Tp> : true_type {};

template <class _Tp> struct is_const : false_type {};
template <class _Tp> struct is_const<const _Tp> : true_type {};

// Apart from references, only the type of a function ignores const.
template <class _Tp> struct __decayed : conditional<is_const<const _Tp>::value, remove_cv_t<_Tp>, _Tp *> {};
template <class _Tp> struct __decayed<_Tp[]> { typedef _Tp *type; };
template <class _Tp, size_t _Size> struct __decayed<_Tp[_Size]> { typedef _Tp *type; };
template <class _Tp> struct decay { typedef typename __decayed<remove_reference_t<_Tp>>::type type; };
template <class _Tp> using decay_t = typename decay<_Tp>::type;

template <class _Tp, class... _Choices> struct __is_among : false_type {};
template <class _Tp, class _First, class... _Rest>
struct __is_among<_Tp, _First, _Rest...> : __is_among<_Tp, _Rest...> {};
template <class _Tp, class... _Rest> struct __is_among<_Tp, _Tp, _Rest...> : true_type {};

template <class _Tp> struct __is_integer : __is_among<_Tp, int, unsigned, long, unsigned long, long long,
    unsigned long long, short, unsigned short, char, signed char, unsigned char, bool, wchar_t, char16_t, char32_t> {};
#ifdef __cpp_char8_t
template <> struct __is_integer<char8_t> : true_type {};
#endif

template <class _Tp> struct is_void : is_same<remove_cv_t<_Tp>, void>::type {};
template <class _Tp> struct is_pointer : bool_constant<!is_same<remove_pointer_t<_Tp>, _Tp>::value> {};
template <class _Tp> struct is_reference : bool_constant<!is_same<remove_reference_t<_Tp>, _Tp>::value> {};
template <class _Tp> struct is_integral : __is_integer<remove_cv_t<_Tp>>::type {};
template <class _Tp> struct is_floating_point : __is_among<remove_cv_t<_Tp>, float, double, long double>::type {};
template <class _Tp> struct is_arithmetic : bool_constant<is_integral<_Tp>::value || is_floating_point<_Tp>::value> {};

template <class _Tp, bool = is_arithmetic<_Tp>::value> struct __has_negatives : false_type {};
template <class _Tp> struct __has_negatives<_Tp, true> : bool_constant<(_Tp(0) > _Tp(-1))> {};
template <class _Tp> struct is_signed : __has_negatives<_Tp>::type {};
template <class _Tp> struct is_unsigned : bool_constant<is_arithmetic<_Tp>::value && !is_signed<_Tp>::value> {};

template <class _Tp> struct is_enum : bool_constant<__is_enum(_Tp)> {};
template <class _Tp> struct is_class : bool_constant<__is_class(_Tp)> {};
template <class _Base, class _Derived> struct is_base_of : bool_constant<__is_base_of(_Base, _Derived)> {};
template <class _Tp> struct is_trivially_copyable : bool_constant<__is_trivially_copyable(_Tp)> {};
template <class _Tp> struct alignment_of : integral_constant<size_t, alignof(_Tp)> {};

template <size_t _Size, size_t _Alignment = 16> struct aligned_storage {
  union type {
    unsigned char __bytes[_Size];
    struct alignas(_Alignment) {} __aligner;
  };
};
template <size_t _Size, size_t _Alignment = 16>
using aligned_storage_t = typename aligned_storage<_Size, _Alignment>::type;

template <class _Tp> __device__ _Tp &&__declared_value(int);
template <class _Tp> __device__ _Tp __declared_value(long);
template <class _Tp> __device__ auto declval() noexcept -> decltype(__declared_value<_Tp>(0));

#if __cplusplus >= 201402L
template <class _Tp, class _Up> constexpr bool is_same_v = is_same<_Tp, _Up>::value;
template <class _Base, class _Derived> constexpr bool is_base_of_v = is_base_of<_Base, _Derived>::value;
template <class _Tp> constexpr bool is_void_v = is_void<_Tp>::value;
template <class _Tp> constexpr bool is_const_v = is_const<_Tp>::value;
template <class _Tp> constexpr bool is_pointer_v = is_pointer<_Tp>::value;
template <class _Tp> constexpr bool is_reference_v = is_reference<_Tp>::value;
template <class _Tp> constexpr bool is_integral_v = is_integral<_Tp>::value;
template <class _Tp> constexpr bool is_floating_point_v = is_floating_point<_Tp>::value;
template <class _Tp> constexpr bool is_arithmetic_v = is_arithmetic<_Tp>::value;
template <class _Tp> constexpr bool is_signed_v = is_signed<_Tp>::value;
template <class _Tp> constexpr bool is_unsigned_v = is_unsigned<_Tp>::value;
template <class _Tp> constexpr bool is_enum_v = is_enum<_Tp>::value;
template <class _Tp> constexpr bool is_class_v = is_class<_Tp>::value;
template <class _Tp> constexpr bool is_trivially_copyable_v = is_trivially_copyable<_Tp>::value;
template <class _Tp> constexpr size_t alignment_of_v = alignment_of<_Tp>::value;
#endif
}
