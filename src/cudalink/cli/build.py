"""The compile and link commands."""

import contextlib
import functools
import io
import json
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudalink import files, formats
from cudalink.arch import Arch
from cudalink.backends.base import Result
from cudalink.backends.nvfatbin import Packing
from cudalink.batch import Limits, Order, build_all
from cudalink.cli import command as archs
from cudalink.cli.command import Command, Misuse
from cudalink.cli.headers import OwnFiles, follow_includes, own_files, text_of, without_their_warnings
from cudalink.cli.outputs import Outputs, outputs_of, refuse_to_overwrite, reports_of, write_whole
from cudalink.errors import BatchError, ToolchainError, warn
from cudalink.fatbin import pack
from cudalink.formats.image import images_of
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.linker import Linker, LinkerOptions
from cudalink.nvcc import UNLIKE_NVCC, unfilled
from cudalink.object_code import ObjectCode, content, read_sources
from cudalink.options.table import rows_of
from cudalink.pipeline.caches import Caches, from_environment
from cudalink.plans.compile import language_of
from cudalink.program import Program, ProgramOptions, recipe_of
from cudalink.toolchain import driver

# The compile and link commands.

_FAST_MATH = rows_of(ProgramOptions)["use_fast_math"].implies
_FLOAT_FIELDS = tuple(_FAST_MATH)
_NVVM_FIELDS = ("debug", "warnings_as_errors", *_FLOAT_FIELDS)
_LINK_FIELDS = ("debug", "lineinfo", "max_register_count", "ptxas_options")
_LTO_FIELDS = (*_FLOAT_FIELDS, "ofast_compile", "split_compile", "split_compile_extended")
_TAKING_EFFECT_AT_THE_LINK = {
    "ftz": "--ftz=true",
    "prec_div": "--prec-div=false",
    "prec_sqrt": "--prec-sqrt=false",
    "max_register_count": "-maxrregcount",
}
# NVRTC's assembler says this when it is given a newer architecture than the compile's.
_NEWER_ARCH_WARNING = r"(?m)^ptxas warning *: incompatible redefinition for option 'gpu-name'.*\n?"


class _Inputs(NamedTuple):
    sources: list[Source]
    binaries: list[ObjectCode]


class _Goal(NamedTuple):
    """What to build for one architecture. With `direct`, the one source compiles to it, and there is no link."""

    arch: Arch | None
    source_arch: Arch | None
    target: str
    direct: bool

    @property
    def assembles_for_newer_arch(self) -> bool:
        return self.direct and self.target == "cubin" and self.arch != self.source_arch


class _Compiled(NamedTuple):
    codes: list[ObjectCode]
    results: list[Result]


def run(command: Command) -> None:
    outputs = outputs_of(command)
    inputs = _read_inputs(command)
    goals = _goals(command, inputs, outputs.kind)
    caches = from_environment(command.cache_dir)
    cpp_files = [source.name for source in inputs.sources if source.kind == "c++"]
    own = own_files(command, cpp_files)
    log_filter = functools.partial(_without_noise, command, own)
    orders = [_order(command, source, goal, log_filter) for goal in goals for source in inputs.sources]
    save_source = functools.partial(_save_source, command.saved_source, orders[: len(inputs.sources)])
    # NVRTC writes its reports during the compile, before it has listed the headers.
    if reports := [path for path in reports_of(command) if path in outputs.at_risk]:
        refuse_to_overwrite(reports, _included_files(command, cpp_files).paths)
    try:
        compiled = _compile(command, orders, caches, log_filter, list_headers=bool(outputs.depfile or outputs.at_risk))
    except BatchError:
        # The text is most wanted when it does not compile.
        if command.saved_source not in outputs.at_risk or _is_no_header(command, cpp_files):
            save_source()
        raise
    headers = (path for result in compiled.results if result.manifest for path in result.manifest.files)
    refuse_to_overwrite(outputs.at_risk, headers)
    save_source()
    codes = iter(compiled.codes)
    images = []
    with progress("linking", len(goals)) as count:
        for goal in goals:
            parts = [next(codes) for _ in inputs.sources] + inputs.binaries
            images.append(parts[0] if goal.direct else _link(command, outputs.path, parts, goal, caches))
            count(1)
    output = pack(images, caches, _packing(command, goals)) if outputs.kind == "fatbin" else images[0]
    _check_output(outputs, output)
    # The output comes last, so that a build system never sees a new one beside an old list of its dependencies.
    if outputs.depfile:
        write_whole(outputs.depfile, text_of(command, outputs, compiled.results, own))
    _write_lowered_names(command, output)
    write_whole(outputs.path, content(output).rstrip(b"\0") if outputs.kind == "ptx" else content(output))


