"""NVRTC as a preprocessor, through undocumented options of its front end."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from cudalink.backends.base import COMPILATION_FAILED, Job, NativeFailure, Result
from cudalink.backends.explain import diagnostics
from cudalink.backends.nvrtc import api
from cudalink.errors import ToolchainError
from cudalink.files.temporary import report_file
from cudalink.formats.files import read_or_empty
from cudalink.options.table import Effect

TARGET = "preprocessed"
# NVRTC includes this file of its own after the source, so an output without its name was cut short.
_LAST_FILE = b'"__nv_name_map"'


def preprocess(job: Job, more_flags: Sequence[str] = ()) -> Result:
    """Return the job's text with its directives carried out and its macros expanded, as `Result.code`.

    The text starts with NVRTC's built-in header, and has ``#line`` directives. If NVRTC reports an error, this raises
    a `NativeFailure` whose `output` is the text that NVRTC wrote all the same.
    """
    # The compile that follows writes the PCH files and the reports that the user asked for.
    settings = job.settings.without(*job.settings.having(Effect.USES_PCH, Effect.SIDE_EFFECT))
    # The target only chooses what would be fetched after a success.
    job = replace(job, settings=settings, name_expressions=(), target="ptx")
    with contextlib.ExitStack() as stack:
        try:
            path = stack.enter_context(report_file())
        except OSError as error:
            raise ToolchainError(
                f"Skipping the host code of '{job.name}' needs a temporary file, and none can be written: {error}. "
                "Set TMPDIR to a folder that can be written."
            ) from None
        try:
            log = api.compile_job(job, [*more_flags, "-Xcudafe=--preprocess", f"-Xcudafe=--output={path}"]).log
        except NativeFailure as failure:
            log = failure.log
            # NVRTC reports a failure whenever it only preprocesses, because it then has no code to return.
            if failure.status != COMPILATION_FAILED or diagnostics.errors_in(log):
                failure.output = read_or_empty(path)
                raise
        output = read_or_empty(path)
    if _LAST_FILE not in output:
        cut_short = NativeFailure.of_compile(log)
        cut_short.advice = f"NVRTC did not write the whole preprocessed text to '{path}'. Is that disk full?"
        cut_short.output = output
        raise cut_short
    return Result(output, log, release=api.version())
