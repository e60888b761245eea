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
from cudalink.skipping import outline
from cudalink.skipping.parsing import DEVICE_MARKS, Declaration, Kind
from cudalink.skipping.selection import IMPLICIT_NAMES, Fate, Refusal, Selection

# The ways in which device code uses each name: in a call, in a template's condition, or under sizeof.

_MEMBER_ACCESS = (b".", b"->", b"::")
_TRAIT = rb"(?:__)?is_\w*(?:constructible|convertible|assignable|abstract|invocable|swappable)\w*"


class Uses:
    """The ways in which the code in use spells each word. Functions that only the host calls do not count."""

    def __init__(self, selection: Selection) -> None:
        self._outline = outline = selection.outline
        self._indices: list[int] = []
        self._in_conditions: list[int] = []
        self.in_device_functions: set[bytes] = set()
        # A template's parameter hides any outer name.
        self._of_parameters: set[int] = set()
        for declaration in selection.used.declarations:
            if (
                selection.is_host_function(declaration)
                and not declaration.is_constant
                and declaration.name not in selection.unevaluated
            ):
                continue
            indices = [
                index for index in selection.visible(declaration) if not _is_its_name(selection, declaration, index)
            ]
            self._indices += indices
            if declaration.kind is Kind.FUNCTION and not selection.is_host_function(declaration):
                self.in_device_functions |= outline.words_in(indices)
            parameters = outline.template_parameters_of(declaration)
            self._of_parameters.update(index for index in indices if outline.tokens[index] in parameters)
            self._in_conditions += outline.unevaluated_among(indices, frozenset([b"requires"]))
            if declaration.is_template:
                self._in_conditions += (
                    index for index in indices if index in declaration.head or declaration.kind is Kind.ALIAS
                )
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


# Keeping the name of a removed type, alias or variable taken, so that a use of it cannot find an outer declaration.

# Two overloads and an incomplete class make every use of a name an error, be it as a value, a type or a scope.
_PLACEHOLDER = b"struct %(name)s; __device__ void %(name)s(char(*)[%(n)d]), %(name)s(int(*)[%(n)d]);"


