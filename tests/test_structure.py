"""The rules in docs/architecture.md."""

import ast
import pathlib

import pytest
from support import python

import cudalink

ROOT = pathlib.Path(cudalink.__file__).parent
ROOMS = [
    "typing", "errors", "arch", "files", "formats", "toolchain", "options", "cpp", "backends", "runners",
    "nvcc", "pch", "skipping", "object_code", "plans", "cache", "bundles", "pipeline", "linker",
    "program", "kernel", "fatbin", "batch", "integrations", "utils", "__init__", "cli", "__main__",
]  # fmt: skip
# Loading may need a link.
UPWARD = {"object_code.py": "cudalink.kernel.hand_over"}


def imports(path):
    """What is imported only for annotations does not count."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("room", ROOMS)
def test_imports_point_down_and_cuda_stays_in_its_rooms(room):
    paths = [*ROOT.glob(f"{room}.py"), *ROOT.glob(f"{room}/**/*.py")]
    assert paths
    for path in paths:
        for name in imports(path):
            top, _, rest = name.partition(".")
            if top == "cudalink" and rest and not name.startswith(UPWARD.get(path.name, "-")):
                assert ROOMS.index(rest.partition(".")[0]) <= ROOMS.index(room), f"{path} imports {name}"
            assert top != "cuda" or room in ("toolchain", "backends") or path.name == "hand_over.py", (
                f"{path} imports {name}"
            )


def test_every_room_is_listed():
    assert {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")} == set(ROOMS)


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
