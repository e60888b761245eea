"""The leading directives of a source, and the part of them that is worth a PCH."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.backends.nvrtc import api
from cudalink.formats import cpp
from cudalink.includes.manifest import Include

_MAY_BE_IN_A_PCH = b"include define undef pragma error if ifdef ifndef elif else endif".split()
_RENAMED = rb'#line 1( ".*")\n'
# Each cut copies the source, so their number is limited.
_MOST_CUTS = 64
# With this many files, or this many bytes of the user's own, parsing takes a second or more.
HEAVY_FILES = 150
HEAVY_BYTES = 1 << 20
_WORTH_INCLUDING = 0.2


class Cut(NamedTuple):
    """A source, split after an include. `names` are what `prefix` includes since the cut before.

    `file` is the quoted name that a leading ``#line`` gave the source, if there was one.
    """

    prefix: bytes
    rest: bytes
    names: tuple[str, ...]
    file: bytes

    @property
    def lines(self) -> int:
        return self.prefix.count(b"\n")


def cuts_of(source: bytes) -> list[Cut]:
    """The start of the source, then each place among its leading directives that follows an include outside ``#if``."""
    file = b""
    if renamed := re.match(_RENAMED, source):
        file = renamed[1]
        source = source[renamed.end() :]
    cuts = [Cut(b"", source, (), file)]
    names: list[str] = []
    depth = 0
    for directive in cpp.leading_directives(source):
        is_closed = source.endswith(b"\n", 0, directive.end)
        if directive.name not in _MAY_BE_IN_A_PCH or b"hdrstop" in directive.operand or not is_closed:
            break
        depth += directive.name.startswith(b"if") - (directive.name == b"endif")
        if directive.name == b"include":
            names.append(os.fsdecode(directive.operand.strip(b'<>"')))
        if names and depth == 0 and len(cuts) < _MOST_CUTS:
            cuts.append(Cut(source[: directive.end], source[directive.end :], tuple(names), file))
            names = []
    return cuts


def heavy_cut(job: Job, cuts: Sequence[Cut], listing: Sequence[Include]) -> Cut | None:
    """Where a PCH should end, going by the headers that a compile read. None if they are too few to need one.

    The user's own small headers are left out of the PCH where they can be, because those get edited.
    """
    weights = list(_running_weights(job, listing))
    best = None
    best_weight = weight = 0.0
    for cut in cuts:
        before = weight
        paths = []
        for name in cut.names:
            if found := _first_called(name, weights):
                del weights[: weights.index(found) + 1]
                weight = found.weight
                paths.append(found.path)
        is_toolkits = paths and all(api.is_toolkit_header(path, job) for path in paths)
        if is_toolkits or weight - before > _WORTH_INCLUDING:
            best, best_weight = cut, weight
    return best if best_weight >= 1 else None


class _Weighed(NamedTuple):
    """One of the source's own includes. `weight` is that of all headers up to its end, and is 1 for heavy ones."""

    path: str
    weight: float


def _first_called(name: str, weights: Sequence[_Weighed]) -> _Weighed | None:
    return next((one for one in weights if os.path.basename(one.path) == os.path.basename(name)), None)


def _running_weights(job: Job, listing: Sequence[Include]) -> Iterator[_Weighed]:
    in_memory = {source.name: len(source.data) for source in job.sources[1:]}
    seen: set[str] = set()
    users_bytes = 0
    outermost = ""
    for include, following in zip(listing, [*listing[1:], None], strict=False):
        path = include.path
        if include.depth == 0:
            outermost = path
        if path not in seen and not api.is_toolkit_header(path, job):
            users_bytes += in_memory.get(path) or _size_of(path)
        seen.add(path)
        if following is None or following.depth == 0:
            yield _Weighed(outermost, max(len(seen) / HEAVY_FILES, users_bytes / HEAVY_BYTES))


def _size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0
