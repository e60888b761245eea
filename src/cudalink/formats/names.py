"""Mangled C++ names: reading them, showing them in messages, and finding the symbol that a user means.

Device code is mangled by the Itanium ABI on every platform. One kernel goes by several names:

- Its *symbol* is the mangled name in the code, such as ``_ZN3lib5scaleIfEEvPT_``.
- Its *signature* is the demangled symbol, such as ``void lib::scale<float>(float*)``.
- Its *plain name* has no template arguments and no parameters, such as ``lib::scale``.
- A *name expression* is C++ that the user gave to a compile, such as ``lib::scale<float>``. NVRTC *lowers* it to the
  symbol. A mapping called `lowered` holds these answers, and is the `symbol_mapping` of an ObjectCode.
"""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

_SYMBOLS_SHOWN = 20
_SPACE_OR_LITERAL = (
    rb"""(?P<literal>"(?:\\.|[^"\\])*+"|(?<!\w)'(?:\\.|[^'\\])*+')"""
    rb"|(?P<needed>(?<=[\w\x80-\xff])\s++(?=[\w\x80-\xff])|(?<=([-+&|]))\s++(?=\3))|\s++"
)


def plain_name(symbol: str) -> str:
    """Return a symbol's name as in the source, with its namespaces, and without template arguments or parameters.

    This needs no demangler. A name that is not mangled, or that cannot be read, is returned unchanged.
    """
    start = re.match(r"_Z(N[KVr]*)?", symbol)
    if start is None:
        return symbol
    parts: list[str] = []
    at = start.end()
    # Each part is stored as its length and its text, after an L if it is static. Only a nested name, which starts with
    # _ZN, has several parts.
    while (start[1] or not parts) and (length := re.compile(r"L?(\d{1,4})").match(symbol, at)):
        at = length.end() + int(length[1])
        parts.append(symbol[length.end() : at])
    # The compiler invents these scopes for anonymous namespaces and for static names.
    named = [part for part in parts if not part.startswith(("_GLOBAL__N_", "_INTERNAL_"))]
    return "::".join(named) or symbol


def demangle(symbol: str) -> str:
    """Return the full signature of a symbol, or its plain name if the signature cannot be worked out."""
    if not symbol.startswith("_Z"):
        return symbol
    try:
        # Only a Kernel or an error message needs this native module, so other cache hits do not import it.
        import pycxxfilt

        return str(pycxxfilt.itanium_demangle(symbol))
    except ValueError:
        return plain_name(symbol)
    except ImportError:
        return _demangle_with_libstdcxx(symbol) or plain_name(symbol)


