"""`Linker`, and the choice between the two native linkers.

Device code can be linked by nvJitLink, a library of the CUDA toolkit, or by the linker inside the NVIDIA driver.
nvJitLink is preferred, because it needs no GPU and can do link-time optimisation (LTO). The driver's linker needs a GPU
and takes no LTO-IR, so it is used only where nvJitLink would not work:

    nvJitLink              The driver's CUDA major               Without LTO    With LTO
    none, or below 12.3    any, or no driver                     driver         error
    12.3 or newer          nvJitLink's or newer, or no driver    nvJitLink      nvJitLink
    12.3 or newer          older than nvJitLink's                driver         error

Before 12.3, nvJitLink cannot report its version, so no input could be checked against it. A driver cannot run what an
nvJitLink of a newer major produces. The opposite pair works: an older nvJitLink under a newer driver keeps LTO.

`choose_backend` is that table, as a pure function. `choose_linker` feeds it with the *probe*, which loads nvJitLink
once and asks for its version, and adds two exceptions: the user may name a linker, and the driver takes over a link
whose inputs are too new for nvJitLink. Every link gets its linker from `choose_linker`, through `InstalledToolchain`.
That class also gives compiles the toolkit's headers.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Any

from cudalink import bundles, files, object_code
from cudalink.arch import KNOWN_ARCH_NUMBERS, NEWEST_KNOWN_RELEASE, Arch, Release, dotted
from cudalink.backends.base import Backend
from cudalink.backends.nvjitlink import NvJitLink
from cudalink.errors import ClosedError, CUDAError, InputError, InputTypeError, ToolchainError, warn
from cudalink.formats.source import Source, parts_of
from cudalink.object_code import ObjectCode
from cudalink.options.linker import LinkerOptions
from cudalink.options.settings import Settings
from cudalink.options.table import OnDriver
from cudalink.pipeline import build, dump_if_asked
from cudalink.pipeline.caches import CacheArgument, bundles_of_environment, resolve_caches
from cudalink.pipeline.handles import Builder
from cudalink.plans import LinkerChoice, LinkerOverride, Toolchain, read_target
from cudalink.plans.link import LinkInputs, LinkRequest, implied_arch, inputs_for_target, newest_arch, read_inputs
from cudalink.toolchain import driver, libraries, probe, toolkit
from cudalink.toolchain.wheels import install_extra_command
from cudalink.typing import CompilerBackendType, ObjectCodeFormatType

__all__ = ["Linker", "LinkerOptions", "choose_backend"]

# As a rule, a linker refuses code from a newer release. This release of nvJitLink alone takes newer cubins.
_TAKES_NEWER_CUBINS = (12, 9)


class Linker(Builder):
    """Links device code from several ObjectCodes into one. With nvJitLink, this needs no GPU.

    The inputs are read and checked at once, and the options are copied. A Linker can link many times, and from several
    threads. It is also a context manager, which closes it.

    Args:
        *object_codes: The inputs, as ObjectCodes of cudalink or of cuda.core. They must be relocatable: PTX, LTO-IR, or
            code that was compiled with ``relocatable_device_code=True``. Identical inputs are linked once.
        options: How to link, as a LinkerOptions or a dict of its fields. With no `arch`, the link is for
            ``CUDALINK_ARCH``, else for the current GPU, and else for the newest architecture among the inputs.
        backend: "nvJitLink" or "driver", in place of the automatic choice. ``CUDALINK_BACKEND`` does the same.

    Raises:
        InputError: An input is damaged, is not relocatable or is for another architecture, or an option is not valid.
        LinkError: The inputs define a symbol twice, or disagree about a function's type.
        ToolchainError: No installed linker can do this link, as with LTO-IR and no nvJitLink.

    Example:
        >>> options = ProgramOptions(arch="sm_80", relocatable_device_code=True)
        >>> library = Program("__device__ int twice(int x) { return 2 * x; }", "c++", options)
        >>> source = '__device__ int twice(int); extern "C" __global__ void run(int *x) { *x = twice(*x); }'
        >>> parts = [Program(source, "c++", options).compile("ptx"), library.compile("ptx")]
        >>> Linker(*parts, options=LinkerOptions(arch="sm_80")).link("cubin").info.kernels
        ('run',)
    """

    # A subclass turns this off for a library, such as numba-cuda, that links device functions only to inspect them.
    _expects_a_kernel = True

    def __init__(
        self,
        *object_codes: ObjectCode,
        options: LinkerOptions | None = None,
        backend: CompilerBackendType | str | None = None,
    ) -> None:
        super().__init__(INSTALLED)
        if not object_codes:
            raise InputError("At least one ObjectCode must be given to a Linker.")
        codes = [object_code.coerce(code) for code in object_codes]
        override = read_override(backend)
        settings = Settings.read(options, LinkerOptions)
        sources = object_code.read_sources(codes)
        arch = settings.fields.get("arch") or _default_arch(sources)
        names = object_code.merged_names(codes)
        try:
            inputs = read_inputs(sources, names, settings, arch)
        except CUDAError as error:
            # These inputs never reach `build`, which saves every other failure. They would fail for any target.
            dump_if_asked(LinkRequest(LinkInputs(sources, settings, arch, names), "cubin", override), INSTALLED, error)
            raise
        self._link: LinkRequest | None = LinkRequest(inputs, "cubin", override, self._expects_a_kernel)
        self._backend: CompilerBackendType | None = None
        self._info_log = ""
        self._error_log = ""
        # Fail early if no installed linker can do this link, unless a bundle may have the link's result.
        if not _may_be_in_a_bundle(sources):
            # An install that only serves bundles lacks cuda-bindings.
            with contextlib.suppress(ImportError):
                self._check_and_note_linker(self._link, may_guess=True)
        for message in inputs.warnings:
            warn(message)

    def link(self, target_type: ObjectCodeFormatType | str, *, cache: CacheArgument = None) -> ObjectCode:
        """Link the inputs, and return the result.

        Args:
            target_type: "cubin". If every input has LTO-IR, it may also be "ptx" or "ltoir".
            cache: Where to look for the result and to save it, as for `Program.compile`.

        Raises:
            LinkError: The link failed, as for an undefined symbol, or its result would be wrong.
            InputError: The inputs or the options do not allow this target.
            ToolchainError: The installed linker cannot do this link.

        The class's docstring has an example.
        """
        request = self._request(target_type)
        try:
            built = build(request, INSTALLED, resolve_caches(cache))
        except CUDAError as error:
            self._info_log = ""
            self._error_log = error.log
            with contextlib.suppress(CUDAError, ImportError):
                self._check_and_note_linker(request, may_guess=True)
            raise
        if not built.from_bundle:
            self._note_backend(built.plan.job.backend, request.inputs.settings)
        self._info_log = built.result.log
        self._error_log = built.result.error_log
        return request.wrap(built)

    @classmethod
    def which_backend(cls) -> CompilerBackendType:
        """Return the linker that a link without LTO would get: "nvJitLink" or "driver". LTO needs "nvJitLink".

        This loads nvJitLink, and warns once if it is missing or too old. An install without cuda-bindings, which can
        only serve bundles, gets "driver" and no warning.

        Example:
            >>> print(Linker.which_backend())
            nvJitLink
        """
        if override := read_override():
            return override.backend
        try:
            return choose_linker().backend.kind
        except ImportError:
            # An install that only serves bundles lacks cuda-bindings, and so has no nvJitLink that it could use.
            return CompilerBackendType.DRIVER

    @property
    def backend(self) -> CompilerBackendType:
        """The linker that these inputs get: "nvJitLink" or "driver"."""
        if request := self._link:
            self._check_and_note_linker(request, may_guess=False)
        return self._backend or CompilerBackendType.NVJITLINK

    def get_info_log(self) -> str:
        """Return the information that the linker printed in the latest link, such as the report of ``verbose=True``."""
        return self._info_log

    def get_error_log(self) -> str:
        """Return the errors and warnings that the linker printed in the latest link."""
        return self._error_log

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._link is None

    def __repr__(self) -> str:
        return f"<Linker backend='{self._backend}'>"

    def _request(self, target_type: object) -> LinkRequest:
        """Return the request for a link to this target."""
        target = read_target(target_type, ("cubin", "ptx", "ltoir"), "a link")
        link = self._link
        if link is None:
            raise ClosedError("This Linker has been closed.")
        return LinkRequest(inputs_for_target(link.inputs, target), target, link.override, link.expects_a_kernel)

    def _check_and_note_linker(self, request: LinkRequest, *, may_guess: bool) -> None:
        """Choose the linker, and raise if there is none or if it cannot honour the options."""
        backend = choose_linker(request.inputs, request.override, may_guess=may_guess).backend
        backend.check_options(request.inputs.settings)
        self._note_backend(backend, request.inputs.settings)

    def _note_backend(self, backend: Backend, settings: Settings) -> None:
        """Remember the linker, and warn once about the options that it ignores.

        The linker can change between two links, because another package may load another nvJitLink.
        """
        if backend.kind != self._backend:
            self._backend = backend.kind
            backend.warn_about_options(settings)

    def _request_for_handle(self) -> LinkRequest:
        if self._link is not None and self._link.inputs.settings.is_on("ptx"):
            return self._request("ptx")
        return self._request("cubin")

    def _drop_inputs(self) -> None:
        self._link = None


def link_of(linker: Linker) -> LinkRequest:
    """Return an open Linker's link, whose inputs have not been checked against a target. A Program of PTX needs it."""
    assert linker._link is not None
    return linker._link


