"""Seeded C++ structs, with values for their members.

    struct = generate(seed)
    source = f"{struct.source}\\n__global__ void k({struct.name} s) {{ use(s.{struct.leaves[0].path}); }}"
    kernel(struct.values(random.Random(1), pointer=make_array), grid=1, block=1)

The sources need no header, and those of different seeds can stand in one file.
"""

import random
from typing import NamedTuple

NUMBERS = {
    "bool": "bool", "signed char": "int8", "unsigned char": "uint8", "short": "int16", "unsigned short": "uint16",
    "int": "int32", "unsigned": "uint32", "long long": "int64", "unsigned long long": "uint64", "float": "float32",
    "double": "float64",
}  # fmt: skip
INTEGERS = {spelling: element for spelling, element in NUMBERS.items() if "int" in element}
POINTEES = {"float": "float32", "double": "float64", "int": "int32", "long long": "int64", "void": None}


class Leaf(NamedTuple):
    """A number or a pointer inside a struct.

    `keys` lead to it in the values, as in ("inner", "items", 2). `spelling` is its C++ type. `element` is NumPy's name
    for the number, or for what the pointer points to, which is None for void. A bit-field has `bits`.
    """

    keys: tuple
    spelling: str
    element: str | None
    is_pointer: bool = False
    is_const: bool = False
    bits: int | None = None

    @property
    def path(self):
        """Return the C++ that follows the dot after a struct, as in "inner.items[2]"."""
        return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.keys).removeprefix(".")

    def value_in(self, values):
        for key in self.keys:
            values = values[key]
        return values


class Generated(NamedTuple):
    """`shape` is like the values, with a Leaf in the place of each. Of a union, it has one member."""

    name: str
    source: str
    shape: dict
    leaves: list

    def values(self, draw, pointer=lambda leaf: None):
        """Return a dict of random values that the members hold exactly. `pointer` gives the value for a pointer."""
        return _map_leaves(
            self.shape, lambda leaf, keys: pointer(leaf) if leaf.is_pointer else random_number(draw, leaf)
        )


def random_number(draw, leaf):
    if leaf.element == "bool":
        return draw.random() < 0.5
    if leaf.element.startswith("float"):
        return draw.randrange(-4000, 4000) / 8
    bits = leaf.bits or _bits_of(leaf.element)
    lowest = 0 if leaf.element.startswith("u") else -(1 << bits - 1)
    highest = lowest + (1 << bits) - 1
    return draw.choice([lowest, highest, draw.randint(lowest, highest), draw.randint(lowest, highest)])


def generate(seed, *, packing=True, anonymous_structs=True):
    """Return the struct for a seed. Without `packing`, every member is aligned. NVRTC 12.4 lacks anonymous structs."""
    writer = _Writer(seed, packing, anonymous_structs)
    name, shape = writer.struct(depth=0)
    shape = _map_leaves(shape, lambda leaf, keys: leaf._replace(keys=keys))
    leaves = []
    _map_leaves(shape, lambda leaf, keys: leaves.append(leaf))
    return Generated(name, "\n".join(writer.declarations) + "\n", shape, leaves)


def _bits_of(element):
    return int(element.lstrip("uint"))


def _map_leaves(shape, change, keys=()):
    if isinstance(shape, dict):
        return {name: _map_leaves(inner, change, (*keys, name)) for name, inner in shape.items()}
    if isinstance(shape, list):
        return [_map_leaves(inner, change, (*keys, index)) for index, inner in enumerate(shape)]
    return change(shape, keys)


