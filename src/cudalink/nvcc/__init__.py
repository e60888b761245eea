"""What makes sources that were written for nvcc compile as they do there. The folder std has the standard headers."""

import os

STANDARD_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "std")
# This marks the lines that cudalink adds to a log, after a file and a line number.
UNLIKE_NVCC = "remark: unlike nvcc, "


class UnlikeNvccWarning(RuntimeWarning):
    """This tells of those lines."""


def is_standard_header(path: str) -> bool:
    return path.startswith(STANDARD_FOLDER + os.sep)