def _default_arch(sources: Sequence[Source]) -> Arch:
    """Return the architecture of a link whose options name none."""
    default = driver.default_arch() or newest_arch(sources)
    if default is None:
        raise InputError(f"The inputs do not settle on one architecture. {driver.missing_arch_message()}")
    return implied_arch(sources, default)


def _may_be_in_a_bundle(sources: Sequence[Source]) -> bool:
    """Return whether all the inputs came from bundles, or a bundle that this process has opened has a link of them."""
    if all(source.served for source in sources):
        return True
    # This opens the bundles that CUDALINK_BUNDLE names.
    bundles_of_environment()
    return any(bundle._has_build_of(sources) for bundle in list(bundles.opened.values()))


def choose_backend(
    driver_major: int | None, nvjitlink_probe: tuple[int, int] | None, inputs_have_ltoir: bool, lto_requested: bool
) -> CompilerBackendType:
    """Return the linker for a machine and a link. This is a pure function: it looks at nothing but its arguments.

    The answer is nvJitLink, unless that is missing, older than 12.3, or of a newer major than the driver. For this
    machine, the first two arguments are the fields `driver_major` and `nvjitlink` of `cudalink.environment()`.

    Args:
        driver_major: The CUDA major that the driver supports, such as 13, or None if there is no driver.
        nvjitlink_probe: nvJitLink's version as (major, minor), or None if it is missing or cannot report a version.
        inputs_have_ltoir: Whether an input has only LTO-IR.
        lto_requested: Whether the options have ``link_time_optimization=True``.

    Returns:
        `CompilerBackendType.NVJITLINK` or `CompilerBackendType.DRIVER`.

    Raises:
        ToolchainError: The link needs LTO, and nvJitLink cannot be used. This is also a RuntimeError.
        InputError: A version is out of range, as 12040 is for a major.
        InputTypeError: A version is of the wrong type, as "12.4" is.

    Example:
        >>> from cudalink.linker import choose_backend
        >>> print(choose_backend(13, (12, 9), inputs_have_ltoir=True, lto_requested=False))
        nvJitLink
        >>> print(choose_backend(12, (13, 0), inputs_have_ltoir=False, lto_requested=False))
        driver
    """
    _check_versions(driver_major, nvjitlink_probe)
    obstacle = why_not_nvjitlink(driver_major, nvjitlink_probe)
    if obstacle is None:
        return CompilerBackendType.NVJITLINK
    if inputs_have_ltoir or lto_requested:
        need = "Linking LTO-IR" if inputs_have_ltoir else "link_time_optimization=True"
        raise ToolchainError(
            f"{need} needs nvJitLink, because the driver's linker cannot do LTO. "
            f"But {obstacle}. {_nvjitlink_remedy(driver_major, nvjitlink_probe)}"
        )
    return CompilerBackendType.DRIVER


