"""A user's program that runs unchanged on every release: it uses public names only. Each command prints JSON.

    surface               lists the public signatures, and the flags of the command line
    build TIERS GROUP...  runs groups of builds; TIERS is "off", or folders, Redis URLs and bundles with commas between
    record FILE GROUP...  records them into a bundle
    pickles               pickles what a user of 0.1.0 could have stored
    more-pickles          pickles what 0.2.0 added
    pickled-kernels       pickles the Kernels that 0.3.0 added

Names that 0.1.0 lacks are looked up where they are used.
"""

import base64
import contextlib
import functools
import hashlib
import importlib.util
import inspect
import io
import json
import os
import pathlib
import pickle
import re
import runpy
import shlex
import sys
import warnings
from importlib import import_module

import cudalink
from cudalink import (
    CUDAError,
    Linker,
    LinkerOptions,
    ObjectCode,
    Program,
    ProgramOptions,
    compile_many,
    make_fatbin,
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
    "cudalink.integrations.cuda_core",
]
COMMANDS = ["", "doctor", "compile", "link", "inspect", "cache", "bundle record", "bundle info"]
KERNEL = 'extern "C" __global__ void store(float *out) { *out = out[1] * out[2] + 2.5f; }'
CALLER = '__device__ int shift(int); extern "C" __global__ void caller(int *out) { *out = shift(*out); }'
CALLEE = "__device__ int shift(int x) { return x + 10; }"
TEMPLATE = "template <int N> __global__ void fill(int *out) { int unused; *out = N; }"
USES_V = 'extern "C" __global__ void store(int *out) { *out = V; }'
# After a PCH of this header, 0.2.0 does not choose the overload in PACKET, and on CUDA 13 it loses the pragma too.
WIRE = """struct Cell {};
template <class T> __device__ int weight(T) { return 100; }
template <class T> __device__ int weigh(T value) { return weight(value); }
__device__ inline int weigh_one() { return weigh(Cell()); }
#pragma pack(1)
"""
PACKET = """struct Packet { char tag; double value; };
__device__ int weight(Cell) { return 200; }
extern "C" __global__ void measure(int *out) { *out = sizeof(Packet) + weigh(Cell()) + EDIT; }"""
# This makes a header count as heavy, and takes no time to compile.
BULK = f"// {'x' * 100}\n" * 11000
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


