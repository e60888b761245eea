"""Linker, and the rule that picks its backend."""

from __future__ import annotations

import os
import threading

from cudalink import object_code
from cudalink.arch import Release, dotted
from cudalink.cache import lookup, settings
from cudalink.errors import ClosedError, CUDAError, InputError, ToolchainError
from cudalink.options import linker as linker_options
from cudalink.options.linker import LinkerOptions
from cudalink.plans import link as plans
from cudalink.toolchain import driver, probe
from cudalink.typing import CompilerBackendType, ObjectCodeFormatType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Self

    from cudalink.cache.settings import CacheArgument

__all__ = ["Linker", "LinkerOptions", "choose_backend"]

_NVJITLINK, _DRIVER = CompilerBackendType.NVJITLINK, CompilerBackendType.DRIVER


def choose_backend(
    driver_major: int | None, nvjitlink_probe: tuple[int, int] | None, inputs_have_ltoir: bool, lto_requested: bool
) -> CompilerBackendType:
    """nvJitLink, unless it is missing, older than 12.3, or of a newer major than the driver. A pure function.

    None stands for no driver, or no nvJitLink. Raises a RuntimeError if that leaves LTO with only the driver.
    """
    obstacle = why_not_nvjitlink(driver_major, nvjitlink_probe)
    if obstacle is None:
        return _NVJITLINK
    if inputs_have_ltoir or lto_requested:
        raise ToolchainError(
            f"{'Linking LTO-IR' if inputs_have_ltoir else 'link_time_optimization=True'} needs nvJitLink, because the "
            f"driver's linker cannot do LTO. But {obstacle}. {nvjitlink_remedy(driver_major, nvjitlink_probe)}"
        )
    return _DRIVER


def why_not_nvjitlink(driver_major: int | None, version: Release | None) -> str | None:
    the_driver = f"the driver is for CUDA {driver_major}" if driver_major else "there is no driver"
    if version is None:
        return f"no nvJitLink of 12.3 or newer is available ({the_driver})"
    if tuple(version) < probe.OLDEST_USABLE:
        return f"nvJitLink {dotted(version)} is older than 12.3 ({the_driver})"
    if driver_major is not None and driver_major < version[0]:
        return f"{the_driver}, and cannot run what nvJitLink {dotted(version)} produces"
    return None


def nvjitlink_remedy(driver_major: int | None, version: Release | None) -> str:
    if driver_major and version and driver_major < version[0]:
        return (
            f'Upgrade the driver, or use older libraries: pip install "cudalink[cu{max(12, driver_major)}]"'
            ". To build for another machine, pass backend='nvJitLink'."
        )
    if version or driver_major == 12:
        return f"Install it with: {probe.upgrade_command(12)}"
    return f"Install it with: {probe.upgrade_command(13)} (for CUDA 12 wheels: {probe.upgrade_command(12)})"


def _forced_backend(argument: object) -> CompilerBackendType | None:
    origin, value = ("backend", argument) if argument else ("CUDALINK_BACKEND", os.environ.get("CUDALINK_BACKEND"))
    if not value:
        return None
    for backend in (_NVJITLINK, _DRIVER):
        if str(value).strip().lower() == backend.lower():
            return backend
    raise InputError(f"{origin}={value!r} is not a linker. Choose 'nvJitLink' or 'driver'.")


def _driver_major() -> int | None:
    version = driver.version()
    return version[0] if version else None


