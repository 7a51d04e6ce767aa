"""Products whose operands the device can use where they lie."""

import ctypes
import threading
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from gemmgen.errors import Cause
from gemmgen.runtime.driver_errors import await_success, translated
from gemmgen.runtime.geometry import Strided, make_job
from gemmgen.runtime.operands import Operands, device_layout, device_view, is_prepared, strided
from gemmgen.runtime.placement import Placement, Placements
from gemmgen.runtime.product import INPUTS, Bound, Overwritten, Product
from gemmgen.runtime.request import Request

# Intel's runtime copies a read-only buffer.
_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR


class _Direct:
    def __init__(self, request: Request, operands: Operands) -> None:
        self._request = request
        self._queue = request.queue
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
        self._lock = threading.Lock()
        self._launching = request.session.launching
        self._last: list[cl.Event] = []
        spans = [_byte_span(x) if x else None for x in self._layouts]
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
            allocator = a.allocator or self._request.session.result_pool(self._queue)
            result = device_view(self._queue, self._dense, allocator=allocator)
        buffers = (
            a.base_data,
            b.base_data,
            result.base_data,
            bias is not None and bias.base_data,
            None,
        )
        scalars: Any = (*place.offsets, alpha, beta)
        forms = self._weights and (b if self._weights == "b" else a).forms
        with self._lock:
            wait_for = self._awaited(a, b, result, bias)
            event = self._product.run(buffers, scalars, place.overwritten, wait_for, forms)
            # It waited for the others, and add_event would block once there are a dozen.
            result.events[:] = self._last = [event]
            # Only a call that has come twice is worth a short cut.
            recurs = out is not None and place.last_call[1:] == (alpha, beta)
            again = self._product.repeater(buffers, scalars, forms) if recurs else None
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
        self._context = request.session.context
        self._shape, self._dtype = request.shape, request.result.dtype
        self._offsets = tuple(-x.reach[0] if x else 0 for x in self._layouts)
        spans = (_byte_span(x) if x and x.span else None for x in self._layouts)
        self._windows = [span and (span[0], ctypes.c_char * (span[1] - span[0])) for span in spans]
        if self._weights:
            self._windows[1] = None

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
        scalars: Any = (*self._offsets, alpha, beta)
        return self._product.bind(scalars, _overwritten(out, a, b, bias))

    def run(self, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any) -> Any:
        overwritten = () if out is None else _overwritten(out, a, b, bias)
        if out is None:
            out = np.empty(self._shape, self._dtype)
        scalars: Any = (*self._offsets, alpha, beta)
        try:
            buffers = [
                window
                and cl.Buffer(
                    self._context, _IN_PLACE, 0, window[1].from_address(x.ctypes.data + window[0])
                )
                for x, window in zip((a, b, out, bias), self._windows, strict=True)
            ]
            forms = None
            if self._weights:
                buffers[1], forms = b.base_data, b.forms
            await_success(self._product.run((*buffers, None), scalars, overwritten, [], forms))
        except cl.Error as error:
            raise translated(error, Cause.LAUNCH) from None
        except BaseException:
            self._queue.finish()  # The device must not outlast the arrays.
            raise
        return out


def _overwritten(out: Any, *inputs: Any) -> Overwritten:
    pairs = zip(INPUTS, inputs, strict=True)
    return tuple(
        name for name, x in pairs if isinstance(x, np.ndarray) and np.may_share_memory(x, out)
    )


def _byte_span(layout: Strided) -> tuple[int, int]:
    low, high = layout.reach
    return low * layout.element.size, (high + 1) * layout.element.size
