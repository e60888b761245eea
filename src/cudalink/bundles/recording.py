"""Recording a bundle: `record_bundle`, and `record`, which each build calls while a recording is active.

Builds do not go straight into the bundle. Each is first written as a file of its own to the *spool*, a temporary folder
that any number of threads and processes can share without a lock. When the recording ends well, writing.py merges the
spool into the bundle. If the recording is killed, the bundle is untouched, and the next recording removes the spool.
"""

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
    BundleIndex,
    BundleValue,
    RecordedBuild,
    Row,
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
from cudalink.formats.names import without_spacing
from cudalink.formats.text import pack_list, unpack_list

# This file in a spool holds the path of the bundle that the recording adds to. A fresh recording has no such file.
_EARLIER_BUNDLE = "earlier"
_SPOOLED_SUFFIX = ".entry"
# The size of a row's `variant` and `family`, in bytes.
_FIELD_SIZE = 8

# Each recorded build looks into the bundle that is being added to. Its index may be large, so it is kept, by path.
_earlier_indexes: dict[str, BundleIndex] = {}


@contextlib.contextmanager
def record_bundle(path: str | os.PathLike[str], *, fresh: bool = False) -> Iterator[None]:
    """Record every compile, link and fatbin that this process makes inside a ``with`` block, into a bundle.

    Ship the file, and pass ``cache=Bundle(path)`` or set CUDALINK_BUNDLE, to get the same builds on a machine with
    no compiler. Cache hits and batches are recorded too. A build that cannot be cached, such as one that uses
    ``__TIME__``, is left out with a RuntimeWarning. To record other processes too, or several architectures, use
    ``cudalink bundle record``.

    The file is replaced atomically when the block ends. If the block raises, or the process is killed, the file
    stays as it was. Several processes may record into one file at the same time.

    Args:
        path: The bundle. It is created if it does not exist, and is added to if it does.
        fresh: Keep only the builds of this recording. This also replaces a damaged bundle.

    Returns:
        A context manager that yields None.

    Raises:
        InputError: The file is not a bundle, is damaged, or cannot be read or written. That is checked before the
            block starts, and again when the file is written.

    Example:
        >>> program = Program('extern "C" __global__ void k() {}', "c++", ProgramOptions(arch=80))
        >>> with record_bundle("app.bundle", fresh=True):
        ...     cubin = program.compile("cubin")
        >>> program.compile("cubin", cache=Bundle("app.bundle")).code == cubin.code
        True
    """
    with spool_for(path, fresh=fresh) as spool:
        spools.append(spool)
        try:
            yield
        finally:
            spools.remove(spool)


@contextlib.contextmanager
def spool_for(path: str | os.PathLike[str], *, fresh: bool) -> Iterator[str]:
    """Yield a new spool folder. If the block ends without an error, merge the spool into the bundle at `path`."""
    writer = BundleWriter(path, fresh=fresh)
    folder = TemporaryFolder("spool")
    try:
        if not fresh:
            pathlib.Path(folder.path, _EARLIER_BUNDLE).write_bytes(os.fsencode(writer.path))
        yield folder.path
        writer.write([rows_in(*_spooled_files(folder.path))])
    finally:
        folder.remove()


def is_spool_empty(spool: str) -> bool:
    """Return whether nothing has been recorded into a spool."""
    return not _spooled_files(spool)


