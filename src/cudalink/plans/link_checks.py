"""The checks before and after a link, for the faults that the native linkers let pass in silence.

Depending on its release, nvJitLink reports success after it has dropped an input that is not relocatable, taken the
first of two definitions, bound a call to a function of another type, or removed every kernel. The result then fails on
the GPU, or computes something else. So cudalink reads the symbols of the inputs and of the result itself.

`check_inputs` runs before the link. `check_output` runs on the result, whether it is fresh or comes from a cache. Both
raise an error for what is sure to be wrong, and only warn about what may be wrong. What cannot be read, such as the
symbols of LTO-IR, is not judged. The checks read only what they are given: no file, and no native library.

A *part* is one translation unit of an input (see `LinkPart`). *Plain code* is a cubin or PTX, as opposed to LTO-IR.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from cudalink import formats
from cudalink.arch import Arch
from cudalink.backends.base import Job, Result
from cudalink.errors import InputError, LinkError, warn
from cudalink.formats.cubin import ConstantBanks, Cubin, functions_of_kernels, is_from_an_incremental_link
from cudalink.formats.image import Image, PassedValue, Prototype, Symbols
from cudalink.formats.names import quoted
from cudalink.formats.source import LinkPart, Source, labels_of, parts_of

# How C++ spells each memory space.
_QUALIFIERS = {"global": "__device__", "const": "__constant__", "shared": "__shared__"}
_NAMES_SHOWN = 10


def check_inputs(sources: Sequence[Source], arch: Arch, *, lto: bool) -> list[str]:
    """Check the inputs of a link for `arch`, and return the warnings about what may be wrong with them.

    Raises:
        InputError: The inputs have no device code, or the linker would drop code that is not relocatable.
        LinkError: A name is defined twice, or the inputs disagree about it in a way that cannot work.
    """
    parts = list(parts_of(sources))
    if not parts:
        raise InputError(f"There is no device code in {labels_of(sources)}. Compile CUDA sources with nvcc -dc.")
    kept: list[tuple[LinkPart, Symbols]] = []
    dropped = []
    for part in parts:
        if part.is_dropped(arch, lto=lto):
            dropped.append(part)
        elif symbols := part.symbols(arch) or _known_kernels(part.source):
            kept.append((part, symbols))
    owners = _find_owners(kept)
    warnings = _check_variables(kept)
    warnings += _check_calls(kept, arch, lto=lto)
    if dropped:
        elsewhere = {name for _, symbols in kept for name in symbols.defined | symbols.kernels}
        warnings += filter(None, (_check_dropped(part, arch, elsewhere) for part in dropped))
    if lto:
        warnings += _find_ignored_overrides(kept, owners, arch)
    return warnings


def check_output(result: Result, job: Job, *, expects_a_kernel: bool = True) -> None:
    """Check the result of a link that reported success, and warn about what may be wrong with it.

    With `expects_a_kernel`, a result that defines nothing gets a warning.

    Raises:
        LinkError: The result is empty, lacks a kernel of the inputs, or would read the wrong constants.
        InputError: The option kernels_used matches no kernel, or the result is damaged.
    """
    code = result.code
    labels = labels_of(job.sources)
    if not code.strip(b"\0"):
        raise LinkError(f"Linking {labels} reported success, and gave no {job.target}.")
    for message in _logged_mismatches(result.error_log, job.sources, job.arch):
        warn(message)
    with formats.blaming(f"The result of linking {labels}"):
        image = formats.read_image(code, job.target)
        output = image.symbols
    if output is None:
        return
    parts = list(parts_of(job.sources))
    _check_kernels(output, _expected_kernels(parts, job.arch, lto=job.lto), job)
    _warn_about_wrong_archs(parts, job.arch)
    _warn_about_register_cap(image, job)
    if isinstance(image, Cubin) and image.has_constants():
        _check_constants(image, parts, job.arch, lto=job.lto)
    for name in sorted(output.duplicate_kernels):
        owners = ", ".join(part.label for part in parts if _has_kernel(part, name, job))
        warn(
            f"More than one kernel is called '{name}' (in {owners or labels}), so a launch by that name could get "
            "either. Rename one."
        )
    if not output.kernels and job.lto and job.settings.is_on("variables_used"):
        raise LinkError(
            f"variables_used made LTO remove every kernel of {labels}. List the kernels to keep in kernels_used."
        )
    if expects_a_kernel and not output.kernels and not output.defined:
        warn(f"Linking {labels} left no kernel, function or variable: a link keeps only what some kernel uses.")


# Checks on the inputs.


def _known_kernels(source: Source) -> Symbols | None:
    """Return the symbols of an LTO-IR input, as far as its compile recorded them, or None.

    At most the kernels are known. They may be weak definitions, so they are treated as weak.
    """
    if not source.kernels:
        return None
    kernels = frozenset(source.kernels)
    return Symbols(kernels, frozenset(), kernels, frozenset(), {})


def _find_owners(kept: list[tuple[LinkPart, Symbols]]) -> dict[str, LinkPart]:
    """Return the input that defines each strong symbol. Raise LinkError if two inputs define the same strong symbol."""
    owners: dict[str, LinkPart] = {}
    for part, symbols in kept:
        for name in symbols.strong:
            first = owners.setdefault(name, part)
            if first is not part:
                raise LinkError(
                    f"'{name}' is defined twice: in {first.label} and in {part.label}. "
                    "Remove one definition, or declare it static or inline.",
                    symbols=sorted(other for other in symbols.strong if owners.get(other, part) is not part),
                )
    return owners


def _check_dropped(part: LinkPart, arch: Arch, elsewhere: set[str]) -> str | None:
    """Check a part that the linker drops because it is not relocatable. Return a warning or None, or raise InputError.

    `elsewhere` has the names that the other inputs define. Dropping the part is harmless if it defines no other names.
    That is common: a host file that nvcc compiled has an empty fatbin, and ``nvcc -dlink`` repeats its inputs.
    """
    symbols = part.symbols(arch)
    remedy = "Compile it with relocatable_device_code=True (nvcc: -dc)"
    if part.source.kind == "library":
        # If only this member has a symbol that the link needs, the link fails, and its error explains why.
        if symbols is not None and (lost := sorted(symbols.kernels - elsewhere)):
            return f"{part.label} is not relocatable, so its kernel '{lost[0]}' is left out of the link. {remedy}."
        return None
    if part.source.kind == "cubin" or symbols is None or (symbols.kernels | symbols.strong) - elsewhere:
        raise InputError(
            f"{part.label} is not relocatable, so the linker would drop its code. "
            f"{remedy}; the result of an earlier link needs incremental=True."
        )
    if symbols.kernels:
        return f"{part.label} is not relocatable, so it is left out. Other inputs define the same kernels."
    return None


def _check_variables(kept: list[tuple[LinkPart, Symbols]]) -> list[str]:
    """Compare each extern variable with the definition that it will be bound to, and return warnings about their sizes.

    Raises:
        LinkError: The declaration and the definition are in different memory spaces.
    """
    kept = [(part, symbols) for part, symbols in kept if symbols.variables]
    definitions: dict[str, tuple[LinkPart, Symbols]] = {}
    for part, symbols in kept:
        for name in symbols.variables.keys() - symbols.undefined:
            if name in symbols.strong or name not in definitions:
                definitions[name] = part, symbols
    warnings = []
    for user, symbols in kept:
        for name in sorted(symbols.variables.keys() & symbols.undefined & definitions.keys()):
            owner, owners_symbols = definitions[name]
            declared = symbols.variables[name]
            defined = owners_symbols.variables[name]
            if declared.space != defined.space:
                raise LinkError(
                    f"'{name}' is declared {_QUALIFIERS[declared.space]} in {user.label}, but defined "
                    f"{_QUALIFIERS[defined.space]} in {owner.label}, so it would be read from the wrong memory. "
                    "Give both the same qualifier.",
                    symbols=[name],
                )
            if declared.size and defined.size and declared.size != defined.size:
                warnings.append(
                    f"'{name}' is declared with {declared.size} bytes in {user.label}, but defined with "
                    f"{defined.size} in {owner.label}. Give both the same type."
                )
    return warnings


def _find_ignored_overrides(kept: list[tuple[LinkPart, Symbols]], owners: dict[str, LinkPart], arch: Arch) -> list[str]:
    """Return a warning for each weak definition in LTO-IR that a strong definition in plain code fails to override.

    LTO binds each call to the definition in LTO-IR, before the linker sees the other inputs.
    """
    warnings = []
    for part, symbols in kept:
        if part.kind_linked(arch, lto=True) != "ltoir":
            continue
        for name in sorted(symbols.weak & owners.keys()):
            owner = owners[name]
            if owner.kind_linked(arch, lto=True) != "ltoir":
                warnings.append(
                    f"Under LTO, '{name}' from {part.label} is used, and the definition in {owner.label} does not "
                    f"override it. Compile {owner.label} to LTO-IR too, or link without LTO."
                )
    return warnings


# Checks on the result.


def _expected_kernels(parts: list[LinkPart], arch: Arch, *, lto: bool) -> dict[str, LinkPart]:
    """Return the kernels of the inputs that the result must have, each with the part that defines it."""
    expected: dict[str, LinkPart] = {}
    for part in parts:
        # A linker may leave out library code, and a host object's static or template kernels, if nothing uses them.
        if part.source.kind == "library" or part.unit.whole_program:
            continue
        # The names of LTO-IR are read from the cubin or PTX beside it, which can have other kernels if it is for
        # another architecture.
        linked = part.unit.pick(arch, lto=True) if lto else None
        if linked is not None and linked.arch != part.unit.readable(arch).arch:
            continue
        symbols = part.symbols(arch)
        if symbols is None:
            names = frozenset(part.source.kernels or ())
        elif part.source.kind == "object":
            names = symbols.kernels & symbols.strong
        else:
            names = symbols.kernels
        for name in names:
            expected[name] = part
    return expected


def _check_kernels(output: Symbols, expected: dict[str, LinkPart], job: Job) -> None:
    """Check that each pattern in kernels_used matches a kernel, and that the result has the kernels that it should."""
    patterns = [pattern for listed in job.settings.texts("kernels_used") for pattern in listed.split(",")]
    known = output.kernels | expected.keys()
    unmatched = [pattern for pattern in patterns if not any(_matches_pattern(pattern, name) for name in known)]
    if unmatched:
        listed = ", ".join(f"'{pattern}'" for pattern in unmatched)
        message = (
            f"kernels_used names {listed}, which matches no kernel in {labels_of(job.sources)}. "
            "It is matched against mangled names."
        )
        if expected:
            message += f" The kernels include: {', '.join(sorted(expected)[:_NAMES_SHOWN])}."
        if len(unmatched) == len(patterns):
            raise InputError(message)
        warn(message)
    for name in sorted(expected.keys() - output.kernels):
        if not patterns or any(_matches_pattern(pattern, name) for pattern in patterns):
            raise LinkError(
                f"The kernel '{name}' of {expected[name].label} is missing from the result, though {job.backend.kind} "
                "reported success. Compile that input as relocatable code for this architecture, with a toolkit no "
                "newer than the linker; with variables_used, list the kernel in kernels_used too.",
                symbols=[name],
            )


def _matches_pattern(pattern: str, kernel: str) -> bool:
    """Apply nvJitLink's rule for kernels_used: the pattern matches any part of a name, and * stands for any text."""
    at = 0
    for piece in pattern.split("*"):
        at = kernel.find(piece, at)
        if at < 0:
            return False
        at += len(piece)
    return True


