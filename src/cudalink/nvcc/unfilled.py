"""Record the device variables that only host code fills.

A program may fill a ``__constant__`` table from ``main`` with cudaMemcpyToSymbol. When the host code is skipped, that
table is *unfilled*: it holds zeros until the user sets it with `Kernel.write`.

A compile reports each unfilled variable with a remark in its log. Caches and bundles keep the log, so the remark is
also the record from which an ObjectCode learns of the variable. Its wording is therefore a stored format, which
`variables_in_log` must always be able to read.
"""

import re
from collections.abc import Sequence

from cudalink.arch import Arch
from cudalink.formats import names
from cudalink.formats.image import is_supplied_by_driver
from cudalink.formats.source import Source, Unfilled, joined_facts, parts_of
from cudalink.nvcc import UNLIKE_NVCC

_PROBLEM = "holds zeros, because only host code fills it. Set it with Kernel.write"
_BEFORE_KERNELS = " before you launch "
_REMARK_PATTERN = rf"(?m)^\S.*\(\d+\): {UNLIKE_NVCC}'(.+)' {re.escape(_PROBLEM)}(?:{_BEFORE_KERNELS}(.+))?\.\n"


def format_remark(file: str, line: int, variable: str, kernels: Sequence[str]) -> str:
    """Return the line for the log that reports an unfilled variable, with its line break.

    `variable` is a qualified C++ name. `kernels` are the qualified names, without template arguments, of the kernels
    that may use the variable. Anonymous namespaces are left out of all these names.
    """
    users = _BEFORE_KERNELS + ", ".join(kernels) if kernels else ""
    return f"{file}({line}): {UNLIKE_NVCC}'{variable}' {_PROBLEM}{users}.\n"


def variables_in_log(log: str) -> tuple[Unfilled, ...]:
    """Return the unfilled variables that the log of a compile reports."""
    if _PROBLEM not in log:
        return ()
    found = re.findall(_REMARK_PATTERN, log)
    return tuple(Unfilled(variable, tuple(kernels.split(", ")) if kernels else ()) for variable, kernels in found)


def without_remarks(log: str) -> str:
    """Return the log without the lines that `format_remark` wrote."""
    return re.sub(_REMARK_PATTERN, "", log)


def variables_after_link(sources: Sequence[Source], arch: Arch) -> tuple[Unfilled, ...]:
    """Return the unfilled variables of a link's result, given the link's inputs.

    After a link, a kernel of one input may reach a variable by calling a function of another input. So each variable's
    kernels are extended with all the kernels that may make such a call. They become None, for unknown, if an input's
    symbols cannot be read.
    """
    unfilled = joined_facts(source.facts for source in sources).unfilled
    if not unfilled or len(sources) == 1:
        return unfilled
    callers = _kernels_that_may_use_other_inputs(sources, arch)
    widened = []
    for variable, kernels in unfilled:
        if kernels is None or callers is None:
            widened.append(Unfilled(variable, None))
        else:
            widened.append(Unfilled(variable, tuple(sorted({*kernels, *callers}))))
    return tuple(widened)


def _kernels_that_may_use_other_inputs(sources: Sequence[Source], arch: Arch) -> set[str] | None:
    """Return the kernels of every input that has an undefined symbol. Return None if an input cannot be read."""
    kernels: set[str] = set()
    for part in parts_of(sources):
        symbols = part.symbols(arch)
        if symbols is None:
            return None
        if not all(map(is_supplied_by_driver, symbols.undefined)):
            kernels.update(map(names.plain_name, symbols.kernels))
    return kernels
