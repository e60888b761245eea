"""Write the user's files again, without their host code and with their conditions decided.

The original text is edited, and not the preprocessor's output, so that NVRTC's messages and debug information point at
what the user wrote. Every line stays where it was. So does every column, except after a text that is longer than what
it replaces.

`RewrittenSource` does this in three parts:

1. `_new_tokens_of` decides what becomes of each preprocessed token. Most stay or are removed. A few are respelled, such
   as the attributes that NVRTC ignores where nvcc accepts them.
2. `_IncludeReplacer` decides what becomes of each include that is not of a file of the user's.
3. The changed tokens are traced back to the files, and blanked or overwritten there. The conditions and the branches
   that were not taken are blanked too, because the compile does not have the macros that decided them.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from typing import NamedTuple

from cudalink.cpp import lexer
from cudalink.errors import CompileError
from cudalink.formats.text import decode_log, encode
from cudalink.nvcc import host_compiler, standard
from cudalink.nvcc.host_compiler import HostHeaders
from cudalink.skipping import files
from cudalink.skipping.files import ResolvedHeader, UserFile, include_directive, line_directive
from cudalink.skipping.hazards import Placeholders
from cudalink.skipping.outline import Outline
from cudalink.skipping.parsing import DEVICE_MARKS, Declaration, DeclarationKind
from cudalink.skipping.preprocessing import TO_SPACES, Inclusion, ReachedInclude, Segment
from cudalink.skipping.selection import NOT_EXPORTED, Fate, Selection

# The generated headers that replace host headers are named as if they were in this folder.
_REPLACEMENT_FOLDER = "cudalink/instead_of/"
# A using-directive may open these namespaces although device code needs nothing in them, so they are declared empty.
# Any name that device code does need comes from a header that is included for it.
_NAMESPACES_OF_HOST_LIBRARIES = frozenset(("at", "c10", "torch", "thrust", "cub"))
# Under "using namespace std", these compete with CUDA's own functions, and win for some types.
_OVERLOADED_BY_STD = frozenset(("min", "max"))
# The names that <cuda.h> declares.
_NAME_OF_THE_DRIVER = r"CU\w+|cu(?:[A-Z]|uint)\w+|cudaError_enum|__cuda_cuda_h__"
# These headers do the same whether or not <cuda.h> came before them. A name with no folder and no suffix is standard.
_INDIFFERENT_TO_THE_DRIVERS_HEADER = (
    r"\w+|(?:assert|float|limits|math|std\w+|string|time|unistd)\.h|(?:torch|ATen|c10|sys)/.+"
    r"|cuda_(?:bf16|fp16|runtime|runtime_api)\.h|device_launch_parameters\.h"
)

_ATTRIBUTE_KEYWORDS = (b"__attribute__", b"__align__")
_CLASS_KEYS = (b"struct", b"class", b"union", b"enum")
_LAYOUT_ATTRIBUTES = (b"packed", b"aligned")

# These pragmas affect all the code after them, so they stay even if the declaration beside them is removed.
_LASTING_PRAGMA = rb'"?\s*(?:pack|(?:nv_)?diag|GCC\s+diagnostic|nv_hdrstop)'
_PRAGMA_OPERATOR_TOKENS = 4
# This macro expands to nothing. Between a macro's name and a parenthesis, it keeps that macro from being expanded.
_EMPTY_MACRO = "__cudalink_nothing"
# A skipped namespace may have had templates called min and max, which win over CUDA's functions for some types. These
# deleted templates make such a call an error, where it would silently call CUDA's function.
_GENERIC_FUNCTIONS = b"".join(
    b"template <class T> __device__ void %s(const T &, const T &) = delete;" % name for name in (b"min", b"max")
)


class RewrittenSource:
    """The new text of the main source and of each header of the user's.

    Args:
        selection: The declarations that stay.
        expressions: The words and the qualified pairs in the name expressions.

    Attributes:
        main_text: The main source.
        header_texts: The headers to give NVRTC in memory, by name. A header gets a text for each time that it is
            included, because each time can take other branches.
        pre_includes: The new value of the option `pre_include`.
        macros: The definitions to add to the option `define_macro`.
        new_tokens: What became of each token of the unit. A removed token is empty.
        includes: What became of the other includes.
    """

    def __init__(self, selection: Selection, expressions: Set[str]) -> None:
        self._unit = unit = selection.outline.unit
        self.new_tokens = _new_tokens_of(selection)
        self._edits: dict[Inclusion, list[_TextEdit]] = defaultdict(list)
        self._segments: dict[Inclusion, list[Segment]] = defaultdict(list)
        self._written_words: set[bytes] = set()
        self.macros: tuple[str, ...] = ()
        for segment in unit.segments:
            self._segments[segment.inclusion].append(segment)
            self._edits[segment.inclusion] += self._edits_in(segment)
        # A macro that a condition tests was expanded by the preprocessor, so the tokens do not show its name. The new
        # text still has the name, and needs the header that defines it.
        given = unit.macros.reached_from(self._written_words) & unit.source.tested_words
        self.includes = _IncludeReplacer(selection, expressions | {word.decode("latin-1") for word in given})

        pre_include_file, *others = unit.inclusions
        main = next(inclusion for inclusion in others if inclusion.file is unit.source.main)
        self._names = _names_of([inclusion for inclusion in others if inclusion is not main and not inclusion.is_empty])
        self.pre_includes = tuple(filter(None, map(self._replacement, pre_include_file.includes.values())))
        self.main_text = self._text_of(main)
        self.header_texts = {
            name: _renaming_directive(inclusion.file, name) + self._text_of(inclusion)
            for inclusion, name in self._names.items()
        }
        self.header_texts |= self.includes.replacements

    def _edits_in(self, segment: Segment) -> Iterator[_TextEdit]:
        """Yield the edits that give the segment its new tokens.

        If only a part of a macro's expansion stays, the use of the macro is replaced by that part.
        """
        old = self._unit.tokens[segment.tokens.start : segment.tokens.stop]
        new = self.new_tokens[segment.tokens.start : segment.tokens.stop]
        if not any(new):
            yield _TextEdit(segment.start, segment.end, b"")
            return
        words = set(re.findall(rb"[A-Za-z_]\w*", segment.inclusion.code[segment.start : segment.end]))
        self._written_words |= words
        must_be_written_out = self._needs_the_host_compiler(words)
        if new == old and not must_be_written_out:
            return
        rows = zip(self._unit.spans_in(segment), old, new, strict=True)
        for span, group in itertools.groupby(rows, key=operator.itemgetter(0)):
            _, before, after = zip(*group, strict=True)
            written = segment.inclusion.code[span.start : span.stop]
            if before != after or (must_be_written_out and before != (written,)):
                tokens = list(filter(None, after))
                if before != (written,):
                    tokens = [self._kept_from_expanding(token, segment, span) for token in tokens]
                yield _TextEdit(span.start, span.stop, b" ".join(tokens))

    def _needs_the_host_compiler(self, words: set[bytes]) -> bool:
        """Return whether these words use a macro such as __NVCC__, which the preprocessor had and the compile will not.

        Such a use has to be written out. The host compiler's version is an exception: it is not known unless an option
        gives it, so a use of the version is left to fail.
        """
        reserved = {word.decode() for word in self._unit.macros.reached_from(words) if word.startswith(b"_")}
        of_the_host = set(filter(host_compiler.is_host_compiler_macro, reserved))
        return bool(of_the_host) and of_the_host.isdisjoint(
            host_compiler.version_macros().keys() - self._unit.source.macros_in_options
        )

    def _kept_from_expanding(self, token: bytes, segment: Segment, span: range) -> bytes:
        """Return how to write a token of a macro's expansion, so that the compile does not expand it a second time."""
        macros = self._unit.macros
        if token not in macros.words or token not in macros.reached_from(macros.words[token]):
            return token
        if token in macros.function_like:
            self.macros = (f"{_EMPTY_MACRO}=",)
            return token + b" " + _EMPTY_MACRO.encode()
        if macros.words[token] == {token}:
            return token
        raise CompileError(
            f"{segment.inclusion.file.line_at(span.start)}: a macro here gives both device code and host code, "
            f"and uses '{decode_log(token)}', which is defined in terms of itself. Split the macro in two.",
            "",
        )

    def _replacement(self, include: ReachedInclude) -> str | None:
        """Return the name to include in place of this include, or None to include nothing."""
        if include.header.file is None:
            return self.includes.replacement(include.header)
        return self._names.get(include.inclusion) if include.inclusion else None

    def _text_of(self, inclusion: Inclusion) -> bytes:
        """Return the new text of a file for one pass through it."""
        text = bytearray(inclusion.code)
        edits = self._edits[inclusion]
        for edit in edits:
            text[edit.start : edit.end] = text[edit.start : edit.end].translate(TO_SPACES)
        insertions = [edit for edit in edits if edit.text]
        for directive in inclusion.file.directives:
            if directive.start in inclusion.evaluated:
                if self._stays(inclusion, directive):
                    text[directive.start : directive.end] = inclusion.file.data[directive.start : directive.end]
                elif replacement := self._directives_for(inclusion, directive):
                    insertions.append(_TextEdit(directive.start, directive.end, replacement))
        return _with_insertions(bytes(text), sorted(insertions))

    def _stays(self, inclusion: Inclusion, directive: lexer.Directive) -> bool:
        """Return whether a directive that the preprocessor evaluated stays as it is."""
        if directive.name.startswith((b"if", b"el", b"endif")) or inclusion.restorations.get(directive.start):
            return False
        if include := inclusion.includes.get(directive.start):
            is_literal = directive.operand.startswith((b"<", b'"'))
            return include.header.file is None and is_literal and self._replacement(include) == include.header.name
        if directive.name != b"pragma" or re.match(_LASTING_PRAGMA, directive.operand):
            return True
        if re.match(rb"once|push_macro|pop_macro", directive.operand):
            return False
        # Any other pragma, such as "#pragma unroll", belongs to the code after it, and stays if that code does.
        segments = self._segments[inclusion]
        position = bisect.bisect_right(segments, directive.end, key=lambda segment: segment.end)
        following = segments[position : position + 1]
        return all(any(self.new_tokens[segment.tokens.start : segment.tokens.stop]) for segment in following)

    def _directives_for(self, inclusion: Inclusion, directive: lexer.Directive) -> bytes:
        """Return what replaces a directive that does not stay."""
        include = inclusion.includes.get(directive.start)
        name = include and self._replacement(include)
        text = include_directive(name) if name else b""
        if include and include.header.file is None and name and '"' not in name:
            text = encode(f"#include <{name}>")
        restoration = inclusion.restorations.get(directive.start)
        if not restoration or (include and not name):
            return text
        # These take more lines than the directive had, so the lines are numbered again.
        line = line_directive(inclusion.file.line_at(directive.start))
        if include:
            return b"\n".join([*re.findall(rb"(?m)^#undef (?:min|max)$", restoration), line + text, restoration, line])
        return b"\n%s\n%s" % (restoration, line)


