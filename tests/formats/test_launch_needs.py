"""Detecting whether a kernel uses dynamic shared memory, and whether it syncs its grid."""

import os
import pathlib
import pickle
import re
import subprocess
import sys

import pytest
from generated_needs import Needs, generate
from support import (
    KERNEL,
    NVCC,
    NVRTC,
    build,
    ir,
    link,
    needs,
    needs_cccl,
    needs_link,
    needs_no_driver,
    needs_nvcc,
    needs_nvfatbin,
    needs_nvvm,
    on_one_toolchain,
    plan_of,
    program,
    rdc,
    tool,
    without_compiler,
)

from cudalink import Kernel, ObjectCode, compile_many, make_fatbin
from cudalink.backends import nvrtc
from cudalink.backends.base import NativeFailure
from cudalink.backends.nvjitlink import NvJitLink
from cudalink.cache import entry
from cudalink.formats import launch_needs, ptx
from cudalink.formats.cubin import Cubin
from cudalink.pch.worker import BareWorker
from cudalink.pipeline.from_bundles import BundleLookup
from cudalink.utils import Bundle, record_bundle

# The cubin alone does not show that `both` uses the array, or that `fixed` does not.
SOURCE = """
extern __shared__ float pool[];
#define STATIC_PART __shared__ float4 own[8]; own[threadIdx.x].x = p[1]; __syncthreads(); p[0] = own[threadIdx.y].x;
extern "C" __global__ void both(float *p) { pool[threadIdx.x] = p[2]; STATIC_PART }
extern "C" __global__ void fixed(float *p) { STATIC_PART }
extern "C" __global__ void only(float *p) { pool[threadIdx.x] = p[2]; }
extern "C" __global__ void plain(float *p) { p[0] = 1; }
"""
KERNELS = ("both", "fixed", "only", "plain")
USERS = {"both", "only"}
LTO = {"link_time_optimization": True}
NEWEST = "sm_120" if NVRTC >= (12, 8) else "sm_89"


def needs_of(kernel):
    return Needs(kernel._entry.uses_dynamic_shared_memory, kernel._entry.syncs_grid)


def users(code, kernels=KERNELS, **keywords):
    return {name for name in kernels if needs_of(Kernel(code, name, **keywords)).uses_dynamic_shared_memory}


def found_in(code, generated):
    return {name: needs_of(Kernel(code, name.partition("<")[0])) for name in generated.needs}


@needs_cccl
@pytest.mark.parametrize(
    ("seed", "arch", "options"),
    [(1, "sm_75", {}), (2, "sm_90", {"debug": True}), (3, NEWEST, {"lineinfo": True})],
    ids=["plain", "debug", "lineinfo"],
)
def test_generated_kernels_have_the_needs_that_they_were_given(seed, arch, options):
    generated = generate(seed)
    assert len(set(generated.needs.values())) >= 3
    code = build(generated.whole, arch=arch, **options)
    assert found_in(code, generated) == generated.needs
    for name, found in found_in(ObjectCode.from_cubin(code.code), generated).items():
        truth = generated.needs[name]
        # Without a copy of its PTX, a bare cubin may hide a use of dynamic shared memory.
        assert found == truth or (not options and found == truth._replace(uses_dynamic_shared_memory=False))


@needs_cccl
@needs_link
@pytest.mark.parametrize(
    ("seed", "arch", "targets"),
    [(4, "sm_90", ("ptx", "cubin")), (6, NEWEST, ("cubin", "ltoir")), (7, "sm_80", ("ltoir", "ltoir"))],
)
def test_needs_reach_a_kernel_from_another_input_of_a_link(seed, arch, targets):
    generated = generate(seed)
    texts = (generated.functions, generated.kernels)
    inputs = [rdc(text, target, arch=arch) for text, target in zip(texts, targets, strict=True)]
    assert found_in(link(*inputs, arch=arch), generated) == generated.needs


@needs_link
@pytest.mark.parametrize("options", [{}, {"arch": "compute_80"}, {"relocatable_device_code": True}, LTO], ids=str)
def test_each_kind_of_program_keeps_its_users_in_a_cache_and_a_pickle(options, monkeypatch):
    assert users(program(SOURCE, **options), cache="cache") == USERS
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    for name in KERNELS:
        kernel = Kernel(program(SOURCE, **options), name, cache="cache")
        assert needs_of(kernel) == Needs(name in USERS)
    monkeypatch.delenv("CUDALINK_ON_MISS")
    assert needs_of(pickle.loads(pickle.dumps(Kernel(program(SOURCE, **options), "both")))) == Needs(True)


