"""make_fatbin."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cudalink import object_code
from cudalink.arch import Arch
from cudalink.backends.base import NativeFailure, Result
from cudalink.bundles import active_spools
from cudalink.cache.key import Asked
from cudalink.errors import InputError, LinkError
from cudalink.formats import NOUNS
from cudalink.formats.source import Source, joined_facts
from cudalink.pipeline import link_inputs
from cudalink.pipeline.caches import CacheArgument, Caches, resolve_caches
from cudalink.toolchain import libraries

if TYPE_CHECKING:
    from cudalink.backends.nvfatbin import Packing


def make_fatbin(*object_codes: object_code.ObjectCode, cache: CacheArgument = None) -> object_code.ObjectCode:
    """Pack cubins, PTX and LTO-IR of one program, built for several architectures, into a fatbin. Needs no GPU.

    `cache` is as for `Program.compile`, but only its bundles are asked.
    """
    from cudalink.backends.nvfatbin import Packing

    if not object_codes:
        raise InputError("At least one ObjectCode must be given to make_fatbin.")
    return pack([object_code.coerce(code) for code in object_codes], resolve_caches(cache), Packing())


def pack(codes: Sequence[object_code.ObjectCode], caches: Caches, packing: Packing) -> object_code.ObjectCode:
    sources = object_code.read_sources(codes)
    archs = _archs(sources)
    packed = _find_or_pack(sources, archs, caches, packing)
    link_inputs.remember_fatbin(packed, sources, functools.partial(_pack, archs=archs, packing=packing))
    origins = tuple(origin for source in sources for origin in source.origins)
    facts = joined_facts(source.facts for source in sources)
    names = object_code.merged_names(codes)
    return object_code.make(packed, "fatbin", codes[0].name, names, origins=origins, facts=facts)


def _find_or_pack(sources: Sequence[Source], archs: list[Arch], caches: Caches, packing: Packing) -> bytes:
    """A fatbin is quick to make and is never cached, but a machine with a bundle may have no nvFatbin."""
    from cudalink.bundles import matching, recording
    from cudalink.bundles.search import Question
    from cudalink.cache import misses

    as_in_0_3 = asked = Asked("nvFatbin", "fatbin", [*packing.flags, *packing.ptx_flags], sources)
    # 0.2.0 stored no flags with PTX.
    as_in_0_2 = asked._replace(flags=list(packing.flags)) if packing.ptx_flags else None
    command_lines = list(map(packing.command_line, sources))
    if set(command_lines) - {"", " ".join(packing.ptx_flags)}:
        asked = asked._replace(flags=[*asked.flags, *command_lines])
    question = Question(asked, as_in_0_2=as_in_0_2)
    why_not = functools.partial(matching.explain, caches.bundles, question)
    # A recording packs anew if it can, or else it would copy what is stale.
    bundles = () if active_spools() and libraries.locate("nvfatbin") else caches.bundles
    answer = matching.ask(bundles, question)
    if answer is None and asked != as_in_0_3 and bundles and not libraries.locate("nvfatbin"):
        # The fatbin that 0.3.0 recorded lacks the options of its inputs, so it serves only where none can be packed.
        answer = matching.ask(bundles, Question(as_in_0_3))
    matching.count(bundles, served_by=answer and answer.bundle)
    if answer:
        result, builds = answer.found.result, []
    else:
        if bundles:
            misses.report(sources[0].name, why_not)
        with matching.saying_what_differed(sources[0].name, why_not):
            result = Result(_pack(sources, archs, packing))
        builds = [libraries.require("nvfatbin").build]
    if active_spools():
        result = recording.record(asked, None, result, builds)
    return result.code


def _pack(sources: Sequence[Source], archs: list[Arch], packing: Packing) -> bytes:
    from cudalink.backends import nvfatbin

    try:
        return nvfatbin.pack(sources, archs, packing)
    except NativeFailure as failure:
        what = " ".join(packing.flags) or "the inputs"
        if failure.culprit is not None:
            what = sources[failure.culprit].label
        raise LinkError(
            f"nvFatbin ({libraries.load('nvfatbin')}) refused {what}: {failure.name}. "
            "Check that it is at least as new as the compiler."
        ) from None


def _archs(sources: Sequence[Source]) -> list[Arch]:
    """The architecture of each input, once it is clear that a fatbin can hold them all."""
    archs = []
    owners: dict[str, Source] = {}
    for source in sources:
        noun = NOUNS[source.kind]
        if source.kind not in ("cubin", "ptx", "ltoir"):
            raise InputError(f"{source.label} is {noun}; a fatbin is made from cubins, PTX and LTO-IR.")
        arch = source.units[0].images[0].arch
        if arch is None:
            raise InputError(f"The architecture of {source.label} cannot be read, and a fatbin has to record it.")
        role = f"{noun} for {arch}"
        first = owners.setdefault(role, source)
        if first is not source:
            raise InputError(
                f"{first.label} and {source.label} are both {role}, and only one would ever be loaded: "
                "a fatbin holds alternatives. Join different code with a Linker first."
            )
        archs.append(arch)
    return archs
