"""Write a fast launcher for the calls that are like a call which has passed every check.

The full path in launching.py takes several times as long as the driver's launch, mostly to find out what each argument
is. So after a launch, `prepare` generates a Python function for the classes of that call's arguments. The function has
no loops. For `k(x, 2.0, grid=4, block=32)` with a tensor, it is like this:

    def launch(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl):
        x, a = arguments
        if type(x) is not Tensor or type(a) is not float: return False
        if x.device != cuda_0 or x.is_neg() or not x.is_contiguous(): return False
        accepted.get(x.dtype) or accepted.add(x.dtype, x)
        ...
        pack(buffer, 0, grid, 1, 1, packed_block, current_stream(0), packed_attributes, x.data_ptr(), a)
        return not cuLaunchKernelEx(config, function, table, 0)[0]

The function has no rules of its own, and it raises nothing. It compares an argument's traits with those of the argument
that passed, or it calls the full path's own check and remembers the answer. Whatever differs makes it return False.
The call then takes the full path, which launches it or says what is wrong.
"""

import functools
import operator
import re
import struct
from collections.abc import Callable, Hashable, Mapping
from types import CodeType
from typing import Any, NamedTuple

from cudalink.formats.cpp_types import POINTER_SIZE
from cudalink.kernel import arrays, contexts, converters, numerics, shapes, streams, structs
from cudalink.kernel.arrays import DeviceArray, KnownClass, strided
from cudalink.kernel.converters import Converted, Converter
from cudalink.kernel.functions import LAUNCH_CONFIG, Function
from cudalink.kernel.signature import Arguments, Path, Value
from cudalink.toolchain import driver

_ANSWERS_KEPT = 1024
# The `struct` module packs these classes just as numerics.py does. NumPy's bool and long double are left out.
_INTEGER_CLASSES = r"builtins\.(int|bool)|numpy\.u?(int\d+|longlong)"
_FLOAT_CLASSES = rf"{_INTEGER_CLASSES}|builtins\.float|numpy\.float(16|32|64)"


class Call(NamedTuple):
    """A call of a Kernel, just as the user made it."""

    arguments: tuple[object, ...]
    grid: object
    block: object
    shared_memory: object
    stream: object
    cluster: object
    cooperative: object
    pdl: object


# It takes the fields of a Call, and returns whether it launched the kernel.
PreparedLauncher = Callable[..., bool]


def prepare(call: Call, arguments: Arguments, function: Function) -> PreparedLauncher:
    """Return a launcher for calls like this call, which has just been launched in the current context on one stream."""
    source = _Source()
    api = driver.bindings()
    fields = _ArgumentWriter(source, arguments).write()
    grid = _write_shape(source, call, function)
    # The launcher serves one context. A context that is destroyed takes its CUfunction along, and its ID never returns.
    source.require(f"int({source.constant(api.cuCtxGetId)}(None)[1]) == {source.constant(contexts.current_id())}")
    _write_stream(source, call, arguments, function.device)

    source.add(f"buffer, config, table = {source.constant(function.per_thread)}.memory")
    fields.write_packing(source, f"{grid}, packed_block, handle, packed_attributes")
    # The driver refuses a CUfunction on a stream of another context, so the stream's context need not be asked for.
    bound = driver.call("cuKernelGetFunction", function.kernel)
    source.add(f"return not {source.constant(api.cuLaunchKernelEx)}(config, {source.constant(bound)}, table, 0)[0]")
    return source.define()


