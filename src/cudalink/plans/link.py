"""Plans for nvJitLink and the driver's linker."""

from __future__ import annotations

from cudalink import object_code
from cudalink.arch import Arch, Release, dotted, parse_arch
from cudalink.backends import nvjitlink_runner
from cudalink.backends.job import Job, NativeFailure, Result
from cudalink.checks import inputs as checks
from cudalink.checks.outputs import check_output, left_undefined
from cudalink.errors import InputError, ToolchainError, warn
from cudalink.options import linker as options
from cudalink.plans import Plan, read_target, require_real_arch
from cudalink.records import Frozen
from cudalink.toolchain import driver, probe

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from cudalink.formats.image import Unit
    from cudalink.options.values import Values

_INCREMENTAL_SINCE, _LTOIR_OUTPUT_SINCE = (13, 2), (13, 3)
_TAKES_NEWER_CUBINS = (12, 9)


class Request(Frozen):
    """A link whose inputs have been read and checked, before a backend or a target is chosen.

    `with_ltoir` labels the inputs that carry LTO-IR, and `finished` marks a lone cubin that needs no link.
    """

    inputs: tuple[checks.Input, ...]
    values: Values
    arch: Arch
    names: dict[Any, Any]
    with_ltoir: tuple[str, ...]
    lto: bool
    finished: bool

    @property
    def kernels_used(self) -> list[str]:
        extra = (flag.partition("=") for flag in self.values.get("extra_flags", ()))
        return [*self.values.get("kernels_used", ()), *(value for name, _, value in extra if name == "-kernels-used")]


def make_request(codes: Sequence[object_code.ObjectCode], values: Values) -> Request:
    inputs = checks.read_inputs(codes)
    arch = parse_arch(values["arch"]) if "arch" in values else driver.default_arch() or checks.arch_of(inputs)
    if arch is None:
        raise InputError(f"The inputs do not settle on one architecture. {driver.NO_ARCH}")
    carried = [(item.label, checks.has_ltoir(unit, arch)) for item, unit in checks.each_unit(inputs)]
    carried += [(item.label, True) for item in inputs if item.source.kind == "ltoir"]
    with_ltoir = tuple(dict.fromkeys(label for label, has in carried if has))
    asked = values.get("link_time_optimization")
    if with_ltoir and asked is False:
        raise InputError(
            f"{with_ltoir[0]} carries LTO-IR, but link_time_optimization=False. "
            "Leave the option unset, or compile that input without LTO."
        )
    lto = bool(with_ltoir or (asked and any(has is None for _, has in carried)))
    finished = checks.is_finished_cubin(inputs) and not values.get("incremental")
    if not finished:
        checks.check_inputs(inputs, arch, lto=lto)
    elif problem := checks.wrong_arch(inputs[0], inputs[0].units[0], arch):
        raise InputError(problem)
    names = object_code.merged_names(codes)
    if "kernels_used" in values:
        lowered = {_text(key): _text(value) for key, value in names.items() if "<" in _text(key)}
        values = {**values, "kernels_used": tuple(lowered.get(name, name) for name in values["kernels_used"])}
    return Request(inputs, values, arch, names, with_ltoir, lto, finished)


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode("utf-8", "replace")


def driver_can_rescue(request: Request, nvjitlink: Release, installed: Release | None) -> bool:
    """Whether nvJitLink is too old for an input or for the architecture, and the driver is not."""
    if installed is None or installed <= nvjitlink or request.lto or options.refused_by_driver(request.values):
        return False
    images = [image for _, unit in checks.each_unit(request.inputs) if (image := unit.pick(request.arch, lto=False))]
    needs = [(request.arch.introduced, "arch"), *((image.needs, image.kind) for image in images if image.needs)]
    too_new = [
        kind for release, kind in needs if release > nvjitlink and (kind, nvjitlink) != ("cubin", _TAKES_NEWER_CUBINS)
    ]
    return bool(too_new) and all(release <= installed for release, _ in needs)


def check_backend(request: Request, backend: str, why: str) -> None:
    """Refuse or warn about the options that this backend cannot honour. `why` says how it came to be chosen."""
    if request.values.get("link_time_optimization") and not request.lto:
        warn(
            "link_time_optimization=True, but no input carries LTO-IR, so this links without LTO. "
            "Compile the inputs to 'ltoir' to get it."
        )
    if backend == "driver":
        if refused := options.refused_by_driver(request.values):
            raise InputError(
                f"The option {', '.join(refused)} is not supported by the driver's linker, in use because {why}. "
                "Leave it out, or link with nvJitLink."
            )
        if ignored := options.ignored_by_driver(request.values):
            warn(f"The driver's linker ignores {', '.join(ignored)}. It is in use because {why}.", DeprecationWarning)


