"""Decide when a request is answered from a bundle, and when the installed toolchain builds it.

A bundle is a file of builds that were recorded on another machine. It must never give a worse result than the machine
would get without it. So the choices are, from best to worst:

1. An *exact match* in a bundle: a build of the same sources, options and architecture.
2. A build with the installed toolchain.
3. An exact match that is second-rate: an earlier version of cudalink may have built it wrongly, or it is too new for
   the installed linker.
4. A *stand-in* from a bundle: the build for the nearest architecture that the GPU can run, or the build that an
   earlier version of cudalink recorded with other flags.

`BundleLookup.find_before_building` returns a good exact match. On a machine with no usable toolchain it also accepts a
second-rate match, and then a stand-in. With a toolchain, it accepts a stand-in only for a GPU that is newer than the
compiler. `BundleLookup.find_after_failure` looks for a second-rate match or a stand-in after the toolchain has failed.

bundles/matching.py picks the keys and the bundles to try, and bundles/search.py reads one bundle.

`InputReplacer` deals with a later problem: a link that fails because the installed linker refuses a bundle's code.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Sequence

from cudalink import formats
from cudalink.backends import nvrtc
from cudalink.backends.base import RunOptions
from cudalink.bundles import active_spools, matching
from cudalink.bundles.bundle import Bundle
from cudalink.bundles.matching import Match
from cudalink.cache import older_releases
from cudalink.errors import CompileError, CUDAError, ForbiddenMiss, ToolchainError
from cudalink.files import read_or_empty
from cudalink.formats.source import Source, restore_suffixes
from cudalink.pipeline import newer_gpus
from cudalink.pipeline.with_toolchain import BuildContext, build_with_toolchain
from cudalink.plans import NOTHING_INSTALLED, Built, Request, ServedCode, Toolchain
from cudalink.plans.compile import CompileRequest
from cudalink.plans.fatbin import FatbinRequest
from cudalink.plans.link import LinkRequest
from cudalink.toolchain import driver, libraries
from cudalink.typing import CompilerBackendType


class BundleLookup:
    """The search for one request in the bundles of one build."""

    def __init__(self, request: Request, toolchain: Toolchain, bundles: Sequence[Bundle]) -> None:
        self._request = request
        self._toolchain = toolchain
        self._bundles = bundles
        # Bundles identify a request by this plan, which does not depend on what is installed.
        self._plan = request.plan(NOTHING_INSTALLED)
        self._why_unrecordable = self._plan.why_uncacheable()

    def find_before_building(self) -> Built | None:
        """Return a bundle's build if it is better than building here, or if nothing can be built here."""
        plan = self._plan
        if plan.finished is not None:
            self._request.check(plan, plan.finished)
            return Built(self._request, plan, plan.finished, from_bundle=True)
        if self._why_unrecordable:
            return None

        # A recording builds everything anew if it can, or else it would copy stale builds into the new bundle.
        exact = None if active_spools() else self._exact_match
        if exact and not (exact.found.is_too_new or exact.found.is_outdated):
            return self._serve(exact)
        if self._has_toolchain():
            return self._serve(self._stand_in_for_newer_gpu())
        if self._exact_match:
            return self._serve(self._exact_match)
        stand_in = self._find_stand_in()
        if stand_in:
            self._raise_if_source_refuses_gpu(stand_in)
        return self._serve(stand_in)

    def find_after_failure(self, error: CUDAError | ImportError) -> Built:
        """Return a bundle's build in place of a build that failed here. Raise the failure if there is no such build."""
        if built := self._serve(self._replacement_after(error)):
            return built
        self.count_miss()
        # Where a bundle was meant to answer, why it did not answer matters more than what is not installed.
        if isinstance(error, ToolchainError | ImportError) and (reason := self.explain_miss()):
            remedy = "Leave that option out." if self._why_unrecordable else "Record the bundle again."
            message = f"'{self._plan.job.name}' is a miss: {reason}. {remedy}\nIt cannot be built here either: {error}"
            raise ToolchainError(message, getattr(error, "log", "")) from None
        raise error

    def count_miss(self) -> None:
        """Add the request to each bundle's `misses`, unless no bundle could ever have had it."""
        if not self._why_unrecordable:
            matching.count_lookup(self._bundles, served_by=None)

    def explain_miss(self) -> str:
        """Return how the request differs from what each bundle has. This reads the bundles again, so it is slow."""
        if self._why_unrecordable:
            return f"no bundle can have it, because {self._why_unrecordable}"
        return matching.explain_miss(self._bundles, self._request, self._plan)

    @functools.cached_property
    def _exact_match(self) -> Match | None:
        return matching.find_exact(self._bundles, self._request, self._plan)

    def _find_stand_in(self) -> Match | None:
        """Find the build for the nearest architecture, or the build that cudalink 0.3.0 recorded for this request."""
        # A recording has to hold exactly what it was asked for.
        if active_spools():
            return None
        if nearest := matching.find_nearest(self._bundles, self._request):
            return nearest
        former = older_releases.as_recorded_by_0_3(self._request)
        if former is None:
            return None
        exact = matching.find_exact(self._bundles, former, former.plan(NOTHING_INSTALLED))
        return exact or matching.find_nearest(self._bundles, former)

    def _stand_in_for_newer_gpu(self) -> Match | None:
        """Find a bundle's build to use instead of compiling, if the GPU is newer than the installed compiler.

        The compiler would fall back to an older architecture. The bundle's build is returned only if it is for that
        architecture or a newer architecture, because an even older build could hide an #error that the compile reaches.
        """
        if not isinstance(self._request, CompileRequest):
            return None
        fallback = newer_gpus.request_for_older_arch(self._request, self._plan.job)
        if fallback is None:
            return None
        match = self._find_stand_in()
        if match and not match.found.is_outdated and match.plan.job.arch.number >= fallback.inputs.arch.number:
            return match
        return None

    def _replacement_after(self, error: CUDAError | ImportError) -> Match | None:
        """Find the build that may replace a failed build without hiding something that the user has to know."""
        if self._why_unrecordable:
            return None
        # CUDALINK_ON_MISS=error has forbidden the build. A second-rate exact match is accepted then, but no stand-in.
        if isinstance(error, ForbiddenMiss):
            return self._exact_match
        # The author of a bundle has to hear that the source no longer builds.
        if active_spools() and not isinstance(error, ToolchainError | ImportError):
            return None
        # The source may refuse this GPU on purpose, as with #error. Another architecture's build would hide that.
        if _is_the_sources_fault(error):
            # cudalink may now reject a source that an earlier version compiled wrongly. The old build must not hide
            # that.
            if self._exact_match and self._exact_match.found.is_outdated:
                return None
            return self._exact_match
        return self._exact_match or self._find_stand_in()

    def _has_toolchain(self) -> bool:
        """Return whether the job's libraries are installed, and make code that the driver can run. It never warns.

        For a link only nvJitLink counts, because the driver's linker would need cuda-bindings and a GPU.
        """
        job = self._plan.job
        if job.backend.kind is CompilerBackendType.NVJITLINK:
            return self._toolchain.has_usable_nvjitlink()
        # LTO-IR is of no use on a machine that cannot link it.
        if job.target == "ltoir" and not self._toolchain.has_usable_nvjitlink():
            return False
        try:
            library = job.backend.identity().library
        except (ToolchainError, ImportError):
            return False
        # nvFatbin makes no code of its own, so any release of it will do.
        return library is not None and (job.target == "fatbin" or driver.can_run(libraries.major_of(library)))

    def _raise_if_source_refuses_gpu(self, stand_in: Match) -> None:
        """Raise if the source rejects this GPU, as with #error, which the stand-in would hide.

        A compiler that is too new for the driver can still show that. It takes a whole compile, so it is done only if
        the user's files test the architecture and have a way to stop a compile.
        """
        if not isinstance(self._request, CompileRequest):
            return
        manifest = stand_in.found.result.manifest
        headers = map(read_or_empty, manifest.files if manifest else ())
        text = b"\n".join([*nvrtc.texts_of(stand_in.plan.job).values(), *headers])
        if b"__CUDA_ARCH" not in text or not re.search(rb"#\s*error|static_assert", text):
            return
        from cudalink.pipeline import running

        try:
            running.run_job(self._request.plan(self._toolchain).job, RunOptions())
        except (CUDAError, ImportError) as error:
            if _is_the_sources_fault(error):
                raise

    def _serve(self, match: Match | None) -> Built | None:
        """Count a match as a hit, check its result, and return it as a build."""
        if match is None:
            return None
        matching.count_lookup(self._bundles, served_by=match.bundle)
        request, plan, result = match.request, match.plan, match.found.result
        if isinstance(request, CompileRequest):
            # The search has checked that the driver can run this code, so the warning about a newer compiler is off.
            request._replace(driver=None).check(plan, result)
        else:
            request.check(plan, result)
        served = None
        may_be_linked = plan.job.target != "cubin" or plan.job.settings.is_on("relocatable_device_code")
        if may_be_linked:
            served = ServedCode(request, result, match.found.of_older_major)
        return Built(request, plan, result, from_bundle=True, served=served, origin="bundle")