class _Writer:
    """Each method that makes a type returns its spelling and its shape. No two members have the same name."""

    def __init__(self, seed, packing, anonymous_structs):
        self.draw = random.Random(seed)
        self.seed = seed
        self.packing = packing
        self.anonymous_structs = anonymous_structs
        self.count = 0
        self.declarations = []

    def chance(self, probability):
        return self.draw.random() < probability

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.seed}_{self.count}"

    def struct(self, depth):
        name = self.name("S")
        bases, shape = [], {}
        for _ in range(self.draw.choice([0, 0, 1, 2]) if depth < 2 else 0):
            base, inherited = self.empty_struct() if self.chance(0.3) else self.struct(depth + 1)
            bases.append(base)
            shape |= inherited
        body = self.members(shape, self.draw.randint(1, 4 if depth else 7), depth)
        if self.chance(0.2):
            body += f" static const int {self.name('shared')} = 3; __device__ void {self.name('method')}() {{}}"
        is_packed = self.packing and self.chance(0.15)
        alignment = "alignas(32) " if not is_packed and self.chance(0.1) else ""
        text = f"struct {alignment}{name}{' : ' * bool(bases)}{', '.join(bases)} {{ {body} }};"
        if self.chance(0.2):
            text, name = f"template <class, int> {text}", f"{name}<float, 2>"
        elif self.chance(0.2):
            space = self.name("space")
            text, name = f"namespace {space} {{ {text} }}", f"{space}::{name}"
        if is_packed:
            text = f"#pragma pack(push, {self.draw.choice([1, 2, 4])})\n{text}\n#pragma pack(pop)"
        self.declarations.append(text)
        return name, shape

    def empty_struct(self):
        name = self.name("Empty")
        self.declarations.append(f"struct {name} {{}};")
        return name, {}

    def members(self, shape, count, depth):
        """Return the declarations of some members, and add the members to `shape`."""
        kinds = [self.member] * 7 + [self.bit_fields] * 2 + [self.anonymous] * (depth < 2)
        return " ".join(self.draw.choice(kinds)(shape, depth) for _ in range(count))

    def member(self, shape, depth):
        kinds = [self.number] * 5 + [self.pointer] * 3 + [self.enumeration] + [self.struct, self.union] * (depth < 2)
        spelling, inner = self.draw.choice(kinds)(depth + 1)
        name = self.name("m")
        bounds = ""
        for _ in range(self.draw.choice([0, 0, 0, 0, 0, 1, 1, 2]) if isinstance(inner, Leaf) else self.chance(0.2)):
            length = self.draw.randint(1, 3)
            inner, bounds = [inner] * length, f"[{length}]{bounds}"
        shape[name] = inner
        return f"{spelling} {name}{bounds};"

    def bit_fields(self, shape, depth):
        fields = []
        for _ in range(self.draw.randint(1, 3)):
            spelling, element = self.draw.choice([*INTEGERS.items(), ("bool", "bool")])
            bits = 1 if element == "bool" else self.draw.randint(2, _bits_of(element))
            name = self.name("b")
            shape[name] = Leaf((), spelling, element, bits=bits)
            fields.append(f"{spelling} {name} : {bits};")
            if self.chance(0.15):
                fields.append(f"int : {self.draw.choice([0, 3])};")
        return " ".join(fields)

    def anonymous(self, shape, depth):
        if self.chance(0.5) and self.anonymous_structs:
            return f"struct {{ {self.members(shape, 2, depth=2)} }};"
        return f"union {{ {self.alternatives(shape)} }};"

    def union(self, depth):
        name, shape = self.name("U"), {}
        self.declarations.append(f"union {name} {{ {self.alternatives(shape)} }};")
        return name, shape

    def alternatives(self, shape):
        """Return the members of a union, and add one of them to `shape`."""
        every = {}
        body = " ".join(self.member(every, depth=2) for _ in range(self.draw.randint(1, 3)))
        chosen = self.draw.choice(list(every))
        shape[chosen] = every[chosen]
        return body

    def number(self, depth):
        spelling, element = self.draw.choice(list(NUMBERS.items()))
        return self.maybe_alias(spelling), Leaf((), spelling, element)

    def pointer(self, depth):
        pointee, element = self.draw.choice(list(POINTEES.items()))
        is_const = self.chance(0.4)
        spelling = f"{'const ' * is_const}{pointee} *"
        declared = self.maybe_alias(spelling) + " __restrict__" * self.chance(0.3)
        return declared, Leaf((), spelling, element, is_pointer=True, is_const=is_const)

    def enumeration(self, depth):
        name = self.name("E")
        underlying, element = self.draw.choice(list(INTEGERS.items()))
        self.declarations.append(f"enum {'class ' * self.chance(0.5)}{name} : {underlying} {{ {self.name('V')} = 1 }};")
        return name, Leaf((), name, element)

    def maybe_alias(self, spelling):
        if not self.chance(0.2):
            return spelling
        alias = self.name("T")
        self.declarations.append(f"typedef {spelling} {alias};")
        return alias
