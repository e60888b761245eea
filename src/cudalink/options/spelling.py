"""Suggest the option that a user meant, for a name that is not a field of an options class."""

import difflib
from collections.abc import Iterable

from cudalink.errors import warn
from cudalink.options.linker import LinkerOptions
from cudalink.options.program import ProgramOptions
from cudalink.options.settings import fields_by_flag_name
from cudalink.options.table import rows_of

_ARGUMENTS_OF_A_BUILD = {"cache": "compile() or link()", "name_expressions": "compile()", "headers": "Program()"}
# These are what other tools call some options.
_OTHER_NAMES = {"include_dirs": "include_path", "defines": "define_macro", "macros": "define_macro"}


def explain_unknown_option(name: str, options_class: type) -> str:
    """Return the message for a keyword that is not one of the options of this class."""
    problem = f"{options_class.__name__} has no option '{name}'."
    if name in _ARGUMENTS_OF_A_BUILD:
        return f"{problem} Pass it to {_ARGUMENTS_OF_A_BUILD[name]}."
    for other_class in (ProgramOptions, LinkerOptions):
        if name in rows_of(other_class):
            return f"{problem} It is an option of {other_class.__name__}."
    if meant := _closest_option(name, options_class):
        return f"{problem} Did you mean '{meant}'?"
    return f"{problem} help({options_class.__name__}) lists the options, and extra_flags takes any other flag."


def warn_about_misspelt_attributes(names: Iterable[str], options_class: type) -> None:
    """Warn about each attribute that was set on an options object, and that resembles an option without being one."""
    for name in names:
        if not name.startswith("_") and (meant := _closest_option(name, options_class)):
            warn(f"{options_class.__name__} has no option '{name}', so it is ignored. Did you mean '{meant}'?")


def _closest_option(name: str, options_class: type) -> str | None:
    """Return the option whose name or flag is most like `name`: "max_register_count" for "maxrregcount"."""
    fields = {flag.replace("-", "_"): field for flag, field in fields_by_flag_name(options_class).items()}
    fields |= {field: field for field in rows_of(options_class)}
    fields |= {other: field for other, field in _OTHER_NAMES.items() if field in fields}
    closest = difflib.get_close_matches(name, fields, n=1, cutoff=0.7)
    return fields[closest[0]] if closest else None
