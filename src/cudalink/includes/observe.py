"""From NVRTC's list of the headers that it read, to a Manifest."""

from __future__ import annotations

import os

from cudalink.includes.manifest import ABSENT, FOLDER, Manifest, digest, presence

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from cudalink.includes.clock import Stopwatch

_SEPARATORS = os.sep + (os.altsep or "")
_PATH_FLAGS = ("--include-path", "-I", "--use-bundled-headers", "-use-bundled-headers")
_WORTH_SCANNING = (b"__has_", b"__TIME", b"__DATE__", b"embed", b"\\\n")


def parse_listing(listing: bytes) -> list[tuple[int, str]]:
    """(depth, path) for each include, without NVRTC's built-in headers."""
    rows = ((len(line) - len(line.lstrip(b" ")), os.fsdecode(line.lstrip(b" "))) for line in listing.splitlines())
    return [row for row in rows if row[1] and row[1] not in ("__nv_nvrtc_builtin_header.h", "__nv_name_map")]


def search_dirs(flags: Iterable[str]) -> list[str]:
    """The folders that the flags put on the include path."""
    folders, rest = [], iter(flags)
    for flag in rest:
        if prefix := next((prefix for prefix in _PATH_FLAGS if flag.startswith(prefix)), None):
            value = flag[len(prefix) :]
            folder = value[1:] if value.startswith("=") else value.lstrip() or next(rest, "")
            folders += [folder, os.path.join(folder, "cccl")] if "bundled" in prefix else [folder]
    return folders


def observe_text(texts: dict[str, bytes]) -> Manifest:
    """The manifest of a compile that included nothing."""
    if not any(word in text for text in texts.values() for word in _WORTH_SCANNING):
        return Manifest({}, {})
    from cudalink.includes.scan import scan

    return Manifest({}, {}, scan(texts, frozenset()).doubt)


def observe(
    listing: list[tuple[int, str]],
    contents: dict[str, bytes],
    texts: dict[str, bytes],
    dirs: list[str],
    stopwatch: Stopwatch,
    probes: frozenset[bytes],
) -> Manifest:
    """`contents` are the listed files as read after the compile. `texts` is all that came from memory, main first."""
    from cudalink.includes.scan import scan

    main_dir = os.path.dirname(next(iter(texts)))
    findings = scan({**{f"{name} (in memory)": text for name, text in texts.items()}, **contents}, probes)
    local_dirs = {main_dir, *(os.path.dirname(path) for _, path in listing)}
    probed = _states(
        [(folder, os.fsdecode(name)) for name in findings.angled | findings.quoted for folder in dirs]
        + [(folder, os.fsdecode(name)) for name in findings.quoted for folder in local_dirs]
    )
    places = _states(_rivals(listing, main_dir, dirs)) | probed
    places = {path: state for path, state in sorted(places.items()) if path not in contents}

    lost = (path for _, path in listing if path not in contents and path not in texts)
    present = [*contents, *(path for path, state in places.items() if state != ABSENT)]
    # A probed file that is absent now may have been there when the compiler looked.
    emptied = {os.path.dirname(path) for path, state in probed.items() if state == ABSENT}
    unsettled = (
        next(lost, None)
        or next(filter(stopwatch.changed, present), None)
        or next((folder or "." for folder in emptied if stopwatch.folder_changed(folder)), None)
    )
    doubt = findings.doubt or (unsettled and f"'{unsettled}' changed during the compile")
    return Manifest({path: digest(data) for path, data in contents.items()}, places, doubt, findings.probes)


def _rivals(listing: list[tuple[int, str]], main_dir: str, dirs: list[str]) -> Iterator[tuple[str, str]]:
    """Every (folder, name) where a new file could take the place of a listed one.

    The list gives neither an include's spelling nor its brackets, so all that fit are tried, in every folder.
    """
    stack, seen = [main_dir], set()
    for depth, path in listing:
        del stack[depth + 1 :]
        # Pre-includes are looked for in the working directory. Windows looks beside every file that is open.
        near = (*stack, "") if os.name == "nt" else (stack[-1], main_dir, "" if depth == 0 else main_dir)
        stack.append(os.path.dirname(path))
        if (near, path) not in seen:
            seen.add((near, path))
            folders = {*near, *dirs}
            for name in _spellings(path, folders):
                yield from ((folder, name) for folder in folders)


def _spellings(path: str, folders: set[str]) -> set[str]:
    names = set() if os.path.isabs(path) else {path}
    for folder in folders:
        for prefix in (folder, folder.removeprefix("./")):
            if (
                prefix
                and path.startswith(prefix)
                and (prefix[-1] in _SEPARATORS or path[len(prefix) :][:1] in _SEPARATORS)
            ):
                names.add(path[len(prefix) :].lstrip(_SEPARATORS))
    return names


def _states(candidates: Iterable[tuple[str, str]]) -> dict[str, bytes]:
    """What is at each candidate. A missing folder stands for everything under it, which keeps the list short."""
    states: dict[str, bytes] = {}
    looked: dict[str, bytes] = {}
    for folder, name in set(candidates):
        steps = [name] if os.path.isabs(name) else ["", *name.replace(os.sep, "/").split("/")]
        path = folder
        for step in steps:
            path = os.path.join(path, step) if step else path
            if path not in looked:
                looked[path] = presence(path or ".")
            if looked[path] != FOLDER:
                break
        states[path or "."] = looked[path]
    return states
