"""The warnings that skipping causes, as for a constant that only host code uses."""

import re

from cudalink.backends.explain import diagnostics
from cudalink.skipping.declarations import Kind
from cudalink.skipping.places import Line
from cudalink.skipping.selection import Selection

_UNUSED = (
    r'(?m)^(?P<file>\S.*?)\((?P<line>\d+)\): warning[^:\n]*: (?:function|variable) "(?:[^"\n(]*::)?~?(?P<name>\w+)'
    r'[^"\n]*" was (?:declared but never referenced|set but never used).*\n(?: .*\n|\n)*'
)


def without_noise(log: str, selection: Selection) -> str:
    """A local variable that is never used keeps its warning."""
    if "warning" not in log:
        return log
    places = selection.outline.unit.places
    declared = set()
    for one in selection.kept():
        if one.kind is Kind.FUNCTION or one.owner is None:
            lines = {places[index].line for index in (one.head if one.has_body else one.tokens)}
            declared |= {(line, name) for line in lines for name in one.names}

    def unless_declared_there(warning: re.Match[str]) -> str:
        line = Line(warning["file"], int(warning["line"]))
        return "" if (line, warning["name"].encode()) in declared else warning[0]

    return diagnostics.without_hint(re.sub(_UNUSED, unless_declared_there, log))
