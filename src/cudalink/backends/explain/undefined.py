"""Who uses a symbol that a link left undefined, and where its definition may have gone."""

from cudalink.backends.base import Job
from cudalink.formats.names import plain_name, quoted
from cudalink.formats.source import parts_of

NOT_RELOCATABLE = "is not relocatable, so the linker left it out"
_DEVICE_RUNTIME = ("cuda", "__cuda")
_NAMES_SHOWN = 10


def explain(job: Job, names: list[str]) -> str | None:
    if not names:
        return None
    lines = []
    for name in names[:_NAMES_SHOWN]:
        lines.append(f"{quoted(name)} is undefined, and {_users_of(name, job)} uses it.")
        lines += _near_matches(name, job)
    lines += _left_out(names, job)
    if any(name.startswith(_DEVICE_RUNTIME) for name in names):
        lines.append("For the device runtime, add ObjectCode.from_library() of the toolkit's libcudadevrt.a.")
    if any(name.startswith("__nv_") for name in names):
        lines.append("The __nv_ functions are in libdevice: compile the NVVM IR with use_libdevice=True.")
    if not all(name.startswith("__nv_") for name in names):
        lines.append(
            "Add the input that defines it, compiled with relocatable_device_code=True, and check that both sides "
            'agree on extern "C".'
        )
    if job.lto and any(source.kind != "ltoir" for source in job.sources):
        lines.append("LTO can remove a function that only PTX or a cubin calls: compile the caller to LTO-IR too.")
    return "\n".join(lines)


def _users_of(name: str, job: Job) -> str:
    """The inputs that are known to use a symbol, or else those whose symbols cannot be read."""
    known = []
    opaque = []
    for part in parts_of(job.sources):
        symbols = part.symbols(job.arch)
        if symbols is None:
            opaque.append(part.source.label)
        elif name in symbols.undefined:
            known.append(part.label)
    return ", ".join(known) or " or ".join(opaque) or "an input"


def _near_matches(name: str, job: Job) -> list[str]:
    """The definitions with the same name, and other parameters, another namespace or another language linkage."""
    wanted = _last_part(name)
    lines = []
    for part in parts_of(job.sources):
        symbols = part.symbols(job.arch)
        for other in sorted(symbols.defined) if symbols else ():
            if other != name and wanted in other and _last_part(other) == wanted:
                lines.append(f"{part.label} defines {quoted(other)}: make the declaration and the definition agree.")
    return lines[:_NAMES_SHOWN]


def _last_part(symbol: str) -> str:
    return plain_name(symbol).rpartition("::")[2]


def _left_out(names: list[str], job: Job) -> list[str]:
    """Code that is not relocatable often has no symbol for a function, so any such input may be the one."""
    dropped = [part for part in parts_of(job.sources) if part.is_dropped(job.arch, lto=job.lto)]
    owners = []
    for part in dropped:
        symbols = part.symbols(job.arch)
        if symbols is not None and not symbols.defined.isdisjoint(names):
            owners.append(part)
    return [f"{part.label} {NOT_RELOCATABLE}." for part in (owners or dropped)[:_NAMES_SHOWN]]
