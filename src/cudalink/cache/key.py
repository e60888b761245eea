"""Cache keys, and the way in which absolute paths are kept out of keys and manifests.

Users' caches and bundles depend on every byte that is hashed here. tests/cache/test_pinned_keys.py pins some keys.

A key has two halves: what was `Asked`, and the toolchain that answers. A cache needs both halves to match. A bundle
needs only the first, because it answers for any toolchain.

An entry has to stay valid when the packages and the application move, as they do between a build machine and a
container. So nothing that is stored has an absolute path, where that can be avoided. A folder that matters to a
compile is called a *root*, and is known by its *role*, such as "include_path 1" for the second folder of that option.
A path under a root is stored in a *short* form: NUL, the role, NUL, and the rest of the path. At a lookup, each role
stands for the folder that has the role then. `Roots` converts in both directions.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from cudalink.backends.base import Job, Result
from cudalink.cpp.manifest import Manifest, ManifestChecker
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.nvcc import STANDARD_FOLDER
from cudalink.options.table import Effect
from cudalink.plans import PLANS_REMEMBERED, Plan
from cudalink.toolchain import libraries, toolkit, wheels
from cudalink.toolchain.process import working_directory

_PATH_FIELDS = ("include_path", "pre_include", "use_bundled_headers")
_SEPARATORS = os.sep + (os.altsep or "")
# The prefixes of the stored paths that are in the user's folders, as opposed to the toolchain's.
_USERS_ROLES = ("\0include_path", "\0pre_include", "\0source")
_ROLE_PATTERN = "\0([^\0]*)\0"
# How many stored manifests stay unpacked in memory. The manifest of a CUB kernel takes about half a megabyte.
_MANIFESTS_REMEMBERED = 64


def key_of(plan: Plan, circumstances: Circumstances) -> bytes:
    """Return the key under which the cache keeps a plan's result."""
    if circumstances.directory is not None:
        return exact_key_of(plan)
    portable_key = _remembered_portable_key if plan.is_remembered else _portable_key
    return portable_key(plan.job, toolchain_of(plan, circumstances.builds))


def _portable_key(job: Job, toolchain: tuple[str, ...]) -> bytes:
    """Return the key that has no absolute path in it. It depends on nothing but the two arguments."""
    return asked_of(job).digest(toolchain)


# A Job hashes by identity, so only the job of a remembered plan is ever seen again. Remembering any other job would
# only keep its sources in memory.
_remembered_portable_key = functools.lru_cache(PLANS_REMEMBERED)(_portable_key)


class Circumstances(NamedTuple):
    """The parts of a key that come from the process, and so could change while a build runs.

    Attributes:
        builds: The exact builds of the libraries that do the job.
        directory: The working directory if the job `is_tied_to_paths`, and otherwise None.
    """

    builds: tuple[str, ...]
    directory: str | None


def circumstances_of(job: Job) -> Circumstances:
    """Return the circumstances in which a job would run now."""
    directory = working_directory() if is_tied_to_paths(job) else None
    return Circumstances(job.backend.identity().builds, directory)


def is_tied_to_paths(job: Job) -> bool:
    """Return whether a job makes debug or line information, so that its result is right only at the same paths.

    A debugger looks for the sources where the binary says that they are.
    """
    return bool(job.settings.having(Effect.RECORDS_DIRECTORY))


def toolchain_of(plan: Plan, builds: Sequence[str]) -> tuple[str, ...]:
    """Return the half of a key that describes the toolchain. `builds` are those of the libraries."""
    return (*builds, *plan.key_notes, f"{len(plan.job.toolkit_dirs)} header folders")


