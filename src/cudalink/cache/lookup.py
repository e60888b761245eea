"""One plan's entries in the tiers."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from typing import TYPE_CHECKING

from cudalink.backends.base import Result
from cudalink.cache import entry
from cudalink.cache.key import exact_key_of, first_key_of, key_of
from cudalink.cache.tiers import Tier, Tiers
from cudalink.plans import Plan

if TYPE_CHECKING:
    from cudalink.cache.portable import Roots
    from cudalink.includes.manifest import Manifest

_MANIFESTS_KEPT = 32


class Lookup:
    def __init__(self, plan: Plan, tiers: Tiers) -> None:
        self._plan = plan
        self._tiers = tiers
        self.key = key_of(plan)
        self._changed_header: str | None = None

    @functools.cached_property
    def _roots(self) -> Roots:
        from cudalink.cache.portable import Roots

        return Roots(self._plan.job)

    def find(self) -> Result | None:
        """The first stored result whose headers are unchanged. It is copied into the tiers above its own."""
        for level, tier in enumerate(self._tiers.stores):
            if result := self._find_in(tier):
                tier.count(hit=True)
                for above in self._tiers.stores[:level]:
                    above.count(hit=False)
                    self._write(above, result)
                return result
        return None

    def _find_in(self, tier: Tier) -> Result | None:
        if result := self._find_under(tier, self.key):
            return result
        exact = exact_key_of(self._plan) if self._plan.job.reads_headers else self.key
        if exact != self.key and (result := self._find_under(tier, exact)):
            return result
        return self._find_under(tier, first_key_of(self._plan))

    def _find_under(self, tier: Tier, key: bytes) -> Result | None:
        found = _read(tier, key)
        if found is None:
            return None
        return self._trusted(found, None) or self._follow(tier, key, found)

    def _follow(self, tier: Tier, key: bytes, listed: entry.Entry) -> Result | None:
        from cudalink.cache.manifests import unpack_manifest

        digests: dict[str, bytes] = {}
        for packed in listed.manifests:
            manifest = self._roots.expand(unpack_manifest(packed))
            if (changed := manifest.first_change(digests)) is not None:
                self._changed_header = self._changed_header or changed
                continue
            found = _read(tier, _result_key(key, packed))
            if found is not None and (result := self._trusted(found, manifest)):
                return result._replace(manifest=manifest)
        return None

    def _trusted(self, found: entry.Entry, manifest: Manifest | None) -> Result | None:
        result = found.result
        if result is not None and found.version == 1:
            from cudalink.cache.first_release import can_trust

            return result if can_trust(self._plan.job, result, manifest) else None
        if result is not None and "\0" in result.log:
            return result._replace(log=self._roots.expand_log(result.log))
        return result

    def count_miss(self) -> None:
        for tier in self._tiers.stores:
            tier.count(hit=False)

    def explain_miss(self) -> str:
        from cudalink.cache import notes

        if self._changed_header is not None:
            return f"the header '{self._changed_header}' has changed, or has come or gone"
        return notes.explain(self._tiers.stores, self._plan)

    def save(self, result: Result) -> None:
        manifest = result.manifest
        if manifest is not None and manifest.why_uncacheable:
            _log_not_cached(self._plan, manifest.why_uncacheable)
        elif key_of(self._plan) != self.key:
            _log_not_cached(self._plan, "the library or the working directory changed during the build")
        else:
            for tier in self._tiers.stores:
                self._write(tier, result)

    def _write(self, tier: Tier, result: Result) -> None:
        from cudalink.cache import notes

        if not tier.takes_writes:
            return
        if result.log:
            result = result._replace(log=self._roots.shorten_log(result.log))
        manifest = result.manifest
        is_written = False
        if manifest is None or not (manifest.files or manifest.searched):
            is_written = tier.write(self.key, entry.encode_result(self.key, result))
        else:
            # A header can be gone by now.
            with contextlib.suppress(OSError):
                is_written = self._write_with_manifest(tier, result, manifest)
        if is_written:
            notes.add(tier, self._plan)

    def _write_with_manifest(self, tier: Tier, result: Result, manifest: Manifest) -> bool:
        from cudalink.cache.manifests import pack_manifest

        packed = pack_manifest(self._roots.shorten(manifest))
        count = _add_to_list(tier, self.key, packed, result)
        # Programs that differ only in their folders share a key. Once they crowd it, each gets its own as well.
        if count > _MANIFESTS_KEPT and (exact := exact_key_of(self._plan)) != self.key:
            _add_to_list(tier, exact, packed, result)
        return count > 0


def _read(tier: Tier, key: bytes) -> entry.Entry | None:
    data = tier.read(key)
    return None if data is None else entry.decode(key, data)


def _add_to_list(tier: Tier, key: bytes, packed: bytes, result: Result) -> int:
    """Returns how many manifests the key would have with no limit, or 0 if the store failed."""
    result_key = _result_key(key, packed)
    if not tier.write(result_key, entry.encode_result(result_key, result)):
        return 0
    manifests = [packed]
    if earlier := _read(tier, key):
        manifests += [other for other in earlier.manifests if other != packed]
    tier.write(key, entry.encode_manifests(key, manifests[:_MANIFESTS_KEPT]))
    return len(manifests)


def _result_key(key: bytes, packed_manifest: bytes) -> bytes:
    return hashlib.sha256(key + packed_manifest).digest()


def _log_not_cached(plan: Plan, reason: str) -> None:
    # A hit never logs, and this import would slow a warm start.
    import logging

    logging.getLogger("cudalink.cache").debug("'%s' is not cached: %s", plan.job.name, reason)