class _Source:
    """The lines of a launcher that is being written, and the objects that those lines refer to.

    No text from a user becomes part of a line. A member's name is a constant, like any other object.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, object] = {}

    def constant(self, value: object) -> str:
        """Return a name by which the lines can refer to an object."""
        name = f"constant_{len(self._constants)}"
        self._constants[name] = value
        return name

    def variable(self, expression: str) -> str:
        """Add a line that evaluates an expression, and return the name of its result."""
        name = f"variable_{len(self._lines)}"
        self.add(f"{name} = {expression}")
        return name

    def add(self, line: str) -> None:
        self._lines.append(line)

    def require(self, condition: str) -> None:
        self.add(f"if not ({condition}): return False")

    def require_class(self, name: str, example: object) -> None:
        self.require(f"type({name}) is {self.constant(type(example))}")

    def require_equal(self, expression: str, expected: object) -> None:
        if expected is False:
            self.require(f"not ({expression})")
        else:
            self.require(f"({expression}) == {self.constant(expected)}")

    def define(self) -> PreparedLauncher:
        body = "".join(f"        {line}\n" for line in self._lines)
        text = f"def launch({', '.join(Call._fields)}):\n    try:\n{body}    except Exception:\n        return False\n"
        namespace: dict[str, Any] = dict(self._constants)
        exec(_compiled(text, "exec"), namespace)
        launcher: PreparedLauncher = namespace["launch"]
        return launcher


@functools.lru_cache(256)
def _compiled(text: str, mode: str) -> CodeType:
    """Compile generated text. Kernels with like signatures, such as the instances of a template, share the result."""
    code: CodeType = compile(text, "<prepared launcher>", mode)
    return code


class _Fields:
    """The expressions that give the bytes of the arguments. One `struct` call packs them all."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._packed: list[tuple[int, str, str]] = []
        self._bit_fields: list[tuple[int, str]] = []

    def add(self, offset: int, code: str, expression: str) -> None:
        """Pack an expression at this offset, with this format code of the `struct` module."""
        if struct.calcsize(f"<{code}"):
            self._packed.append((offset, code, expression))

    def add_bit_field(self, offset: int, expression: str) -> None:
        self._bit_fields.append((offset, expression))

    def write_packing(self, source: _Source, config: str) -> None:
        """Write the lines that fill `buffer` with the launch's `config` and the arguments. Gaps become zeros."""
        layout, expressions, end = LAUNCH_CONFIG.format, [config], 0
        for offset, code, expression in sorted(self._packed):
            layout += f"{offset - end}x{code}"
            expressions.append(expression)
            end = offset + struct.calcsize(f"<{code}")
        pack = struct.Struct(f"{layout}{self._size - end}x").pack_into
        source.add(f"{source.constant(pack)}(buffer, 0, {', '.join(expressions)})")
        for offset, expression in self._bit_fields:
            source.add(f"{source.constant(structs.add_bits)}(buffer, {LAUNCH_CONFIG.size + offset}, {expression})")


class _AcceptedArrays(dict[Hashable, tuple[bytes, bytes]]):
    """The dtypes, or for a view the dtypes with shapes and strides, that a converter has accepted.

    Each of these keys gives the converter's bytes before the array's address, and its bytes after the address.
    """

    def __init__(self, converter: Converter) -> None:
        self._converter = converter

    def add(self, key: Hashable, array: object) -> tuple[bytes, bytes]:
        """Have the converter check an array with a new key. The converter raises if it refuses the array."""
        data, start = self._converter.convert(array, None).data, self._converter.address_offset
        if len(self) >= _ANSWERS_KEPT:
            self.clear()
        around_address = self[key] = (data[:start], data[start + POINTER_SIZE :])
        return around_address


