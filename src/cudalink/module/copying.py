"""How a module and its kernels behave when their owner, such as a PyTorch model, is copied or pickled."""

from typing import NoReturn, Self

from cudalink.errors import InputTypeError
from cudalink.kernel import tracing


class SharedByCopies(tracing.Traceable):
    """The base class of a module and its kernels. Like a function, such an object is not copied with its owner."""

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise InputTypeError(
            f"A {type(self).__name__} cannot be pickled. Call cudalink.load in each process, which finds the builds in "
            "the cache. One Kernel of a module can be pickled."
        )
