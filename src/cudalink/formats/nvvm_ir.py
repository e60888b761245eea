"""NVVM IR: which kernels it defines, and how to keep them alive through LTO."""

from __future__ import annotations

import re

_NAME = rb'@(?:([-\w$.]++)|"([^"\n]*+)")'
_NOISE = re.compile(rb'("[^"\n]*+"?)|;[^\n]*+')
_ANNOTATION = re.compile(rb"^[ \t]*+!\d++ *+= *+(?:distinct )?!\{[^@\n]*+" + _NAME + rb"([^\n]*+)", re.MULTILINE)
_IS_KERNEL = re.compile(rb'!"kernel", *+i32 1\b')
_DEFINITION = re.compile(rb"^[ \t]*+define\b([^@\n]*+)" + _NAME, re.MULTILINE)
_USED = re.compile(rb'^[ \t]*+@"?llvm\.used"? *+=[^\[\n]*+\[[^\]\n]*+\]([^\]]*+)', re.MULTILINE)
_DATA_LAYOUT = re.compile(rb'^[ \t]*+target datalayout *+= *+"[^"\n]*+"', re.MULTILINE)
_DEFAULT_LAYOUT = (
    b'target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-'
    b'f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"'
)


def is_bitcode(data: bytes) -> bool:
    return data.startswith((b"BC\xc0\xde", b"\xde\xc0\x17\x0b"))


def kernels(text: bytes) -> tuple[set[bytes], set[bytes]]:
    """The kernels that textual IR exports, and those of them that ``@llvm.used`` does not list."""
    code = _NOISE.sub(rb"\1", text)
    annotated = {plain or quoted for plain, quoted, rest in _ANNOTATION.findall(code) if _IS_KERNEL.search(rest)}
    exported = {
        plain or quoted
        for prefix, plain, quoted in _DEFINITION.findall(code)
        if (b"ptx_kernel" in prefix or (plain or quoted) in annotated)
        and not {b"internal", b"private"} & {*prefix.split()}
    }
    used = {plain or quoted for listed in _USED.findall(code) for plain, quoted in re.findall(_NAME, listed)}
    return exported, exported - used


def keeper(names: list[bytes], like: bytes, version: tuple[int, int]) -> bytes:
    """A module that only lists `names` in ``@llvm.used``. The lists of all modules are merged."""
    layout = None if is_bitcode(like) else _DATA_LAYOUT.search(like)
    lines = [layout[0] if layout else _DEFAULT_LAYOUT, b'target triple = "nvptx64-nvidia-cuda"']
    lines += [b'declare void @"%s"()' % name for name in names]
    if names:
        listed = b", ".join(b'i8* bitcast (void ()* @"%s" to i8*)' % name for name in names)
        lines.append(b'@llvm.used = appending global [%d x i8*] [%s], section "llvm.metadata"' % (len(names), listed))
    return b"\n".join([*lines, b"!nvvmir.version = !{!0}", b"!0 = !{i32 %d, i32 %d}\n" % version])
