"""Writing the user's files again, without their host code and with their conditions decided.

Every line stays where it was. So does every column, except after a text that is longer than what it replaces.
"""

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
from cudalink.skipping.files import File, Header, including, numbering
from cudalink.skipping.hazards import Placeholders
from cudalink.skipping.outline import Outline
from cudalink.skipping.parsing import DEVICE_MARKS, Declaration, Kind
from cudalink.skipping.preprocessing import TO_SPACES, Include, Inclusion, Segment
from cudalink.skipping.selection import NOT_EXPORTED, Fate, Selection

# Deciding what takes the place of each include.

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
        lines = [*files.definitions_of_row(row), *(f"#include <{name}>".encode() for name in dict.fromkeys(included))]
        if row.brings:
            lines += (f"namespace {name} {{}}".encode() for name in sorted(self._open - {"std"}))
        return b"".join(line + b"\n" for line in lines)


# The attributes that NVRTC ignores or refuses where nvcc takes them. Each is respelled, or else reported.

_ATTRIBUTE_KEYWORDS = (b"__attribute__", b"__align__")
_CLASS_KEYS = (b"struct", b"class", b"union", b"enum")
_OF_THE_LAYOUT = (b"packed", b"aligned")


def respell(selection: Selection, new_tokens: list[bytes]) -> None:
    """Change `new_tokens`, which has what stays of each token, so that NVRTC understands the attributes."""
    outline = selection.outline
    for index in selection.kept_tokens:
        token = outline.tokens[index]
        if token in _CLASS_KEYS and outline.at(index - 1) != b"enum":
            _move_before_the_name(outline, index, new_tokens)
        elif token == b"register":
            # C++17 has no such specifier, which nvcc still takes.
            new_tokens[index] = b""
        elif token == b"[" and outline.at(index + 1) == b"[":
            _respell_as_gnu(outline, index, new_tokens)
    for declaration in selection.kept():
        if declaration.kind is Kind.VARIABLE:
            misplaced = frozenset([b"__host__"])
        elif declaration.kind is Kind.TYPE and not declaration.declares_objects:
            misplaced = DEVICE_MARKS | {b"__host__"}
        else:
            continue
        for index in declaration.head:
            if outline.tokens[index] in misplaced:
                new_tokens[index] = b""


def _move_before_the_name(outline: Outline, key: int, new_tokens: list[bytes]) -> None:
    """Move the attributes after the closing brace of a type, which NVRTC ignores, to its keyword."""
    key += outline.at(key) == b"enum" and outline.at(key + 1) in _CLASS_KEYS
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
        if is_scoped and len(words) > 2 and words[2] in _OF_THE_LAYOUT:
            end = outline.after(item[-1])
            moved.append(b"__attribute__((%s))" % b" ".join(outline.tokens[item[2] : end]))
            new_tokens[item[0] : end] = [b""] * (end - item[0])
    if moved:
        new_tokens[inner.stop] = b" ".join([b"]", *moved])


def unsupported(selection: Selection, *, has_cpp20: bool) -> Iterator[str]:
    """Yield a sentence for each thing in the code in use that NVRTC would take, and would lay out differently."""
    outline = selection.outline
    remedies = {b"vector_size": "Use a type such as float4.", b"__vector_size__": "Use a type such as float4."}
    if not has_cpp20:
        remedies[b"no_unique_address"] = "Compile as C++20."
    if selection.used.words.isdisjoint([*remedies, b"underlying_type", b"underlying_type_t", b"__underlying_type"]):
        return
    used = [declaration for declaration in selection.kept() if declaration in selection.used.declarations]
    plain_enums = {
        declaration.name
        for declaration in used
        if declaration.words[:2] == [b"enum", declaration.name] and b":" not in declaration.words
    }
    for index in (index for declaration in used for index in selection.visible(declaration)):
        token = outline.tokens[index]
        if token in remedies and _is_in_an_attribute(outline, index):
            yield f"{outline.unit.line_of(index)}: NVRTC ignores {decode_log(token)}. {remedies[token]}"
        elif b"underlying_type" in token and outline.at(index + 2) in plain_enums:
            name = decode_log(outline.at(index + 2))
            yield (
                f"{outline.unit.line_of(index)}: NVRTC gives the enum {name} another underlying type than nvcc does. "
                f"State the type, as in enum {name} : unsigned."
            )


