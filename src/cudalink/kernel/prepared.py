"""Generate a fast launcher for the calls that are like a call which has passed every check.

The full path in kernel.py takes several times as long as the driver's launch, mostly to find out what each argument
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

The function never refuses a call. It compares an argument's traits with the traits of the argument that passed, or it
calls the full path's own check and remembers the answer. Only the ranges of addresses and of the grid are compared in
place, with the full path's constants. Whatever differs makes the function return False. The call then takes the full
path, which launches it or says what is wrong.

`prepare` lists the parts of a launcher in order. Each `_emit` function adds the lines of one part to a `_LauncherText`,
and takes the call that passed as its *example*. So the code in this file runs once for each launcher, except for
`_bytes_around_address`, `_convert_again`, `_configure` and the cache in `remembered`, which a launcher calls.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import struct
from collections.abc import Callable, Hashable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from cudalink.formats.cpp_types import POINTER_SIZE
from cudalink.kernel import arrays, contexts, converters, numerics, shapes, structs
from cudalink.kernel.arrays import DeviceArray, Framework, KnownClass, strided
from cudalink.kernel.converters import Converted, Converter
from cudalink.kernel.loading import LAUNCH_CONFIG, Function, KernelCall, LaunchConfiguration
from cudalink.kernel.signature import ArgumentValue, BoundArguments, Path
from cudalink.toolchain import driver

# How many results of one check a launcher remembers, such as the shapes that a view has accepted.
_ANSWERS_KEPT = 1024

# It takes the fields of a KernelCall, and returns whether it launched the kernel.
PreparedLauncher = Callable[..., bool]


def prepare(call: KernelCall, arguments: BoundArguments, function: Function) -> PreparedLauncher:
    """Return a launcher for calls like this call, which has just been launched in the current context on one stream."""
    text = _LauncherText()
    api = driver.bindings()
    fields = _ArgumentEmitter(text, arguments).emit()
    grid = _emit_grid(text, call.grid)
    block, attributes = _emit_blocks(text, call, grid, function)
    _emit_context(text, arguments, function.device)
    stream = _emit_stream(text, call, arguments, function.device)

    text.add(f"buffer, config, table = {text.constant(function.per_thread)}.memory")
    fields.emit_packing(text, "buffer", f"{grid}, {block}, {stream}, {attributes}")
    # The driver refuses a CUfunction under another context, and on a stream of another context.
    bound = driver.call("cuKernelGetFunction", function.kernel)
    text.add(f"return not {text.constant(api.cuLaunchKernelEx)}(config, {text.constant(bound)}, table, 0)[0]")
    return text.define()


class _LauncherText:
    """The lines of a launcher that is being generated, and the objects that those lines refer to.

    No text from a user becomes part of a line. A member's name is a constant, like any other object.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._constants: dict[str, object] = {}
        self._indent = ""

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
        self._lines.append(self._indent + line)

    @contextlib.contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        """Put the lines that are added meanwhile under an `if`."""
        self.add(f"if {condition}:")
        self._indent = "    "
        yield
        self._indent = ""

    def require(self, condition: str) -> None:
        """Add a line that declines the call, by returning False, unless the condition holds."""
        self.add(f"if not ({condition}): return False")

    def require_class(self, name: str, example: object) -> None:
        """Decline the call unless the variable `name` has exactly the class of the example."""
        self.require(f"type({name}) is {self.constant(type(example))}")

    def require_equal(self, expression: str, expected: object) -> None:
        """Decline the call unless an expression equals `expected`. For a bool, only truth is tested."""
        if expected is False:
            self.require(f"not ({expression})")
        elif expected is True:
            self.require(expression)
        else:
            self.require(f"({expression}) == {self.constant(expected)}")

    def define(self) -> PreparedLauncher:
        """Compile the lines, and return them as a function."""
        body = "".join(f"        {line}\n" for line in self._lines)
        parameters = ", ".join(KernelCall._fields)
        definition = f"def launch({parameters}):\n    try:\n{body}    except Exception:\n        return False\n"
        namespace: dict[str, Any] = dict(self._constants)
        exec(_compiled(definition, "exec"), namespace)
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


