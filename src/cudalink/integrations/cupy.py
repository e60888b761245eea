"""Make CuPy compile its kernels through cudalink.

CuPy calls NVRTC through its private class ``_NVRTCProgram``, which is replaced here by a class that turns CuPy's flags
into a request. CuPy's own disk cache does not notice an edited header, so it is bypassed, and cudalink's cache is used.
"""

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
# CuPy names each source by a random temporary folder, which would make every cache key new. This fixed name replaces
# that name. Its folder does not exist, so that no header is ever found in it.
_NAME = os.path.abspath("/cupy-kernel/kernel.cu")
# The CUB in CuPy 13 uses vector types that CUDA 13 deprecates, and headers that give warnings get no PCH.
_NO_VECTOR_WARNINGS = "-D__NV_NO_VECTOR_DEPRECATION_DIAG"

_patch = Patch("CuPy", lambda module: module.partition(".")[0] in ("cupy", "cupyx"), ("nvrtc", "nvvm", "link"))


class _CupyOptions(NamedTuple):
    """CuPy's flags for one compile: the settings, and the toolkit's header folders that CuPy has chosen."""

    settings: Settings
    toolkit_dirs: tuple[str, ...]


def install() -> bool:
    """Make CuPy's NVRTC compiles go through cudalink. Call this before CuPy's first operation.

    Returns:
        True. If CuPy is missing, or is of a version that cudalink does not know, this warns, changes nothing and
        returns False.

    Example:
        >>> import cudalink.integrations.cupy
        >>> cudalink.integrations.cupy.install()  # doctest: +SKIP
        True
    """
    return _patch.install(_swaps)


def uninstall() -> None:
    """Give CuPy its own classes and functions back. What has already been compiled stays as it is."""
    _patch.uninstall()


def counters() -> dict[str, int]:
    """Return how many "nvrtc" steps cudalink has done for CuPy, cache hits included. "nvvm" and "link" stay 0."""
    return _patch.counters()


def _swaps() -> list[Swap]:
    """Return what to replace in CuPy. Raise `Obstacle` if this version of it cannot be patched."""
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
    """Return the swaps that bypass CuPy's disk cache for NVRTC. That cache stays in use for compiles with nvcc."""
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
        """Skip CuPy's compile of an empty source, which only puts NVRTC's version into the keys of CuPy's cache."""
        return "" if backend == "nvrtc" and not source else their_preprocess(source, options, arch, backend)

    return [Swap(their_compile, compile_with_cache), Swap(their_preprocess, preprocess)]


def _program_class(compiler: Any, own_headers: str) -> type:
    """Return the replacement for ``_NVRTCProgram``. `own_headers` is the folder of the headers that CuPy ships."""

    class NVRTCProgram:
        """The part of CuPy's ``_NVRTCProgram`` that CuPy itself uses."""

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
def _read_options(flags: tuple[str, ...], own_headers: str) -> _CupyOptions:
    """Read CuPy's flags.

    CuPy puts the folder of its own headers after the user's flags, and the toolkit's folders after that folder.
    """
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
    return _CupyOptions(given.without(*fields, "pch").with_fields(**fields), toolkit_dirs)


def _inputs(main: Source, headers: Mapping[str, str | bytes], flags: Sequence[str], own_headers: str) -> CompileInputs:
    """Return the inputs of a compile. CuPy's own headers are checked only once in each process."""
    settings, toolkit_dirs = _read_options(tuple(map(os.fsdecode, flags)), own_headers)
    sources = (main, *read_companions("c++", settings, headers))
    arch = driver.resolve_arch(settings.get("arch"))
    return CompileInputs(sources, settings, arch, may_read_headers(main, settings), toolkit_dirs, (own_headers,))


def _caches(in_memory: bool) -> Caches:
    """Return the default caches. CuPy's users expect a disk cache, so it is added unless they chose otherwise."""
    caches = default_caches()
    if caches.stores or in_memory or is_default_off():
        return caches
    return resolve_caches([default_directory(), *caches.bundles])


def _build(request: CompileRequest, caches: Caches) -> Result:
    """Build the request for this machine's GPU, which CuPy is about to use.

    If a bundle is being recorded for another architecture, the request is built for that architecture as well.
    """
    if active_spools() and os.environ.get("CUDALINK_ARCH"):
        # The program will ask for the same suffix on the recorded GPU, and cannot run there if that GPU has none.
        recorded = request.inputs.arch._replace(number=driver.resolve_arch(None).number)
        if recorded != request.inputs.arch and (not recorded.suffix or recorded.as_real() in every_arch()):
            build(request.for_arch(recorded, request.target), INSTALLED, caches)
    return build(request, INSTALLED, caches).result
