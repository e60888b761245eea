"""The options of a compile propagate to the link, or a warning says that they do not."""

import pathlib
import pickle
import re
import subprocess
import warnings

import pytest
from support import (
    CALLEE,
    CALLER,
    KERNEL,
    NVJITLINK,
    NVRTC,
    build,
    ir,
    link,
    linker,
    needs,
    needs_link,
    needs_no_driver,
    needs_nvcc,
    needs_nvfatbin,
    needs_nvvm,
    plan_of,
    program,
    python,
    rdc,
)

from cudalink import Linker, LinkError, ObjectCode, compile_many, formats, make_fatbin
from cudalink.cli import main
from cudalink.formats import fatbin
from cudalink.utils import InMemoryProgramCache

pytestmark = [needs_link, pytest.mark.filterwarnings("error")]
MATHS = 'extern "C" __global__ void maths(float *p) { p[0] = p[1] * p[2] + p[3]; p[4] = sqrtf(p[5]) / p[6]; }'
BY_HAND = r"""extern "C" __global__ void maths(float *p) {
    asm("{ .reg .f32 t; mul.f32 t, %1, %2; add.f32 %0, t, %3; }" : "=f"(*p) : "f"(p[1]), "f"(p[2]), "f"(p[3]));
}"""
HUNGRY = """extern "C" __global__ void hungry(volatile float *p) {
    float a[48];
    _Pragma("unroll") for (int i = 0; i < 48; i++) a[i] = p[i];
    _Pragma("unroll") for (int i = 0; i < 48; i++) p[i] = a[47 - i];
}"""
FENCE = 'extern "C" __global__ void fence() { asm volatile("tcgen05.fence::before_thread_sync;"); }'


def operations(code):
    return set(re.findall(r"\b(?:fma|mul|add|div|sqrt)\.\S*f32", code.code.decode()))


def machine_code(code):
    return formats.read_image(code.code, "cubin").elf.section(".text.maths")


def registers(code):
    return code.info.resources["hungry"].registers


@pytest.mark.parametrize(
    "options",
    [
        {"fma": False},
        {"ftz": True},
        {"prec_div": False, "prec_sqrt": False},
        {"use_fast_math": True},
        {"use_fast_math": True, "ftz": False, "fma": False},
        {"extra_flags": ["-fmad=false", "-use_fast_math"]},
    ],
)
def test_lto_gives_the_arithmetic_of_a_direct_compile(options):
    direct = operations(build(MATHS, "ptx", **options))
    assert operations(link(build(MATHS, "ltoir", **options), target="ptx")) == direct != operations(build(MATHS, "ptx"))


@needs_nvvm
def test_the_options_of_nvvm_ir_propagate():
    body = """%p = bitcast i32* %out to float*
      %x = load float, float* %p
      %y = fmul float %x, %x
      store float %y, float* %p"""
    assert operations(link(build(ir(body), "ltoir", "nvvm", ftz=True), target="ptx")) == {"mul.ftz.f32"}


def through_a_cache(compiled):
    cache = InMemoryProgramCache()
    return [compiled.compile("ltoir", cache=cache) for _ in range(2)][1]


@pytest.mark.parametrize(
    "journey",
    [
        through_a_cache,
        lambda compiled: pickle.loads(pickle.dumps(compiled.compile("ltoir"))),
        lambda compiled: compile_many([compiled], "ltoir")[0],
        pytest.param(
            lambda compiled: link(compiled.compile("ltoir"), target="ltoir"),
            marks=needs(NVJITLINK and NVJITLINK >= (13, 4), "LTO-IR output"),
        ),
        pytest.param(
            lambda compiled: make_fatbin(compiled.compile("ltoir"), build(MATHS, "ltoir", arch=90, ftz=True)),
            marks=needs_nvfatbin,
        ),
    ],
    ids=["cache", "pickle", "worker", "link", "fatbin"],
)
def test_options_survive_the_way_to_the_link(journey):
    code = journey(program(MATHS, fma=False))
    assert operations(link(code, target="ptx")) == operations(build(MATHS, "ptx", fma=False))


def test_a_link_does_not_hit_the_entry_for_other_options():
    cache = InMemoryProgramCache()
    results = [link(build(MATHS, "ltoir", fma=fma), target="ptx", cache=cache) for fma in (False, None, True)]
    assert ["fma.rn.f32" in operations(result) for result in results] == [False, True, True]


def test_the_linkers_own_option_wins():
    assert "fma.rn.f32" in operations(link(build(MATHS, "ltoir", fma=False), target="ptx", fma=True))


@pytest.mark.parametrize(
    ("field", "odd", "exact"), [("fma", False, False), ("ftz", True, False), ("prec_div", False, True)]
)
def test_inputs_that_disagree_get_the_exact_setting_and_a_warning(field, odd, exact):
    parts = build(MATHS, "ltoir", name="odd.cu", **{field: odd}), build(KERNEL, "ltoir", name="usual.cu")
    with pytest.warns(RuntimeWarning, match=f"disagree on {field}: .*(odd.cu.*usual.cu|usual.cu.*odd.cu)"):
        result = link(*parts, target="ptx")
    # The compile has already chosen its square root.
    assert {name for name in operations(build(MATHS, "ptx", **{field: exact})) if "sqrt" not in name} < operations(
        result
    )


