"""Writing the user's files again, without their host code and with their conditions decided.

Every line stays where it was. So does every column, except after a text that is longer than what it replaces.
"""

import bisect
import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Set
from typing import NamedTuple

from cudalink.errors import CompileError
from cudalink.formats import cpp
from cudalink.formats.text import decode_log, encode
from cudalink.nvcc import host_macros
from cudalink.skipping import attributes
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.files import File, including, numbering
from cudalink.skipping.includes import Includes
from cudalink.skipping.placeholders import Placeholders
from cudalink.skipping.selection import NOT_EXPORTED, Fate, Selection
from cudalink.skipping.unit import TO_SPACES, Include, Inclusion, Segment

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
    attributes.respell(selection, new_tokens)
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
        of_the_host = set(filter(host_macros.is_of_the_host_compiler, reserved))
        return bool(of_the_host) and of_the_host.isdisjoint(host_macros.versions().keys() - self._unit.source.given)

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

    def _stays(self, inclusion: Inclusion, directive: cpp.Directive) -> bool:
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

    def _directives_for(self, inclusion: Inclusion, directive: cpp.Directive) -> bytes:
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
    return b"" if name == file.name else cpp.line_directive(encode(file.name))


def _with_insertions(blanked: bytes, insertions: list[_Edit]) -> bytes:
    """Insert each text. It uses up the spaces after its start, and then moves the rest of its line along."""
    starts = [edit.start for edit in insertions] + [len(blanked)]
    pieces = [blanked[: starts[0]]]
    for edit, (start, end) in zip(insertions, itertools.pairwise(starts), strict=True):
        covered = blanked[start : min(start + len(edit.text), end)]
        pieces.append(edit.text + covered.lstrip(b" ") + blanked[start + len(covered) : end])
    return b"".join(pieces)
