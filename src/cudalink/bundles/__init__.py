"""Bundles: files of recorded builds, which answer a request on a machine with any CUDA toolchain or with none.

An author runs a program while `record_bundle` is recording, and ships the file. On a user's machine the same program
asks for the same builds, and the bundle answers without loading a compiler. A bundle differs from a cache in its keys.
A cache key includes the exact build of the compiler. A bundle's key is a digest of only what was asked for: the
sources, the flags, the target and the name expressions, with no toolchain and no absolute path.

A bundle misses for one of three reasons:

1. It has no build under the key, because the source, an option or the architecture is different.
2. It has a build, but a header of the user's has changed since, or the installed driver is too old for the code.
3. Its file is damaged or cannot be read.

The files, in reading order:

- bundle.py: `Bundle`, the public class, which opens the file.
- matching.py: asks several bundles for a request, first for its own architecture and then for the nearest.
- search.py: finds the best build in one bundle, or says why the bundle has none.
- file.py: the file format, and all that concerns the bundles of earlier releases.
- recording.py: `record_bundle`, which collects builds in a *spool*, a temporary folder with a file for each build.
- writing.py: merges spools and bundles, and replaces the bundle's file atomically.
- coverage.py: which GPUs and drivers a bundle serves, for `cudalink bundle info`.

Every build imports this module, to see whether a recording is active. The others are imported only once a bundle is in
use.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudalink.bundles.bundle import Bundle

opened: dict[str, Bundle] = {}
"""The newest Bundle object for each file that this process has named. A Linker asks these about its inputs."""
spools: list[str] = []
"""The spool folders of the `record_bundle` blocks that are running in this process."""
# `cudalink bundle record` names its spool folder to the command that it starts, and so to that command's children.
_INHERITED_SPOOL = os.environ.get("CUDALINK_RECORD_INTO")


class BundleBase:
    """The base class of `Bundle`. It lets ``cache=`` detect a Bundle without importing the code that reads bundles."""


def active_spools() -> list[str]:
    """Return the spool folders that builds are being recorded into. The list is empty if nothing is being recorded."""
    if not spools and not _INHERITED_SPOOL:
        return []
    # A child process can outlive the recording that it inherited, whose folder is then gone.
    return [spool for spool in (*spools, _INHERITED_SPOOL) if spool and os.path.isdir(spool)]
