"""The results that are of no use because host code was skipped."""

from collections.abc import Iterable

from cudalink.backends.base import Job, NativeFailure
from cudalink.formats import names
from cudalink.formats.image import Symbols
from cudalink.nvcc import UNLIKE_NVCC
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.selection import Fate, Selection
from cudalink.skipping.spaces import Space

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
