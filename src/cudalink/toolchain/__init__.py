"""What is installed: the libraries, the driver and the headers."""
