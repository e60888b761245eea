"""Detect *hazards*: ways in which a compile that succeeded could still differ from nvcc's.

A declaration that does not compile is refused (see selection.py). That is safe if every use of it is then an error. But
C++ has several ways to carry on without a declaration: another overload, the primary template, a name of an outer
scope, or the other branch of a test for a member. For example::

    template <class T> struct Size { static const int n = 1; };
    template <> struct Size<pid_t> { static const int n = 2; };     // refused: pid_t needs <unistd.h>
    __global__ void k(int *p) { *p = Size<int>::n; }                // 2 under nvcc, and 1 without that line

`HazardFinder` has a rule for each kind of declaration, which names the reasons why its removal is safe. Without such a
reason, the compile raises. The rules ask `_NameUses` how device code uses a name. `Placeholders` prevents one hazard
instead, by making a removed name an error to use. `layout_differences` reports the hazards that come from NVRTC itself,
and not from a removal.

A *condition* here is a place where an invalid expression silently selects other code (SFINAE): the head of a template,
an alias template, or a requires-expression.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Iterator

from cudalink.formats.text import decode_log
from cudalink.nvcc import standard
from cudalink.skipping.outline import Outline, is_host_class
from cudalink.skipping.parsing import DEVICE_MARKS, Declaration, DeclarationKind
from cudalink.skipping.selection import IMPLICIT_NAMES, Fate, Refusal, Selection

_MEMBER_ACCESS = (b".", b"->", b"::")
# These type traits can detect a constructor, an operator or a virtual function without naming it.
_TRAIT = rb"(?:__)?is_\w*(?:constructible|convertible|assignable|abstract|invocable|swappable)\w*"

# Two overloads and an incomplete class make every use of a name an error, be it as a value, a type or a scope.
_PLACEHOLDER = b"struct %(name)s; __device__ void %(name)s(char(*)[%(n)d]), %(name)s(int(*)[%(n)d]);"

_BRACKETS = (b"(", b"<", b">")
# These macros of host libraries register host code, and declare nothing that device code could use.
_REGISTRATION = (
    rb"(?:STABLE_)?TORCH_LIBRARY\w*|(?:PYBIND11|NB)_\w+|BOOST_(?:PYTHON_MODULE|AUTO_TEST)\w*|\w*TEST\w*|SCENARIO"
    rb"|(?:BENCHMARK|NVBENCH|REGISTER|XLA_FFI)\w*|DEFINE_(?:bool|double|int32|int64|string)"
)
_PLAIN_NUMBERS = frozenset(b"const float double int long".split())
_INTEGER_BUILT_INS = (b"abs", b"labs", b"llabs")


class HazardFinder:
    """Judges whether device code could notice the refusals of one selection.

    Each ``_may_miss`` method returns whether device code could compile without a declaration that it uses under nvcc.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self._outline = selection.outline

    @functools.cached_property
    def _uses(self) -> _NameUses:
        return _NameUses(self._selection)

    @functools.cached_property
    def _placeholders(self) -> Placeholders:
        return Placeholders(self._selection)

    def messages(self) -> Iterator[str]:
        """Yield a sentence for each hazard. The selection is safe if there is none."""
        outline = self._outline
        selection = self._selection
        for declaration, refusal in selection.refusals.items():
            is_owner_used = declaration.owner is None or (
                declaration.owner in selection.used.declarations and selection.fates[declaration.owner] is Fate.KEPT
            )
            if is_owner_used and (consequence := self._consequence(declaration, refusal)):
                label = outline.label(declaration)
                yield f"{label} cannot be compiled, because it {refusal.cause}. Without it, {consequence}."
        for declaration in outline.top_level:
            if self._redefines_a_built_in(declaration):
                yield f"{outline.label(declaration)} redefines a function of CUDA's that device code calls. Rename it."
            elif (
                declaration.kind is DeclarationKind.TYPE
                and declaration.declares_objects
                and declaration in selection.used.declarations
            ):
                for macro in filter(outline.is_skipped_macro, declaration.names[1:]):
                    label = outline.label(declaration)
                    yield f"{label} has {decode_log(macro)}, a macro of a skipped header. Write it out."

    def _consequence(self, declaration: Declaration, refusal: Refusal) -> str | None:
        """Return what device code may do in place of using the declaration, or None if every use is an error."""
        if declaration.kind is DeclarationKind.UNKNOWN:
            may_be_missed = self._may_declare_device_code(declaration)
            consequence = "the declarations that it stands for are missing"
        elif declaration.is_specialisation:
            may_be_missed = self._may_miss_specialisation(declaration, refusal)
            consequence = "device code may get the primary template"
        elif declaration.kind is DeclarationKind.FUNCTION:
            may_be_missed = self._may_miss_function(declaration, refusal)
            consequence = "device code may call a different overload"
        elif declaration.kind is DeclarationKind.TYPE and not refusal.is_total:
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
            declaration for word in words & self._uses.spelled for declaration in self._outline.by_name.get(word, ())
        )
        return not DEVICE_MARKS.isdisjoint(words) or any(
            declaration in used and declaration.owner is None for declaration in named
        )

    def _may_miss_specialisation(self, declaration: Declaration, refusal: Refusal) -> bool:
        """Judge a specialisation, in whose absence the primary template is used."""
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
        """Judge a function, in whose absence a call may select another overload."""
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
        """Judge a type, an alias or a variable. Its placeholder makes most uses errors.

        That is not enough if a condition tests for the name, if there is no room for a placeholder, or if a
        using-declaration at global scope added overloads of a function.
        """
        uses = self._uses
        if declaration.kind is DeclarationKind.USING:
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
        """Return whether the alias refers to a known class of a skipped header, and so to no function."""
        names = self._selection.foreign.skipped_names_in(alias.tokens)
        return any(is_host_class(found.name) for found in names)

    def _is_selectable(self, declaration: Declaration) -> bool:
        """Return whether device code could select this overload or specialisation: it needs no class of the host."""
        has_a_host_class = functools.partial(self._selection.foreign.has_a_host_class, declaration)
        return not (has_a_host_class(declaration.parameters) or has_a_host_class(declaration.arguments))

    def _is_only_for_the_host(self, declaration: Declaration) -> bool:
        """Return whether nvcc would forbid device code to call this function.

        A macro of a skipped header among its specifiers could stand for ``__device__``, so the answer is then no.
        """
        is_unmarked = self._selection.is_host_function(declaration) and not declaration.is_constant
        return is_unmarked and not any(map(self._outline.is_skipped_macro, declaration.words))

    def _redefines_a_built_in(self, declaration: Declaration) -> bool:
        """Return whether this is a host definition of a CUDA function that device code calls, such as ``fdimf``.

        nvcc would compile that definition for the device too.
        """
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