def _included_files(command: Command, cpp_files: list[str]) -> OwnFiles:
    return follow_includes(command, cpp_files, [*command.include_path, *command.system_include])


def _is_no_header(command: Command, cpp_files: list[str]) -> bool:
    """Decide whether --save-source may replace its file after a failed compile, which gives no list of its headers."""
    included = _included_files(command, cpp_files)
    refuse_to_overwrite([str(command.saved_source)], included.paths)
    # An include of a macro, or a flag that goes straight to NVRTC, can reach files that were not followed.
    if included.is_complete and "extra_flags" not in command.options:
        return True
    warn(f"'{command.saved_source}' is left as it is, because it may be a header. Remove it, or name a new file.")
    return False


def _check_output(outputs: Outputs, output: ObjectCode) -> None:
    """Refuse code that the output's file cannot represent, or warn about what the file loses."""
    if output.code_type != outputs.kind:
        raise ToolchainError(
            f"For this GPU there is only {formats.NOUNS[output.code_type]} of relocatable code, and no {outputs.kind}. "
            "Name an output that ends in .ptx, or pass --arch."
        )
    if output.code_type != "ltoir":
        return
    remembered = {field for origin in output._origins for field in origin.options}
    if "fma" in remembered:
        raise Misuse(
            "--fmad=false takes effect when LTO-IR is linked, and a .ltoir file cannot record it. "
            "Give it to the link instead, or write a .fatbin with -dlto, which records it."
        )
    if lost := [flag for field, flag in _TAKING_EFFECT_AT_THE_LINK.items() if field in remembered]:
        warn(
            f"A .ltoir file does not record {', '.join(lost)}, which the link needs too. "
            "Give the link the same flags, or write a .fatbin with -dlto."
        )


def _read_inputs(command: Command) -> _Inputs:
    inputs = _Inputs([], [])
    for path in command.files:
        language = "c++" if command.all_cpp else language_of(path)
        if language in ("c++", "nvvm"):
            inputs.sources.append(Source(path, language, files.read_file(path, files.SOURCE_LIMIT)))
            continue
        binary = ObjectCode.from_file(path)
        if command.name == "compile" and binary.code_type != "ptx":
            raise Misuse(f"'{path}' is {formats.NOUNS[binary.code_type]}, not a source. Use: cudalink link")
        inputs.binaries.append(binary)
    if command.expressions and [source.kind for source in inputs.sources].count("c++") != 1:
        raise Misuse("--name-expression needs exactly one C++ source. Compile that one by itself, with -rdc.")
    return inputs


def _goals(command: Command, inputs: _Inputs, kind: str) -> list[_Goal]:
    wanted = archs.read(command, kind)
    if not wanted and inputs.sources:
        raise Misuse(driver.missing_arch_message("Pass --arch, for example --arch sm_90."))
    if not wanted:
        return [_Goal(None, None, _target(command, kind, None), direct=False)]
    is_alone = command.name == "compile" and len(inputs.sources) == 1 and not inputs.binaries
    goals = []
    for one in wanted:
        target = "ltoir" if one.lto and kind == "fatbin" else _target(command, kind, one.arch)
        direct = is_alone and (target != "cubin" or _nvrtc_can_assemble(command, inputs.sources[0], one))
        goals.append(_Goal(one.arch, one.source_arch, target, direct))
    return goals


