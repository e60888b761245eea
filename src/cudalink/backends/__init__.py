"""One class for each native library: a Job goes in, and a Result or a NativeFailure comes out.

A cache hit uses a backend's identity, checks and flags. Slow modules that only a miss needs are imported late.
"""