# The arguments


class _ArgumentEmitter:
    """Generates the lines that recognise each argument, and collects the fields to pack."""

    def __init__(self, text: _LauncherText, arguments: BoundArguments) -> None:
        self._text = text
        self._arguments = arguments
        self._fields = _PackedFields(len(arguments.data))
        self._values = {value.path: value for value in arguments.values}
        self._defaults: dict[Path, str] = {}
        # The first array of each framework decides the device and the stream, so it must be there in every call.
        self._first_arrays: dict[Framework, Path] = {}
        for path, array in arguments.arrays.items():
            if array.framework:
                self._first_arrays.setdefault(array.framework, path)
        self._names: dict[Path, str] = {path: f"argument_{path[0]}" for path in self._values if len(path) == 1}

    def emit(self) -> _PackedFields:
        """Generate the lines for all the arguments, and return the fields to pack."""
        self._text.add(f"[{', '.join(self._names.values())}] = arguments")
        # The classes come first, because they are the quickest way to find that a call is for another launcher.
        for value in self._arguments.values:
            self._emit_class(value)
        for path, converted in self._arguments.converted.items():
            self._emit_conversion(self._values[path], converted)
        return self._fields

    def _emit_class(self, value: ArgumentValue) -> None:
        """Take a value out of its dict or list, and require its class. A dict or a list must have the same parts."""
        text = self._text
        if len(value.path) > 1:
            self._names[value.path] = self._emit_access(value.path[:-1], value.path[-1])
        name = self._names[value.path]
        if not self._example_for_optional(value):
            text.require_class(name, value.given)
        if not value.is_split:
            return
        if isinstance(value.given, Mapping) and type(value.given) is not dict:
            # Indexing another kind of mapping, such as a defaultdict, may invent a member that is missing.
            text.require_equal(f"{name}.keys()", frozenset(value.given))
        else:
            text.require_equal(f"len({name})", len(value.given))

    def _example_for_optional(self, value: ArgumentValue) -> Path | None:
        """Return the path of the array that later values of an optional pointer must be like, unless they are None.

        A pointer is optional if it was given a framework's array or None, and is not that framework's first array.
        For any other value, return None. Letting one launcher take both an array and None keeps a kernel with six
        optional tensors from needing 64 launchers.
        """
        if not isinstance(value.converter, converters.PointerConverter) or value.path in self._first_arrays.values():
            return None
        if value.given is None:
            return next(iter(self._first_arrays.values()), None)
        array = self._arguments.arrays.get(value.path)
        return value.path if array and array.framework else None

    def _emit_access(self, parent: Path, key: object) -> str:
        """Return the name of a variable that holds a member or an item of the value at `parent`."""
        container = self._values[parent].given
        if not isinstance(container, Mapping) or key in container:
            return self._text.variable(f"{self._names[parent]}[{self._text.constant(key)}]")
        # As on the full path, a defaultdict is asked once for all its missing members.
        if parent not in self._defaults:
            self._defaults[parent] = self._text.variable(f"{self._names[parent]}.default_factory()")
        return self._defaults[parent]

    def _emit_conversion(self, value: ArgumentValue, converted: Converted) -> None:
        """Generate the quickest lines that check a value which has no parts, and add its field."""
        name = self._names[value.path]
        if like := self._example_for_optional(value):
            address = self._text.variable("0")
            with self._text.only_if(f"{name} is not None"):
                self._text.require_class(name, self._values[like].given)
                self._text.add(f"{address} = {self._emit_known_array(value, like)}")
            self._fields.add(value.offset, "Q", address)
        elif converted.array and arrays.known_class_of(arrays.unwrap_strided(value.given)):
            address = self._emit_known_array(value, like=value.path)
            self._fields.add(value.offset + value.converter.address_offset, "Q", address)
        elif code := _format_code(value):
            self._fields.add(value.offset, code, name)
        elif _is_plain_address(value):
            self._text.require(f"{name} >= {converters.LOWEST_ADDRESS} or {name} == 0")
            self._fields.add(value.offset, "Q", name)
        elif value.given is not None:
            # None leaves its bytes at zero. Any other value goes through its converter again.
            convert = functools.partial(_convert_again, value.converter, _placement(converted.array))
            data = self._text.variable(f"{self._text.constant(convert)}({name})")
            if isinstance(value.converter, structs.BitFieldConverter):
                self._fields.add_bit_field(value.offset, data)
            else:
                self._fields.add(value.offset, f"{len(converted.data)}s", data)

    def _emit_known_array(self, value: ArgumentValue, like: Path) -> str:
        """Require a value to be an array like the array at the path `like`. Return the name of its address."""
        text, converter, given = self._text, value.converter, self._names[value.path]
        is_view = isinstance(converter, structs.ViewConverter)
        array = arrays.unwrap_strided(self._values[like].given)
        known = arrays.known_class_of(array)
        assert known is not None
        if isinstance(self._values[like].given, strided):
            example = _KnownArray(text, known, text.variable(f"{given}.array"), array)
            text.require_class(example.name, array)
            # The full path refuses an array whose strides cannot be read, such as a nested tensor.
            text.add(example.expression(known.layout))
        else:
            example = _KnownArray(text, known, given, array)
            if known.is_contiguous and not is_view:
                text.require(example.expression(known.is_contiguous))
        example.require_traits_and_device(contexts.device_of(self._arguments.arrays[like]))
        if converter.alignment > 1:
            text.require(f"not {example.address} & {converter.alignment - 1}")

        # The converter itself checks each new dtype. For a view, it also checks each new shape and packs it.
        convert = functools.partial(_bytes_around_address, converter)
        if is_view:
            key = text.variable(f"({example.elements}, {example.expression(known.layout)})")
            around = text.variable(text.remembered(convert, key, given))
            end = converter.address_offset + POINTER_SIZE
            self._fields.add(value.offset, f"{converter.address_offset}s", f"{around}[0]")
            self._fields.add(value.offset + end, f"{converter.size - end}s", f"{around}[1]")
        elif known.elements:
            is_accepted = text.remembered(convert, example.elements, given)
            if like == value.path:
                as_before = text.constant(example.evaluate(known.elements))
                is_accepted = f"{example.elements} is {as_before} or {is_accepted}"
            text.require(is_accepted)
        return example.address


