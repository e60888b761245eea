"""ProgramOptions and LinkerOptions: the values that they take, and the flags that those become."""

import collections
import contextlib
import copy
import dataclasses
import inspect
import pathlib
import pickle
import pydoc
import re
import subprocess
import sys
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import KERNEL, REPOSITORY, build, needs_link, needs_no_driver, needs_nvjitlink, ptx, rdc

from cudalink import (
    Diagnostic,
    InputError,
    Linker,
    LinkerOptions,
    ObjectCode,
    Program,
    ProgramOptions,
    compile_many,
    set_default_cache,
)
from cudalink.arch import Arch
from cudalink.formats.info import CodeInfo
from cudalink.options.settings import Settings
from cudalink.options.table import Effect
from cudalink.typing import CompilerBackendType


def flags(**options):
    return [flag.decode() for flag in ProgramOptions(arch=80, **options).as_bytes("nvrtc")[1:]]


@pytest.mark.parametrize(
    ("spellings", "meaning"),
    [
        ([90, "90", "sm90", "SM_90", "9.0", (9, 0), [9, 0], " sm_90 "], "sm_90"),
        (["90a", "SM_90A", "9.0a", (9, 0, "a")], "sm_90a"),
        (["sm_100f", "10.0f", (10, 0, "f")], "sm_100f"),
        (["compute_120", "COMPUTE120"], "compute_120"),
    ],
)
def test_arch_spellings(spellings, meaning):
    for arch in spellings:
        assert (
            ProgramOptions(arch=arch).as_bytes("nvrtc")
            == LinkerOptions(arch=arch).as_bytes()
            == [f"-arch={meaning}".encode()]
        )


@pytest.mark.parametrize("arch", ["sm_1", "sm_01", "", "banana", "sm_90x", "9.10", True, -90, (9,), "sm_90 -G", "٩٠"])
def test_nonsense_arch(arch):
    with pytest.raises(InputError, match="not a GPU architecture"):
        LinkerOptions(arch=arch)


@pytest.mark.parametrize("cls", [ProgramOptions, LinkerOptions])
def test_false_never_switches_anything_on(cls):
    for field in dataclasses.fields(cls)[2:]:
        options = cls(arch=80, **{field.name: False})
        emitted = options.as_bytes("nvrtc" if cls is ProgramOptions else "nvjitlink")[1:]
        assert all(flag.endswith((b"=false", b"=0")) for flag in emitted), field.name
        assert not emitted or field.type == "bool | None", field.name


def test_tuples_and_paths():
    assert LinkerOptions(arch=80, kernels_used=("a", "b")).as_bytes()[1:] == [b"-kernels-used=a", b"-kernels-used=b"]
    assert flags(include_path=(pathlib.PurePosixPath("a b/é"), "c")) == ["--include-path=a b/é", "--include-path=c"]


@pytest.mark.parametrize(
    ("value", "defined"),
    [
        (("A", "1"), ["A=1"]),
        (("A", 1), ["A=1"]),
        (["A", "B"], ["A", "B"]),
        (("A=1", "B=2"), ["A=1", "B=2"]),
        (("A", "B", "C"), ["A", "B", "C"]),
        ((("A", "1"), ("B", "x y")), ["A=1", "B=x y"]),
        ([], []),
        ({"A": 1, "B": None, "C": True, "D": 0.5, "E": "x y"}, ["A=1", "B", "C=1", "D=0.5", "E=x y"]),
        (collections.deque(["A", ("B", 2)]), ["A", "B=2"]),
    ],
)
def test_macros(value, defined):
    assert flags(define_macro=value) == [f"--define-macro={text}" for text in defined]


