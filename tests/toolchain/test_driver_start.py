"""Which operations start the driver, and what the errors say when the driver fails to start."""

import json

import pytest
from support import NVJITLINK, NVRTC, installed, needs, needs_link, python

COUNTING = """
import contextlib, ctypes
from cudalink.cli import main
cuda = ctypes.CDLL("libcuda.so.1")
starts = ctypes.c_int.in_dll(cuda, "starts")
def link(kind, **options):
    parts = [program(source, relocatable_device_code=True).compile(kind) for source in (CALLER, CALLEE)]
    return Linker(*parts, options=LinkerOptions(arch=80, **options))
"""
MESSAGES = """
import contextlib, io, json
from cudalink.cli import main
def said(action):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        try:
            action()
        except CUDAError as error:
            print(error)
    return printed.getvalue()
open("k.cu", "w").write(KERNEL)
cubin = program(KERNEL).compile("cubin")
for_two_gpus = make_fatbin(*(Program(KERNEL, "c++", ProgramOptions(arch=arch)).compile("ptx") for arch in (80, 90)))
actions = {
    "compile": lambda: Program(KERNEL, "c++"),
    "link": lambda: Linker(for_two_gpus),
    "the driver's linker": lambda: Linker(ptx(), backend="driver").link("cubin"),
    "launch": lambda: Kernel(cubin, "store")(None, grid=1, block=1),
    "command line": lambda: main("compile k.cu -o k.cubin".split()),
    "native": lambda: main("compile k.cu -arch=native -o k.cubin".split()),
    "doctor": lambda: main(["doctor"]),
}
if sys.argv[1:]:
    actions["get_kernel"] = lambda: cubin.get_kernel("store")
print(json.dumps({name: said(action) for name, action in actions.items()}))
"""


@needs_link
def test_nothing_that_names_its_architecture_starts_the_driver(failing_driver):
    script = """
        program(KERNEL).compile("cubin"), program(KERNEL, no_cache=False).compile("ptx", cache="cache")
        for kind in ("cubin", "ptx", "ltoir"):
            link(kind).link("cubin"), link(kind).handle
        Program(ptx().code, "ptx", ProgramOptions(arch=80)).compile("cubin")
        with contextlib.suppress(LinkError):
            link("ptx", extra_flags=["-time", "-odd"]).link("cubin")
        open("k.cu", "w").write(KERNEL)
        print(main("link k.cu --arch 80 -o k.cubin".split()), starts.value)
    """
    assert python(f"{COUNTING}if 1:{script}", INIT_STATUS=0, **failing_driver(*NVRTC)) == "0 0"


@needs(NVJITLINK and NVJITLINK >= NVRTC >= (12, 9), "libraries that use the driver's cache")
def test_only_a_plain_link_uses_the_cache_of_a_driver_that_has_started(failing_driver, german):
    """Each library calls cuInit on its way to that cache."""
    script = """
        cuda.cuInit(0)
        program(KERNEL).compile("cubin")
        link("ptx", verbose=True).link("cubin"), link("ptx", no_cache=True).link("cubin")
        import locale
        locale.setlocale(locale.LC_NUMERIC, "de_DE.UTF-8")
        link("ptx").link("cubin")
        locale.setlocale(locale.LC_NUMERIC, "C")
        print(starts.value, end=" ")
        link("ptx").link("cubin")
        print(starts.value > 1)
    """
    assert python(f"{COUNTING}if 1:{script}", INIT_STATUS=0, **failing_driver(*NVRTC), **german) == "1 True"


@needs_link
@pytest.mark.parametrize(
    ("status", "words"),
    [
        (3, ["CUDA_ERROR_NOT_INITIALIZED", "'spawn'"]),
        (34, ["CUDA_ERROR_STUB_LIBRARY", "LD_LIBRARY_PATH"]),
        (803, ["CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "reboot"]),
        (999, ["nvidia-smi"]),
    ],
)
def test_a_failure_to_start_is_named_with_the_file_and_the_remedy(failing_driver, status, words):
    environment = failing_driver(*NVRTC)
    messages = json.loads(python(MESSAGES, *["get_kernel"] * installed("cuda.core"), INIT_STATUS=status, **environment))
    for name, message in messages.items():
        for word in (*words, f"({status})", f"{environment['LD_LIBRARY_PATH']}/libcuda.so.1"):
            assert word in message, name
        assert "There is no GPU" not in message, name
    assert "No problems found" not in messages["doctor"]


@needs_link
def test_a_driver_with_no_gpu_is_no_problem(failing_driver):
    messages = json.loads(python(MESSAGES, INIT_STATUS=100, **failing_driver(*NVRTC)))
    assert "There is no GPU" in messages["compile"]
    assert "did not start" not in "".join(messages.values())
