"""The compile and link commands."""

from __future__ import annotations

import argparse
import io
import os
import sys
from typing import Any

from cudalink import formats
from cudalink.arch import Arch, parse_arch
from cudalink.cache import settings
from cudalink.cli.output import Misuse, progress, require_file, write_whole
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
    sources, binaries = _read_inputs(arguments)
    archs = _archs(arguments, kind, needed=bool(sources))
    store = settings.resolve(settings.directory(arguments.cache_dir) if arguments.cache_dir else None)
    targets = {arch: _target(arguments, kind, arch) for arch in archs}
    # One source needs no link, unless it is NVVM IR that has to be assembled.
    alone = arguments.command == "compile" and len(sources) == 1 and not binaries
    direct = {arch: alone and (sources[0][1] == "c++" or targets[arch] != "cubin") for arch in archs}
    orders = [
        _order(arguments, source, arch, targets[arch], direct=direct[arch]) for arch in archs for source in sources
    ]
    compiled, results = iter(_compile(orders, store, arguments.jobs or None)), []
    with progress("linking", len(archs)) as count:
        for arch in archs:
            parts = [next(compiled) for _ in sources] + binaries
            results.append(parts[0] if direct[arch] else _link(arguments, parts, arch, targets[arch], store))
            count(1)
    data = content(make_fatbin(*results) if kind == "fatbin" else results[0])
    write_whole(arguments.output, data.rstrip(b"\0") if kind == "ptx" else data)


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


def _read_inputs(arguments: argparse.Namespace) -> tuple[list[tuple[str, str, bytes]], list[ObjectCode]]:
    sources, binaries = [], []
    for path in arguments.files:
        if language := _LANGUAGES.get(os.path.splitext(path)[1].lower()):
            sources.append((path, language, files.read_file(path, files.SOURCE_LIMIT)))
            continue
        binaries.append(ObjectCode.from_file(path))
        if arguments.command == "compile" and (found := binaries[-1].code_type) != "ptx":
            raise Misuse(f"'{path}' is {formats.NOUNS[found]}, not a source. Use: cudalink link")
    return sources, binaries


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


def _target(arguments: argparse.Namespace, kind: str, arch: Arch | None) -> str:
    stops_at_ltoir = arguments.lto and arguments.command == "compile" and len(arguments.files) == 1
    if kind == "fatbin":
        return "ltoir" if stops_at_ltoir else "ptx" if arch and arch.virtual else "cubin"
    if stops_at_ltoir and kind != "ltoir":
        raise Misuse(f"compile -dlto gives LTO-IR: name the output .ltoir, or use cudalink link to get a .{kind}.")
    if kind == "cubin" and arch and arch.virtual:
        raise Misuse(f"A .cubin needs a real architecture: use --arch {arch._replace(virtual=False)}.")
    return kind


def _fields(arguments: argparse.Namespace, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name))}


def _order(
    arguments: argparse.Namespace, source: tuple[str, str, bytes], arch: Arch | None, target: str, *, direct: bool
) -> tuple[Program, str, tuple[()]]:
    path, language, data = source
    if not direct:
        target = "ltoir" if arguments.lto or target != "cubin" else "cubin" if language == "c++" else "ptx"
    fields = _fields(arguments, _SHARED_FIELDS + _CXX_FIELDS if language == "c++" else ("debug",))
    if language == "nvvm":
        fields["use_libdevice"] = b"__nv_" in data
    elif arguments.rdc == "true" or not direct:
        fields["relocatable_device_code"] = True
    return Program(data, language, ProgramOptions(name=path, arch=str(arch), **fields)), target, ()


def _compile(orders: list[tuple[Program, str, tuple[()]]], store: Any, jobs: int | None) -> list[ObjectCode]:
    logs = io.StringIO()
    try:
        with progress("compiling", len(orders)) as count:
            if len(orders) > 1 and jobs != 1:
                from cudalink.batch import build_all

                return build_all(orders, store, jobs, logs=logs, on_done=count)
            results = []
            for program, target, _ in orders:
                results.append(program.compile(target, logs=logs, cache=False if store is None else store))
                count(1)
            return results
    except BatchError as failure:
        # The same fault tends to come once per architecture.
        raise BatchError("\n".join(dict.fromkeys(map(str, failure.errors.values())))) from None
    finally:
        sys.stderr.write(logs.getvalue())


def _link(
    arguments: argparse.Namespace, parts: list[ObjectCode], arch: Arch | None, target: str, store: Any
) -> ObjectCode:
    options = LinkerOptions(
        name=arguments.output,
        arch=str(arch) if arch else None,
        link_time_optimization=arguments.lto or None,
        incremental=arguments.command == "compile" and arguments.rdc == "true" and target == "cubin",
        **_fields(arguments, _SHARED_FIELDS),
    )
    if arguments.use_fast_math and parts[0].code_type == "ltoir":  # LTO generates the code, so it must be told too
        options.ftz, options.fma, options.prec_div, options.prec_sqrt = True, True, False, False
    linker = Linker(*parts, options=options)
    result = linker.link(target, cache=False if store is None else store)
    sys.stderr.write(linker.get_info_log() + linker.get_error_log())
    return result