def test_a_whole_file_and_a_batch_know_their_users():
    whole = program(SOURCE + "int main() { return 0; }", skip_host_code=True)
    assert users(whole.compile("cubin")) == USERS
    assert [users(code) for code in compile_many([program(SOURCE)], "cubin")] == [USERS]


@needs_link
def test_ptx_and_a_link_that_has_nothing_to_do_know_their_users():
    assert users(program(build(SOURCE, "ptx").code.decode(), "ptx").compile("cubin")) == USERS
    assert users(link(build(SOURCE))) == USERS


@needs_link
@needs_nvvm
@pytest.mark.parametrize("options", [{}, LTO], ids=str)
def test_nvvm_ir_that_only_loads_is_a_user(options):
    array = "[0 x i32], [0 x i32] addrspace(3)* @pool"
    body = f"%v = load i32, i32 addrspace(3)* getelementptr ({array}, i32 0, i32 1)\nstore i32 %v, i32* %out"
    source = ir(body, "@pool = external addrspace(3) global [0 x i32]")
    assert users(program(source, "nvvm", **options), ["from_ir"]) == {"from_ir"}
    assert users(program(ir(), "nvvm", **options), ["from_ir"]) == set()


@needs(NVRTC >= (12, 9), "an NVRTC with PCH")
def test_a_compile_in_the_worker_of_a_pch_knows_its_users():
    worker = BareWorker()
    try:
        assert worker.compile(plan_of(program(SOURCE)).job).dynamic_shared == ("both", "only")
    finally:
        worker.remove()


@needs_nvfatbin
@needs_no_driver
def test_a_fatbin_keeps_the_users_of_each_architecture():
    source = SOURCE.replace("{ pool[threadIdx.x] = p[2]; S", "{ if (__CUDA_ARCH__ == USING) pool[threadIdx.x] = 1; S")
    for using, expected in ((900, USERS), (800, {"only"})):
        cubins = [build(source, arch=arch, define_macro=f"USING={using}") for arch in ("sm_80", "sm_90")]
        fatbin = pickle.loads(pickle.dumps(make_fatbin(*cubins)))
        assert users(fatbin) == expected


@needs_link
@needs_no_driver
def test_a_bundle_keeps_the_users_where_there_is_no_compiler():
    ways = [{}, {"relocatable_device_code": True}, LTO]
    with record_bundle("b"):
        for options in ways:
            users(program(SOURCE, **options), ["both", "fixed"])
    script = f"""
        for options in {ways}:
            for name in ("both", "fixed"):
                kernel = cudalink.Kernel(program({SOURCE!r}, **options), name, cache=Bundle("b"))
                print(kernel._entry.uses_dynamic_shared_memory)
    """
    assert without_compiler(script).split() == ["True", "False"] * len(ways)


@needs_link
@needs_no_driver
def test_a_bundle_keeps_the_users_for_the_gpus_that_it_stands_in_for(monkeypatch):
    with record_bundle("cubin"):
        build(SOURCE)
    with record_bundle("ptx"):
        build(SOURCE, "ptx")
    monkeypatch.setattr(BundleLookup, "_has_toolchain", lambda lookup: lookup._plan.job.backend.kind != "NVRTC")
    monkeypatch.setenv("CUDALINK_ARCH", "sm_86")
    for bundle in map(Bundle, ("cubin", "ptx")):
        assert users(program(SOURCE, arch=None).compile("cubin", cache=bundle)) == USERS
        assert bundle.hits == 1


