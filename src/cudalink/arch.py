"""GPU architectures: their spellings, which code serves which, and which CUDA releases know them."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from cudalink.errors import InputError

Release = tuple[int, int]
"""A CUDA release, such as (12, 9)."""

NEWEST_KNOWN: Release = (13, 5)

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
EVERY_NUMBER = tuple(sorted({*_IN_EVERY_RELEASE, *_DROPPED_BY_13, *_INTRODUCED}))
# Machine code does not carry over between these and their neighbours.
_JETSON = (53, 62, 72, 87, 101)
# CUDA 13 calls this GPU sm_110. It is not of sm_100's family, under either name.
_RENAMED = {101: 110}
_SUFFIXES_BY_SPECIFICITY = ("", "f", "a")
_FIRST_WITH_SUFFIX = {"": 0, "a": 90, "f": 100}


def dotted(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


class Arch(NamedTuple):
    """`number` 90 with `suffix` "a" is sm_90a, or compute_90a when `virtual`."""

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
        """A sort key that puts the newest and most specific architecture last."""
        return self.number, _SUFFIXES_BY_SPECIFICITY.index(self.suffix)

    @property
    def introduced(self) -> Release:
        """The oldest release known to take this architecture."""
        release = _INTRODUCED.get(self.number, (12, 0))
        if self.suffix == "f":
            return max(release, (12, 9))
        return release

    def is_known_to(self, release: Release) -> bool:
        if self.number not in EVERY_NUMBER or self.number < _FIRST_WITH_SUFFIX[self.suffix]:
            return False
        if release >= (13, 0) and self.number in _DROPPED_BY_13:
            return False
        return self.introduced <= release

    def serves(self, target: Arch, *, machine_code: bool) -> bool:
        """Whether code built for this architecture can be linked for `target`."""
        if self.number > target.number:
            return False
        own = _RENAMED.get(self.number, self.number)
        wanted = _RENAMED.get(target.number, target.number)
        if machine_code and self.number != target.number and (self.number in _JETSON or target.number in _JETSON):
            return False
        if self.suffix == "a":
            return own == wanted and target.suffix == "a"
        if machine_code or self.suffix == "f":
            return own // 10 == wanted // 10
        return True

    def runs_on(self, gpu: Arch, *, machine_code: bool) -> bool:
        """Whether a GPU can run code for this architecture. It also runs the code that is specific to it."""
        return self.serves(gpu.as_specific(), machine_code=machine_code)


def every_arch() -> list[Arch]:
    """Each real architecture that is known, with each of its suffixes."""
    return [
        Arch(number, suffix)
        for number in EVERY_NUMBER
        for suffix, first in _FIRST_WITH_SUFFIX.items()
        if number >= first
    ]


def known_to(release: Release) -> list[int]:
    """The architectures of a release, for the libraries that cannot be asked."""
    return [number for number in EVERY_NUMBER if Arch(number).is_known_to(release)]


def parse_arch(value: object, origin: str = "arch") -> Arch:
    """Read 90, "90", "sm90", "SM_90a", "compute_90", "9.0" or (9, 0)."""
    if isinstance(value, Arch):
        return value
    text = str(value)
    if isinstance(value, (tuple, list)) and len(value) in (2, 3):
        major, *rest = map(str, value)
        text = f"{major}.{''.join(rest)}"
    arch = arch_named(text)
    if arch is None:
        raise InputError(
            f"{origin}={value!r} is not a GPU architecture. "
            "Write it like 'sm_90', 'sm_90a', 'compute_90', 90 or (9, 0)."
        )
    return arch


@functools.lru_cache
def arch_named(text: str) -> Arch | None:
    # A number has at least two digits, because nvJitLink answers sm_1 by ending the process.
    match = re.fullmatch(r"(compute|sm)?_?([1-9][0-9]{0,2})\.?([0-9])([af]?)", text.strip().lower())
    if match is None:
        return None
    prefix, major, minor, suffix = match.groups()
    return Arch(int(major + minor), suffix, virtual=prefix == "compute")
