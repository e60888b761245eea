"""The options of a compile and of a link, from the user's object to the flags of a native library.

Each field of `ProgramOptions` and `LinkerOptions` is one row of the option table. The row holds all that cudalink knows
about the option: how its value is checked, its flag for each library, the CUDA release that introduced it, and its line
of documentation. To add an option, add a row, and write docs/options.md again with tools/option_docs.py.

The files, in reading order:

- table.py: what a row can say, and the functions that check values.
- program.py: `ProgramOptions`, the rows for NVRTC and libNVVM.
- linker.py: `LinkerOptions`, the rows for nvJitLink and the driver's linker.
- spelling.py: the suggestion for a misspelt option.
- settings.py: `Settings`, the checked copy of an options object that the rest of cudalink asks.
"""
