"""The assembler's flags of a compile to LTO-IR or PTX are applied where that code is assembled: at the link."""

import pickle

import pytest
from support import KERNEL, build, link, linker, needs_link, needs_nvfatbin, plan_of, rdc

from cudalink import ObjectCode, formats, make_fatbin
from cudalink.utils import InMemoryProgramCache

pytestmark = [needs_link, pytest.mark.filterwarnings("error")]
SCALE = 'extern "C" __global__ void scale(const float *a, float *out) { out[threadIdx.x] = a[threadIdx.x] * a[9]; }'
WITH_ASSEMBLY = 'extern "C" __global__ void fence() { asm volatile("membar.gl;"); }'
KINDS = pytest.mark.parametrize("kind", ["ltoir", "ptx"])


def machine_code(code):
    return formats.read_image(code.code, "cubin").elf.section(".text.scale")


def link_plan(*codes, **options):
    return plan_of(linker(*codes, **options))


def flags_of(*codes, **options):
    """What the assembler is given by a link that has nothing to warn about."""
    plan = link_plan(*codes, **options)
    assert not plan.warnings
    return list(plan.job.settings.texts("ptxas_options"))


@KINDS
@pytest.mark.parametrize(
    "options",
    [{"ptxas_options": "-O0"}, {"ptxas_options": ["--opt-level", "0"]}, {"extra_flags": ["-Xptxas", "-O0"]}],
)
def test_the_linked_code_is_that_of_a_direct_compile(kind, options):
    direct = machine_code(build(SCALE, **options))
    assert machine_code(link(build(SCALE, kind, **options))) == direct != machine_code(build(SCALE))


@KINDS
def test_the_flags_survive_a_pickle_and_the_cache(kind):
    cache = InMemoryProgramCache()
    plain = link(build(SCALE, kind, cache=cache), cache=cache)
    for _ in range(2):
        code = pickle.loads(pickle.dumps(build(SCALE, kind, cache=cache, ptxas_options="-O0")))
        assert machine_code(link(code, cache=cache)) == machine_code(build(SCALE, ptxas_options="-O0"))
        assert link(code, cache=cache) != plain


@needs_nvfatbin
def test_a_fatbin_gives_the_flags_of_the_image_that_is_linked():
    older = rdc(SCALE, "ptx", arch=75, ptxas_options="-O1")
    assert flags_of(make_fatbin(older, rdc(SCALE, "ptx", ptxas_options="-O0"))) == ["-O0"]
    assert flags_of(make_fatbin(older, rdc(SCALE))) == []


def test_the_flags_survive_a_link_to_ptx():
    assert flags_of(link(build(SCALE, "ltoir", ptxas_options="-O0"), target="ptx", ptxas_options="-v")) == ["-O0", "-v"]


def test_the_flag_that_a_link_adds_for_fma_is_no_disagreement_later():
    first = link(build(WITH_ASSEMBLY, "ltoir", fma=False), target="ptx")
    assert set(flags_of(first, build(KERNEL, "ptx", fma=False))) <= {"--fmad=false"}


def test_a_cubin_has_been_assembled_already():
    cubin = rdc(SCALE, ptxas_options="-O0")
    assert flags_of(cubin, rdc(KERNEL, "ptx")) == []
    assert not cubin._origins[0].options
    assert flags_of(rdc(KERNEL), rdc(SCALE, "ptx", ptxas_options="-O0")) == ["-O0"]


@KINDS
def test_inputs_that_agree_give_each_flag_once(kind):
    one = build(SCALE, kind, ptxas_options=["-O1", "-dlcm", "cg"])
    assert flags_of(one, build(KERNEL, kind, ptxas_options=["-dlcm", "cg", "-O1"])) == ["-O1", "-dlcm", "cg"]


@KINDS
@pytest.mark.parametrize(("other", "description"), [(None, "without it"), ("-O2", "with '-O2'")])
def test_of_inputs_that_disagree_the_first_with_the_flag_wins(kind, other, description):
    parts = build(SCALE, kind, name="a", ptxas_options="-O0"), build(KERNEL, kind, name="b", ptxas_options=other)
    with pytest.warns(
        RuntimeWarning, match=f"'a' was compiled with '-O0', and 'b' {description}. The link uses '-O0' for"
    ):
        assert machine_code(link(*parts)) == machine_code(build(SCALE, ptxas_options="-O0"))
    assert flags_of(*parts, ptxas_options="-O1") == ["-O1"]


