"""Finding NVIDIA's programs."""

import os
import shutil

from cudalink.toolchain import libraries, toolkits, wheels


def find(name: str) -> str | None:
    """The one from a wheel, else the one of NVRTC's toolkit or of another toolkit, else the one on PATH."""
    homes = [os.path.join(root, "cu13") for root in wheels.roots()]
    if nvrtc := libraries.locate("nvrtc"):
        homes.append(os.path.dirname(os.path.dirname(os.path.realpath(nvrtc.path))))
    homes += toolkits.roots().values()
    folders = os.pathsep.join(os.path.join(home, "bin") for home in homes)
    return shutil.which(name, path=folders) or shutil.which(name)
