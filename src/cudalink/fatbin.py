"""make_fatbin."""

from __future__ import annotations

from cudalink import object_code
from cudalink.backends.job import NativeFailure
from cudalink.checks.inputs import read_inputs
from cudalink.errors import InputError, LinkError
from cudalink.formats import NOUNS
from cudalink.toolchain import libraries


def make_fatbin(*object_codes: object_code.ObjectCode) -> object_code.ObjectCode:
    """Pack cubins, PTX and LTO-IR of one program, built for several architectures, into a fatbin. Needs no GPU."""
    from cudalink.backends import nvfatbin

    if not object_codes:
        raise InputError("At least one ObjectCode must be given to make_fatbin.")
    codes = [object_code.coerce(code) for code in object_codes]
    inputs = read_inputs(codes)
    images = []
    owners: dict[object, str] = {}
    for item in inputs:
        kind = item.source.kind
        if kind not in ("cubin", "ptx", "ltoir"):
            raise InputError(f"{item.label} is {NOUNS[kind]}; a fatbin is made from cubins, PTX and LTO-IR.")
        arch = item.units[0].images[0].arch
        if arch is None:
            raise InputError(f"The architecture of {item.label} cannot be read, and a fatbin has to record it.")
        if (kind, arch) in owners:
            raise InputError(
                f"{owners[kind, arch]} and {item.label} are both {NOUNS[kind]} for {arch}, and only one would ever be "
                "loaded: a fatbin holds alternatives. Join different code with a Linker first."
            )
        owners[kind, arch] = item.label
        images.append((item.source, arch))
    try:
        packed = nvfatbin.pack(images)
    except NativeFailure as failure:
        what = "the inputs" if failure.culprit is None else inputs[failure.culprit].label
        raise LinkError(
            f"nvFatbin ({libraries.load('nvfatbin')}) refused {what}: {failure.name}. "
            "Check that it is at least as new as the compiler."
        ) from None
    names = object_code.merged_names(codes)
    return object_code.wrap(packed, "fatbin", codes[0].name, names)
