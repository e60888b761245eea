"""Find the layouts of a kernel's struct parameters, so that a Kernel can check and pack a dict for them.

The layouts are appended to the lowered name that spells the kernel's signature, so caches, bundles and pickles keep
them.

There are up to three steps, and a kernel pays only for the steps that its parameters need:

1. The compile itself gets one more name expression. It gives the size and alignment of each struct that is a parameter,
   or that a parameter points to.
2. If a struct is passed by value, the source is compiled again with -G for its members. That compile stops at PTX, and
   has a stand-in kernel in place of the name expressions, so it instantiates no kernel template.
3. The debug information leaves questions open about enumerations, pointers to structs and library types. If a struct
   has such members, NVRTC's front end runs once more to answer them.

If a later step fails, the result keeps what the earlier steps found. The logs of the later steps are dropped.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from cudalink.arch import Release
from cudalink.backends import nvrtc
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions, TimedOut
from cudalink.formats import cpp_types, names
from cudalink.formats.cpp_types import CppType, Struct, TypeMeasurement
from cudalink.nvcc.fallbacks import Attempt
from cudalink.options.table import Effect
from cudalink.pipeline.running import LocalRunner, first_attempt

if TYPE_CHECKING:
    from cudalink.formats.dwarf import DebugType

# cuTensorMapEncode* fills this struct, and its only member is opaque.
_OPAQUE = ("CUtensorMap_st",)
# These options change no layout. They would write files, take time, or remove the types from the debug information.
_NOT_FOR_LAYOUTS = (
    "debug", "lineinfo", "device_code_optimize", "ofast_compile", "link_time_optimization", "gen_opt_lto",
    "ptxas_options", "split_compile",
)  # fmt: skip
_ROOT = "__cudalink_root"
# The kernel uses the size of the root, or else NVRTC would describe it as a struct that is only declared.
_STAND_IN = b'extern "C" __global__ void __cudalink_stand_in(__cudalink_root *__root) { __root[1].__last = 0; }\n'
# These errors are for the use of a private member, of a private base and of a protected member.
_IGNORE_ACCESS = b"#pragma nv_diag_suppress 265, 269, 410\n"
_WHILE_MEASURING = r"(instantiation|substitution|processing) of .*__cudalink_(measure|unnamed)"


def compile_with_layouts(first: Attempt, runner: LocalRunner) -> Result:
    """Compile a job that asks for signatures, and add the types of each kernel's structs to its signature."""
    attempt, result = runner.compile(_MeasuringAttempt(first))
    assert isinstance(attempt, _MeasuringAttempt)
    job, functions = attempt.inner.job, attempt.functions
    asked_count = len(job.name_expressions)
    lowered = list(result.lowered[:asked_count])
    measured = dict(zip(functions, result.lowered[asked_count:], strict=False))

    places = [place for place in functions if nvrtc.lacks_types(lowered[place])]
    parameters: list[_StructParameter] = []
    for place in places:
        parameters += _parameters(place, functions[place], lowered[place], measured.get(place, b""))
    types = {parameter: _without_members(parameter) for parameter in parameters}
    if by_value := [parameter for parameter, kind in types.items() if _has_members_to_find(kind)]:
        layouts = _LaterSteps(job, result.release or (0, 0), runner, attempt.options).layouts(by_value)
        if result.manifest and (header := result.manifest.first_change()):
            # The layouts may describe another version of the struct than the code has.
            reason = f"the header '{header}' changed during the compile"
            result = result._replace(manifest=result.manifest._replace(why_uncacheable=reason))
        else:
            types |= layouts

    for place in places:
        own = {parameter.position: kind for parameter, kind in types.items() if parameter.answer == place}
        lowered[place] = cpp_types.store_signature(lowered[place], own)
    return result._replace(lowered=tuple(lowered))


class _StructParameter(NamedTuple):
    """A parameter that may be a struct or point to a struct. `cpp` is C++ that names its type after the source.

    `answer` is the place of its kernel's signature among the name expressions.
    """

    answer: int
    position: int
    spelling: str
    measurement: TypeMeasurement
    cpp: bytes


