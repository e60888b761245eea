"""One module per native library: a Job goes in, and a Result or a NativeFailure comes out."""
