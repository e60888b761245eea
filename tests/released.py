"""A user's program that runs unchanged on every release: it uses public names only.

`released.py surface` prints the public signatures. `released.py build CACHE` builds through a cache, and
`released.py pickles` prints what a user could have stored. Each prints JSON.
"""

import base64
import hashlib
import inspect
import json
import pathlib
import pickle
import sys
import warnings
from importlib import import_module

from cudalink import (
    CUDAError,
    Linker,
    LinkerOptions,
    ObjectCode,
    Program,
    ProgramOptions,
    compile_many,
    set_default_cache,
)
from cudalink.utils import FileStreamProgramCache, make_program_cache_key

MODULES = [
    "cudalink",
    "cudalink.linker",
    "cudalink.program",
    "cudalink.utils",
    "cudalink.typing",
    "cudalink.integrations.numba",
]
KERNEL = 'extern "C" __global__ void store(float *out) { *out = out[1] * out[2] + 2.5f; }'
CALLER = '__device__ int shift(int); extern "C" __global__ void caller(int *out) { *out = shift(*out); }'
CALLEE = "__device__ int shift(int x) { return x + 10; }"
TEMPLATE = "template <int N> __global__ void fill(int *out) { int unused; *out = N; }"
PTX = b".version 7.8\n.target sm_80\n.address_size 64\n.visible .entry idle()\n{\n  ret;\n}\n"
IR = """target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-\
f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
define void @from_ir(i32* %out) {
  store i32 5, i32* %out
  ret void
}
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
!nvvm.annotations = !{!1}
!1 = !{void (i32*)* @from_ir, !"kernel", i32 1}
"""


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:
        return []
    return [f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}") for p in found]


def surface():
    """Each public name, with its parameters if it can be called."""
    names = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            path = f"{module.__name__}.{name}"
            is_enum = hasattr(value, "__members__")
            names[path] = [] if is_enum else parameters(value)
            if not inspect.isclass(value):
                continue
            own = [cls for cls in value.__mro__ if cls.__module__.startswith("cudalink")]
            for member in {member for cls in own for member in vars(cls) if not member.startswith("_")}:
                attribute = getattr(value, member)
                names[f"{path}.{member}"] = parameters(attribute) if callable(attribute) else []
            for base in value.__mro__[1:] if issubclass(value, Exception) else ():
                names[f"{path} is a {base.__name__}"] = []
    return dict(sorted(names.items()))


def program(source, language="c++", headers=None, **options):
    return Program(source, language, ProgramOptions(**{"arch": "sm_80", **options}), headers=headers)


def link(kind, target="cubin", **options):
    parts = [program(source, relocatable_device_code=True).compile(kind) for source in (CALLER, CALLEE)]
    return Linker(*parts, options=LinkerOptions(arch=80, **options)).link(target)


def through_numba():
    from numba.cuda.cudadrv import nvvm

    import_module("cudalink.integrations.numba").install()
    return ObjectCode.from_ltoir(nvvm.compile_ir(IR, opt=3, gen_lto=None, arch="compute_80", ftz=True))


