"""Replace objects in another package's modules while the process runs, and put the originals back.

`Patch` does the replacing for one integration. `make_stand_ins` gives the replacements for cuda.core's Program and
Linker: subclasses of cudalink's classes that return cuda.core's objects, and raise errors that its exception classes
catch.
"""

import abc
import collections
import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

from cudalink import object_code
from cudalink.errors import CUDAError, InputError, LinkError, NVRTCError, catchable_as, warn
from cudalink.linker import Linker as OurLinker
from cudalink.object_code import ObjectCode
from cudalink.plans import ServedCode
from cudalink.program import Program as OurProgram
from cudalink.program import recipe_of

_THEIR_ERRORS = "cuda.core._utils.cuda_utils"
_STEP_OF_LANGUAGE = {"c++": "nvrtc", "nvvm": "nvvm", "ptx": "link"}


class Swap(NamedTuple):
    """One replacement.

    Attributes:
        theirs: The other package's object. It is replaced in every patched module that has it, under any name.
        ours: The object that takes its place.
        owner: If this is a class, `theirs` is a member of that class, and is replaced only there.
    """

    theirs: object
    ours: object
    owner: type | None = None


class Obstacle(Exception):
    """The package cannot be patched. The text says why."""


class Patch:
    """The state of one integration: what it has replaced, and how many steps have come through it.

    Args:
        package: The other package's name, for warnings.
        covers: Says from a module's name whether that module is patched.
        steps: The names of the steps that are counted.
    """

    def __init__(self, package: str, covers: Callable[[str], bool], steps: tuple[str, ...]) -> None:
        self._package = package
        self._covers = covers
        self._lock = threading.Lock()
        self._swaps: list[Swap] = []
        self._counts = collections.Counter(dict.fromkeys(steps, 0))
        self._served: dict[bytes, ServedCode] = {}

    def install(self, find_swaps: Callable[[], list[Swap]]) -> bool:
        """Apply the swaps that `find_swaps` returns, once. If it raises `Obstacle`, warn and return False."""
        with self._lock:
            if self._swaps:
                return True
            try:
                self._swaps = find_swaps()
            except (Obstacle, ImportError) as problem:
                cause = f"it cannot be imported ({problem})" if isinstance(problem, ImportError) else problem
                warn(f"{self._package} was not patched, and compiles on its own: {cause}.")
                return False
            self._rebind(self._swaps)
            return True

    def uninstall(self) -> None:
        """Put the originals back, also in the modules that have imported a replacement meanwhile."""
        with self._lock:
            self._rebind([Swap(swap.ours, swap.theirs, swap.owner) for swap in self._swaps])
            self._swaps = []
            self._served = {}

    def count(self, step: str) -> None:
        with self._lock:
            self._counts[step] += 1

    def counters(self) -> dict[str, int]:
        return dict(self._counts)

    def remember_origin(self, code: bytes, served: ServedCode | None) -> None:
        """Note that code which is handed to the package came from a bundle, if it did.

        An ObjectCode carries that fact to its link. The package keeps only the bytes, or even a text decoded from them,
        so `with_origin` has to recognise the code when the package brings it back.
        """
        if served is not None:
            self._served[code.rstrip(b"\0")] = served

    def with_origin(self, their_code: Any) -> ObjectCode:
        """Return the package's input of a link as an ObjectCode, which knows again whether it came from a bundle."""
        code = object_code.coerce(their_code)
        if self._served and (served := self._served.get(object_code.content(code).rstrip(b"\0"))):
            return object_code.changed(code, served=served)
        return code

    def hand_over(self, code: ObjectCode) -> Any:
        """Return a result as an ObjectCode of cuda.core, which is what the package expects."""
        self.remember_origin(code.code, object_code.served_code_of(code))
        return code.to_cuda_core()

    def _rebind(self, swaps: list[Swap]) -> None:
        for swap in swaps:
            if swap.owner is not None:
                (name,) = [name for name, value in vars(swap.owner).items() if value is swap.theirs]
                setattr(swap.owner, name, swap.ours)
        replacements = {id(swap.theirs): swap.ours for swap in swaps if swap.owner is None}
        for names in self._namespaces():
            for name, value in list(names.items()):
                if id(value) in replacements:
                    names[name] = replacements[id(value)]

    def _namespaces(self) -> Iterator[dict[str, object]]:
        """Yield the global names of each patched module."""
        for name, module in list(sys.modules.items()):
            if issubclass(type(module), types.ModuleType) and self._covers(name):
                # Reading ``module.__dict__`` in the usual way would make a lazy module load.
                yield object.__getattribute__(module, "__dict__")