class _ArgumentWriter:
    """Writes the lines that recognise each argument, and collects the fields to pack."""

    def __init__(self, source: _Source, arguments: Arguments) -> None:
        self._source = source
        self._arguments = arguments
        self._fields = _Fields(len(arguments.data))
        self._values = {value.path: value for value in arguments.values}
        self._names: dict[Path, str] = {path: f"argument_{path[0]}" for path in self._values if len(path) == 1}

    def write(self) -> _Fields:
        self._source.add(f"[{', '.join(self._names.values())}] = arguments")
        # The classes come first, because they are the quickest way to find that a call is for another launcher.
        for value in self._arguments.values:
            self._write_class(value)
        for path, converted in self._arguments.converted.items():
            self._write_conversion(self._values[path], converted)
        return self._fields

    def _write_class(self, value: Value) -> None:
        """Take a value out of its dict or list, and require its class. A dict or a list must have the same parts."""
        source, parent, key = self._source, value.path[:-1], value.path[-1]
        if parent:
            container = self._values[parent].given
            is_default = isinstance(container, Mapping) and key not in container
            access = ".default_factory()" if is_default else f"[{source.constant(key)}]"
            self._names[value.path] = source.variable(self._names[parent] + access)
        name = self._names[value.path]
        source.require_class(name, value.given)
        if not value.is_split:
            return
        if isinstance(value.given, Mapping) and type(value.given) is not dict:
            # Indexing another kind of mapping, such as a defaultdict, may invent a member that is missing.
            source.require_equal(f"{name}.keys()", frozenset(value.given))
        else:
            source.require_equal(f"len({name})", len(value.given))

    def _write_conversion(self, value: Value, converted: Converted) -> None:
        name = self._names[value.path]
        known = arrays.known_class_of(value.given.array if isinstance(value.given, strided) else value.given)
        if converted.array and known:
            self._write_known_array(value, known, converted)
        elif code := _format_code(value):
            self._fields.add(value.offset, code, name)
        elif _is_plain_address(value):
            self._source.require(f"{name} >= {converters.LOWEST_ADDRESS} or {name} == 0")
            self._fields.add(value.offset, "Q", name)
        elif value.given is not None:
            # None leaves its bytes at zero. Any other value goes through its converter again.
            convert = functools.partial(_convert_again, value.converter, _placement(converted.array))
            data = self._source.variable(f"{self._source.constant(convert)}({name})")
            if isinstance(value.converter, structs.BitField):
                self._fields.add_bit_field(value.offset, data)
            else:
                self._fields.add(value.offset, f"{len(converted.data)}s", data)

    def _write_known_array(self, value: Value, known: KnownClass, converted: Converted) -> None:
        source, converter = self._source, value.converter
        assert converted.array is not None
        example, name = value.given, self._names[value.path]
        key = known.elements
        if isinstance(converter, structs.View):
            key = f"({key}, {known.layout})"
        elif known.is_contiguous and not isinstance(example, strided):
            source.require(known.is_contiguous.format(x=name))
        if isinstance(example, strided):
            example, name = example.array, source.variable(f"{name}.array")
            source.require_class(name, example)

        address = source.variable(known.address.format(x=name))
        for trait in known.traits:
            code = _compiled(trait.format(x="x", address="address"), "eval")
            expected = eval(code, {"x": example, "address": converted.array.address})
            source.require_equal(trait.format(x=name, address=address), expected)
        if converter.alignment > 1:
            source.require(f"not {address} % {converter.alignment}")
        # Managed, pinned and empty memory is on no GPU, although an array's traits may name a GPU.
        device = contexts.device_of(converted.array)
        if device is None or not known.traits_cover_device:
            source.require_equal(f"{source.constant(contexts.device_at)}({address})", device)

        accepted, key = source.constant(_AcceptedArrays(converter)), key.format(x=name)
        around = source.variable(f"{accepted}.get({key}) or {accepted}.add({key}, {self._names[value.path]})")
        before = converter.address_offset
        self._fields.add(value.offset, f"{before}s", f"{around}[0]")
        self._fields.add(value.offset + before, "Q", address)
        self._fields.add(
            value.offset + before + POINTER_SIZE, f"{converter.size - before - POINTER_SIZE}s", f"{around}[1]"
        )


def _format_code(value: Value) -> str | None:
    """Return the `struct` module's code for a number that it checks and packs just as the number's converter does."""
    if not isinstance(value.converter, converters.Number):
        return None
    element, cls = value.converter.element, type(value.given)
    if element == "bool":
        return "?" if cls is bool else None
    for formats, classes in ((numerics.INTEGER_FORMATS, _INTEGER_CLASSES), (numerics.FLOAT_FORMATS, _FLOAT_CLASSES)):
        if element in formats and re.fullmatch(classes, f"{cls.__module__}.{cls.__name__}"):
            return formats[element]
    return None


