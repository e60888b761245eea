"""Write and read variables, and keep the copies of a variable consistent.

The source has each variable once. The GPU has a copy of it for each module in each context, except that all contexts
share a module's ``__managed__`` variables. `SharedVariables` hides those copies: a write sets all the copies on one
device, and the value is kept for the copies that are loaded later.

A store by a kernel reaches only that kernel's copy, so `KernelGroup` in compilations.py refuses kernels in different
modules that would need to see each other's stores.
"""

import contextlib
import threading
from collections.abc import Collection, Sequence
from typing import NamedTuple

from cudalink.errors import InputError
from cudalink.formats import names
from cudalink.formats.source import Unfilled
from cudalink.formats.variables import CubinVariable, stable_name
from cudalink.kernel import contexts
from cudalink.kernel.arrays import DeviceArray, is_contiguous, read_array
from cudalink.kernel.converters import host_bytes
from cudalink.kernel.errors import READ_ERRORS, UnusableValue, WrongCall
from cudalink.kernel.loading import Module
from cudalink.toolchain import driver


class _ModuleInContext(NamedTuple):
    """A module that is in use in a context. `context` is the context's handle."""

    module: Module
    context: int
    device: int


class _WrittenVariable(NamedTuple):
    """A variable's stable name, and the device on which it was written. A managed variable has no device."""

    name: str
    device: int | None


class _VariableCopy(NamedTuple):
    """A module's copy of a written variable.

    A copy is identified by its address and not by its context, because a green context (a context that has only some of
    the GPU's multiprocessors) uses the copies of the primary context.
    """

    module: Module
    written: _WrittenVariable
    address: int


class _ContextIdentity(NamedTuple):
    """A context. After it is destroyed, a new context can get the same handle, but never the same ID."""

    handle: int
    id: int

    def is_alive(self) -> bool:
        return contexts.id_of(self.handle) == self.id


