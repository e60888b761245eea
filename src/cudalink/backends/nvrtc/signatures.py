"""Asking NVRTC for a kernel's parameter types.

The name expression of a template that is never defined adds no code, and its lowered name spells its arguments. Here
the arguments are the kernel's type, and the same type with each enumeration replaced by its integer type.

A name does not give the layout of a struct. So if a parameter may be a struct or point to a struct,
`cudalink.build.describing` finds out more and appends it to the lowered name, in the form of `formats.stored_types`.
"""

import os
import re
from collections.abc import Sequence

# Keys, bundles and pickles have the expression and not the declarations. So neither may change what it means.
TEMPLATE = "__cudalink_signature"
DECLARATIONS = b"""

template <class, class> __global__ void __cudalink_signature();
template <class __Kernel> struct __cudalink_as_passed { typedef __Kernel __type; };
template <class __Type, bool = __is_enum(__Type)> struct __cudalink_plain { typedef __Type __type; };
template <class __Type> struct __cudalink_plain<__Type, true> { typedef __underlying_type(__Type) __type; };
template <class... __Type> struct __cudalink_as_passed<void(__Type...)> {
    typedef void __type(typename __cudalink_plain<__Type>::__type...);
};
template <class __Kernel> struct __cudalink_as_passed<__Kernel *> : __cudalink_as_passed<__Kernel> {};

template <class> __global__ void __cudalink_facts();
template <class __Name, unsigned long long __size, unsigned long long __alignment, int __empty> struct __cudalink_fact;
template <class __Type> struct __cudalink_bare { typedef __Type __type; };
template <class __Type> struct __cudalink_bare<__Type *> : __cudalink_bare<__Type> {};
template <class __Type> struct __cudalink_bare<__Type *__restrict__> : __cudalink_bare<__Type> {};
template <class __Type> struct __cudalink_bare<__Type &> : __cudalink_bare<__Type> {};
template <class __Type> struct __cudalink_bare<const __Type> : __cudalink_bare<__Type> {};
template <class __Type> struct __cudalink_bare<volatile __Type> : __cudalink_bare<__Type> {};
template <class __Type> struct __cudalink_bare<const volatile __Type> : __cudalink_bare<__Type> {};
template <class __Type, int __length> struct __cudalink_bare<__Type[__length]> : __cudalink_bare<__Type> {};
template <class __Type, int __length> struct __cudalink_bare<const __Type[__length]> : __cudalink_bare<__Type> {};
template <class __Type, int __length> struct __cudalink_bare<volatile __Type[__length]> : __cudalink_bare<__Type> {};
template <class __Type, int __length>
struct __cudalink_bare<const volatile __Type[__length]> : __cudalink_bare<__Type> {};
template <class __Type, class __Name, bool = __is_class(__Type) || __is_union(__Type), bool = true>
struct __cudalink_measure { typedef __cudalink_fact<__Name, 0, 1, 0> __type; };
template <class __Type, class __Name> struct __cudalink_measure<__Type, __Name, true, sizeof(__Type) != 0> {
    typedef __cudalink_fact<__Name, sizeof(__Type), alignof(__Type), __is_empty(__Type)> __type;
};
template <class __Type>
struct __cudalink_unnamed : __cudalink_measure<typename __cudalink_bare<__Type>::__type, void> {};
template <class __Type, class __Bare = typename __cudalink_bare<__Type>::__type>
struct __cudalink_named : __cudalink_measure<__Bare, typename __cudalink_plain<__Bare>::__type> {};
template <class __Kernel> struct __cudalink_measure_all { typedef void __type(); };
template <class... __Type> struct __cudalink_measure_all<void(__Type...)> {
    typedef void __type(typename __cudalink_unnamed<__Type>::__type...);
};
template <int, class> struct __cudalink_parameter;
template <class __First, class... __Rest>
struct __cudalink_parameter<0, void(__First, __Rest...)> { typedef __First __type; };
template <int __index, class __First, class... __Rest>
struct __cudalink_parameter<__index, void(__First, __Rest...)> : __cudalink_parameter<__index - 1, void(__Rest...)> {};
"""


def expression_for(kernel: str) -> str:
    """Return the name expression that asks for a signature. `kernel` is a name expression too. This needs C++11."""
    return f"{TEMPLATE}<decltype({kernel}), __cudalink_as_passed<decltype({kernel})>::__type>"


def declared_in(text: bytes, expressions: Sequence[bytes]) -> bytes:
    """Return the main source, followed by whatever these name expressions need."""
    if any(expression.startswith(TEMPLATE.encode()) for expression in expressions):
        return text + DECLARATIONS
    return text


def function_type_in(expression: bytes) -> bytes | None:
    """Return the C++ for the kernel's type with enumerations as integers, if the expression asks for a signature."""
    found = re.fullmatch(
        rb"%s<(decltype\(.*\)), (__cudalink_as_passed<\1>::__type)>" % TEMPLATE.encode(), expression, re.S
    )
    return found[2] if found else None


def lacks_types(answer: bytes) -> bool:
    """Detect the lowered name of a signature that may involve a struct, and to which no types have been added."""
    if TEMPLATE.encode() not in answer or b"\0" in answer:
        return False
    # Every cache hit calls this function, but only the hit of a Kernel gets this far. A Kernel needs these anyway.
    from cudalink.formats import parameter_types, type_names

    spelled = parameter_types.of_signature(os.fsdecode(answer)) or ()
    return any(type_names.may_involve_struct(found.passed_as or "") for found in spelled)
