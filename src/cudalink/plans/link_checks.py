"""What the native libraries would let pass in silence. These checks are pure: they read only what they are given."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from cudalink import formats
from cudalink.arch import Arch
from cudalink.backends.base import Job, Result
from cudalink.errors import InputError, LinkError, warn
from cudalink.formats.cubin import ConstantBanks, Cubin, functions_of_kernels, is_from_an_incremental_link
from cudalink.formats.image import Image, Prototype, Symbols, Value
from cudalink.formats.names import quoted
from cudalink.formats.source import Part, Source, labels_of, parts_of

# Functions whose type differs between the inputs of a link. nvlink refuses them, and nvJitLink from 12.9 does not.

_LOGGED = r"Prototype doesn't match for '([^'\n]+)'"
_REMEDY = "Give it the same type everywhere, best in a header that all of them include."
_Type = Prototype | Literal["variable"]


class _Mention(NamedTuple):
    """A name in one input, which either defines or declares it."""

    name: str
    part: Part
    symbols: Symbols

    @property
    def is_definition(self) -> bool:
        return self.name not in self.symbols.undefined

    def type(self, arch: Arch) -> _Type | None:
        if self.name in self.symbols.variables:
            return "variable"
        return self.part.prototype(self.name, arch)


def check_calls(inputs: Sequence[tuple[Part, Symbols]], arch: Arch, *, lto: bool) -> list[str]:
    """Raises for a call that cannot work, and returns warnings about the other mismatches."""
    warnings = []
    for reference, *others in _shared_names(inputs):
        expected = reference.type(arch)
        for other in others:
            found = other.type(arch)
            if found is None or expected is None or found == expected:
                continue
            message = f"{quoted(other.name)} is {_told(other, found)}, but {_told(reference, expected)}. {_REMEDY}"
            if _is_sure_call(other, reference, arch, lto=lto) and not _may_work(found, expected):
                raise LinkError(message)
            warnings.append(message)
    return warnings


def logged_mismatches(error_log: str, sources: Sequence[Source], arch: Arch) -> Iterator[str]:
    """LTO-IR hides its functions, but nvJitLink logs those that differ from the ones in other code."""
    for name in dict.fromkeys(re.findall(_LOGGED, error_log)):
        hidden = ", ".join(part.label for part in parts_of(sources) if part.symbols(arch) is None)
        plain = ", ".join(part.label for part in parts_of(sources) if part.prototype(name, arch))
        # If every input can be read, `check_calls` has said it.
        if hidden:
            yield (
                f"{quoted(name)} has other parameters or another result in {plain or 'plain code'} than in the "
                f"LTO-IR of {hidden}, so a call to it may go wrong. {_REMEDY}"
            )


def _shared_names(inputs: Sequence[tuple[Part, Symbols]]) -> Iterator[list[_Mention]]:
    """The mentions of each name that is in several inputs. The definition that wins comes first."""
    mentions: dict[str, list[_Mention]] = {}
    for part, symbols in inputs:
        for name in symbols.weak | symbols.undefined:
            mentions.setdefault(name, []).append(_Mention(name, part, symbols))
    for part, symbols in inputs:
        for name in symbols.strong:
            if name in mentions:
                mentions[name].insert(0, _Mention(name, part, symbols))
    for name in sorted(mentions):
        if len(mentions[name]) > 1:
            yield sorted(mentions[name], key=lambda mention: not mention.is_definition)


def _is_sure_call(caller: _Mention, callee: _Mention, arch: Arch, *, lto: bool) -> bool:
    """Whether one input uses the other's definition, and in a way that nvlink sees."""
    if caller.is_definition or not callee.is_definition:
        return False
    if any(mention.part.kind_linked(arch, lto=lto) == "ltoir" for mention in (caller, callee)):
        return False
    text = caller.part.unit.readable(arch).text()
    if text is None:
        return True
    from cudalink.formats import ptx

    # PTX may declare what it never uses, and a cubin does not.
    return ptx.calls(text, caller.name)


def _may_work(called: _Type, defined: _Type) -> bool:
    """Whether each side gets all that it reads. A caller may pass more, or ignore the result."""
    if called == "variable" or defined == "variable":
        return False
    return _starts_with(called.parameters, defined.parameters) and _starts_with(defined.results, called.results)


def _starts_with(given: Sequence[Value], read: Sequence[Value]) -> bool:
    return [value.size for value in given[: len(read)]] == [value.size for value in read]


