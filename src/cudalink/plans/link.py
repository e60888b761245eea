"""Plans for nvJitLink and the driver's linker."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cudalink import object_code
from cudalink.arch import Release
from cudalink.backends.base import Job, Result
from cudalink.checks.outputs import check_output
from cudalink.errors import InputError
from cudalink.formats.source import parts_of
from cudalink.options.linker import DEFAULT_NAME
from cudalink.plans import Plan, read_target, require_real_arch
from cudalink.plans.request import LinkRequest
from cudalink.plans.route import Route


@dataclass(eq=False, repr=False, kw_only=True)
class LinkPlan(Plan):
    """`names` is the symbol mapping of the result."""

    names: dict[Any, Any]

    def check(self, result: Result) -> None:
        check_output(result.code, self.job)

    def wrap(self, result: Result) -> object_code.ObjectCode:
        return object_code.make(result.code, self.job.target, self.job.name, self.names, self._hidden_kernels())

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


def plan_link(request: LinkRequest, route: Route, nvjitlink: Release | None, target_type: object) -> LinkPlan:
    """`nvjitlink` is the release that the route rests on."""
    target = read_target(target_type, ("cubin", "ptx", "ltoir"), "a link")
    _check_target(request, target)
    name = request.settings.fields.get("name", DEFAULT_NAME)
    job = Job(route.backend, name, target, request.arch, request.settings, request.sources, request.lto)
    route.backend.check(job)
    fallback = job._replace(lto=False) if _is_lto_optional(request, target) else None
    return LinkPlan(
        job,
        fallback=fallback,
        ready=Result(request.sources[0].data) if request.finished else None,
        key_notes=(f"probed {nvjitlink}", "LTO optional" if fallback else ""),
        names=request.names,
    )


def _check_target(request: LinkRequest, target: str) -> None:
    ptx = request.settings.fields.get("ptx")
    if ptx is not None and ptx != (target == "ptx"):
        raise InputError(f"The target '{target}' contradicts ptx={ptx}. Leave the option unset.")
    require_real_arch(request.arch, target)
    if target == "cubin":
        return
    for part in parts_of(request.sources):
        if not request.lto or part.unit.has_ltoir(request.arch) is False:
            raise InputError(
                f"Linking to '{target}' needs LTO-IR in every input, and {part.label} has none. "
                "Compile it to 'ltoir', or link to 'cubin'."
            )


def _is_lto_optional(request: LinkRequest, target: str) -> bool:
    """Whether nobody asked for LTO, and every input could be linked without it."""
    if not request.lto or target != "cubin" or "link_time_optimization" in request.settings.fields:
        return False
    return all(part.unit.has_plain_code(request.arch) for part in parts_of(request.sources))
