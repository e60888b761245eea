"""Let torch.compile put a launch into its graph, as a call of a generic operator such as ``cudalink::launch_1``.

torch.compile's tracer, Dynamo, interprets Python with symbolic values, and cannot follow a call into the driver. So
while Dynamo is tracing, a kernel's `__call__` goes to `trace_call` instead of launching. That function

1. takes the tensors and the numbers out of the arguments, and describes the rest as a constant *layout*;
2. asks the kernel's signature which of the tensors may be written;
3. saves a `_TracedCall` under a key, and calls the operator with that key, the tensors and the numbers.

When the graph runs, the operator puts the arguments together again, and makes an ordinary call with all its checks.

A graph contains only the call's key, its numbers, and its written and read tensors. PyTorch's cache key includes all of
those, so an edited kernel cannot meet a stale graph. In a running process, Dynamo guards on the kernel's `_handle`,
which no other object has.

The operator's only visible effect is on the written tensors, so the compiler may reorder it, or remove it if nothing
reads those tensors. That would be wrong for a kernel that uses a ``__device__`` variable. PyTorch can keep operators in
order, but only operators that write no argument. So such a launch stands between two calls of the ordered operator
``cudalink::fence``, and is tied to both by a dummy tensor that it claims to write.

A launch that a graph cannot describe, such as a launch on a plain address, has an *obstacle*. It breaks the graph.

Dynamo interprets the functions in the first half of this file, so they use only plain Python. It really runs the
functions that are marked `_run_while_tracing`. cudalink never imports PyTorch: whoever traces has imported it.
"""

from __future__ import annotations

import collections
import enum
import functools
import hashlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from cudalink.errors import CUDAError, InputError
from cudalink.formats.cpp_types import POINTER_SIZE, Struct
from cudalink.kernel.arrays import ELEMENTS_OF_TABLES, ArrayStandIn, element_of_torch, strided, unwrap_strided
from cudalink.kernel.errors import WrongCall
from cudalink.kernel.loading import LAUNCH_KEYWORDS

if TYPE_CHECKING:
    from cudalink.kernel.kernel import KernelLauncher
    from cudalink.kernel.signature import ArgumentValue

_Function = TypeVar("_Function", bound=Callable[..., Any])
# A value without its tensors and numbers: a tuple of the value's kind, and what else is needed to build it again.
_Layout = tuple[Any, ...]
# The template's settings as pairs of a name and a value. Dynamo takes a tuple as a constant more readily than a dict.
SettingItems = tuple[tuple[str, Any], ...]

# The operator takes integers of 64 bits with a sign.
_INTEGER_LIMIT = 1 << 63
# With this key, the operator does nothing.
_NO_CALL = ""
_NOT_CONSTANT = object()
_ONLY_PLAIN_VALUES = "A graph can pass only tensors, Python's own numbers, None, bytes, and tuples and dicts of those"

_lock = threading.Lock()
_by_handle: weakref.WeakValueDictionary[str, Traceable] = weakref.WeakValueDictionary()
_handles_made: collections.Counter[str] = collections.Counter()
# A graph can outlive the kernel's last reference, as in a backward pass. So these are kept until the process ends.
_traced_calls: dict[str, _TracedCall] = {}
_found_kernels: set[Traceable] = set()