def _told(mention: _Mention, its_type: _Type) -> str:
    verb = "defined" if mention.is_definition else "declared"
    if its_type == "variable":
        return f"{verb} in {mention.part.label} as a variable"
    result = _listed(its_type.results) or "void"
    return f"{verb} in {mention.part.label} as ({_listed(its_type.parameters)}) -> {result}"


def _listed(values: Sequence[Value]) -> str:
    return ", ".join(f"{value.size}-byte {value.form}" for value in values)


# Detecting constants that an incremental link has pinned in place, and that a later link has moved.
#
# An incremental link (seen in nvJitLink 13.2 to 13.5) writes the offset of each constant into the machine code, and
# drops
# the relocation that would let a later link change that offset. The later link moves the constants all the same, and
# reports success. The code then reads another constant. Two banks of constant memory suffer from that:
#
# - Bank 3 has the __constant__ variables of the whole program.
# - Bank 2 has the literals and the switch tables that the assembler made. A relocatable cubin has a section for each
#   function, and a finished cubin has a section for each kernel, which also holds those of the functions that it calls.


def check_constants(output: Cubin, parts: Sequence[Part], arch: Arch, *, lto: bool) -> None:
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
    copies = Counter(variable.name for variable in kept)
    for variable in sorted(before.pinned_variables()):
        # Static variables can share a name. Only the first input is sure to have its own at the start of the bank.
        is_ambiguous = copies[variable.name] > 1 and not is_first
        if is_ambiguous or (copies[variable.name] and variable not in kept):
            yield f"the __constant__ variable '{variable.name}'"
    pinned = before.pinned_literals()
    if not pinned or after.cubin.relocatable:
        return
    for kernel, functions in functions_of_kernels(output).items():
        bank = after.literals_of(kernel)
        for function in sorted(functions & pinned):
            if not bank.startswith(before.literals_of(function)):
                yield f"the literals and switch tables of '{function}'"


# The faults in the inputs of a link that a linker would not report.

_SPACES = {"global": "__device__", "const": "__constant__", "shared": "__shared__"}


def check_inputs(sources: Sequence[Source], arch: Arch, *, lto: bool) -> list[str]:
    """Raises for what is sure to be wrong, and returns the warnings about what may be."""
    parts = list(parts_of(sources))
    if not parts:
        raise InputError(f"There is no device code in {labels_of(sources)}. Compile CUDA sources with nvcc -dc.")
    kept: list[tuple[Part, Symbols]] = []
    dropped = []
    for part in parts:
        if part.is_dropped(arch, lto=lto):
            dropped.append(part)
        elif symbols := part.symbols(arch) or _known_kernels(part.source):
            kept.append((part, symbols))
    owners = _find_owners(kept)
    warnings = _check_variables(kept)
    warnings += check_calls(kept, arch, lto=lto)
    if dropped:
        elsewhere = {name for _, symbols in kept for name in symbols.defined | symbols.kernels}
        warnings += filter(None, (_check_dropped(part, arch, elsewhere) for part in dropped))
    if lto:
        warnings += _check_overrides(kept, owners, arch)
    return warnings


def _known_kernels(source: Source) -> Symbols | None:
    """Of LTO-IR, at most the kernels are known. They may be weak, so they count as that."""
    if not source.kernels:
        return None
    kernels = frozenset(source.kernels)
    return Symbols(kernels, frozenset(), kernels, frozenset(), {})


def _find_owners(kept: list[tuple[Part, Symbols]]) -> dict[str, Part]:
    """The one input that defines each strong symbol."""
    owners: dict[str, Part] = {}
    for part, symbols in kept:
        for name in symbols.strong:
            first = owners.setdefault(name, part)
            if first is not part:
                raise LinkError(
                    f"'{name}' is defined twice: in {first.label} and in {part.label}. "
                    "Remove one definition, or declare it static or inline."
                )
    return owners


def _check_dropped(part: Part, arch: Arch, elsewhere: set[str]) -> str | None:
    """The linker leaves out what is not relocatable, which is harmless if nothing is in it alone.

    A host file that nvcc compiled has an empty fatbin, and the output of ``nvcc -dlink`` repeats its inputs.
    """
    symbols = part.symbols(arch)
    remedy = "Compile it with relocatable_device_code=True (nvcc: -dc)"
    if part.source.kind == "library":
        # If a symbol that is needed is only here, the link fails, and its error says so.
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


