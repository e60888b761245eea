"""Compile a Program for a Kernel, and choose the code that the Kernel runs in.

Each Kernel of a Program takes a compile (`KernelCompiler`), whose result has that kernel and every *plain* kernel,
which is a kernel that is not a template. Each result has its own copy of the source's ``__device__`` variables, but
users expect all the kernels of one source to share those variables.

So a kernel's own compile only gives its signature, and the kernel runs in the earliest compile that contains it
(`Compilations`). All the plain kernels of a Program then run in one module, unless a plain kernel has to join an
instance of a template with which it shares a variable. If no compile contains two kernels that share a variable,
`KernelGroup` refuses the second kernel.

A symbol can differ between two compiles of one source, so kernels and variables are matched by their *stable names*,
which `formats.variables.stable_name` gives.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import cast

from cudalink import object_code
from cudalink.arch import Arch
from cudalink.backends import diagnostics, nvrtc
from cudalink.backends.base import RunOptions
from cudalink.cpp.manifest import HEADERS_NOT_LISTED, Manifest
from cudalink.errors import CompileError, CUDAError, ForbiddenMiss, InputError, NVRTCError, ToolchainError, warn
from cudalink.formats import names
from cudalink.formats.variables import CubinVariable, VariableUses, read_variable_uses, stable_name
from cudalink.kernel.loading import Loader, Module
from cudalink.kernel.signature import find_symbol
from cudalink.kernel.variables import SharedVariables, list_variables
from cudalink.linker import INSTALLED
from cudalink.object_code import ObjectCode
from cudalink.pipeline import build
from cudalink.pipeline.caches import Caches
from cudalink.plans import Built
from cudalink.plans.compile import CompileInputs, compile_request
from cudalink.program import Program, Recipe, finish_compile, note_pch_status, recipe_of

# NVRTC's errors for a source that launches kernels or calls the device runtime, and so needs relocatable code.
_NEEDS_DEVICE_RUNTIME = r"device-side kernel launch|requires separate compilation|Unresolved extern function '_*cuda"
# NVRTC reports an error in a name expression as an error in a file of this name.
NAME_MAP = "__nv_name_map"
_DEFAULT_ADVICE = "Name a __global__ function, with its namespaces."
# The advice for a kernel's name that C++ refuses, by a word in NVRTC's error.
_ADVICE = {
    "overloaded": "Ask for an overload by its symbol, or by a cast such as '(void (*)(int))scale'.",
    "template": "A template needs all its arguments, as in 'scale<float>', and each has to suit its parameter.",
}

# Libraries and the compiler add hundreds of constants to a cubin. A user's variable may have such a name too, so
# these variables count only if the PTX shows a store to them.
_LIBRARY_PREFIXES = ("cuda::", "cub::", "thrust::", "cute::", "cutlass::", "std::", "cooperative_groups::", "__")
# These are the tables of the maths functions and the texts of asserts, which are never worth a compile to PTX.
_COMPILER_PREFIXES = ("__cudart", "__unnamed", "__const")

_creation_lock = threading.Lock()


class Compilations:
    """The compilations that the Kernels of one Program or ObjectCode run in, from the earliest to the latest."""

    def __init__(self) -> None:
        self._by_bytes: dict[bytes, Compilation] = {}
        self._lock = threading.Lock()

    @staticmethod
    def of(owner: Program | ObjectCode) -> Compilations:
        """Return the compilations of a Program or an ObjectCode."""
        if isinstance(owner, Program):
            return cast(Compilations, recipe_of(owner).shared_by_kernels.setdefault("compilations", Compilations()))
        with _creation_lock:
            if owner._compilations is None:
                owner._compilations = Compilations()
            return owner._compilations

    def share_with(self, program: Program) -> None:
        """Let the Kernels of a new Program run in these compilations too. It may only have more declarations."""
        recipe_of(program).shared_by_kernels["compilations"] = self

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
            choices = list(self._containing_kernel(kernel, own, caches))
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
        return chosen, object_code.changed(chosen.code, names={**code.symbol_mapping, name: os.fsencode(symbol)})

    def _with_same_headers(self, manifest: Manifest) -> list[Compilation]:
        """Return the compilations that are not known to have read another version of a header in the manifest."""
        return [
            earlier
            for earlier in self._by_bytes.values()
            if earlier.manifest == manifest or not earlier.manifest.contradicts(manifest)
        ]

    def _containing_kernel(self, kernel: str, own: Compilation, caches: Caches) -> Iterator[Compilation]:
        """Yield the earlier compilations that have the kernel with this stable name, and that read the same headers.

        A compilation with the same bytes as the kernel's `own` comes first.
        """
        if same := self._by_bytes.get(own.code.code):
            yield same
        for earlier in self._with_same_headers(own.manifest):
            # Without both lists of headers, an edit between the two compiles cannot be ruled out.
            if earlier is same or HEADERS_NOT_LISTED in (own.manifest, earlier.manifest):
                continue
            if kernel in earlier.loader.module_to_inspect(caches).kernels_by_stable_name:
                yield earlier


class Compilation:
    """The result of one compile, or the bytes of one ObjectCode. Several Kernels can run in it.

    Attributes:
        code: The compiled code.
        name: The name of the kernel that the compile was made for.
        manifest: The headers that the compile read.
        loader: Turns the code into a module for each kind of GPU.
        for_other_gpus: The result of the same compile for each other kind of GPU on which a launch has needed it.
        group: The Kernels with which the Kernels of this compilation are meant to share variables.
    """

    def __init__(self, code: ObjectCode, name: str, manifest: Manifest = HEADERS_NOT_LISTED) -> None:
        self.code = code
        self.name = name
        self.manifest = manifest
        self.loader = Loader(*object_code.read_sources([code]))
        self.for_other_gpus: dict[Arch, Compilation] = {}
        self.group = KernelGroup()


class KernelCompiler:
    """Compiles a Program for a Kernel. It keeps only the Program's recipe, so the user may close the Program.

    Attributes:
        texts: The C++ that the Program has in memory.
        leaves_arch_unset: Whether the Program names no architecture, so that it may be compiled for another GPU.
        manifest: The headers that the latest compile read.
    """

    def __init__(self, recipe: Recipe, caches: Caches) -> None:
        # The shared state refers to this compiler. Keeping that state would make a reference cycle, which would keep
        # the code in memory after the Program is closed and its Kernels are deleted.
        self._recipe = recipe._replace(shared_by_kernels={})
        self._caches = caches
        self.texts = recipe.cpp_texts()
        self.leaves_arch_unset = "arch" not in recipe.settings.fields
        self.manifest = Manifest({}, {})
        self._latest: Built | None = None

    def for_gpu(self, gpu: Arch) -> KernelCompiler:
        """Return a compiler of the same source and options for another kind of GPU."""
        return KernelCompiler(self._recipe.for_gpu(gpu), self._caches)

    def report_pch_status(self, program: Program) -> None:
        """Give the user's Program the `pch_status` of the latest compile, as if that Program had compiled."""
        if self._latest is not None:
            note_pch_status(program, self._latest)

    def compile(self, name: str) -> ObjectCode:
        """Compile for a kernel's name. If the source calls the device runtime, the result is relocatable."""
        recipe = self._recipe
        if recipe.language == "ptx" or "relocatable_device_code" in recipe.settings.values:
            return self._compile_for(name)
        try:
            return self._compile_for(name)
        except NVRTCError as error:
            if not needs_device_runtime(error):
                raise
        except (ForbiddenMiss, ToolchainError):
            # A failed compile is not stored, so a bundle or a cache may have only the relocatable build.
            with contextlib.suppress(CUDAError):
                return self._compile_relocatable(name)
            raise
        return self._compile_relocatable(name)

    def compile_ptx(self, name: str) -> bytes | None:
        """Return PTX that has the kernel, or None if neither a cache nor the compiler can give such PTX."""
        inputs = self._recipe.inputs
        if not isinstance(inputs, CompileInputs):
            return None
        inputs = inputs._replace(settings=inputs.settings.without("link_time_optimization"))
        # A symbol, or a name that lacks its namespaces, is not a valid name expression.
        for expressions in ((name,), ()):
            with contextlib.suppress(CUDAError):
                # The PTX is never loaded, so the driver's version does not matter.
                request = compile_request(inputs, "ptx", expressions, driver=None)
                return build(request.without_warnings(), INSTALLED, self._caches).result.code
        return None

    def _compile_relocatable(self, name: str) -> ObjectCode:
        """Compile as relocatable code. Later compiles, also for other GPUs, keep that option."""
        self._recipe = self._recipe.with_settings(self._recipe.settings.with_fields(relocatable_device_code=True))
        return self.compile(name)

    def _build(self, expressions: Sequence[str] = ()) -> ObjectCode:
        """Compile the Program with these name expressions, and note the headers that it read."""
        request = self._recipe.request(self._recipe.target_to_run(), expressions)
        self._latest = build(request, INSTALLED, self._caches, RunOptions(list_headers=True))
        self.manifest = self._latest.result.manifest or self.manifest
        return finish_compile(request, self._latest)

    def _compile_for(self, name: str) -> ObjectCode:
        """Compile for one kernel, and ask for its signature.

        The signature is in the result's `symbol_mapping`, so caches, bundles and pickles keep it.
        """
        if self._recipe.language != "c++" or name.startswith("_Z"):
            return self._build()
        try:
            return self._build(expressions_for_kernel(self._recipe, name))
        except NVRTCError as error:
            errors = diagnostics.errors_in(error.log)
            if not errors or any(found.file != NAME_MAP for found in errors):
                raise
            problem = errors[0].message
        except ToolchainError:
            if code := self._find_without_expressions(name):
                return code
            raise
        return self._compile_without_expressions(name, problem)

    def _find_without_expressions(self, name: str) -> ObjectCode | None:
        """Return a bundle's build that has no name expressions, if the kernel's symbol spells its parameters.

        This is for a machine that cannot compile. Return None if there is no such build.
        """
        with contextlib.suppress(ToolchainError):
            code = self._build()
            symbols = names.symbols_named(name, code.info.kernels or (), {})
            if len(symbols) == 1 and symbols[0].startswith("_Z"):
                return code
        return None

    def _compile_without_expressions(self, name: str, problem: str) -> ObjectCode:
        """Compile for a name that C++ refuses, such as a name that lacks its namespaces.

        Warn if exactly one kernel has the name, and otherwise raise. `problem` is NVRTC's error about the name.
        """
        code = None
        # Without its host code, a file of templates has no kernel, which is an error.
        with contextlib.suppress(CompileError):
            code = self._build()
        kernels = (code.info.kernels if code else None) or ()
        symbols = names.symbols_named(name, kernels, {})
        if code is not None and len(symbols) == 1:
            warn(
                f"C++ does not take '{name}' for a kernel ({problem}), which costs a compile each time. "
                f"Write its namespaces, or if it is overloaded, ask for its symbol: {names.quoted(symbols[0])}."
            )
            return code
        sentences = [f"'{name}' does not name a kernel of '{self._recipe.name}': {problem}."]
        if kernels:
            sentences.append(f"Its kernels include {names.listed(symbols or kernels)}.")
        sentences.append(next((advice for word, advice in _ADVICE.items() if word in problem), _DEFAULT_ADVICE))
        raise InputError(" ".join(sentences))