class SharedVariables:
    """The values that were written to the variables of one Program or ObjectCode, and the copies that have them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[_WrittenVariable, bytes] = {}
        # These are the symbols of the kernels that were launched, and of the variables that were written or read.
        self._symbols_used: dict[_ModuleInContext, set[str]] = {}
        # Each copy that has been set is listed with the contexts that use it. Once they have all been destroyed, a new
        # copy that has not been set can get the same address.
        self._contexts_using: dict[_VariableCopy, set[_ContextIdentity]] = {}

    def apply_writes(self, module: Module, symbol: str, device: int) -> None:
        """Copy the values of earlier writes to the module's variables in this thread's context, if they lack them.

        Call this before the kernel or the variable with this `symbol` is used in the context.
        """
        here = _ModuleInContext(module, contexts.current_handle(), device)
        with self._lock:
            if symbol not in self._symbols_used.get(here, ()):
                self._refuse_second_managed_copy(here, symbol)
                self._symbols_used.setdefault(here, set()).add(symbol)
            for written in self._values:
                if written.device in (None, device):
                    self._set_if_unset(module, written)

    def write(self, module: Module, variable: CubinVariable, value: bytes, device: int) -> None:
        """Set every copy of the variable on the device. Each copy is set after the work of its context is done."""
        self.apply_writes(module, variable.symbol, device)
        # This fails while a graph is being captured, before anything has changed.
        driver.call("cuCtxSynchronize")
        written = _identify_write(variable, device)
        with self._lock:
            self._values[written] = value
            for copy in [copy for copy in self._contexts_using if copy.written == written]:
                del self._contexts_using[copy]
            for used in [used for used in self._symbols_used if written.device in (None, used.device)]:
                if contexts.id_of(used.context) is None:
                    del self._symbols_used[used]
                    continue
                with contexts.pushed(used.context):
                    # A context on another device may have taken over the handle of a destroyed context.
                    if contexts.current_device() == used.device and (copy_here := self._copy_in(used.module, written)):
                        _copy_after_all_work(copy_here.address, value)
                        self._record_use(copy_here)

    def read(self, module: Module, variable: CubinVariable, device: int) -> bytes:
        """Return the bytes of a variable in this thread's context, once the work there is done.

        If the kernels that use the variable have all run in other modules, the copy in such a module is read.
        """
        name = stable_name(variable.symbol)
        with self._lock:
            launched = [
                (used.module, list(symbols)) for used, symbols in self._symbols_used.items() if used.device == device
            ]
        if any(other is not module for other, _ in launched):
            users = [other for other, symbols in launched if _is_used_by_a_kernel(name, other, symbols)]
            if users and module not in users:
                module, variable = users[0], users[0].variables_by_stable_name[name]
        self.apply_writes(module, variable.symbol, device)
        return _bytes_after_all_work(module.address_of(variable), variable.size)

    def refuse_if_unwritten(self, module: Module, variables: Sequence[CubinVariable], device: int | None) -> None:
        """Raise `WrongCall` if a variable was not written on the device. If `device` is None, any device counts."""
        if not variables:
            return
        with self._lock:
            written = {name for name, where in self._values if device is None or where in (None, device)}
        shown = [_name_for_write(module, found) for found in variables if stable_name(found.symbol) not in written]
        if not shown:
            return
        calls = " and ".join(f'kernel.write("{name}", value)' for name in shown)
        where = "" if device is None else f" on GPU {device}"
        raise WrongCall(
            f"The kernel may read {', '.join(shown)}, which only the skipped host code fills. Nothing has written "
            f"the variable{where}. Call {calls} first. To keep the zeros, or a value that was set in another way, "
            f'call kernel.write("{shown[0]}", kernel.read("{shown[0]}"))'
        )

    def _copy_in(self, module: Module, written: _WrittenVariable) -> _VariableCopy | None:
        """Return the module's copy of a variable in this thread's context, or None if it has no such variable."""
        variable = module.variables_by_stable_name.get(written.name)
        if variable is None or variable.size != len(self._values[written]):
            return None
        return _VariableCopy(module, written, module.address_of(variable))

    def _set_if_unset(self, module: Module, written: _WrittenVariable) -> None:
        """Set the module's copy in this thread's context. A copy that was set before keeps what kernels have stored."""
        copy = self._copy_in(module, written)
        if copy is None:
            return
        is_managed = written.device is None
        users = self._contexts_using.get(copy)
        if not users or not (is_managed or any(context.is_alive() for context in users)):
            _copy_beside_other_work(copy.address, self._values[written])
        self._record_use(copy)

    def _record_use(self, copy: _VariableCopy) -> None:
        """Record that a copy has been set, and that it lasts as long as this thread's context or its owner does."""
        users = {context for context in self._contexts_using.get(copy, ()) if context.is_alive()}
        users.add(_ContextIdentity(contexts.current_handle(), contexts.current_id()))
        # A copy that a green context has set outlives that context, even if no other context has used the copy yet.
        if (owner := contexts.owner_at(copy.address)) and (owner_id := contexts.id_of(owner)) is not None:
            users.add(_ContextIdentity(owner, owner_id))
        self._contexts_using[copy] = users

    def _refuse_second_managed_copy(self, here: _ModuleInContext, symbol: str) -> None:
        """Raise if the symbol uses a managed variable that is in use in the build for another kind of GPU."""
        for other, symbols in self._symbols_used.items():
            if other.device == here.device or other.module.cubin.arch == here.module.cubin.arch:
                continue
            if shared := _managed_variables(here.module, [symbol]) & _managed_variables(other.module, symbols):
                variables = [here.module.variables_by_stable_name[name] for name in shared]
                raise InputError(
                    f"The __managed__ variable {list_variables(variables)} is in use on GPU {other.device}. GPU "
                    f"{here.device} runs another build, which would have its own copy. Pass a pointer to managed "
                    "memory as an argument, or to have a copy for each GPU, declare the variable __device__."
                )


def _identify_write(variable: CubinVariable, device: int) -> _WrittenVariable:
    """Return what a write on this device sets. A write to a managed variable counts for every device."""
    if variable.is_managed:
        return _WrittenVariable(stable_name(variable.symbol), None)
    return _WrittenVariable(stable_name(variable.symbol), device)


def _is_used_by_a_kernel(name: str, module: Module, symbols: Collection[str]) -> bool:
    """Return whether a kernel among the symbols may refer to the module's variable with this stable name."""
    variable = module.variables_by_stable_name.get(name)
    kernels = module.entry_points.keys() & symbols
    return variable is not None and any(variable.symbol in module.reached_from(kernel) for kernel in kernels)


def _managed_variables(module: Module, symbols: Collection[str]) -> set[str]:
    """Return the stable names of the managed variables that these kernels and variables refer to."""
    managed = {symbol for symbol, variable in module.variables.items() if variable.is_managed}
    if not managed:
        return set()
    return {stable_name(found) for symbol in symbols for found in module.reached_from(symbol) & managed}


# Reading the user's value, and copying bytes to and from the GPU