class _MeasuringAttempt(NamedTuple):
    """An attempt that also measures the structs in its kernels' signatures.

    Measuring a struct instantiates its template. That can fail in a valid program that only has a pointer to the
    struct. So if the measuring causes an error or a warning, the attempt is repeated with `measures` off.
    """

    inner: Attempt
    measures: bool = True

    @property
    def functions(self) -> dict[int, bytes]:
        """Return the C++ for the type of each kernel, by the place of its signature among the name expressions."""
        found = map(nvrtc.function_type_in, self.inner.job.name_expressions)
        return {place: function for place, function in enumerate(found) if function}

    @property
    def job(self) -> Job:
        job = self.inner.job
        if not self.measures:
            return job
        added = (
            b"__cudalink_facts<__cudalink_measure_all<%s>::__type>" % function for function in self.functions.values()
        )
        return dataclasses.replace(job, name_expressions=(*job.name_expressions, *added))

    @property
    def options(self) -> RunOptions:
        return self.inner.options

    def next_after(self, failure: NativeFailure) -> Attempt:
        if self.measures and re.search(_WHILE_MEASURING, failure.log):
            return self._replace(measures=False)
        return _MeasuringAttempt(self.inner.next_after(failure))

    def finish(self, result: Result) -> Result:
        if self.measures and re.search(_WHILE_MEASURING, result.log):
            raise NativeFailure.of_compile(result.log)
        # The inner attempt sees only the answers to its own name expressions. The measurements follow those.
        asked_count = len(self.inner.job.name_expressions)
        finished = self.inner.finish(result._replace(lowered=result.lowered[:asked_count]))
        return finished._replace(lowered=finished.lowered + result.lowered[asked_count:])


