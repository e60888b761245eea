"""Add headers, folders, macros and options to a job. Each function returns the same job if it has nothing to add."""

import os
from collections.abc import Iterable
from dataclasses import replace

from cudalink.backends.base import Job
from cudalink.backends.nvrtc import api
from cudalink.nvcc import STANDARD_FOLDER, standard
from cudalink.toolchain import headers


def with_folder(job: Job, folder: str) -> Job:
    """Return the job with this folder last on its include path."""
    if folder in job.toolkit_dirs:
        return job
    folders = job.toolkit_dirs
    if not job.reads_headers and not job.settings.is_on("use_bundled_headers"):
        folders = headers.toolkit_dirs()
    return replace(job, reads_headers=True, toolkit_dirs=(*folders, folder))


def with_standard_headers(job: Job, *wanted: str) -> Job:
    """Return the job with the standard headers on its include path, and with the wanted headers before its source."""
    included = job.settings.fields.get("pre_include", ())
    # The header for whole files configures all the others, so it stays in front.
    first = [standard.WHOLE_FILE] if standard.WHOLE_FILE in wanted or is_whole_file(job) else []
    paths = [standard.path_of(name) for name in (*first, standard.HOST_MACROS, standard.POW, *wanted)]
    if set(paths) <= set(included):
        return job
    return with_folder(job, STANDARD_FOLDER).with_options(pre_include=tuple(dict.fromkeys((*paths, *included))))


def is_whole_file(job: Job) -> bool:
    """Return whether the job has been through `fallbacks.for_whole_file`."""
    return standard.path_of(standard.WHOLE_FILE) in job.settings.fields.get("pre_include", ())


def with_toolkit_headers(job: Job, wanted: Iterable[str]) -> Job:
    """Return the job with these headers of the toolkit before its source. A header that is not found is left out."""
    missing = [header for header in wanted if header not in job.settings.texts("pre_include")]
    if not missing:
        return job
    helped = with_standard_headers(job)
    folders = api.search_dirs(helped)
    found = [header for header in missing if any(os.path.isfile(os.path.join(folder, header)) for folder in folders)]
    return helped.with_options(pre_include=(*helped.settings.fields["pre_include"], *found)) if found else job


def with_macros(job: Job, wanted: Iterable[str]) -> Job:
    """Return the job with these macros defined."""
    defined = job.settings.fields.get("define_macro", ())
    missing = [macro for macro in wanted if macro not in job.settings.texts("define_macro")]
    return job.with_options(define_macro=(*defined, *missing)) if missing else job


def without_macro(job: Job, macro: str) -> Job:
    """Return the job without a macro that `with_macros` defined."""
    defined = job.settings.fields.get("define_macro", ())
    return job.with_options(define_macro=tuple(one for one in defined if one != macro)) if macro in defined else job


def with_option_on(job: Job, option: str) -> Job:
    """Return the job with this option set to True, unless the user has set it either way."""
    return job.with_options(**{option: True}) if job.settings.get(option) is None else job
