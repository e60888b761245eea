"""The text that the compiler gets for a request."""

import contextlib

from cudalink import skipping
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions
from cudalink.build import newer_gpus
from cudalink.build.installed import Installed
from cudalink.build.runner import LocalRunner
from cudalink.errors import CompileError
from cudalink.plans.compile import CompileRequest


def compiled_texts(request: CompileRequest) -> dict[str, bytes]:
    """Each text by its name, with the main source first. It takes a compile to know what has to be skipped."""
    job = request.plan(Installed()).job
    older = newer_gpus.older_request(request, job)
    jobs = [older.plan(Installed()).job if older else job]

    def compile_and_note(job: Job, options: RunOptions) -> Result:
        jobs.append(job)
        return LocalRunner().run_as_it_is(job, options)

    if jobs[0].settings.is_on("skip_host_code"):
        # The text is most wanted when it does not compile.
        with contextlib.suppress(NativeFailure, CompileError):
            skipping.run(jobs[0], RunOptions(), compile_and_note)
    return {source.name: source.data for source in jobs[-1].sources}