class _NameUses:
    """The ways in which the code in use spells each word. Functions that only the host calls do not count.

    Attributes:
        spelled: Every word of that code and every wanted word. A function's or a type's own name in its head is no use.
        in_device_functions: The words in device functions and kernels.
        in_conditions: The words in conditions.
        asks_traits: Whether the code uses a trait such as ``is_constructible``.
    """

    def __init__(self, selection: Selection) -> None:
        self._outline = outline = selection.outline
        self._indices: list[int] = []
        self._in_conditions: list[int] = []
        self.in_device_functions: set[bytes] = set()
        # The indices of the tokens that name a template parameter, which hides any outer declaration of that name.
        self._of_parameters: set[int] = set()
        for declaration in selection.used.declarations:
            if (
                selection.is_host_function(declaration)
                and not declaration.is_constant
                and declaration.name not in selection.unevaluated
            ):
                continue
            indices = [
                index
                for index in selection.tokens_that_stay(declaration)
                if not _is_its_name(selection, declaration, index)
            ]
            self._indices += indices
            if declaration.kind is DeclarationKind.FUNCTION and not selection.is_host_function(declaration):
                self.in_device_functions |= outline.words_in(indices)
            parameters = outline.template_parameters_of(declaration)
            self._of_parameters.update(index for index in indices if outline.tokens[index] in parameters)
            self._in_conditions += outline.unevaluated_among(indices, frozenset([b"requires"]))
            if declaration.is_template:
                self._in_conditions += (
                    index for index in indices if index in declaration.head or declaration.kind is DeclarationKind.ALIAS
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
        """Return the names that the code examines without running them, as in ``decltype(f(x))`` or in a condition."""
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
        """Return the words in unevaluated operands, such as that of ``sizeof``."""
        return self._outline.words_in(self._outline.unevaluated_among(self._indices))

    def _is_call(self, index: int) -> bool:
        at = self._outline.at
        return at(index + 1) in (b"(", b"<") or at(index - 1) in (b"&", b"::")


def _is_its_name(selection: Selection, declaration: Declaration, index: int) -> bool:
    """Return whether the token at this index is the name that a function or a type declares, and so is no use of it."""
    is_named = (
        declaration.kind in (DeclarationKind.FUNCTION, DeclarationKind.TYPE)
        and selection.outline.tokens[index] == declaration.name
    )
    return is_named and index in declaration.head and index not in declaration.parameters


class Placeholders:
    """Keeps the name of a removed type, alias or variable declared, so that a use cannot find an outer declaration.

    If ``n::size`` were simply removed, ``size`` in that namespace could silently mean a global ``size``. A
    *placeholder* declares the name in such a way that every use of it is an error.
    """

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        # The keys are a scope, which is a class or a namespace, and a name.
        self._kinds_that_stay: dict[tuple[object, bytes], set[DeclarationKind]] = defaultdict(set)
        for declaration in selection.kept():
            for name in declaration.names:
                self._kinds_that_stay[declaration.owner or declaration.scope, name].add(declaration.kind)
            if declaration.kind is DeclarationKind.TYPE:
                self._kinds_that_stay[declaration, declaration.name].add(declaration.kind)

    def texts(self) -> Iterator[tuple[Declaration, bytes]]:
        """Yield the text of each placeholder, with the declaration in whose place it is to stand."""
        selection = self._selection
        for number, declaration in enumerate(filter(self._may_hide_a_name, selection.outline.all_declarations), 1):
            for name in dict.fromkeys(declaration.names):
                if name in selection.kept_words and name != b"operator" and not self.is_taken(declaration, name):
                    yield declaration, _PLACEHOLDER % {b"name": name, b"n": number}

    def is_taken(self, declaration: Declaration, name: bytes) -> bool:
        """Return whether a declaration that stays has this name in the same scope, so that no placeholder fits."""
        kinds = self._kinds_that_stay[declaration.owner or declaration.scope, name]
        if declaration.kind in (DeclarationKind.TYPE, DeclarationKind.ALIAS) and not declaration.scope:
            # This is another declaration of the same class, as in typedef struct A A.
            kinds = kinds - {DeclarationKind.TYPE}
        return bool(kinds)

    def _may_hide_a_name(self, declaration: Declaration) -> bool:
        """Return whether the declaration was removed from a class or namespace, where it may hide an outer name."""
        fates = self._selection.fates
        if declaration in fates or declaration.kind not in (
            DeclarationKind.VARIABLE,
            DeclarationKind.TYPE,
            DeclarationKind.ALIAS,
        ):
            return False
        is_an_instance = declaration.is_specialisation or declaration.is_instantiation
        if is_an_instance or declaration.qualifier or b"friend" in declaration.words:
            return False
        if declaration.owner is None:
            return bool(declaration.scope)
        return fates.get(declaration.owner) is Fate.KEPT


def layout_differences(selection: Selection, *, has_cpp20: bool) -> Iterator[str]:
    """Yield a sentence for each construct in the code in use that NVRTC accepts, but lays out differently from nvcc."""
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
    for index in (index for declaration in used for index in selection.tokens_that_stay(declaration)):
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
