"""Send the compiles and links of other packages through cudalink, so that they get its cache, bundles and checks.

Each of cuda_core.py, numba.py and cupy.py has `install`, `uninstall` and `counters`. `install` replaces a few names in
the other package's modules while the process runs; no file is changed. patching.py does that replacing for all three.
"""