@on_one_toolchain
def test_what_a_release_stored_opens_and_is_built_again_only_if_it_hides_a_user(third_release, monkeypatch):
    script = f"""if 1:
        import pickle
        from cudalink import Program, ProgramOptions
        from cudalink.utils import record_bundle
        def build(source): return Program(source, "c++", ProgramOptions(arch="sm_80")).compile("cubin", cache="cache")
        with record_bundle("b"):
            build({KERNEL!r})
            open("pickle", "wb").write(pickle.dumps(build({SOURCE!r})))
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ | third_release, check=True)
    assert users(pickle.loads(pathlib.Path("pickle").read_bytes())) == {"only"}
    assert users(build(SOURCE, cache=Bundle("b"))) == USERS
    assert users(build(SOURCE, cache="cache")) == USERS
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    assert users(build(SOURCE, cache=Bundle("b"))) == {"only"}
    assert users(build(SOURCE, cache="cache")) == USERS
    assert build(KERNEL, cache="cache").code == build(KERNEL, cache=Bundle("b")).code


def test_recording_again_adds_the_users_to_an_older_bundle(monkeypatch):
    with monkeypatch.context() as patch, record_bundle("b"):
        patch.setattr(entry, "VERSION", 5)
        patch.setattr(nvrtc, "needs_ptx_too", lambda job: False)
        build(SOURCE)
    with record_bundle("b"):
        build(SOURCE)
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    assert users(build(SOURCE, cache=Bundle("b"))) == USERS


@needs_nvcc
@pytest.mark.parametrize(
    ("flags", "expected"), [(["-cubin"], {"only"}), (["-cubin", "-lineinfo"], USERS), (["-fatbin"], USERS)]
)
def test_code_from_nvcc_shows_its_users_if_it_has_ptx(flags, expected):
    pathlib.Path("k.ptx").write_bytes(build(SOURCE, "ptx", lineinfo="-lineinfo" in flags).code.rstrip(b"\0"))
    subprocess.run([NVCC, "-arch=sm_80", *flags, "k.ptx", "-o", "built"], check=True)
    assert users(ObjectCode.from_file("built")) == expected


@pytest.mark.parametrize(
    ("changes", "syncs"),
    [
        ({}, True),
        ({"%%envreg2": "%%envreg5"}, False),
        ({"0x80000001": "0x1234567"}, False),
        ({".release.": ".relaxed."}, False),
        ({".release.": ".relaxed.", "/**/": 'asm volatile("barrier.cluster.arrive; barrier.cluster.wait;");'}, False),
    ],
    ids=["all", "another register", "another number", "no release", "the release of a cluster's barrier"],
)
def test_every_part_of_the_grids_barrier_is_needed(changes, syncs):
    source = """extern "C" __global__ void k(unsigned *p) {
        /**/
        asm("mov.u32 %0, %%envreg2;" : "=r"(p[1]));
        asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(p[2]) : "l"(p), "r"(0x80000001 - p[3]));
    }"""
    for old, new in changes.items():
        source = source.replace(old, new)
    assert needs_of(Kernel(build(source, arch="sm_90"), "k")).syncs_grid == syncs


def test_a_store_to_the_memory_that_the_driver_reserves_is_no_use():
    source = """extern "C" __global__ void reserved(int *p) {
        asm volatile("{ .reg .b32 at; mov.b32 at, %%reserved_smem_offset_1; st.shared.b32 [at], %0; }" :: "r"(*p));
    }"""
    bare = ObjectCode.from_cubin(build(SOURCE + source).code)
    assert users(bare, ["only", "reserved"]) == {"only"}


@needs_link
def test_an_array_with_a_greater_alignment_is_found_after_a_link():
    source = 'extern __shared__ __align__(128) char pool[]; extern "C" __global__ void k(char *p) { *p = pool[*p]; }'
    assert users(link(rdc(source)), ["k"]) == {"k"}


@needs_link
def test_a_shared_array_that_another_input_defines_is_not_dynamic():
    user = 'extern __shared__ int table[8]; extern "C" __global__ void k(int *p) { *p = table[*p]; }'
    for target in ("ptx", "cubin"):
        assert users(link(rdc(user, target), rdc("__shared__ int table[8];")), ["k"]) == set()


@needs_link
@pytest.mark.parametrize("make", [build, lambda source: link(rdc(source))], ids=["whole", "linked"])
def test_a_call_through_a_pointer_counts_only_for_its_own_functions(make):
    source = """
    extern __shared__ float pool[];
    __device__ __noinline__ float uses(int i) { pool[i] = 1; return pool[0]; }
    __device__ __noinline__ float idles(int i) { return i; }
    __device__ __noinline__ void stores(float *p) { *p = 1; }
    __device__ float (*getters[2])(int) = {uses, idles};
    __device__ void (*setters[2])(float *) = {stores, stores};
    extern "C" __global__ void gets(float *p, int i) { *p = getters[i](i); }
    extern "C" __global__ void sets(float *p, int i) { setters[i](p); }
    extern "C" __global__ void direct(float *p, int i) { *p = idles(i); }
    """
    assert users(make(source), ["gets", "sets", "direct"]) == {"gets"}


@pytest.mark.parametrize(
    ("body", "is_user"),
    [
        ("mov.u32 %r1, ret;", True),
        ("ld.shared.u32 %r1, [ret+4];", True),
        ("{ .reg .b32 other, ret; mov.b32 %r1, ret; } mov.u32 %r1, ret;", True),
        ("call.uni\nhelper,\n();", True),
        ("call (retval0), alias, ();", True),
        ("{ .reg .b32 other, ret; mov.b32 %r1, ret; }", False),
        ("{ ret; }", False),
        ("// mov.u32 %r1, ret;\n", False),
        ("mov.u32 %r1, retry;", False),
        ("mov.u64 %rd1, child;", False),
    ],
)
def test_only_an_operand_names_the_array_in_ptx(body, is_user):
    text = f""".version 7.8 .target sm_80
        .extern .shared .align 16 .b8 ret[];
        .func helper() {{ mov.u32 %r1, ret; ret; }}
        .func alias(); .alias alias, helper;
        .entry child() {{ call helper; }}
        .entry k() {{ {body} ret; }}"""
    assert ptx.users_of_dynamic_shared_memory(text.encode()).kernels == ({"child", "k"} if is_user else {"child"})


@needs_link
def test_lto_links_again_only_for_a_kernel_that_the_cubin_leaves_undecided(monkeypatch):
    targets = []
    run = NvJitLink.run

    def failing_for_ptx(self, job, options):
        targets.append(job.target)
        if job.target == "ptx":
            raise NativeFailure(6, "ERROR_INTERNAL")
        return run(self, job, options)

    monkeypatch.setattr(NvJitLink, "run", failing_for_ptx)
    monkeypatch.setattr(NvJitLink, "failure_harms_process", False)
    only = 'extern "C" __global__ void only(float *p) { extern __shared__ float pool[]; pool[threadIdx.x] = *p; }'
    assert users(link(build(only, "ltoir", **LTO)), ["only"]) == {"only"}
    assert targets == ["cubin"]
    assert users(link(build(SOURCE, "ltoir", **LTO))) == {"only"}
    assert targets == ["cubin", "cubin", "ptx"]


@on_one_toolchain
@needs(tool("nvdisasm"), "nvdisasm")
@pytest.mark.parametrize("arch", ["sm_75", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_instructions_are_read_as_nvdisasm_reads_them(arch):
    source = r"""extern "C" __global__ void k(unsigned *p) {
        __shared__ unsigned own[32];
        unsigned low, high, old;
        asm("mov.u32 %0, %%envreg2;" : "=r"(low));
        asm("mov.u32 %0, %%envreg1;" : "=r"(high));
        own[threadIdx.x] = high;
        __threadfence();
        asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;" : "=r"(old) : "l"(p), "r"(0x80000001 - p[1]));
        asm volatile("fence.acq_rel.sys;");
        asm volatile("fence.acq_rel.cta;");
        p[2] = own[old];
        p[3] = low;
    }"""
    cubin = Cubin(build(source, arch=arch).code)
    code = cubin.code_of(cubin.kernel_symbols[0])
    listing = Kernel(ObjectCode.from_cubin(cubin.machine_code()), "k").sass()
    lines = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4})\*/\s+(.*);", listing)}
    atomic = next(code[at : at + 16] for at, text in lines.items() if "ATOM" in text)
    detectors = {
        r"\bSTS\b": launch_needs.stores_to_shared,
        r"MEMBAR\.ALL\.GPU": lambda one: launch_needs.has_releasing_atomic(one + atomic),
        r"-0x7fffffff|0x80000001": lambda one: 0x80000001 in launch_needs.numbers_in(one),
        r"c\[0x0\]\[(\w+\+)?0x(90|48|258)\]": lambda one: launch_needs.reads_grid_workspace(one, cubin.arch),
    }
    for pattern, detects in detectors.items():
        expected = {at for at, text in lines.items() if re.search(pattern, text)}
        assert expected, pattern
        assert {at for at in lines if detects(code[at : at + 16])} == expected, pattern
