"""Linker."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from cudalink import bundles, object_code
from cudalink.arch import Arch
from cudalink.backends.base import Backend
from cudalink.errors import ClosedError, CUDAError, InputError, warn
from cudalink.formats.source import Source
from cudalink.options.linker import LinkerOptions
from cudalink.options.settings import Settings
from cudalink.pipeline import build, link_inputs
from cudalink.pipeline.caches import CacheArgument, bundles_of_environment, resolve_caches
from cudalink.pipeline.installed import Installed, read_override
from cudalink.pipeline.reusable import Reusable
from cudalink.plans import read_target
from cudalink.plans.link import LinkInputs, LinkRequest, for_target, implied_arch, newest_arch, read_inputs
from cudalink.plans.route import choose_backend, choose_route
from cudalink.toolchain import driver
from cudalink.typing import CompilerBackendType, ObjectCodeFormatType

__all__ = ["Linker", "LinkerOptions", "choose_backend"]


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
        arch = settings.fields.get("arch") or self._arch_for(sources)
        inputs = read_inputs(sources, object_code.merged_names(codes), settings, arch)
        self._inputs: LinkInputs | None = inputs
        self._backend: CompilerBackendType | None = None
        self._info_log = ""
        self._error_log = ""
        # This refuses what no linker here can do. The call's cache= is not known yet, so a link that a bundle may have
        # must wait for its miss, and so must an install that has no bindings because it only serves bundles.
        if not _may_be_in_a_bundle(sources):
            with contextlib.suppress(ImportError):
                self._choose(inputs, Installed(may_guess=True))
        for message in inputs.warnings:
            warn(message)

    def _arch_for(self, sources: Sequence[Source]) -> Arch:
        """Choose the architecture of a link whose options name none."""
        default = driver.default_arch() or newest_arch(sources)
        if default is None:
            raise InputError(f"The inputs do not settle on one architecture. {driver.missing_arch_message()}")
        return implied_arch(sources, default)

    def _choose(self, inputs: LinkInputs, toolchain: Installed) -> None:
        backend = choose_route(toolchain.linkers(self._override), inputs).backend
        backend.check_options(inputs.settings)
        self._note_backend(backend, inputs.settings)

    def _note_backend(self, backend: Backend, settings: Settings) -> None:
        """The choice can change, because something else may load another nvJitLink."""
        if backend.kind != self._backend:
            self._backend = backend.kind
            backend.warn_about_options(settings)

    def _request(self, target_type: object) -> LinkRequest:
        target = read_target(target_type, ("cubin", "ptx", "ltoir"), "a link")
        inputs = self._inputs
        if inputs is None:
            raise ClosedError("This Linker has been closed.")
        return LinkRequest(for_target(inputs, target), target, self._override, self._expects_a_kernel)

    @classmethod
    def which_backend(cls) -> CompilerBackendType:
        """The backend that a link without LTO would get. LTO is available when this is "nvJitLink"."""
        if override := read_override():
            return override.backend
        return choose_route(Installed().linkers(None)).backend.kind

    @property
    def backend(self) -> CompilerBackendType:
        """The backend that this linker uses."""
        if inputs := self._inputs:
            self._choose(inputs, Installed())
        return self._backend or CompilerBackendType.NVJITLINK

    def link(self, target_type: ObjectCodeFormatType | str, *, cache: CacheArgument = None) -> object_code.ObjectCode:
        """Link to "cubin", or to "ptx" or "ltoir" when every input carries LTO-IR.

        `cache` is as for `Program.compile`.
        """
        request = self._request(target_type)
        try:
            plan, result, from_bundle = build(request, resolve_caches(cache))
        except CUDAError as error:
            self._info_log = ""
            self._error_log = error.log
            with contextlib.suppress(CUDAError, ImportError):
                self._choose(request.inputs, Installed(may_guess=True))
            raise
        if not from_bundle:
            self._note_backend(plan.job.backend, request.inputs.settings)
        self._info_log = result.log
        self._error_log = result.error_log
        return request.wrap(plan, result)

    def get_info_log(self) -> str:
        """The information log of the latest link."""
        return self._info_log

    def get_error_log(self) -> str:
        """The error log of the latest link."""
        return self._error_log

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._inputs is None

    def _request_for_handle(self) -> LinkRequest:
        if self._inputs is not None and self._inputs.settings.is_on("ptx"):
            return self._request("ptx")
        return self._request("cubin")

    def _drop_inputs(self) -> None:
        self._inputs = None

    def __repr__(self) -> str:
        return f"<Linker backend='{self._backend}'>"


def _may_be_in_a_bundle(sources: Sequence[Source]) -> bool:
    if all(map(link_inputs.origin_of, sources)):
        return True
    bundles_of_environment()
    return any(bundle._has_built(sources) for bundle in list(bundles.opened.values()))
