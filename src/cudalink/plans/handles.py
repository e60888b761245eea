"""The native handles behind `Program.handle` and `Linker.handle`."""

from __future__ import annotations

import weakref

from cudalink.backends.job import NativeFailure
from cudalink.errors import LinkError
from cudalink.plans import Plan
from cudalink.plans.link import LinkPlan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Handle:
    """A native object that holds a plan's sources, as the bindings represent it. It is destroyed with this object."""

    value: Any

    def __init__(self, plan: Plan) -> None:
        from cudalink.backends import culink, nvjitlink, nvrtc, nvvm

        job = plan.job
        if job.backend in ("NVRTC", "NVVM"):
            compiler = nvrtc if job.backend == "NVRTC" else nvvm
            self.value = compiler.create(job)
            weakref.finalize(self, compiler.destroy, self.value)
            return
        if job.backend == "nvJitLink" and isinstance(plan, LinkPlan) and plan.is_risky():
            plan.run()  # fails, if it is going to, where that does no harm
        try:
            link = culink.Link(job) if job.backend == "driver" else nvjitlink.Link(job)
        except NativeFailure as failure:
            message = f"{job.backend} gave no handle ({failure.name}). Call link() for the cause.\n{failure.log}"
            raise LinkError(message, failure.log) from None
        weakref.finalize(self, link.close)
        self.value = link.for_bindings()
