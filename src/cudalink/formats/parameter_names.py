"""Finding the names of a kernel's parameters in its source, for messages.

The compiler gives the names only in debug information, and no kernel should pay a second compile for a message.
"""

from collections.abc import Iterable, Iterator

from cudalink.formats import cpp
from cudalink.formats.text import decode_log

_QUALIFIERS = (b"const", b"volatile", b"struct", b"class", b"enum", b"typename", b"__grid_constant__", b"__restrict__")
_NOT_NAMES = (*_QUALIFIERS, b"char", b"short", b"int", b"long", b"double", b"unsigned", b"signed", b"__restrict")


def find(texts: Iterable[bytes], kernel: str, count: int) -> tuple[str, ...] | None:
    """Return the names, if all definitions of the kernel with `count` parameters agree. An unnamed parameter has ""."""
    found: set[tuple[str, ...]] = set()
    for text in texts:
        found.update(names for names in _definitions(cpp.tokens(text), kernel.encode()) if len(names) == count)
    return found.pop() if len(found) == 1 else None


def _definitions(tokens: Iterable[cpp.Token], kernel: bytes) -> Iterator[tuple[str, ...]]:
    parameters: list[list[cpp.Token]] | None = None
    is_kernel = False
    depth = 0
    for token in tokens:
        if token.text in (b";", b"{", b"}", b"#"):
            if token.text == b"{" and parameters and not depth:
                yield tuple(map(_name_of, parameters))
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


def _name_of(declaration: list[cpp.Token]) -> str:
    """Return the last word before any default value or bounds, if a type stands before that word."""
    texts = [token.text for token in declaration]
    end = min((texts.index(mark) for mark in (b"=", b"[") if mark in texts), default=len(texts))
    before = [text for text in texts[: end - 1] if text not in _QUALIFIERS]
    if not before or before[-1] == b":" or declaration[end - 1].kind != "word" or texts[end - 1] in _NOT_NAMES:
        return ""
    return decode_log(texts[end - 1])