class Asked(NamedTuple):
    """The half of a key that says what a build is asked for. It has no absolute path and nothing about the toolchain.

    Attributes:
        kind: The backend, such as NVRTC.
        target: The kind of output, such as "cubin".
        flags: The flags without their absolute paths, and the values of the options that no flag shows.
        sources: The source with its headers in memory, or the inputs of a link.
        expressions: The name expressions.
    """

    kind: str
    target: str
    flags: list[str]
    sources: Sequence[Source]
    expressions: Sequence[bytes] = ()

    def digest(self, toolchain: Sequence[str] = ()) -> bytes:
        """Return the key of this request: a cache's key if `toolchain` is given, and otherwise a bundle's key."""
        kind, target, flags, sources, expressions = self
        words = ["cudalink build 2", kind, target, str(len(flags)), *flags, str(len(toolchain)), *toolchain]
        contents = list(expressions)
        for source in sources:
            words += [source.kind, portable_name(source)]
            contents.append(source.data)
        return digest_of("\0".join(words), contents)


def asked_of(job: Job, *, movable: bool = False) -> Asked:
    """Return what a job asks for.

    Bundles pass `movable`, which leaves out how the folders are nested. An installed package has its folders side by
    side, wherever they were when it was built.
    """
    flags = [*_portable_flags(job, movable=movable), *job.settings.flagless_values()]
    return Asked(job.backend.kind, job.target, flags, job.sources, job.name_expressions)


def portable_name(source: Source) -> str:
    """Return a source's name without its folder, if the name is an absolute path.

    A header in memory keeps its whole name, because that is what an include has to say.
    """
    name = source.name
    # Most names have no folder, and looking for a separator is much quicker than `isabs`.
    if ("/" in name or os.sep in name) and source.kind != "header" and os.path.isabs(name):
        return f".../{os.path.basename(name)}"
    return name


def _portable_flags(job: Job, *, movable: bool = False) -> list[str]:
    """Return a job's flags with "..." in place of each absolute folder, and then how those folders are nested."""
    settings = job.settings
    if not job.toolkit_dirs and settings.values.keys().isdisjoint(_PATH_FIELDS):
        return job.arguments
    flags = [flag.text for flag in job.flags if flag.field not in (*_PATH_FIELDS, "extra_flags")]
    flags += [word for flag in settings.extra if flag.field not in _PATH_FIELDS for word in flag.words]
    for path in settings.texts("include_path"):
        flags.append("include_path=..." if os.path.isabs(path) else f"include_path={path}")
    for path in settings.texts("pre_include"):
        if os.path.isabs(path):
            flags.append(f"pre_include=.../{os.path.basename(path)}")
        else:
            flags.append(f"pre_include={path}")
    if settings.get("use_bundled_headers"):
        flags.append("use_bundled_headers=True")
    return flags + _nesting(_users_roots(job), movable)


