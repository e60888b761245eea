"""Find the kernels of a source and read their template parameters, for `cudalink.load`.

The compiler can answer questions about a kernel whose name is known, but it cannot list templates or name their
parameters. So those are read from the declarations that the first steps of skipping host code have found. Macros are
expanded by then, and the branches that were not taken are gone.

A mistake here cannot give wrong code. What is read only goes into a name such as ``scale<float, 4>``, and a Kernel then
checks each call against the signature that the compiler reports for that name.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from cudalink.formats.kernel_list import DeclaredKernel, TemplateParameter
from cudalink.formats.text import decode_log
from cudalink.nvcc import pytorch
from cudalink.skipping.outline import ExecutionSpace, Outline
from cudalink.skipping.parsing import Declaration, DeclarationKind, is_name
from cudalink.skipping.selection import Selection

# The first template argument of each of these structs is the type of its array's elements.
_VIEWS = rb"(?:Generic)?(?:Packed)?TensorAccessor(?:32|64)?|TensorInfo|span|mdspan"
_QUALIFIERS = (b"const", b"volatile", b"typename", b"__restrict__", b"__restrict", b"__grid_constant__")
_MEMBER_ACCESS = (b"::", b".", b"->")
_DEEPEST_ALIAS = 8


def find_kernels(selection: Selection) -> list[DeclaredKernel]:
    """Return each kernel once, whatever forward declarations, specialisations and instantiations it has."""
    outline = selection.outline
    by_name: dict[str, list[Declaration]] = defaultdict(list)
    for declaration in outline.top_level:
        is_kernel = (
            declaration.kind is DeclarationKind.FUNCTION and selection.spaces[declaration] is ExecutionSpace.KERNEL
        )
        if is_kernel and not (declaration.is_specialisation or declaration.is_instantiation):
            by_name[_full_name(declaration)].append(declaration)
    kernels = []
    for name, declarations in by_name.items():
        # A template that is only declared may still have specialisations.
        definitions = [found for found in declarations if found.has_body] or [
            found for found in declarations[:1] if found.is_template
        ]
        for definition in definitions:
            earlier = declarations if len(definitions) == 1 else [definition]
            kernels.append(_describe(outline, name, definition, earlier))
    return kernels


def includes_pytorch(outline: Outline) -> bool:
    """Return whether the source includes any of PyTorch's headers, directly or through the user's headers."""
    return any(header.file is None and re.fullmatch(pytorch.ANY_HEADER, header.name) for header in outline.unit.headers)


def _full_name(kernel: Declaration) -> str:
    """Return the kernel's name with its namespaces, including those in a definition such as ``void a::b::k() {}``."""
    parts = [kernel.name]
    words = kernel.words
    while words[-2:-1] == [b"::"] and len(words) > 2 and is_name(words[-3]):
        words = words[:-2]
        parts.insert(0, words[-1])
    return decode_log(b"::".join([*kernel.scope, *parts]))


def _describe(outline: Outline, name: str, kernel: Declaration, declarations: list[Declaration]) -> DeclaredKernel:
    """Describe a kernel. The default of a template parameter may be in any of its `declarations`."""
    parameters = [item for item in outline.items_in(kernel.parameters) if outline.words_in(item) - {b"void"}]
    elements = [_element_type_of(outline, item) for item in parameters]
    is_variadic = any(b"..." in outline.words_in(item) for item in parameters)
    heads = [_TemplateHead(outline, declaration) for declaration in declarations]
    head = _TemplateHead(outline, kernel)
    template_parameters = []
    for position, parameter_name in enumerate(head.names):
        defaults = (other.default_at(position, head.names) for other in heads if len(other.names) == len(head.names))
        is_pack = b"..." in head.declarators[position]
        deduced_from = [index for index, element in enumerate(elements) if element and element == parameter_name]
        template_parameters.append(
            TemplateParameter(
                name=decode_log(parameter_name),
                is_type=bool(deduced_from) or head.is_type_at(position),
                is_pack=is_pack,
                default=next(filter(None, defaults), None),
                value_type=head.value_type_at(position),
                is_enumeration=head.is_enumeration_at(position),
                deduced_from=[] if is_pack else deduced_from,
            )
        )
    shown = f"{_as_text(outline, head.tokens)} {name}{_as_text(outline, kernel.parameters)}".strip()
    return DeclaredKernel(name, shown, None if is_variadic else len(parameters), template_parameters)


