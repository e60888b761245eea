"""Finding the best build for a question in one open bundle."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from cudalink import bundles
from cudalink.arch import Release, dotted
from cudalink.backends.base import Job, Result
from cudalink.bundles.file import Index, Recorded, Row, key_of_input, keys_of_instances, read_recorded
from cudalink.cache import entry, misses
from cudalink.cache.key import Asked, Roots
from cudalink.cpp.manifest import UNREADABLE, Manifest, content_of
from cudalink.errors import ToolchainError
from cudalink.files import read_or_empty
from cudalink.toolchain import driver, libraries, probe, toolkit

# The user's own headers among the toolkit's, as in a conda prefix.
#
# A bundle does not look at NVIDIA's headers, because it answers with any toolkit. It checks the others wherever they
# are
# installed. A machine with no toolkit has no such folder, so one that is missing counts as unchanged.

_NVIDIAS_FOLDERS = ("cccl", "cooperative_groups", "crt", "cub", "cuda", "nv", "thrust")
# Each of the toolkit's headers for device code outside those folders starts with this.
_NVIDIAS_NOTICE = b"NOTICE TO LICENSEE"


def users_headers(job: Job, manifest: Manifest) -> Manifest:
    """The part of a manifest that is about such headers, as it is stored."""
    roots = Roots(job)
    files = {roots.shorten_path(path): state for path, state in manifest.files.items() if _is_users(path, job)}
    return Manifest(dict(sorted(files.items())), {})


def _is_users(path: str, job: Job) -> bool:
    names = [path.removeprefix(folder + os.sep) for folder in job.toolkit_dirs if path.startswith(folder + os.sep)]
    if not names or any(name.replace(os.sep, "/").partition("/")[0] in _NVIDIAS_FOLDERS for name in names):
        return False
    return _NVIDIAS_NOTICE not in read_or_empty(path)


def first_change(job: Job, stored: Manifest) -> str | None:
    if not stored.files:
        return None
    roots = Roots(job)
    toolkit_dirs = _toolkit_dirs(job)
    for short, state in stored.files.items():
        for path in roots.places_of(short, toolkit_dirs):
            if content_of(path) not in (state, UNREADABLE):
                return path
    return None


def _toolkit_dirs(job: Job) -> Sequence[str]:
    with contextlib.suppress(ToolchainError, ImportError):
        return job.toolkit_dirs or toolkit.toolkit_dirs()
    return toolkit.possible_dirs()


# Finding the best build for a question in one open bundle.

# A source may have been built with thousands of options or instances. No question reads more of those than this.
_MOST_READ = 32
_OUTDATED = "an earlier release recorded it, and may have got it wrong"


class Question(NamedTuple):
    """`job` is None for a fatbin.

    A key of format 1 also says how the folders were nested. 0.2.0 had other flags for some requests.
    """

    asked: Asked
    job: Job | None = None
    as_in_format_1: Asked | None = None
    as_in_0_2: Asked | None = None


class Found(NamedTuple):
    """`is_too_new` marks LTO-IR that no recorded link takes, and that the installed nvJitLink cannot read.

    `of_older_major` is the same build, for a link that turns out not to work with this one.
    `is_outdated` marks a result that a compiler should build again, as `entry.is_outdated` explains.
    """

    result: Result
    needs: Release
    is_too_new: bool
    is_outdated: bool
    of_older_major: Result | None = None


class Search:
    def __init__(self, file: IO[bytes], index: Index) -> None:
        self._file = file
        self._index = index
        self._digests: dict[str, bytes] = {}

    def find(self, question: Question) -> Found | None:
        """Return the best build. An outdated build is returned only if no other build answers the question."""
        outdated = None
        for candidates in self._candidates(question):
            verdicts = [self._judge(recorded, question) for recorded in candidates]
            usable = [verdict for verdict in verdicts if isinstance(verdict, Found)]
            if current := [found for found in usable if not found.is_outdated]:
                return _best_with_alternative(current, question.asked.target)
            if usable and outdated is None:
                outdated = _best_with_alternative(usable, question.asked.target)
        return outdated

    def has(self, question: Question) -> bool:
        """Whether it was recorded, whatever has become of its headers and whichever driver it needs."""
        return any(self._candidates(question))

    def why_refused(self, question: Question) -> str | None:
        """Why this machine does not get a build that was recorded."""
        candidates = itertools.chain.from_iterable(self._candidates(question))
        verdicts = (self._judge(recorded, question) for recorded in candidates)
        return next((verdict for verdict in verdicts if isinstance(verdict, str)), None)

    def why_not(self, question: Question) -> str:
        if refusal := self.why_refused(question):
            return refusal
        if (found := self.find(question)) and found.is_outdated:
            return _OUTDATED
        wanted = misses.note_of(question.asked, [])
        family = itertools.islice(self._index.with_family(bytes.fromhex(wanted.family)), _MOST_READ)
        return misses.difference(wanted, (recorded.note for recorded in self._read(family)))

    def _read(self, rows: Iterable[Row]) -> Iterator[Recorded]:
        return (read_recorded(self._file, row) for row in rows)

    def _with_key(self, key: bytes) -> list[Recorded]:
        return list(self._read(self._index.with_key(key)))

    def _candidates(self, question: Question) -> Iterator[list[Recorded]]:
        """The builds under each key that can answer, with the most fitting key first."""
        asked = question.asked
        own = asked.digest()
        own_builds = self._with_key(own)
        exact = [_with_lowered(one, one.result.lowered[: len(asked.expressions)]) for one in own_builds]
        # Markers lead to the newest recording of each instance, which may have more of them than were asked for.
        marked = sorted(self._keys_with_instances(asked), key=lambda start: not own.startswith(start))
        # A recorded link is found by the bytes of its inputs, so a build with more instances would not lead to it.
        if marked and any(map(self._is_linked_later, exact)):
            yield exact
        for key in marked:
            builds = own_builds if own.startswith(key) else self._with_key(key)
            answers = ((recorded, recorded.lowered_for(asked.expressions)) for recorded in builds)
            yield [_with_lowered(recorded, lowered) for recorded, lowered in answers if lowered]
        yield exact
        if question.as_in_format_1 is not None:
            yield self._with_key(question.as_in_format_1.digest())
        # A new recording takes nothing that 0.2.0 built for another request.
        if question.as_in_0_2 is not None and not bundles.active_spools():
            yield [old for old in self._with_key(question.as_in_0_2.digest()) if old.version < entry.TRUSTED_SINCE]

    def _keys_with_instances(self, asked: Asked) -> list[bytes]:
        """How the keys start of the newest builds that have one of the name expressions, the rarest first."""
        if not asked.expressions:
            return []
        instances = keys_of_instances(asked, asked.expressions)
        markers = [list(itertools.islice(self._index.with_key(key), _MOST_READ)) for key in instances]
        if not all(markers):
            return []
        keys = dict.fromkeys(marker.variant for of_one in sorted(markers, key=len) for marker in of_one)
        return list(keys)[:_MOST_READ]

    def _judge(self, recorded: Recorded, question: Question) -> Found | str:
        """The build as this machine gets it, or why it does not."""
        job = question.job
        result = recorded.result
        if job is not None and job.sources[0].kind == "c++":
            roots = Roots(job)
            manifest, changed = roots.check(recorded.value.manifest, self._digests)
            changed = changed or first_change(job, Manifest.unpack(recorded.value.among_toolkit))
            if changed:
                return f"the header '{changed}' has changed, or has come or gone"
            result = result._replace(log=roots.expand_log(result.log), manifest=manifest)
        if bundles.active_spools() and not recorded.is_trusted(job, result.manifest):
            return _OUTDATED
        needs = recorded.needs()
        installed = driver.version()
        if installed and not self._can_run(recorded, needs, installed):
            return f"its code is from CUDA {dotted(needs)}, which this driver, for CUDA {dotted(installed)}, cannot run"
        is_outdated = job is not None and entry.is_outdated(recorded.version, job, result, result.manifest)
        return Found(result, needs, self._is_too_new(recorded, needs), is_outdated)

    def _can_run(self, recorded: Recorded, needs: Release, installed: Release) -> bool:
        """Machine code runs on any driver of its major or newer. PTX needs a driver that knows its very release."""
        if needs[0] > installed[0]:
            return False
        return recorded.note.target != "ptx" or needs <= installed or self._is_linked_later(recorded)

    def _is_too_new(self, recorded: Recorded, needs: Release) -> bool:
        # 0.2.0 did not mark the LTO-IR that its links took.
        if recorded.note.target != "ltoir" or recorded.version < entry.TRUSTED_SINCE or self._is_linked_later(recorded):
            return False
        linker = probe.quiet_nvjitlink_version()
        return linker is not None and linker < needs

    def _is_linked_later(self, recorded: Recorded) -> bool:
        return any(self._index.with_key(key_of_input(recorded.result.code)))


def _with_lowered(recorded: Recorded, lowered: tuple[bytes, ...]) -> Recorded:
    return recorded._replace(result=recorded.result._replace(lowered=lowered))


def _best_with_alternative(usable: list[Found], target: str) -> Found:
    """Return the best build, with the same build of an older CUDA major attached if there is one."""
    best = _best(usable, target)
    of_older_majors = (found.result for found in usable if found.needs[0] < best.needs[0])
    return best._replace(of_older_major=next(of_older_majors, None))


def _best(usable: list[Found], target: str) -> Found:
    """The first of those that need nothing more and are of the machine's own CUDA major, or else of the newest."""
    installed = driver.version()
    if len({found.needs for found in usable}) == 1:
        return usable[0]
    own_major = installed[0] if installed else libraries.preferred()

    def merits(found: Found) -> tuple[bool, bool, int]:
        needs_a_linker = target == "ptx" and installed is not None and found.needs > installed
        return not (found.is_too_new or needs_a_linker), found.needs[0] == own_major, found.needs[0]

    return max(usable, key=merits)