class LinkPlan(Plan):
    """`nvjitlink` is the probe's answer. `without_lto` is tried if LTO, which nobody asked for, fails."""

    request: Request
    nvjitlink: Release | None
    without_lto: Job | None = None

    def surroundings(self) -> tuple[str, ...]:
        return f"probed {self.nvjitlink}", "LTO optional" if self.without_lto else ""

    def uncacheable(self) -> str | None:
        return "a finished cubin needs no link" if self.request.finished else super().uncacheable()

    def run(self, *, watch: bool = False) -> Result:
        if self.request.finished:
            return Result(self.job.sources[0].data)
        release = self.nvjitlink if self.job.backend == "nvJitLink" else driver.version()
        if release is None:
            raise _no_driver()
        try:
            return self._link()
        except NativeFailure as failure:
            from cudalink.checks.link_errors import explain

            raise explain(failure, self.job, self.request.inputs, self.request.arch, release) from None

    def _link(self) -> Result:
        if self.job.backend == "driver":
            from cudalink.backends import culink

            if driver.current_device() is None:
                raise _no_driver()
            return culink.run(self.job)
        try:
            return self._nvjitlink(self.job)
        except NativeFailure as failure:
            if self.without_lto is None:
                raise
            try:
                result = self._nvjitlink(self.without_lto)
            except NativeFailure:
                raise failure from None
            return result._replace(log=f"Linked without LTO, which failed with {failure.name}.\n{result.log}")

    def _nvjitlink(self, job: Job) -> Result:
        """Link here if that can neither harm this process nor be misled by it. `backends.isolated` has the reasons."""
        if not self.is_risky():
            result = nvjitlink_runner()(job)
            if job.target != "cubin" or "-r" in job.flags or not left_undefined(result.code):
                return result
        return nvjitlink_runner(risky=True)(job)

    def is_risky(self) -> bool:
        """Whether nvJitLink may reject the architecture or an input outright."""
        arch, release = self.request.arch, self.nvjitlink or (0, 0)
        units = (unit for item, unit in checks.each_unit(self.request.inputs) if item.source.kind != "ltoir")
        return not arch.is_known_to(release) or any(
            image is None or (image.kind != "ltoir" and (image.needs or (99, 0)) > release)
            for image in (unit.pick(arch, lto=False) for unit in units)
        )

    def check(self, result: Result) -> None:
        check_output(result.code, self.job, self.request.inputs, self.request.arch, self.request.kernels_used)

    def wrap(self, result: Result) -> object_code.ObjectCode:
        request, kernels = self.request, None
        if (
            self.job.target == "ltoir"
            and not request.kernels_used
            and all(i.kernels is not None for i in request.inputs)
        ):
            kernels = tuple(sorted({name for item in request.inputs for name in item.kernels or ()}))
        return object_code.make(result.code, self.job.target, self.name, request.names, kernels)


def _no_driver() -> ToolchainError:
    installed = driver.version()
    problem = f"the CUDA {dotted(installed)} driver reports no GPU" if installed else "no NVIDIA driver was found"
    remedy = f"install nvJitLink 12.3 or newer with: {probe.upgrade_command()}"
    if probe.nvjitlink_version():
        remedy = "pass backend='nvJitLink', with an nvJitLink at least as new as the inputs."
    return ToolchainError(f"This link has to go to the driver's linker, but {problem}. To link with no GPU, {remedy}")


def plan_link(request: Request, backend: str, nvjitlink: Release | None, target_type: object) -> LinkPlan:
    target = read_target(target_type, ("cubin", "ptx", "ltoir"), "a link")
    values, arch = request.values, request.arch
    if values.get("ptx", target == "ptx") != (target == "ptx"):
        raise InputError(f"The target '{target}' contradicts ptx={values['ptx']}. Leave the option unset.")
    require_real_arch(arch, target)
    if target != "cubin":
        for item, unit in checks.each_unit(request.inputs):
            if checks.has_ltoir(unit, arch) is False or not request.lto:
                raise InputError(
                    f"Linking to '{target}' needs LTO-IR in every input, and {item.label_of(unit)} has none. "
                    "Compile it to 'ltoir', or link to 'cubin'."
                )
    name, sources = values.get("name", options.DEFAULT_NAME), tuple(item.source for item in request.inputs)
    if backend == "driver" or nvjitlink is None:
        return LinkPlan(
            name, Job("driver", target, tuple(options.driver_flags(values, arch)), sources), request, nvjitlink
        )
    if values.get("incremental"):
        _require(nvjitlink, _INCREMENTAL_SINCE, "The option incremental")
    if target == "ltoir":
        _require(nvjitlink, _LTOIR_OUTPUT_SINCE, "LTO-IR output")

    def job(lto: bool) -> Job:
        implied = {**values, "link_time_optimization": lto, "ptx": target == "ptx"}
        return Job("nvJitLink", target, tuple(options.nvjitlink_flags(implied, arch, nvjitlink)), sources)

    optional = request.lto and target == "cubin" and "link_time_optimization" not in values
    optional = optional and all(_has_plain_code(unit, arch) for _, unit in checks.each_unit(request.inputs))
    return LinkPlan(name, job(request.lto), request, nvjitlink, job(False) if optional else None)


def _has_plain_code(unit: Unit, arch: Arch) -> bool:
    image = unit.pick(arch, lto=False)
    return image is not None and image.kind != "ltoir"


def _require(installed: Release, needed: Release, what: str) -> None:
    if installed < needed:
        from cudalink.checks import link_errors, remedies

        raise ToolchainError(
            f"{what} needs nvJitLink {dotted(needed)} or newer, but this is "
            f"{link_errors.describe('nvJitLink', installed)}. {remedies.upgrade('nvJitLink', installed, needed)}"
        )
