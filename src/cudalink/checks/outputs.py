"""Checks on the result of a link."""

from __future__ import annotations

from cudalink import formats
from cudalink.arch import Arch
from cudalink.checks.inputs import Input, each_symbol_table, labels_of
from cudalink.errors import InputError, LinkError, warn
from cudalink.formats.image import Damaged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from cudalink.backends.job import Job


SUPPLIED_BY_DRIVER = ("vprintf", "malloc", "free", "__assertfail", "__cuda_syscall", "cnp", "__profile", "cudaGraph")


def left_undefined(cubin: bytes) -> bool:
    """Whether a finished cubin refers to something that the driver is not known to supply."""
    try:
        symbols = formats.read(cubin, "cubin")[1][0].images[0].symbols
    except Damaged:
        return False  # check_output reports it
    return symbols is not None and not all(name.startswith(SUPPLIED_BY_DRIVER) for name in symbols.undefined)


def matches(pattern: str, kernel: str) -> bool:
    """nvJitLink's rule for kernels_used: a substring, in which * stands for anything."""
    at = 0
    for part in pattern.split("*"):
        if (at := kernel.find(part, at)) < 0:
            return False
        at += len(part)
    return True


def _expected_kernels(inputs: Sequence[Input], arch: Arch) -> dict[str, str]:
    """Each kernel that is known to go in and has to come out, with the label of its input."""
    expected: dict[str, str] = {}
    for item, unit, symbols in each_symbol_table(inputs, arch):
        names = frozenset(item.kernels or ()) if symbols is None else symbols.kernels
        # A linker may leave out library code, and a host object's static or template kernels, if nothing uses them.
        if item.source.kind == "object" and symbols:
            names &= symbols.strong
        if item.source.kind != "library":
            expected |= dict.fromkeys(names, item.label_of(unit))
    return expected


def check_output(code: bytes, job: Job, inputs: Sequence[Input], arch: Arch, kernels_used: Sequence[str]) -> None:
    labels = labels_of(inputs)
    if not code.strip(b"\0"):
        raise LinkError(f"Linking {labels} reported success, and gave no {job.target}.")
    with formats.blaming(f"The result of linking {labels}"):
        output = formats.read(code, job.target)[1][0].images[0].symbols
    if output is None:
        return
    expected = _expected_kernels(inputs, arch)
    patterns = [part for pattern in kernels_used for part in pattern.split(",")]
    for pattern in patterns:
        if not any(matches(pattern, name) for name in output.kernels | expected.keys()):
            known = f" The kernels include: {', '.join(sorted(expected)[:10])}." if expected else ""
            raise InputError(
                f"kernels_used names '{pattern}', which matches no kernel in {labels}. "
                f"It is matched against mangled names.{known}"
            )
    for name in sorted(expected.keys() - output.kernels):
        if not patterns or any(matches(pattern, name) for pattern in patterns):
            raise LinkError(
                f"The kernel '{name}' of {expected[name]} is missing from the result, though {job.backend} reported "
                "success. Compile that input as relocatable code for this architecture, with a toolkit no newer than "
                "the linker; with variables_used, list the kernel in kernels_used too."
            )
    if not output.kernels and "-lto" in job.flags and any(flag.startswith("-variables-used=") for flag in job.flags):
        raise LinkError(f"variables_used made LTO remove every kernel of {labels}. List those to keep in kernels_used.")
    if not (output.kernels or output.strong or output.weak):
        warn(f"Linking {labels} left no kernel, function or variable: a link keeps only what some kernel uses.")
