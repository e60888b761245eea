"""The rarer conditions under which the cache, a bundle or a PCH refuses, misses or falls back."""

import contextlib
import importlib.util
import io
import json
import logging
import os
import pathlib
import sqlite3
import struct

import pytest
from support import KERNEL, NVRTC, USES_VALUE, build, link, needs, needs_link, needs_nvfatbin, program

from cudalink import CUDAError, InputError, ToolchainError, compile_many, make_fatbin
from cudalink.backends import nvrtc
from cudalink.bundles import file as bundle_file
from cudalink.bundles.writing import rows_in
from cudalink.cache import entry
from cudalink.cpp.manifest import Manifest
from cudalink.formats.image import Damaged
from cudalink.pch import automatic, opening, worker
from cudalink.pch.worker import BareWorker
from cudalink.toolchain import libraries
from cudalink.utils import Bundle, FileStreamProgramCache, InMemoryProgramCache, RedisProgramCache, record_bundle

WITH_HEADER = f'#include "v.h"\n{USES_VALUE}'


@pytest.fixture(autouse=True)
def _header():
    pathlib.Path("v.h").write_text("#define VALUE 1\n")


class TestCache:
    def test_an_entry_of_a_later_version_is_a_miss(self, monkeypatch):
        cache = InMemoryProgramCache()
        with monkeypatch.context() as patch:
            patch.setattr(entry, "VERSION", 99)
            build(KERNEL, cache=cache)
        build(KERNEL, cache=cache)
        assert cache.hits == 0

    def test_a_list_of_manifests_in_the_place_of_a_result_is_a_miss(self):
        cache = {}
        build(WITH_HEADER, cache=cache)
        cache.update({key: entry.encode_manifests(key, []) for key in cache if entry.decode(key, cache[key]).result})
        assert build(WITH_HEADER, cache=cache) == build(WITH_HEADER)

    def test_a_result_that_could_not_be_written_is_not_listed(self):
        class RefusesResults(dict):
            def __setitem__(self, key, value):
                if entry.decode(key, value).result:
                    raise OSError("too large")
                super().__setitem__(key, value)

        with pytest.warns(RuntimeWarning, match="too large"):
            build(WITH_HEADER, cache=(cache := RefusesResults()))
        assert cache == {}

    def test_a_folder_that_a_macro_spells_in_full_does_not_move(self, tmp_path):
        for name in ("old", "new"):
            (tmp_path / name).mkdir()
            (tmp_path / name / "v.h").write_text("#define VALUE 1\n")
        cache = InMemoryProgramCache()
        source, macro = f"#include HEADER\n{USES_VALUE}", f'HEADER="{tmp_path}/old/v.h"'
        build(source, cache=cache, define_macro=macro, include_path=tmp_path / "old")
        (tmp_path / "old/v.h").write_text("#define VALUE 2\n")
        options = {"define_macro": macro, "include_path": tmp_path / "new"}
        assert build(source, cache=cache, **options) == build(source, **options)

    @needs(NVRTC >= (13, 3), "an NVRTC with headers of its own")
    def test_nvrtcs_own_headers_are_in_the_key(self, tmp_path):
        cache = InMemoryProgramCache()
        build(KERNEL, cache=cache, include_path="inc")
        build(KERNEL, cache=cache, include_path="inc", use_bundled_headers=tmp_path / "bundled")
        assert cache.hits == 0

    @needs_link
    def test_a_finished_cubin_is_neither_looked_up_nor_recorded(self):
        cubin, cache = build(KERNEL), InMemoryProgramCache()
        with record_bundle("b"):
            assert link(cubin, cache=cache).code == cubin.code
        bundle = Bundle("b")
        assert link(cubin, cache=bundle).code == cubin.code
        assert (cache.misses, bundle.misses, os.path.getsize("b")) == (0, 0, len(bundle_file.head_for([])))

    @pytest.mark.parametrize("damage", ["DELETE FROM entries", "UPDATE total SET size = 99, copy = 99"])
    def test_an_index_that_contradicts_itself_is_rebuilt(self, damage):
        cache = FileStreamProgramCache("cache", max_size_bytes=100)
        cache["first"] = bytes(60)
        with contextlib.closing(sqlite3.connect(cache._layout.database, isolation_level=None)) as index:
            index.execute(damage)
        cache["second"] = bytes(70)
        assert (len(cache), cache["second"]) == (1, bytes(70))

    def test_an_entry_that_cannot_be_replaced_is_an_error(self, mocker):
        cache = FileStreamProgramCache("cache")
        cache["key"] = b"old"
        mocker.patch("os.replace", side_effect=PermissionError)
        with contextlib.nullcontext() if os.name == "nt" else pytest.raises(PermissionError):
            cache["key"] = b"new"

    def test_a_store_takes_cuda_cores_code(self):
        cache, code = InMemoryProgramCache(), build(KERNEL)
        cache["key"] = code.to_cuda_core()
        assert cache["key"] == code.code

    def test_a_password_in_the_path_of_a_url_is_refused_unshown(self):
        with pytest.raises(InputError, match="Percent-encode") as raised:
            RedisProgramCache("redis://localhost/secret@host/0")
        assert "secret" not in str(raised.value)

    def test_redis_needs_its_package(self, monkeypatch):
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
        with pytest.raises(ToolchainError, match="needs redis-py"):
            RedisProgramCache("redis://localhost/0")

    def test_a_compile_whose_headers_are_not_listed_is_not_stored(self):
        build(WITH_HEADER, cache=(cache := {}), extra_flags=["-Xcudafe=--display_error_number"])
        assert cache == {}

    def test_a_failed_compile_is_not_run_twice(self, mocker):
        compiles = mocker.spy(nvrtc, "compile_job")
        for flags in ([], ["-Xcudafe=--display_error_number"]):
            with pytest.raises(CUDAError):
                build(f"{WITH_HEADER}\n#error", extra_flags=flags)
        assert compiles.call_count == 2


