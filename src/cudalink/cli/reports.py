"""The inspect and cache commands."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
from typing import Any

from cudalink.arch import dotted
from cudalink.cache import disk, settings
from cudalink.cli.output import require_file
from cudalink.object_code import ObjectCode


def _show(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "unknown" if value is None else (", ".join(value) or "none") if isinstance(value, tuple) else str(value)


def inspect(arguments: argparse.Namespace) -> None:
    require_file(arguments.file)
    info: Any = ObjectCode.from_file(arguments.file).info
    report = dataclasses.asdict(info) | {"toolkit": info.toolkit and dotted(info.toolkit)}
    if arguments.json:
        print(json.dumps(report, indent=2))
        return
    for title, field in (
        ("kind", "kind"), ("arch", "archs"), ("toolkit", "toolkit"), ("relocatable", "relocatable"),
        ("LTO-IR", "has_ltoir"),
    ):  # fmt: skip
        print(f"{title + ':':13}{_show(report[field])}")
    for title, field in (("kernels", "kernels"), ("defined", "defined_symbols"), ("undefined", "undefined_symbols")):
        print(f"{title + ':':13}{len(report[field]) if report[field] else _show(report[field])}")
        for name in report[field] or ():
            used = info.resources.get(name) if info.resources and field == "kernels" else None
            print(
                f"  {name}"
                + (f"  {_show(used.registers)} registers, {used.shared_memory} bytes shared" if used else "")
            )


def cache(arguments: argparse.Namespace) -> None:
    configured = os.environ.get("CUDALINK_CACHE_DIR")
    path = os.path.abspath(os.path.expanduser(arguments.cache_dir or configured or disk.default_directory()))
    # Opening a store creates its folder, which looking must not do.
    store = settings.directory(path) if os.path.isdir(os.path.join(path, disk.LAYOUT)) else None
    sizes = [] if store is None else [size for _, size, _ in store._stats()]
    if arguments.action == "clear" and store is not None:
        store.clear()
    if arguments.json:
        print(json.dumps({"path": path, "enabled": bool(configured), "entries": len(sizes), "bytes": sum(sizes)}))
    elif arguments.action == "clear":
        print(f"Removed {len(sizes)} entries ({sum(sizes)} bytes) from {path}")
    else:
        state = f"on, in {configured}" if configured else "off (set CUDALINK_CACHE_DIR to turn it on)"
        print(f"path:     {path}\nentries:  {len(sizes)}\nbytes:    {sum(sizes)}\ndefault:  {state}")
