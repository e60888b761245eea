"""Requests for nvFatbin, which packs several builds of one program into a fatbin."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from cudalink import object_code
from cudalink.arch import Arch
from cudalink.backends.base import Job, Result
from cudalink.errors import InputError
from cudalink.formats import NOUNS
from cudalink.formats.source import Source, joined_facts
from cudalink.object_code import ObjectCode, SymbolMapping
from cudalink.options.linker import LinkerOptions
from cudalink.options.settings import Settings
from cudalink.plans import Built, Plan, ServedCode, Toolchain

if TYPE_CHECKING:
    from cudalink.backends.nvfatbin import Packing


class FatbinRequest(NamedTuple):
    """A request to pack cubins, PTX and LTO-IR into a fatbin.

    Attributes:
        sources: The images to pack.
        names: The symbol mapping of the images.
        packing: nvFatbin's flags.
    """

    sources: tuple[Source, ...]
    names: SymbolMapping
    packing: Packing

    @property
    def target(self) -> str:
        """The kind of code that is wanted."""
        return "fatbin"

    def plan(self, toolchain: Toolchain) -> Plan:
        """Return the plan, which is the same for every toolchain. Raise if a fatbin cannot hold all the images."""
        from cudalink.backends.nvfatbin import NvFatbin

        archs = _read_archs(self.sources)
        settings = Settings.read(None, LinkerOptions)
        return Plan(
            Job(NvFatbin(self.packing, archs), self.sources[0].name, "fatbin", archs[0], settings, self.sources)
        )

    def check(self, plan: Plan, result: Result) -> None:
        """Accept every result, because nvFatbin only copies the images."""

    def wrap(self, built: Built) -> ObjectCode:
        """Return the fatbin as an ObjectCode, which remembers all that its images remembered."""
        origins = tuple(origin for source in self.sources for origin in source.origins)
        facts = joined_facts(source.facts for source in self.sources)
        # If a link refuses an image that came from a bundle, the fatbin can be packed again with other code.
        served = ServedCode(self) if any(source.served for source in self.sources) else None
        name = built.plan.job.name
        return object_code.make(
            built.result.code, "fatbin", name, self.names, None, origins, facts, served, built.report_later()
        )


def _read_archs(sources: Sequence[Source]) -> tuple[Arch, ...]:
    """Return the architecture of each image. Raise for an input that is no single image, or that another duplicates."""
    archs = []
    first_with_role: dict[str, Source] = {}
    for source in sources:
        noun = NOUNS[source.kind]
        if source.kind not in ("cubin", "ptx", "ltoir"):
            raise InputError(f"{source.label} is {noun}; a fatbin is made from cubins, PTX and LTO-IR.")
        arch = source.units[0].images[0].arch
        if arch is None:
            raise InputError(f"The architecture of {source.label} cannot be read, and a fatbin has to record it.")
        role = f"{noun} for {arch}"
        first = first_with_role.setdefault(role, source)
        if first is not source:
            raise InputError(
                f"{first.label} and {source.label} are both {role}, and only one would ever be loaded: "
                "a fatbin holds alternatives. Join different code with a Linker first."
            )
        archs.append(arch)
    return tuple(archs)
