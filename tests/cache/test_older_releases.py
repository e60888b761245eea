"""Which entries of earlier versions are served. `test_released.py` has those that the releases themselves write."""

import pathlib
from dataclasses import replace

import pytest
from support import (
    KERNEL,
    NVRTC,
    TEMPLATE,
    USES_VALUE,
    build,
    link,
    needs,
    needs_cub,
    needs_link,
    plan_of,
    program,
    ptx,
)

from cudalink import CompileError, CUDAError, ObjectCode
from cudalink.arch import Arch
from cudalink.backends import nvrtc
from cudalink.backends.base import Result
from cudalink.cache import entry, older_releases
from cudalink.cpp.manifest import Manifest
from cudalink.pipeline import running
from cudalink.toolchain import driver, process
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


def is_served(monkeypatch, source, version=3, **options):
    store = InMemoryProgramCache()
    with monkeypatch.context() as patch:
        patch.setattr(entry, "VERSION", version)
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
    ],
)
def test_an_entry_that_had_no_pch_is_served(monkeypatch, opening, options):
    assert is_served(monkeypatch, f"{opening}\n{KERNEL}", **options)


@pytest.mark.parametrize(
    ("opening", "options"),
    [
        ('#include "heavy.h"', {}),
        ('#include "light.h"\n#include "skips.h"', {}),
        ('#include "many.h"', {}),
        ('#include "light.h"', {"pre_include": "heavy.h"}),
        ("#include <given.h>", {"headers": {"given.h": BULK}}),
        pytest.param("#include <cuda/std/type_traits>", {}, marks=needs_cub),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_entry_that_may_have_had_a_pch_is_not_served(monkeypatch, opening, options):
    assert is_served(monkeypatch, f"{opening}\n{KERNEL}", **options) != HAD_A_PCH


@pytest.mark.parametrize("version", [1, 3, 4, entry.VERSION])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (f"#include <stdint.h>\n{KERNEL}", {}),
        (USES_VALUE, {"define_macro": "VALUE=INT_MAX"}),
        (f"{KERNEL}\nint main() {{}}", {"skip_host_code": True}),
        (KERNEL, {"skip_host_code": True}),
    ],
    ids=["standard header", "implicit header", "host code", "no host code"],
)
def test_an_entry_that_skipped_host_code_or_read_a_standard_header_is_built_again(
    monkeypatch, version, source, options
):
    assert is_served(monkeypatch, source, version, **options) == (version == entry.VERSION)


def test_any_other_entry_of_version_4_is_served(monkeypatch):
    assert is_served(monkeypatch, f'#include "heavy.h"\n{KERNEL}', 4)


def test_a_whole_file_never_gets_the_result_of_the_same_text_compiled_plainly():
    store = InMemoryProgramCache()
    build(KERNEL, cache=store)
    build(KERNEL, cache=store, skip_host_code=True)
    assert store.hits == 0


class TestWholeFileInAnOldBundle:
    """The old bundle has other code than a compile gives now."""

    OLD = KERNEL.replace("42", "7") + TEMPLATE

    def record(self, monkeypatch, path, source, names=(), **options):
        def compile_old_text(job, *arguments, run=running.run_job):
            return run(replace(job, sources=(job.sources[0]._replace(data=self.OLD.encode()),)), *arguments)

        with monkeypatch.context() as patch, record_bundle(path):
            patch.setattr(entry, "VERSION", 4)
            patch.setattr(running, "run_job", compile_old_text)
            return build(source, names=names, skip_host_code=True, **options).code

    def test_it_is_built_again_unless_a_miss_is_forbidden(self, monkeypatch):
        old = self.record(monkeypatch, "old", KERNEL)
        monkeypatch.setenv("CUDALINK_ON_MISS", "warn")
        with pytest.warns(RuntimeWarning, match="an earlier version of cudalink recorded it"):
            assert build(KERNEL, cache=Bundle("old"), skip_host_code=True).code != old
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        assert build(KERNEL, cache=Bundle("old"), skip_host_code=True).code == old

    def test_it_does_not_hide_an_error(self, monkeypatch):
        self.record(monkeypatch, "old", USES_VALUE)
        with pytest.raises(CompileError, match="VALUE"):
            build(USES_VALUE, cache=Bundle("old"), skip_host_code=True)

    def test_recording_again_replaces_it(self, monkeypatch):
        old = self.record(monkeypatch, "b", KERNEL)
        with record_bundle("b"):
            new = build(KERNEL, skip_host_code=True)
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        assert build(KERNEL, cache=Bundle("b"), skip_host_code=True).code == new.code != old

    def test_it_gives_way_to_a_later_bundle(self, monkeypatch):
        self.record(monkeypatch, "old", KERNEL)
        with record_bundle("new"):
            new = build(KERNEL, skip_host_code=True)
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        assert build(KERNEL, cache=[Bundle("old"), Bundle("new")], skip_host_code=True) == new

    def test_it_gives_way_to_a_build_with_fewer_instances(self, monkeypatch):
        with record_bundle("b"):
            new = build(KERNEL + TEMPLATE, names=["fill<1>"], skip_host_code=True)
        self.record(monkeypatch, "b", KERNEL + TEMPLATE, ["fill<1>", "fill<2>"])
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        assert build(KERNEL + TEMPLATE, names=["fill<1>"], cache=Bundle("b"), skip_host_code=True) == new

    def test_it_is_no_stand_in_for_a_gpu_that_is_newer_than_the_compiler(self, monkeypatch):
        newest = nvrtc.supported_archs()[-1]
        monkeypatch.setenv("CUDALINK_ARCH", f"compute_{newest}")
        old = self.record(monkeypatch, "old", KERNEL, arch=None, target="ptx")
        monkeypatch.delenv("CUDALINK_ARCH")
        monkeypatch.setattr(driver, "device_arch", lambda: Arch(150))
        with pytest.warns(RuntimeWarning, match="sm_150"):
            assert build(KERNEL, "ptx", cache=Bundle("old"), arch=None, skip_host_code=True).code != old


def test_a_miss_says_that_an_earlier_release_built_it(monkeypatch):
    store = InMemoryProgramCache()
    with monkeypatch.context() as patch:
        patch.setattr(entry, "VERSION", 4)
        build(KERNEL, cache=store, skip_host_code=True)
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    with pytest.raises(CUDAError, match="an earlier version of cudalink built it"):
        build(KERNEL, cache=store, skip_host_code=True)


def test_an_entry_that_reaches_into_a_package_is_not_served(monkeypatch):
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
    monkeypatch.setattr(process, "has_decimal_comma", lambda: has_comma)
    job = plan_of(program(KERNEL, **options)).job
    assert older_releases.can_trust(1, job, Result(b"code"), None) == is_trusted
