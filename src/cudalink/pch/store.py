"""The folder of PCH files, with a record beside each file that says what the PCH may be used for.

A *key* (see `session.key_of`) names a set of includes and the options that they are parsed with. The folder holds:

    KEY.seen             an empty *mark*: these includes are known to be heavy
    KEY-RANDOM.pch       a PCH; one key can have several, for different macros or address spaces
    KEY-RANDOM.json      its `PchRecord`
    KEY-RANDOM.part      a PCH that NVRTC is still writing
    KEY.misses           one byte for each compile that has found no PCH since a PCH was last used
    KEY-PROCESS.lock     held while a PCH is being made

A PCH is an image of NVRTC's memory, and nothing checks it as it is loaded. Reading it to verify a checksum would cost
half of the time that it saves. So its record holds the file's identity and change time, and a file that has been
touched since is never used. A record's `process` includes the ID of this boot, which rules out files that a crash of
the machine cut short.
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

_RECORD_VERSION = 3
_DEFAULT_CAP = 2 << 30
_OUR_FILE_NAMES = r"[0-9a-f]{32}(?:-[0-9a-f]{12})?\.(?:pch|json|part|misses|seen|lock)"


class PchRecord(NamedTuple):
    """What a PCH was made from. The names of these fields are the keys of the stored JSON.

    Attributes:
        path: The PCH file.
        process: The `BareWorker.address_space_id` of the workers that can use the file.
        definitions: The macro definitions of the program that made the PCH, such as "WIDTH=32".
        hidden: The forms (see `opening.form_of`) of those macros that the headers did not use.
        creator: The only source name that the PCH can serve, or None if it serves any name.
        manifest: The headers in the PCH, and all else that it depends on.
        logs: The errors that the headers gave in each failed attempt before the attempt that made the PCH.
        made_for: The key of the attempt that made the PCH.
    """

    path: str
    process: str
    definitions: list[str]
    hidden: list[str]
    creator: str | None
    manifest: Manifest
    logs: Sequence[str] = ()
    made_for: str = ""


class PchUsage(NamedTuple):
    """How many PCH files a store has, and their total size in bytes."""

    files: int
    size: int


def default_folder() -> str:
    """Return the folder of the PCH files that outlive their process."""
    return os.path.join(user_cache_dir(), "cudalink", "pch")


def configured_cap() -> int:
    """Return the number of bytes that the PCH files of one store may take."""
    return size_from_environment("CUDALINK_PCH_MAX_BYTES", _DEFAULT_CAP)


class PchStore(NamedTuple):
    """A folder of PCH files. The methods raise OSError if the folder cannot be used.

    Attributes:
        folder: The folder, which need not exist yet.
        cap: The most bytes that its PCH files may take, or None for no limit.
    """

    folder: str
    cap: int | None = None

    def open(self) -> None:
        """Create the folder if needed, and refuse it unless it is private to this user."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        status = os.stat(self.folder)
        if os.name == "posix" and (status.st_uid != user_id() or stat.S_IMODE(status.st_mode) & 0o077):
            raise PermissionError(f"{self.folder} is open to other users")

    def is_marked(self, key: str) -> bool:
        """Return whether the includes of this key are known to be heavy."""
        return os.path.exists(self._path(f"{key}.seen"))

    def mark(self, key: str) -> None:
        """Note that the includes of this key are heavy, so that their next compile makes a PCH."""
        self.open()
        self._sweep()
        open(self._path(f"{key}.seen"), "wb").close()

    def has_records(self, key: str) -> bool:
        """Return whether this key has any record, without reading or checking the records."""
        return bool(self._files(key, ".json"))

    def has_unfinished_try(self, key: str) -> bool:
        """Return whether a compile is making a PCH for this key, or was killed meanwhile and left its lock file."""
        return bool(self._files(key, ".lock"))

    def records(self, key: str) -> Iterator[PchRecord]:
        """Yield the records of this key whose files are intact, and remove the other records with their files."""
        for path in self._files(key, ".json"):
            pch = path.removesuffix(".json") + ".pch"
            if record := _read_record(pch):
                yield record
            else:
                self.discard(pch)

    def count_miss(self, key: str) -> int:
        """Count a compile that found no PCH. Return the number of such misses since a PCH of this key was last used."""
        with open(self._path(f"{key}.misses"), "ab") as file:
            file.write(b".")
            return file.tell()

    def note_use(self, key: str, record: PchRecord) -> None:
        """Reset the count of misses, and protect the PCH and its mark from being removed as unused."""
        remove(self._path(f"{key}.misses"))
        with contextlib.suppress(OSError):
            os.utime(_record_path(record.path))
            os.utime(self._path(f"{key}.seen"))

    def lock_path(self, key: str, address_space_id: str) -> str:
        """Return the file to lock while making a PCH. Only workers that could share the PCH share the lock."""
        return self._path(f"{key}-{address_space_id}.lock")

    def new_path(self, key: str) -> str:
        """Return a path to which NVRTC may write a PCH. No reader sees that file before `add` is called."""
        return self._path(f"{key}-{os.urandom(6).hex()}{UNFINISHED}")

    def add(self, record: PchRecord) -> PchRecord:
        """Store the file at the record's path, which came from `new_path`. Return the record with its final path."""
        size = os.path.getsize(record.path)
        if self.cap is not None:
            if size > self.cap:
                raise OSError(f"it takes {size} bytes, which is over the cap")
            self._shrink_to(self.cap - size)
        pch = record.path.removesuffix(UNFINISHED) + ".pch"
        os.chmod(record.path, 0o600)
        os.rename(record.path, pch)
        record = record._replace(path=pch)
        _write_record(record)
        return record

    def discard(self, pch: str) -> None:
        """Remove the PCH file at this path, and its record."""
        remove(_record_path(pch))
        remove(pch)

    def usage(self) -> PchUsage:
        sizes = [_size_of(path) for path in self._files(suffix=".pch")]
        return PchUsage(len(sizes), sum(sizes))

    def clear(self) -> None:
        """Remove all of cudalink's files from the folder."""
        for path in self._files():
            remove(path)

    def _files(self, key: str = "", suffix: str = "") -> list[str]:
        """Return the paths of cudalink's files that have this key and this suffix."""
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        wanted = [name for name in names if name.startswith(key) and name.endswith(suffix)]
        return [self._path(name) for name in wanted if re.fullmatch(_OUR_FILE_NAMES, name)]

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def _sweep(self) -> None:
        """Remove what killed processes left behind, and the counts and marks that have not been used for long."""
        sweep(self.folder, r".*\.(?:part|lock|misses)", HOUR)
        sweep(self.folder, r".*\.seen", 7 * DAY)

    def _shrink_to(self, limit: int) -> None:
        """Remove the least recently used PCH files, until the rest take at most `limit` bytes."""
        self._sweep()
        total = 0
        for pch in sorted(self._files(suffix=".pch"), key=_last_use_of, reverse=True):
            total += _size_of(pch)
            if total > limit:
                self.discard(pch)


