"""`load` and `load_inline`, and the `KernelModule` that they return."""

from __future__ import annotations

import collections
import os
import pathlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, cast

from cudalink import files
from cudalink.arch import Arch
from cudalink.errors import CUDAError, InputError, InputTypeError, UnknownLanguage
from cudalink.formats.text import encode
from cudalink.kernel import tracing
from cudalink.kernel.kernel import Kernel
from cudalink.module.copying import SharedByCopies
from cudalink.module.instances import KernelFamily, find_declared
from cudalink.module.module_kernel import ModuleKernel
from cudalink.module.source import ModuleSource
from cudalink.options.program import DEFAULT_NAME, ProgramOptions
from cudalink.options.settings import Settings, given_fields
from cudalink.pipeline.caches import CacheArgument
from cudalink.plans.compile import as_bytes, language_of, read_path
from cudalink.toolchain import driver

Flags = Iterable[str | bytes | os.PathLike[str]]

# PyTorch's load_inline puts these includes before the text of its CUDA sources.
_IMPLIED_BY_LOAD_INLINE = ("torch/types.h", "cuda.h", "cuda_runtime.h")
# This matches the start of a kernel's declaration, up to its name. Parentheses in it belong to an attribute.
_BEFORE_A_KERNELS_NAME = rb"\b__global__\b[^;{}()]*(?:\([^;{}]*?\)[^;{}()]*)?\b"


def load(
    path: str | os.PathLike[str],
    *,
    flags: Flags = (),
    options: ProgramOptions | None = None,
    headers: Mapping[str, str | bytes] | None = None,
    cache: CacheArgument = None,
) -> KernelModule:
    """Read a CUDA C++ file, and return a module whose attributes are its kernels.

    The file may be one that was written for nvcc, such as a PyTorch extension's. Its host code is skipped. Loading
    compiles nothing and does not start the driver, so it is safe at import and before a fork. Each kernel is compiled
    at its first call, for the GPU that it runs on. Loading the file again sees any edits of the file and of its
    headers.

    Args:
        path: The file. This path and the include folders are relative to the present working directory.
        flags: nvcc's flags, as in the `extra_compile_args` of a setup.py. -arch and -gencode are ignored, with two
            exceptions. With no GPU, the newest that they name is used. And one that names this GPU with a suffix, such
            as sm_90a, is used.
        options: Further options. They replace what the flags say, except that lists such as `define_macro` are joined.
            An `arch` here is used on every machine.
        headers: Headers in memory, as for `Program`.
        cache: As for `Program.compile`, except that None means the user's cache folder unless a default cache is set.
            A Bundle is searched before that cache. False turns caching off.

    Raises:
        InputError: The file cannot be read, or a flag or an option is not valid.

    Example:
        >>> with open("ops.cu", "w") as file:
        ...     print("template <class T> __global__ void scale(T *x, float a) { x[threadIdx.x] *= a; }", file=file)
        >>> ops = load("ops.cu", flags=["-O3", "--use_fast_math"])
        >>> ops.scale(torch.ones(32, device="cuda"), 2.0, grid=1, block=32)  # doctest: +SKIP
    """
    name = read_path(path)
    if "\n" in name or "__global__" in name:
        raise InputError("load takes the path of a file. For a text of CUDA C++, use load_inline.")
    if language_of(name) not in (None, "c++"):
        raise UnknownLanguage(f"load takes CUDA C++, and '{name}' is not. Use Kernel(Program.from_file(path), name).")
    text = files.read_file(name, files.SOURCE_LIMIT)
    fields, archs = _read_flags_and_options(flags, options)
    return KernelModule(ModuleSource(text, fields | {"name": _absolute(name)}, archs, headers or {}, cache))


