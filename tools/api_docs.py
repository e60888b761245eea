"""Write docs/api.md from the docstrings of the public names. With --check, only fail if the page is out of date.

The page is kept in the repository, so that it can be read there as well as on the site.
"""

import importlib
import inspect
import pathlib
import re
import sys
import textwrap

import griffe

import cudalink
from cudalink.options.table import OptionsBase

PAGE = pathlib.Path(__file__).parents[1] / "docs" / "api.md"
INTRODUCTION = """# API

This page has the docstring of every public name. A name is in `cudalink` unless its signature shows another module.
In the examples, the names of `cudalink` and `cudalink.utils` are already imported.

<!-- `python tools/api_docs.py` writes this page from the docstrings. -->"""


def names_in(module, *names):
    return [(module, name) for name in names or importlib.import_module(module).__all__]


ERRORS = [name for name in cudalink.__all__ if getattr(cudalink, name).__module__ == "cudalink.errors"]
SECTIONS = {
    "Compiling and linking": [
        *names_in("cudalink", "Program", "ProgramOptions", "Linker", "LinkerOptions", "ObjectCode", "BuildReport"),
        *names_in("cudalink", "make_fatbin"),
    ],
    "Launching": names_in("cudalink", "Kernel", "strided"),
    "Modules": names_in("cudalink", "load", "load_inline", "KernelModule", "ModuleKernel", "TunedKernel", "Trial"),
    "Batches": names_in("cudalink", "compile_many", "compile_each", "Outcome"),
    "The machine": [
        *names_in("cudalink", "environment", "Environment"),
        *names_in("cudalink.linker", "choose_backend"),
    ],
    "Caches and bundles": [
        *names_in("cudalink", "set_default_cache"),
        *(entry for entry in names_in("cudalink.utils") if entry[1] != "set_default_cache"),
    ],
    "Errors": names_in("cudalink", *sorted(ERRORS, key=lambda name: name not in ("CUDAError", "Diagnostic"))),
    "Types": [*names_in("cudalink.typing"), *names_in("cudalink.typing", "Log")],
    "Integrations": [
        entry for name in ("cuda_core", "cupy", "numba") for entry in names_in(f"cudalink.integrations.{name}")
    ],
}


def markdown(text):
    """Escape the characters that Markdown would take for markup, outside code."""
    parts = re.split(r"(``.*?``|`.*?`)", text, flags=re.DOTALL)
    parts[::2] = (
        re.sub(r"__|[<*]", lambda found: "".join(f"\\{mark}" for mark in found[0]), part) for part in parts[::2]
    )
    return "".join(parts)


def bullets(title, items):
    """Return a list of pairs of a name and its description, under a title."""
    lines = [f"- `{name}`: {textwrap.indent(markdown(text), '  ').lstrip()}" for name, text in items]
    return "\n".join([f"**{title}**", "", *lines])


def paragraphs_of(value):
    """Yield the Markdown of an object's docstring."""
    is_options = isinstance(value, type) and issubclass(value, OptionsBase)
    for section in griffe.Docstring(inspect.getdoc(value)).parse(
        "google", warnings=False, returns_multiple_items=False, returns_named_value=False
    ):
        match section.kind.value:
            case "text":
                yield markdown(section.value)
            case "parameters" if is_options:
                yield f"[Options](options.md#{value.__name__.lower()}) describes each field."
            case "parameters" | "attributes" as kind:
                yield bullets(kind.title(), [(item.name, item.description) for item in section.value])
            case "raises":
                yield bullets("Raises", [(item.annotation, item.description) for item in section.value])
            case "returns":
                yield f"**Returns:** {markdown(section.value[0].description)}"
            case "admonition":
                yield f"```pycon\n{section.value.contents}\n```"
            case other:
                raise ValueError(f"The docstring of {value} has a section of the kind {other}.")


def signature_of(name, value):
    """Return how to call an object, without the annotations, or only its name if users do not call it."""
    if isinstance(value, type):
        if issubclass(value, OptionsBase):
            return f"{name}(**fields)"
        if "Args:" not in inspect.getdoc(value) or issubclass(value, Exception):
            bases = ", ".join(base.__name__ for base in value.__bases__ if issubclass(base, Exception))
            return f"class {name}({bases})" if bases else f"class {name}"
    signature = inspect.signature(value)
    parameters = [one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"]
    return f"{name}{inspect.Signature(parameters)}"


def members_of(cls, public_classes):
    """Return the public members of a class, without those that a public base class documents."""
    own = [base for base in cls.__mro__ if base is cls or base not in public_classes]
    names = [name for base in own if base.__module__.startswith("cudalink") for name in vars(base)]
    members = {
        name: getattr(cls, name, None)
        for name in names
        if not name.startswith("_") or name in ("__call__", "__getitem__")
    }
    return {
        name: member for name, member in members.items() if inspect.isroutine(member) or isinstance(member, property)
    }


def entry_of(module, name, public_classes):
    """Yield the paragraphs about one public name and its members."""
    value = getattr(importlib.import_module(module), name)
    is_integration = module.startswith("cudalink.integrations.")
    yield f"### {module.rpartition('.')[2]}.{name}" if is_integration else f"### {name}"
    yield f"```python\n{signature_of(name if module == 'cudalink' else f'{module}.{name}', value)}\n```"
    yield from paragraphs_of(value)
    for member_name, member in members_of(value, public_classes).items() if isinstance(value, type) else ():
        yield f"#### {name}.{markdown(member_name)}"
        if inspect.isroutine(member):
            yield f"```python\n{signature_of(member_name, member)}\n```"
        yield from paragraphs_of(member)


def page():
    entries = [entry for section in SECTIONS.values() for entry in section]
    assert {name for module, name in entries if module == "cudalink"} == set(cudalink.__all__)
    public_classes = [getattr(importlib.import_module(module), name) for module, name in entries]
    paragraphs = [INTRODUCTION]
    for title, section in SECTIONS.items():
        paragraphs.append(f"## {title}")
        for module, name in section:
            paragraphs += entry_of(module, name, public_classes)
    return "\n\n".join(paragraphs) + "\n"


if "--check" not in sys.argv:
    PAGE.write_text(page(), encoding="utf-8")
elif PAGE.read_text(encoding="utf-8") != page():
    sys.exit("docs/api.md is out of date. Write it again with: .nox/docs/bin/python tools/api_docs.py")
