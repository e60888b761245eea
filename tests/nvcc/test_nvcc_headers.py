"""Every name of the standard headers and every GNU spelling, against nvcc. `pytest -rP` shows the counts."""

import functools
import itertools
import re

import header_probes
import known_differences
import library_probes
import pytest
from header_oracle import Suite, ask, compare, cudalink, needs_oracle, whole_file
from support import NVRTC, REPOSITORY

SUITES = {"C": header_probes.c_suite, "GNU": header_probes.gnu_suite, "C++": library_probes.library_suite}
SUITES_OF_WHOLE_FILES = {**SUITES, "light": library_probes.light_suite}
LISTED = [known for known in known_differences.HEADERS if not known.only_before or NVRTC < known.only_before]
# The host's library has these only from C++23, which nvcc 12 does not take.
BEYOND_THE_ORACLE = {"byteswap", "invoke_r", "is_scoped_enum", "is_scoped_enum_v", "to_underlying", "unreachable"}


@functools.cache
def comparison_of(name, compiler=cudalink):
    return compare(SUITES_OF_WHOLE_FILES[name](), compiler)


def matches_one_of(pattern, names):
    return any(re.fullmatch(pattern, name) for name in names)


def probed_with(compiler, suites, listed):
    """Assert that each probe equals nvcc's or is listed. Returns all the probes, and those that differ."""
    probes, differing, unlisted = [], [], []
    for name in suites:
        comparison = comparison_of(name, compiler)
        probes += comparison.ours.by_probe
        differing += comparison.differing
        new = [probe for probe in comparison.differing if not any(known.covers(probe) for known in listed)]
        unlisted += map(comparison.describe, new)
    equal = len(probes) - len(differing)
    print(f"\nCUDA {NVRTC}, {compiler.__name__}: {equal} probes equal nvcc's, and {len(differing)} differ.")
    assert not unlisted, "\n".join(unlisted)
    return probes, differing


# This is one test, so that the processes of a parallel run do not each make the comparisons.
@needs_oracle
def test_each_probe_equals_nvccs_or_is_listed_and_each_listed_one_differs():
    # This takes half a minute, so one toolchain does it.
    if NVRTC >= (13, 0):
        probed_with(whole_file, SUITES_OF_WHOLE_FILES, LISTED)
    listed = [*known_differences.ONLY_IN_TEXTS, *LISTED]
    probes, differing = probed_with(cudalink, SUITES, listed)

    patterns = [pattern for known in listed for pattern in known.patterns]
    # An older libcu++ has fewer names, so some patterns have no probe there.
    probed = [pattern for pattern in patterns if NVRTC >= (13, 5) or matches_one_of(pattern, probes)]
    assert [pattern for pattern in probed if not matches_one_of(pattern, differing)] == []

    taken = set(probes)
    unprobed = {name for name, own in library_probes.probes_by_name().items() if taken.isdisjoint(own)}
    unprobed |= {name for name in header_probes.function_names() if not matches_one_of(f".*::{name}\\(.*", probes)}
    assert unprobed <= BEYOND_THE_ORACLE


def results_on_the_gpu(ptx, suite, probes, rows):
    """Each probe's two words for each row."""
    import cupy

    module = cupy.cuda.Module()
    module.load(ptx.encode())
    on_device = cupy.asarray(rows.view("uint8"))
    results = {}
    for probe in probes:
        words = cupy.zeros((len(rows), 2), "uint64")
        module.get_function(f"probe_{suite.probes.index(probe)}")((len(rows),), (1,), (on_device, words))
        results[probe] = words.get()
    return results