def _nesting(roots: dict[str, str], movable: bool) -> list[str]:
    """Return a word such as "include_path 1=include_path 0/sub" for each root that lies within another root.

    A file under two roots is stored under only one of them. That is right only while the roots are nested in the same
    way, so the nesting is part of the key. A folder of installed packages, such as site-packages, is left out, because
    it moves independently. With `movable`, every inner folder is left out, and only roots that are equal remain.
    `Roots.shorten` handles the includes that reach into such a folder from outside.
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


def exact_key_of(plan: Plan) -> bytes:
    """Return a key that covers every absolute path. Plans that share this key give identical results."""
    return digest_of(" ".join(["cudalink exact 1", *plan.job.settings.flagless_values()]), [literal_key_of(plan)])


def literal_key_of(plan: Plan) -> bytes:
    """Return a digest of the flags and names exactly as the library gets them.

    `exact_key_of` and `make_program_cache_key` build on this digest. In 0.1.0 it was the cache key itself.
    """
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
    """Return the SHA-256 of a text and some byte strings. Each gets its length first, so that none run together."""
    hasher = hashlib.sha256(encode(f"{len(header)} {header}"))
    for content in contents:
        hasher.update(len(content).to_bytes(8))
        hasher.update(content)
    return hasher.digest()


# Paths by their roles.


class Checked(NamedTuple):
    """The outcome of comparing a stored manifest with the disk.

    Attributes:
        manifest: The manifest, with the paths that it has on this machine.
        changed: A path that is no longer as recorded, or None if the manifest matches.
    """

    manifest: Manifest
    changed: str | None


class Roots:
    """The roots of one job. It shortens paths for storing, and expands stored paths to those of this machine."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._known = _users_roots(job) | _toolchain_roots(job)
        # Only a C++ compile has fallbacks. Any other job has no roots to add, so it starts as if they had been added.
        self._fallback_roots_added = job.sources[0].kind != "c++"

    def check(self, packed: bytes, digests: dict[str, bytes] | None = None) -> Checked:
        """Compare a stored manifest with the disk. `digests` is as in `Manifest.first_change`.

        The job's `fixed_dirs` are taken not to change while the process runs. So they are left out of the comparison
        once the manifest has matched.
        """
        _, roles = _unpack(packed)
        roots = tuple((role, self._folder_of(role)) for role in roles)
        return _place(packed, roots, self._job.fixed_dirs).check(digests)

    def shorten(self, manifest: Manifest, *, users_only: bool = False) -> Manifest:
        """Return a manifest with short paths. With `users_only`, the toolchain's own headers are left out.

        Each path is stored under the deepest root that it is in. But an include may have reached the file in a way that
        does not move with that root: by its absolute path, or from an outer root. If the user's text suggests so, the
        path is also stored in that form, so that both places are checked. Raises OSError if a header cannot be read.
        """
        roots = self._deepest_first(with_fallbacks=self._has_paths_outside_roots(manifest))
        texts = self._users_texts(manifest, roots)
        spelled_out = [folder for _, folder in roots if self._is_spelled_out(folder, texts)]
        ways_in = []
        for _, inner in roots:
            for role, outer in roots:
                if rest := _rest_of(inner, outer):
                    steps = rest[1:].replace(os.sep, "/").split("/")
                    if all(self._is_named_by_an_include(step, texts) for step in steps):
                        ways_in.append((inner, (role, outer)))

        def shortened(states: dict[str, bytes]) -> dict[str, bytes]:
            result = {}
            for path, state in states.items():
                short = _shorten(path, roots)
                if users_only and self._is_toolchain_header(path, short):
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
        """Return the short form of a path, or the path itself if it is under no root."""
        return _shorten(path, self._deepest_first(with_fallbacks=False))

    def places_of(self, short: str, toolkit_dirs: Sequence[str]) -> list[str]:
        """Return each path that a stored path may stand for. This toolkit may be split into other folders."""
        if short.startswith("\0toolkit"):
            return [folder + short.split("\0")[2] for folder in toolkit_dirs]
        return [_expand(short, self._folder_of)]

    def shorten_result(self, result: Result) -> Result:
        """Return a result for storing, in whose log and flags each root is replaced by its role.

        Shorten the result's manifest first, because that finds the folders which a fallback has added.
        """
        log, flags = result.log, result.flags
        for role, folder in self._deepest_first(with_fallbacks=False):
            if folder and log:
                log = re.sub(rf"(?<![\w./\0-]){re.escape(folder)}(?=[/\\])", f"\0{role}\0", log)
            if os.path.isabs(folder):
                pattern = rf"(?:^|(?<==)|(?<=-I)){re.escape(folder)}(?=[/\\]|$)"
                flags = tuple(re.sub(pattern, f"\0{role}\0", flag) if folder in flag else flag for flag in flags)
        return result._replace(log=log, flags=flags)

    def expand_result(self, result: Result) -> Result:
        """Return a stored result, with each role in its log and flags replaced by the folder that has the role now."""

        def expand(text: str) -> str:
            if "\0" not in text:
                return text
            return re.sub(_ROLE_PATTERN, lambda role: self._known.get(role[1], f"<{role[1]}>"), text)

        return result._replace(log=expand(result.log), flags=tuple(map(expand, result.flags)))

    def _folder_of(self, role: str) -> str:
        """Return the folder that has a role now. If no folder has it, return a path at which nothing can exist."""
        if role in self._known:
            return self._known[role]
        return self._with_fallbacks().get(role, f"\0<{role}>")

    def _with_fallbacks(self) -> dict[str, str]:
        """Return all roots, including the folders that a fallback may add. Those are found only when needed."""
        if not self._fallback_roots_added:
            self._known |= _fallback_roots(self._job)
            self._fallback_roots_added = True
        return self._known

    def _deepest_first(self, *, with_fallbacks: bool) -> list[tuple[str, str]]:
        """Return (role, folder) pairs, in which an inner folder comes before any folder that contains it."""
        roots = self._with_fallbacks() if with_fallbacks else self._known
        return sorted(roots.items(), key=lambda root: -len(root[1]))

    def _has_paths_outside_roots(self, manifest: Manifest) -> bool:
        """Return whether a manifest has paths outside the known roots, which a fallback may have brought in.

        The source's own folder does not count as a root here, because the installed packages can be inside it.
        """
        folders = tuple(folder for role, folder in self._known.items() if role != "source")
        return any(
            os.path.isabs(path) and not path.startswith(folders) for path in (*manifest.files, *manifest.searched)
        )

    def _is_toolchain_header(self, path: str, short: str) -> bool:
        if short.startswith("\0") and not short.startswith(_USERS_ROLES):
            return True
        return any(_rest_of(path, folder) is not None for folder in self._job.toolkit_dirs)

    def _users_texts(self, manifest: Manifest, roots: list[tuple[str, str]]) -> list[bytes]:
        """Return the text of the job's sources, and of each header that it read and that is not the toolchain's."""
        texts = [source.data for source in self._job.sources]
        for path in manifest.files:
            if not self._is_toolchain_header(path, _shorten(path, roots)):
                with open(path, "rb") as file:
                    texts.append(file.read())
        return texts

    def _is_spelled_out(self, folder: str, texts: Iterable[bytes]) -> bool:
        """Return whether the texts or a macro may name a folder by its absolute path, which does not move with it."""
        if folder and folder in " ".join(self._job.settings.texts("define_macro")):
            return True
        starts = [bracket + os.fsencode(folder) for bracket in (b'"', b"<")]
        return any(start in text for text in texts for start in starts)

    def _is_named_by_an_include(self, name: str, texts: Sequence[bytes]) -> bool:
        """Return whether a directive, a macro or a relative pre_include mentions a folder of this name.

        To get from an outer root into an inner root, the includes have to name each folder on the way, although
        several includes may each go a part of the way.
        """
        settings = self._job.settings
        relative = [path for path in settings.texts("pre_include") if not os.path.isabs(path)]
        if any(name in text for text in (*settings.texts("define_macro"), *relative)):
            return True
        return is_in_a_directive(os.fsencode(name), texts)


