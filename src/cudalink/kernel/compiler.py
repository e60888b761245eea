"""Compiling a Program for one kernel, so that the result has the kernel and its signature."""

import contextlib
import re

from cudalink.arch import Arch
from cudalink.backends.explain import diagnostics
from cudalink.backends.nvrtc import signatures
from cudalink.build import build
from cudalink.build.caches import CacheArgument, Caches
from cudalink.errors import CompileError, CUDAError, ForbiddenMiss, InputError, NVRTCError, ToolchainError, warn
from cudalink.formats import names
from cudalink.includes.manifest import Manifest
from cudalink.object_code import ObjectCode
from cudalink.plans.compile import request_for
from cudalink.program import Program
from cudalink.typing import CompilerBackendType

_NEEDS_DEVICE_RUNTIME = r"device-side kernel launch|requires separate compilation|Unresolved extern function '_*cuda"
# NVRTC reports a fault in a name expression as one in this file.
_NAME_MAP = "__nv_name_map"
_IN_FULL = "Name a __global__ function, with its namespaces."
_ADVICE = {
    "overloaded": "Ask for an overload by its symbol, or by a cast such as '(void (*)(int))scale'.",
    "template": "A template needs all its arguments, as in 'scale<float>'.",
}


class KernelCompiler:
    """Compiles a Program for a Kernel. It works on its own copy of the Program, so the user may close the original.

    With a `gpu`, it compiles for that kind of GPU in place of the Program's architecture.
    """

    def __init__(self, program: Program, caches: Caches, gpu: Arch | None = None) -> None:
        self._program = program._copy_for_kernel(gpu)
        self._caches = caches
        self.texts = program._texts()
        self.is_for_any_gpu = "arch" not in program._settings.fields

    @property
    def manifest(self) -> Manifest:
        """Return the headers that the latest compile read."""
        return self._program._manifest or Manifest({}, {})

    def for_gpu(self, gpu: Arch) -> "KernelCompiler":
        """Return a compiler of the same source and options for another kind of GPU."""
        return KernelCompiler(self._program, self._caches, gpu)

    def report_pch_status(self, original: Program) -> None:
        """Give the user's Program the `pch_status` of the latest compile, as if that Program had compiled."""
        original._pch_status = self._program.pch_status

    def compile(self, name: str) -> ObjectCode:
        """Compile for a kernel's name. If the source calls the device runtime, the result is relocatable."""
        program = self._program
        if program._inputs is None or "relocatable_device_code" in program._settings.values:
            return compile_for(program, name, self._caches)
        try:
            return compile_for(program, name, self._caches)
        except NVRTCError as error:
            if not re.search(_NEEDS_DEVICE_RUNTIME, error.log):
                raise
        except (ForbiddenMiss, ToolchainError):
            # A failed compile is not stored, so a bundle or a cache may have only the relocatable build.
            with contextlib.suppress(CUDAError):
                return self._compile_relocatable(name)
            raise
        return self._compile_relocatable(name)

    def compile_ptx(self, name: str) -> bytes | None:
        """Return PTX that has the kernel, or None if neither a cache nor the compiler can give such PTX."""
        inputs = self._program._inputs
        if inputs is None:
            return None
        inputs = inputs._replace(settings=inputs.settings.without("link_time_optimization"))
        # A symbol, or a name that lacks its namespaces, is not a valid name expression.
        for expressions in ((name,), ()):
            with contextlib.suppress(CUDAError):
                # The PTX is never loaded, so the driver's version does not matter.
                request = request_for(inputs, "ptx", expressions, driver=None)
                return build(request.without_warnings(), self._caches).result.code
        return None

    def _compile_relocatable(self, name: str) -> ObjectCode:
        self._program._make_relocatable()
        return self.compile(name)


def compile_for(program: Program, name: str, cache: CacheArgument) -> ObjectCode:
    """Compile a program for one kernel.

    The types of the kernel's parameters are in the result's `symbol_mapping`, so caches, bundles and pickles keep them.
    """
    target = program._target_to_run()
    if program.backend != CompilerBackendType.NVRTC or name.startswith("_Z"):
        return program.compile(target, cache=cache)
    expressions = [name] if program._settings.get("std") == "c++03" else [name, signatures.expression_for(name)]
    try:
        return program.compile(target, expressions, cache=cache)
    except NVRTCError as error:
        errors = diagnostics.errors_in(error.log)
        if not errors or any(found.file != _NAME_MAP for found in errors):
            raise
        problem = errors[0].message
    except ToolchainError:
        if code := _recorded_plainly(program, name, cache):
            return code
        raise
    return _compile_plainly(program, name, problem, cache)


def _recorded_plainly(program: Program, name: str, cache: CacheArgument) -> ObjectCode | None:
    """Return a bundle's build that has no name expressions, if the kernel's symbol spells its parameters."""
    with contextlib.suppress(ToolchainError):
        code = program.compile(program._target_to_run(), cache=cache)
        symbols = names.symbols_named(name, code.info.kernels or (), {})
        if len(symbols) == 1 and symbols[0].startswith("_Z"):
            return code
    return None


def _compile_plainly(program: Program, name: str, problem: str, cache: CacheArgument) -> ObjectCode:
    """Compile for a name that C++ refuses. Warn if exactly one kernel has the name, and otherwise raise."""
    code = None
    # Without its host code, a file of templates has no kernel, which is an error.
    with contextlib.suppress(CompileError):
        code = program.compile(program._target_to_run(), cache=cache)
    kernels = (code.info.kernels if code else None) or ()
    symbols = names.symbols_named(name, kernels, {})
    if code is not None and len(symbols) == 1:
        warn(
            f"C++ does not take '{name}' for a kernel ({problem}), which costs a compile each time. "
            f"Write its namespaces, or if it is overloaded, ask for its symbol: {names.quoted(symbols[0])}."
        )
        return code
    sentences = [f"'{name}' does not name a kernel of '{program._name}': {problem}."]
    if kernels:
        sentences.append(f"Its kernels include {names.listed(symbols or kernels)}.")
    sentences.append(next((advice for word, advice in _ADVICE.items() if word in problem), _IN_FULL))
    raise InputError(" ".join(sentences))