class _PackedFields:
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
        """Merge the bytes of an expression into the buffer at this offset, after the other fields are packed."""
        self._bit_fields.append((offset, expression))

    def emit_packing(self, text: _LauncherText, buffer: str, config: str) -> None:
        """Generate the lines that fill `buffer` with the launch's `config` and the arguments. Gaps become zeros."""
        layout, expressions, end = LAUNCH_CONFIG.format, [config], 0
        for offset, code, expression in sorted(self._packed):
            if offset < end:
                raise ValueError("A member lies in the padding of a struct that was given as bytes.")
            layout += f"{offset - end}x{code}"
            expressions.append(expression)
            end = offset + struct.calcsize(f"<{code}")
        pack = struct.Struct(f"{layout}{self._size - end}x").pack_into
        text.add(f"{text.constant(pack)}({buffer}, 0, {', '.join(expressions)})")
        for offset, expression in self._bit_fields:
            text.add(f"{text.constant(structs.add_bits)}({buffer}, {LAUNCH_CONFIG.size + offset}, {expression})")


class _KnownArray:
    """An array of a `KnownClass`, which is `example` now, and the variable called `name` in the launcher.

    `address` and `elements` are the names of the launcher's variables for those two expressions.
    """

    def __init__(self, text: _LauncherText, known: KnownClass, name: str, example: object) -> None:
        self._text = text
        self._known = known
        self._example = example
        self.name = name
        self.address = text.variable(known.address.format(x=name))
        self.elements = text.variable(known.elements.format(x=name)) if known.elements else "None"

    def expression(self, template: str) -> str:
        """Return one of the class's expressions as the launcher spells it."""
        return template.format(x=self.name, address=self.address, elements=self.elements)

    def evaluate(self, template: str) -> object:
        """Return the value that one of the class's expressions has for the example."""
        address, elements = self._known.address.format(x="x"), (self._known.elements or "").format(x="x")
        return eval(_compiled(template.format(x="x", address=address, elements=elements), "eval"), {"x": self._example})

    def require_traits_and_device(self, device: int | None) -> None:
        """Decline the call unless the array has the example's traits and is on the same device."""
        traits = list(self._known.traits)
        # Managed, pinned and empty memory is on no GPU, whatever its array says.
        if self._known.device and device is not None:
            traits.append(self._known.device)
        else:
            self._text.require_equal(f"{self._text.constant(contexts.device_at)}({self.address})", device)
        for trait in traits:
            self._text.require_equal(self.expression(trait), self.evaluate(trait))