class _TemplateHead:
    """The ``template <...>`` at the start of a declaration. It is empty if the declaration has none.

    Attributes:
        tokens: The indices of its tokens.
        declarators: For each parameter, the outermost tokens before any default, such as ``int N``.
        names: The name of each parameter, or b"" for a parameter with no name.
    """

    def __init__(self, outline: Outline, declaration: Declaration) -> None:
        self._outline = outline
        self._scope = declaration.scope
        start = declaration.tokens.start
        self.tokens = range(0)
        self._items: list[list[int]] = []
        if outline.at(start) == b"template" and outline.at(start + 1) == b"<":
            self.tokens = range(start, outline.after(start + 1))
            self._items = list(outline.items_in(self.tokens[1:]))
        self.declarators = [_before_default([outline.at(index) for index in item]) for item in self._items]
        self.names = list(map(_declared_name, self.declarators))

    def is_type_at(self, position: int) -> bool:
        """Detect a parameter such as ``class T``. In contrast, ``typename A::B N`` is a value."""
        declarator = self.declarators[position]
        return declarator[:1] in ([b"class"], [b"typename"]) and b"::" not in declarator

    def value_type_at(self, position: int) -> str:
        """Return the type of a parameter such as ``Mode M``."""
        return " ".join(self._with_namespaces(self._type_tokens_at(position), self.names))

    def is_enumeration_at(self, position: int) -> bool:
        """Detect a parameter whose type is one of the user's enumerations."""
        tokens = self._type_tokens_at(position)
        declarations = self._outline.by_name.get(b"".join(tokens[-1:]), ())
        return b"<" not in tokens and any(b"enum" in declaration.words for declaration in declarations)

    def _type_tokens_at(self, position: int) -> list[bytes]:
        return [token for token in self.declarators[position][:-1] if token not in (*_QUALIFIERS, b"...")]

    def default_at(self, position: int, names: Sequence[bytes]) -> list[str] | None:
        """Return the tokens of a parameter's default, in which the template's parameters have these `names`."""
        item = self._items[position]
        equals = len(self.declarators[position])
        if equals == len(item):
            return None
        stop = min(self._outline.after(item[-1]), self.tokens.stop - 1)
        tokens = self._outline.tokens[item[equals] + 1 : stop]
        if position == len(self._items) - 1:
            # In `template <class T = A<int>>`, one token closes both the default and the head.
            tokens += [b">"] * (len(self._outline.at(stop)) - 1)
        return list(self._with_namespaces(tokens, names))

    def _with_namespaces(self, tokens: Sequence[bytes], names: Sequence[bytes]) -> Iterator[str]:
        """Yield the tokens so that they mean the same outside the kernel's namespace. `names` is as in `default_at`."""
        renamed = dict(zip(self.names, names, strict=True))
        for before, token in zip([b"", *tokens], tokens, strict=False):
            if before in _MEMBER_ACCESS or not is_name(token):
                yield decode_log(token)
            else:
                yield decode_log(renamed.get(token) or b"::".join([*self._scope_of(token), token]))

    def _scope_of(self, name: bytes) -> tuple[bytes, ...]:
        """Return the innermost of the kernel's namespaces that declares a name, which may be a namespace's name."""
        for depth in range(len(self._scope), 0, -1):
            scope = self._scope[:depth]
            for other in self._outline.top_level:
                if (other.scope == scope and name in other.names) or other.scope[: depth + 1] == (*scope, name):
                    return scope
        return ()


def _before_default(tokens: list[bytes]) -> list[bytes]:
    return tokens[: tokens.index(b"=")] if b"=" in tokens else tokens


def _declared_name(declarator: list[bytes]) -> bytes:
    """Return the last word of a template parameter if a type stands before it, and otherwise nothing."""
    if len(declarator) > 1 and is_name(declarator[-1]) and declarator[-2] != b"::":
        return declarator[-1]
    return b""


def _element_type_of(outline: Outline, item: list[int], depth: int = 0) -> bytes | None:
    """Return ``T`` for a parameter such as ``const T *x`` or ``span<T> x``, or None if it is no array of a plain name.

    `item` has the indices of the parameter's outermost tokens.
    """
    indices = [index for index in item if outline.at(index) not in _QUALIFIERS]
    tokens = _before_default([outline.at(index) for index in indices])
    if b"<" not in tokens:
        indirections = [token for token in tokens if token in (b"*", b"&")]
        is_array = tokens[1:2] == indirections or (not indirections and b"[" in tokens[1:3])
        return tokens[0] if is_array and len(tokens) > 1 else None
    bracket = tokens.index(b"<")
    if b"*" in tokens or b"::" in tokens[bracket:]:
        return None
    position = _position_of_element_type(outline, tokens[bracket - 1], depth)
    arguments = list(outline.items_in(range(indices[bracket], outline.after(indices[bracket]))))
    if position is None or position >= len(arguments):
        return None
    words = [word for word in map(outline.at, arguments[position]) if word not in _QUALIFIERS]
    return words[0] if len(words) == 1 else None


def _position_of_element_type(outline: Outline, template: bytes, depth: int) -> int | None:
    """Return which argument of a view, or of the user's alias for a view or a pointer, is the type of the elements."""
    aliases = [found for found in outline.by_name.get(template, ()) if found.kind is DeclarationKind.ALIAS]
    if len(aliases) != 1 or not aliases[0].is_template:
        return 0 if re.fullmatch(_VIEWS, template) else None
    if depth == _DEEPEST_ALIAS:
        return None
    alias = aliases[0]
    target = next(outline.items_in(range(alias.head.stop, alias.tokens.stop)))
    element = _element_type_of(outline, target, depth + 1)
    names = _TemplateHead(outline, alias).names
    return names.index(element) if element in names else None


def _as_text(outline: Outline, indices: range) -> str:
    """Return tokens as a person would write them, such as ``(const T* x, int n)``."""
    tokens = [token for token in outline.tokens[indices.start : indices.stop] if not token.startswith(b"__restrict")]
    text = decode_log(b" ".join(tokens))
    return re.sub(r" (?=[,)\[\]>*&]|::|\.\.\.)|(?<=[(\[<]) |(?<=::) |(?<!template) (?=<)|(?<=\w) (?=\()", "", text)
