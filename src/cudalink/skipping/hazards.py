"""Finding the removals that could change device code without causing an error.

A declaration that does not compile is refused. That is safe if every use of it then fails, but C++ has several ways to
carry on without it: another overload, the primary template, a name of an outer scope, or the other branch of a test
for a member. Each rule here names a reason why a removal is safe. Without such a reason, the compile raises.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from cudalink.formats.text import decode_log
from cudalink.nvcc import standard
from cudalink.skipping import foreign_names
from cudalink.skipping.declarations import DEVICE_MARKS, Declaration, Kind
from cudalink.skipping.reach import IMPLICIT_NAMES
from cudalink.skipping.selection import Fate, Refusal, Selection
from cudalink.skipping.spaces import Space

_MEMBER_ACCESS = (b".", b"->", b"::")
_DETECTING = frozenset(b"decltype requires sizeof noexcept".split())
_TRAIT = rb"(?:__)?is_\w*(?:constructible|convertible|assignable|abstract|invocable|swappable)\w*"
# These macros of host libraries register host code, and declare nothing that device code could use.
_REGISTRATION = (
    rb"(?:STABLE_)?TORCH_LIBRARY\w*|(?:PYBIND11|NB)_\w+|BOOST_(?:PYTHON_MODULE|AUTO_TEST)\w*|\w*TEST\w*|SCENARIO"
    rb"|(?:BENCHMARK|NVBENCH|REGISTER|XLA_FFI)\w*|DEFINE_(?:bool|double|int32|int64|string)"
)
_PLAIN_NUMBERS = frozenset(b"const float double int long".split())
_INTEGER_BUILT_INS = (b"abs", b"labs", b"llabs")


class Uses:
    """The ways in which the code in use spells each word. Functions that only the host calls do not count."""

    def __init__(self, selection: Selection) -> None:
        self._outline = outline = selection.outline
        self._indices: list[int] = []
        self._in_conditions: list[int] = []
        # A template's parameter hides any outer name.
        self._of_parameters: set[int] = set()
        for one in selection.used.declarations:
            if selection.is_host_function(one) and not one.is_constant and one.name not in selection.unevaluated:
                continue
            indices = [index for index in selection.visible(one) if not _is_its_name(selection, one, index)]
            self._indices += indices
            parameters = outline.template_parameters_of(one)
            self._of_parameters.update(index for index in indices if outline.tokens[index] in parameters)
            self._in_conditions += outline.unevaluated_among(indices, frozenset([b"requires"]))
            if one.is_template:
                self._in_conditions += (index for index in indices if index in one.head or one.kind is Kind.ALIAS)
        self._indices.sort()
        self.spelled = outline.words_in(self._indices) | selection.wanted
        self.in_conditions = outline.words_in(self._in_conditions)
        self.asks_traits = any(re.fullmatch(_TRAIT, word) for word in self.spelled)
        self._wanted = selection.wanted

    @functools.cached_property
    def called(self) -> set[bytes]:
        """Return the words that may name a function which is called, or whose address is taken."""
        return self._outline.words_in(filter(self._is_call, self._indices)) | IMPLICIT_NAMES

    @functools.cached_property
    def asked_about(self) -> set[bytes]:
        """Return the functions that are named without being called, as in ``decltype(f(x))`` or in a condition."""
        indices = [*self._outline.unevaluated_among(self._indices), *self._in_conditions]
        return self._outline.words_in(filter(self._is_call, indices)) | self.detected_members

    @functools.cached_property
    def detected_members(self) -> set[bytes]:
        """Return the members that a template's condition looks for in a type that it is given, as in ``T::name``."""
        at = self._outline.at
        operands = set(self._outline.unevaluated_among(self._in_conditions))
        members = (index for index in self._in_conditions if at(index - 1) in _MEMBER_ACCESS)
        in_a_requirement = b"requires" in self.spelled
        return {at(i) for i in members if i in operands or in_a_requirement or i - 2 in self._of_parameters}

    @functools.cached_property
    def in_template_arguments(self) -> set[bytes]:
        """Return the words between the angle brackets of any template."""
        words = set(self._wanted)
        until = -1
        for index in self._indices:
            if index < until:
                words.add(self._outline.tokens[index] if index not in self._of_parameters else b"")
            elif self._outline.tokens[index] == b"<":
                until = self._outline.closers.get(index, index)
        return words

    @functools.cached_property
    def unevaluated(self) -> set[bytes]:
        return self._outline.words_in(self._outline.unevaluated_among(self._indices))

    def _is_call(self, index: int) -> bool:
        at = self._outline.at
        return at(index + 1) in (b"(", b"<") or at(index - 1) in (b"&", b"::")


def _is_its_name(selection: Selection, declaration: Declaration, index: int) -> bool:
    is_named = declaration.kind in (Kind.FUNCTION, Kind.TYPE) and selection.outline.tokens[index] == declaration.name
    return is_named and index in declaration.head and index not in declaration.parameters