def _is_the_sources_fault(error: Exception) -> bool:
    return isinstance(error, CompileError) and not error._blames_toolchain


class InputReplacer:
    """Puts other code in the place of a link's inputs that came from bundles.

    Args:
        context: The toolchain and the stores with which an input is built.
        compiles_again: Whether to compile each such input again. If not, the bundle's build of an older CUDA major is
            taken. An input that has no replacement stays as it is.
    """

    def __init__(self, context: BuildContext, compiles_again: bool) -> None:
        self._context = context
        self._compiles_again = compiles_again
        # Another compiler may give another symbol to the same name expression.
        self._new_symbols: dict[bytes, bytes] = {}

    def replace_in(self, request: LinkRequest) -> LinkRequest | None:
        """Return the link with its inputs replaced, or None if no input has a replacement that differs."""
        inputs = request.inputs
        sources = tuple(map(self._replace, inputs.sources))
        if all(new.data == old.data for new, old in zip(sources, inputs.sources, strict=True)):
            return None
        names = {expression: self._new_symbols.get(symbol, symbol) for expression, symbol in inputs.names.items()}
        return request._replace(inputs=inputs._replace(sources=sources, names=names))

    def _replace(self, source: Source) -> Source:
        served = source.served
        if served is None:
            return source
        with contextlib.suppress(CUDAError, ImportError):
            if isinstance(served.request, FatbinRequest):
                images = tuple(map(self._replace, served.request.sources))
                repacked = build_with_toolchain(served.request._replace(sources=images), self._context)
                return _with_code(source, repacked.result.code)
            result = served.of_older_major
            if self._compiles_again:
                result = build_with_toolchain(served.request, self._context).result
            if result is not None and served.result is not None:
                self._new_symbols.update(zip(served.result.lowered, result.lowered, strict=True))
                return _with_code(source, result.code)._replace(kernels=result.kernels)
        return source


def _with_code(source: Source, code: bytes) -> Source:
    """Return a link's input with other bytes. It keeps its name, and the options that it remembers of its compile."""
    data, units = formats.read(code, source.kind)
    restore_suffixes(units, source.origins)
    return source._replace(data=data, units=units, served=None)
