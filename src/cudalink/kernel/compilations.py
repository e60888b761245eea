"""Choosing the code that each Kernel of a Program or an ObjectCode runs in.

Each Kernel of a Program takes a compile, whose result has that kernel and every kernel that is not a template. The
kernel's own compile gives its signature. The kernel runs in the earliest compile that contains it, so that Kernels
share variables. So all the plain kernels of a Program run in one module, unless a plain kernel has to join an instance
of a template with which it shares a variable.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator

from cudalink import object_code
from cudalink.arch import Arch
from cudalink.build.caches import Caches
from cudalink.errors import InputError
from cudalink.formats.variables import stable_name
from cudalink.includes.manifest import NO_LIST, Manifest
from cudalink.kernel.compiler import KernelCompiler
from cudalink.kernel.description import find_symbol
from cudalink.kernel.groups import GroupMember, KernelGroup
from cudalink.kernel.loading import Loader
from cudalink.object_code import ObjectCode
from cudalink.program import Program

_creation_lock = threading.Lock()


class Compilation:
    """The result of one compile, which was made for the kernel `name`. `manifest` has the headers that it read.

    `for_other_gpus` has the result of the same compile for each other kind of GPU on which a launch has needed it.
    """

    def __init__(self, code: ObjectCode, name: str, manifest: Manifest = NO_LIST) -> None:
        self.code = code
        self.name = name
        self.manifest = manifest
        self.loader = Loader(*object_code.read_sources([code]))
        self.for_other_gpus: dict[Arch, Compilation] = {}
        self.group = KernelGroup()


class Compilations:
    """The compilations that the Kernels of one Program or ObjectCode run in, from the earliest to the latest."""

    def __init__(self) -> None:
        self._by_bytes: dict[bytes, Compilation] = {}
        self._lock = threading.Lock()

    @staticmethod
    def of(owner: Program | ObjectCode) -> Compilations:
        """Return the compilations of a Program or an ObjectCode."""
        with _creation_lock:
            if owner._compilations is None:
                owner._compilations = Compilations()
            return owner._compilations

    def add_object_code(self, code: ObjectCode, name: str) -> Compilation:
        """Return the compilation for the present bytes of an ObjectCode, whose file may have been replaced."""
        return self._by_bytes.get(code.code) or self._by_bytes.setdefault(code.code, Compilation(code, name))

    def add_kernel(self, compiler: KernelCompiler, name: str, caches: Caches) -> tuple[Compilation, ObjectCode]:
        """Compile for a new Kernel, and return the compilation that the Kernel is to run in.

        Also return that compilation's code, with the kernel's symbol and signature in its `symbol_mapping`.
        Raise if the Kernel would have its own copy of a variable that an earlier Kernel also uses.
        """
        code = compiler.compile(name)
        own = self._by_bytes.get(code.code) or Compilation(code, name, compiler.manifest)
        kernel = stable_name(find_symbol(code, name, own.loader.module_to_inspect(caches).entry_points, "kernel"))
        with self._lock:
            choices = list(self._containing(kernel, own, caches))
            if not choices:
                choices = [own]
                # After a header has been edited there are no such compilations, and the Kernel starts a new group.
                if related := self._with_same_headers(own.manifest):
                    own.group = related[-1].group
            for chosen in choices:
                module = chosen.loader.module_to_inspect(caches)
                symbol = module.kernels_by_stable_name[kernel]
                try:
                    chosen.group.add(GroupMember(name, module, symbol, functools.partial(compiler.compile_ptx, name)))
                    break
                except InputError:
                    # The kernel shares a variable with a kernel in another compilation, which may contain both.
                    if chosen is choices[-1]:
                        raise
            self._by_bytes[chosen.code.code] = chosen
        if chosen.code.code == code.code:
            return chosen, code
        return chosen, object_code.with_names(chosen.code, {**code.symbol_mapping, name: os.fsencode(symbol)})

    def _with_same_headers(self, manifest: Manifest) -> list[Compilation]:
        """Return the compilations that are not known to have read another version of a header in the manifest."""
        return [
            earlier
            for earlier in self._by_bytes.values()
            if earlier.manifest == manifest or not earlier.manifest.contradicts(manifest)
        ]

    def _containing(self, kernel: str, own: Compilation, caches: Caches) -> Iterator[Compilation]:
        """Yield the earlier compilations that have the kernel with this stable name, and that read the same headers.

        A compilation with the same bytes as the kernel's `own` comes first.
        """
        if same := self._by_bytes.get(own.code.code):
            yield same
        for earlier in self._with_same_headers(own.manifest):
            # Without both lists of headers, an edit between the two compiles cannot be ruled out.
            if earlier is same or NO_LIST in (own.manifest, earlier.manifest):
                continue
            if kernel in earlier.loader.module_to_inspect(caches).kernels_by_stable_name:
                yield earlier
