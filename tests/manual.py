"""Reads the code blocks of a page of the manual, and runs them as a reader would.

The blocks of one page run in order, in one folder, which starts with a copy of `examples`. There are three kinds:

- A block whose first line is `// File: NAME` or `# File: NAME` is saved under that name.
- Any other `python` block is a whole program, and runs in a new process. The next block is `text`, and has its output.
  The same holds for an `sh` block, which is one command.
- A `console` block has commands, each after `$ `, and each followed by its output. `export` lasts for the page.

The output is stdout and stderr together. In the page, `...` stands for any text. A program or a command that needs more
than the extras `cu13` and `launch` says so in a comment, such as `# Needs a GPU and PyTorch.` A command that is meant
to fail has the comment `# Fails.`
"""

import doctest
import os
import pathlib
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

from support import HAS_GPU, REPOSITORY, installed

AVAILABLE = {
    "a GPU": HAS_GPU,
    "PyTorch": installed("torch"),
    "CuPy": installed("cupy"),
    "numba-cuda": installed("numba_cuda"),
    "compute-sanitizer": shutil.which("compute-sanitizer"),
    "redis-server": shutil.which("redis-server"),
    # Such a command downloads packages. nox turns this on.
    "the network": os.environ.get("MANUAL_INSTALLS"),
}


class Step(NamedTuple):
    """One thing that a reader does: `kind` is "file", "python" or "command". A file has its name in place of output."""

    kind: str
    text: str
    output: str

    @property
    def needs(self):
        listed = re.search(r"# Needs (.*?)\.(?: |$)", self.text, re.M)
        return re.split(r", | and ", listed[1]) if listed and self.kind != "file" else []


def steps_of(page):
    blocks = iter(re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8")))
    steps = []
    for language, text in blocks:
        if file := re.match(r"(?://|#) File: (\S+)", text):
            steps.append(Step("file", text, file[1]))
        elif language == "sh" and text in (REPOSITORY / ".ci/run").read_text():
            # This is the command that runs the tests themselves.
            continue
        elif language in ("python", "sh"):
            following, output = next(blocks, ("", ""))
            assert following == "text", f"{page.name} does not show the output of:\n{text}"
            steps.append(Step("python" if language == "python" else "command", text, output))
        else:
            assert language == "console", f"{page.name} has a block that no test would run:\n{text}"
            assert text.startswith("$ ")
            for command, output in re.findall(r"(?ms)^\$ (.*?(?<!\\))\n(.*?)(?=^\$ |\Z)", text):
                steps.append(Step("command", command, output))
    return steps


def run_page(steps, folder):
    """Run each step whose needs are met, and compare its output with the page's."""
    shutil.copytree(REPOSITORY / "examples", folder / "examples", dirs_exist_ok=True)
    # The package may be on PYTHONPATH only, with no script of its own.
    programs = folder / ".programs"
    programs.mkdir()
    for name, words in (("python", ""), ("cudalink", "-m cudalink")):
        (programs / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {words} "$@"\n')
        (programs / name).chmod(0o755)
    exports = [f'export PATH="{programs}:$PATH" XDG_CACHE_HOME="{folder}/.cache" PYTHONUNBUFFERED=1']
    exports.append("export PIP_QUIET=1")  # With a page's -q, this hides pip's warnings, which differ between machines.
    for step in steps:
        if not all(AVAILABLE[need] for need in step.needs):
            continue
        if step.kind == "file":
            path = pathlib.Path(folder, step.output)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(step.text, encoding="utf-8")
        elif step.kind == "python":
            (folder / "example.py").write_text(step.text, encoding="utf-8")
            _check(step, [*exports, "python example.py"], folder)
        elif step.text.startswith(("export ", "unset ", "cd ", ". ")):
            exports.append(step.text)
        else:
            _check(step, [*exports, step.text], folder)


def _check(step, lines, folder):
    done = subprocess.run(
        ["bash", "-ec", "\n".join(lines)], cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    report = f"{step.text}\n-- ended with status {done.returncode}, and printed:\n{done.stdout}"
    assert bool(done.returncode) == ("# Fails." in step.text), report
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(step.output, done.stdout, flags), report
