"""Refusing to launch a kernel while a variable that only skipped host code fills still holds zeros."""

from collections.abc import Collection, Sequence

from cudalink.formats import names
from cudalink.formats.source import Unfilled
from cudalink.formats.variables import Variable
from cudalink.kernel import contexts
from cudalink.kernel.errors import WrongCall
from cudalink.kernel.modules import Module


def used_by(kernel: str, module: Module, unfilled: Sequence[Unfilled]) -> list[Variable]:
    """Return the module's variables that must be written before the kernel with this symbol is launched."""
    symbols: set[str] = set()
    for variable, kernels in unfilled:
        if kernels is None or any(kernel in _symbols_of(name, module.entry_points) for name in kernels):
            symbols.update(_symbols_of(variable, module.variables))
    return [module.variables[symbol] for symbol in sorted(symbols)]


def _symbols_of(name: str, symbols: Collection[str]) -> list[str]:
    """Return the symbols of a qualified name. A template has several, and ``extern "C"`` drops the namespaces."""
    exact = [symbol for symbol in symbols if names.plain_name(symbol) == name]
    return exact or [symbol for symbol in symbols if symbol == name.rpartition("::")[2]]


def refuse_if_never_written(module: Module, variables: Sequence[Variable]) -> None:
    """Raise `WrongCall` if one of the variables has not been written in any context. This needs no driver."""
    if unwritten := [variable for variable in variables if not module.writers_of(variable)]:
        raise _refusal(module, unwritten, "")


def refuse_if_not_written_here(module: Module, variables: Sequence[Variable], device: int) -> None:
    """Raise `WrongCall` if this thread's context does not see a written value for one of the variables."""
    context = contexts.current_id()
    if unwritten := [variable for variable in variables if not module.is_written(variable, context)]:
        raise _refusal(module, unwritten, f" in this context of GPU {device}")


def _refusal(module: Module, unwritten: Sequence[Variable], where: str) -> WrongCall:
    shown = [_name_for_write(module, variable) for variable in unwritten]
    calls = " and ".join(f'kernel.write("{name}", value)' for name in shown)
    return WrongCall(
        f"The kernel may read {', '.join(shown)}, which only the skipped host code fills, and which nothing has "
        f"written{where}. Call {calls} first. To keep the zeros, or a value that was set in another way, call "
        f'kernel.write("{shown[0]}", kernel.read("{shown[0]}"))'
    )


def _name_for_write(module: Module, variable: Variable) -> str:
    """Return the variable's C++ name, or its symbol if that name would not find it."""
    name = names.plain_name(variable.symbol)
    if names.symbols_named(name, module.variables, {}) == [variable.symbol]:
        return name
    return variable.symbol
