"""NVVM IR: which kernels it defines, and how to keep them alive through LTO."""

import re
from typing import NamedTuple

from cudalink.formats import is_bitcode

_NAME = rb'@(?:([-\w$.]++)|"([^"\n]*+)")'
_NOISE = rb'("[^"\n]*+"?)|;[^\n]*+'
_ANNOTATION = rb"(?m)^[ \t]*+!\d++ *+= *+(?:distinct )?!\{[^@\n]*+" + _NAME + rb"([^\n]*+)"
_IS_KERNEL = rb'!"kernel", *+i32 1\b'
_DEFINITION = rb"(?m)^[ \t]*+define\b([^@\n]*+)" + _NAME
_USED = rb'(?m)^[ \t]*+@"?llvm\.used"? *+=[^\[\n]*+\[[^\]\n]*+\]([^\]]*+)'
_DATA_LAYOUT = rb'(?m)^[ \t]*+target datalayout *+= *+"[^"\n]*+"'
_DEFAULT_LAYOUT = (
    b'target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-'
    b'f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"'
)


class Kernels(NamedTuple):
    """The kernels that IR exports, and those of them that ``@llvm.used`` does not list."""

    exported: set[bytes]
    unlisted: set[bytes]


def kernels(text: bytes) -> Kernels:
    code = re.sub(_NOISE, rb"\1", text)
    annotated = set()
    for plain, quoted, rest in re.findall(_ANNOTATION, code):
        if re.search(_IS_KERNEL, rest):
            annotated.add(plain or quoted)
    exported = set()
    for prefix, plain, quoted in re.findall(_DEFINITION, code):
        name = plain or quoted
        is_kernel = b"ptx_kernel" in prefix or name in annotated
        if is_kernel and {b"internal", b"private"}.isdisjoint(prefix.split()):
            exported.add(name)
    used = {plain or quoted for listed in re.findall(_USED, code) for plain, quoted in re.findall(_NAME, listed)}
    return Kernels(exported, exported - used)


def keeper(names: list[bytes], like: bytes, version: tuple[int, int]) -> bytes:
    """A module that only lists `names` in ``@llvm.used``. The lists of all modules are merged."""
    layout = _DEFAULT_LAYOUT
    if not is_bitcode(like) and (match := re.search(_DATA_LAYOUT, like)):
        layout = match[0]
    lines = [layout, b'target triple = "nvptx64-nvidia-cuda"']
    lines += [b'declare void @"%s"()' % name for name in names]
    if names:
        listed = b", ".join(b'i8* bitcast (void ()* @"%s" to i8*)' % name for name in names)
        lines.append(b'@llvm.used = appending global [%d x i8*] [%s], section "llvm.metadata"' % (len(names), listed))
    return b"\n".join([*lines, b"!nvvmir.version = !{!0}", b"!0 = !{i32 %d, i32 %d}\n" % version])
