"""CuPy's NVRTC compiles, done by cudalink."""

import functools
import inspect
import os
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from cudalink.arch import Arch, every_arch
from cudalink.backends.base import Result
from cudalink.bundles import active_spools
from cudalink.cache.disk import default_directory
from cudalink.errors import CompileError, InputError
from cudalink.formats.source import Source
from cudalink.integrations.patching import Obstacle, Patch, Swap
from cudalink.linker import INSTALLED
from cudalink.options.program import DEFAULT_NAME, read_settings
from cudalink.options.settings import Settings
from cudalink.pipeline import build
from cudalink.pipeline.caches import Caches, default_caches, is_default_off, resolve_caches
from cudalink.plans.compile import (
    CompileInputs,
    CompileRequest,
    compile_request,
    may_read_headers,
    read_companions,
    read_source,
)
from cudalink.toolchain import driver

__all__ = ["counters", "install", "uninstall"]

_KNOWN_SERIES = ("13.", "14.")
_PATCHED = ("_NVRTCProgram", "_compile_with_cache_cuda", "_preprocess")
_TARGETS = {"cubin": "cubin", "ptx": "ptx", "lto": "ltoir"}
# CuPy names a source by a temporary folder that is gone by then. This one does not exist either, and stays the same.
_NAME = os.path.abspath("/cupy-kernel/kernel.cu")
# The CUB in CuPy 13 uses vector types that CUDA 13 deprecates, and headers that give warnings get no PCH.
_NO_VECTOR_WARNINGS = "-D__NV_NO_VECTOR_DEPRECATION_DIAG"

_patch = Patch("CuPy", lambda module: module.partition(".")[0] in ("cupy", "cupyx"), ("nvrtc", "nvvm", "link"))


class _Options(NamedTuple):
    settings: Settings
    toolkit_dirs: tuple[str, ...]


def install() -> bool:
    """Route CuPy's NVRTC compiles through cudalink, and return True. Call it before the first operation.

    If CuPy is missing, or of a version not known here, this warns, changes nothing and returns False.
    """
    return _patch.install(_swaps)


def uninstall() -> None:
    """Undo `install`. Kernels that are already compiled stay as they are."""
    _patch.uninstall()


def counters() -> dict[str, int]:
    """How many "nvrtc" steps have come through, cache hits included. CuPy has no "nvvm" or "link" steps for us."""
    return _patch.counters()


def _swaps() -> list[Swap]:
    cupy = import_module("cupy")
    if not cupy.__version__.startswith(_KNOWN_SERIES):
        raise Obstacle(f"cudalink can patch CuPy 13 and 14, and this is {cupy.__version__}")
    compiler = import_module("cupy.cuda.compiler")
    if missing := [name for name in _PATCHED if not hasattr(compiler, name)]:
        raise Obstacle(f"CuPy {cupy.__version__} has no {', '.join(missing)} to patch")
    if compiler.runtime.is_hip:
        raise Obstacle("this build of it is for ROCm")
    own_headers = os.path.join(cupy.__path__[0], "_core", "include")
    return [Swap(compiler._NVRTCProgram, _program_class(compiler, own_headers)), *_without_its_cache(compiler)]


def _without_its_cache(compiler: Any) -> list[Swap]:
    """CuPy's disk cache is blind to headers. It stays in use for nvcc, which does not come through here."""
    their_compile = compiler._compile_with_cache_cuda
    their_preprocess = compiler._preprocess
    signature = inspect.signature(their_compile)

    def compile_with_cache(*arguments: object, **keywords: object) -> object:
        call = signature.bind(*arguments, **keywords)
        if call.arguments.get("backend", "nvrtc") == "nvrtc":
            # The extra source is the text of all its headers, and is only hashed for that cache.
            call.arguments.update(cache_in_memory=True, extra_source=None)
        return their_compile(*call.args, **call.kwargs)

    def preprocess(source: str, options: object, arch: object, backend: str) -> object:
        """It compiles an empty source, to have the compiler's version in the keys of that cache."""
        return "" if backend == "nvrtc" and not source else their_preprocess(source, options, arch, backend)

    return [Swap(their_compile, compile_with_cache), Swap(their_preprocess, preprocess)]


