"""Telling whether a path changed after a compile began, by the change time that only the kernel can set."""

from __future__ import annotations

import os
import stat
import sys
import time

_SECOND = 10**9
_COARSE_CLOCK = 5  # Linux's CLOCK_REALTIME_COARSE, which stamps files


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
        # On Windows the "ctime" is the creation time.
        stamp = max(status.st_ctime_ns, status.st_mtime_ns) if sys.platform == "win32" else status.st_ctime_ns
        rounding = 0 if stamp % _SECOND else 2 * _SECOND  # a file system that keeps whole seconds
        return stamp + rounding > self._start

    def folder_changed(self, folder: str) -> bool:
        """Whether an entry was added to the folder or taken from it."""
        try:
            return self._is_recent(os.stat(folder or "."))
        except OSError:
            return True

    def changed(self, path: str) -> bool:
        """Whether the file was written, or it or anything on the way to it was swapped for another."""
        while path and path not in self._settled:
            self._settled.add(path)
            try:
                status = os.lstat(path)
                if stat.S_ISLNK(status.st_mode) and self.changed(
                    os.path.join(os.path.dirname(path), os.readlink(path))
                ):
                    return True
            except OSError:
                return True
            # A folder that only gained or lost entries has equal times. One that was moved into place has not.
            only_entries = stat.S_ISDIR(status.st_mode) and status.st_mtime_ns == status.st_ctime_ns
            if self._is_recent(status) and not only_entries:
                return True
            path = os.path.dirname(path)
        return False
