"""What is known of one declaration."""

import enum
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from cudalink.formats.text import decode_log

KERNEL_MARKS = frozenset((b"__global__", b"__tile_global__"))
DEVICE_MARKS = KERNEL_MARKS | {b"__device__", b"__constant__", b"__managed__", b"__shared__", b"__tile__"}
_TOKENS_OF_AN_EMPTY_BODY = 2


class Kind(enum.Enum):
    """What a declaration declares. An ALIAS names something else, and USING makes a whole namespace visible."""

    FUNCTION = enum.auto()
    VARIABLE = enum.auto()
    TYPE = enum.auto()
    ALIAS = enum.auto()
    USING = enum.auto()
    ASSERTION = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(eq=False)
class Declaration:
    """Describes a C++ declaration: what it declares, and where its parts are in the list of preprocessed tokens.

    Each range holds indices into that list. `tokens` covers the whole declaration, and `head` covers what comes before
    a body or an initialiser.
    `words` are the tokens of the head that are in no bracket and come before any parameters. Every operator is called
    "operator". `qualifier` is the name before the ``::`` in a qualified name, `arguments` are the template arguments
    after the name, `declaring` is the part that would declare a function or a class without defining it,
    and `scope` is the namespace.
    """

    kind: Kind
    tokens: range
    head: range
    names: list[bytes] = field(default_factory=list)
    words: list[bytes] = field(default_factory=list)
    parameters: range = range(0)
    has_body: bool = False
    is_template: bool = False
    is_specialisation: bool = False
    is_instantiation: bool = False
    is_deduction_guide: bool = False
    declares_objects: bool = False
    arguments: range = range(0)
    declaring: range = range(0)
    qualifier: bytes = b""
    scope: tuple[bytes, ...] = ()
    owner: "Declaration | None" = None
    members: "list[Declaration]" = field(default_factory=list)

    @property
    def name(self) -> bytes:
        return self.names[0] if self.names else b""

    @property
    def qualified_name(self) -> str:
        return decode_log(b"::".join([*self.scope, self.name]))

    @property
    def has_empty_body(self) -> bool:
        return self.has_body and len(self.tokens) - len(self.head) == _TOKENS_OF_AN_EMPTY_BODY

    @property
    def is_constructor(self) -> bool:
        return self.kind is Kind.FUNCTION and self.owner is not None and self.name == self.owner.name

    @property
    def is_instance(self) -> bool:
        return self.is_instantiation or (self.is_specialisation and self.has_body)

    @property
    def is_constant(self) -> bool:
        """Return whether this is a constexpr function or a const variable. ``const char *name`` is no constant."""
        if b"constexpr" in self.words or b"consteval" in self.words:
            return True
        after_pointers = itertools.takewhile(lambda word: word != b"*", reversed(self.words))
        return self.kind is Kind.VARIABLE and b"const" in after_pointers

    @property
    def is_field(self) -> bool:
        """Return whether this declares a non-static data member, as an anonymous union also does."""
        if self.owner is None or not {b"static", b"friend", b"typedef"}.isdisjoint(self.words):
            return False
        return self.kind is Kind.VARIABLE or self.declares_objects

    @property
    def needs_an_object(self) -> bool:
        return self.is_field or (self.kind is Kind.FUNCTION and b"static" not in self.words)

    def with_members(self) -> "Iterator[Declaration]":
        yield self
        for member in self.members:
            yield from member.with_members()
