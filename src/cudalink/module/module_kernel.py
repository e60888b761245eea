"""`ModuleKernel`: a kernel of a module, which finds the instance of its template for each call.

The first call with some dtypes and settings takes the slow way through templates.py. Its `Instance` is then remembered
under a key that is quick to compute, so a later call costs one lookup more than a call of a Kernel.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cudalink.kernel import tracing
from cudalink.kernel.kernel import Kernel, KernelLauncher, launch_keywords
from cudalink.kernel.shapes import DimensionsArgument
from cudalink.module.copying import SharedByCopies
from cudalink.module.instances import Instance, KernelFamily, find_declared
from cudalink.module.templates import KeyFunction

if TYPE_CHECKING:
    from cudalink.module.tuned_kernel import TunedKernel

# These keywords of a launch take a value, or a function that gets the settings and returns the value.
DimensionsOrFunction = DimensionsArgument | Callable[[Mapping[str, Any]], DimensionsArgument]
BytesOrFunction = int | Callable[[Mapping[str, Any]], int]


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

    def __init__(self, family: KernelFamily) -> None:
        super().__init__(family.name, family.source.digest)
        self._family = family
        # Until the first call has read the template, every key is None, which is never in `_by_call`.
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
        # As in a Kernel, `tracing.is_traced()` is written out for speed.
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
        return self._family.instance_for(None, settings).kernel()

    def tune(
        self,
        /,
        *,
        key: Callable[..., Hashable] | None = None,
        tolerance: float | None = None,
        restore: bool = True,
        **choices: Iterable[object],
    ) -> TunedKernel:
        """Return a kernel that tries every combination of the choices at its first call, and then uses the fastest.

        It tunes again for each new *key*. The key has the GPU's model, the arrays' dtypes, the call's other settings,
        and the arrays' shapes rounded up to powers of two. The winners are kept in the module's cache, and are recorded
        in bundles. Tuning leaves the arrays as it found them. Nothing is compiled until the first call.

        Args:
            key: A function that takes the kernel's arguments, and whose result replaces the shapes in the key. It
                returns numbers, strings, dtypes or tuples of those. With a `key`, call `tune` once and keep its result.
            tolerance: By how much the results of two variants may differ, as a fraction of the values. The default is
                the square root of a float's epsilon, and 0 for integers. Use `math.inf` for no comparison.
            restore: Whether to save and restore what the kernel writes. With False, nothing is copied and results are
                not compared. That is safe only if launching the kernel many times has the same effect as launching it
                once.
            **choices: A list of values for each template parameter that is to be tuned, or for `block`.

        Raises:
            InputError: There are no choices, a list is empty, or there are over 4,096 combinations.

        Example:
            >>> source = "template <int N> __global__ void clear(float *x) { x[blockIdx.x * N + threadIdx.x] = 0; }"
            >>> clear = load_inline(source).clear.tune(N=[64, 256])
            >>> x = torch.ones(1 << 20, device="cuda")  # doctest: +SKIP
            >>> clear(x, grid=lambda s: x.numel() // s["N"], block=lambda s: s["N"])  # doctest: +SKIP
        """
        if tracing.is_traced():
            keywords = {"key": key, "tolerance": tolerance, "restore": restore, **choices}
            tuned: TunedKernel = tracing.call_at_trace_time(self, "tune", **keywords)
            return tuned
        from cudalink.module.tuned_kernel import TunedKernel, read_choices

        listed = read_choices(choices)
        if key is not None:
            return TunedKernel(self._family, listed, key, tolerance, restore)
        # A call of `tune` may be written inside the function that launches, and must not start afresh each time.
        identity = repr((listed, tolerance, restore))
        if identity not in self._tuned:
            self._tuned.setdefault(identity, TunedKernel(self._family, listed, None, tolerance, restore))
        return self._tuned[identity]

    def __repr__(self) -> str:
        source = self._family.source
        return (
            f"<ModuleKernel {find_declared(source.kernel_list_to_show(), self._family.name, source.name).declaration}>"
        )

    def _find_instance(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> Instance:
        """Return the instance for a call that is new, and remember it for the calls with the same key."""
        instance = self._family.instance_for(arguments, settings)
        self._key_of = self._family.template.key_of
        if self._family.template.has_reliable_key(arguments, settings):
            self._by_call[self._key_of(arguments, settings)] = instance
        return instance

    def _launchers_of_call(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> list[KernelLauncher]:
        return [self._family.instance_for(arguments, settings).launcher]

    def _settings_of_call(self, arguments: Sequence[object], settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        return [self._family.instance_for(arguments, settings).settings]