class Linker:
    """Links ObjectCodes, ours or cuda.core's, into one.

    The inputs are read and checked here, and the options are copied. `backend` ("nvJitLink" or "driver") overrides
    the automatic choice, as does ``CUDALINK_BACKEND``. A Linker can link many times, and from several threads.
    """

    def __init__(
        self,
        *object_codes: object_code.ObjectCode,
        options: LinkerOptions | None = None,
        backend: CompilerBackendType | str | None = None,
    ) -> None:
        if not object_codes:
            raise InputError("At least one ObjectCode must be given to a Linker.")
        codes = [object_code.coerce(code) for code in object_codes]
        self._forced = _forced_backend(backend)
        request = plans.make_request(codes, linker_options.snapshot(options))
        self._request: plans.Request | None = request
        self._route = self._choose(request)
        self._logs = ("", "")
        self._native: Any = None
        self._lock = threading.Lock()

    def _choose(self, request: plans.Request) -> tuple[CompilerBackendType, Release | None]:
        """The backend, and the probe's answer that it rests on."""
        asked = bool(request.values.get("link_time_optimization"))
        if self._forced is _DRIVER:
            if request.with_ltoir or asked:
                needs = f"{request.with_ltoir[0]} carries LTO-IR" if request.with_ltoir else "LTO was asked for"
                raise ToolchainError(f"The backend is set to 'driver', but {needs}, and only nvJitLink can do LTO.")
            plans.check_backend(request, _DRIVER, "it was asked for")
            return _DRIVER, None
        version, major = probe.expected_nvjitlink_version(), None if self._forced else _driver_major()
        if self._forced and version is None:
            raise ToolchainError(
                "The backend is set to 'nvJitLink', but no nvJitLink of 12.3 or newer is available. "
                f"Install it with: {probe.upgrade_command()}"
            )
        try:
            backend = choose_backend(major, version, bool(request.with_ltoir), asked)
        except ToolchainError as error:
            culprit = f"\nThe LTO-IR is in {', '.join(request.with_ltoir)}." if request.with_ltoir else ""
            raise ToolchainError(f"{error}{culprit}") from None
        if version and not self._forced and plans.driver_can_rescue(request, version, driver.version()):
            backend = _DRIVER
        plans.check_backend(request, backend, why_not_nvjitlink(major, version) or "nvJitLink is too old for this link")
        return backend, version

    @classmethod
    def which_backend(cls) -> CompilerBackendType:
        """The backend that a link without LTO would get. LTO is available when this is "nvJitLink"."""
        return _forced_backend(None) or choose_backend(_driver_major(), probe.nvjitlink_version(), False, False)

    @property
    def backend(self) -> CompilerBackendType:
        """The backend that this linker uses."""
        return self._route[0]

    def _plan(self, target_type: object) -> plans.LinkPlan:
        request = self._request
        if request is None:
            raise ClosedError("This Linker has been closed.")
        # Something else may have loaded another nvJitLink since the choice was made.
        if self._forced is not _DRIVER and self._route[1] != probe.expected_nvjitlink_version():
            self._route = self._choose(request)
        return plans.plan_link(request, *self._route, target_type)

    def link(self, target_type: ObjectCodeFormatType | str, *, cache: CacheArgument = None) -> object_code.ObjectCode:
        """Link to "cubin", or to "ptx" or "ltoir" when every input carries LTO-IR.

        `cache` is a store, False for none, or None for the default.
        """
        plan, store = self._plan(target_type), settings.resolve(cache)
        try:
            result = lookup.build(plan, store)
        except CUDAError as error:
            self._logs = ("", error.log)
            raise
        self._logs = (result.log, result.error_log)
        return plan.wrap(result)

    def get_info_log(self) -> str:
        """The information log of the latest link."""
        return self._logs[0]

    def get_error_log(self) -> str:
        """The error log of the latest link."""
        return self._logs[1]

    @property
    def handle(self) -> Any:
        """A native handle that holds the inputs, for the caller's own use: `link` works on others. 0 once closed."""
        with self._lock:
            if self._request is None:
                return 0
            if self._native is None:
                from cudalink.plans.handles import Handle

                self._native = Handle(self._plan("ptx" if self._request.values.get("ptx") else "cubin"))
            return self._native.value

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._request is None

    def close(self) -> None:
        """Let go of the inputs. A link that is under way finishes, and the logs stay readable."""
        with self._lock:
            self._request = self._native = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Linker backend='{self.backend}'>"
