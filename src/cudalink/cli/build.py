"""The compile and link commands."""

import argparse
import io
import json
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from cudalink import formats
from cudalink.arch import Arch
from cudalink.backends.base import Result
from cudalink.batch import Order, build_all
from cudalink.build.caches import Caches, from_environment
from cudalink.build.stream import Limits
from cudalink.cli import archs, depfile
from cudalink.cli.arguments import OUTPUTS
from cudalink.cli.output import STANDARD_OUTPUT, Misuse, is_standard_output, progress, require_file, write_whole
from cudalink.errors import BatchError
from cudalink.fatbin import make_fatbin
from cudalink.formats import files
from cudalink.formats.source import Source
from cudalink.linker import Linker, LinkerOptions
from cudalink.object_code import ObjectCode, content
from cudalink.options.table import rows_of
from cudalink.program import Program, ProgramOptions

_LANGUAGES = {
    **dict.fromkeys((".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c"), "c++"),
    **dict.fromkeys((".ll", ".bc", ".nvvm"), "nvvm"),
}
_FAST_MATH = rows_of(ProgramOptions)["use_fast_math"].implies
_FLOAT_FIELDS = tuple(_FAST_MATH)
_NVVM_FIELDS = ("debug", "warnings_as_errors", *_FLOAT_FIELDS)
_LINK_FIELDS = ("debug", "lineinfo", "max_register_count", "ptxas_options")


class _Inputs(NamedTuple):
    sources: list[Source]
    binaries: list[ObjectCode]


class _Goal(NamedTuple):
    """What to build for one architecture. With `direct`, the one source compiles to it, and there is no link."""

    arch: Arch | None
    source_arch: Arch | None
    target: str
    direct: bool


def run(arguments: argparse.Namespace) -> None:
    kind = _settle_output(arguments)
    _settle_paths(arguments)
    inputs = _read_inputs(arguments)
    goals = _goals(arguments, inputs, kind)
    caches = from_environment(arguments.cache_dir)
    orders = [_order(arguments, source, goal) for goal in goals for source in inputs.sources]
    compile_results: list[Result] = []
    compiled = iter(_compile(arguments, orders, caches, compile_results))
    results = []
    with progress("linking", len(goals)) as count:
        for goal in goals:
            parts = [next(compiled) for _ in inputs.sources] + inputs.binaries
            results.append(parts[0] if goal.direct else _link(arguments, parts, goal, caches))
            count(1)
    output = make_fatbin(*results, cache=caches) if kind == "fatbin" else results[0]
    # The output comes last, so that a build system never sees a new one beside an old list of its dependencies.
    if arguments.depfile:
        depfile.write(arguments, compile_results)
    _write_lowered_names(arguments, output)
    write_whole(arguments.output, content(output).rstrip(b"\0") if kind == "ptx" else content(output))


def _settle_output(arguments: argparse.Namespace) -> str:
    """Returns the kind of output. Its path is filled in if it was left out."""
    kinds = set(arguments.kinds or ())
    if arguments.output is None and not kinds:
        raise Misuse("Name the output with -o, or its kind with -cubin, -ptx, -ltoir or -fatbin.")
    if arguments.output is None:
        arguments.output = f"{os.path.splitext(os.path.basename(arguments.files[0]))[0]}.{min(kinds)}"
    kinds |= {os.path.splitext(arguments.output)[1][1:].lower()}.intersection(OUTPUTS)
    if not kinds:
        raise Misuse(
            f"The output '{arguments.output}' must end in .cubin, .ptx, .ltoir or .fatbin, which says what to build. "
            "For any other name, pass -cubin, -ptx, -ltoir or -fatbin. cudalink makes no host objects or programs."
        )
    if len(kinds) > 1:
        raise Misuse(f"The output cannot be both {' and '.join(sorted(kinds))}.")
    return str(kinds.pop())


def _settle_paths(arguments: argparse.Namespace) -> None:
    """The dependency file's path is filled in if it was left out."""
    if arguments.jobs is not None and arguments.jobs < 0:
        raise Misuse("-j takes the number of files to compile at once.")
    for path in arguments.files:
        require_file(path)
    if is_standard_output(arguments.output) and arguments.expressions and not arguments.lowered_names:
        raise Misuse("With -o -, the lowered names need a file of their own: pass --lowered-names FILE.")
    if is_standard_output(arguments.output) and arguments.dependencies and not arguments.depfile:
        raise Misuse("With -o -, the dependency file needs a name of its own: pass -MF FILE.")
    if arguments.dependencies and not arguments.depfile:
        arguments.depfile = f"{os.path.splitext(arguments.output)[0]}.d"
    outputs = [arguments.output, arguments.lowered_names, arguments.depfile]
    if outputs.count(STANDARD_OUTPUT) > 1:
        raise Misuse("Only one output can be -, which is standard output.")
    for output in filter(None, outputs):
        if output == STANDARD_OUTPUT:
            continue
        if os.path.isdir(output) or not os.path.isdir(os.path.dirname(output) or "."):
            raise Misuse(f"The output '{output}' must be a file in a folder that exists.")
        if os.path.exists(output) and any(os.path.samefile(path, output) for path in arguments.files):
            raise Misuse(f"The output '{output}' is also an input.")