class TestBundles:
    @pytest.fixture
    def recorded(self):
        with record_bundle("b"):
            build(KERNEL)
        return pathlib.Path("b").read_bytes()

    @pytest.mark.parametrize(
        ("damage", "says"),
        [
            (lambda data: data[:10], "is not a cudalink bundle"),
            (lambda data: data[:-1], "is truncated"),
            (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "the checksum of an entry is wrong"),
            (lambda data: data[:8] + struct.pack("<Q", 1 << 40) + data[16:], "over the limit"),
        ],
    )
    def test_damage_is_named(self, recorded, damage, says):
        file = io.BytesIO(damage(recorded))
        with pytest.raises(Damaged, match=says):
            [bundle_file.read_value(file, row) for row in bundle_file.read_index(file).rows()]

    @pytest.mark.parametrize("encode", [lambda key, result: b"junk", lambda key, _: entry.encode_manifests(key, [])])
    def test_an_entry_that_is_no_result_is_a_miss(self, monkeypatch, encode):
        with monkeypatch.context() as patch, record_bundle("b"):
            patch.setattr(entry, "encode_result", encode)
            build(KERNEL)
        with pytest.warns(RuntimeWarning, match="has an entry that this cudalink cannot read"):
            assert build(KERNEL, cache=Bundle("b")) == build(KERNEL)

    def test_a_build_that_writes_files_is_not_asked_for(self, recorded, monkeypatch):
        monkeypatch.setenv("CUDALINK_ON_MISS", "error")
        with pytest.raises(CUDAError, match="no bundle can have it, because time"):
            build(KERNEL, cache=Bundle("b"), time="times.csv")

    def test_the_folder_has_to_exist_and_the_file_may_be_empty(self):
        with pytest.raises(InputError, match="in a folder that exists"), record_bundle("absent/b"):
            pass
        pathlib.Path("b").touch()
        with record_bundle("b"):
            build(KERNEL)
        build(KERNEL, cache=(bundle := Bundle("b")))
        assert bundle.hits == 1

    def test_the_standard_headers_are_not_in_its_manifests(self):
        with record_bundle("b"):
            build(f"#include <stdint.h>\n{WITH_HEADER}")
        (stored,) = rows_in("b")
        assert list(Manifest.unpack(stored.read().value.manifest).files) == ["v.h"]

    @needs_nvfatbin
    def test_a_fatbin_of_an_earlier_release_is_recorded_again(self, monkeypatch):
        with monkeypatch.context() as patch, record_bundle("b"):
            patch.setattr(entry, "VERSION", 3)
            first = make_fatbin(build(KERNEL))
        with record_bundle("b"):
            assert make_fatbin(build(KERNEL), cache=Bundle("b")) == first

    def test_with_no_bundle_an_error_does_not_speak_of_one(self, mocker):
        code = build(KERNEL)
        mocker.patch("cudalink.backends.nvfatbin.NvFatbin.run", side_effect=ToolchainError("It is not installed."))
        with pytest.raises(ToolchainError, match="^It is not installed"):
            make_fatbin(code)


