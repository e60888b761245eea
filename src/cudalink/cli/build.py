"""Run ``compile`` or ``link``.

Both commands work in the same way. `run` makes a *goal* for each image of the output, compiles every source for every
goal in one batch, links the parts of each goal, and packs the images if the output is a fatbin. A goal that is the
compile of a single source needs no link, and is called *direct*. No output is written until the whole build has
succeeded, except the text for --save-source.
"""

import contextlib
import functools
import io
import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudalink import files, formats
from cudalink.arch import Arch
from cudalink.backends.base import Result
from cudalink.backends.nvfatbin import Packing
from cudalink.batch import Limits, Order, build_all
from cudalink.cli.headers import (
    ReachedFiles,
    dependency_file,
    follow_includes,
    non_system_files,
    without_system_warnings,
)
from cudalink.cli.outputs import Outputs, outputs_of, refuse_to_overwrite, timing_reports_of, write_code, write_output
from cudalink.errors import BatchError, ToolchainError, warn
from cudalink.fatbin import pack
from cudalink.flags.command import Command, UsageError, WantedImage, wanted_images
from cudalink.formats.image import images_of
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.linker import Linker, LinkerOptions
from cudalink.nvcc import UNLIKE_NVCC, unfilled
from cudalink.object_code import ObjectCode, read_sources
from cudalink.options.table import rows_of
from cudalink.pipeline.caches import Caches, from_environment
from cudalink.plans.compile import language_of
from cudalink.program import Program, ProgramOptions, recipe_of
from cudalink.toolchain import driver

_FAST_MATH = rows_of(ProgramOptions)["use_fast_math"].implies
# These tuples say which of the command's options go to libNVVM, to every link, and to a link that has LTO-IR.
_FLOAT_FIELDS = tuple(_FAST_MATH)
_NVVM_FIELDS = ("debug", "warnings_as_errors", "use_fast_math", *_FLOAT_FIELDS)
_LINK_FIELDS = ("debug", "lineinfo", "max_register_count", "ptxas_options")
_LTO_FIELDS = (*_FLOAT_FIELDS, "ofast_compile", "split_compile", "split_compile_extended")
# The link of LTO-IR has to repeat these options of the compile, which a .ltoir file cannot record.
_TAKING_EFFECT_AT_THE_LINK = {
    "ftz": "--ftz=true",
    "prec_div": "--prec-div=false",
    "prec_sqrt": "--prec-sqrt=false",
    "max_register_count": "-maxrregcount",
}
# NVRTC's assembler says this when it is given a newer architecture than the compile's.
_NEWER_ARCH_WARNING = r"(?m)^ptxas warning *: incompatible redefinition for option 'gpu-name'.*\n?"
# A step that ends sooner than this shows no progress bar. It is also the time between two updates of the bar.
_PROGRESS_SECONDS = 0.5


class _InputFiles(NamedTuple):
    """The command's files: the C++ and NVVM IR that has to be compiled, and the code that only has to be linked."""

    sources: list[Source]
    binaries: list[ObjectCode]


class _ImageGoal(NamedTuple):
    """How one image of the output is built.

    Attributes:
        arch: The image's architecture, or None if the binaries decide it.
        source_arch: The architecture that the sources are compiled for. It may be older than `arch`.
        target: The image's kind: "cubin", "ptx" or "ltoir".
        direct: Whether the compile of the only source gives the image, so that there is no link.
    """

    arch: Arch | None
    source_arch: Arch | None
    target: str
    direct: bool

    @property
    def assembles_for_newer_arch(self) -> bool:
        return self.direct and self.target == "cubin" and self.arch != self.source_arch


class _CompiledSources(NamedTuple):
    """The code of each order, in order, and the results whose manifests list the headers that were read."""

    codes: list[ObjectCode]
    results: list[Result]


