"""Test that a file with host code compiles to the same kernels as under nvcc, or else is refused."""

import re

import pytest
from program_oracle import EQUAL, REFUSED, Judge, save
from programs import CONSTRUCTS, GROUPS, NUMBERS, Construct, mixed, piece_of, program_of, whole_group
from support import needs_cccl, needs_cub, needs_nvcc, on_one_toolchain
from whole_files import LIBRARIES, MAIN, SAMPLES, by_nvcc, kernels_of, stored_by_got, whole, write

from cudalink import compile_many
from cudalink.utils import Bundle, record_bundle

pytestmark = [needs_cccl, pytest.mark.filterwarnings("error::RuntimeWarning")]


@pytest.mark.parametrize("name", SAMPLES)
def test_device_code_sees_all_that_it_sees_under_nvcc(name):
    sample = SAMPLES[name]
    ptx = whole(sample.save(), include_path="inc", warnings_as_errors=True).compile("ptx").code
    assert stored_by_got(ptx) == sample.expected


@needs_nvcc
@pytest.mark.parametrize("name", SAMPLES)
def test_nvcc_gives_the_same_kernels(name):
    path = SAMPLES[name].save()
    assert kernels_of(whole(path, include_path="inc").compile("ptx").code) == kernels_of(by_nvcc(path))


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return Judge(tmp_path_factory.mktemp("answers"))


@needs_nvcc
@pytest.mark.parametrize("group", GROUPS)
def test_constructs_that_must_compile_give_nvccs_numbers(judge, group):
    program = whole_group(group, 0)
    required = program._replace(pieces=tuple(piece for piece in program.pieces if piece.construct.must_compile))
    verdict = judge.compare(required, judge.ask_nvcc(program))
    assert verdict.outcome == EQUAL, str(judge.shrink(verdict))


@needs_nvcc
@pytest.mark.parametrize(
    "construct", [item for item in CONSTRUCTS if not item.must_compile], ids=lambda item: item.name
)
def test_other_constructs_give_nvccs_numbers_or_are_refused(judge, construct):
    program = whole_group(construct.group, 0)
    (piece,) = (piece for piece in program.pieces if piece.construct == construct)
    verdict = judge.judge_alone(program, piece)
    assert verdict.outcome in (EQUAL, REFUSED), f"{verdict}\n{piece.text}"


@needs_nvcc
@pytest.mark.parametrize("seed", range(8))
def test_programs_that_mix_constructs_give_nvccs_numbers_or_are_refused(judge, seed):
    verdict = judge.judge(mixed(seed))
    assert verdict.outcome in (EQUAL, REFUSED), str(judge.shrink(verdict))


@needs_nvcc
def test_the_judge_detects_a_difference_and_a_refusal_and_names_the_construct(judge):
    def with_branch_for_nvrtc(line):
        text = f"#ifdef __CUDACC_RTC__\n{line}\n#else\nconstexpr int n@ = 3;\n#endif\n==> n@\n"
        planted = piece_of(Construct("planted", "basics", frozenset(), text), 0, plain=True)
        return judge.shrink(judge.judge(program_of([piece_of(NUMBERS[0], 0), planted], MAIN)))

    assert re.fullmatch(
        r"different: planted: \w+ stores 2, and under nvcc 3", str(with_branch_for_nvrtc("enum { n@ = 2 };"))
    )
    assert str(with_branch_for_nvrtc("#error no")).startswith("wrongly refused: planted: ")


@on_one_toolchain
def test_a_hit_a_batch_and_a_bundle_give_what_a_plain_compile_gives():
    for seed in (0, 2):
        source = whole(save(whole_group("basics", seed), "."), include_path="inc")
        plain = source.compile("cubin", cache=False).code
        with record_bundle("kernels.bundle"):
            assert compile_many([source], "cubin", cache="cache")[0].code == plain
        bundle = Bundle("kernels.bundle")
        assert source.compile("cubin", cache="cache").code == source.compile("cubin", cache=bundle).code == plain
        assert bundle.hits == 1


@needs_cub
def test_the_umbrella_headers_give_what_device_code_uses():
    kernels = kernels_of(whole(write("whole.cu", LIBRARIES)).compile("ptx").code)
    assert {"total", "pairs", "tiles"} <= kernels.keys()
    assert any(word.startswith(("redux.sync", "shfl.sync")) for word in kernels["total"])
    assert any(word.startswith("wmma.store") for word in kernels["tiles"])


@on_one_toolchain
def test_the_device_runtime_needs_no_include():
    text = "__global__ void set(cudaGraphConditionalHandle handle) { cudaGraphSetConditional(handle, 1); }"
    assert b"cudaGraphSetConditional" in whole(write("whole.cu", text + MAIN)).compile("ptx").code
