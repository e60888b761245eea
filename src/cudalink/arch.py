"""GPU architectures: how they are spelt, which code works on which GPU, and which CUDA releases know them.

An architecture is written like sm_90, for compute capability 9.0. These terms are NVIDIA's:

- A *real* architecture (sm_90) is a target for machine code. A *virtual* architecture (compute_90) is a target for PTX.
- Machine code also works on later GPUs of the same *family*, which is the number without its last digit: code for
  sm_80 runs on sm_86. PTX and LTO-IR work on every later GPU, because they are compiled again.
- The suffix "a" (sm_90a) allows instructions that are specific to one architecture, and ties the code to it. The suffix
  "f" (sm_100f) does the same for a family.

For a new CUDA release, update `NEWEST_KNOWN_RELEASE` and the tables below it.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from cudalink.errors import InputError

Release = tuple[int, int]
"""A CUDA release, such as (12, 9)."""

# The newest release that these tables describe.
NEWEST_KNOWN_RELEASE: Release = (13, 5)

_IN_EVERY_RELEASE = (75, 80, 86, 87, 89, 90)
_DROPPED_BY_13 = (50, 52, 53, 60, 61, 62, 70, 72, 101)
# The first release that knows an architecture, where that is after 12.0.
_INTRODUCED: dict[int, Release] = {
    100: (12, 8),
    101: (12, 8),
    120: (12, 8),
    103: (12, 9),
    121: (12, 9),
    88: (13, 0),
    110: (13, 0),
    107: (13, 4),
}
KNOWN_ARCH_NUMBERS = tuple(sorted({*_IN_EVERY_RELEASE, *_DROPPED_BY_13, *_INTRODUCED}))
# These are the GPUs of Jetson boards. They share no machine code with the other GPUs of their family.
_JETSON = (53, 62, 72, 87, 101)
# CUDA 13 calls this GPU sm_110. It is not of sm_100's family, under either name.
_RENAMED = {101: 110}
_SUFFIXES_BY_SPECIFICITY = ("", "f", "a")
# The lowest number that can have each suffix.
_FIRST_WITH_SUFFIX = {"": 0, "a": 90, "f": 100}


def dotted(release: Release) -> str:
    """Format a release for a message, such as "12.9"."""
    return f"{release[0]}.{release[1]}"


def release_from_number(number: int) -> Release:
    """Decode a version number as the driver and CUDA's headers give it. For example, 12090 is (12, 9)."""
    return number // 1000, number % 1000 // 10


class Arch(NamedTuple):
    """A GPU architecture, such as sm_90a. `parse_arch` makes an Arch from what a user writes.

    Attributes:
        number: The compute capability times ten, such as 90.
        suffix: "", "a" or "f".
        virtual: True for compute_90, and False for sm_90.
    """

    number: int
    suffix: str = ""
    virtual: bool = False

    def __str__(self) -> str:
        prefix = "compute" if self.virtual else "sm"
        return f"{prefix}_{self.number}{self.suffix}"

    def as_real(self) -> Arch:
        return self._replace(virtual=False)

    def as_virtual(self) -> Arch:
        return self._replace(virtual=True)

    def as_specific(self) -> Arch:
        """Return the architecture with the suffix "a". As a target, that matches every image that the GPU can run."""
        return self._replace(suffix="a")

    def order(self) -> tuple[int, int]:
        """Return a sort key that puts the newest and most specific architecture last."""
        return self.number, _SUFFIXES_BY_SPECIFICITY.index(self.suffix)

    @property
    def introduced(self) -> Release:
        """Return the oldest CUDA release that accepts this architecture. Releases before 12.0 do not count."""
        release = _INTRODUCED.get(self.number, (12, 0))
        if self.suffix == "f":
            return max(release, (12, 9))
        return release

    def is_known_to(self, release: Release) -> bool:
        """Return whether the compilers of this CUDA release accept the architecture, including its suffix."""
        if self.number not in KNOWN_ARCH_NUMBERS or self.number < _FIRST_WITH_SUFFIX[self.suffix]:
            return False
        if release >= (13, 0) and self.number in _DROPPED_BY_13:
            return False
        return self.introduced <= release

    def serves(self, target: Arch, *, machine_code: bool) -> bool:
        """Return whether code that was built for this architecture can be linked for `target`.

        `machine_code` is True for a cubin, and False for PTX or LTO-IR. For example, PTX for sm_80 serves sm_90, while
        a cubin for sm_80 serves sm_86 and not sm_90.
        """
        if self.number > target.number:
            return False
        built_for = _RENAMED.get(self.number, self.number)
        wanted = _RENAMED.get(target.number, target.number)
        if machine_code and self.number != target.number and (self.number in _JETSON or target.number in _JETSON):
            return False
        if self.suffix == "a":
            return built_for == wanted and target.suffix == "a"
        if machine_code or self.suffix == "f":
            return built_for // 10 == wanted // 10
        return True

    def runs_on(self, gpu: Arch, *, machine_code: bool) -> bool:
        """Return whether a GPU can run code for this architecture. A GPU of sm_90 also runs code for sm_90a."""
        return self.serves(gpu.as_specific(), machine_code=machine_code)


def every_arch() -> list[Arch]:
    """Return every known real architecture, once with each suffix that it can have."""
    return [
        Arch(number, suffix)
        for number in KNOWN_ARCH_NUMBERS
        for suffix, first in _FIRST_WITH_SUFFIX.items()
        if number >= first
    ]


def arch_numbers_known_to(release: Release) -> list[int]:
    """Return the numbers of the architectures that a release accepts. This is for libraries that cannot list theirs."""
    return [number for number in KNOWN_ARCH_NUMBERS if Arch(number).is_known_to(release)]


def parse_arch(value: object, origin: str = "arch") -> Arch:
    """Return the architecture that a user wrote as 90, "90", "sm90", "SM_90a", "compute_90", "9.0" or (9, 0).

    Any other spelling raises an InputError, which calls the value by the name `origin`.
    """
    if isinstance(value, Arch):
        return value
    text = str(value)
    if isinstance(value, (tuple, list)) and len(value) in (2, 3):
        major, *rest = map(str, value)
        text = f"{major}.{''.join(rest)}"
    arch = try_parse_arch(text)
    if arch is None:
        raise InputError(
            f"{origin}={value!r} is not a GPU architecture. "
            "Write it like 'sm_90', 'sm_90a', 'compute_90', 90 or (9, 0)."
        )
    return arch


@functools.lru_cache
def try_parse_arch(text: str) -> Arch | None:
    """Return the architecture that the text spells, or None. The architecture need not be known to any release."""
    # A number has at least two digits, because nvJitLink answers sm_1 by ending the process.
    match = re.fullmatch(r"(compute|sm)?_?([1-9][0-9]{0,2})\.?([0-9])([af]?)", text.strip().lower())
    if match is None:
        return None
    prefix, major, minor, suffix = match.groups()
    return Arch(int(major + minor), suffix, virtual=prefix == "compute")
