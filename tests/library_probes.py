"""The probes for the C++ headers. They are made from the names that those forward to this release of libcu++."""

import itertools
import pathlib
import re

from header_oracle import Suite
from header_probes import FOLDER, INTEGER_PAIRS, includes, lookup, numbered

from cudalink.nvcc import standard
from cudalink.toolchain import toolkit

TYPES = ("int", "const float", "unsigned char &", "void", "int[3]", "Plain", "Virtual", "Colour", "long *")
PAIRS = ("int, int", "int &, long", "Plain, Derived", "Derived *, Plain *", "float, void")
NUMBERS = ("bool", "char", "unsigned short", "int", "unsigned", "long", "unsigned long long", "float", "double")
LIMITS = (
    "min()", "max()", "lowest()", "epsilon()", "round_error()", "infinity()", "quiet_NaN()", "denorm_min()", "digits",
    "digits10", "max_digits10", "is_signed", "is_integer", "is_exact", "is_iec559", "has_infinity", "has_quiet_NaN",
    "signaling_NaN()", "min_exponent", "max_exponent", "radix", "round_style",
)  # fmt: skip
UNSIGNED = ("uchar_1", "ushort_1", "uint_1", "ulong_1", "ullong_1")
COMPLEX = "std::complex<float>(float_1, float_2)"
ATOMIC = "(std::atomic<int> *)nullptr"
ORDER = "std::memory_order_relaxed"
ITERATORS = ("int *", "const float *", "int")


def each(form, arguments):
    return [form.replace("?", argument) for argument in arguments]


def after(*argument_lists, ending=""):
    """An algorithm runs at compile time, on the arrays of probes.cuh."""
    return each(f"value AFTER(@(?){ending})", argument_lists)


def after_void(*argument_lists):
    return after(*argument_lists, ending=", 0")


def calls(*argument_lists):
    return each("type @(?)", argument_lists)


def layouts(*argument_lists):
    return each("layout @<?>", argument_lists)


