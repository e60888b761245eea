"""Putting many probes through one compile, by nvcc or by cudalink, and reading each one's answer from the PTX.

A probe is a line of text that starts with its kind:

| Kind | Answer |
|---|---|
| `type EXPRESSION` | Its type. A class of the library is known by its size and alignment. |
| `unqualified EXPRESSION` | The same, under `using namespace std`. |
| `layout TYPE` | The same, for a type. |
| `value EXPRESSION` | Its type and its bits. It has to be a constant. |
| `if CONDITION` | The branch that the preprocessor takes. |
| `code EXPRESSION` | The instructions of a kernel that stores it. |

In an expression, `float_1` and the like stand for arguments that are only known at run time.
"""

import functools
import os
import pathlib
import re
import subprocess
import tempfile
import warnings
from typing import NamedTuple

from support import NVCC, NVRTC, needs, program

from cudalink import CompileError, NVRTCError

needs_oracle = needs(os.environ.get("ORACLE_NVCC") or (NVCC and NVRTC >= (13, 0)), "an nvcc of NVRTC's release")
REFUSED = "does not compile"
ARGUMENT_TYPES = {
    "float": "float", "double": "double", "bool": "bool", "char": "char", "short": "short", "int": "int",
    "long": "long", "llong": "long long", "uchar": "unsigned char", "ushort": "unsigned short", "uint": "unsigned",
    "ulong": "unsigned long", "ullong": "unsigned long long", "int64": "int64_t", "uint64": "uint64_t",
}  # fmt: skip
_ARGUMENT = rf"\b({'|'.join(ARGUMENT_TYPES)})_([123])\b"
_SUPPORT = (pathlib.Path(__file__).parent / "data/probes.cuh").read_text()


class Suite(NamedTuple):
    """Probes that share a compile, and the text that comes before them."""

    opening: str
    probes: tuple[str, ...]
    std: str = "c++17"

    def source(self, numbers):
        lines = (f'#line 1 "probe_{number}"\n{_as_source(number, self.probes[number])}\n' for number in numbers)
        return self.opening + _SUPPORT + "".join(lines)


class Outcome(NamedTuple):
    """`log` has the errors of a compile that gave no PTX."""

    ptx: str | None
    log: str = ""


class Answers(NamedTuple):
    ptx: str
    by_probe: dict[str, str]


def _as_source(number, probe):
    kind, _, text = probe.partition(" ")
    if kind == "if":
        return f"#if {text}\nVALUE({number}, true)\n#else\nVALUE({number}, false)\n#endif"
    text = re.sub(_ARGUMENT, lambda match: f"argument<{ARGUMENT_TYPES[match[1]]}>(row, {match[2]})", text)
    return f"{kind.upper()}({number}, {text})"


def nvcc(source, suite):
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "probes.cu")
        path.write_text(source)
        flags = ["-ptx", "-arch=sm_80", f"-std={suite.std}", "-w", "-Xcudafe=--error_limit=9999"]
        # Without this a kernel cannot call most of the C++ library, such as std::pow(float, int).
        flags.append("--expt-relaxed-constexpr")
        done = subprocess.run([NVCC, *flags, path.name], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            return Outcome(None, done.stderr)
        return Outcome(path.with_suffix(".ptx").read_text())


def cudalink(source, suite, **options):
    options |= {"device_as_default_execution_space": True, "extra_flags": ["-Xcudafe=--error_limit=9999"]}
    try:
        with warnings.catch_warnings(action="ignore"):
            return Outcome(program(source, arch="compute_80", std=suite.std, **options).compile("ptx").code.decode())
    except NVRTCError as error:
        return Outcome(None, error.log)


def whole_file(source, suite):
    try:
        return cudalink(source, suite, skip_host_code=True)
    except CompileError as error:
        # These errors are cudalink's own, about conditions that it cannot decide.
        return Outcome(None, re.sub(r"(?m)^(probe_\d+\(\d+\)):", r"\1: error:", str(error)))


def ask(compiler, suite, probes):
    """The compiler's answers to these probes of the suite. Those that it refuses are left out of the next try."""
    numbers = [number for number, probe in enumerate(suite.probes) if probe in probes]
    while (outcome := compiler(suite.source(numbers), suite)).ptx is None:
        blamed = _blamed(outcome.log)
        assert blamed & set(numbers), outcome.log[-3000:]
        numbers = [number for number in numbers if number not in blamed]
    found = _facts(outcome.ptx) | _kernels(outcome.ptx)
    answers = {suite.probes[number]: found[number] for number in numbers}
    return Answers(outcome.ptx, dict.fromkeys(probes, REFUSED) | answers)


def _blamed(log):
    """An error in a header names the probe that instantiated it."""
    messages = re.split(r"(?m)^(?=\S.*: (?:error|warning|remark|note))", log)
    errors = [message for message in messages if ": error" in message.partition("\n")[0]]
    return {int(number) for error in errors for number in re.findall(r"\bprobe_(\d+)", error)}


def _facts(ptx):
    """The arguments of each instance of `fact`, as they are mangled."""
    return {int(number): rest for number, rest in re.findall(r" _Z4factILi(\d+)E(\w+)", ptx)}


def _kernels(ptx):
    kernels = {}
    for number, body in re.findall(r"(?ms)^\.visible \.entry probe_(\d+)\(.*?^\{$(.*?)^\}$", ptx):
        # These names are numbered through the whole module.
        body = re.sub(r"(probe_|__BB|__local_depot|callseq |\$str\$?)\d*", r"\1", body)
        # The smaller of two integers is the same in either order.
        body = re.sub(
            r"((?:min|max)\.[su]\d+\s+\S+) (\S+), (\S+);", lambda op: f"{op[1]} {sorted(op.groups()[1:])}", body
        )
        kernels[int(number)] = "\n".join(line.strip() for line in body.splitlines() if line.strip())
    return kernels


class Comparison(NamedTuple):
    """The probes that nvcc refuses are in neither."""

    nvccs: Answers
    ours: Answers

    @property
    def differing(self):
        return [probe for probe, answer in self.ours.by_probe.items() if answer != self.nvccs.by_probe[probe]]

    def describe(self, probe):
        return f"{probe}\n    nvcc: {self.nvccs.by_probe[probe][:200]!r}\n    ours: {self.ours.by_probe[probe][:200]!r}"


@functools.cache
def taken_by_nvcc(suite):
    ptx, answers = ask(nvcc, suite, dict.fromkeys(suite.probes))
    return Answers(ptx, {probe: answer for probe, answer in answers.items() if answer != REFUSED})


def compare(suite, compiler=cudalink):
    nvccs = taken_by_nvcc(suite)
    return Comparison(nvccs, ask(compiler, suite, nvccs.by_probe))
