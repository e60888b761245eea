"""The cache key of a plan. Stored caches and bundles depend on every byte that is hashed here.

A key has two halves: what was asked, and the toolchain that answers. A cache needs both to match, and a bundle only the
first.
"""

import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.cpp import lexer
from cudalink.cpp.manifest import Manifest
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.nvcc import STANDARD_FOLDER
from cudalink.options.table import Effect
from cudalink.plans import Plan
from cudalink.toolchain import libraries, toolkit, wheels
from cudalink.toolchain.process import working_directory

# Absolute paths as a role and a rest, so that an entry holds wherever the packages and the application sit.
#
# A *root* is a folder that plays a role in a compile, such as the second of `include_path`. A stored path under one is
# NUL, the role, NUL and the rest. At a lookup, each role stands for the folder that has it then.

_PATH_FIELDS = ("include_path", "pre_include", "use_bundled_headers")
_SEPARATORS = os.sep + (os.altsep or "")
_USERS_ROLES = ("\0include_path", "\0pre_include", "\0source")
_ROLE = "\0([^\0]*)\0"


def users_roots(job: Job) -> dict[str, str]:
    settings = job.settings
    folders = {f"include_path {n}": path.rstrip() for n, path in enumerate(settings.texts("include_path"))}
    folders |= {f"pre_include {n}": os.path.dirname(path) for n, path in enumerate(settings.texts("pre_include"))}
    if job.sources[0].kind == "c++":
        folders["source"] = os.path.dirname(job.sources[0].name)
    return {role: folder.rstrip(_SEPARATORS) for role, folder in folders.items() if os.path.isabs(folder)}


def flags_of(job: Job, *, movable: bool = False) -> list[str]:
    """The job's flags, with each path as its role. With `movable`, they do not say which folder is below another."""
    settings = job.settings
    if not job.toolkit_dirs and settings.values.keys().isdisjoint(_PATH_FIELDS):
        return job.arguments
    flags = [flag.text for flag in job.flags if flag.field not in (*_PATH_FIELDS, "extra_flags")]
    flags += [word for flag in settings.extra if flag.field not in _PATH_FIELDS for word in flag.words]
    for path in settings.texts("include_path"):
        flags.append(f"include_path={'...' if os.path.isabs(path) else path}")
    for path in settings.texts("pre_include"):
        flags.append(f"pre_include={'.../' + os.path.basename(path) if os.path.isabs(path) else path}")
    if settings.get("use_bundled_headers"):
        flags.append("use_bundled_headers=True")
    return flags + _nesting(users_roots(job), movable)


def _nesting(roots: dict[str, str], movable: bool) -> list[str]:
    """A file under two roots is stored under one of them, which is right only while they lie the same way.

    Installed packages move by themselves, and are left out, as is every inner folder with `movable`.
    `Roots.shorten` sees to text that reaches into one.
    """
    relations = []
    for inner, folder in roots.items():
        for outer, parent in roots.items():
            rest = _rest_of(folder, parent)
            if inner == outer or rest is None:
                continue
            if not (rest and (movable or "-packages" in rest)):
                relations.append(f"{inner}={outer}{rest}")
    return relations


def _rest_of(path: str, folder: str) -> str | None:
    if path.startswith(folder) and path[len(folder) : len(folder) + 1] in _SEPARATORS:
        return path[len(folder) :]
    return None


def _toolchain_roots(job: Job) -> dict[str, str]:
    roots = {f"toolkit {n}": folder for n, folder in enumerate(job.toolkit_dirs)}
    if bundled := job.settings.get("use_bundled_headers"):
        roots["bundled headers"] = bundled
    return roots | {"standard headers": STANDARD_FOLDER}


def _fallback_roots(job: Job) -> dict[str, str]:
    """The folders that a fallback may have added. Finding them takes a little while."""
    major = libraries.major_of(libraries.require("nvrtc"))
    roots = {f"wheel {name}": folder for name, folder in wheels.folders(major).items()}
    if not job.reads_headers:
        roots |= {f"toolkit {n}": folder for n, folder in enumerate(toolkit.toolkit_dirs())}
    return roots


class Checked(NamedTuple):
    """A stored manifest with its paths on this machine, and one of those that has `changed`, if any has."""

    manifest: Manifest
    changed: str | None


class _Passed(NamedTuple):
    """A manifest that has held once, and the part of it that lies outside the job's fixed folders."""

    whole: Manifest
    changeable: Manifest


_passed: dict[object, _Passed] = {}


