"""The options that NVVM IR takes, beyond those that cuda.core gives it. Each is checked by its effect on the code."""

import pathlib

import pytest
from support import IR_HEAD, build, ir, link, needs_link, needs_nvvm

from cudalink import InputError
from cudalink.cli import main

pytestmark = needs_nvvm

DIVIDES = ir("""%p = bitcast i32* %out to float*
  %x = load float, float* %p
  %y = fdiv float 3.0, %x
  store float %y, float* %p""")
HUNGRY = ir(
    "\n".join(
        [
            *(
                f"%p{n} = getelementptr i32, i32* %out, i32 {n}\n%v{n} = load volatile i32, i32* %p{n}"
                for n in range(60)
            ),
            *(f"store volatile i32 %v{n}, i32* %out" for n in range(60)),
        ]
    )
)
WITH_LINES = (
    IR_HEAD.replace("i32 2, i32 0", "i32 2, i32 0, i32 3, i32 1")
    + """define void @k(i32* %out) !dbg !5 {
  store i32 5, i32* %out, !dbg !8
  ret void, !dbg !8
}
!nvvm.annotations = !{!1}
!1 = !{void (i32*)* @k, !"kernel", i32 1}
!llvm.dbg.cu = !{!2}
!llvm.module.flags = !{!4}
!2 = distinct !DICompileUnit(language: DW_LANG_C, file: !3, isOptimized: true, emissionKind: DebugDirectivesOnly)
!3 = !DIFile(filename: "model.py", directory: "/project")
!4 = !{i32 1, !"Debug Info Version", i32 3}
!5 = distinct !DISubprogram(name: "k", scope: !3, file: !3, line: 7, type: !6, isDefinition: true, unit: !2)
!6 = !DISubroutineType(types: !{})
!8 = !DILocation(line: 8, scope: !5)
"""
)
FAST = {"ftz": True, "prec_div": False, "prec_sqrt": False, "fma": True}
both_targets = pytest.mark.parametrize("target", ["ptx", "ltoir"])


def cubin_of(source, target, **options):
    return link(build(source, target, "nvvm", **options))


@needs_link
@both_targets
def test_fast_math(target):
    fast = cubin_of(DIVIDES, target, use_fast_math=True).code
    assert fast == cubin_of(DIVIDES, target, **FAST).code != cubin_of(DIVIDES, target).code


@pytest.mark.parametrize("exact", [{"prec_div": True}, {"extra_flags": "-prec-div=1"}])
def test_an_option_that_is_set_wins_over_fast_math(exact):
    assert b"div.rn.ftz.f32" in build(DIVIDES, "ptx", "nvvm", use_fast_math=True, **exact).code


def test_fast_math_on_the_command_line():
    pathlib.Path("k.ll").write_text(DIVIDES)
    assert main(["compile", "k.ll", "--arch", "sm_80", "--use_fast_math", "-o", "k.ptx"]) == 0
    assert ".ftz.f32" in pathlib.Path("k.ptx").read_text()


@needs_link
@both_targets
@pytest.mark.parametrize("limit", [{"max_register_count": 32}, {"ptxas_options": "--maxrregcount=32"}])
def test_the_link_honours_a_register_limit_after_a_hit_too(target, limit):
    def registers(**options):
        return cubin_of(HUNGRY, target, cache="cache", **options).info.resources["from_ir"].registers

    assert registers() > 32 >= registers(**limit)


@needs_link
@both_targets
def test_the_debug_metadata_gives_the_line_information(target):
    code = cubin_of(WITH_LINES, target, lineinfo=True).code
    assert b"model.py" in code
    assert code == cubin_of(WITH_LINES, target).code


@needs_link
@both_targets
@pytest.mark.parametrize(
    "option",
    [
        {"relocatable_device_code": True},
        {"lineinfo": True},
        {"split_compile": 2},
        {"disable_warnings": True},
        {"gen_opt_lto": True},
        {"no_cache": True},
    ],
    ids=str,
)
def test_the_kernel_is_kept(target, option):
    assert cubin_of(DIVIDES, target, **option).info.kernels == ("from_ir",)


def test_an_option_of_the_cpp_front_end_is_refused():
    with pytest.raises(InputError, match="not supported by the NVVM backend: define_macro, restrict"):
        build(DIVIDES, "ptx", "nvvm", define_macro="N", restrict=True)
