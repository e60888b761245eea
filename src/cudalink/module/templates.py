"""Turn the arrays and the keywords of a call into the name of a template's instance, such as ``scale<float, 4>``.

Nothing here compiles or needs a GPU. The name has the template's arguments up to the last that is given or deduced, and
the compiler supplies the defaults after that.
"""

from __future__ import annotations

import contextlib
import enum
import numbers
import re
import struct
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from cudalink.errors import InputError
from cudalink.formats import cpp_types
from cudalink.formats.kernel_list import LITERAL_DEFAULT, DeclaredKernel, TemplateParameter
from cudalink.kernel import arrays
from cudalink.kernel.errors import READ_ERRORS, UnusableValue, WrongCall
from cudalink.kernel.loading import LAUNCH_KEYWORDS

KeyFunction = Callable[[Sequence[object], Mapping[str, Any]], Hashable]

# This is int64_t, so that a specialisation for int64_t is found.
_INT64 = "long" if struct.calcsize("l") == 8 else "long long"
# The C++ type for each kind of element, by NumPy's name for the element.
_CUDA_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned int",
    "int64": _INT64,
    "uint64": f"unsigned {_INT64}",
    "float16": "__half",
    "bfloat16": "__nv_bfloat16",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "__nv_fp8_e4m3",
    "float8_e5m2": "__nv_fp8_e5m2",
    "float8_e8m0fnu": "__nv_fp8_e8m0",
    "complex64": "cuda::std::complex<float>",
    "complex128": "cuda::std::complex<double>",
}
_PYTORCH_TYPES = _CUDA_TYPES | {
    "float16": "at::Half",
    "bfloat16": "at::BFloat16",
    **{f"float8_{kind}": f"c10::Float8_{kind}" for kind in ("e4m3fn", "e5m2", "e8m0fnu", "e4m3fnuz", "e5m2fnuz")},
    "complex64": "c10::complex<float>",
    "complex128": "c10::complex<double>",
}
# This matches a decimal literal of an integer, and the way in which a demangler writes any integer, such as "(char)7".
_INTEGER = r"(?:\(.*\))?(-?(?:0|[1-9]\d*))[uUlL]*"


class InstanceName(NamedTuple):
    """An instance of a template, or a plain kernel.

    Attributes:
        expression: The name expression, such as "scale<float, 4>".
        settings: The value of each named template parameter, as far as it is known without a compile. A type is given
            by its spelling in C++.
        unknown: The names of the parameters whose values are expressions, such as ``2 * N``, by their positions.
    """

    expression: str
    settings: dict[str, Any]
    unknown: dict[int, str]


