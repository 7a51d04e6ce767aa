"""Products whose operands the device can use where they lie."""

import weakref
from contextlib import suppress
from functools import partial
from typing import Any

import pyopencl as cl

from gemmgen.choice.selector import Selection
from gemmgen.driver.bound_call import BoundCall
from gemmgen.driver.errors import await_success, translated
from gemmgen.errors import Cause
from gemmgen.problem.strides import Strided
from gemmgen.runtime.binder import Binder, Placement, Scalars
from gemmgen.runtime.operands import Operands
from gemmgen.runtime.placement import place
from gemmgen.runtime.prepared import buffer_of
from gemmgen.runtime.setup import Setup

# Unique among living objects, like id(), which is ten times slower once there is an audit hook.
identity = object.__hash__
_MOST_KNOWN = 1024


class Resident:
    """`layouts` has one for the result, also where the caller gives no `out`."""

    retries_launches = False  # A failed launch may have written part of the result.

    def __init__(self, setup: Setup, layouts: list[Strided | None], room: int) -> None:
        self._setup, self._result = setup, layouts[2]
        self._extents = [x and x.extent for x in layouts]
        self._binder = Binder(setup, layouts, setup.options.activation, setup.weights, room)

    @property
    def workspace_bytes(self) -> int:
        return self._binder.workspace_bytes

    def select(self, operands: Operands, scalars: Scalars) -> Selection:
        extents = [
            None if x is None else each for x, each in zip(operands, self._extents, strict=True)
        ]
        return self._binder.select(self._place(operands, extents), scalars)

    def _place(self, operands: Operands, extents: Any) -> Placement:
        try:
            return place(operands, extents, self._setup.session)
        except cl.Error as error:
            raise translated(error, Cause.LAUNCH) from None

    def _with_result(self, operands: Operands) -> Operands:
        assert self._result
        return (*operands[:2], self._setup.new_result(self._result, operands[0]), *operands[3:])


class KnownArrays:
    """What is kept of a call for as long as all its arrays live."""

    __slots__ = ("bound", "events", "placement", "references")

    def __init__(self, placement: Placement, references: list[Any]) -> None:
        self.placement, self.references = placement, references
        # The last call's scalars, its bound call, and the prepared forms that were valid then.
        self.bound: tuple[Scalars | None, Any, Any] = None, None, None
        self.events: list[cl.Event] = []  # What the last call left in out.events.


class OnDevice(Resident):
    """Device arrays in and out, without waiting."""

    operand_bytes = 0  # Nothing would be gained by cutting the product into panels.

    def __init__(self, setup: Setup, layouts: list[Strided | None], room: int) -> None:
        super().__init__(setup, layouts, room)
        # Asking the driver where a buffer lies costs more than all the rest of a call.
        self.known: dict[tuple[int, ...], KnownArrays] = {}

    def run(self, operands: Operands, scalars: Scalars, known: KnownArrays | None = None) -> Any:
        a, b, out, bias = operands
        if known is None:
            key = identity(a), identity(b), identity(out), identity(bias)
            known = self.known.get(key) or self._remember(key, operands)
        were, call, forms = known.bound
        if were != scalars or (forms is not None and forms is not self._forms(operands)):
            out, call = self._bind(known, operands, scalars)
        wait_for = None
        # This call's last launch is ahead of the next anyway: the work queue sees to it.
        if a.events or b.events or bias is not None or out.events != known.events:
            wait_for = [event for x in (a, b, out, bias) if x is not None for event in x.events]
        # The new event follows all the others, and add_event would block once there are a dozen.
        out.events[:] = known.events = [call(wait_for)]
        return out

    def _remember(self, key: tuple[int, ...], operands: Operands) -> KnownArrays:
        if len(self.known) >= _MOST_KNOWN:
            self.known.clear()
        # An entry goes with the first of its arrays, which is before another can take its identity.
        forget = partial(self.known.pop, key)
        references = [weakref.ref(x, forget) for x in operands if x is not None]
        extents = self._extents
        if operands[2] is None:
            extents = [*extents[:2], None, *extents[3:]]
        known = self.known[key] = KnownArrays(self._place(operands, extents), references)
        return known

    def _bind(
        self, known: KnownArrays, operands: Operands, scalars: Scalars
    ) -> tuple[Any, BoundCall]:
        placement, out = known.placement, operands[2]
        if out is None:
            out, buffers = self._with_result(operands)[2], list(placement.buffers)
            buffers[2] = buffer_of(out)
            return out, self._binder.bind(Placement(buffers, *placement[1:]), scalars, operands)
        forms = self._forms(operands) if self._setup.weights else None
        call = self._binder.bind(placement, scalars, operands)
        known.bound = scalars, call, forms
        return out, call

    def _forms(self, operands: Operands) -> Any:
        memory = buffer_of(operands[self._setup.weights == "b"])
        return {} if memory.exposed else memory.forms


class InPlace(Resident):
    """NumPy arrays in and out, on a device that shares the host's memory. B may be prepared."""

    @classmethod
    def if_it_fits(
        cls, setup: Setup, operands: Operands, layouts: list[Strided | None], room: int
    ) -> "InPlace | None":
        for array, layout in zip(operands, layouts, strict=True):
            if layout is None and array is not None:
                return None
        runner = cls(setup, layouts, room)
        for low, high in filter(None, runner._extents):
            if high - low > setup.session.device.limits.allocation_bytes:
                return None
        return runner

    @property
    def operand_bytes(self) -> int:
        return sum(high - low for low, high in filter(None, self._extents))

    def run(self, operands: Operands, scalars: Scalars) -> Any:
        if operands[2] is None:
            operands = self._with_result(operands)
        try:
            call = self._binder.bind(self._place(operands, self._extents), scalars, operands)
            await_success(call(operands[1].events if self._setup.weights else None))
        except BaseException:
            with suppress(cl.Error):
                self._setup.work_queue.handle.finish()  # The device must not outlast the arrays.
            raise
        return operands[2]