class _LaterSteps(NamedTuple):
    """The compiles that follow the compile of `job`, which NVRTC of this `release` has built."""

    job: Job
    release: Release
    runner: LocalRunner
    options: RunOptions

    def layouts(self, parameters: Sequence[_StructParameter]) -> dict[_StructParameter, CppType]:
        """Return the types of the structs that the debug information describes."""
        # Importing pyelftools takes longer than compiling a small kernel.
        from cudalink.formats import dwarf
        from cudalink.formats.layouts import Layouts

        members = b"".join(b"%s __%d;\n" % (parameter.cpp, number) for number, parameter in enumerate(parameters))
        root = b"struct %s {\n%schar __last;\n};\n" % (_ROOT.encode(), members)
        compiled = self._compile(root + _STAND_IN, debug=True)
        described = dwarf.read_struct(compiled.code, _ROOT, self.release) if compiled else None
        if described is None or described.fields is None:
            return {}

        def convert(layouts: Layouts) -> dict[_StructParameter, CppType]:
            types = {}
            for parameter, field in zip(parameters, described.fields or (), strict=False):
                kind = layouts.convert_struct(field.type, parameter.spelling, f"(({_ROOT} *)0)->{field.name}")
                if isinstance(kind, Struct):
                    kind = kind._replace(alignment=parameter.measurement.alignment)
                types[parameter] = kind
            return types

        first = Layouts({})
        types = convert(first)
        if first.must_not_be_bit_fields and not self._have_addresses(root, first.must_not_be_bit_fields):
            return {}
        if first.questions:
            return convert(Layouts(self._answer(root, first.questions)))
        return types

    def _have_addresses(self, root: bytes, members: list[str | None]) -> bool:
        """Check that C++ can take the address of each member, which it cannot do for a bit-field."""
        if None in members:
            return False
        sizes = " + ".join(f"sizeof(&{member})" for member in members)
        text = f"typedef char __cudalink_addresses[{sizes}];\n"
        return self._compile(root + _IGNORE_ACCESS + text.encode(), debug=False) is not None

    def _answer(self, root: bytes, questions: dict[DebugType, str]) -> dict[DebugType, TypeMeasurement]:
        """Ask NVRTC's front end about the type of each expression."""
        from cudalink.formats.layouts import needs_name

        # A macro that is defined after a struct may have the name of a member.
        members = sorted(set(re.findall(r"\.(\w+)", " ".join(questions.values()))) - {"defined"})
        text = "".join(f"#undef {member}\n" for member in members)
        listed = ",\n".join(
            f"__cudalink_{'named' if needs_name(found) else 'unnamed'}<decltype({path})>::__type"
            for found, path in questions.items()
        )
        text += f"typedef void __cudalink_asked({listed});\n"
        expression = b"__cudalink_facts<__cudalink_asked>"
        compiled = self._compile(root + _IGNORE_ACCESS + text.encode(), expression, debug=False)
        return dict(zip(questions, _measurements_in(compiled.lowered[0]), strict=False)) if compiled else {}

    def _compile(self, ending: bytes, *expressions: bytes, debug: bool) -> Result | None:
        """Compile the source with more text at its end, for debug information or else only for lowered names."""
        job = self.job
        settings = job.settings.without(*_NOT_FOR_LAYOUTS, *job.settings.having(Effect.NAMES_PCH, Effect.SIDE_EFFECT))
        if job.lto:
            settings = settings.with_fields(relocatable_device_code=True)
        if debug or job.settings.is_on("debug"):
            settings = settings.with_fields(debug=True)
        if debug and not job.settings.is_on("debug"):
            # -G defines this macro, with which a struct could have other members than in the real compile.
            macros = (*settings.fields.get("undefine_macro", ()), "__CUDACC_DEBUG__")
            settings = settings.with_fields(undefine_macro=macros)
        if not debug and self.release >= settings.row("fdevice_syntax_only").since:
            settings = settings.with_fields(fdevice_syntax_only=True)
        job = job.with_texts(job.sources[0].data + nvrtc.SIGNATURE_DECLARATIONS + ending, {})
        job = dataclasses.replace(
            job, target="ptx", arch=job.arch.as_virtual(), lto=False, settings=settings, name_expressions=expressions
        )
        try:
            options = self.options._replace(list_headers=False)
            return self.runner.compile(first_attempt(job, options, self.runner)).result
        except TimedOut:
            raise
        except NativeFailure:
            return None


def _parameters(place: int, function: bytes, signature: bytes, measured: bytes) -> Iterator[_StructParameter]:
    """Yield the parameters of a kernel that may be structs or point to structs."""
    measurements = dict(enumerate(_measurements_in(measured)))
    for position, found in enumerate(names.parameters_of_signature(os.fsdecode(signature)) or ()):
        is_no_struct = position in measurements and not measurements[position].size
        if found.passed_as and not is_no_struct and cpp_types.may_involve_struct(found.passed_as):
            cpp = b"__cudalink_parameter<%d, %s>::__type" % (position, function)
            yield _StructParameter(place, position, found.passed_as, measurements.get(position, TypeMeasurement()), cpp)


def _without_members(parameter: _StructParameter) -> CppType:
    """Return a parameter's type as the first step found it. A struct that was not measured has the size 0."""
    spelling, measurement = parameter.spelling, parameter.measurement
    struct = Struct(spelling, measurement.size, () if measurement.is_empty else None, alignment=measurement.alignment)
    return cpp_types.pointer_or_numeric(spelling, measurement) or struct


def _has_members_to_find(kind: CppType) -> bool:
    return isinstance(kind, Struct) and kind.members is None and kind.name not in _OPAQUE


def _measurements_in(lowered: bytes) -> list[TypeMeasurement]:
    """Read the lowered name of an instance of ``__cudalink_facts``."""
    measurements = []
    for function in names.function_type_arguments(os.fsdecode(lowered)):
        for spelling in function:
            name, *numbers = names.split_template(spelling)[1]
            size, alignment, is_empty = (int(number.rstrip("ul")) for number in numbers)
            measurements.append(TypeMeasurement("" if name == "void" else name, size, alignment, bool(is_empty)))
    return measurements