def choose_linker(
    inputs: LinkInputs | None = None,
    override: LinkerOverride | None = None,
    *,
    lto_requested: bool = False,
    may_guess: bool = False,
) -> LinkerChoice:
    """Probe this machine, and return the linker for a link. Raise a ToolchainError if neither linker can do it.

    Args:
        inputs: The link's inputs, or None to ask about a link in general.
        override: The linker that the user has named, as `read_override` gives it.
        lto_requested: Whether a link in general is to use LTO. With `inputs`, their settings say that.
        may_guess: Whether nvJitLink's version may be read from its file, which spares a cache hit loading it. The
            pipeline has the probe confirm such a guess before any link runs.
    """
    with_ltoir: tuple[str, ...] = ()
    if inputs is not None:
        with_ltoir = inputs.only_ltoir
        lto_requested = bool(inputs.settings.fields.get("link_time_optimization"))
    if override is not None and override.backend is CompilerBackendType.DRIVER:
        return _named_driver(override, with_ltoir, lto_requested)

    guess = probe.expected_nvjitlink_version() if may_guess else None
    if guess:
        nvjitlink: Release | None = guess
    elif inputs is not None and all(source.served for source in inputs.sources):
        # A machine that gets its code from bundles need have no nvJitLink, so it is not warned of the lack.
        # If the quiet question finds an nvJitLink, the probe then loads it to confirm its version.
        nvjitlink = probe.quiet_nvjitlink_version() and probe.nvjitlink_version()
    else:
        nvjitlink = probe.nvjitlink_version()
    if override is not None:
        return _named_nvjitlink(override, nvjitlink)._replace(is_guess=bool(guess))

    try:
        kind = choose_backend(driver.major(), nvjitlink, bool(with_ltoir), lto_requested)
    except ToolchainError as error:
        if not with_ltoir:
            raise
        raise ToolchainError(f"{error}\nThe LTO-IR is in {', '.join(with_ltoir)}.") from None

    if kind is CompilerBackendType.DRIVER or nvjitlink is None:
        reason = str(why_not_nvjitlink(driver.major(), nvjitlink))
        backend = _drivers_linker(reason)
    elif inputs is not None and not inputs.lto and _only_driver_is_new_enough(inputs, nvjitlink, driver.version()):
        reason = "nvJitLink is too old for this link"
        backend = _drivers_linker(reason)
    else:
        reason = "nvJitLink is 12.3 or newer, and the driver, if there is one, can run its output"
        backend = NvJitLink(nvjitlink)
    return LinkerChoice(backend, reason, nvjitlink, bool(guess))


