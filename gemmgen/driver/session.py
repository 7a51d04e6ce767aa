"""What gemmgen keeps for one device in one context."""

import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from gemmgen.device import discovery
from gemmgen.device.record import Device
from gemmgen.driver.programs import Programs
from gemmgen.driver.queues import WorkQueue
from gemmgen.errors import DeviceError
from gemmgen.recent import Recent

# Sessions keep their contexts alive, so only this many of the callers' contexts have one.
_SESSIONS_KEPT = 8
# Of the callers' queues, only those that were met last keep their workspace between calls.
_QUEUES_WITH_MEMORY = 8


class Session:
    def __init__(self, context: cl.Context, handle: cl.Device, pools_results: bool) -> None:
        self.context = context
        self.handle = handle
        self.device = discovery.record_of(handle)
        self.programs = Programs(context, handle)
        self.has_sub_buffers = self.device.limits.opencl > (1, 0)
        self.preparing = threading.RLock()  # Held while a pass makes a form of prepared weights.
        self.speeds: dict[object, float] = {}  # What runtime/spread.py has measured.
        # Products of NumPy arrays have their own queue, so that they never wait for the caller.
        self.host_queue = WorkQueue(self.new_queue(), self.device.limits)
        self._own_queue = WorkQueue(self.new_queue(), self.device.limits)
        self._queues: WeakValueDictionary[cl.CommandQueue, WorkQueue] = WeakValueDictionary()
        self._latest_queues: list[WorkQueue] = []
        self._pool = MemoryPool(ImmediateAllocator(self.queue)) if pools_results else None
        self._most_pooled = self.device.limits.global_bytes // 16

    @property
    def queue(self) -> cl.CommandQueue:
        """The queue that `gemmgen.queue` gives: a fresh one if a product on the last has failed."""
        if self._own_queue.has_failed:
            self._stop_pooling()
            self._own_queue = WorkQueue(self.new_queue(), self.device.limits)
        return self._own_queue.handle

    def new_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.context, self.handle)

    def work_queue(self, queue: cl.CommandQueue | None) -> WorkQueue:
        """None stands for the queue for products of NumPy arrays."""
        if queue is None:
            return self.host_queue
        if queue == self._own_queue.handle:
            return self._own_queue
        self._stop_pooling()
        with _lock:
            known = self._queues.setdefault(queue, WorkQueue(queue, self.device.limits))
            latest = [known, *(x for x in self._latest_queues if x is not known)]
            self._latest_queues = latest[:_QUEUES_WITH_MEMORY]
        for older in latest[_QUEUES_WITH_MEMORY:]:
            older.release_memory()
        return known

    def result_pool(self) -> Any:
        pool = self._pool
        if pool and pool.managed_bytes - pool.active_bytes > self._most_pooled:
            pool.free_held()
        return pool

    def release_memory(self) -> None:
        for each in (self.host_queue, self._own_queue, *self._queues.values()):
            each.release_memory()
        if pool := self._pool:
            pool.free_held()

    def _stop_pooling(self) -> None:
        """A pool is safe only while one in-order queue uses its memory."""
        pool, self._pool = self._pool, None
        if pool:
            pool.stop_holding()

    @cached_property
    def shares_host_memory(self) -> bool:
        """Whether the device works on a host array where it lies. A driver may copy it instead."""
        if self.device.limits.kind != "cpu":
            return False
        host, queue = np.zeros(67, np.int32)[3:], self.new_queue()
        try:
            buffer = cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
            for value in (1, 2):
                host[0] = value
                cl.enqueue_copy(queue, buffer, buffer, byte_count=4, dst_offset=4).wait()
                if host[1] != value:
                    return False
        except cl.Error:
            return False
        return True


_lock = threading.RLock()
_own: dict[cl.Device, Session] = {}
_borrowed: Recent[tuple[cl.Context, cl.Device], Session] = Recent(_SESSIONS_KEPT)
# Called before a session is dropped, to clear the caches that would keep its context alive.
on_eviction: list[Callable[[], None]] = []


def own_session(device: Device | cl.Device) -> Session:
    """The session in gemmgen's own context for `device`."""
    discovery.require_unforked()
    handle = discovery.handle(device) if isinstance(device, Device) else device
    with _lock:
        if handle not in _own:
            try:
                _own[handle] = Session(cl.Context([handle]), handle, pools_results=True)
            except cl.Error as error:
                raise DeviceError(f"cannot open {discovery.record_of(handle)}: {error}") from None
        return _own[handle]


def session_in(context: cl.Context, handle: cl.Device) -> Session:
    discovery.require_unforked()
    with _lock:
        if handle in _own and _own[handle].context == context:
            return _own[handle]
        key = context, handle
        session = _borrowed.get(key)
        if session is None and _borrowed.full:
            for forget in on_eviction:
                forget()
        return _borrowed.put(key, session or Session(context, handle, pools_results=False))