def record(
    asked: Asked, job: Job, result: Result, builds: Sequence[str], more_names: dict[bytes, bytes] | None = None
) -> Result:
    """Write a build to every active spool, and return the result that the caller has to use from now on.

    That result has the code that was recorded, which is an earlier recording's code if that is of the same build.

    Args:
        asked: What was asked for, which gives the key.
        job: The job that gave the result.
        result: The result, with the manifest of the headers that it read.
        builds: The build IDs of the native libraries that made the result.
        more_names: Further name expressions that the same code answers, each with its lowered name.
    """
    manifest = result.manifest or Manifest({}, {})
    if manifest.why_uncacheable:
        warn_not_recorded(asked.sources[0].name, manifest.why_uncacheable)
        return result
    more_names = more_names or {}
    key = asked.digest()
    note = misses.note_of(asked, [*builds, _digest_of_headers(manifest)])
    stored = result._replace(lowered=(*result.lowered, *more_names.values()))

    # Paths are stored relative to the job's folders, so that the build is also served where those have moved.
    users_headers = among_toolkit = Manifest({}, {})
    if job.sources[0].kind == "c++":
        roots = Roots(job)
        users_headers = roots.shorten(manifest, users_only=True)
        among_toolkit = search.users_headers_among_toolkit(job, manifest)
        stored = roots.shorten_result(stored)

    major = release_needed(result, asked.target)[0].to_bytes(_FIELD_SIZE)
    variant = hashlib.sha256(major + users_headers.pack()).digest()[:_FIELD_SIZE]
    expressions = [*asked.expressions, *more_names]
    inputs = [key_of_input(source.data) for source in asked.sources if source.units]
    markers = [_marker(of_input, bytes(_FIELD_SIZE), bytes(_FIELD_SIZE)) for of_input in inputs]
    instances = keys_of_instances(asked, list(map(without_spacing, expressions)))
    markers += [_marker(instance, key[:_FIELD_SIZE], major) for instance in instances]

    for spool in active_spools():
        # The bytes of a build can differ from one process to the next, and a recorded link is found by those of its
        # inputs. So the code that was recorded first is kept, as long as the libraries and every header are the same.
        first = _earlier_build(spool, key, variant)
        is_same = first and first.note == note and unpack_list(first.value.expressions) == expressions
        if first and is_same and bundle_file.can_be_recorded_again(first, job, manifest):
            stored = _with_code_of(first.result, stored)
        value = BundleValue(
            note.as_json().encode(),
            users_headers.pack(),
            entry.encode_result(key, stored),
            pack_list(expressions),
            pack_list(inputs),
            among_toolkit.pack(),
        )
        build = bundle_file.pack_row(key, variant, bytes.fromhex(note.family), pack_list(value))
        # The spool may be removed at any moment, if this process is a child that outlives the recording.
        with contextlib.suppress(FileNotFoundError):
            for row, packed in (build, *markers):
                _write_to_spool(spool, row, packed)
    return _with_code_of(stored, result)._replace(lowered=stored.lowered[: len(result.lowered)])


def record_winner(key: bytes, value: bytes) -> None:
    """Write the winner of a tuning to every active spool."""
    for spool in active_spools():
        with contextlib.suppress(FileNotFoundError):
            _write_to_spool(spool, *bundle_file.pack_row(key, bytes(_FIELD_SIZE), bundle_file.WINNER_FAMILY, value))


def warn_not_recorded(name: str, reason: str) -> None:
    warn(f"'{name}' is left out of the bundle: {reason}.")


def _spooled_files(spool: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(spool), f"*{_SPOOLED_SUFFIX}")))


def _with_code_of(other: Result, result: Result) -> Result:
    """Return `result` with the code of `other`. The fields that name symbols in the code come from `other` too."""
    return result._replace(code=other.code, lowered=other.lowered, dynamic_shared=other.dynamic_shared)


def _digest_of_headers(manifest: Manifest) -> str:
    """Return a digest of the contents of every header that a build read, including the toolkit's headers."""
    return f"headers {digest_of('', sorted(manifest.files.values())).hex()[:16]}"


def _marker(key: bytes, variant: bytes, family: bytes) -> tuple[Row, bytes]:
    """Return a row with no value. file.py explains the two kinds of marker."""
    return bundle_file.pack_row(key, variant, family, b"")


def _write_to_spool(spool: str, row: Row, packed: bytes) -> None:
    """Write one row to a spool, as a complete bundle file with that single row."""
    with replacing(_spooled_path(spool, row.key, row.variant, b"" if row.size else row.family)) as file:
        file.write(bundle_file.head_for([row]) + packed)


def _spooled_path(spool: str, *identity: bytes) -> str:
    """Return the path of a spooled row. A row with the same `identity` replaces the file."""
    return os.path.join(spool, b"".join(identity).hex() + _SPOOLED_SUFFIX)


def _earlier_build(spool: str, key: bytes, variant: bytes) -> RecordedBuild | None:
    """Return the build with this key and variant from the spool, or else from the bundle that is being added to."""
    with contextlib.suppress(OSError, Damaged), open(_spooled_path(spool, key, variant), "rb") as file:
        return read_recorded(file, next(bundle_file.read_index(file).rows()))
    with contextlib.suppress(OSError, Damaged):
        path = os.fsdecode(pathlib.Path(spool, _EARLIER_BUNDLE).read_bytes())
        with open(path, "rb") as file:
            _earlier_indexes[path] = bundle_file.read_index(file, _earlier_indexes.get(path))
            for row in _earlier_indexes[path].with_key(key):
                if row.variant == variant:
                    return read_recorded(file, row)
    return None
