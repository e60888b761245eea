"""The README and the guides: every block runs, and prints what the page shows."""

import re
import shutil
import subprocess

import pytest
from manual import AVAILABLE, run_page, steps_of
from support import REPOSITORY, on_one_toolchain

GUIDES = sorted([*REPOSITORY.glob("docs/start/*.md"), *REPOSITORY.glob("docs/guides/*.md")])
PAGES = [REPOSITORY / "README.md", *GUIDES]
MOST_WORDS = 1000


def name_of(page):
    return page.stem


def pages_that_need(need):
    return [page for page in PAGES if re.search(f"# Needs .*{need}", page.read_text(encoding="utf-8"))]


@on_one_toolchain
@pytest.mark.posix
@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_prints_what_it_shows(page, tmp_path):
    steps = [step for step in steps_of(page) if not {"a GPU", "the network"} & set(step.needs)]
    run_page(steps, tmp_path)


@pytest.mark.gpu
@pytest.mark.posix
@pytest.mark.parametrize("page", pages_that_need("a GPU"), ids=name_of)
def test_a_page_prints_what_it_shows_on_a_gpu(page, tmp_path):
    steps = [step for step in steps_of(page) if "the network" not in step.needs]
    run_page(steps, tmp_path)
    if missing := {need for step in steps for need in step.needs if not AVAILABLE[need]}:
        pytest.skip(f"some blocks need {', '.join(sorted(missing))}")


@pytest.mark.skipif(not AVAILABLE["the network"], reason="downloads packages, so only nox runs it")
@pytest.mark.parametrize("page", pages_that_need("the network"), ids=name_of)
def test_a_page_installs_what_it_says(page, tmp_path):
    """The README starts inside a clone, and a guide has a clone in the folder `cudalink`."""
    clone = tmp_path if page.name == "README.md" else tmp_path / "cudalink"
    for name in subprocess.check_output(["git", "ls-files"], cwd=REPOSITORY, text=True).splitlines():
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, clone / name)
    run_page(steps_of(page), tmp_path)


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_a_guide_is_short(page):
    assert len(page.read_text(encoding="utf-8").split()) < MOST_WORDS
