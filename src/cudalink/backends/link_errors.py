"""Turning a failure of nvJitLink or the driver's linker into an error that gives the cause and the remedy.

The linkers often report no more than an internal error, with an empty log. So `explain_link_failure` also looks at the
inputs. `_possible_causes` lists what may have gone wrong, the most certain cause first, and the first cause that
applies opens the message.
"""

import re
from collections.abc import Iterator, Sequence

from cudalink.arch import NEWEST_KNOWN_RELEASE, Release, arch_numbers_known_to, dotted
from cudalink.backends import diagnostics
from cudalink.backends.base import Job, NativeFailure, TimedOut, WorkerLost
from cudalink.errors import LinkError, LinkTimeout, NotRelocatable
from cudalink.formats import BITCODE_ADVICE, NOUNS, blaming, is_bitcode
from cudalink.formats.image import is_supplied_by_driver
from cudalink.formats.names import plain_name, quoted
from cudalink.formats.source import LinkPart, Source, labels_of, name_of_handwritten_ptx, parts_of
from cudalink.toolchain import probe

# The first nvJitLink that can link to LTO-IR. 13.3 has the functions for that, but they fail in its first build.
LTOIR_OUTPUT_WORKS = (13, 4)
_UNDEFINED = r"(?:Undefined reference to|Unresolved extern (?:function|variable)) '([^'\n]+)'"
_DEFINED_TWICE = r"(?:Linking globals named|Multiple definition of) '([^'\n]+)'"
_MISMATCHED = r"(?:doesn't|does not) match for '?([^'\s]+)"
_NOT_RELOCATABLE = "is not relocatable, so the linker left it out"
_DEVICE_RUNTIME_PREFIXES = ("cuda", "__cuda")
_NAMES_SHOWN = 10


def explain_link_failure(failure: NativeFailure, job: Job, release: Release, in_use: str) -> LinkError:
    """Return the error to raise for a link that failed.

    `release` is the linker's CUDA release, and `in_use` describes the linker with its name, version and file.
    """
    suspects = job.sources if failure.culprit is None else [job.sources[failure.culprit]]
    labels = labels_of(suspects)
    # Finding the cause can unpack images that the link did not use. If those are damaged, the error names the inputs.
    with blaming(labels):
        advice = next(
            filter(None, _possible_causes(failure, job, suspects, release, in_use)), f"Linking {labels} failed."
        )
        symbols = _symbols_at_fault(failure, job)
    linker = job.backend.kind if in_use in advice else in_use
    if isinstance(failure, WorkerLost):
        outcome = f"The worker that ran {linker} crashed or was lost: {failure.name}."
    else:
        outcome = f"{failure.name} ({failure.status}) from {linker}{':' if failure.log else '.'}"
    message = f"{advice}\n{outcome}\n{failure.log}".rstrip()
    error = _error_class(failure, advice)(message, failure.log, symbols=symbols)
    error.diagnostics = diagnostics.parse_log(failure.log, name_of_handwritten_ptx(suspects))
    vars(error)["status"] = failure.status
    return error


def _symbols_at_fault(failure: NativeFailure, job: Job) -> list[str]:
    """Return the symbols that the log complains about, or else the undefined symbols that the inputs show."""
    named = [name for pattern in (_UNDEFINED, _DEFINED_TWICE, _MISMATCHED) for name in re.findall(pattern, failure.log)]
    if not named and _may_hide_undefined_symbols(failure):
        named = _undefined_among_inputs(job) or []
    return list(dict.fromkeys(named))


def _error_class(failure: NativeFailure, advice: str) -> type[LinkError]:
    if isinstance(failure, TimedOut):
        return LinkTimeout
    if _NOT_RELOCATABLE in advice:
        return NotRelocatable
    return LinkError


