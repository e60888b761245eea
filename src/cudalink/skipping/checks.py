"""The results that are of no use because host code was skipped."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from cudalink.backends import diagnostics
from cudalink.backends.base import Job, NativeFailure
from cudalink.formats import names
from cudalink.formats.image import Symbols
from cudalink.formats.text import decode_log
from cudalink.nvcc import UNLIKE_NVCC, unfilled
from cudalink.skipping.files import Line
from cudalink.skipping.outline import Outline, Space
from cudalink.skipping.parsing import KERNEL_MARKS, Declaration, Kind
from cudalink.skipping.selection import Fate, Selection

# The results that are of no use because host code was skipped.

UNRESOLVED = r"Unresolved extern function '([\w$]+)'"


def failure_for(undefined: Iterable[str], selection: Selection) -> NativeFailure:
    """Return the failure that assembling would give, for code that is not assembled and calls skipped functions."""
    skipped = (symbol for symbol in sorted(undefined) if calls_of_skipped_functions(selection, [symbol]))
    log = "".join(f"error: Unresolved extern function '{symbol}'\n" for symbol in skipped)
    return NativeFailure.of_compile(log)


def was_written_for_nvrtc(selection: Selection) -> bool:
    """Return whether the source has no sign of host code, so that its unmarked functions may be device code."""
    outline = selection.outline
    return not (outline.unit.skipped_rows or outline.named.get(b"main") or b"<<<" in outline.tokens)


def calls_of_skipped_functions(selection: Selection, undefined: Iterable[str]) -> str:
    """Return a line for each of these undefined symbols whose function has lost its body."""
    lines = []
    for symbol in sorted(undefined):
        name = names.plain_name(symbol).rpartition("::")[2].encode()
        functions = [
            declaration for declaration in selection.outline.named.get(name, ()) if declaration.kind is Kind.FUNCTION
        ]
        skipped = [
            declaration
            for declaration in functions
            if declaration.has_body and selection.fates.get(declaration) is not Fate.KEPT
        ]
        may_be_linked = any(
            not (declaration.has_body or selection.is_host_function(declaration)) for declaration in functions
        )
        if not skipped or may_be_linked:
            continue
        function = next((declaration for declaration in skipped if declaration in selection.refusals), skipped[0])
        if function in selection.refusals:
            why = f"which was skipped, because it {selection.refusals[function].cause}."
        else:
            why = "which is a host function. Mark it __device__, or set device_as_default_execution_space=True."
        lines.append(f"Device code calls {selection.outline.label(function)}, {why}")
    return "\n".join(lines)


def lack_of_kernels(job: Job, selection: Selection, symbols: Symbols | None, about_templates: list[str]) -> str:
    """Return what to tell the user if skipping has left no kernel. LTO-IR has no `symbols`."""
    kernels = [declaration for declaration in selection.outline.top if selection.spaces[declaration] is Space.KERNEL]
    has_kernel = bool(symbols.kernels) if symbols is not None else any(map(_gives_code, kernels))
    # A part of a link can be useful with none.
    if has_kernel or (selection.is_relocatable and not about_templates):
        return ""
    if was_written_for_nvrtc(selection):
        return ""
    if about_templates:
        advice = "".join(about_templates).replace(UNLIKE_NVCC, "").rstrip()
    elif templates := sorted({declaration.qualified_name for declaration in kernels if declaration.is_template}):
        advice = f"Ask for instances of its templates in name_expressions: {', '.join(templates)}."
    else:
        advice = "For device functions alone, set relocatable_device_code=True."
    return f"'{job.name}' has no kernel once its host code is skipped.\n{advice}"


def _gives_code(kernel: Declaration) -> bool:
    return not kernel.is_template and (kernel.has_body or kernel.is_instance or kernel.kind is not Kind.FUNCTION)


# Finding the device variables that only the skipped host code fills, and that would therefore read as zeros.

_UPDATES = frozenset(b"+= -= *= /= %= &= |= ^= <<= >>= ++ --".split())
_ZEROS = rb"[={},;]|0[.0]*[fFuUlL]*|NULL|nullptr|false"
_ONLY_READS = rb"sizeof|\w*FromSymbol\w*"
_LONGEST_CALL_TOKENS = 100


def about_unfilled(selection: Selection, new_tokens: list[bytes]) -> Iterator[str]:
    """Yield a line for the log about each such variable that device code uses."""
    outline = selection.outline
    variables = [declaration for declaration in selection.kept() if _starts_as_zeros(selection, declaration)]
    names = {name for variable in variables for name in variable.names}
    if not names:
        return
    mentions = defaultdict(list)
    for index, token in enumerate(outline.tokens):
        if token in names and outline.at(index - 1) not in (b".", b"->"):
            mentions[token].append(index)
    users = defaultdict(list)
    for declaration in selection.kept():
        for word in outline.words_in(selection.visible(declaration)):
            users[word].append(declaration)

    for variable in variables:
        for name in variable.names:
            on_the_device = [index for index in mentions[name] if new_tokens[index] and index not in variable.tokens]
            on_the_host = [index for index in mentions[name] if not new_tokens[index]]
            if on_the_device and _is_only_filled_by_the_host(outline, variable, on_the_host, on_the_device):
                line = outline.line_of(variable)
                qualified = decode_log(b"::".join([*variable.scope, name]))
                yield unfilled.remark(line.file, line.number, qualified, _kernels_that_use(selection, name, users))


def _starts_as_zeros(selection: Selection, variable: Declaration) -> bool:
    if variable.kind is not Kind.VARIABLE or variable.owner or selection.spaces[variable] is not Space.DEVICE:
        return False
    initialiser = selection.outline.tokens[variable.head.stop : variable.tokens.stop]
    # Parentheses hold a first value here, and so do the tokens after the head.
    is_zero = not variable.parameters and all(re.fullmatch(_ZEROS, token) for token in initialiser)
    return is_zero and {b"__shared__", b"constexpr"}.isdisjoint(variable.words)


def _is_only_filled_by_the_host(
    outline: Outline, variable: Declaration, on_the_host: list[int], on_the_device: list[int]
) -> bool:
    """Judge a variable by the places where host code and device code mention it.

    Any mention in host code may fill the variable, unless it plainly only reads. A variable that device code changes
    may instead be a result that the host reads, so then the host must plainly give it a value.
    """
    calls = {index: _enclosing_calls(outline, index) for index in on_the_host}
    may_fill = [index for index in on_the_host if not any(re.fullmatch(_ONLY_READS, call) for call in calls[index])]
    if not may_fill or b"__constant__" in variable.words:
        return bool(may_fill)
    if any(outline.at(_after_access(outline, index)) == b"=" for index in on_the_device):
        return False
    if not any(_may_be_changed(outline, variable, index) for index in on_the_device):
        return True
    is_copied_to = any(b"ToSymbol" in call for index in may_fill for call in calls[index])
    return is_copied_to or any(_is_assigned_a_value(outline, index) for index in may_fill)


def _enclosing_calls(outline: Outline, index: int) -> list[bytes]:
    """Return the word before each parenthesis of the statement that is open at this token."""
    calls = [b"sizeof"] if outline.at(index - 1) == b"sizeof" else []
    for before in range(index - 1, max(index - _LONGEST_CALL_TOKENS, 0), -1):
        if outline.tokens[before] in (b";", b"{", b"}"):
            break
        if outline.tokens[before] == b"(" and outline.after(before) > index:
            calls.append(outline.at(before - 1))
    return calls


def _after_access(outline: Outline, index: int) -> int:
    """Return the index after an expression such as ``x[i].y`` that starts at this token."""
    index += 1
    while outline.at(index) in (b"[", b"."):
        index = outline.after(index) + (outline.at(index) == b".")
    return index


def _may_be_changed(outline: Outline, variable: Declaration, index: int) -> bool:
    """Detect an update of the variable, or a pointer to it, through which it may be changed."""
    has_address_taken = outline.at(index - 1) == b"&" and outline.at(index - 2) in (b"(", b",", b"=", b")", b"return")
    decays = b"[" in outline.words_in(variable.head) and outline.at(index + 1) != b"["
    is_updated = outline.at(_after_access(outline, index)) in _UPDATES or outline.at(index - 1) in (b"++", b"--")
    return has_address_taken or decays or is_updated


def _is_assigned_a_value(outline: Outline, index: int) -> bool:
    """Detect an assignment of anything but zero."""
    sign = _after_access(outline, index)
    is_zero = re.fullmatch(_ZEROS, outline.at(sign + 1)) and outline.at(sign + 2) == b";"
    return outline.at(sign) == b"=" and not is_zero


def _kernels_that_use(selection: Selection, name: bytes, users: Mapping[bytes, list[Declaration]]) -> list[str]:
    """Return the names of the kernels that may use the variable. `users` has the declarations that spell each word."""
    kernels = set()
    seen = {name}
    pending = [name]
    while pending:
        for user in users.get(pending.pop(), ()):
            if selection.spaces[user] is Space.KERNEL:
                kernels.add(user.qualified_name)
                continue
            # Code can use an operator or a member without naming it, but not without naming a type.
            names = {*user.names, user.qualifier, *(user.owner.names if user.owner else ())}
            if user.name == b"operator" and user.owner is None:
                # An operator that takes none of the user's types may serve any kernel.
                names |= selection.outline.words_in(user.parameters) & selection.outline.types or KERNEL_MARKS
            names -= {b"operator"}
            pending += names - seen
            seen |= names
    return sorted(kernels)


# The lines that skipping adds to a log, and the warnings that it takes out.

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