class _TextEdit(NamedTuple):
    """A change to a file: the bytes from `start` to `end` become spaces, and `text` is written at `start`."""

    start: int
    end: int
    text: bytes


def _names_of(inclusions: list[Inclusion]) -> dict[Inclusion, str]:
    """Return the name of the header in memory that holds the text of each inclusion."""
    counts: Counter[UserFile] = Counter()
    names = {}
    for inclusion in inclusions:
        file = inclusion.file
        counts[file] += 1
        names[inclusion] = file.alias if counts[file] == 1 else f"{file.alias}#{counts[file]}"
    return names


def _renaming_directive(file: UserFile, name: str) -> bytes:
    """Return the line that makes messages use the file's own name."""
    return b"" if name == file.name else lexer.line_directive(encode(file.name))


def _with_insertions(blanked: bytes, insertions: list[_TextEdit]) -> bytes:
    """Write each text into the blanked file. It overwrites spaces, and then pushes the rest of its line along."""
    starts = [edit.start for edit in insertions] + [len(blanked)]
    pieces = [blanked[: starts[0]]]
    for edit, (start, end) in zip(insertions, itertools.pairwise(starts), strict=True):
        covered = blanked[start : min(start + len(edit.text), end)]
        pieces.append(edit.text + covered.lstrip(b" ") + blanked[start + len(covered) : end])
    return b"".join(pieces)