def _nvrtc_can_assemble(command: Command, source: Source, wanted: archs.Wanted) -> bool:
    """Tile kernels have another assembler, which takes the architecture of the compile."""
    return source.kind == "c++" and (wanted.source_arch == wanted.arch or "tile" not in command.options)


def _target(command: Command, kind: str, arch: Arch | None) -> str:
    stops_at_ltoir = command.lto and command.name == "compile" and len(command.files) == 1
    if kind == "fatbin":
        if stops_at_ltoir:
            return "ltoir"
        return "ptx" if arch and arch.virtual else "cubin"
    if stops_at_ltoir and kind != "ltoir":
        raise Misuse(f"compile -dlto gives LTO-IR: name the output .ltoir, or use cudalink link to get a .{kind}.")
    if kind == "cubin" and arch and arch.virtual:
        raise Misuse(f"A .cubin needs a real architecture: use --arch {arch.as_real()}.")
    return kind


def _without_noise(command: Command, own: OwnFiles, log: str) -> str:
    """The log without the warnings that nvcc does not give."""
    if command.options_among(["disable_warnings"]):
        log = unfilled.without_remarks(log)
    return without_their_warnings(re.sub(_NEWER_ARCH_WARNING, "", log), command, own)


def _order(command: Command, source: Source, goal: _Goal, log_filter: Callable[[str], str]) -> Order:
    if source.kind == "nvvm":
        fields = command.options_among(_NVVM_FIELDS)
        fields["use_libdevice"] = b"__nv_" in source.data
    else:
        fields = {"skip_host_code": True} | command.options_among(rows_of(ProgramOptions))
        fields["include_path"] = [*command.include_path, *command.system_include]
        if command.jump_table_density is not None:
            density = f"--jump-table-density={command.jump_table_density}"
            fields["extra_flags"] = [*fields.get("extra_flags", ()), density]
        if command.rdc or not goal.direct:
            fields["relocatable_device_code"] = True
        # Given to NVRTC's own assembler, this keeps the code a whole program. A link would make it relocatable first.
        if goal.assembles_for_newer_arch:
            fields["ptxas_options"] = [*fields.get("ptxas_options", ()), f"-arch={goal.arch}"]
    fields.update(name=source.name, arch=_arch_option(command, goal.source_arch))
    program = Program(source.data, source.kind, ProgramOptions(**fields))
    expressions = command.expressions if source.kind == "c++" else ()
    return Order(program, _compile_target(command, source, goal), expressions, log_filter)


def _arch_option(command: Command, arch: Arch | None) -> str | None:
    """Return the value for the option `arch`. A default stays unset, so that it can adapt to the GPU and the inputs."""
    return str(arch) if command.archs or command.gencodes else None


def _compile_target(command: Command, source: Source, goal: _Goal) -> str:
    if goal.direct:
        return goal.target
    if command.lto or goal.target != "cubin":
        return "ltoir"
    return "cubin" if source.kind == "c++" and goal.source_arch == goal.arch else "ptx"


def _compile(
    command: Command, orders: list[Order], caches: Caches, log_filter: Callable[[str], str], *, list_headers: bool
) -> _Compiled:
    logs = io.StringIO()
    results: list[Result] = []
    limits = Limits(command.jobs or None, in_process=len(orders) == 1 or command.jobs == 1)
    try:
        with progress("compiling", len(orders)) as count:
            codes = build_all(
                orders, caches, limits, list_headers=list_headers, logs=logs, on_done=count, on_result=results.append
            )
    except BatchError as failure:
        # The same fault tends to come once per architecture.
        raise BatchError("\n".join(dict.fromkeys(map(str, failure.errors.values())))) from None
    finally:
        # These are remarks only so that -Werror passes them, as nvcc does.
        sys.stderr.write(log_filter(logs.getvalue()).replace(UNLIKE_NVCC, UNLIKE_NVCC.replace("remark", "warning")))
    return _Compiled(codes, results)


