"""tileiras, the program that assembles Tile IR."""

import functools
import os
import shutil
from typing import NamedTuple

from cudalink.toolchain import loader, programs, wheels


class Assembler(NamedTuple):
    """`builds` are its own, and those of the ptxas and the libNVVM that it runs."""

    path: str
    builds: tuple[str, ...]


def find() -> Assembler | None:
    path = programs.find("tileiras")
    if path is None:
        return None
    folder = os.path.dirname(os.path.realpath(path))
    nvvm = wheels.loader_name("nvvm", 13)
    parts = [path, shutil.which("ptxas", path=folder)]
    parts += [os.path.join(folder, place, nvvm) for place in ("../lib", "../nvvm/lib64", "x86_64", "../nvvm/bin/x64")]
    builds = [_build_of(part, loader.stamp_of(part)) for part in parts if part and os.path.isfile(part)]
    return Assembler(path, tuple(builds))


@functools.cache
def _build_of(path: str, stamp: tuple[int, ...]) -> str:
    """These programs have no build ID, so they are hashed, once for as long as `stamp` stays the same."""
    return loader.build_of(path)
