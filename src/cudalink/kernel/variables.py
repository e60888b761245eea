"""Keeping the copies of a variable consistent.

The source has each variable once. The GPU has a copy of it for each module in each context, except that all contexts
share a module's __managed__ variables. A write sets all the copies on one device. A store by a kernel reaches only that
kernel's copy, so kernels that would need to see each other's stores are refused.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cudalink.errors import DriverError, InputError, warn
from cudalink.formats import names
from cudalink.formats.source import Unfilled
from cudalink.formats.variables import Variable, stable_name
from cudalink.kernel import contexts
from cudalink.kernel.arrays import DeviceArray, read_array
from cudalink.kernel.converters import host_bytes
from cudalink.kernel.errors import UNREADABLE, Refused, WrongCall
from cudalink.kernel.loading import Module
from cudalink.toolchain import driver

if TYPE_CHECKING:
    from cudalink.formats.variable_uses import Uses

# Libraries and the compiler add hundreds of constants to a cubin.
_NOT_THE_USERS = ("cuda::", "cub::", "thrust::", "cute::", "cutlass::", "std::", "cooperative_groups::", "__")


class _Place(NamedTuple):
    """A module that is in use in a context, which is given by its handle."""

    module: Module
    context: int
    device: int


class _Written(NamedTuple):
    """A variable's stable name, and the device on which it was written. A managed variable has no device."""

    name: str
    device: int | None


