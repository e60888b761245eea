"""The probes for the C headers and for GNU's spellings. They are made from the names in the headers themselves."""

import itertools
import pathlib
import re

from header_oracle import Suite

from cudalink.nvcc import STANDARD_FOLDER, standard

FOLDER = pathlib.Path(STANDARD_FOLDER)
C_HEADERS = (
    "cassert", "cfloat", "cinttypes", "climits", "cmath", "cstdalign", "cstdarg", "cstdbool", "cstddef", "cstdint",
    "cstdio", "cstdlib", "cstring", "ctime", "endian.h", "sys/types.h",
)  # fmt: skip
REALS = ("float", "double")
ONE = [(name,) for name in (*REALS, "int")]
MORE_OF_ONE = [(name,) for name in ("bool", "char", "short", "uint", "long", "ulong", "llong", "ullong")]
TWO = [*itertools.product((*REALS, "int"), repeat=2), ("float", "long"), ("double", "long"), ("float", "uint")]
MORE_OF_TWO = [("float", "short"), ("float", "bool"), ("double", "char"), ("ullong", "float"), ("long", "long")]
THREE = [(name,) * 3 for name in (*REALS, "int")] + [("float", "float", "double"), ("float", "int", "float")]
INTEGER_PAIRS = list(itertools.product(("int", "uint"), repeat=2))
INTEGER_PAIRS += itertools.product(("long", "int64", "llong"), repeat=2)
INTEGER_PAIRS += itertools.product(("ulong", "uint64", "ullong"), repeat=2)

BINARY = "atan2|copysign|fdim|fmax|fmin|fmod|hypot|nextafter|pow|remainder|is(greater|less|unordered).*"
# A function's name, and its arguments. What is not here takes one real number.
CALLS = {
    BINARY: "{}, {}",
    "fma": "{}, {}, {}",
    "frexp": "{}, OUT(int)",
    "ldexp|scalbn": "{}, int_2",
    "scalbln": "{}, long_2",
    "modf": "{}, OUT(decltype(+{}))",
    "remquo": "{}, {}, OUT(int)",
    "nan": '""',
    "labs": "long_1",
    "llabs": "llong_1",
}
# These have no result to compare, or only a pointer.
OTHER_CALLS = {
    "malloc": "8",
    "free": "OUT(int)",
    "printf": '"%d", int_1',
    "clock": "",
    "mem(cpy|move|cmp)": "OUT(int), &row, 8",
    "mem(set|chr)": "OUT(int), 1, 8",
    "str(cmp|cpy)": 'OUT(char), "a"',
    "strn(cmp|cpy)": 'OUT(char), "a", 1',
    "strr?chr": "OUT(char), 1",
    "strlen": "OUT(char)",
}
# In a kernel, nvcc gives 0 for these whatever the arguments are. On a GPU they are compared with NumPy.
BROKEN_IN_NVCC = "fpclassify|isnormal|is(greater|less|unordered).*"
TYPE_NAME = r"\w+_t|va_list|byte"
# Nearly every source is silent about these, so nvcc has them from the host's compiler and the C library.
HOST_CONDITIONS = (
    "__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__", "__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__", "BYTE_ORDER == BIG_ENDIAN",
    "__BYTE_ORDER == __LITTLE_ENDIAN", "__WORDSIZE == 64", "__SIZEOF_POINTER__ == 8", "defined(__LP64__)",
    "defined(__CUDACC__)", "defined(__CUDA_ARCH__)", "defined(CUDART_VERSION)", "defined(_WIN32)",
    "defined(__CUDACC_RTC__)", "defined(__NVCC__)", "defined(__GNUC__)", "defined(__linux__)",
    "defined(__x86_64__) || defined(__aarch64__)", "defined(__SIZEOF_INT128__)", "defined(__GLIBCXX__)",
    "__LONG_MAX__ > 2147483647", "__has_cpp_attribute(no_unique_address)", "defined(__has_attribute)",
)  # fmt: skip
# People reach for these, and the headers are not asked whether they have them.
EXPECTED = (
    "value WCHAR_MAX", "value WCHAR_MIN", "value SSIZE_MAX", "layout time_t", "layout std::time_t", "layout off_t",
    "layout clock_t", "layout size_t", "layout ptrdiff_t", "layout wchar_t", "layout long double", "value NULL",
    "value LDBL_DIG", "layout FILE *", "type rand()",
    "value (__underlying_type(Unscoped))-1 < 0",
    "type own::pow(double_1, int_2)", "if defined(__cpp_lib_byte)",
    "value offsetof(Plain, b)", "code (assert(int_1), 0)",
    "code int_1 ? -INFINITY : float_2", "code float_1 == INFINITY", "code int_1 ? HUGE_VAL : double_2",
    "code int_1 ? NAN : float_2", "code int_1 ? -NAN : double_2",
    "code fmaxf(float_1, -HUGE_VALF)", "type &(const float &)INFINITY",
)  # fmt: skip


def includes(headers):
    return "".join(f"#include <{header}>\n" for header in headers)


def text_of_c_headers():
    paths = [FOLDER / name for name in (*C_HEADERS, standard.HOST_MACROS)]
    return "".join(path.read_text() for path in paths)


def numbered(types):
    return [f"{name}_{number}" for number, name in enumerate(types, 1)]


def lookup(table, name):
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), None)


