"""The help of ``compile`` and ``link``, which is made from the table of flags."""

import textwrap

from cudalink.flags.table import FLAGS, SECTIONS, Flag, Ignored, Refused

SUMMARIES = {"compile": "compile sources into one output", "link": "compile sources, and link them with binaries"}
_NAMES_WIDTH = 44
_WIDTH = 100


def help_text(command: str) -> str:
    """Return what ``cudalink compile --help`` or ``cudalink link --help`` prints."""
    paragraphs = [
        f"usage: cudalink {command} FILE... --arch ARCH -o OUT [FLAG]...",
        SUMMARIES[command],
        "A FILE is .cu, .ll, .bc or .ptx; link also takes binaries.\n"
        'A value follows "=" or a space. In a list, "\\," is a comma that does not split.',
    ]
    for title, flags in SECTIONS.items():
        paragraphs.append("\n".join([f"{title}:", *map(_help_line, flags)]))
    for title, effect in {"nvcc's flags that are ignored": Ignored, "nvcc's flags that are refused": Refused}.items():
        names = " ".join(flag.names.split()[0] for flag in FLAGS if isinstance(flag.effect, effect))
        lines = textwrap.wrap(names, _WIDTH, break_on_hyphens=False)
        paragraphs.append("\n  ".join([f"{title}:", *lines]))
    return "\n\n".join(paragraphs)


def _help_line(flag: Flag) -> str:
    """Return a flag's line in the help. A spelling that differs from an earlier one only in its dashes is left out."""
    names: dict[str, str] = {}
    for name in flag.names.split():
        names.setdefault(name.lstrip("-"), name)
    shown = "  " + ", ".join(names.values())
    if flag.value:
        shown += f" [{flag.value.shown}]" if flag.value.optional else f" {flag.value.shown}"
    if len(shown) >= _NAMES_WIDTH:
        return f"{shown}\n{'':{_NAMES_WIDTH}}{flag.help}"
    return f"{shown:{_NAMES_WIDTH}}{flag.help}"