def read_value(value: object) -> bytes | DeviceArray:
    """Return the user's value for a variable as bytes or as a contiguous array on a GPU, or raise `UnusableValue`."""
    try:
        data = host_bytes(value)
        source = read_array(value, None, any_strides=True) if data is None else data
    except READ_ERRORS as error:
        raise UnusableValue(f"cannot be read: {error!r}") from error
    if source is None:
        raise UnusableValue(
            f"is of type {type(value).__name__}, and must come with a C type of its own. "
            "Pass a NumPy array or scalar, a ctypes value, bytes, or an array on the GPU"
        )
    if isinstance(source, DeviceArray) and not is_contiguous(source.shape, source.strides, source.element_size):
        raise UnusableValue("is not C-contiguous. Pass a contiguous copy")
    return source


def check_size(source: bytes | DeviceArray, variable: CubinVariable) -> None:
    """Raise `UnusableValue` unless a value has the variable's size. A cubin has no types to check against."""
    size = len(source) if isinstance(source, bytes) else source.size
    if size != variable.size:
        raise UnusableValue(f"has {size} bytes, and the variable has {variable.size}. Check its type and its length")


def bytes_of(source: bytes | DeviceArray) -> bytes:
    """Return the bytes of a checked value. An array is read once all the work that may still fill it is done."""
    if isinstance(source, bytes):
        return source
    with contexts.EnteredContext(stream=source.stream):
        driver.call("cuCtxSynchronize")
    with contexts.EnteredContext(contexts.device_of(source)), contexts.pushed(contexts.owner_of(source)):
        return _bytes_after_all_work(source.address, source.size)


def _copy_after_all_work(address: int, value: bytes) -> None:
    """Copy to the GPU between two waits for every stream of this context, so that no kernel sees half a value."""
    driver.call("cuCtxSynchronize")
    driver.call("cuMemcpyHtoD", address, value, len(value))
    # A copy can return before its bytes have arrived, and not every stream waits for it.
    driver.call("cuCtxSynchronize")


def _copy_beside_other_work(address: int, value: bytes) -> None:
    """Copy to a variable that no kernel uses yet. This waits for no other work, so it is allowed during a capture."""
    api = driver.bindings()
    mode = driver.call("cuThreadExchangeStreamCaptureMode", api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(api.cuThreadExchangeStreamCaptureMode, mode)
        stream = driver.call("cuStreamCreate", api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        afterwards.callback(api.cuStreamDestroy, stream)
        driver.call("cuMemcpyHtoDAsync", address, value, len(value), stream)
        driver.call("cuStreamSynchronize", stream)


def _bytes_after_all_work(address: int, size: int) -> bytes:
    """Wait for every stream of this context, and then copy bytes from the GPU."""
    driver.call("cuCtxSynchronize")
    data = bytearray(size)
    driver.call("cuMemcpyDtoH", data, address, size)
    return bytes(data)


# Variables that host code fills, and the names of variables in messages


def variables_to_write_first(kernel: str, module: Module, unfilled: Sequence[Unfilled]) -> list[CubinVariable]:
    """Return the variables that the user must write before a launch, because skipped host code would fill them."""
    symbols: set[str] = set()
    for variable, kernels in unfilled:
        if kernels is None or any(kernel in _symbols_of(name, module.entry_points) for name in kernels):
            symbols.update(_symbols_of(variable, module.variables))
    return [module.variables[symbol] for symbol in sorted(symbols)]


def _symbols_of(name: str, symbols: Collection[str]) -> list[str]:
    """Return the symbols of a qualified name. A template has several, and ``extern "C"`` drops the namespaces."""
    exact = [symbol for symbol in symbols if names.plain_name(symbol) == name]
    return exact or [symbol for symbol in symbols if symbol == name.rpartition("::")[2]]


def _name_for_write(module: Module, variable: CubinVariable) -> str:
    """Return the variable's C++ name, or its symbol if that name would not find it."""
    name = names.plain_name(variable.symbol)
    if names.symbols_named(name, module.variables, {}) == [variable.symbol]:
        return name
    return variable.symbol


def list_variables(variables: Collection[CubinVariable]) -> str:
    """List the C++ names of variables for a message. A static in a function is shown with its function."""
    shown = []
    for variable in variables:
        if variable.symbol.startswith("_ZZ"):
            shown.append(f"'{names.demangle(variable.symbol)}'")
        else:
            shown.append(f"'{names.plain_name(variable.symbol)}'")
    return ", ".join(sorted(shown))
