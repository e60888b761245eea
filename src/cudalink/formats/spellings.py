"""Spelling library types as a user writes them. A demangler adds inline namespaces and default template arguments."""

import re

from cudalink.formats.parameter_types import split_template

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
    """Return the usual alias of a template and the arguments of that alias, without those that have their default."""
    if template == "cuda::std::span":
        element, extent = arguments
        return template, _without_defaults([_const_first(element), _number(extent)], [_DYNAMIC])
    if template == "cuda::std::extents":
        index, *lengths = map(_number, arguments)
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
            own = [_const_first(element), _number(rank), re.sub(f"^{TORCH}", "", traits)]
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
    if element.endswith(" const") and not element.endswith("* const"):
        return f"const {element.removesuffix(' const')}"
    return element


def _number(argument: str) -> str:
    """Return a number such as "3ul" without its suffix. Any other argument is returned unchanged."""
    digits = argument.rstrip("ul")
    if not digits.isdigit():
        return argument
    return _DYNAMIC if int(digits) == DYNAMIC_EXTENT else digits
