"""Whether a PCH can serve sources that have other names than the source that made it.

A JIT front end gives each source a name of its own, so sharing a PCH between names matters. The rest of a source gets
its own name whichever PCH it uses. But there are three ways in which the includes can depend on the name:

- NVRTC builds a *module ID* from the name, and puts it into the symbols that have internal linkage. It normally does
  that after the whole source is parsed. A few declarations make it do so at once, such as a static variable inside a
  static function in a namespace. The PCH then has the ID, and gives it to every source that uses the PCH.
- A header can expand ``__BASE_FILE__``.
- A header can include the main source, or ask for it with ``__has_include``. NVRTC finds that source in memory.
"""

import os
import re
from collections.abc import Iterable

from cudalink.cpp import lexer
from cudalink.cpp.manifest import Manifest
from cudalink.pch.store import PchRecord
from cudalink.toolchain import process

# This matches __BASE_FILE__, and the first and the last of the fragments from which ## could build it.
_BASE_FILE = rb"__B(?:A|AS|ASE)?\b|__BASE_|BASE_FILE|\b_?FILE__\b"
_CHUNK_BYTES = 1 << 18


def depends_on_name(pch: str, name: str, manifest: Manifest, users_texts: Iterable[bytes]) -> bool:
    """Return whether a PCH file that the source `name` has just made could give other sources a wrong result."""
    if _is_looked_for(name, manifest) or any(re.search(_BASE_FILE, lexer.spliced(text)) for text in users_texts):
        return True
    return _file_contains(pch, _start_of_module_id(name))


def serves(record: PchRecord, name: str) -> bool:
    """Return whether a PCH gives the source `name` what a plain compile would give, as far as the name matters."""
    if record.creator is not None:
        return record.creator == name
    return not _is_looked_for(name, record.manifest)


def _start_of_module_id(name: str) -> bytes:
    """Return the bytes with which the module ID of a source starts: b"00000000_4_a_cu_" for "src/a.cu"."""
    file = os.path.basename(process.encode_source_name(name))
    return b"00000000_%d_%s_" % (len(file), re.sub(rb"\W", b"_", file))


def _file_contains(path: str, text: bytes) -> bool:
    """Search a file in overlapping chunks. A PCH has hundreds of megabytes, which a memory map would make resident."""
    with open(path, "rb", buffering=0) as file:
        for start in range(0, os.path.getsize(path), _CHUNK_BYTES):
            file.seek(start)
            if text in file.read(_CHUNK_BYTES + len(text)):
                return True
    return False


def _is_looked_for(name: str, manifest: Manifest) -> bool:
    """Return whether the includes may have looked for a file with the source's name, in any folder."""
    file = os.path.basename(name)
    paths = (*manifest.files, *manifest.searched)
    return any(os.path.basename(path) == file for path in paths if path.endswith(file))
