"""The places where a job can run: this process, or a worker process. The caller's process is left as it was found.

A worker is needed to compile in parallel, to stop a job at a timeout, and to survive a library that may crash.

The files, in reading order:

- `here`: running a job in this process.
- `pool`: starting workers, sending them jobs and reusing them, as the caller sees it.
- `serve`: the main program of an ordinary worker, which runs each job with `here`.
- `lifetime`: the loop inside every worker, and how a worker ends with its caller.
"""
