"""Detect a result that is of no use because its host code was skipped, and explain it.

Host code does more for device code than launch it, and that work is lost:

- Device code calls a function whose body was skipped. That is an error (`describe_skipped_calls`).
- No kernel is left, often because only a launch instantiated it. That is an error (`describe_missing_kernels`).
- Only host code asked for some instances of a template. That gets a remark in the log (`template_remarks`).
- Only host code filled a device variable, which now reads as zeros. That gets a remark too
  (`unfilled_variable_remarks`).

Last, `without_unused_warnings` removes the warnings that the skipping itself causes.

Several functions take `new_tokens`, which has what became of each token. An empty token there is host code.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from cudalink.backends import diagnostics
from cudalink.backends.base import Job, NativeFailure
from cudalink.formats import names
from cudalink.formats.image import Symbols
from cudalink.formats.text import decode_log
from cudalink.nvcc import UNLIKE_NVCC, unfilled
from cudalink.skipping.files import FileLine
from cudalink.skipping.outline import ExecutionSpace, Outline
from cudalink.skipping.parsing import KERNEL_MARKS, Declaration, DeclarationKind
from cudalink.skipping.selection import Fate, Selection

# The assembler's error for a call of a function that has no body. It captures the symbol.
UNRESOLVED = r"Unresolved extern function '([\w$]+)'"

_UPDATES = frozenset(b"+= -= *= /= %= &= |= ^= <<= >>= ++ --".split())
# The tokens that an initialiser of nothing but zeros can have.
_ZEROS = rb"[={},;]|0[.0]*[fFuUlL]*|NULL|nullptr|false"
# The calls that do not change a device variable that they are given, such as cudaMemcpyFromSymbol.
_ONLY_READS = rb"sizeof|\w*FromSymbol\w*"
_LONGEST_CALL_TOKENS = 100

_LAUNCHES_SHOWN = 6
_LONGEST_LAUNCH = 100
# NVRTC's warning about an unused name, with the lines of source that it quotes.
_UNUSED_WARNING = (
    r'(?m)^(?P<file>\S.*?)\((?P<line>\d+)\): warning[^:\n]*: (?:function|variable) "(?:[^"\n(]*::)?~?(?P<name>\w+)'
    r'[^"\n]*" was (?:declared but never referenced|set but never used).*\n(?: .*\n|\n)*'
)


def describe_skipped_calls(selection: Selection, undefined: Iterable[str]) -> str:
    """Return a line of advice for each undefined symbol whose function lost its body, or "" if there is none.

    A symbol is passed over if a device function of that name is declared without a body, since a link may define it.
    """
    lines = []
    for symbol in sorted(undefined):
        name = names.plain_name(symbol).rpartition("::")[2].encode()
        functions = [
            declaration
            for declaration in selection.outline.by_name.get(name, ())
            if declaration.kind is DeclarationKind.FUNCTION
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


def unresolved_call_failure(selection: Selection, undefined: Iterable[str]) -> NativeFailure:
    """Return the failure that the assembler would give for calls of skipped functions.

    NVRTC does not report such calls in code that it does not assemble, such as PTX for compute_80. With this failure,
    every target gets the same corrections and the same error.
    """
    skipped = (symbol for symbol in sorted(undefined) if describe_skipped_calls(selection, [symbol]))
    log = "".join(f"error: Unresolved extern function '{symbol}'\n" for symbol in skipped)
    return NativeFailure.of_compile(log)


def was_written_for_nvrtc(selection: Selection) -> bool:
    """Return whether the source has no sign of host code, so that its unmarked functions may be device code."""
    outline = selection.outline
    return not (outline.unit.skipped_groups or outline.by_name.get(b"main") or b"<<<" in outline.tokens)


def describe_missing_kernels(
    job: Job, selection: Selection, symbols: Symbols | None, template_remarks: list[str]
) -> str:
    """Return the error message if skipping has left no kernel, or "" if the result is of use.

    `symbols` is None for LTO-IR, whose kernels are then judged from the source.
    """
    kernels = [
        declaration
        for declaration in selection.outline.top_level
        if selection.spaces[declaration] is ExecutionSpace.KERNEL
    ]
    has_kernel = bool(symbols.kernels) if symbols is not None else any(map(_gives_code, kernels))
    # Relocatable code can be useful to a link without any kernel.
    if has_kernel or (selection.is_relocatable and not template_remarks):
        return ""
    if was_written_for_nvrtc(selection):
        return ""
    if template_remarks:
        advice = "".join(template_remarks).replace(UNLIKE_NVCC, "").rstrip()
    elif templates := sorted({declaration.qualified_name for declaration in kernels if declaration.is_template}):
        advice = f"Ask for instances of its templates in name_expressions: {', '.join(templates)}."
    else:
        advice = "For device functions alone, set relocatable_device_code=True."
    return f"'{job.name}' has no kernel once its host code is skipped.\n{advice}"


def _gives_code(kernel: Declaration) -> bool:
    """Return whether the declaration of a kernel makes the compiler emit code."""
    return not kernel.is_template and (
        kernel.has_body or kernel.is_instance or kernel.kind is not DeclarationKind.FUNCTION
    )


def template_remarks(selection: Selection, new_tokens: list[bytes]) -> Iterator[str]:
    """Yield a line for the log about each template of a kernel or device variable that host code instantiates.

    The launch ``fill<32><<<1, 1>>>(p)`` makes nvcc emit ``fill<32>``. Once the launch is skipped, nothing does.
    """
    outline = selection.outline
    templates: dict[bytes, list[Declaration]] = defaultdict(list)
    explicit = set()
    for declaration in outline.top_level:
        is_variable = (
            declaration.kind is DeclarationKind.VARIABLE and selection.spaces[declaration] is ExecutionSpace.DEVICE
        )
        if declaration.names and (selection.spaces[declaration] is ExecutionSpace.KERNEL or is_variable):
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
        shown = ", ".join(list(instances)[:_LAUNCHES_SHOWN])
        if len(instances) > _LAUNCHES_SHOWN:
            shown += ", and more"
        template = templates[name][-1]
        yield (
            f"{outline.line_of(template)}: {UNLIKE_NVCC}"
            f"any instance of the template {template.qualified_name} that only host code asks for is left out. "
            f"Name those in name_expressions (--name-expression). The host code has: {shown}.\n"
        )


def _instance_at(outline: Outline, index: int) -> str:
    """Return the name at this index with its template arguments, such as ``fill<32>``."""
    last = outline.closers.get(index + 1, index) if outline.at(index + 1) == b"<" else index
    text = b" ".join(outline.tokens[index : min(last, index + _LONGEST_LAUNCH) + 1])
    return decode_log(re.sub(rb" (?!\w)|(?<![\w,]) ", b"", text))


def _is_named_in_full(outline: Outline, index: int, templates: list[Declaration]) -> bool:
    """Return whether the spelling at this index can mean only one instance: no overload, and no deduced argument."""
    template = templates[-1]
    definitions = sum(declaration.has_body for declaration in templates)
    if definitions != 1 or b"auto" in outline.words_in(template.parameters):
        return False
    return _commas_after(outline, index) == _commas_after(outline, template.tokens.start)


def _commas_after(outline: Outline, index: int) -> int:
    """Count the commas between the angle brackets that follow this token."""
    return outline.tokens[index : outline.closers.get(index + 1, index)].count(b",")


def unfilled_variable_remarks(selection: Selection, new_tokens: list[bytes]) -> Iterator[str]:
    """Yield a line for the log about each variable that device code uses and that only the skipped host code fills.

    A typical case is a ``__constant__`` table that ``main`` fills with ``cudaMemcpyToSymbol``.
    """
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
        for word in outline.words_in(selection.tokens_that_stay(declaration)):
            users[word].append(declaration)

    for variable in variables:
        for name in variable.names:
            on_the_device = [index for index in mentions[name] if new_tokens[index] and index not in variable.tokens]
            on_the_host = [index for index in mentions[name] if not new_tokens[index]]
            if on_the_device and _is_only_filled_by_the_host(outline, variable, on_the_host, on_the_device):
                line = outline.line_of(variable)
                qualified = decode_log(b"::".join([*variable.scope, name]))
                yield unfilled.format_remark(
                    line.file, line.number, qualified, _kernels_that_use(selection, name, users)
                )


def _starts_as_zeros(selection: Selection, variable: Declaration) -> bool:
    """Return whether this is a global device variable with no initialiser, or with an initialiser of zeros."""
    if (
        variable.kind is not DeclarationKind.VARIABLE
        or variable.owner
        or selection.spaces[variable] is not ExecutionSpace.DEVICE
    ):
        return False
    initialiser = selection.outline.tokens[variable.head.stop : variable.tokens.stop]
    # A variable's "parameters" are an initialiser in parentheses, as in "int a(1);".
    is_zero = not variable.parameters and all(re.fullmatch(_ZEROS, token) for token in initialiser)
    return is_zero and {b"__shared__", b"constexpr"}.isdisjoint(variable.words)


def _is_only_filled_by_the_host(
    outline: Outline, variable: Declaration, on_the_host: list[int], on_the_device: list[int]
) -> bool:
    """Return whether the variable seems to get its value from host code, given the indices where each side names it.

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
    """Return the functions that have this token in their arguments: the word before each open parenthesis."""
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
    """Return whether the mention at this index updates the variable, or takes a pointer through which it may change."""
    has_address_taken = outline.at(index - 1) == b"&" and outline.at(index - 2) in (b"(", b",", b"=", b")", b"return")
    decays = b"[" in outline.words_in(variable.head) and outline.at(index + 1) != b"["
    is_updated = outline.at(_after_access(outline, index)) in _UPDATES or outline.at(index - 1) in (b"++", b"--")
    return has_address_taken or decays or is_updated


def _is_assigned_a_value(outline: Outline, index: int) -> bool:
    """Return whether the variable at this index is assigned anything but zero."""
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
            if selection.spaces[user] is ExecutionSpace.KERNEL:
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


def without_unused_warnings(log: str, selection: Selection) -> str:
    """Remove the warnings about unused functions and global variables, which the skipped host code may have used.

    A local variable keeps its warning.
    """
    warnings = list(re.finditer(_UNUSED_WARNING, log))
    if not warnings:
        return log
    outline = selection.outline
    on_line = outline.unit.tokens_on({FileLine(warning["file"], int(warning["line"])) for warning in warnings})

    def unless_declared_there(warning: re.Match[str]) -> str:
        name = warning["name"].encode()
        indices = on_line[FileLine(warning["file"], int(warning["line"]))]
        named = (
            declaration
            for declaration in outline.by_name.get(name, ())
            if declaration.kind is DeclarationKind.FUNCTION or declaration.owner is None
        )
        is_declared = any(
            index in (declaration.head if declaration.has_body else declaration.tokens)
            for declaration in named
            for index in indices
        )
        return "" if is_declared else warning[0]

    return diagnostics.without_hint(re.sub(_UNUSED_WARNING, unless_declared_there, log))
