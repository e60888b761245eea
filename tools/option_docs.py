"""Print docs/options.md from the option table. A test checks that the page is up to date."""

from cudalink import LinkerOptions, ProgramOptions
from cudalink.arch import dotted
from cudalink.options.program import is_for_nvvm
from cudalink.options.table import rows_of

INTRODUCTION = """# Options

This page lists every field of `ProgramOptions` and `LinkerOptions`. A field that is left at None leaves the choice to
the library. [Option values](compiling.md#option-values) says which forms a value may have, and
[`ProgramOptions.from_flags`](api.md#programoptionsfrom_flags) makes the options from a list of flags. *Since* is the
first CUDA release that takes the option, where that is after 12.0.

<!-- `python tools/option_docs.py > docs/options.md` writes this page from the option table. -->"""

ABOUT_LANGUAGES = """*Languages* lists the kinds of source that take the option. *Flag* is NVRTC's flag.

- NVVM IR raises `InputError` for an option that has a flag and is not listed for it. It is compiled to PTX or LTO-IR,
  so `max_register_count` and `ptxas_options`
  [take effect at the link](linking.md#options-that-propagate-to-the-link).
- PTX is assembled by a linker, which gets the options that are listed for PTX. The others have no effect on it."""

ONLY_FOR_NVVM = ("extra_sources", "use_libdevice")


def languages_of(field, row):
    takes_it = {
        "C++": field not in ONLY_FOR_NVVM,
        "NVVM IR": is_for_nvvm(row),
        # For PTX, cudalink turns warnings_as_errors into a flag of the assembler.
        "PTX": row.for_ptx or field == "warnings_as_errors",
    }
    return ", ".join(language for language in takes_it if takes_it[language])


def table(options_class):
    """Return the table of one options class."""
    has_languages = options_class is ProgramOptions
    rows = [["Field", "Meaning", *(["Languages"] if has_languages else []), "Flag", "Since"]]
    for field, row in rows_of(options_class).items():
        languages = [languages_of(field, row)] if has_languages else []
        flag = next((f"`{spelling.flag}`" for spelling in row.spellings.values()), "")
        since = dotted(row.since) if row.since > (12, 0) else ""
        rows.append([f"`{field}`", row.doc.replace("__", r"\_\_"), *languages, flag, since])
    heading, *lines = (f"| {' | '.join(cells)} |" for cells in rows)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *lines])


sections = ["## ProgramOptions", ABOUT_LANGUAGES, table(ProgramOptions), "## LinkerOptions", table(LinkerOptions)]
print(INTRODUCTION, *sections, sep="\n\n")
