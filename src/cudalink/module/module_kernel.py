"""`ModuleKernel`: a kernel of a module, which finds the instance of its template for each call.

The first call with some dtypes and settings takes the slow way through templates.py. Its `Instance` is then remembered
under a key that is quick to compute, so a later call costs one lookup more than a call of a Kernel.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn, Self

from cudalink.errors import InputError, InputTypeError
from cudalink.formats import names
from cudalink.formats.kernel_list import DeclaredKernel, KernelList
from cudalink.kernel import tracing
from cudalink.kernel.kernel import Kernel, KernelLauncher, launch_keywords, launcher_of
from cudalink.kernel.shapes import DimensionsArgument
from cudalink.module.source import ModuleSource
from cudalink.module.templates import InstanceName, KeyFunction, Template, literal_value

if TYPE_CHECKING:
    from cudalink.module.tuned_kernel import TunedKernel

# These keywords of a launch take a value, or a function that gets the settings and returns the value.
DimensionsOrFunction = DimensionsArgument | Callable[[Mapping[str, Any]], DimensionsArgument]
BytesOrFunction = int | Callable[[Mapping[str, Any]], int]


class SharedByCopies(tracing.Traceable):
    """The base class of a module and its kernels. Like a function, such an object is not copied with its owner."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InputTypeError(
            f"A {type(self).__name__} cannot be pickled. Call cudalink.load in each process, which finds the builds in "
            "the cache. One Kernel of a module can be pickled."
        )


