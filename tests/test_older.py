"""Which entries of version 3 are served. `test_released.py` has those that 0.2.0 itself writes."""

import pathlib

import pytest
from support import KERNEL, NVRTC, USES_VALUE, build, link, needs, needs_cub, needs_link, plan_of, program, ptx

from cudalink import ObjectCode
from cudalink.backends.base import Result
from cudalink.cache import entry, older
from cudalink.includes.manifest import Manifest
from cudalink.toolchain import numbers
from cudalink.utils import Bundle, InMemoryProgramCache, record_bundle

BULK = f"// {'x' * (1 << 20)}\n"
HAD_A_PCH = NVRTC >= (12, 9)


@pytest.fixture(autouse=True)
def _headers():
    for path, text in {
        "light.h": "",
        "heavy.h": BULK,
        "skips.h": '#if 0\n#include "heavy.h"\n#endif\n',
        "many.h": "".join(f'#include "many/{number}.h"\n' for number in range(150)),
        **{f"many/{number}.h": "" for number in range(150)},
        "site-packages/v.h": "",
    }.items():
        pathlib.Path(path).parent.mkdir(exist_ok=True)
        pathlib.Path(path).write_text(text)


def is_served(monkeypatch, source, **options):
    store = InMemoryProgramCache()
    with monkeypatch.context() as patch:
        patch.setattr(entry, "VERSION", 3)
        build(source, cache=store, **options)
    build(source, cache=store, **options)
    return store.hits == 1


@pytest.mark.parametrize(
    ("opening", "options"),
    [
        ("", {}),
        ('#include "light.h"', {}),
        ('struct First;\n#include "heavy.h"', {}),
        ("", {"pre_include": "heavy.h"}),
        ("#include <cmath>", {}),
    ],
)
def test_one_that_had_no_pch_is(monkeypatch, opening, options):
    assert is_served(monkeypatch, f"{opening}\n{KERNEL}", **options)


@pytest.mark.parametrize(
    ("opening", "options"),
    [
        ('#include "heavy.h"', {}),
        ('#include "light.h"\n#include "skips.h"', {}),
        ('#include "many.h"', {}),
        ('#include "light.h"', {"pre_include": "heavy.h"}),
        ("#include <given.h>", {"headers": {"given.h": BULK}}),
        pytest.param("#include <type_traits>", {}, marks=needs_cub),
    ],
    ids=lambda value: str(value)[:40],
)
def test_one_that_may_have_had_one_is_not(monkeypatch, opening, options):
    assert is_served(monkeypatch, f"{opening}\n{KERNEL}", **options) != HAD_A_PCH


def test_nor_is_one_that_reaches_into_a_package(monkeypatch):
    assert not is_served(monkeypatch, f'#include "site-packages/v.h"\n{KERNEL}')


@needs(HAD_A_PCH, "an NVRTC with PCH")
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("also_searched", [[], ["a.h"], ["b.h"], ["c.h"], ["d.h"]])
def test_recording_again_replaces_a_result_that_may_be_wrong(monkeypatch, is_open, also_searched):
    """A manifest that came through 0.2.0's PCH has more paths, which gives its result a row of its own."""
    source = f'#include "heavy.h"\n#define VALUE 1\n{USES_VALUE}'
    right, wrong = build(source).code, build(KERNEL).code
    encode, pack, more = entry.encode_result, Manifest.pack, dict.fromkeys(also_searched, b"")
    with monkeypatch.context() as patch, record_bundle("b"):
        patch.setattr(entry, "VERSION", 3)
        patch.setattr(entry, "encode_result", lambda key, result: encode(key, result._replace(code=wrong)))
        patch.setattr(Manifest, "pack", lambda self: pack(self._replace(searched=self.searched | more)))
        build(source)
    assert build(source, cache=Bundle("b")).code == wrong
    with record_bundle("b"):
        assert build(source, cache=Bundle("b") if is_open else None).code == right
    assert build(source, cache=Bundle("b")).code == right


@needs_link
def test_a_link_is_served_whatever_its_inputs_spell(monkeypatch):
    store, code = InMemoryProgramCache(), ObjectCode.from_ptx(ptx(name="__TIME__"))
    with monkeypatch.context() as patch:
        patch.setattr(entry, "VERSION", 3)
        link(code, cache=store)
    link(code, cache=store)
    assert store.hits == 1


@pytest.mark.parametrize(
    ("options", "has_comma", "is_trusted"),
    [({}, False, True), ({}, True, False), ({"ptxas_options": "-v"}, False, False), ({"tile": True}, False, False)],
)
def test_the_faults_of_the_first_release(monkeypatch, options, has_comma, is_trusted):
    monkeypatch.setattr(numbers, "has_decimal_comma", lambda: has_comma)
    job = plan_of(program(KERNEL, **options)).job
    assert older.can_trust(1, job, Result(b"code"), None) == is_trusted