class Placeholders:
    """The placeholders that one selection needs."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        # The keys are a scope, which is a class or a namespace, and a name.
        self._kinds_that_stay: dict[tuple[object, bytes], set[Kind]] = defaultdict(set)
        for declaration in selection.kept():
            for name in declaration.names:
                self._kinds_that_stay[declaration.owner or declaration.scope, name].add(declaration.kind)
            if declaration.kind is Kind.TYPE:
                self._kinds_that_stay[declaration, declaration.name].add(declaration.kind)

    def texts(self) -> Iterator[tuple[Declaration, bytes]]:
        """Yield the text of each placeholder, with the declaration in whose place it is to stand."""
        selection = self._selection
        for number, declaration in enumerate(filter(self._may_hide_a_name, selection.outline.everything), 1):
            for name in dict.fromkeys(declaration.names):
                if name in selection.kept_words and name != b"operator" and not self.is_taken(declaration, name):
                    yield declaration, _PLACEHOLDER % {b"name": name, b"n": number}

    def is_taken(self, declaration: Declaration, name: bytes) -> bool:
        """Return whether a declaration that stays has this name in the same scope, so that no placeholder fits."""
        kinds = self._kinds_that_stay[declaration.owner or declaration.scope, name]
        if declaration.kind in (Kind.TYPE, Kind.ALIAS) and not declaration.scope:
            # This is another declaration of the same class, as in typedef struct A A.
            kinds = kinds - {Kind.TYPE}
        return bool(kinds)

    def _may_hide_a_name(self, declaration: Declaration) -> bool:
        """Detect a removed declaration that introduces names into a scope which has another around it."""
        fates = self._selection.fates
        if declaration in fates or declaration.kind not in (Kind.VARIABLE, Kind.TYPE, Kind.ALIAS):
            return False
        is_an_instance = declaration.is_specialisation or declaration.is_instantiation
        if is_an_instance or declaration.qualifier or b"friend" in declaration.words:
            return False
        if declaration.owner is None:
            return bool(declaration.scope)
        return fates.get(declaration.owner) is Fate.KEPT


# Finding the removals that could change device code without causing an error.

_BRACKETS = (b"(", b"<", b">")
# These macros of host libraries register host code, and declare nothing that device code could use.
_REGISTRATION = (
    rb"(?:STABLE_)?TORCH_LIBRARY\w*|(?:PYBIND11|NB)_\w+|BOOST_(?:PYTHON_MODULE|AUTO_TEST)\w*|\w*TEST\w*|SCENARIO"
    rb"|(?:BENCHMARK|NVBENCH|REGISTER|XLA_FFI)\w*|DEFINE_(?:bool|double|int32|int64|string)"
)
_PLAIN_NUMBERS = frozenset(b"const float double int long".split())
_INTEGER_BUILT_INS = (b"abs", b"labs", b"llabs")


class Hazards:
    """Judges the removals of one selection."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._outline = selection.outline

    @functools.cached_property
    def _uses(self) -> Uses:
        return Uses(self._selection)

    @functools.cached_property
    def _placeholders(self) -> Placeholders:
        return Placeholders(self._selection)

    def messages(self) -> Iterator[str]:
        """Yield a sentence for each removal that device code may notice."""
        outline = self._outline
        selection = self._selection
        for declaration, refusal in selection.refusals.items():
            is_owner_used = declaration.owner is None or (
                declaration.owner in selection.used.declarations and selection.fates[declaration.owner] is Fate.KEPT
            )
            if is_owner_used and (consequence := self._consequence(declaration, refusal)):
                label = outline.label(declaration)
                yield f"{label} cannot be compiled, because it {refusal.cause}. Without it, {consequence}."
        for declaration in outline.top:
            if self._redefines_a_built_in(declaration):
                yield f"{outline.label(declaration)} redefines a function of CUDA's that device code calls. Rename it."
            elif (
                declaration.kind is Kind.TYPE
                and declaration.declares_objects
                and declaration in selection.used.declarations
            ):
                for macro in filter(outline.is_skipped_macro, declaration.names[1:]):
                    label = outline.label(declaration)
                    yield f"{label} has {decode_log(macro)}, a macro of a skipped header. Write it out."

    def _consequence(self, declaration: Declaration, refusal: Refusal) -> str | None:
        """Return what device code may do in place of using the declaration, or None if every use is an error."""
        if declaration.kind is Kind.UNKNOWN:
            may_be_missed = self._may_declare_device_code(declaration)
            consequence = "the declarations that it stands for are missing"
        elif declaration.is_specialisation:
            may_be_missed = self._may_miss_specialisation(declaration, refusal)
            consequence = "device code may get the primary template"
        elif declaration.kind is Kind.FUNCTION:
            may_be_missed = self._may_miss_function(declaration, refusal)
            consequence = "device code may select another function"
        elif declaration.kind is Kind.TYPE and not refusal.is_total:
            may_be_missed = self._may_miss_body(declaration)
            consequence = "a template may take it for another kind of type"
        else:
            may_be_missed = self._may_miss_name(declaration)
            consequence = "its name may mean something else in device code"
        return consequence if may_be_missed else None

    def _may_declare_device_code(self, use_of_macro: Declaration) -> bool:
        """Return whether a macro of a skipped header is given anything that could make device code of it."""
        if re.fullmatch(_REGISTRATION, self._outline.tokens[use_of_macro.tokens.start]):
            return False
        words = self._outline.unit.macros.reached_from(self._outline.words_in(use_of_macro.tokens))
        used = self._selection.used.declarations
        named = (
            declaration for word in words & self._uses.spelled for declaration in self._outline.named.get(word, ())
        )
        return not DEVICE_MARKS.isdisjoint(words) or any(
            declaration in used and declaration.owner is None for declaration in named
        )

    def _may_miss_specialisation(self, declaration: Declaration, refusal: Refusal) -> bool:
        outline = self._outline
        used_words = self._selection.used.words
        if not self._is_selectable(declaration):
            return False
        is_own = declaration.name in outline.templates or declaration.qualifier in outline.types
        if not is_own:
            # Where NVRTC lacks the library's template too, as it lacks std::hash, every use is an error.
            exists = refusal.missing_name.rpartition("::")[2] != decode_log(declaration.name)
            types = outline.words_in(declaration.arguments) & outline.types
            return exists and (not types or not types.isdisjoint(used_words))
        if self._is_only_for_the_host(declaration):
            return declaration.name in self._uses.asked_about
        is_used = declaration.name in used_words and (
            declaration.qualifier not in outline.types or declaration.qualifier in used_words
        )
        # A specialisation that is still declared is an error to use, except in a condition.
        return is_used and (refusal.is_total or declaration.name in self._uses.in_conditions)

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
        is_in_a_condition = symbol in uses.in_conditions and symbol in uses.unevaluated and symbol not in _BRACKETS
        return is_in_a_condition or self._is_selectable(function)

    def _may_miss_body(self, class_: Declaration) -> bool:
        """Judge a class that is only declared. Most uses are errors, but a trait or a conversion to a base is not."""
        has_a_base = b":" in class_.words
        is_an_argument = class_.name in self._uses.in_template_arguments
        return is_an_argument or (has_a_base and class_.name in self._uses.in_device_functions)

    def _may_miss_name(self, declaration: Declaration) -> bool:
        """Judge a type, an alias or a variable. A placeholder takes its name, unless the name is taken in its scope."""
        uses = self._uses
        if declaration.kind is Kind.USING:
            return b"enum" in declaration.words
        if declaration.is_field:
            return False
        for name in uses.spelled.intersection(declaration.names):
            is_in_a_condition = declaration.owner is not None and (
                name in uses.detected_members or uses.in_conditions >= {name, declaration.owner.name}
            )
            if is_in_a_condition or self._placeholders.is_taken(declaration, name):
                return True
            is_a_using_declaration = b"using" in declaration.words and self._outline.at(declaration.head.stop) == b";"
            if (
                is_a_using_declaration
                and name in uses.called
                and not declaration.scope
                and not self._names_a_class(declaration)
            ):
                return True
        return False

    def _names_a_class(self, alias: Declaration) -> bool:
        names = self._selection.foreign.of_the_host_in(alias.tokens)
        return any(outline.is_a_class(found.name) for found in names)

    def _is_selectable(self, declaration: Declaration) -> bool:
        """Return whether device code could select this overload or specialisation: it needs no class of the host."""
        has_a_host_class = functools.partial(self._selection.foreign.has_a_host_class, declaration)
        return not (has_a_host_class(declaration.parameters) or has_a_host_class(declaration.arguments))

    def _is_only_for_the_host(self, declaration: Declaration) -> bool:
        """Detect a function that nvcc would not let device code call. A skipped header's macro could be a mark."""
        is_unmarked = self._selection.is_host_function(declaration) and not declaration.is_constant
        return is_unmarked and not any(map(self._outline.is_skipped_macro, declaration.words))

    def _redefines_a_built_in(self, declaration: Declaration) -> bool:
        """Detect a host definition of a function such as fdimf, which nvcc would compile for the device too."""
        if (
            not (declaration.has_body and self._selection.is_host_function(declaration))
            or declaration.scope
            or declaration.qualifier
            or declaration.is_template
        ):
            return False
        is_maths = decode_log(declaration.name) in standard.names_in_std("cmath")
        if not (is_maths or declaration.name in _INTEGER_BUILT_INS) or declaration.name not in self._uses.called:
            return False
        types = [self._outline.words_in(item[:-1] or item) for item in self._outline.items_in(declaration.parameters)]
        takes_its_numbers = declaration.name in _INTEGER_BUILT_INS or not types[0].isdisjoint((b"float", b"double"))
        return takes_its_numbers and all(words <= _PLAIN_NUMBERS for words in types)
