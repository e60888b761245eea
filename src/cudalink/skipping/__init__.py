"""Compiling the kernels of a file that also has host code. docs/architecture.md has a worked example.

| Step | Modules |
|---|---|
| NVRTC preprocesses the user's files | files, macros, marking, reading, unit |
| That is repeated for each value of an unknown macro | unknowns, assumptions |
| The tokens are split into declarations | brackets, declarations, parsing, outline, spaces |
| What device code can reach is selected | foreign_names, reach, selection |
| The files are written again | attributes, placeholders, includes, rewriting |
| Errors lead to more removals | attempts, blame |
| The result is checked | uses, hazards, checks, remarks, variables |
"""

from cudalink.skipping.attempts import first_attempt

__all__ = ["first_attempt"]
