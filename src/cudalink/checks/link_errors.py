"""From a failure of nvJitLink or the driver's linker to an error that gives the cause and the remedy."""

from __future__ import annotations

import re

from cudalink.arch import Arch, Release, dotted, known_to
from cudalink.backends import nvjitlink_runner
from cudalink.backends.job import Job, NativeFailure
from cudalink.checks import diagnostics, remedies
from cudalink.checks.inputs import Input, each_symbol_table, each_unit, labels_of, wrong_arch
from cudalink.checks.outputs import SUPPLIED_BY_DRIVER
from cudalink.errors import LinkError, also
from cudalink.formats import NOUNS, blaming
from cudalink.options import linker, values
from cudalink.records import Frozen
from cudalink.toolchain import driver, libraries, probe

_UNDEFINED = re.compile(r"(?:Undefined reference to|Unresolved extern (?:function|variable)) '([^'\n]+)'")
_DEFINED_TWICE = re.compile(r"(?:Linking globals named|Multiple definition of) '([^'\n]+)'")
_DEVICE_RUNTIME = ("cuda", "__cuda")
_NEWEST_KNOWN = (13, 5)


class _Failed(Frozen):
    failure: NativeFailure
    job: Job
    inputs: tuple[Input, ...]
    arch: Arch
    release: Release
    in_use: str

    @property
    def suspects(self) -> tuple[Input, ...]:
        return self.inputs if self.failure.culprit is None else (self.inputs[self.failure.culprit],)


def describe(backend: str, release: Release) -> str:
    if backend == "driver":
        return f"the linker of the CUDA {dotted(release)} driver ({driver.identity()[0]})"
    return f"nvJitLink {dotted(release)} ({libraries.require('nvJitLink')})"


def explain(failure: NativeFailure, job: Job, inputs: tuple[Input, ...], arch: Arch, release: Release) -> LinkError:
    failed = _Failed(failure, job, inputs, arch, release, describe(job.backend, release))
    causes = (_option, _arch, _logged_undefined, _too_new, _other_arch, _defined_twice, _unreadable, _undefined)
    labels = labels_of(failed.suspects)
    with blaming(labels):  # looking closer can unpack images that the link did not use
        advice = next(filter(None, (cause(failed) for cause in causes)), None)
    lines = [advice or f"Linking {labels} failed."]
    named = job.backend if failed.in_use in lines[0] else failed.in_use
    lines += [f"{failure.name} ({failure.status}) from {named}{':' if failure.log else '.'}", failure.log.rstrip()]
    error = LinkError("\n".join(filter(None, lines)), failure.log)
    error.diagnostics = diagnostics.parse(
        failure.log, failed.suspects[0].source.name if len(failed.suspects) == 1 else None
    )
    vars(error)["status"] = failure.status
    return error if job.backend == "driver" else also(error, "cuda.bindings.nvjitlink:nvJitLinkError")


def _option(failed: _Failed) -> str | None:
    if "UNRECOGNIZED_OPTION" not in failed.failure.name:
        return None
    for flag in failed.job.flags[1:]:
        try:
            nvjitlink_runner()(failed.job._replace(flags=(failed.job.flags[0], flag), sources=()))
        except NativeFailure as failure:
            if failure.status == failed.failure.status:
                field = values.field_of("-O" if flag[2:].isdigit() else flag, linker.RULES)
                return remedies.option_refused(failed.job.backend, failed.in_use, failed.release, field, flag)
    return None


def _arch(failed: _Failed) -> str | None:
    arch, release = failed.arch, failed.release
    if not arch.is_known_to(release) and (release <= _NEWEST_KNOWN or failed.failure.name.endswith("_ARCH")):
        return remedies.arch_refused(failed.job.backend, failed.in_use, release, arch, known_to(release))
    return None


