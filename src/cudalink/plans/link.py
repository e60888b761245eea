"""Requests for nvJitLink and the driver's linker."""

from typing import NamedTuple

from cudalink import object_code
from cudalink.arch import Arch, Release
from cudalink.backends.base import Job, Result
from cudalink.checks.outputs import check_output
from cudalink.errors import InputError, warn
from cudalink.formats.image import archs_of
from cudalink.formats.source import LaunchFacts, Source, parts_of
from cudalink.options.linker import DEFAULT_NAME, LinkerOptions
from cudalink.options.settings import Settings
from cudalink.plans import Override, Plan, Toolchain, arch_for, unfilled
from cudalink.plans.inherit import inherit, origin_of_link
from cudalink.plans.inputs import LinkInputs
from cudalink.plans.route import choose_route
from cudalink.typing import CompilerBackendType

# An older nvJitLink takes the first or the last of two PTX images such as compute_90 and compute_90a, and can take
# specific code for a target that has no suffix.
_RANKS_SUFFIXES_SINCE = (13, 1)


class LinkRequest(NamedTuple):
    """The `inputs` have been through `for_target`."""

    inputs: LinkInputs
    target: str
    override: Override | None = None
    expects_a_kernel: bool = True

    def plan(self, toolchain: Toolchain) -> Plan:
        inputs = self.inputs
        linkers = toolchain.linkers(self.override)
        backend = choose_route(linkers, inputs).backend
        on_driver = backend.kind is CompilerBackendType.DRIVER
        settings, warnings = inherit(inputs.settings, inputs.sources, inputs.arch, lto=inputs.lto, on_driver=on_driver)
        name = settings.fields.get("name", DEFAULT_NAME)
        sources = inputs.sources
        if not on_driver and linkers.nvjitlink and linkers.nvjitlink < _RANKS_SUFFIXES_SINCE:
            sources = tuple(_with_only_the_picked_image(source, inputs, linkers.nvjitlink) for source in sources)
        job = Job(backend, name, self.target, inputs.arch, settings, sources, inputs.lto)
        backend.check(job)
        return Plan(
            job,
            # Stored keys have a second note, which is now always empty.
            key_notes=(f"probed {linkers.nvjitlink}", ""),
            warnings=warnings,
            finished=Result(inputs.sources[0].data) if inputs.finished else None,
            guessed_nvjitlink=linkers.nvjitlink if linkers.guessed else None,
            names=inputs.names,
        )

    def check(self, plan: Plan, result: Result) -> None:
        for message in plan.warnings:
            warn(message)
        check_output(result, plan.job, expects_a_kernel=self.expects_a_kernel)

    def for_arch(self, arch: Arch, target: str) -> "LinkRequest":
        return self._replace(inputs=self.inputs._replace(arch=arch), target=target)

    def wrap(self, plan: Plan, result: Result) -> object_code.ObjectCode:
        """The result as the user gets it."""
        job = plan.job
        origin = origin_of_link(job)
        origins = () if origin is None else (origin,)
        names = plan.names or {}
        if plan.finished is None:
            facts = LaunchFacts(unfilled.after_link(job.sources, job.arch), result.dynamic_shared_users(job.arch))
        else:
            facts = job.sources[0].facts
        return object_code.make(result.code, job.target, job.name, names, _hidden_kernels(job), origins, facts)


def assembly_of(source: Source, arch: Arch, linker: Override | None = None) -> LinkRequest:
    """The link that makes a cubin of one text of PTX."""
    settings = Settings.read({"name": source.name or None}, LinkerOptions)
    return LinkRequest(LinkInputs((source,), settings, arch, {}), "cubin", linker, expects_a_kernel=False)


def _with_only_the_picked_image(source: Source, inputs: LinkInputs, release: Release) -> Source:
    """Where a suffix decides between the images of an input, leave the linker no image but the right one."""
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


def _hidden_kernels(job: Job) -> tuple[str, ...] | None:
    """The kernels in a result of LTO-IR, if those of every input are known."""
    if job.target != "ltoir" or job.settings.is_on("kernels_used"):
        return None
    kernels: set[str] = set()
    for source in job.sources:
        if source.kernels is None:
            return None
        kernels.update(source.kernels)
    return tuple(sorted(kernels))


def for_target(inputs: LinkInputs, target: str) -> LinkInputs:
    """Check the target. PTX and LTO-IR come only from LTO, so they turn it on."""
    fields = inputs.settings.fields
    if fields.get("ptx", target == "ptx") != (target == "ptx"):
        raise InputError(f"The target '{target}' contradicts ptx={fields['ptx']}. Leave the option unset.")
    if target == "cubin":
        return inputs._replace(arch=arch_for(target, inputs.arch, inputs.settings))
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