def _has_kernel(part: LinkPart, name: str, job: Job) -> bool:
    symbols = part.symbols(job.arch)
    return symbols is not None and name in symbols.kernels


def _warn_about_wrong_archs(parts: list[LinkPart], arch: Arch) -> None:
    """Warn about each cubin that was linked although it is for another architecture.

    Some linkers accept machine code for a neighbouring architecture, and only change its label.
    """
    for part in parts:
        problem = part.wrong_arch(arch)
        if problem and part.source.kind != "library" and all(image.kind == "cubin" for image in part.unit.images):
            warn(f"The link succeeded, but its result may not run. {problem}")


def _warn_about_register_cap(image: Image, job: Job) -> None:
    """Warn about the first kernel of the result that uses more registers than max_register_count allows."""
    cap = job.settings.get("max_register_count")
    if not cap or not isinstance(image, Cubin):
        return
    from cudalink.formats.resources import read_resources

    for name, used in read_resources(image).items():
        if used.registers is not None and used.registers > cap:
            warn(
                f"max_register_count={cap} did not hold: the kernel '{name}' uses {used.registers} registers. A link "
                "cannot change a cubin, so set the option where its source is compiled. Launch bounds override it, and "
                "the assembler has a minimum."
            )
            return


# Functions whose type differs between the inputs. nvlink, which is nvcc's linker, refuses such a link. From release
# 12.9, nvJitLink does not.