def _possible_causes(
    failure: NativeFailure, job: Job, suspects: Sequence[Source], release: Release, in_use: str
) -> Iterator[str | None]:
    """Yield each possible cause with its remedy, the most certain first. None means that a cause does not apply.

    `suspects` is the input that the linker refused, if the failure names one, and otherwise all of the inputs.
    """
    linker = job.backend.kind
    if failure.refused_flag:
        yield diagnostics.option_refused(linker, in_use, release, job.settings, failure.refused_flag)
    # A release newer than our tables may know more architectures, so it is blamed only if its status says so.
    if not job.arch.is_known_to(release) and (release <= NEWEST_KNOWN_RELEASE or failure.name.endswith("_ARCH")):
        yield diagnostics.arch_refused(linker, in_use, release, job.arch, arch_numbers_known_to(release))
    if job.target == "ltoir" and release < LTOIR_OUTPUT_WORKS and "INTERNAL" in failure.name:
        upgrade = diagnostics.upgrade_advice("nvJitLink", release, LTOIR_OUTPUT_WORKS)
        yield f"LTO-IR output is broken in {in_use}. Link to 'cubin' or 'ptx', or: {upgrade}"
    yield diagnostics.instruction_refused(failure.log, job.arch)
    yield _explain_undefined_symbols(job, list(dict.fromkeys(re.findall(_UNDEFINED, failure.log))))
    for part in parts_of(suspects):
        yield _explain_too_new(part, job, release, in_use)
    if "newer version" in failure.log or "OUTDATED" in failure.name:
        labels = labels_of(suspects)
        yield f"{labels} seems to come from a toolkit newer than {in_use}. Try: {probe.upgrade_command()} -U"
    for part in parts_of(suspects):
        if not part.unit.whole_program:
            yield part.wrong_arch(job.arch)
    if twice := re.search(_DEFINED_TWICE, failure.log):
        labels = labels_of(job.sources)
        yield f"'{twice[1]}' is defined twice among {labels}. Remove one definition, or declare it static or inline."
    if failure.unreadable is not None:
        yield _explain_unreadable(job.sources[failure.unreadable])
    if "does not match type" in failure.log:
        yield _explain_unreadable(suspects[0])
    for part in parts_of(suspects):
        image = part.unit.pick(job.arch, lto=job.lto)
        if image is not None and image.is_irregular():
            yield _explain_unreadable(part.source)
    if _may_hide_undefined_symbols(failure):
        undefined = _undefined_among_inputs(job)
        if undefined is None:
            labels = labels_of(job.sources)
            yield f"Linking {labels} failed, most likely on an undefined symbol, which this nvJitLink names on stderr."
        else:
            yield _explain_undefined_symbols(job, undefined)


def _explain_too_new(part: LinkPart, job: Job, release: Release, in_use: str) -> str | None:
    """Return the cause and the remedy if the input is from a newer CUDA release than the linker, or else None."""
    image = part.unit.pick(job.arch, lto=job.lto)
    if image is None:
        return None
    needs = image.needs or max((other.toolkit for other in part.unit.images if other.toolkit), default=None)
    if needs is None or needs <= release:
        return None
    problem = f"{part.label} is {NOUNS[str(image.kind)]} from CUDA {dotted(needs)}, too new for {in_use}."
    if image.kind == "ltoir":
        problem += " The driver's linker cannot take LTO-IR."
    upgrade = diagnostics.upgrade_advice(job.backend.kind, release, needs)
    return f"{problem}\nCompile it with CUDA {dotted(release)} or older. Or: {upgrade}"


def _explain_unreadable(source: Source) -> str:
    """Return the cause and the remedy for an input that the linker could not read."""
    if is_bitcode(source.data):
        return f"{source.label} {BITCODE_ADVICE}."
    return (
        f"{source.label} cannot be read as {NOUNS[source.kind]}: it is truncated, damaged or of another kind. "
        "Build or copy it again."
    )


# Undefined symbols: which input uses each, and where its definition may have gone.


