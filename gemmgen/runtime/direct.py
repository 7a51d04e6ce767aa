"""Products whose operands the device can use where they lie."""

import threading
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from gemmgen.driver.errors import await_success, failing_as, translated
from gemmgen.errors import Cause, KernelError
from gemmgen.problem.strides import make_job
from gemmgen.runtime.host_memory import HostMemory
from gemmgen.runtime.operands import Operands, device_layout, device_view, strided
from gemmgen.runtime.placement import Placement, Placements
from gemmgen.runtime.prepared import buffer_of, is_prepared
from gemmgen.runtime.product import INPUTS, Bound, Overwritten, Product
from gemmgen.runtime.request import Request


class _Direct:
    def __init__(self, request: Request, operands: Operands) -> None:
        self._request = request
        self._layouts = [None if x is None else device_layout(x) for x in operands]
        a, b, out, bias = self._layouts
        assert a and b
        self._layouts[2] = out = out or request.dense_result
        job = make_job(
            a,
            b,
            out,
            request.element,
            request.options.precision,
            bias,
            request.options.activation,
            vectors_need_alignment=request.session.device.limits.kind != "cpu",
        )
        self._weights = next((name for name in "ba" if is_prepared(getattr(operands, name))), None)
        self._product = Product(request, job, self._weights)


class OnDevice(_Direct):
    """Device arrays in and out, without waiting."""

    def __init__(self, request: Request, operands: Operands) -> None:
        super().__init__(request, operands)
        self._dense = request.dense_result
        self._lock = threading.RLock()
        self._launching = request.work_queue.launching
        self._last: list[cl.Event] = []
        spans = [x.byte_reach if x else None for x in self._layouts]
        self.placements = Placements(spans, request.session.device.limits.opencl > (1, 0))

    def bind(self, operands: Operands, alpha: Any, beta: Any) -> Bound:
        place = self.placements.locate(operands)
        scalars: Any = (*place.offsets, alpha, beta)
        return self._product.bind(scalars, place.overwritten)

    def repeat(
        self, place: Placement, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any
    ) -> bool:
        """Make the call by its short cut, if it has been made often enough to have one."""
        again, was_alpha, was_beta = place.last_call
        if again is None or was_alpha != alpha or was_beta != beta:
            return False
        with self._launching:
            try:
                waits = a.events or b.events or bias is not None or out.events != place.events
                event = again(self._awaited(a, b, out, bias) or None if waits else None)
            except cl.Error as error:
                raise translated(error, Cause.LAUNCH) from None
            if event is None:
                return False
            out.events[:] = place.events = self._last = [event]
            return True

    def run(self, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any) -> Any:
        place = self.placements.find(a, b, out, bias) or self.placements.add(a, b, out, bias)
        if self.repeat(place, a, b, out, alpha, beta, bias):
            return out
        result = out
        if out is None:
            allocator = a.allocator or self._request.session.result_pool()
            result = device_view(self._request.queue, self._dense, allocator=allocator)
        buffers = [x if x is None else buffer_of(x) for x in (a, b, result, bias, None)]
        scalars: Any = (*place.offsets, alpha, beta)
        weights = self._weights and (b if self._weights == "b" else a)
        with self._lock:
            wait_for = self._awaited(a, b, result, bias)
            event = self._product.run(buffers, scalars, place.overwritten, wait_for, weights)
            # It waited for the others, and add_event would block once there are a dozen.
            result.events[:] = self._last = [event]
            # Only a call that has come twice is worth a short cut.
            recurs = out is not None and place.last_call[1:] == (alpha, beta)
            again = self._product.repeater(buffers, scalars, weights) if recurs else None
            place.last_call = again, alpha, beta
        return result

    def _awaited(self, a: Any, b: Any, out: Any, bias: Any) -> list[cl.Event]:
        events: list[cl.Event] = a.events + b.events
        if bias is not None:
            events += bias.events
        # Our own last launch is ahead of this one anyway: the queue or the session sees to it.
        if out.events != self._last:
            events += out.events
        return events


class InPlace(_Direct):
    """NumPy arrays in and out, on a device that shares the host's memory. B may be prepared."""

    def __init__(self, request: Request, operands: Operands) -> None:
        super().__init__(request, operands)
        self._shape, self._dtype = request.shape, request.result.dtype
        on_host = [x if x and x.span else None for x in self._layouts]
        if self._weights:
            on_host[1] = None
        self._memory = HostMemory(request.session, on_host)

    @staticmethod
    def suits(request: Request, operands: Operands) -> bool:
        given = [x for x in operands if x is not None]
        others = operands._replace(b=None) if is_prepared(operands.b) else operands
        if any(isinstance(x, Array) for x in others) or not request.session.shares_host_memory:
            return False
        layouts = [*map(strided, given), request.dense_result]
        most = request.session.device.limits.allocation_bytes
        return all(x and x.bytes <= most for x in layouts)

    def bind(self, operands: Operands, alpha: Any, beta: Any) -> Bound:
        a, b, out, bias = operands
        scalars: Any = (0, 0, 0, 0, alpha, beta)
        return self._product.bind(scalars, _overwritten(out, a, b, bias))

    def run(self, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any) -> Any:
        overwritten = () if out is None else _overwritten(out, a, b, bias)
        if out is None:
            out = np.empty(self._shape, self._dtype)
        request = self._request
        try:
            with failing_as(Cause.LAUNCH):
                buffers, offsets = self._memory.buffers((a, b, out, bias))
                weights, wait_for = None, []
                if self._weights:
                    weights, buffers[1], wait_for = b, buffer_of(b), b.events
                scalars: Any = (*offsets, alpha, beta)
                run = self._product.run((*buffers, None), scalars, overwritten, wait_for, weights)
                await_success(run)
        except BaseException as error:
            with suppress(cl.Error):
                request.queue.finish()  # The device must not outlast the arrays.
            if isinstance(error, KernelError):
                request.session.host_queue.renew()
            raise
        return out


def _overwritten(out: Any, *inputs: Any) -> Overwritten:
    pairs = zip(INPUTS, inputs, strict=True)
    return tuple(
        name for name, x in pairs if isinstance(x, np.ndarray) and np.may_share_memory(x, out)
    )