class Roots:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._known = users_roots(job) | _toolchain_roots(job)
        self._is_complete = job.sources[0].kind != "c++"

    def _complete(self) -> dict[str, str]:
        if not self._is_complete:
            self._known |= _fallback_roots(self._job)
            self._is_complete = True
        return self._known

    def _deepest_first(self, *, with_fallbacks: bool) -> list[tuple[str, str]]:
        roots = self._complete() if with_fallbacks else self._known
        return sorted(roots.items(), key=lambda root: -len(root[1]))

    def shorten(self, manifest: Manifest, *, users_only: bool = False) -> Manifest:
        """With `users_only`, the toolchain's own headers are left out.

        A path goes under its deepest root. It is also kept by each other way that the text may have taken to it: in
        full, or from an outer root.
        """
        roots = self._deepest_first(with_fallbacks=self._has_strays(manifest))
        texts = self._users_texts(manifest, roots)
        spelled_out = [folder for _, folder in roots if self._is_spelled_out(folder, texts)]
        ways_in = [
            (inner, (role, outer))
            for _, inner in roots
            for role, outer in roots
            if (rest := _rest_of(inner, outer))
            and all(self._names_folder(step, texts) for step in rest[1:].replace(os.sep, "/").split("/"))
        ]

        def shortened(states: dict[str, bytes]) -> dict[str, bytes]:
            result = {}
            for path, state in states.items():
                short = _shorten(path, roots)
                if users_only and self._is_toolchains(path, short):
                    continue
                result[short] = state
                if any(_rest_of(path, folder) is not None for folder in spelled_out):
                    result[path] = state
                for inner, outer_root in ways_in:
                    if _rest_of(path, inner) is not None:
                        result[_shorten(path, [outer_root])] = state
            return result

        return Manifest(shortened(manifest.files), shortened(manifest.searched))

    def shorten_path(self, path: str) -> str:
        return _shorten(path, self._deepest_first(with_fallbacks=False))

    def places_of(self, short: str, toolkit_dirs: Sequence[str]) -> list[str]:
        """Where a stored path may lie, on a machine whose toolkit may be split into other folders."""
        if short.startswith("\0toolkit"):
            return [folder + short.split("\0")[2] for folder in toolkit_dirs]
        return [self._expand(short)]

    def _has_strays(self, manifest: Manifest) -> bool:
        """Whether a fallback may have brought in folders. The source's own folder can have the packages in it."""
        folders = tuple(folder for role, folder in self._known.items() if role != "source")
        return any(
            os.path.isabs(path) and not path.startswith(folders) for path in (*manifest.files, *manifest.searched)
        )

    def _is_toolchains(self, path: str, short: str) -> bool:
        if short.startswith("\0") and not short.startswith(_USERS_ROLES):
            return True
        return any(_rest_of(path, folder) is not None for folder in self._job.toolkit_dirs)

    def _users_texts(self, manifest: Manifest, roots: list[tuple[str, str]]) -> list[bytes]:
        texts = [source.data for source in self._job.sources]
        for path in manifest.files:
            if not self._is_toolchains(path, _shorten(path, roots)):
                with open(path, "rb") as file:
                    texts.append(file.read())
        return texts

    def _is_spelled_out(self, folder: str, texts: Iterable[bytes]) -> bool:
        """An include that names the folder in full does not move with it."""
        if folder and folder in " ".join(self._job.settings.texts("define_macro")):
            return True
        starts = [bracket + os.fsencode(folder) for bracket in (b'"', b"<")]
        return any(start in text for text in texts for start in starts)

    def _names_folder(self, name: str, texts: Sequence[bytes]) -> bool:
        """An include has to name each folder on its way, though another include may have taken it part of the way."""
        settings = self._job.settings
        relative = [path for path in settings.texts("pre_include") if not os.path.isabs(path)]
        if any(name in text for text in (*settings.texts("define_macro"), *relative)):
            return True
        return is_in_a_directive(os.fsencode(name), texts)

    def check(self, packed: bytes, digests: dict[str, bytes] | None = None) -> Checked:
        """Compare a stored manifest with the disk. The job's fixed folders are looked at until it has held once."""
        fixed = self._job.fixed_dirs
        name = (packed, fixed, *self._known.items()) if fixed else None
        if passed := _passed.get(name):
            return Checked(passed.whole, passed.changeable.first_change(digests))
        manifest = self.expand(Manifest.unpack(packed))
        changed = manifest.first_change(digests)
        if fixed and changed is None:
            _passed[name] = _Passed(manifest, manifest.outside(fixed))
        return Checked(manifest, changed)

    def expand(self, manifest: Manifest) -> Manifest:
        def expanded(states: dict[str, bytes]) -> dict[str, bytes]:
            result: dict[str, bytes] = {}
            for short, state in states.items():
                path = self._expand(short)
                # Where two stored paths turn out to be one, and disagree, no state of the disk can match.
                result[path] = state if result.get(path, state) == state else b"!"
            return result

        return Manifest(expanded(manifest.files), expanded(manifest.searched))

    def _expand(self, short: str) -> str:
        if not short.startswith("\0"):
            return short
        _, role, rest = short.split("\0")
        folder = self._known.get(role)
        if folder is None:
            folder = self._complete().get(role, f"\0<{role}>")
        return folder + rest or os.sep

    def shorten_log(self, log: str) -> str:
        for role, folder in self._deepest_first(with_fallbacks=False):
            if folder:
                log = re.sub(rf"(?<![\w./\0-]){re.escape(folder)}(?=[/\\])", f"\0{role}\0", log)
        return log

    def expand_log(self, log: str) -> str:
        return re.sub(_ROLE, lambda role: self._known.get(role[1], f"<{role[1]}>"), log)


