"""What pyproject.toml lets an installer choose."""

import pathlib
import tomllib

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def test_cu12_allows_no_toolkit_that_lacks_lto_or_nvfatbin():
    (toolkit,) = (need for need in map(Requirement, PROJECT["optional-dependencies"]["cu12"]) if need.extras)
    assert list(toolkit.specifier.filter(["12.0.0", "12.3.2", "12.4.0", "12.9.1", "13.0.0"])) == ["12.4.0", "12.9.1"]


@pytest.mark.parametrize("version", ["3.14", "3.15"])
def test_newer_pythons_need_no_extension_that_lacks_free_threaded_wheels(version):
    """No marker tells a free-threaded Python from the usual one, and its wheels come late."""
    needs = map(Requirement, PROJECT["dependencies"])
    names = {need.name for need in needs if need.marker is None or need.marker.evaluate({"python_version": version})}
    pure_python = {"filelock", "loky", "platformdirs", "pyelftools", "tqdm"}
    # It has wheels for 3.14t, and from 3.15 one wheel for the stable ABI of every free-threaded Python.
    has_those_wheels = {"pycxxfilt"}
    assert {name for name in names if not name.startswith("cuda-")} <= pure_python | has_those_wheels
