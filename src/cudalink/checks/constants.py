"""Detecting constants that an incremental link has pinned in place, and that a later link has moved.

An incremental link (seen in nvJitLink 13.2 to 13.5) writes the offset of each constant into the machine code, and drops
the relocation that would let a later link change that offset. The later link moves the constants all the same, and
reports success. The code then reads another constant. Two banks of constant memory suffer from that:

- Bank 3 has the __constant__ variables of the whole program.
- Bank 2 has the literals and the switch tables that the assembler made. A relocatable cubin has a section for each
  function, and a finished cubin has a section for each kernel, which also holds those of the functions that it calls.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

from cudalink.arch import Arch
from cudalink.errors import LinkError, warn
from cudalink.formats.call_graph import functions_of_kernels
from cudalink.formats.constant_banks import ConstantBanks, is_from_an_incremental_link
from cudalink.formats.cubin import Cubin
from cudalink.formats.source import Part


def check_constants(output: Cubin, parts: Sequence[Part], arch: Arch, *, lto: bool) -> None:
    """Refuse a link that has moved an input's pinned constants, and warn about a result that has such constants."""
    is_first = True
    for part in parts:
        image = part.unit.pick(arch, lto=lto)
        cubin = image.unpacked() if image else None
        if not isinstance(cubin, Cubin):
            is_first = False
            continue
        if is_from_an_incremental_link(cubin) and (moved := next(_moved_constants(cubin, output, is_first), None)):
            raise LinkError(
                f"{part.label} is the result of an incremental link, which fixed the address of {moved}. This link "
                "puts other constants at that address, so the code would read wrong values. Give this link the "
                "inputs of the incremental link instead of its result."
            )
        is_first = is_first and not cubin.has_constants()
    if is_from_an_incremental_link(output):
        banks = ConstantBanks(output)
        if banks.pinned_variables() or banks.pinned_literals():
            warn(
                "This incremental link has fixed the addresses of its constants, and a later link with other constants "
                "may move them. cudalink then refuses that link, but other linkers give wrong code. "
                "Prefer one link of all the inputs."
            )


def _moved_constants(cubin: Cubin, output: Cubin, is_first: bool) -> Iterator[str]:
    """Describe each pinned constant of an input that the output does not have at the same offset.

    `is_first` says that no earlier input can have constants.
    """
    before, after = ConstantBanks(cubin), ConstantBanks(output)
    kept = after.variables()
    copies = Counter(variable.name for variable in kept)
    for variable in sorted(before.pinned_variables()):
        # Static variables can share a name. Only the first input is sure to have its own at the start of the bank.
        is_ambiguous = copies[variable.name] > 1 and not is_first
        if is_ambiguous or (copies[variable.name] and variable not in kept):
            yield f"the __constant__ variable '{variable.name}'"
    pinned = before.pinned_literals()
    if not pinned or after.cubin.relocatable:
        return
    for kernel, functions in functions_of_kernels(output).items():
        bank = after.literals_of(kernel)
        for function in sorted(functions & pinned):
            if not bank.startswith(before.literals_of(function)):
                yield f"the literals and switch tables of '{function}'"
