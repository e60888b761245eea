"""GPU architectures: their spellings, which code serves which, and which CUDA releases know them."""

from __future__ import annotations

import functools

from cudalink.errors import InputError
from cudalink.records import Frozen

Release = tuple[int, int]
"""A CUDA release, such as (12, 9)."""

# The first release that knows an architecture, where that is after 12.0.
_INTRODUCED: dict[int, Release] = {
    100: (12, 8), 101: (12, 8), 120: (12, 8), 103: (12, 9), 121: (12, 9), 88: (13, 0), 110: (13, 0), 107: (13, 4),
}  # fmt: skip
_DROPPED_BY_13 = (50, 52, 53, 60, 61, 62, 70, 72, 101)
_IN_EVERY_RELEASE = (75, 80, 86, 87, 89, 90)


def dotted(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


class Arch(Frozen):
    """`number` 90 with `suffix` "a" is sm_90a, or compute_90a when `virtual`."""

    number: int
    suffix: str = ""
    virtual: bool = False

    def __str__(self) -> str:
        return self.spelling

    @functools.cached_property
    def spelling(self) -> str:
        return f"{'compute' if self.virtual else 'sm'}_{self.number}{self.suffix}"

    @property
    def introduced(self) -> Release:
        """The oldest release known to take this architecture."""
        return max(_INTRODUCED.get(self.number, (12, 0)), (12, 9) if self.suffix == "f" else (12, 0))

    def is_known_to(self, release: Release) -> bool:
        suffix_fits = self.number >= {"": 0, "a": 90, "f": 100}[self.suffix]
        return suffix_fits and self.introduced <= release and self.number in known_to(release)

    def serves(self, target: Arch, *, machine_code: bool) -> bool:
        """Whether code built for this architecture can be linked for `target`."""
        if self.suffix == "a":
            return self.number == target.number and target.suffix == "a"
        same_family = self.number // 10 == target.number // 10
        return self.number <= target.number and (same_family or not (machine_code or self.suffix))


@functools.cache
def known_to(release: Release) -> tuple[int, ...]:
    """The architectures of a release, for the libraries that cannot be asked."""
    numbers = sorted({*_IN_EVERY_RELEASE, *_DROPPED_BY_13, *_INTRODUCED})
    return tuple(n for n in numbers if Arch(n).introduced <= release and (release < (13, 0) or n not in _DROPPED_BY_13))


def parse_arch(value: object, origin: str = "arch") -> Arch:
    """Read 90, "90", "sm90", "SM_90a", "compute_90", "9.0" or (9, 0)."""
    if isinstance(value, str):
        text = value
    elif isinstance(value, (tuple, list)) and len(value) in (2, 3):
        text = f"{value[0]}.{''.join(map(str, value[1:]))}"
    else:
        text = str(value)
    if (arch := _parse(text)) is not None:
        return arch
    raise InputError(
        f"{origin}={value!r} is not a GPU architecture. Write it like 'sm_90', 'sm_90a', 'compute_90', 90 or (9, 0)."
    )


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Arch | None:
    text = text.strip().lower()
    virtual = text.startswith("compute")
    text = text.removeprefix("compute" if virtual else "sm").removeprefix("_")
    suffix = text[-1] if text.endswith(("a", "f")) else ""
    major, dot, minor = text.removesuffix(suffix).partition(".")
    digits = major + minor
    # A one-digit number is refused here because nvJitLink answers it by ending the process.
    if digits.isascii() and digits.isdigit() and len(minor) == len(dot) and 2 <= len(digits) <= 4 and digits[0] != "0":
        return Arch(int(digits), suffix, virtual)
    return None
