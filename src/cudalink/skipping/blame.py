"""From the errors of a try to the declarations that caused them."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from cudalink.backends.explain import diagnostics
from cudalink.backends.explain.sources import WAY_ROUND
from cudalink.errors import Diagnostic
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.headers import Line
from cudalink.skipping.outline import Outline, Space
from cudalink.skipping.selection import Fate, Refusal, Selection

_MOST_NOTES = 8


def errors_in(log: str) -> list[Diagnostic]:
    return [found for found in diagnostics.parse(log, None) if found.severity == "error"]


def line_of(error: Diagnostic) -> Line:
    return Line(error.file or "", error.line or 0)


def quoted_words(error: Diagnostic) -> set[bytes]:
    quoted = " ".join(re.findall(r"""["']([^"']*)["']""", error.message))
    return set(re.findall(rb"\w+", quoted.encode(errors="replace")))


class Blame:
    def __init__(self, outline: Outline, selection: Selection, log: str) -> None:
        self._outline = outline
        self._selection = selection
        self._log = log
        self._errors = errors_in(log)

    @functools.cached_property
    def _on_line(self) -> dict[Line, dict[Declaration, list[int]]]:
        """The tokens that were compiled, for each line with an error."""
        wanted = set(map(line_of, self._errors))
        found: dict[Line, dict[Declaration, list[int]]] = defaultdict(lambda: defaultdict(list))
        for declaration, fate in self._selection.fates.items():
            for index in self._selection.visible(declaration) if fate is not Fate.STAND_IN else ():
                for line in wanted.intersection(self._outline.lines_of(index)):
                    found[line][declaration].append(index)
        return found

    def refusals(self) -> dict[Declaration, Refusal]:
        """The declarations that do not compile, and that device code may do without."""
        refusals: dict[Declaration, Refusal] = {}
        # In an instance of a template, the fault may be that of whoever asked for it.
        in_instances = re.findall(r"(?m)^(\S.*)\n(?: .*\n)*? +detected during", self._log)
        spared = set(errors_in("\n".join(in_instances)))
        for error in self._errors:
            if error in spared or error.message.startswith("static assertion failed"):
                continue
            for declaration in self._culprits(error):
                name = next(self._outline.host_names_in(self._on_line[line_of(error)][declaration]), None)
                needs_host_header = bool(name or self._refused_among(quoted_words(error)))
                if self._selection.can_do_without(declaration, needs_host_header=needs_host_header):
                    cause = f"needs {name}" if name else f"does not compile: {error.message}"
                    refusals.setdefault(declaration, Refusal(cause, f"{line_of(error)}: error: {error.message}\n"))
        return refusals

    def _culprits(self, error: Diagnostic) -> list[Declaration]:
        """NVRTC gives no column, and a line can hold many declarations."""
        suspects = self._on_line[line_of(error)]
        quoted = {word for word in quoted_words(error) if word != b"std"}
        naming = [one for one, indices in suspects.items() if quoted & self._outline.words_in(indices)]
        with_host_names = [one for one, indices in suspects.items() if any(self._outline.host_names_in(indices))]
        if naming or with_host_names:
            return naming or with_host_names
        innermost = [one for one in suspects if not any(member in suspects for member in one.members)]
        return innermost if all(self._outline.spaces[one] is Space.HOST for one in innermost) else []

    def _refused_among(self, words: set[bytes]) -> list[Declaration]:
        named = (one for word in sorted(words) for one in self._outline.named.get(word, ()))
        return [one for one in named if one in self._selection.refusals]

    def overlooked(self) -> set[bytes]:
        """The names that NVRTC misses and that nothing seemed to use, as when a library's macro pastes them."""
        missed = (quoted_words(error) for error in self._errors if re.search("undefined|has no member", error.message))
        return {word for words in missed for word in words if word in self._outline.named} - self._selection.seen

    def earlier_errors(self) -> str:
        """Those of the skipped declarations that device code turned out to need."""
        return "".join(dict.fromkeys(self._selection.refusals[one].error for one in self._needed_but_refused()))

    def _needed_but_refused(self) -> list[Declaration]:
        words = set().union(*map(quoted_words, self._errors))
        for suspects in self._on_line.values():
            words = words.union(*map(self._outline.words_in, suspects.values()))
        needed = self._refused_among(words)[:_MOST_NOTES]
        # The list grows as it is walked.
        for declaration in needed:
            behind = self._refused_among(self._outline.words_in(declaration.tokens))
            behind = [one for one in behind if one.owner is None and one not in needed]
            needed += list(dict.fromkeys(behind))[: _MOST_NOTES - len(needed)]
        return needed

    def advice(self, expressions: set[str]) -> str:
        """What device code needs of that which was skipped. `expressions` are the names in the name expressions."""
        notes = list(dict.fromkeys(self._notes(expressions)))[:_MOST_NOTES]
        if notes:
            return "\n".join([*notes, WAY_ROUND])
        skipped = dict.fromkeys(f"<{header.name}>" for header in self._outline.unit.headers if header.row)
        if skipped and any(re.search("undefined|has no member|must be a class", one.message) for one in self._errors):
            return f"These host headers were skipped, with all that they declare: {', '.join(skipped)}."
        return ""

    def _notes(self, expressions: set[str]) -> Iterator[str]:
        outline = self._outline
        for line, suspects in self._on_line.items():
            for name in outline.host_names_in(index for indices in suspects.values() for index in indices):
                yield f"{line} needs {name}, which is a host header and was skipped."
        for expression in sorted(expressions):
            if header := outline.header_of(expression):
                yield f"A name expression needs {expression}, from <{header}>, which is a host header and was skipped."
        for one in self._needed_but_refused():
            yield f"{outline.label(one)} was skipped, because it {self._selection.refusals[one].cause}."
        for error in self._errors:
            for one in (one for word in sorted(quoted_words(error)) for one in outline.named.get(word, ())):
                is_skipped = one not in self._selection.fates and one not in self._selection.refusals
                if is_skipped and one.kind is Kind.VARIABLE and one.owner is None:
                    yield f"{outline.label(one)} is a host variable. Mark it __device__, or make it constexpr."
