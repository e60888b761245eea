"""The user's own headers among the toolkit's, as in a conda prefix.

A bundle does not look at NVIDIA's headers, because it answers with any toolkit. It checks the others wherever they are
installed. A machine with no toolkit has no such folder, so one that is missing counts as unchanged.
"""

import contextlib
import os
from collections.abc import Sequence

from cudalink.backends.base import Job
from cudalink.cache.roots import Roots
from cudalink.errors import ToolchainError
from cudalink.formats.files import read_or_empty
from cudalink.includes.manifest import UNREADABLE, Manifest, content_of
from cudalink.toolchain import headers

_NVIDIAS_FOLDERS = ("cccl", "cooperative_groups", "crt", "cub", "cuda", "nv", "thrust")
# Each of the toolkit's headers for device code outside those folders starts with this.
_NVIDIAS_NOTICE = b"NOTICE TO LICENSEE"


def users_headers(job: Job, manifest: Manifest) -> Manifest:
    """The part of a manifest that is about such headers, as it is stored."""
    roots = Roots(job)
    files = {roots.shorten_path(path): state for path, state in manifest.files.items() if _is_users(path, job)}
    return Manifest(dict(sorted(files.items())), {})


def _is_users(path: str, job: Job) -> bool:
    names = [path.removeprefix(folder + os.sep) for folder in job.toolkit_dirs if path.startswith(folder + os.sep)]
    if not names or any(name.replace(os.sep, "/").partition("/")[0] in _NVIDIAS_FOLDERS for name in names):
        return False
    return _NVIDIAS_NOTICE not in read_or_empty(path)


def first_change(job: Job, stored: Manifest) -> str | None:
    if not stored.files:
        return None
    roots = Roots(job)
    toolkit_dirs = _toolkit_dirs(job)
    for short, state in stored.files.items():
        for path in roots.places_of(short, toolkit_dirs):
            if content_of(path) not in (state, UNREADABLE):
                return path
    return None


def _toolkit_dirs(job: Job) -> Sequence[str]:
    with contextlib.suppress(ToolchainError, ImportError):
        return job.toolkit_dirs or headers.toolkit_dirs()
    return headers.possible_dirs()
