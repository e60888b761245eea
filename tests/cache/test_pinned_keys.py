"""Pinned keys of caches and bundles. If a key changes, users lose what they have stored, so never regenerate them."""

import pathlib

import pytest
from support import KERNEL, TEMPLATE, ir, linker, program, ptx

from cudalink import ObjectCode, Program, ProgramOptions
from cudalink.cache.key import Circumstances, asked_of, key_of
from cudalink.plans import Toolchain

WITH_HEADER = '#include "value.h"\n' + KERNEL


def ptx_code(name):
    return ObjectCode.from_ptx(ptx(name=name), name=f"{name}.ptx")


def whole_file():
    pathlib.Path("whole.cu").write_text(f"#include <vector>\n{KERNEL}\nint main() {{}}\n")
    return Program.from_file("whole.cu", ProgramOptions(arch=90))


REQUESTS = {
    "plain": lambda: program(KERNEL)._request("cubin"),
    "options": lambda: program(KERNEL, name="k.cu", define_macro={"A": 1}, fma=False, std="c++17")._request("ptx"),
    "extra flags": lambda: program(KERNEL, extra_flags=["-DB=2", "--use_fast_math"])._request("ltoir"),
    "name expressions": lambda: program(TEMPLATE)._request("cubin", ["fill<1>", "fill<2>"]),
    "headers": lambda: program(WITH_HEADER, headers={"value.h": "// text"}, include_path="inc")._request("cubin"),
    "whole file": lambda: whole_file()._request("cubin"),
    "nvvm": lambda: program(ir(), "nvvm")._request("ltoir"),
    "ptx": lambda: program(ptx(), "ptx", max_register_count=32)._request("cubin"),
    "link": lambda: linker(ptx_code("a"), ptx_code("b"), lineinfo=True)._request("cubin"),
}
PINNED = {
    "plain": ("5b64b43eb1d1a76e69547e0413793eb0", "eb10ebc1a6093366a17a5c448c35201d"),
    "options": ("be02f5050638c186f4081b38275af2a3", "220f47d1013e0286b4ab8320c5d669b9"),
    "extra flags": ("f448091a2845365daeddff0683784371", "6bc3c67605292007f6271b0b1586c6a9"),
    "name expressions": ("611d31c4057f08630339a59a8216d29a", "2496b7ec3170bb4f2dc65d844f4ebe72"),
    "headers": ("a1192da475fcbac183692fc6b22610ce", "e254b3e98bbf0c60c592527015e57388"),
    "whole file": ("88064d5e89009f779631497b9df3cfed", "3b693a03b4060ce8842a9e0d6472e438"),
    "nvvm": ("2ef326fa3445603cd6cbe99249e3742e", "83b7234225a5d9ad8a4e80708aba72e1"),
    "ptx": ("83a10d9959e636433f3f5e0c7b21adbb", "085b3a04678c2537a40c2d74f9bbeccb"),
    "link": ("9d47e482841aa6aade0c94dab278d9d2", "87a00018c6c32c694d49a66c6f7fa384"),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_keeps_its_cache_key_and_its_bundle_key(name):
    plan = REQUESTS[name]().plan(Toolchain())
    cache_key = key_of(plan, Circumstances(builds=("a library's build",), directory=None))
    bundle_key = asked_of(plan.job, movable=True).digest()
    assert (cache_key.hex()[:32], bundle_key.hex()[:32]) == PINNED[name]
