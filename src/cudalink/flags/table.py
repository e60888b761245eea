"""The flags of ``compile`` and ``link``: a table with a row for each of nvcc's flags, and for each of cudalink's own.

A row is a `Flag`. It has the flag's spellings, the kind of value that the flag takes, and its *effect*: to set a field,
to add to a list, to be ignored, or to be refused. reading.py applies the effects. To support a new flag, add a row.

The file has two parts: the kinds of value, and the table.
"""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

# The kinds of value. Their functions split text into lists and words in the way that nvcc does.

_STRING = r'"(?:\\.|[^"\\])*"'
# A string that is never closed takes the rest of the text, so that no quote is looked at twice.
_STRING_OR_REST = _STRING + "?"
_DEFINITION = r"(?s)[^\W\d][\w$]*(\([^()]*\))?(=.*)?"
# On Windows, a backslash is part of a path unless a quote follows it.
_ESCAPE = r'\\(")' if os.name == "nt" else r"\\(.)"


class FlagValue(NamedTuple):
    """The kind of value that a flag takes, such as a number or a list of folders.

    Attributes:
        shown: What stands for the value in the help and in errors.
        read: Turns the value's text into a list of items. It raises ValueError with a description of what it expected.
        optional: If the value may be left out, the pattern that the next word has to match to be taken as the value.
        default: The text to read if an optional value is left out.
    """

    shown: str
    read: Callable[[str], Sequence[object]] = lambda text: [text]
    optional: str | None = None
    default: str = ""


def _split_at_commas(text: str) -> list[str]:
    """Split the text at each comma that is not between double quotes and does not follow a backslash."""
    items: list[list[str]] = [[]]
    for part in re.findall(rf'(?s){_STRING_OR_REST}|\\[,"]|.', text):
        if part == ",":
            items.append([])
        else:
            items[-1].append('"' if part == '\\"' else part.replace("\\,", ","))
    return list(map("".join, items))


def _list_items(text: str) -> list[str]:
    """Return the items of a list with commas, leaving out the empty items."""
    return [item.lstrip() for item in _split_at_commas(text) if item.strip()]


def _is_definition(text: str) -> bool:
    """Return whether the text is one whole macro definition, such as N=3 or F(x)=x."""
    code = re.sub(_STRING_OR_REST, "", text)
    return re.fullmatch(_DEFINITION, text) is not None and code.count("(") == code.count(")")


def _macro_definitions(text: str) -> list[str]:
    """Return the definitions in the value of -D.

    A single definition may contain commas, as T=Pair<1,2> does. So the value is split only if every part is a
    definition.
    """
    items = _list_items(text)
    if all(map(_is_definition, items)):
        return items
    return [",".join(_split_at_commas(text))]


def split_paths(text: str, folders: Sequence[str] = ()) -> list[str]:
    """Return the paths in a list with commas.

    A single path may contain commas. So the text is not split if it exists as a whole, in the working directory or in
    one of the `folders`, while one of its parts does not exist.
    """

    def exists(path: str) -> bool:
        return any(os.path.exists(os.path.join(folder, path)) for folder in ("", *folders))

    items = [item.replace('"', "") for item in _list_items(text)]
    if exists(text) and not all(map(exists, items)):
        return [text]
    return items


def _assembler_flags(text: str) -> list[str]:
    """Split the value of -Xptxas at commas and at spaces."""
    return " ".join(_list_items(text)).replace('"', "").split()


def _front_end_flags(text: str) -> list[str]:
    """Split the value of -Xcudafe into flags. --display_error_number is dropped, because it is NVRTC's default."""
    flags = re.split(r"(?<![,\s])[,\s]++(?=-)", text.replace('"', "").strip())
    return [re.sub(r"^(--diag_\w+)\s+", r"\1=", flag) for flag in flags if flag != "--display_error_number"]


