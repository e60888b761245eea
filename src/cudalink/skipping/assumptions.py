"""Deciding conditions whose answer is not known, such as ``#if TORCH_VERSION_MAJOR > 2`` or ``#if __GNUC__ >= 13``.

The source is preprocessed once for each value that the unknowns could have under nvcc. If the device code is the same
each time, the values do not matter. Otherwise the compile raises, and says how to make them known.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping

from cudalink.errors import CompileError
from cudalink.skipping.declarations import Declaration
from cudalink.skipping.hazards import Hazards
from cudalink.skipping.reading import Reader
from cudalink.skipping.selection import Selection
from cudalink.skipping.unit import Unit
from cudalink.skipping.unknowns import UnknownName, unknowns_in

# Up to this many, every combination of values is tried. With more, each value is tried alone, and the last together.
_MOST_COMBINATIONS = 64
_MOST_ASSUMPTIONS = 300
# A library can change its device code if one of these is defined.
_SWITCH_OF_A_LIBRARY = rb"NDEBUG|(?:__CUDA|_?CCCL|CUB|CUTE|CUTLASS|THRUST)_\w+"

Assumption = frozenset[tuple[str, str]]
"""The key and the value of each unknown that does not have its default."""


def select_under_all(reader: Reader, select: Callable[[Unit], Selection]) -> Selection:
    """Return the selection of the source's device code. Raise if that depends on something unknown."""
    units, unknowns = _distinct_units(reader)
    # If nvcc builds the source at all, an assumption that leads to an error is false.
    possible = [assumption for assumption, unit in units.items() if not (unit.has_error_directive or unit.failure)]
    first, *others = possible or [Assumption()]
    if failure := units[first].failure:
        raise failure
    selection = select(units[first])
    device_code = _device_code_of(selection, unknowns) if others else None
    for other in sorted(others, key=len):
        if _device_code_of(select(units[other]), unknowns) != device_code:
            lines = [f"Compiling '{reader.job.name}' failed."]
            for key in sorted(dict(first ^ other)):
                line, _, remedy = unknowns[key]
                lines.append(f"{line}: device code depends on a condition that only nvcc can decide. {remedy}")
            raise CompileError("\n".join(lines), "")
    return selection


def _distinct_units(reader: Reader) -> tuple[dict[Assumption, Unit], dict[str, UnknownName]]:
    """Return one unit for each way that the preprocessor can take through the source, and all the unknowns on them.

    A branch that is newly taken can have unknowns of its own, so this goes on until no new unknown turns up.
    """
    units: dict[Assumption, Unit] = {}
    ways: set[object] = set()
    tried: set[Assumption] = set()
    unknowns: dict[str, UnknownName] = {}
    while untried := [assumption for assumption in _assumptions(unknowns) if assumption not in tried]:
        tried.update(untried)
        if len(tried) > _MOST_ASSUMPTIONS:
            line, _, remedy = next(iter(unknowns.values()))
            raise CompileError(f"{line}: too many conditions test macros that only nvcc knows. {remedy}", "")
        for assumption in untried:
            unit = reader.read(dict(assumption))
            way = (tuple(unit.reached_directives), unit.failure is None)
            if way not in ways:
                ways.add(way)
                units[assumption] = unit
                unknowns = unknowns_in(unit, reader.job, unknowns)
    return units, unknowns


def _assumptions(unknowns: Mapping[str, UnknownName]) -> Iterator[Assumption]:
    """Yield the assumptions to try. The first leaves every unknown its default."""
    choices = [unknown.values for unknown in unknowns.values()]
    if math.prod(map(len, choices)) <= _MOST_COMBINATIONS:
        for values in itertools.product(*choices):
            yield Assumption((key, value) for key, value in zip(unknowns, values, strict=True) if value is not None)
        return
    yield Assumption()
    for key, unknown in unknowns.items():
        yield from (Assumption([(key, value)]) for value in unknown.values if value is not None)
    yield Assumption((key, unknown.values[-1] or "") for key, unknown in unknowns.items())


def _device_code_of(selection: Selection, unknowns: Mapping[str, UnknownName]) -> list[object]:
    """Return all that the result of the compile depends on, in a form that can be compared."""

    def matters(declaration: Declaration) -> bool:
        is_only_called_by_the_host = selection.is_host_function(declaration) and not declaration.is_constant
        is_visible = declaration.owner is not None or declaration.name in selection.unevaluated
        return declaration in selection.used.declarations and (is_visible or not is_only_called_by_the_host)

    unit = selection.outline.unit
    tokens = [unit.tokens[index] for kept in filter(matters, selection.kept()) for index in selection.visible(kept)]
    pragmas = (directive.operand for _, directive in unit.reached_directives if directive.name == b"pragma")
    packing = [pragma for pragma in pragmas if pragma.startswith(b"pack")]
    switches = {
        (name, rest)
        for name, rest in unit.definitions
        if re.fullmatch(_SWITCH_OF_A_LIBRARY, name) and name.decode() not in unknowns and not rest.startswith(b"(")
    }
    missing_headers = {header.name for header in unit.headers if header.path is None and header.row is None}
    return [tokens, packing, switches, missing_headers, any(Hazards(selection).messages())]
