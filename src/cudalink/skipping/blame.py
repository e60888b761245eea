"""From the errors of a failed compile to the declarations that caused them."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Set

from cudalink.backends.explain import diagnostics
from cudalink.errors import Diagnostic
from cudalink.nvcc import host_macros
from cudalink.nvcc.advice import WAY_ROUND
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.files import Line
from cudalink.skipping.selection import Fate, Refusal, Selection
from cudalink.skipping.spaces import Space

_MOST_NOTES = 8
_NOT_ITS_OWN_FAULT = "^static assertion failed|was referenced but not defined"
_MISSING_NAME = r'identifier "(\w+)" is undefined|(\w+) is not a template'
_UNDECLARED = "undefined|has no member|must be a class|is not a template"


class Blame:
    """Reads the log of a compile of this selection."""

    def __init__(self, selection: Selection, log: str) -> None:
        self._outline = selection.outline
        self._selection = selection
        self._log = log
        self._errors = diagnostics.errors_in(log)

    def overlooked(self) -> set[bytes]:
        """Return the names that NVRTC misses and that nothing seemed to use, as when a library's macro pastes them."""
        return {word for word in self._missed_words if word in self._outline.named} - self._selection.kept_words

    def host_variables_in_use(self) -> list[Declaration]:
        """Return the host variables that NVRTC misses, because device code uses them."""
        selection = self._selection
        words = self._missed_words.union(*(self._words_on(_line_of(error)) for error in self._errors))
        named = (declaration for word in sorted(words) for declaration in self._outline.named.get(word, ()))
        variables = (
            declaration for declaration in named if declaration.kind is Kind.VARIABLE and declaration.owner is None
        )
        return [
            declaration
            for declaration in variables
            if declaration not in selection.fates and declaration not in selection.refusals
        ]

    def refusals(self) -> dict[Declaration, Refusal]:
        """Return the declarations that do not compile, and that device code may do without."""
        refusals: dict[Declaration, Refusal] = {}
        # In an instance of a template, the fault may be that of whoever asked for the instance.
        in_instances = re.findall(r"(?m)^(\S.*)\n(?: .*\n)*? +detected during", self._log)
        passed_over = set(diagnostics.parse("\n".join(in_instances), None))
        for error in self._errors:
            if error not in passed_over and not re.search(_NOT_ITS_OWN_FAULT, error.message):
                for declaration in self._culprits(error):
                    if refusal := self._refusal_of(declaration, error):
                        refusals.setdefault(declaration, refusal)
        return self._others_that_miss_the_same(refusals) | refusals

    def earlier_errors(self) -> str:
        """Return the errors of the refused declarations that device code turned out to need."""
        return "".join(
            dict.fromkeys(self._selection.refusals[declaration].error for declaration in self._needed_but_refused)
        )

    def advice(self, expressions: Set[str]) -> str:
        """Say what device code needs of what was skipped. `expressions` are the names in the name expressions."""
        outline = self._outline
        unclosed = (
            index for index, token in enumerate(outline.tokens) if token == b"{" and index not in outline.closers
        )
        if (brace := next(unclosed, None)) is not None:
            return f"{outline.unit.line_of(brace)} has a {{ that is never closed, so its host code cannot be skipped."
        notes = list(dict.fromkeys(self._notes(expressions)))[:_MOST_NOTES]
        if notes:
            return "\n".join([*notes, WAY_ROUND])
        skipped = dict.fromkeys(f"<{header.name}>" for header in self._outline.unit.headers if header.row)
        if skipped and self._missed_words:
            return f"These host headers were skipped, with all that they declare: {', '.join(skipped)}."
        return ""

    @functools.cached_property
    def _missed_words(self) -> set[bytes]:
        return set().union(*(_quoted_words(error) for error in self._errors if re.search(_UNDECLARED, error.message)))

    @functools.cached_property
    def _on_line(self) -> dict[Line, dict[Declaration, list[int]]]:
        """Return the tokens that were compiled on each line with an error, by their declarations."""
        owners = {
            index: declaration
            for declaration in self._selection.kept()
            for index in self._selection.visible(declaration)
        }
        found: dict[Line, dict[Declaration, list[int]]] = defaultdict(lambda: defaultdict(list))
        for line, indices in self._outline.unit.tokens_on(set(map(_line_of, self._errors))).items():
            for index in filter(owners.__contains__, indices):
                found[line][owners[index]].append(index)
        return found

    def _words_on(self, line: Line) -> set[bytes]:
        return set().union(*map(self._outline.words_in, self._on_line[line].values()))

    def _refusal_of(self, declaration: Declaration, error: Diagnostic) -> Refusal | None:
        selection = self._selection
        indices = self._on_line[_line_of(error)][declaration]
        host_name = next(selection.foreign.of_the_host_in(indices), None)
        # A host library declares more names than its row of the table knows.
        has_host_library = any(not row.of_the_system for row, _ in self._outline.unit.skipped_rows)
        may_be_from_there = (
            has_host_library
            and re.search(_UNDECLARED, error.message)
            and declaration not in selection.used.declarations
        )
        needs_host_code = bool(host_name or may_be_from_there or self._refused_among(self._outline.words_in(indices)))
        if not selection.can_do_without(declaration, needs_host_code=needs_host_code):
            return None
        cause = f"needs {host_name}" if host_name else f"does not compile: {error.message}"
        # The body is removed first. If the error is still there after that, it is in the rest.
        is_in_the_rest = not declaration.declaring or max(indices) < declaration.declaring.stop
        is_total = is_in_the_rest or selection.fates[declaration] is Fate.DECLARED
        missing = re.match(_MISSING_NAME, error.message)
        missing_name = "".join(missing.groups("")) if missing else ""
        return Refusal(cause, is_total, f"{_line_of(error)}: error: {error.message}\n", missing_name)

    def _others_that_miss_the_same(self, refusals: dict[Declaration, Refusal]) -> dict[Declaration, Refusal]:
        """Refuse the host declarations that have a name which NVRTC has found undefined in another.

        NVRTC reports an undefined function only once, and stops after 100 errors, so this saves many tries.
        """
        by_name = {}
        for refusal in refusals.values():
            if refusal.missing_name and refusal.missing_name.encode() not in self._outline.own_names:
                by_name[refusal.missing_name.encode()] = refusal._replace(is_total=True)
        found = {}
        at = self._outline.at
        for declaration in self._selection.kept() if by_name else ():
            if (
                self._selection.spaces[declaration] is Space.HOST
                and declaration.kind in (Kind.VARIABLE, Kind.FUNCTION)
                and not declaration.is_template
            ):
                indices = declaration.tokens if declaration.kind is Kind.VARIABLE else declaration.head
                for index in (index for index in indices if at(index) in by_name):
                    # A name that is being declared has a type before it.
                    if at(index - 1) in (b"(", b",", b"=", b"const", b"<") or index == declaration.tokens.start:
                        found[declaration] = by_name[at(index)]
        return found

    def _culprits(self, error: Diagnostic) -> list[Declaration]:
        """Return the declarations that the error may be in. NVRTC gives no column, and a line can hold many."""
        quoted = _quoted_words(error) - {b"std"}
        suspects = self._on_line[_line_of(error)]
        if "incomplete type" in error.message:
            # That type is the cause, and not the place.
            fates = self._selection.fates
            declared = {
                declaration
                for declaration in suspects
                if declaration.kind is Kind.TYPE and fates[declaration] is Fate.DECLARED
            }
            suspects = {
                declaration: indices for declaration, indices in suspects.items() if declaration not in declared
            }
        subject = error.message.partition(" ")[0].encode(errors="replace")
        counts = {
            declaration: len(quoted & self._outline.words_in(indices)) for declaration, indices in suspects.items()
        }
        most = max(counts.values(), default=0)
        naming = [declaration for declaration, count in counts.items() if count == most > 0]
        # A constructor has the name of its class, and is then the likelier place.
        owners = {declaration.owner for declaration in naming}
        naming = [declaration for declaration in naming if declaration not in owners]
        named = [declaration for declaration in suspects if subject in declaration.names]
        of_the_host = [
            declaration
            for declaration, indices in suspects.items()
            if any(self._selection.foreign.of_the_host_in(indices))
        ]
        if naming or named or of_the_host:
            return naming or named or of_the_host
        innermost = [
            declaration for declaration in suspects if not any(member in suspects for member in declaration.members)
        ]
        with_refused = [
            declaration
            for declaration in innermost
            if self._refused_among(self._outline.words_in(suspects[declaration]))
        ]
        is_clear = len(innermost) == 1 or all(
            self._selection.spaces[declaration] is Space.HOST for declaration in innermost
        )
        return with_refused or (innermost if is_clear else [])

    @functools.cached_property
    def _refused_by_name(self) -> dict[bytes, list[Declaration]]:
        refused = defaultdict(list)
        for declaration in self._selection.refusals:
            for name in set(declaration.names) - {b"operator"}:
                refused[name].append(declaration)
        return refused

    def _refused_among(self, words: Set[bytes]) -> list[Declaration]:
        return [
            declaration for word in sorted(words) for declaration in self._refused_by_name.get(word, ())[:_MOST_NOTES]
        ]

    @functools.cached_property
    def _needed_but_refused(self) -> list[Declaration]:
        words = set().union(*map(_quoted_words, self._errors), *map(self._words_on, list(self._on_line)))
        needed = self._refused_among(words)[:_MOST_NOTES]
        # The list grows as it is walked.
        for declaration in needed:
            behind = self._refused_among(self._outline.words_in(declaration.tokens))
            behind = [other for other in behind if other.owner is None and other not in needed]
            needed += list(dict.fromkeys(behind))[: _MOST_NOTES - len(needed)]
        return needed

    def _notes(self, expressions: Set[str]) -> Iterator[str]:
        selection = self._selection
        for line, suspects in self._on_line.items():
            for name in selection.foreign.of_the_host_in(index for indices in suspects.values() for index in indices):
                yield f"{line} needs {name}, which is a host header and was skipped."
        for macro in sorted(host_macros.versions()):
            if macro.encode() in self._missed_words:
                yield f"{macro} is the version of the host compiler, which is not known. Pass -D{macro}=VERSION."
        for expression in sorted(expressions):
            if header := selection.foreign.header_of(expression):
                yield f"A name expression needs {expression}, from <{header}>, which is a host header and was skipped."
        for declaration in self._needed_but_refused:
            yield f"{self._outline.label(declaration)} was skipped, because it {selection.refusals[declaration].cause}."
        for declaration in self.host_variables_in_use():
            if declaration.scope or not self._missed_words.isdisjoint(declaration.names):
                yield f"{self._outline.label(declaration)} is a host variable. Mark it __device__ or constexpr."


def _line_of(error: Diagnostic) -> Line:
    return Line(error.file or "", error.line or 0)


def _quoted_words(error: Diagnostic) -> set[bytes]:
    quoted = " ".join(re.findall(r"""["']([^"']*)["']""", error.message))
    return set(re.findall(rb"\w+", quoted.encode(errors="replace")))