def _host_flags(text: str) -> list[str]:
    """Split the value of -Xcompiler as a shell would, because nvcc passes that value through a shell."""
    line = " ".join(_list_items(text))
    try:
        return shlex.split(line.replace("\\", "\\\\") if os.name == "nt" else line)
    except ValueError:
        return line.split()


def split_options_file(text: str) -> list[str]:
    """Return the words of an options file, by nvcc's rules.

    Double quotes group words, and single quotes do not. A double quote has to be escaped twice to stay in its word.
    """
    text = text.replace("\\\n", " ")
    words = re.findall(rf'(?s)(?:{_ESCAPE.replace("(", "(?:")}|{_STRING}|[^\s"])+|"', text)
    if '"' in words:
        raise ValueError("has a double quote that is never closed")
    return [re.sub(r'(?<!\\)"', "", re.sub(_ESCAPE, r"\1", word)) for word in words]


def _number(text: str) -> list[int]:
    """Read a whole number. As in C, it may be octal or hexadecimal."""
    if re.fullmatch("0[0-7]+", text):
        return [int(text, 8)]
    if re.fullmatch("0[xX][0-9a-fA-F]+", text):
        return [int(text, 16)]
    if re.fullmatch(r"\s*\+?\d+\s*", text):
        return [int(text)]
    raise ValueError("a whole number, from 0")


def one_of(*choices: str) -> FlagValue:
    """Return the kind of value that has to be one of these words."""

    def read(text: str) -> list[str]:
        if text not in choices:
            raise ValueError(" or ".join(choices))
        return [text]

    return FlagValue("|".join(choices), read)


def _boolean(text: str) -> list[bool]:
    return [word == "true" for word in one_of("true", "false").read(text)]


def may_be_one_macro(text: str) -> bool:
    """Detect a value of -D that nvcc splits although it may well be one macro with commas, as DIMS=NX,NY is."""
    definitions = _macro_definitions(text)
    return len(definitions) > 1 and "=" in definitions[0] and not all("=" in other for other in definitions)


TEXT = FlagValue("TEXT")
NAME = FlagValue("NAME")
FILE = FlagValue("FILE")
FOLDER = FlagValue("DIR")
NUMBER = FlagValue("N", _number)
BOOLEAN = FlagValue("true|false", _boolean)
FILES = FlagValue("FILE,...", split_paths)
FOLDERS = FlagValue("DIR,...", split_paths)
NAMES = FlagValue("NAME,...", _list_items)
MACROS = FlagValue("NAME[=VALUE],...", _macro_definitions)
ASSEMBLER_FLAGS = FlagValue("FLAG,...", _assembler_flags)
FRONT_END_FLAGS = FlagValue("FLAG,...", _front_end_flags)
HOST_FLAGS = FlagValue("FLAG,...", _host_flags)
# NVRTC reads these lists itself.
DIAGNOSTICS = FlagValue("N,...")


# The effects that a flag can have, and the table of flags.


class Sets(NamedTuple):
    """The flag sets a field to its value, or to `to` if that is not None. If the flag is repeated, the last one wins.

    The field belongs to `Command`, `ProgramOptions` or `LinkerOptions`, or else `reading.read_command` converts it.
    """

    field: str
    to: object = None


class Adds(NamedTuple):
    """The flag adds to lists, and may be repeated.

    Attributes:
        fields: The names of the lists, with spaces between them.
        form: The words to add for each item of the flag's value, with {} in place of the item.
    """

    fields: str
    form: str = "{}"


class ReadsOptionsFile(NamedTuple):
    """The flag's value names files that contain more flags."""


class Ignored(NamedTuple):
    """The flag does nothing. If a user might miss its effect, `warning` says what is missing."""

    warning: str | None = None


class Refused(NamedTuple):
    """The flag is an error. In the message, `reason` follows the flag's name."""

    reason: str


class ByItem(NamedTuple):
    """The effect depends on each item of the flag's value, as in -Werror=reorder,conversion."""

    effects: Mapping[str, Sets | Adds | Ignored]
    otherwise: Ignored