class StandIns(NamedTuple):
    """The replacements for cuda.core's Program and Linker."""

    program: type
    linker: type


class _AlsoTheirs(abc.ABCMeta):
    """A metaclass with which ``isinstance`` also accepts the objects that cuda.core made before the patch."""

    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or isinstance(instance, vars(cls).get("_original", ()))


def _their_member(enumeration: str, value: object) -> Any:
    """Return the member of cuda.core's enumeration, or a plain string for a cuda.core that has no enumerations."""
    if value is None:
        return None
    return getattr(import_module("cuda.core.typing"), enumeration, str)(str(value))


@contextlib.contextmanager
def _catchable(*, is_link: bool) -> Iterator[None]:
    """Make cudalink's errors also instances of the classes that cuda.core would have raised."""
    try:
        yield
    except CUDAError as error:
        blend = catchable_as(error, f"{_THEIR_ERRORS}:{'NVRTCError' if isinstance(error, NVRTCError) else 'CUDAError'}")
        # cuda.core has no checks of its own, so its callers expect such a fault as an error of nvJitLink.
        if is_link and isinstance(error, InputError | LinkError):
            blend = catchable_as(blend, "cuda.bindings.nvjitlink:nvJitLinkError")
        raise blend from None


def _class_of_cuda_core(name: str) -> object:
    """Return cuda.core's own class, even if an integration has replaced it."""
    current = getattr(import_module("cuda.core"), name)
    return getattr(current, "_original", current)


def make_stand_ins(patch: Patch) -> StandIns:
    """Return the classes that replace cuda.core's Program and Linker. They count their steps in `patch`."""

    class Program(OurProgram, metaclass=_AlsoTheirs):
        __doc__ = OurProgram.__doc__
        _original = _class_of_cuda_core("Program")

        def __init__(self, code: Any, code_type: Any, options: Any = None, **keywords: Any) -> None:
            # An empty source is how numba's users attach module callbacks, and deserves no warning.
            if str(code_type).lower() == "c++" and isinstance(code, str) and not code.strip():
                code = "//"
            with _catchable(is_link=str(code_type).lower() == "ptx"):
                super().__init__(code, code_type, options, **keywords)

        def compile(self, *arguments: Any, **keywords: Any) -> Any:
            language = recipe_of(self).language
            patch.count(_STEP_OF_LANGUAGE[language])
            with _catchable(is_link=language == "ptx"):
                return patch.hand_over(super().compile(*arguments, **keywords))

        @property
        def backend(self) -> Any:
            return _their_member("CompilerBackendType", super().backend)

        @property
        def pch_status(self) -> Any:
            return _their_member("PCHStatusType", super().pch_status)

    class Linker(OurLinker, metaclass=_AlsoTheirs):
        __doc__ = OurLinker.__doc__
        _original = _class_of_cuda_core("Linker")
        # Front ends link a lone device function to inspect it, and never launch the result.
        _expects_a_kernel = False

        def __init__(self, *object_codes: Any, **keywords: Any) -> None:
            with _catchable(is_link=True):
                super().__init__(*map(patch.with_origin, object_codes), **keywords)

        def link(self, *arguments: Any, **keywords: Any) -> Any:
            patch.count("link")
            with _catchable(is_link=True):
                return patch.hand_over(super().link(*arguments, **keywords))

        @classmethod
        def which_backend(cls) -> Any:
            return _their_member("CompilerBackendType", super().which_backend())

        @property
        def backend(self) -> Any:
            return _their_member("CompilerBackendType", super().backend)

    Program._linker_class = Linker
    return StandIns(Program, Linker)