class Template:
    """A kernel as its source declares it. A plain kernel counts as a template with no parameters.

    Attributes:
        declared: The declaration.
        key_of: A function of a call's arguments and settings. Calls with equal keys have the same instance, provided
            that one of the calls `has_reliable_key`. It may raise an IndexError, and the key may not be hashable.
    """

    def __init__(self, declared: DeclaredKernel, *, uses_pytorch: bool) -> None:
        self.declared = declared
        self._parameters = declared.template_parameters
        self._types = _PYTORCH_TYPES if uses_pytorch else _CUDA_TYPES
        self._names = [parameter.name for parameter in self._parameters if parameter.name]
        self._deducing = sorted(position for parameter in self._parameters for position in parameter.deduced_from)
        parts = ["*settings.items()" if self.can_compare_by_equality(self._names) else "repr(settings)"]
        parts += (
            f"getattr(arguments[{position}], 'dtype', type(arguments[{position}]))" for position in self._deducing
        )
        # Every call needs its key, and this function takes half as long as a loop.
        self.key_of: KeyFunction = eval(f"lambda arguments, settings: ({', '.join(parts)},)")

    def can_compare_by_equality(self, names: Collection[str]) -> bool:
        """Return whether settings of these names are the same in C++ whenever they are equal in Python.

        That is not so for ``auto N``, to which True and 1 are different arguments.
        """
        return not any(_may_be_float(parameter) for parameter in self._parameters if parameter.name in names)

    def has_reliable_key(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> bool:
        """Return whether a valid call's key can be stored, and has all that decides the call's instance."""
        try:
            hash(self.key_of(arguments, settings))
        except (IndexError, TypeError):
            return False
        return all(type(arguments[at]) in (int, type(None)) or hasattr(arguments[at], "dtype") for at in self._deducing)

    def instance_for(self, arguments: Sequence[object] | None, settings: Mapping[str, Any]) -> InstanceName:
        """Return the instance for a call's arguments and keywords. With None for `arguments`, nothing is deduced.

        Raise an InputError that shows the template.
        """
        try:
            self._check_names_and_count(arguments, settings)
            return self._name_instance([self._value_of(found, arguments, settings) for found in self._parameters])
        except WrongCall as wrong:
            raise self.error(str(wrong)) from wrong.__cause__

    def error(self, problem: str) -> InputError:
        """Return the error for a wrong call, which shows the declaration."""
        return InputError(f"{problem}.\nThe kernel is {self.declared.declaration}.")

    def _check_names_and_count(self, arguments: Sequence[object] | None, settings: Mapping[str, Any]) -> None:
        known = self._names
        for name in settings:
            if name not in known:
                choices = f"Its template parameters are {', '.join(known)}" if known else "It is not a template"
                raise WrongCall(
                    f"{self.declared.name} has no template parameter '{name}'. {choices}. The kernel's own arguments "
                    f"are passed by position, and the other keywords are {', '.join(LAUNCH_KEYWORDS)}"
                )
        count = self.declared.parameter_count
        if arguments is not None and self._parameters and count not in (None, len(arguments)):
            raise WrongCall(
                f"{self.declared.name} takes {count} argument{'s' * (count != 1)}, and got {len(arguments)}"
            )

    def _value_of(
        self, parameter: TemplateParameter, arguments: Sequence[object] | None, settings: Mapping[str, Any]
    ) -> Any:
        """Return a parameter's setting, which is a tuple for a pack. Return None if the default applies."""
        passed = arguments or ()
        elements = {
            position: element
            for position in parameter.deduced_from
            if position < len(passed) and (element := _element_of_argument(position, passed[position]))
        }
        if parameter.name in settings:
            return self._given_value(parameter, settings[parameter.name], elements)
        if elements:
            return self._deduced_type(parameter, elements)
        if parameter.default is None and not parameter.is_pack:
            raise WrongCall(_explain_missing(parameter, has_arguments=arguments is not None))
        return None

    def _given_value(self, parameter: TemplateParameter, given: object, elements: Mapping[int, str]) -> Any:
        """Return the setting for a keyword. `elements` has those of the arrays that are passed for the parameter."""
        if parameter.is_pack:
            items = given if isinstance(given, tuple | list) else [given]
            return tuple(self._read_setting(parameter, item) for item in items)
        value = self._read_setting(parameter, given)
        numeric = cpp_types.numeric_type(value) if isinstance(value, str) else None
        # A type of one byte also takes other elements. The Kernel checks those, and any type that is not known here.
        if numeric and cpp_types.size_of(numeric.element) > 1:
            for position, element in elements.items():
                if element not in (numeric.element, numeric.as_complex):
                    raise WrongCall(
                        f"{parameter.name} is given as {value}, and argument {position + 1} holds {element}"
                    )
        return value

    def _deduced_type(self, parameter: TemplateParameter, elements: Mapping[int, str]) -> str:
        (first, element), *others = elements.items()
        for position, other in others:
            if other != element:
                raise WrongCall(
                    f"{parameter.name} cannot be deduced, because argument {first + 1} holds {element} and argument "
                    f"{position + 1} holds {other}. Convert one of them"
                )
        if element not in self._types:
            raise WrongCall(
                f"{parameter.name} cannot be deduced, because argument {first + 1} holds {element}, for which cudalink "
                f'knows no C++ type. Name the type, as in {parameter.name}="MyType"'
            )
        return self._types[element]

    def _read_setting(self, parameter: TemplateParameter, given: object) -> bool | int | float | str:
        """Return a keyword's value as a plain number, or as C++."""
        if isinstance(given, enum.Enum):
            given = given.value
        if isinstance(given, str) and given.strip():
            return given.strip()
        if element := element_of_dtype(given):
            if element not in self._types:
                raise WrongCall(f"{parameter.name} is {given}, for which cudalink knows no C++ type. Pass a str of C++")
            return self._types[element]
        if parameter.is_type:
            raise WrongCall(f'{parameter.name} is {given!r}, and must be a type: a dtype, or C++ such as "float"')
        if arrays.is_numpy_scalar(given):
            given = given.item()  # type: ignore[attr-defined]
        if isinstance(given, bool) or (isinstance(given, float) and _may_be_float(parameter)):
            return given
        if isinstance(given, numbers.Integral) or (isinstance(given, float) and given.is_integer()):
            return int(given)
        raise WrongCall(f'{parameter.name} is {given!r}, and must be an int, a bool, or C++ such as "Mode::Fast"')

    def _name_instance(self, values: Sequence[Any]) -> InstanceName:
        """Return the instance whose parameters have these values. None stands for a default."""
        if not self._parameters:
            return InstanceName(self.declared.name, {}, {})
        count = max((position + 1 for position, value in enumerate(values) if value is not None), default=0)
        arguments: list[str] = []
        settings: dict[str, Any] = {}
        unknown = {}
        for position, (parameter, value) in enumerate(zip(self._parameters, values, strict=True)):
            if position < count:
                arguments.append(_default_as_cpp(parameter, arguments) if value is None else _as_cpp(parameter, value))
            if not parameter.name:
                continue
            setting = _value_of_default(parameter) if value is None else value
            if setting is not None:
                settings[parameter.name] = setting
            if setting is None or (isinstance(setting, str) and _is_a_number(parameter)):
                unknown[position] = parameter.name
        return InstanceName(f"{self.declared.name}<{', '.join(filter(None, arguments))}>", settings, unknown)


def _is_a_number(parameter: TemplateParameter) -> bool:
    """Detect a parameter whose type is plainly an integer or a bool, such as ``unsigned`` or ``int64_t``."""
    return re.search(r"\b(bool|char|short|int|long|unsigned|size_t|u?int\d+_t)$", parameter.value_type) is not None


def _may_be_float(parameter: TemplateParameter) -> bool:
    """Detect a parameter that is declared as a float, which C++20 allows, or that takes the type of its argument."""
    return not {"float", "double", "auto"}.isdisjoint(parameter.value_type.split())


def literal_value(spelling: str) -> bool | int | None:
    """Return the value of a bool or a decimal integer in C++, or None for any other text."""
    if spelling in ("true", "false"):
        return spelling == "true"
    number = re.fullmatch(_INTEGER, spelling)
    return int(number[1]) if number else None


def _value_of_default(parameter: TemplateParameter) -> Any:
    """Return the setting that a default gives, or None if only the compiler can work that out."""
    if parameter.is_pack:
        return ()
    default = parameter.default or ""
    if parameter.is_type:
        return default if cpp_types.numeric_type(default) else None
    return literal_value(default.replace(" ", "")) if _is_a_number(parameter) and "(" not in default else None


def _default_as_cpp(parameter: TemplateParameter, earlier: Sequence[str]) -> str:
    """Return the template argument that stands for a parameter's default, after the `earlier` arguments."""
    if parameter.is_pack:
        return ""
    if parameter.default_struct:
        return f"{parameter.default_struct.name}<{', '.join(earlier)}>::value"
    if parameter.default and re.fullmatch(LITERAL_DEFAULT, parameter.default):
        return parameter.default.replace("- ", "-")
    raise WrongCall(
        f"{parameter.name or 'A parameter'} has to be given, because a later parameter is given, and its default "
        "uses a name that the file declares again after the kernel"
    )


def _as_cpp(parameter: TemplateParameter, value: Any) -> str:
    """Return a setting as a template argument, or for a pack as several."""
    if isinstance(value, tuple):
        return ", ".join(_as_cpp(parameter, item) for item in value)
    if isinstance(value, int) and parameter.enumeration:
        return f"({parameter.enumeration}){int(value)}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and parameter.value_type == "float":
        return f"(float){value}"
    if isinstance(value, str) and _is_a_number(parameter):
        return f"({value})"
    return str(value)


def _explain_missing(parameter: TemplateParameter, *, has_arguments: bool) -> str:
    """Return the message for a parameter that has no value."""
    if not parameter.name:
        return 'A template parameter has no name and no default. Write the whole name, as in ops["scale<float>"]'
    if has_arguments and parameter.name in LAUNCH_KEYWORDS:
        return (
            f"The template parameter {parameter.name} has the name of a launch's keyword. Rename it, or call "
            f".instance({parameter.name}=...) to get the Kernel"
        )
    if has_arguments and parameter.deduced_from:
        return (
            f"{parameter.name} is not given, and cannot be deduced, because argument {parameter.deduced_from[0] + 1} "
            f'is not an array with a dtype. Pass it as a keyword, as in {parameter.name}="float"'
        )
    example = '"float"' if parameter.is_type else "1"
    return f"{parameter.name} is not given, and has no default. Pass it as a keyword, as in {parameter.name}={example}"


def _element_of_argument(position: int, value: object) -> str | None:
    """Return NumPy's name for an array's elements, or None for an address, None or plain memory."""
    if element := element_of_dtype(getattr(value, "dtype", None)):
        return element
    try:
        array = arrays.read_array(value, None, any_strides=True)
    except UnusableValue as refused:
        raise WrongCall(f"Argument {position + 1} {refused}") from None
    except READ_ERRORS as error:
        raise WrongCall(f"Argument {position + 1} cannot be read: {error!r}") from error
    return array.element if array else None


def element_of_dtype(dtype: object) -> str | None:
    """Return NumPy's name for a dtype of PyTorch, NumPy, CuPy or JAX, or None if the value is no dtype."""
    if "torch" in sys.modules and type(dtype).__module__ == "torch" and type(dtype).__name__ == "dtype":
        return arrays.element_of_torch(dtype)
    numpy = sys.modules.get("numpy")
    if numpy is None:
        return None
    # JAX's types, such as jax.numpy.float32, are classes that have a dtype.
    if isinstance(dtype, type):
        is_numpys = issubclass(dtype, numpy.generic) or isinstance(getattr(dtype, "dtype", None), numpy.dtype)
        # An abstract class, such as numpy.floating, is no dtype.
        with contextlib.suppress(TypeError):
            return str(numpy.dtype(dtype).name) if is_numpys else None
    return str(dtype.name) if isinstance(dtype, numpy.dtype) else None