def run(command: Command) -> None:
    """Build what the command asks for, and write its outputs."""
    outputs = outputs_of(command)
    inputs = _read_inputs(command)
    goals = _goals_of(command, inputs, outputs.kind)
    caches = from_environment(command.cache_dir)
    cpp_files = [source.name for source in inputs.sources if source.kind == "c++"]

    non_system = non_system_files(command, cpp_files)
    log_filter = functools.partial(_filter_log, command, non_system)
    orders = [_order_for(command, source, goal, log_filter) for goal in goals for source in inputs.sources]
    save_source = functools.partial(_save_source, command.saved_source, orders[: len(inputs.sources)])
    # NVRTC writes its timing reports during the compile, so they are checked against the headers beforehand.
    if reports := [path for path in timing_reports_of(command) if path in outputs.at_risk]:
        refuse_to_overwrite(reports, _included_files(command, cpp_files).paths)
    try:
        compiled = _compile(command, orders, caches, log_filter, list_headers=bool(outputs.depfile or outputs.at_risk))
    except BatchError:
        # Users need the saved source most when it does not compile.
        if command.saved_source not in outputs.at_risk or _may_replace_saved_source(command, cpp_files):
            save_source()
        raise
    headers = (path for result in compiled.results if result.manifest for path in result.manifest.files)
    refuse_to_overwrite(outputs.at_risk, headers)
    save_source()

    codes = iter(compiled.codes)
    images = []
    with _progress("linking", len(goals)) as count:
        for goal in goals:
            parts = [next(codes) for _ in inputs.sources] + inputs.binaries
            images.append(parts[0] if goal.direct else _link(command, outputs.path, parts, goal, caches))
            count(1)
    output = pack(images, caches, _packing_of(command, goals)) if outputs.kind == "fatbin" else images[0]
    _check_output(outputs, output)

    # The output comes last, so that a build system never sees a new output beside an old list of its dependencies.
    if outputs.depfile:
        write_output(outputs.depfile, dependency_file(command, outputs, compiled.results, non_system))
    _write_lowered_names(command, output)
    write_code(outputs.path, output)


def _included_files(command: Command, cpp_files: list[str]) -> ReachedFiles:
    """Find the files that the sources may include, without compiling them."""
    return follow_includes(command, cpp_files, [*command.include_path, *command.system_include])


def _may_replace_saved_source(command: Command, cpp_files: list[str]) -> bool:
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
    (source,) = read_sources([output])
    remembered = {field for origin in source.origins for field in origin.options}
    if "fma" in remembered:
        raise UsageError(
            "--fmad=false takes effect when LTO-IR is linked, and a .ltoir file cannot record it. "
            "Give it to the link instead, or write a .fatbin with -dlto, which records it."
        )
    if lost := [flag for field, flag in _TAKING_EFFECT_AT_THE_LINK.items() if field in remembered]:
        warn(
            f"A .ltoir file does not record {', '.join(lost)}, which the link needs too. "
            "Give the link the same flags, or write a .fatbin with -dlto."
        )


def _read_inputs(command: Command) -> _InputFiles:
    """Read the command's files, and sort them into sources and binaries."""
    inputs = _InputFiles([], [])
    for path in command.files:
        language = "c++" if command.all_cpp else language_of(path)
        if language in ("c++", "nvvm"):
            inputs.sources.append(Source(path, language, files.read_file(path, files.SOURCE_LIMIT)))
            continue
        binary = ObjectCode.from_file(path)
        if command.name == "compile" and binary.code_type != "ptx":
            raise UsageError(f"'{path}' is {formats.NOUNS[binary.code_type]}, not a source. Use: cudalink link")
        inputs.binaries.append(binary)
    if command.expressions and [source.kind for source in inputs.sources].count("c++") != 1:
        raise UsageError("--name-expression needs exactly one C++ source. Compile that one by itself, with -rdc.")
    return inputs


def _goals_of(command: Command, inputs: _InputFiles, kind: str) -> list[_ImageGoal]:
    """Return a goal for each image that an output of this kind is to have."""
    wanted = wanted_images(command, kind)
    if not wanted and inputs.sources:
        raise UsageError(driver.missing_arch_message("Pass --arch, for example --arch sm_90."))
    if not wanted:
        return [_ImageGoal(None, None, _target(command, kind, None), direct=False)]
    is_alone = command.name == "compile" and len(inputs.sources) == 1 and not inputs.binaries
    goals = []
    for image in wanted:
        target = "ltoir" if image.lto and kind == "fatbin" else _target(command, kind, image.arch)
        direct = is_alone and (target != "cubin" or _nvrtc_can_assemble(command, inputs.sources[0], image))
        goals.append(_ImageGoal(image.arch, image.source_arch, target, direct))
    return goals


def _nvrtc_can_assemble(command: Command, source: Source, wanted: WantedImage) -> bool:
    """Return whether NVRTC alone can make this cubin from the source.

    It cannot assemble tile kernels for a newer architecture than that of the compile, because they have another
    assembler.
    """
    return source.kind == "c++" and (wanted.source_arch == wanted.arch or "tile" not in command.options)