def needs_device_runtime(error: CUDAError) -> bool:
    """Detect a compile that has failed because it needs relocatable code, which a Kernel then compiles."""
    return re.search(_NEEDS_DEVICE_RUNTIME, error.log) is not None


def expressions_for_kernel(recipe: Recipe, name: str) -> list[str]:
    """Return the name expressions with which a Kernel of this name compiles C++."""
    if recipe.settings.get("std") == "c++03":
        return [name]
    return [name, nvrtc.signature_expression_for(name)]


# Detecting separate copies of a variable


class KernelGroup:
    """The Kernels that were compiled from the same source and headers, and so are meant to share their variables."""

    def __init__(self) -> None:
        self.variables = SharedVariables()
        self._members: dict[Arch | None, dict[tuple[Module, str], GroupMember]] = defaultdict(dict)
        self._lock = threading.Lock()

    def add(self, member: GroupMember, gpu: Arch | None = None) -> None:
        """Add a kernel, or raise if it would get its own copy of a variable that it has to share.

        `gpu` is None for a kernel's first build. A build for another kind of GPU is compared only with that kind's.
        """
        with self._lock:
            members = self._members[gpu]
            if (member.module, member.symbol) not in members:
                _check_separate_copies(member, members.values())
                members[member.module, member.symbol] = member