def test_an_input_of_unknown_origin_is_not_made_less_exact():
    unknown = ObjectCode.from_ltoir(build(MATHS, "ltoir").code, name="file")
    with pytest.warns(RuntimeWarning, match="'file' does not record it"):
        result = link(build(KERNEL, "ltoir", ftz=True), unknown, target="ptx")
    assert operations(result) == operations(build(MATHS, "ptx"))
    assert "fma.rn.f32" not in operations(link(build(KERNEL, "ltoir", fma=False), unknown, target="ptx"))


@pytest.mark.parametrize("kind", ["ltoir", "ptx"])
def test_a_register_cap_propagates(kind):
    assert registers(link(build(HUNGRY, kind, max_register_count=32))) == 32 < registers(link(build(HUNGRY, kind)))
    with pytest.warns(RuntimeWarning, match="disagree on max_register_count"):
        result = link(build(HUNGRY, kind, max_register_count=48), build(KERNEL, kind, max_register_count=40))
    assert registers(result) == 40


@pytest.mark.parametrize("kind", ["ltoir", "ptx"])
def test_fma_false_holds_in_inline_assembly(kind):
    unfused = machine_code(link(build(BY_HAND, kind, fma=False)))
    assert unfused == machine_code(link(build(BY_HAND, kind), ptxas_options="--fmad=false"))
    assert unfused != machine_code(link(build(BY_HAND, kind)))


def test_the_drivers_linker_says_that_it_may_fuse_inline_assembly():
    plan = plan_of(linker(build(BY_HAND, "ptx", fma=False, name="asm.cu"), backend="driver"))
    assert plan.warnings == ["The driver's linker ignores fma=False for the inline assembly of 'asm.cu'."]


@pytest.mark.parametrize("relocatable", [False, True])
def test_a_register_cap_on_cubins_warns_if_they_exceed_it(relocatable):
    cubin = build(HUNGRY, relocatable_device_code=relocatable)
    assert link(cubin, max_register_count=registers(cubin))
    with pytest.warns(RuntimeWarning, match="max_register_count=32 did not hold: the kernel 'hungry' uses"):
        link(cubin, max_register_count=32)


@pytest.mark.parametrize("kind", ["cubin", "ptx"])
def test_a_rule_for_floats_that_comes_too_late_warns(kind):
    assert link(rdc(MATHS, kind, ftz=True), ftz=True, fma=True)
    with pytest.warns(RuntimeWarning, match="ftz=True has no effect on 'late.cu'"):
        link(rdc(MATHS, kind, name="late.cu"), ftz=True)
    with pytest.warns(RuntimeWarning, match="ftz=True has no effect on 'late.cu'"):
        link(rdc(MATHS, kind, name="late.cu"), rdc(KERNEL, "ltoir"), ftz=True)


@needs(NVJITLINK and NVJITLINK >= (13, 2), "incremental links")
def test_an_incremental_cubin_remembers_how_it_was_built():
    first = link(build(MATHS, "ltoir", ftz=True), incremental=True)
    assert link(first, ftz=True).info.kernels == ("maths",)


@needs(NVRTC >= (12, 9), "sm_100f")
@needs_no_driver
@pytest.mark.parametrize("kind", ["ltoir", "ptx", "cubin"])
def test_the_suffix_f_is_kept(kind):
    code = pickle.loads(pickle.dumps(rdc(FENCE, kind, arch="sm_100f")))
    assert code.info.arch == "sm_100f"
    if kind == "ltoir" and NVJITLINK < (13, 0):
        # LTO in nvJitLink 12.9 drops the suffix itself.
        with pytest.raises(LinkError, match="not available on sm_100f.*use arch='sm_100a'"):
            Linker(code).link("cubin")
        assert link(code, arch="sm_100a").info.kernels == ("fence",)
    else:
        assert Linker(code).link("cubin").info.kernels == ("fence",)


@needs(NVRTC >= (12, 9), "sm_100f")
@needs_nvfatbin
def test_a_fatbin_keeps_the_suffix_f():
    assert make_fatbin(rdc(FENCE, "ltoir", arch="sm_100f")).info.archs == ("sm_100f",)


@pytest.mark.parametrize("kind", ["ltoir", "ptx", "cubin"])
def test_a_default_architecture_takes_the_suffix_of_the_inputs(kind, monkeypatch):
    monkeypatch.setenv("CUDALINK_ARCH", "sm_90")
    plain = rdc(KERNEL, kind, arch="sm_90")
    assert Linker(plain).link("cubin").info.arch == "sm_90"
    assert Linker(plain, rdc(MATHS, kind, arch="sm_90a")).link("cubin").info.arch == "sm_90a"


