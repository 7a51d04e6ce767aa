"""A command queue, with the memory that the products on it share."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyopencl as cl

from gemmgen.device.limits import Limits
from gemmgen.driver.built_schedule import Buffers, Executable, Repeater, Scalars
from gemmgen.driver.errors import failing_as
from gemmgen.errors import Cause
from gemmgen.transfer.staging import Staging

_OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE


class WorkQueue:
    """Queues share no memory, so that a product on one never waits for a product on another."""

    def __init__(self, queue: cl.CommandQueue, limits: Limits) -> None:
        self.queue = queue
        self.launching = threading.RLock()
        self.in_order = not queue.properties & _OUT_OF_ORDER
        self.last: cl.Event | None = None
        self._limits = limits
        self._workspace: cl.Buffer | None = None
        self._lease = object()  # Names the queue and the workspace without keeping them alive.
        self._staging: Staging | None = None
        self._staging_lock = threading.RLock()
        self._unfinished: Staging | None = None

    @property
    def has_failed(self) -> bool:
        return self.last is not None and self.last.command_execution_status < 0

    def enqueue(
        self, executable: Executable, buffers: Buffers, scalars: Scalars, wait_for: list[cl.Event]
    ) -> cl.Event:
        with self.launching:
            if not self.in_order and self.last:
                # pyopencl tracks no reads, so only order keeps a launch from overwriting an
                # input or the workspace of the one before it.
                wait_for = [*wait_for, self.last]
            if executable.workspace_bytes:
                buffers = (*buffers, self._reserve(executable.workspace_bytes))
            try:
                self.last = executable.enqueue(
                    self.queue, buffers, scalars, wait_for, self.in_order
                )
            except BaseException:
                if not self.in_order:  # Some launches may be under way, and have no event.
                    cl.enqueue_barrier(self.queue)
                raise
            executable.lease = self._lease
            return self.last

    def repeater(
        self, executable: Executable, buffers: Buffers, scalars: Scalars
    ) -> Repeater | None:
        """For a call that has been enqueued. Hold `launching` to use it."""
        launch = executable.repeater(self.queue, buffers, scalars) if self.in_order else None
        lease = self._lease

        def again(wait_for: list[cl.Event] | None) -> cl.Event | None:
            if not (launch and lease is self._lease is executable.lease):
                return None
            self.last = event = launch(wait_for)
            return event

        return launch and again

    @contextmanager
    def staging(self) -> Iterator[Staging]:
        """For one call at a time. A call that ends in an exception leaves its buffers unused."""
        with self._staging_lock:
            self._stop_unfinished_copies()
            staging = self._staging or Staging(self.queue.context, self.queue.device, self._limits)
            self._unfinished, self._staging = staging, None
            try:
                yield staging
                self._staging, self._unfinished = staging, None
            finally:
                self._stop_unfinished_copies()

    def release_memory(self) -> None:
        """The driver keeps each buffer until the launches that use it have ended."""
        with self.launching:
            self._lease = object()
            self._workspace = self._staging = None

    def renew(self) -> None:
        """OpenCL lets a queue become unusable once one of its commands has failed."""
        with self.launching:
            self.release_memory()
            self.queue, self.last = cl.CommandQueue(self.queue.context, self.queue.device), None

    def _stop_unfinished_copies(self) -> None:
        if self._unfinished:
            self._unfinished.close()
            self._unfinished = None

    def _reserve(self, size: int) -> Any:
        if self._workspace is None or size > self._workspace.size:
            self._lease = object()
            self._workspace = None  # Freed before its successor is allocated.
            with failing_as(Cause.MEMORY):
                self._workspace = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
        return self._workspace