def load_inline(
    text: str | bytes | list[str],
    *,
    flags: Flags = (),
    options: ProgramOptions | None = None,
    headers: Mapping[str, str | bytes] | None = None,
    cache: CacheArgument = None,
) -> KernelModule:
    """Return a module whose attributes are the kernels in a text of CUDA C++. It is otherwise the same as `load`.

    As in PyTorch's function of this name, the text need not include <torch/types.h>, <cuda.h> or <cuda_runtime.h>.
    So float16 and bfloat16 arrays stand for ``at::Half`` and ``at::BFloat16``. PyTorch does not have to be installed.

    Args:
        text: The source, or a list of its parts. It is what PyTorch calls `cuda_sources`.
        flags: As for `load`.
        options: As for `load`. Their `name` is what messages call the text.
        headers: As for `load`.
        cache: As for `load`.

    Raises:
        InputError: The text, a flag or an option is not valid.

    Example:
        >>> load_inline("__global__ void clear(at::Half *x) { x[threadIdx.x] = 0; }", flags=["-arch=sm_80"])
        <KernelModule 'default_program' with clear>
    """
    fields, archs = _read_flags_and_options(flags, options)
    if isinstance(text, list | tuple) and all(isinstance(part, str) for part in text):
        text = "\n".join(text)
    fields.setdefault("name", DEFAULT_NAME)
    # A quoted include is searched for beside the source, and the working directory may change before the compile.
    if isinstance(text, str | bytes) and re.search(rb'include\s*"', as_bytes(text)):
        fields["name"] = _absolute(fields["name"])
    fields["pre_include"] = (*fields.get("pre_include", ()), *_IMPLIED_BY_LOAD_INLINE)
    return KernelModule(ModuleSource(cast(str | bytes, text), fields, archs, headers or {}, cache))


class KernelModule(SharedByCopies):
    """The kernels of one source, as `load` returns them. Each kernel is an attribute, which is a `ModuleKernel`.

    A kernel in a namespace goes by its plain name if no other kernel has that name. Otherwise, write
    ``getattr(ops, "space::name")``. `dir` and `repr` list the kernels. A module may be used from several threads.

    A module keeps the text that it has read. If a header is edited later, the kernels that the module has compiled go
    on working, and anything that needs a new compile raises an InputError.

    Example:
        >>> ops = load_inline("__global__ void a() {} template <int N> __global__ void b() {}", flags=["-arch=sm_80"])
        >>> ops
        <KernelModule 'default_program' with a, b>
    """

    def __init__(self, source: ModuleSource) -> None:
        super().__init__(os.path.basename(source.name), source.digest)
        self._source = source
        self._kernels: dict[str, ModuleKernel] = {}

    def __getitem__(self, name: str) -> Kernel:
        """Return the Kernel of any name expression, such as "ops::scale<Traits<128>>". It is compiled if necessary.

        Raises:
            InputError: The expression does not name a kernel.
            CompileError: The source does not compile.
        """
        if tracing.is_traced():
            kernel: Kernel = tracing.call_at_trace_time(self, "__getitem__", name)
            return kernel
        return self._source.kernel(_checked_text("A kernel's name", name))

    def constant(self, expression: str) -> Any:
        """Return the value of a constant expression in C++, as an int, a float or a bool. This needs no GPU.

        Args:
            expression: C++ that would be valid at the end of the source, such as "Traits<128>::smem_bytes",
                "sizeof(Params)" or the name of a macro. An enumerator gives an int.

        Raises:
            InputError: The expression is not a constant number.
            CompileError: The source does not compile.

        Example:
            >>> source = "template <int N> struct Tile { static constexpr int bytes = 4 * N; };"
            >>> load_inline(source, flags=["-arch=sm_80"]).constant("Tile<8>::bytes")
            32
        """
        if tracing.is_traced():
            return tracing.call_at_trace_time(self, "constant", expression)
        return self._source.constant(_checked_text("A constant expression", expression))

    def __getattr__(self, name: str) -> ModuleKernel:
        # Python, IPython and PyTorch look for many special names, which must not cost a build.
        if name.startswith("_") and name.endswith("_"):
            raise AttributeError(name)
        if tracing.is_traced():
            traced: ModuleKernel = tracing.call_at_trace_time(self, "_kernel_called", name)
            return traced
        kernel = self._kernel_called(name)
        # Python finds the attribute by itself from now on.
        setattr(self, name, kernel)
        return kernel

    def __dir__(self) -> list[str]:
        return [*self._attribute_names(), "constant"]

    def __repr__(self) -> str:
        try:
            kernels = f"with {', '.join(self._attribute_names()) or 'no kernels'}"
        except CUDAError as error:
            kernels = f"whose kernels cannot be listed: {error}"
        return f"<KernelModule '{self._source.name}' {kernels}>"

    # Without this, Python would iterate by asking for the kernels 0, 1, 2 and so on.
    __iter__ = None

    def _attribute_names(self) -> list[str]:
        """Return the plain name of each kernel if that leads to the kernel, and otherwise its full name."""
        kernel_list = self._source.kernel_list_to_show()
        full_names = list(dict.fromkeys(kernel.name for kernel in kernel_list.kernels))
        counts = collections.Counter(name.rpartition("::")[2] for name in full_names)
        return [plain if counts[plain := name.rpartition("::")[2]] == 1 else name for name in full_names]

    def _kernel_called(self, name: str) -> ModuleKernel:
        """Return the kernel with this name, or raise an AttributeError."""
        if name not in self._kernels:
            # Listing the kernels would start the driver, to ask for the GPU's architecture. `ops.k.tune(...)` may run
            # at import or before a fork, so a plainly written kernel is taken on trust until it is called.
            if driver.has_started() or not _plainly_defines(self._source.text, name):
                kernel_list = self._source.kernel_list_to_show()
                try:
                    find_declared(kernel_list, name, self._source.name)
                except InputError as error:
                    raise AttributeError(str(error)) from None
            self._kernels.setdefault(name, ModuleKernel(KernelFamily(self._source, name)))
        return self._kernels[name]


