"""The two promises: programs written against a release keep working, and what it stored keeps opening.

The release itself is taken from the repository's history and run beside the code under test.
"""

import base64
import json
import os
import pathlib
import pickle
import subprocess
import sys
from unittest.mock import ANY

import released
from support import CAN_LINK, NVRTC

from cudalink import BatchError, Diagnostic, InputError, LinkerOptions, NVRTCError, ProgramOptions

HERE = pathlib.Path(__file__).parent


def test_every_released_signature_still_holds():
    """data/surface-0.1.0.json was printed by the first release. Never regenerate it."""
    pinned = json.loads((HERE / "data" / "surface-0.1.0.json").read_text())
    current = released.surface()
    assert sorted(pinned.keys() - current.keys()) == []
    for name, parameters in pinned.items():
        positional = [p for p in parameters if p.startswith("POSITIONAL")]
        assert current[name][: len(positional)] == positional, name
        assert set(parameters) <= set(current[name]), name
        added = set(current[name]) - set(parameters)
        assert all("=" in p or p.startswith("VAR_") for p in added), name


def run(*arguments, release=None):
    # The driver's own cache can give the first release the code of other options.
    environment = os.environ | {"CUDA_CACHE_DISABLE": "1"} | (release or {})
    return json.loads(subprocess.check_output([sys.executable, HERE / "released.py", *arguments], env=environment))


def test_a_released_cache_still_hits_and_fresh_builds_give_the_same_bytes(first_release):
    before = run("build", "cache", release=first_release)
    warm = run("build", "cache")
    fresh = run("build", "another cache")
    # Up to CUDA 13.0, debug information differs from one process to the next.
    for name in ("debug", "lineinfo and a header") if NVRTC <= (13, 0) else ():
        fresh["results"][name] = before["results"][name]
    assert fresh == before
    assert warm["manual key"] == before["manual key"]
    assert warm["results"] == {name: {**result, "missed": False} for name, result in before["results"].items()}
    assert len(before["results"]) >= (24 if CAN_LINK else 17)
    assert all(result["missed"] for result in before["results"].values())


def test_released_pickles_load_whole(first_release):
    stored = run("pickles", release=first_release)
    loaded = {name: pickle.loads(base64.b64decode(text)) for name, text in stored.items()}
    code = loaded["code"]
    assert (code.code, code.name, code.symbol_mapping) == (loaded["bytes"], "fill.cu", {"fill<1>": b"_Z4fillILi1EEvPi"})
    assert loaded["info"] == code.info
    assert loaded["program options"] == ProgramOptions(arch=90, define_macro=["A"], debug=False)
    assert loaded["linker options"] == LinkerOptions(arch=90, kernels_used="k")
    assert isinstance(loaded["compile error"], NVRTCError)
    assert loaded["compile error"].diagnostics[0] == Diagnostic("bad.cu", 1, "error", ANY)
    assert isinstance(loaded["batch error"], BatchError)
    assert loaded["batch error"].results[0].info.kernels == ("store",)
    assert list(loaded["batch error"].errors) == [1]
    assert isinstance(loaded["missing file"], InputError)
    assert isinstance(loaded["missing file"], FileNotFoundError)
    store = loaded["store"]
    store["too big"] = bytes(1001)
    store["other"] = b"new"
    assert (store["key"], store["other"], store.get("too big")) == (b"value", b"new", None)
