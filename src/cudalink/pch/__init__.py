"""Precompiled headers, which spare a compile the seconds that it takes to parse a library such as CUB or CuTe.

A *precompiled header* (PCH) is a file with an image of NVRTC's memory, taken after NVRTC has parsed the includes at the
start of a source. NVRTC checks almost nothing when it loads such a file. This package does the checking, so that a
compile through a PCH gives what a *plain* compile, one without a PCH, would give. After any doubt, it raises
`PchUnusable`, and the source is compiled plainly.

With a disk cache, a source whose includes are *heavy* (slow to parse) goes through three stages:

1. Its first compile is plain. The listing of its headers shows that they are heavy, so they are *marked* in the store.
2. The next compile with the same includes makes the PCH.
3. Later compiles reuse the PCH, in any process.

The files, in reading order:

- `automatic`: the way in. It decides whether a compile gets a PCH, and also guards the PCH files that users name.
- `session`: one compile through a PCH, which is found in the store or made first.
- `opening`: where in a source the PCH ends, the text that is inserted there, and which macros may differ.
- `source_names`: whether a PCH can serve sources with other names than the source that made it.
- `store`: the folder of PCH files, and the record beside each.
- `worker` and `serve`: the two sides of the *bare worker*, the process in which a PCH is made and used.
"""


class PchUnusable(Exception):
    """No PCH can serve the source, which has to be compiled plainly. The message says why, for the debug log."""


class LightIncludes(PchUnusable):
    """The includes turned out to be too quick to parse to need a PCH."""
