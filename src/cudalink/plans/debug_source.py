"""A file for debuggers and profilers to show, when the source exists only in memory."""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile

from cudalink.backends.job import Source, c_string


def on_disk(source: Source, *, includes: bool) -> Source:
    """Write the source to a file named by its content, so that a cached binary names the same file as a fresh one.

    The source is returned unchanged if there is nowhere safe to write.
    """
    try:
        path = os.path.join(_private_folder(), f"{hashlib.sha256(source.data).hexdigest()[:24]}.cu")
        if not os.path.isfile(path) or os.path.getsize(path) != len(source.data):
            with tempfile.NamedTemporaryFile(dir=os.path.dirname(path), delete=False) as file:
                file.write(source.data)
            os.replace(file.name, path)
    except OSError:
        return source
    if not includes:
        return source._replace(name=path)
    # Renaming would move the search for quoted includes away from the working directory.
    quoted = c_string(path).replace(b"\\", b"\\\\").replace(b'"', b'\\"')
    return source._replace(data=b'#line 1 "%s"\n%s' % (quoted, source.data))


def _private_folder() -> str:
    user = os.getuid() if hasattr(os, "getuid") else 0
    folder = os.path.join(tempfile.gettempdir(), f"cudalink-sources-{user}")
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != user:
        raise PermissionError(folder)
    return folder
