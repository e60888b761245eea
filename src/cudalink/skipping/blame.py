"""From the errors of a try to the declarations that caused them."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from cudalink.backends.explain import diagnostics
from cudalink.errors import Diagnostic
from cudalink.nvcc import fallbacks
from cudalink.nvcc.advice import WAY_ROUND
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.places import Line
from cudalink.skipping.reading import DeadBranch
from cudalink.skipping.rewriting import TRAP
from cudalink.skipping.selection import Fate, Refusal, Selection
from cudalink.skipping.spaces import Space

_MOST_NOTES = 8
_NOT_ITS_OWN_FAULT = "^static assertion failed|was referenced but not defined"
_UNDECLARED = "undefined|has no member|must be a class"


class Blame:
    def __init__(self, selection: Selection, log: str) -> None:
        self._outline = selection.outline
        self._selection = selection
        self._log = log
        self._errors = diagnostics.errors_in(log)

    def is_on_host_code(self) -> bool:
        """For the log of the source as it is: whether it failed in unused host code that has its syntax right."""
        if not self._errors or self._errors[0].message.startswith("expected"):
            return False
        # A header of the C++ library may fail, and be one that only host code needs.
        is_in_users_file = self._errors[0].file in {None, *(file.name for file in self._outline.unit.files)}
        if not is_in_users_file and any(header.is_forwarded for header in self._outline.unit.headers):
            return True
        unused = (one for one in self._outline.everything if one.name not in self._selection.used_words)
        of_the_host = (one for one in unused if self._selection.spaces[one] is Space.HOST and not one.members)
        places = (self._outline.unit.places[index] for one in of_the_host for index in one.tokens)
        return any(_line_of(self._errors[0]) in place.lines for place in places)

    def branch_taken(self) -> DeadBranch | None:
        """A branch that seemed dead, and whose trap NVRTC has reached."""
        for error in self._errors:
            if trap := re.fullmatch(rf"#error directive: {TRAP} (\d+)", error.message):
                branches = self._outline.unit.dead_branches[int(trap[1]) :]
                return branches[0] if branches and branches[0].place.line == _line_of(error) else None
        return None

    def overlooked(self) -> set[bytes]:
        """The names that NVRTC misses and that nothing seemed to use, as when a library's macro pastes them."""
        missed = (_quoted_words(error) for error in self._errors if re.search(_UNDECLARED, error.message))
        return {word for words in missed for word in words if word in self._outline.named} - self._selection.kept_words

    @functools.cached_property
    def _on_line(self) -> dict[Line, dict[Declaration, list[int]]]:
        """The tokens that were compiled, for each line with an error."""
        wanted = set(map(_line_of, self._errors))
        found: dict[Line, dict[Declaration, list[int]]] = defaultdict(lambda: defaultdict(list))
        for declaration in self._selection.kept():
            for index in self._selection.visible(declaration):
                for line in wanted.intersection(self._outline.unit.places[index].lines):
                    found[line][declaration].append(index)
        return found

    def refusals(self) -> dict[Declaration, Refusal]:
        """The declarations that do not compile, and that device code may do without."""
        refusals: dict[Declaration, Refusal] = {}
        # In an instance of a template, the fault may be that of whoever asked for it.
        in_instances = re.findall(r"(?m)^(\S.*)\n(?: .*\n)*? +detected during", self._log)
        passed_over = set(diagnostics.parse("\n".join(in_instances), None))
        for error in self._errors:
            if error not in passed_over and not re.search(_NOT_ITS_OWN_FAULT, error.message):
                for declaration in self._culprits(error):
                    if refusal := self._refusal_of(declaration, error):
                        refusals.setdefault(declaration, refusal)
        return self._constants_that_call_the_same(refusals) | refusals

    def _refusal_of(self, declaration: Declaration, error: Diagnostic) -> Refusal | None:
        indices = self._on_line[_line_of(error)][declaration]
        host_name = next(self._selection.foreign.of_the_host_in(indices), None)
        needs_host_code = bool(host_name or self._refused_among(self._outline.words_in(indices)))
        if not self._selection.can_do_without(declaration, needs_host_code=needs_host_code):
            return None
        cause = f"needs {host_name}" if host_name else f"does not compile: {error.message}"
        # The body goes first. If the error is still there after that, it is in the rest.
        has_no_body = self._selection.fates[declaration] is Fate.DECLARED or not declaration.declaring
        return Refusal(cause, is_total=has_no_body, error=f"{_line_of(error)}: error: {error.message}\n")

    def _constants_that_call_the_same(self, refusals: dict[Declaration, Refusal]) -> dict[Declaration, Refusal]:
        """NVRTC tells of an undefined function only once, which would cost a try for each constant that calls it."""
        by_function = {}
        for refusal in refusals.values():
            if undefined := re.search(fallbacks.UNDEFINED, refusal.error):
                by_function[undefined[1]] = refusal
        found = {}
        for one in self._selection.kept():
            if one.kind is Kind.VARIABLE and one.owner is None and self._selection.spaces[one] is Space.HOST:
                for name, position in self._selection.foreign.all_in(one.tokens):
                    is_call = self._outline.at(position + 1) == b"(" and position not in self._outline.unit.conditional
                    if is_call and name in by_function:
                        found[one] = by_function[name]._replace(is_total=True)
        return found

    def _culprits(self, error: Diagnostic) -> list[Declaration]:
        """NVRTC gives no column, and a line can hold many declarations."""
        quoted = _quoted_words(error) - {b"std"}
        suspects = self._on_line[_line_of(error)]
        if "incomplete type" in error.message:
            # That type is the cause, and not the place.
            declared = {
                one for one in suspects if one.kind is Kind.TYPE and self._selection.fates[one] is Fate.DECLARED
            }
            suspects = {one: indices for one, indices in suspects.items() if one not in declared}
        subject = error.message.partition(" ")[0].encode(errors="replace")
        naming = [one for one, indices in suspects.items() if quoted & self._outline.words_in(indices)]
        named = [one for one in suspects if subject in one.names]
        of_the_host = [one for one, indices in suspects.items() if any(self._selection.foreign.of_the_host_in(indices))]
        if naming or named or of_the_host:
            return naming or named or of_the_host
        innermost = [one for one in suspects if not any(member in suspects for member in one.members)]
        with_refused = [one for one in innermost if self._refused_among(self._outline.words_in(suspects[one]))]
        is_clear = len(innermost) == 1 or all(self._selection.spaces[one] is Space.HOST for one in innermost)
        return with_refused or (innermost if is_clear else [])

    def _refused_among(self, words: set[bytes]) -> list[Declaration]:
        named = (one for word in sorted(words) for one in self._outline.named.get(word, ()))
        return [one for one in named if one in self._selection.refusals]

    def earlier_errors(self) -> str:
        """Those of the skipped declarations that device code turned out to need."""
        return "".join(dict.fromkeys(self._selection.refusals[one].error for one in self._needed_but_refused))

    @functools.cached_property
    def _needed_but_refused(self) -> list[Declaration]:
        words = set().union(*map(_quoted_words, self._errors))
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
        if skipped and any(re.search(_UNDECLARED, error.message) for error in self._errors):
            return f"These host headers were skipped, with all that they declare: {', '.join(skipped)}."
        return ""

    def _notes(self, expressions: set[str]) -> Iterator[str]:
        selection = self._selection
        for line, suspects in self._on_line.items():
            for name in selection.foreign.of_the_host_in(index for indices in suspects.values() for index in indices):
                yield f"{line} needs {name}, which is a host header and was skipped."
        for expression in sorted(expressions):
            if header := selection.foreign.header_of(expression):
                yield f"A name expression needs {expression}, from <{header}>, which is a host header and was skipped."
        for one in self._needed_but_refused:
            yield f"{self._outline.label(one)} was skipped, because it {selection.refusals[one].cause}."
        for word in sorted(set().union(*map(_quoted_words, self._errors))):
            for one in self._outline.named.get(word, ()):
                is_skipped = one not in selection.fates and one not in selection.refusals
                if is_skipped and one.kind is Kind.VARIABLE and one.owner is None:
                    yield f"{self._outline.label(one)} is a host variable. Mark it __device__, or make it constexpr."


def _line_of(error: Diagnostic) -> Line:
    return Line(error.file or "", error.line or 0)


def _quoted_words(error: Diagnostic) -> set[bytes]:
    quoted = " ".join(re.findall(r"""["']([^"']*)["']""", error.message))
    return set(re.findall(rb"\w+", quoted.encode(errors="replace")))
