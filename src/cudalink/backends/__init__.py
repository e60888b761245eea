"""One class for each native library: a Job goes in, and a Result or a NativeFailure comes out.

A cache hit uses a backend's identity, checks and flags. What only a miss needs is imported by the method that needs it.
"""
