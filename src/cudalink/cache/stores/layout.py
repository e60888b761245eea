"""Where the files of a cache directory are. docs/cache.md describes the layout."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.files.atomic import replacing
from cudalink.files.sweep import HOUR, sweep

FOLDER = "cudalink-v1"
MAGIC = b"CLKF\1\0\0\0"
HEADER_SIZE = len(MAGIC) + 4


class EntryStatus(NamedTuple):
    """`size` is that of the value, and `used` is the time of last use in nanoseconds."""

    name: str
    size: int
    used: int


class Layout(NamedTuple):
    """In a `shared` directory, new files and folders follow the umask. In another they are private."""

    root: str
    shared: bool = False

    @property
    def file_mode(self) -> int:
        return 0o666 if self.shared else 0o600

    def make_folder(self, folder: str) -> None:
        """Like ``mkdir -p``, except that every new level gets the same mode."""
        if os.path.isdir(folder):
            return
        parent = os.path.dirname(folder)
        if parent != folder:
            self.make_folder(parent)
        os.makedirs(folder, 0o777 if self.shared else 0o700, exist_ok=True)

    def write(self, path: str, *parts: bytes) -> None:
        """Unfinished files lie in a folder of their own, where those of a killed process do no harm."""
        self.make_folder(os.path.dirname(path))
        self.make_folder(self.staging)
        self.sweep()
        with replacing(path, mode=self.file_mode, staging=self.staging) as file:
            file.writelines(parts)

    def sweep(self) -> None:
        sweep(self.staging, r".*\.(?:part|lock)", HOUR)

    def notes(self, shelf: str) -> str:
        return os.path.join(self.root, "notes", shelf)

    @property
    def database(self) -> str:
        return os.path.join(self.root, "index.sqlite")

    @property
    def staging(self) -> str:
        return os.path.join(self.root, "tmp")

    def file(self, name: str) -> str:
        return f"{self.root}/{name[:2]}/{name}"

    def names(self) -> Iterator[str]:
        """The entries. A file that is not named like one is somebody else's."""
        for prefix in _listing(self.root):
            if len(prefix) != 2:
                continue
            for name in _listing(os.path.join(self.root, prefix)):
                if name.startswith(prefix) and re.fullmatch("[0-9a-f]{64}", name):
                    yield name

    def statuses(self) -> Iterator[EntryStatus]:
        for name in self.names():
            with contextlib.suppress(OSError):
                status = os.stat(self.file(name))
                yield EntryStatus(name, max(0, status.st_size - HEADER_SIZE), status.st_mtime_ns)


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
