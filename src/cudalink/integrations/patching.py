"""Putting our objects in the place of another package's, and taking them out again."""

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

# Putting our objects in the place of another package's, and taking them out again.


class Swap(NamedTuple):
    """`ours` replaces `theirs` wherever a module has it, under any name. With `owner`, only in that class."""

    theirs: object
    ours: object
    owner: type | None = None


class Obstacle(Exception):
    """The package cannot be patched. The text says why."""


class Patch:
    """One integration. `covers` tells by a module's name whether it is patched, and `steps` are what is counted."""

    def __init__(self, package: str, covers: Callable[[str], bool], steps: tuple[str, ...]) -> None:
        self._package = package
        self._covers = covers
        self._lock = threading.Lock()
        self._swaps: list[Swap] = []
        self._counts = collections.Counter(dict.fromkeys(steps, 0))
        self._served: dict[bytes, ServedCode] = {}

    def install(self, plan: Callable[[], list[Swap]]) -> bool:
        with self._lock:
            if self._swaps:
                return True
            try:
                self._swaps = plan()
            except (Obstacle, ImportError) as problem:
                cause = f"it cannot be imported ({problem})" if isinstance(problem, ImportError) else problem
                warn(f"{self._package} was not patched, and compiles on its own: {cause}.")
                return False
            self._rebind(self._swaps)
            return True

    def uninstall(self) -> None:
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
        for name, module in list(sys.modules.items()):
            if issubclass(type(module), types.ModuleType) and self._covers(name):
                # The usual way to its names would make a lazy module load.
                yield object.__getattribute__(module, "__dict__")


# A Program and a Linker that are cudalink's inside, and give cuda.core's objects, enumerations and exceptions.

_THEIR_ERRORS = "cuda.core._utils.cuda_utils"
_STEP_OF_LANGUAGE = {"c++": "nvrtc", "nvvm": "nvvm", "ptx": "link"}


class StandIns(NamedTuple):
    program: type
    linker: type


class _AlsoTheirs(abc.ABCMeta):
    """An object that cuda.core made before the patch is still an instance of the name that it was made by."""

    def __instancecheck__(cls, instance: object) -> bool:
        return super().__instancecheck__(instance) or isinstance(instance, vars(cls).get("_original", ()))


def _their_member(enumeration: str, value: object) -> Any:
    """Releases of cuda.core from before its enumerations have plain strings."""
    if value is None:
        return None
    return getattr(import_module("cuda.core.typing"), enumeration, str)(str(value))


@contextlib.contextmanager
def _catchable(*, is_link: bool) -> Iterator[None]:
    try:
        yield
    except CUDAError as error:
        blend = catchable_as(error, f"{_THEIR_ERRORS}:{'NVRTCError' if isinstance(error, NVRTCError) else 'CUDAError'}")
        # What our checks refuse, cuda.core leaves to nvJitLink.
        if is_link and isinstance(error, InputError | LinkError):
            blend = catchable_as(blend, "cuda.bindings.nvjitlink:nvJitLinkError")
        raise blend from None


def _class_of_cuda_core(name: str) -> object:
    """cuda.core's own class, even if an integration has replaced it."""
    current = getattr(import_module("cuda.core"), name)
    return getattr(current, "_original", current)


def make(patch: Patch) -> StandIns:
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
