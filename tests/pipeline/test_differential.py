"""Every shortcut against a plain compile, on generated headers and sources. Only the public API is used.

DIFFERENTIAL_SEEDS=A:B runs the seeds from A up to B. The files of a failed one stay in its temporary folder.
"""

import collections
import io
import logging
import os
import pathlib
from typing import NamedTuple

import pytest
from scenarios import FEATURES, scenario_of
from support import NVRTC, needs

from cudalink import CompileError, Program, ProgramOptions, compile_each
from cudalink.utils import Bundle, FileStreamProgramCache, record_bundle

pytestmark = needs(NVRTC >= (12, 9), "an NVRTC that gets the automatic PCH")

# By default, each feature has a seed to itself, and one more seed mixes some.
SEEDS = range(*map(int, os.environ.get("DIFFERENTIAL_SEEDS", f"0:{len(FEATURES) + 1}").split(":")))
LEAST_SHARE_OF_REUSE = 0.25


class Answer(NamedTuple):
    """`errors` is empty if there is code. `log` is None where it need not equal a plain compile's."""

    code: bytes | None
    errors: list[str]
    log: str | None


def answer_of(code, error, log):
    if error is None:
        return Answer(bytes(code.code), [], log)
    found = [one for one in getattr(error, "diagnostics", ()) if one.severity == "error"]
    return Answer(None, [type(error).__name__, *(f"{one.file}({one.line}): {one.message}" for one in found)], log)


def program_of(build, **options):
    return Program(build.source, "c++", ProgramOptions(**build.options, **options))


def difference(found, plain):
    if found.errors != plain.errors:
        return f"{found.errors or 'code'} in place of {plain.errors or 'code'}"
    if found.code != plain.code:
        return "other code"
    if found.log not in (None, plain.log):
        return f"the log {found.log!r} in place of {plain.log!r}"
    return None


class Trial:
    """Takes the stages of a scenario along every path. The caches last from one stage to the next."""

    def __init__(self, target, caplog):
        self.target = target
        self.caplog = caplog
        self.cache = FileStreamProgramCache("cache")
        self.batch_cache = FileStreamProgramCache("batch-cache")
        self.bundle_path = pathlib.Path("kernels.bundle")
        self.differences = []
        self.reuses = collections.Counter()

    def run(self, stage, label):
        for path, text in stage.files.items():
            pathlib.Path(path).write_text(text)
        # These copies are for whoever has to look into a failure.
        pathlib.Path(f"{label}-library.h").write_text(stage.files["include/library.h"])
        for index, build in enumerate(stage.builds):
            pathlib.Path(f"{label}-{index}.cu").write_text(f"{build.source}// {build.options}\n")

        plain = [self.compile(build, cache=False) for build in stage.builds]
        for build, answer in zip(stage.builds, plain, strict=True):
            assert bool(answer.errors) == build.must_fail, f"The generator is wrong:\n{build.source}\n{answer.log}"

        paths = [self.disk_cache, self.hit, self.pch_option, self.batch, self.batch_with_cache]
        if self.bundle_path.exists():
            paths.append(self.stale_bundle)
        for path in (*paths, self.bundle):
            self.caplog.clear()
            for index, (found, expected) in enumerate(zip(path(stage.builds), plain, strict=True)):
                if what := difference(found, expected):
                    self.differences.append(f"{path.__name__}, {label}-{index}.cu: {what}")
            self.reuses[path.__name__] += sum("reused a PCH" in message for message in self.caplog.messages)

    def compile(self, build, cache, **options):
        logs = io.StringIO()
        try:
            code = program_of(build, **options).compile(self.target, logs=logs, cache=cache)
        except CompileError as error:
            return answer_of(None, error, error.log)
        return answer_of(code, None, logs.getvalue())

    def compile_together(self, builds, cache, max_workers):
        outcomes = compile_each(map(program_of, builds), self.target, cache=cache, max_workers=max_workers)
        in_order = sorted(outcomes, key=lambda outcome: outcome.index)
        return [answer_of(outcome.code, outcome.error, outcome.log) for outcome in in_order]

    def served_by(self, tier, builds):
        """Each build that gives code has to be a hit."""
        hits_before = tier.hits
        answers = [self.compile(build, tier) for build in builds]
        if tier.hits - hits_before != sum(answer.code is not None for answer in answers):
            self.differences.append(f"{tier!r} had only {tier.hits - hits_before} hits")
        return answers

    def disk_cache(self, builds):
        return [self.compile(build, self.cache) for build in builds]

    def hit(self, builds):
        return self.served_by(self.cache, builds)

    def pch_option(self, builds):
        """NVRTC then says in the log what it did with its PCH files, so the log is its own."""
        answers = [self.compile(build, cache=False, pch=True) for build in builds]
        self.reuses["pch_option"] += sum("using precompiled header" in answer.log for answer in answers)
        return [answer._replace(log=None) for answer in answers]

    def batch(self, builds):
        # One worker reuses its own PCH even where addresses cannot be fixed.
        return self.compile_together(builds, cache=False, max_workers=1)

    def batch_with_cache(self, builds):
        return self.compile_together(builds, self.batch_cache, max_workers=2)

    def stale_bundle(self, builds):
        """It was recorded before the header was edited."""
        return [self.compile(build, Bundle(self.bundle_path)) for build in builds]

    def bundle(self, builds):
        with record_bundle(self.bundle_path):
            self.disk_cache(builds)
        return self.served_by(Bundle(self.bundle_path), builds)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_path_equals_a_plain_compile(seed, tmp_path, monkeypatch, caplog, can_fix_addresses):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    caplog.set_level(logging.DEBUG, "cudalink")
    os.mkdir("include")
    scenario = scenario_of(seed)
    trial = Trial(scenario.target, caplog)
    for number, stage in enumerate(scenario.stages):
        trial.run(stage, f"stage{number}")
    if trial.differences:
        pytest.fail("\n".join([f"Seed {seed}, in {tmp_path}: {scenario.title}", *trial.differences]), pytrace=False)

    # Equal answers prove nothing if every path fell back to a plain compile.
    automatic = ["disk_cache", "batch", "batch_with_cache"] if can_fix_addresses else ["batch"]
    assert all(trial.reuses[path] for path in ("pch_option", *automatic)), trial.reuses
    chances = len(automatic) * sum(len(stage.builds) for stage in scenario.stages)
    assert sum(trial.reuses[path] for path in automatic) >= LEAST_SHARE_OF_REUSE * chances, trial.reuses
