"""Which variables a kernel uses and which it may change, read from the PTX that a compiler wrote.

PTX does not mark a variable as const. So the address of each variable is followed through registers and calls, to the
instructions that store or load through it. An address that is stored in memory at run time is not followed further.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.formats import ptx
from cudalink.formats.variables import stable_name

_NOISE = re.compile(r'//[^\n]*|^\s*\.(?:loc|file)\b[^\n]*|^\s*[\w$]+:(?!:)|"[^"\n]*"', re.MULTILINE)
_NAMES = re.compile(r"(?<![\w.$%])[A-Za-z_$%][\w$]*")
_INSTRUCTION = re.compile(r"[\s{}]*(?:@!?[\w%$]+\s+)?([a-z][\w.:]*)\s+(.*)", re.DOTALL)
_CALL = re.compile(r"(?:\(([^()]*)\)\s*,\s*)?([\w$%]+)\s*(?:,\s*\(([^()]*)\))?")
_ADDRESS = re.compile(r"\[\s*([\w$%]+)")
# The result of one of these instructions can point into the same variable as an operand does.
_KEEP_ADDRESS = ("mov", "cvta", "add", "mad", "selp", "and", "or")
# These write through their first address.
_STORES = ("st", "atom", "red", "cp", "multimem", "wmma.store")


class VariableUses(NamedTuple):
    """The variables of one kernel, by their stable names.

    The compiler reads the variables in `read_only` through the read-only cache, as it does for const variables.
    """

    used: frozenset[str]
    written: frozenset[str]
    read_only: frozenset[str]


def read_uses(text: bytes, kernel: str) -> VariableUses | None:
    """Return the uses of the kernel with this stable name, or None if the PTX does not have that kernel."""
    functions, variables = _split(text)
    pending = [name for name in functions if stable_name(name) == kernel]
    if not pending:
        return None
    texts = functions | variables
    reached: set[str] = set()
    while pending:
        if (name := pending.pop()) not in reached:
            reached.add(name)
            pending += texts.keys() & _NAMES.findall(texts[name])
    addresses = _Addresses(variables)
    for name in reached & functions.keys():
        addresses.read_function(name, functions[name])
    used = reached & variables.keys()
    written, read_only = set(), set()
    for name in used:
        holders = addresses.holders_of(name)
        if holders & addresses.stored_through:
            written.add(name)
        if holders & addresses.read_only_through:
            read_only.add(name)
    return VariableUses(*(frozenset(map(stable_name, names)) for names in (used, written, read_only)))


def _split(text: bytes) -> tuple[dict[str, str], dict[str, str]]:
    """Return the body of each function and the initialiser of each variable, by name."""
    functions, variables = {}, {}
    for name, declaration, has_body in ptx.declarations(text):
        plain = _NOISE.sub("", declaration.decode("utf-8", "replace"))
        if has_body:
            functions[name] = plain.partition("{")[2]
        elif not re.search(r"\.(func|entry)\b", plain):
            variables[name] = plain.partition("=")[2]
    return functions, variables


class _Addresses:
    """How addresses move between holders, which are variables' names, registers, parameters and results."""

    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables
        self._copied_to: dict[str, set[str]] = defaultdict(set)
        self._loaded_into: dict[str, set[str]] = defaultdict(set)
        self.stored_through: set[str] = set()
        self.read_only_through: set[str] = set()

    def read_function(self, function: str, body: str) -> None:
        """Note what each instruction of a function does with addresses."""

        def holder(name: str) -> str:
            if name in self._variables or name.startswith(f"{function}_param_"):
                return name
            return f"{function} {name}"

        # Every call declares its arguments and its result anew, under the same names.
        arguments: dict[str, list[str]] = defaultdict(list)
        results: dict[str, str] = {}
        for operation, operands in _instructions(body):
            names = [holder(name) for name in _NAMES.findall(operands)]
            address = _ADDRESS.search(operands)
            kind = operation.partition(".")[0]
            if kind == "call" and (call := _CALL.match(operands)):
                for position, argument in enumerate(_NAMES.findall(call[3] or "")):
                    self._copy(arguments[holder(argument)], [f"{call[2]}_param_{position}"])
                arguments.clear()
                results = {holder(name): f"{call[2]} func_retval0" for name in _NAMES.findall(call[1] or "")}
            elif address is None:
                if kind in _KEEP_ADDRESS:
                    self._copy(names[1:], names[:1])
            elif operation.startswith("st.param"):
                arguments[names[0]] += names[1:]
                self._copy(names[1:], names[:1])
            elif operation.startswith("ld.param"):
                self._copy([results.get(names[-1], names[-1])], names[:-1])
            elif kind == "ld":
                self._loaded_into[holder(address[1])].update(names[:-1])
                if ".nc." in operation:
                    self.read_only_through.add(holder(address[1]))
            elif operation.startswith(_STORES):
                self.stored_through.add(holder(address[1]))

    def _copy(self, sources: list[str], targets: list[str]) -> None:
        for source in sources:
            self._copied_to[source].update(targets)

    def holders_of(self, variable: str, visiting: tuple[str, ...] = ()) -> set[str]:
        """Return all that may hold an address within the variable, also after a load from a pointer variable."""
        pending = [variable]
        for pointer, initialiser in self._variables.items():
            if variable in initialiser and variable in _NAMES.findall(initialiser) and pointer not in visiting:
                for address in self.holders_of(pointer, (*visiting, pointer)):
                    pending += self._loaded_into[address]
        holders: set[str] = set()
        while pending:
            if (holder := pending.pop()) not in holders:
                holders.add(holder)
                pending += self._copied_to[holder]
        return holders


def _instructions(body: str) -> Iterator[tuple[str, str]]:
    """Yield the operation and the operands of each instruction."""
    for statement in body.split(";"):
        if match := _INSTRUCTION.match(statement):
            yield match[1], match[2]