def _check_variables(kept: list[tuple[Part, Symbols]]) -> list[str]:
    """Compare each extern declaration with the definition that it will be bound to."""
    kept = [(part, symbols) for part, symbols in kept if symbols.variables]
    definitions: dict[str, tuple[Part, Symbols]] = {}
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
                    f"'{name}' is declared {_SPACES[declared.space]} in {user.label}, but defined "
                    f"{_SPACES[defined.space]} in {owner.label}, so it would be read from the wrong memory. "
                    "Give both the same qualifier."
                )
            if declared.size and defined.size and declared.size != defined.size:
                warnings.append(
                    f"'{name}' is declared with {declared.size} bytes in {user.label}, but defined with "
                    f"{defined.size} in {owner.label}. Give both the same type."
                )
    return warnings


def _check_overrides(kept: list[tuple[Part, Symbols]], owners: dict[str, Part], arch: Arch) -> list[str]:
    """LTO binds each call to the definition in LTO-IR, before it sees the other inputs."""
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


# Checks on the result of a link.

_NAMES_SHOWN = 10


def check_output(result: Result, job: Job, *, expects_a_kernel: bool = True) -> None:
    code = result.code
    labels = labels_of(job.sources)
    if not code.strip(b"\0"):
        raise LinkError(f"Linking {labels} reported success, and gave no {job.target}.")
    for message in logged_mismatches(result.error_log, job.sources, job.arch):
        warn(message)
    with formats.blaming(f"The result of linking {labels}"):
        image = formats.read_image(code, job.target)
        output = image.symbols
    if output is None:
        return
    parts = list(parts_of(job.sources))
    _check_kernels(output, _expected_kernels(parts, job.arch, lto=job.lto), job)
    _check_archs(parts, job.arch)
    _check_registers(image, job)
    if isinstance(image, Cubin) and image.has_constants():
        check_constants(image, parts, job.arch, lto=job.lto)
    for name in sorted(output.namesakes):
        owners = ", ".join(part.label for part in parts if _has_kernel(part, name, job))
        warn(
            f"More than one kernel is called '{name}' (in {owners or labels}), so a launch by that name could get "
            "either. Rename one."
        )
    if not output.kernels and job.lto and job.settings.is_on("variables_used"):
        raise LinkError(f"variables_used made LTO remove every kernel of {labels}. List those to keep in kernels_used.")
    if expects_a_kernel and not output.kernels and not output.defined:
        warn(f"Linking {labels} left no kernel, function or variable: a link keeps only what some kernel uses.")


def _check_kernels(output: Symbols, expected: dict[str, Part], job: Job) -> None:
    patterns = [pattern for listed in job.settings.texts("kernels_used") for pattern in listed.split(",")]
    known = output.kernels | expected.keys()
    unmatched = [pattern for pattern in patterns if not any(_matches(pattern, name) for name in known)]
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
        if not patterns or any(_matches(pattern, name) for pattern in patterns):
            raise LinkError(
                f"The kernel '{name}' of {expected[name].label} is missing from the result, though {job.backend.kind} "
                "reported success. Compile that input as relocatable code for this architecture, with a toolkit no "
                "newer than the linker; with variables_used, list the kernel in kernels_used too."
            )


def _has_kernel(part: Part, name: str, job: Job) -> bool:
    symbols = part.symbols(job.arch)
    return symbols is not None and name in symbols.kernels


def _check_archs(parts: list[Part], arch: Arch) -> None:
    """Some linkers take machine code for a neighbouring architecture, and only change its label."""
    for part in parts:
        problem = part.wrong_arch(arch)
        if problem and part.source.kind != "library" and all(image.kind == "cubin" for image in part.unit.images):
            warn(f"The link succeeded, but its result may not run. {problem}")


def _check_registers(image: Image, job: Job) -> None:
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


def _matches(pattern: str, kernel: str) -> bool:
    """nvJitLink's rule for kernels_used: a substring, in which * stands for anything."""
    at = 0
    for piece in pattern.split("*"):
        at = kernel.find(piece, at)
        if at < 0:
            return False
        at += len(piece)
    return True


def _expected_kernels(parts: list[Part], arch: Arch, *, lto: bool) -> dict[str, Part]:
    """Each kernel that is known to go in and has to come out, with its input."""
    expected: dict[str, Part] = {}
    for part in parts:
        # A linker may leave out library code, and a host object's static or template kernels, if nothing uses them.
        if part.source.kind == "library" or part.unit.whole_program:
            continue
        # LTO-IR has its names read from the plain code beside it. Code for another architecture can have other kernels.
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
