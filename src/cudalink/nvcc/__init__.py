"""Make sources that were written for nvcc compile under NVRTC, and mean the same there.

nvcc runs a *host compiler* (GCC or MSVC) over a source. So the source gets that compiler's C and C++ libraries, its
macros and its extensions. NVRTC has none of these. This package supplies what it can, and explains what it cannot.

These terms are used throughout:

- The *standard headers* are cudalink's own versions of <cstdint>, <cmath>, <type_traits> and so on, in the folder std.
  Most of the C++ headers among them forward to libcu++, which is NVIDIA's C++ library for device code.
- A *fallback* is a change to a job that fixes one kind of error, such as adding the standard headers to the include
  path. The job is then compiled again.
- A *whole file* is a source that is compiled with `skip_host_code`, as `Program.from_file` does. Its *kept code* is
  what remains once the package `skipping` has removed the host code. A whole file must give nvcc's result, or raise.
- A *remark* is a line that cudalink adds to the log of a compile, where the source may behave differently from nvcc's.

The files, in reading order:

- fallbacks.py: Chooses the next compile after a failure, and prepares the first compile of a whole file.
- standard.py: Knows what the standard headers declare, and adds them to a job.
- implicit.py: Chooses the headers that a whole file gets without including them.
- advice.py: Explains a failure that no fallback can fix.
- remarks.py: Warns about a source that compiles, but that NVRTC reads differently from nvcc.
- unfilled.py: Records the variables that only the skipped host code would have filled.
- host_compiler.py: Has tables of the headers and macros that only the host compiler has.
- pytorch.py: Has tables of cudalink's replacements for PyTorch's device code.

A cache hit imports only this file and unfilled.py. The bytes of the standard headers are hashed into cache entries and
bundles, so any edit of a header makes the entries that read it miss.
"""

import os

STANDARD_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "std")
# Every remark has this text after its file and line number. Stored logs are searched for it, so it must not change.
UNLIKE_NVCC = "remark: unlike nvcc, "


def is_standard_header(path: str) -> bool:
    """Return whether this full path is that of one of cudalink's standard headers."""
    return path.startswith(STANDARD_FOLDER + os.sep)
