"""Answer the request for the list of a source's kernels, which `cudalink.load` makes before its first compile.

The request is a compile with the one name expression `nvrtc.KERNEL_LIST`. In that form it is cached, recorded in
bundles and checked against edited headers like any other compile. But the source is only preprocessed, which is much
quicker than compiling it. The result's code is that of an empty source, and its one lowered name is the list.
"""

from dataclasses import replace

from cudalink import skipping
from cudalink.backends import nvrtc
from cudalink.backends.base import Job, Result, RunOptions
from cudalink.cache.key import digest_of
from cudalink.cpp.manifest import Manifest
from cudalink.formats.kernel_list import KernelList
from cudalink.nvcc import STANDARD_FOLDER
from cudalink.options.table import Effect
from cudalink.pipeline.running import LocalRunner, first_attempt
from cudalink.skipping.kernel_finder import find_kernels, includes_pytorch, may_have_missed_kernels


def list_kernels(job: Job, options: RunOptions, runner: LocalRunner) -> Result:
    """Return the result of a job that asks for the list of its kernels. Raise as a compile of the job would."""
    job = replace(job, name_expressions=())
    attempt = skipping.first_attempt(job, options._replace(list_headers=True), runner.run_once)
    selection = attempt.preparation.selection
    if may_have_missed_kernels(selection):
        # A compile reports the error. With no name expression, it would also refuse a source that has only templates.
        any_constant = nvrtc.constant_expression_for("0").encode()
        runner.compile(first_attempt(replace(job, name_expressions=(any_constant,)), options, runner))
    manifest = attempt.complete_manifest(Manifest({}, {}))
    own_headers = {
        state
        for path, state in manifest.files.items()
        if not nvrtc.is_toolkit_header(path, job) and not path.startswith(STANDARD_FOLDER)
    }
    digest = digest_of("", sorted(own_headers)).hex()
    listed = KernelList(find_kernels(selection), includes_pytorch(selection.outline), digest)

    # A bundle reads a build's architecture and CUDA release from its code, so the result needs some code.
    settings = job.settings.without("pre_include", *job.settings.having(Effect.USES_PCH, Effect.SIDE_EFFECT))
    empty = replace(job.with_texts(b"\n", {}), settings=settings, reads_headers=False)
    return runner.run_once(empty, RunOptions())._replace(log="", lowered=(listed.pack(),), manifest=manifest)
