"""The attributes that NVRTC ignores or refuses where nvcc takes them. Each is respelled, or else reported."""

from collections.abc import Iterator

from cudalink.formats.text import decode_log
from cudalink.skipping.declarations import DEVICE_MARKS, Kind
from cudalink.skipping.outline import Outline
from cudalink.skipping.selection import Selection

_ATTRIBUTE_KEYWORDS = (b"__attribute__", b"__align__")
_CLASS_KEYS = (b"struct", b"class", b"union", b"enum")
_OF_THE_LAYOUT = (b"packed", b"aligned")


def respell(selection: Selection, new_tokens: list[bytes]) -> None:
    """Change `new_tokens`, which has what stays of each token, so that NVRTC understands the attributes."""
    outline = selection.outline
    for index in selection.kept_tokens:
        token = outline.tokens[index]
        if token in _CLASS_KEYS and outline.at(index - 1) != b"enum":
            _move_before_the_name(outline, index, new_tokens)
        elif token == b"register":
            # C++17 has no such specifier, which nvcc still takes.
            new_tokens[index] = b""
        elif token == b"[" and outline.at(index + 1) == b"[":
            _respell_as_gnu(outline, index, new_tokens)
    for declaration in selection.kept():
        if declaration.kind is Kind.VARIABLE:
            misplaced = frozenset([b"__host__"])
        elif declaration.kind is Kind.TYPE and not declaration.declares_objects:
            misplaced = DEVICE_MARKS | {b"__host__"}
        else:
            continue
        for index in declaration.head:
            if outline.tokens[index] in misplaced:
                new_tokens[index] = b""


def _move_before_the_name(outline: Outline, key: int, new_tokens: list[bytes]) -> None:
    """Move the attributes after the closing brace of a type, which NVRTC ignores, to its keyword."""
    key += outline.at(key) == b"enum" and outline.at(key + 1) in _CLASS_KEYS
    brace = key + 1
    while outline.at(brace) not in (b"{", b";", b"=", b")", b">", b"", b"class", b"typename"):
        if outline.at(brace) == b"(" and outline.at(brace - 1) not in (*_ATTRIBUTE_KEYWORDS, b"alignas", b"decltype"):
            return
        brace = outline.after(brace)
    if outline.at(brace) != b"{" or new_tokens[brace] != b"{":
        return
    start = end = outline.after(brace)
    while outline.at(end) in _ATTRIBUTE_KEYWORDS:
        end = outline.after(end + 1)
    if end > start:
        new_tokens[key] = b" ".join([new_tokens[key], *new_tokens[start:end]])
        new_tokens[start:end] = [b""] * (end - start)


def _respell_as_gnu(outline: Outline, start: int, new_tokens: list[bytes]) -> None:
    """Write ``[[gnu::packed]]`` and ``[[gnu::aligned(n)]]`` with ``__attribute__``."""
    inner = range(start + 1, outline.after(start + 1))
    prefix = outline.tokens[inner.start + 1 : inner.start + 4]
    if [word.strip(b"_") for word in prefix] == [b"using", b"gnu", b":"]:
        attributes = outline.tokens[inner.start + 1 + len(prefix) : inner.stop - 1]
        new_tokens[start : inner.stop] = [b""] * (inner.stop - start)
        new_tokens[inner.stop] = b"__attribute__((%s))" % b" ".join(attributes)
        return
    moved = []
    for item in outline.items_in(inner):
        words = [outline.tokens[index].strip(b"_") for index in item]
        is_scoped = words[:2] == [b"gnu", b"::"]
        if is_scoped and len(words) > 2 and words[2] in _OF_THE_LAYOUT:
            end = outline.after(item[-1])
            moved.append(b"__attribute__((%s))" % b" ".join(outline.tokens[item[2] : end]))
            new_tokens[item[0] : end] = [b""] * (end - item[0])
    if moved:
        new_tokens[inner.stop] = b" ".join([b"]", *moved])


def unsupported(selection: Selection, *, has_cpp20: bool) -> Iterator[str]:
    """Yield a sentence for each thing in the code in use that NVRTC would take, and would lay out differently."""
    outline = selection.outline
    remedies = {b"vector_size": "Use a type such as float4.", b"__vector_size__": "Use a type such as float4."}
    if not has_cpp20:
        remedies[b"no_unique_address"] = "Compile as C++20."
    if selection.used.words.isdisjoint([*remedies, b"underlying_type", b"underlying_type_t", b"__underlying_type"]):
        return
    used = [declaration for declaration in selection.kept() if declaration in selection.used.declarations]
    plain_enums = {
        declaration.name
        for declaration in used
        if declaration.words[:2] == [b"enum", declaration.name] and b":" not in declaration.words
    }
    for index in (index for declaration in used for index in selection.visible(declaration)):
        token = outline.tokens[index]
        if token in remedies and _is_in_an_attribute(outline, index):
            yield f"{outline.unit.line_of(index)}: NVRTC ignores {decode_log(token)}. {remedies[token]}"
        elif b"underlying_type" in token and outline.at(index + 2) in plain_enums:
            name = decode_log(outline.at(index + 2))
            yield (
                f"{outline.unit.line_of(index)}: NVRTC gives the enum {name} another underlying type than nvcc does. "
                f"State the type, as in enum {name} : unsigned."
            )


def _is_in_an_attribute(outline: Outline, index: int) -> bool:
    """Return whether this word is an attribute's name, and not a variable that happens to have that name."""
    is_in_a_list = outline.at(index - 1) in (b"(", b"[", b",", b"::")
    return is_in_a_list and (outline.at(index + 1) == b"(" or outline.tokens[index] == b"no_unique_address")