def why_not_nvjitlink(driver_major: int | None, version: Release | None) -> str | None:
    """Return why this version of nvJitLink cannot be used under this driver, or None if it can."""
    the_driver = f"the driver is for CUDA {driver_major}" if driver_major else "there is no driver"
    if version is None:
        return f"no nvJitLink of 12.3 or newer is available ({the_driver})"
    if tuple(version) < probe.OLDEST_USABLE:
        return f"nvJitLink {dotted(version)} is older than 12.3 ({the_driver})"
    if driver_major is not None and driver_major < version[0]:
        return f"{the_driver}, and cannot run what nvJitLink {dotted(version)} produces"
    return None


def _check_versions(driver_major: Any, nvjitlink_probe: Any) -> None:
    """Raise if an argument of `choose_backend` is not of the kind that it takes, and say what to pass."""
    if driver_major is not None:
        wanted = "driver_major takes a CUDA major such as 13, or None for no driver, as in environment().driver_major"
        if not _is_whole_number(driver_major):
            raise InputTypeError(f"{wanted}, not {driver_major!r}.")
        if driver_major >= 1000:
            raise InputError(
                f"{wanted}. {driver_major} looks like the result of cuDriverGetVersion: pass {driver_major // 1000}."
            )
        if not 0 < driver_major < 100:
            raise InputError(f"{wanted}, not {driver_major}. nvidia-smi shows it as 'CUDA Version'.")
    if nvjitlink_probe is not None:
        wanted = "nvjitlink_probe takes (major, minor) such as (12, 9), or None, as in environment().nvjitlink"
        is_list = isinstance(nvjitlink_probe, tuple | list) and len(nvjitlink_probe) >= 2
        if not (is_list and all(map(_is_whole_number, nvjitlink_probe))):
            raise InputTypeError(f"{wanted}, not {nvjitlink_probe!r}.")
        if not 0 < nvjitlink_probe[0] < 100:
            raise InputError(f"{wanted}, not {nvjitlink_probe!r}.")


def _is_whole_number(value: object) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)


def read_override(argument: object = None) -> LinkerOverride | None:
    """Return the linker that a `backend` argument names, or else that CUDALINK_BACKEND names, or else None."""
    origin = "backend" if argument else "CUDALINK_BACKEND"
    value = argument or os.environ.get(origin)
    if not value:
        return None
    for backend in (CompilerBackendType.NVJITLINK, CompilerBackendType.DRIVER):
        if str(value).strip().lower() == backend.lower():
            return LinkerOverride(backend, origin)
    raise InputError(f"{origin}={value!r} is not a linker. Choose 'nvJitLink' or 'driver'.")


