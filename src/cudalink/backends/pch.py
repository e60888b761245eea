"""Precompiled headers that notice edits.

NVRTC reuses a PCH whatever has happened to its headers. So each set of options gets a folder of its own, with a
manifest of what went into the PCH files there, and the folder is dropped when the manifest no longer holds.
"""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref

from cudalink.backends import nvrtc, traced
from cudalink.backends.job import Job, NativeFailure, Result
from cudalink.errors import InputError
from cudalink.includes.manifest import Manifest

_FOLDERS_KEPT = 4  # a PCH of CUB takes 300 MB
_WORKER_HEAP = 1 << 30  # address space, not memory


class _Folder:
    def __init__(self, parent: str | None, creator: str) -> None:
        self.path = tempfile.mkdtemp(prefix="cudalink-pch-", dir=parent)
        self.creator = creator
        self.manifest = Manifest({}, {})
        self.has_warnings = False
        weakref.finalize(self, _remove, self.path, os.getpid())


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


_lock = threading.Lock()
_folders: dict[object, _Folder] = {}
_explicit: dict[str, Manifest] = {}


def _value(job: Job, flag: str) -> str | None:
    return next((item.removeprefix(flag) for item in job.flags if item.startswith(flag)), None)


def run(job: Job) -> Result:
    """Compile a job that has PCH options of the user's own."""
    create, use, parent = (_value(job, flag) for flag in ("--create-pch=", "--use-pch=", "--pch-dir="))
    with _lock:
        if create is None and use is None:
            try:
                folder = _folder_for(job, parent)
            except OSError as error:
                raise InputError(f"A PCH cannot be written in '{parent or 'the temporary folder'}': {error}") from None
            return _run_in(folder, job)
        known = _explicit.get(os.path.abspath(os.path.join(parent or "", use))) if use else None
        if known and (changed := known.first_change()):
            raise InputError(f"use_pch='{use}' is out of date: '{changed}' has changed. Run create_pch again.")
        result = traced.run(job, watch=True)
        if create and result.manifest:
            _explicit[os.path.abspath(os.path.join(parent or "", create))] = result.manifest
        return result


def run_shared(job: Job) -> Result:
    """Compile through a PCH that the user did not ask for, and so only where that cannot change the result."""
    name = job.sources[0].name
    with _lock:
        nvrtc.reserve_pch_heap(_WORKER_HEAP)
        folder = _folder_for(job, None)
        # A definition in a user's header fixes the creator's file name into internal symbols.
        trusted = traced.toolkit_dirs()
        fits = name == folder.creator or (
            len(job.sources) == 1 and all(path.startswith(trusted) for path in folder.manifest.files)
        )
        if fits and not folder.has_warnings:
            try:
                result = _run_in(folder, job, "--pch", "--pch-messages=false")
            except NativeFailure:
                return traced.run(job, watch=True)
            headers = [*folder.manifest.files, *(source.name for source in job.sources[1:])]
            # A warning from inside a PCH is not repeated when the PCH is used.
            folder.has_warnings = bool(result.log) and any(f"{path}(" in result.log for path in headers)
            if "PCH" not in result.log and "precompiled" not in result.log:
                return result._replace(pch_status=None)
            folder.has_warnings = True
    return traced.run(job, watch=True)


def _folder_for(job: Job, parent: str | None) -> _Folder:
    main = job.sources[0].name
    key = (job.flags, job.sources[1:], os.path.dirname(main), os.stat(".")[1:3], parent)
    folder = _folders.pop(key, None)
    if folder is None or folder.manifest.doubt or folder.manifest.first_change():
        folder = _Folder(parent, main)
    _folders[key] = folder
    if len(_folders) > _FOLDERS_KEPT:
        del _folders[next(iter(_folders))]
    return folder


def _run_in(folder: _Folder, job: Job, *extra: str) -> Result:
    flags = (*(flag for flag in job.flags if not flag.startswith("--pch-dir=")), *extra, f"--pch-dir={folder.path}")
    before, files = folder.manifest, os.listdir(folder.path)
    # A compile that fails can still leave a PCH, and gives no manifest for it.
    folder.manifest = before._replace(doubt="a compile failed")
    try:
        result = traced.run(job._replace(flags=flags), watch=True, probes=before.probes)
    except NativeFailure:
        if os.listdir(folder.path) == files:
            folder.manifest = before
        raise
    folder.manifest = before.merge(result.manifest or folder.manifest)
    return result._replace(manifest=folder.manifest)