_LOGGED_MISMATCH = r"Prototype doesn't match for '([^'\n]+)'"
_PROTOTYPE_REMEDY = "Give it the same type everywhere, best in a header that all of them include."
_SymbolType = Prototype | Literal["variable"]


class _Mention(NamedTuple):
    """One input's definition or declaration of a name.

    Attributes:
        name: The symbol.
        part: The translation unit that mentions the symbol.
        symbols: All the symbols of that translation unit.
    """

    name: str
    part: LinkPart
    symbols: Symbols

    @property
    def is_definition(self) -> bool:
        return self.name not in self.symbols.undefined

    def type(self, arch: Arch) -> _SymbolType | None:
        """Return "variable", or the prototype of a function, or None if the prototype cannot be read."""
        if self.name in self.symbols.variables:
            return "variable"
        return self.part.prototype(self.name, arch)


def _check_calls(inputs: Sequence[tuple[LinkPart, Symbols]], arch: Arch, *, lto: bool) -> list[str]:
    """Compare the types of each name that several inputs share, and return warnings about the mismatches.

    Raises:
        LinkError: One input calls a function of another input, and the call cannot work.
    """
    warnings = []
    for reference, *others in _mentions_of_shared_names(inputs):
        expected = reference.type(arch)
        for other in others:
            found = other.type(arch)
            if found is None or expected is None or found == expected:
                continue
            message = (
                f"{quoted(other.name)} is {_describe_mention(other, found)}, "
                f"but {_describe_mention(reference, expected)}. {_PROTOTYPE_REMEDY}"
            )
            if _is_certain_call(other, reference, arch, lto=lto) and not _may_work(found, expected):
                raise LinkError(message, symbols=[other.name])
            warnings.append(message)
    return warnings