BUILDS = {
    "cubin": lambda: program(KERNEL).compile("cubin"),
    "ptx": lambda: program(KERNEL, arch="compute_75", fma=False, define_macro=[("A", 1), "B"]).compile("ptx"),
    "ltoir": lambda: program(KERNEL, use_fast_math=True, name="k.cu").compile("ltoir"),
    "many options": lambda: program(
        KERNEL, std="c++17", device_int128=True, ptxas_options=["-O2"], undefine_macro="A", restrict=True, ftz=False
    ).compile("cubin"),
    "templates and a log": lambda: program(TEMPLATE).compile("cubin", ["fill<1>", b"fill<2>"]),
    "debug": lambda: program(KERNEL, debug=True).compile("cubin"),
    "lineinfo and a header": lambda: program(f'#include "inc/v.h"\n{KERNEL}', lineinfo=True).compile("cubin"),
    "include_path": lambda: program(f"#include <v.h>\n{KERNEL}", include_path="inc").compile("cubin"),
    "pre_include": lambda: program(KERNEL, pre_include="inc/v.h").compile("cubin"),
    "toolkit header": lambda: program(f"#include <cuda_fp16.h>\n{KERNEL}").compile("cubin"),
    "header in memory": lambda: program(f"#include <m.h>\n{KERNEL}", headers={"m.h": "// m"}).compile("cubin"),
    "extra -I": lambda: program(f"#include <v.h>\n{KERNEL}", extra_flags=["-I", "inc", "-DA=1"]).compile("cubin"),
    "extra, unused path": lambda: program(KERNEL, extra_flags="--include-path=inc", fma=True).compile("cubin"),
    "extra -lineinfo": lambda: program(KERNEL, extra_flags="-lineinfo").compile("cubin"),
    "latin-1": lambda: program(f'__device__ char s[] = "\xe9";\n{KERNEL}'.encode("latin-1")).compile("cubin"),
    "utf-16": lambda: program(f"// \xe9\r\n{KERNEL}".encode("utf-16")).compile("cubin"),
    "batch": lambda: compile_many([program(KERNEL, arch=86), program(KERNEL, arch=89)], "cubin")[1],
    "nvvm": lambda: program(IR, "nvvm", device_code_optimize=False, ftz=True, debug=False).compile("ptx"),
    "nvvm ltoir": lambda: program(IR, "nvvm", use_libdevice=True).compile("ltoir"),
    "numba": through_numba,
    "ptx program": lambda: program(PTX, "ptx", lineinfo=True, max_register_count=32).compile("cubin"),
    "link cubins": lambda: link("cubin", kernels_used="caller"),
    "link ptx": lambda: link("ptx", optimization_level=3, extra_flags="-lineinfo"),
    "link ltoir": lambda: link("ltoir", fma=False, verbose=False),
    "link to ptx": lambda: link("ltoir", "ptx"),
    "incremental": lambda: link("cubin", incremental=True, debug=True),
}


def build(folder):
    """What each build gave, for those that this toolchain can do."""
    header = pathlib.Path("inc/v.h")
    if not header.exists():
        header.parent.mkdir()
        header.write_text("#define V 1\n")
    cache = FileStreamProgramCache(folder)
    set_default_cache(cache)
    results = {}
    for name, make in BUILDS.items():
        misses = cache.misses
        try:
            code = make()
        except (CUDAError, ImportError):
            continue
        digest = hashlib.sha256(code.code + repr(code.symbol_mapping).encode()).hexdigest()
        results[name] = {"digest": digest, "missed": cache.misses > misses}
    options = ProgramOptions(arch=80, debug=True, include_path="inc")
    key = make_program_cache_key(
        code=TEMPLATE, code_type="c++", options=options, target_type="ptx", name_expressions=["b"], extra_digest=b"1"
    )
    return {"results": results, "manual key": key.hex()}


def failure(action):
    try:
        action()
    except CUDAError as error:
        return error


def pickles():
    code = program(TEMPLATE, name="fill.cu").compile("cubin", ["fill<1>"])
    store = FileStreamProgramCache("pickled store", max_size_bytes=1000)
    store["key"] = b"value"
    values = {
        "code": code,
        "bytes": code.code,
        "info": code.info,
        "program options": ProgramOptions(arch=90, define_macro=["A"], debug=False),
        "linker options": LinkerOptions(arch=90, kernels_used="k"),
        "store": store,
        "compile error": failure(lambda: program("oops", name="bad.cu").compile("cubin")),
        "batch error": failure(lambda: compile_many([program(KERNEL), program("oops")], "cubin")),
        "missing file": failure(lambda: ObjectCode.from_file("absent")),
    }
    return {name: base64.b64encode(pickle.dumps(value)).decode() for name, value in values.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    command = {"surface": surface, "build": build, "pickles": pickles}[sys.argv[1]]
    print(json.dumps(command(*sys.argv[2:]), indent=1))