Effect = Sets | Adds | ReadsOptionsFile | Ignored | Refused | ByItem


class Flag(NamedTuple):
    """One row of the table.

    Attributes:
        names: The flag's spellings, with spaces between them.
        value: The kind of value that follows "=" or is the next word. It is None for a switch.
        effect: What the flag does.
        help: Its line in the help.
        joined: A pattern. A value that matches it may also follow the first spelling directly, as in -Iinclude.
    """

    names: str
    value: FlagValue | None
    effect: Effect
    help: str = ""
    joined: str | None = None


_ANYTHING = "(?s).+"
# -oNAME names the output only if NAME looks like a path, so that a misspelt flag such as -objtmp is not taken for one.
# A word that starts with -optf or -odir needs the suffix of an output.
_PLAINLY_A_PATH = r"-|[^=]*\.(cubin|ptx|ltoir|fatbin)|(?!ptf|dir)[^=]*[./\\].*"
# These are the numbers of NVRTC's diagnostics.
_DEPRECATED = "1215,1444"
_REORDERED = "1719"
_NO_LAUNCH_BOUNDS = "-Xcudafe=--diag_%s=missing_launch_bounds"
# A flag for the assembler goes to this build, and into a fatbin for the PTX that the driver assembles later.
_ASSEMBLY_NOW_AND_LATER = "ptxas_options flags_for_ptx"
_NARROWING = "-Xcudafe=--lossy_conversion_warning"

_IGNORED = Ignored()
_NO_INTERMEDIATES = Ignored("there are no intermediate files")
_NO_TRANSLATION = Ignored("paths are taken as they are")
_HOST_CODE = Refused("makes host code, and cudalink makes only device code. Use -cubin, -ptx, -ltoir or -fatbin")
_RELOCATABLE_HOST_CODE = Refused(f"{_HOST_CODE.reason}, with -rdc for code that can be linked again")
_PREPROCESSES = Refused("only preprocesses, which NVRTC cannot. See -MD")
_NOT_IN_NVRTC = Refused("changes device code in a way that NVRTC does not offer")
_PART_OF_TILE = Refused("builds one part of Tile C++. Use --tile, which builds all of it")
_LISTS_ARCHS = Refused("is only for nvcc. With cudalink, -arch=all builds for every architecture that NVRTC supports")

# The pattern detects whether the word after a bare -Werror is a kind of warning or a file.
_WARNING_KINDS = NAMES._replace(
    shown="KIND,...",
    optional=r"(all-warnings|conversion|reorder|deprecated-declarations|[a-z]+(-[a-z]+){2,})(,.*)?",
    default="all-warnings",
)
_ERRORS_BY_KIND = ByItem(
    {
        "all-warnings": Sets("warnings_as_errors", True),
        "conversion": Adds("extra_flags", f"{_NARROWING} --diag-error=2463"),
        "deprecated-declarations": Adds("diag_error", _DEPRECATED),
        "missing-launch-bounds": Adds("extra_flags", _NO_LAUNCH_BOUNDS % "error"),
        "reorder": Adds("diag_error", _REORDERED),
        "cross-execution-space-call": _IGNORED,
        "default-stream-launch": _IGNORED,
        "ext-lambda-captures-this": _IGNORED,
    },
    otherwise=Ignored("that is no kind of warning about device code"),
)

