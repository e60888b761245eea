"""Records the package's kernels into a bundle as its wheel is built."""

import pathlib
import subprocess
import sys
import tempfile

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# This is machine code for the 8.x and 9.x GPUs, and PTX for all that are newer.
ARCHS = "sm_80,compute_90"
PROMISED_GPUS = "sm_80,sm_86,sm_89,sm_90,sm_100,sm_120"


class RecordBundle(BuildHookInterface):
    def initialize(self, version, build_data):
        self._folder = tempfile.TemporaryDirectory()
        bundle = str(pathlib.Path(self._folder.name, "kernels.bundle"))
        warm_up = [sys.executable, "-m", "gain", "--no-launch"]
        self._bundle_command("record", "-o", bundle, "--arch", ARCHS, "--", *warm_up)
        self._bundle_command("info", bundle, "--require", PROMISED_GPUS)
        build_data["force_include"][bundle] = "gain/kernels.bundle"

    def finalize(self, version, build_data, artifact_path):
        self._folder.cleanup()

    def _bundle_command(self, *words):
        subprocess.run([sys.executable, "-m", "cudalink", "bundle", *words], cwd=self.root, check=True)