def _may_hide_undefined_symbols(failure: NativeFailure) -> bool:
    """Detect the failure that nvJitLink up to 12.8 gives for undefined symbols, which it names only on stderr."""
    return failure.culprit is None and "INTERNAL" in failure.name


def _undefined_among_inputs(job: Job) -> list[str] | None:
    """Work out from the inputs which symbols are undefined. Return None if the symbols of an input cannot be read."""
    wanted: set[str] = set()
    defined: set[str] = set()
    for part in parts_of(job.sources):
        if part.is_dropped(job.arch, lto=job.lto):
            continue
        symbols = part.symbols(job.arch)
        if symbols is None:
            return None
        wanted |= symbols.undefined
        defined |= symbols.defined
    return sorted(name for name in wanted - defined if not is_supplied_by_driver(name))


def _explain_undefined_symbols(job: Job, names: list[str]) -> str | None:
    """Return which inputs use these undefined symbols and how to define them, or None if `names` is empty."""
    if not names:
        return None
    lines = []
    for name in names[:_NAMES_SHOWN]:
        lines.append(f"{quoted(name)} is undefined, and {_users_of(name, job)} uses it.")
        lines += _explain_near_matches(name, job)
    lines += _explain_dropped_inputs(names, job)
    if any(name.startswith(_DEVICE_RUNTIME_PREFIXES) for name in names):
        lines.append("For the device runtime, add ObjectCode.from_library() of the toolkit's libcudadevrt.a.")
    if any(name.startswith("__nv_") for name in names):
        lines.append(
            "The __nv_ functions are in libdevice: compile the NVVM IR with use_libdevice=True. "
            "If you have done that, check the spelling, because libdevice has no such function."
        )
    if not all(name.startswith("__nv_") for name in names):
        lines.append(
            "Add the input that defines it, compiled with relocatable_device_code=True, and check that both sides "
            'agree on extern "C".'
        )
    if job.lto and any(source.kind != "ltoir" for source in job.sources):
        lines.append("LTO can remove a function that only PTX or a cubin calls: compile the caller to LTO-IR too.")
    return "\n".join(lines)


def _users_of(name: str, job: Job) -> str:
    """Return the labels of the inputs that use a symbol, or else of the inputs whose symbols cannot be read."""
    known = []
    opaque = []
    for part in parts_of(job.sources):
        symbols = part.symbols(job.arch)
        if symbols is None:
            opaque.append(part.source.label)
        elif name in symbols.undefined:
            known.append(part.label)
    return ", ".join(known) or " or ".join(opaque) or "an input"


def _explain_near_matches(name: str, job: Job) -> list[str]:
    """Return a line for each definition that has the symbol's name, but other parameters, namespace or linkage."""
    wanted = _unqualified_name(name)
    lines = []
    for part in parts_of(job.sources):
        symbols = part.symbols(job.arch)
        for other in sorted(symbols.defined) if symbols else ():
            if other != name and wanted in other and _unqualified_name(other) == wanted:
                lines.append(f"{part.label} defines {quoted(other)}: make the declaration and the definition agree.")
    return lines[:_NAMES_SHOWN]


def _unqualified_name(symbol: str) -> str:
    """Return the C++ name of a symbol without its namespaces and parameters: "f" for the symbol of "lib::f(int)"."""
    return plain_name(symbol).rpartition("::")[2]


def _explain_dropped_inputs(names: list[str], job: Job) -> list[str]:
    """Return a line for each input that the linker dropped as not relocatable, and that may define one of `names`.

    Such code often has no symbol for a function. So if no dropped input is known to define a name, all are listed.
    """
    dropped = [part for part in parts_of(job.sources) if part.is_dropped(job.arch, lto=job.lto)]
    owners = []
    for part in dropped:
        symbols = part.symbols(job.arch)
        if symbols is not None and not symbols.defined.isdisjoint(names):
            owners.append(part)
    return [f"{part.label} {_NOT_RELOCATABLE}." for part in (owners or dropped)[:_NAMES_SHOWN]]
