"""Keeping NVRTC from crashing when a source ends in the middle of a declaration.

NVRTC reads the name expressions as if they were the last lines of the source. If it is still collecting the initialiser
of a variable template at that point, and a name expression names that template, the process dies with a segmentation
fault (seen from 12.4 to 13.5). An undefined type is enough to get there: NVRTC takes

    template <int N> __global__ void k(Undefined *a) {}

for a variable `k` with the initialiser `(Undefined * a)`, and reads on until it finds a semicolon outside all braces.
"""

from collections.abc import Iterable

from cudalink.formats import cpp

# This supplies that semicolon. It is a whole declaration, because a bare semicolon would make some invalid sources
# valid. It adds nothing to the output.
TERMINATOR = b"\n\ntypedef int __cudalink_end_of_source;\n"
# NVRTC's log has this in place of a line number if the source ended too soon.
ENDED_TOO_SOON = "At end of source"


def may_leave_a_brace_open(texts: Iterable[bytes]) -> bool:
    """Detect a missing closing brace, which would hide the terminator. Valid code can give True too, through #if."""
    return any(code.count(b"{") > code.count(b"}") for code in map(cpp.blanked, texts))