def _is_in_an_attribute(outline: Outline, index: int) -> bool:
    """Return whether this word is an attribute's name, and not a variable that happens to have that name."""
    is_in_a_list = outline.at(index - 1) in (b"(", b"[", b",", b"::")
    return is_in_a_list and (outline.at(index + 1) == b"(" or outline.tokens[index] == b"no_unique_address")


# Writing the user's files again, without their host code and with their conditions decided.

_LASTING_PRAGMA = rb'"?\s*(?:pack|(?:nv_)?diag|GCC\s+diagnostic|nv_hdrstop)'
_PRAGMA_OPERATOR_TOKENS = 4
# This macro expands to nothing. Between a macro's name and a parenthesis, it keeps that macro from being expanded.
_NOTHING = "__cudalink_nothing"
# A namespace that is missing may have had these templates, which win over CUDA's functions for some types.
_GENERIC_FUNCTIONS = b"".join(
    b"template <class T> __device__ void %s(const T &, const T &) = delete;" % name for name in (b"min", b"max")
)


class _Edit(NamedTuple):
    """The part of a file from `start` to `end` becomes spaces, and then starts with `text`."""

    start: int
    end: int
    text: bytes


def new_tokens_of(selection: Selection) -> list[bytes]:
    """Return what becomes of each token of the unit. A token that is removed becomes empty."""
    outline = selection.outline
    new_tokens = list(outline.tokens)
    for declaration in outline.top:
        new_tokens[declaration.tokens.start : declaration.tokens.stop] = [b""] * len(declaration.tokens)
    for number, (declaration, fate) in enumerate(selection.fates.items(), 1):
        if fate is Fate.LAYOUT_ONLY:
            new_tokens[declaration.tokens.start] = _dummy_for(selection, declaration, number)
        else:
            _restore(selection, declaration, new_tokens)
    respell(selection, new_tokens)
    for declaration, text in Placeholders(selection).texts():
        new_tokens[declaration.tokens.start] += text
    for declaration in selection.refusals:
        if declaration.kind is Kind.USING and {b"std", b"torch", b"at", b"enum"}.isdisjoint(declaration.words):
            name = b"_skipped%d" % declaration.tokens.start
            new_tokens[declaration.tokens.start] = b"namespace %s {%s} using namespace %s;" % (
                name,
                _GENERIC_FUNCTIONS,
                name,
            )
    for index in (index for index, token in enumerate(outline.tokens) if token == b"_Pragma"):
        if b"pop_macro" in outline.at(index + 2):
            line = outline.unit.line_of(index)
            raise CompileError(
                f"{line}: NVRTC ignores a pop_macro that comes from a macro. Write #pragma pop_macro.", ""
            )
        if re.match(_LASTING_PRAGMA, outline.at(index + 2)):
            whole = slice(index, index + _PRAGMA_OPERATOR_TOKENS)
            new_tokens[whole] = outline.tokens[whole]
    return new_tokens