class GroupMember:
    """A kernel in a module, and the variables in global memory that it uses.

    `compile_ptx` returns the kernel's PTX, or None if there is no way to get it. That may cost a compile.
    """

    def __init__(self, name: str, module: Module, symbol: str, compile_ptx: Callable[[], bytes | None]) -> None:
        self.name = name
        self.module = module
        self.symbol = symbol
        self._compile_ptx = compile_ptx

    def is_built_with(self, other: GroupMember) -> bool:
        """Return whether this kernel's module also contains the other kernel."""
        return stable_name(other.symbol) in self.module.kernels_by_stable_name

    @functools.cached_property
    def candidates(self) -> dict[str, CubinVariable]:
        """Return the variables that the kernel may use, by stable name."""
        return global_variables_of(self.module, self.symbol)

    @functools.cached_property
    def uses(self) -> VariableUses:
        """Return which variables the kernel uses and which it may write.

        That is read from PTX. If there is no PTX, every variable that starts as zeros is assumed to be written.
        """
        ptx = self._compile_ptx()
        if uses := ptx and read_variable_uses(ptx, stable_name(self.symbol)):
            return uses
        zeroed = frozenset(name for name, variable in self.candidates.items() if _is_presumably_written(variable))
        return VariableUses(frozenset(self.candidates), written=zeroed, read_only=frozenset())