class _PlacedManifest:
    """A stored manifest with the paths that it has for one set of roots, ready to be checked again and again."""

    def __init__(self, manifest: Manifest, fixed_dirs: tuple[str, ...]) -> None:
        self._manifest = manifest
        self._checker = ManifestChecker(manifest)
        self._unchecked_fixed_dirs = fixed_dirs

    def check(self, digests: dict[str, bytes] | None) -> Checked:
        fixed_dirs = self._unchecked_fixed_dirs
        changed = self._checker.first_change(digests)
        if changed is None and fixed_dirs:
            self._checker = self._checker.outside(fixed_dirs)
            self._unchecked_fixed_dirs = ()
        return Checked(self._manifest, changed)


@functools.lru_cache(_MANIFESTS_REMEMBERED)
def _unpack(packed: bytes) -> tuple[Manifest, tuple[str, ...]]:
    """Return a stored manifest, and the roles that its paths have."""
    stored = Manifest.unpack(packed)
    roles = {short[1 : short.index("\0", 1)] for short in (*stored.files, *stored.searched) if short[:1] == "\0"}
    return stored, tuple(roles)


@functools.lru_cache(_MANIFESTS_REMEMBERED)
def _place(packed: bytes, roots: tuple[tuple[str, str], ...], fixed_dirs: tuple[str, ...]) -> _PlacedManifest:
    """Return a stored manifest with each role replaced by its folder. `roots` are (role, folder) pairs."""
    stored, _ = _unpack(packed)
    folder_of = dict(roots).__getitem__

    def expanded(states: dict[str, bytes]) -> dict[str, bytes]:
        result: dict[str, bytes] = {}
        for short, state in states.items():
            # If two stored paths turn out to be the same path, and disagree, then no state of the disk may match.
            path = _expand(short, folder_of)
            if result.setdefault(path, state) != state:
                result[path] = b"!"
        return result

    return _PlacedManifest(Manifest(expanded(stored.files), expanded(stored.searched)), fixed_dirs)


