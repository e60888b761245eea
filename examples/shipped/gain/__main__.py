"""With --no-launch, this only builds the kernel."""

import array
import sys

import gain
from cudalink import Kernel

cubin = gain.build()
if sys.argv[1:]:
    print(cubin.info.arch)
else:
    amplify = Kernel(cubin, gain.NAME)
    amplify(grid=1, block=4)
    print(array.array("i", amplify.read("out")).tolist())
