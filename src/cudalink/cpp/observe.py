"""Makes the Manifest of a compile from NVRTC's list of the headers that it read.

The list names only the files that were read. `observe` adds the rest of what the result depends on: the places where a
new file would shadow a listed header, and the targets of ``__has_include``, which scan.py finds.

The headers are hashed after the compile, so a header that was edited meanwhile would be recorded with content that
NVRTC never saw. A `Stopwatch` that is started before the compile detects such edits, and the result is then not cached.
"""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink.cpp.manifest import ABSENT, FOLDER, ListedHeader, Manifest, digest, presence
from cudalink.cpp.scan import scan

_SEPARATORS = (os.sep, os.altsep or os.sep)
# NVRTC lists these, but they are inside the library, and are not files.
_BUILT_IN = ("__nv_nvrtc_builtin_header.h", "__nv_name_map")
_BUILT_IN_UNLESS_ON_DISK = "cuda_tile.h"

_SECOND = 10**9
# Linux stamps files with this clock, CLOCK_REALTIME_COARSE.
_COARSE_CLOCK = 5


def observe(
    listing: list[ListedHeader],
    contents: dict[str, bytes],
    texts: dict[str, bytes],
    dirs: Sequence[str],
    stopwatch: Stopwatch,
    probes: frozenset[bytes],
    toolkit: Container[str],
) -> Manifest:
    """Return the manifest of a compile that has just finished.

    Args:
        listing: NVRTC's list of the headers that it read.
        contents: The content of each listed file, as it was read after the compile.
        texts: The sources that came from memory, by name, with the main source first.
        dirs: The folders that the compile searched for headers.
        stopwatch: A Stopwatch that was started before the compile.
        probes: The macros that are already known to stand for ``__has_include``.
        toolkit: The listed paths that are NVIDIA's own headers.
    """
    main_dir = os.path.dirname(next(iter(texts)))
    in_memory = {f"{name} (in memory)": text for name, text in texts.items()}
    findings = scan(in_memory | contents, probes, toolkit)

    local_dirs = {main_dir, *(os.path.dirname(include.path) for include in listing)}
    places = [*_places_in(dirs, findings.angled | findings.quoted), *_places_in(local_dirs, findings.quoted)]
    probed = _states(places)
    searched = _states(_shadowing_places(listing, main_dir, dirs)) | probed
    searched = {path: state for path, state in sorted(searched.items()) if path not in contents}

    known = {*contents, *texts, _BUILT_IN_UNLESS_ON_DISK}
    lost = [include.path for include in listing if include.path not in known]
    present = [*contents, *(path for path, state in searched.items() if state != ABSENT)]
    # A probed file that is absent now may have been there when the compiler looked.
    emptied = {os.path.dirname(path) or "." for path, state in probed.items() if state == ABSENT}
    changed = [*lost, *filter(stopwatch.changed, present), *filter(stopwatch.folder_changed, emptied)]

    why_uncacheable = findings.why_uncacheable or why_unlistable([main_dir, *dirs])
    if changed and not why_uncacheable:
        why_uncacheable = f"'{changed[0]}' changed during the compile"
    files = {path: digest(data) for path, data in contents.items()}
    return Manifest(files, searched, why_uncacheable, frozenset(findings.probes))


def observe_text(texts: dict[str, bytes]) -> Manifest:
    """Return the manifest of a compile that included nothing. Its text may still use ``__TIME__`` or the like."""
    return Manifest({}, {}, scan(texts, frozenset()).why_uncacheable)


def parse_listing(listing: bytes) -> list[ListedHeader]:
    """Parse NVRTC's list of headers, which has one path on each line, indented by one space for each level."""
    includes = []
    for line in listing.splitlines():
        path = line.lstrip(b" ")
        include = ListedHeader(depth=len(line) - len(path), path=os.fsdecode(path))
        if include.path and include.path not in _BUILT_IN:
            includes.append(include)
    return includes


def why_unlistable(paths: Iterable[str]) -> str | None:
    """Return the reason why NVRTC's list could not show one of these paths, or None if it can show them all.

    The list is indented with spaces and has one path on each line, so it garbles a leading space or a line break.
    """
    for path in paths:
        if path.startswith(" ") or "\n" in path or "\r" in path:
            return f"the path {path!r} cannot be told from others in NVRTC's list of headers"
    return None


