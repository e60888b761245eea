"""The list of a source's kernels and their template parameters, which `cudalink.load` needs before it can compile.

skipping/kernel_finder.py makes the list. It is stored as JSON, in the place of the lowered name of one special name
expression, `backends.nvrtc.KERNEL_LIST`. So caches and bundles keep it like the result of any compile. That expression
has the version of this format in it, and the stored data depends on the order of the fields below.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import NamedTuple

# This matches a default that means the same wherever it is written.
LITERAL_DEFAULT = r"true|false|(- )?\d[\w.']*|((unsigned|signed|char|short|int|long|float|double|bool|void) ?)+"


class DefaultStruct(NamedTuple):
    """A struct template whose member `value` is the default of a kernel's template parameter.

    C++ cannot skip a template argument. Copying the default into a name would change its types and the namespaces that
    it searches. So this struct is added to the source, in the kernel's namespace and with the same earlier parameters.

    Attributes:
        name: The struct's name with its namespaces.
        definition: The C++ that defines the struct.
    """

    name: str
    definition: str


class TemplateParameter(NamedTuple):
    """Describes a parameter in a kernel's ``template <...>``, such as ``class T`` or ``int N = 4``.

    module/templates.py uses this description to turn a call's arrays and keywords into the template's arguments.

    Attributes:
        name: The parameter's name, or "" if it has none.
        is_type: Whether the parameter is known to be a type.
        is_pack: Whether it takes any number of arguments, as ``int... Sizes`` does.
        default: Its default as C++, or None if it has none.
        default_struct: How to get a default that is not a literal, if a later argument has to be given. See
            `DefaultStruct`. It is None for a literal, or if the default would mean something else after the source.
        value_type: The type of a parameter that is a value, such as "int" or "auto".
        enumeration: The full name of that type if it is an enumeration, to which an int has to be cast. Otherwise "".
        deduced_from: The positions of the kernel's parameters that are arrays of this type.
    """

    name: str
    is_type: bool
    is_pack: bool
    default: str | None
    default_struct: DefaultStruct | None
    value_type: str
    enumeration: str
    deduced_from: Sequence[int]


class DeclaredKernel(NamedTuple):
    """A ``__global__`` function or function template.

    Attributes:
        name: The name with its namespaces, such as "ops::scale".
        declaration: The text that messages show, such as "template <class T> ops::scale(T* x)".
        parameter_count: How many arguments a launch takes, or None if a pack makes that vary.
        template_parameters: The template's parameters. There are none for a plain kernel.
    """

    name: str
    declaration: str
    parameter_count: int | None
    template_parameters: Sequence[TemplateParameter]


class KernelList(NamedTuple):
    """The kernels that a source and the user's own headers define. Each overload is listed.

    Attributes:
        kernels: The kernels, in the order of the source.
        uses_pytorch: Whether any of PyTorch's headers is included.
        headers_digest: A digest of the contents of the user's headers, which changes when any of them is edited.
    """

    kernels: Sequence[DeclaredKernel]
    uses_pytorch: bool
    headers_digest: str

    def pack(self) -> bytes:
        """Return the list as it is stored."""
        return json.dumps(self).encode()

    @staticmethod
    def unpack(data: bytes | str) -> KernelList:
        """Return the list that `pack` stored."""
        stored_kernels, uses_pytorch, headers_digest = json.loads(data)
        kernels = [
            DeclaredKernel(name, declaration, count, list(map(_unpack_parameter, parameters)))
            for name, declaration, count, parameters in stored_kernels
        ]
        return KernelList(kernels, uses_pytorch, headers_digest)


def _unpack_parameter(fields: list[object]) -> TemplateParameter:
    parameter = TemplateParameter._make(fields)
    return parameter._replace(default_struct=parameter.default_struct and DefaultStruct._make(parameter.default_struct))
