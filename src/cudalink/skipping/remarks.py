"""The lines that skipping adds to a log, and the warnings that it takes out."""

import re
from collections import defaultdict
from collections.abc import Iterator

from cudalink.backends.explain import diagnostics
from cudalink.formats.text import decode_log
from cudalink.nvcc import UNLIKE_NVCC
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.files import Line
from cudalink.skipping.outline import Outline
from cudalink.skipping.selection import Selection
from cudalink.skipping.spaces import Space

_LAUNCHES_SHOWN = 6
_LONGEST_LAUNCH = 100
_UNUSED = (
    r'(?m)^(?P<file>\S.*?)\((?P<line>\d+)\): warning[^:\n]*: (?:function|variable) "(?:[^"\n(]*::)?~?(?P<name>\w+)'
    r'[^"\n]*" was (?:declared but never referenced|set but never used).*\n(?: .*\n|\n)*'
)


def about_templates(selection: Selection, new_tokens: list[bytes]) -> Iterator[str]:
    """Yield a line for each template of a kernel or a device variable of which host code names an instance."""
    outline = selection.outline
    templates: dict[bytes, list[Declaration]] = defaultdict(list)
    explicit = set()
    for declaration in outline.top:
        is_variable = declaration.kind is Kind.VARIABLE and selection.spaces[declaration] is Space.DEVICE
        if declaration.names and (selection.spaces[declaration] is Space.KERNEL or is_variable):
            if declaration.is_template:
                templates[declaration.name].append(declaration)
            elif declaration.is_instance:
                explicit.add(_instance_at(outline, declaration.arguments.start - 1))
    uses: dict[bytes, dict[str, None]] = defaultdict(dict)
    for index, token in enumerate(outline.tokens):
        if token in templates and not new_tokens[index] and outline.at(index - 1) != b".":
            instance = _instance_at(outline, index)
            if instance not in explicit or not _is_named_in_full(outline, index, templates[token]):
                uses[token][instance] = None
    for name, instances in uses.items():
        shown = ", ".join(list(instances)[:_LAUNCHES_SHOWN]) + (
            ", and more" if len(instances) > _LAUNCHES_SHOWN else ""
        )
        template = templates[name][-1]
        yield _remark(
            outline.line_of(template),
            f"any instance of the template {template.qualified_name} that only host code asks for is left out. "
            f"Name those in name_expressions (--name-expression). The host code has: {shown}.",
        )


def _instance_at(outline: Outline, index: int) -> str:
    last = outline.closers.get(index + 1, index) if outline.at(index + 1) == b"<" else index
    text = b" ".join(outline.tokens[index : min(last, index + _LONGEST_LAUNCH) + 1])
    return decode_log(re.sub(rb" (?!\w)|(?<![\w,]) ", b"", text))


def _is_named_in_full(outline: Outline, index: int, templates: list[Declaration]) -> bool:
    """Return whether the spelling here can mean only one instance."""
    template = templates[-1]
    is_alone = sum(declaration.has_body for declaration in templates) == 1 and b"auto" not in outline.words_in(
        template.parameters
    )
    return is_alone and _commas_after(outline, index) == _commas_after(outline, template.tokens.start)


def _commas_after(outline: Outline, index: int) -> int:
    """Count the commas between the angle brackets that follow this token."""
    return outline.tokens[index : outline.closers.get(index + 1, index)].count(b",")


def _remark(line: Line, text: str) -> str:
    return f"{line}: {UNLIKE_NVCC}{text}\n"


def without_noise(log: str, selection: Selection) -> str:
    """Remove the warnings about unused names that only host code used. A local variable keeps its warning."""
    warnings = list(re.finditer(_UNUSED, log))
    if not warnings:
        return log
    outline = selection.outline
    on_line = outline.unit.tokens_on({Line(warning["file"], int(warning["line"])) for warning in warnings})

    def unless_declared_there(warning: re.Match[str]) -> str:
        name = warning["name"].encode()
        indices = on_line[Line(warning["file"], int(warning["line"]))]
        named = (
            declaration
            for declaration in outline.named.get(name, ())
            if declaration.kind is Kind.FUNCTION or declaration.owner is None
        )
        is_declared = any(
            index in (declaration.head if declaration.has_body else declaration.tokens)
            for declaration in named
            for index in indices
        )
        return "" if is_declared else warning[0]

    return diagnostics.without_hint(re.sub(_UNUSED, unless_declared_there, log))
