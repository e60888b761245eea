"""Deciding what takes the place of each include."""

import functools
import re
from collections.abc import Set

from cudalink.nvcc import standard
from cudalink.nvcc.host_headers import HostHeaders
from cudalink.skipping import macros
from cudalink.skipping.files import Header
from cudalink.skipping.selection import Selection

_FOLDER = "cudalink/instead_of/"
# A using-directive may open these although device code needs nothing in them. Whatever it needs is brought.
_NAMESPACES_OF_HOST_LIBRARIES = frozenset(("at", "c10", "torch", "thrust", "cub"))
# Under "using namespace std", these compete with CUDA's own functions, and win for some types.
_OVERLOADED_BY_STD = frozenset(("min", "max"))
_NAME_OF_THE_DRIVER = r"CU\w+|cu(?:[A-Z]|uint)\w+|cudaError_enum|__cuda_cuda_h__"
# These headers do the same whether or not <cuda.h> came before them. A name with no folder and no suffix is standard.
_INDIFFERENT_TO_THE_DRIVERS_HEADER = (
    r"\w+|(?:assert|float|limits|math|std\w+|string|time|unistd)\.h|(?:torch|ATen|c10|sys)/.+"
    r"|cuda_(?:bf16|fp16|runtime|runtime_api)\.h|device_launch_parameters\.h"
)


class Includes:
    """Chooses what each include of a library or a host header becomes.

    `replacements` are the headers that give what device code would have got through host headers, by their names.
    `names` are the words and the pairs, such as ``std::min``, that the kept code and the name expressions have.
    """

    def __init__(self, selection: Selection, more_names: Set[str]) -> None:
        self._source = selection.outline.unit.source
        self._headers = selection.outline.unit.headers
        foreign = selection.foreign.all_in(selection.kept_tokens) | more_names
        # A specialisation declares no name of its own.
        specialised = (kept.name for kept in selection.kept() if kept.is_specialisation)
        foreign |= {name.decode("latin-1") for name in specialised if name not in selection.outline.templates}
        self._open = selection.foreign.open_namespaces & (_NAMESPACES_OF_HOST_LIBRARIES | {"std"})
        self._maybe = foreign | {f"{namespace}::{name}" for namespace in self._open for name in foreign}
        self.names = foreign | {word.decode("latin-1") for word in selection.kept_words}
        if "std" in self._open:
            likely = (name for name in foreign if "_" in name or name in _OVERLOADED_BY_STD)
            self.names |= {f"std::{name}" for name in likely if standard.home_in_std(name)}
        in_std = {name.removeprefix("std::") for name in self._maybe if name.startswith("std::")}
        # Many slow headers list names such as std::min too. Those names get a quick header of their own.
        self._in_std = in_std - standard.light_names()

        self.replacements: dict[str, bytes] = {}
        self._replacement_of_row: dict[str, str] = {}
        for row, header in selection.outline.unit.skipped_rows:
            of_the_row = [
                other for other in selection.outline.unit.headers if other.row and other.row.headers == row.headers
            ]
            if text := self._text_in_place_of(row, of_the_row):
                self._replacement_of_row[row.headers] = _FOLDER + header.name
                self.replacements[_FOLDER + header.name] = text

    def replacement(self, header: Header) -> str | None:
        """Return the name to include in place of a header that is not the user's, or None to include nothing."""
        if header.row is not None:
            return self._replacement_of_row.get(header.row.headers)
        if header.name == "cuda.h" and header.path and not self._needs_the_drivers_header:
            return None
        if header.is_of_the_cxx_library and self._in_std.isdisjoint(standard.names_in_std(header.name)):
            return None
        return header.name

    @functools.cached_property
    def _needs_the_drivers_header(self) -> bool:
        """Return whether <cuda.h> may matter. Many files include it for no reason, and it doubles a small compile."""
        others = (header.name for header in self._headers if header.file is None and header.name != "cuda.h")
        may_test_its_macros = any(not re.fullmatch(_INDIFFERENT_TO_THE_DRIVERS_HEADER, name) for name in others)
        return may_test_its_macros or any(re.fullmatch(_NAME_OF_THE_DRIVER, name) for name in self.names)

    def _text_in_place_of(self, row: HostHeaders, headers: list[Header]) -> bytes:
        included: list[str] = []
        for names, brought in row.brings.items():
            if any(map(re.compile(names).fullmatch, self._maybe)):
                included += brought
        versions = {name.encode("latin-1") for name in self.names if "VERSION" in name}
        for library in (found for header in headers for found in self._source.libraries_of(header)) if versions else ():
            if not versions.isdisjoint(self._source.macros_of(library)):
                included.append(library.name)
        lines = [*macros.definitions_of_row(row), *(f"#include <{name}>".encode() for name in dict.fromkeys(included))]
        if row.brings:
            lines += (f"namespace {name} {{}}".encode() for name in sorted(self._open - {"std"}))
        return b"".join(line + b"\n" for line in lines)
