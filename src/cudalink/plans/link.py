"""Plans for nvJitLink and the driver's linker."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cudalink import object_code
from cudalink.arch import Release
from cudalink.backends.base import Job, Result
from cudalink.backends.nvjitlink import NvJitLink
from cudalink.checks.outputs import check_output
from cudalink.errors import InputError, warn
from cudalink.formats.source import parts_of
from cudalink.options.linker import DEFAULT_NAME
from cudalink.plans import Plan, require_real_arch
from cudalink.plans.inherit import inherit, origin_of_link
from cudalink.plans.request import LinkRequest
from cudalink.plans.route import Route
from cudalink.typing import CompilerBackendType

# The flags of this release are in the keys of stored bundles, so it must never change.
_RELEASE_IN_BUNDLES = (13, 5)


@dataclass(eq=False, repr=False, kw_only=True)
class LinkPlan(Plan):
    """`names` is the symbol mapping of the result, and `warnings` are about its options."""

    names: dict[Any, Any]
    warnings: list[str]
    expects_a_kernel: bool

    def check(self, result: Result) -> None:
        for message in self.warnings:
            warn(message)
        check_output(result.code, self.job, expects_a_kernel=self.expects_a_kernel)

    def wrap(self, result: Result) -> object_code.ObjectCode:
        job = self.job
        origin = origin_of_link(job)
        origins = () if origin is None else (origin,)
        return object_code.make(result.code, job.target, job.name, self.names, self._hidden_kernels(), origins)

    def _hidden_kernels(self) -> tuple[str, ...] | None:
        """The kernels in a result of LTO-IR, if those of every input are known."""
        job = self.job
        if job.target != "ltoir" or job.settings.is_on("kernels_used"):
            return None
        kernels: set[str] = set()
        for source in job.sources:
            if source.kernels is None:
                return None
            kernels.update(source.kernels)
        return tuple(sorted(kernels))


def for_target(request: LinkRequest, target: str) -> LinkRequest:
    """Check the target. PTX and LTO-IR come only from LTO, so the request for them asks for it."""
    fields = request.settings.fields
    if fields.get("ptx", target == "ptx") != (target == "ptx"):
        raise InputError(f"The target '{target}' contradicts ptx={fields['ptx']}. Leave the option unset.")
    require_real_arch(request.arch, target)
    if target == "cubin":
        return request
    for part in parts_of(request.sources):
        has_ltoir = part.unit.has_ltoir(request.arch)
        if has_ltoir is False or (has_ltoir is None and not request.lto):
            raise InputError(
                f"Linking to '{target}' needs LTO-IR in every input, and {part.label} has none. "
                "Link to 'cubin', or compile that input's C++ or NVVM IR source to 'ltoir'."
            )
    if fields.get("link_time_optimization") is False:
        raise InputError(f"The target '{target}' contradicts link_time_optimization=False. Leave the option unset.")
    if request.lto:
        return request
    return request._replace(settings=request.settings.with_fields(link_time_optimization=True), lto=True)


def plan_portable_link(request: LinkRequest, target: str, expects_a_kernel: bool) -> LinkPlan:
    """The link as a bundle knows it, whichever linker made it."""
    return plan_link(
        request, Route(NvJitLink(_RELEASE_IN_BUNDLES), "a bundle is asked"), None, target, expects_a_kernel
    )


def plan_link(
    request: LinkRequest, route: Route, nvjitlink: Release | None, target: str, expects_a_kernel: bool = True
) -> LinkPlan:
    """`request` has been through `for_target`, and `nvjitlink` is the release that the route rests on."""
    on_driver = route.backend.kind is CompilerBackendType.DRIVER
    settings, warnings = inherit(request.settings, request.sources, request.arch, lto=request.lto, on_driver=on_driver)
    name = settings.fields.get("name", DEFAULT_NAME)
    job = Job(route.backend, name, target, request.arch, settings, request.sources, request.lto)
    route.backend.check(job)
    return LinkPlan(
        job,
        ready=Result(request.sources[0].data) if request.finished else None,
        # Stored keys have a second note, which is now always empty.
        key_notes=(f"probed {nvjitlink}", ""),
        names=request.names,
        warnings=warnings,
        expects_a_kernel=expects_a_kernel,
    )
