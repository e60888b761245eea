"""`cudalink.load`: the kernels of a .cu file as attributes, with deduced template arguments and tuning.

This package only decides *which* `Kernel` a call needs. That Kernel does the compiling, the checking and the launching.
For ``ops.scale(x, y, WIDTH=4, grid=8, block=256)`` on float32 tensors, it finds the name ``scale<float, 4>``.

A *setting* is the value of a template parameter, such as WIDTH=4. An *instance* is a template with all of its settings.
A *variant* is one of the instances, perhaps with a block size, among which a tuned kernel chooses.

Read the files in this order:

- kernel_module.py: `load`, `load_inline`, and the module that they return.
- source.py: what a module has read, and every build that is made from it.
- headers.py: detects a header that was edited after its module was loaded.
- module_kernel.py: a kernel of a module, which finds the instance for each call.
- instances.py: the instances of one kernel, each of which is compiled when it is first needed.
- templates.py: turns the arrays and keywords of a call into the name of an instance.
- copying.py: what `copy` and `pickle` do with a module and its kernels.

Tuning:

- tuned_kernel.py: the kernel that `tune` returns, which finds the winner for each call.
- tuning_keys.py: decides which calls share a winner.
- results.py: the table of results.
- winners.py: how caches and bundles keep those results.
- trials.py: runs and times the variants on the GPU, and puts back what they wrote.
- agreement.py and agreement.cu: check that the variants give the same result.
"""
