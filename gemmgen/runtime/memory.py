"""The one policy for running out of device memory."""

from typing import NamedTuple, Protocol

from gemmgen.driver.session import Session
from gemmgen.errors import Cause, KernelError

_LEAST_BYTES = 2**10  # A failure with buffers this small is not about their size.


class MemoryUser(Protocol):
    retries_launches: bool  # Some drivers say "out of resources" at a launch and mean memory.

    @property
    def workspace_bytes(self) -> int: ...

    @property
    def operand_bytes(self) -> int: ...


class Allowance(NamedTuple):
    """The bytes that a product may take on its device."""

    total: int
    workspace: int  # Of those, for its temporaries.
    in_panels: bool = False  # Host arrays are copied, even if the device could use them in place.

    def after(self, failure: KernelError, user: MemoryUser, session: Session) -> "Allowance":
        """With half as much for whichever took more. Raises `failure` if that cannot help."""
        session.host_queue.renew()
        short = failure.cause == Cause.MEMORY or (
            failure.cause == Cause.LAUNCH and user.retries_launches
        )
        workspace, operands = user.workspace_bytes, user.operand_bytes
        if not short or (not workspace and operands < _LEAST_BYTES):
            raise failure
        session.release_memory()
        if workspace > operands or operands < _LEAST_BYTES:
            return self._replace(workspace=workspace // 2)
        return self._replace(total=min(self.total, operands // 2), in_panels=True)
