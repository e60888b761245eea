"""The stores, bundles and cache keys. They are in a module of this name because cuda.core has its own there."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from cudalink.cache.base import ProgramCacheResource, Store
from cudalink.cache.disk import FileStreamProgramCache
from cudalink.cache.key import digest_of, literal_key_of
from cudalink.cache.memory import InMemoryProgramCache
from cudalink.errors import InputError, InputTypeError
from cudalink.linker import INSTALLED
from cudalink.options.program import ProgramOptions
from cudalink.options.table import Effect
from cudalink.pipeline.caches import set_default_cache
from cudalink.plans.compile import read_expressions
from cudalink.program import Program, Recipe, recipe_of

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


def make_program_cache_key(
    *,
    code: str | bytes,
    code_type: str,
    options: ProgramOptions,
    target_type: str,
    name_expressions: Sequence[str | bytes] = (),
    extra_digest: bytes | None = None,
) -> bytes:
    """Return a key under which you can store one compile's bytes yourself.

    ``Program.compile(cache=...)`` needs no such key, and is safer, because it also notices an edit of a header. This
    key covers the source, the flags and the exact build of the compiler, but no header.

    Args:
        code: The source, as for `Program`.
        code_type: Its language.
        options: How it is compiled. A flag in `extra_flags` counts as its option does.
        target_type: The target of the compile.
        name_expressions: The name expressions of the compile. Their order does not matter.
        extra_digest: Your own digest of all else that the result depends on. Options that read headers require it.

    Returns:
        32 bytes.

    Raises:
        InputError: An option writes a file, or reads headers although there is no `extra_digest`. This is also a
            ValueError.

    Example:
        >>> source, options = "__global__ void k() {}", ProgramOptions(arch="sm_80")
        >>> key = make_program_cache_key(code=source, code_type="c++", options=options, target_type="cubin")
        >>> store = InMemoryProgramCache()
        >>> store[key] = Program(source, "c++", options).compile("cubin")
        >>> ObjectCode.from_cubin(store[key]).info.arch
        'sm_80'
    """
    if extra_digest is not None and not isinstance(extra_digest, bytes | bytearray | memoryview):
        raise InputTypeError(f"extra_digest must be bytes, not {type(extra_digest).__name__}.")
    recipe = recipe_of(Program(code, code_type, options))
    expressions = []
    if recipe.language == "c++":
        _check_options(recipe, has_digest=extra_digest is not None)
        expressions = sorted(read_expressions(name_expressions), key=repr)
    plan = recipe.request(target_type, expressions).plan(INSTALLED)
    contents = [literal_key_of(plan)]
    if plan.job.settings.is_on("skip_host_code"):
        contents.append(b"skip_host_code")
    if extra_digest is not None:
        contents.append(bytes(extra_digest))
    return digest_of(f"cudalink manual 1 {plan.job.name!r} {expressions!r}", contents)


def _check_options(recipe: Recipe, *, has_digest: bool) -> None:
    """Raise if the result would depend on something that a key made by hand does not cover."""
    if writers := recipe.settings.having(Effect.SIDE_EFFECT):
        raise InputError(f"{', '.join(writers)} has a side effect that a cached result would not have.")
    readers = recipe.settings.having(Effect.READS_HEADERS, Effect.USES_PCH)
    # Quoted includes are looked for in the folder that the name has.
    if "/" in recipe.name or "\\" in recipe.name:
        readers.append("name")
    if readers and not has_digest:
        raise InputError(
            f"With {', '.join(readers)}, the result depends on files that this key cannot see. "
            "Pass a digest of them as extra_digest, or use compile(cache=...), which follows them."
        )
