"""Recording a bundle. Each build is first written to a spool folder, which any number of processes can share."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pathlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudalink.backends.base import Result
from cudalink.cache import bundle_file, defaults, entry, notes, staging
from cudalink.cache.bundle import Value, key_of_input
from cudalink.cache.bundle_file import Row
from cudalink.cache.key import Asked
from cudalink.cache.manifests import pack_manifest
from cudalink.cache.portable import Roots
from cudalink.errors import InputError, warn
from cudalink.formats import blaming
from cudalink.formats.image import Damaged
from cudalink.includes.manifest import Manifest
from cudalink.options.values import string
from cudalink.scratch import whole_files
from cudalink.scratch.folders import Folder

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
        defaults.spools.append(spool)
        try:
            yield
        finally:
            defaults.spools.remove(spool)


@contextlib.contextmanager
def spool_for(path: str | os.PathLike[str]) -> Iterator[str]:
    """A folder to record into, whose builds are added to the bundle at the end."""
    target = os.path.realpath(os.path.expanduser(string("path", path)))
    if os.path.isdir(target) or not os.path.isdir(os.path.dirname(target)):
        raise InputError(f"The bundle '{target}' must be a file in a folder that exists.")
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
    with staging.locked(f"{target}.lock"), whole_files.replacing(target) as out, contextlib.ExitStack() as files:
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


def record(asked: Asked, result: Result, roots: Roots | None, toolchain: list[str]) -> Result:
    """Add a build to every spool. Returns the result to use, which may be one that was recorded before.

    The bytes of a build can differ from one process to the next, and a recorded link is found by those of its inputs.
    So the first answer of a toolchain stays the answer.
    """
    manifest = result.manifest or Manifest({}, {})
    if manifest.why_uncacheable:
        warn_not_recorded(asked.sources[0].name, manifest.why_uncacheable)
        return result
    key = asked.digest()
    note = notes.note_of(asked, toolchain)
    packed = pack_manifest(roots.shorten(manifest, users_only=True) if roots else manifest)
    variant = hashlib.sha256(packed).digest()[:8]
    for spool in defaults.active_spools():
        earlier = _recorded(spool, key, variant)
        if earlier is not None and earlier.note == note.as_json().encode():
            first = earlier.result(key)
            result = result._replace(code=first.code, lowered=first.lowered)
        stored = result._replace(log=roots.shorten_log(result.log)) if roots else result
        value = Value(note.as_json().encode(), packed, entry.encode_result(key, stored))
        _spool(spool, key, variant, bytes.fromhex(note.family), entry.pack_list(value))
        for source in asked.sources:
            if source.kind == "ptx":
                _spool(spool, key_of_input(source.data), _NO_DIGEST, _NO_DIGEST, b"")
    return result


def warn_not_recorded(name: str, reason: str) -> None:
    warn(f"'{name}' is left out of the bundle: {reason}.")


def _spooled_path(spool: str, key: bytes, variant: bytes) -> str:
    return os.path.join(spool, (key + variant).hex() + _SPOOLED)


def _spool(spool: str, key: bytes, variant: bytes, family: bytes, value: bytes) -> None:
    """A spooled build is a bundle of one row."""
    row, packed = bundle_file.pack(key, variant, family, value)
    with whole_files.replacing(_spooled_path(spool, key, variant)) as file:
        file.write(bundle_file.head_for([row]) + packed)


def _recorded(spool: str, key: bytes, variant: bytes) -> Value | None:
    for path in (_spooled_path(spool, key, variant), os.fsdecode(pathlib.Path(spool, _TARGET).read_bytes())):
        with contextlib.suppress(OSError, Damaged), open(path, "rb") as file:
            for row in bundle_file.read_index(file).with_key(key):
                if row.variant == variant:
                    return Value.unpack(bundle_file.read_value(file, row))
    return None
