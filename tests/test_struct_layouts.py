"""The C++ types that a Kernel learns of its parameters: structs, pointers to structs and views."""

import io
import os
import random
import struct

import generated_structs
import pytest
from elftools.elf.elffile import ELFFile
from support import NVRTC, build, program

from cudalink import Kernel
from cudalink.formats.cpp_types import FixedArray, Numeric, Pointer, size_of

pytestmark = pytest.mark.filterwarnings("error")


def types_of(kernel):
    return [parameter.type for parameter in kernel._builds.first.description.parameters]


def described(source, name="k", **options):
    return types_of(Kernel(program(source, **options), name))


def variables_of(source, **options):
    """Return the bytes with which each __device__ variable starts. The compiler lays those out without DWARF."""
    cubin = ELFFile(io.BytesIO(build(source, **options).code))
    found = {}
    for symbol in cubin.get_section_by_name(".symtab").iter_symbols():
        if symbol.name.startswith("oracle"):
            section = cubin.get_section(symbol["st_shndx"])
            data = bytes(section["sh_size"]) if section["sh_type"] != "SHT_PROGBITS" else section.data()
            found[symbol.name] = data[symbol["st_value"] :][: symbol["st_size"]]
    return found


def locate(kind, keys, offset=0):
    """Return the member that the keys lead to, its type and its offset."""
    member = None
    for key in keys:
        if isinstance(kind, FixedArray):
            assert key < kind.length
            kind = kind.element
            offset += key * kind.size
        else:
            member, start = dict(visible(kind))[key]
            kind, offset = member.type, offset + start
    return member, kind, offset


def visible(kind, offset=0):
    for member in kind.members:
        if member.name:
            yield member.name, (member, offset + member.offset)
        else:
            yield from visible(member.type, offset + member.offset)


def value_at(data, member, kind, offset):
    if kind.element.startswith("float"):
        return struct.unpack_from("<f" if kind.size == 4 else "<d", data, offset)[0]
    bits = member.bits or 8 * kind.size
    value = int.from_bytes(data, "little") >> 8 * offset + member.first_bit & (1 << bits) - 1
    return value - (1 << bits) if kind.element.startswith("int") and value >> bits - 1 else value


def literal(leaf, value):
    return f"({leaf.spelling}){value if isinstance(value, float) else f'{value % 2**64}ull'}"


@pytest.mark.parametrize("seed", range(int(os.environ.get("LAYOUT_SEEDS", "8"))))
def test_generated_structs_have_the_layout_of_initialised_variables(seed):
    # From sm_100, NVRTC has another code generator, which describes bit-fields differently.
    arch = 100 if seed % 2 and NVRTC >= (12, 8) else 80
    structs = [generated_structs.generate(5 * seed + n, anonymous_structs=NVRTC >= (12, 9)) for n in range(5)]
    values = [one.values(random.Random(seed)) for one in structs]
    source = "".join(one.source for one in structs)
    oracles = ""
    for number, one in enumerate(structs):
        numbers = [leaf for leaf in one.leaves if not leaf.is_pointer]
        assignments = "".join(f"s.{leaf.path} = {literal(leaf, leaf.value_in(values[number]))};" for leaf in numbers)
        offsets = "".join(f", __INTADDR__(&(({one.name} *)0)->{leaf.path})" for leaf in one.leaves if leaf.is_pointer)
        oracles += f"""
            constexpr __device__ {one.name} make{number}() {{ {one.name} s{{}}; {assignments} return s; }}
            __device__ {one.name} oracle{number} = make{number}();
            __device__ long long oracle_facts{number}[] = {{sizeof({one.name}), alignof({one.name}) {offsets}}};
        """
    variables = variables_of(source + oracles, std="c++20", arch=arch)
    kinds = described(f"{source} __global__ void k({', '.join(one.name for one in structs)}) {{}}", arch=arch)

    for number, (one, kind) in enumerate(zip(structs, kinds, strict=True)):
        size, alignment, *pointer_offsets = memoryview(variables[f"oracle_facts{number}"]).cast("Q")
        if kind.members is None:
            # NVRTC passes some packed structs in more bytes than their size, and CUDA 12 misplaces some members.
            assert kind.size != size or NVRTC < (13, 0)
            continue
        assert kind.alignment == alignment
        for leaf in one.leaves:
            member, found, offset = locate(kind, leaf.keys)
            if leaf.is_pointer:
                pointee = leaf.element and Numeric("scalar", leaf.element, 1, size_of(leaf.element))
                assert (found, offset) == (Pointer(pointee, leaf.is_const), pointer_offsets.pop(0)), leaf
            else:
                assert (found.element, member.bits or 8 * found.size) == (leaf.element, leaf.bits or 8 * found.size)
                assert value_at(variables[f"oracle{number}"], member, found, offset) == leaf.value_in(values[number])