def _restore(selection: Selection, declaration: Declaration, new_tokens: list[bytes]) -> None:
    tokens = selection.outline.tokens
    is_declared_only = selection.fates[declaration] is Fate.DECLARED
    is_host_function = selection.is_host_function(declaration)
    unwanted = {b"__host__"} if is_host_function else set()
    # NVRTC wants a body for a static or inline function that anything names, even code that is never used.
    if declaration.kind is Kind.FUNCTION and (is_declared_only or (is_host_function and not declaration.has_body)):
        unwanted |= NOT_EXPORTED - {b"static"} if declaration.owner else NOT_EXPORTED
    for index in selection.visible(declaration):
        if tokens[index] not in unwanted:
            new_tokens[index] = tokens[index]
    if is_declared_only:
        new_tokens[declaration.declaring.stop] = b";"
    else:
        for statement in selection.throws_in(declaration):
            new_tokens[statement.start] = b"__trap()"
    # A table of virtual functions points at each of them, so each needs a body.
    is_undefined = new_tokens[declaration.head.stop : declaration.head.stop + 1] == [b";"]
    if is_host_function and is_undefined and selection.outline.is_virtual(declaration):
        new_tokens[declaration.head.stop] = b"{__trap();}"


def _dummy_for(selection: Selection, member: Declaration, number: int) -> bytes:
    if member.is_field:
        return b"struct _skipped " + selection.outline.pointer_declarators(member)
    if selection.outline.is_virtual(member):
        return b"virtual void _%d(){}" % number
    return b"%s(char(*)[%d],int**);" % (member.name, number)