def _program_class(compiler: Any, own_headers: str) -> type:
    class NVRTCProgram:
        """What CuPy uses of its own class of this name."""

        def __init__(
            self,
            src: str | bytes,
            name: str | bytes = DEFAULT_NAME,
            headers: Sequence[str | bytes] = (),
            include_names: Sequence[str | bytes] = (),
            name_expressions: Sequence[str] | None = None,
            method: str = "ptx",
        ) -> None:
            self.src = os.fsdecode(src)
            self.name = os.fsdecode(name)
            self.name_expressions = list(name_expressions or ())
            self.method = method
            self._headers = dict(zip(map(os.fsdecode, include_names), headers, strict=True))

        def compile(self, options: Sequence[str] = (), log_stream: Any = None) -> tuple[bytes, dict[str, str] | None]:
            _patch.count("nvrtc")
            in_memory = compiler._get_bool_env_variable("CUPY_CACHE_IN_MEMORY", False)
            try:
                # CuPy then gives a name with no folder, with which headers are found in the working directory.
                main = read_source(self.src, DEFAULT_NAME if in_memory else _NAME, "c++")
                inputs = _inputs(main, self._headers, options, own_headers)
                request = compile_request(inputs, _TARGETS[self.method], self.name_expressions, None)
                # These sources were written for NVRTC, so remarks on how nvcc differs stay in the log, with no warning.
                result = _build(request.without_warnings(), _caches(in_memory))
            except (CompileError, InputError) as error:
                raise compiler.CompileException(
                    self._with_its_name(str(error)), self.src, self.name, options, "nvrtc"
                ) from None
            if log_stream is not None:
                log_stream.write(self._with_its_name(result.log))
            mapping = dict(zip(self.name_expressions, map(bytes.decode, result.lowered), strict=True))
            return result.code.rstrip(b"\0") if self.method == "ptx" else result.code, mapping or None

        def _with_its_name(self, text: str) -> str:
            """Put CuPy's name for the source in place of the fixed name that it is compiled and cached under."""
            return text.replace(_NAME, self.name)

    return NVRTCProgram


@functools.lru_cache
def _read_options(flags: tuple[str, ...], own_headers: str) -> _Options:
    """CuPy puts the folder of its own headers after the user's flags, and the toolkit's folders after that."""
    own_flag = f"-I{own_headers}"
    end = flags.index(own_flag) + 1 if own_flag in flags else len(flags)
    toolkit_dirs = tuple(flag.removeprefix("-I") for flag in flags[end:] if flag.startswith("-I"))
    others = [*flags[:end], *(flag for flag in flags[end:] if not flag.startswith("-I"))]
    given = read_settings({"extra_flags": [*others, _NO_VECTOR_WARNINGS]})
    # A plan sets the architecture and LTO itself, so it refuses them among extra flags.
    fields = {field: given.get(field) for field in ("arch", "link_time_optimization") if given.is_on(field)}
    if "arch" in fields:
        # CuPy adds the GPU's architecture after the user's flags. NVRTC then keeps the most specific suffix of any.
        suffixes = {flag.value.suffix for flag in given.extra if flag.field == "arch" and flag.value}
        fields["arch"] = max((fields["arch"]._replace(suffix=suffix) for suffix in suffixes), key=Arch.order)
    # NVRTC's own PCH would keep the result out of the cache, and cudalink makes one where that pays.
    return _Options(given.without(*fields, "pch").with_fields(**fields), toolkit_dirs)


def _inputs(main: Source, headers: Mapping[str, str | bytes], flags: Sequence[str], own_headers: str) -> CompileInputs:
    settings, toolkit_dirs = _read_options(tuple(map(os.fsdecode, flags)), own_headers)
    sources = (main, *read_companions("c++", settings, headers))
    arch = driver.resolve_arch(settings.get("arch"))
    return CompileInputs(sources, settings, arch, may_read_headers(main, settings), toolkit_dirs, (own_headers,))


def _caches(in_memory: bool) -> Caches:
    """CuPy's users expect a disk cache, so they get one unless they have chosen a store, or turned caching off."""
    caches = default_caches()
    if caches.stores or in_memory or is_default_off():
        return caches
    return resolve_caches([default_directory(), *caches.bundles])


def _build(request: CompileRequest, caches: Caches) -> Result:
    """CuPy has to run what it compiles. So for a bundle, the architecture that is being recorded is built as well."""
    if active_spools() and os.environ.get("CUDALINK_ARCH"):
        # The program will ask for the same suffix on the recorded GPU, and cannot run there if that GPU has none.
        recorded = request.inputs.arch._replace(number=driver.resolve_arch(None).number)
        if recorded != request.inputs.arch and (not recorded.suffix or recorded.as_real() in every_arch()):
            build(request.for_arch(recorded, request.target), INSTALLED, caches)
    return build(request, INSTALLED, caches).result
