"""The command line against nvcc: each probe gives nvcc's result, or is a known difference.

`pytest -rP` on this file prints how many are which.
"""

import functools
import re
import shlex

import flag_oracle as oracle
import known_differences
import pytest
from support import NVCC, NVRTC, needs, needs_link, needs_nvfatbin

from cudalink.flags.command import Command
from cudalink.flags.table import BY_NAME, Ignored, Refused

pytestmark = [pytest.mark.posix, needs(NVCC and NVRTC >= (12, 9), "nvcc"), needs_link, needs_nvfatbin]

# The value to try, where nvcc's help offers none, and the flags without which it would do nothing or be refused.
VALUES = {
    "--compiler-bindir": "gcc",
    "--compiler-options": "-DA=host",
    "--compress-mode": "none",
    "--define-macro": "A=1",
    "--dependency-output": "other.d",
    "--diag-error": "177",
    "--diag-suppress": "177",
    "--diag-warn": "1719",
    "--dopt": "on",
    "--entries": "maths",
    "--fdevice-sanitize": "memcheck",
    "--sanitize": "memcheck",
    "--generate-code": "arch=compute_86,code=sm_86",
    "--gpu-architecture": "sm_86",
    "--gpu-code": "sm_86",
    "--include-path": "one",
    "--maxrregcount": "24",
    "--Ofast-compile": "max",
    "--optimization-info": "inline",
    "--options-file": "flags.txt",
    "--output-directory": "none",
    "--output-file": "other.cubin",
    "--pre-include": "first.h",
    "--ptxas-options": "-O0",
    "--std": "c++20",
    "--system-include": "one",
    "--target-directory": "x86_64-linux",
    "--tile-preview": "simt",
    "--undefine-macro": "A",
    "--Werror": "all-warnings",
    "--x": "cu",
}
CONTEXTS = {
    "--compress-mode": "-fatbin -arch=compute_80",
    "--dependency-output": "-MD -o s.cubin",
    "--dependency-target-name": "-MD",
    "--device-debug": "-ptx",
    "--device-stack-protector": "-DHEAVY",
    "--dlink-time-opt": "-fatbin -arch=sm_80",
    "--dopt": "-G",
    "--fatbin": "-arch=compute_80",
    "--generate-dependencies-with-compile": "-o s.cubin -isystem one -DINCLUDES",
    "--generate-dependency-targets": "-MD -o s.cubin -Ione -DINCLUDES",
    "--generate-nonsystem-dependencies-with-compile": "-o s.cubin -isystem one -DINCLUDES",
    "--gpu-code": "-arch=compute_80",
    "--include-path": "-DINCLUDES",
    "--jump-table-density": "-ptx -DSWITCH",
    "--lto": "-fatbin -arch=sm_80",
    "--ltoir": "-dlto",
    "--maxrregcount": "-DHEAVY",
    "--no-compress": "-fatbin -arch=compute_80",
    "--restrict": "-ptx",
    "--source-in-ptx": "-ptx -lineinfo",
    "--system-include": "-DINCLUDES",
    "--tilebc": "-tile-only",
    "--tilecubin": "-tile-only",
    "--tilefatbin": "-tile-only",
    "--undefine-macro": "-DA=1",
}
# cudalink honours these, but what they do does not show in the outcome of this source.
UNSEEN = {
    "--cubin", "--x", "--enable-tile", "--display-error-number", "--forward-unknown-to-host-compiler",
    "--forward-unknown-to-host-linker", "--forward-unknown-opts", "--gen-opt-lto", "--split-compile",
    "--split-compile-extended", "--extra-device-vectorization", "--frandom-seed",
}  # fmt: skip
# CUDA 12 gives this source no stack canary.
if NVRTC < (13, 3):
    UNSEEN.add("--device-stack-protector")
# With these, nvcc needs QNX's compiler, or its own programs in PATH.
NOT_RUNNABLE = ("--qpp-config", "--dont-use-profile")