def _shorten(path: str, roots: list[tuple[str, str]]) -> str:
    if os.path.isabs(path):
        for role, folder in roots:
            if (rest := _rest_of(path, folder)) is not None:
                return f"\0{role}\0{rest.replace(os.sep, '/')}"
    return path


def is_in_a_directive(ending: bytes, texts: Iterable[bytes]) -> bool:
    """Whether a directive has a name with this ending, which may be a folder's. "dep" is not the end of "dep.h"."""
    pattern = re.compile(re.escape(ending) + rb"(?![\w.])")
    suspects = (text for text in texts if ending in lexer.spliced(text))
    return any(pattern.search(directive.operand) for text in suspects for directive in lexer.directives(text))


# The cache key of a plan. Stored caches and bundles depend on every byte that is hashed here.


class Asked(NamedTuple):
    """What a build is asked for. It has no absolute path, and says nothing of the toolchain."""

    kind: str
    target: str
    flags: list[str]
    sources: Sequence[Source]
    expressions: Sequence[bytes] = ()

    def digest(self, toolchain: Sequence[str] = ()) -> bytes:
        words = ["cudalink build 2", self.kind, self.target, str(len(self.flags)), *self.flags]
        words += [str(len(toolchain)), *toolchain]
        contents = list(self.expressions)
        for source in self.sources:
            words += [source.kind, portable_name(source)]
            contents.append(source.data)
        return digest_of("\0".join(words), contents)


def portable_name(source: Source) -> str:
    """A header in memory keeps its whole name, because that is what a directive has to say."""
    if source.kind != "header" and os.path.isabs(source.name):
        return f".../{os.path.basename(source.name)}"
    return source.name


def asked_of(job: Job, *, movable: bool = False) -> Asked:
    """Bundles are `movable`: an installed package has its folders side by side, wherever they were as it was built."""
    flags = [*flags_of(job, movable=movable), *job.settings.flagless_values()]
    return Asked(job.backend.kind, job.target, flags, job.sources, job.name_expressions)


class Circumstances(NamedTuple):
    """What a key takes from the process, and what could change during a build. Most keys have no `directory`."""

    builds: tuple[str, ...]
    directory: str | None


def circumstances_of(job: Job) -> Circumstances:
    return Circumstances(job.backend.identity().builds, working_directory() if is_tied_to_paths(job) else None)


def toolchain_of(plan: Plan, builds: Sequence[str]) -> list[str]:
    return [*builds, *plan.key_notes, f"{len(plan.job.toolkit_dirs)} header folders"]


def is_tied_to_paths(job: Job) -> bool:
    """A debugger looks for the sources where the binary says that they are."""
    return bool(job.settings.having(Effect.RECORDS_DIRECTORY))


def key_of(plan: Plan, circumstances: Circumstances) -> bytes:
    if circumstances.directory is not None:
        return exact_key_of(plan)
    return asked_of(plan.job).digest(toolchain_of(plan, circumstances.builds))


def exact_key_of(plan: Plan) -> bytes:
    """A key with every path in it. Plans that share it give the same result."""
    return digest_of(" ".join(["cudalink exact 1", *plan.job.settings.flagless_values()]), [literal_key_of(plan)])


def literal_key_of(plan: Plan) -> bytes:
    """A digest of the flags and names as the library gets them. Exact keys and manual keys are made from it."""
    job = plan.job
    notes = plan.key_notes
    if job.backend.records_directory(job):
        notes += (working_directory(),)
    words = ["cudalink build 1", job.backend.kind, job.target]
    for group in (job.arguments, job.backend.identity().builds, notes):
        words.append(str(len(group)))
        words += group
    contents = list(job.name_expressions)
    for source in job.sources:
        words += [source.kind, source.name]
        contents.append(source.data)
    return digest_of("\0".join(words), contents)


def digest_of(header: str, contents: Sequence[bytes]) -> bytes:
    hasher = hashlib.sha256(encode(f"{len(header)} {header}"))
    for content in contents:
        hasher.update(len(content).to_bytes(8))
        hasher.update(content)
    return hasher.digest()
