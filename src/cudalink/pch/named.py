"""The PCH files that users name with create_pch and use_pch, made to notice edits.

NVRTC uses such a file whatever has happened to its headers, and only in the process that made it.
"""

import os
import threading

from cudalink.backends.base import Job, Result, RunOptions
from cudalink.backends.nvrtc import api
from cudalink.errors import InputError
from cudalink.includes.manifest import Manifest
from cudalink.pch.serve import HEAP
from cudalink.runners import here
from cudalink.toolchain.directory import working_directory

_lock = threading.Lock()
_manifests: dict[str, Manifest] = {}


def run(job: Job, options: RunOptions) -> Result:
    def path_of(name: str) -> str:
        return os.path.normpath(os.path.join(working_directory(), job.settings.get("pch_dir") or "", name))

    with _lock:
        if api.version() >= job.settings.row("pch").since:
            api.reserve_pch_heap(HEAP)
        if used := job.settings.get("use_pch"):
            manifest = _manifests.get(path_of(used))
            if manifest and (changed := manifest.first_change()):
                raise InputError(f"use_pch='{used}' is out of date: '{changed}' has changed. Run create_pch again.")
        result = here.run(job, options._replace(list_headers=True))
        if (created := job.settings.get("create_pch")) and result.manifest:
            _manifests[path_of(created)] = result.manifest
        return result
