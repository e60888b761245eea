"""Lines for the log, about what may differ from nvcc's result because host code was skipped."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from cudalink.formats.text import decode_log
from cudalink.nvcc import UNLIKE_NVCC, standard
from cudalink.skipping.chains import DoubtfulTest
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.outline import Outline
from cudalink.skipping.places import Line
from cudalink.skipping.selection import IMPLICIT_NAMES, Refusal, Selection
from cudalink.skipping.spaces import Space

_LAUNCHES_SHOWN = 6
_LONGEST_LAUNCH = 100


def about_tests(tests: Iterable[DoubtfulTest]) -> Iterator[str]:
    for place, macro, header in tests:
        home = "cuda.h" if macro == "CUDA_VERSION" else standard.homes_of_global_names().get(macro)
        remedy = f"Include <{home}> for it." if home else "If device code depends on it, set it in define_macro."
        if macro:
            text = f"{macro} is undefined, and the skipped host header <{header}> may define it. {remedy}"
        else:
            text = f"the host header <{header}> is not found, so this test goes the other way."
        yield _remark(place.line, text)


def about_templates(selection: Selection, new_tokens: list[bytes]) -> Iterator[str]:
    """One for each template of a kernel or a device variable that host code names an instance of."""
    outline = selection.outline
    templates: dict[bytes, list[Declaration]] = defaultdict(list)
    explicit = set()
    for one in outline.top:
        is_variable = one.kind is Kind.VARIABLE and selection.spaces[one] is Space.DEVICE
        if one.names and (selection.spaces[one] is Space.KERNEL or is_variable):
            if one.is_template:
                templates[one.name].append(one)
            elif one.is_instance:
                explicit.add(_instance_at(outline, one.arguments.start - 1))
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
    """Whether the spelling here can mean only one instance."""
    template = templates[-1]
    is_alone = sum(one.has_body for one in templates) == 1 and b"auto" not in outline.words_in(template.parameters)
    return is_alone and _commas_after(outline, index) == _commas_after(outline, template.tokens.start)


def _commas_after(outline: Outline, index: int) -> int:
    """Those between the angle brackets that follow this token."""
    return outline.tokens[index : outline.closers.get(index + 1, index)].count(b",")


def about_refusals(selection: Selection) -> Iterator[str]:
    """One for each declaration that has gone, and whose place another may have taken."""
    outline = selection.outline
    spelled = outline.words_in(selection.kept_tokens) | IMPLICIT_NAMES
    qualified = {outline.tokens[index] for index in selection.kept_tokens if outline.at(index - 1) == b"::"}
    namesakes = qualified.union(*(one.names for one in selection.kept() if not one.is_field))
    for one, refusal in selection.refusals.items():
        if not _can_be_missed(selection, one, refusal):
            continue
        if one.is_specialisation and one.name not in outline.templates:
            # The library may lack the template itself, as it lacks std::hash.
            missed = [] if decode_log(one.name) in refusal.cause else [one.name]
        else:
            in_use = (name for name in one.names if name in spelled and name in selection.used_words)
            missed = [
                name
                for name in in_use
                if name in selection.unevaluated or _may_be_hidden(selection, one, name, namesakes)
            ]
        if missed:
            text = f"'{decode_log(missed[0])}' is skipped here, because it {refusal.cause}."
            yield _remark(outline.line_of(one), f"{text} Device code may now get another of that name.")


def _can_be_missed(selection: Selection, one: Declaration, refusal: Refusal) -> bool:
    if not refusal.is_total or one.is_field:
        return False
    if one.owner is not None and not (one.owner in selection.fates and selection.is_in_use(one)):
        return False
    # Nothing can choose an overload or a specialisation for a class that does not exist.
    host_names = selection.foreign.of_the_host_in([*one.parameters, *one.arguments])
    has_defaults = b"=" in selection.outline.words_in(one.parameters)
    return has_defaults or not any(map(selection.foreign.is_a_class, host_names))


def _may_be_hidden(selection: Selection, one: Declaration, name: bytes, namesakes: set[bytes]) -> bool:
    """Whether a use of the name could compile, with another meaning. Device code can only ask about host code."""
    if one.kind in (Kind.FUNCTION, Kind.VARIABLE) and selection.spaces[one] is Space.HOST and not one.is_constant:
        return False
    return one.kind is Kind.FUNCTION or name in namesakes


def _remark(line: Line, text: str) -> str:
    return f"{line}: {UNLIKE_NVCC}{text}\n"
