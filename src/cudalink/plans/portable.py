"""The requests that can be made again for another architecture."""

from typing import TypeGuard

from cudalink.plans import Request
from cudalink.plans.compile import CompileRequest
from cudalink.plans.link import LinkRequest

Portable = CompileRequest | LinkRequest


def is_for_any_gpu(request: Request) -> TypeGuard[Portable]:
    """Detect a compile or link whose options name no architecture, so that it builds for this machine's GPU."""
    return isinstance(request, Portable) and "arch" not in request.inputs.settings.fields