class SharedVariables:
    """The values that were written to the variables of one Program or ObjectCode, and the copies that have them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[_Written, bytes] = {}
        # Each place has the symbols of the kernels that were launched there, and of the variables written or read.
        self._places: dict[_Place, set[str]] = {}
        # For each copy that has its value, this has the handle and the ID of the context that set the copy.
        self._set_by: dict[tuple[Module, _Written, int], tuple[int, int]] = {}

    def prepare(self, module: Module, symbol: str, device: int) -> None:
        """Give the module's variables in this thread's context all that was written, before `symbol` is used there."""
        place = _Place(module, int(driver.call("cuCtxGetCurrent")), device)
        with self._lock:
            if symbol not in self._places.get(place, ()):
                self._refuse_second_managed_copy(place, symbol)
                self._places.setdefault(place, set()).add(symbol)
            for written in self._values:
                if written.device in (None, device) and self._lacks_value(module, written):
                    self._set(place, written, _copy_beside_other_work)

    def write(self, module: Module, variable: Variable, value: bytes, device: int) -> None:
        """Set every copy of the variable on the device, each once the work of its context is done."""
        self.prepare(module, variable.symbol, device)
        # This fails while a graph is being captured, before anything has changed.
        driver.call("cuCtxSynchronize")
        written = _written_as(variable, device)
        with self._lock:
            self._values[written] = value
            self._set_by = {copy: setter for copy, setter in self._set_by.items() if copy[1] != written}
            for place in [place for place in self._places if written.device in (None, place.device)]:
                if _id_of(place.context) is None:
                    del self._places[place]
                    continue
                with _pushed(place.context):
                    # A context on another device may have taken over the handle of a destroyed context.
                    if contexts.current_device() == place.device:
                        self._set(place, written, _copy_after_all_work)

    def read(self, module: Module, variable: Variable, device: int) -> bytes:
        """Return the bytes of a variable in this thread's context, once the work there is done.

        If the kernels that use the variable have all run in other modules, the copy in such a module is read.
        """
        name = stable_name(variable.symbol)
        with self._lock:
            launched = [(place.module, list(used)) for place, used in self._places.items() if place.device == device]
        if any(other is not module for other, _ in launched):
            users = [other for other, symbols in launched if _is_used_by_a_kernel(name, other, symbols)]
            if users and module not in users:
                module, variable = users[0], users[0].variables_by_stable_name[name]
        self.prepare(module, variable.symbol, device)
        return _bytes_after_all_work(module.address_of(variable), variable.size)

    def refuse_if_unwritten(self, module: Module, variables: Sequence[Variable], device: int | None) -> None:
        """Raise `WrongCall` if a variable has not been written on the device, or with no device, anywhere."""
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
            f"The kernel may read {', '.join(shown)}, which only the skipped host code fills, and which nothing has "
            f"written{where}. Call {calls} first. To keep the zeros, or a value that was set in another way, call "
            f'kernel.write("{shown[0]}", kernel.read("{shown[0]}"))'
        )

    def _lacks_value(self, module: Module, written: _Written) -> bool:
        """Return whether the module has this variable, and its copy in this thread's context has not been set.

        A copy is known by its address, because a green context has the copies of the primary context. The address
        of a destroyed context's copy can be used again.
        """
        variable = module.variables_by_stable_name.get(written.name)
        if variable is None:
            return False
        setter = self._set_by.get((module, written, module.address_of(variable)))
        return setter is None or not (variable.is_managed or _id_of(setter[0]) == setter[1])

    def _set(self, place: _Place, written: _Written, copy: Callable[[int, bytes], None]) -> None:
        """Set the variable in a place whose context is current, if the module there has that variable."""
        variable = place.module.variables_by_stable_name.get(written.name)
        if variable is not None and variable.size == len(self._values[written]):
            address = place.module.address_of(variable)
            copy(address, self._values[written])
            self._set_by[place.module, written, address] = (place.context, contexts.current_id())

    def _refuse_second_managed_copy(self, place: _Place, symbol: str) -> None:
        """Raise if the symbol uses a managed variable that is in use in the build for another kind of GPU."""
        for other, symbols in self._places.items():
            if other.device == place.device or other.module.cubin.arch == place.module.cubin.arch:
                continue
            if shared := _managed_variables(place.module, [symbol]) & _managed_variables(other.module, symbols):
                variables = [place.module.variables_by_stable_name[name] for name in shared]
                raise InputError(
                    f"The __managed__ variable {_listed(variables)} is in use on GPU {other.device}. GPU "
                    f"{place.device} runs another build, which would have its own copy. Pass a pointer to managed "
                    "memory as an argument, or to have a copy for each GPU, declare the variable __device__."
                )


def _written_as(variable: Variable, device: int) -> _Written:
    if variable.is_managed:
        return _Written(stable_name(variable.symbol), None)
    return _Written(stable_name(variable.symbol), device)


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


def _id_of(context: int) -> int | None:
    """Return the ID of the context with this handle, or None if that context has been destroyed."""
    status, number = driver.bindings().cuCtxGetId(context)
    return None if status else int(number)


@contextlib.contextmanager
def _pushed(context: object) -> Iterator[None]:
    driver.call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        driver.bindings().cuCtxPopCurrent()


def _copy_after_all_work(address: int, value: bytes) -> None:
    """Copy to the GPU between two waits for every stream of this context, so that no kernel sees half a value."""
    driver.call("cuCtxSynchronize")
    driver.call("cuMemcpyHtoD", address, value, len(value))
    # A copy can return before its bytes have arrived, and not every stream waits for it.
    driver.call("cuCtxSynchronize")


def _copy_beside_other_work(address: int, value: bytes) -> None:
    """Copy to a variable that no kernel uses yet. This waits for no other work, and so spoils no graph's capture."""
    api = driver.bindings()
    mode = driver.call("cuThreadExchangeStreamCaptureMode", api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(api.cuThreadExchangeStreamCaptureMode, mode)
        stream = driver.call("cuStreamCreate", api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        afterwards.callback(api.cuStreamDestroy, stream)
        driver.call("cuMemcpyHtoDAsync", address, value, len(value), stream)
        driver.call("cuStreamSynchronize", stream)


def _bytes_after_all_work(address: int, size: int) -> bytes:
    driver.call("cuCtxSynchronize")
    data = bytearray(size)
    driver.call("cuMemcpyDtoH", data, address, size)
    return bytes(data)


def checked(value: object, variable: Variable) -> bytes | DeviceArray:
    """Return the bytes or the array of a value, or raise `Refused`. A cubin gives a variable's size, but no type."""
    try:
        data = host_bytes(value)
        source = read_array(value, None) if data is None else data
    except UNREADABLE as error:
        raise Refused(f"cannot be read: {error!r}") from error
    if source is None:
        raise Refused(
            f"is of type {type(value).__name__}, and must come with a C type of its own. "
            "Pass a NumPy array or scalar, a ctypes value, bytes, or an array on the GPU"
        )
    size = len(source) if isinstance(source, bytes) else source.size
    if size != variable.size:
        raise Refused(f"has {size} bytes, and the variable has {variable.size}. Check its type and its length")
    return source


def bytes_of(source: bytes | DeviceArray) -> bytes:
    """Return the bytes of a checked value. An array is read once all the work that may still fill it is done."""
    if isinstance(source, bytes):
        return source
    device = contexts.device_of(source)
    with contexts.Entered(None, source.stream):
        driver.call("cuCtxSynchronize")
    with contexts.Entered(device, None), _pushed(_owner_of(source, device)):
        return _bytes_after_all_work(source.address, source.size)


def _owner_of(array: DeviceArray, device: int | None) -> object:
    """Return the context in which the array was allocated. Memory from a pool belongs to no context."""
    with contextlib.suppress(DriverError):
        attribute = driver.bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
        if owner := int(driver.call("cuPointerGetAttribute", attribute, array.address)):
            return owner
    if array.framework is not None and device is not None:
        return contexts.primary_context(device)
    return driver.call("cuCtxGetCurrent")


def must_be_written(kernel: str, module: Module, unfilled: Sequence[Unfilled]) -> list[Variable]:
    """Return the variables that only skipped host code fills, and that the kernel with this symbol may use."""
    symbols: set[str] = set()
    for variable, kernels in unfilled:
        if kernels is None or any(kernel in _symbols_of(name, module.entry_points) for name in kernels):
            symbols.update(_symbols_of(variable, module.variables))
    return [module.variables[symbol] for symbol in sorted(symbols)]


def _symbols_of(name: str, symbols: Collection[str]) -> list[str]:
    """Return the symbols of a qualified name. A template has several, and ``extern "C"`` drops the namespaces."""
    exact = [symbol for symbol in symbols if names.plain_name(symbol) == name]
    return exact or [symbol for symbol in symbols if symbol == name.rpartition("::")[2]]


def _name_for_write(module: Module, variable: Variable) -> str:
    """Return the variable's C++ name, or its symbol if that name would not find it."""
    name = names.plain_name(variable.symbol)
    if names.symbols_named(name, module.variables, {}) == [variable.symbol]:
        return name
    return variable.symbol


class VariableUser:
    """A kernel in a module, and the variables in global memory that it uses.

    `compile_ptx` returns the kernel's PTX, or None if there is no way to get it. That may cost a compile.
    """

    def __init__(self, name: str, module: Module, symbol: str, compile_ptx: Callable[[], bytes | None]) -> None:
        self.name = name
        self.module = module
        self.symbol = symbol
        self._compile_ptx = compile_ptx

    @functools.cached_property
    def candidates(self) -> dict[str, Variable]:
        """Return the user's variables that the machine code may refer to, constants included, by stable name."""
        reached = self.module.reached_from(self.symbol) - {self.symbol}
        # A kernel often refers to nothing, and its cubin can have hundreds of variables to read.
        variables = [self.module.variables[symbol] for symbol in reached if symbol in self.module.variables]
        return {
            stable_name(variable.symbol): variable
            for variable in variables
            if not variable.is_constant and not _outer_name(variable.symbol).startswith(_NOT_THE_USERS)
        }

    @functools.cached_property
    def uses(self) -> "Uses":
        """Return what the kernel does with its variables. With no PTX, all that start as zeros count as written."""
        from cudalink.formats.variable_uses import Uses, read_uses

        ptx = self._compile_ptx()
        if uses := ptx and read_uses(ptx, stable_name(self.symbol)):
            return uses
        zeroed = frozenset(name for name, variable in self.candidates.items() if variable.starts_as_zeros)
        return Uses(frozenset(self.candidates), written=zeroed, read_only=frozenset())


def check_separate_copies(new: VariableUser, earlier: Collection[VariableUser]) -> None:
    """Raise if the new kernel and a different kernel in another module would each have their own copy of a variable.

    Instances of one template are often alternatives, each of which works with a copy of its own. They get a warning.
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
        # What has no initial value is there to be changed, unless it is const or an empty struct.
        changing |= {name for name, variable in in_both.items() if variable.starts_as_zeros and variable.size > 1} - (
            new.uses.read_only | other.uses.read_only
        )
        if changing:
            raise InputError(_about_copies(new, other, [in_both[name] for name in changing]))
    if warning:
        warn(warning)


def _about_copies(new: VariableUser, other: VariableUser, variables: Collection[Variable]) -> str:
    return (
        f"{other.name} and {new.name} are built apart, so each gets its own copy of {_listed(variables)}, and neither "
        "sees what the other stores there. To share one copy, instantiate the templates explicitly in the source, or "
        f'make both Kernels from program.compile("cubin", ["{other.name}", "{new.name}"]). '
        "If separate copies are right, make a Program for each."
    )


def _outer_name(symbol: str) -> str:
    """Return a variable's C++ name, or for a static in a function, the name of that function."""
    return names.plain_name(symbol.replace("_ZZ", "_Z", 1))


def _listed(variables: Collection[Variable]) -> str:
    shown = []
    for variable in variables:
        if variable.symbol.startswith("_ZZ"):
            shown.append(f"'{names.demangle(variable.symbol)}'")
        else:
            shown.append(f"'{names.plain_name(variable.symbol)}'")
    return ", ".join(sorted(shown))
