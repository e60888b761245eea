"""One plan's entries in the tiers."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence

from cudalink.backends.base import Result
from cudalink.cache import base, entry
from cudalink.cache.base import Tier
from cudalink.cache.key import Roots, circumstances_of, exact_key_of, key_of, literal_key_of
from cudalink.cpp.manifest import Manifest
from cudalink.plans import Plan

_MANIFESTS_KEPT = 32


class Lookup:
    """Finds and stores the result of one plan.

    `changed_header` is a header that kept an entry from being served. `found_outdated` means that an entry of an
    earlier release was passed over.
    """

    def __init__(self, plan: Plan, stores: Sequence[Tier]) -> None:
        self.plan = plan
        self.stores = stores
        self.circumstances = circumstances_of(plan.job)
        self.key = key_of(plan, self.circumstances)
        self.changed_header: str | None = None
        self.found_outdated = False

    @functools.cached_property
    def _roots(self) -> Roots:
        return Roots(self.plan.job)

    @property
    def has_disk_store(self) -> bool:
        return any(tier.is_on_disk for tier in self.stores)

    def lock(self, wait: float | None) -> contextlib.AbstractContextManager[None]:
        return base.exclusive(self.stores, self.key, wait)

    def count_miss(self) -> None:
        for tier in self.stores:
            tier.count(hit=False)

    def find(self, *, with_older_keys: bool = True) -> Result | None:
        """The first stored result whose headers are unchanged. It is copied into the tiers above its own."""
        for level, tier in enumerate(self.stores):
            result = self._find_under(tier, self.key)
            if result is None and with_older_keys:
                # This is the key that 0.1.0 gave the plan.
                result = self._find_under(tier, literal_key_of(self.plan))
            if result is not None:
                tier.count(hit=True)
                for above in self.stores[:level]:
                    above.count(hit=False)
                    self.write(above, result)
                return result
        return None

    def _find_under(self, tier: Tier, key: bytes) -> Result | None:
        found = _read(tier, key)
        if found is None:
            return None
        if found.result is not None:
            return self._served(found, None)
        result = self._follow(tier, key, found.manifests)
        if result is None and len(found.manifests) == _MANIFESTS_KEPT and key == self.key:
            exact = exact_key_of(self.plan)
            crowded_out = _read(tier, exact)
            return self._follow(tier, exact, crowded_out.manifests if crowded_out else ())
        return result

    def _follow(self, tier: Tier, key: bytes, manifests: Sequence[bytes]) -> Result | None:
        digests: dict[str, bytes] = {}
        for packed in manifests:
            manifest, changed = self._roots.check(packed, digests)
            if changed is not None:
                self.changed_header = self.changed_header or changed
                continue
            found = _read(tier, _result_key(key, packed))
            if found and (result := self._served(found, manifest)):
                return result._replace(manifest=manifest)
        return None

    def _served(self, found: entry.Entry, manifest: Manifest | None) -> Result | None:
        result = found.result
        if result is None:
            return None
        if "\0" in result.log:
            result = result._replace(log=self._roots.expand_log(result.log))
        job = self.plan.job
        if entry.is_outdated(found.version, job, result, manifest):
            self.found_outdated = True
            return None
        if found.version >= entry.TRUSTED_SINCE:
            return result
        from cudalink.cache import older_releases

        if not older_releases.can_trust(found.version, job, result, manifest):
            self.found_outdated = True
            return None
        return result._replace(log=older_releases.log_with_remarks(job, result._replace(manifest=manifest)))

    def write(self, tier: Tier, result: Result) -> bool:
        """Returns whether the result was stored."""
        if result.log:
            result = result._replace(log=self._roots.shorten_log(result.log))
        manifest = result.manifest
        if manifest is None or not (manifest.files or manifest.searched):
            return base.write(tier, self.key, entry.encode_result(self.key, result))
        # A header can be gone by now.
        with contextlib.suppress(OSError):
            packed = self._roots.shorten(manifest).pack()
            count = _add_to_list(tier, self.key, packed, result)
            # Programs that differ only in their folders share a key. Once they crowd it, each gets its own as well.
            if count > _MANIFESTS_KEPT and (exact := exact_key_of(self.plan)) != self.key:
                _add_to_list(tier, exact, packed, result)
            return count > 0
        return False


def _read(tier: Tier, key: bytes) -> entry.Entry | None:
    data = base.read(tier, key)
    return None if data is None else entry.decode(key, data)


def _add_to_list(tier: Tier, key: bytes, packed: bytes, result: Result) -> int:
    """Returns how many manifests the key would have with no limit, or 0 if the store failed."""
    result_key = _result_key(key, packed)
    if not base.write(tier, result_key, entry.encode_result(result_key, result)):
        return 0
    manifests = [packed]
    if earlier := _read(tier, key):
        manifests += [other for other in earlier.manifests if other != packed]
    base.write(tier, key, entry.encode_manifests(key, manifests[:_MANIFESTS_KEPT]))
    return len(manifests)


def _result_key(key: bytes, packed_manifest: bytes) -> bytes:
    return hashlib.sha256(key + packed_manifest).digest()
