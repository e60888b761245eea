"""Requests for nvJitLink and the driver's linker: from a Linker's inputs to a job.

A Linker first reads and checks its ObjectCodes with `read_inputs`. Each link adds a target, which gives a
`LinkRequest`. The toolchain chooses between the two linkers when the request is planned; linker.py has the rules for
that.

One input can hold several translation units, as a static library does, and one unit can hold several *images*, as a
fatbin does: the same code as a cubin, as PTX or as LTO-IR, for one architecture or more. The linker takes one image
from each unit. LTO-IR is the intermediate code for link-time optimisation (LTO), from which the link generates machine
code.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

from cudalink import object_code
from cudalink.arch import Arch, Release
from cudalink.backends.base import Job, Result
from cudalink.errors import InputError, warn
from cudalink.formats import blaming
from cudalink.formats.image import archs_of
from cudalink.formats.source import LaunchFacts, LinkPart, Source, parts_of
from cudalink.nvcc import unfilled
from cudalink.object_code import SymbolMapping
from cudalink.options.linker import DEFAULT_NAME, LinkerOptions
from cudalink.options.settings import Settings
from cudalink.plans import Built, LinkerOverride, Plan, Request, Toolchain, arch_for_target
from cudalink.plans.compile import CompileRequest
from cudalink.plans.inherit import inherit, origin_of_link
from cudalink.plans.link_checks import check_inputs, check_output
from cudalink.typing import CompilerBackendType

# An older nvJitLink takes the first or the last of two PTX images such as compute_90 and compute_90a, and can take
# specific code for a target that has no suffix.
_RANKS_SUFFIXES_SINCE = (13, 1)


class LinkInputs(NamedTuple):
    """The inputs of a link, read and checked, before a linker or a target is chosen.

    Attributes:
        sources: The inputs, without duplicates.
        settings: The checked options.
        arch: The architecture to link for.
        names: The inputs' symbol mappings together, which the result inherits.
        only_ltoir: The labels of the inputs that have nothing but LTO-IR, and so need nvJitLink.
        lto: Whether a link to a cubin uses LTO.
        finished: Whether the only input is a finished cubin, which needs no link.
        warnings: Messages about the inputs, for the caller to show.
    """

    sources: tuple[Source, ...]
    settings: Settings
    arch: Arch
    names: SymbolMapping
    only_ltoir: tuple[str, ...] = ()
    lto: bool = False
    finished: bool = False
    warnings: Sequence[str] = ()


class LinkRequest(NamedTuple):
    """A request to link code, or to assemble PTX.

    Attributes:
        inputs: The inputs, as `inputs_for_target` returned them.
        target: "cubin", "ptx" or "ltoir".
        override: The linker that the user named, if any.
        expects_a_kernel: Whether a result that has no kernel deserves a warning.
    """

    inputs: LinkInputs
    target: str
    override: LinkerOverride | None = None
    expects_a_kernel: bool = True

    def plan(self, toolchain: Toolchain) -> Plan:
        """Return the plan for the linker that the toolchain chooses. Raise if no linker can do this link."""
        inputs = self.inputs
        linker = toolchain.choose_linker(inputs, self.override)
        on_driver = linker.backend.kind is CompilerBackendType.DRIVER
        settings, warnings = inherit(inputs.settings, inputs.sources, inputs.arch, lto=inputs.lto, on_driver=on_driver)
        sources = inputs.sources
        if not on_driver and linker.nvjitlink and linker.nvjitlink < _RANKS_SUFFIXES_SINCE:
            sources = tuple(_with_only_the_picked_image(source, inputs, linker.nvjitlink) for source in sources)
        name = settings.fields.get("name", DEFAULT_NAME)
        job = Job(linker.backend, name, self.target, inputs.arch, settings, sources, inputs.lto)
        linker.backend.check(job)
        return Plan(
            job,
            # The empty note has to stay. Removing it would change the key of every link that users have cached.
            key_notes=(f"probed {linker.nvjitlink}", ""),
            warnings=warnings,
            finished=Result(inputs.sources[0].data) if inputs.finished else None,
            guessed_nvjitlink=linker.nvjitlink if linker.is_guess else None,
        )

    def check(self, plan: Plan, result: Result) -> None:
        """Raise if the linker has dropped or misplaced code without saying so, and show the plan's warnings."""
        for message in plan.warnings:
            warn(message)
        check_output(result, plan.job, expects_a_kernel=self.expects_a_kernel)

    def for_arch(self, arch: Arch, target: str) -> "LinkRequest":
        """Return the same request for another architecture and target."""
        return self._replace(inputs=self.inputs._replace(arch=arch), target=target)

    def only_assembles_served_ptx(self) -> bool:
        """Return whether the only input is PTX that came from a bundle."""
        first, *others = self.inputs.sources
        return not others and first.kind == "ptx" and first.served is not None

    def wrap(self, built: Built) -> object_code.ObjectCode:
        """Return the result as an ObjectCode, which remembers what a later link or launch has to know about it."""
        job, result = built.plan.job, built.result
        origin = origin_of_link(job)
        origins = () if origin is None else (origin,)
        if built.plan.finished is None:
            facts = LaunchFacts(
                unfilled.variables_after_link(job.sources, job.arch), result.dynamic_shared_users(job.arch)
            )
        else:
            facts = job.sources[0].facts
        # The link that was built may have other inputs than this request, and so other symbols.
        assert isinstance(built.request, LinkRequest)
        names = built.request.inputs.names
        kernels = _kernels_in_ltoir(job)
        return object_code.make(
            result.code, job.target, job.name, names, kernels, origins, facts, built.served, built.report_later()
        )


