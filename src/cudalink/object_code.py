"""`ObjectCode`: compiled device code, in memory or in a file.

Besides its bytes, an ObjectCode remembers what the bytes do not say: how it was compiled, what a launch has to know,
and whether it came from a bundle. The functions after the class are how the rest of cudalink makes ObjectCodes and
reads those facts. `read_sources` turns ObjectCodes into the inputs of a link.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from cudalink.options.program import DEFAULT_NAME
from cudalink.options.table import is_cuda_core, read_string

if TYPE_CHECKING:
    from cudalink.formats.info import CodeInfo
    from cudalink.kernel.compilations import Compilations
    from cudalink.kernel.hand_over import HandedOver
    from cudalink.plans import ServedCode
    from cudalink.report import BuildReport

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
    """Compiled device code, with its name and the mangled names of its kernels.

    Get an ObjectCode from `Program.compile`, `Linker.link`, `make_fatbin` or a ``from_*`` method; the class itself
    cannot be called. Use it as an input of a `Linker`, launch it with a `Kernel`, or read its `code` and its `info`. It
    compares, hashes and pickles by value, and none of that needs a GPU.

    The ``from_*`` methods take the same arguments, which `from_cubin` describes.

    Example:
        >>> source = 'extern "C" __global__ void fill(int *out) { *out = 1; }'
        >>> code = Program(source, "c++", ProgramOptions(arch="sm_80")).compile("cubin")
        >>> code.code_type, code.info.arch, code.info.kernels
        ('cubin', 'sm_80', ('fill',))
        >>> ObjectCode.from_cubin(code.code, name=code.name) == code
        True
    """

    __slots__ = (
        "__weakref__", "_code", "_compilations", "_facts", "_kernels", "_kind", "_loaded", "_name", "_names",
        "_origins", "_report", "_served",
    )  # fmt: skip
    _code: bytes | str
    _kind: str
    _name: str
    _names: SymbolMapping
    _kernels: tuple[str, ...] | None
    _origins: tuple[Origin, ...]
    _facts: LaunchFacts
    _served: ServedCode | None
    _report: Callable[[], BuildReport] | BuildReport | None
    _loaded: HandedOver | None
    _compilations: Compilations | None

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotConstructible("Make an ObjectCode with Program.compile, Linker.link or an ObjectCode.from_* method.")

    @staticmethod
    def from_cubin(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap a cubin, which is machine code for one architecture.

        The code is not read until it is used, so a damaged cubin raises an error then. `from_file` checks it at once.

        Args:
            module: The code as bytes, or the path of a file. The file is read again each time the code is used.
            name: What errors and logs call the code.
            symbol_mapping: A map from the names by which you will ask for kernels to their mangled names in the code.

        Raises:
            InputError: `module` is neither bytes nor a path, or it is too large.

        Example:
            >>> ObjectCode.from_cubin("kernels.cubin", symbol_mapping={"zero<float>": "_Z4zeroIfEvPT_"})
            <ObjectCode cubin name='' path='kernels.cubin'>
        """
        return wrap(module, "cubin", name, symbol_mapping)

    @staticmethod
    def from_ptx(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap PTX. Pass the text as bytes, because a str is a path. The arguments are those of `from_cubin`."""
        return wrap(module, "ptx", name, symbol_mapping)

    @staticmethod
    def from_ltoir(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap LTO-IR, which must be linked before it can run. The arguments are those of `from_cubin`."""
        return wrap(module, "ltoir", name, symbol_mapping)

    @staticmethod
    def from_fatbin(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap a fatbin, which has code for several architectures. The arguments are those of `from_cubin`."""
        return wrap(module, "fatbin", name, symbol_mapping)

    @staticmethod
    def from_object(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap a host object, as ``nvcc -dc`` makes it. The arguments are those of `from_cubin`."""
        return wrap(module, "object", name, symbol_mapping)

    @staticmethod
    def from_library(module: CodeArgument, *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Wrap a static library of host objects. The arguments are those of `from_cubin`."""
        return wrap(module, "library", name, symbol_mapping)

    @staticmethod
    def from_file(path: str | os.PathLike[str], *, name: str = "", symbol_mapping: Names | None = None) -> ObjectCode:
        """Read a file now, and detect from its content what kind of code it has.

        Args:
            path: A file of PTX, a cubin, LTO-IR, a fatbin, a host object or a static library.
            name: What errors and logs call the code. The default is the path.
            symbol_mapping: The same as for `from_cubin`.

        Raises:
            InputError: The file cannot be read, is damaged, or has none of those kinds of code. A missing file is also
                a FileNotFoundError.

        Example:
            >>> ptx = Program("__global__ void k() {}", "c++", ProgramOptions(arch="sm_80")).compile("ptx")
            >>> with open("k.out", "wb") as file:
            ...     size = file.write(ptx.code)
            >>> ObjectCode.from_file("k.out").code_type
            'ptx'
        """
        path = read_string("path", path)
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
        """The code as bytes. If a ``from_*`` method was given a path in place of bytes, this is that path, as a str."""
        return self._code

    @property
    def name(self) -> str:
        """What errors and logs call this code.

        If a source with no name is compiled with `debug` or `lineinfo`, it is saved in a file for the debugger. The
        name is then the path of that file, unless the code came from a bundle.
        """
        return self._name

    @property
    def code_type(self) -> str:
        """The kind of code: "cubin", "ptx", "ltoir", "fatbin", "object" or "library"."""
        return self._kind

    @property
    def symbol_mapping(self) -> SymbolMapping:
        """A copy of the map from name expressions, such as ``"scale<float>"``, to their mangled names."""
        return dict(self._names)

    @property
    def info(self) -> CodeInfo:
        """What can be read from the code with no GPU: its architectures, its symbols and its kernels' resources."""
        from cudalink.formats.info import summarise

        info = summarise(content(self), self._kind, self._origins, self._names)
        if self._kernels is None:
            return info
        return replace(info, kernels=self._kernels)

    @property
    def report(self) -> BuildReport | None:
        """A `BuildReport` on the build that gave this code, or None if the code was only wrapped or unpickled.

        The report plays no part in comparing or hashing ObjectCodes.
        """
        report = self._report
        if callable(report):
            report = self._report = report()
        return report

    def to_cuda_core(self) -> Any:
        """Return the same code as a new ``cuda.core.ObjectCode``, for a package that accepts only cuda.core's class.

        The result has the bytes, the name and the `symbol_mapping`. It does not remember the options of the compile, so
        give this object, and not the result, to a `Linker`.

        Raises:
            ToolchainError: cuda.core is not installed. This is also an ImportError.
        """
        from cudalink.kernel import hand_over

        theirs = hand_over.to_cuda_core(self._code, self._kind, self._name, self.symbol_mapping)
        if self._served is not None:
            # cuda.core's object cannot carry the fact that the code came from a bundle, so its wrapper does.
            lasting_wrapper_of(theirs)._served = self._served
        return theirs

    def get_kernel(self, name: str | bytes) -> Any:
        """Load the code onto the GPU, and return a kernel that ``cuda.core.launch`` can launch.

        For a launch whose arguments are checked, and which does not need cuda.core, use `cudalink.Kernel`.

        Args:
            name: The kernel's symbol, a name expression, or a plain C++ name such as "scale" that only one kernel has.

        Returns:
            A ``cuda.core.Kernel``.

        Raises:
            CUDAError: The code has no such kernel, cannot run on this GPU, or has to be linked first. There may also be
                no cuda.core or no driver.

        Example:
            >>> program = Program("template <class T> __global__ void k(T) {}", "c++")  # doctest: +SKIP
            >>> kernel = program.compile("cubin", ["k<int>"]).get_kernel("k<int>")  # doctest: +SKIP
        """
        other_spelling = name.encode() if isinstance(name, str) else name.decode()
        lowered = self._names.get(name) or self._names.get(other_spelling) or name
        return self._load().get_kernel(lowered)

    def get_module(self) -> Any:
        """Load the code through cuda.core, and return its ``CUmodule`` in the current context."""
        return self._load().get_module()

    @property
    def handle(self) -> Any:
        """The ``CUlibrary`` of the code. Reading this loads the code through cuda.core."""
        return self._load().handle

    def _load(self) -> HandedOver:
        """Hand the code over to cuda.core, once."""
        from cudalink.kernel import hand_over

        with _load_lock:
            if self._loaded is None:
                label = f"'{_name_or_path(self) or self._kind}'"
                source = Source(self._name, self._kind, content(self), label, served=self._served)
                self._loaded = hand_over.HandedOver(source, self.symbol_mapping)
            return self._loaded

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ObjectCode):
            return NotImplemented
        return (
            self._kind == other._kind
            and _given_name(self) == _given_name(other)
            and self._names == other._names
            and self._code == other._code
        )

    def __hash__(self) -> int:
        return hash((self._kind, _given_name(self), self._code))

    def __repr__(self) -> str:
        where = f"path={self._code!r}" if isinstance(self._code, str) else f"{len(self._code)} bytes"
        return f"<ObjectCode {self._kind} name={self._name!r} {where}>"

    def __copy__(self) -> ObjectCode:
        # Unlike a pickle, a copy stays in this process, and so remembers whether the code came from a bundle.
        return changed(self)

    def __deepcopy__(self, memo: object) -> ObjectCode:
        return changed(self)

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
    """Read a pickle of any format. Stored pickles name this function, so it has to keep its name and its module."""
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
    """Check the arguments of a ``from_*`` method, and return their ObjectCode."""
    if isinstance(module, bytes | bytearray | memoryview):
        size = module.nbytes if isinstance(module, memoryview) else len(module)
        files.check_size(size, _limit(kind), f"'{name or kind}'")
        code: bytes | str = bytes(module)
    elif isinstance(module, str | os.PathLike):
        code = os.fsdecode(module)
    else:
        raise InputTypeError(f"The code must be bytes or a path, not {type(module).__name__}.")
    return make(code, kind, read_string("name", name or ""), dict(names or {}))


def make(
    code: bytes | str,
    kind: str,
    name: str,
    names: SymbolMapping,
    kernels: tuple[str, ...] | None = None,
    origins: tuple[Origin, ...] = (),
    facts: LaunchFacts = _NO_FACTS,
    served: ServedCode | None = None,
    report: Callable[[], BuildReport] | BuildReport | None = None,
) -> ObjectCode:
    """Return a new ObjectCode, without checking anything. `Source` describes the arguments `kernels` to `served`."""
    made = ObjectCode.__new__(ObjectCode)
    made._code = code
    made._kind = kind
    made._name = name
    made._names = names
    made._kernels = kernels
    made._origins = origins
    made._facts = facts
    made._served = served
    made._report = report
    made._loaded = None
    made._compilations = None
    return made


def coerce(code: Any) -> ObjectCode:
    """Return an ObjectCode of cudalink as it is, or wrap an ObjectCode of cuda.core. Raise for anything else."""
    if isinstance(code, ObjectCode):
        return code
    if is_cuda_core(code, "ObjectCode"):
        wrapper = wrap(code.code, str(code.code_type), code.name, code.symbol_mapping)
        if lasting := _wrappers.get(id(code)):
            wrapper._served = lasting._served
        return wrapper
    hint = ""
    if isinstance(code, list | tuple):
        hint = " Unpack a list with *."
    elif type(code).__name__ == "LinkerOptions" or isinstance(code, dict):
        hint = " Pass options by keyword: Linker(code, options=LinkerOptions(...))."
    elif type(code).__name__ == "Program":
        hint = " Pass the result of its compile() method."
    elif isinstance(code, str | bytes | os.PathLike):
        hint = " Read a file with ObjectCode.from_file, or wrap bytes with a method such as ObjectCode.from_ptx."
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
    """Return the symbol mappings of several ObjectCodes as one mapping."""
    return {key: value for code in codes for key, value in code._names.items()}


def content(code: ObjectCode) -> bytes:
    """Return the code's bytes, reading its file if it was made from a path."""
    if isinstance(code._code, str):
        return files.read_file(code._code, _limit(code._kind))
    return code._code


def served_code_of(code: ObjectCode) -> ServedCode | None:
    """Return the record of where the code came from, if it came from a bundle and can be linked."""
    return code._served


def in_memory(code: ObjectCode) -> ObjectCode:
    """Return the same code with its file read now, so that later changes of the file do not affect it."""
    return changed(code, code=content(code), name=_name_or_path(code))


def changed(original: ObjectCode, **changes: Any) -> ObjectCode:
    """Return a copy of an ObjectCode, in which the given arguments of `make` are replaced."""
    fields = ("code", "kind", "name", "names", "kernels", "origins", "facts", "served", "report")
    return make(**{field: getattr(original, f"_{field}") for field in fields} | changes)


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
                origins=first.origins + code._origins,
                facts=joined_facts([first.facts, code._facts]),
                served=first.served or code._served,
            )
        else:
            sources[data] = Source(
                name, code._kind, data, label, units, code._kernels, code._origins, code._facts, code._served
            )
    return tuple(sources.values())


def _name_or_path(code: ObjectCode) -> str:
    if not code._name and isinstance(code._code, str):
        return code._code
    return _given_name(code)


def _given_name(code: ObjectCode) -> str:
    """Return the code's name, or the default name in place of the path of a source that was saved for the debugger.

    Code from a bundle has no such file. It still has to equal the code of a compile, and give a link the same key.
    """
    return DEFAULT_NAME if files.is_debug_source(code._name) else code._name


def _limit(kind: str) -> int:
    """Return the most bytes that code of this kind may have."""
    return files.SOURCE_LIMIT if kind == "ptx" else files.BINARY_LIMIT