def _plainly_defines(text: bytes, name: str) -> bool:
    """Detect a text that defines exactly one kernel of this name, outside any macro or conditional directive."""
    from cudalink.cpp import lexer

    unconditional = []
    depth = start = 0
    for directive in lexer.directives(text):
        if depth == 0:
            unconditional.append(text[start : directive.start])
        depth += directive.name.startswith(b"if") - (directive.name == b"endif")
        start = directive.end
    code = lexer.without_text(b"".join([*unconditional, text[start:]]))
    return len(re.findall(_BEFORE_A_KERNELS_NAME + re.escape(encode(name)) + rb"\s*\([^;{}]*\{", code)) == 1


def _checked_text(subject: str, text: object) -> str:
    """Return C++ that is to go into a name expression, on one line."""
    if not isinstance(text, str):
        raise InputTypeError(f"{subject} must be a str, not {type(text).__name__}.")
    if not text.strip():
        raise InputError(f"{subject} cannot be empty.")
    return " ".join(text.splitlines())


def _read_flags_and_options(flags: Flags, options: object) -> tuple[dict[str, Any], list[Arch]]:
    """Return the fields of the module's ProgramOptions, and the architectures that the flags name."""
    fields: dict[str, Any] = {}
    archs: list[Arch] = []
    if flags:
        from cudalink.flags.program_options import archs_of_flags, fields_of_flags

        listed = flags if isinstance(flags, str | bytes) or not isinstance(flags, Iterable) else list(flags)
        fields = {name: value for name, value in fields_of_flags(listed, needs_arch=False).items() if value is not None}
        archs = archs_of_flags(listed)
    checked = Settings.read(options, ProgramOptions).fields
    for name, value in given_fields(options, ProgramOptions).items():
        is_list = type(checked.get(name)) is tuple
        fields[name] = [*fields.get(name, ()), *checked[name]] if is_list else value
    fields.setdefault("skip_host_code", True)
    # The first compile may come after the working directory has changed.
    if "include_path" in fields:
        fields["include_path"] = list(map(_absolute, fields["include_path"]))
    if "pre_include" in fields:
        fields["pre_include"] = [_absolute(path) if os.path.isfile(path) else path for path in fields["pre_include"]]
    return fields, archs


def _absolute(path: str) -> str:
    """Return an absolute path. Unlike os.path.abspath, this keeps "..", whose meaning depends on symbolic links."""
    return str(pathlib.Path(path).absolute())
