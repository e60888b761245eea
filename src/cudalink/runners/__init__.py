"""The places where a job can run: this process, or a worker. The caller's process is left as it was found."""
