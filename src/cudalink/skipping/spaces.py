"""Deciding where each declaration runs."""

import enum
import re
from typing import NamedTuple

from cudalink.skipping.declarations import DEVICE_MARKS, KERNEL_MARKS, Declaration, Kind
from cudalink.skipping.outline import Outline

# Libraries mark device code with macros, which stay unexpanded here. Their names are like this.
_LIBRARYS_MARK = rb"_*[A-Z\d_]*(?:DEVICE|GLOBAL|KERNEL|HOSTDEV|_API|_HD)[A-Z\d_]*"
_MISSPELT_MARK = rb"__(?!(?:host|forceinline|noinline|inline|restrict|attribute|align|extension|typeof)__)[a-z_]+__"


class Space(enum.IntEnum):
    """A declaration that is on the device BY_DEFAULT has no mark, and is there because of an option."""

    HOST = 0
    BY_DEFAULT = 1
    DEVICE = 2
    KERNEL = 3


class _Signature(NamedTuple):
    """Enough to tell overloads apart. `parameters` has the first word of each parameter."""

    owner: bytes
    name: bytes
    parameters: tuple[bytes, ...]


def spaces_of(outline: Outline, *, device_is_default: bool) -> dict[Declaration, Space]:
    """Return the space of every declaration."""
    spaces = {declaration: _marked_space(outline, declaration) for declaration in outline.everything}
    _inherit(outline, spaces)
    if device_is_default:
        for declaration in filter(_takes_the_default, outline.everything):
            spaces[declaration] = max(spaces[declaration], Space.BY_DEFAULT)
    return spaces


def _marked_space(outline: Outline, declaration: Declaration) -> Space:
    # A kernel is never lost, even in what has been taken for the body of something else.
    tokens = outline.tokens[declaration.tokens.start : declaration.tokens.stop] if not declaration.members else ()
    if not KERNEL_MARKS.isdisjoint(tokens):
        return Space.KERNEL
    if declaration.kind is Kind.TYPE and not declaration.declares_objects:
        return Space.HOST
    head = outline.words_in(declaration.head)
    if declaration.members:
        head |= outline.words_in(range(declaration.members[-1].tokens.stop, declaration.tokens.stop))
    if b"__attribute__" in head:
        # The marks stand for __attribute__((global)) and its kin.
        attributes = (index for index in declaration.head if outline.at(index - 2) == outline.at(index - 1) == b"(")
        head |= {b"__%s__" % outline.tokens[index] for index in attributes}
    if not KERNEL_MARKS.isdisjoint(head):
        return Space.KERNEL
    if not DEVICE_MARKS.isdisjoint(head):
        return Space.DEVICE
    specifiers = (word for word in declaration.words[:-1] if word not in outline.own_names)
    marks = (word for word in specifiers if re.fullmatch(_LIBRARYS_MARK, word) or re.fullmatch(_MISSPELT_MARK, word))
    is_marked = any(not outline.is_skipped_macro(word) for word in marks)
    return Space.DEVICE if is_marked and declaration.kind is Kind.FUNCTION else Space.HOST


def _inherit(outline: Outline, spaces: dict[Declaration, Space]) -> None:
    """Give each unmarked definition, redeclaration or specialisation the space of the function that it repeats."""
    of_prototypes: dict[_Signature, Space] = {}
    of_definitions: dict[_Signature, Space] = {}
    # The keys are a class and a name. The class is empty for a template in a namespace.
    specialisable: dict[tuple[bytes, bytes], Space] = {}
    for function in (declaration for declaration in outline.everything if declaration.kind is Kind.FUNCTION):
        signature = _signature_of(outline, function)
        if spaces[function] is not Space.HOST:
            (of_definitions if function.has_body else of_prototypes)[signature] = spaces[function]
            if function.is_template or function.owner:
                specialisable[signature.owner, function.name] = spaces[function]
        elif b"__host__" in function.words:
            continue
        elif function.is_instantiation or function.is_specialisation:
            spaces[function] = specialisable.get((signature.owner, function.name), Space.HOST)
        elif function.owner is None:
            # A second definition can only be an overload whose signature looks the same here.
            defined = Space.HOST if function.has_body else of_definitions.get(signature, Space.HOST)
            spaces[function] = of_prototypes.get(signature, defined)


def _signature_of(outline: Outline, function: Declaration) -> _Signature:
    parameters = ([outline.tokens[index] for index in item] for item in outline.items_in(function.parameters))
    first_words = (next((word for word in words if word not in (b"const", b"void")), b"") for words in parameters)
    owner = function.qualifier if function.qualifier in outline.types else b""
    if function.owner is not None and b"friend" not in function.words:
        owner = function.owner.name
    return _Signature(owner, function.name, tuple(first_words))


def _takes_the_default(declaration: Declaration) -> bool:
    if declaration.kind is Kind.FUNCTION:
        return b"__host__" not in declaration.words
    return declaration.kind is Kind.VARIABLE and declaration.owner is None and not declaration.is_constant
