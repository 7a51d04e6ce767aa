"""What gemmgen keeps for one device in one context."""

import os
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.tools import ImmediateAllocator, MemoryPool

from gemmgen.device import discovery
from gemmgen.device.record import Device
from gemmgen.errors import Cause, DeviceError
from gemmgen.recent import Recent
from gemmgen.runtime.driver_errors import failing_as
from gemmgen.runtime.executable import Buffers, Executable, Repeater, Scalars
from gemmgen.runtime.gates import Gates
from gemmgen.runtime.programs import Programs
from gemmgen.runtime.staging import Staging

# Sessions keep their contexts alive, so only this many of the callers' contexts have one.
_SESSIONS_KEPT = 8


class Session:
    forked = False

    def __init__(self, context: cl.Context, handle: cl.Device, pools_results: bool) -> None:
        self.context = context
        self.handle = handle
        self.device = discovery.record_of(handle)
        self.queue = cl.CommandQueue(context, handle)
        self.programs = Programs(context, handle)
        # For work that must not wait behind the user's.
        self.side_queue = cl.CommandQueue(context, handle)
        self.gates = Gates(self.side_queue, self.programs)
        self.preparing = threading.Lock()
        self.speeds: dict[object, float] = {}
        self._pool = MemoryPool(ImmediateAllocator(self.queue)) if pools_results else None
        self._most_pooled = self.device.limits.global_bytes // 16
        self.launching = threading.Lock()
        self._workspace: cl.Buffer | None = None
        self._workspace_bytes = 0
        self._lease = object()  # Names the workspace without keeping it alive.
        self._workspace_user: tuple[cl.CommandQueue, cl.Event] | None = None
        self._last_unordered: tuple[cl.CommandQueue, cl.Event] | None = None

    def enqueue(
        self,
        executable: Executable,
        queue: cl.CommandQueue,
        in_order: bool,
        buffers: Buffers,
        scalars: Scalars,
        wait_for: list[cl.Event],
    ) -> cl.Event:
        with self.launching:
            if in_order and not executable.workspace_bytes:
                return executable.enqueue(queue, buffers, scalars, wait_for)
            if not in_order and self._last_unordered:
                # pyopencl tracks no reads, so only order keeps us from overwriting one of ours.
                wait_for = _after(self._last_unordered, queue, wait_for)
            if executable.workspace_bytes:
                buffers = (*buffers, self._reserve(executable.workspace_bytes))
                if self._workspace_user and self._workspace_user[0] != queue:
                    wait_for = _after(self._workspace_user, queue, wait_for)
            event = executable.enqueue(queue, buffers, scalars, wait_for, in_order)
            if executable.workspace_bytes:
                executable.lease, self._workspace_user = self._lease, (queue, event)
            if not in_order:
                self._last_unordered = queue, event
            return event

    def repeater(
        self, executable: Executable, queue: cl.CommandQueue, buffers: Buffers, scalars: Scalars
    ) -> Repeater | None:
        """For a call that has been enqueued. Hold `launching` to use it."""
        launch = executable.repeater(queue, buffers, scalars)
        if not launch or not executable.workspace_bytes:
            return launch

        def again(wait_for: list[cl.Event] | None) -> cl.Event | None:
            user = self._workspace_user
            if executable.lease is not self._lease or not user or user[0] is not queue:
                return None
            event = launch(wait_for)
            self._workspace_user = queue, event
            return event

        return again

    def note_use_of(self, queue: cl.CommandQueue) -> None:
        """A pool is safe only while one in-order queue uses its memory."""
        if self._pool and queue != self.queue:
            self._pool.stop_holding()
            self._pool = None

    def result_pool(self, queue: cl.CommandQueue) -> Any:
        self.note_use_of(queue)
        pool = self._pool
        if pool and pool.managed_bytes - pool.active_bytes > self._most_pooled:
            pool.free_held()
        return pool

    def release_memory(self) -> None:
        with self.launching:
            self._workspace, self._workspace_bytes, self._workspace_user = None, 0, None
            if self._pool:
                self._pool.free_held()

    @cached_property
    def staging(self) -> Staging:
        return Staging(self.context, self.handle, self.device.limits)

    @cached_property
    def shares_host_memory(self) -> bool:
        """Whether the device works on a host array where it lies. Tried, as drivers may copy."""
        if self.device.limits.kind != "cpu":
            return False
        host = np.zeros(67, np.int32)[3:]
        try:
            buffer = cl.Buffer(self.context, cl.mem_flags.USE_HOST_PTR, hostbuf=host)
            for value in (1, 2):
                host[0] = value
                cl.enqueue_copy(self.queue, buffer, buffer, byte_count=4, dst_offset=4).wait()
                if host[1] != value:
                    return False
        except cl.Error:
            return False
        return True

    def _reserve(self, size: int) -> Any:
        if size > self._workspace_bytes:
            self._workspace, self._workspace_bytes, self._workspace_user = None, 0, None
            with failing_as(Cause.MEMORY):
                self._workspace = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, size)
            self._workspace_bytes, self._lease = size, object()
        return self._workspace


def _after(
    earlier: tuple[cl.CommandQueue, cl.Event], queue: cl.CommandQueue, wait_for: list[cl.Event]
) -> list[cl.Event]:
    if earlier[0] != queue:
        earlier[0].flush()  # OpenCL requires it of an event that another queue waits for.
    return [*wait_for, earlier[1]]


_lock = threading.Lock()
_own: dict[cl.Device, Session] = {}
_borrowed: Recent[tuple[cl.Context, cl.Device], Session] = Recent(_SESSIONS_KEPT)
# Called when a session is dropped, by whatever else would keep its context alive.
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


def _mark_forked() -> None:
    Session.forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)