def _size_of(pch: str) -> int:
    """Return the size of a PCH file, or 0 if another process has removed it."""
    try:
        return os.path.getsize(pch)
    except OSError:
        return 0


def _last_use_of(pch: str) -> float:
    """Return when a PCH was last used, or 0 if it has no record. The record has the time: a PCH is never touched."""
    try:
        return os.path.getmtime(_record_path(pch))
    except OSError:
        return 0


def _record_path(pch: str) -> str:
    return pch.removesuffix(".pch") + ".json"


def _write_record(record: PchRecord) -> None:
    stored = record._asdict() | {
        "version": _RECORD_VERSION,
        "stamp": loader.stamp_of(record.path),
        "manifest": record.manifest.pack().hex(),
        "probes": [probe.hex() for probe in record.manifest.probes],
    }
    with replacing(_record_path(record.path), mode=0o600) as file:
        file.write(json.dumps(stored).encode())


def _read_record(pch: str) -> PchRecord | None:
    """Return the record of a PCH file. Return None if it is damaged or of another version, or the PCH was touched."""
    try:
        with open(_record_path(pch), "rb") as file:
            stored = json.load(file)
        if stored.pop("version") != _RECORD_VERSION or tuple(stored.pop("stamp")) != loader.stamp_of(pch):
            return None
        probes = frozenset(map(bytes.fromhex, stored.pop("probes")))
        manifest = Manifest.unpack(bytes.fromhex(stored["manifest"]))._replace(probes=probes)
        return PchRecord(**stored | {"path": pch, "manifest": manifest})
    except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error):
        return None
