"""Keeping NVRTC from crashing when a source ends in the middle of a declaration.

NVRTC reads the name expressions as if they were the last lines of the source. If it is still collecting the initialiser
of a variable template at that point, and a name expression names that template, the process dies with a segmentation
fault (seen from 12.4 to 13.5). An undefined type is enough to get there: NVRTC takes

    template <int N> __global__ void k(Undefined *a) {}

for a variable `k` with the initialiser `(Undefined * a)`, and reads on until it finds a semicolon outside all brackets.

Two things prevent the crash, and neither changes the output:

- The terminator follows the source, and supplies that semicolon.
- If a bracket is still open, NVRTC swallows the terminator too. The guard is a name expression that uses a hundred
  names from the terminator. Each is then an error, and NVRTC gives up at a hundred errors, before it reaches the user's
  name expressions.
"""

_ERROR_LIMIT = 100
_NAMES = [b"__cudalink_end_%d" % number for number in range(_ERROR_LIMIT)]

# The first line is what an error shows if the source lacks its last semicolon.
TERMINATOR = b"""

typedef int __cudalink_end_of_source;
enum { %s };
template <int> __global__ void __launch_bounds__(1) __cudalink_guard();
""" % b", ".join(_NAMES)
# NVRTC takes the name expressions in alphabetical order, and a tab comes before anything that can start a name.
GUARD = b"\t__cudalink_guard<(%s)>" % b" + ".join(_NAMES)


def was_stopped_by_guard(log: str) -> bool:
    """Detect a compile that the guard ended. Its log is mostly the guard's errors, which are of no use."""
    return 'identifier "__cudalink_end_0" is undefined' in log