# The first pattern that fits a name gives its probes. In them, @ stands for the name.
SHAPES = {
    # These are the traits and the concepts.
    "is_constant_evaluated": ["value @()"],
    "is_(heap|sorted)": after("a, a + 8", "sorted, sorted + 8"),
    "is_partitioned": after("a, a + 8, odd"),
    "is_permutation": after("a, a + 8, sorted"),
    "is_(heap|sorted)_until": after("a, a + 8", ending=" - a"),
    "(con|dis)junction_v|negation_v": each("value @<std::?_type>", ("true", "false")),
    "(con|dis)junction|negation": each("value @<std::?_type>::value", ("true", "false")),
    "ratio_(equal|greater|less|not).*_v": ["value @<std::milli, std::kilo>"],
    "ratio_(equal|greater|less|not).*": ["value @<std::milli, std::kilo>::value"],
    "ratio_.*": each("value @<std::milli, std::ratio<2, 3>>::?", ("num", "den")),
    "ratio": each("value @<4, 6>::?", ("num", "den")),
    "atto|centi|dec[ai]|exa|femto|giga|hecto|kilo|mega|micro|milli|nano|peta|pico|tera": ["value @::num + @::den"],
    "tuple_size_v|variant_size_v": each("value @<std::?<int, char>>", ("tuple", "variant")),
    "tuple_size|variant_size": each("value @<std::?<int, char>>::value", ("tuple", "variant")),
    "tuple_element_t|variant_alternative_t": each("layout @<1, std::?<int, char>>", ("tuple", "variant")),
    "tuple_element|variant_alternative": each("layout @<1, std::?<int, char>>::type", ("tuple", "variant")),
    "uses_allocator(_v)?": ["layout decltype(sizeof(@<int, Plain>))"],
    "is_(nothrow_)?invocable_r_v": each("value @<long, Derived, ?>", ("int", "Plain")),
    "is_(nothrow_)?invocable_r": each("value @<long, Derived, ?>::value", ("int", "Plain")),
    "is_(nothrow_)?invocable_v|(regular_)?invocable|predicate": each("value @<Derived, ?>", ("int", "Plain")),
    "is_(nothrow_)?invocable": each("value @<Derived, ?>::value", ("int", "Plain")),
    "is_(\\w+_)?(same|base_of|convertible|with)_v|is_(nothrow_|trivially_)?assignable_v": each("value @<?>", PAIRS),
    "is_(\\w+_)?(same|base_of|convertible|with)|is_(nothrow_|trivially_)?assignable": each("value @<?>::value", PAIRS),
    "(is|has)_.*_v|(alignment_of|extent|rank)_v": each("value @<?>", TYPES),
    "(is|has)_(?!single).*|alignment_of|extent|rank": each("value @<?>::value", TYPES),
    "(add|remove|make|unwrap)_(?!tuple|pair).*_t|(decay|type_identity|underlying_type|void)_t": layouts(*TYPES),
    "add_.*|remove_(all.*|const|cv.*|extent|pointer|reference|volatile)|make_(un)?signed|unwrap_.*|decay|type_identity"
    "|underlying_type": each("layout @<?>::type", TYPES),
    "common_(type|reference)_t": layouts(*PAIRS),
    "common_(type|reference)": each("layout @<?>::type", PAIRS),
    "conditional(_t)?": ["layout @<false, int, long>"],
    "enable_if(_t)?": ["layout @<true, long>"],
    "aligned_storage": ["layout @<3>::type", "layout @<24, 8>::type"],
    "aligned_storage_t": layouts("3", "24, 8"),
    "aligned_union": ["layout @<3, Plain>::type"],
    "aligned_union_t": layouts("3, Plain"),
    "invoke_result": ["layout @<Derived, int>::type"],
    "invoke_result_t": layouts("Derived, int"),
    "basic_common_reference": ["value sizeof(@<int, int, std::decay_t, std::decay_t> *)"],
    "(true|false)_type": ["value @::value"],
    "integral_constant": ["value @<long, 3>::value"],
    "bool_constant": ["value @<true>::value"],
    "relation|equivalence_relation|strict_weak_order": ["value @<std::less<int>, int, int>"],
    ".*_(with|from|as)|convertible_to|(disable_)?(sized_)?sentinel_for"
    "|output_iterator|indirectly_(copy|mov|writ|swap).*": each("value @<?>", (*PAIRS, "int *, int *", "int *, int")),
    "indirect_(binary|equiv|strict).*": ["value @<std::less<int>, int *, int *>"],
    "indirect_unary_predicate|indirectly_.*invocable": ["value @<Derived, int *>"],
    "indirectly_comparable": ["value @<int *, int *, std::less<int>>"],
    "mergeable": ["value @<int *, int *, int *>"],
    "indirect_result_t": layouts("Derived, int *"),
    "projected": ["layout @<int *, Derived>::value_type"],
    "iter_\\w+_t": layouts(*ITERATORS[:2]),
    "(iterator|incrementable|pointer)_traits": ["layout @<int *>::difference_type"],
    "indirectly_readable_traits": ["layout @<int *>::value_type"],
    "(bidirectional|contiguous|forward|input|input_or_output|random_access)_iterator|(weakly_)?incrementable"
    "|indirectly_readable|permutable|sortable": each("value @<?>", ITERATORS),
    "(?!unreachable).*(ible|able|integral|regular)|floating_point|totally_ordered": each("value @<?>", TYPES),
    # These are the numbers.
    "numeric_limits": [f"value @<{number}>::{member}" for number in NUMBERS for member in LIMITS]
    + [f"code int_1 ? -@<float>::{member}() : float_2" for member in ("infinity", "quiet_NaN", "max")],
    "min|max": [f"{kind} +@({', '.join(numbered(pair))})" for pair in INTEGER_PAIRS for kind in ("type", "code")]
    + each("code @(?)", ("float_1, float_2", "double_1, double_2"))
    + ["type @({int64_1, long_2})", "value @({2, 7, 1})", "type @(int_1, int_2)"],
    "clamp": each("code @(?)", ("float_1, float_2, float_3", "int_1, int_2, int_3", "int64_1, 0L, long_2")),
    "minmax": ["value @({2, 7, 1}).second"],
    "lerp": each("code @(?)", ("float_1, float_2, float_3", "double_1, double_2, double_3", "float_1, int_2, float_3"))
    + each("value @(?)", ("1.f, 3.f, .3f", "-1., 3., 1.5", "1, 3, 1")),
    "midpoint": each("code @(?)", ("int_1, int_2", "float_1, float_2")) + ["value @(3, -8)"],
    # The type of its result depends on the host's g++.
    "bit_width": each("value (int)@(?)", ("0u", "0x1230u")),
    # In a kernel, nvcc drops the work of the next two rows and of complex arithmetic. There is no code to compare.
    "gcd|lcm": each("value @(?)", ("12, -18L", "0u, 5")),
    "bit_(ceil|floor)|count[lr]_.*|has_single_bit|popcount|byteswap": each("type @(?)", UNSIGNED)
    + each("value @(?)", ("0u", "1u", "0x1230u", "0x4000000000000fffull")),
    "rot[lr]": ["value @(0x1234u, -5)", "code @(uint_1, int_2)"],
    "bit_cast": ["code @<unsigned>(float_1)"],
    "cmp_.*": each("value @(?)", ("-1, 1u", "2L, 2u")),
    "in_range": ["value @<unsigned char>(256)"],
    "to_underlying": ["value @(Colour::red)"],
    "endian": ["value @::native == @::little"],
    "numbers": [f"value @::{name}_v<{real}>" for name in ("pi", "e", "ln2", "sqrt2") for real in ("float", "double")],
    "complex": layouts("float", "double")
    + each("value (@<float>(1, 2) ? @<float>(3, 4)).imag()", "+-*/")
    + each("type std::?(@<float>())", ("abs", "exp", "sqrt", "sin")),
    "arg|conj|imag|norm|proj|real": calls(COMPLEX, "float_1", "int_1"),
    "polar": calls("float_1, float_2"),
    "l*div": ["type @(7, 2).quot"],
    "bit_(and|or|xor)|divides|(not_)?equal_to|(greater|less)(_equal)?|logical_(and|or)"
    "|minus|modulus|multiplies|plus": each("value @<?>()(7, 2)", ("int", "void")),
    "bit_not|logical_not|negate": ["value @<int>()(7)"],
    # These are the algorithms.
    "(all|any|none)_of|count_if": after("a, a + 8, odd"),
    "count|binary_search": after("sorted, sorted + 8, 2"),
    "find|remove": after("a, a + 8, 2", ending=" - a"),
    "find_if(_not)?|remove_if|partition": after("a, a + 8, odd", ending=" - a"),
    "partition_point": after("sorted, sorted + 3, odd", ending=" - sorted"),
    "(lower|upper)_bound": after("sorted, sorted + 8, 5", ending=" - sorted"),
    "equal_range": after("sorted, sorted + 8, 5", ending=".second - sorted"),
    "adjacent_find|(min|max)_element|unique": after("a, a + 8", ending=" - a"),
    "minmax_element": after("a, a + 8", ending=".second - a"),
    "find_end|find_first_of|search": after("a, a + 8, sorted + 1, sorted + 3", ending=" - a"),
    "search_n": after("a, a + 8, 2, 4", ending=" - a"),
    "mismatch": after("a + 1, a + 8, sorted + 1", ending=".first - a"),
    "equal|includes|lexicographical_compare": after("sorted, sorted + 8, sorted + 1, sorted + 4"),
    "copy|(reverse|unique)_copy|adjacent_difference|partial_sum|inclusive_scan|swap_ranges": after(
        "a, a + 8, out", ending=" - out"
    ),
    "move": [*after("a, a + 8, out", ending=" - out"), "type @(*OUT(int))"],
    "(copy|move)_backward": after("a, a + 8, out + 9", ending=" - out"),
    "copy_if|remove_copy_if|transform": after("a, a + 8, out, odd", ending=" - out"),
    "remove_copy|exclusive_scan": after("a, a + 8, out, 2", ending=" - out"),
    "copy_n": after("a, 3, out", ending=" - out"),
    "replace_copy": after_void("a, a + 8, out, 2, 3"),
    "replace_copy_if": after_void("a, a + 8, out, odd, 3"),
    "replace": after_void("a, a + 8, 2, 3"),
    "replace_if": after_void("a, a + 8, odd, 3"),
    "fill|iota|shift_(left|right)": after_void("a, a + 8, 3"),
    "fill_n": after_void("a, 2, 3"),
    "generate": after_void("a, a + 2, seven"),
    "generate_n": after_void("a, 2, seven"),
    "for_each": after_void("a, a + 8, odd"),
    "for_each_n": after("a, 3, odd", ending=" - a"),
    "merge|set_.*": after("sorted, sorted + 8, sorted + 2, sorted + 6, out", ending=" - out"),
    "rotate": after("a, a + 3, a + 8", ending=" - a"),
    "rotate_copy": after_void("a, a + 3, a + 8, out"),
    "partial_sort": after_void("a, a + 8, a + 8"),
    "partial_sort_copy": after_void("a, a + 8, out, out + 3"),
    "partition_copy": after_void("a, a + 8, out, out + 8, odd"),
    "reverse|(next|prev)_permutation|(make|push)_heap": after_void("a, a + 8"),
    "(pop|sort)_heap": after_void("a + 5, a + 8"),
    "accumulate|reduce": after("a, a + 8, 1"),
    "inner_product|transform_reduce": after("a, a + 8, sorted, 1"),
    "transform_inclusive_scan": after_void("a, a + 8, out, std::plus<>(), Derived()"),
    "transform_exclusive_scan": after_void("a, a + 8, out, 1, std::plus<>(), odd"),
    "iter_swap": after_void("a, out"),
    "swap": after_void("*a, *out"),
    "exchange": after("*a, 3"),
    "advance": after("a, 3", ending=", *a"),
    "distance": after("a, a + 3"),
    "next|prev|to_address": after("a + 1", ending=" - a"),
    "c?r?(begin|end)|data|empty|s?size": calls("row.floats"),
    "sample": calls("OUT(int), OUT(int), OUT(int), 1, std::minstd_rand()"),
    "shuffle": calls("OUT(int), OUT(int), std::minstd_rand()"),
    "uninitialized_(copy|move|fill)": calls("OUT(int), OUT(int), OUT(int)", "OUT(int), OUT(int), 1"),
    "uninitialized_(copy|move|fill)_n": calls("OUT(int), 1, OUT(int)", "OUT(int), 1, 1"),
    "uninitialized_.*_n|destroy_n": calls("OUT(int), 1"),
    "uninitialized_.*|destroy": calls("OUT(int), OUT(int)"),
    # These are the atomics.
    "atomic": layouts("char", "int", "double", "Plain", "std::array<char, 3>"),
    "atomic_ref": layouts("int"),
    "atomic_flag_.*_explicit": calls(f"(std::atomic_flag *)nullptr, {ORDER}"),
    "atomic_flag_.*": calls("(std::atomic_flag *)nullptr"),
    "atomic_compare.*_explicit": calls(f"{ATOMIC}, OUT(int), 1, {ORDER}, {ORDER}"),
    "atomic_compare.*": calls(f"{ATOMIC}, OUT(int), 1"),
    "atomic_load_explicit": calls(f"{ATOMIC}, {ORDER}"),
    "atomic_.*_explicit": calls(f"{ATOMIC}, 1, {ORDER}"),
    "atomic_(load|notify.*|is_lock_free)": calls(ATOMIC),
    "atomic_(exchange|fetch.*|init|store|wait)": calls(f"{ATOMIC}, 1"),
    "atomic_.*_fence": calls(ORDER),
    # These are the other functions.
    "destroy_at|launder|return_temporary_buffer|make_(move|reverse)_iterator": calls("OUT(int)"),
    "addressof|as_const|c?ref|move_if_noexcept|kill_dependency|make_optional": calls("*OUT(int)"),
    "make_(pair|tuple)|tie|forward_as_tuple": calls("*OUT(int), *OUT(double)"),
    "forward|declval|get_temporary_buffer": ["type @<int>(1)", "type @<Plain>()"],
    "get": ["value @<1>(std::make_tuple(1, 2.f))", "value @<0>(std::array<long, 2>{3, 4})"],
    "tuple_cat": ["value std::get<1>(@(std::make_tuple(1), std::make_pair(2L, 3)))"],
    "apply": ["value @(Derived(), std::make_tuple(1))"],
    "make_from_tuple": ["value @<long>(std::make_tuple(1))"],
    "invoke(_r)?": ["value @(Derived(), 1)", "value @<long>(Derived(), 1)"],
    "bind_front": ["value @(Derived(), 1)()"],
    "not_fn": ["value @(Derived())(1)"],
    "mem_fn": ["type @(&Plain::b)(Plain())"],
    "identity": ["value @()(2)"],
    "to_array": calls("row.floats"),
    "assume_aligned": ["type @<16>(OUT(int))"],
    "align": calls("8, 8, *OUT(void *), *OUT(size_t)"),
    "aligned_alloc|calloc|difftime": calls("8, 8"),
    "time|timespec_get": calls("nullptr", "nullptr, 1"),
    "terminate|unreachable": calls(""),
    "as_(writable_)?bytes": calls("std::span<int>()"),
    "get_if": ["type @<0>((std::variant<int> *)nullptr)"],
    "holds_alternative": ["value @<int>(std::variant<char, int>(1))"],
    "visit": ["value @(Derived(), std::variant<char, int>(1))"],
    "(from|to)_chars": ["type @(OUT(char), OUT(char), *OUT(int)).ptr"],
    "(back_|front_)?inserter": calls("*OUT(Container)", "*OUT(Container), OUT(int)"),
    "generate_canonical": ["type @<float, 24>(*OUT(std::minstd_rand))"],
    # These are the classes, and the objects.
    "tuple": layouts("", "char, double, int", "Empty, int", "std::tuple<Empty>, Empty")
    + ["code [] { @<int, int> both; return &std::get<1>(both) - &std::get<0>(both); }()"],
    "pair|variant|expected": layouts("char, double", "Empty, int"),
    "array": layouts("float, 3", "int, 0"),
    "bitset": layouts("1", "32", "64", "65"),
    "optional|unexpected|reference_wrapper|allocator|hash|in_place_type_t": layouts("int", "double"),
    "span": layouts("int", "int, 3"),
    "mdspan": layouts("int, std::dextents<int, 2>"),
    "d?extents|integer_sequence|make_integer_sequence": layouts("int, 2"),
    "dims|(make_)?index_sequence|in_place_index_t|counting_semaphore": layouts("2"),
    "barrier": layouts(""),
    "index_sequence_for|default_accessor|(uniform_int|binomial|geometric|negative_binomial|poisson)_distribution"
    "|istream_iterator|ostream_iterator": layouts("int"),
    "(?!bernoulli).*_distribution": layouts("float"),
    "linear_congruential_engine": layouts("unsigned, 3, 1, 7"),
    "(reverse|move|counted)_iterator|move_sentinel": layouts("int *"),
    "common_iterator": layouts("int *, std::unreachable_sentinel_t"),
    ".*insert_iterator": layouts("Container"),
    "iterator": layouts("std::input_iterator_tag, int"),
    "allocator_traits": ["layout @<std::allocator<int>>::pointer"],
    "char_traits": layouts("char"),
    "basic_string_view": [*layouts("char"), 'code [] { @<char> view("seven", 5); return *(Bits *)&view == 5; }()'],
    "chrono": each("layout @::?::rep", ("nanoseconds", "seconds", "hours")),
    "chrono_literals|literals": ["value [] { using namespace @; return (2ms).count(); }()"],
    "complex_literals": ["value [] { using namespace @; return (2if).imag(); }()"],
    "ranges": ["value @::size(row.floats)"],
    "views": ["value *@::iota(3, 5).begin()"],
    "in_place_index": ["type @<1>"],
    "in_place_type": ["type @<int>"],
    "(denorm|round|memory_order)_.*|dynamic_extent|variant_npos": ["value @"],
    "(default|unreachable)_sentinel|allocator_arg|ignore|in_place|nullopt|piecewise_construct|unexpect": ["type @"],
    "streamoff": ["layout @"],
    # libcu++ only declares the streams, so there is nothing to compare but that they are declared.
    "basic_.*|[io]streambuf_iterator": ["value sizeof(@<char> *)"],
    ".*(buf|stream|ios|ios_base)": ["value sizeof(@ *)"],
    ".*": ["layout @"],
}
ODD_TYPES = ("signed char", "wchar_t", "char8_t", "char16_t", "const short", "long long", "Plain", "Colour")
MORE_LIMITS = (
    "is_specialized", "is_bounded", "is_modulo", "traps", "tinyness_before", "has_signaling_NaN", "has_denorm",
    "has_denorm_loss", "min_exponent10", "max_exponent10", "digits", "digits10", "min()", "max()",
)  # fmt: skip
# The usual probes of these names need more than the light headers have.
WITH_OTHER_PROBES = {"array", "get", "move", "tuple_element", "tuple_element_t", "tuple_size", "tuple_size_v"}
PAIR, ARRAY = "std::pair<long, float>(1, 2)", "std::array<short, 3>{4, 5, 6}"
MORE_OF_LIGHT_NAMES = [
    *each("layout std::array<?>", ("float, 3", "Plain, 2")),
    *each(f"value {ARRAY}.?", ("size()", "front()", "back()", "data()[1]", "end()[-1]", "empty()")),
    *(f"{kind} std::get<1>({whole})" for kind in ("type", "value") for whole in (PAIR, ARRAY)),
    *each("value std::tuple_size_v<const decltype(?)>", (PAIR, ARRAY)),
    *each("layout std::tuple_element_t<1, const decltype(?)>", (PAIR, ARRAY)),
    *each("value std::is_trivially_copyable_v<decltype(?)>", (PAIR, ARRAY)),
    *each(f"value {PAIR} ? decltype({PAIR})(std::make_pair(1, 2.5))", ("==", "!=")),
    *each(f"value {ARRAY} ? decltype({ARRAY}){{4, 5}}", ("==", "!=")),
    f"value [] {{ const auto [a, b] = {PAIR}; auto [c, d, e] = {ARRAY}; return a + b * d - e; }}()",
    "value [] { std::array a{1, 2}, b{3, 4}; swap(a, b); b.fill(7); return a[0] * 10 + b[1]; }()",
    "value [] { std::pair a(1, 2), b(3, 4); swap(a, b); a = {b.second, a.first}; return a.first * 10 + a.second; }()",
    "value [] { int a = 0, b = 0; std::pair<int &, int &>(a, b).second = 4; return b; }()",
    *(f"value std::numeric_limits<{kind}>::{member}" for kind in (*NUMBERS, *ODD_TYPES) for member in MORE_LIMITS),
    *(f"value std::is_{trait}_v<{kind}>" for trait in ("integral", "signed", "unsigned") for kind in ODD_TYPES),
    *each("value std::is_pointer_v<?>", ("int *const", "int Plain::*", "void (*)()")),
    *each("value std::is_same_v<std::decay_t<?>", ("void()>, void (*)()", "const int (&)[]>, const int *")),
    *each("value std::?", ("min({4, 2, 7})", "max({4, 2, 7}, minus)", "min(1, 2, minus)", "max(1, 2, minus)")),
    "value std::clamp(5, 1, 3, [](int x, int y) { return x < y; })",
    "value AFTER(std::swap(x.a, x.sorted), 0)",
]
OPENING = "struct Container { typedef int value_type, *iterator; int *begin(); };\n"