@needs(NVRTC >= (12, 9), "an NVRTC with PCH")
class TestPch:
    @pytest.fixture
    def told(self, caplog):
        """Compile with pch=True, compare the result with a plain compile's, and say what was done."""
        caplog.set_level(logging.DEBUG, "cudalink.pch")

        def run(source=WITH_HEADER, names=(), **options):
            caplog.clear()
            assert build(source, names=names, pch=True, **options) == build(source, names=names, **options)
            return caplog.text

        return run

    @pytest.fixture
    def change_flags(self, monkeypatch):
        """Have a function change the flags that a worker gets."""
        compile_job = BareWorker.compile
        return lambda change: monkeypatch.setattr(
            BareWorker, "compile", lambda worker, job, flags=(): compile_job(worker, job, change(flags))
        )

    @pytest.mark.parametrize("step", ["--create-pch", "--use-pch"])
    def test_with_no_list_of_headers_none_is_used(self, told, change_flags, step):
        change_flags(lambda flags: [flag for flag in flags if flag != "-Xcudafe=-H" or step not in flags[0]])
        assert "did not list the headers" in told(define_macro=f"STEP={step}", std="c++20")

    def test_with_no_message_from_nvrtc_none_is_used(self, told, change_flags):
        change_flags(lambda flags: [flag.replace("messages=true", "messages=false") for flag in flags])
        assert "without a PCH" in told(std="c++14")

    def test_a_worker_with_another_nvrtc_is_replaced(self, told, monkeypatch):
        told()
        library = libraries.require("nvrtc")
        monkeypatch.setattr(libraries, "require", lambda name: library._replace(build="another"))
        assert "the worker has another NVRTC" in told()
        assert "made a PCH" in told()

    def test_a_record_of_another_version_is_dropped(self, told):
        os.mkdir("mine")
        told(pch_dir="mine")
        (record,) = pathlib.Path("mine").glob("*/*.json")
        record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 2}))
        assert "made a PCH" in told(pch_dir="mine")

    def test_a_name_with_no_symbol_is_left_to_a_plain_compile(self, told, monkeypatch):
        ask = BareWorker._ask

        def without_symbols(worker, task):
            answer = ask(worker, task)
            return answer | {"status": 9, "status_name": "NVRTC_ERROR"} if task and task["expressions"] else answer

        monkeypatch.setattr(BareWorker, "_ask", without_symbols)
        assert "without a PCH" in told(names=["store"])

    @pytest.mark.parametrize("rest", ["#line 5\n#include <b>\n", "#pragma nv_hdrstop\n#include <b>\n", "#include <b>"])
    def test_where_the_leading_includes_end(self, rest):
        assert opening.cuts_of(f"#include <a>\n{rest}".encode())[-1].prefix == b"#include <a>\n"

    @pytest.mark.parametrize("release", [None, (12, 8)])
    def test_an_older_nvrtc_is_named(self, release):
        assert automatic.why_no_pch_is_kept(release) == "it needs NVRTC 12.9 or newer"

    @pytest.mark.posix
    @pytest.mark.parametrize("answers", [[-1, 0, 0x40000], [0, -1, 0x40000]])
    def test_a_system_that_refuses_to_fix_addresses(self, mocker, answers):
        """Only a container's profile refuses it."""
        mocker.patch("ctypes.CDLL").return_value.personality.side_effect = answers
        assert not worker._fix_for_this_thread()

    def test_flags_for_the_front_end_keep_a_source_from_the_workers(self, mocker):
        pathlib.Path("v.h").write_text(f"#define VALUE 1\n// {'x' * (1 << 20)}\n")
        asks = mocker.spy(BareWorker, "_ask")
        variants = [program(WITH_HEADER, extra_flags=["-Xcudafe=--display_error_number", f"-DN={n}"]) for n in range(4)]
        assert len(compile_many(variants, "ptx", max_workers=1)) == 4
        assert asks.call_count == 0