def _target(command: Command, kind: str, arch: Arch | None) -> str:
    """Return the kind of the image for `arch`, in an output of this kind."""
    stops_at_ltoir = command.lto and command.name == "compile" and len(command.files) == 1
    if kind == "fatbin":
        if stops_at_ltoir:
            return "ltoir"
        return "ptx" if arch and arch.virtual else "cubin"
    if stops_at_ltoir and kind != "ltoir":
        raise UsageError(f"compile -dlto gives LTO-IR: name the output .ltoir, or use cudalink link to get a .{kind}.")
    if kind == "cubin" and arch and arch.virtual:
        raise UsageError(f"A .cubin needs a real architecture: use --arch {arch.as_real()}.")
    return kind


def _filter_log(command: Command, non_system: ReachedFiles, log: str) -> str:
    """Remove the warnings that nvcc would not give from a compiler's log."""
    if command.options_among(["disable_warnings"]):
        log = unfilled.without_remarks(log)
    return without_system_warnings(re.sub(_NEWER_ARCH_WARNING, "", log), command, non_system)


def _order_for(command: Command, source: Source, goal: _ImageGoal, log_filter: Callable[[str], str]) -> Order:
    """Return the batch's order to compile one source for one goal."""
    if source.kind == "nvvm":
        fields = command.options_among(_NVVM_FIELDS)
        fields["use_libdevice"] = b"__nv_" in source.data
    else:
        fields = {"skip_host_code": True} | command.fields_for_cpp()
        if not goal.direct:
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


def _compile_target(command: Command, source: Source, goal: _ImageGoal) -> str:
    """Return the kind of code to compile a source to: the image itself, or an input for the link that makes it."""
    if goal.direct:
        return goal.target
    if command.lto or goal.target != "cubin":
        return "ltoir"
    return "cubin" if source.kind == "c++" and goal.source_arch == goal.arch else "ptx"


def _compile(
    command: Command, orders: list[Order], caches: Caches, log_filter: Callable[[str], str], *, list_headers: bool
) -> _CompiledSources:
    """Compile the orders as one batch, and print their logs."""
    logs = io.StringIO()
    results: list[Result] = []
    limits = Limits(command.jobs or None, in_process=len(orders) == 1 or command.jobs == 1)
    try:
        with _progress("compiling", len(orders)) as count:
            codes = build_all(
                orders, caches, limits, list_headers=list_headers, logs=logs, on_done=count, on_result=results.append
            )
    except BatchError as failure:
        # The same error usually comes once for each architecture, and is shown only once.
        raise BatchError("\n".join(dict.fromkeys(map(str, failure.errors.values())))) from None
    finally:
        # The log calls differences from nvcc "remarks", so that -Werror does not fail on them. Users see them as
        # warnings.
        sys.stderr.write(log_filter(logs.getvalue()).replace(UNLIKE_NVCC, UNLIKE_NVCC.replace("remark", "warning")))
    return _CompiledSources(codes, results)


def _link(command: Command, name: str, parts: list[ObjectCode], goal: _ImageGoal, caches: Caches) -> ObjectCode:
    """Link the parts of one image, and print the linker's logs."""
    fields = command.options_among(_LINK_FIELDS)
    # For LTO-IR the link generates the code. It needs the options too, since a file may not record how it was compiled.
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


def _packing_of(command: Command, goals: list[_ImageGoal]) -> Packing:
    """Return the flags for packing the fatbin. They include the flags with which the driver is to assemble its PTX."""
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
    write_output(path, encode("".join(texts)))


def _write_lowered_names(command: Command, output: ObjectCode) -> None:
    """Write the mangled name of each --name-expression as JSON, to the file for them or to standard output."""
    text = json.dumps({name: os.fsdecode(symbol) for name, symbol in output.symbol_mapping.items()}, indent=2)
    if command.lowered_names:
        write_output(command.lowered_names, f"{text}\n".encode())
    elif command.expressions:
        print(text)


@contextlib.contextmanager
def _progress(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a progress bar on a terminal while a slow step runs. Yield a function that counts the finished items.

    A thread draws the bar, so that its clock runs during one long compile, and a quick step never imports tqdm.
    """
    counts: list[int] = []
    finished = threading.Event()

    def draw() -> None:
        if finished.wait(_PROGRESS_SECONDS):
            return
        # An install that only serves bundles has no dependencies.
        with contextlib.suppress(ImportError):
            from tqdm import tqdm

            with tqdm(total=total, initial=sum(counts), desc=action, leave=False, miniters=0) as bar:
                while not finished.wait(_PROGRESS_SECONDS):
                    bar.update(sum(counts) - bar.n)

    painter = threading.Thread(target=draw, daemon=True)
    if sys.stderr.isatty():
        painter.start()
    try:
        yield counts.append
    finally:
        finished.set()
        if painter.is_alive():
            painter.join()
