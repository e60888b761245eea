import itertools
import json
import os

import pytest
from support import (
    KERNEL,
    NVJITLINK,
    NVRTC,
    build,
    link,
    linker,
    needs,
    needs_link,
    needs_no_driver,
    needs_nvjitlink,
    ptx,
    python,
)

from cudalink import InputError, Linker, ObjectCode, ToolchainError
from cudalink.linker import choose_backend
from cudalink.toolchain import libraries, wheels
from cudalink.typing import CompilerBackendType

VERSIONS = [None, *itertools.product((11, 12, 13, 14), range(10))]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("driver", [None, 11, 12, 13, 14])
def test_the_whole_table(driver):
    for version, has_ltoir, asked in itertools.product(VERSIONS, (False, True), (False, True)):
        if version is None or version < (12, 3):
            row = ("driver", "error")
        elif driver is None or driver >= version[0]:
            row = ("nvJitLink", "nvJitLink")
        else:
            row = ("driver", "error")
        if row[has_ltoir or asked] != "error":
            assert choose_backend(driver, version, has_ltoir, asked) is CompilerBackendType(row[has_ltoir or asked])
            continue
        with pytest.raises(RuntimeError, match="nvJitLink.*pip install") as caught:
            choose_backend(driver, version, has_ltoir, asked)
        assert version is None or f"{version[0]}.{version[1]}" in str(caught.value)
        assert driver is None or f"CUDA {driver}" in str(caught.value)


@pytest.mark.posix
def test_the_probe_runs_once_and_warns_once_across_threads():
    answers, warned, calls = json.loads(
        python("""
        import json
        from concurrent.futures import ThreadPoolExecutor
        from unittest import mock
        from cuda.bindings._internal import nvjitlink
        with warnings.catch_warnings(record=True, action="always") as caught, ThreadPoolExecutor(8) as pool:
            inspect = nvjitlink._inspect_function_pointer
            with mock.patch.object(nvjitlink, inspect.__name__, wraps=inspect) as spy:
                answers = set(pool.map(lambda _: Linker.which_backend(), range(16)))
        print(json.dumps([list(answers), [f"{w.category.__name__} {w.message}" for w in caught], spy.call_count]))
        """)
    )
    assert (answers, len(warned), calls) == ((["nvJitLink"], 0, 1) if NVJITLINK else (["driver"], 1, 1))
    expected = os.environ.get("EXPECTED_NVJITLINK", "")
    if NVJITLINK:
        assert "{}.{}".format(*NVJITLINK).startswith(expected)
    else:
        assert warned[0].startswith(f"RuntimeWarning libnvJitLink.so* is {expected}")


def test_other_failures_of_the_probe_propagate():
    assert "boom" == python("""
        from unittest import mock
        with mock.patch("cuda.bindings._internal.nvjitlink._inspect_function_pointer",
                        side_effect=RuntimeError("boom")):
            try:
                Linker.which_backend()
            except RuntimeError as error:
                print(error)
    """)


def test_the_version_in_the_file_is_the_one_that_the_library_reports():
    from_wheel = NVJITLINK and libraries.load("nvJitLink").found_via == libraries.FROM_WHEEL
    assert python("print(cudalink.toolchain.probe.expected_nvjitlink_version())") == str(
        NVJITLINK if from_wheel else None
    )


@needs_nvjitlink
def test_the_probe_runs_before_a_link_and_not_before_a_hit():
    code = """
        from unittest import mock
        from cudalink.toolchain import probe
        with mock.patch.object(probe, "_ask", wraps=probe._ask) as spy:
            Linker(ptx()).link("cubin", cache=FileStreamProgramCache("cache"))
        print(spy.call_count)
    """
    assert [python(code) for _ in range(2)] == ["1", "0"]


@needs_nvjitlink
@needs_no_driver
@pytest.mark.parametrize("call", ["Linker(ptx()).link('cubin')", "compile_many([Program(ptx().code, 'ptx')], 'cubin')"])
def test_the_probe_overrules_the_file(call):
    """No real library has a file and a probe that disagree, so the probe's answer is made up."""
    code = f"""
        from cudalink.toolchain import probe
        probe._ask = lambda: probe._ProbeResult(None)
        try:
            {call}
        except CUDAError as error:
            print(error)
    """
    assert "has to go to the driver's linker" in python(code, CUDALINK_ARCH=80)


@needs(all(wheels.find_library("nvJitLink", major, wheels.roots()) for major in (12, 13)), "CUDA 12 and 13 wheels")
def test_a_linker_chooses_again_after_another_nvjitlink_loads(driver_of):
    code = """
        import ctypes
        linker = Linker(ptx())
        print(repr(linker))
        ctypes.CDLL(sys.argv[1])
        try:
            linker.link("cubin")
        except ToolchainError as error:
            print(repr(linker), error)
    """
    before, after = python(code, wheels.find_library("nvJitLink", 13, wheels.roots()), **driver_of(12, 9)).split("\n")
    assert before == "<Linker backend='nvJitLink'>"
    assert after.startswith("<Linker backend='driver'> This link has to go to the driver's linker")