def _logged_mismatches(error_log: str, sources: Sequence[Source], arch: Arch) -> Iterator[str]:
    """Yield a warning for each function whose type in LTO-IR differs from its type in plain code.

    cudalink cannot read the functions of LTO-IR, but nvJitLink writes these mismatches to its error log.
    """
    for name in dict.fromkeys(re.findall(_LOGGED_MISMATCH, error_log)):
        hidden = ", ".join(part.label for part in parts_of(sources) if part.symbols(arch) is None)
        plain = ", ".join(part.label for part in parts_of(sources) if part.prototype(name, arch))
        # If every input can be read, `_check_calls` has already reported the mismatch.
        if hidden:
            yield (
                f"{quoted(name)} has other parameters or another result in {plain or 'plain code'} than in the "
                f"LTO-IR of {hidden}, so a call to it may go wrong. {_PROTOTYPE_REMEDY}"
            )


def _mentions_of_shared_names(inputs: Sequence[tuple[LinkPart, Symbols]]) -> Iterator[list[_Mention]]:
    """Yield all the mentions of each name that is in several inputs, and that is a function in at least one input.

    The definition that the linker uses comes first.
    """
    if not any(symbols.weak or symbols.undefined for _, symbols in inputs):
        return
    # CUB puts hundreds of weak variables into every input, so names that are variables everywhere are skipped early.
    functions: set[str] = set()
    for _, symbols in inputs:
        functions |= (symbols.defined | symbols.undefined).difference(symbols.variables)
    # A strong definition matters only if another input mentions its name, so the other mentions are collected first.
    mentions: dict[str, list[_Mention]] = {}
    for part, symbols in inputs:
        for name in (symbols.weak | symbols.undefined) & functions:
            mentions.setdefault(name, []).append(_Mention(name, part, symbols))
    for part, symbols in inputs:
        for name in symbols.strong:
            if name in mentions:
                mentions[name].insert(0, _Mention(name, part, symbols))
    for name in sorted(mentions):
        if len(mentions[name]) > 1:
            yield sorted(mentions[name], key=lambda mention: not mention.is_definition)


def _is_certain_call(caller: _Mention, callee: _Mention, arch: Arch, *, lto: bool) -> bool:
    """Return whether one input certainly uses the other input's definition, in a way that nvlink would check."""
    if caller.is_definition or not callee.is_definition:
        return False
    if any(mention.part.kind_linked(arch, lto=lto) == "ltoir" for mention in (caller, callee)):
        return False
    text = caller.part.unit.readable(arch).text()
    # A function that is declared as a variable crashes nvJitLink, even if the variable is never used.
    if text is None or caller.name in caller.symbols.variables:
        return True
    from cudalink.formats import ptx

    # PTX may declare a function that it never calls. A cubin lists only the names that it uses.
    return ptx.calls(text, caller.name)