LINES = r"""
-DA=1,B=2
-DA=1, -DB
'-DA, B=x y'
'-DA=1\,2'
'-DA="1,2",B'
'-DA="1\,2"'
'-DA=\"x\"'
'-DA=")",B'
'-DF(a\,b)=a+b'
'-DA=1<2,B=3'
-DA -DB -UA,B
-UA -DA=5
-DA=5 -UA
-DA=4 -UA -DA=5 -DQUIET -Werror all-warnings
-UA -DA=5 -UA -DB
'-DF(a\,b)=a' -UF '-DF(a\,b)=b'
'-DA=f(x,B=1)'
'-DA=a\b'
-DINCLUDES -Inone,two -Ione
-DINCLUDES -isystem none,two
-DINCLUDES -isystem one -Itwo
-DINCLUDES -Ione -Itwo -isystem one/
-DINCLUDES '-I"com,ma"'
-include half.h -isystem vendor
-include second.h,first.h
-DA=2 -Xcompiler -UA,-DB=1
-UA -Xcompiler '-DA -D B'
-Xcompiler '-DA=1\,B=2'
-include first.h -Xcompiler -include -Xcompiler second.h
-DINCLUDES -Ione -Xcompiler -Itwo
-DINCLUDES -Xcompiler '-isystem "sp ace"'
-Xcompiler -fPIC,-Wall,-O2,-fvisibility=hidden
-Xcompiler '"-Wp,-DA"'
-Xcompiler -funsigned-char -DA=__CHAR_UNSIGNED__
-forward-unknown-to-host-compiler -fno-strict-aliasing -Wshadow
-includefirst.h -forward-unknown-opts
-forward-unknown-to-host-linker -includefirst.h
-O3 -DA=__OPTIMIZE__
--expt-relaxed-constexpr -DA=__CUDACC_RELAXED_CONSTEXPR__
--extended-lambda -DA=__CUDACC_EXTENDED_LAMBDA__
-default-stream per-thread -DA=CUDA_API_PER_THREAD_DEFAULT_STREAM
-use_fast_math -DA=__USE_FAST_MATH__
-arch=sm_86 -arch=sm_90
-arch=compute_75 -arch=compute_80 -code=sm_86
-gencode arch=compute_80,code=sm_86
-gencode arch=compute_80,code=sm_86 -Werror all-warnings -DQUIET
-gencode code=sm_90,arch=compute_75 -rdc=true
-gencode arch=compute_100f,code=sm_100
-gencode arch=compute_100f,code=sm_103
-gencode arch=compute_100f,code=sm_103a
-gencode arch=compute_100,code=sm_100f
-fatbin -gencode arch=compute_100f,code=sm_103
-fatbin -gencode arch=compute_80,code=lto_86 -rdc=true
-gencode arch=compute_80,code=sm_86 -Xptxas -O0 -maxrregcount=030 -DHEAVY
-maxrregcount=0x18 -maxrregcount=0 -Ofc=0 -DHEAVY
-use_fast_math -ftz=false
-e maths,other
-fatbin -arch=sm_80
-fatbin -arch=lto_80
-fatbin -arch=compute_80 -arch=compute_86
-fatbin -gencode 'code=[sm_86,compute_80],arch=compute_80'
-fatbin -arch=compute_80 -maxrregcount=32 -Xptxas -O1,-dlcm=cg -fmad=false -lineinfo
-fatbin -arch=compute_80 -G -Xptxas '--maxntid=64\,1\,1'
-fatbin -arch=compute_80 -res-usage -e maths -ewp -use_fast_math -Ofc=max
-fatbin -arch=compute_80 -split-compile=2 -device-stack-protector=true -Xptxas -v
-fatbin -arch=compute_80 -rdc=true
-fatbin -gencode arch=compute_80,code=sm_86 -gencode arch=compute_86,code=sm_86
-fatbin -arch=compute_80 -Xfatbin -compress=false
-Xcudafe --diag_suppress=177,--diag_suppress=deprecated_entity -Xcudafe --display_error_number
-Werror all-warnings -Wno-deprecated-declarations -Xcudafe '--diag_suppress declared_but_not_referenced' -MD -o s.cubin
-Werror all-warnings -DQUIET -DNOISY_HEADER -isystem vendor
-Werror cross-execution-space-call,default-stream-launch,ext-lambda-captures-this
-DNOISY_HEADER -isystem vendor
-DNOISY_HEADER -Ivendor
-Werror deprecated-declarations -DQUIET -DNOISY_HEADER -isystem vendor
-diag-suppress 177,1719 -diag-warn 177 -Wreorder
-diag-suppress 177 -diag-error 177
app/main.cu -MMD -o s.cubin -isystem .,vendor -Iapp/inc
app/main.cu -MMD -o s.cubin -isystem app,vendor -I. -Iapp/inc -include app/lib/found.h
app/main.cu -MMD -o s.cubin -isystem .,vendor -isystem app/inc -Iapp/inc
app/computed.cu -MMD -o s.cubin -isystem vendor
-MD -MT one -MT two
-MD
-MMD -MD -o s.cubin -DINCLUDES -isystem one
-ptx -arch=sm_80 undefined.cu
-gencode 'arch=compute_80, code=sm_80'
-fatbin -gencode 'arch=compute_80,"code=sm_80,compute_80"'
-Xcudafe --promote_warnings -DQUIET -MD -o s.cubin
-Xcicc -O1
-lineinf
""".strip().splitlines()
LINES_THAT_NVCC_FAILS = r"""
-Werror all-warnings -DNOISY_HEADER -isystem vendor
-Werror all-warnings -DQUIET -DNOISY_HEADER -Ivendor
-Werror all-warnings -gencode arch=compute_80,code=sm_86
-Werror all-warnings -DQUIET -isystem vendor -maxrregcount=8
-Werror all-warnings app/computed.cu -isystem .,vendor
-Werror reorder
-Werror deprecated-declarations
-Werror missing-launch-bounds
-Werror conversion
-Werror=return-type
-ftz=1
-maxrregcount=many
-dopt=off
-arch=lto_80
-gencode arch=compute_80
-gencode arch=compute_80,code=sm_80,code=sm_86
-fatbin -gencode arch=compute_90,code=compute_90a
-openmp
-opt-report=inline.txt
-tx
-Ofast
-m32
-Gw
-fPIC
-Os
-x c++
'-DA=Pair<1,2>'
'-DF(a,b)=a+b'
-DINCLUDES '-Icom\,ma'
-DINCLUDES -Icom,ma
-Ione -include com,ma.h
-optf absent.txt
""".strip().splitlines()
OPTIONS_FILES = [
    '-DINCLUDES\n-I"sp ace"\t-DA="x y"\r\n',
    r"-DINCLUDES -isystem sp\ ace -DA='x' -DB=\"y\"",
    r'-DA=\\\"x\\\" "-DB=1,FIRST=2" -DSECOND=1\\,2',
    "-DB=1 -optf flags.txt,flags.txt -UB",
    "",
    '-DA="x',
    "-D",
    "-optf options.txt",
]


