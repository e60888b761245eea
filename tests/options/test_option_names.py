"""A misspelt option name in cudalink's own code fails, and does not pass for an option that is not set."""

import ast
import importlib
import pathlib
import pickle
import re

import pytest

import cudalink
from cudalink import LinkerOptions, ProgramOptions
from cudalink.options.settings import OptionFlag, Settings
from cudalink.options.table import rows_of
from cudalink.typing import CompilerBackendType

OPTIONS = rows_of(ProgramOptions) | rows_of(LinkerOptions)
QUESTIONS = {
    "get": lambda settings, name: settings.get(name),
    "is_on": lambda settings, name: settings.is_on(name),
    "texts": lambda settings, name: settings.texts(name),
    "without": lambda settings, name: settings.without(name) != settings,
    "fields.get": lambda settings, name: settings.fields.get(name, ()),
    "values.get": lambda settings, name: settings.values.get(name),
    "in fields": lambda settings, name: name in settings.fields,
    "in values": lambda settings, name: name in settings.values,
}


@pytest.fixture(params=["plain", "extra_flags", "copied", "pickled"])
def settings(request):
    plain = Settings.read({"kernels_used": "k"}, LinkerOptions)
    return {
        "plain": plain,
        "extra_flags": Settings.read({"kernels_used": "k", "extra_flags": "-O3"}, LinkerOptions),
        "copied": plain.with_fields(debug=True).without("debug"),
        "pickled": pickle.loads(pickle.dumps(plain)),
    }[request.param]


@pytest.mark.parametrize("ask", QUESTIONS.values(), ids=QUESTIONS)
def test_a_question_may_name_an_option_of_either_class_and_nothing_else(settings, ask):
    assert ask(settings, "kernels_used")
    assert not ask(settings, "variables_used")
    assert not ask(settings, "include_path")
    with pytest.raises(KeyError, match="'kernel_used' is not an option"):
        ask(settings, "kernel_used")


@pytest.mark.parametrize("name", ["kernel_used", "include_path"])
def test_only_options_of_the_same_class_can_be_set(settings, name):
    with pytest.raises(KeyError, match="is not an option of LinkerOptions"):
        settings.with_fields(**{name: ("a",)})
    with pytest.raises(KeyError, match="is not an option of LinkerOptions"):
        settings.render(CompilerBackendType.NVJITLINK, **{name: ("a",)})


def test_the_table_names_only_its_own_options():
    for rows in map(rows_of, (ProgramOptions, LinkerOptions)):
        for row in rows.values():
            followed = {spelling.follows for spelling in row.spellings.values() if spelling.follows}
            assert followed | row.implies.keys() <= rows.keys()


def places_that_name_options(text):
    """Yield the expressions that hold option names, including those that no check at run time can see."""
    # Other modules use the same words for other things, such as the settings of a Redis client.
    if not re.search(r"cudalink\.options\.settings|\._?settings\.", text):
        return
    flag_class = (
        OptionFlag.__name__ if re.search(rf"options\.settings import .*\b{OptionFlag.__name__}\b", text) else None
    )
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Compare):
            left, right = ast.unparse(node.left), ast.unparse(node.comparators[0])
            if left.endswith("flag.field"):
                yield node.comparators[0]
            elif right.endswith(("settings.fields", "settings.values")):
                yield node.left
        elif isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            methods = ("get", "is_on", "texts", "row", "fields.get", "values.get")
            if called == flag_class or called.endswith(tuple(f"settings.{method}" for method in methods)):
                yield from node.args[:1]
            elif called.endswith(("settings.without", "fields.keys().isdisjoint", "values.keys().isdisjoint")):
                yield from node.args
            elif called.endswith((".with_fields", ".with_options")):
                yield from (ast.Constant(keyword.arg) for keyword in node.keywords if keyword.arg)


def names_in(node, module_name):
    """Return the strings of a literal, or of a module's constant."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return [node.value]
    if isinstance(node, ast.Starred):
        return names_in(node.value, module_name)
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return [name for item in node.elts for name in names_in(item, module_name)]
    if isinstance(node, ast.Name) and node.id.isupper():
        constant = getattr(importlib.import_module(module_name), node.id)
        return [constant] if isinstance(constant, str) else list(constant)
    return []


def test_every_option_that_the_source_names_exists():
    """This also covers the lines that no test runs, and comparisons such as `flag.field == "arch"`."""
    root = pathlib.Path(cudalink.__file__).parent
    named = []
    for path in root.rglob("*.py"):
        module_name = ".".join(path.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__")
        for node in places_that_name_options(path.read_text(encoding="utf-8")):
            named += [(module_name, name) for name in names_in(node, module_name)]
    assert len(named) > 100
    assert [(module_name, name) for module_name, name in named if name not in OPTIONS] == []
