"""ObjectCode: compiled device code, in memory or in a file."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from cudalink import files, formats
from cudalink.arch import parse_arch
from cudalink.errors import InputError, InputTypeError, NotConstructible
from cudalink.formats.source import (
    DynamicSharedUsers,
    LaunchFacts,
    Origin,
    Source,
    Unfilled,
    joined_facts,
    restore_suffixes,
)
from cudalink.options.table import is_cuda_core, string

if TYPE_CHECKING:
    from cudalink.formats.info import CodeInfo
    from cudalink.kernel.compilations import Compilations
    from cudalink.kernel.hand_over import HandedOver

CodeArgument = bytes | bytearray | memoryview | str | os.PathLike[str]
Names = Mapping[Any, str | bytes]
SymbolMapping = dict[Any, Any]
"""Name expressions and their mangled names. Either may be str or bytes."""

_PICKLE_VERSION = 4
_NO_FACTS = LaunchFacts()
_load_lock = threading.Lock()
# These stand for cuda.core's ObjectCodes, by their `id`. Hashing such an object would load it onto a GPU.
_wrappers: dict[int, ObjectCode] = {}
_wrappers_lock = threading.Lock()


class ObjectCode:
    """Device code, from `Program.compile`, `Linker.link` or one of the ``from_*`` methods.

    Those take the code as bytes, or the path of a file, which is read each time the code is linked.
    `symbol_mapping` maps the names that `get_kernel` is asked for to the names in the code.
    """

    __slots__ = (
        "__weakref__", "_code", "_compilations", "_facts", "_kernels", "_kind", "_loaded", "_name", "_names",
        "_origins",
    )  # fmt: skip
    _code: bytes | str
    _kind: str
    _name: str
    _names: SymbolMapping
    _kernels: tuple[str, ...] | None
    _origins: tuple[Origin, ...]
    _facts: LaunchFacts
    _loaded: HandedOver | None
    _compilations: Compilations | None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotConstructible("Make an ObjectCode with Program.compile, Linker.link or an ObjectCode.from_* method.")

    @staticmethod
    def from_cubin(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap machine code for one architecture."""
        return wrap(module, "cubin", name, symbol_mapping)

    @staticmethod
    def from_ptx(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap PTX. A str is a path, not the text."""
        return wrap(module, "ptx", name, symbol_mapping)

    @staticmethod
    def from_ltoir(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap LTO-IR, which must be linked before it can run."""
        return wrap(module, "ltoir", name, symbol_mapping)

    @staticmethod
    def from_fatbin(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap a fatbin."""
        return wrap(module, "fatbin", name, symbol_mapping)

    @staticmethod
    def from_object(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap a host object, as made by ``nvcc -dc``."""
        return wrap(module, "object", name, symbol_mapping)

    @staticmethod
    def from_library(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap a static library of host objects."""
        return wrap(module, "library", name, symbol_mapping)

    @staticmethod
    def from_file(path: str | os.PathLike[str], *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Read a file now, and tell its kind from its content. The name defaults to the path."""
        path = string("path", path)
        start = files.read_file(path, files.BINARY_LIMIT, head=64)
        if not start:
            raise InputError(f"'{path}' is empty. Build or copy it again.")
        data = files.read_file(path, _limit(formats.sniff_binary(start) or "ptx"))
        kind = formats.sniff(data)
        if formats.is_bitcode(data):
            raise InputError(f"'{path}' {formats.BITCODE_ADVICE}.")
        if kind is None:
            raise InputError(
                f"'{path}' is not PTX, a cubin, LTO-IR, a fatbin, a host object or an archive. "
                "Compile source code first."
            )
        with formats.blaming(f"'{path}'"):
            formats.read(data, kind)
        return wrap(data, kind, name or path, symbol_mapping)

    @property
    def code(self) -> bytes | Any:
        """The bytes. Only if a ``from_*`` method was given a path in their place is this that path, as a str."""
        return self._code

    @property
    def name(self) -> str:
        """What errors and logs call this code."""
        return self._name

    @property
    def code_type(self) -> str:
        """One of the values of `cudalink.typing.ObjectCodeFormatType`."""
        return self._kind

    @property
    def symbol_mapping(self) -> SymbolMapping:
        """A copy of the map from name expressions to lowered names."""
        return dict(self._names)

    @property
    def info(self) -> CodeInfo:
        """What can be read from the code with no GPU."""
        from cudalink.formats.info import summarise

        info = summarise(content(self), self._kind, self._origins, self._names)
        if self._kernels is None:
            return info
        return replace(info, kernels=self._kernels)

    def to_cuda_core(self) -> Any:
        """The same code as a new ``cuda.core.ObjectCode``."""
        from cudalink.kernel import hand_over

        return hand_over.convert(self._code, self._kind, self._name, self.symbol_mapping)

    def get_kernel(self, name: str | bytes) -> Any:
        """Load the code, and return the ``cuda.core.Kernel`` with this name or name expression.

        A C++ kernel is also found by its plain name, if no other kernel has that.
        """
        other_spelling = name.encode() if isinstance(name, str) else name.decode()
        lowered = self._names.get(name) or self._names.get(other_spelling) or name
        return self._load().get_kernel(lowered)

    def get_module(self) -> Any:
        """Load the code, and return its ``CUmodule`` in the current context."""
        return self._load().get_module()

    @property
    def handle(self) -> Any:
        """Load the code, and return its ``CUlibrary``."""
        return self._load().handle

    def _load(self) -> HandedOver:
        from cudalink.kernel import hand_over

        with _load_lock:
            if self._loaded is None:
                label = f"'{_name_or_path(self) or self._kind}'"
                self._loaded = hand_over.HandedOver(
                    Source(self._name, self._kind, content(self), label), self.symbol_mapping
                )
            return self._loaded

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ObjectCode):
            return NotImplemented
        return (
            self._kind == other._kind
            and self._name == other._name
            and self._names == other._names
            and self._code == other._code
        )

    def __hash__(self) -> int:
        return hash((self._kind, self._name, self._code))

    def __repr__(self) -> str:
        where = f"path={self._code!r}" if isinstance(self._code, str) else f"{len(self._code)} bytes"
        return f"<ObjectCode {self._kind} name={self._name!r} {where}>"

    def __reduce__(self) -> tuple[object, ...]:
        origins = [(origin.kind, str(origin.arch), origin.options) for origin in self._origins]
        state = (self._code, self._kind, self._name, self._names, self._kernels, origins)
        unfilled, dynamic_shared = (list(map(tuple, facts)) for facts in self._facts)
        # The oldest format that holds everything is used, so that earlier releases can read it too.
        if dynamic_shared:
            return _unpickle, (_PICKLE_VERSION, *state, unfilled, dynamic_shared)
        if unfilled:
            return _unpickle, (3, *state, unfilled)
        return _unpickle, (2, *state)


def _unpickle(version: int, *state: Any) -> ObjectCode:
    # Stored pickles name this function: it has to keep its name and its module.
    if version > _PICKLE_VERSION:
        raise InputError(f"This ObjectCode was pickled in format {version} by a newer cudalink. Upgrade cudalink.")
    if version == 1:
        return make(*state)
    code, kind, name, names, kernels, stored_origins = state[:6]
    origins = tuple(Origin(built, parse_arch(arch), options) for built, arch, options in stored_origins)
    unfilled = tuple(map(Unfilled._make, state[6])) if version >= 3 else ()
    dynamic_shared = tuple(map(DynamicSharedUsers._make, state[7])) if version >= 4 else ()
    return make(code, kind, name, names, kernels, origins, LaunchFacts(unfilled, dynamic_shared))


def wrap(module: CodeArgument, kind: str, name: str = "", names: Names | None = None) -> ObjectCode:
    """Check a user's arguments, and `make` an ObjectCode of them."""
    if isinstance(module, bytes | bytearray | memoryview):
        size = module.nbytes if isinstance(module, memoryview) else len(module)
        files.check_size(size, _limit(kind), f"'{name or kind}'")
        code: bytes | str = bytes(module)
    elif isinstance(module, str | os.PathLike):
        code = os.fsdecode(module)
    else:
        raise InputTypeError(f"The code must be bytes or a path, not {type(module).__name__}.")
    return make(code, kind, string("name", name or ""), dict(names or {}))


def make(
    code: bytes | str,
    kind: str,
    name: str,
    names: SymbolMapping,
    kernels: tuple[str, ...] | None = None,
    origins: tuple[Origin, ...] = (),
    facts: LaunchFacts = _NO_FACTS,
) -> ObjectCode:
    """`kernels` is what the compiler knew of code whose symbols cannot be read back."""
    made = ObjectCode.__new__(ObjectCode)
    made._code = code
    made._kind = kind
    made._name = name
    made._names = names
    made._kernels = kernels
    made._origins = origins
    made._facts = facts
    made._loaded = None
    made._compilations = None
    return made


def coerce(code: Any) -> ObjectCode:
    """Accept our ObjectCode or cuda.core's."""
    if isinstance(code, ObjectCode):
        return code
    if is_cuda_core(code, "ObjectCode"):
        return wrap(code.code, str(code.code_type), code.name, code.symbol_mapping)
    hint = " Unpack a list with *." if isinstance(code, list | tuple) else ""
    raise InputTypeError(f"Expected an ObjectCode, not {type(code).__name__}.{hint}")


def lasting_wrapper_of(code: Any) -> ObjectCode:
    """Return the same ObjectCode each time for an ObjectCode of cuda.core, so that its Kernels share variables."""
    wrapper = coerce(code)
    with _wrappers_lock:
        if _wrappers.get(id(code)) != wrapper:
            _wrappers[id(code)] = wrapper
            weakref.finalize(code, _wrappers.pop, id(code), None)
        return _wrappers[id(code)]


def merged_names(codes: Iterable[ObjectCode]) -> SymbolMapping:
    return {key: value for code in codes for key, value in code._names.items()}


def content(code: ObjectCode) -> bytes:
    if isinstance(code._code, str):
        return files.read_file(code._code, _limit(code._kind))
    return code._code


def in_memory(code: ObjectCode) -> ObjectCode:
    """The same code, no longer tied to a file."""
    name = _name_or_path(code)
    return make(content(code), code._kind, name, code._names, code._kernels, code._origins, code._facts)


def with_names(code: ObjectCode, names: SymbolMapping) -> ObjectCode:
    """Return the same code with another `symbol_mapping`."""
    return make(code._code, code._kind, code._name, names, code._kernels, code._origins, code._facts)


def read_sources(codes: Sequence[ObjectCode]) -> tuple[Source, ...]:
    """Read and check the inputs of a link, keeping the first of those that are the same byte for byte."""
    uses = Counter(map(_name_or_path, codes))
    sources: dict[bytes, Source] = {}
    for position, code in enumerate(codes, 1):
        name = _name_or_path(code)
        if not name:
            label = f"input {position} (unnamed)"
        elif uses[name] > 1:
            label = f"'{name}' (input {position})"
        else:
            label = f"'{name}'"
        with formats.blaming(label):
            data, units = formats.read(content(code), code.code_type)
        restore_suffixes(units, code._origins)
        if first := sources.get(data):
            sources[data] = first._replace(
                origins=first.origins + code._origins, facts=joined_facts([first.facts, code._facts])
            )
        else:
            sources[data] = Source(name, code.code_type, data, label, units, code._kernels, code._origins, code._facts)
    return tuple(sources.values())


def _name_or_path(code: ObjectCode) -> str:
    if not code._name and isinstance(code._code, str):
        return code._code
    return code._name


def _limit(kind: str) -> int:
    return files.SOURCE_LIMIT if kind == "ptx" else files.BINARY_LIMIT