def _named_driver(override: LinkerOverride, with_ltoir: tuple[str, ...], lto_requested: bool) -> LinkerChoice:
    """Return the driver's linker, which the user has named. nvJitLink is not probed."""
    if with_ltoir or lto_requested:
        need = f"{with_ltoir[0]} carries LTO-IR" if with_ltoir else "LTO was asked for"
        raise ToolchainError(f"The backend is set to 'driver', but {need}, and only nvJitLink can do LTO.")
    reason = f"{override.origin}={override.backend} asks for it"
    return LinkerChoice(_drivers_linker(reason), reason, None)


def _named_nvjitlink(override: LinkerOverride, version: Release | None) -> LinkerChoice:
    """Return nvJitLink, which the user has named. The driver does not matter: the code may be for another machine."""
    if version is None:
        raise ToolchainError(
            "The backend is set to 'nvJitLink', but no nvJitLink of 12.3 or newer is available. "
            + _nvjitlink_remedy(driver.major(), None)
        )
    return LinkerChoice(NvJitLink(version), f"{override.origin}={override.backend} asks for it", version)


def _drivers_linker(reason: str) -> Backend:
    """Return the driver's linker. Its errors repeat the `reason` for which it was chosen."""
    from cudalink.backends.culink import CuLink

    return CuLink(reason)


def _nvjitlink_remedy(driver_major: int | None, version: Release | None) -> str:
    """Return the sentence that tells the user how to get an nvJitLink that works under this driver."""
    if driver_major and version and driver_major < version[0]:
        return (
            f"Upgrade the driver, or use older libraries: {install_extra_command(f'cu{max(12, driver_major)}')}. "
            "To build for another machine, pass backend='nvJitLink'."
        )
    # The wheel has to be of the CUDA major that is in use. A wheel of another major would not be loaded.
    return f"Install it with: {probe.upgrade_command(12 if version or driver_major == 12 else None)}"


def _only_driver_is_new_enough(inputs: LinkInputs, nvjitlink: Release, driver_release: Release | None) -> bool:
    """Return whether nvJitLink is too old for an input or for the architecture, while the driver can do the link."""
    if driver_release is None or driver_release <= nvjitlink:
        return False
    if inputs.settings.treated_by_driver(OnDriver.REFUSED):
        return False
    driver_needs = nvjitlink_needs = inputs.arch.introduced
    for part in parts_of(inputs.sources):
        image = part.unit.pick(inputs.arch, lto=False)
        if image is None or image.needs is None:
            continue
        driver_needs = max(driver_needs, image.needs)
        if image.kind != "cubin" or nvjitlink != _TAKES_NEWER_CUBINS:
            nvjitlink_needs = max(nvjitlink_needs, image.needs)
    # A GPU that came out after every release that cudalink knows is at least known to its own driver.
    is_a_later_gpu = inputs.arch.number > KNOWN_ARCH_NUMBERS[-1] and nvjitlink <= NEWEST_KNOWN_RELEASE < driver_release
    return (nvjitlink_needs > nvjitlink or is_a_later_gpu) and driver_needs <= driver_release


class InstalledToolchain(Toolchain):
    """Answers a plan's questions for this machine. It is how the choice above reaches every link in the pipeline."""

    def __init__(self, *, may_guess: bool) -> None:
        self._may_guess = may_guess

    def choose_linker(self, inputs: LinkInputs, override: LinkerOverride | None) -> LinkerChoice:
        return choose_linker(inputs, override, may_guess=self._may_guess)

    def named_linker(self) -> LinkerOverride | None:
        return read_override()

    def has_usable_nvjitlink(self) -> bool:
        return why_not_nvjitlink(driver.major(), probe.quiet_nvjitlink_version()) is None

    def without_guessing(self) -> Toolchain:
        return InstalledToolchain(may_guess=False)

    def toolkit_dirs(self) -> tuple[str, ...]:
        return toolkit.toolkit_dirs()

    def libdevice(self) -> bytes:
        return files.read_file(toolkit.find_libdevice(libraries.require("nvvm")), files.BINARY_LIMIT)

    def debug_folder(self) -> str | None:
        return files.debug_source_folder()


INSTALLED = InstalledToolchain(may_guess=True)