def _expand(short: str, folder_of: Callable[[str], str]) -> str:
    """Return the path that a stored path stands for. This is the reverse of `_shorten`."""
    if short[:1] != "\0":
        return short
    _, role, rest = short.split("\0")
    return folder_of(role) + rest or os.sep


def _shorten(path: str, roots: list[tuple[str, str]]) -> str:
    """Return the short form of a path under the first of the `roots` that contains it, or else the path itself."""
    if os.path.isabs(path):
        for role, folder in roots:
            if (rest := _rest_of(path, folder)) is not None:
                return f"\0{role}\0{rest.replace(os.sep, '/')}"
    return path


def _rest_of(path: str, folder: str) -> str | None:
    """Return the part of `path` after `folder`, such as "/a.h", or None if the path is not in the folder."""
    if path.startswith(folder) and path[len(folder) : len(folder) + 1] in _SEPARATORS:
        return path[len(folder) :]
    return None


def _users_roots(job: Job) -> dict[str, str]:
    """Return the absolute folders that the user's options and the source's name give, by role."""
    settings = job.settings
    folders = {f"include_path {n}": path.rstrip() for n, path in enumerate(settings.texts("include_path"))}
    folders |= {f"pre_include {n}": os.path.dirname(path) for n, path in enumerate(settings.texts("pre_include"))}
    if job.sources[0].kind == "c++":
        folders["source"] = os.path.dirname(job.sources[0].name)
    return {role: folder.rstrip(_SEPARATORS) for role, folder in folders.items() if os.path.isabs(folder)}


def _toolchain_roots(job: Job) -> dict[str, str]:
    """Return the folders of the toolkit's, NVRTC's and cudalink's own headers, by role."""
    roots = {f"toolkit {n}": folder for n, folder in enumerate(job.toolkit_dirs)}
    if bundled := job.settings.get("use_bundled_headers"):
        roots["bundled headers"] = bundled
    return roots | {"standard headers": STANDARD_FOLDER}


def _fallback_roots(job: Job) -> dict[str, str]:
    """Return the folders that a retry after a missing header may add, by role. Finding them takes a little while."""
    major = libraries.major_of(libraries.require("nvrtc"))
    roots = {f"wheel {name}": folder for name, folder in wheels.header_folders(major).items()}
    if not job.reads_headers:
        roots |= {f"toolkit {n}": folder for n, folder in enumerate(toolkit.toolkit_dirs())}
    return roots


def is_in_a_directive(ending: bytes, texts: Iterable[bytes]) -> bool:
    """Return whether a directive has a name that ends in `ending`, as a folder's may. "dep.h" does not end in "dep"."""
    # Only storing a result gets here, so a hit need not import the lexer for this.
    from cudalink.cpp import lexer

    pattern = re.compile(re.escape(ending) + rb"(?![\w.])")
    suspects = (text for text in texts if ending in lexer.spliced(text))
    return any(pattern.search(directive.operand) for text in suspects for directive in lexer.directives(text))
