"""`cudalink.environment()`, on each toolchain and on machines that lack parts."""

import dataclasses
import json

import pytest
from support import DRIVER, NVJITLINK, NVRTC, bare_python, python

import cudalink
from cudalink import InputError, InputTypeError, Linker
from cudalink.cli import main
from cudalink.linker import choose_backend


def test_the_fields_are_what_choose_backend_takes():
    found = cudalink.environment()
    assert (found.nvrtc, found.nvjitlink, found.driver) == (NVRTC, NVJITLINK, DRIVER)
    assert {"sm_80", "sm_90"} <= set(found.archs)
    assert choose_backend(found.driver_major, found.nvjitlink, False, False) == Linker.which_backend()
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.nvrtc = None


def test_doctor_prints_it(capsys):
    found = cudalink.environment()
    main(["doctor"])
    assert capsys.readouterr().out == f"{found}\n"
    assert cudalink.__version__ in str(found).splitlines()[0]
    main(["doctor", "--json"])
    listed = json.loads(capsys.readouterr().out)["problems"]
    assert found.problems == tuple(f"{one['problem']} Fix: {one['fix']}" for one in listed)


def test_with_a_driver_and_without_starting_it(driver_of):
    script = """
        warnings.simplefilter("error")
        found = cudalink.environment()
        print(found.driver, found.driver_major, cudalink.toolchain.driver.has_started())
    """
    assert python(script, **driver_of(12, 4)) == "(12, 4) 12 False"


def test_with_nothing_installed(tmp_path):
    script = (
        "import cudalink; e = cudalink.environment(); print(e.nvrtc, e.nvjitlink, e.archs, *e.problems, e, sep='|')"
    )
    done = bare_python("-Werror", "-c", script, cwd=tmp_path)
    assert done.stdout.startswith("None|None|()|"), done.stderr
    assert "cuda-bindings not found. Fix: pip install" in done.stdout
    assert "broken" not in done.stdout


@pytest.mark.parametrize("variable", ["CUDALINK_CACHE_URL", "CUDALINK_CACHE_DIR", "CUDALINK_BUNDLE"])
def test_a_bug_report_has_the_variables_but_no_password(monkeypatch, variable):
    monkeypatch.setenv("CUDALINK_ARCH", "sm_80")
    monkeypatch.setenv(variable, "redis://:hunter2@127.0.0.1:1/0")
    text = str(cudalink.environment())
    assert "CUDALINK_ARCH=sm_80" in text
    assert f"{variable}=(not shown)" in text
    assert "hunter2" not in text


@pytest.mark.parametrize(
    ("driver_major", "probe", "error", "message"),
    [
        (12040, (12, 4), InputError, "cuDriverGetVersion: pass 12"),
        (580, (12, 4), InputError, "nvidia-smi"),
        (0, (12, 4), InputError, "None for no driver"),
        ((12, 4), (12, 4), InputTypeError, "driver_major takes"),
        (12.4, (12, 4), InputTypeError, "driver_major takes"),
        (True, (12, 4), InputTypeError, "driver_major takes"),
        (12, "12.4", InputTypeError, r"takes \(major, minor\)"),
        (12, 12040, InputTypeError, r"takes \(major, minor\)"),
        (12, ("12", "4"), InputTypeError, r"takes \(major, minor\)"),
        (12, (12,), InputTypeError, r"takes \(major, minor\)"),
        (12, (12040, 0), InputError, r"takes \(major, minor\)"),
    ],
)
def test_choose_backend_explains_an_argument_of_the_wrong_kind(driver_major, probe, error, message):
    with pytest.raises(error, match=message):
        choose_backend(driver_major, probe, False, False)