def _is_plain_address(value: Value) -> bool:
    """Detect an int that is given for a pointer, and that is taken without asking the driver."""
    is_pointer = isinstance(value.converter, converters.Pointer | converters.Unknown)
    return is_pointer and type(value.given) is int and not 0 < value.given < converters.LOWEST_ADDRESS


def _placement(array: DeviceArray | None) -> object:
    """Return everything about a converted value that decides where the launch goes."""
    return array and (contexts.device_of(array), array.framework, array.stream, array.capsule)


def _convert_again(converter: Converter, placement: object, value: object) -> bytes:
    """Convert a value as the full path does, and raise if the value would send the launch to another place."""
    data, array = converter.convert(value, None)
    if _placement(array) != placement:
        raise LookupError("The value is on another device or stream.")
    return data


def _write_shape(source: _Source, call: Call, function: Function) -> str:
    """Write the lines that check the grid and set `packed_block` and `packed_attributes`. Return the grid's lengths."""
    grid = _write_lengths(source, "grid", call.grid)
    for length, largest in zip(grid, shapes.LARGEST_GRID, strict=False):
        source.require(f"0 < {length} <= {largest}")
    lengths = ", ".join([*grid, "1", "1"][:3])

    block = _write_lengths(source, "block", call.block)
    _write_integer(source, "shared_memory", call.shared_memory)
    if call.cluster is None:
        source.require("cluster is None")
    else:
        source.add(f"cluster = ({', '.join(_write_lengths(source, 'cluster', call.cluster))},)")
    given_block = "block" if block == ["block"] else f"({', '.join(block)},)"
    source.add(
        "packed_block, packed_attributes, blocks, attributes = "
        f"{source.constant(function.configure)}({given_block}, shared_memory, cluster, cooperative, pdl)"
    )
    if call.cluster is not None or function.entry.required_cluster:
        check_grid = functools.lru_cache(_ANSWERS_KEPT)(functools.partial(shapes.check_grid, function.entry))
        source.add(f"{source.constant(check_grid)}(({lengths}), blocks)")
    return lengths


def _write_lengths(source: _Source, name: str, example: object) -> list[str]:
    """Return the names of the one to three lengths in a grid, a block or a cluster like the example."""
    if not isinstance(example, tuple | list):
        _write_integer(source, name, example)
        return [name]
    source.require_class(name, example)
    lengths = [f"{name}_{axis}" for axis in "xyz"[: len(example)]]
    source.add(f"[{', '.join(lengths)}] = {name}")
    for length, example_length in zip(lengths, example, strict=True):
        _write_integer(source, length, example_length)
    return lengths


def _write_integer(source: _Source, name: str, example: object) -> None:
    """Write the lines that make a variable a plain int, or None. 32.0 is an error, although it equals 32."""
    source.require_class(name, example)
    if example is not None and type(example) is not int:
        source.add(f"{name} = {source.constant(operator.index)}({name})")


def _write_stream(source: _Source, call: Call, arguments: Arguments, device: int) -> None:
    """Write the lines that set `handle`. All the streams that `streams.streams_of` would list must be the same."""
    given = arguments.arrays.values()
    handles = [source.constant(stream) for stream in {array.stream for array in given} if stream is not None]
    if call.stream is not None:
        source.require("stream is not None")
        source.add(f"named, stream_device = {source.constant(streams.read_stream)}(stream)")
        source.require(f"stream_device is None or stream_device == {device}")
        handles.append("named")
    else:
        source.require("stream is None")
        for framework in filter(None, {array.framework for array in given}):
            handles.append(f"{source.constant(framework.current_stream)}({device})")
        if not given:
            source.add(
                f"[current] = {source.constant(streams.current_streams)}({device}) or [{streams.DEFAULT_STREAM}]"
            )
            handles.append("current")
    source.add(f"handle = {handles.pop() if handles else streams.DEFAULT_STREAM}")
    for other in handles:
        source.require(f"{other} == handle")
