"""Compare cudalink with nvcc on generated programs. A program must be equal or refused, and never different.

As a script it prints the counts, and saves the files of each failure:

    program_oracle.py --seeds 0:500                  programs that mix constructs
    program_oracle.py --each 0:3 --only packed       each construct alone, in three spellings
"""

import argparse
import collections
import functools
import hashlib
import json
import pathlib
import re
import subprocess
import sys
import tempfile
import warnings
from typing import NamedTuple

from programs import GROUPS, WholeProgram, mixed, whole_group
from support import NVCC
from whole_files import by_nvcc, kernels_of, whole, write

from cudalink import CUDAError

EQUAL, REFUSED, WRONGLY_REFUSED, DIFFERENT = OUTCOMES = "equal", "refused", "wrongly refused", "different"
# The runtime declares its functions for grid dependencies from this architecture on.
ARCH = "sm_90"


class Verdict(NamedTuple):
    program: WholeProgram
    outcome: str
    detail: str = ""

    @property
    def failed(self):
        return self.outcome in (WRONGLY_REFUSED, DIFFERENT)

    def __str__(self):
        names = " + ".join(piece.construct.name for piece in self.program.pieces)
        return f"{self.outcome}: {names}: {self.detail}"


def save(program, folder):
    """Write a program's files into a folder, and return the path of its source."""
    for path, text in program.files().items():
        write(pathlib.Path(folder, path), text)
    return pathlib.Path(folder, "whole.cu")


def results_in(ptx):
    """Return the number that each kernel stores, or its instructions if it does more than store a constant."""
    results = {}
    for name, words in kernels_of(ptx).items():
        code = " ".join(words)
        stored = re.search(r"cvta\S+ \S+ \S+ (?:mov\.[bu]32 \S+ (-?\d+); st\S+ \S+ \S+|st\S+ \S+ (-?\d+);) ret;", code)
        # Releases of the compiler differ in whether they write `.u32` or `.b32`, and in the registers they number.
        instructions = re.sub(r"\.[bu](?=\d)|(?<=%r)d?\d+", "", code.partition("ld.param")[2])
        results[name] = int(stored[1] or stored[2]) if stored else instructions
    return results


@functools.cache
def version_of_nvcc():
    return subprocess.check_output([NVCC, "--version"], text=True)


class Judge:
    """Compares the two compilers. It keeps nvcc's answers in the folder `answers`."""

    def __init__(self, answers):
        self.answers = pathlib.Path(answers)

    def ask_nvcc(self, program):
        key = json.dumps([version_of_nvcc(), ARCH, program.dialect, program.files()])
        kept = self.answers / f"{hashlib.sha256(key.encode()).hexdigest()}.ptx"
        if not kept.exists():
            with tempfile.TemporaryDirectory() as folder:
                flags = [f"-std={program.dialect}", f"-I{folder}/inc", f"-I{folder}/installed"]
                write(kept, by_nvcc(save(program, folder), *flags, arch=ARCH))
        return results_in(kept.read_bytes())

    def compare(self, program, expected):
        """Compile a program with cudalink, and return the verdict on it, given nvcc's results."""
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            source = whole(save(program, folder), arch=ARCH, std=program.dialect, include_path=f"{folder}/inc")
            try:
                found = results_in(source.compile("ptx", cache=False).code)
            except CUDAError as error:
                must_compile = all(piece.construct.must_compile for piece in program.pieces)
                first_error = re.search(r".*error.*|$", str(error))[0] or str(error)
                return Verdict(program, WRONGLY_REFUSED if must_compile else REFUSED, first_error.replace(folder, "."))
        for piece in program.pieces:
            ours, theirs = found.get(piece.kernel), expected[piece.kernel]
            if ours != theirs:
                return Verdict(program, DIFFERENT, f"{piece.kernel} stores {ours}, and under nvcc {theirs}")
            variable = f"filled{piece.suffix}"
            if "warns" in piece.construct.tags and not any(variable in str(one.message) for one in warned):
                return Verdict(program, DIFFERENT, f"{variable} reads as zeros, and no warning names it")
        return Verdict(program, EQUAL)

    def judge(self, program):
        return self.compare(program, self.ask_nvcc(program))

    def judge_alone(self, program, piece):
        """Return the verdict on one piece of a program, as a file by itself.

        One run of nvcc answers for all the pieces. A difference counts only if nvcc confirms it on the very same files.
        """
        alone = program._replace(pieces=(piece,))
        verdict = self.compare(alone, self.ask_nvcc(program))
        return self.judge(alone) if verdict.outcome == DIFFERENT else verdict

    def shrink(self, verdict):
        """Return the verdict on the fewest constructs of a failed program that still fail."""
        for piece in verdict.program.pieces:
            if (alone := self.judge_alone(verdict.program, piece)).failed:
                return alone
        for piece in verdict.program.pieces:
            others = tuple(other for other in verdict.program.pieces if other != piece)
            if others and (smaller := self.judge(verdict.program._replace(pieces=others))).failed:
                verdict = smaller
        return verdict


def seeds_in(text):
    return range(*map(int, text.split(":")))


def main():
    scratch = pathlib.Path(tempfile.gettempdir(), "cudalink-programs")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=seeds_in, default=(), metavar="A:B", help="seeds of mixed programs")
    parser.add_argument("--each", type=seeds_in, default=(), metavar="A:B", help="seeds of each construct's spelling")
    parser.add_argument("--only", default="", metavar="PATTERN", help="with --each: the names or groups to run")
    parser.add_argument("--answers", default=scratch / "answers", help="where nvcc's answers are kept for the next run")
    parser.add_argument("--failures", default=scratch / "failures", help="where the files of failures are saved")
    parser.add_argument("--verbose", action="store_true", help="also print what is rightly refused")
    options = parser.parse_args()
    judge = Judge(options.answers)

    groups = (whole_group(group, seed) for seed in options.each for group in GROUPS)
    pieces = ((program, piece) for program in groups for piece in program.pieces)
    chosen = ((program, piece) for program, piece in pieces if re.search(options.only, piece.construct.title))
    runs = {
        "Constructs alone": (judge.judge_alone(program, piece) for program, piece in chosen),
        "Mixed programs": (judge.judge(mixed(seed)) for seed in options.seeds),
    }
    counts = {title: collections.Counter() for title in runs}
    for title, verdicts in runs.items():
        for verdict in verdicts:
            counts[title][verdict.outcome] += 1
            if verdict.failed:
                smallest = judge.shrink(verdict) if len(verdict.program.pieces) > 1 else verdict
                folder = pathlib.Path(options.failures, smallest.program.pieces[0].kernel)
                print(f"{smallest}\n    {save(smallest.program, folder)} ({smallest.program.dialect})", flush=True)
            elif options.verbose and verdict.outcome == REFUSED:
                print(verdict, flush=True)
    for title, count in counts.items():
        if count:
            print(f"{title}: " + ", ".join(f"{count[outcome]} {outcome}" for outcome in OUTCOMES))
    if not any(counts.values()):
        parser.error("nothing was compared: give --seeds, or --each with a pattern that matches")
    return any(count[WRONGLY_REFUSED] or count[DIFFERENT] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main())