def macro_probes():
    for name, has_parameters in re.findall(r"(?m)^#define (?!__CUDALINK)(\w+)(\()?", text_of_c_headers()):
        # Whether the host has these depends on its g++.
        if name.endswith("_is_defined"):
            continue
        use = f"{name}(1)" if has_parameters else name
        yield f"if defined({name})"
        if name.endswith("_TYPE__"):
            yield f"layout {name}"
        elif name not in ("assert", "offsetof"):
            yield f"value {use}"
        # These are integers, which the preprocessor has to be able to work with.
        if re.search(r"INT|LONG|CHAR|SHRT|SIZE|PTRDIFF|ENDIAN|ORDER", name) and not re.search("^PRI|_TYPE__", name):
            yield f"if {use} > 0 && {use} - 1 > -1"


def type_probes():
    text = text_of_c_headers()
    for name in re.findall(r"(?m)^typedef [^;]*\b(\w+);", text):
        yield f"layout {name}"
    for name in re.findall(rf"(?m)^using ::(?:cuda::std::)?({TYPE_NAME});", text):
        yield f"layout std::{name}"


def function_names():
    names = set(re.findall(r"(?m)^using ::(?:cuda::std::|__cudalink::)?(\w+);", text_of_c_headers()))
    return sorted(name for name in names - {"to_integer", "lerp", "min", "max"} if not re.fullmatch(TYPE_NAME, name))


def call_probes(name, arguments, type_lists, kinds):
    for types in type_lists:
        # The last is for a pointer to the type of the first.
        call = f"{name}({arguments.format(*numbered(types), f'{types[0]}_1')})"
        for kind in kinds:
            yield from (f"{kind} std::{call}", f"{kind} ::{call}")
        yield f"unqualified {call}"


def function_probes():
    names = function_names()
    for name in names:
        if (arguments := lookup(OTHER_CALLS, name)) is not None:
            yield from call_probes(name, arguments, [("int",)], ["type"])
            continue
        is_for_floats = name.endswith("f") and name[:-1] in names
        arguments = lookup(CALLS, name[:-1] if is_for_floats else name) or "{}"
        count = arguments.count("{}") - arguments.count("+{}")
        if is_for_floats or count == 0:
            yield from call_probes(name, arguments, [("float",) * max(count, 1)], ["type", "code"])
            continue
        kinds = ["type"] if re.fullmatch(BROKEN_IN_NVCC, name) else ["type", "code"]
        yield from call_probes(name, arguments, (ONE, TWO, THREE)[count - 1], kinds)
        yield from call_probes(name, arguments, (MORE_OF_ONE, MORE_OF_TWO, [])[count - 1], ["type"])
    for name in ("min", "max"):
        for types in (*INTEGER_PAIRS, *itertools.product(REALS, repeat=2)):
            yield from (f"{kind} ::{name}({', '.join(numbered(types))})" for kind in ("type", "code"))


def c_suite():
    probes = [*macro_probes(), *type_probes(), *function_probes(), *EXPECTED]
    probes += [f"if {condition}" for condition in HOST_CONDITIONS]
    return Suite(includes(C_HEADERS), tuple(dict.fromkeys(probes)))


GNU_PROBES = (
    "layout __const int", "layout __const__ int", "layout __signed char", "layout __signed__ char",
    "layout __volatile int", "layout __volatile__ int", "value __alignof(double)", "value __alignof__(Plain)",
    "value __extension__ 1LL", "layout __typeof__(float_1)", "layout __typeof__(row.floats[0])",
    "layout __typeof((row.floats))", "layout typeof(1 + 1L)", "value (int *)__null == nullptr",
    "code [&] { int x; __asm__ __volatile__(\"mov.b32 %0, %1;\" : \"=r\"(x) : \"r\"(int_1)); return x; }()",
    "code [&] { int x; __asm(\"mov.b32 %0, %%laneid;\" : \"=r\"(x)); return x; }()",
    "code (__builtin_memcpy(OUT(int), &row, 4), 0)", "code (__builtin_memset(OUT(int), 1, 4), 0)",
    'type __builtin_printf("a")', "type __builtin_trap()",
)  # fmt: skip
# A built-in function's name, and its arguments at run time.
GNU_CALLS = {"f(max|min)f?|powf?": "float_1, float_2", "fmaf?": "float_1, float_2, float_3", "l*abs": "int_1"}
GNU_BIT_FUNCTIONS = "(clz|ctz|ffs|parity|popcount)l*|bswap.."


def gnu_probes():
    text = (FOLDER / standard.GNU_SPELLINGS).read_text()
    yield from GNU_PROBES
    yield from (f"value __{name}_MAX__" for name in ("SCHAR", "SHRT", "INT", "LONG", "LONG_LONG", "SIZE"))
    yield from (f"layout {name}" for name in re.findall(r"#define (\w+_TYPE__)", text))
    yield from (f"value {name}" for name in re.findall(r"#define (\w+_(?:MAX|MIN|EPSILON)__)", text))
    for name in re.findall(r"#define __builtin_(?!mem|printf|trap)(\w+)", text):
        call = f"__builtin_{name}"
        if re.fullmatch(GNU_BIT_FUNCTIONS, name):
            yield from (f"value {call}({x})" for x in ("1", "0x1230", "-2", "0x80000000", "0x7123456789abc100"))
            yield f"code {call}(llong_1)"
        elif re.match("inf|huge|nan", name):
            call += '("")' if name.startswith("nan") else "()"
            yield from (f"value {call}", f"code int_1 ? {call} : float_2")
        else:
            yield from (f"{kind} {call}({lookup(GNU_CALLS, name) or 'float_1'})" for kind in ("type", "code"))


def gnu_suite():
    """Nothing is included, so the fallback has to bring all of it."""
    return Suite("", tuple(gnu_probes()))