def leaves_arch_unset(request: Request) -> TypeGuard[CompileRequest | LinkRequest]:
    """Return whether a compile or a link names no architecture, so that any code that the GPU can run will do."""
    return isinstance(request, CompileRequest | LinkRequest) and "arch" not in request.inputs.settings.fields


def assembly_request(ptx: Source, arch: Arch, override: LinkerOverride | None) -> LinkRequest:
    """Return the link that makes a cubin of one text of PTX."""
    settings = Settings.read({"name": ptx.name or None}, LinkerOptions)
    return LinkRequest(LinkInputs((ptx,), settings, arch, {}), "cubin", override, expects_a_kernel=False)


def read_inputs(sources: tuple[Source, ...], names: SymbolMapping, settings: Settings, arch: Arch) -> LinkInputs:
    """Check the inputs of a link for `arch`, and decide whether the link uses LTO."""
    only_ltoir = tuple(part.label for part in parts_of(sources) if _has_only_ltoir(part, arch))
    lto = _decide_lto(sources, settings, arch, only_ltoir)
    warnings = []
    if settings.fields.get("link_time_optimization") and not lto:
        warnings.append(
            "link_time_optimization=True, but no input carries LTO-IR, so this links without LTO. "
            "Compile the inputs to 'ltoir' to get it."
        )
    finished = _is_finished_cubin(sources) and not settings.is_on("incremental")
    if not finished:
        warnings += check_inputs(sources, arch, lto=lto)
    elif problem := LinkPart(sources[0], sources[0].units[0]).wrong_arch(arch):
        raise InputError(problem)
    settings = _lower_kernels_used(settings, names)
    return LinkInputs(sources, settings, arch, names, only_ltoir, lto, finished, warnings)


def inputs_for_target(inputs: LinkInputs, target: str) -> LinkInputs:
    """Return the inputs as a link to this target needs them. Raise if the inputs or the options forbid the target.

    A linker can give PTX or LTO-IR only through LTO, so those targets turn LTO on.
    """
    fields = inputs.settings.fields
    if fields.get("ptx", target == "ptx") != (target == "ptx"):
        raise InputError(f"The target '{target}' contradicts ptx={fields['ptx']}. Leave the option unset.")
    if target == "cubin":
        return inputs._replace(arch=arch_for_target(target, inputs.arch, inputs.settings))
    if target == "ltoir" and "arch" not in fields:
        # nvJitLink takes a virtual architecture only for PTX.
        inputs = inputs._replace(arch=inputs.arch.as_real())
    for part in parts_of(inputs.sources):
        has_ltoir = part.unit.has_ltoir(inputs.arch)
        if has_ltoir is False or (has_ltoir is None and not inputs.lto):
            raise InputError(
                f"Linking to '{target}' needs LTO-IR in every input, and {part.label} has none. "
                "Link to 'cubin', or compile that input's C++ or NVVM IR source to 'ltoir'."
            )
    if fields.get("link_time_optimization") is False:
        raise InputError(f"The target '{target}' contradicts link_time_optimization=False. Leave the option unset.")
    if inputs.lto:
        return inputs
    return inputs._replace(settings=inputs.settings.with_fields(link_time_optimization=True), lto=True)


