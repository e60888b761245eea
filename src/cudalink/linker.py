"""Linker."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from cudalink import object_code
from cudalink.build import build, choose_plan
from cudalink.cache.defaults import CacheArgument, may_meet_a_bundle, resolve_tiers
from cudalink.errors import ClosedError, CUDAError, InputError, warn
from cudalink.options.linker import LinkerOptions
from cudalink.options.settings import Settings
from cudalink.plans import Plan, read_target
from cudalink.plans.link import for_target, plan_link, plan_portable_link
from cudalink.plans.request import LinkRequest, make_request
from cudalink.plans.route import Linkers, Override, Route, choose_backend, choose_route
from cudalink.reusable import Reusable
from cudalink.runners import Runner
from cudalink.toolchain import driver, probe
from cudalink.typing import CompilerBackendType, ObjectCodeFormatType

__all__ = ["Linker", "LinkerOptions", "choose_backend"]

_Decision = TypeVar("_Decision")


def read_override(argument: object = None) -> Override | None:
    """The linker that is named by a `backend` argument, or else by the environment."""
    origin = "backend" if argument else "CUDALINK_BACKEND"
    value = argument or os.environ.get(origin)
    if not value:
        return None
    for backend in (CompilerBackendType.NVJITLINK, CompilerBackendType.DRIVER):
        if str(value).strip().lower() == backend.lower():
            return Override(backend, origin)
    raise InputError(f"{origin}={value!r} is not a linker. Choose 'nvJitLink' or 'driver'.")


def find_linkers(override: Override | None, *, may_guess: bool = False) -> Linkers:
    """What is installed. With `may_guess`, nvJitLink's release may come from its file, in place of the probe."""
    if override is not None and override.backend is CompilerBackendType.DRIVER:
        return Linkers(None, driver.version(), override)
    if may_guess and (expected := probe.expected_nvjitlink_version()):
        return Linkers(expected, driver.version(), override, guessed=True)
    return Linkers(probe.nvjitlink_version(), driver.version(), override)


class Linker(Reusable):
    """Links ObjectCodes, ours or cuda.core's, into one.

    The inputs are read and checked here, and the options are copied. `backend` ("nvJitLink" or "driver") overrides
    the automatic choice, as does ``CUDALINK_BACKEND``. A Linker can link many times, and from several threads.
    """

    _expects_a_kernel = True

    def __init__(
        self,
        *object_codes: object_code.ObjectCode,
        options: LinkerOptions | None = None,
        backend: CompilerBackendType | str | None = None,
    ) -> None:
        super().__init__()
        if not object_codes:
            raise InputError("At least one ObjectCode must be given to a Linker.")
        codes = [object_code.coerce(code) for code in object_codes]
        self._override = read_override(backend)
        settings = Settings.read(options, LinkerOptions)
        sources = object_code.read_sources(codes)
        default_arch = None if "arch" in settings.fields else driver.default_arch()
        request = make_request(sources, object_code.merged_names(codes), settings, default_arch)
        self._request: LinkRequest | None = request
        self._backend: CompilerBackendType | None = None
        self._info_log = ""
        self._error_log = ""
        # This refuses what no linker here can do. Where a bundle may answer, that has to wait for its miss.
        if not may_meet_a_bundle():
            self._guess_first(functools.partial(self._choose, request))
        for message in request.warnings:
            warn(message)

    def _guess_first(self, decide: Callable[[Linkers], _Decision]) -> _Decision:
        """Decide without loading nvJitLink, which a cache hit does not need. A refusal always rests on the probe."""
        linkers = find_linkers(self._override, may_guess=True)
        if linkers.guessed:
            with contextlib.suppress(CUDAError):
                return decide(linkers)
        return decide(find_linkers(self._override))

    def _choose(self, request: LinkRequest, linkers: Linkers) -> Route:
        """Choose anew, since something else may have loaded another nvJitLink, and warn if the choice is new."""
        route = choose_route(linkers, request)
        route.backend.check_options(request.settings)
        if route.backend.kind != self._backend:
            self._backend = route.backend.kind
            route.backend.warn_about_options(request.settings)
        return route

    def _open_request(self) -> LinkRequest:
        request = self._request
        if request is None:
            raise ClosedError("This Linker has been closed.")
        return request

    def _plan(self, target_type: object, portable: bool = False) -> Plan:
        target = read_target(target_type, ("cubin", "ptx", "ltoir"), "a link")
        request = for_target(self._open_request(), target)
        if portable:
            return plan_portable_link(request, target, self._expects_a_kernel)

        def plan_with(linkers: Linkers) -> Plan:
            plan = plan_link(request, self._choose(request, linkers), linkers.nvjitlink, target, self._expects_a_kernel)
            if linkers.guessed:
                return replace(plan, confirm=lambda: plan_with(find_linkers(self._override)))
            return plan

        return self._guess_first(plan_with)

    @classmethod
    def which_backend(cls) -> CompilerBackendType:
        """The backend that a link without LTO would get. LTO is available when this is "nvJitLink"."""
        if override := read_override():
            return override.backend
        return choose_route(find_linkers(None)).backend.kind

    @property
    def backend(self) -> CompilerBackendType:
        """The backend that this linker uses."""
        if request := self._request:
            self._choose(request, find_linkers(self._override))
        return self._backend or CompilerBackendType.NVJITLINK

    def link(self, target_type: ObjectCodeFormatType | str, *, cache: CacheArgument = None) -> object_code.ObjectCode:
        """Link to "cubin", or to "ptx" or "ltoir" when every input carries LTO-IR.

        `cache` is as for `Program.compile`.
        """
        tiers = resolve_tiers(cache)
        plan = choose_plan(lambda portable: self._plan(target_type, portable), tiers)
        try:
            result = build(plan, tiers, Runner())
        except CUDAError as error:
            self._info_log = ""
            self._error_log = error.log
            raise
        self._info_log = result.log
        self._error_log = result.error_log
        return plan.wrap(result)

    def get_info_log(self) -> str:
        """The information log of the latest link."""
        return self._info_log

    def get_error_log(self) -> str:
        """The error log of the latest link."""
        return self._error_log

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._request is None

    def _plan_for_handle(self) -> Plan:
        if self._open_request().settings.is_on("ptx"):
            return self._plan("ptx")
        return self._plan("cubin")

    def _drop_inputs(self) -> None:
        self._request = None

    def __repr__(self) -> str:
        return f"<Linker backend='{self._backend}'>"
