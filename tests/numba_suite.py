"""Runs numba-cuda's own tests stock, then through cudalink with the cache off, cold and warm. Needs a GPU.

Fails if a test that passes stock does not pass through cudalink, or if the counters say that the work went elsewhere.
Arguments name other test modules, such as cudapy.test_math.
"""

import collections
import json
import os
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor

MODULES = [f"cudadrv.test_{name}" for name in ("linker", "nvjitlink", "nvrtc", "module_callbacks", "linkable_code")]
MODULES += [f"cudapy.test_{name}" for name in ("compiler", "device_func", "cffi", "caching")]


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
    unittest.defaultTestLoader.loadTestsFromName(f"numba.cuda.tests.{module}").run(result)
    failed = {test.id(): trace for test, trace in result.errors + result.failures}
    counts = {"skipped": len(result.skipped), **numba.counters(), "hits": cache.hits, "misses": cache.misses}
    with open(report, "w") as file:
        json.dump({"passed": result.passed, "failed": failed, "counts": counts}, file)


def run_mode(mode, modules, folder):
    def start(module):
        report = os.path.join(folder, f"{mode}-{module}.json")
        command = [sys.executable, __file__, "--one", mode, module, os.path.join(folder, module), report]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"PYTHONWARNINGS": "ignore"})
        with open(report) as file:
            return json.load(file)

    passed, failed, counts = set(), {}, collections.Counter()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for report in pool.map(start, modules):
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
    sys.exit(run_module(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main(sys.argv[1:] or MODULES))
