"""Which kernels of a link's result may use a variable that only skipped host code fills."""

from collections.abc import Sequence

from cudalink.arch import Arch
from cudalink.formats import names
from cudalink.formats.image import is_supplied_by_driver
from cudalink.formats.source import Source, Unfilled, joined_facts, parts_of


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
