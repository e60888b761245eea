"""The folders that bundles are being recorded into."""

import os

of_this_process: list[str] = []


def active() -> list[str]:
    """`cudalink bundle record` names one in the environment, for its command and all that it starts.

    A forked child can outlive the recording that it inherited, whose folder is then gone.
    """
    inherited = os.environ.get("CUDALINK_RECORD_INTO")
    if not inherited and not of_this_process:
        return []
    return [spool for spool in (*of_this_process, inherited) if spool and os.path.isdir(spool)]