def rows_of_arguments():
    """Each pair of edge values, and then random numbers of every size."""
    import numpy

    limits = [numpy.finfo(kind) for kind in (numpy.float32, numpy.float64)]
    sizes = [0, 0.5, 1, 1.5, 2, 2.5, 10, 40, numpy.pi, 2**24, 2**31, 2**63, numpy.inf, numpy.nan]
    sizes += [float(x) for limit in limits for x in (limit.smallest_subnormal, limit.tiny, limit.eps, limit.max)]
    reals = [sign * size for size in map(float, sizes) for sign in (1, -1)]
    integers = [0, 1, -1, 2, 3, 31, 32, 40, -40, 255, 1024, 2**24 + 1, 2**31 - 1, -(2**31), 2**53 + 1, -(2**63)]
    edges = numpy.array(list(itertools.product(reals, repeat=2)))
    random = numpy.random.default_rng(0)
    doubles = random.normal(size=(2 * len(edges), 3)) * 10.0 ** random.integers(-4, 5, (2 * len(edges), 3))
    doubles[: len(edges), :2] = edges
    doubles[: len(edges), 2] = random.choice(reals, len(edges))
    rows = numpy.zeros(len(doubles), [("doubles", "f8", 3), ("integers", "i8", 3), ("floats", "f4", 4)])
    rows["doubles"] = doubles
    rows["integers"] = random.choice(numpy.array(integers), doubles.shape)
    with numpy.errstate(over="ignore"):
        rows["floats"][:, :3] = doubles
    return rows


def rows_that_are_defined(probe, rows):
    """`clamp` asks that its bounds be in order."""
    if "clamp(float" in probe:
        return rows["floats"][:, 1] <= rows["floats"][:, 2]
    if "clamp(int_" in probe:
        return rows["integers"][:, 1].astype("i4") <= rows["integers"][:, 2].astype("i4")
    return rows["integers"][:, 1] >= 0 if "clamp" in probe else slice(None)


@pytest.mark.gpu
@needs_oracle
@pytest.mark.parametrize("compiler", [cudalink, whole_file])
@pytest.mark.parametrize("name", SUITES)
def test_the_numbers_are_nvccs_bit_for_bit(name, compiler):
    suite, comparison, rows = SUITES[name](), comparison_of(name, compiler), rows_of_arguments()
    probes = [probe for probe in comparison.ours.by_probe if re.match("code (?!.*(assert|tuple|string_view))", probe)]
    nvccs = results_on_the_gpu(comparison.nvccs.ptx, suite, probes, rows)
    ours = results_on_the_gpu(comparison.ours.ptx, suite, probes, rows)
    if name == "C" and compiler is cudalink:
        # This one is listed as nvcc's result, rounded to a float.
        words = nvccs["code ::pow(float_1, int_2)"]
        with pytest.warns(RuntimeWarning, match="overflow"):
            words[:, 0] = words.view("f8")[:, 0].astype("f4").view("u4")
    print(f"\n{name}: {len(probes)} kernels on {len(rows)} rows.")
    assert len(probes) > 40
    assert [probe for probe in probes if (nvccs[probe] != ours[probe])[rows_that_are_defined(probe, rows)].any()] == []


@pytest.mark.gpu
def test_the_functions_that_nvcc_breaks_agree_with_numpy():
    import numpy

    rows = rows_of_arguments()
    expected = {}
    for kind in ("float", "double"):
        x, y = rows[f"{kind}s"][:, 0], rows[f"{kind}s"][:, 1]
        classes = [numpy.isnan(x), numpy.isinf(x), x == 0, abs(x) < numpy.finfo(x.dtype).tiny]
        expected[f"fpclassify({kind}_1)"] = numpy.select(classes, [0, 1, 2, 3], 4)
        expected[f"isnormal({kind}_1)"] = ~numpy.any(classes, axis=0)
        by_name = {"greater": x > y, "greaterequal": x >= y, "less": x < y, "lessequal": x <= y}
        by_name |= {"lessgreater": (x < y) | (x > y), "unordered": numpy.isnan(x) | numpy.isnan(y)}
        expected |= {f"is{name}({kind}_1, {kind}_2)": values for name, values in by_name.items()}
    expected = {f"code std::{call}": values for call, values in expected.items()}
    suite = Suite("#include <cmath>\n#include <cstdint>\n", tuple(expected))
    found = results_on_the_gpu(ask(cudalink, suite, expected).ptx, suite, expected, rows)
    assert [probe for probe in expected if (found[probe][:, 0] != expected[probe]).any()] == []


def test_the_docs_have_the_list():
    docs = (REPOSITORY / "docs/nvcc.md").read_text()
    assert known_differences.table() in docs
    assert known_differences.table(known_differences.ONLY_IN_TEXTS) in docs
