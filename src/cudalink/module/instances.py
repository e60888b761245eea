"""A kernel's name in a source, and the instances that the name stands for. Both kinds of public kernel use these."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from cudalink.errors import InputError
from cudalink.formats import names
from cudalink.formats.kernel_list import DeclaredKernel, KernelList
from cudalink.kernel.kernel import Kernel, KernelLauncher, launcher_of
from cudalink.module.source import ModuleSource
from cudalink.module.templates import InstanceName, Template, literal_value


class KernelFamily:
    """All the instances of one kernel of a source. The declaration is not looked up until it is needed.

    Attributes:
        source: The module's source.
        name: The name that the user has asked for, which may lack its namespaces.
    """

    def __init__(self, source: ModuleSource, name: str) -> None:
        self.source = source
        self.name = name

    @functools.cached_property
    def template(self) -> Template:
        """Return the kernel's declaration."""
        kernel_list = self.source.kernel_list()
        return Template(find_declared(kernel_list, self.name, self.source.name), uses_pytorch=kernel_list.uses_pytorch)

    def instance_for(self, arguments: Sequence[object] | None, settings: Mapping[str, Any]) -> Instance:
        """Return the instance for a call, as `Template.instance_for` names it."""
        return Instance(self, self.template.instance_for(arguments, settings))


class Instance:
    """An instance of a template, which is compiled when it is first needed.

    Attributes:
        name: The instance's name expression and settings.
    """

    def __init__(self, family: KernelFamily, name: InstanceName) -> None:
        self._family = family
        self.name = name

    def kernel(self) -> Kernel:
        """Return the instance's Kernel. If the compiler refuses the template's arguments, show the template."""
        try:
            return self._family.source.kernel(self.name.expression)
        except InputError as error:
            raise self._family.template.error(str(error).removesuffix(".")) from None

    @functools.cached_property
    def launcher(self) -> KernelLauncher:
        """Return the launcher of the instance's Kernel."""
        return launcher_of(self.kernel())

    @functools.cached_property
    def settings(self) -> Mapping[str, Any]:
        """Return the value of every named parameter. The value of an expression is read from the symbol."""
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
    # Overloads that differ only in a constraint, such as an enable_if, are called alike. The compiler picks one.
    if found and len(set(map(_way_of_calling, found))) == 1 and (len(found) == 1 or found[0].template_parameters):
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


def _way_of_calling(kernel: DeclaredKernel) -> Hashable:
    """Return all that decides which name a call of this kernel gets."""
    named = [(position, found) for position, found in enumerate(kernel.template_parameters) if found.name]
    return kernel.name, kernel.parameter_count, repr(named)