class Traceable:
    """The base class of the objects that traced code may use. Dynamo knows such an object by its `_handle`.

    The handle is made of a label, a digest of the object's contents, and a count of the earlier objects with both of
    those. So it is unique in the process, and is the same in the next run of an unchanged program, whose graphs are
    then found in PyTorch's caches.
    """

    def __init__(self, label: str, contents: bytes) -> None:
        stem = f"{label} {hashlib.sha256(contents).hexdigest()[:12]}"
        with _lock:
            _handles_made[stem] += 1
            self._handle = f"{stem} {_handles_made[stem]}"
            _by_handle[self._handle] = self

    def _launchers_of_call(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> list[KernelLauncher]:
        """Return the launcher of each Kernel that a call may launch. Raise if the call is wrong."""
        raise NotImplementedError

    def _settings_of_call(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """Return each mapping that a call may pass to a function which was given as `grid`, for example."""
        raise WrongCall("A Kernel's grid, block and shared_memory cannot be functions")


def _run_while_tracing(function: _Function) -> _Function:
    """Mark a function for Dynamo to run, and not to interpret. Its arguments must be constants, and so is its result.

    This is what ``torch.compiler.assume_constant_result`` does.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# The code that Dynamo interprets


def is_traced() -> bool:
    """Detect that torch.compile is tracing the caller."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def untraced(function: _Function) -> _Function:
    """Wrap a function so that torch.compile breaks its graph there, and runs the function as plain Python."""
    wrapped: _Function = sys.modules["torch"].compiler.disable(function)
    return wrapped


def call_at_trace_time(owner: Any, method: str, *arguments: object, **keywords: object) -> Any:
    """Call a method of a Traceable now, and give its result to the traced code. It is for a lookup such as `ops.k`."""
    constants = _as_constant((arguments, tuple(keywords.items())))
    if constants is _NOT_CONSTANT:
        message = f"cudalink cannot trace this call of {method}. Make the call outside the compiled function"
        sys.modules["torch"]._dynamo.graph_break(msg=message)
        return untraced(_call_method)(owner._handle, method, arguments, keywords)
    kind, result = _try_method(owner._handle, method, *constants)
    if kind == "error":
        # The method fails again outside the graph, where the user gets its own error.
        return untraced(_call_method)(owner._handle, method, arguments, keywords)
    return _FoundKernel(result) if kind == "handle" else result


class _FoundKernel:
    """Stands for a kernel that was looked up in traced code. Dynamo can take only its handle as a constant."""

    def __init__(self, handle: str) -> None:
        self._handle = handle

    def __call__(self, /, *arguments: object, **keywords: Any) -> None:
        if not is_traced():
            _call_method(self._handle, "__call__", arguments, keywords)
            return
        launch = {name: value for name, value in keywords.items() if name in LAUNCH_KEYWORDS}
        settings = {name: value for name, value in keywords.items() if name not in LAUNCH_KEYWORDS}
        trace_call(self, arguments, launch, settings)

    def instance(self, /, **settings: object) -> Any:
        return call_at_trace_time(self, "instance", **settings)

    def tune(self, /, **keywords: Any) -> Any:
        return call_at_trace_time(self, "tune", **keywords)

    def __getattr__(self, name: str) -> Any:
        return untraced(_call_method)(self._handle, "__getattribute__", (name,), {})


def trace_call(kernel: Any, arguments: tuple[object, ...], launch: dict[str, Any], settings: dict[str, Any]) -> None:
    """Put a call of a Traceable kernel into the graph, or break the graph if the call has an obstacle.

    `launch` has the keywords of a launch, such as `grid`, and `settings` has the values of template parameters.
    """
    obstacle = _add_to_graph(kernel._handle, arguments, launch, settings)
    if obstacle:
        sys.modules["torch"]._dynamo.graph_break(msg=f"cudalink cannot trace this launch. {obstacle}")
        untraced(_call_method)(kernel._handle, "__call__", arguments, {**launch, **settings})


def _add_to_graph(handle: str, arguments: tuple[object, ...], launch: dict[str, Any], settings: dict[str, Any]) -> str:
    """Do the work of `trace_call`, and return "". If the call has an obstacle, only return that."""
    torch = sys.modules["torch"]
    if launch.get("stream") is not None:
        return "A graph chooses its own streams, so the call cannot have stream="
    values: dict[str, list[Any]] = {"tensor": [], "int": [], "float": [], "unknown": []}
    layout = _take_apart(arguments, values)
    setting_items = _as_constant(tuple(settings.items()))
    if values["unknown"] or setting_items is _NOT_CONSTANT:
        return _ONLY_PLAIN_VALUES
    functions = tuple(name for name, value in launch.items() if callable(value))
    obstacle, is_written, uses_variables, variants = _inspect_call(handle, layout, setting_items, bool(functions))
    if obstacle:
        return obstacle

    # A function may use symbolic shapes, so it is traced here. A tuned kernel chooses its variant only when the graph
    # runs, so the graph computes the function's result for every variant.
    results = {name: [launch[name](dict(variant)) for variant in variants] for name in functions}
    given = {name: value for name, value in launch.items() if value is not None}
    launch_layout = _take_apart({**given, **results}, values)
    tensors = values["tensor"]
    if values["unknown"] or len(tensors) > len(is_written):
        return "The grid, the block and the other keywords of a launch have to be Python's own ints"
    key = _save_call(handle, layout, launch_layout, setting_items, is_written, functions, variants)
    written = [tensor for index, tensor in enumerate(tensors) if is_written[index]]
    read = [tensor for index, tensor in enumerate(tensors) if not is_written[index]]
    _keep_aliases_together(written)
    if uses_variables:
        token = torch.ops.cudalink.fence.default(torch.empty(1, device=tensors[0].device if tensors else "cuda"))
        _call_operator(key, [*written, token], read, values["int"], values["float"])
        torch.ops.cudalink.fence.default(token)
    else:
        _call_operator(key, written, read, values["int"], values["float"])
    return ""


def _call_operator(key: str, written: list[Any], read: list[Any], integers: list[int], floats: list[float]) -> None:
    operator = getattr(sys.modules["torch"].ops.cudalink, _name_of_operator(len(written)))
    operator.default(key, read, integers, floats, *written)


def _keep_aliases_together(written: list[Any]) -> None:
    """Make sure that written tensors which share their memory also share it in the compiled graph.

    If such a tensor has not been computed into memory yet, Inductor gives the operator a separate copy for each
    argument, and then loses what was written to all but the last copy. An earlier write puts the tensor into memory.
    """
    bases = [tensor if tensor._base is None else tensor._base for tensor in written]
    for index, base in enumerate(bases):
        if sum(base is other for other in bases[:index]) == 1:
            _call_operator(_NO_CALL, [base], [], [], [])


def _take_apart(value: Any, values: dict[str, list[Any]]) -> _Layout:
    """Return the layout of a value, and append its tensors and numbers to `values`. `_put_together` is the reverse."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        values["tensor"].append(value)
        return ("tensor", value.dtype)
    if isinstance(value, strided):
        return ("strided", _take_apart(value.array, values))
    if isinstance(value, (tuple, list)):
        return ("tuple", tuple(_take_apart(item, values) for item in value))
    if isinstance(value, dict):
        members = tuple((name, _take_apart(item, values)) for name, item in value.items())
        if not isinstance(value, collections.defaultdict) or value.default_factory is None:
            return ("dict", members)
        if value.default_factory is int:
            return ("defaultdict", members)
    if value is None or isinstance(value, (bool, complex, bytes)):
        return ("constant", _as_constant(value) if isinstance(value, bool) else value)
    if isinstance(value, enum.IntEnum):
        return ("constant", value.value)
    if isinstance(value, int):
        is_known_to_be = torch.fx.experimental.symbolic_shapes.statically_known_true
        if is_known_to_be(value >= _INTEGER_LIMIT) or is_known_to_be(value < -_INTEGER_LIMIT):
            return ("constant", value)
        values["int"].append(value)
        return ("int",)
    if isinstance(value, float):
        values["float"].append(value)
        return ("float",)
    values["unknown"].append(None)
    return ("unknown",)


def _as_constant(value: Any) -> Any:
    """Return a value as a constant, or `_NOT_CONSTANT`. The graph becomes specific to a symbolic number's value."""
    torch = sys.modules["torch"]
    if isinstance(value, (tuple, list, range)):
        items = tuple(_as_constant(item) for item in value)
        return _NOT_CONSTANT if any(item is _NOT_CONSTANT for item in items) else items
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, (bool, int, float)):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return value if value is None or isinstance(value, (str, torch.dtype)) else _NOT_CONSTANT


# The code that really runs, while Dynamo traces


def _call_method(handle: str, method: str, arguments: Sequence[object], keywords: Mapping[str, object]) -> Any:
    """Call a method of the object with this handle."""
    return getattr(_by_handle[handle], method)(*arguments, **keywords)


@_run_while_tracing
def _try_method(handle: str, method: str, arguments: tuple[Any, ...], keywords: SettingItems) -> tuple[str, Any]:
    """Call a method. Return "handle" with the handle of the resulting kernel, "value" with a number, or "error"."""
    try:
        result = _call_method(handle, method, arguments, dict(keywords))
    except (CUDAError, AttributeError):
        return "error", None
    if not isinstance(result, Traceable):
        return "value", result
    _found_kernels.add(result)
    return "handle", result._handle


@_run_while_tracing
def _inspect_call(
    handle: str, layout: _Layout, settings: SettingItems, has_functions: bool
) -> tuple[str, tuple[bool, ...], bool, tuple[SettingItems, ...]]:
    """Find out what a graph has to know about a call.

    Returns:
        The call's obstacle or "", whether each tensor may be written, whether the kernel uses variables in global
        memory, and each of the settings that the call's functions may get.
    """
    kernel = _by_handle[handle]
    tensors: list[ArrayStandIn] = []

    def stand_in(kind: str, *details: Any) -> object:
        if kind != "tensor":
            return {"int": 1, "float": 1.0}[kind]
        tensors.append(ArrayStandIn(*details))
        return tensors[-1]

    try:
        arguments = _put_together(layout, stand_in)
        launchers = kernel._launchers_of_call(arguments, dict(settings))
        writable = [value for launcher in launchers for value in _writable_in_graph(launcher, arguments)]
        variants = kernel._settings_of_call(arguments, dict(settings)) if has_functions else []
    except (CUDAError, WrongCall) as obstacle:
        return str(obstacle), (), False, ()
    uses_variables = any(launcher.builds.uses_variables() for launcher in launchers)
    if not writable and not uses_variables:
        return "The kernel writes no tensor and no variable, so a graph cannot know what it does", (), False, ()
    if uses_variables and not _can_order_operators():
        return "The kernel uses a __device__ variable, which needs PyTorch 2.10 or newer", (), False, ()
    written = [unwrap_strided(value.given) for value in writable]
    is_written = tuple(tensor in written for tensor in tensors)
    return "", is_written, uses_variables, tuple(tuple(variant.items()) for variant in variants)


def _writable_in_graph(launcher: KernelLauncher, arguments: Sequence[object]) -> list[ArgumentValue]:
    """Return the values that a call may write. Raise `WrongCall` if it may use memory that is not in its tensors."""
    for value in launcher.signature.values_of(arguments):
        # The members of such a struct are not known. It is aligned like a pointer, and lies in an array of raw words.
        pointee = value.converter.pointer and value.converter.pointer.pointee
        element = element_of_torch(getattr(value.given, "dtype", None))
        if isinstance(pointee, Struct) and pointee.alignment == POINTER_SIZE and element in ELEMENTS_OF_TABLES:
            raise WrongCall(f"The structs in {launcher.signature.describe(value.path)} may hold addresses")
    return launcher.signature.writable_values(arguments, must_see_reads=True)


@_run_while_tracing
def _save_call(handle: str, *fields: Any) -> str:
    """Save a `_TracedCall` with these fields, and return the call's key."""
    key = f"{handle} {hashlib.sha256(repr(fields).encode()).hexdigest()[:12]}"
    with _lock:
        _library()
        _traced_calls[key] = _TracedCall(_by_handle[handle], *fields)
    return key


@_run_while_tracing
def _name_of_operator(count: int) -> str:
    """Return the name of the operator that writes this many tensors, and define that operator if it is new.

    One operator with a list of written tensors would not compile inside ``torch.cond``. ``torch.library.custom_op``
    is not used, because its operators take many times as long to call.
    """
    torch, name = sys.modules["torch"], f"launch_{count}"
    written = "".join(f", Tensor(alias{index}!) written_{index}" for index in range(count))
    with _lock:
        library = _library()
        if not hasattr(torch.ops.cudalink, name):
            schema = f"{name}(str key, Tensor[] read, SymInt[] integers, float[] floats{written}) -> ()"
            # Without the tag, the compiler could pass a tensor with other strides than the user's code gives it.
            library.define(schema, tags=[torch.Tag.needs_exact_strides])
            library.impl(name, _launch, "CompositeExplicitAutograd")
            # As in an eager call, autograd does not see the launch.
            library.impl(name, torch.library.fallthrough_kernel, "Autograd")
            torch.library.register_fake(f"cudalink::{name}", lambda *arguments: None, lib=library)
    return name


@functools.cache
def _library() -> Any:
    """Return the library of cudalink's operators, which starts with the fence. It has to stay alive."""
    torch = sys.modules["torch"]
    library = torch.library.Library("cudalink", "DEF")
    library.define("fence(Tensor token) -> Tensor")
    library.impl("fence", _fence, "CompositeExplicitAutograd")
    torch.library.register_fake("cudalink::fence", _fence, lib=library)
    if _can_order_operators():
        library._register_effectful_op("cudalink::fence", torch.library.EffectType.ORDERED)
    return library


def _can_order_operators() -> bool:
    """Detect PyTorch 2.10 or newer, in which an operator can be declared to have ordered effects."""
    return hasattr(sys.modules["torch"].library.Library, "_register_effectful_op")


# The code that runs with the graph


class _TracedCall(NamedTuple):
    """Everything about a traced call that is not an argument of the operator.

    Attributes:
        kernel: What to call.
        layout: The layout of the arguments.
        launch_layout: The layout of the keywords such as `grid`. A function is replaced by its results for `variants`.
        settings: The values of template parameters.
        is_written: For each tensor, whether it is among the operator's written tensors, or else among the read tensors.
        functions: The names of the keywords that were functions.
        variants: The settings that those functions were called with.
    """

    kernel: Any
    layout: _Layout
    launch_layout: _Layout
    settings: SettingItems
    is_written: tuple[bool, ...]
    functions: tuple[str, ...]
    variants: tuple[SettingItems, ...]


def _launch(key: str, read: list[Any], integers: list[int], floats: list[float], *written: Any) -> None:
    """Carry out the operator: put the arguments together again, and call the kernel."""
    if key == _NO_CALL:
        return
    call = _traced_calls.get(key)
    if call is None:
        raise InputError(f"This graph launches '{key}', but was traced in another process. Compile it in this process.")
    lists = (iter(read), iter(written))
    values: dict[str, Iterator[Any]] = {
        "tensor": (next(lists[is_written]) for is_written in call.is_written),
        "int": iter(integers),
        "float": iter(floats),
    }

    def next_value(kind: str, *details: object) -> object:
        return next(values[kind])

    arguments = _put_together(call.layout, next_value)
    launch = _put_together(call.launch_layout, next_value)
    for name in call.functions:
        launch[name] = functools.partial(_result_for_variant, call.variants, launch[name])
    call.kernel(*arguments, **launch, **dict(call.settings))


def _fence(token: Any) -> Any:
    return token.new_empty(1)


def _result_for_variant(variants: Sequence[SettingItems], results: Sequence[Any], settings: Mapping[str, Any]) -> Any:
    """Stand in for the user's function, whose result for each variant the graph has computed."""
    return results[variants.index(tuple(settings.items()))]


def _put_together(layout: _Layout, next_value: Callable[..., object]) -> Any:
    """Build a value from its layout. `next_value` takes the layout of a tensor or a number, and returns that value."""
    kind = layout[0]
    if kind in ("tensor", "int", "float"):
        return next_value(*layout)
    if kind == "constant":
        return layout[1]
    if kind == "tuple":
        return tuple([_put_together(item, next_value) for item in layout[1]])
    if kind == "strided":
        return strided(_put_together(layout[1], next_value))
    members = {name: _put_together(item, next_value) for name, item in layout[1]}
    return members if kind == "dict" else collections.defaultdict(int, members)