@needs(NVJITLINK is None, "no usable nvJitLink")
@needs_no_driver
def test_with_no_linker_at_all_errors_say_what_to_install():
    plain = linker(ObjectCode.from_ptx(ptx()))
    assert plain.backend == "driver"
    with pytest.raises(ToolchainError, match="pip install.*nvjitlink"):
        plain.link("cubin")
    with pytest.raises(ToolchainError, match="(?s)pip install.*nvjitlink.*fast.ltoir"):
        linker(build(KERNEL, "ltoir", name="fast.ltoir"))
    with pytest.raises(ToolchainError, match="pip install"):
        linker(ObjectCode.from_ptx(ptx()), backend="nvJitLink")


def test_overrides(monkeypatch):
    code = ObjectCode.from_ptx(ptx())
    assert linker(code, backend="driver").backend == "driver"
    with pytest.raises(ToolchainError, match="only nvJitLink can do LTO"):
        linker(build(KERNEL, "ltoir"), backend="driver")
    monkeypatch.setenv("CUDALINK_BACKEND", "DRIVER")
    assert Linker.which_backend() == linker(code).backend == "driver"
    monkeypatch.setenv("CUDALINK_BACKEND", "gold")
    with pytest.raises(InputError, match="CUDALINK_BACKEND"):
        linker(code)


@needs_nvjitlink
def test_a_linker_keeps_the_choice_that_it_was_made_with(monkeypatch):
    made_before = linker(ObjectCode.from_ptx(ptx()))
    monkeypatch.setenv("CUDALINK_BACKEND", "driver")
    assert made_before.link("cubin").info.kernels == ("idle",)
    assert made_before.backend == "nvJitLink"


def test_options_that_the_driver_refuses_or_ignores():
    code = ObjectCode.from_ptx(ptx())
    with pytest.raises(InputError, match="ptxas_options"):
        linker(code, backend="driver", ptxas_options="-v")
    with pytest.warns(DeprecationWarning, match="ignores ftz"):
        linker(code, backend="driver", ftz=False, time=False)
    with pytest.warns(DeprecationWarning, match="ignores no_cache.*CUDA_CACHE_DISABLE=1"):
        linker(code, backend="driver", no_cache=True)


@needs_nvjitlink
def test_a_driver_of_an_older_major(driver_of):
    code = """
        print(Linker.which_backend(), Linker(ptx()).backend,
              Linker(ptx(), backend="nvJitLink").link("cubin").info.kernels)
        try:
            Linker(program(KERNEL).compile("ltoir"))
        except RuntimeError as error:
            print(error)
    """
    first, second = python(code, **driver_of(NVJITLINK[0] - 1, 4)).split("\n", 1)
    assert first == "driver driver ('idle',)"
    assert "nvJitLink {}.{}".format(*NVJITLINK) in second


@needs_link
def test_lto_under_a_newer_driver_stays_with_nvjitlink(driver_of):
    code = 'linker = Linker(program(KERNEL).compile("ltoir")); print(linker.backend, linker.link("cubin").info.kernels)'
    assert python(code, **driver_of(NVJITLINK[0] + 1, 0)) == "nvJitLink ('store',)"


@needs(NVJITLINK and NVJITLINK < (13, 0), "nvJitLink 12")
def test_the_driver_takes_over_when_nvjitlink_is_too_old(driver_of):
    code = """
        print(Linker(ptx("9.0")).backend, Linker(ptx(), options=LinkerOptions(arch=110)).backend, Linker(ptx()).backend,
              Linker(ptx("9.0"), backend="nvJitLink").backend, Linker(ptx("9.5")).backend,
              Linker(ptx("9.0"), options=LinkerOptions(split_compile=2)).backend)
    """
    assert python(code, **driver_of(13, 0)).split() == ["driver"] * 2 + ["nvJitLink"] * 4


@pytest.mark.parametrize(("behind", "warnings"), [(1, 2), (0, 0)])
def test_ptx_warns_when_the_driver_is_older_on_a_hit_too(driver_of, behind, warnings):
    code = """
        cache = InMemoryProgramCache()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for target in ("ptx", "ptx", "cubin"):
                program(KERNEL).compile(target, cache=cache)
        print(sum("driver version is older than the backend version" in str(w.message) for w in caught), cache.hits)
    """
    assert python(code, **driver_of(NVRTC[0] - behind, NVRTC[1])) == f"{warnings} 1"


@needs_no_driver
@pytest.mark.filterwarnings("error")
def test_ptx_needs_no_driver():
    assert build(KERNEL, "ptx").info.kernels == ("store",)


@needs(all(wheels.find_library("nvrtc", major, wheels.roots()) for major in (12, 13)), "CUDA 12 and 13 wheels")
def test_one_matching_set_out_of_two():
    assert NVRTC[0] == NVJITLINK[0] == wheels.bindings_major()
    assert link(build(KERNEL, "ltoir")).info.toolkit == NVRTC
    code = """
        import ctypes
        ctypes.CDLL(sys.argv[1])
        print(Linker(program(KERNEL).compile("ltoir")).link("cubin").info.toolkit[0])
    """
    for already_loaded in ("nvrtc", "nvJitLink", "nvvm"):
        assert python(code, wheels.find_library(already_loaded, 13, wheels.roots())) == "13"
