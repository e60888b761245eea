"""cuda.core as the oracle for names, flags and bytes."""

import dataclasses
import inspect
import pathlib

import pytest
from support import (
    CALLEE,
    CALLER,
    CAN_LINK,
    KERNEL,
    NVJITLINK,
    NVRTC,
    TEMPLATE,
    build,
    ir,
    needs,
    needs_link,
    needs_nvjitlink,
    needs_nvvm,
    ptx,
    python,
    rdc,
)

import cudalink
import cudalink.typing
import cudalink.utils
from cudalink.options.program import is_for_nvvm
from cudalink.options.table import rows_of

core = pytest.importorskip("cuda.core", minversion="1.3.1")
SAMPLES = {"bool": [True], "int": [0, 3], "list[int]": [[1, 2]], "str": ["x"], "list[str]": [["a", "b"]]}


def samples(field):
    kinds = str(field.type).split(" | ")
    return [value for kind in kinds for value in SAMPLES.get(kind, ())]


@pytest.mark.parametrize("name", ["Program", "Linker", "ObjectCode"])
def test_methods_and_parameters(name):
    theirs, ours = getattr(core, name), getattr(cudalink, name)
    for attribute in (attribute for attribute in dir(theirs) if not attribute.startswith("_")):
        assert hasattr(ours, attribute), attribute
        if callable(getattr(theirs, attribute)):
            wanted, have = (
                [(p.name, p.default, p.kind) for p in inspect.signature(getattr(cls, attribute)).parameters.values()]
                for cls in (theirs, ours)
            )
            assert have[: len(wanted)] == wanted


@pytest.mark.parametrize("name", ["ProgramOptions", "LinkerOptions"])
def test_fields(name):
    theirs, ours = ([(f.name, f.default) for f in dataclasses.fields(getattr(m, name))] for m in (core, cudalink))
    assert ours[: len(theirs) + 1] == [*theirs, ("extra_flags", None)]
    assert all(default is None for _, default in ours[len(theirs) :])
    assert list(inspect.signature(getattr(cudalink, name)).parameters) == [field for field, _ in ours]


@pytest.mark.parametrize("name", cudalink.typing.__all__)
def test_enums(name):
    theirs = getattr(pytest.importorskip("cuda.core.typing"), name)
    assert dict(getattr(cudalink.typing, name).__members__) == dict(theirs.__members__)


def test_compiler_flags():
    fields = [field for field in dataclasses.fields(core.ProgramOptions)[2:] if field.name != "extra_sources"]
    if NVRTC < (13, 3):
        fields = [field for field in fields if field.name != "use_bundled_headers"]
    cases = [{field.name: value} for field in fields for value in samples(field)]
    cases += [{field.name: False} for field in fields if samples(field) == [True]]
    cases.append({field.name: samples(field)[0] for field in fields})
    for case in cases:
        theirs, ours = (module.ProgramOptions(arch="sm_80", **case) for module in (core, cudalink))
        assert ours.as_bytes("nvrtc") == theirs.as_bytes("nvrtc"), case
        for target in ("ptx", "ltoir"):
            try:
                wanted = theirs.as_bytes("nvvm", target)
            except Exception:
                refused = [field for field in case if not is_for_nvvm(rows_of(cudalink.ProgramOptions)[field])]
                if refused and case[refused[0]] is not False:
                    with pytest.raises(cudalink.CUDAError, match=refused[0]):
                        ours.as_bytes("nvvm", target)
            else:
                assert ours.as_bytes("nvvm", target) == wanted, case


@needs(NVJITLINK and NVJITLINK >= (13, 2), "an nvJitLink that has every option")
def test_linker_flags():
    fields = [field for field in dataclasses.fields(core.LinkerOptions)[2:] if field.name != "numba_debug"]
    cases = [{field.name: value} for field in fields for value in samples(field)]
    for case in [*cases, {field.name: samples(field)[0] for field in fields}]:
        assert (
            cudalink.LinkerOptions(arch="sm_80", **case).as_bytes()
            == core.LinkerOptions(arch="sm_80", **case).as_bytes()
        )


def both(job):
    theirs, ours = job(core), job(cudalink)
    assert (ours.code, ours.name, ours.code_type) == (bytes(theirs.code), theirs.name, theirs.code_type)
    return theirs, ours


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("cubin", {}),
        ("cubin", {"relocatable_device_code": True, "use_fast_math": True, "max_register_count": 32}),
        ("cubin", {"debug": True, "name": "named.cu"}),
        ("ltoir", {"link_time_optimization": True}),
    ],
)
def test_cxx_output(target, options):
    theirs, ours = both(
        lambda m: m.Program(TEMPLATE, "c++", m.ProgramOptions(arch="sm_80", **options)).compile(
            target, ["fill<1>", b"fill<2>"]
        )
    )
    assert ours.symbol_mapping == theirs.symbol_mapping


