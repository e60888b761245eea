"""The working directory, which the native libraries search and record, and the user's cache folder."""

import contextlib
import os


def working_directory() -> str:
    """The path of the working directory, or "" if it has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def working_directory_id() -> tuple[int, ...]:
    """A value that tells the working directory from every other, whatever it is called."""
    try:
        status = os.stat(".")
    except OSError:
        return ()
    return status.st_dev, status.st_ino


def user_cache_dir() -> str:
    """A user with no home, as in many containers, gets a private folder in the temporary directory."""
    import platformdirs

    from cudalink.files.temporary import users_folder

    # Releases of platformdirs differ: with no home, some raise and some leave the "~" in.
    with contextlib.suppress(RuntimeError):
        if os.path.isabs(folder := platformdirs.user_cache_dir()):
            return folder
    return users_folder("cache")