def global_variables_of(module: Module, kernel: str) -> dict[str, CubinVariable]:
    """Return the variables in global memory that a kernel's machine code may refer to, by stable name.

    Machine code does not show which variables are const, so only the plainest constants are left out.
    """
    reached = module.reached_from(kernel) - {kernel}
    # A kernel often refers to nothing, and its cubin can have hundreds of variables to read.
    variables = [module.variables[symbol] for symbol in reached if symbol in module.variables]
    return {
        stable_name(variable.symbol): variable
        for variable in variables
        if not variable.is_constant and not _is_library_constant(variable)
    }


def _check_separate_copies(new: GroupMember, earlier: Collection[GroupMember]) -> None:
    """Raise if the new kernel and a different kernel in another module would each have their own copy of a variable.

    Two instances of one template get only a warning, because a program often runs just one of its instances.
    """
    warning = None
    for other in earlier:
        if other.module is new.module or not (candidates := new.candidates.keys() & other.candidates.keys()):
            continue
        in_both = {name: new.candidates[name] for name in candidates & new.uses.used & other.uses.used}
        changing = in_both.keys() & (new.uses.written | other.uses.written)
        if names.plain_name(new.symbol) == names.plain_name(other.symbol):
            if changing and warning is None:
                warning = _explain_separate_copies(new, other, [in_both[name] for name in changing])
            continue
        # A variable with no initial value is presumably written somewhere, unless it is const or an empty struct.
        zeroed = {name for name, variable in in_both.items() if _is_presumably_written(variable) and variable.size > 1}
        changing |= zeroed - (new.uses.read_only | other.uses.read_only)
        if changing:
            raise InputError(_explain_separate_copies(new, other, [in_both[name] for name in changing]))
    if warning:
        warn(warning)


def _explain_separate_copies(new: GroupMember, other: GroupMember, variables: Collection[CubinVariable]) -> str:
    """Return the message about separate copies, with the ways to get one copy."""
    reorder = ""
    # Every compile contains the plain kernels, so they can join the compile of a template that was made first.
    if new.is_built_with(other) and not other.is_built_with(new):
        reorder = f"make the Kernel for {new.name} first if it is the only instance, or "
    return (
        f"{other.name} and {new.name} are built apart, so each gets its own copy of {list_variables(variables)}, and "
        f"neither sees what the other stores there. To share one copy, {reorder}instantiate the templates explicitly "
        "in the source. If separate copies are right, make a Program for each."
    )


def _is_library_constant(variable: CubinVariable) -> bool:
    """Detect a table of the compiler, or an empty object of a library such as a tag."""
    name = _outer_name(variable.symbol)
    return name.startswith(_COMPILER_PREFIXES) or (variable.size == 1 and name.startswith(_LIBRARY_PREFIXES))


def _is_presumably_written(variable: CubinVariable) -> bool:
    """Detect a variable of the user's that starts as zeros, and so is presumably written somewhere."""
    return variable.starts_as_zeros and not _outer_name(variable.symbol).startswith(_LIBRARY_PREFIXES)


def _outer_name(symbol: str) -> str:
    """Return a variable's C++ name, or for a static in a function, the name of that function."""
    return names.plain_name(symbol.replace("_ZZ", "_Z", 1))