def test_a_pickle_of_the_first_release_links_as_it_did(first_release):
    stored = python("import pickle; print(pickle.dumps(program(KERNEL).compile('ltoir')).hex())", **first_release)
    assert link(pickle.loads(bytes.fromhex(stored))) == link(build(KERNEL, "ltoir"))


RECORDED = [
    ({"fma": False}, "--fmad=false"),
    ({"ftz": True, "prec_div": False}, "--ftz=true --prec-div=false"),
    ({"use_fast_math": True}, "--use_fast_math"),
]


def through_a_file(code):
    return ObjectCode.from_fatbin(code.code)


@needs_nvfatbin
@pytest.mark.parametrize(("options", "flags"), RECORDED)
def test_our_fatbins_record_the_arithmetic_of_lto_ir(options, flags):
    direct = operations(build(MATHS, "ptx", **options))
    assert operations(link(through_a_file(make_fatbin(build(MATHS, "ltoir", **options))), target="ptx")) == direct
    pathlib.Path("k.cu").write_text(MATHS)
    assert main(f"compile k.cu {flags} -dlto --arch 80 -o k.fatbin".split()) == 0
    assert main(["link", "k.fatbin", "--arch", "80", "-o", "k.ptx"]) == 0
    assert operations(ObjectCode.from_file("k.ptx")) == direct


@needs_nvcc
@pytest.mark.parametrize(("options", "flags"), RECORDED)
def test_nvccs_objects_record_it_too(nvcc, options, flags):
    code = ObjectCode.from_file(nvcc(MATHS, ".o", "-dc", "-dlto", "-arch=sm_80", *flags.split()))
    assert operations(link(code, target="ptx")) == operations(build(MATHS, "ptx", **options))
    assert "fma.rn" in " ".join(operations(link(code, target="ptx", fma=True)))


@needs_nvfatbin
@pytest.mark.parametrize("kind", ["ptx", "ltoir"])
def test_a_fatbin_records_what_the_assembler_needs(kind):
    unfused = rdc(BY_HAND, kind, fma=False)
    assert machine_code(link(through_a_file(make_fatbin(unfused)))) == machine_code(link(unfused))
    assert machine_code(link(unfused)) != machine_code(link(rdc(BY_HAND, kind)))
    assert registers(link(through_a_file(make_fatbin(rdc(HUNGRY, kind, max_register_count=32))))) <= 32


@needs_nvfatbin
def test_each_image_of_a_fatbin_has_its_own_options():
    fatbin = make_fatbin(build(MATHS, "ltoir", arch="sm_90", fma=False), build(MATHS, "ltoir", arch="sm_90a"))
    for code in (fatbin, through_a_file(fatbin)):
        fused = ["fma.rn.f32" in operations(link(code, target="ptx", arch=arch)) for arch in ("sm_90", "sm_90a")]
        assert fused == [False, True]


def test_the_spellings_in_nvfatbins_documentation_are_read_too():
    assert fatbin.parse_recorded_options("-O3 -fma=0 -prec-div=0 -prec-sqrt=1 -noftz=1") == {
        "fma": False,
        "prec_div": False,
    }


@needs_nvfatbin
def test_a_bare_lto_ir_file_cannot_record_them(capsys):
    pathlib.Path("k.cu").write_text(MATHS)
    assert main(["compile", "k.cu", "--fmad=false", "--arch", "80", "-o", "k.ltoir"]) == 2
    assert "Give it to the link instead, or write a .fatbin" in capsys.readouterr().err
    assert not pathlib.Path("k.ltoir").exists()
    with warnings.catch_warnings(action="default"):
        assert main(["compile", "k.cu", "--ftz=true", "--arch", "80", "-o", "k.ltoir"]) == 0
    assert "does not record --ftz=true" in capsys.readouterr().err
    for name in ("k.ltoir", "k.fatbin"):
        assert main(f"compile k.cu -dlto --arch 80 -o {name}".split()) == 0
        assert main(f"link {name} --fmad=false --arch 80 -o k.ptx".split()) == 0
        assert operations(ObjectCode.from_file("k.ptx")) == operations(build(MATHS, "ptx", fma=False))


@needs_nvcc
def test_an_objects_options_reach_other_inputs_only_if_it_is_used_and_with_a_warning(nvcc):
    as_ptx = ("-dc", "-gencode=arch=compute_80,code=compute_80")
    hungry = ObjectCode.from_file(nvcc(HUNGRY, ".o", *as_ptx))
    capped = nvcc(CALLEE, ".o", *as_ptx, "-maxrregcount=32")
    subprocess.run(["ar", "rcs", "lib.a", capped], check=True)
    library = ObjectCode.from_file("lib.a")
    assert registers(link(hungry, library)) > 32
    subprocess.run(["ar", "rcs", "kernels.a", nvcc(HUNGRY, ".o", *as_ptx, "-maxrregcount=32")], check=True)
    assert registers(link(ObjectCode.from_file("kernels.a"))) <= 32
    for others in ([ObjectCode.from_file(capped)], [rdc(CALLER), library]):
        with pytest.warns(RuntimeWarning, match="disagree on max_register_count"):
            assert registers(link(hungry, *others)) <= 32
