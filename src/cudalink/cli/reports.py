"""The commands that print reports: ``doctor`` on the machine, ``inspect`` on a file, and ``cache`` on the cache."""

import argparse
import dataclasses
import json
import os
from typing import Any

from cudalink.arch import dotted
from cudalink.cache import disk
from cudalink.flags.command import UsageError, require_file
from cudalink.formats.resources import KernelResources
from cudalink.object_code import ObjectCode, read_sources
from cudalink.pch.store import PchStore, default_folder
from cudalink.pipeline import caches


def _as_text(value: object) -> str:
    """Return a value as a report shows it."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, tuple):
        return ", ".join(value) or "none"
    if value is None:
        return "unknown"
    return str(value)


def _print_row(title: str, value: object) -> None:
    print(f"{title + ':':13}{_as_text(value)}")


def _print_names(title: str, names: tuple[str, ...] | None, resources: dict[str, KernelResources]) -> None:
    """Print how many symbols there are, and then each symbol, with its resources if it is a kernel."""
    _print_row(title, len(names) if names else names)
    for name in names or ():
        if used := resources.get(name):
            memory = f"{used.shared_memory} bytes shared, {_as_text(used.stack_frame)} bytes of stack"
            print(f"  {name}  {_as_text(used.registers)} registers, {memory}")
        else:
            print(f"  {name}")


def run_doctor(arguments: argparse.Namespace) -> None:
    """Print what is installed and what is wrong, as text or as JSON."""
    from cudalink.doctor.examination import examine

    found = examine()
    print(json.dumps(found.as_json(), indent=2) if arguments.json else found.as_text())


def run_inspect(arguments: argparse.Namespace) -> None:
    """Print a file's kind, architectures and symbols, and its occupancy or machine code if those were asked for."""
    require_file(arguments.file)
    if arguments.block is not None and arguments.block < 1:
        raise UsageError(f"--block must be at least 1, not {arguments.block}.")
    code = ObjectCode.from_file(arguments.file)
    info = code.info
    toolkit = dotted(info.toolkit) if info.toolkit else None
    machine_code = _about_machine_code(code, arguments) if arguments.block or arguments.sass else {}
    if arguments.json:
        print(json.dumps(dataclasses.asdict(info) | {"toolkit": toolkit} | machine_code, indent=2))
        return
    _print_row("kind", info.kind)
    _print_row("arch", info.archs)
    _print_row("toolkit", toolkit)
    _print_row("relocatable", info.relocatable)
    _print_row("LTO-IR", info.has_ltoir)
    _print_names("kernels", info.kernels, info.resources or {})
    _print_names("defined", info.defined_symbols, {})
    _print_names("undefined", info.undefined_symbols, {})
    if arguments.block:
        _print_row("occupancy", f"with {arguments.block} threads a block, on {machine_code['machine_code_arch']}")
        for name, row in machine_code["occupancy"].items():
            print(f"  {name}  {row['blocks']} blocks, {row['fraction']:.0%}, limited by {row['limited_by']}")
    if arguments.sass:
        print(machine_code["sass"], end="")


def _about_machine_code(code: ObjectCode, arguments: argparse.Namespace) -> dict[str, Any]:
    """Return what --block and --sass add to the report. Both describe the cubin that a Kernel would use."""
    # The other commands do not wait for these imports.
    from cudalink.kernel.kernel import disassemble
    from cudalink.kernel.loading import Loader
    from cudalink.kernel.shapes import occupancy_of

    module = Loader(*read_sources([code])).module_to_inspect(caches.resolve_caches(None))
    found: dict[str, Any] = {"machine_code_arch": str(module.cubin.arch)}
    if arguments.block:
        entry_points = sorted(module.entry_points.items())
        found["occupancy"] = {name: occupancy_of(entry, arguments.block, 0)._asdict() for name, entry in entry_points}
    if arguments.sass:
        found["sass"] = disassemble(module.cubin)
    return found


def run_cache(arguments: argparse.Namespace) -> None:
    """Show the size of the disk cache and of the precompiled headers, or clear both."""
    configured = os.environ.get("CUDALINK_CACHE_DIR")
    # A URL in the variable is refused even with --cache-dir, because the report prints the variable.
    default = disk.absolute_path(configured or disk.default_directory())
    path = disk.absolute_path(arguments.cache_dir or default)
    root = os.path.join(path, disk.FOLDER)
    sizes = [entry.size for entry in disk.Layout(root).statuses()]
    # Opening a store creates its folder, which this command must not do.
    if arguments.action == "clear" and os.path.isdir(root):
        caches.directory(path).clear()
    precompiled = PchStore(default_folder())
    headers = precompiled.usage()
    if arguments.action == "clear":
        precompiled.clear()
    if arguments.json:
        summary = {"path": path, "enabled": bool(configured), "entries": len(sizes), "bytes": sum(sizes)}
        print(
            json.dumps(summary | {"pch": {"path": precompiled.folder, "files": headers.files, "bytes": headers.size}})
        )
        return
    about_pch = f"{headers.files} precompiled headers ({headers.size} bytes)"
    if arguments.action == "clear":
        print(f"Removed {len(sizes)} entries ({sum(sizes)} bytes) from {path}")
        print(f"Removed {about_pch} from {precompiled.folder}")
    else:
        state = f"on, in {configured}" if configured else "off (set CUDALINK_CACHE_DIR to turn it on)"
        print(f"path:     {path}\nentries:  {len(sizes)}\nbytes:    {sum(sizes)}\ndefault:  {state}")
        print(f"pch:      {about_pch} in {precompiled.folder}")
        if fault := disk.why_unsafe(path, shared=disk.is_shared_by_default()):
            print(f"This cache is not used: {fault}.")