def completed(words):
    """The words, after a source, a kind of output and an architecture, unless they have their own."""
    needed = {
        "s.cu": r".*\.cu",
        "-cubin": r"--?(cubin|ptx|ltoir|fatbin|optix-ir|tile(bc|cubin|fatbin))",
        "-arch=sm_80": r"-(arch|gencode|-gpu-architecture|-generate-code)(=.*)?",
    }
    missing = [word for word, own in needed.items() if not any(re.fullmatch(own, given) for given in words)]
    return [*missing, *words]


def runnable_flags():
    return [flag for flag in oracle.documented_flags() if flag.long not in NOT_RUNNABLE]


def value_of(flag):
    return VALUES.get(flag.long) or next(iter(flag.choices), "7")


def context_of(flag):
    return CONTEXTS.get(flag.long, "").split()


def plain_words(flag):
    return [flag.long, value_of(flag)] if flag.takes_value else [flag.long]


def words_of(flag):
    return [*context_of(flag), *plain_words(flag)]


def spellings_of(flag):
    """Those that must mean what the plain one does, if they are taken, and those that are near misses."""
    short = flag.short or flag.long
    value = value_of(flag)
    swapped = {flag.long[1:], f"-{short}"} - {flag.long, short}
    if not flag.takes_value:
        return [[short]], [[f"{short}=true"], [f"{short}z"], *([name] for name in swapped)]
    alike = [[f"{flag.long}={value}"], [short, value], [f"{short}={value}"], [short + value]]
    return alike, [[flag.long + value], [short], *([name, value] for name in swapped)]


class Tally:
    """Collects the probes of one test, and holds them against the known differences."""

    def __init__(self):
        self.equal = set()
        self.different = {}

    def add(self, name, theirs, ours):
        if theirs == ours:
            self.equal.add(name)
        else:
            self.different[name] = f"nvcc: {theirs}\ncudalink: {ours}"

    def check(self):
        print(f"{len(self.equal)} probes equal nvcc's, and {len(self.different)} differ")
        unlisted = {name: seen for name, seen in self.different.items() if not is_listed(name)}
        assert not unlisted, "These differ from nvcc, and are not listed:\n" + "\n".join(unlisted)
        gone = sorted(filter(is_listed, self.equal))
        assert not gone, "These are listed, and equal nvcc's:\n" + "\n".join(gone)