class ModuleKernel(SharedByCopies):
    """A kernel of a module that `load` has returned. If it is a template, each call chooses the instance.

    A type parameter is deduced from the arrays that are passed for it, as pointers, accessors, spans or mdspans. Any
    other template parameter is a keyword with its name in the source, unless it has a default. Each instance is
    compiled at its first call.

    Example:
        >>> source = "template <class T, int N = 1> __global__ void fill(T *x) { x[threadIdx.x] = N; }"
        >>> fill = load_inline(source, flags=["-arch=sm_80"]).fill
        >>> fill
        <ModuleKernel template <class T, int N = 1> fill(T* x)>
        >>> fill(torch.empty(32, device="cuda"), N=7, grid=1, block=32)  # doctest: +SKIP
    """

    def __init__(self, source: ModuleSource, name: str) -> None:
        super().__init__(name, source.digest)
        self._source = source
        self._name = name
        # The template is not read until the first call, which finds nothing under this key.
        self._key_of: KeyFunction = lambda arguments, settings: None
        self._by_call: dict[Hashable, Instance] = {}
        self._tuned: dict[str, TunedKernel] = {}

    def __call__(
        self,
        /,
        *arguments: object,
        grid: DimensionsOrFunction,
        block: DimensionsOrFunction,
        shared_memory: BytesOrFunction | None = None,
        stream: object = None,
        cluster: DimensionsArgument | None = None,
        cooperative: bool | None = None,
        pdl: bool = False,
        **settings: object,
    ) -> None:
        """Choose the instance, check the arguments, and launch the kernel. torch.compile traces this call.

        Args:
            *arguments: A value for each of the kernel's parameters, as for `Kernel.__call__`.
            grid: As for a Kernel, or a function that returns the grid. The function gets a mapping with the value of
                every template parameter, in which a type is a str of C++.
            block: As for a Kernel, or such a function.
            shared_memory: As for a Kernel, or such a function.
            stream: As for a Kernel.
            cluster: As for a Kernel.
            cooperative: As for a Kernel.
            pdl: As for a Kernel.
            **settings: The values of template parameters. Each is an int, a bool, a dtype, or a str of C++ such as
                "float4" or "Mode::Fast". A pack takes a tuple.

        Raises:
            InputError: A template parameter is unknown or has no value, the arrays disagree about a type, or the call
                is wrong for the instance. It is also raised if an instance has to be compiled after a header was
                edited.
            CompileError: The instance does not compile.
            ToolchainError: There is no GPU, or the driver fails.
        """
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            launch = launch_keywords(grid, block, shared_memory, stream, cluster, cooperative, pdl)
            tracing.trace_call(self, arguments, launch, settings)
            return
        try:
            instance = self._by_call[self._key_of(arguments, settings)]
        except (LookupError, TypeError):
            instance = None
        if instance is None:
            instance = self._find_instance(arguments, settings)
        if callable(grid):
            grid = grid(instance.settings)
        if callable(block):
            block = block(instance.settings)
        if callable(shared_memory):
            shared_memory = shared_memory(instance.settings)
        instance.launcher.launch(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl)

    def instance(self, /, **settings: object) -> Kernel:
        """Return the Kernel that a call with these settings would launch. This needs no arrays and no GPU.

        Use it to look at an instance's resources, to write its variables, or to record it in a bundle.

        Args:
            **settings: As for a call. The types that a call would deduce have to be given too.

        Raises:
            InputError: A template parameter is unknown, or has no value.
            CompileError: The instance does not compile.

        Example:
            >>> source = "template <class T, int N> __global__ void fill(T *x) { x[threadIdx.x] = N; }"
            >>> load_inline(source, flags=["-arch=sm_80"]).fill.instance(T="float", N=7)
            <Kernel fill<float, 7>(float* x) for sm_80>
        """
        if tracing.is_traced():
            kernel: Kernel = tracing.call_at_trace_time(self, "instance", **settings)
            return kernel
        return self._source.kernel(self._template.instance_for(None, settings).expression)

    def tune(
        self,
        /,
        *,
        key: Callable[..., Hashable] | None = None,
        tolerance: float | None = None,
        **choices: Iterable[object],
    ) -> TunedKernel:
        """Return a kernel that tries every combination of the choices at its first call, and then uses the fastest.

        It tunes again for each new *key*. The key has the GPU's model, the arrays' dtypes, the call's other settings,
        and the arrays' shapes rounded up to powers of two. The winners are kept in the module's cache, and are recorded
        in bundles. Tuning leaves the arrays as it found them. Nothing is compiled until the first call.

        Args:
            key: A function that takes the kernel's arguments, and whose result replaces the shapes in the key. It
                returns numbers, strings, dtypes or tuples of those.
            tolerance: By how much the results of two variants may differ, as a fraction of the values. By default
                integers must be equal, and floats must agree in half of their digits. Use `math.inf` for no comparison.
            **choices: A list of values for each template parameter that is to be tuned, or for `block`.

        Raises:
            InputError: There are no choices, a list is empty, or there are over 4,096 combinations.

        Example:
            >>> source = "template <int N> __global__ void clear(float *x) { x[blockIdx.x * N + threadIdx.x] = 0; }"
            >>> clear = load_inline(source).clear.tune(N=[64, 256])
            >>> x = torch.ones(1 << 20, device="cuda")  # doctest: +SKIP
            >>> clear(x, grid=lambda s: x.numel() // s["N"], block=lambda s: s["N"])  # doctest: +SKIP
        """
        if tracing.is_traced() and key is None:
            tuned: TunedKernel = tracing.call_at_trace_time(self, "tune", tolerance=tolerance, **choices)
            return tuned
        from cudalink.module.tuned_kernel import TunedKernel, read_choices

        listed = read_choices(choices)
        if key is not None:
            return TunedKernel(self, listed, key, tolerance)
        # A call of `tune` may be written inside the function that launches, and must not start afresh each time.
        identity = repr((listed, tolerance))
        return self._tuned.get(identity) or self._tuned.setdefault(identity, TunedKernel(self, listed, None, tolerance))

    def __repr__(self) -> str:
        return f"<ModuleKernel {self._template.declared.declaration}>"

    @functools.cached_property
    def _template(self) -> Template:
        kernel_list = self._source.kernel_list()
        declared = find_declared(kernel_list, self._name, self._source.name)
        return Template(declared, uses_pytorch=kernel_list.uses_pytorch)

    def _instance_for(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> Instance:
        return Instance(self._source, self._template.instance_for(arguments, settings))

    def _find_instance(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> Instance:
        """Return the instance for a call that is new, and remember it for the calls with the same key."""
        instance = self._instance_for(arguments, settings)
        self._key_of = self._template.key_of
        if self._template.has_reliable_key(arguments, settings):
            self._by_call[self._key_of(arguments, settings)] = instance
        return instance

    def _launcher_of_call(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> KernelLauncher:
        return self._instance_for(arguments, settings).launcher

    def _settings_of_call(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        return [self._instance_for(arguments, settings).settings]


class Instance:
    """An instance of a template, which is compiled when it is first needed.

    Attributes:
        name: The instance's name expression and settings.
    """

    def __init__(self, source: ModuleSource, name: InstanceName) -> None:
        self._source = source
        self.name = name

    @functools.cached_property
    def launcher(self) -> KernelLauncher:
        """Return the launcher of the instance's Kernel."""
        return launcher_of(self._source.kernel(self.name.expression))

    @functools.cached_property
    def settings(self) -> Mapping[str, Any]:
        """Return the value of every named parameter. A default that is an expression is read from the symbol."""
        settings = dict(self.name.settings)
        if self.name.unknown:
            spellings = names.template_arguments_of(self.launcher.builds.first.entry.symbol)
            for position, name in self.name.unknown.items():
                value = literal_value(spellings[position])
                settings[name] = spellings[position] if value is None else value
        return MappingProxyType(settings)


def kernels_called(kernel_list: KernelList, name: str) -> list[DeclaredKernel]:
    """Return the kernels with exactly this name, or else the kernels that have the name within some namespace."""
    exactly = [kernel for kernel in kernel_list.kernels if kernel.name == name]
    return exactly or [kernel for kernel in kernel_list.kernels if kernel.name.endswith(f"::{name}")]


def find_declared(kernel_list: KernelList, name: str, source_name: str) -> DeclaredKernel:
    """Return the one kernel that the user means by a name, or raise an InputError."""
    found = kernels_called(kernel_list, name)
    if len(found) == 1:
        return found[0]
    if not found:
        listed = ", ".join(dict.fromkeys(kernel.name for kernel in kernel_list.kernels))
        known = f"Its kernels are {listed}." if listed else "It has no __global__ function."
        raise InputError(f"'{source_name}' has no kernel called '{name}'. {known}")
    declarations = "".join(f"\n  {kernel.declaration}" for kernel in found)
    if len({kernel.name for kernel in found}) == len(found):
        advice = f'Write its namespaces, as in getattr(ops, "{found[0].name}").'
    else:
        advice = f'Ask for an instance or an overload by its C++, as in ops["(void (*)(float *)){found[0].name}"].'
    raise InputError(f"'{source_name}' has {len(found)} kernels called '{name}':{declarations}\n{advice}")