class Hazards:
    """Judges the removals of one selection."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._outline = selection.outline
        self._uses = Uses(selection)

    def messages(self) -> Iterator[str]:
        """Yield a sentence for each removal that device code may notice."""
        outline = self._outline
        selection = self._selection
        for one, refusal in selection.refusals.items():
            is_owner_used = one.owner is None or (
                one.owner in selection.used.declarations and selection.fates[one.owner] is Fate.KEPT
            )
            if is_owner_used and (consequence := self._consequence(one, refusal)):
                yield f"{outline.label(one)} cannot be compiled, because it {refusal.cause}. Without it, {consequence}."
        for one in outline.top:
            if self._redefines_a_built_in(one):
                yield f"{outline.label(one)} redefines a function of CUDA's that device code calls. Rename it."
            elif one.kind is Kind.TYPE and one.declares_objects and one in selection.used.declarations:
                for macro in filter(outline.is_skipped_macro, one.names[1:]):
                    yield f"{outline.label(one)} has {decode_log(macro)}, a macro of a skipped header. Write it out."

    def _consequence(self, one: Declaration, refusal: Refusal) -> str | None:
        """Return what device code may do in place of using the declaration, or None if every use is an error."""
        if one.kind is Kind.UNKNOWN:
            return "the declarations that it stands for are missing" if self._may_declare_device_code(one) else None
        if one.is_specialisation:
            return "device code may get the primary template" if self._may_miss_specialisation(one, refusal) else None
        if one.kind is Kind.FUNCTION:
            return "device code may select another function" if self._may_miss_function(one, refusal) else None
        if one.kind is Kind.TYPE and not refusal.is_total:
            return "a template may take it for another kind of type" if self._may_miss_body(one) else None
        return "its name may mean something else in device code" if self._may_miss_name(one) else None

    def _may_declare_device_code(self, use_of_macro: Declaration) -> bool:
        """Return whether a macro of a skipped header is given anything that could make device code of it."""
        if re.fullmatch(_REGISTRATION, self._outline.tokens[use_of_macro.tokens.start]):
            return False
        words = self._outline.unit.macros.reached_from(self._outline.words_in(use_of_macro.tokens))
        used = self._selection.used.declarations
        named = (one for word in words & self._uses.spelled for one in self._outline.named.get(word, ()))
        return not DEVICE_MARKS.isdisjoint(words) or any(one in used and one.owner is None for one in named)

    def _may_miss_specialisation(self, one: Declaration, refusal: Refusal) -> bool:
        outline = self._outline
        used_words = self._selection.used.words
        if not self._is_selectable(one):
            return False
        is_own = one.name in outline.templates or one.qualifier in outline.types
        if not is_own:
            # Where NVRTC lacks the library's template too, as it lacks std::hash, every use is an error.
            exists = not re.search(
                rf'(?:needs \w+::|"|: ){re.escape(decode_log(one.name))}(?:,|" is undef| is not a templ)', refusal.cause
            )
            types = outline.words_in(one.arguments) & outline.types
            return exists and (not types or not types.isdisjoint(used_words))
        if self._is_only_for_the_host(one):
            return one.name in self._uses.asked_about
        is_used = one.name in used_words and (one.qualifier not in outline.types or one.qualifier in used_words)
        # A specialisation that is still declared is an error to use, except in a condition.
        return is_used and (refusal.is_total or one.name in self._uses.in_conditions)

    def _may_miss_function(self, function: Declaration, refusal: Refusal) -> bool:
        uses = self._uses
        if not refusal.is_total:
            # A call that needs the body is an error, except in a condition.
            needs_its_body = function.is_constant or b"auto" in function.words
            return needs_its_body and function.name in uses.asked_about & uses.in_conditions
        if function.is_deduction_guide:
            return function.name in uses.spelled
        if function.name == b"operator" or function.is_constructor:
            return self._may_miss_unnamed_function(function)
        if function.name in uses.asked_about or (self._outline.is_virtual(function) and uses.asks_traits):
            return True
        return (
            not self._is_only_for_the_host(function) and function.name in uses.called and self._is_selectable(function)
        )

    def _may_miss_unnamed_function(self, function: Declaration) -> bool:
        """Judge an operator or a constructor, which code uses without naming it."""
        outline = self._outline
        uses = self._uses
        types = outline.words_in(function.parameters) & outline.types
        if function.owner is None and types and types.isdisjoint(self._selection.used.words):
            return False
        if not self._is_only_for_the_host(function):
            return self._is_selectable(function)
        if function.is_constructor:
            copies = function.name in outline.words_in(next(outline.items_in(function.parameters)))
            return uses.asks_traits or (copies and self._is_selectable(function))
        symbol = next(outline.at(index + 1) for index in function.head if outline.tokens[index] == b"operator")
        is_a_conversion = symbol[:1].isalpha() and symbol not in (b"new", b"delete")
        is_asked_about = symbol in uses.unevaluated or (is_a_conversion and uses.asked_about)
        if not (is_asked_about or uses.asks_traits):
            return False
        # A condition can convert anything to a host class, and an ordinary operand cannot.
        return symbol in uses.in_conditions & uses.unevaluated - {b"(", b"<", b">"} or self._is_selectable(function)

    def _may_miss_body(self, class_: Declaration) -> bool:
        """Judge a class that is only declared. Most uses are errors, but a trait or a conversion to a base is not."""
        if class_.name in self._uses.in_template_arguments:
            return True
        functions = (one for one in self._selection.used.declarations if self._is_device_function(one))
        return (
            b":" in class_.words
            and class_.name in self._uses.spelled
            and any(class_.name in self._outline.words_in(one.tokens) for one in functions)
        )

    def _may_miss_name(self, one: Declaration) -> bool:
        """Judge a type, an alias or a variable. A placeholder takes its name, unless the name is taken in its scope."""
        uses = self._uses
        if one.kind is Kind.USING:
            return b"enum" in one.words
        if one.is_field:
            return False
        for name in uses.spelled.intersection(one.names):
            is_in_a_condition = one.owner is not None and (
                name in uses.detected_members or uses.in_conditions >= {name, one.owner.name}
            )
            if is_in_a_condition or self._has_namesake(one, name):
                return True
            is_a_using_declaration = b"using" in one.words and self._outline.at(one.head.stop) == b";"
            if is_a_using_declaration and name in uses.called and not one.scope and not self._names_a_class(one):
                return True
        return False

    def placeholders(self) -> Iterator[tuple[Declaration, bytes]]:
        """Yield each name of a removed declaration that must stay taken, so that a use cannot find an outer name."""
        selection = self._selection
        for one in self._outline.everything:
            is_in_a_scope = selection.fates.get(one.owner) is Fate.KEPT if one.owner else bool(one.scope)
            has_own_names = one.kind in (Kind.VARIABLE, Kind.TYPE, Kind.ALIAS) and b"friend" not in one.words
            if one not in selection.fates and is_in_a_scope and has_own_names:
                is_declared_elsewhere = one.is_specialisation or one.is_instantiation or one.qualifier
                names = () if is_declared_elsewhere else dict.fromkeys(one.names)
                kept_names = (name for name in names if name in selection.kept_words and name != b"operator")
                yield from ((one, name) for name in kept_names if not self._has_namesake(one, name))

    def _has_namesake(self, declaration: Declaration, name: bytes) -> bool:
        """Return whether a declaration that stays has this name in the same scope, other than a class's own alias."""
        kinds = self._kinds_that_stay[declaration.owner or declaration.scope, name]
        return bool(
            kinds - {Kind.TYPE} if declaration.kind in (Kind.TYPE, Kind.ALIAS) and not declaration.scope else kinds
        )

    @functools.cached_property
    def _kinds_that_stay(self) -> dict[tuple[object, bytes], set[Kind]]:
        kinds: dict[tuple[object, bytes], set[Kind]] = defaultdict(set)
        for one in self._selection.kept():
            for name in one.names:
                kinds[one.owner or one.scope, name].add(one.kind)
            if one.kind is Kind.TYPE:
                kinds[one, one.name].add(one.kind)
        return kinds

    def _names_a_class(self, alias: Declaration) -> bool:
        names = self._selection.foreign.of_the_host_in(alias.tokens)
        return any(foreign_names.is_a_class(found.name) for found in names)

    def _is_selectable(self, one: Declaration) -> bool:
        has_a_host_class = functools.partial(self._selection.foreign.has_a_host_class, one)
        return not (has_a_host_class(one.parameters) or has_a_host_class(one.arguments))

    def _is_only_for_the_host(self, one: Declaration) -> bool:
        """Detect a function that nvcc would not let device code call. A skipped header's macro could be a mark."""
        is_unmarked = self._selection.is_host_function(one) and not one.is_constant
        return is_unmarked and not any(map(self._outline.is_skipped_macro, one.words))

    def _is_device_function(self, one: Declaration) -> bool:
        return one.kind is Kind.FUNCTION and self._selection.spaces[one] is not Space.HOST

    def _redefines_a_built_in(self, one: Declaration) -> bool:
        """Detect a host definition of a function such as fdimf, which nvcc would compile for the device too."""
        if (
            not (one.has_body and self._selection.is_host_function(one))
            or one.scope
            or one.qualifier
            or one.is_template
        ):
            return False
        is_maths = decode_log(one.name) in standard.names_in_std("cmath")
        if not (is_maths or one.name in _INTEGER_BUILT_INS) or one.name not in self._uses.called:
            return False
        types = [self._outline.words_in(item[:-1] or item) for item in self._outline.items_in(one.parameters)]
        takes_its_numbers = one.name in _INTEGER_BUILT_INS or not types[0].isdisjoint((b"float", b"double"))
        return takes_its_numbers and all(words <= _PLAIN_NUMBERS for words in types)
