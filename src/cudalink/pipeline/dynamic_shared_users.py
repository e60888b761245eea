"""Finding out, after a link, which kernels of its cubin use dynamic shared memory."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from cudalink import formats
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions
from cudalink.formats import launch_needs
from cudalink.formats.cubin import CallGraph, Cubin
from cudalink.formats.source import Source, parts_of


def added_to(result: Result, job: Job, options: RunOptions, run_once: Callable[[Job, RunOptions], Result]) -> Result:
    """Return the link's result with its `dynamic_shared`, if an input uses such memory.

    The inputs are always read, because nvJitLink 13 can leave no trace in the cubin of an array aligned to 32 or more.
    """
    if job.target != "cubin" or job.settings.is_on("incremental"):
        return result
    functions: set[str] = set()
    for part in parts_of(job.sources):
        if image := part.unit.pick(job.arch, lto=job.lto):
            with formats.blaming(part.label):
                functions |= launch_needs.functions_in(image)
    ltoir = tuple(source for source in job.sources if job.lto and _is_linked_as_ltoir(source, job))
    if ltoir and launch_needs.has_undecided_kernels(result.code):
        # A link to a cubin does not give its PTX, so the LTO-IR is linked again, to PTX. The user's link has succeeded,
        # so a failure of this second link is ignored.
        with contextlib.suppress(NativeFailure):
            ptx = run_once(replace(job, target="ptx", sources=ltoir), options).code
            functions |= launch_needs.functions_in(formats.read_image(ptx, "ptx"))
    if not functions:
        return result
    return result._replace(dynamic_shared=_kernels_that_reach(functions, Cubin(result.code)))


def _kernels_that_reach(functions: set[str], cubin: Cubin) -> tuple[str, ...]:
    """Return the kernels that may run any of these functions, and the kernels whose code shows the memory's use."""
    graph = CallGraph(cubin)
    numbers = {symbol.number for symbol in cubin.function_symbols if symbol.name in functions}
    reaching = {kernel.name for kernel in cubin.kernel_symbols if numbers & graph.reached_from([kernel.number])}
    evident, _ = launch_needs.classify_kernels(cubin)
    return tuple(sorted(reaching | evident))


def _is_linked_as_ltoir(source: Source, job: Job) -> bool:
    """Check that all of an input is LTO-IR. Any other input to a link to PTX corrupts nvJitLink 12.4's state."""
    return {part.kind_linked(job.arch, lto=True) for part in parts_of([source])} == {"ltoir"}
