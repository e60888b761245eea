import os
import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, settings
from support import DRIVER, HAS_GPU, tool

import cudalink

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

FIRST_RELEASE = "56495d9"
SECOND_RELEASE = "9ecd034"
THIRD_RELEASE = "d77a3cd"
FOURTH_RELEASE = "86d9c18"
POSIX_FIXTURES = {
    "driver_of",
    "failing_driver",
    "first_release",
    "fourth_release",
    "german",
    "second_release",
    "third_release",
    "two_gpus",
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if os.name != "posix" and (item.get_closest_marker("posix") or POSIX_FIXTURES.intersection(item.fixturenames)):
        pytest.skip("needs POSIX")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_home(tmp_path_factory):
    """The tests neither fill nor clear the user's own precompiled headers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("CUDALINK_", "NVCC_", "CPATH", "CPLUS_"))]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    yield
    cudalink.set_default_cache(None)


def _stand_in_driver(file, tmp_path_factory):
    if DRIVER or not shutil.which("cc"):
        pytest.skip("needs a C compiler and no real driver")
    folder = tmp_path_factory.mktemp("driver")
    source = os.path.join(os.path.dirname(__file__), "data", file)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", source], check=True
    )
    return lambda major, minor: {"LD_LIBRARY_PATH": folder, "DRIVER_VERSION": 1000 * major + 10 * minor}


@pytest.fixture(scope="session")
def driver_of(tmp_path_factory):
    """The environment for a process that sees a driver of a given version and no GPU: a state that can't be had."""
    return _stand_in_driver("driver.c", tmp_path_factory)


@pytest.fixture(scope="session")
def two_gpus(tmp_path_factory):
    """The same, with two GPUs of different architectures."""
    return _stand_in_driver("two_gpus.c", tmp_path_factory)


@pytest.fixture(scope="session")
def failing_driver(tmp_path_factory):
    """The same, with a cuInit that returns the status in the variable INIT_STATUS."""
    return _stand_in_driver("failing_driver.c", tmp_path_factory)


def _environment_of(commit, tmp_path_factory):
    """The environment for a process that imports the cudalink of a commit, taken from the repository's history."""
    repository = os.path.dirname(os.path.dirname(__file__))
    if not os.path.exists(os.path.join(repository, ".git")):
        pytest.skip("needs the repository's history")
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "-C", repository, "archive", commit, "src"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder / "src"), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """The environment for a process that imports cudalink 0.1.0."""
    return _environment_of(FIRST_RELEASE, tmp_path_factory)


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    """The environment for a process that imports cudalink 0.2.0."""
    return _environment_of(SECOND_RELEASE, tmp_path_factory)


@pytest.fixture(scope="session")
def third_release(tmp_path_factory):
    """The environment for a process that imports cudalink 0.3.0."""
    return _environment_of(THIRD_RELEASE, tmp_path_factory)


@pytest.fixture(scope="session")
def fourth_release(tmp_path_factory):
    """The environment for a process that imports cudalink 0.4.0."""
    return _environment_of(FOURTH_RELEASE, tmp_path_factory)


@pytest.fixture(scope="session")
def can_fix_addresses():
    """Whether a process may turn off address randomisation, without which no PCH outlives its process."""
    if not shutil.which("setarch"):
        return False
    return subprocess.run(["setarch", "-R", "true"], capture_output=True).returncode == 0


@pytest.fixture(scope="session")
def german(tmp_path_factory):
    """The environment for a process that can switch to de_DE.UTF-8, which has a decimal comma."""
    folder = tmp_path_factory.mktemp("locale")
    if not os.path.exists("/usr/share/i18n/locales/de_DE"):
        pytest.skip("needs the locale sources, which Debian has in the package 'locales'")
    subprocess.run(["localedef", "-i", "de_DE", "-f", "UTF-8", folder / "de_DE.UTF-8"], check=True)
    return {"LOCPATH": folder}


@pytest.fixture(scope="session")
def nvcc(tmp_path_factory):
    """Compile a source with the real nvcc, once, and return the output's path."""
    folder, made = tmp_path_factory.mktemp("nvcc"), {}

    def run(source, suffix, *flags):
        if (source, suffix, flags) not in made:
            path = folder / f"unit{len(made)}.cu"
            path.write_text(source)
            output = made[source, suffix, flags] = path.with_suffix(suffix)
            subprocess.run([tool("nvcc"), *flags, path, "-o", output], check=True, capture_output=True)
        return made[source, suffix, flags]

    return run
