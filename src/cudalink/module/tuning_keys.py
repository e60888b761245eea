"""The two keys of a call of a tuned kernel.

- The *key* says which calls share a winner. It is a text, and is the same in every process. `describe_key` makes it.
- The *traits* are the exact dtypes, shapes and device of the arrays. They are many times quicker to read than the key,
  and calls with the same traits and settings have the same key. `traits_of` reads them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from cudalink.kernel import arrays
from cudalink.kernel.arrays import DeviceArray
from cudalink.kernel.errors import READ_ERRORS, UnusableValue, WrongCall
from cudalink.module.results import describe_settings
from cudalink.module.templates import element_of_dtype
from cudalink.toolchain import driver

_SCALARS = (int, float, bool, type(None))


def describe_key(device: int, settings: Mapping[str, Any], passed: Sequence[DeviceArray], own: Sequence[object]) -> str:
    """Return the key of a call, such as "NVIDIA H200; T=float, H=4096; float32[512, 4096]".

    `passed` has the call's arrays. `own` has the result of the user's `key` function, or is empty if there is none.
    """
    if own:
        described = [*(str(array.element) for array in passed), f"key={_as_text(own[0])}"]
    else:
        described = [f"{array.element}{list(map(_power_of_two_from, array.shape))}" for array in passed]
    return "; ".join(filter(None, [_model_of(device), describe_settings(settings), ", ".join(described)]))


def arrays_in(values: Iterable[Any]) -> Iterator[DeviceArray]:
    """Yield the arrays among the values and their members. The Kernel reports any array that cannot be read."""
    for value in values:
        if isinstance(value, Mapping):
            yield from arrays_in(value.values())
        elif isinstance(value, tuple | list):
            yield from arrays_in(value)
        elif arrays.is_array(value):
            with contextlib.suppress(UnusableValue, *READ_ERRORS):
                if array := arrays.read_array(value, None, any_strides=True):
                    yield array


def _power_of_two_from(length: int) -> int:
    """Round a length up to a power of two. 0 stays 0."""
    return length and 1 << (length - 1).bit_length()


def _as_text(value: object) -> str:
    """Return the result of the user's `key` function as a text that is the same in every process."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_as_text, value))})"
    if arrays.is_numpy_scalar(value):
        return _as_text(value.item())  # type: ignore[attr-defined]
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    if element := element_of_dtype(value):
        return element
    raise WrongCall(
        f"key returned a {type(value).__name__}, and must return numbers, strings, dtypes or tuples of those"
    )


@functools.cache
def _model_of(device: int) -> str:
    """Return the name of a GPU's model, such as "NVIDIA H200"."""
    name: bytes = driver.call("cuDeviceGetName", 256, device)
    return name.partition(b"\0")[0].decode().strip()


def traits_of(values: Sequence[Any], with_shapes: bool) -> Hashable:
    """Return the traits of the arrays among the values. Raise a TypeError for an array that cannot be read quickly."""
    return _reader_for(with_shapes, *map(type, values))(values)


@functools.lru_cache(1024)
def _reader_for(with_shapes: bool, *classes: type) -> Callable[[Sequence[Any]], Hashable]:
    """Generate a function without loops that reads the traits of values of these classes."""
    parts = []
    device = "None"
    for position, cls in enumerate(classes):
        value = f"values[{position}]"
        known = arrays.known_class(cls)
        if known and known.elements and known.device:
            parts += [known.elements.format(x=value), f"{value}.shape" if with_shapes else "None"]
            # A Kernel refuses arrays on several devices, so any one array tells the device.
            device = known.device.format(x=value)
        elif cls in _SCALARS:
            # This keeps the place, so that (x, None) differs from (None, x).
            parts.append("None")
        else:
            parts.append(f"traits_inside({value}, {with_shapes})")
    text = f"lambda values: ({', '.join([*parts, device])},)"
    reader: Callable[[Sequence[Any]], Hashable] = eval(text, {"traits_inside": _traits_inside})
    return reader


def _traits_inside(value: Any, with_shapes: bool) -> Hashable:
    """Return the traits of any value other than a number or an array of PyTorch's or CuPy's."""
    if isinstance(value, arrays.strided):
        return traits_of([value.array], with_shapes)
    if isinstance(value, Mapping | tuple | list):
        return traits_of(list(value.values() if isinstance(value, Mapping) else value), with_shapes)
    if arrays.is_array(value):
        raise TypeError("The array has to be read in full.")
    return None