def test_cxx_ptx_output(driver_of):
    code = """
        import cuda.core
        print(len({bytes(m.Program(KERNEL, "c++", m.ProgramOptions(arch="sm_80")).compile("ptx").code)
                   for m in (cudalink, cuda.core)}))
    """
    assert python(code, **driver_of(99, 0)) == "1"  # cuda.core cannot give PTX without a driver


@pytest.mark.posix
@needs_nvvm
@pytest.mark.parametrize("target", ["ptx", "ltoir"])
@pytest.mark.parametrize("options", [{}, {"use_libdevice": True, "ftz": True}])
def test_nvvm_output(target, options):
    both(lambda m: m.Program(ir(used=True), "nvvm", m.ProgramOptions(arch="sm_80", **options)).compile(target))


@needs_nvjitlink
@pytest.mark.parametrize("options", [{}, {"debug": True}, {"lineinfo": True, "max_register_count": 24}])
def test_ptx_program_output(options):
    both(lambda m: m.Program(ptx().decode(), "ptx", m.ProgramOptions(arch="sm_80", **options)).compile("cubin"))


@needs_link
@pytest.mark.parametrize(
    ("kind", "target", "options", "since"),
    [
        ("cubin", "cubin", {}, (12, 3)),
        ("ptx", "cubin", {"debug": True}, (12, 3)),
        ("ltoir", "cubin", {"link_time_optimization": True, "lineinfo": True}, (12, 3)),
        ("ltoir", "ptx", {"link_time_optimization": True, "ptx": True}, (12, 3)),
        ("cubin", "cubin", {"incremental": True}, (13, 2)),
        ("ltoir", "ltoir", {"link_time_optimization": True}, (13, 3)),
    ],
)
def test_link_output(kind, target, options, since):
    if since > NVJITLINK:
        pytest.skip("needs a newer nvJitLink")
    codes = [rdc(source, kind).code for source in (CALLER, CALLEE)]
    both(
        lambda m: m.Linker(
            *map(getattr(m.ObjectCode, f"from_{kind}"), codes), options=m.LinkerOptions(arch="sm_80", **options)
        ).link(target)
    )


@needs_link
def test_objects_and_options_cross_both_ways():
    theirs = core.Program(TEMPLATE, "c++", core.ProgramOptions(arch="sm_80", relocatable_device_code=True))
    linker = cudalink.Linker(theirs.compile("cubin", ["fill<3>"]), options=core.LinkerOptions(arch="sm_80", name="all"))
    converted = linker.link("cubin").to_cuda_core()
    assert isinstance(converted, core.ObjectCode)
    assert (converted.name, list(converted.symbol_mapping)) == ("all", ["fill<3>"])


def test_cuda_cores_stores_work(tmp_path, mocker):
    stores = pytest.importorskip("cuda.core.utils")
    runs = mocker.spy(cudalink.backends.nvrtc.Nvrtc, "run")
    for store in (stores.InMemoryProgramCache(), stores.FileStreamProgramCache(tmp_path / "theirs")):
        assert rdc(KERNEL, cache=store) == rdc(KERNEL, cache=store)
    assert runs.call_count == 2


def test_without_cuda_core_only_loading_fails():
    assert "cudalink[launch]" in python("""
        sys.modules["cuda.core"] = None
        code = program(KERNEL).compile("cubin")
        try:
            code.get_kernel("store")
        except CUDAError as error:
            print(error)
    """)


def test_what_the_docs_say_of_half_migrated_code():
    from cuda.core import typing, utils

    page = (pathlib.Path(__file__).parents[1] / "docs/cuda-core.md").read_text()
    ours = build(KERNEL)
    refusals = {
        "Expected type ObjectCode, but got ObjectCode": lambda: core.Linker(ours, options={"arch": "sm_80"}),
        "cache values must be bytes-like or ObjectCode": lambda: utils.InMemoryProgramCache().update({"key": ours}),
        "Argument 'mod' has incorrect type": lambda: core.Kernel.from_handle(1, ours),
        "The Program options must be provided as": lambda: core.Program(KERNEL, "c++", cudalink.ProgramOptions()),
    }
    for message, refused in list(refusals.items())[not CAN_LINK :]:
        assert message in page
        with pytest.raises(TypeError, match=message):
            refused()
    assert cudalink.typing.SourceCodeType.PTX == typing.SourceCodeType.PTX is not cudalink.typing.SourceCodeType.PTX
    options = cudalink.ProgramOptions(arch=80)
    build(KERNEL, cache=(store := {}))
    key = cudalink.utils.make_program_cache_key(code=KERNEL, code_type="c++", options=options, target_type="cubin")
    assert key not in store