def version_of_libcudacxx():
    for folder in toolkit.toolkit_dirs():
        for path in pathlib.Path(folder).glob("cuda/std/__cccl/version.h"):
            return int(re.search(r"#define CCCL_VERSION (\d+)", path.read_text())[1])
    raise FileNotFoundError("libcu++")


def forwarders():
    names = sorted(path.name for path in FOLDER.iterdir() if path.is_file() and "forward_headers" in path.read_text())
    folders = toolkit.toolkit_dirs()
    twins = [name for name in names if any(pathlib.Path(folder, "cuda/std", name).exists() for folder in folders)]
    # The host's library has no <mdspan> or <expected> in C++20, which is the newest dialect that nvcc 12 takes.
    return sorted({"algorithm", *twins} - {"mdspan", "expected"})


def names_in(header, version):
    """The names that a header offers with this libcu++."""
    needed = 0
    for line in (FOLDER / header).read_text().splitlines():
        if line.startswith("#"):
            needed = max(map(int, re.findall(r"API_VERSION >= (\d+)", line)), default=0)
        elif needed <= version:
            yield from re.findall(r"^(?:using ::cuda::std::|namespace )(\w+)(?:;| =)", line)
    addition = FOLDER / "cudalink" / f"{header}.h"
    if addition.exists():
        yield from " ".join(re.findall(r"// Not forwarded:(.*)", addition.read_text())).split()


def probes_by_name():
    version = version_of_libcudacxx()
    names = {"lerp", *itertools.chain.from_iterable(names_in(header, version) for header in forwarders())}
    return {name: [shape.replace("@", f"std::{name}") for shape in lookup(SHAPES, name)] for name in sorted(names)}


def light_suite():
    """A whole file that uses only these names gets them without libcu++."""
    shapes = {name: lookup(SHAPES, name) for name in sorted(standard.light_names() - WITH_OTHER_PROBES)}
    probes = [shape.replace("@", f"std::{name}") for name in shapes for shape in shapes[name]]
    probes = [probe for probe in probes if "signaling_NaN" not in probe] + MORE_OF_LIGHT_NAMES
    opening = includes(["cstdint", "algorithm", "array", "limits", "type_traits", "utility"])
    return Suite(opening, tuple(dict.fromkeys(probes)), "c++20")


def library_suite():
    probes = itertools.chain.from_iterable(probes_by_name().values())
    return Suite(includes(["cmath", "cstdint", *forwarders()]) + OPENING, tuple(dict.fromkeys(probes)), "c++20")
