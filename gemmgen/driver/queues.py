"""A command queue, with the memory that the products on it share."""

import threading
from typing import Any

import numpy as np
import pyopencl as cl

from gemmgen.device.limits import Limits
from gemmgen.driver.errors import failing_as
from gemmgen.errors import Cause

_OUT_OF_ORDER = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
_MOST_SPARE_BYTES = 2**20


class WorkQueue:
    """Queues share no memory, so that a product on one never waits for a product on another."""

    def __init__(self, handle: cl.CommandQueue, limits: Limits) -> None:
        self.handle, self.limits = handle, limits
        self.out_of_order = bool(handle.properties & _OUT_OF_ORDER)
        self.flushes = limits.watchdog  # A watchdog times each flush's launches together.
        self.launching, self.copying = threading.RLock(), threading.RLock()
        self.last: cl.Event | None = None
        self.lease = object()  # Replaced whenever the workspace or the counters are.
        self.workspace: cl.Buffer | None = None
        self.counters: cl.Buffer | None = None
        self._workspace_bytes = self._counters = 0
        # What transfer/staging.py keeps for this queue.
        self.busy_staging: Any = None
        self.idle_staging: Any = None

    @property
    def has_failed(self) -> bool:
        return self.last is not None and self.last.command_execution_status < 0

    def reserve(self, workspace_bytes: int, counters: int) -> None:
        """The caller holds `launching`. Small sizes double, so that growth seldom allocates."""
        if workspace_bytes <= self._workspace_bytes and counters <= self._counters:
            return
        context, flags = self.handle.context, cl.mem_flags.READ_WRITE
        self.lease = object()
        with failing_as(Cause.MEMORY):
            if workspace_bytes > self._workspace_bytes:
                size = max(workspace_bytes, min(2 * self._workspace_bytes, _MOST_SPARE_BYTES))
                self._workspace_bytes, self.workspace = 0, None  # Freed before the next is made.
                self.workspace, self._workspace_bytes = cl.Buffer(context, flags, size), size
            if counters > self._counters:
                zeros = np.zeros(2 * counters, np.uint32)
                self.counters = cl.Buffer(context, flags | cl.mem_flags.COPY_HOST_PTR, 0, zeros)
                self._counters = len(zeros)

    def release_memory(self) -> None:
        """Safe at any time: the driver keeps a buffer until its launches have ended."""
        with self.launching:
            self.lease = object()
            self._workspace_bytes = self._counters = 0
            self.workspace = self.counters = self.idle_staging = None

    def renew(self) -> None:
        """Replace the queue: OpenCL lets one become unusable once a command has failed."""
        with self.launching:
            self.release_memory()
            self.handle, self.last = cl.CommandQueue(self.handle.context, self.handle.device), None
