"""Writing and reading a module's variables. Both wait for every stream, so that no kernel sees half a value."""

from cudalink.formats.variables import Variable
from cudalink.kernel import contexts
from cudalink.kernel.arrays import DeviceArray, read_array
from cudalink.kernel.converters import host_bytes
from cudalink.kernel.errors import UNREADABLE, Refused
from cudalink.kernel.modules import Module
from cudalink.toolchain import driver


def checked(value: object, variable: Variable) -> bytes | DeviceArray:
    """The code tells a variable's size, and not its type."""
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


def write(module: Module, variable: Variable, source: bytes | DeviceArray) -> None:
    address = module.address_of(variable)
    driver.call("cuCtxSynchronize")
    if isinstance(source, bytes):
        driver.call("cuMemcpyHtoD", address, source, variable.size)
    else:
        driver.call("cuMemcpy", address, source.address, variable.size)
    # A copy can return before its bytes have arrived, and not every stream waits for it.
    driver.call("cuCtxSynchronize")
    module.writers_of(variable).add(contexts.current_id())


def read(module: Module, variable: Variable) -> bytes:
    address = module.address_of(variable)
    driver.call("cuCtxSynchronize")
    data = bytearray(variable.size)
    driver.call("cuMemcpyDtoH", data, address, variable.size)
    return bytes(data)