def _too_new(failed: _Failed) -> str | None:
    for item, unit in each_unit(failed.suspects):
        image = unit.pick(failed.arch, lto="-lto" in failed.job.flags)
        if image is None:
            continue
        needs = image.needs or max((other.toolkit for other in unit.images if other.toolkit), default=None)
        if needs and needs > failed.release:
            remedy = remedies.upgrade(failed.job.backend, failed.release, needs)
            no_fallback = " The driver's linker cannot take LTO-IR." if image.kind == "ltoir" else ""
            return (
                f"{item.label_of(unit)} is {NOUNS[str(image.kind)]} from CUDA {dotted(needs)}, too new for "
                f"{failed.in_use}.{no_fallback}\nCompile it with CUDA {dotted(failed.release)} or older. Or: {remedy}"
            )
    if "newer version" in failed.failure.log or "OUTDATED" in failed.failure.name:
        labels = labels_of(failed.suspects)
        return f"{labels} seems to come from a toolkit newer than {failed.in_use}. Try: {probe.upgrade_command()} -U"
    return None


def _other_arch(failed: _Failed) -> str | None:
    return next(filter(None, (wrong_arch(item, unit, failed.arch) for item, unit in each_unit(failed.suspects))), None)


def _defined_twice(failed: _Failed) -> str | None:
    if match := _DEFINED_TWICE.search(failed.failure.log):
        labels = labels_of(failed.inputs)
        return f"'{match[1]}' is defined twice among {labels}. Remove one definition, or declare it static or inline."
    return None


def _unreadable(failed: _Failed) -> str | None:
    culprits = list(failed.suspects) if "does not match type" in failed.failure.log else []
    if "NVVM_COMPILE" in failed.failure.name:
        # The log does not say which LTO-IR it could not parse, so each is tried alone.
        for item in (item for item in failed.inputs if item.source.kind == "ltoir"):
            try:
                nvjitlink_runner()(Job("nvJitLink", "ptx", (failed.job.flags[0], "-lto", "-ptx"), (item.source,)))
            except NativeFailure as failure:
                culprits += [item] * any(sign in failure.log for sign in ("parse ", "NO_MODULE", "IR version"))
    if not culprits:
        return None
    return (
        f"{culprits[0].label} cannot be read as {NOUNS[culprits[0].source.kind]}: it is truncated, damaged or of "
        "another kind. Build or copy it again."
    )


def _logged_undefined(failed: _Failed) -> str | None:
    return _name_undefined(failed, list(dict.fromkeys(_UNDEFINED.findall(failed.failure.log))))


def _undefined(failed: _Failed) -> str | None:
    """Up to 12.8 the names go to stderr alone, so they are worked out from the inputs."""
    if failed.failure.culprit is not None or "INTERNAL" not in failed.failure.name:
        return None
    tables = [symbols for _, _, symbols in each_symbol_table(failed.inputs, failed.arch)]
    if None in tables:
        labels = labels_of(failed.inputs)
        return f"Linking {labels} failed, most likely on an undefined symbol, which this nvJitLink names on stderr."
    wanted = {name for table in tables if table for name in table.undefined}
    wanted -= {name for table in tables if table for name in table.strong | table.weak}
    return _name_undefined(failed, sorted(name for name in wanted if not name.startswith(SUPPLIED_BY_DRIVER)))


def _name_undefined(failed: _Failed, names: list[str]) -> str | None:
    if not names:
        return None
    tables = list(each_symbol_table(failed.inputs, failed.arch))
    opaque = " or ".join(item.label for item, _, symbols in tables if symbols is None)
    lines = []
    for name in names[:10]:
        users = ", ".join(item.label_of(unit) for item, unit, table in tables if table and name in table.undefined)
        lines.append(f"'{name}' is undefined, and {users or opaque or 'an input'} uses it.")
    if any(name.startswith(_DEVICE_RUNTIME) for name in names):
        lines.append("For the device runtime, add ObjectCode.from_library() of the toolkit's libcudadevrt.a.")
    lines.append(
        "Add the input that defines it, compiled with relocatable_device_code=True, and check that both sides agree "
        'on extern "C".'
    )
    if "-lto" in failed.job.flags and any(item.source.kind != "ltoir" for item in failed.inputs):
        lines.append("LTO can remove a function that only PTX or a cubin calls: compile the caller to LTO-IR too.")
    return "\n".join(lines)
