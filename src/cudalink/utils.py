"""The cache names, where cuda.core has them."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from cudalink.cache.base import ProgramCacheResource, Store
from cudalink.cache.disk import FileStreamProgramCache
from cudalink.cache.key import digest_of, literal_key_of
from cudalink.cache.memory import InMemoryProgramCache
from cudalink.errors import InputError, InputTypeError
from cudalink.options.program import ProgramOptions
from cudalink.options.table import Effect
from cudalink.pipeline.caches import set_default_cache
from cudalink.pipeline.installed import Installed
from cudalink.plans.compile import read_expressions
from cudalink.program import Program

# The cache names, where cuda.core has them.

if TYPE_CHECKING:
    from cudalink.bundles.bundle import Bundle
    from cudalink.bundles.recording import record_bundle
    from cudalink.cache.redis import RedisProgramCache
else:
    _HOMES = {
        "Bundle": "cudalink.bundles.bundle",
        "record_bundle": "cudalink.bundles.recording",
        "RedisProgramCache": "cudalink.cache.redis",
    }

    def __getattr__(name):
        """Import these when they are first used, which keeps them out of a warm start."""
        if name not in _HOMES:
            raise AttributeError(f"module 'cudalink.utils' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


__all__ = [
    "Bundle",
    "FileStreamProgramCache",
    "InMemoryProgramCache",
    "ProgramCacheResource",
    "RedisProgramCache",
    "Store",
    "make_program_cache_key",
    "record_bundle",
    "set_default_cache",
]


# Keys for those who fill a store by hand.


def make_program_cache_key(
    *,
    code: str | bytes,
    code_type: str,
    options: ProgramOptions,
    target_type: str,
    name_expressions: Sequence[str | bytes] = (),
    extra_digest: bytes | None = None,
) -> bytes:
    """A key for storing one compile's bytes yourself. ``compile(cache=...)`` needs none, and is safer.

    The key covers the source, the flags and the library's build, but no header. Options that read headers therefore
    need `extra_digest`, your own digest of those files. Options that write files raise a ValueError.
    A flag in `extra_flags` counts as its option does.
    """
    if extra_digest is not None and not isinstance(extra_digest, bytes | bytearray | memoryview):
        raise InputTypeError(f"extra_digest must be bytes, not {type(extra_digest).__name__}.")
    program = Program(code, code_type, options)
    expressions = []
    if program._kind == "c++":
        _check_options(program, has_digest=extra_digest is not None)
        expressions = sorted(read_expressions(name_expressions), key=repr)
    plan = program._request(target_type, expressions).plan(Installed(may_guess=True))
    contents = [literal_key_of(plan)]
    if plan.job.settings.is_on("skip_host_code"):
        contents.append(b"skip_host_code")
    if extra_digest is not None:
        contents.append(bytes(extra_digest))
    return digest_of(f"cudalink manual 1 {plan.job.name!r} {expressions!r}", contents)


def _check_options(program: Program, *, has_digest: bool) -> None:
    if writers := program._settings.having(Effect.SIDE_EFFECT):
        raise InputError(f"{', '.join(writers)} has a side effect that a cached result would not have.")
    readers = program._settings.having(Effect.READS_HEADERS, Effect.USES_PCH)
    # Quoted includes are looked for in the folder that the name has.
    if "/" in program._name or "\\" in program._name:
        readers.append("name")
    if readers and not has_digest:
        raise InputError(
            f"With {', '.join(readers)}, the result depends on files that this key cannot see. "
            "Pass a digest of them as extra_digest, or use compile(cache=...), which follows them."
        )