def _new_tokens_of(selection: Selection) -> list[bytes]:
    """Return the text that each token of the unit becomes. A removed token becomes empty.

    The list has the same indices as the unit's tokens, so any added code is attached to an existing token.
    """
    outline = selection.outline
    new_tokens = list(outline.tokens)
    # Every declaration is removed, and then what stays is put back. The braces of namespaces are never removed.
    for declaration in outline.top_level:
        new_tokens[declaration.tokens.start : declaration.tokens.stop] = [b""] * len(declaration.tokens)
    for number, (declaration, fate) in enumerate(selection.fates.items(), 1):
        if fate is Fate.LAYOUT_ONLY:
            new_tokens[declaration.tokens.start] = _dummy_for(selection, declaration, number)
        else:
            _keep_tokens(selection, declaration, new_tokens)
    _respell_for_nvrtc(selection, new_tokens)
    for declaration, text in Placeholders(selection).texts():
        new_tokens[declaration.tokens.start] += text
    for declaration in selection.refusals:
        if declaration.kind is DeclarationKind.USING and {b"std", b"torch", b"at", b"enum"}.isdisjoint(
            declaration.words
        ):
            new_tokens[declaration.tokens.start] = _stand_in_for_using(declaration)
    _keep_lasting_pragmas(outline, new_tokens)
    return new_tokens