_INPUT_AND_OUTPUT = (
    Flag("-o --output-file", FILE, Sets("output"), ".cubin, .ptx, .ltoir or .fatbin", _PLAINLY_A_PATH),
    Flag("-odir --output-directory", FOLDER, Sets("output_folder"), "where the output goes if there is no -o"),
    Flag("-cubin --cubin", None, Adds("kinds", "cubin"), "make a .cubin"),
    Flag("-ptx --ptx", None, Adds("kinds", "ptx"), "make a .ptx"),
    Flag("-ltoir --ltoir", None, Adds("kinds", "ltoir"), "make a .ltoir"),
    Flag("-fatbin --fatbin", None, Adds("kinds", "fatbin"), "make a .fatbin"),
    Flag("-x --x", one_of("cu", "c++"), Sets("all_cpp", True), "take every file for CUDA C++", r"cu|c\+\+"),
    Flag("-optf --options-file", FILES, ReadsOptionsFile(), "read more flags from FILE"),
    Flag("--name-expression", NAME, Adds("expressions"), "instantiate, such as 'f<3>'"),
    Flag("--lowered-names", FILE, Sets("lowered_names"), "write their symbols to FILE as JSON (default: print them)"),
    Flag(
        "--skip-host-code",
        BOOLEAN,
        Sets("skip_host_code"),
        "compile the kernels of a file with host code (default: true)",
    ),
    Flag("--save-source", FILE, Sets("saved_source"), "write the C++ that is compiled, without host code, to FILE"),
    Flag(
        "-compress-mode --compress-mode",
        one_of("default", "size", "speed", "balance", "none"),
        Adds("fatbin_flags", "-compress-mode={}"),
        "how to compress a fatbin",
    ),
    Flag("-no-compress --no-compress", None, Adds("fatbin_flags", "-compress=false"), "do not compress a fatbin"),
    Flag("-j --jobs", NUMBER, Sets("jobs"), "compile N files at once (default, or 0: one per core)", r"\d+"),
    Flag("--cache-dir", FOLDER, Sets("cache_dir"), "the cache (default: $CUDALINK_CACHE_DIR)"),
    Flag("-h --help", None, Sets("shows", "help"), "show this help"),
    Flag("-V --version", None, Sets("shows", "version"), "show cudalink's version"),
)
_LANGUAGE = (
    Flag("-I --include-path", FOLDERS, Adds("include_path"), "search DIR for headers", _ANYTHING),
    Flag("-isystem --system-include", FOLDERS, Adds("system_include"), "search DIR next, with no warnings", _ANYTHING),
    Flag("-D --define-macro", MACROS, Adds("macros", "-D{}"), "define a macro", _ANYTHING),
    Flag("-U --undefine-macro", NAMES, Adds("macros", "-U{}"), "undefine a macro", _ANYTHING),
    # This list is split once the folders to search are known.
    Flag("-include --pre-include", FlagValue(FILES.shown), Adds("pre_include"), "include FILE first"),
    Flag("-std --std", FlagValue("c++NN"), Sets("std"), "the C++ dialect"),
    Flag("--tile -tile -enable-tile --enable-tile", None, Sets("tile", True), "compile Tile C++"),
    Flag(
        "-ftemplate-depth --ftemplate-depth",
        NUMBER,
        Adds("extra_flags", "-Xcudafe=--pending_instantiations={}"),
        "how deeply templates may nest",
    ),
)
_CODE_GENERATION = (
    Flag(
        "--arch -arch --gpu-architecture", FlagValue("ARCH,..."), Adds("archs"), "sm_90, say, or native, all, all-major"
    ),
    Flag("-code --gpu-code", FlagValue("CODE,..."), Adds("codes"), "what to make of the code for -arch"),
    Flag("-gencode --generate-code", FlagValue("arch=ARCH,code=CODE"), Adds("gencodes"), "-arch and -code in one"),
    Flag(
        "-rdc --relocatable-device-code",
        BOOLEAN._replace(optional="true|false", default="true"),
        Sets("rdc"),
        "make code that can be linked again",
    ),
    Flag("-dlto --dlink-time-opt -lto --lto", None, Sets("lto", True), "link-time optimisation"),
    Flag("-gen-opt-lto --gen-opt-lto", None, Sets("gen_opt_lto", True), "optimise LTO-IR before the link too"),
    Flag("-ewp --extensible-whole-program", None, Adds("extra_flags", "-ewp -Xptxas=-ewp"), "allow runtime calls"),
    Flag("-G --device-debug", None, Sets("debug", True), "debug information"),
    Flag("-dopt --dopt", one_of("on"), Sets("optimizes_debug", True), "with -G: optimise, and keep only the lines"),
    Flag("-lineinfo --generate-line-info", None, Sets("lineinfo", True), "line information"),
    Flag("-src-in-ptx --source-in-ptx", None, Adds("extra_flags", "-Xnvvm=-show-src"), "quote those lines in PTX"),
    Flag("-use_fast_math --use_fast_math", None, Sets("use_fast_math", True), "faster, less exact arithmetic"),
    Flag("-fmad --fmad", BOOLEAN, Sets("fma"), "fuse multiplications and additions"),
    Flag("-ftz --ftz", BOOLEAN, Sets("ftz"), "flush denormal floats to zero"),
    Flag("-prec-div --prec-div", BOOLEAN, Sets("prec_div"), "round float division correctly"),
    Flag("-prec-sqrt --prec-sqrt", BOOLEAN, Sets("prec_sqrt"), "round float square roots correctly"),
    Flag("-restrict --restrict", None, Sets("restrict", True), "pointer parameters do not overlap"),
    Flag("-maxrregcount --maxrregcount", NUMBER, Sets("max_register_count"), "register limit"),
    Flag("-e --entries", NAME._replace(shown=NAMES.shown), Adds("ptxas_options", "-e={}"), "assemble these kernels"),
    Flag(
        "-extra-device-vectorization --extra-device-vectorization",
        None,
        Sets("extra_device_vectorization", True),
        "try harder to merge loads and stores",
    ),
    Flag("-jtd --jump-table-density", NUMBER, Sets("jump_table_density"), "make a table of a switch that is N% full"),
    Flag(
        "-device-stack-protector --device-stack-protector",
        one_of("true", "false"),
        Adds(_ASSEMBLY_NOW_AND_LATER, "--device-stack-protector={}"),
        "check for overruns of the stack",
    ),
    Flag(
        "-fdevice-sanitize --fdevice-sanitize -sanitize --sanitize",
        one_of("memcheck"),
        Adds(_ASSEMBLY_NOW_AND_LATER, "-sanitize={}"),
        "add checks for compute-sanitizer",
    ),
    Flag("-frandom-seed --frandom-seed", TEXT, Sets("frandom_seed"), "make internal names repeatable"),
    Flag(
        "-Ofc --Ofast-compile",
        one_of("0", "min", "mid", "max")._replace(optional="0|min|mid|max", default="0"),
        Sets("ofast_compile"),
        "optimise less, to compile faster",
    ),
    Flag("-split-compile --split-compile", NUMBER, Sets("split_compile"), "optimise on N threads"),
    Flag(
        "-split-compile-extended --split-compile-extended",
        NUMBER,
        Sets("split_compile_extended"),
        "under LTO, assemble on N threads too",
    ),
    Flag("-fdevice-syntax-only --fdevice-syntax-only", None, Sets("fdevice_syntax_only", True), "only check sources"),
)
_MESSAGES = (
    Flag("-w --disable-warnings", None, Sets("disable_warnings", True), "give no warnings"),
    Flag("-Werror --Werror", _WARNING_KINDS, _ERRORS_BY_KIND, "fail on a warning, or on some kinds"),
    Flag("-diag-suppress --diag-suppress", DIAGNOSTICS, Adds("diag_suppress"), "drop these diagnostics"),
    Flag("-diag-warn --diag-warn", DIAGNOSTICS, Adds("diag_warn"), "make them warnings"),
    Flag("-diag-error --diag-error", DIAGNOSTICS, Adds("diag_error"), "make them errors"),
    Flag("-Wreorder --Wreorder", None, Adds("diag_warn", _REORDERED), "warn of initialisers out of order"),
    Flag("-Wconversion --Wconversion", None, Adds("extra_flags", _NARROWING), "warn of conversions that narrow"),
    Flag(
        "-Wmissing-launch-bounds --Wmissing-launch-bounds",
        None,
        Adds("extra_flags", _NO_LAUNCH_BOUNDS % "warn"),
        "warn of kernels with no __launch_bounds__",
    ),
    Flag(
        "-Wno-deprecated-declarations --Wno-deprecated-declarations",
        None,
        Adds("diag_suppress", _DEPRECATED),
        "do not warn of what is deprecated",
    ),
    Flag("-err-no --display-error-number", None, Sets("no_display_error_number", False), "number the diagnostics"),
    Flag("-no-err-no --no-display-error-number", None, Sets("no_display_error_number", True), "do not number them"),
    Flag("-brief-diag --brief-diagnostics", BOOLEAN, Sets("brief_diagnostics"), "do not quote the source in them"),
    Flag("-res-usage --resource-usage", None, Adds("ptxas_options", "-v"), "report registers and memory"),
    Flag("-opt-info --optimization-info", one_of("inline"), Sets("optimization_info"), "report on inlining"),
    Flag("-time --time", FILE, Sets("time"), "add the time of NVRTC's phases to FILE"),
    Flag("-fdevice-time-trace --fdevice-time-trace", FILE, Sets("fdevice_time_trace"), "write a trace of the compile"),
)
_OTHER_TOOLS = (
    Flag("-Xnvrtc --nvrtc-options", FlagValue("FLAG"), Adds("extra_flags"), "pass to NVRTC, as it is"),
    Flag("-Xptxas --ptxas-options", ASSEMBLER_FLAGS, Adds(_ASSEMBLY_NOW_AND_LATER), "pass to ptxas"),
    Flag("-Xcudafe --cudafe-options", FRONT_END_FLAGS, Adds("extra_flags", "-Xcudafe={}"), "pass to the front end"),
    Flag("-Xcompiler --compiler-options", HOST_FLAGS, Adds("host_flags"), "take -D, -U, -I, -isystem and -include"),
    Flag(
        "-forward-unknown-to-host-compiler --forward-unknown-to-host-compiler "
        "-forward-unknown-opts --forward-unknown-opts",
        None,
        Sets("forwards_to_compiler", True),
        "treat an unknown flag as if it followed -Xcompiler",
    ),
    Flag(
        "-forward-unknown-to-host-linker --forward-unknown-to-host-linker",
        None,
        Sets("forwards_to_linker", True),
        "ignore an unknown flag",
    ),
)
_DEPENDENCY_FILES = (
    Flag("-MD --generate-dependencies-with-compile", None, Sets("dependencies", "all"), "list every header"),
    Flag("-MMD --generate-nonsystem-dependencies-with-compile", None, Sets("dependencies", "own"), "list your own"),
    Flag("-MF --dependency-output", FILE, Sets("depfile"), "where (default: the output, ending in .d)", _ANYTHING),
    Flag("-MT --dependency-target-name", NAME, Adds("dependency_targets"), "the target", _ANYTHING),
    Flag("-MP --generate-dependency-targets", None, Sets("phony_headers", True), "a rule for each header"),
)
_NOT_HONOURED = (
    # These concern the host's compiler and its code.
    Flag("-O --optimize", TEXT, _IGNORED, joined=r"\d+|s"),
    Flag("-g --debug", None, _IGNORED),
    Flag("-pg --profile", None, _IGNORED),
    Flag("-m --machine", one_of("64"), _IGNORED),
    Flag("-m64 --m64", None, _IGNORED),
    Flag("-fPIC", None, _IGNORED),
    Flag("-Wall", None, _IGNORED),
    Flag("-Wextra", None, _IGNORED),
    Flag("-ccbin --compiler-bindir", TEXT, _IGNORED),
    Flag("-allow-unsupported-compiler --allow-unsupported-compiler", None, _IGNORED),
    Flag("-use-local-env --use-local-env", None, _IGNORED),
    Flag("-force-cl-env-setup --force-cl-env-setup", None, _IGNORED),
    Flag("-qpp-config --qpp-config", TEXT, _IGNORED),
    Flag("-stdlib --stdlib", TEXT, _IGNORED),
    Flag("-noeh --no-exceptions", None, _IGNORED),
    Flag("--no-align-double", None, _IGNORED),
    Flag("-default-stream --default-stream", TEXT, _IGNORED),
    Flag("-static-global-template-stub --static-global-template-stub", BOOLEAN, _IGNORED),
    Flag("-device-entity-has-hidden-visibility --device-entity-has-hidden-visibility", BOOLEAN, _IGNORED),
    Flag("-Wdefault-stream-launch --Wdefault-stream-launch", None, _IGNORED),
    Flag("-Wext-lambda-captures-this --Wext-lambda-captures-this", None, _IGNORED),
    # These concern the host's link.
    Flag("-L --library-path", TEXT, _IGNORED, joined=_ANYTHING),
    Flag("-Xlinker --linker-options", TEXT, _IGNORED),
    Flag("-Xarchive --archive-options", TEXT, _IGNORED),
    Flag("-arbin --archiver-binary", TEXT, _IGNORED),
    Flag("-cudart --cudart", TEXT, _IGNORED),
    Flag("-cudadevrt --cudadevrt", TEXT, _IGNORED),
    Flag("-hls --host-linker-script", TEXT._replace(optional="use-lcs|gen-lcs"), _IGNORED),
    Flag("-aug-hls --augment-host-linker-script", None, _IGNORED),
    Flag("-nodlink --no-device-link", None, _IGNORED),
    Flag("-reloc-ptx --relocatable-ptx", None, _IGNORED),
    Flag("-prune --prune", None, _IGNORED),
    Flag("-Xnvprune --nvprune-options", TEXT, _IGNORED),
    Flag("-run-args --run-args", TEXT, _IGNORED),
    # These concern how nvcc runs, reports and packs.
    Flag("-t --threads", TEXT, _IGNORED, joined=r"\d+"),
    Flag("-jobserver --jobserver", None, _IGNORED),
    Flag("-v --verbose", None, _IGNORED),
    Flag("-v2 --verbose2", None, _IGNORED),
    Flag("-objtemp --objdir-as-tempdir", None, _IGNORED),
    Flag("-keep-dir --keep-dir", TEXT, _IGNORED),
    Flag("-noprof --dont-use-profile", None, _IGNORED),
    Flag("-target-dir --target-directory", TEXT, _IGNORED),
    Flag("-Wno-deprecated-gpu-targets --Wno-deprecated-gpu-targets", None, _IGNORED),
    Flag("-fmax-errors --fmax-errors", NUMBER, _IGNORED),
    Flag("-ftemplate-backtrace-limit --ftemplate-backtrace-limit", NUMBER, _IGNORED),
    Flag("-fdevice-time-trace-granularity --fdevice-time-trace-granularity", NUMBER, _IGNORED),
    Flag("-skip-ptx-semantics-check --skip-ptx-semantics-check", None, _IGNORED),
    Flag("-Xfatbin --fatbin-options", TEXT, _IGNORED),
    Flag("-concat --concat", None, _IGNORED),
    # These say which sources nvcc accepts. NVRTC accepts them all.
    Flag("-expt-relaxed-constexpr --expt-relaxed-constexpr", None, _IGNORED),
    Flag("-extended-lambda --extended-lambda -expt-extended-lambda --expt-extended-lambda", None, _IGNORED),
    Flag("-nohdinitlist --no-host-device-initializer-list", None, _IGNORED),
    Flag("-nohdmoveforward --no-host-device-move-forward", None, _IGNORED),
    Flag("-utf-8 --utf-8", None, _IGNORED),
    # These are ignored with a warning, because the build may still be what the user wants.
    Flag("-l --library", TEXT, Ignored("no library is searched for. Give cudalink link the file"), joined=_ANYTHING),
    Flag("-keep --keep -save-temps --save-temps", None, _NO_INTERMEDIATES),
    Flag("-ldir --libdevice-directory", TEXT, Ignored("NVRTC has a libdevice of its own")),
    Flag("-Xnvlink --nvlink-options", TEXT, Ignored("nvlink is not run")),
    Flag("-Xtileiras --tileiras-options", TEXT, Ignored("cudalink passes no flags to tileiras")),
    Flag("-idp --input-drive-prefix", TEXT, _NO_TRANSLATION),
    Flag("-ddp --dependency-drive-prefix", TEXT, _NO_TRANSLATION),
    Flag("-dp --drive-prefix", TEXT, _NO_TRANSLATION),
    # These are refused, because ignoring them would give the user something other than what was asked for.
    Flag("-c --compile", None, _HOST_CODE),
    Flag("-dw --device-w", None, _HOST_CODE),
    Flag("-dlink --device-link", None, _HOST_CODE),
    Flag("-link --link", None, _HOST_CODE),
    Flag("-lib --lib", None, _HOST_CODE),
    Flag("-shared --shared", None, _HOST_CODE),
    Flag("-run --run", None, _HOST_CODE),
    Flag("-cuda --cuda", None, _HOST_CODE),
    Flag("-dc --device-c", None, _RELOCATABLE_HOST_CODE),
    Flag("-r --relocatable-link --host-relocatable-link", None, _RELOCATABLE_HOST_CODE),
    Flag("-E --preprocess", None, _PREPROCESSES),
    Flag("-M --generate-dependencies", None, _PREPROCESSES),
    Flag("-MM --generate-nonsystem-dependencies", None, _PREPROCESSES),
    Flag(
        "-optix-ir --optix-ir",
        None,
        Refused("asks for OptiX IR, which cudalink does not make. OptiX takes -ptx -arch=compute_NN"),
    ),
    Flag("-keep-device-functions --keep-device-functions", None, Refused("is not offered by NVRTC. -rdc keeps them")),
    Flag("-astoolspatch --compile-as-tools-patch", None, _NOT_IN_NVRTC),
    Flag("-apply-controls --apply-controls", TEXT, _NOT_IN_NVRTC),
    Flag("-safety-compat --safety-compatibility", None, _NOT_IN_NVRTC),
    Flag("-Xcicc --cicc-options", TEXT, Refused("is for a program that cudalink does not run. See -Xnvrtc")),
    Flag("-tile-only --tile-only", None, _PART_OF_TILE),
    Flag("-simt-only --simt-only", None, _PART_OF_TILE),
    Flag("-tilebc --tilebc", None, _PART_OF_TILE),
    Flag("-tilecubin --tilecubin", None, _PART_OF_TILE),
    Flag("-tilefatbin --tilefatbin", None, _PART_OF_TILE),
    Flag("-tile-preview --tile-preview", TEXT, Refused("turns on a preview. Give NVRTC's own flag, with -Xnvrtc")),
    Flag("-dryrun --dryrun", None, Refused("lists the programs that nvcc would run, and cudalink calls libraries")),
    Flag("-clean --clean-targets", None, Refused("deletes outputs, which cudalink never does")),
    Flag("-code-ls --list-gpu-code", None, _LISTS_ARCHS),
    Flag("-arch-ls --list-gpu-arch", None, _LISTS_ARCHS),
)

SECTIONS = {
    "input and output": _INPUT_AND_OUTPUT,
    "preprocessing and language": _LANGUAGE,
    "code generation": _CODE_GENERATION,
    "messages": _MESSAGES,
    "flags for other tools": _OTHER_TOOLS,
    "dependency files": _DEPENDENCY_FILES,
}
FLAGS = (*(flag for section in SECTIONS.values() for flag in section), *_NOT_HONOURED)
BY_NAME = {name: flag for flag in FLAGS for name in flag.names.split()}
