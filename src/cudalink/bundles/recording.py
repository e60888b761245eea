"""Recording a bundle. Each build is first written to a spool folder, which any number of processes can share."""

import contextlib
import functools
import hashlib
import os
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cudalink.backends.base import Job, Result
from cudalink.bundles import active_spools, spools
from cudalink.bundles import file as bundle_file
from cudalink.bundles.bundle import Value, key_of_input
from cudalink.bundles.file import Row
from cudalink.cache import entry, notes
from cudalink.cache.key import Asked, asked_of
from cudalink.cache.roots import Roots
from cudalink.errors import InputError, warn
from cudalink.files.atomic import replacing
from cudalink.files.locks import locked
from cudalink.files.temporary import Folder
from cudalink.formats import blaming
from cudalink.formats.image import Damaged
from cudalink.formats.lists import pack_list
from cudalink.includes.manifest import Manifest
from cudalink.options.values import string
from cudalink.plans import Plan, Request, Toolchain

_TARGET = "target"
_SPOOLED = ".entry"
_NO_DIGEST = bytes(8)


class _Pending(NamedTuple):
    row: Row
    read_packed: Callable[[], bytes]


@contextlib.contextmanager
def record_bundle(path: str | os.PathLike[str]) -> Iterator[None]:
    """Add every compile, link and fatbin of this process, while the block runs, to the bundle at `path`.

    The file is replaced in one step when the block ends, and is left as it was if the block raises.
    """
    with spool_for(path) as spool:
        spools.append(spool)
        try:
            yield
        finally:
            spools.remove(spool)


@contextlib.contextmanager
def spool_for(path: str | os.PathLike[str]) -> Iterator[str]:
    """A folder to record into, whose builds are added to the bundle at the end."""
    target = os.path.realpath(os.path.expanduser(string("path", path)))
    if (os.path.exists(target) and not os.path.isfile(target)) or not os.path.isdir(os.path.dirname(target)):
        raise InputError(f"The bundle '{target}' must be a regular file in a folder that exists.")
    with contextlib.ExitStack() as files:
        _rows_in(target, files)
    folder = Folder("spool")
    try:
        pathlib.Path(folder.path, _TARGET).write_bytes(os.fsencode(target))
        yield folder.path
        _merge(folder.path, target)
    finally:
        folder.remove()


def is_empty(spool: str) -> bool:
    return not any(name.endswith(_SPOOLED) for name in os.listdir(spool))


def _rows_in(path: str, files: contextlib.ExitStack) -> dict[bytes, _Pending]:
    """The rows of a bundle, by key and variant. A file that is not a bundle is refused, so that it is not replaced."""
    if not os.path.exists(path) or not os.path.getsize(path):
        return {}
    file = files.enter_context(open(path, "rb"))  # noqa: SIM115
    with blaming(f"'{path}'"):
        rows = bundle_file.read_index(file).rows()
    return {row.key + row.variant: _Pending(row, functools.partial(bundle_file.read_packed, file, row)) for row in rows}


def _merge(spool: str, target: str) -> None:
    with locked(f"{target}.lock"), replacing(target) as out, contextlib.ExitStack() as files:
        pending = _rows_in(target, files)
        for path in pathlib.Path(spool).glob(f"*{_SPOOLED}"):
            with path.open("rb") as file:
                (row,) = bundle_file.read_index(file).rows()
            pending[row.key + row.variant] = _Pending(row, functools.partial(_read_spooled, path, row))
        in_order = [pending[name] for name in sorted(pending)]
        out.write(bundle_file.head_for([one.row for one in in_order]))
        with blaming(f"'{target}'"):
            out.writelines(one.read_packed() for one in in_order)


def _read_spooled(path: pathlib.Path, row: Row) -> bytes:
    with path.open("rb") as file:
        return bundle_file.read_packed(file, row)


def record_build(request: Request, plan: Plan, result: Result, *, from_bundle: bool) -> Result:
    """Record the result of a request's plan. Returns the result to use."""
    if plan.finished is not None:
        return result
    if reason := plan.why_uncacheable():
        _warn_not_recorded(plan.job.name, reason)
        return result
    builds = () if from_bundle else plan.job.backend.identity().builds
    return record(asked_of(request.plan(Toolchain()).job), plan.job, result, builds)


def record(asked: Asked, job: Job | None, result: Result, builds: Sequence[str]) -> Result:
    """Add a build to every spool. `job` is the one that gave the result, and `builds` are those of its libraries.

    Returns the result to use. The bytes of a build can differ from one process to the next, and a recorded link is
    found by those of its inputs. So the first answer of a toolchain stays the answer.
    """
    manifest = result.manifest or Manifest({}, {})
    if manifest.why_uncacheable:
        _warn_not_recorded(asked.sources[0].name, manifest.why_uncacheable)
        return result
    key = asked.digest()
    note = notes.note_of(asked, list(builds))
    log = result.log
    if job is not None and job.sources[0].kind == "c++":
        roots = Roots(job)
        manifest = roots.shorten(manifest, users_only=True)
        log = roots.shorten_log(log)
    packed = manifest.pack()
    variant = hashlib.sha256(packed).digest()[:8]
    for spool in active_spools():
        earlier = _recorded(spool, key, variant)
        if earlier is not None and earlier.note == note.as_json().encode():
            first = earlier.read(key, job)
            if first.is_trusted(job):
                result = result._replace(code=first.result.code, lowered=first.result.lowered)
        value = Value(note.as_json().encode(), packed, entry.encode_result(key, result._replace(log=log)))
        # The recording may end at any moment, if this process is a child that outlives it.
        with contextlib.suppress(FileNotFoundError):
            _spool(spool, key, variant, bytes.fromhex(note.family), pack_list(value))
            for source in asked.sources:
                if source.kind == "ptx":
                    _spool(spool, key_of_input(source.data), _NO_DIGEST, _NO_DIGEST, b"")
    return result


def _warn_not_recorded(name: str, reason: str) -> None:
    warn(f"'{name}' is left out of the bundle: {reason}.")


def _spooled_path(spool: str, key: bytes, variant: bytes) -> str:
    return os.path.join(spool, (key + variant).hex() + _SPOOLED)


def _spool(spool: str, key: bytes, variant: bytes, family: bytes, value: bytes) -> None:
    """A spooled build is a bundle of one row."""
    row, packed = bundle_file.pack(key, variant, family, value)
    with replacing(_spooled_path(spool, key, variant)) as file:
        file.write(bundle_file.head_for([row]) + packed)


def _recorded(spool: str, key: bytes, variant: bytes) -> Value | None:
    paths = [_spooled_path(spool, key, variant)]
    with contextlib.suppress(FileNotFoundError):
        paths.append(os.fsdecode(pathlib.Path(spool, _TARGET).read_bytes()))
    for path in paths:
        with contextlib.suppress(OSError, Damaged), open(path, "rb") as file:
            for row in bundle_file.read_index(file).with_key(key):
                if row.variant == variant:
                    return Value.unpack(bundle_file.read_value(file, row))
    return None