def _keep_tokens(selection: Selection, declaration: Declaration, new_tokens: list[bytes]) -> None:
    """Put the tokens that stay of a declaration back into `new_tokens`, adjusted so that NVRTC accepts them."""
    tokens = selection.outline.tokens
    is_declared_only = selection.fates[declaration] is Fate.DECLARED
    is_host_function = selection.is_host_function(declaration)
    unwanted = {b"__host__"} if is_host_function else set()
    # NVRTC wants a body for a static or inline function that anything names, even code that is never used.
    if declaration.kind is DeclarationKind.FUNCTION and (
        is_declared_only or (is_host_function and not declaration.has_body)
    ):
        unwanted |= NOT_EXPORTED - {b"static"} if declaration.owner else NOT_EXPORTED
    for index in selection.tokens_that_stay(declaration):
        if tokens[index] not in unwanted:
            new_tokens[index] = tokens[index]
    if is_declared_only:
        new_tokens[declaration.forward_declaration.stop] = b";"
    else:
        for statement in selection.throws_in(declaration):
            new_tokens[statement.start] = b"__trap()"
    # A table of virtual functions points at each of them, so each needs a body.
    is_undefined = new_tokens[declaration.head.stop : declaration.head.stop + 1] == [b";"]
    if is_host_function and is_undefined and selection.outline.is_virtual(declaration):
        new_tokens[declaration.head.stop] = b"{__trap();}"


def _dummy_for(selection: Selection, member: Declaration, number: int) -> bytes:
    """Return a member with the same effect on its class's layout: a pointer, a virtual function or a constructor.

    `number` makes the dummy differ from the other dummies.
    """
    if member.is_field:
        return b"struct _skipped " + selection.outline.pointer_declarators(member)
    if selection.outline.is_virtual(member):
        return b"virtual void _%d(){}" % number
    return b"%s(char(*)[%d],int**);" % (member.name, number)


def _stand_in_for_using(directive: Declaration) -> bytes:
    """Return the code that replaces a refused ``using namespace``: it opens a namespace with `_GENERIC_FUNCTIONS`."""
    name = b"_skipped%d" % directive.tokens.start
    return b"namespace %s {%s} using namespace %s;" % (name, _GENERIC_FUNCTIONS, name)


def _keep_lasting_pragmas(outline: Outline, new_tokens: list[bytes]) -> None:
    """Put back each ``_Pragma`` operator that affects later code. Raise for a pop_macro, which NVRTC would ignore."""
    for index in (index for index, token in enumerate(outline.tokens) if token == b"_Pragma"):
        if b"pop_macro" in outline.at(index + 2):
            line = outline.unit.line_of(index)
            raise CompileError(
                f"{line}: NVRTC ignores a pop_macro that comes from a macro. Write #pragma pop_macro.", ""
            )
        if re.match(_LASTING_PRAGMA, outline.at(index + 2)):
            whole = slice(index, index + _PRAGMA_OPERATOR_TOKENS)
            new_tokens[whole] = outline.tokens[whole]


