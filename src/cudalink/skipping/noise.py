"""The warnings that skipping causes, as for a constant that only host code uses."""

import re

from cudalink.skipping.declarations import Kind
from cudalink.skipping.places import Line
from cudalink.skipping.selection import Fate, Selection

_NAME = r'"(?:[^"\n(]*::)?~?(?P<name>\w+)[^"\n]*"'
_WARNING = r"(?m)^(?P<file>\S.*?)\((?P<line>\d+)\): warning[^:\n]*: %s.*\n(?: .*\n|\n)*"
_UNUSED = _WARNING % rf"(?:function|variable) {_NAME} was (?:declared but never referenced|set but never used)"
_WITHOUT_BODY = _WARNING % rf"(?:missing return statement at end of non-void |)function {_NAME}(?= was ref| has int|$)"


def without_noise(log: str, selection: Selection) -> str:
    if "warning" not in log:
        return log
    places = selection.outline.unit.places
    declared = set()
    without_body = set()
    for one in selection.kept():
        if one.kind is Kind.FUNCTION or one.owner is None:
            lines = {places[index].line for index in (one.head if one.has_body else one.tokens)}
            declared |= {(line, name) for line in lines for name in one.names}
        if selection.is_host_function(one) or selection.fates[one] is Fate.DECLARED:
            without_body.add(one.name)

    def unless_declared_there(warning: re.Match[str]) -> str:
        line = Line(warning["file"], int(warning["line"]))
        return "" if (line, warning["name"].encode()) in declared else warning[0]

    log = re.sub(_UNUSED, unless_declared_there, log)
    log = re.sub(_WITHOUT_BODY, lambda warning: "" if warning["name"].encode() in without_body else warning[0], log)
    return re.sub(r"(?m)^Remark: The warnings can be suppressed.*\n*", "", log)