def _read_inputs(arguments: argparse.Namespace) -> _Inputs:
    inputs = _Inputs([], [])
    for path in arguments.files:
        if language := "c++" if arguments.language else _LANGUAGES.get(os.path.splitext(path)[1].lower()):
            inputs.sources.append(Source(path, language, files.read_file(path, files.SOURCE_LIMIT)))
            continue
        binary = ObjectCode.from_file(path)
        if arguments.command == "compile" and binary.code_type != "ptx":
            raise Misuse(f"'{path}' is {formats.NOUNS[binary.code_type]}, not a source. Use: cudalink link")
        inputs.binaries.append(binary)
    if arguments.expressions and [source.kind for source in inputs.sources].count("c++") != 1:
        raise Misuse("--name-expression needs exactly one C++ source. Compile that one by itself, with -rdc.")
    return inputs


def _goals(arguments: argparse.Namespace, inputs: _Inputs, kind: str) -> list[_Goal]:
    wanted = archs.read(arguments, kind)
    if not wanted and inputs.sources:
        raise Misuse("There is no GPU to take the architecture from. Pass --arch, for example --arch sm_90.")
    if not wanted:
        return [_Goal(None, None, _target(arguments, kind, None), direct=False)]
    is_alone = arguments.command == "compile" and len(inputs.sources) == 1 and not inputs.binaries
    goals = []
    for one in wanted:
        target = "ltoir" if one.lto and kind == "fatbin" else _target(arguments, kind, one.arch)
        # One source needs no link, unless its PTX has to be assembled.
        direct = is_alone and (target != "cubin" or (one.source_arch == one.arch and inputs.sources[0].kind == "c++"))
        goals.append(_Goal(one.arch, one.source_arch, target, direct))
    return goals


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


def _fields(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """An argument is named after the field that it sets."""
    return {name: value for name in names if (value := getattr(arguments, name, None)) or value is False}


def _order(arguments: argparse.Namespace, source: Source, goal: _Goal) -> Order:
    if source.kind == "nvvm":
        fields = _fields(arguments, _NVVM_FIELDS)
        fields["use_libdevice"] = b"__nv_" in source.data
    else:
        fields = _fields(arguments, rows_of(ProgramOptions))
        fields["include_path"] = [*(arguments.include_path or ()), *(arguments.system_include or ())]
        if arguments.rdc == "true" or not goal.direct:
            fields["relocatable_device_code"] = True
    fields.update(name=source.name, arch=str(goal.source_arch))
    program = Program(source.data, source.kind, ProgramOptions(**fields))
    expressions = arguments.expressions if source.kind == "c++" else ()
    return Order(program, _compile_target(arguments, source, goal), expressions)


def _compile_target(arguments: argparse.Namespace, source: Source, goal: _Goal) -> str:
    if goal.direct:
        return goal.target
    if arguments.lto or goal.target != "cubin":
        return "ltoir"
    return "cubin" if source.kind == "c++" and goal.source_arch == goal.arch else "ptx"


def _compile(
    arguments: argparse.Namespace, orders: list[Order], caches: Caches, results: list[Result]
) -> list[ObjectCode]:
    logs = io.StringIO()
    limits = Limits(arguments.jobs or None, in_process=len(orders) == 1 or arguments.jobs == 1)
    list_headers = bool(arguments.depfile)
    try:
        with progress("compiling", len(orders)) as count:
            return build_all(
                orders, caches, limits, list_headers=list_headers, logs=logs, on_done=count, on_result=results.append
            )
    except BatchError as failure:
        # The same fault tends to come once per architecture.
        raise BatchError("\n".join(dict.fromkeys(map(str, failure.errors.values())))) from None
    finally:
        sys.stderr.write(logs.getvalue())


def _link(arguments: argparse.Namespace, parts: list[ObjectCode], goal: _Goal, caches: Caches) -> ObjectCode:
    fields = _fields(arguments, _LINK_FIELDS)
    # LTO generates the code, and an input from a file does not remember how it was compiled.
    if any(part.code_type == "ltoir" for part in parts):
        if arguments.use_fast_math:
            fields |= _FAST_MATH
        fields |= _fields(arguments, _FLOAT_FIELDS)
    elif any(part.code_type == "ptx" and part.name in arguments.files for part in parts):
        fields |= _fields(arguments, _FLOAT_FIELDS)
    options = LinkerOptions(
        name=arguments.output,
        arch=str(goal.arch) if goal.arch else None,
        link_time_optimization=arguments.lto,
        incremental=arguments.command == "compile" and arguments.rdc == "true" and goal.target == "cubin",
        **fields,
    )
    linker = Linker(*parts, options=options)
    result = linker.link(goal.target, cache=caches)
    sys.stderr.write(linker.get_info_log() + linker.get_error_log())
    return result


def _write_lowered_names(arguments: argparse.Namespace, output: ObjectCode) -> None:
    text = json.dumps({name: os.fsdecode(symbol) for name, symbol in output.symbol_mapping.items()}, indent=2)
    if arguments.lowered_names:
        write_whole(arguments.lowered_names, f"{text}\n".encode())
    elif arguments.expressions:
        print(text)
