"""Every name of the standard headers and every GNU spelling, against nvcc. `pytest -s` shows the counts."""

import functools
import pathlib
import re

import header_probes
import known_differences
import library_probes
import pytest
from header_oracle import compare, needs_oracle
from support import NVRTC

SUITES = {"C": header_probes.c_suite, "GNU": header_probes.gnu_suite, "C++": library_probes.library_suite}
LISTED = [known for known in known_differences.HEADERS if not known.only_before or NVRTC < known.only_before]
# The host's library has these only from C++23, which nvcc 12 does not take.
BEYOND_THE_ORACLE = {"byteswap", "invoke_r", "is_scoped_enum", "is_scoped_enum_v", "to_underlying", "unreachable"}


@functools.cache
def comparison_of(name):
    return compare(SUITES[name]())


# This is one test, so that the processes of a parallel run do not each make the comparisons.
@needs_oracle
def test_each_probe_equals_nvccs_or_is_listed_and_each_listed_one_differs():
    probes, differing, unlisted = [], [], []
    for name in SUITES:
        comparison = comparison_of(name)
        probes += comparison.ours.by_probe
        differing += comparison.differing
        new = [probe for probe in comparison.differing if not any(known.covers(probe) for known in LISTED)]
        unlisted += map(comparison.describe, new)
    print(f"\nCUDA {NVRTC}: {len(probes) - len(differing)} probes equal nvcc's, and {len(differing)} differ.")
    assert not unlisted, "\n".join(unlisted)

    def matches_one_of(pattern, names):
        return any(re.fullmatch(pattern, name) for name in names)

    patterns = [pattern for known in LISTED for pattern in known.patterns]
    # An older libcu++ has fewer names, so some patterns have no probe there.
    probed = [pattern for pattern in patterns if NVRTC >= (13, 5) or matches_one_of(pattern, probes)]
    assert [pattern for pattern in probed if not matches_one_of(pattern, differing)] == []

    taken = set(probes)
    unprobed = {name for name, own in library_probes.probes_by_name().items() if taken.isdisjoint(own)}
    unprobed |= {name for name in header_probes.function_names() if not matches_one_of(f".*::{name}\\(.*", probes)}
    assert unprobed <= BEYOND_THE_ORACLE


def test_the_docs_have_the_list():
    assert known_differences.table() in (pathlib.Path(__file__).parent.parent / "docs/sources.md").read_text()
