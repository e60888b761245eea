"""The precompiled headers that the user asks for with options, made to notice edits.

NVRTC reuses a PCH whatever has happened to its headers. So each set of options gets a folder of its own, with a
manifest of what went into the PCH files there, and the folder is dropped when the manifest no longer holds.
"""

from __future__ import annotations

import os
import threading

from cudalink.backends.base import Job, NativeFailure, Result
from cudalink.backends.nvrtc import api, traced
from cudalink.errors import InputError
from cudalink.includes.manifest import Manifest
from cudalink.options.table import Effect
from cudalink.scratch.folders import Folder
from cudalink.toolchain.directory import working_directory, working_directory_id

# A PCH of CUB takes 300 MB, so only a few folders are kept.
_FOLDERS_KEPT = 4
# The heap is address space. Memory is taken only as it is used.
_HEAP = 1 << 30


class _PchFolder(Folder):
    def __init__(self, parent: str | None) -> None:
        super().__init__("pch", parent)
        self.manifest = Manifest({}, {})

    def is_current(self) -> bool:
        return os.path.isdir(self.path) and not self.manifest.why_uncacheable and not self.manifest.first_change()


_lock = threading.Lock()
_folders: dict[object, _PchFolder] = {}
_named: dict[str, Manifest] = {}


def run(job: Job) -> Result:
    """Compile a job that has PCH options of the user's own."""
    job = job._replace(watch=True)
    with _lock:
        if api.version() >= job.settings.row("pch").since:
            api.reserve_pch_heap(_HEAP)
        if job.settings.having(Effect.NAMES_PCH):
            return _run_named(job)
        try:
            folder = _folder_for(job)
        except OSError as error:
            parent = job.settings.get("pch_dir") or "the temporary folder"
            raise InputError(f"A PCH cannot be written in '{parent}': {error}") from None
        return _run_in(folder, job)


def _run_named(job: Job) -> Result:
    def path_of(name: str) -> str:
        return os.path.join(working_directory(), job.settings.get("pch_dir") or "", name)

    if used := job.settings.get("use_pch"):
        manifest = _named.get(os.path.normpath(path_of(used)))
        if manifest and (changed := manifest.first_change()):
            raise InputError(f"use_pch='{used}' is out of date: '{changed}' has changed. Run create_pch again.")
    result = traced.run(job)
    if (created := job.settings.get("create_pch")) and result.manifest:
        _named[os.path.normpath(path_of(created))] = result.manifest
    return result


def _folder_for(job: Job) -> _PchFolder:
    main, *headers = job.sources
    key = (tuple(job.arguments), tuple(headers), os.path.dirname(main.name), working_directory_id())
    # Taking a folder out and putting it back keeps the dict in order of use.
    folder = _folders.pop(key, None)
    if folder is None or not folder.is_current():
        folder = _PchFolder(job.settings.get("pch_dir"))
    _folders[key] = folder
    if len(_folders) > _FOLDERS_KEPT:
        del _folders[next(iter(_folders))]
    return folder


def _run_in(folder: _PchFolder, job: Job) -> Result:
    manifest = folder.manifest
    files = os.listdir(folder.path)
    # A compile that fails can still leave a PCH, and gives no manifest for it.
    folder.manifest = manifest._replace(why_uncacheable="a compile failed")
    try:
        result = traced.run(job._replace(settings=job.settings.with_fields(pch_dir=folder.path)), manifest.probes)
    except NativeFailure:
        if os.listdir(folder.path) == files:
            folder.manifest = manifest
        raise
    folder.manifest = manifest.merge(result.manifest or folder.manifest)
    return result._replace(manifest=folder.manifest)
