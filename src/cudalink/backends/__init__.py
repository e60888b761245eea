"""The callers of NVIDIA's native libraries, with one file for each library.

A backend takes a `Job`, calls its library once, and returns a `Result` or raises `NativeFailure`. It never retries. It
also turns such a failure into an error for the user.

The files, in reading order:

- base.py: the `Backend` interface, and `Job`, `Result` and `NativeFailure`.
- nvrtc.py: NVRTC, which compiles C++.
- nvrtc_calls.py: the calls of NVRTC's C functions, which the worker of a precompiled header uses too.
- nvrtc_tracing.py: making NVRTC list the headers that it reads, or only preprocess.
- tile.py: Tile C++, which is NVRTC followed by the assembler tileiras.
- nvvm.py: libNVVM, which compiles NVVM IR.
- nvjitlink.py: nvJitLink, the toolkit's linker.
- culink.py: the driver's linker.
- nvfatbin.py: nvFatbin, which packs fatbins.
- diagnostics.py: parsing the libraries' logs, and the advice that compile errors and link errors share.
- compile_errors.py and link_errors.py: from a `NativeFailure` to an error that gives the cause and the remedy.

A cache hit imports its backend too, for the library's identity, the checks and the flags. So the backends import slow
modules that only a miss needs inside their functions.
"""
