"""A shortcut for a call that is like one which has passed every check.

It refuses nothing itself. Whatever differs goes the whole way, which gives the same launch or says what is wrong.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from cudalink.gpu import Refused, contexts
from cudalink.gpu.arrays import DeviceArray, Framework
from cudalink.gpu.functions import Function
from cudalink.gpu.parameters import Parameter
from cudalink.gpu.shapes import Shape


class Repeat(NamedTuple):
    """For arguments of the same classes as before. `traits` has those of each array, and None for other arguments."""

    function: Function
    framework: Framework
    parameters: Sequence[Parameter]
    traits: Sequence[object]

    def launch(self, given: Sequence[Any], shape: Shape, cooperative: bool) -> bool:
        """Returns whether it did."""
        function, framework, parameters, all_traits = self
        values: list[Any] = []
        try:
            for value, parameter, traits in zip(given, parameters, all_traits):  # noqa: B905
                if traits is None:
                    values.append(parameter._convert(value, None))
                    continue
                address = framework.address(value)
                if not address or address % parameter._alignment or framework.traits(value) != traits:
                    return False
                values.append(address.to_bytes(8, "little"))
        except (Refused, RuntimeError):
            return False
        if 0 in shape.grid or contexts.current_device() != function.device:
            return False
        function.launch(values, shape, framework.current_stream(function.device), cooperative)
        return True


def repeat_of(
    function: Function, parameters: Sequence[Parameter], given: Sequence[object], arrays: dict[int, DeviceArray]
) -> Repeat | None:
    """None unless the arrays are all of one framework, which so gives the stream."""
    frameworks = {array.framework for array in arrays.values()}
    framework = frameworks.pop() if len(frameworks) == 1 else None
    if framework is None:
        return None
    traits = [framework.traits(value) if position in arrays else None for position, value in enumerate(given, 1)]
    return Repeat(function, framework, parameters, traits)