class Stopwatch:
    """Detects whether a path has changed since this object was made.

    It compares the change time (ctime), which only the system can set. So it also detects an edit that restores the
    modification time.
    """

    def __init__(self) -> None:
        """Note the time, then wait (a few milliseconds) until any later change is sure to be stamped after it."""
        self._start = time.time_ns()
        self._examined: set[str] = set()
        if sys.platform == "linux":
            for _ in range(100):
                if time.clock_gettime_ns(_COARSE_CLOCK) > self._start:
                    break
                time.sleep(0.0005)
        else:
            time.sleep(0.02)

    def _is_recent(self, status: os.stat_result) -> bool:
        """Return whether a file or folder may have changed after the start."""
        stamp = status.st_ctime_ns
        if sys.platform == "win32":
            # There, the "ctime" is the time of creation.
            stamp = max(stamp, status.st_mtime_ns)
        if stamp % _SECOND == 0:
            # A file system that keeps whole seconds may have rounded the time down by up to two.
            stamp += 2 * _SECOND
        return stamp > self._start

    def folder_changed(self, folder: str) -> bool:
        """Return whether an entry was added to a folder or removed from it."""
        try:
            return self._is_recent(os.stat(folder or "."))
        except OSError:
            return True

    def changed(self, path: str) -> bool:
        """Return whether a file was written, or whether it, or a folder or link on the way to it, was replaced.

        Each path is examined only once, so a change that several files share is reported only for the first.
        """
        if sys.platform == "win32":
            # There, "a/.." is resolved as text, so it works even if there is no "a".
            path = os.path.normpath(path)
        while path and path not in self._examined:
            self._examined.add(path)
            try:
                status = os.lstat(path)
                if stat.S_ISLNK(status.st_mode):
                    target = os.path.join(os.path.dirname(path), os.readlink(path))
                    if self.changed(target):
                        return True
            except OSError:
                return True
            # A folder that only gained or lost entries has equal times. A folder that was moved into place has a later
            # change time.
            only_entries = stat.S_ISDIR(status.st_mode) and status.st_mtime_ns == status.st_ctime_ns
            if self._is_recent(status) and not only_entries:
                return True
            path = os.path.dirname(path)
        return False


class _SearchPlace(NamedTuple):
    """A place where the preprocessor may look for a header.

    Attributes:
        folder: The folder that is searched. It is empty for the working directory.
        name: The name as it stands in the directive, such as "cub/cub.cuh".
    """

    folder: str
    name: str


def _places_in(folders: Iterable[str], names: set[bytes]) -> list[_SearchPlace]:
    return [_SearchPlace(folder, os.fsdecode(name)) for folder in folders for name in names]


def _shadowing_places(listing: list[ListedHeader], main_dir: str, dirs: Sequence[str]) -> Iterator[_SearchPlace]:
    """Yield every place where a new file could be found instead of a listed header.

    The list shows neither how an include was spelled nor whether it had quotes or angle brackets. So every spelling
    that fits is tried, in every folder.
    """
    open_dirs = [main_dir]
    seen = set()
    for include in listing:
        del open_dirs[include.depth + 1 :]
        near = {main_dir, open_dirs[-1]}
        if include.depth == 0:
            # A pre-include is looked for in the working directory.
            near.add("")
        if os.name == "nt":
            # Windows looks beside every file that is open.
            near |= {*open_dirs, ""}
        open_dirs.append(os.path.dirname(include.path))
        search = (frozenset(near), include.path)
        if search in seen:
            continue
        seen.add(search)
        folders = {*near, *dirs}
        for name in _spellings(include.path, folders):
            yield from (_SearchPlace(folder, name) for folder in folders)


def _spellings(path: str, folders: set[str]) -> set[str]:
    """Return the names by which a directive could have reached `path` through one of the folders."""
    names = set()
    if not os.path.isabs(path):
        names.add(path)
    prefixes = folders | {folder.removeprefix("./") for folder in folders}
    for prefix in prefixes:
        if not prefix or not path.startswith(prefix):
            continue
        rest = path.removeprefix(prefix)
        if prefix.endswith(_SEPARATORS) or rest.startswith(_SEPARATORS):
            names.add(rest.lstrip("".join(_SEPARATORS)))
    return names


def _states(places: Iterable[_SearchPlace]) -> dict[str, bytes]:
    """Return what is at each place, by path. A missing folder stands for all that is under it, to save space."""
    states: dict[str, bytes] = {}
    presences: dict[str, bytes] = {}
    for place in set(places):
        for path in _paths_down_to(place):
            if path not in presences:
                presences[path] = presence(path)
            if presences[path] != FOLDER:
                break
        states[path] = presences[path]
    return states


def _paths_down_to(place: _SearchPlace) -> Iterator[str]:
    """Yield the path of the place's folder, then of each folder below it, and last of the file."""
    if os.path.isabs(place.name):
        yield place.name
        return
    path = place.folder
    yield path or "."
    for step in filter(None, place.name.replace(os.sep, "/").split("/")):
        path = os.path.join(path, step)
        yield path
