"""Bundle: the public class that serves builds from a bundle's file.

It owns the file: it opens the file for each search, keeps the index between searches, and turns a damaged file into a
warning and a miss. search.py searches the open file.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING, Any, SupportsIndex, TypeVar

from cudalink import bundles
from cudalink.bundles import file as bundle_file
from cudalink.bundles.file import BundleIndex
from cudalink.bundles.search import Search
from cudalink.cache import misses
from cudalink.errors import InputTypeError, warn
from cudalink.formats.image import Damaged
from cudalink.formats.source import Source

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

_Answer = TypeVar("_Answer")

_counter_lock = threading.Lock()


class Bundle(bundles.BundleBase):
    """A file of recorded compiles, links and fatbins, to pass as ``cache=``.

    `record_bundle` or ``cudalink bundle record`` writes the file. A bundle answers whichever CUDA toolchain is
    installed, or if there is none, and loads no compiler to do so. It is never written to while it serves.

    A build is served if it was recorded with the same sources, options and target, your own headers are unchanged,
    and the driver can run its code. Anything else is a miss, and is built as usual. Set CUDALINK_ON_MISS=warn to be
    told why a build missed. Where a miss cannot be built and the options name no `arch`, the bundle serves its nearest
    build that the GPU can run. If it has no such build, a ToolchainError says why it missed.

    The file is not opened until a build asks for it. If it is then missing or damaged, the bundle warns once with a
    RuntimeWarning, and misses. A Bundle pickles as its path, so the counters of a copy start at zero.

    Args:
        path: The path of the file, or a package resource from `importlib.resources.files`, which may be in a zip.

    Attributes:
        hits: How many builds the bundle has served.
        misses: How many builds it was asked for and did not serve.

    Raises:
        TypeError: `path` is neither a path nor a package resource.

    Example:
        >>> program = Program('extern "C" __global__ void k() {}', "c++", ProgramOptions(arch=80))
        >>> with record_bundle("kernels.bundle"):
        ...     recorded = program.compile("cubin")
        >>> bundle = Bundle("kernels.bundle")
        >>> program.compile("cubin", cache=bundle).code == recorded.code
        True
        >>> bundle.hits, bundle.misses
        (1, 0)
    """

    # Pickles name the class by its public path, so that they do not depend on the layout of this package.
    __module__ = "cudalink.utils"

    def __init__(self, path: str | os.PathLike[str] | Traversable) -> None:
        self._file: str | Traversable
        if isinstance(path, str | os.PathLike):
            self._file = os.path.abspath(os.path.expanduser(path))
        elif hasattr(path, "open"):
            self._file = path
        else:
            raise InputTypeError(f"A bundle is a path or a package resource, not {type(path).__name__}.")
        self.hits = 0
        self.misses = 0
        self._index: BundleIndex | None = None
        self._last_fault = ""
        bundles.opened[repr(self)] = self

    def __repr__(self) -> str:
        return f"Bundle({str(self._file)!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # A subclass may take other arguments, so it is pickled in Python's usual way.
        if type(self) is not Bundle:
            return super().__reduce_ex__(protocol)
        return Bundle, (self._file,)

    def __setstate__(self, attributes: dict[str, object]) -> None:
        """Restore a pickle of a subclass. The copy counts as an opened bundle, although `__init__` does not run."""
        vars(self).update(attributes, hits=0, misses=0)
        bundles.opened[repr(self)] = self

    def _open(self) -> IO[bytes]:
        """Open the file. It is opened again for each search, because a new recording may have replaced it."""
        if isinstance(self._file, str):
            return open(self._file, "rb")
        return self._file.open("rb")

    def _read_index(self, file: IO[bytes]) -> BundleIndex:
        """Return the file's index. The index of the last search is reused if the file's header is unchanged."""
        self._index = bundle_file.read_index(file, self._index)
        return self._index

    def _has_build_of(self, sources: Sequence[Source]) -> bool:
        """Return whether the bundle holds any build of these sources or link inputs, with whatever options."""
        with contextlib.suppress(OSError, Damaged), self._open() as file:
            return any(self._read_index(file).with_family(bytes.fromhex(misses.family_of(sources))))
        return False

    def _ask(self, work: Callable[[Search], _Answer]) -> _Answer | None:
        """Open the file, call `work` with a `Search` of it, and return the result.

        A bad file never fails a build. If the file is damaged or cannot be read, this returns None, keeps the reason in
        `_last_fault` for the explanation of the miss, and warns the first time.
        """
        try:
            with self._open() as file:
                return work(Search(file, self._read_index(file)))
        except Damaged as damage:
            fault = f"it {damage}"
        except OSError as error:
            fault = f"it cannot be read ({error})"
        has_warned = bool(self._last_fault)
        self._last_fault = fault
        if not has_warned:
            warn(f"{self!r} gives no answer: {fault}.")
        return None

    def _count(self, *, hit: bool) -> None:
        """Count one lookup as a hit or a miss."""
        with _counter_lock:
            self.hits += hit
            self.misses += not hit
