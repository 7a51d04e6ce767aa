"""A schedule, built and ready to be enqueued."""

import itertools
import secrets
import struct
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gemmgen.codegen.gemm import Job
from gemmgen.codegen.schedule import Launch, Schedule
from gemmgen.driver import disk_cache
from gemmgen.driver.errors import failing_as, translated
from gemmgen.driver.programs import Programs
from gemmgen.errors import Cause
from gemmgen.runtime.eventless import eventless_launch

BUFFER_SLOTS = ("a", "b", "c", "bias", "prepared", "workspace")
SCALAR_SLOTS = ("a_offset", "b_offset", "c_offset", "bias_offset", "alpha", "beta")

Buffers = Sequence[Any]  # In the order of BUFFER_SLOTS.
Scalars = tuple[int, int, int, int, Any, Any]  # In the order of SCALAR_SLOTS.
# Takes the events to wait for. Gives None if nothing was launched, so a full call is needed.
Repeater = Callable[[list[cl.Event] | None], cl.Event | None]

_tickets = itertools.count(secrets.randbits(62))
_as_ulong = struct.Struct("=Q").pack


class _Step(NamedTuple):
    kernel: Any
    global_size: tuple[int, ...]
    local_size: tuple[int, ...]
    buffers: list[tuple[int, int]]  # An argument's position and its slot's.
    scalars: list[tuple[int, int]]
    ticket: int | None
    name: str
    counter: cl.Buffer | None  # Held here, because a kernel does not keep its arguments alive.


class Executable:
    """Not thread-safe: its kernels hold the last call's arguments."""

    def __init__(self, programs: Programs, schedule: Schedule, job: Job) -> None:
        self.schedule = schedule
        self.workspace_bytes = schedule.workspace_bytes
        self._steps = [_prepare(programs, launch) for launch in schedule.launches]
        index = np.int64 if job.wide else np.int32
        self._scalar_types = [index] * 4 + [job.element.accumulator.dtype.type] * 2
        self._scalars: Scalars | None = None
        self._holder: object = None  # Names the repeater whose arguments the kernels hold.
        # A display driver times all that reaches it in one go.
        self._flushes = schedule.limits.watchdog
        self.constants = (
            Executable(programs, schedule.constants, job) if schedule.constants else None
        )
        self.ticket = 0  # The last call's.
        self.lease: object = None  # Of the last call's workspace.
        self._ticketed = [(x.kernel, x.ticket) for x in self._steps if x.ticket is not None]

    @cached_property
    def identity(self) -> str:
        """Equal for executables that do the same to the same data."""
        return disk_cache.key_of([(x.kernel.source, x.arguments) for x in self.schedule.launches])

    def enqueue(
        self,
        queue: cl.CommandQueue,
        buffers: Buffers,
        scalars: Scalars,
        wait_for: list[cl.Event] | None,
        in_order: bool = True,
    ) -> cl.Event:
        """The event of the last launch, which follows all the others."""
        self._holder = None
        if scalars != self._scalars:
            self._set_scalars(scalars)
        if self._ticketed:
            self._set_ticket()
        try:
            for step in self._steps:
                kernel = step.kernel
                for position, slot in step.buffers:
                    kernel.set_arg(position, buffers[slot])
                event = cl.enqueue_nd_range_kernel(
                    queue, kernel, step.global_size, step.local_size, None, wait_for
                )
                wait_for = None if in_order else [event]
                if self._flushes:
                    queue.flush()
        except cl.Error as error:
            raise translated(error, Cause.LAUNCH, step.name) from None
        return event

    def repeater(
        self, queue: cl.CommandQueue, buffers: Buffers, scalars: Scalars
    ) -> Callable[..., cl.Event] | None:
        """Makes a call again on an in-order queue, with the workspace that was last set."""
        if self._flushes:
            return None
        name = object()
        *earlier, last = (
            partial(cl.enqueue_nd_range_kernel, queue, *step[:3], None) for step in self._steps
        )
        leading = [
            (launch, eventless_launch(queue, *step[:3]))
            for launch, step in zip(earlier, self._steps, strict=False)
        ]
        arguments = [
            partial(step.kernel.set_arg, position, buffers[slot])
            for step in self._steps
            for position, slot in step.buffers
            if BUFFER_SLOTS[slot] != "workspace"
        ]

        def again(wait_for: list[cl.Event] | None) -> cl.Event:
            if self._holder is not name:
                self._holder = None
                if scalars != self._scalars:
                    self._set_scalars(scalars)
                for set_argument in arguments:
                    set_argument()
                self._holder = name
            if self._ticketed:
                self._set_ticket()
            for launch, quick_launch in leading:
                if wait_for or quick_launch():
                    launch(wait_for)
                    wait_for = None
            return last(wait_for)

        return again

    def _set_scalars(self, scalars: Scalars) -> None:
        values = [kind(value) for kind, value in zip(self._scalar_types, scalars, strict=True)]
        self._scalars = None  # Unknown if an exception ends the loop.
        for step in self._steps:
            for position, slot in step.scalars:
                _set_value(step.kernel, position, values[slot])
        self._scalars = scalars

    def _set_ticket(self) -> None:
        self.ticket = next(_tickets)
        ticket = _as_ulong(self.ticket)
        for kernel, position in self._ticketed:
            _set_value(kernel, position, ticket)


def _prepare(programs: Programs, launch: Launch) -> _Step:
    kernel = programs.instance(launch.kernel)
    slots, counter = {}, None
    with failing_as(Cause.LAUNCH, launch.kernel.name):
        for position, argument in enumerate(launch.arguments):
            if argument.slot == "counter":
                kernel.set_arg(position, counter := programs.zeroed_counters(argument.count))
            elif argument.slot:
                slots[position] = argument.slot
            else:
                _set_value(kernel, position, argument.value)

    def positions(names: tuple[str, ...]) -> list[tuple[int, int]]:
        return [(position, names.index(slot)) for position, slot in slots.items() if slot in names]

    ticket = next((position for position, _ in positions(("ticket",))), None)
    return _Step(
        kernel,
        launch.global_size,
        launch.local_size,
        positions(BUFFER_SLOTS),
        positions(SCALAR_SLOTS),
        ticket,
        launch.kernel.name,
        counter,
    )


def _set_value(kernel: Any, position: int, value: object) -> None:
    # set_arg reaches this only after 6 µs of trying other types.
    kernel._set_arg_buf(position, value)
