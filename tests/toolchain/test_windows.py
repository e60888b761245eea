"""Behaviour that needs special handling on Windows. The tests hold on every platform, so they run everywhere."""

import io
import os
import pathlib
import threading

import pytest
from support import USES_VALUE, build, needs, needs_link, python

from cudalink.toolchain import libraries
from cudalink.utils import FileStreamProgramCache, InMemoryProgramCache


@pytest.mark.parametrize("folder", ["é ü", "漢字"])
@pytest.mark.parametrize("through", ["include_path", "extra_flags", "name", "pre_include"])
def test_paths_beyond_ascii(tmp_path, folder, through):
    header = tmp_path / folder / "v.h"
    header.parent.mkdir()
    given = {"name": header.with_name("kérnel.cu"), "pre_include": header, "extra_flags": ["-I", header.parent]}
    options = {through: given.get(through, header.parent)}
    source = ("" if through == "pre_include" else '#include "v.h"\n') + USES_VALUE
    store = InMemoryProgramCache()
    for value in (1001, 1002, 1001):
        header.write_text(f"#define VALUE {value}\n__device__ void warns() {{ int unused; }}")
        logs = io.StringIO()
        assert b"%d" % value in build(source, "ptx", cache=store, logs=logs, **options).code
        assert f"{header}(2)" in logs.getvalue()
    assert store.hits == 1


def test_a_temporary_folder_beyond_ascii(tmp_path):
    (tmp_path / "témp 漢").mkdir()
    pathlib.Path("v.h").write_text("#define VALUE 1")
    script = """
        store = InMemoryProgramCache()
        for _ in range(2):
            program('#include "v.h"\\n' + USES_VALUE).compile("ptx", cache=store)
        print(store.hits)
    """
    assert python(script, TMPDIR=tmp_path / "témp 漢") == "1"


@needs_link
@needs(libraries.require("nvrtc").found_via == libraries.FROM_WHEEL, "NVRTC from a wheel")
def test_a_warm_process_loads_no_library():
    script = """
        from cudalink.toolchain import libraries
        Linker(program("#include <cuda_fp16.h>\\n" + KERNEL).compile("ltoir")).link("cubin")
        print(sorted(name for name in ("nvrtc", "nvJitLink") if libraries._find_in_process(name)))
    """
    assert [python(script, CUDALINK_CACHE_DIR="cache") for _ in range(2)] == ["['nvJitLink', 'nvrtc']", "[]"]


def test_an_entry_that_is_open_elsewhere():
    store = FileStreamProgramCache("cache")
    key = bytes(32)
    store[key] = b"old"
    with open(store._layout.file(key.hex()), "rb") as reader:
        store[key] = b"new"
        assert store[key] == (b"old" if os.name == "nt" else b"new")
        store.clear()
        threading.Timer(0.02, reader.close).start()
        store[key] = b"newer"
    assert store[key] == b"newer"
