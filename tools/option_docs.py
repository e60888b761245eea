"""Print docs/options.md from the option table. A test checks that the page is up to date."""

from cudalink import LinkerOptions, ProgramOptions
from cudalink.arch import dotted
from cudalink.options.table import rows_of

INTRODUCTION = """# Options

Every field, as `help()` lists them. [API](api.md#options) says how values are read. A field left at None leaves the
choice to the library. *Since* is the first CUDA release that takes it, where that is after 12.0.

`python tools/option_docs.py > docs/options.md` writes this page from the option table."""


def table(options_class):
    """Return the section of the page for one options class."""
    lines = [f"## {options_class.__name__}", "", "| Field | Meaning | Flag | Since |", "|---|---|---|---|"]
    for field, row in rows_of(options_class).items():
        flag = next((f"`{spelling.flag}`" for spelling in row.spellings.values()), "")
        since = dotted(row.since) if row.since > (12, 0) else ""
        meaning = row.doc.replace("__", r"\_\_")
        lines.append(f"| `{field}` | {meaning} | {flag} | {since} |")
    return "\n".join(lines)


print(INTRODUCTION, table(ProgramOptions), table(LinkerOptions), sep="\n\n")