def _demangle_with_libstdcxx(symbol: str) -> str | None:
    """Demangle a symbol with the system's C++ library, or return None if that fails.

    This is for a machine that only serves bundles, where cudalink may be installed without its dependencies. This
    demangler refuses a name of over 1,024 bytes.
    """
    import ctypes

    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return None
    function.restype = ctypes.c_void_p
    address = function(symbol.encode(), None, None, None)
    if not address:
        return None
    signature = ctypes.string_at(address).decode("utf-8", "replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return signature


def quoted(symbol: str) -> str:
    """Quote a symbol for a message, followed by its signature if it is mangled."""
    signature = demangle(symbol)
    if signature == symbol:
        return f"'{symbol}'"
    return f"'{symbol}' ({signature})"


def listed(symbols: Collection[str]) -> str:
    """Return the first few symbols, sorted and quoted for a message."""
    return ", ".join(map(quoted, sorted(symbols)[:_SYMBOLS_SHOWN]))


# Finding the symbol that a user means by a name.


def symbols_named(name: str | bytes, symbols: Collection[str], lowered: Mapping[Any, Any]) -> list[str]:
    """Return the symbols that a user may mean by a name.

    The name may be a name expression in `lowered`, a symbol, a plain name, or an instance of a template.
    """
    name = os.fsdecode(name)
    symbol = lowered_name(name, lowered) or name
    if symbol in symbols:
        return [symbol]
    template, bracket, _ = name.partition("<")
    candidates = symbols_called(template, symbols)
    if not bracket:
        return candidates
    wanted = f"{name}(".replace(" ", "")
    # The "(" marks the end of the name. A variable has no parameters, so one is added to every signature.
    return [symbol for symbol in candidates if wanted in f"{demangle(symbol)}(".replace(" ", "")]


def symbols_called(name: str, symbols: Collection[str]) -> list[str]:
    """Return the symbols with exactly this plain name, or else the symbols that have the name within some namespace."""
    exactly = sorted(symbol for symbol in symbols if plain_name(symbol) == name)
    return exactly or sorted(symbol for symbol in symbols if is_called(symbol, name))


def is_called(symbol: str, name: str) -> bool:
    """Return whether `name` is the symbol's plain name, with or without its outer namespaces."""
    return f"::{plain_name(symbol)}".endswith(f"::{name}")


def without_spacing(expression: bytes) -> bytes:
    """Return a name expression without the spaces that mean nothing, so that ``k<1, 2>`` equals ``k<1,2>``.

    One space stays between two words, and between two signs that would otherwise be one operator, as in ``1 - -1``.
    """
    return re.sub(_SPACE_OR_LITERAL, lambda found: found["literal"] or b" " * bool(found["needed"]), expression)


def lowered_name(expression: str, lowered: Mapping[Any, Any]) -> str | None:
    """Return the symbol for a name expression. In `lowered`, expressions and symbols may be str or bytes."""
    symbol = lowered.get(expression) or lowered.get(os.fsencode(expression))
    return os.fsdecode(symbol) if symbol else None


def explain_failed_search(label: str, what: str, name: str, matches: Collection[str], symbols: Collection[str]) -> str:
    """Return the message for a name that matches none or several of the `symbols`. `what` is "kernel" or "variable"."""
    sentences = [f"{label} has {len(matches) or 'no'} {what}s called '{name}'."]
    if symbols:
        sentences.append(f"Ask for one of: {listed(matches or symbols)}.")
    if not matches:
        sentences.append("An instance of a template is there only if name_expressions lists it.")
    if not symbols and what == "kernel":
        sentences.append("A kernel has to be marked: with __global__ in C++, and in !nvvm.annotations in NVVM IR.")
    return " ".join(sentences)


# Reading the types of a kernel's parameters from a mangled name.

# A template argument may be the address of an operator, whose name looks like a bracket or a comma.
_OPERATOR = r"\boperator(<=>|<<=?|>>=?|->\*?|[<>]=?|,)"


class ParameterType(NamedTuple):
    """The type of one parameter of a kernel, as C++ spells it.

    Attributes:
        declared: The type that the kernel declares.
        passed_as: The type whose bytes are passed. For an enumeration that is its underlying integer. It is None if
            the mangled name does not determine the type.
    """

    declared: str
    passed_as: str | None


def parameters_of_kernel(symbol: str) -> list[ParameterType] | None:
    """Return the parameter types that a kernel's own symbol spells, or None for an extern "C" kernel."""
    signature = demangle(symbol)
    declared = _parameters_of(signature)
    if declared is None:
        return None
    # Only the symbol of a template includes the result's type, and only a template can have dependent types.
    is_template = " " in signature.replace("(anonymous namespace)", "").partition("(")[0]
    return [ParameterType(name, None if is_template and _may_be_dependent(name) else name) for name in declared]


def parameters_of_signature(symbol: str) -> list[ParameterType] | None:
    """Return a kernel's parameter types from the symbol of its signature, or None if that symbol cannot be read.

    To learn the types, a compile adds a name expression with two function types as its template arguments. The first
    lists the parameters as they are declared, and the second lists them as they are passed.
    """
    functions = function_type_arguments(symbol)
    if len(functions) != 2:
        return None
    return list(map(ParameterType, *functions))


def function_type_arguments(symbol: str) -> list[list[str]]:
    """Return the parameter types of each function type among a symbol's template arguments.

    The symbol is that of a kernel with no parameters. For ``void f<void (int, float), void (char)>()``, the result is
    ``[["int", "float"], ["char"]]``.
    """
    arguments = re.fullmatch(r"void [\w:]+<(.*)>\(\)", demangle(symbol))
    if arguments is None:
        return []
    return [_parameters_of(function) or [] for function in _split_at_commas(arguments[1])]


def template_arguments_of(symbol: str) -> list[str]:
    """Return the template arguments of a function's symbol, such as ``["float", "4u"]``. Defaults are included."""
    signature = demangle(symbol)
    start = re.search(rf"\b{re.escape(plain_name(symbol).rpartition('::')[2])}<", signature)
    return split_template(signature[start.start() : _start_of_parameters(signature)])[1] if start else []


def split_template(spelling: str) -> tuple[str, list[str]]:
    """Split a type such as ``span<float, 3ul>`` into its template and its arguments.

    A type that is not an instance of a template is returned whole, with no arguments.
    """
    template, _, rest = spelling.partition("<")
    # A type that is nested in an instance, such as A<int>::B<int>, splits into several items here.
    if not rest.endswith(">") or len(_split_at_commas(spelling.replace(">::", ">,"))) > 1:
        return spelling, []
    return template, _split_at_commas(rest[:-1])


def _may_be_dependent(spelling: str) -> bool:
    """Return whether a type may be one such as ``T::value_type``, which a template's symbol does not resolve."""
    return not spelling.endswith("*") and ("::" in spelling or "decltype" in spelling)


def _parameters_of(function: str) -> list[str] | None:
    """Return the items in the parentheses that end a function or its type, or None if there are no parentheses."""
    function = function.strip().removesuffix(" noexcept")
    start = _start_of_parameters(function)
    return None if start is None else _split_at_commas(function[start + 1 : -1])


def _start_of_parameters(function: str) -> int | None:
    """Return the offset of the parenthesis that matches the text's last character, or None if there is none."""
    if not function.endswith(")"):
        return None
    depth = 0
    for at in reversed(range(len(function))):
        depth += (function[at] == ")") - (function[at] == "(")
        if depth == 0:
            return at
    return None


def _split_at_commas(listed: str) -> list[str]:
    """Split a list at its outermost commas. Within parentheses, an angle bracket may be an operator."""
    items = []
    start = parentheses = angles = 0
    without_operators = re.sub(_OPERATOR, lambda found: " " * len(found[0]), listed)
    for at, character in enumerate(without_operators):
        parentheses += (character in "({") - (character in ")}")
        if not parentheses:
            angles += (character == "<") - (character == ">")
        if character == "," and not (parentheses or angles):
            items.append(listed[start:at].strip())
            start = at + 1
    return [*items, listed[start:].strip()] if listed else []


# Spelling library types as a user writes them. A demangler adds inline namespaces and default template arguments.

# These match the namespaces of libcu++ and of PyTorch's accessors, which differ between releases.
STD = r"cuda::std::(?:__\w+::)*"
TORCH = r"(?:at|torch::headeronly)::(?:detail::)?"
DYNAMIC_EXTENT = 2**64 - 1

_DYNAMIC = "cuda::std::dynamic_extent"
_INDEX_BITS = {"int": 32, "long": 64, "long long": 64}


def as_written(demangled: str) -> str:
    """Return a demangled type in its usual spelling, such as ``cuda::std::span<const float>``."""
    if "::" not in demangled:
        return demangled
    spelling = re.sub(r"\b(cuda::(?:std::)?)__\d+::", r"\1", demangled)
    # A qualifier or a star may follow the template's arguments.
    end = spelling.rfind(">") + 1
    template, arguments = split_template(spelling[:end])
    if not arguments or not re.fullmatch(r"[\w:]+", template):
        return spelling
    template, shorter = _shortened(template, list(map(as_written, arguments)))
    return f"{template}<{', '.join(shorter)}>{spelling[end:]}"


def _shortened(template: str, arguments: list[str]) -> tuple[str, list[str]]:
    """Return the usual alias of a library template, and the alias's arguments without those that have their default."""
    if template == "cuda::std::span":
        element, extent = arguments
        return template, _without_defaults([_const_first(element), _plain_number(extent)], [_DYNAMIC])
    if template == "cuda::std::extents":
        index, *lengths = map(_plain_number, arguments)
        if set(lengths) == {_DYNAMIC}:
            return "cuda::std::dextents", [index, str(len(lengths))]
        return template, [index, *lengths]
    if template == "cuda::std::mdspan":
        element, *others = arguments
        defaults = ["cuda::std::layout_right", f"cuda::std::default_accessor<{element}>"]
        return template, _without_defaults([_const_first(element), *others], defaults)
    if re.fullmatch(f"{TORCH}GenericPackedTensorAccessor", template) and len(arguments) >= 4:
        # Recent releases have two more template arguments before these four.
        element, rank, traits, index = arguments[-4:]
        if index in _INDEX_BITS:
            own = [_const_first(element), _plain_number(rank), re.sub(f"^{TORCH}", "", traits)]
            return f"PackedTensorAccessor{_INDEX_BITS[index]}", _without_defaults(own, ["DefaultPtrTraits"])
    return template, arguments


def _without_defaults(arguments: list[str], defaults: list[str]) -> list[str]:
    """Remove the last arguments, for as long as they equal the last defaults."""
    for default in reversed(defaults):
        if arguments[-1] != default:
            break
        arguments = arguments[:-1]
    return arguments


def _const_first(element: str) -> str:
    """Respell a demangler's "float const" as "const float". A const pointer stays as it is."""
    if element.endswith(" const") and not element.endswith("* const"):
        return f"const {element.removesuffix(' const')}"
    return element


def _plain_number(argument: str) -> str:
    """Return a number such as "3ul" without its suffix. Any other argument is returned unchanged."""
    digits = argument.rstrip("ul")
    if not digits.isdigit():
        return argument
    return _DYNAMIC if int(digits) == DYNAMIC_EXTENT else digits