def is_listed(name):
    return any(difference.covers(name) for difference in known_differences.FLAGS)


@pytest.fixture(autouse=True)
def _project(_isolated, tmp_path, monkeypatch):
    (tmp_path / oracle.OUR_FOLDER.name).mkdir()
    monkeypatch.chdir(tmp_path / oracle.OUR_FOLDER.name)
    oracle.write_files(oracle.FILES)


def test_the_table_has_every_flag_of_nvcc():
    flags = oracle.documented_flags()
    assert len(flags) > 130
    for flag in flags:
        row = BY_NAME[flag.long]
        assert row is BY_NAME[flag.short or flag.long]
        assert (row.value is not None) == flag.takes_value, flag.long


@needs(NVRTC >= (13, 5), "an nvcc with every flag")
def test_each_known_difference_has_a_probe():
    names = [f"line {line}" for line in [*LINES, *LINES_THAT_NVCC_FAILS]]
    names += [f"flag {flag.long}" for flag in runnable_flags()]
    for difference in known_differences.FLAGS:
        assert any(map(difference.covers, names)), difference.what


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_spellings():
    tally = Tally()
    for flag in runnable_flags():
        start = completed(words_of(flag))[: -len(plain_words(flag))]
        theirs = functools.cache(lambda *words, start=start: oracle.steps_of_nvcc([*start, *words]))
        ours = functools.partial(reading_of_cudalink, start)
        alike, near_misses = spellings_of(flag)
        plain = plain_words(flag)
        if theirs(*plain) is None:
            # CUDA 12 has no dry run with this one.
            assert flag.long == "--fdevice-time-trace"
            continue
        for words in alike:
            verdicts = [read(*words) and read(*words) == read(*plain) for read in (theirs, ours)]
            tally.add(f"spelling {shlex.join(words)}", *verdicts)
        for words in near_misses:
            tally.add(f"spelling {shlex.join(words)}", theirs(*words) is None, not isinstance(ours(*words), Command))
    tally.check()


def reading_of_cudalink(start, *words):
    """To refuse a flag by name is to have read it, so the reason stands for the command."""
    command = oracle.command_of_cudalink([*start, *words])
    if not isinstance(command, str):
        return command
    row = BY_NAME.get(command.split()[0])
    if row and isinstance(row.effect, Refused) and row.effect.reason in command:
        return row.effect.reason
    return None


def test_what_each_flag_does():
    steps = functools.cache(lambda *words: oracle.steps_of_nvcc(completed(words)))
    outcome = functools.cache(lambda *words: oracle.outcome_of_nvcc(completed(words)))

    def with_nvcc(flag):
        """nvcc's steps are quicker to get than its outcome, and settle most flags that are not honoured."""
        effect = BY_NAME[flag.long].effect
        if isinstance(effect, Refused):
            return steps(*words_of(flag)) is not None
        if isinstance(effect, Ignored) and steps(*words_of(flag)) == steps(*context_of(flag)):
            return outcome(*context_of(flag))
        return outcome(*words_of(flag))

    def with_cudalink(flag):
        return oracle.outcome_of_cudalink(completed(words_of(flag)))

    tally = Tally()
    unseen = set()
    for flag, theirs, ours in oracle.side_by_side(with_nvcc, with_cudalink, runnable_flags()):
        effect = BY_NAME[flag.long].effect
        tally.add(f"flag {flag.long}", theirs, ours.is_built if isinstance(effect, Refused) else ours)
        if not isinstance(effect, Refused | Ignored) and theirs == outcome(*context_of(flag)):
            unseen.add(flag.long)
    tally.check()
    assert outcome().is_built
    assert unseen <= UNSEEN


def test_whole_lines():
    tally = Tally()
    lines = {tuple(completed(shlex.split(line))): line for line in [*LINES, *LINES_THAT_NVCC_FAILS]}
    for words, theirs, ours in oracle.side_by_side(oracle.outcome_of_nvcc, oracle.outcome_of_cudalink, lines):
        assert theirs.is_built == (lines[words] in LINES), lines[words]
        tally.add(f"line {lines[words]}", theirs, ours)
    tally.check()


def test_options_files():
    tally = Tally()
    words = completed(["-optf", "options.txt"])
    for text in OPTIONS_FILES:
        oracle.write_files({"options.txt": text})
        tally.add(f"options file {text!r}", oracle.outcome_of_nvcc(words), oracle.outcome_of_cudalink(words))
    tally.check()