def implied_arch(sources: Sequence[Source], default: Arch) -> Arch:
    """Return the architecture for a link that names none: `default`, with the suffix of the inputs' best images.

    A GPU runs the code that is specific to it where an input has both kinds, so a link for that GPU does the same.
    """
    arch = default
    for part in parts_of(sources):
        if not any(image.arch and image.arch.suffix for image in part.unit.images):
            continue
        if default.suffix and part.unit.pick(default, lto=True):
            # CUDALINK_ARCH has chosen the suffix, and this input needs no other.
            continue
        for lto in (False, True):
            image = part.unit.pick(default.as_specific(), lto=lto)
            if image is not None and image.arch is not None:
                arch = max(arch, default._replace(suffix=image.arch.suffix), key=Arch.order)
    return arch


def newest_arch(sources: Sequence[Source]) -> Arch | None:
    """Return the newest GPU among the units that were built for just one GPU, with no suffix."""
    numbers: set[int] = set()
    for part in parts_of(sources):
        built_for = {image.arch.number for image in part.unit.images if image.arch}
        if len(built_for) == 1 and not (part.unit.whole_program and part.source.kind == "library"):
            numbers |= built_for
    return Arch(max(numbers)) if numbers else None


def _has_only_ltoir(part: LinkPart, arch: Arch) -> bool:
    if part.source.kind == "ltoir":
        return True
    with blaming(part.label):
        return bool(part.unit.has_ltoir(arch)) and not part.unit.has_plain_code(arch)


def _decide_lto(sources: Sequence[Source], settings: Settings, arch: Arch, only_ltoir: tuple[str, ...]) -> bool:
    """Return whether to link with LTO. It can change which definition wins, so it has to be asked for or needed."""
    asked = settings.fields.get("link_time_optimization")
    if only_ltoir and asked is False:
        raise InputError(
            f"{only_ltoir[0]} carries LTO-IR and no other code for {arch}, but link_time_optimization=False. "
            "Leave the option unset, or compile that input without LTO."
        )
    if only_ltoir:
        return True
    # An input that cannot be read may hold LTO-IR, so the user's word is taken.
    return bool(asked) and any(part.unit.has_ltoir(arch) is not False for part in parts_of(sources))


def _is_finished_cubin(sources: Sequence[Source]) -> bool:
    """Return whether the only input is a cubin that has been linked already."""
    if len(sources) != 1 or sources[0].kind != "cubin":
        return False
    return sources[0].units[0].images[0].relocatable is False


def _lower_kernels_used(settings: Settings, names: SymbolMapping) -> Settings:
    """Replace each template's name expression by its mangled name, which is what the linker matches."""
    if "kernels_used" not in settings.fields:
        return settings
    lowered = {_text(key): _text(value) for key, value in names.items() if "<" in _text(key)}
    return settings.with_fields(kernels_used=tuple(lowered.get(name, name) for name in settings.fields["kernels_used"]))


def _text(name: str | bytes) -> str:
    if isinstance(name, str):
        return name
    return name.decode("utf-8", "replace")


def _with_only_the_picked_image(source: Source, inputs: LinkInputs, release: Release) -> Source:
    """Return the input with only the image that should be linked, if its images differ in a suffix such as "a"."""
    if len(source.units) != 1 or source.kind == "library":
        return source
    (unit,) = source.units
    if unit.whole_program or len(unit.images) == 1 or not any(arch.suffix for arch in archs_of(unit.images)):
        return source
    image = unit.pick(inputs.arch, lto=inputs.lto)
    if image is None:
        return source
    # nvJitLink 12.9 takes an older cubin of the target's family only outside a fatbin, and 13.0 only inside one.
    if release[0] == 12 and (cubin := image.machine_code()):
        return source._replace(kind="cubin", data=cubin)
    return source._replace(kind="fatbin", data=image.as_fatbin() or source.data)


def _kernels_in_ltoir(job: Job) -> tuple[str, ...] | None:
    """Return the kernels of a result in LTO-IR, which cannot be read from it, if those of every input are known."""
    if job.target != "ltoir" or job.settings.is_on("kernels_used"):
        return None
    kernels: set[str] = set()
    for source in job.sources:
        if source.kernels is None:
            return None
        kernels.update(source.kernels)
    return tuple(sorted(kernels))
