"""Recording a bundle. Each build is first written to a spool folder, which any number of processes can share."""

import contextlib
import glob
import hashlib
import os
import pathlib
from collections.abc import Iterator, Sequence

from cudalink.backends.base import Job, Result
from cudalink.bundles import active_spools, search, spools
from cudalink.bundles import file as bundle_file
from cudalink.bundles.file import (
    Index,
    Recorded,
    Row,
    Value,
    key_of_input,
    keys_of_instances,
    read_recorded,
    release_needed,
)
from cudalink.bundles.writing import BundleWriter, rows_in
from cudalink.cache import entry, misses
from cudalink.cache.key import Asked, Roots, digest_of
from cudalink.cpp.manifest import Manifest
from cudalink.errors import warn
from cudalink.files import TemporaryFolder, replacing
from cudalink.formats.image import Damaged
from cudalink.formats.text import pack_list, unpack_list

_EARLIER = "earlier"
_SPOOLED = ".entry"
_SHORT = 8

# Each build looks into the bundle that is being added to, whose index may be large.
_earlier_indexes: dict[str, Index] = {}


@contextlib.contextmanager
def record_bundle(path: str | os.PathLike[str], *, fresh: bool = False) -> Iterator[None]:
    """Add every compile, link and fatbin of this process, while the block runs, to the bundle at `path`.

    With `fresh`, the bundle keeps nothing else. The file is replaced in one step when the block ends, and is left as
    it was if the block raises.
    """
    with spool_for(path, fresh=fresh) as spool:
        spools.append(spool)
        try:
            yield
        finally:
            spools.remove(spool)


@contextlib.contextmanager
def spool_for(path: str | os.PathLike[str], *, fresh: bool) -> Iterator[str]:
    """A folder to record into, whose builds are added to the bundle at the end."""
    writer = BundleWriter(path, fresh=fresh)
    folder = TemporaryFolder("spool")
    with writer.guarded(folder.path), contextlib.ExitStack() as stack:
        stack.callback(folder.remove)
        if not fresh:
            pathlib.Path(folder.path, _EARLIER).write_bytes(os.fsencode(writer.path))
        yield folder.path
        writer.write([rows_in(*_spooled_in(folder.path))])


def is_empty(spool: str) -> bool:
    return not _spooled_in(spool)


def _spooled_in(spool: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(spool), f"*{_SPOOLED}")))


def record(
    asked: Asked, job: Job | None, result: Result, builds: Sequence[str], more_names: dict[bytes, bytes] | None = None
) -> Result:
    """Add a build to every spool, and return the result to use.

    `job` is the one that gave the result, and `builds` are those of its libraries. `more_names` are further name
    expressions that the same code answers, with their lowered names.
    """
    manifest = result.manifest or Manifest({}, {})
    if manifest.why_uncacheable:
        warn_not_recorded(asked.sources[0].name, manifest.why_uncacheable)
        return result
    more_names = more_names or {}
    key = asked.digest()
    note = misses.note_of(asked, [*builds, _digest_of_headers(manifest)])
    stored = result._replace(lowered=(*result.lowered, *more_names.values()))
    users_headers = among_toolkit = Manifest({}, {})
    if job is not None and job.sources[0].kind == "c++":
        roots = Roots(job)
        users_headers = roots.shorten(manifest, users_only=True)
        among_toolkit = search.users_headers(job, manifest)
        stored = stored._replace(log=roots.shorten_log(result.log))
    major = release_needed(result, asked.target)[0].to_bytes(_SHORT)
    variant = hashlib.sha256(major + users_headers.pack()).digest()[:_SHORT]
    expressions = [*asked.expressions, *more_names]
    inputs = [key_of_input(source.data) for source in asked.sources if source.units]

    markers = [_marker(of_input, bytes(_SHORT), bytes(_SHORT)) for of_input in inputs]
    markers += [_marker(instance, key[:_SHORT], major) for instance in keys_of_instances(asked, expressions)]
    for spool in active_spools():
        # The bytes of a build can differ from one process to the next, and a recorded link is found by those of its
        # inputs. So the first answer stays the answer, for as long as the libraries and every header are the same.
        first = _recorded(spool, key, variant)
        is_same = first and first.note == note and unpack_list(first.value.expressions) == expressions
        if first and is_same and first.is_trusted(job, manifest):
            stored = _with_code_of(first.result, stored)
        value = Value(
            note.as_json().encode(),
            users_headers.pack(),
            entry.encode_result(key, stored),
            pack_list(expressions),
            pack_list(inputs),
            among_toolkit.pack(),
        )
        build = bundle_file.pack(key, variant, bytes.fromhex(note.family), pack_list(value))
        # The recording may end at any moment, if this process is a child that outlives it.
        with contextlib.suppress(FileNotFoundError):
            for row, packed in (build, *markers):
                _spool(spool, row, packed)
    return _with_code_of(stored, result)._replace(lowered=stored.lowered[: len(result.lowered)])


def _with_code_of(other: Result, result: Result) -> Result:
    """Return `result` with the code of `other`. The fields that name symbols in the code come from `other` too."""
    return result._replace(code=other.code, lowered=other.lowered, dynamic_shared=other.dynamic_shared)


def warn_not_recorded(name: str, reason: str) -> None:
    warn(f"'{name}' is left out of the bundle: {reason}.")


def _digest_of_headers(manifest: Manifest) -> str:
    """This covers the toolkit's headers too, wherever they lie."""
    return f"headers {digest_of('', sorted(manifest.files.values())).hex()[:16]}"


def _marker(key: bytes, variant: bytes, family: bytes) -> tuple[Row, bytes]:
    return bundle_file.pack(key, variant, family, b"")


def _spool(spool: str, row: Row, packed: bytes) -> None:
    """A spooled row is a bundle of one row."""
    with replacing(_spooled_path(spool, row.key, row.variant, b"" if row.size else row.family)) as file:
        file.write(bundle_file.head_for([row]) + packed)


def _spooled_path(spool: str, *identity: bytes) -> str:
    return os.path.join(spool, b"".join(identity).hex() + _SPOOLED)


def _recorded(spool: str, key: bytes, variant: bytes) -> Recorded | None:
    """What this recording has for a build, or else the bundle that it adds to."""
    with contextlib.suppress(OSError, Damaged), open(_spooled_path(spool, key, variant), "rb") as file:
        return read_recorded(file, next(bundle_file.read_index(file).rows()))
    with contextlib.suppress(OSError, Damaged):
        path = os.fsdecode(pathlib.Path(spool, _EARLIER).read_bytes())
        with open(path, "rb") as file:
            _earlier_indexes[path] = bundle_file.read_index(file, _earlier_indexes.get(path))
            for row in _earlier_indexes[path].with_key(key):
                if row.variant == variant:
                    return read_recorded(file, row)
    return None