def _link(command: Command, name: str, parts: list[ObjectCode], goal: _Goal, caches: Caches) -> ObjectCode:
    fields = command.options_among(_LINK_FIELDS)
    # LTO generates the code, and an input from a file may not record how it was compiled.
    if any(map(_has_ltoir, parts)):
        if "use_fast_math" in command.options:
            fields |= _FAST_MATH
        fields |= command.options_among(_LTO_FIELDS)
        if command.jump_table_density is not None:
            fields["extra_flags"] = f"-jump-table-density={command.jump_table_density}"
    elif any(part.code_type == "ptx" and part.name in command.files for part in parts):
        fields |= command.options_among(_FLOAT_FIELDS)
    options = LinkerOptions(
        name=name,
        arch=_arch_option(command, goal.arch),
        link_time_optimization=command.lto or None,
        incremental=command.name == "compile" and command.rdc and goal.target == "cubin",
        **fields,
    )
    linker = Linker(*parts, options=options)
    result = linker.link(goal.target, cache=caches)
    sys.stderr.write(linker.get_info_log() + linker.get_error_log())
    return result


def _has_ltoir(part: ObjectCode) -> bool:
    (source,) = read_sources([part])
    return source.kind == "ltoir" or any(image.kind == "ltoir" for image in images_of(source.units))


def _packing(command: Command, goals: list[_Goal]) -> Packing:
    """PTX is assembled when it is loaded, so it carries the flags for that."""
    flags = list(command.flags_for_ptx)
    if command.options.get("fma") is False:
        flags += ["--fmad", "false"]
    if limit := command.options.get("max_register_count"):
        flags.append(f"-maxrregcount={limit}")
    if "split_compile" in command.options:
        flags.append(f"-split-compile={command.options['split_compile']}")
    if "debug" in command.options:
        flags += ["-g", "--dont-merge-basicblocks", "--return-at-end"]
    if "lineinfo" in command.options:
        flags.append("--generate-line-info")
    has_ptx = any(goal.target == "ptx" for goal in goals)
    return Packing(tuple(command.fatbin_flags), tuple(flags) if has_ptx else ())


def _save_source(path: str | None, orders: list[Order]) -> None:
    """Write the compiled text, if a path was given. Each file but the first has its name above it."""
    if not path:
        return
    texts: list[str] = []
    for order in orders:
        if recipe_of(order.program).language == "c++":
            for name, text in order.program.compiled_text(order.name_expressions).items():
                texts.append(f"\n// ==> {name} <==\n{text}" if texts else text)
    write_whole(path, encode("".join(texts)))


def _write_lowered_names(command: Command, output: ObjectCode) -> None:
    text = json.dumps({name: os.fsdecode(symbol) for name, symbol in output.symbol_mapping.items()}, indent=2)
    if command.lowered_names:
        write_whole(command.lowered_names, f"{text}\n".encode())
    elif command.expressions:
        print(text)


@contextlib.contextmanager
def progress(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """On a terminal, keep a line up to date once the work has taken half a second. Yields a way to count."""
    done: list[int] = []
    finished = threading.Event()
    start = time.monotonic()

    def draw() -> None:
        line = ""
        while not finished.wait(0.5):
            line = f"{action} {sum(done)}/{total} ({time.monotonic() - start:.0f} s)"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)

    painter = threading.Thread(target=draw, daemon=True)
    if sys.stderr.isatty():
        painter.start()
    try:
        yield done.append
    finally:
        finished.set()
        if painter.is_alive():
            painter.join()
