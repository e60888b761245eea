"""The compile and link commands."""

from __future__ import annotations

import argparse
import dataclasses
import io
import os
import sys
from typing import Any, NamedTuple

from cudalink import formats
from cudalink.arch import Arch, parse_arch
from cudalink.batch import Order, build_all
from cudalink.cache import defaults
from cudalink.cache.tiers import Tiers
from cudalink.cli.output import Misuse, progress, require_file, write_whole
from cudalink.dispatch import Limits
from cudalink.errors import BatchError, InputError
from cudalink.fatbin import make_fatbin
from cudalink.formats import files
from cudalink.linker import Linker, LinkerOptions
from cudalink.object_code import ObjectCode, content
from cudalink.program import Program, ProgramOptions
from cudalink.toolchain import driver

_OUTPUTS = ("cubin", "ptx", "ltoir", "fatbin")
_LANGUAGES = {
    **dict.fromkeys((".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c"), "c++"),
    **dict.fromkeys((".ll", ".bc", ".nvvm"), "nvvm"),
}
_SHARED_FIELDS = ("debug", "lineinfo", "max_register_count", "ptxas_options")
_CXX_FIELDS = ("include_path", "define_macro", "undefine_macro", "pre_include", "std", "use_fast_math")


class _SourceFile(NamedTuple):
    path: str
    language: str
    data: bytes


class _Inputs(NamedTuple):
    sources: list[_SourceFile]
    binaries: list[ObjectCode]


class _Goal(NamedTuple):
    """What to build for one architecture. With `direct`, the one source compiles to it, and there is no link."""

    arch: Arch | None
    target: str
    direct: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=".cu, .ll, .bc or .ptx; link also takes binaries")
    add("-o", "--output-file", dest="output", required=True, metavar="OUT", help=".cubin, .ptx, .ltoir or .fatbin")
    add("--arch", "-arch", "--gpu-architecture", action="append", help="such as sm_90; repeat it for a .fatbin")
    add("-I", "--include-path", dest="include_path", action="append", metavar="DIR", help="search DIR for headers")
    add("-D", "--define-macro", dest="define_macro", action="append", metavar="NAME[=VALUE]", help="define a macro")
    add("-U", "--undefine-macro", dest="undefine_macro", action="append", metavar="NAME", help="undefine a macro")
    add("-include", "--pre-include", dest="pre_include", action="append", metavar="FILE", help="include FILE first")
    add("-std", "--std", metavar="c++NN", help="the C++ dialect")
    add("-rdc", "--relocatable-device-code", dest="rdc", choices=("true", "false"), help="-rdc alone means true")
    add("-dlto", "--dlink-time-opt", dest="lto", action="store_true", help="link-time optimisation")
    add("-G", "--device-debug", dest="debug", action="store_true", help="debug information")
    add("-lineinfo", "--generate-line-info", dest="lineinfo", action="store_true", help="line information")
    add("-use_fast_math", "--use_fast_math", action="store_true", help="faster, less exact arithmetic")
    add("-maxrregcount", "--maxrregcount", dest="max_register_count", type=int, metavar="N", help="register limit")
    add("-Xptxas", "--ptxas-options", dest="ptxas_options", action="append", metavar="OPTION", help="pass to ptxas")
    add("-j", "--jobs", type=int, metavar="N", help="compile N files at once (default, or 0: one per core)")


def respell(words: list[str]) -> list[str]:
    """Rewrite the nvcc spellings that argparse would misread."""
    result: list[str] = []
    for word, following in zip(words, [*words[1:], ""], strict=False):
        if result and result[-1] in ("-Xptxas", "--ptxas-options"):
            result[-1] += f"={word}"
        elif word in ("-rdc", "--relocatable-device-code") and following not in ("true", "false"):
            result.append("-rdc=true")
        else:
            result.append(word)
    return result


def run(arguments: argparse.Namespace) -> None:
    kind = _check_paths(arguments)
    inputs = _read_inputs(arguments)
    goals = [_goal(arguments, inputs, kind, arch) for arch in _archs(arguments, kind, needed=bool(inputs.sources))]
    tiers = defaults.from_environment(arguments.cache_dir)
    orders = [_order(arguments, source, goal) for goal in goals for source in inputs.sources]
    compiled = iter(_compile(orders, tiers, arguments.jobs or None))
    results = []
    with progress("linking", len(goals)) as count:
        for goal in goals:
            parts = [next(compiled) for _ in inputs.sources] + inputs.binaries
            if goal.direct:
                results.append(parts[0])
            else:
                results.append(_link(arguments, parts, goal, tiers))
            count(1)
    data = content(make_fatbin(*results, cache=tiers) if kind == "fatbin" else results[0])
    if kind == "ptx":
        data = data.rstrip(b"\0")
    write_whole(arguments.output, data)


def _check_paths(arguments: argparse.Namespace) -> str:
    """Returns the kind of output."""
    output: str = arguments.output
    kind = os.path.splitext(output)[1][1:].lower()
    if kind not in _OUTPUTS:
        raise Misuse(f"The output '{output}' must end in .cubin, .ptx, .ltoir or .fatbin, which says what to build.")
    if os.path.isdir(output) or not os.path.isdir(os.path.dirname(output) or "."):
        raise Misuse(f"The output '{output}' must be a file in a folder that exists.")
    if arguments.jobs is not None and arguments.jobs < 0:
        raise Misuse("-j takes the number of files to compile at once.")
    for path in arguments.files:
        require_file(path)
        if os.path.exists(output) and os.path.samefile(path, output):
            raise Misuse(f"The output '{output}' is also an input.")
    return kind


