"""The toolchain of this machine, as plans ask about it."""

import os

from cudalink import files
from cudalink.errors import InputError
from cudalink.plans import Linkers, Override, Toolchain
from cudalink.toolchain import driver, libraries, probe, toolkit
from cudalink.typing import CompilerBackendType


class Installed(Toolchain):
    """With `may_guess`, nvJitLink's release may be read from its file, because a cache hit need not load it."""

    def __init__(self, *, may_guess: bool = False) -> None:
        self._may_guess = may_guess

    def toolkit_dirs(self) -> tuple[str, ...]:
        return toolkit.toolkit_dirs()

    def libdevice(self) -> bytes:
        return files.read_file(toolkit.find_libdevice(libraries.require("nvvm")), files.BINARY_LIMIT)

    def debug_folder(self) -> str | None:
        from cudalink import files

        return files.debug_source_folder()

    def linkers(self, override: Override | None) -> Linkers:
        if override is not None and override.backend is CompilerBackendType.DRIVER:
            return Linkers(None, driver.version(), override)
        if self._may_guess and (expected := probe.expected_nvjitlink_version()):
            return Linkers(expected, driver.version(), override, guessed=True)
        return Linkers(probe.nvjitlink_version(), driver.version(), override)


def read_override(argument: object = None) -> Override | None:
    """The linker that is named by a `backend` argument, or else by the environment."""
    origin = "backend" if argument else "CUDALINK_BACKEND"
    value = argument or os.environ.get(origin)
    if not value:
        return None
    for backend in (CompilerBackendType.NVJITLINK, CompilerBackendType.DRIVER):
        if str(value).strip().lower() == backend.lower():
            return Override(backend, origin)
    raise InputError(f"{origin}={value!r} is not a linker. Choose 'nvJitLink' or 'driver'.")
