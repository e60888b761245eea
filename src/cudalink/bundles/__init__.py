"""Bundles: recorded builds that answer a request with any toolchain, or with none.

Every build looks at the state here. The rest of the package is imported only once there is a bundle.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudalink.bundles.bundle import Bundle

opened: dict[str, Bundle] = {}
"""One Bundle for each file that this process has opened."""
spools: list[str] = []
"""The folders that `record_bundle` is recording into."""


class BundleBase:
    """This lets ``cache=`` take a Bundle without importing all that reads one."""


def active_spools() -> list[str]:
    """`cudalink bundle record` names one in the environment, for its command and all that it starts.

    A forked child can outlive the recording that it inherited, whose folder is then gone.
    """
    inherited = os.environ.get("CUDALINK_RECORD_INTO")
    return [spool for spool in (*spools, inherited) if spool and os.path.isdir(spool)]
