"""A folder of PCH files. Each has a record beside it, which says what it may be used for.

A PCH is an image of NVRTC's memory, and nothing checks it as it is loaded. So its record holds the file's identity and
change time, and a file that has been touched since is never used. Reading it to check a sum would cost half of what it
saves. Keys include the ID of this boot, which rules out another machine's files, and those that a crash cut short.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.errors import InputError
from cudalink.includes.manifest import Manifest
from cudalink.scratch.folders import user_id
from cudalink.toolchain import loader
from cudalink.toolchain.directory import user_cache_dir

_VERSION = 1
_DEFAULT_CAP = 2 << 30
_OURS = r"[0-9a-f]{32}(?:-[0-9a-f]{12})?\.(?:pch|json|part|misses|seen|lock)"
_HOUR = 3600
_LIFETIMES = {".part": _HOUR, ".lock": _HOUR, ".misses": _HOUR, ".seen": 7 * 24 * _HOUR}


class Record(NamedTuple):
    """What a PCH was made from.

    `hidden` are the macros that its headers cannot see, and `visible` are the definitions that went into it.
    `creator` is the one source name that it serves, or None for any. `logs` are the errors of the headers that called
    for fallbacks, in order.
    """

    hidden: list[str]
    visible: list[str]
    creator: str | None
    logs: list[str]
    manifest: Manifest
    path: str = ""


class Usage(NamedTuple):
    files: int
    size: int


def default_folder() -> str:
    return os.path.join(user_cache_dir(), "cudalink", "pch")


def configured_cap() -> int:
    cap = os.environ.get("CUDALINK_PCH_MAX_BYTES")
    if not cap:
        return _DEFAULT_CAP
    if not (cap.isascii() and cap.isdigit() and int(cap)):
        raise InputError(f"CUDALINK_PCH_MAX_BYTES={cap!r} must be a positive whole number of bytes.")
    return int(cap)


class PchStore(NamedTuple):
    """Its methods raise OSError where the folder cannot be used."""

    folder: str
    cap: int | None = None
    is_temporary: bool = False

    def open(self) -> None:
        os.makedirs(self.folder, 0o700, exist_ok=True)
        self._require_private()

    def _require_private(self) -> None:
        status = os.stat(self.folder)
        if os.name == "posix" and (status.st_uid != user_id() or stat.S_IMODE(status.st_mode) & 0o077):
            raise PermissionError(f"{self.folder} is open to other users")

    def _files(self, key: str = "", suffix: str = "") -> list[str]:
        names = os.listdir(self.folder) if os.path.isdir(self.folder) else []
        wanted = [name for name in names if name.startswith(key) and name.endswith(suffix)]
        return [os.path.join(self.folder, name) for name in wanted if re.fullmatch(_OURS, name)]

    def has(self, key: str) -> bool:
        return bool(self._files(key, ".json"))

    def records(self, key: str) -> Iterator[Record]:
        """The records whose files are as they were written. The others are removed."""
        for path in self._files(key, ".json"):
            self._require_private()
            pch = path.removesuffix(".json") + ".pch"
            if record := _read(path, pch):
                yield record
            else:
                self.discard(pch)

    def new_path(self, key: str) -> str:
        """Where NVRTC may write a PCH. No reader sees it before `add`."""
        return os.path.join(self.folder, f"{key}-{os.urandom(6).hex()}.part")

    def add(self, written: str, record: Record) -> None:
        size = os.path.getsize(written)
        if self.cap is not None:
            if size > self.cap:
                raise OSError(f"it takes {size} bytes, which is over the cap")
            self._evict(self.cap - size)
        stem = written.removesuffix(".part")
        os.chmod(written, 0o600)
        os.rename(written, f"{stem}.pch")
        with open(written, "x", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            json.dump(_as_json(record, f"{stem}.pch"), file)
        os.rename(written, f"{stem}.json")

    def discard(self, pch: str) -> None:
        for suffix in (".json", ".pch", ".part"):
            _unlink(os.path.splitext(pch)[0] + suffix)

    def was_seen(self, key: str) -> bool:
        """Whether this has been asked before."""
        path = os.path.join(self.folder, f"{key}.seen")
        if os.path.exists(path):
            return True
        self.open()
        self._sweep()
        open(path, "ab").close()
        return False

    def note_use(self, key: str, record: Record) -> None:
        _unlink(os.path.join(self.folder, f"{key}.misses"))
        with contextlib.suppress(OSError):
            os.utime(record.path.removesuffix(".pch") + ".json")

    def note_miss(self, key: str) -> int:
        """The number of misses since a PCH of this key was last used."""
        with open(os.path.join(self.folder, f"{key}.misses"), "ab") as file:
            file.write(b".")
            return file.tell()

    def lock_path(self, key: str) -> str:
        return os.path.join(self.folder, f"{key}.lock")

    def usage(self) -> Usage:
        sizes = [_size(path) for path in self._files(suffix=".pch")]
        return Usage(len(sizes), sum(sizes))

    def clear(self) -> None:
        for path in self._files():
            _unlink(path)

    def _sweep(self) -> None:
        for path in self._files():
            lifetime = _LIFETIMES.get(os.path.splitext(path)[1])
            if lifetime and _time_of(path) < time.time() - lifetime:
                _unlink(path)

    def _evict(self, room: int) -> None:
        self._sweep()
        newest_first = sorted(self._files(suffix=".pch"), key=lambda pch: -_time_of(pch.removesuffix("pch") + "json"))
        for pch in newest_first:
            room -= _size(pch)
            if room < 0:
                self.discard(pch)


def _as_json(record: Record, pch: str) -> dict[str, object]:
    manifest = record.manifest
    return {
        "version": _VERSION,
        "stamp": loader.stamp_of(pch),
        "terms": [record.hidden, record.visible, record.creator, record.logs],
        "files": {path: digest.hex() for path, digest in manifest.files.items()},
        "places": {path: state.decode() for path, state in manifest.searched.items()},
        "probes": sorted(probe.decode() for probe in manifest.probes),
    }


def _read(path: str, pch: str) -> Record | None:
    try:
        with open(path, encoding="utf-8") as file:
            stored = json.load(file)
        if stored["version"] != _VERSION or tuple(stored["stamp"]) != loader.stamp_of(pch):
            return None
        files = {name: bytes.fromhex(digest) for name, digest in stored["files"].items()}
        places = {name: state.encode() for name, state in stored["places"].items()}
        manifest = Manifest(files, places, None, frozenset(probe.encode() for probe in stored["probes"]))
        hidden, visible, creator, logs = stored["terms"]
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return Record(hidden, visible, creator, logs, manifest, pch)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _time_of(path: str) -> float:
    try:
        return os.path.getmtime(path)
    except OSError:
        return 0


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