def _read_inputs(arguments: argparse.Namespace) -> _Inputs:
    inputs = _Inputs([], [])
    for path in arguments.files:
        if language := _LANGUAGES.get(os.path.splitext(path)[1].lower()):
            inputs.sources.append(_SourceFile(path, language, files.read_file(path, files.SOURCE_LIMIT)))
            continue
        binary = ObjectCode.from_file(path)
        if arguments.command == "compile" and binary.code_type != "ptx":
            raise Misuse(f"'{path}' is {formats.NOUNS[binary.code_type]}, not a source. Use: cudalink link")
        inputs.binaries.append(binary)
    return inputs


def _archs(arguments: argparse.Namespace, kind: str, *, needed: bool) -> list[Arch | None]:
    """[None] leaves the architecture to the binaries."""
    try:
        names = [name for given in arguments.arch or () for name in given.split(",")]
        archs: list[Arch | None] = [*dict.fromkeys(parse_arch(name, "--arch") for name in names)]
        archs = archs or [driver.default_arch()]
    except InputError as error:
        raise Misuse(str(error)) from None
    if archs == [None] and needed:
        raise Misuse("There is no GPU to take the architecture from. Pass --arch, for example --arch sm_90.")
    if len(archs) > 1 and kind != "fatbin":
        raise Misuse("Several architectures need an output that ends in .fatbin.")
    return archs


def _goal(arguments: argparse.Namespace, inputs: _Inputs, kind: str, arch: Arch | None) -> _Goal:
    target = _target(arguments, kind, arch)
    is_alone = arguments.command == "compile" and len(inputs.sources) == 1 and not inputs.binaries
    # One source needs no link, unless it is NVVM IR that has to be assembled.
    direct = is_alone and (inputs.sources[0].language == "c++" or target != "cubin")
    return _Goal(arch, target, direct)


def _target(arguments: argparse.Namespace, kind: str, arch: Arch | None) -> str:
    stops_at_ltoir = arguments.lto and arguments.command == "compile" and len(arguments.files) == 1
    if kind == "fatbin":
        if stops_at_ltoir:
            return "ltoir"
        return "ptx" if arch and arch.virtual else "cubin"
    if stops_at_ltoir and kind != "ltoir":
        raise Misuse(f"compile -dlto gives LTO-IR: name the output .ltoir, or use cudalink link to get a .{kind}.")
    if kind == "cubin" and arch and arch.virtual:
        raise Misuse(f"A .cubin needs a real architecture: use --arch {arch.as_real()}.")
    return kind


def _fields(arguments: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name))}


def _order(arguments: argparse.Namespace, source: _SourceFile, goal: _Goal) -> Order:
    if source.language == "nvvm":
        fields = _fields(arguments, ("debug",))
        fields["use_libdevice"] = b"__nv_" in source.data
    else:
        fields = _fields(arguments, _SHARED_FIELDS + _CXX_FIELDS)
        if arguments.rdc == "true" or not goal.direct:
            fields["relocatable_device_code"] = True
    options = ProgramOptions(name=source.path, arch=str(goal.arch), **fields)
    return Order(Program(source.data, source.language, options), _compile_target(arguments, source, goal))


def _compile_target(arguments: argparse.Namespace, source: _SourceFile, goal: _Goal) -> str:
    if goal.direct:
        return goal.target
    if arguments.lto or goal.target != "cubin":
        return "ltoir"
    return "cubin" if source.language == "c++" else "ptx"


def _compile(orders: list[Order], tiers: Tiers, jobs: int | None) -> list[ObjectCode]:
    logs = io.StringIO()
    try:
        with progress("compiling", len(orders)) as count:
            if len(orders) > 1 and jobs != 1:
                return build_all(orders, tiers, Limits(jobs), logs=logs, on_done=count)
            results = []
            for order in orders:
                results.append(order.program.compile(order.target_type, logs=logs, cache=tiers))
                count(1)
            return results
    except BatchError as failure:
        # The same fault tends to come once per architecture.
        raise BatchError("\n".join(dict.fromkeys(map(str, failure.errors.values())))) from None
    finally:
        sys.stderr.write(logs.getvalue())


def _link(arguments: argparse.Namespace, parts: list[ObjectCode], goal: _Goal, tiers: Tiers) -> ObjectCode:
    options = LinkerOptions(
        name=arguments.output,
        arch=str(goal.arch) if goal.arch else None,
        link_time_optimization=arguments.lto or None,
        incremental=arguments.command == "compile" and arguments.rdc == "true" and goal.target == "cubin",
        **_fields(arguments, _SHARED_FIELDS),
    )
    # LTO generates the code, so it must be told too.
    if arguments.use_fast_math and parts[0].code_type == "ltoir":
        options = dataclasses.replace(options, ftz=True, fma=True, prec_div=False, prec_sqrt=False)
    linker = Linker(*parts, options=options)
    result = linker.link(goal.target, cache=tiers)
    sys.stderr.write(linker.get_info_log() + linker.get_error_log())
    return result
