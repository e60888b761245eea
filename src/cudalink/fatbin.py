"""`make_fatbin`: pack builds for several GPUs into one file, from which the driver picks the build that it can run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cudalink import object_code
from cudalink.errors import InputError
from cudalink.linker import INSTALLED
from cudalink.object_code import ObjectCode
from cudalink.pipeline import build
from cudalink.pipeline.caches import CacheArgument, Caches, resolve_caches

if TYPE_CHECKING:
    from cudalink.backends.nvfatbin import Packing


def make_fatbin(*object_codes: ObjectCode, cache: CacheArgument = None) -> ObjectCode:
    """Pack several builds of one program into a fatbin. This needs nvFatbin, but no GPU.

    Args:
        *object_codes: Cubins, PTX and LTO-IR. They are alternatives, so no two may have the same kind and architecture.
            To join different code, use a `Linker`.
        cache: The same as for `Program.compile`, but only its bundles are searched.

    Returns:
        An ObjectCode whose `code_type` is "fatbin", with the name of the first input.

    Raises:
        InputError: There is no input, an input is of another kind, or two inputs are for the same purpose.
        LinkError: nvFatbin refused an input.
        ToolchainError: nvFatbin is not installed, and no bundle has this fatbin.

    Example:
        >>> source = 'extern "C" __global__ void fill(int *out) { *out = 1; }'
        >>> cubins = [Program(source, "c++", ProgramOptions(arch=arch)).compile("cubin") for arch in (80, 90)]
        >>> make_fatbin(*cubins).info.archs
        ('sm_80', 'sm_90')
    """
    from cudalink.backends.nvfatbin import Packing

    if not object_codes:
        raise InputError("At least one ObjectCode must be given to make_fatbin.")
    return pack([object_code.coerce(code) for code in object_codes], resolve_caches(cache), Packing())


def pack(codes: Sequence[ObjectCode], caches: Caches, packing: Packing) -> ObjectCode:
    """Return a fatbin of the codes. Unlike `make_fatbin`, this takes flags for nvFatbin, as the command line does."""
    from cudalink.plans.fatbin import FatbinRequest

    request = FatbinRequest(object_code.read_sources(codes), object_code.merged_names(codes), packing)
    # Packing is quicker than a lookup, so no store keeps a fatbin. Bundles do, for machines that have no nvFatbin.
    return request.wrap(build(request, INSTALLED, Caches(bundles=caches.bundles)))
