"""Products whose operands the device can use where they lie."""

import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import pyopencl as cl

from gemmgen.driver.bound_call import BoundCall
from gemmgen.driver.errors import await_success
from gemmgen.problem.epilogue import OPERANDS
from gemmgen.runtime.binder import Binder
from gemmgen.runtime.operands import OUT, Operands
from gemmgen.runtime.placement import Placement
from gemmgen.runtime.prepared import buffer_of
from gemmgen.runtime.scalars import Scalars
from gemmgen.runtime.setup import Setup

# Unique among living objects, like id(), which is ten times slower once there is an audit hook.
identity = object.__hash__
_MOST_KNOWN = 1024


class KnownArrays:
    """Remembers where one set of device arrays lies: asking the driver costs more than a call."""

    def __init__(self, placement: Placement, references: list[Any]) -> None:
        self.placement, self.references = placement, references
        # The last call's scalars and bound call; with prepared weights, also their buffer and the
        # forms that it had then.
        self.bound: tuple[Scalars | None, Any, Any, Any] = None, None, None, None
        self.events: list[cl.Event] = []  # What the last call left in out.events.


class OnDevice(Binder):
    """Multiplies device arrays, without waiting for the result."""

    operand_bytes = 0  # The operands are on the device already, so panels would save nothing.

    def __init__(
        self, setup: Setup, layouts: Any, room: int, known: dict[tuple[int, ...], KnownArrays]
    ) -> None:
        super().__init__(setup, layouts, room)
        self._known = known

    def run(self, operands: Operands, scalars: Scalars, known: KnownArrays | None = None) -> Any:
        a, b, out, bias = operands
        if known is None:
            key = identity(a), identity(b), identity(out), identity(bias)
            known = self._known.get(key) or self._remember(key, operands)
        last_scalars, call, memory, forms = known.bound
        if last_scalars != scalars or (memory is not None and memory.forms is not forms):
            out, call = self._bind(known, operands, scalars)
        wait_for = None
        # The work queue keeps launches in order, so the last call's own event needs no wait.
        if a.events or b.events or bias is not None or out.events != known.events:
            wait_for = [event for x in (a, b, out, bias) if x is not None for event in x.events]
        # The new event follows all the others, and add_event would block once there are a dozen.
        out.events[:] = known.events = [call(wait_for)]
        return out

    def _remember(self, key: tuple[int, ...], operands: Operands) -> KnownArrays:
        if len(self._known) >= _MOST_KNOWN:
            self._known.clear()
        # The entry is dropped when any of its arrays dies, before another can take its identity.
        forget = partial(self._known.pop, key)
        references = [weakref.ref(x, forget) for x in operands if x is not None]
        known = self._known[key] = KnownArrays(self.place(operands), references)
        return known

    def _bind(
        self, known: KnownArrays, operands: Operands, scalars: Scalars
    ) -> tuple[Any, BoundCall]:
        placement, out, weights = known.placement, operands[OUT], self.setup.weights
        if out is None:
            out = self.setup.with_result(operands, self.layouts[OUT])[OUT]
            buffers = list(placement.buffers)
            buffers[OUT] = buffer_of(out)
            return out, self.bind(Placement(buffers, *placement[1:]), scalars, operands)
        memory = buffer_of(operands[OPERANDS.index(weights)]) if weights else None
        forms = getattr(memory, "forms", None)
        call = self.bind(placement, scalars, operands)
        known.bound = scalars, call, memory, forms
        return out, call


class InPlace(Binder):
    """Multiplies NumPy arrays on a device that shares the host's memory. B may be prepared."""

    @property
    def fits(self) -> bool:
        largest = max([high - low for low, high in filter(None, self.extents)])
        return largest <= self.setup.session.device.limits.allocation_bytes

    @property
    def operand_bytes(self) -> int:
        return sum(high - low for low, high in filter(None, self.extents))

    def run(self, operands: Operands, scalars: Scalars) -> Any:
        _, b, out, _ = operands = self.setup.with_result(operands, self.layouts[OUT])
        try:
            call = self.bind(self.place(operands), scalars, operands)
            await_success(call(b.events if self.setup.weights else None))
        except BaseException:
            with suppress(cl.Error):  # The caller may free the arrays, so no kernel may go on.
                self.setup.work_queue.handle.finish()
            raise
        return out
