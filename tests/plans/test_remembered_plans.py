"""The plans of small compiles are remembered. A remembered plan must equal a new one."""

import random

import pytest
from support import KERNEL, plan_of, program

from cudalink.cache.key import Circumstances, circumstances_of, key_of
from cudalink.plans import compile as compile_plans

CHOICES = {
    "arch": [80, "sm_80", 90],
    "name": [None, "a.cu", "/one/a.cu", "/two/a.cu"],
    "define_macro": [None, "A=1", ("A", 1), ["A=1", "B"], ["B", "A=1"]],
    "fma": [None, True, False],
    "lineinfo": [None, True],
    "max_register_count": [None, 32],
    "fallbacks": [None, False],
    "extra_flags": [None, ["-DA=1"]],
}


def described(plan):
    job = plan.job
    fields = (job.name, job.target, job.arch, job.settings, job.sources, job.name_expressions, job.arguments)
    return (*fields, job.toolkit_dirs, plan.debug_source, key_of(plan, circumstances_of(job)))


def test_generated_requests_get_the_plan_and_the_key_that_they_would_get_anew(monkeypatch):
    generator = random.Random(0)
    options = {field: values[0] for field, values in CHOICES.items()}
    seen = []
    for _ in range(600):
        # Requests that differ in one thing are the likeliest to be mistaken for each other.
        field = generator.choice(list(CHOICES))
        options[field] = generator.choice(CHOICES[field])
        source = generator.choice([KERNEL, KERNEL + " ", "#include <cuda_fp16.h>\n" + KERNEL])
        target = generator.choice(["ptx", "cubin"])
        plan = plan_of(program(source, **options), target)
        with monkeypatch.context() as patch:
            patch.setattr(compile_plans, "_LARGEST_REMEMBERED", 0)
            assert described(plan) == described(plan_of(program(source, **options), target))
        seen.append(plan)
    assert len({id(plan) for plan in seen}) < len(seen), "no plan was remembered"


def test_the_key_of_a_remembered_plan_follows_the_library():
    plan = plan_of(program(KERNEL), "cubin")
    assert plan.is_remembered
    assert key_of(plan, Circumstances(("one build",), None)) != key_of(plan, Circumstances(("another",), None))


@pytest.mark.parametrize(
    ("source", "headers"), [(KERNEL + " " * 20_000, None), (KERNEL, {"a.h": " " * 20_000})], ids=["source", "header"]
)
def test_a_large_text_is_not_kept_in_memory(source, headers):
    assert not plan_of(program(source, headers=headers), "cubin").is_remembered
