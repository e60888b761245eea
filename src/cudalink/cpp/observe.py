"""From NVRTC's list of the headers that it read, to a Manifest."""

import os
import stat
import sys
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink.cpp.manifest import ABSENT, FOLDER, Include, Manifest, digest, presence
from cudalink.cpp.scan import scan

# Telling whether a path changed after a compile began, by the change time that only the kernel can set.

_SECOND = 10**9
# Linux stamps files with this clock, CLOCK_REALTIME_COARSE.
_COARSE_CLOCK = 5


class Stopwatch:
    def __init__(self) -> None:
        """Note the time, then wait (a few milliseconds) until any later change is sure to be stamped after it."""
        self._start = time.time_ns()
        self._settled: set[str] = set()
        if sys.platform == "linux":
            for _ in range(100):
                if time.clock_gettime_ns(_COARSE_CLOCK) > self._start:
                    break
                time.sleep(0.0005)
        else:
            time.sleep(0.02)

    def _is_recent(self, status: os.stat_result) -> bool:
        stamp = status.st_ctime_ns
        if sys.platform == "win32":
            # There, the "ctime" is the time of creation.
            stamp = max(stamp, status.st_mtime_ns)
        if stamp % _SECOND == 0:
            # A file system that keeps whole seconds may have rounded the time down by up to two.
            stamp += 2 * _SECOND
        return stamp > self._start

    def folder_changed(self, folder: str) -> bool:
        """Whether an entry was added to the folder or taken from it."""
        try:
            return self._is_recent(os.stat(folder or "."))
        except OSError:
            return True

    def changed(self, path: str) -> bool:
        """Whether the file was written, or it or anything on the way to it was swapped for another."""
        if sys.platform == "win32":
            # There, "a/.." goes by its spelling, and needs no "a".
            path = os.path.normpath(path)
        while path and path not in self._settled:
            self._settled.add(path)
            try:
                status = os.lstat(path)
                if stat.S_ISLNK(status.st_mode):
                    target = os.path.join(os.path.dirname(path), os.readlink(path))
                    if self.changed(target):
                        return True
            except OSError:
                return True
            # A folder that only gained or lost entries has equal times. One that was moved into place has not.
            only_entries = stat.S_ISDIR(status.st_mode) and status.st_mtime_ns == status.st_ctime_ns
            if self._is_recent(status) and not only_entries:
                return True
            path = os.path.dirname(path)
        return False


# From NVRTC's list of the headers that it read, to a Manifest.

_SEPARATORS = (os.sep, os.altsep or os.sep)
_BUILT_IN = ("__nv_nvrtc_builtin_header.h", "__nv_name_map")
_BUILT_IN_UNLESS_ON_DISK = "cuda_tile.h"


class _Candidate(NamedTuple):
    """A place where the preprocessor may look: `name` as it stands in a directive, within `folder`."""

    folder: str
    name: str


def parse_listing(listing: bytes) -> list[Include]:
    includes = []
    for line in listing.splitlines():
        path = line.lstrip(b" ")
        include = Include(depth=len(line) - len(path), path=os.fsdecode(path))
        if include.path and include.path not in _BUILT_IN:
            includes.append(include)
    return includes


def observe_text(texts: dict[str, bytes]) -> Manifest:
    """The manifest of a compile that included nothing."""
    return Manifest({}, {}, scan(texts, frozenset()).why_uncacheable)


def observe(
    listing: list[Include],
    contents: dict[str, bytes],
    texts: dict[str, bytes],
    dirs: Sequence[str],
    stopwatch: Stopwatch,
    probes: frozenset[bytes],
    toolkit: Container[str],
) -> Manifest:
    """`contents` are the listed files as read after the compile. `texts` is all that came from memory, main first."""
    main_dir = os.path.dirname(next(iter(texts)))
    in_memory = {f"{name} (in memory)": text for name, text in texts.items()}
    findings = scan(in_memory | contents, probes, toolkit)

    local_dirs = {main_dir, *(os.path.dirname(include.path) for include in listing)}
    candidates = [*_each_in(dirs, findings.angled | findings.quoted), *_each_in(local_dirs, findings.quoted)]
    probed = _states(candidates)
    searched = _states(_rivals(listing, main_dir, dirs)) | probed
    searched = {path: state for path, state in sorted(searched.items()) if path not in contents}

    known = {*contents, *texts, _BUILT_IN_UNLESS_ON_DISK}
    lost = [include.path for include in listing if include.path not in known]
    present = [*contents, *(path for path, state in searched.items() if state != ABSENT)]
    # A probed file that is absent now may have been there when the compiler looked.
    emptied = {os.path.dirname(path) or "." for path, state in probed.items() if state == ABSENT}
    unsettled = [*lost, *filter(stopwatch.changed, present), *filter(stopwatch.folder_changed, emptied)]

    why_uncacheable = findings.why_uncacheable or why_unlistable([main_dir, *dirs])
    if unsettled and not why_uncacheable:
        why_uncacheable = f"'{unsettled[0]}' changed during the compile"
    files = {path: digest(data) for path, data in contents.items()}
    return Manifest(files, searched, why_uncacheable, frozenset(findings.probes))


def why_unlistable(paths: Iterable[str]) -> str | None:
    """NVRTC's list is indented with spaces, and has one path on each line."""
    for path in paths:
        if path.startswith(" ") or "\n" in path or "\r" in path:
            return f"the path {path!r} cannot be told from others in NVRTC's list of headers"
    return None


def _each_in(folders: Iterable[str], names: set[bytes]) -> list[_Candidate]:
    return [_Candidate(folder, os.fsdecode(name)) for folder in folders for name in names]


def _rivals(listing: list[Include], main_dir: str, dirs: Sequence[str]) -> Iterator[_Candidate]:
    """Every place where a new file could take the place of a listed one.

    The list gives neither an include's spelling nor its brackets, so all that fit are tried, in every folder.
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
            yield from (_Candidate(folder, name) for folder in folders)


def _spellings(path: str, folders: set[str]) -> set[str]:
    """The names by which a directive could have reached `path` through one of the folders."""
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


def _states(candidates: Iterable[_Candidate]) -> dict[str, bytes]:
    """What is at each candidate. A missing folder stands for everything under it, which keeps the list short."""
    states: dict[str, bytes] = {}
    looked: dict[str, bytes] = {}
    for candidate in set(candidates):
        for path in _way_to(candidate):
            if path not in looked:
                looked[path] = presence(path)
            if looked[path] != FOLDER:
                break
        states[path] = looked[path]
    return states


def _way_to(candidate: _Candidate) -> Iterator[str]:
    """The candidate's folder, each folder below it, and at last the file."""
    if os.path.isabs(candidate.name):
        yield candidate.name
        return
    path = candidate.folder
    yield path or "."
    for step in filter(None, candidate.name.replace(os.sep, "/").split("/")):
        path = os.path.join(path, step)
        yield path
