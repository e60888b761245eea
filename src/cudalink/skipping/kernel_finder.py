"""Find the kernels of a source and read their template parameters, for `cudalink.load`.

The compiler can answer questions about a kernel whose name is known, but it cannot list templates or name their
parameters. So those are read from the declarations that the first steps of skipping host code have found. Macros are
expanded by then, and the branches that were not taken are gone.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict

from cudalink.formats.kernel_list import LITERAL_DEFAULT, DeclaredKernel, DefaultStruct, TemplateParameter
from cudalink.formats.text import decode_log
from cudalink.nvcc import pytorch
from cudalink.skipping.outline import ExecutionSpace, Outline
from cudalink.skipping.parsing import KERNEL_MARKS, Declaration, DeclarationKind, is_name
from cudalink.skipping.selection import Selection

# The first template argument of each of these structs is the type of its array's elements.
_VIEWS = rb"(?:Generic)?(?:Packed)?TensorAccessor(?:32|64)?|TensorInfo|span|mdspan"
_QUALIFIERS = (b"const", b"volatile", b"typename", b"__restrict__", b"__restrict", b"__grid_constant__")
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


def may_have_missed_kernels(selection: Selection) -> bool:
    """Detect a source with an error that could hide a kernel from `find_kernels`, or garble its declaration."""
    outline = selection.outline
    unit = outline.unit
    if unit.has_error_directive or any(header.path is None and header.host_group is None for header in unit.headers):
        return True
    counts = Counter(unit.tokens)
    heads = sum(
        found.kind is DeclarationKind.FUNCTION and not KERNEL_MARKS.isdisjoint(outline.words_in(found.head))
        for found in outline.top_level
    )
    is_unbalanced = counts[b"{"] != counts[b"}"] or counts[b"("] != counts[b")"]
    return is_unbalanced or heads != sum(counts[mark] for mark in KERNEL_MARKS)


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
        is_pack = b"..." in head.declarators[position]
        deduced_from = [index for index, element in enumerate(elements) if element and element == parameter_name]
        is_type = bool(deduced_from) or head.is_type_at(position)
        with_default = next((other for other in heads if other.default_at(position)), head)
        template_parameters.append(
            TemplateParameter(
                name=decode_log(parameter_name),
                is_type=is_type,
                is_pack=is_pack,
                default=with_default.default_at(position),
                default_struct=with_default.default_struct_at(position, is_type=is_type),
                value_type=head.value_type_at(position),
                enumeration=head.enumeration_at(position),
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
        self._declaration = declaration
        start = declaration.tokens.start
        self.tokens = range(0)
        self._items: list[list[int]] = []
        if outline.at(start) == b"template" and outline.at(start + 1) == b"<":
            self.tokens = range(start, outline.after(start + 1))
            self._items = list(outline.items_in(self.tokens[1:]))
        self.declarators = [_before_default([outline.at(index) for index in item]) for item in self._items]
        self.names = [self._name_at(position) for position in range(len(self._items))]

    def _name_at(self, position: int) -> bytes:
        """Return the name of a parameter, or nothing if it has none."""
        declarator = self.declarators[position]
        if b"(" in declarator:
            # This may be a pointer to a function, as in `float (*ACTIVATION)(float)`.
            start = self._items[position][declarator.index(b"(")]
            _, star, name, closer = map(self._outline.at, range(start, start + 4))
            if star in (b"*", b"&") and closer == b")":
                return name
        if len(declarator) > 1 and is_name(declarator[-1]) and declarator[-2] != b"::":
            return declarator[-1]
        return b""

    def is_type_at(self, position: int) -> bool:
        """Detect a parameter such as ``class T``. In contrast, ``typename A::B N`` is a value."""
        declarator = self.declarators[position]
        return declarator[:1] in ([b"class"], [b"typename"]) and b"::" not in declarator

    def value_type_at(self, position: int) -> str:
        """Return the type of a parameter such as ``const int N``, without its qualifiers."""
        tokens = [token for token in self.declarators[position][:-1] if token not in (*_QUALIFIERS, b"...")]
        return decode_log(b" ".join(tokens))

    def enumeration_at(self, position: int) -> str:
        """Return the type of a parameter such as ``Mode M`` with its namespaces, if it is one of the user's enums."""
        written = self.value_type_at(position).replace(" ", "")
        enumerations = [
            found
            for found in self._outline.by_name.get(written.rpartition(":")[2].encode(), ())
            if b"enum" in found.words and "<" not in written
        ]
        in_namespaces = {found.qualified_name for found in enumerations if found.owner is None}
        scope = self._declaration.scope
        for depth in range(len(scope), -1, -1):
            if (name := "::".join([*map(decode_log, scope[:depth]), written])) in in_namespaces:
                return name
        # A using-directive or a class leads to it. If this guess is wrong, the compiler refuses the argument.
        return min(in_namespaces, default=written if enumerations else "")

    def default_at(self, position: int) -> str | None:
        """Return the C++ of a parameter's default, or None if this declaration gives it none."""
        if position >= len(self._items) or len(self.declarators[position]) == len(self._items[position]):
            return None
        item = self._items[position]
        stop = min(self._outline.after(item[-1]), self.tokens.stop - 1)
        tokens = self._outline.tokens[item[len(self.declarators[position])] + 1 : stop]
        if position == len(self._items) - 1:
            # In `template <class T = A<int>>`, one token closes both the default and the head.
            tokens += [b">"] * (len(self._outline.at(stop)) - 1)
        return decode_log(b" ".join(tokens))

    def default_struct_at(self, position: int, *, is_type: bool) -> DefaultStruct | None:
        """Return the struct that gives a parameter's default, or None if no struct is needed or none would be right."""
        default = self.default_at(position)
        if default is None or re.fullmatch(LITERAL_DEFAULT, default):
            return None
        if any(map(self._is_declared_again_later, default.encode().split())):
            return None
        earlier = [decode_log(b" ".join(self._tokens_before_default(index))) for index in range(position)]
        if is_type:
            own, member = "class", "typedef __value value;"
        else:
            tokens, name = self._tokens_before_default(position), self.names[position]
            own = decode_log(b" ".join(b"__value" if token == name else token for token in tokens))
            member = "static constexpr decltype(__value) value = __value;"
        # The parameter may have no name, as in `enable_if_t<N < 4, int> = 0`.
        if "__value" not in own:
            own += " __value"
        kernel = self._declaration
        struct = f"__default_{position + 1}_of_{decode_log(kernel.name)}"
        definition = f"template <{', '.join([*earlier, f'{own} = {default}'])} > struct {struct} {{ {member} }};"
        namespaces = _full_name(kernel).split("::")[:-1]
        for namespace in reversed(namespaces):
            definition = f"namespace {namespace} {{ {definition} }}"
        return DefaultStruct("::".join([*namespaces, struct]), definition)

    def _tokens_before_default(self, position: int) -> list[bytes]:
        """Return all the tokens of a parameter, including those in brackets, up to any default."""
        item = self._items[position]
        return self._outline.tokens[item[0] : self._outline.after(item[len(self.declarators[position]) - 1])]

    def _is_declared_again_later(self, name: bytes) -> bool:
        """Detect a name that may mean something else at the end of the source, such as a later overload."""
        scope = self._declaration.scope
        starts = (self._outline.last_declared.get((scope[:depth], name), 0) for depth in range(len(scope) + 1))
        return name not in self.names and max(starts) > self.tokens.stop


def _before_default(tokens: list[bytes]) -> list[bytes]:
    return tokens[: tokens.index(b"=")] if b"=" in tokens else tokens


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
