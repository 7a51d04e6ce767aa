"""Products whose operands the device can use where they lie."""

import ctypes
import threading
import weakref
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from gemmgen.errors import Cause, ShapeError
from gemmgen.recent import Recent
from gemmgen.runtime.driver_errors import translated
from gemmgen.runtime.geometry import Strided, make_job
from gemmgen.runtime.operands import Operands, device_layout, device_view, is_prepared, strided
from gemmgen.runtime.product import Bound, Overwritten, Product
from gemmgen.runtime.request import Request

_INPUTS = ("a", "b", "bias")
# Intel's runtime copies a read-only buffer.
_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR

_NO_CALL: tuple[Any, ...] = (None,) * 7

Offsets = tuple[int, int, int, int]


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
        self._last: list[cl.Event] = []
        self._again = _NO_CALL
        self._call: object = None
        self._spans = [x and _byte_span(x) for x in self._layouts]
        self._has_sub_buffers = request.session.device.limits.opencl > (1, 0)
        # Asking the driver where a buffer lies costs more than all the rest of a call.
        self._located: Recent[tuple[int, ...], tuple[Any, ...]] = Recent(64)

    def bind(self, operands: Operands, alpha: Any, beta: Any) -> Bound:
        offsets, overwritten = self._locate(*operands)
        return self._product.bind((*offsets, alpha, beta), overwritten)

    def repeat(self, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any) -> bool:
        """Do the last call again, if this is that call and there is nothing new to wait for."""
        with self._lock:
            alive, arrays, was_alpha, was_beta, a_events, b_events, again = self._again
            if not (
                alive
                and arrays[0]() is a
                and arrays[1]() is b
                and arrays[2]() is out
                and was_alpha == alpha
                and was_beta == beta
                and a.events == a_events
                and b.events == b_events
                and out.events == self._last
                and (arrays[3] is None if bias is None else _is_idle(bias, arrays[3]))
            ):
                return False
            try:
                event = again()
            except cl.Error as error:
                raise translated(error, Cause.LAUNCH) from None
            if event is None:
                return False
            out.events[0] = self._last[0] = event
            return True

    def knows(self, a: Any, b: Any, out: Any, bias: Any) -> tuple[Any, ...] | None:
        """What `_locate` found, if these very arrays have been here before."""
        known = self._located.get((id(a), id(b), id(out), id(bias)))
        # An id can be reused only once its array has gone, which empties this list.
        return known if known and known[2] else None

    def run(self, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any) -> Any:
        if self.repeat(a, b, out, alpha, beta, bias):
            return out
        known = self.knows(a, b, out, bias) or self._meet(a, b, out, bias)
        offsets, overwritten, alive = known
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
        forms = self._weights and (b if self._weights == "b" else a).forms
        with self._lock:
            awaited = a.events[:], b.events[:]
            wait_for = awaited[0] + awaited[1] + (bias.events if bias is not None else [])
            # Our own last launch is ahead of this one anyway: the queue or the session sees to it.
            if result.events != self._last:
                wait_for += result.events
            self._again = _NO_CALL
            event = self._product.run(
                buffers, (*offsets, alpha, beta), overwritten, wait_for, forms
            )
            # It waited for the others, and add_event would block once there are a dozen.
            result.events[:] = self._last = [event]
            call = id(known), alpha, beta
            # Only a call that has come twice running is worth the trouble.
            if call == self._call and out is not None and (again := self._product.repeater()):
                arrays = [None if x is None else weakref.ref(x) for x in (a, b, out, bias)]
                self._again = alive, arrays, alpha, beta, *awaited, again
            self._call = call
        return result

    def _meet(self, *arrays: Any) -> tuple[Any, ...]:
        alive: list[object] = []
        alive += [weakref.ref(x, lambda _: alive.clear()) for x in arrays if x is not None]
        return self._located.put(tuple(map(id, arrays)), (*self._locate(*arrays), alive))

    def _locate(self, *arrays: Any) -> tuple[Offsets, Overwritten]:
        """Each operand's offset, and the inputs that the result would overwrite."""
        a, b, out, bias = (self._place(*entry) for entry in zip(arrays, self._spans, strict=True))
        overwritten = tuple(
            name
            for name, (_, root, low, high) in zip(_INPUTS, (a, b, bias), strict=True)
            if root == out[1] and low < out[3] and out[2] < high
        )
        return (a[0], b[0], out[0], bias[0]), overwritten

    def _place(self, array: Any, span: Any) -> tuple[int, object, int, int]:
        """The offset in elements; then the allocation, and the bytes of it that are spanned."""
        if array is None or not array.size:
            return 0, None, 0, 0
        data, start = array.base_data, array.offset
        offset, stray = divmod(start, array.dtype.itemsize)
        if stray or start + span[0] < 0 or start + span[1] > data.size:
            raise ShapeError("a device array is misaligned or reaches outside its buffer")
        if isinstance(data, cl.SVMPointer):
            root, start = 0, start + data.svm_ptr
        elif self._has_sub_buffers and (parent := data.associated_memobject):
            root, start = parent.int_ptr, start + data.offset
        else:
            root = data.int_ptr
        return offset, root, start + span[0], start + span[1]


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
        return all(x and x.span * x.element.size <= most for x in layouts)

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
            self._product.run((*buffers, None), scalars, overwritten, [], forms).wait()
        except cl.Error as error:
            raise translated(error, Cause.LAUNCH) from None
        except BaseException:
            self._queue.finish()  # The device must not outlast the arrays.
            raise
        return out


def _is_idle(array: Any, expected: Any) -> bool:
    return expected is not None and expected() is array and not array.events


def _overwritten(out: Any, *inputs: Any) -> Overwritten:
    pairs = zip(_INPUTS, inputs, strict=True)
    return tuple(
        name for name, x in pairs if isinstance(x, np.ndarray) and np.may_share_memory(x, out)
    )


def _byte_span(layout: Strided) -> tuple[int, int]:
    low, high = layout.reach
    return low * layout.element.size, (high + 1) * layout.element.size