class Rewriting:
    """The new text of the main source and of each header, with the `pre_includes` and `macros` that they need.

    A header gets a text for each time that it is included, because each time can take other branches.
    `expressions` are the words and the pairs in the name expressions.
    """

    def __init__(self, selection: Selection, expressions: Set[str]) -> None:
        self._unit = unit = selection.outline.unit
        self.new_tokens = new_tokens_of(selection)
        self._edits: dict[Inclusion, list[_Edit]] = defaultdict(list)
        self._segments: dict[Inclusion, list[Segment]] = defaultdict(list)
        self._written_words: set[bytes] = set()
        self.macros: tuple[str, ...] = ()
        for segment in unit.segments:
            self._segments[segment.inclusion].append(segment)
            self._edits[segment.inclusion] += self._edits_in(segment)
        # The tokens do not show the macros that the preprocessor was given, but the new text still needs them.
        given = unit.macros.reached_from(self._written_words) & unit.source.tested
        self.includes = Includes(selection, expressions | {word.decode("latin-1") for word in given})

        first, *others = unit.inclusions
        main = next(inclusion for inclusion in others if inclusion.file is unit.source.main)
        self._names = _names_of([inclusion for inclusion in others if inclusion is not main and not inclusion.is_empty])
        self.pre_includes = tuple(filter(None, map(self._replacement, first.includes.values())))
        self.main_text = self._text_of(main)
        self.header_texts = {
            name: _line_directive_for(inclusion.file, name) + self._text_of(inclusion)
            for inclusion, name in self._names.items()
        }
        self.header_texts |= self.includes.replacements

    def _edits_in(self, segment: Segment) -> Iterator[_Edit]:
        """Yield the edits that give the segment its new tokens. A macro that stays in part is written out."""
        old = self._unit.tokens[segment.tokens.start : segment.tokens.stop]
        new = self.new_tokens[segment.tokens.start : segment.tokens.stop]
        if not any(new):
            yield _Edit(segment.start, segment.end, b"")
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
                yield _Edit(span.start, span.stop, b" ".join(tokens))

    def _needs_the_host_compiler(self, words: set[bytes]) -> bool:
        """Detect a use of a macro such as __NVCC__, which only the preprocessor had.

        The compiler's version is not known unless an option gives it, so a use of the version is left to fail.
        """
        reserved = {word.decode() for word in self._unit.macros.reached_from(words) if word.startswith(b"_")}
        of_the_host = set(filter(host_compiler.is_of_the_host_compiler, reserved))
        return bool(of_the_host) and of_the_host.isdisjoint(host_compiler.versions().keys() - self._unit.source.given)

    def _kept_from_expanding(self, token: bytes, segment: Segment, span: range) -> bytes:
        """Return how to write a token of a macro's expansion, so that the compile does not expand it a second time."""
        macros = self._unit.macros
        if token not in macros.words or token not in macros.reached_from(macros.words[token]):
            return token
        if token in macros.function_like:
            self.macros = (f"{_NOTHING}=",)
            return token + b" " + _NOTHING.encode()
        if macros.words[token] == {token}:
            return token
        raise CompileError(
            f"{segment.inclusion.file.line_at(span.start)}: a macro here gives both device code and host code, "
            f"and uses '{decode_log(token)}', which is defined in terms of itself. Split the macro in two.",
            "",
        )

    def _replacement(self, include: Include) -> str | None:
        if include.header.file is None:
            return self.includes.replacement(include.header)
        return self._names.get(include.inclusion) if include.inclusion else None

    def _text_of(self, inclusion: Inclusion) -> bytes:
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
                    insertions.append(_Edit(directive.start, directive.end, replacement))
        return _with_insertions(bytes(text), sorted(insertions))

    def _stays(self, inclusion: Inclusion, directive: lexer.Directive) -> bool:
        """Return whether a directive that the preprocessor has met stays as it is."""
        if directive.name.startswith((b"if", b"el", b"endif")) or inclusion.restorations.get(directive.start):
            return False
        if include := inclusion.includes.get(directive.start):
            is_literal = directive.operand.startswith((b"<", b'"'))
            return include.header.file is None and is_literal and self._replacement(include) == include.header.name
        if directive.name != b"pragma" or re.match(_LASTING_PRAGMA, directive.operand):
            return True
        if re.match(rb"once|push_macro|pop_macro", directive.operand):
            return False
        # Any other pragma belongs to what follows it.
        segments = self._segments[inclusion]
        position = bisect.bisect_right(segments, directive.end, key=lambda segment: segment.end)
        following = segments[position : position + 1]
        return all(any(self.new_tokens[segment.tokens.start : segment.tokens.stop]) for segment in following)

    def _directives_for(self, inclusion: Inclusion, directive: lexer.Directive) -> bytes:
        """Return what replaces a directive that does not stay."""
        include = inclusion.includes.get(directive.start)
        name = include and self._replacement(include)
        text = including(name) if name else b""
        if include and include.header.file is None and name and '"' not in name:
            text = encode(f"#include <{name}>")
        restoration = inclusion.restorations.get(directive.start)
        if not restoration or (include and not name):
            return text
        # These take more lines than the directive had, so the lines are numbered again.
        line = numbering(inclusion.file.line_at(directive.start))
        if include:
            return b"\n".join([*re.findall(rb"(?m)^#undef (?:min|max)$", restoration), line + text, restoration, line])
        return b"\n%s\n%s" % (restoration, line)


def _names_of(inclusions: list[Inclusion]) -> dict[Inclusion, str]:
    """Return the name of the header in memory that holds the text of each inclusion."""
    counts: Counter[File] = Counter()
    names = {}
    for inclusion in inclusions:
        file = inclusion.file
        counts[file] += 1
        names[inclusion] = file.alias if counts[file] == 1 else f"{file.alias}#{counts[file]}"
    return names


def _line_directive_for(file: File, name: str) -> bytes:
    """Return the line that makes messages use the file's own name."""
    return b"" if name == file.name else lexer.line_directive(encode(file.name))


def _with_insertions(blanked: bytes, insertions: list[_Edit]) -> bytes:
    """Insert each text. It uses up the spaces after its start, and then moves the rest of its line along."""
    starts = [edit.start for edit in insertions] + [len(blanked)]
    pieces = [blanked[: starts[0]]]
    for edit, (start, end) in zip(insertions, itertools.pairwise(starts), strict=True):
        covered = blanked[start : min(start + len(edit.text), end)]
        pieces.append(edit.text + covered.lstrip(b" ") + blanked[start + len(covered) : end])
    return b"".join(pieces)
