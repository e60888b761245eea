"""A folder of PCH files. Each has a record beside it, which says what it may be used for.

A PCH is an image of NVRTC's memory, and nothing checks it as it is loaded. So its record holds the file's identity and
change time, and a file that has been touched since is never used. Reading it to check a sum would cost half of what it
saves. A record's `process` has the ID of this boot, which rules out files that a crash cut short.
"""

import contextlib
import json
import os
import re
import stat
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudalink.cpp.manifest import Manifest
from cudalink.files import DAY, HOUR, UNFINISHED, remove, replacing, sweep, user_id
from cudalink.options.table import size_from_environment
from cudalink.toolchain import loader
from cudalink.toolchain.process import user_cache_dir

_VERSION = 3
_DEFAULT_CAP = 2 << 30
_OURS = r"[0-9a-f]{32}(?:-[0-9a-f]{12})?\.(?:pch|json|part|misses|seen|lock)"


class Record(NamedTuple):
    """What a PCH was made from.

    `process` is equal for processes that can share it. `definitions` are its creator's macros, and `hidden` are the
    forms of those that it did not use. `creator` is the one source name that it serves, or None for any. `logs` are
    the errors of its headers in each attempt that failed, and `made_for` is the key of the attempt that followed.
    """

    path: str
    process: str
    definitions: list[str]
    hidden: list[str]
    creator: str | None
    manifest: Manifest
    logs: Sequence[str] = ()
    made_for: str = ""


class Usage(NamedTuple):
    files: int
    size: int


def default_folder() -> str:
    return os.path.join(user_cache_dir(), "cudalink", "pch")


def configured_cap() -> int:
    return size_from_environment("CUDALINK_PCH_MAX_BYTES", _DEFAULT_CAP)


class PchStore(NamedTuple):
    """A key is *marked* once its includes are known to be heavy. The methods raise OSError if the folder is unfit."""

    folder: str
    cap: int | None = None

    def open(self) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        status = os.stat(self.folder)
        if os.name == "posix" and (status.st_uid != user_id() or stat.S_IMODE(status.st_mode) & 0o077):
            raise PermissionError(f"{self.folder} is open to other users")

    def _files(self, key: str = "", suffix: str = "") -> list[str]:
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        wanted = [name for name in names if name.startswith(key) and name.endswith(suffix)]
        return [self._path(name) for name in wanted if re.fullmatch(_OURS, name)]

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def is_marked(self, key: str) -> bool:
        return os.path.exists(self._path(f"{key}.seen"))

    def mark(self, key: str) -> None:
        self.open()
        self._sweep()
        open(self._path(f"{key}.seen"), "wb").close()

    def count_miss(self, key: str) -> int:
        """Returns the number of misses since a PCH of this key was last used."""
        with open(self._path(f"{key}.misses"), "ab") as file:
            file.write(b".")
            return file.tell()

    def note_use(self, key: str, record: Record) -> None:
        remove(self._path(f"{key}.misses"))
        with contextlib.suppress(OSError):
            os.utime(_record_of(record.path))
            os.utime(self._path(f"{key}.seen"))

    def lock_path(self, key: str, process: str) -> str:
        return self._path(f"{key}-{process}.lock")

    def records(self, key: str) -> Iterator[Record]:
        """The records whose files are as they were written. The others are removed."""
        for path in self._files(key, ".json"):
            pch = path.removesuffix(".json") + ".pch"
            if record := _read_record(pch):
                yield record
            else:
                self.discard(pch)

    def new_path(self, key: str) -> str:
        """Where NVRTC may write a PCH. No reader sees it before `add`."""
        return self._path(f"{key}-{os.urandom(6).hex()}{UNFINISHED}")

    def add(self, record: Record) -> Record:
        """Take in the file at the record's path, which came from `new_path`. Returns the record as it is stored."""
        size = os.path.getsize(record.path)
        if self.cap is not None:
            if size > self.cap:
                raise OSError(f"it takes {size} bytes, which is over the cap")
            self._evict(self.cap - size)
        pch = record.path.removesuffix(UNFINISHED) + ".pch"
        os.chmod(record.path, 0o600)
        os.rename(record.path, pch)
        record = record._replace(path=pch)
        _write_record(record)
        return record

    def discard(self, pch: str) -> None:
        remove(_record_of(pch))
        remove(pch)

    def usage(self) -> Usage:
        sizes = [_status(path).size for path in self._files(suffix=".pch")]
        return Usage(len(sizes), sum(sizes))

    def clear(self) -> None:
        for path in self._files():
            remove(path)

    def _sweep(self) -> None:
        sweep(self.folder, r".*\.(?:part|lock|misses)", HOUR)
        sweep(self.folder, r".*\.seen", 7 * DAY)

    def _evict(self, room: int) -> None:
        self._sweep()
        newest_first = sorted(self._files(suffix=".pch"), key=lambda pch: -_status(_record_of(pch)).used)
        for pch in newest_first:
            room -= _status(pch).size
            if room < 0:
                self.discard(pch)


class _Status(NamedTuple):
    size: int
    used: float


def _status(path: str) -> _Status:
    """Another process may have removed the file."""
    try:
        status = os.stat(path)
    except OSError:
        return _Status(0, 0)
    return _Status(status.st_size, status.st_mtime)


def _record_of(pch: str) -> str:
    return pch.removesuffix(".pch") + ".json"


def _write_record(record: Record) -> None:
    stored = record._asdict() | {
        "version": _VERSION,
        "stamp": loader.stamp_of(record.path),
        "manifest": record.manifest.pack().hex(),
        "probes": [probe.hex() for probe in record.manifest.probes],
    }
    with replacing(_record_of(record.path), mode=0o600) as file:
        file.write(json.dumps(stored).encode())


def _read_record(pch: str) -> Record | None:
    try:
        with open(_record_of(pch), "rb") as file:
            stored = json.load(file)
        if stored.pop("version") != _VERSION or tuple(stored.pop("stamp")) != loader.stamp_of(pch):
            return None
        probes = frozenset(map(bytes.fromhex, stored.pop("probes")))
        manifest = Manifest.unpack(bytes.fromhex(stored["manifest"]))._replace(probes=probes)
        return Record(**stored | {"path": pch, "manifest": manifest})
    except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error):
        return None
