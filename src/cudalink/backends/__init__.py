"""One class for each native library: a Job goes in, and a Result or a NativeFailure comes out."""
