"""Search a source for the names of a kernel's parameters. Only messages need the names, so few processes get here."""

from collections.abc import Iterable, Iterator

from cudalink.cpp import lexer
from cudalink.formats.text import decode_log

# The words of a parameter's declaration that are not its type, and the words that cannot be its name.
_QUALIFIERS = (b"const", b"volatile", b"struct", b"class", b"enum", b"typename", b"__grid_constant__", b"__restrict__")
_NOT_NAMES = (*_QUALIFIERS, b"char", b"short", b"int", b"long", b"double", b"unsigned", b"signed", b"__restrict")


def find_parameter_names(texts: Iterable[bytes], kernel: str, count: int) -> tuple[str, ...] | None:
    """Search the source for the names of the parameters of a kernel that has `count` parameters.

    Return None unless all such definitions of the kernel agree. An unnamed parameter has the name "". The compiler
    gives the names only in debug information, and no kernel should pay a second compile for a message.
    """
    found: set[tuple[str, ...]] = set()
    for text in texts:
        found.update(
            names for names in _names_in_definitions(lexer.tokens(text), kernel.encode()) if len(names) == count
        )
    return found.pop() if len(found) == 1 else None


def _names_in_definitions(tokens: Iterable[lexer.Token], kernel: bytes) -> Iterator[tuple[str, ...]]:
    """Yield the names of the parameters for each definition of a ``__global__`` function called `kernel`."""
    parameters: list[list[lexer.Token]] | None = None
    is_kernel = False
    depth = 0
    for token in tokens:
        if token.text in (b";", b"{", b"}", b"#"):
            if token.text == b"{" and parameters and not depth:
                yield tuple(map(_parameter_name, parameters))
            parameters, is_kernel, depth = None, False, 0
        elif parameters is None:
            is_kernel = is_kernel or token.text in (b"__global__", b"__tile_global__")
            if is_kernel and token.text == kernel:
                parameters = [[]]
        elif token.text == b"," and depth == 1:
            parameters.append([])
        else:
            depth -= token.text in (b")", b">", b"]")
            if depth == 1 and token.kind != "newline":
                parameters[-1].append(token)
            depth += token.text in (b"(", b"<", b"[")


def _parameter_name(declaration: list[lexer.Token]) -> str:
    """Return the last word before any default value or bounds, if a type stands before that word."""
    texts = [token.text for token in declaration]
    end = min((texts.index(mark) for mark in (b"=", b"[") if mark in texts), default=len(texts))
    before = [text for text in texts[: end - 1] if text not in _QUALIFIERS]
    if not before or before[-1] == b":" or declaration[end - 1].kind != "word" or texts[end - 1] in _NOT_NAMES:
        return ""
    return decode_log(texts[end - 1])
