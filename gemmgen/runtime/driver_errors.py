"""pyopencl's errors as gemmgen's."""

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from gemmgen.device.identity import printable
from gemmgen.errors import Cause, KernelError

_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_HOST_MEMORY,
    cl.status_code.INVALID_BUFFER_SIZE,
)


def translated(error: cl.Error, cause: Cause, kernel: str | None = None) -> KernelError:
    code = getattr(error, "code", None)
    return KernelError(
        Cause.MEMORY if code in _OUT_OF_MEMORY else cause, printable(str(error)), kernel
    )


@contextmanager
def failing_as(cause: Cause, kernel: str | None = None) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise translated(error, cause, kernel) from None
