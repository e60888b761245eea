"""What cudalink has to know about C++ text without compiling it: its tokens, and the files that it depends on.

The files, in reading order:

- manifest.py: the record of the paths that a compile depended on, and the check that they are unchanged.
- observe.py: makes that record from NVRTC's list of the headers that it read.
- scan.py: searches the text for the dependencies that NVRTC's list leaves out, such as ``__has_include``.
- lexer.py: the one C++ lexer, which the scan and the rest of cudalink use.
"""
