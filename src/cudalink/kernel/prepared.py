"""Write a fast launcher for the calls that are like a call which has passed every check.

The full path in launching.py takes several times as long as the driver's launch, mostly to find out what each argument
is. So after a launch, `prepare` generates a Python function for the classes of that call's arguments. The function has
no loops. For `k(x, 2.0, grid=4, block=32)` with a tensor, it is like this:

    def launch(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl):
        x, a = arguments
        if type(x) is not Tensor or type(a) is not float: return False
        if x.device != cuda_0 or x.is_neg() or not x.is_contiguous(): return False
        x.dtype is float32 or accepted.get(x.dtype) or check_and_remember(x.dtype, x)
        ...
        pack(buffer, 0, grid, 1, 1, packed_block, current_stream(), packed_attributes, x.data_ptr(), a)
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
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from cudalink.formats.cpp_types import POINTER_SIZE
from cudalink.kernel import arrays, contexts, converters, numerics, shapes, streams, structs
from cudalink.kernel.arrays import DeviceArray, Framework, KnownClass, strided
from cudalink.kernel.converters import Converted, Converter
from cudalink.kernel.functions import LAUNCH_CONFIG, Configuration, Function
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
    source.require(f"{source.constant(api.cuCtxGetId)}(None)[1] == {source.constant(contexts.current_id())}")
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
        elif expected is True:
            self.require(expression)
        else:
            self.require(f"({expression}) == {self.constant(expected)}")

    def define(self) -> PreparedLauncher:
        body = "".join(f"        {line}\n" for line in self._lines)
        text = f"def launch({', '.join(Call._fields)}):\n    try:\n{body}    except Exception:\n        return False\n"
        namespace: dict[str, Any] = dict(self._constants)
        exec(_compiled(text, "exec"), namespace)
        launcher: FunctionType = namespace["launch"]
        # The interpreter tunes a code object to one set of constants, so each launcher needs its own copy.
        launcher.__code__ = launcher.__code__.replace()
        return launcher

    def remembered(self, check: Callable[..., object], key: str, *arguments: str) -> str:
        """Return an expression that calls a check of the full path, unless the check has passed with this key before.

        The expression gives the check's result, which must be true. The check raises if it fails.
        """
        answers: dict[Hashable, object] = {}

        def add(new_key: Hashable, *given: object) -> object:
            if len(answers) >= _ANSWERS_KEPT:
                answers.clear()
            answer = answers[new_key] = check(*given)
            return answer

        return f"{self.constant(answers.get)}({key}) or {self.constant(add)}({', '.join([key, *arguments])})"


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
            self._write_known_array(value, known, converted.array)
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

    def _write_known_array(self, value: Value, known: KnownClass, array: DeviceArray) -> None:
        """Require an array to have the example's traits, and to have elements that its converter accepts."""
        source, converter = self._source, value.converter
        example, given = value.given, self._names[value.path]
        names = {"x": given}
        if isinstance(example, strided):
            example, names["x"] = example.array, source.variable(f"{given}.array")
            source.require_class(names["x"], example)
        elif known.is_contiguous and not isinstance(converter, structs.View):
            source.require(known.is_contiguous.format(**names))
        names["address"] = address = source.variable(known.address.format(**names))
        names["elements"] = elements = source.variable(known.elements.format(**names)) if known.elements else "None"

        def of_example(template: str) -> object:
            expression = template.format(x="x", address="address", elements=(known.elements or "").format(x="x"))
            return eval(_compiled(expression, "eval"), {"x": example, "address": array.address})

        for trait in known.traits:
            source.require_equal(trait.format(**names), of_example(trait))
        # Managed, pinned and empty memory is on no GPU, whatever its array says.
        device = contexts.device_of(array)
        if known.device and device is not None:
            source.require_equal(known.device.format(**names), of_example(known.device))
        else:
            source.require_equal(f"{source.constant(contexts.device_at)}({address})", device)
        if converter.alignment > 1:
            source.require(f"not {address} & {converter.alignment - 1}")

        self._fields.add(value.offset + converter.address_offset, "Q", address)
        convert = functools.partial(_bytes_around_address, converter)
        if isinstance(converter, structs.View):
            key = source.variable(f"({elements}, {known.layout.format(**names)})")
            around = source.variable(source.remembered(convert, key, given))
            end = converter.address_offset + POINTER_SIZE
            self._fields.add(value.offset, f"{converter.address_offset}s", f"{around}[0]")
            self._fields.add(value.offset + end, f"{converter.size - end}s", f"{around}[1]")
        elif known.elements:
            is_as_before = f"{elements} is {source.constant(of_example(known.elements))}"
            source.require(f"{is_as_before} or {source.remembered(convert, elements, given)}")


