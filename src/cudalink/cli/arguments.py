"""The arguments of the compile and link commands."""

import argparse
import functools

OUTPUTS = ("cubin", "ptx", "ltoir", "fatbin")


def _truth(word: str) -> bool:
    if word not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"takes true or false, not {word!r}")
    return word == "true"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_files(parser)
    _add_preprocessing(parser.add_argument_group("preprocessing"))
    _add_code_generation(parser.add_argument_group("code generation"))
    _add_dependencies(parser.add_argument_group("dependency files"))


def _add_files(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help=".cu, .ll, .bc or .ptx; link also takes binaries")
    add("-o", "--output-file", dest="output", metavar="OUT", help=".cubin, .ptx, .ltoir or .fatbin")
    for kind in OUTPUTS:
        add(f"-{kind}", f"--{kind}", dest="kinds", action="append_const", const=kind, help=f"make a .{kind}")
    add("-x", "--x", dest="language", choices=("cu", "c++"), help="take every file for CUDA C++")
    add("--name-expression", dest="expressions", action="append", metavar="NAME", help="instantiate, such as 'f<3>'")
    add("--lowered-names", metavar="FILE", help="write their symbols to FILE as JSON (default: print them)")
    add("-j", "--jobs", type=int, metavar="N", help="compile N files at once (default, or 0: one per core)")


def _add_preprocessing(group: argparse._ArgumentGroup) -> None:
    add_each = functools.partial(group.add_argument, action="append")
    add_each("-I", "--include-path", dest="include_path", metavar="DIR", help="search DIR for headers")
    add_each("-isystem", "--system-include", dest="system_include", metavar="DIR", help="search DIR after those")
    add_each("-D", "--define-macro", dest="define_macro", metavar="NAME[=VALUE]", help="define a macro")
    add_each("-U", "--undefine-macro", dest="undefine_macro", metavar="NAME", help="undefine a macro")
    add_each("-include", "--pre-include", dest="pre_include", metavar="FILE", help="include FILE first")
    group.add_argument("-std", "--std", metavar="c++NN", help="the C++ dialect")


def _add_code_generation(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add_each = functools.partial(add, action="append")
    switch = functools.partial(add, action="store_const", const=True)
    add_each("--arch", "-arch", "--gpu-architecture", help="such as sm_90, or native, all, all-major")
    add_each("-gencode", "--generate-code", dest="gencode", metavar="arch=A,code=C", help="as for nvcc")
    add_each("-code", "--gpu-code", dest="code", help="as for nvcc")
    add("-rdc", "--relocatable-device-code", dest="rdc", choices=("true", "false"), help="-rdc alone means true")
    switch("-dlto", "--dlink-time-opt", "-lto", "--lto", dest="lto", help="link-time optimisation")
    switch("-G", "--device-debug", dest="debug", help="debug information")
    switch("-lineinfo", "--generate-line-info", dest="lineinfo", help="line information")
    switch("-use_fast_math", "--use_fast_math", help="faster, less exact arithmetic")
    for flag, field in {"fmad": "fma", "ftz": "ftz", "prec-div": "prec_div", "prec-sqrt": "prec_sqrt"}.items():
        add(f"-{flag}", f"--{flag}", dest=field, type=_truth, metavar="true|false", help="as for nvcc")
    switch("-restrict", "--restrict", help="pointer parameters do not overlap")
    switch("-extra-device-vectorization", "--extra-device-vectorization", help="as for nvcc")
    switch("-tile", "--tile", "-enable-tile", "--enable-tile", dest="tile", help="compile Tile C++")
    add("-maxrregcount", "--maxrregcount", dest="max_register_count", type=int, metavar="N", help="register limit")
    switch("-w", "--disable-warnings", dest="disable_warnings", help="give no warnings")
    switch("-Werror", dest="warnings_as_errors", help="fail on a warning")
    add_each("-diag-suppress", "--diag-suppress", metavar="N", help="drop these diagnostics")
    split = functools.partial(add, action="extend", type=lambda listed: listed.replace(",", " ").split())
    split("-Xptxas", "--ptxas-options", dest="ptxas_options", metavar="OPTION,...", help="pass to ptxas")
    add_each("-Xnvrtc", "--nvrtc-options", dest="extra_flags", metavar="FLAG", help="pass to NVRTC, as it is")


def _add_dependencies(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    choose = functools.partial(add, dest="dependencies", action="store_const")
    choose("-MD", "--generate-dependencies-with-compile", const="all", help="list every header")
    choose("-MMD", "--generate-nonsystem-dependencies-with-compile", const="users", help="list only your own")
    add("-MF", "--dependency-output", dest="depfile", metavar="FILE", help="where (default: OUT, ending in .d)")
    add(
        "-MT", "--dependency-target-name", dest="dependency_targets", action="append", metavar="NAME", help="the target"
    )
    add(
        "-MP", "--generate-dependency-targets", dest="phony_headers", action="store_true", help="a rule for each header"
    )
