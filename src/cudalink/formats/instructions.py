"""Detecting a few instructions in machine code.

NVIDIA does not publish the encoding. What is used here holds from sm_70 to sm_121, and the tests compare it with
nvdisasm's listing. An instruction is a little-endian number of 16 bytes, whose lowest 12 bits are its opcode.
"""

from collections.abc import Iterator

from cudalink.arch import Arch

_SIZE = 16
_KNOWN_ARCHS = range(70, 130)
_MEMBAR = 0x992
_RELEASE_TO_GPU = 0xA
_ATOM = (0x38A, 0x98A, 0x3A8, 0x9A8)
_UCGABAR_ARV = 0x9C7
_STS = (0x388, 0x988)
# Bits 9 to 11 of an opcode give the form of its operands.
_FORMS_WITH_A_NUMBER = (2, 4)
_FORMS_WITH_A_CONSTANT = (3, 5)
_LDCU, _SIXTEEN_BYTES = 0x7AC, 6
# Where constant bank 0 holds the register that PTX calls %envreg2, from each architecture on.
_OFFSETS_OF_ENVREG_2 = {70: 0x90, 90: 0x48, 100: 0x258}


def is_readable(arch: Arch) -> bool:
    """Return whether this module knows the instructions of the architecture."""
    return arch.number in _KNOWN_ARCHS


def stores_to_shared(code: bytes) -> bool:
    """Detect STS. A store through a generic pointer is another instruction."""
    return any(_offsets_of(code, opcode) for opcode in _STS)


def has_releasing_atomic(code: bytes) -> bool:
    """Detect an atomic operation after MEMBAR.ALL.GPU.

    __threadfence is another fence. A cluster's barrier has this fence too, before an instruction of its own.
    """
    for at in _offsets_of(code, _MEMBAR):
        if _bits(_instruction_at(code, at), 76, 4) != _RELEASE_TO_GPU:
            continue
        following = (_opcode(instruction) for instruction in _all(code, at))
        if next((opcode for opcode in following if opcode in (*_ATOM, _UCGABAR_ARV)), None) in _ATOM:
            return True
    return False


def numbers_in(code: bytes) -> set[int]:
    """Return the immediate operands of 32 bits."""
    return {_bits(instruction, 32, 32) for instruction in _all(code) if _form(instruction) in _FORMS_WITH_A_NUMBER}


def reads_grid_workspace(code: bytes, arch: Arch) -> bool:
    """Detect a read of %envreg2, where a cooperative launch puts half of the address of the grid's barrier."""
    offset = _OFFSETS_OF_ENVREG_2[max(first for first in _OFFSETS_OF_ENVREG_2 if first <= arch.number)]
    return (0, offset) in constants_read(code)


def constants_read(code: bytes) -> Iterator[tuple[int, int]]:
    """Yield the bank and the offset of each constant operand. A load of 16 bytes counts as two loads of 8."""
    for instruction in _all(code):
        if _form(instruction) not in _FORMS_WITH_A_CONSTANT:
            continue
        bank = _bits(instruction, 54, 5)
        if _opcode(instruction) != _LDCU:
            yield bank, _bits(instruction, 38, 16)
            continue
        offset = _bits(instruction, 37, 17)
        yield bank, offset
        if _bits(instruction, 73, 3) == _SIXTEEN_BYTES:
            yield bank, offset + 8


def _opcode(instruction: int) -> int:
    return _bits(instruction, 0, 12)


def _form(instruction: int) -> int:
    return _bits(instruction, 9, 3)


def _bits(instruction: int, first: int, count: int) -> int:
    return instruction >> first & (1 << count) - 1


def _instruction_at(code: bytes, offset: int) -> int:
    return int.from_bytes(code[offset : offset + _SIZE], "little")


def _all(code: bytes, start: int = 0) -> Iterator[int]:
    return (_instruction_at(code, at) for at in range(start, len(code), _SIZE))


def _offsets_of(code: bytes, opcode: int) -> list[int]:
    """Return where the instructions with this opcode are. Searching their first bytes is quicker than decoding them."""
    first_bytes = code[::_SIZE]
    offsets = []
    index = -1
    while (index := first_bytes.find(opcode & 0xFF, index + 1)) >= 0:
        if _opcode(_instruction_at(code, index * _SIZE)) == opcode:
            offsets.append(index * _SIZE)
    return offsets
