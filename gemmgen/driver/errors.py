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
    return _failure(getattr(error, "code", None), printable(str(error)), cause, kernel)


def await_success(launch: cl.Event) -> None:
    """Waits, and checks the status too: a driver's wait may return normally after a failure."""
    try:
        launch.wait()
        status = launch.command_execution_status
    except cl.Error as error:
        raise translated(error, Cause.LAUNCH) from None
    if status < 0:
        raise _failure(status, f"a kernel ended with the status {status}", Cause.LAUNCH, None)


@contextmanager
def failing_as(cause: Cause, kernel: str | None = None) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise translated(error, cause, kernel) from None


def _failure(code: int | None, text: str, cause: Cause, kernel: str | None) -> KernelError:
    return KernelError(Cause.MEMORY if code in _OUT_OF_MEMORY else cause, text, kernel)
