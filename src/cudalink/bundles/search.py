"""Searching one open bundle for the best build, and explaining why it has none.

A search has three steps:

1. `Search._candidates` looks the question's key up in the index. The key covers the sources, the flags and the
   target, so any difference in those finds nothing. One key can have several builds, which differ in their CUDA
   major or in the user's headers.
2. `Search._check_on_this_machine` refuses a candidate if a header of the user's has changed, or if the installed
   driver cannot run its code.
3. `_best` chooses among the candidates that are left, by their CUDA major.

After a miss, `Search.why_not` gives the reason for a refusal in step 2. If step 1 found nothing, it compares the
question with the recorded builds of the same sources, and names what differs.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from cudalink import bundles
from cudalink.arch import Arch, Release, dotted, every_arch
from cudalink.backends.base import Job, Result
from cudalink.bundles import file as bundle_file
from cudalink.bundles.file import (
    BundleIndex,
    RecordedBuild,
    Row,
    builds_with_key,
    key_of_input,
    keys_of_instances,
    read_recorded,
)
from cudalink.cache import entry, misses
from cudalink.cache.key import Asked, Roots
from cudalink.cpp.manifest import UNREADABLE, Manifest, content_of
from cudalink.errors import ToolchainError
from cudalink.files import read_or_empty
from cudalink.formats.names import without_spacing
from cudalink.toolchain import driver, libraries, probe, toolkit

# A source may have been built with thousands of options or instances. A search reads no more of those than this.
_MAX_BUILDS_READ = 32
_OUTDATED = "an earlier version of cudalink recorded it, and may have got it wrong"


class Question(NamedTuple):
    """What to search a bundle for.

    Attributes:
        asked: What the build is asked for, with no toolchain and no absolute path. Its digest is the key.
        job: The job, which says where the user's headers are on this machine.
        as_in_format_1: The same request as bundles of format 1 keyed it, if that differs. Those keys also said how
            the include folders were nested.
        as_in_0_2: The same request as cudalink 0.2.0 keyed it, if that differs. It used other flags for some requests.
    """

    asked: Asked
    job: Job
    as_in_format_1: Asked | None = None
    as_in_0_2: Asked | None = None


class Found(NamedTuple):
    """A recorded build that this machine can use.

    Attributes:
        result: The code, with the paths of this machine in its log and its manifest.
        needs: The oldest CUDA release that is sure to read the code.
        is_too_new: Whether this is LTO-IR that the installed nvJitLink cannot read, and that no recorded link takes.
            An installed compiler would give a more useful result.
        is_outdated: Whether an earlier release of cudalink may have got the result wrong. It should be built again if
            there is a compiler.
        of_older_major: The same build from an older CUDA major, if the bundle has it. A link that fails with `result`
            is tried again with this build.
    """

    result: Result
    needs: Release
    is_too_new: bool
    is_outdated: bool
    of_older_major: Result | None = None


class Search:
    """The searches of one bundle, whose file is open. `Bundle._ask` makes a Search, and handles a damaged file."""

    def __init__(self, file: IO[bytes], index: BundleIndex) -> None:
        self._file = file
        self._index = index
        # The digest of each header that has been read, so that several candidates do not hash it again.
        self._digests: dict[str, bytes] = {}

    def find(self, question: Question) -> Found | None:
        """Return the best build for the question, or None. An outdated build is returned only if no other answers."""
        outdated = None
        for candidates in self._candidates(question):
            verdicts = [self._check_on_this_machine(recorded, question) for recorded in candidates]
            usable = [verdict for verdict in verdicts if isinstance(verdict, Found)]
            if current := [found for found in usable if not found.is_outdated]:
                return _best_with_alternative(current, question.asked.target)
            if usable and outdated is None:
                outdated = _best_with_alternative(usable, question.asked.target)
        return outdated

    def find_winner(self, key: bytes) -> bytes | None:
        """Return the value of the winner with this key, or None."""
        return next((bundle_file.read_value(self._file, row) for row in self._index.with_key(key)), None)

    def has(self, question: Question) -> bool:
        """Return whether the build was recorded, even if its headers have changed or the driver cannot run it."""
        return any(self._candidates(question))

    def why_refused(self, question: Question) -> str | None:
        """Return why this machine cannot use a build that was recorded for the question, or else None."""
        candidates = itertools.chain.from_iterable(self._candidates(question))
        verdicts = (self._check_on_this_machine(recorded, question) for recorded in candidates)
        return next((verdict for verdict in verdicts if isinstance(verdict, str)), None)

    def why_not(self, question: Question) -> str:
        """Return why the question was a miss, as a clause such as "the option --ftz=true is new"."""
        if refusal := self.why_refused(question):
            return refusal
        if (found := self.find(question)) and found.is_outdated:
            return _OUTDATED
        wanted = misses.note_of(question.asked, [])
        family = itertools.islice(self._index.with_family(bytes.fromhex(wanted.family)), _MAX_BUILDS_READ)
        return misses.describe_difference(wanted, (read_recorded(self._file, row).note for row in family))

    def archs_to_try(self, question: Question) -> Sequence[Arch]:
        """Return the architectures for which the bundle may have a build of the question's sources.

        They are read from the flags of those builds. If there are too many builds to read, every architecture is
        returned.
        """
        family = self._index.with_family(bytes.fromhex(misses.family_of(question.asked.sources)))
        rows = list(itertools.islice(family, _MAX_BUILDS_READ + 1))
        if len(rows) > _MAX_BUILDS_READ:
            return every_arch()
        flags = " ".join(fact for row in rows for fact in read_recorded(self._file, row).note.facts)
        numbers = set(map(int, re.findall(r"(?:sm|compute)_(\d+)", flags)))
        return [arch for arch in every_arch() if arch.number in numbers]

    def _candidates(self, question: Question) -> Iterator[list[RecordedBuild]]:
        """Yield the builds that were recorded for the question, in one group for each key, with the best key first.

        A question with no name expressions has just its own key, and the keys of earlier releases. For a question with
        name expressions, the newest recording of each expression comes first, even if it has more expressions than were
        asked for. Kernels that ask for one instance each then get the same code, and so share its variables.
        """
        asked = question.asked
        own_key = asked.digest()
        own_builds = builds_with_key(self._file, self._index, own_key)
        # A build may have more lowered names than were asked for: the signatures that a Kernel needs.
        exact = [_with_lowered_names(build, build.result.lowered[: len(asked.expressions)]) for build in own_builds]
        key_prefixes = sorted(
            self._key_prefixes_with_instances(asked), key=lambda prefix: not own_key.startswith(prefix)
        )
        # A recorded link is found by the bytes of its inputs, so a build with more instances would not lead to it.
        if key_prefixes and any(map(self._is_input_of_recorded_link, exact)):
            yield exact
        for prefix in key_prefixes:
            builds = own_builds if own_key.startswith(prefix) else builds_with_key(self._file, self._index, prefix)
            answers = ((recorded, recorded.lowered_for(asked.expressions)) for recorded in builds)
            yield [_with_lowered_names(recorded, lowered) for recorded, lowered in answers if lowered]
        yield exact
        yield from bundle_file.builds_under_older_keys(
            self._file, self._index, question.as_in_format_1, question.as_in_0_2
        )

    def _key_prefixes_with_instances(self, asked: Asked) -> list[bytes]:
        """Return the first bytes of the keys of the newest builds that have one of the name expressions.

        The list is empty if any expression was never recorded. The builds of the expression with the fewest markers
        come first.
        """
        if not asked.expressions:
            return []
        # Older bundles have the expressions as they were written. One call makes both keys, and hashes the source once.
        count = len(asked.expressions)
        keys = keys_of_instances(asked, [*map(without_spacing, asked.expressions), *asked.expressions])
        markers = [
            self._rows_with_key(key) or self._rows_with_key(older_key)
            for key, older_key in zip(keys[:count], keys[count:], strict=True)
        ]
        if not all(markers):
            return []
        prefixes = dict.fromkeys(marker.variant for of_instance in sorted(markers, key=len) for marker in of_instance)
        return list(prefixes)[:_MAX_BUILDS_READ]

    def _rows_with_key(self, key: bytes) -> list[Row]:
        return list(itertools.islice(self._index.with_key(key), _MAX_BUILDS_READ))

    def _check_on_this_machine(self, recorded: RecordedBuild, question: Question) -> Found | str:
        """Return the build as this machine would get it, or else a clause that says why this machine cannot use it."""
        job = question.job
        result = recorded.result
        if job.sources[0].kind == "c++":
            roots = Roots(job)
            manifest, changed = roots.check(recorded.value.manifest, self._digests)
            changed = changed or _changed_header_among_toolkit(job, Manifest.unpack(recorded.value.among_toolkit))
            if changed:
                return f"the header '{changed}' has changed, or was added or removed"
            result = roots.expand_result(result)._replace(manifest=manifest)
        if bundles.active_spools() and not bundle_file.can_be_recorded_again(recorded, job, result.manifest):
            return _OUTDATED
        needs = recorded.needs()
        installed = driver.version()
        if installed and not self._driver_can_run(recorded, needs, installed):
            return f"its code is from CUDA {dotted(needs)}, which this driver, for CUDA {dotted(installed)}, cannot run"
        is_outdated = entry.is_outdated(recorded.version, job, result, result.manifest)
        return Found(result, needs, self._is_too_new(recorded, needs), is_outdated)

    def _driver_can_run(self, recorded: RecordedBuild, needs: Release, installed: Release) -> bool:
        """Return whether a driver for the CUDA release `installed` can run the build.

        Machine code runs on any driver of its CUDA major or a newer major. PTX needs a driver at least as new as its
        exact release, unless the PTX only goes into a recorded link, and so never reaches the driver.
        """
        if needs[0] > installed[0]:
            return False
        return recorded.note.target != "ptx" or needs <= installed or self._is_input_of_recorded_link(recorded)

    def _is_too_new(self, recorded: RecordedBuild, needs: Release) -> bool:
        """Return whether the build is LTO-IR that would have to be linked here, by too old an nvJitLink."""
        if recorded.note.target != "ltoir":
            return False
        if bundle_file.predates_ltoir_markers(recorded) or self._is_input_of_recorded_link(recorded):
            return False
        linker = probe.quiet_nvjitlink_version()
        return linker is not None and linker < needs

    def _is_input_of_recorded_link(self, recorded: RecordedBuild) -> bool:
        return any(self._index.with_key(key_of_input(recorded.result.code)))


def _with_lowered_names(recorded: RecordedBuild, lowered: tuple[bytes, ...]) -> RecordedBuild:
    return recorded._replace(result=recorded.result._replace(lowered=lowered))


def _best_with_alternative(usable: list[Found], target: str) -> Found:
    """Return the best build, with the same build of an older CUDA major attached if there is one."""
    best = _best(usable, target)
    of_older_majors = (found.result for found in usable if found.needs[0] < best.needs[0])
    return best._replace(of_older_major=next(of_older_majors, None))


def _best(usable: list[Found], target: str) -> Found:
    """Return the best of several usable builds, which differ in the CUDA release that they need.

    The best build is one that this machine can use as it is. Next, it is of the machine's own CUDA major, which is the
    driver's, or with no driver the toolchain's. Next, it is of the newest major. The first build wins a tie.
    """
    installed = driver.version()
    if len({found.needs for found in usable}) == 1:
        return usable[0]
    own_major = installed[0] if installed else libraries.preferred_major()

    def rank(found: Found) -> tuple[bool, bool, int]:
        needs_a_linker = target == "ptx" and installed is not None and found.needs > installed
        return not (found.is_too_new or needs_a_linker), found.needs[0] == own_major, found.needs[0]

    return max(usable, key=rank)


# The user's own headers in the toolkit's include folders.
#
# A bundle answers with any toolkit, so it does not check NVIDIA's headers. But in a conda prefix, for example, the
# user's headers are installed in the same folder as NVIDIA's, and a change to those has to be a miss.

_NVIDIAS_FOLDERS = ("cccl", "cooperative_groups", "crt", "cub", "cuda", "nv", "thrust")
# Each of the toolkit's headers for device code outside those folders starts with this.
_NVIDIAS_NOTICE = b"NOTICE TO LICENSEE"


def users_headers_among_toolkit(job: Job, manifest: Manifest) -> Manifest:
    """Return the part of a manifest that lists the user's headers in the toolkit's folders, with portable paths."""
    roots = Roots(job)
    files = {
        roots.shorten_path(path): state
        for path, state in manifest.files.items()
        if _is_users_header_among_toolkit(path, job)
    }
    return Manifest(dict(sorted(files.items())), {})


def _is_users_header_among_toolkit(path: str, job: Job) -> bool:
    """Return whether a header lies in one of the toolkit's folders, but is not NVIDIA's."""
    names = [path.removeprefix(folder + os.sep) for folder in job.toolkit_dirs if path.startswith(folder + os.sep)]
    if not names or any(name.replace(os.sep, "/").partition("/")[0] in _NVIDIAS_FOLDERS for name in names):
        return False
    return _NVIDIAS_NOTICE not in read_or_empty(path)


def _changed_header_among_toolkit(job: Job, stored: Manifest) -> str | None:
    """Return the path of the first header in `stored` that has changed on this machine, or None.

    A missing header counts as unchanged, because a machine with no toolkit has no such folder.
    """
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
    """Return the toolkit's include folders, or the places where they could be if no compiler is installed."""
    with contextlib.suppress(ToolchainError, ImportError):
        return job.toolkit_dirs or toolkit.toolkit_dirs()
    return toolkit.possible_dirs()