def command_line(words):
    """What `python -m cudalink` prints. It runs in this process, to save time."""
    printed = io.StringIO()
    arguments = sys.argv
    sys.argv = ["cudalink", *shlex.split(words)]
    try:
        with contextlib.redirect_stdout(printed):
            runpy.run_module("cudalink", run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise CUDAError(f"'cudalink {words}' ended with status {end.code}.") from None
    finally:
        sys.argv = arguments
    return printed.getvalue()


def flags_of(command):
    text = re.sub(r"\x1b\[[\d;]*m", "", command_line(f"{command} --help"))
    rows = re.findall(r"(?m)^  (-.*?)(?:  |$)", text)
    # The help shows only some spellings of each flag, so the table is read in the releases that have one.
    for package, module in (("cudalink.flags", "cudalink.flags.table"), ("cudalink.cli.flags", "cudalink.cli.flags")):
        if command in ("compile", "link") and importlib.util.find_spec(package):
            table = importlib.import_module(module)
            return [name for name, flag in table.BY_NAME.items() if not isinstance(flag.effect, table.Refused)]
    return [spelling.split()[0] for row in rows for spelling in row.split(", ")]


def surface():
    """Each public name, with its parameters if it can be called, and each flag of each command."""
    names = {" ".join(["$ cudalink", *command.split(), flag]): [] for command in COMMANDS for flag in flags_of(command)}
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


def write(path, text):
    """A file that is there stays as it is, because a test may have edited it."""
    path = pathlib.Path(path)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return path.absolute()


def link_with(kind, **options):
    """Link a kernel whose compile had these options."""
    part = program(KERNEL, relocatable_device_code=True, **options).compile(kind)
    return Linker(part, options=LinkerOptions(arch=80)).link("cubin")


def cubin(source, **options):
    return program(source, **options).compile("cubin")


# Since 0.2.0, these hit after the application has moved. Each of the first group reads inc/v.h.
READERS_OF_V = {
    "absolute include_path": lambda: cubin(f"#include <v.h>\n{USES_V}", include_path=os.path.abspath("inc")),
    "absolute -I": lambda: cubin(f"#include <v.h>\n{USES_V}", extra_flags=["-I", os.path.abspath("inc"), "-DA"]),
    "absolute name": lambda: cubin(f'#include "inc/v.h"\n{USES_V}', name=os.path.abspath("k.cu")),
    "absolute pre_include": lambda: cubin(USES_V, pre_include=os.path.abspath("inc/v.h")),
    "small header": lambda: cubin(f'#include "inc/v.h"\n{USES_V}'),
    "standard header": lambda: cubin(f'#include <stdint.h>\n#include "inc/v.h"\n{USES_V}'),
}
MOVABLE = {
    **READERS_OF_V,
    "cuda_fp16.h": lambda: cubin(f"#include <cuda_fp16.h>\n{KERNEL}"),
    "implicit header": lambda: cubin(USES_V, define_macro="V=INT_MAX"),
    "no __device__": lambda: cubin(f"int one() {{ return 1; }}\n{USES_V}", define_macro="V=one()"),
    "name expressions": lambda: program(TEMPLATE).compile("cubin", ["fill<3>"]),
    "options that travel": lambda: link_with("ltoir", fma=False, max_register_count=32),
}


def whole_file(name, text):
    return Program.from_file(write(name, text), {"arch": 80}).compile("cubin")


TESTS_GNUC = f"#ifndef __GNUC__\n{KERNEL}\n#endif"
WHOLE_FILES = {
    "whole file": lambda: whole_file("whole.cu", f"{KERNEL}\nint main() {{}}"),
    "whole file with no host code": lambda: whole_file("kernels.cu", KERNEL),
}
# A cache of 0.4.0 or an earlier release builds these again.
OUTDATED = {*WHOLE_FILES, "standard header", "implicit header"}


def in_folder(number):
    header = write(f"variants/{number}/v.h", f"#define V {number}\n")
    return program(f"#include <v.h>\n{USES_V}", include_path=header.parent).compile("ptx")


def packet(opening, edit, **options):
    return cubin(f"{opening}\n{PACKET.replace('EDIT', str(edit))}", **options)


def many_bytes(edit):
    write("wire.h", BULK + WIRE)
    return packet('#include "wire.h"', edit)


def many_files(edit):
    for number in range(160):
        write(f"parts/{number}.h", f"struct Part{number};\n")
    write("parts.h", "".join(f'#include "parts/{number}.h"\n' for number in range(160)) + WIRE)
    return packet('#include "parts.h"', edit)


def in_memory(edit):
    return packet("#include <memory.h>", edit, headers={"memory.h": BULK + WIRE})


def pre_included(edit):
    write("bulk.h", BULK)
    write("small.h", WIRE)
    return packet('#include "small.h"', edit, pre_include="bulk.h")


def never_read(edit):
    """0.2.0 weighed headers with no regard to #if."""
    write("bulk.h", BULK)
    write("optional.h", f'#if 0\n#include "bulk.h"\n#endif\n{WIRE}')
    return packet('#include "optional.h"', edit)


def light():
    write("small.h", WIRE)
    return packet('#include "small.h"', 0)


def heavy_but_late():
    write("wire.h", BULK + WIRE)
    return packet('struct First;\n#include "wire.h"', 0)


# 0.2.0 compiled the first edit plainly, made a PCH with the second, and reused it for the third.
HEAVY = {
    f"{make.__name__} {edit}": functools.partial(make, edit)
    for make in (many_bytes, many_files, in_memory, pre_included, never_read)
    for edit in (1, 2, 3)
}
GROUPS = {
    "first": BUILDS,
    "movable": MOVABLE,
    "remarks": {"a macro of nvcc's": lambda: cubin(TESTS_GNUC)},
    # A key keeps 32 manifests.
    "folders": {f"folder {number}": functools.partial(in_folder, number) for number in range(34)},
    "fatbin": {"fatbin": lambda: make_fatbin(cubin(KERNEL, arch=80), cubin(KERNEL, arch=86))},
    "whole": {
        **WHOLE_FILES,
        "kernel": lambda: cudalink.Kernel(program(TEMPLATE), "fill<4>").__reduce__()[1][0],
    },
    # 0.3.0 neither wrote the options of LTO-IR into a fatbin, nor read them from one.
    "recorded": {
        "fatbin": lambda: make_fatbin(program(KERNEL, fma=False).compile("ltoir")),
        "link": lambda: Linker(ObjectCode.from_file("unfused.fatbin"), options=LinkerOptions(arch=80)).link("cubin"),
    },
    "heavy": HEAVY,
    "bytes": {name: make for name, make in HEAVY.items() if name.startswith("many_bytes")},
    "light": {"light": light, "heavy but late": heavy_but_late},
    # 0.2.0 did not pass these options on to the link.
    "ptxas": {kind: functools.partial(link_with, kind, ptxas_options="-dlcm=cg") for kind in ("ltoir", "ptx")},
}


def tier(place):
    if "://" in place:
        return cudalink.utils.RedisProgramCache(place, timeout=30)
    if place.endswith(".bundle"):
        return cudalink.utils.Bundle(place)
    return FileStreamProgramCache(place)


def build(places, *groups):
    """What each build gave, for those that this toolchain can do, and whether it missed the last tier."""
    write("inc/v.h", "#define V 1\n")
    tiers = [] if places == "off" else [tier(place) for place in places.split(",")]
    # 0.1.0 takes no list.
    set_default_cache(tiers[0] if len(tiers) == 1 else tiers or False)
    builds = {name: make for group in groups for name, make in GROUPS[group].items()}
    results = {}
    for name, make in builds.items():
        misses = tiers[-1].misses if tiers else 0
        try:
            code = make()
        except (CUDAError, ImportError) as error:
            print(f"{name}: {error}", file=sys.stderr)
            continue
        digest = hashlib.sha256(code.code + repr(code.symbol_mapping).encode()).hexdigest()
        results[name] = {"digest": digest, "missed": not tiers or tiers[-1].misses > misses}
    options = ProgramOptions(arch=80, debug=True, include_path="inc")
    key = make_program_cache_key(
        code=TEMPLATE, code_type="c++", options=options, target_type="ptx", name_expressions=["b"], extra_digest=b"1"
    )
    return {"results": results, "manual key": key.hex()}


def record(path, *groups):
    """The disk cache turns precompiled headers on."""
    with cudalink.utils.record_bundle(path):
        built = build("cache of the recording", *groups)
    return {**built, "info": json.loads(command_line(f"bundle info {path} --json"))}


def failure(action):
    try:
        action()
    except CUDAError as error:
        return error


def pickles():
    code = program(TEMPLATE, name="fill.cu").compile("cubin", ["fill<1>"])
    values = {
        "code": code,
        "bytes": code.code,
        "program options": ProgramOptions(arch=90, define_macro=["A"], debug=False),
        "linker options": LinkerOptions(arch=90, kernels_used="k"),
        "compile error": failure(lambda: program("oops", name="bad.cu").compile("cubin")),
        "batch error": failure(lambda: compile_many([program(KERNEL), program("oops")], "cubin")),
        "missing file": failure(lambda: ObjectCode.from_file("absent")),
    }
    return pickled(values)


def more_pickles():
    code = program(KERNEL).compile("cubin")
    outcomes = cudalink.compile_each([(program(TEMPLATE), ["fill<1>"]), program("oops")], "cubin", max_workers=1)
    endless = """template <int N> __device__ int f(int x) {
        if constexpr (N) return f<N - 1>(x * N) ^ f<N - 1>(x + N); else return x;
    }
    __global__ void slow(int *p) { *p = f<22>(*p); }"""
    caller = program(CALLER, relocatable_device_code=True).compile("cubin")
    values = {
        "code": code,
        "info": code.info,
        "code with origins": program(KERNEL, fma=False, relocatable_device_code=True).compile("ltoir"),
        "outcomes": sorted(outcomes, key=lambda outcome: outcome.index),
        "program options": ProgramOptions(arch=90, define_macro={"A": 1}, fallbacks=False, warnings_as_errors=True),
        "linker options": LinkerOptions(arch=90, ofast_compile="max"),
        "enum": import_module("cudalink.typing").ObjectCodeFormatType("cubin"),
        "timeout": failure(lambda: compile_many([program(endless)], "cubin", timeout=0.1)),
        "link error": failure(lambda: Linker(caller, options=LinkerOptions(arch=80)).link("cubin")),
        "nvvm error": failure(lambda: program(IR + "oops", "nvvm").compile("ptx")),
        "wrong type": failure(lambda: Program(5, "c++")),
        "closed": failure(use_after_close),
    }
    return pickled(values)


def use_after_close():
    closed = program(KERNEL)
    closed.close()
    closed.compile("cubin")


def pickled_kernels():
    kernels = {
        "of a program": cudalink.Kernel(program(KERNEL), "store"),
        "of a template": cudalink.Kernel(program(TEMPLATE), "fill<3>"),
        "of a fatbin": cudalink.Kernel(make_fatbin(program(TEMPLATE).compile("ptx", ["fill<2>"])), "fill<2>"),
    }
    return pickled({name: (kernel, repr(kernel), kernel.resources) for name, kernel in kernels.items()})


def pickled(values):
    return {name: base64.b64encode(pickle.dumps(value)).decode() for name, value in values.items()}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    commands = (surface, build, record, pickles, more_pickles, pickled_kernels)
    command = {function.__name__.replace("_", "-"): function for function in commands}[sys.argv[1]]
    print(json.dumps(command(*sys.argv[2:]), indent=1))
