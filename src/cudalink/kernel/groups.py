"""Detecting Kernels that are meant to share a variable, but would each get a copy in a module of their own."""

from __future__ import annotations

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from cudalink.arch import Arch
from cudalink.errors import InputError, warn
from cudalink.formats import names
from cudalink.formats.variables import Variable, stable_name
from cudalink.kernel.loading import Module
from cudalink.kernel.variables import SharedVariables, listed

if TYPE_CHECKING:
    from cudalink.formats.variable_uses import VariableUses

# Libraries and the compiler add hundreds of constants to a cubin. A user's variable may have such a name too, so
# these variables count only if the PTX shows a store to them.
_LIBRARY_PREFIXES = ("cuda::", "cub::", "thrust::", "cute::", "cutlass::", "std::", "cooperative_groups::", "__")
# These are the tables of the maths functions and the texts of asserts, which are never worth a compile to PTX.
_COMPILER_PREFIXES = ("__cudart", "__unnamed", "__const")


class KernelGroup:
    """The Kernels that were compiled from the same source and headers, and so are meant to share their variables."""

    def __init__(self) -> None:
        self.variables = SharedVariables()
        self._members: dict[Arch | None, dict[tuple[Module, str], GroupMember]] = defaultdict(dict)
        self._lock = threading.Lock()

    def add(self, member: GroupMember, gpu: Arch | None = None) -> None:
        """Add a kernel, or raise if it would get its own copy of a variable that it has to share.

        `gpu` is None for a kernel's first build. A build for another kind of GPU is compared only with that kind's.
        """
        with self._lock:
            members = self._members[gpu]
            if (member.module, member.symbol) not in members:
                _check_separate_copies(member, members.values())
                members[member.module, member.symbol] = member


class GroupMember:
    """A kernel in a module, and the variables in global memory that it uses.

    `compile_ptx` returns the kernel's PTX, or None if there is no way to get it. That may cost a compile.
    """

    def __init__(self, name: str, module: Module, symbol: str, compile_ptx: Callable[[], bytes | None]) -> None:
        self.name = name
        self.module = module
        self.symbol = symbol
        self._compile_ptx = compile_ptx

    def is_built_with(self, other: GroupMember) -> bool:
        """Return whether this kernel's module also contains the other kernel."""
        return stable_name(other.symbol) in self.module.kernels_by_stable_name

    @functools.cached_property
    def candidates(self) -> dict[str, Variable]:
        """Return the variables in global memory that the kernel's machine code may refer to, by stable name.

        Machine code does not show which variables are const, so only the plainest constants are left out.
        """
        reached = self.module.reached_from(self.symbol) - {self.symbol}
        # A kernel often refers to nothing, and its cubin can have hundreds of variables to read.
        variables = [self.module.variables[symbol] for symbol in reached if symbol in self.module.variables]
        return {
            stable_name(variable.symbol): variable
            for variable in variables
            if not variable.is_constant and not _is_library_constant(variable)
        }

    @functools.cached_property
    def uses(self) -> VariableUses:
        """Return which variables the kernel uses and which it may write.

        That is read from PTX. If there is no PTX, every variable that starts as zeros is assumed to be written.
        """
        from cudalink.formats.variable_uses import VariableUses, read_uses

        ptx = self._compile_ptx()
        if uses := ptx and read_uses(ptx, stable_name(self.symbol)):
            return uses
        zeroed = frozenset(name for name, variable in self.candidates.items() if _awaits_a_value(variable))
        return VariableUses(frozenset(self.candidates), written=zeroed, read_only=frozenset())


def _check_separate_copies(new: GroupMember, earlier: Collection[GroupMember]) -> None:
    """Raise if the new kernel and a different kernel in another module would each have their own copy of a variable.

    Two instances of one template get only a warning, because a program often runs just one of its instances.
    """
    warning = None
    for other in earlier:
        if other.module is new.module or not (candidates := new.candidates.keys() & other.candidates.keys()):
            continue
        in_both = {name: new.candidates[name] for name in candidates & new.uses.used & other.uses.used}
        changing = in_both.keys() & (new.uses.written | other.uses.written)
        if names.plain_name(new.symbol) == names.plain_name(other.symbol):
            if changing and warning is None:
                warning = _about_copies(new, other, [in_both[name] for name in changing])
            continue
        # A variable with no initial value is presumably written somewhere, unless it is const or an empty struct.
        changing |= {name for name, variable in in_both.items() if _awaits_a_value(variable) and variable.size > 1} - (
            new.uses.read_only | other.uses.read_only
        )
        if changing:
            raise InputError(_about_copies(new, other, [in_both[name] for name in changing]))
    if warning:
        warn(warning)


def _about_copies(new: GroupMember, other: GroupMember, variables: Collection[Variable]) -> str:
    """Return the message about separate copies, with the ways to get one copy."""
    reorder = ""
    # Every compile contains the plain kernels, so they can join the compile of a template that was made first.
    if new.is_built_with(other) and not other.is_built_with(new):
        reorder = f"make the Kernel for {new.name} first if it is the only instance, or "
    return (
        f"{other.name} and {new.name} are built apart, so each gets its own copy of {listed(variables)}, and neither "
        f"sees what the other stores there. To share one copy, {reorder}instantiate the templates explicitly in the "
        "source. If separate copies are right, make a Program for each."
    )


def _is_library_constant(variable: Variable) -> bool:
    """Detect a table of the compiler, or an empty object of a library such as a tag."""
    name = _outer_name(variable.symbol)
    return name.startswith(_COMPILER_PREFIXES) or (variable.size == 1 and name.startswith(_LIBRARY_PREFIXES))


def _awaits_a_value(variable: Variable) -> bool:
    """Detect a variable of the user's that starts as zeros, and so is presumably written somewhere."""
    return variable.starts_as_zeros and not _outer_name(variable.symbol).startswith(_LIBRARY_PREFIXES)


def _outer_name(symbol: str) -> str:
    """Return a variable's C++ name, or for a static in a function, the name of that function."""
    return names.plain_name(symbol.replace("_ZZ", "_Z", 1))
