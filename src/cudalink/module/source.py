"""What a module has read, and every build that is made from it: the list of kernels, the Kernels and the constants.

Making a `ModuleSource` only reads and checks. The Program is made at the first build, because a Program with no
architecture starts the driver to ask the GPU.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cudalink.arch import Arch
from cudalink.backends import diagnostics, nvrtc
from cudalink.backends.base import RunOptions
from cudalink.bundles import active_spools
from cudalink.cache.key import asked_of, digest_of
from cudalink.cache.memory import InMemoryProgramCache
from cudalink.errors import CompileError, CUDAError, InputError, NVRTCError
from cudalink.formats import names
from cudalink.formats.kernel_list import KernelList
from cudalink.formats.text import encode
from cudalink.kernel.compilations import NAME_MAP, Compilations, expressions_for_kernel, needs_device_runtime
from cudalink.kernel.kernel import Kernel
from cudalink.linker import INSTALLED
from cudalink.module.headers import HeaderSnapshot
from cudalink.options.program import ProgramOptions, read_settings
from cudalink.pipeline import build
from cudalink.pipeline.caches import CacheArgument, Caches, resolve_caches, with_a_store_by_default
from cudalink.plans import NOTHING_INSTALLED, Built
from cudalink.plans.compile import CompileRequest, read_companions, read_source
from cudalink.program import Program, recipe_of
from cudalink.toolchain import driver

# A template can be used with these types although its file never names them. Each pattern has the header that it needs.
_HEADERS_OF_TYPES = {
    r"\b__half": "cuda_fp16.h",
    r"\b__nv_bfloat16": "cuda_bf16.h",
    r"\b__nv_fp8": "cuda_fp8.h",
    r"\bcuda\s*::\s*std\s*::\s*complex\b": "cuda/std/complex",
}
# Every supported compiler knows this architecture. It is used where the architecture is of no importance.
_ANY_ARCH = Arch(80)


class ModuleSource:
    """A source with its options and caches, and the Kernels that have been made from it. Threads may share it.

    Args:
        code: The text.
        fields: The fields of its ProgramOptions, including `name`.
        archs: The architectures that the user's flags name, from the oldest to the newest.
        headers: The headers in memory.
        cache: The user's ``cache=``.

    Attributes:
        name: What messages call the source.
        text: The source, as the compiler gets it.
        digest: A digest of the text, the options and the headers, as they are on this machine.
    """

    def __init__(
        self,
        code: str | bytes,
        fields: dict[str, Any],
        archs: Sequence[Arch],
        headers: Mapping[str, str | bytes],
        cache: CacheArgument,
    ) -> None:
        settings = read_settings(ProgramOptions(**fields))
        self.name: str = fields["name"]
        self.text = read_source(code, self.name, "c++").data
        self._fields = fields
        self._archs = archs
        self._headers = {header.name: header.data for header in read_companions("c++", settings, headers)}
        # A folder is resolved now, in case the working directory changes. The default cache may still be set later.
        self._given_caches = None if cache is None else resolve_caches(cache)
        self._is_cache_off = cache is False
        pre_includes = "".join(f'#include "{path}"\n' for path in settings.texts("pre_include"))
        texts = {**self._headers, "pre_include": encode(pre_includes), self.name: self.text}
        self._snapshot = HeaderSnapshot(texts, settings.texts("include_path"))
        self.digest = digest_of(repr(settings.fields), [*texts.values(), *self._snapshot.digests])
        self._lock = threading.RLock()
        self._programs: dict[tuple[str, ...], Program] = {}
        self._kernels: dict[bytes, Kernel] = {}
        self._constants: dict[str, bool | int | float] = {}
        self._kernel_list: KernelList | None = None

    @functools.cached_property
    def caches(self) -> Caches:
        """Return the bundles and stores of every build, and of the winners of tunings."""
        return Caches() if self._is_cache_off else with_a_store_by_default(self._given_caches)

    def kernel_list(self) -> KernelList:
        """Return the source's kernels. The first call preprocesses the source, unless a cache has the list."""
        with self._lock:
            if self._kernel_list is None:
                self._kernel_list = self._list_kernels(self._program_for(""))
            return self._kernel_list

    def kernel_list_to_show(self) -> KernelList:
        """Return `kernel_list`, or on a machine with neither a GPU nor an architecture, the list for a common GPU."""
        if self._programs or self._fields.get("arch") or self._archs or driver.default_arch():
            return self.kernel_list()
        options = ProgramOptions(**self._fields, arch=str(_ANY_ARCH))
        return self._list_kernels(Program(self.text, "c++", options, headers=self._headers))

    def kernel(self, name: str, compiled: InMemoryProgramCache | None = None) -> Kernel:
        """Return the Kernel of a name expression. It is made once, however the name is spaced.

        `compiled` holds the results of a batch, and is searched before the module's caches.
        """
        key = names.without_spacing(encode(name))
        with self._lock:
            if key not in self._kernels:
                caches = self.caches if compiled is None else self._caches_after(compiled)
                with self._building():
                    kernel = Kernel(self._program_for(name), name, cache=caches)
                self._kernels[key] = kernel
            return self._kernels[key]

    def kernels(self, wanted: Sequence[str], on_done: Callable[[], object]) -> dict[str, Kernel | CUDAError]:
        """Compile for several names on every core, and return the Kernel or the error for each name.

        `on_done` is called once for each name. If a header has been edited, that error is raised and not returned.
        """
        from cudalink.batch import Limits, Order, yield_outcomes

        wanted = list(dict.fromkeys(wanted))
        missing = [name for name in wanted if names.without_spacing(encode(name)) not in self._kernels]
        results: dict[str, Kernel | CUDAError] = {}
        # The batch leaves its results here, where each Kernel then finds its own compile.
        compiled = InMemoryProgramCache()
        for _ in range(len(wanted) - len(missing)):
            on_done()
        if not missing:
            return {name: self.kernel(name) for name in wanted}
        with self._lock, self._building():
            programs = {name: self._program_for(name) for name in missing}
            orders = [
                Order(program, recipe_of(program).target_to_run(), expressions_for_kernel(recipe_of(program), name))
                for name, program in programs.items()
            ]
            for outcome in yield_outcomes(orders, self._caches_after(compiled), Limits()):
                # A Kernel has remedies that a batch lacks, so it is left to deal with the errors that they may cure.
                if isinstance(outcome.error, CompileError) and not needs_device_runtime(outcome.error):
                    results[missing[outcome.index]] = outcome.error
                on_done()
            for name in wanted:
                try:
                    results[name] = results.get(name) or self.kernel(name, compiled)
                except CUDAError as error:
                    results[name] = error
        compiled.clear()
        return results

    def constant(self, expression: str) -> bool | int | float:
        """Return the value of a constant expression. Raise an InputError if the expression is not a constant number."""
        with self._lock:
            if expression not in self._constants:
                try:
                    with self._building():
                        built = self._build(self._program_for(expression), nvrtc.constant_expression_for(expression))
                except NVRTCError as error:
                    errors = diagnostics.errors_in(error.log)
                    if not errors or errors[0].file != NAME_MAP:
                        raise
                    problem = f"'{expression}' is not a constant number in '{self.name}': {errors[0].message}."
                    raise InputError(problem, error.log) from None
                self._constants[expression] = _number_in(expression, os.fsdecode(built.result.lowered[0]))
            return self._constants[expression]

    @functools.cached_property
    def portable_digest(self) -> bytes:
        """Return a digest of the text, the options and the user's headers, which is the same on every machine."""
        recipe = recipe_of(self._program_for(""))
        request = recipe.request(recipe.earliest_target())
        job = request.for_arch(_ANY_ARCH, request.target).plan(NOTHING_INSTALLED).job
        asked = asked_of(job, movable=True)
        return digest_of(f"{self._fields.get('arch')} {self.kernel_list().headers_digest}", [asked.digest()])

    def _program_for(self, name: str) -> Program:
        """Return the Program for a name expression. Its text ends with any further declarations that the name needs."""
        endings = [f"#include <{header}>" for pattern, header in _HEADERS_OF_TYPES.items() if re.search(pattern, name)]
        for kernel in self._kernel_list.kernels if self._kernel_list else ():
            structs = filter(None, (parameter.default_struct for parameter in kernel.template_parameters))
            endings += (struct.definition for struct in structs if f"{struct.name}<" in name)
        needed = tuple(dict.fromkeys(endings))
        with self._lock:
            if needed not in self._programs:
                text = self.text + encode("".join(f"\n\n{ending}\n" for ending in needed))
                program = Program(text, "c++", self._options, headers=self._headers)
                if self._programs:
                    Compilations.of(next(iter(self._programs.values()))).share_with(program)
                self._programs[needed] = program
            return self._programs[needed]

    @functools.cached_property
    def _options(self) -> ProgramOptions:
        """Return the options, with the architecture that the flags imply on this machine.

        A setup.py lists every GPU that an extension is meant for, and a module builds only for the GPU that is here. So
        the flags count only where they add something: a suffix as in sm_90a, or an architecture where there is no GPU.
        """
        if self._fields.get("arch") or not self._archs:
            return ProgramOptions(**self._fields)
        gpu = driver.default_arch()
        archs = [arch for arch in self._archs if not gpu or (arch.suffix and arch.runs_on(gpu, machine_code=True))]
        return ProgramOptions(**self._fields, arch=str(archs[-1]) if archs else None)

    def _caches_after(self, first: InMemoryProgramCache) -> Caches:
        return self.caches._replace(stores=[first, *self.caches.stores])

    def _build(self, program: Program, expression: str) -> Built:
        """Build a Program with one of cudalink's own name expressions. The code is never run, so warnings are off."""
        recipe = recipe_of(program)
        request = recipe.request(recipe.target_to_run(), [expression])
        assert isinstance(request, CompileRequest)
        return build(request.without_warnings(), INSTALLED, self.caches, RunOptions(list_headers=True))

    def _list_kernels(self, program: Program) -> KernelList:
        self._refuse_changed(self._snapshot.first_change())
        built = self._build(program, nvrtc.KERNEL_LIST)
        self._refuse_changed(self._snapshot.first_change())
        if not self._snapshot.is_complete and built.result.manifest:
            read = built.result.manifest.files
            own = {path: read[path] for path in read if not nvrtc.is_toolkit_header(path, built.plan.job)}
            self._refuse_changed(self._snapshot.add_headers_read(own))
        return KernelList.unpack(built.result.lowered[0])

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        """Surround a build, and raise unless the headers are as they were at the load, both before and after it."""
        # A bundle needs the list too, even if this process had the list before the recording began.
        if active_spools() or not self._snapshot.is_complete:
            self._list_kernels(self._program_for(""))
        self._refuse_changed(self._snapshot.first_change())
        yield
        self._refuse_changed(self._snapshot.first_change())

    def _refuse_changed(self, header: str | None) -> None:
        if header is not None:
            raise InputError(
                f"'{header}' has changed since '{self.name}' was loaded, so this module cannot compile anything new. "
                "Load it again to use the new header, or undo the change."
            )


def _number_in(expression: str, lowered: str) -> bool | int | float:
    """Return the value that the lowered name of `nvrtc.constant_expression_for` spells."""
    value_type, *numbers = names.template_arguments_of(lowered)
    bits, whole = (int(number.rstrip("ul")) for number in numbers)
    as_float: float = struct.unpack("<d", bits.to_bytes(8, "little"))[0]
    if value_type == "bool":
        return bool(whole)
    if value_type in ("float", "double", "long double") or not as_float.is_integer():
        return as_float
    number = whole - (1 << 64) if as_float < 0 else whole
    if float(number) != as_float:
        raise InputError(f"'{expression}' is about {as_float:g}, and an integer constant can have at most 64 bits.")
    return number
