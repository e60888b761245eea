"""Telling whether a path changed after a compile began, by the change time that only the kernel can set."""

import os
import stat
import sys
import time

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