def test_a_flag_of_a_later_input_is_not_lost():
    plan = link_plan(build(KERNEL, "ltoir", ptxas_options="-O1"), build(SCALE, "ptx", ptxas_options="-dlcm=cg"))
    assert plan.job.settings.texts("ptxas_options") == ("-O1", "-dlcm=cg")
    assert len(plan.warnings) == 2


def test_an_input_from_a_file_and_a_flag_about_messages_are_no_disagreement():
    from_file = ObjectCode.from_ltoir(build(KERNEL, "ltoir").code)
    assert flags_of(from_file, build(SCALE, "ltoir", ptxas_options="-O0")) == ["-O0"]
    talkative = build(SCALE, "ltoir", ptxas_options=["-v", "-warn-spills"])
    assert flags_of(build(KERNEL, "ltoir"), talkative) == ["-v", "-warn-spills"]


@pytest.mark.parametrize(
    ("compiled", "options", "expected"),
    [
        (["-O0"], {"ptxas_options": "-v"}, ["-O0", "-v"]),
        (["-O0", "-dlcm=cg"], {"ptxas_options": "-O2"}, ["-dlcm=cg", "-O2"]),
        (["-dlcm", "cg"], {"ptxas_options": "--def-load-cache=ca"}, ["--def-load-cache=ca"]),
        (["-O0"], {"extra_flags": "-Xptxas=-O2"}, ["-O2"]),
        (["-O0"], {"optimization_level": 3}, []),
        (["-O3"], {"optimization_level": 0}, []),
        (["-O3"], {"debug": True}, []),
        (["-O1"], {"debug": False}, ["-O1"]),
        (["-maxrregcount=32"], {"max_register_count": 40}, []),
        (["--fmad=false"], {"fma": True}, []),
    ],
)
def test_what_the_link_sets_wins_flag_by_flag(compiled, options, expected):
    code = build(SCALE, "ltoir", ptxas_options=compiled)
    assert flags_of(code, **options) == expected
    assert link(code, **options).info.kernels == ("scale",)


@pytest.mark.parametrize(
    ("compiled", "expected"),
    [("-O1,-v", ["-O1", "-v"]), (" -O1 -v", ["-O1", "-v"]), (["-O0", "-O1"], ["-O1"]), ("-e=scale", [])],
)
def test_flags_that_would_break_the_link_are_tidied(compiled, expected):
    """A compile to LTO-IR takes them all, because it runs no assembler."""
    assert flags_of(build(SCALE, "ltoir", ptxas_options=compiled)) == expected


def test_the_drivers_linker_says_that_it_ignores_the_flags():
    plan = link_plan(build(SCALE, "ptx", name="a", ptxas_options=["-v", "-O0"]), backend="driver")
    assert [warning.partition(". ")[0] for warning in plan.warnings] == [
        "The driver's linker takes no ptxas_options, so it ignores '-O0' of 'a'"
    ]
    assert not plan.job.settings.texts("ptxas_options")


@pytest.mark.parametrize(("own", "expected"), [(None, ["--fmad=false"]), ("-O1, -v", ["-O1, -v", "--fmad=false"])])
def test_code_that_remembers_none_leaves_the_links_flags_as_they_are(own, expected):
    """Stored links were made so, and are found by their flags."""
    # Equal compiles share their origin, and a pickle has a copy of it.
    code = pickle.loads(pickle.dumps(build(WITH_ASSEMBLY, "ltoir", fma=False, ptxas_options="-dlcm=cg")))
    del code._origins[0].options["ptxas_options"]
    assert flags_of(code, ptxas_options=own) == expected


@KINDS
def test_a_value_keeps_its_commas(kind):
    code = build(SCALE, kind, ptxas_options="--maxntid=64,1,1")
    assert flags_of(code) == ["--maxntid=64,1,1"]
    assert link(code).info.kernels == ("scale",)


@KINDS
def test_an_optimisation_level_gives_way_to_debug_code(kind):
    codes = rdc(SCALE, kind, ptxas_options="-O2"), rdc(KERNEL, kind, debug=True)
    assert link(*codes).info.kernels == ("scale", "store")
