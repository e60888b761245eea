"""The rules in docs/developers/architecture.md: which package may import which, and how deep a build may go."""

import ast
import collections
import doctest
import importlib
import inspect
import linecache
import pathlib
import sys
import traceback

import pytest
from support import KERNEL, build, on_one_toolchain, python

import cudalink
import cudalink.utils
from cudalink import Program, ProgramOptions

ROOT = pathlib.Path(cudalink.__file__).parent
SOURCES = {
    path.relative_to(ROOT).as_posix(): ast.parse(path.read_text(encoding="utf-8")) for path in ROOT.rglob("*.py")
}
LAYERS = [
    "typing", "errors", "report", "arch", "files", "formats", "toolchain", "options", "cpp", "backends", "flags",
    "runners", "nvcc", "pch", "skipping", "object_code", "plans", "cache", "bundles", "pipeline", "linker",
    "program", "kernel", "fatbin", "batch", "module", "doctor", "integrations", "utils", "__init__", "cli", "__main__",
]  # fmt: skip
UPWARD = {
    # Loading may need a link.
    "object_code.py": "cudalink.kernel.hand_over",
    # -arch=all has to ask NVRTC.
    "options/program.py": "cudalink.flags.program_options",
}
PUBLIC_MODULES = [
    "cudalink", "cudalink.linker", "cudalink.utils", "cudalink.typing",
    "cudalink.integrations.cuda_core", "cudalink.integrations.cupy", "cudalink.integrations.numba",
]  # fmt: skip


def layer_of(path):
    return path.partition("/")[0].removesuffix(".py")


def imports(tree):
    """What is imported only for annotations does not count."""
    for statement in tree.body:
        if ast.unparse(statement).startswith("if TYPE_CHECKING:"):
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_and_few_files_import_cuda():
    assert set(map(layer_of, SOURCES)) == set(LAYERS)
    for path, tree in SOURCES.items():
        for name in imports(tree):
            top, _, rest = name.partition(".")
            if top == "cudalink" and rest and not name.startswith(UPWARD.get(path, "-")):
                assert LAYERS.index(rest.partition(".")[0]) <= LAYERS.index(layer_of(path)), f"{path} imports {name}"
            if top == "cuda":
                assert path.startswith(("toolchain/", "backends/", "kernel/hand_over.py")), f"{path} imports {name}"


def test_a_class_name_has_one_meaning():
    homes = collections.defaultdict(list)
    for path, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(path)
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_every_module_says_what_it_is_for():
    assert [path for path, tree in SOURCES.items() if not ast.get_docstring(tree)] == []


def test_only_program_py_uses_a_programs_private_members():
    private = {"_recipe", "_pch_status", "_linker", "_request"}
    assert private <= {*vars(Program(KERNEL, "c++", ProgramOptions(arch=80))), *vars(Program)}
    for path, tree in SOURCES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and node.attr in private and path != "program.py":
                assert ast.unparse(node.value) == "self", f"{path} uses {ast.unparse(node)}"


@pytest.mark.parametrize("source", [KERNEL, "#include <cuda_fp16.h>\n" + KERNEL], ids=["plain", "with a header"])
@pytest.mark.parametrize("cache", [False, "folder"])
def test_a_compile_reaches_nvrtc_in_twelve_frames(source, cache):
    stacks = []

    def note_stack(frame, event, argument):
        if event == "line" and "nvrtcCompileProgram" in linecache.getline(frame.f_code.co_filename, frame.f_lineno):
            names = [found.f_code.co_qualname for found, _ in traceback.walk_stack(frame)]
            stacks.append(names[: names.index("Program.compile") + 1])
        return note_stack

    sys.settrace(note_stack)
    try:
        build(source, cache=cache)
    finally:
        sys.settrace(None)
    assert 0 < len(stacks[0]) <= 12, stacks[0]


def public_objects():
    """Return each public name's object, with the public members of the classes."""
    found = {"cudalink": cudalink}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            value = found[f"{module.__name__}.{name}"] = getattr(module, name)
            own_classes = [cls for cls in getattr(value, "__mro__", ()) if cls.__module__.startswith("cudalink")]
            for member, attribute in (item for cls in own_classes for item in vars(cls).items()):
                is_documentable = inspect.isroutine(attribute) or isinstance(attribute, property)
                if is_documentable and (not member.startswith("_") or member == "__call__"):
                    found[f"{module.__name__}.{name}.{member}"] = getattr(value, member)
    return found


def test_every_public_name_has_a_docstring():
    assert [name for name, value in public_objects().items() if not inspect.getdoc(value)] == []


@on_one_toolchain
def test_the_examples_in_the_docstrings_run(tmp_path, monkeypatch):
    names = {name: getattr(module, name) for module in (cudalink, cudalink.utils) for name in module.__all__}
    docstrings = {value.__doc__: name for name, value in public_objects().items() if ">>>" in (value.__doc__ or "")}
    assert len(docstrings) > 20
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for docstring, name in docstrings.items():
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        runner.run(doctest.DocTestParser().get_doctest(docstring, {"cudalink": cudalink, **names}, name, None, 0))
        cudalink.set_default_cache(None)
    assert runner.failures == 0


@pytest.mark.posix
def test_importing_and_plain_objects_touch_no_cuda():
    assert "[] False" == python("""
        import pickle
        code = ObjectCode.from_cubin(b"bytes")
        assert pickle.loads(pickle.dumps(code)) == code and hash(code) and repr(code)
        repr(ProgramOptions()), repr(LinkerOptions())
        maps = open("/proc/self/maps").read()
        print([m for m in sys.modules if m.startswith("cuda.")], "libnv" in maps or "libcuda" in maps)
    """)


def test_plans_and_checks_write_no_file_and_load_no_library():
    assert "[] False" == python("""
        from cudalink import object_code
        from cudalink.arch import Arch
        from cudalink.backends.base import Result
        from cudalink.options.settings import Settings
        from cudalink.plans import Toolchain, link
        class Pretended(Toolchain):
            toolkit_dirs = lambda self: ("headers",)
            debug_folder = lambda self: "debug"
        events = []
        watched = ("open", "ctypes.dlopen", "os.mkdir", "subprocess.Popen")
        debug = program("#include <cuda_fp16.h>", debug=True)._request("cubin")
        sources = object_code.read_sources([ptx()])
        sys.addaudithook(lambda event, _: event in watched and events.append(event))
        debug.check(debug.plan(Pretended()), Result(b"code"))
        asked = link.LinkRequest(link.read_inputs(sources, {}, Settings.read(None, LinkerOptions), Arch(80)), "cubin")
        asked.check(asked.plan(Pretended()), Result(b"a cubin of a layout that is not known"))
        print(events, any(name.startswith("cuda.") for name in sys.modules))
    """)
