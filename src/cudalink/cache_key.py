"""Keys for those who fill a store by hand."""

from __future__ import annotations

from cudalink.errors import InputError, InputTypeError
from cudalink.options.program import ProgramOptions
from cudalink.plans import digest_of
from cudalink.program import Program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_READ_FILES = ("include_path", "pre_include", "pch", "use_pch", "pch_dir")
_SIDE_EFFECTS = ("create_pch", "time", "fdevice_time_trace")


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
    """
    if extra_digest is not None and not isinstance(extra_digest, bytes | bytearray | memoryview):
        raise InputTypeError(f"extra_digest must be bytes, not {type(extra_digest).__name__}.")
    program = Program(code, code_type, options)
    values, expressions = program._values, []
    if program.backend == "NVRTC":
        if writers := [field for field in _SIDE_EFFECTS if values.get(field)]:
            raise InputError(f"{', '.join(writers)} has a side effect that a cached result would not have.")
        readers = [field for field in _READ_FILES if values.get(field)]
        readers += ["name"] * any(separator in program._name for separator in "/\\")
        if readers and extra_digest is None:
            raise InputError(
                f"With {', '.join(readers)}, the result depends on files that this key cannot see. "
                "Pass a digest of them as extra_digest, or use compile(cache=...), which follows them."
            )
        given = (name_expressions,) if isinstance(name_expressions, str | bytes) else name_expressions
        expressions = sorted(set(given), key=repr) if all(isinstance(e, str | bytes) for e in given) else list(given)
    plan = program._plan(target_type, expressions)
    extra = () if extra_digest is None else (bytes(extra_digest),)
    return digest_of(f"cudalink manual 1 {plan.name!r} {expressions!r}", [plan.key(), *extra])