@pytest.mark.parametrize(
    "options",
    [{"debug": "false"}, {"max_register_count": 1.5}, {"include_path": {"a"}}, {"std": True}, {"extra_sources": ["a"]}],
)
def test_wrong_types_name_the_field(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        flags(**options)


def test_any_sequence_does_for_a_list():
    assert flags(diag_suppress=range(177, 179)) == ["--diag-suppress=177", "--diag-suppress=178"]
    assert flags(include_path=collections.UserList("ab")) == flags(include_path=["a", "b"])


@needs_nvjitlink
@pytest.mark.parametrize("field", ["time", "split_compile"])
def test_true_for_a_ptx_program(field):
    assert build(ptx(), language="ptx", **{field: True}).info.kernels == ("idle",)


def test_extra_flags():
    assert build(KERNEL.replace("42", "N"), extra_flags=["-DN=42"]).code == build(KERNEL).code
    with pytest.raises(InputError, match="arch="):
        LinkerOptions(arch=80, extra_flags="-arch=sm_1").as_bytes()
    with pytest.raises(InputError, match="NUL"):
        flags(extra_flags="-DA\0B")


@pytest.mark.parametrize(
    ("extra", "fields"),
    [
        (["-Ia", "-I", "b", "-I c", "-I=d", "--include-path", "e"], {"include_path": list("abcde")}),
        (["-DA=1", "--define-macro=B", "-UC"], {"define_macro": ["A=1", "B"], "undefine_macro": "C"}),
        (["-G", "-lineinfo", "-rdc=true"], {"debug": True, "lineinfo": True, "relocatable_device_code": True}),
        (["-fmad=false", "--maxrregcount", "32"], {"fma": False, "max_register_count": 32}),
        (["-include", "-Inot a flag", "-Xptxas -v"], {"pre_include": "-Inot a flag", "ptxas_options": "-v"}),
        (["-Werror=reorder", "-Gx", "--ftz=maybe", "stray"], {}),
    ],
)
def test_a_flag_in_extra_flags_counts_as_its_field_and_is_passed_as_written(extra, fields):
    values = dict(Settings.read({"extra_flags": extra}, ProgramOptions).values)
    del values["extra_flags"]
    assert values == Settings.read(fields, ProgramOptions).values
    assert flags(extra_flags=extra) == extra


def test_a_linker_flag_that_only_starts_like_another():
    assert Settings.read({"extra_flags": ["-O3", "-Ofc=min"]}, LinkerOptions).get("optimization_level") == 3


@pytest.mark.parametrize("cls", [ProgramOptions, LinkerOptions, Diagnostic, CodeInfo])
def test_records_are_real_dataclasses(cls):
    assert list(typing.get_type_hints(cls)) == [field.name for field in dataclasses.fields(cls)]
    assert cls.__match_args__ == tuple(typing.get_type_hints(cls))
    assert typing.get_type_hints(cls.__init__)


@pytest.mark.parametrize(
    "function",
    [
        Program.__init__,
        Program.compile,
        Linker.__init__,
        Linker.link,
        ObjectCode.from_ptx,
        compile_many,
        set_default_cache,
    ],
)
def test_type_hints_resolve(function):
    assert typing.get_type_hints(function).keys() >= inspect.signature(function).parameters.keys() - {"self"}


@pytest.mark.parametrize("slots", [False, True])
def test_options_act_as_dataclasses(slots):
    options = ProgramOptions("name", 80, True)
    assert dataclasses.replace(options, debug=True) == ProgramOptions("name", "sm_80", True, debug=True)
    assert dataclasses.asdict(options)["arch"] == "sm_80"
    assert pickle.loads(pickle.dumps(options)) == copy.deepcopy(options) == options
    with pytest.raises(TypeError, match="no_such"):
        ProgramOptions(no_such=1)

    @dataclasses.dataclass(slots=slots)
    class Extended(ProgramOptions):
        mine: int = 1

    assert Extended(arch=80, debug=True, mine=2).as_bytes("nvrtc") == [b"-arch=sm_80", b"--device-debug"]


@needs_link
def test_later_changes_do_not_reach_a_program_or_linker():
    options = ProgramOptions(arch=80, define_macro=["N=42"])
    program = Program(KERNEL.replace("42", "N"), "c++", options)
    options.define_macro[0], options.arch = "N=1", 90
    assert program.compile("cubin").code == build(KERNEL).code
    link_options = LinkerOptions(arch=80, kernels_used=["store"])
    linker = Linker(rdc(KERNEL), options=link_options)
    link_options.kernels_used.append("absent")
    assert linker.link("cubin").info.kernels == ("store",)


def test_arch_from_the_environment(monkeypatch):
    monkeypatch.setenv("CUDALINK_ARCH", "8.6")
    assert Program(KERNEL, "c++").compile("cubin").info.arch == "sm_86"
    monkeypatch.setenv("CUDALINK_ARCH", "fast")
    with pytest.raises(InputError, match="CUDALINK_ARCH"):
        Program(KERNEL, "c++")


@needs_no_driver
def test_no_arch_and_no_gpu():
    with pytest.raises(InputError, match="arch="):
        Program(KERNEL, "c++")


@needs_no_driver
@needs_link
def test_a_linker_takes_the_arch_of_its_inputs():
    other = rdc(KERNEL.replace("store", "other"), "ptx", arch="sm_75")
    assert Linker(other, rdc(KERNEL, arch="sm_90a")).link("cubin").info.arch == "sm_90a"


def test_numba_debug_does_not_vanish_from_a_link():
    with pytest.warns(DeprecationWarning, match="numba_debug"):
        LinkerOptions(numba_debug=True)


def test_the_page_says_which_language_takes_which_option():
    page = (REPOSITORY / "docs/options.md").read_text().partition("## LinkerOptions")[0]
    languages = {field: listed.split(", ") for field, listed in re.findall(r"(?m)^\| `(\w+)` \|.*?\| (.*?) \|", page)}
    assert languages["lineinfo"] == ["C++", "NVVM IR", "PTX"]
    assert languages["use_libdevice"] == ["NVVM IR"]
    for field in ("use_fast_math", "restrict", "minimal", "gen_opt_lto", "extra_device_vectorization"):
        options = ProgramOptions(arch=80, **{field: True})
        with contextlib.nullcontext() if "NVVM IR" in languages[field] else pytest.raises(ValueError, match=field):
            options.as_bytes("nvvm")


def test_every_field_is_documented_in_help_and_on_the_page():
    root = REPOSITORY
    page = subprocess.check_output([sys.executable, root / "tools/option_docs.py"], text=True)
    assert page == (root / "docs/options.md").read_text()
    for options_class in (ProgramOptions, LinkerOptions):
        shown = pydoc.render_doc(options_class)
        for field in dataclasses.fields(options_class):
            assert re.search(rf"  {field.name}: [A-Z].{{10,}}\.\n", shown), field.name


def test_equal_options_share_no_answer_that_a_caller_can_change():
    first = Settings.read({"debug": True, "fallbacks": False}, ProgramOptions)
    for ask in (
        lambda settings: settings.render(CompilerBackendType.NVRTC, arch=Arch(80)),
        lambda settings: settings.having(Effect.RECORDS_DIRECTORY),
        Settings.flagless_values,
    ):
        expected = list(ask(first))
        ask(first).clear()
        assert ask(Settings.read({"debug": 1, "fallbacks": 0}, ProgramOptions)) == expected != []


@given(
    st.dictionaries(
        st.sampled_from(["ftz", "debug", "split_compile", "diag_warn", "time", "fallbacks", "max_register_count"]),
        st.sampled_from([0, 1, False, True, "1"]),
        max_size=2,
    ),
    st.sampled_from([Arch(80), Arch(80, virtual=True), Arch(90, "a")]),
    st.booleans(),
)
def test_shared_settings_answer_as_unshared_settings_do(fields, arch, lto):
    def answers(options):
        try:
            settings = Settings.read(options, ProgramOptions)
        except TypeError as error:
            return str(error)
        rendered = settings.render(CompilerBackendType.NVRTC, arch=arch, link_time_optimization=lto)
        return (
            rendered,
            settings.flagless_values(),
            settings.first_uncacheable_option(),
            settings.having(Effect.RECORDS_DIRECTORY),
        )

    # Options with extra_sources are never shared, and that option changes none of these answers.
    assert answers(fields) == answers({**fields, "extra_sources": []})


def test_options_are_equal_only_if_their_class_and_every_field_are():
    assert ProgramOptions(arch=80) == ProgramOptions(arch="sm_80") != ProgramOptions(arch=80, skip_host_code=True)
    assert ProgramOptions(name="a") != LinkerOptions(name="a")
    with pytest.raises(TypeError, match="unhashable"):
        hash(ProgramOptions())