def _may_work(called: _SymbolType, defined: _SymbolType) -> bool:
    """Return whether a call may work although the types differ, because each side gets all the values that it reads.

    A caller may pass more arguments than the function takes, and may ignore the result.
    """
    if called == "variable" or defined == "variable":
        return False
    return _sizes_start_with(called.parameters, defined.parameters) and _sizes_start_with(
        defined.results, called.results
    )


def _sizes_start_with(given: Sequence[PassedValue], read: Sequence[PassedValue]) -> bool:
    """Return whether the first of the given values have the sizes of the values that are read."""
    return [value.size for value in given[: len(read)]] == [value.size for value in read]


def _describe_mention(mention: _Mention, symbol_type: _SymbolType) -> str:
    """Return words such as "declared in 'a.cu' as (4-byte scalar) -> void"."""
    verb = "defined" if mention.is_definition else "declared"
    if symbol_type == "variable":
        return f"{verb} in {mention.part.label} as a variable"
    result = _describe_values(symbol_type.results) or "void"
    return f"{verb} in {mention.part.label} as ({_describe_values(symbol_type.parameters)}) -> {result}"


def _describe_values(values: Sequence[PassedValue]) -> str:
    return ", ".join(f"{value.size}-byte {value.form}" for value in values)


# Constants that an incremental link has pinned in place, and that a later link has moved.
#
# An incremental link (seen in nvJitLink 13.2 to 13.5) writes the offset of each constant into the machine code, and
# drops the relocation that would let a later link change that offset. Such a constant is *pinned*. The later link moves
# the constants all the same, and reports success. The code then reads another constant. This affects two banks of
# constant memory:
#
# - Bank 3 has the __constant__ variables of the whole program.
# - Bank 2 has the literals and the switch tables that the assembler made. A relocatable cubin has a section for each
#   function. A finished cubin has a section for each kernel, which includes the literals of the functions it calls.


def _check_constants(output: Cubin, parts: Sequence[LinkPart], arch: Arch, *, lto: bool) -> None:
    """Refuse a link that has moved an input's pinned constants, and warn about a result that has such constants."""
    is_first = True
    for part in parts:
        image = part.unit.pick(arch, lto=lto)
        cubin = image.unpacked() if image else None
        if not isinstance(cubin, Cubin):
            is_first = False
            continue
        if is_from_an_incremental_link(cubin) and (moved := next(_moved_constants(cubin, output, is_first), None)):
            raise LinkError(
                f"{part.label} is the result of an incremental link, which fixed the address of {moved}. This link "
                "puts other constants at that address, so the code would read wrong values. Give this link the "
                "inputs of the incremental link instead of its result."
            )
        is_first = is_first and not cubin.has_constants()
    if is_from_an_incremental_link(output):
        banks = ConstantBanks(output)
        if banks.pinned_variables() or banks.pinned_literals():
            warn(
                "This incremental link has fixed the addresses of its constants, and a later link with other constants "
                "may move them. cudalink then refuses that link, but other linkers give wrong code. "
                "Prefer one link of all the inputs."
            )


def _moved_constants(cubin: Cubin, output: Cubin, is_first: bool) -> Iterator[str]:
    """Describe each pinned constant of an input that the output does not have at the same offset.

    `is_first` says that no earlier input can have constants.
    """
    before, after = ConstantBanks(cubin), ConstantBanks(output)
    kept = after.variables()
    copies = Counter(name for name, _ in kept)
    for name, offset in sorted(before.pinned_variables()):
        # Static variables can share a name. Only the first input is sure to have its own at the start of the bank.
        is_ambiguous = copies[name] > 1 and not is_first
        if is_ambiguous or (copies[name] and (name, offset) not in kept):
            yield f"the __constant__ variable '{name}'"
    pinned = before.pinned_literals()
    if not pinned or after.cubin.relocatable:
        return
    for kernel, functions in functions_of_kernels(output).items():
        bank = after.literals_of(kernel)
        for function in sorted(functions & pinned):
            if not bank.startswith(before.literals_of(function)):
                yield f"the literals and switch tables of '{function}'"
