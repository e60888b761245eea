"""What the user has to know about a result whose host code was skipped."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from cudalink import formats
from cudalink.backends.base import Job, Result
from cudalink.errors import CompileError
from cudalink.formats import names
from cudalink.formats.image import Symbols
from cudalink.formats.text import decode_log
from cudalink.skipping.chains import Lack
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.outline import Outline, Space
from cudalink.skipping.rewriting import Rewriting
from cudalink.skipping.selection import Selection
from cudalink.sources import UNLIKE_NVCC, standard

_LAUNCHES_SHOWN = 6
_LONGEST_LAUNCH = 100
_UNUSED = (
    r'(?:function|variable) "(?:[^"\n]*::)?(~?\w+)[^"\n]*" was (?:declared but never referenced|set but never used)'
)
_UNDEFINED = r'function "(?:[^"\n]*::)?(~?\w+)[^"\n]*" (?:was referenced but not defined|has internal linkage)'
_NO_RETURN = r'missing return statement at end of non-void function "(?:[^"\n]*::)?(\w+)[^"\n]*"'
_WARNING = r"(?m)^\S.*: warning[^:\n]*: (?:%s).*\n(?: .*\n|\n)*"


class Findings:
    def __init__(self, job: Job, outline: Outline, selection: Selection, rewriting: Rewriting) -> None:
        self._job = job
        self._outline = outline
        self._selection = selection
        self._rewriting = rewriting
        self._kernels = [one for one in outline.top if outline.spaces[one] is Space.KERNEL]

    def checked(self, result: Result) -> Result:
        """The result with its remarks. Raises if it is of no use."""
        symbols = formats.read_image(result.code, self._job.target).symbols if len(result.code) > 1 else None
        if symbols is not None and (calls := self.calls_of_host_functions(symbols.undefined)):
            raise CompileError(f"Compiling '{self._job.name}' failed.\n{calls}", result.log)
        remarks = [*self._about_refusals(), *self.about_lacks()]
        if not self._job.name_expressions:
            templates = list(self._launched_templates())
            self._require_a_kernel(symbols, templates, result.log)
            remarks += templates
        if self._job.settings.is_on("disable_warnings"):
            remarks = []
        return result._replace(log=self.without_noise(result.log) + "".join(dict.fromkeys(remarks)))

    def without_noise(self, log: str) -> str:
        """The log without the warnings that skipping causes, as for a constant that only host code uses."""
        declared = {one.name for one in self._selection.fates if one.kind is Kind.FUNCTION or one.owner is None}
        of_host = {one.name for one in self._selection.fates if self._selection.is_host_function(one)}

        def unless_among(known: set[bytes], warning: re.Match[str]) -> str:
            return "" if warning[1].lstrip("~").encode(errors="replace") in known else warning[0]

        log = re.sub(_WARNING % _UNUSED, lambda warning: unless_among(declared, warning), log)
        for message in (_UNDEFINED, _NO_RETURN):
            log = re.sub(_WARNING % message, lambda warning: unless_among(of_host, warning), log)
        return re.sub(r"(?m)^Remark: The warnings can be suppressed.*\n*", "", log)

    def calls_of_host_functions(self, undefined: Iterable[str]) -> str:
        """A line for each of these symbols that is a host function's."""
        lines = []
        for symbol in sorted(undefined):
            namesakes = self._outline.named.get(names.plain_name(symbol).rpartition("::")[2].encode(), ())
            functions = [one for one in namesakes if one.kind is Kind.FUNCTION]
            is_elsewhere = any(not (one.has_body or self._selection.is_host_function(one)) for one in functions)
            defined = [one for one in functions if one.has_body and self._selection.is_host_function(one)]
            if defined and not is_elsewhere:
                lines.append(
                    f"Device code calls {self._outline.label(defined[0])}, which is a host function. "
                    "Mark it __device__, or set device_as_default_execution_space=True."
                )
        return "\n".join(lines)

    def _require_a_kernel(self, symbols: Symbols | None, templates: list[str], log: str) -> None:
        has_kernel = bool(symbols.kernels) if symbols is not None else any(map(_gives_code, self._kernels))
        # A part of a link can be useful with none.
        is_for_a_link = self._job.lto or self._job.settings.is_on("relocatable_device_code")
        if has_kernel or (is_for_a_link and not templates):
            return
        lines = [f"'{self._job.name}' has no kernel once its host code is skipped."]
        lines += [remark.replace(UNLIKE_NVCC, "").rstrip() for remark in templates]
        if not templates and (declared := sorted({_spelled(one) for one in self._kernels if one.is_template})):
            lines.append(f"Ask for instances of its templates in name_expressions: {', '.join(declared)}.")
        elif not templates:
            lines.append("For device functions alone, set relocatable_device_code=True.")
        raise CompileError("\n".join(lines), log)

    def _launched_templates(self) -> Iterator[str]:
        """A remark on each kernel template that host code names, unless each such instance is spelled out elsewhere."""
        outline = self._outline
        templates = {one.name: one for one in self._kernels if one.is_template and one.names}
        launches: dict[bytes, dict[str, None]] = defaultdict(dict)
        for index, token in enumerate(outline.tokens):
            if token in templates and not self._rewriting.tokens[index] and outline.tokens[index - 1] != b".":
                launches[token][self._instance_at(index)] = None
        spelled_out = {self._instance_at(one.arguments.start - 1) for one in self._kernels if _is_instance(one)}
        for name, instances in launches.items():
            if missing := [instance for instance in instances if instance not in spelled_out]:
                shown = ", ".join(missing[:_LAUNCHES_SHOWN]) + (", and more" if len(missing) > _LAUNCHES_SHOWN else "")
                yield self._remark(
                    templates[name],
                    f"the instances of the kernel template {_spelled(templates[name])} that only host code asks for "
                    f"are left out. Name them in name_expressions (--name-expression). The host code has: {shown}.",
                )

    def _instance_at(self, index: int) -> str:
        tokens = self._outline.tokens
        has_arguments = tokens[index + 1 : index + 2] == [b"<"]
        last = self._outline.closers.get(index + 1, index) if has_arguments else index
        text = b" ".join(tokens[index : min(last, index + _LONGEST_LAUNCH) + 1])
        return decode_log(re.sub(rb" (?!\w)|(?<![\w,]) ", b"", text))

    def _about_refusals(self) -> Iterator[str]:
        staying = self._outline.words_in(self._selection.staying())
        tokens = self._outline.tokens
        qualified = {tokens[index] for index in self._selection.staying() if tokens[index - 1] == b"::"}
        kept_names = {name for one in self._selection.fates if one.owner is None for name in one.names}
        for one, refusal in self._selection.refusals.items():
            # Nothing can choose an overload or a specialisation for a type that does not exist.
            is_for_host_type = any(self._outline.host_names_in([*one.parameters, *one.arguments]))
            is_foreign = one.is_specialisation and one.name not in self._outline.templates
            if is_for_host_type or not (is_foreign or (one.name in self._selection.used and one.name in staying)):
                continue
            if one.name in self._selection.unevaluated or self._may_be_replaced(one, qualified, kept_names):
                yield self._remark(
                    one, f"'{decode_log(one.name)}' is skipped here, because it {refusal.cause}. "
                    "Device code may now get another of that name.",
                )  # fmt: skip

    def _may_be_replaced(self, one: Declaration, qualified: set[bytes], kept_names: set[bytes]) -> bool:
        is_constant = b"constexpr" in one.words or b"const" in one.words
        if self._selection.is_host_function(one) or (one.kind is Kind.VARIABLE and not is_constant):
            return b"constexpr" in one.words
        if one.owner is not None:
            return one.owner in self._selection.fates and (one.name in qualified or one.kind is Kind.FUNCTION)
        return one.is_specialisation or one.name in kept_names

    def about_lacks(self) -> Iterator[str]:
        for lack in self._rewriting.chains.lacks:
            yield f"{lack.place.file.line_at(lack.place.start)}: {UNLIKE_NVCC}{_about_lack(lack)}\n"

    def _remark(self, declaration: Declaration, text: str) -> str:
        return f"{self._outline.line_of(declaration.tokens.start)}: {UNLIKE_NVCC}{text}\n"


def _about_lack(lack: Lack) -> str:
    if not lack.name:
        return f"the host header <{lack.header}> is not found, so this test goes the other way."
    home = "cuda.h" if lack.name == "CUDA_VERSION" else standard.homes_of_global_names().get(lack.name)
    remedy = f"Include <{home}> for it." if home else "If device code depends on it, set it in define_macro."
    return f"{lack.name} is undefined, and the skipped host header <{lack.header}> may define it. {remedy}"


def _gives_code(kernel: Declaration) -> bool:
    return not kernel.is_template and (kernel.has_body or kernel.kind is not Kind.FUNCTION or _is_instance(kernel))


def _is_instance(kernel: Declaration) -> bool:
    return kernel.is_instantiation or (kernel.is_specialisation and kernel.has_body)


def _spelled(kernel: Declaration) -> str:
    return decode_log(b"::".join([*kernel.scope, kernel.name]))