def _bytes_around_address(converter: Converter, array: object) -> tuple[bytes, bytes]:
    """Convert an array. Return the bytes before and after its address, which in a view hold the shape and strides."""
    data = converter.convert(array, None).data
    return data[: converter.address_offset], data[converter.address_offset + POINTER_SIZE :]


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
    # With clusters, the grid has to be checked together with the blocks.
    has_clusters = call.cluster is not None or function.entry.required_cluster
    given_grid = f"({lengths})" if has_clusters else "None"
    key = source.variable(f"({given_grid}, {given_block}, shared_memory, cluster, cooperative, pdl)")
    configuration = source.remembered(functools.partial(_configure, function), key, key)
    source.add(f"packed_block, packed_attributes, keep_alive = {configuration}")
    return lengths


def _configure(function: Function, keywords: tuple[Any, ...]) -> tuple[bytes, bytes, Configuration]:
    """Check and pack a call's keywords as the full path does."""
    grid, block, shared_memory, cluster, cooperative, pdl = keywords
    blocks = shapes.read_blocks(block, shared_memory, cluster)
    configuration = function.configure(blocks, cooperative, pdl)
    if grid:
        shapes.check_grid(function.entry, grid, blocks)
    return configuration.packed_block, configuration.packed_attributes, configuration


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
        handles.append(_write_named_stream(source, call.stream, device))
    else:
        source.require("stream is None")
        frameworks = {array.framework for array in given} if given else _write_default_streams(source, device)
        handles += [f"{source.constant(framework.stream_getter(device))}()" for framework in frameworks if framework]
    source.add(f"handle = {handles.pop() if handles else streams.DEFAULT_STREAM}")
    for other in handles:
        source.require(f"{other} == handle")


def _write_named_stream(source: _Source, example: object, device: int) -> str:
    """Write the lines that read the `stream` keyword, and return the name of its handle."""
    source.require_class("stream", example)
    handle, _ = streams.read_stream(example)
    if handle >= contexts.LOWEST_HOST_ADDRESS and callable(getattr(example, "__cuda_stream__", None)):
        source.add("_, named = stream.__cuda_stream__()")
        source.require(f"named >= {contexts.LOWEST_HOST_ADDRESS}")
    else:
        source.add(f"named, stream_device = {source.constant(streams.read_stream)}(stream)")
        source.require(f"stream_device is None or stream_device == {device}")
    return "named"


def _write_default_streams(source: _Source, device: int) -> list[Framework]:
    """For a call with no arrays, require each framework that is not on a stream of its own now to stay that way.

    Return the other frameworks, whose current stream the launch goes on.
    """
    current = streams.current_streams(device)
    for framework in arrays.FRAMEWORKS:
        if current.get(framework) == streams.DEFAULT_STREAM:
            source.require(f"not {source.constant(framework.stream_getter(device))}()")
        elif not framework.has_started():
            source.require(f"not {source.constant(framework.has_started)}()")
    return [framework for framework, stream in current.items() if stream != streams.DEFAULT_STREAM]
