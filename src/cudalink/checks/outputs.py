"""Checks on the result of a link."""

from cudalink import formats
from cudalink.arch import Arch
from cudalink.backends.base import Job, Result
from cudalink.checks.calls import logged_mismatches
from cudalink.errors import InputError, LinkError, warn
from cudalink.formats.cubin import Cubin
from cudalink.formats.image import Image, Symbols
from cudalink.formats.source import Part, labels_of, parts_of

_NAMES_SHOWN = 10


def check_output(result: Result, job: Job, *, expects_a_kernel: bool = True) -> None:
    code = result.code
    labels = labels_of(job.sources)
    if not code.strip(b"\0"):
        raise LinkError(f"Linking {labels} reported success, and gave no {job.target}.")
    for message in logged_mismatches(result.error_log, job.sources, job.arch):
        warn(message)
    with formats.blaming(f"The result of linking {labels}"):
        image = formats.read_image(code, job.target)
        output = image.symbols
    if output is None:
        return
    parts = list(parts_of(job.sources))
    _check_kernels(output, _expected_kernels(parts, job.arch, lto=job.lto), job)
    _check_archs(parts, job.arch)
    _check_registers(image, job)
    if isinstance(image, Cubin) and image.has_constants():
        from cudalink.checks import constants

        constants.check_constants(image, parts, job.arch, lto=job.lto)
    for name in sorted(output.namesakes):
        owners = ", ".join(part.label for part in parts if _has_kernel(part, name, job))
        warn(
            f"More than one kernel is called '{name}' (in {owners or labels}), so a launch by that name could get "
            "either. Rename one."
        )
    if not output.kernels and job.lto and job.settings.is_on("variables_used"):
        raise LinkError(f"variables_used made LTO remove every kernel of {labels}. List those to keep in kernels_used.")
    if expects_a_kernel and not output.kernels and not output.defined:
        warn(f"Linking {labels} left no kernel, function or variable: a link keeps only what some kernel uses.")


def _check_kernels(output: Symbols, expected: dict[str, Part], job: Job) -> None:
    patterns = [pattern for listed in job.settings.texts("kernels_used") for pattern in listed.split(",")]
    known = output.kernels | expected.keys()
    unmatched = [pattern for pattern in patterns if not any(_matches(pattern, name) for name in known)]
    if unmatched:
        listed = ", ".join(f"'{pattern}'" for pattern in unmatched)
        message = (
            f"kernels_used names {listed}, which matches no kernel in {labels_of(job.sources)}. "
            "It is matched against mangled names."
        )
        if expected:
            message += f" The kernels include: {', '.join(sorted(expected)[:_NAMES_SHOWN])}."
        if len(unmatched) == len(patterns):
            raise InputError(message)
        warn(message)
    for name in sorted(expected.keys() - output.kernels):
        if not patterns or any(_matches(pattern, name) for pattern in patterns):
            raise LinkError(
                f"The kernel '{name}' of {expected[name].label} is missing from the result, though {job.backend.kind} "
                "reported success. Compile that input as relocatable code for this architecture, with a toolkit no "
                "newer than the linker; with variables_used, list the kernel in kernels_used too."
            )


def _has_kernel(part: Part, name: str, job: Job) -> bool:
    symbols = part.symbols(job.arch)
    return symbols is not None and name in symbols.kernels


def _check_archs(parts: list[Part], arch: Arch) -> None:
    """Some linkers take machine code for a neighbouring architecture, and only change its label."""
    for part in parts:
        problem = part.wrong_arch(arch)
        if problem and part.source.kind != "library" and all(image.kind == "cubin" for image in part.unit.images):
            warn(f"The link succeeded, but its result may not run. {problem}")


def _check_registers(image: Image, job: Job) -> None:
    cap = job.settings.get("max_register_count")
    if not cap or not isinstance(image, Cubin):
        return
    from cudalink.formats.resources import read_resources

    for name, used in read_resources(image).items():
        if used.registers is not None and used.registers > cap:
            warn(
                f"max_register_count={cap} did not hold: the kernel '{name}' uses {used.registers} registers. A link "
                "cannot change a cubin, so set the option where its source is compiled. Launch bounds override it, and "
                "the assembler has a minimum."
            )
            return


def _matches(pattern: str, kernel: str) -> bool:
    """nvJitLink's rule for kernels_used: a substring, in which * stands for anything."""
    at = 0
    for piece in pattern.split("*"):
        at = kernel.find(piece, at)
        if at < 0:
            return False
        at += len(piece)
    return True


def _expected_kernels(parts: list[Part], arch: Arch, *, lto: bool) -> dict[str, Part]:
    """Each kernel that is known to go in and has to come out, with its input."""
    expected: dict[str, Part] = {}
    for part in parts:
        # A linker may leave out library code, and a host object's static or template kernels, if nothing uses them.
        if part.source.kind == "library" or part.unit.whole_program:
            continue
        # LTO-IR has its names read from the plain code beside it. Code for another architecture can have other kernels.
        linked = part.unit.pick(arch, lto=True) if lto else None
        if linked is not None and linked.arch != part.unit.readable(arch).arch:
            continue
        symbols = part.symbols(arch)
        if symbols is None:
            names = frozenset(part.source.kernels or ())
        elif part.source.kind == "object":
            names = symbols.kernels & symbols.strong
        else:
            names = symbols.kernels
        for name in names:
            expected[name] = part
    return expected
