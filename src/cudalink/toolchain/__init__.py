"""Find and load what NVIDIA's software has installed on this machine: the libraries, the driver and the headers.

These terms are used throughout:

- A *release* is a CUDA version such as 12.9, and its *major* is the first number. A machine can have CUDA 12 and
  CUDA 13 side by side. Code from CUDA 13 does not run under a driver for CUDA 12.
- The *probe* loads nvJitLink once, and asks it for its release.
- A *wheel* is one of NVIDIA's packages from PyPI, such as nvidia-cuda-nvrtc.
- A *toolkit* is any other installation of CUDA: a conda environment, or the result of NVIDIA's own installer.
- A *warm start* is a new process whose builds are all in a cache. It loads no compiler and no linker, and imports no
  third-party package. A warm start imports this package, so anything slow is imported by the function that needs it.

The files, in reading order:

- libraries.py: Chooses and loads NVRTC, libNVVM, nvJitLink and nvFatbin. Start here.
- wheels.py: Knows the folders, file names and package names of wheels and toolkits.
- loader.py: Asks the operating system what is loaded, and identifies a library from its file. It loads nothing.
- probe.py: Finds out whether nvJitLink is usable, and which release it is.
- driver.py: Asks the NVIDIA driver for its version and for the GPU's architecture, and calls it.
- toolkit.py: Finds headers, libdevice, the device runtime and NVIDIA's programs.
- process.py: Handles the state of the process that affects the libraries, such as the locale.

A plan does not call this package directly. It asks a `Toolchain`, which is defined in plans/. The `Toolchain` of this
machine is `INSTALLED`, in linker.py, because its main task is to choose the linker.
"""
