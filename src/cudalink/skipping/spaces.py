"""Where each declaration runs."""

import enum
import itertools
import re
from typing import NamedTuple

from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.macros import DEVICE_MARKS, KERNEL_MARKS
from cudalink.skipping.outline import Outline

# Libraries mark device code with macros whose definitions are not read here, and whose names are like this.
_LIBRARYS_MARK = rb"_*[A-Z\d_]*(?:DEVICE|GLOBAL|KERNEL|HOSTDEV|_API|_HD)[A-Z\d_]*"
_MISSPELT_MARK = rb"__(?!(?:host|forceinline|noinline|inline|restrict|attribute|align|extension|typeof)__)[a-z_]+__"


class Space(enum.IntEnum):
    """What is on the device BY_DEFAULT has no mark, and is there because the user has set that option."""

    HOST = 0
    BY_DEFAULT = 1
    DEVICE = 2
    KERNEL = 3


class _Signature(NamedTuple):
    """Enough to tell overloads apart. `parameters` has the first word of each."""

    owner: bytes
    name: bytes
    parameters: tuple[bytes, ...]


def spaces_of(outline: Outline, *, device_is_default: bool) -> dict[Declaration, Space]:
    kernel_marks = set(outline.unit.macros.leading_to(KERNEL_MARKS))
    device_marks = set(outline.unit.macros.leading_to(DEVICE_MARKS))
    spaces = {one: _marked_space(outline, one, kernel_marks, device_marks) for one in outline.everything}
    _inherit(outline, spaces)
    if device_is_default:
        for declaration in filter(_takes_the_default, outline.everything):
            spaces[declaration] = max(spaces[declaration], Space.BY_DEFAULT)
    return spaces


def _marked_space(outline: Outline, one: Declaration, kernel_marks: set[bytes], device_marks: set[bytes]) -> Space:
    # A kernel is never lost, even in what has been taken for the body of something else.
    if not one.members and not KERNEL_MARKS.isdisjoint(outline.words_in(one.tokens)):
        return Space.KERNEL
    head = outline.words_in(one.head)
    if one.members:
        head |= outline.words_in(range(one.members[-1].tokens.stop, one.tokens.stop))
    if b"__attribute__" in head:
        # The marks stand for __attribute__((global)) and its kin.
        attributes = (index for index in one.head if outline.at(index - 2) == outline.at(index - 1) == b"(")
        head |= {b"__%s__" % outline.tokens[index] for index in attributes}
    if not kernel_marks.isdisjoint(head):
        return Space.KERNEL
    if not device_marks.isdisjoint(head):
        return Space.DEVICE
    specifiers = (word for word in one.words[:-1] if word not in outline.own_names)
    is_marked = any(re.fullmatch(_LIBRARYS_MARK, word) or re.fullmatch(_MISSPELT_MARK, word) for word in specifiers)
    return Space.DEVICE if is_marked and one.kind is Kind.FUNCTION else Space.HOST


def _inherit(outline: Outline, spaces: dict[Declaration, Space]) -> None:
    """A function's mark need not be repeated where it is defined or specialised."""
    of_prototypes: dict[_Signature, Space] = {}
    of_templates: dict[bytes, Space] = {}
    for function in (one for one in outline.everything if one.kind is Kind.FUNCTION):
        if spaces[function] is not Space.HOST:
            if not function.has_body:
                of_prototypes[_signature_of(outline, function)] = spaces[function]
            if function.is_template:
                of_templates[function.name] = spaces[function]
        elif function.owner is None and b"__host__" not in function.words:
            if function.is_instantiation or function.is_specialisation:
                spaces[function] = of_templates.get(function.name, Space.HOST)
            else:
                spaces[function] = of_prototypes.get(_signature_of(outline, function), Space.HOST)


def _signature_of(outline: Outline, function: Declaration) -> _Signature:
    tokens = (outline.tokens[index] for index in function.parameters)
    pairs = itertools.pairwise(token for token in tokens if token not in (b"const", b"void"))
    owner = function.owner.name if function.owner else function.qualifier
    return _Signature(owner, function.name, tuple(after for before, after in pairs if before in (b"(", b",")))


def _takes_the_default(declaration: Declaration) -> bool:
    if declaration.kind is Kind.FUNCTION:
        return b"__host__" not in declaration.words
    return declaration.kind is Kind.VARIABLE and declaration.owner is None