def _bytes_around_address(converter: Converter, array: object) -> tuple[bytes, bytes]:
    """Convert an array. Return the bytes before and after its address, which in a view hold the shape and strides."""
    data = converter.convert(array, None).data
    return data[: converter.address_offset], data[converter.address_offset + POINTER_SIZE :]


def _format_code(value: ArgumentValue) -> str | None:
    """Return the `struct` module's code that checks and packs this number, or None if its converter is needed."""
    if isinstance(value.converter, converters.NumberConverter):
        cls: type = type(value.given)
        return numerics.format_code(value.converter.element, cls)
    return None


def _is_plain_address(value: ArgumentValue) -> bool:
    """Detect an int that is given for a pointer, and that is taken without asking the driver."""
    is_pointer = isinstance(value.converter, converters.PointerConverter | converters.UnknownConverter)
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


# The grid, the block and the other keywords


def _emit_grid(text: _LauncherText, example: object) -> str:
    """Generate the lines that check the grid. Return its three lengths, with commas between them."""
    lengths = _emit_lengths(text, "grid", example)
    for length, largest in zip(lengths, shapes.LARGEST_GRID, strict=False):
        text.require(f"0 < {length} <= {largest}")
    return ", ".join([*lengths, "1", "1"][:3])


def _emit_blocks(text: _LauncherText, call: KernelCall, grid: str, function: Function) -> tuple[str, str]:
    """Generate the lines for the other keywords but `stream`. Return the names of the packed block and attributes."""
    keywords = {name: getattr(call, name) for name in ("block", "shared_memory", "cluster", "cooperative", "pdl")}
    has_clusters = call.cluster is not None or function.entry.required_cluster
    if has_clusters or not all(given is None or type(given) in (int, bool) for given in keywords.values()):
        _emit_configuration(text, call, grid if has_clusters else "None", function)
    else:
        # Most calls pass the same immutable objects again, so the packed result can be used again too.
        as_before = text.constant(_configure(function, (None, *keywords.values())))
        text.add(f"packed_block, packed_attributes, keep_alive = {as_before}")
        with text.only_if(" or ".join(f"{name} is not {text.constant(given)}" for name, given in keywords.items())):
            _emit_configuration(text, call, "None", function)
    return "packed_block", "packed_attributes"


def _emit_configuration(text: _LauncherText, call: KernelCall, grid: str, function: Function) -> None:
    """Generate the lines that have the full path check and pack those keywords. Only clusters need the `grid` too."""
    block = ", ".join(_emit_lengths(text, "block", call.block))
    _emit_integer(text, "shared_memory", call.shared_memory)
    cluster = "None"
    if call.cluster is None:
        text.require("cluster is None")
    else:
        cluster = ", ".join(_emit_lengths(text, "cluster", call.cluster))
    key = text.variable(f"(({grid}), ({block}), shared_memory, ({cluster}), cooperative, pdl)")
    configuration = text.remembered(functools.partial(_configure, function), key, key)
    # The packed attributes point into `keep_alive`, which another thread may remove from the remembered answers.
    text.add(f"packed_block, packed_attributes, keep_alive = {configuration}")


