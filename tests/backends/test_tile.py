"""Tile C++: kernels that NVRTC compiles to Tile IR, and that tileiras assembles into a cubin."""

import os
import shutil

import pytest
from support import KERNEL, NVRTC, build, needs, program, python

from cudalink import CompileError, InputError, NVRTCError, ToolchainError, compile_many
from cudalink.bundles.writing import rows_in
from cudalink.toolchain import toolkit
from cudalink.utils import InMemoryProgramCache, record_bundle

TWICE = """#include <cuda_tile.h>
namespace ct = cuda::tiles;
template <int N> __tile_global__ void twice(const float *in, float *out) {
    auto i = ct::iota<ct::tile<int, ct::shape<N>>>() + int(ct::bid().x) * N;
    ct::store(out + i, ct::load(in + i) + ct::load(in + i));
}
"""
NAMES = ["twice<64>"]
LOWERED = "_Z5twiceILi64EEvPKfPf"
AS_FLAGS = {"extra_flags": ["--enable-tile"], "std": "c++20"}
needs_tile = needs(NVRTC >= (13, 3) and toolkit.find_tileiras(), "the tile extra")


@needs_tile
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_90a", "sm_120"])
def test_a_tile_kernel_by_its_name_expression(arch):
    code = build(TWICE, names=NAMES, arch=arch, tile=True)
    assert (code.info.kernels, code.symbol_mapping) == ((LOWERED,), {NAMES[0]: LOWERED.encode()})
    assert code.info.arch.rstrip("a") == arch.rstrip("a")


@needs_tile
def test_a_recording_for_a_virtual_architecture_has_no_ptx_of_it(monkeypatch):
    monkeypatch.setenv("CUDALINK_ARCH", "compute_80")
    with record_bundle("b"):
        build(TWICE, names=NAMES, arch=None, tile=True)
    assert [stored.read().note.target for stored in rows_in("b") if stored.row.size] == ["cubin"]


@needs_tile
def test_the_flag_a_batch_and_another_toolkit_in_the_environment_change_nothing(monkeypatch):
    expected = build(TWICE, names=NAMES, tile=True)
    monkeypatch.setenv("CUDA_HOME", os.getcwd())
    assert build(TWICE, names=NAMES, **AS_FLAGS) == expected
    assert compile_many([(program(TWICE, tile=True), NAMES)], "cubin") == [expected]
    assert b".debug_line" in build(TWICE, names=NAMES, tile=True, debug=True).code


@needs_tile
@pytest.mark.parametrize("options", [{"tile": True}, AS_FLAGS], ids=str)
def test_tile_kernels_are_never_dropped(options):
    with pytest.raises(InputError, match=rf"tile kernels \({LOWERED}\) and ordinary ones \(store\)"):
        build(TWICE + KERNEL, names=NAMES, **options)
    for target in ("ptx", "ltoir"):
        with pytest.raises(InputError, match=f"'{target}' cannot hold"):
            build(TWICE, target, names=NAMES, **options)
    with pytest.raises(InputError, match="need sm_80"):
        build(TWICE, names=NAMES, arch="sm_75", **options)
    assert build(KERNEL, **options).info.kernels == ("store",)


@needs_tile
def test_the_two_halves_of_a_mixed_source():
    assert build(TWICE + KERNEL, names=NAMES, tile=True, extra_flags="--tile-only").info.kernels == (LOWERED,)
    assert build(TWICE + KERNEL, tile=True, extra_flags="--simt-only").info.kernels == ("store",)


@needs_tile
def test_what_the_first_release_stored_without_its_tile_kernels_is_not_served(first_release, monkeypatch):
    compile_it = """
        flags = dict(extra_flags=["--enable-tile"], std="c++20")
        print(program(sys.argv[1], **flags).compile("cubin", ["twice<64>"]).info.kernels)
    """
    assert python(compile_it, TWICE, CUDALINK_CACHE_DIR="cache", **first_release) == "()"
    monkeypatch.setattr(toolkit, "find_tileiras", lambda: None)
    monkeypatch.setenv("CUDALINK_CACHE_DIR", "cache")
    with pytest.raises(ToolchainError, match=r"tileiras, was not found.*cudalink\[tile\]"):
        build(TWICE, names=NAMES, **AS_FLAGS)


@needs(NVRTC >= (13, 3), "an NVRTC that knows tiles")
@pytest.mark.parametrize("options", [{}, {"std": "c++20"}, {"std": "c++20", "disable_warnings": True}], ids=str)
@pytest.mark.parametrize("source", [TWICE, "__tile_global__ void idle() {}"], ids=["header", "bare"])
def test_without_the_option_the_error_names_it(source, options):
    with pytest.raises(NVRTCError, match="tile=True"):
        build(source, **options)


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("__device__ int twice(int x) { return 2 * x; }", "twice"),
        ("template <class T> __device__ T twice(T x) { return 2 * x; }", "twice<int>"),
        ("int twice(int x) { return 2 * x; }", "&twice"),
    ],
)
def test_naming_a_device_function_is_not_taken_for_tile_code(source, name):
    with pytest.raises(NVRTCError, match=f"'{name}' names a function that is not a kernel. Mark it") as caught:
        build(source, names=[name])
    assert "Tile" not in str(caught.value)


@needs(NVRTC >= (13, 3), "an NVRTC that knows tiles")
@pytest.mark.parametrize("options", [{}, {"disable_warnings": True}], ids=str)
def test_naming_a_tile_kernel_without_the_option(options):
    with pytest.raises(NVRTCError, match="This is Tile C.*tile=True"):
        build("__tile_global__ void idle() {}", names=["idle"], **options)


@needs(NVRTC >= (13, 3), "an NVRTC that knows tiles")
def test_a_tile_kernel_that_became_a_plain_function_warns():
    with pytest.warns(RuntimeWarning, match="tile=True"):
        build("__tile_global__ void idle() {}", device_as_default_execution_space=True)


@needs_tile
@pytest.mark.parametrize(
    ("options", "says"), [({"max_register_count": 32}, "no effect"), ({"arch": "sm_100f"}, "sm_100 alone")], ids=str
)
def test_options_that_do_not_reach_the_assembler_warn(options, says):
    with pytest.warns(RuntimeWarning, match=says):
        build(TWICE, names=NAMES, tile=True, **options)


@needs_tile
def test_the_assemblers_build_is_in_the_key(tmp_path, monkeypatch):
    store = InMemoryProgramCache()
    assert build(TWICE, names=NAMES, tile=True, cache=store) == build(TWICE, names=NAMES, tile=True, cache=store)
    assert (store.hits, store.misses) == (1, 1)
    folder = tmp_path / "nvidia" / "cu13" / "bin"
    folder.mkdir(parents=True)
    shutil.copy("/bin/false", folder / "tileiras")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CompileError, match=f"(?s)failed with status 1.*{folder}"):
        build(TWICE, names=NAMES, tile=True, cache=store)


@needs(NVRTC < (13, 3), "an older NVRTC")
def test_an_older_nvrtc_says_what_it_needs():
    with pytest.raises(NVRTCError, match=r"tile .* needs CUDA 13\.3"):
        build(TWICE, tile=True)
