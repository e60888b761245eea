"""Compiling a Program for its Kernels, and sharing the results among those Kernels.

Each Kernel of a Program takes a compile, whose result has that kernel and every kernel that is not a template. A Kernel
runs in the result of the earliest compile that has it, so all the plain kernels of a Program share one module.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import threading
from collections import defaultdict

from cudalink import object_code
from cudalink.arch import Arch
from cudalink.backends.base import RunOptions
from cudalink.build import Built, build
from cudalink.build.caches import Caches
from cudalink.errors import CUDAError, ForbiddenMiss, NVRTCError, ToolchainError
from cudalink.formats.variables import stable_name
from cudalink.includes.manifest import NO_LIST, Manifest
from cudalink.kernel import description
from cudalink.kernel.loading import Loader, Module
from cudalink.kernel.variables import SharedVariables, VariableUser, check_separate_copies
from cudalink.object_code import ObjectCode
from cudalink.plans.compile import request_for
from cudalink.program import Program

_NEEDS_DEVICE_RUNTIME = r"device-side kernel launch|requires separate compilation|Unresolved extern function '_*cuda"
_creation_lock = threading.Lock()


class ProgramCopy(Program):
    """A Kernel's own copy of its Program, which stays open. `manifest` has the headers that its last compile read.

    With a `gpu`, the copy compiles for that kind of GPU in place of the Program's architecture.
    """

    _run_options = RunOptions(list_headers=True)

    def __init__(self, program: Program, caches: Caches, gpu: Arch | None = None) -> None:
        vars(self).update(vars(program), _compilations=None, _handle=None, _linker=copy.copy(program._linker))
        self._caches = caches
        self.manifest = Manifest({}, {})
        self.is_for_any_gpu = "arch" not in self._settings.fields
        if gpu and self._inputs:
            self._inputs = self._inputs._replace(arch=gpu)
        if gpu and self._linker and self._linker._inputs:
            self._linker._inputs = self._linker._inputs._replace(arch=gpu)

    def compile_kernel(self, name: str) -> ObjectCode:
        """Compile for a kernel's name. If the source calls the device runtime, the result is relocatable."""
        if self._inputs is None or "relocatable_device_code" in self._settings.values:
            return description.compile_for(self, name, self._caches)
        try:
            return description.compile_for(self, name, self._caches)
        except NVRTCError as error:
            if not re.search(_NEEDS_DEVICE_RUNTIME, error.log):
                raise
        except (ForbiddenMiss, ToolchainError):
            # A failed compile is not stored, so a bundle or a cache may have only the relocatable build.
            with contextlib.suppress(CUDAError):
                return self._compile_relocatable(name)
            raise
        return self._compile_relocatable(name)

    def user_of(self, name: str, module: Module, symbol: str) -> VariableUser:
        """Return the kernel as a user of variables, whose PTX this Program can supply."""
        return VariableUser(name, module, symbol, functools.partial(self._ptx, name))

    def _note(self, built: Built) -> None:
        super()._note(built)
        if built.result.manifest is not None:
            self.manifest = built.result.manifest

    def _compile_relocatable(self, name: str) -> ObjectCode:
        self._settings = self._settings.with_fields(relocatable_device_code=True)
        self._inputs = self._inputs and self._inputs._replace(settings=self._settings)
        return self.compile_kernel(name)

    def _ptx(self, name: str) -> bytes | None:
        """Return PTX that has the kernel, or None if neither a cache nor the compiler can give that."""
        if self._inputs is None:
            return None
        inputs = self._inputs._replace(settings=self._settings.without("link_time_optimization"))
        # A symbol, or a name that lacks its namespaces, is no name expression.
        for expressions in ((name,), ()):
            with contextlib.suppress(CUDAError):
                # The PTX is never loaded, so the driver's version does not matter.
                request = request_for(inputs, "ptx", expressions, driver=None)
                return build(request.without_warnings(), self._caches).result.code
        return None


class Group:
    """The Kernels that were compiled from the same text, so that their variables are meant to be the same."""

    def __init__(self) -> None:
        self.variables = SharedVariables()
        self._users: dict[Arch | None, dict[tuple[Module, str], VariableUser]] = defaultdict(dict)
        self._lock = threading.Lock()

    def add_user(self, user: VariableUser, gpu: Arch | None = None) -> None:
        """Add a kernel of the first builds, or of those for another `gpu`. Raise if its variables would be split."""
        with self._lock:
            users = self._users[gpu]
            if (user.module, user.symbol) not in users:
                check_separate_copies(user, users.values())
                users[user.module, user.symbol] = user


class Compilation:
    """The code of one compile, which was made for the kernel `name`, and the same compile for other kinds of GPU."""

    def __init__(self, code: ObjectCode, name: str) -> None:
        self.code = code
        self.name = name
        self.loader = Loader(*object_code.read_sources([code]))
        self.for_other_gpus: dict[Arch, Compilation] = {}
        self.manifest = NO_LIST
        self.group = Group()


class Compilations:
    """The code that the Kernels of one Program or ObjectCode run in."""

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

    def for_object_code(self, code: ObjectCode, name: str) -> Compilation:
        """Return the compilation for the present bytes of an ObjectCode, whose file may have been replaced."""
        return self._by_bytes.get(code.code) or self._by_bytes.setdefault(code.code, Compilation(code, name))

    def for_program(self, program: ProgramCopy, code: ObjectCode, name: str) -> tuple[Compilation, Compilation]:
        """Return the compilation of a new Kernel's `code`, and the compilation that the Kernel is to run in.

        Raise if the Kernel would have its own copy of a variable that an earlier Kernel also uses.
        """
        caches = program._caches
        own = self._by_bytes.get(code.code) or Compilation(code, name)
        kernels = own.loader.module_to_inspect(caches).entry_points
        kernel = stable_name(description.find_symbol(code, name, kernels, "kernel"))
        with self._lock:
            chosen = self._by_bytes.get(code.code) or self._choose(own, kernel, program.manifest, caches)
            module = chosen.loader.module_to_inspect(caches)
            chosen.group.add_user(program.user_of(name, module, module.kernels_by_stable_name[kernel]))
            self._by_bytes[chosen.code.code] = chosen
        return own, chosen

    def _choose(self, own: Compilation, kernel: str, manifest: Manifest, caches: Caches) -> Compilation:
        """Return the earliest compilation that has the kernel, or else `own`. An edited header starts a new group."""
        own.manifest = manifest
        for earlier in self._by_bytes.values():
            if earlier.manifest != manifest and earlier.manifest.contradicts(manifest):
                continue
            own.group = earlier.group
            is_same_text = NO_LIST not in (manifest, earlier.manifest)
            if is_same_text and kernel in earlier.loader.module_to_inspect(caches).kernels_by_stable_name:
                return earlier
        return own