def _configure(function: Function, keywords: tuple[Any, ...]) -> tuple[bytes, bytes, LaunchConfiguration]:
    """Check and pack a call's keywords as the full path does."""
    grid, block, shared_memory, cluster, cooperative, pdl = keywords
    blocks = shapes.read_blocks(block, shared_memory, cluster)
    shapes.check_flags(cooperative, pdl)
    shapes.check_blocks(function.entry, blocks)
    configuration = function.configure(blocks, cooperative, pdl)
    if grid:
        shapes.check_grid(function.entry, grid, blocks)
    return configuration.packed_block, configuration.packed_attributes, configuration


def _emit_lengths(text: _LauncherText, name: str, example: object) -> list[str]:
    """Return the names of the one to three lengths in a grid, a block or a cluster like the example."""
    if not isinstance(example, tuple | list):
        _emit_integer(text, name, example)
        return [name]
    text.require_class(name, example)
    lengths = [f"{name}_{axis}" for axis in "xyz"[: len(example)]]
    text.add(f"[{', '.join(lengths)}] = {name}")
    for length, example_length in zip(lengths, example, strict=True):
        _emit_integer(text, length, example_length)
    return lengths


def _emit_integer(text: _LauncherText, name: str, example: object) -> None:
    """Generate the lines that make a variable a plain int, or None. 32.0 is an error, although it equals 32."""
    text.require_class(name, example)
    if example is not None and type(example) is not int:
        text.add(f"{name} = {text.constant(operator.index)}({name})")


# The context and the stream


def _emit_context(text: _LauncherText, arguments: BoundArguments, device: int) -> None:
    """Require the current context to be the same, because the launcher's CUfunction is destroyed with its context.

    PyTorch and CuPy do not survive the end of the primary context, so a live array of theirs makes the check needless.
    """
    if any(array.framework for array in arguments.arrays.values()) and contexts.is_in_primary_context(device):
        return
    # Unlike a context's handle, its ID is never reused.
    get_id = text.constant(driver.bindings().cuCtxGetId)
    text.require(f"{get_id}(None)[1] == {text.constant(contexts.current_id())}")


def _emit_stream(text: _LauncherText, call: KernelCall, arguments: BoundArguments, device: int) -> str:
    """Return the name of the launch's stream. All the streams that `contexts.streams_of` would list must be equal."""
    given = arguments.arrays.values()
    handles = [text.constant(stream) for stream in {array.stream for array in given} if stream is not None]
    if call.stream is not None:
        handles.append(_emit_user_stream(text, call.stream, device))
    else:
        text.require("stream is None")
        frameworks = {array.framework for array in given} if given else _emit_default_streams(text, device)
        handles += [f"{text.constant(framework.stream_getter(device))}()" for framework in frameworks if framework]
    handle = text.variable(handles.pop() if handles else str(contexts.DEFAULT_STREAM))
    for other in handles:
        text.require(f"{other} == {handle}")
    return handle


def _emit_user_stream(text: _LauncherText, example: object, device: int) -> str:
    """Generate the lines that read the `stream` keyword, and return the name of its handle."""
    text.require_class("stream", example)
    handle, _ = contexts.read_stream(example)
    if handle >= contexts.LOWEST_HOST_ADDRESS and callable(getattr(example, "__cuda_stream__", None)):
        text.add("_, user_stream = stream.__cuda_stream__()")
        text.require(f"user_stream >= {contexts.LOWEST_HOST_ADDRESS}")
    else:
        text.add(f"user_stream, stream_device = {text.constant(contexts.read_stream)}(stream)")
        text.require(f"stream_device is None or stream_device == {device}")
    return "user_stream"


def _emit_default_streams(text: _LauncherText, device: int) -> list[Framework]:
    """Generate checks that each framework which is now on the default stream, or has not started, is still so.

    This is for a call with no arrays. Return the other frameworks, whose current stream the launch goes on.
    """
    current = contexts.current_streams(device)
    for framework in arrays.FRAMEWORKS:
        if current.get(framework) == contexts.DEFAULT_STREAM:
            text.require(f"not {text.constant(framework.stream_getter(device))}()")
        elif not framework.has_started():
            text.require(f"not {text.constant(framework.has_started)}()")
    return [framework for framework, stream in current.items() if stream != contexts.DEFAULT_STREAM]
