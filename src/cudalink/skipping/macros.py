"""Which macros a text may define or test, whichever branches are taken. This only decides what NVRTC is asked."""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence

from cudalink.backends.base import Job
from cudalink.formats import cpp
from cudalink.formats.files import read_or_empty
from cudalink.formats.reachability import reachable
from cudalink.formats.text import encode
from cudalink.nvcc import conditions, is_standard_header, standard
from cudalink.nvcc.host_headers import HostHeaders

PASTING = b"##"
_WORD_OR_PASTING = rb"\w+|##"
_DIRECTIVE_OF_A_LIBRARY = rb'#[ \t]*+(?:(?:define|undef)[ \t]++(\w++)|include[ \t]*+([<"])([^<>"\n]++))'
_LIBRARY_FILES_REMEMBERED = 4096


class MacroGraph:
    """All the definitions of some macros. `bodies` has the texts of each macro, and `words` the words in them."""

    def __init__(self, definitions: Iterable[cpp.Definition]) -> None:
        self.words: dict[bytes, set[bytes]] = {}
        self.bodies: dict[bytes, set[bytes]] = {}
        self.function_like: set[bytes] = set()
        for name, rest in definitions:
            if rest.startswith(b"("):
                self.function_like.add(name)
            parameters = re.match(rb"(?:\([^)]*\))?", rest)
            assert parameters is not None
            body = set(re.findall(_WORD_OR_PASTING, rest)) - set(re.findall(rb"\w+", parameters[0]))
            self.bodies.setdefault(name, set()).add(rest[parameters.end() :])
            self.words.setdefault(name, set()).update(body)

    def reached_from(self, words: Iterable[bytes]) -> set[bytes]:
        """Return the words, and all words that the macros among them may expand to."""
        return reachable(words, lambda word: self.words.get(word, ()))


def definitions_in_options(job: Job) -> list[cpp.Definition]:
    """Return the macros that ``-D`` defines."""
    parts = (given.partition("=") for given in job.settings.texts("define_macro"))
    texts = (encode(f"#define {head} {body if equals else 1}") for head, equals, body in parts)
    return [definition for text in texts for definition in cpp.definitions(text)]


def named_in_options(job: Job) -> set[str]:
    """Return the names of the macros that the user has defined or undefined with an option."""
    return {*(name.decode("latin-1") for name, _ in definitions_in_options(job)), *job.settings.texts("undefine_macro")}


def definitions_of_row(row: HostHeaders) -> list[bytes]:
    """Return the directives that define the macros which device code takes from these host headers."""
    named = ((head.partition("(")[0], head, body) for head, body in row.definitions.items())
    return [f"#ifndef {name}\n#define {head} {body}\n#endif".encode() for name, head, body in named]


def macro_in_pragma(directive: cpp.Directive, pragma: bytes) -> bytes | None:
    """Return the macro that the directive names, if it is a ``#pragma push_macro`` or ``pop_macro`` as asked."""
    found = directive.name == b"pragma" and re.match(rb'%s\s*\(\s*"(\w+)"' % pragma, directive.operand)
    return found[1] if found else None


def dependent_directives(directives: Sequence[cpp.Directive]) -> Iterator[tuple[cpp.Directive, bytes]]:
    """Yield each directive whose effect depends on macros, with the text that names those macros.

    Include guards are left out, because nothing but their own file defines their macros.
    """
    for index, directive in enumerate(directives):
        if condition := conditions.condition_of(directive):
            if not _is_guard(condition, directives, index):
                yield directive, condition
        elif directive.name == b"include" and not directive.operand.startswith((b"<", b'"')):
            yield directive, directive.operand
        elif pushed := macro_in_pragma(directive, b"push_macro"):
            yield directive, pushed


def _is_guard(condition: bytes, directives: Sequence[cpp.Directive], index: int) -> bool:
    """Return whether the directive at this index tests a macro that the next one defines only as a flag."""
    tested = re.fullmatch(rb"!\s*defined[\s(]+(\w+)[\s)]*", condition)
    following = directives[index + 1 : index + 3]
    if tested is None or len(following) < 2 or following[0].name != b"define":
        return False
    if tested[1].decode() in standard.implicit_macros():
        return False
    definition = following[0].operand.split()
    # With a value, it is more likely a default, unless it opens a file that has more directives.
    opens_a_file = index == 0 and following[1].name != b"endif"
    return definition == [tested[1]] or (opens_a_file and definition == [tested[1], b"1"])


def macros_of_library(path: str, folders: tuple[str, ...]) -> frozenset[bytes]:
    """Return every macro that a library's header may define or undefine, with the headers that it may include."""
    macros: set[bytes] = set()
    pending = [path]
    seen = {path}
    # Each pair is a folder and a name that has been looked for there.
    searched: set[tuple[str, str]] = set()
    while pending:
        includer = pending.pop()
        status = os.stat(includer)
        defined, included = _scan(includer, status.st_mtime_ns, status.st_size)
        macros |= defined
        for name, is_quoted in included:
            # Under nvcc, the standard headers do not bring the macros of libcu++.
            if name.startswith("cuda/std/") and is_standard_header(includer):
                continue
            beside = [os.path.dirname(includer)] if is_quoted else []
            places = {(folder, name) for folder in (*beside, *folders)}
            candidates = {os.path.normpath(os.path.join(*place)) for place in places - searched} - seen
            searched |= places
            seen |= candidates
            pending += filter(os.path.isfile, candidates)
    return frozenset(macros)


# An installed toolkit does not change while a process runs.
macros_of_toolkit_header = functools.lru_cache(maxsize=_LIBRARY_FILES_REMEMBERED)(macros_of_library)


@functools.lru_cache(maxsize=_LIBRARY_FILES_REMEMBERED)
def _scan(path: str, _modified: int, _size: int) -> tuple[frozenset[bytes], frozenset[tuple[str, bool]]]:
    """Return the macros that the file defines, and each header that it includes with whether the name is in quotes.

    The file's time and size are only there to be in the cache's key.
    """
    found = re.findall(_DIRECTIVE_OF_A_LIBRARY, read_or_empty(path))
    macros = frozenset(macro for macro, _, _ in found if macro)
    return macros, frozenset((os.fsdecode(name), bracket == b'"') for _, bracket, name in found if name)
