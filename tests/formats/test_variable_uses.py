"""The readers of which variables a kernel uses, against generated programs whose answers are known."""

import random

import pytest
from support import NVRTC, build, link, needs_link

from cudalink.formats.cubin import Cubin
from cudalink.formats.variables import read_variable_uses, stable_name, symbols_reached

COUNT = 40
HELPERS = """
__device__ __noinline__ void copy(int *to, const int *from) { *to = *from; }
__device__ __noinline__ int *after(int *start, int count) { return start + count; }
"""
READS = (
    "p[1] += V[*p];",
    "copy(p + 2, V + *p);",
    "p[3] += *after(V, *p);",
    "p[V[*p]] = 1;",
    "p[4] += __ldg(V + *p);",
    "for (int *at = V; at != V + *p; ++at) if (*at) p[at - V] = 2;",
)
WRITES = (
    "V[*p] = p[1];",
    "atomicAdd(V + 1, *p);",
    "copy(V + *p, p);",
    "*after(V, *p) = 3;",
    "*(*p ? V : p) = 4;",
    "for (int *at = V; at != V + *p; ++at) *at += p[1];",
    'asm volatile("red.add.u32 [%0], 1;" :: "l"(V + *p));',
)
ARCHS = [arch for arch, since in {75: 0, 80: 0, 86: 0, 90: 0, 100: 8, 120: 8}.items() if NVRTC >= (12, since)]


def generate(seed):
    """Return a source, and for each kernel the variables that it uses and those that it writes."""
    rng = random.Random(seed)
    lines = [HELPERS, *(f"__device__ int v{number}[8] = {{{number + 1}}};" for number in range(COUNT))]
    expected = {}
    for kernel in ("a", "b", "c"):
        used = [f"v{number}" for number in rng.sample(range(COUNT), 6)]
        statements = [rng.choice(WRITES if position < 2 else READS) for position in range(len(used))]
        # One function's result is not told apart by its callers.
        if any("after" in statement for statement in statements[:2]):
            statements[2:] = [statement.replace("*after(V, *p)", "V[*p]") for statement in statements[2:]]
        body = " ".join(statement.replace("V", name) for statement, name in zip(statements, used, strict=True))
        lines.append(f'extern "C" __global__ void {kernel}(int *p) {{ {body} }}')
        expected[kernel] = (set(used), set(used[:2]))
    return "\n".join(lines), expected


@pytest.mark.parametrize("seed", range(8))
def test_ptx_shows_what_is_used_and_what_is_written(seed):
    source, expected = generate(seed)
    ptx = build(source, "ptx", arch=ARCHS[seed % len(ARCHS)], debug=seed == 7, lineinfo=seed == 6).code
    assert {kernel: read_variable_uses(ptx, kernel)[:2] for kernel in expected} == expected
    assert read_variable_uses(ptx, "absent") is None


def test_comments_and_local_registers_are_not_uses():
    source = """__device__ int temp, hidden, kept;
    extern "C" __global__ void k(int *p) {
        asm volatile("{ .reg .u64 temp; mov.u64 temp, %0; st.u32 [temp], 1; } /* ; st.u32 [hidden], 1; */" :: "l"(p));
        p[1] = kept;
    }
    extern "C" __global__ void other() { temp = hidden = kept = 1; }"""
    assert read_variable_uses(build(source, "ptx").code, "k")[:2] == ({"kept"}, set())


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("kind", ["whole", "debug", pytest.param("linked", marks=needs_link)])
def test_machine_code_shows_what_is_used(arch, kind):
    source, expected = generate(arch)
    code = build(source, arch=arch, debug=kind == "debug", relocatable_device_code=kind == "linked")
    cubin = Cubin(link(code, arch=arch).code)
    variables = {f"v{number}" for number in range(COUNT)}
    for kernel, (used, _) in expected.items():
        assert symbols_reached(cubin, kernel) & variables == used


@pytest.mark.parametrize("file", ["a.cu", "a" * 90 + ".cu"])
def test_a_stable_name_lacks_only_the_private_scopes(file):
    def symbol(process, outer="2n1", name="1v"):
        scopes = [f"{start}0000abcd_{len(file)}_{file}_12345678_{process}" for start in ("_INTERNAL_", "_GLOBAL__N__")]
        return f"_ZN{len(scopes[0])}{scopes[0]}{outer}{len(scopes[1])}{scopes[1]}{name}E"

    assert stable_name(symbol(7)) == stable_name(symbol(123456)) == "_ZN(private)2n1(private)1vE"
    assert len({stable_name(symbol(7, *parts)) for parts in [(), ("2n2",), ("2n1", "1w")]}) == 3
