"""Asking NVRTC for a kernel's parameter types.

The name expression of a template that is never defined adds no code, and its lowered name spells its arguments. Here
those are the kernel's type, and the same with each enumeration as its integer type.
"""

from collections.abc import Sequence

# Keys, bundles and pickles have the expression and not the declarations. So neither may change what it means.
TEMPLATE = "__cudalink_signature"
_DECLARATIONS = b"""

template <class, class> __global__ void __cudalink_signature();
template <class __Kernel> struct __cudalink_as_passed { typedef __Kernel __type; };
template <class __Type, bool = __is_enum(__Type)> struct __cudalink_plain { typedef __Type __type; };
template <class __Type> struct __cudalink_plain<__Type, true> { typedef __underlying_type(__Type) __type; };
template <class... __Type> struct __cudalink_as_passed<void(__Type...)> {
    typedef void __type(typename __cudalink_plain<__Type>::__type...);
};
template <class __Kernel> struct __cudalink_as_passed<__Kernel *> : __cudalink_as_passed<__Kernel> {};
"""


def expression_for(kernel: str) -> str:
    """`kernel` is a name expression. This needs C++11."""
    return f"{TEMPLATE}<decltype({kernel}), __cudalink_as_passed<decltype({kernel})>::__type>"


def declared_in(text: bytes, expressions: Sequence[bytes]) -> bytes:
    """The main source, followed by whatever these name expressions need."""
    if any(expression.startswith(TEMPLATE.encode()) for expression in expressions):
        return text + _DECLARATIONS
    return text