def _respell_for_nvrtc(selection: Selection, new_tokens: list[bytes]) -> None:
    """Change the attributes and specifiers in `new_tokens` that nvcc accepts, and that NVRTC ignores or rejects."""
    outline = selection.outline
    for index in selection.kept_tokens:
        token = outline.tokens[index]
        if token in _CLASS_KEYS and outline.at(index - 1) != b"enum":
            _move_before_the_name(outline, index, new_tokens)
        elif token == b"register":
            # C++17 has dropped this specifier, but nvcc still accepts it.
            new_tokens[index] = b""
        elif token == b"[" and outline.at(index + 1) == b"[":
            _respell_as_gnu(outline, index, new_tokens)

    # Remove the marks that mean nothing on this kind of declaration.
    for declaration in selection.kept():
        if declaration.kind is DeclarationKind.VARIABLE:
            misplaced = frozenset([b"__host__"])
        elif declaration.kind is DeclarationKind.TYPE and not declaration.declares_objects:
            misplaced = DEVICE_MARKS | {b"__host__"}
        else:
            continue
        for index in declaration.head:
            if outline.tokens[index] in misplaced:
                new_tokens[index] = b""


def _move_before_the_name(outline: Outline, key: int, new_tokens: list[bytes]) -> None:
    """Move the attributes after a type's closing brace, where NVRTC ignores them, to its keyword at the index `key`.

    ``struct A {...} __align__(8);`` becomes ``struct __align__(8) A {...};``.
    """
    if outline.at(key) == b"enum" and outline.at(key + 1) in _CLASS_KEYS:
        key += 1
    brace = key + 1
    while outline.at(brace) not in (b"{", b";", b"=", b")", b">", b"", b"class", b"typename"):
        if outline.at(brace) == b"(" and outline.at(brace - 1) not in (*_ATTRIBUTE_KEYWORDS, b"alignas", b"decltype"):
            return
        brace = outline.after(brace)
    if outline.at(brace) != b"{" or new_tokens[brace] != b"{":
        return
    start = end = outline.after(brace)
    while outline.at(end) in _ATTRIBUTE_KEYWORDS:
        end = outline.after(end + 1)
    if end > start:
        new_tokens[key] = b" ".join([new_tokens[key], *new_tokens[start:end]])
        new_tokens[start:end] = [b""] * (end - start)


def _respell_as_gnu(outline: Outline, start: int, new_tokens: list[bytes]) -> None:
    """Write ``[[gnu::packed]]`` and ``[[gnu::aligned(n)]]`` with ``__attribute__``."""
    inner = range(start + 1, outline.after(start + 1))
    prefix = outline.tokens[inner.start + 1 : inner.start + 4]
    if [word.strip(b"_") for word in prefix] == [b"using", b"gnu", b":"]:
        attributes = outline.tokens[inner.start + 1 + len(prefix) : inner.stop - 1]
        new_tokens[start : inner.stop] = [b""] * (inner.stop - start)
        new_tokens[inner.stop] = b"__attribute__((%s))" % b" ".join(attributes)
        return
    moved = []
    for item in outline.items_in(inner):
        words = [outline.tokens[index].strip(b"_") for index in item]
        is_scoped = words[:2] == [b"gnu", b"::"]
        if is_scoped and len(words) > 2 and words[2] in _LAYOUT_ATTRIBUTES:
            end = outline.after(item[-1])
            moved.append(b"__attribute__((%s))" % b" ".join(outline.tokens[item[2] : end]))
            new_tokens[item[0] : end] = [b""] * (end - item[0])
    if moved:
        new_tokens[inner.stop] = b" ".join([b"]", *moved])


