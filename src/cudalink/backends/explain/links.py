"""From a failure of nvJitLink or the driver's linker to an error that gives the cause and the remedy."""

from __future__ import annotations

import re
from typing import NamedTuple

from cudalink.arch import NEWEST_KNOWN, Release, dotted, known_to
from cudalink.backends import remedies
from cudalink.backends.base import Job, NativeFailure, TimedOut, WorkerLost
from cudalink.backends.explain import diagnostics, undefined
from cudalink.backends.nvjitlink import LTOIR_OUTPUT_WORKS
from cudalink.errors import LinkError, LinkTimeout, NotRelocatable
from cudalink.formats import BITCODE_ADVICE, NOUNS, blaming, is_bitcode
from cudalink.formats.image import is_supplied_by_driver
from cudalink.formats.source import Source, labels_of, parts_of
from cudalink.toolchain import probe

_UNDEFINED = r"(?:Undefined reference to|Unresolved extern (?:function|variable)) '([^'\n]+)'"
_DEFINED_TWICE = r"(?:Linking globals named|Multiple definition of) '([^'\n]+)'"


class _Failed(NamedTuple):
    """`release` is the linker's, and `in_use` gives its name, version and file."""

    failure: NativeFailure
    job: Job
    release: Release
    in_use: str

    @property
    def suspects(self) -> tuple[Source, ...]:
        if self.failure.culprit is None:
            return self.job.sources
        return (self.job.sources[self.failure.culprit],)


def explain(failure: NativeFailure, job: Job, release: Release, in_use: str) -> LinkError:
    failed = _Failed(failure, job, release, in_use)
    advice = _advice(failed)
    linker = job.backend.kind if in_use in advice else in_use
    if isinstance(failure, WorkerLost):
        outcome = f"The worker that ran {linker} crashed or was lost: {failure.name}."
    else:
        outcome = f"{failure.name} ({failure.status}) from {linker}{':' if failure.log else '.'}"
    error = _error_class(failure, advice)(f"{advice}\n{outcome}\n{failure.log}".rstrip(), failure.log)
    only_input = failed.suspects[0].name if len(failed.suspects) == 1 else None
    error.diagnostics = diagnostics.parse(failure.log, only_input)
    vars(error)["status"] = failure.status
    return error


def _error_class(failure: NativeFailure, advice: str) -> type[LinkError]:
    if isinstance(failure, TimedOut):
        return LinkTimeout
    if undefined.NOT_RELOCATABLE in advice:
        return NotRelocatable
    return LinkError


def _advice(failed: _Failed) -> str:
    labels = labels_of(failed.suspects)
    causes = (
        _option,
        _arch,
        _ltoir_output,
        _instruction,
        _logged_undefined,
        _too_new,
        _other_arch,
        _defined_twice,
        _unreadable,
        _undefined,
    )
    # Looking closer can unpack images that the link did not use, and find those damaged.
    with blaming(labels):
        for cause in causes:
            if advice := cause(failed):
                return advice
    return f"Linking {labels} failed."


def _option(failed: _Failed) -> str | None:
    flag = failed.failure.refused_flag
    if flag is None:
        return None
    return remedies.option_refused(failed.job.backend.kind, failed.in_use, failed.release, failed.job.settings, flag)


def _arch(failed: _Failed) -> str | None:
    arch = failed.job.arch
    if arch.is_known_to(failed.release):
        return None
    # A release newer than our tables may know more architectures, so only its own word counts.
    if failed.release > NEWEST_KNOWN and not failed.failure.name.endswith("_ARCH"):
        return None
    return remedies.arch_refused(failed.job.backend.kind, failed.in_use, failed.release, arch, known_to(failed.release))


def _ltoir_output(failed: _Failed) -> str | None:
    if failed.job.target != "ltoir" or failed.release >= LTOIR_OUTPUT_WORKS or "INTERNAL" not in failed.failure.name:
        return None
    upgrade = remedies.upgrade("nvJitLink", failed.release, LTOIR_OUTPUT_WORKS)
    return f"LTO-IR output is broken in {failed.in_use}. Link to 'cubin' or 'ptx', or: {upgrade}"


def _instruction(failed: _Failed) -> str | None:
    return remedies.instruction_refused(failed.failure.log, failed.job.arch)


def _too_new(failed: _Failed) -> str | None:
    for part in parts_of(failed.suspects):
        image = part.unit.pick(failed.job.arch, lto=failed.job.lto)
        if image is None:
            continue
        needs = image.needs or max((other.toolkit for other in part.unit.images if other.toolkit), default=None)
        if needs and needs > failed.release:
            problem = (
                f"{part.label} is {NOUNS[str(image.kind)]} from CUDA {dotted(needs)}, too new for {failed.in_use}."
            )
            if image.kind == "ltoir":
                problem += " The driver's linker cannot take LTO-IR."
            upgrade = remedies.upgrade(failed.job.backend.kind, failed.release, needs)
            return f"{problem}\nCompile it with CUDA {dotted(failed.release)} or older. Or: {upgrade}"
    if "newer version" in failed.failure.log or "OUTDATED" in failed.failure.name:
        labels = labels_of(failed.suspects)
        return f"{labels} seems to come from a toolkit newer than {failed.in_use}. Try: {probe.upgrade_command()} -U"
    return None


def _other_arch(failed: _Failed) -> str | None:
    for part in parts_of(failed.suspects):
        if not part.unit.whole_program and (problem := part.wrong_arch(failed.job.arch)):
            return problem
    return None


def _defined_twice(failed: _Failed) -> str | None:
    if match := re.search(_DEFINED_TWICE, failed.failure.log):
        labels = labels_of(failed.job.sources)
        return f"'{match[1]}' is defined twice among {labels}. Remove one definition, or declare it static or inline."
    return None


def _unreadable(failed: _Failed) -> str | None:
    source = _find_unreadable(failed)
    if source is None:
        return None
    if is_bitcode(source.data):
        return f"{source.label} {BITCODE_ADVICE}."
    return (
        f"{source.label} cannot be read as {NOUNS[source.kind]}: it is truncated, damaged or of another kind. "
        "Build or copy it again."
    )


def _find_unreadable(failed: _Failed) -> Source | None:
    if failed.failure.unreadable is not None:
        return failed.job.sources[failed.failure.unreadable]
    if "does not match type" in failed.failure.log:
        return failed.suspects[0]
    for part in parts_of(failed.suspects):
        image = part.unit.pick(failed.job.arch, lto=failed.job.lto)
        if image is not None and image.is_irregular():
            return part.source
    return None


def _logged_undefined(failed: _Failed) -> str | None:
    names = re.findall(_UNDEFINED, failed.failure.log)
    return undefined.explain(failed.job, list(dict.fromkeys(names)))


def _undefined(failed: _Failed) -> str | None:
    """Up to 12.8 the names go to stderr alone, so they are worked out from the inputs."""
    if failed.failure.culprit is not None or "INTERNAL" not in failed.failure.name:
        return None
    job = failed.job
    wanted: set[str] = set()
    defined: set[str] = set()
    for part in parts_of(job.sources):
        if part.is_dropped(job.arch, lto=job.lto):
            continue
        symbols = part.symbols(job.arch)
        if symbols is None:
            labels = labels_of(job.sources)
            return f"Linking {labels} failed, most likely on an undefined symbol, which this nvJitLink names on stderr."
        wanted |= symbols.undefined
        defined |= symbols.defined
    return undefined.explain(job, sorted(name for name in wanted - defined if not is_supplied_by_driver(name)))
