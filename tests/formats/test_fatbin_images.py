"""Which image of a fatbin is used. The oracle is nvJitLink here, and the driver in test_link_and_launch.py."""

import functools
import itertools
import pathlib
import random

import pytest
from support import (
    CALLEE,
    KERNEL,
    NVJITLINK,
    build,
    link,
    needs,
    needs_link,
    needs_no_driver,
    needs_nvcc,
    needs_nvfatbin,
    python,
    rdc,
)

from cudalink import Kernel, Linker, LinkError, ObjectCode, make_fatbin, object_code
from cudalink.arch import Arch, arch_numbers_known_to, parse_arch
from cudalink.cli import main

pytestmark = [needs_link, needs_nvfatbin, pytest.mark.filterwarnings("error")]
needs_families = needs(NVJITLINK and NVJITLINK >= (12, 9), "a toolkit with the suffix f")
# Only the generic code has a fallback, which the specific code leaves to another input.
BY_FEATURE = """#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
extern "C" __device__ int shift(int);
#else
extern "C" __device__ int shift(int x) { return x; }
#endif
extern "C" __global__ void k(int *p) { *p = shift(*p); }"""


@functools.cache
def image(kind, arch):
    """Code whose kernel is named for its architecture, and whose variable is named for its kind."""
    source = f'__device__ int from_{kind}; extern "C" __global__ void for_{arch}() {{ from_{kind}++; }}'
    return rdc(source, kind, arch=f"{'sm' if kind == 'cubin' else 'compute'}_{arch}")


def taken(linked):
    """The kind and the architecture of the image that a link took."""
    return tuple(name.partition("_")[2] for name in sorted(linked.info.defined_symbols, reverse=True))


@needs_families
@pytest.mark.parametrize("seed", range(4))
def test_the_checks_read_the_image_that_nvjitlink_takes(seed):
    every = list(itertools.product(("cubin", "ptx", "ltoir"), ("90", "100", "100f", "100a", "103", "103f", "103a")))
    choice = random.Random(seed)
    for _ in range(12):
        target = choice.choice(["sm_100", "sm_100a", "sm_103", "sm_103f", "sm_103a"])
        chosen = dict.fromkeys([*choice.sample(every, 4), ("ptx", "90")])
        fatbin = make_fatbin(*itertools.starmap(image, chosen))
        (unit,) = object_code.read_sources([fatbin])[0].units
        lto = bool(unit.has_ltoir(parse_arch(target))) and choice.random() < 0.5
        picked = unit.pick(parse_arch(target), lto=lto)
        linked = link(fatbin, arch=target, link_time_optimization=lto or None)
        assert taken(linked) == (picked.kind, str(picked.arch).removeprefix("sm_"))


@needs_no_driver
@pytest.mark.parametrize("kind", ["cubin", "ptx", "ltoir"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_link_takes_the_specific_image_unless_it_is_for_the_plain_architecture(kind, step, monkeypatch):
    both = make_fatbin(*[image(kind, "90"), image(kind, "90a")][::step])
    assert taken(link(both, arch="sm_90")) == (kind, "90")
    assert taken(link(both, arch="sm_90a")) == taken(Linker(both).link("cubin")) == (kind, "90a")
    monkeypatch.setenv("CUDALINK_ARCH", "sm_90")
    assert taken(Linker(both).link("cubin")) == (kind, "90a")
    assert Kernel(both, "for_90a").parameters == ()


@needs_families
@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("default", "best"), [("sm_100", "100a"), ("sm_100f", "100f"), ("sm_103", "100f"), ("sm_120", "100")]
)
def test_specific_code_comes_before_the_familys(default, best, step, monkeypatch):
    monkeypatch.setenv("CUDALINK_ARCH", default)
    fatbin = make_fatbin(*[image("ptx", arch) for arch in ("100", "100a", "100f")][::step])
    assert taken(Linker(fatbin).link("cubin")) == ("ptx", best)


def test_a_kernel_takes_any_cubin_before_ptx_and_a_link_takes_the_newest(monkeypatch):
    monkeypatch.setenv("CUDALINK_ARCH", "sm_89")
    finished = build('extern "C" __global__ void finished() {}', arch=80)
    assert repr(Kernel(make_fatbin(image("ptx", "86"), finished), "finished")).endswith("for sm_80>")
    assert taken(Linker(make_fatbin(image("cubin", "80"), image("ptx", "86"))).link("cubin")) == ("ptx", "86")


@needs_no_driver
@needs_nvcc
def test_an_object_of_nvcc_for_sm_90a(nvcc, monkeypatch):
    paths = [str(nvcc(source, ".o", "-dc", "-arch=sm_90a")) for source in (BY_FEATURE, CALLEE)]
    codes = list(map(ObjectCode.from_file, paths))
    assert link(*codes, arch="sm_90a") == Linker(*codes).link("cubin")
    with pytest.raises(LinkError, match="'shift' is defined twice"):
        link(*codes, arch="sm_90")
    monkeypatch.setenv("CUDALINK_ARCH", "sm_90")
    assert repr(Kernel(ObjectCode.from_file(nvcc(KERNEL, ".o", "-dc", "-arch=sm_90a")), "store")).endswith("sm_90a>")
    assert main(["link", *paths, "-o", "out.cubin"]) == 0
    assert ObjectCode.from_file("out.cubin").info.arch == "sm_90a"


@needs_families
def test_the_ptx_that_serves_an_architecture_is_what_the_assembler_takes():
    """sm_101 is a family of its own, which CUDA 13 calls sm_110."""
    targets = [Arch(number, "a") for number in arch_numbers_known_to(NVJITLINK) if 100 <= number <= 120]
    sources = [Arch(number, suffix) for number in (100, 101, 103) for suffix in ("", "f", "a")]
    pairs = list(itertools.product(sources, targets))
    pathlib.Path("pairs").write_text("\n".join(f"{source} {target}" for source, target in pairs))
    script = """
        from cudalink.backends.base import NativeFailure
        for source, target in map(str.split, open("pairs")):
            code = ObjectCode.from_ptx(ptx("8.8").code.replace(b"sm_80", source.encode()))
            try:
                run_unchecked(Linker(code, options=LinkerOptions(arch=target)))
                print(True)
            except NativeFailure:
                print(False)
    """
    assert python(script).split() == [str(source.serves(target, machine_code=False)) for source, target in pairs]


def test_specific_plain_code_is_taken_although_there_is_generic_lto_ir(monkeypatch):
    monkeypatch.setenv("CUDALINK_ARCH", "sm_90")
    fatbin = make_fatbin(image("ltoir", "90"), image("cubin", "90a"))
    assert taken(Linker(fatbin).link("cubin")) == ("cubin", "90a")
