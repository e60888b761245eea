"""Runs numba-cuda's own tests stock, then through cudalink with the cache off, cold and warm. Needs a GPU.

Fails if a test that passes stock does not pass through cudalink, or if the counters say that the work went elsewhere.
Warnings are errors, as in numba-cuda's own runs.
Arguments name test modules, such as cudapy.test_math; the default is all.
"""

import collections
import importlib.util
import json
import logging
import os
import pathlib
import subprocess
import sys
import tempfile
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor


def all_modules():
    root = pathlib.Path(importlib.util.find_spec("numba_cuda").origin).parent / "numba/cuda/tests"
    paths = sorted(root.rglob("test_*.py"), key=lambda path: -path.stat().st_size)
    return [".".join(path.relative_to(root).with_suffix("").parts) for path in paths]


class Misses(logging.Handler):
    def __init__(self):
        super().__init__()
        self.reasons = collections.Counter()

    def emit(self, record):
        self.reasons[record.getMessage()[:150]] += 1


class Recorder(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.passed = []

    def addSuccess(self, test):
        self.passed.append(test.id())


def run_module(mode, module, cache_dir, report):
    from cudalink import set_default_cache
    from cudalink.integrations import numba
    from cudalink.utils import FileStreamProgramCache

    cache, result = FileStreamProgramCache(cache_dir), Recorder()
    set_default_cache(cache if mode in ("cold", "warm") else False)
    if mode != "stock" and not numba.install():
        sys.exit("the integration did not install")
    tests = unittest.defaultTestLoader.loadTestsFromName(f"numba.cuda.tests.{module}")
    log = logging.getLogger("cudalink.cache")
    log.addHandler(misses := Misses())
    log.setLevel(logging.DEBUG)
    warnings.simplefilter("error")
    # Most of its tests launch tiny grids on host arrays, which numba warns about.
    warnings.simplefilter("ignore", sys.modules["numba.cuda.core.errors"].NumbaPerformanceWarning)
    tests.run(result)
    failed = {test.id(): trace for test, trace in result.errors + result.failures}
    counts = {"skipped": len(result.skipped), **numba.counters(), "hits": cache.hits, "misses": cache.misses}
    with open(report, "w") as file:
        json.dump({"passed": result.passed, "failed": failed, "counts": counts, "misses": misses.reasons}, file)


def run_mode(mode, modules, folder):
    def start(module):
        report = os.path.join(folder, f"{mode}-{module}.json")
        command = [sys.executable, __file__, "--one", mode, module, os.path.join(folder, module), report]
        done = subprocess.run(command, capture_output=True, text=True)
        if not os.path.exists(report):
            return {"passed": [], "failed": {module: done.stderr}, "counts": {}, "misses": {}}
        with open(report) as file:
            return json.load(file)

    passed, failed, counts = set(), {}, collections.Counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for module, report in zip(modules, pool.map(start, modules), strict=True):
            if mode == "warm" and report["misses"]:
                print(f"  {module} missed: {report['misses']}")
            passed.update(report["passed"])
            failed.update(report["failed"])
            counts.update(report["counts"])
    print(f"{mode}: {len(passed)} passed, {len(failed)} failed, {dict(counts)}", flush=True)
    return passed, failed, counts


def main(modules):
    problems = []
    with tempfile.TemporaryDirectory() as folder:
        stock, _, _ = run_mode("stock", modules, folder)
        if not stock:
            problems.append("nothing passes stock: is there a GPU?")
        for mode in ("off", "cold", "warm"):
            passed, failed, counts = run_mode(mode, modules, folder)
            problems += [f"{mode}: {test}\n{failed.get(test, '')[-1500:]}" for test in sorted(stock - passed)]
            if not (counts["nvrtc"] and counts["nvvm"] and counts["link"]):
                problems.append(f"{mode}: a step did not go through cudalink")
            if mode == "warm" and counts["hits"] <= counts["misses"]:
                problems.append("warm: most lookups missed")
    return "\n".join(problems) or None


if __name__ == "__main__":
    sys.exit(run_module(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main(sys.argv[1:] or all_modules()))