class _IncludeReplacer:
    """Chooses what each include of a library's header or of a host header becomes.

    A host header can give device code something, as PyTorch's headers give it ``__half``. Such an include is replaced
    by a generated header, which includes only the parts that the code names. A few other headers are left out if no
    code needs them, because they are slow to compile.

    Args:
        selection: The declarations that stay.
        more_names: The names that are needed besides those in the code, such as those of the name expressions.

    Attributes:
        replacements: The text of each generated header, by its name.
        names: The words and the qualified pairs, such as ``std::min``, that the code that stays may need.
    """

    def __init__(self, selection: Selection, more_names: Set[str]) -> None:
        self._source = selection.outline.unit.source
        self._headers = selection.outline.unit.headers
        foreign = selection.foreign.names_in(selection.kept_tokens) | more_names
        # A specialisation declares no name of its own.
        specialised = (kept.name for kept in selection.kept() if kept.is_specialisation)
        foreign |= {name.decode("latin-1") for name in specialised if name not in selection.outline.templates}

        # After "using namespace at", the word Half may mean at::Half.
        self._open_namespaces = selection.foreign.open_namespaces & (_NAMESPACES_OF_HOST_LIBRARIES | {"std"})
        self._possible_names = foreign | {
            f"{namespace}::{name}" for namespace in self._open_namespaces for name in foreign
        }
        self.names = foreign | {word.decode("latin-1") for word in selection.kept_words}
        if "std" in self._open_namespaces:
            likely = (name for name in foreign if "_" in name or name in _OVERLOADED_BY_STD)
            self.names |= {f"std::{name}" for name in likely if standard.home_in_std(name)}
        in_std = {name.removeprefix("std::") for name in self._possible_names if name.startswith("std::")}
        # Many slow headers declare names such as std::min too. Those names come from a quick header of their own, so
        # they are no reason to keep an include.
        self._in_std = in_std - standard.light_names()

        self.replacements: dict[str, bytes] = {}
        self._replacement_of_group: dict[str, str] = {}
        for host_group, header in selection.outline.unit.skipped_groups:
            in_the_group = [
                other
                for other in selection.outline.unit.headers
                if other.host_group and other.host_group.headers == host_group.headers
            ]
            if text := self._text_in_place_of(host_group, in_the_group):
                self._replacement_of_group[host_group.headers] = _REPLACEMENT_FOLDER + header.name
                self.replacements[_REPLACEMENT_FOLDER + header.name] = text

    def replacement(self, header: ResolvedHeader) -> str | None:
        """Return the name to include in place of a header that is not the user's, or None to include nothing."""
        if header.host_group is not None:
            return self._replacement_of_group.get(header.host_group.headers)
        if header.name == "cuda.h" and header.path and not self._needs_the_drivers_header:
            return None
        if header.is_optional_cxx_header and self._in_std.isdisjoint(standard.names_in_std(header.name)):
            return None
        return header.name

    @functools.cached_property
    def _needs_the_drivers_header(self) -> bool:
        """Return whether <cuda.h> may matter. Many files include it for no reason, and it doubles a small compile."""
        others = (header.name for header in self._headers if header.file is None and header.name != "cuda.h")
        may_test_its_macros = any(not re.fullmatch(_INDIFFERENT_TO_THE_DRIVERS_HEADER, name) for name in others)
        return may_test_its_macros or any(re.fullmatch(_NAME_OF_THE_DRIVER, name) for name in self.names)

    def _text_in_place_of(self, host_group: HostHeaders, headers: list[ResolvedHeader]) -> bytes:
        """Return the text of the header that replaces a group of host headers. It is empty if none is needed."""
        included: list[str] = []
        for names, brought in host_group.brings.items():
            if any(map(re.compile(names).fullmatch, self._possible_names)):
                included += brought
        versions = {name.encode("latin-1") for name in self.names if "VERSION" in name}
        if versions:
            for header in headers:
                for library in self._source.libraries_of(header):
                    if not versions.isdisjoint(self._source.macros_of(library)):
                        included.append(library.name)
        lines = [
            *files.definitions_of_group(host_group),
            *(f"#include <{name}>".encode() for name in dict.fromkeys(included)),
        ]
        if host_group.brings:
            lines += (f"namespace {name} {{}}".encode() for name in sorted(self._open_namespaces - {"std"}))
        return b"".join(line + b"\n" for line in lines)
