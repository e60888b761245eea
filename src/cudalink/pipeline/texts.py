"""The text that the compiler gets for a request."""

import contextlib

from cudalink.backends.base import Job, NativeFailure, Result, RunOptions
from cudalink.errors import CompileError
from cudalink.pipeline import newer_gpus, retrying
from cudalink.pipeline.installed import Installed
from cudalink.pipeline.runner import LocalRunner
from cudalink.plans.compile import CompileRequest


def compiled_texts(request: CompileRequest) -> dict[str, bytes]:
    """Each text by its name, with the main source first. It takes a compile to know what has to be skipped."""
    job = request.plan(Installed()).job
    older = newer_gpus.older_request(request, job)
    jobs = [older.plan(Installed()).job if older else job]
    runner = LocalRunner()

    def compile_and_note(job: Job, options: RunOptions) -> Result:
        jobs.append(job)
        return runner.run_once(job, options)

    if jobs[0].settings.is_on("skip_host_code") and jobs[0].sources[0].kind == "c++":
        # The text is most wanted when it does not compile.
        with contextlib.suppress(NativeFailure, CompileError):
            retrying.run(retrying.first_attempt(jobs[0], RunOptions(), runner.run_once), compile_and_note)
    return {source.name: source.data for source in jobs[-1].sources}
