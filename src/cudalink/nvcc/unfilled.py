"""Variables that only skipped host code fills, so that they hold zeros until the user sets them.

A compile reports each with a line in its log. The log is kept by caches and bundles, so the line is also the record
from which an ObjectCode learns of the variable. Its wording must therefore stay readable by `in_log`.
"""

import re
from collections.abc import Sequence

from cudalink.arch import Arch
from cudalink.formats import names
from cudalink.formats.image import is_supplied_by_driver
from cudalink.formats.source import Source, Unfilled, joined_facts, parts_of
from cudalink.nvcc import UNLIKE_NVCC

# Variables that only skipped host code fills, so that they hold zeros until the user sets them.

_PROBLEM = "holds zeros, because only host code fills it. Set it with Kernel.write"
_BEFORE_KERNELS = " before you launch "
_LINE = rf"(?m)^\S.*\(\d+\): {UNLIKE_NVCC}'(.+)' {re.escape(_PROBLEM)}(?:{_BEFORE_KERNELS}(.+))?\.\n"


def remark(file: str, line: int, variable: str, kernels: Sequence[str]) -> str:
    """Return the line for the log, with its line break.

    `variable` is a qualified C++ name. `kernels` are the qualified names, without template arguments, of the kernels
    that may use the variable. An anonymous namespace has no part in a name.
    """
    users = _BEFORE_KERNELS + ", ".join(kernels) if kernels else ""
    return f"{file}({line}): {UNLIKE_NVCC}'{variable}' {_PROBLEM}{users}.\n"


def in_log(log: str) -> tuple[Unfilled, ...]:
    """Return the variables that the log of a compile reports."""
    if _PROBLEM not in log:
        return ()
    found = re.findall(_LINE, log)
    return tuple(Unfilled(variable, tuple(kernels.split(", ")) if kernels else ()) for variable, kernels in found)


def without_remarks(log: str) -> str:
    """Return the log without the lines that `remark` wrote."""
    return re.sub(_LINE, "", log)


# Which kernels of a link's result may use a variable that only skipped host code fills.


def after_link(sources: Sequence[Source], arch: Arch) -> tuple[Unfilled, ...]:
    """Return the inputs' unfilled variables, each with the kernels that may now reach it through another input."""
    unfilled = joined_facts(source.facts for source in sources).unfilled
    if not unfilled or len(sources) == 1:
        return unfilled
    reaching = _kernels_that_may_use_other_inputs(sources, arch)
    widened = []
    for variable, kernels in unfilled:
        if kernels is None or reaching is None:
            widened.append(Unfilled(variable, None))
        else:
            widened.append(Unfilled(variable, tuple(sorted({*kernels, *reaching}))))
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
