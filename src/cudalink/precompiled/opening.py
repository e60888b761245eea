"""The leading directives of a source, and the part of them that is worth a PCH."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.backends.nvrtc import api

# A line that ends in a backslash, or in the middle of a comment, goes on.
_LINE = rb"""(?sx) (?: \s | /\*.*?\*/ | //(?:[^\n\\]|\\.)*+ )*+
    \#[ \t]*+ (?P<directive>\w++) (?P<rest> (?: "[^"\n]*+" | //(?:[^\n\\]|\\.)*+ | /\*.*?\*/ | \\. | [^\n] )*+ ) \n"""
_KNOWN = (b"include", b"define", b"undef", b"pragma", b"if", b"ifdef", b"ifndef", b"elif", b"else", b"endif")
_NAME = rb'[ \t]*+[<"]([^<>"\n]++)[>"]'
_RENAMED = rb'#line 1( ".*")\n'
# With this many files, or this many bytes of the user's own, parsing takes a second or more.
_HEAVY_FILES = 150
_HEAVY_BYTES = 1 << 20
_WORTH_INCLUDING = 0.2
# The C headers are quick, and do not include their twins in libcu++.
_C_HEADER = r"c(?:math|stdlib|string|time)"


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
    """Each place among the leading directives that follows an include, and is outside every ``#if``."""
    file = b""
    if renamed := re.match(_RENAMED, source):
        file = renamed[1]
        source = source[renamed.end() :]
    ends: dict[int, tuple[str, ...]] = {}
    names: list[str] = []
    depth = 0
    for line in _leading_directives(source):
        depth += line["directive"].startswith(b"if") - (line["directive"] == b"endif")
        if line["directive"] == b"include" and (name := re.match(_NAME, line["rest"])):
            names.append(os.fsdecode(name[1]))
        if names and depth == 0:
            ends[line.end()] = tuple(names)
            names = []
    # Each cut copies the source, so their number is limited.
    return [Cut(source[:end], source[end:], ends[end], file) for end in list(ends)[:64]]


def _leading_directives(source: bytes) -> Iterator[re.Match[bytes]]:
    pattern = re.compile(_LINE)
    at = 0
    while (line := pattern.match(source, at)) and line["directive"] in _KNOWN and b"hdrstop" not in line["rest"]:
        yield line
        at = line.end()


class Estimate:
    """The headers that a source seems to include. No ``#if`` is heeded, so this is a guess, and only decides speed."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._dirs = api.search_dirs(job)
        self._in_memory = {source.name: source.data for source in job.sources[1:]}
        self._found: dict[tuple[str, str], str | None] = {}
        self._users_bytes = 0
        self._read_by: dict[int, int] = {}
        self._texts: dict[str, bytes] = {}

    def is_heavy(self, cuts: list[Cut]) -> bool:
        """This stops reading as soon as it knows."""
        sample = Estimate(self._job)
        firsts = [*sample._pre_included(), *(sample._find_first(name) for cut in cuts for name in cut.names)]
        return any(sample._weight() >= 1 for _ in sample._walk(firsts))

    def best_cut(self, cuts: list[Cut]) -> Cut:
        """The user's own small headers are left out of the PCH where they can be, because those get edited."""
        list(self._walk(self._pre_included()))
        best = cuts[0]
        for cut in cuts:
            before = self._weight()
            paths = [self._find_first(name) for name in cut.names]
            list(self._walk(paths))
            self._read_by[len(cut.prefix)] = len(self._texts)
            is_stable = all(path is None or api.is_toolkit_header(path, self._job) for path in paths)
            if is_stable or self._weight() - before > _WORTH_INCLUDING:
                best = cut
        return best

    def texts_before(self, cut: Cut) -> list[bytes]:
        """The headers that `best_cut` had read when it came to this cut."""
        return list(self._texts.values())[: self._read_by[len(cut.prefix)]]

    def _pre_included(self) -> list[str | None]:
        return [self._find(name, "") for name in self._job.settings.texts("pre_include")]

    def _weight(self) -> float:
        return max(len(self._texts) / _HEAVY_FILES, self._users_bytes / _HEAVY_BYTES)

    def _find_first(self, name: str) -> str | None:
        """A standard header is taken for its twin, which a fallback will bring in."""
        path = self._find(name, os.path.dirname(self._job.sources[0].name))
        if path is None and not re.fullmatch(_C_HEADER, name):
            return self._find(f"cuda/std/{name}", "")
        return path

    def _find(self, name: str, beside: str) -> str | None:
        if name in self._in_memory:
            return name
        if (name, beside) not in self._found:
            paths = (os.path.join(folder, name) for folder in (beside, *self._dirs))
            self._found[name, beside] = next(map(os.path.normpath, filter(os.path.isfile, paths)), None)
        return self._found[name, beside]

    def _walk(self, firsts: list[str | None]) -> Iterator[str]:
        """Read these files and all that they include, and yield each that is new."""
        pending = list(firsts)
        while pending:
            path = pending.pop()
            if path is None or path in self._texts:
                continue
            text = self._texts[path] = self._read(path)
            if not api.is_toolkit_header(path, self._job):
                self._users_bytes += len(text)
            yield path
            for bracket, name in re.findall(rb'include[ \t]*+([<"])([^<>"\n\0]++)', text):
                pending.append(self._find(os.fsdecode(name), os.path.dirname(path) if bracket == b'"' else ""))

    def _read(self, path: str) -> bytes:
        if path in self._in_memory:
            return self._in_memory[path]
        try:
            with open(path, "rb") as file:
                return file.read()
        except OSError:
            return b""
