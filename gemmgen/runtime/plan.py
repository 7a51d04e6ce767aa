"""A product that is looked up, built and checked once, then called cheaply."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from gemmgen.device.discovery import require_unforked
from gemmgen.elements import Element
from gemmgen.errors import Cause, DeviceError, DtypeError, OptionError, ShapeError
from gemmgen.families.profile import Profile
from gemmgen.recent import Recent
from gemmgen.runtime.device_arrays import DeviceOperand, DeviceResult
from gemmgen.runtime.driver_errors import translated
from gemmgen.runtime.geometry import Strided, make_job
from gemmgen.runtime.host_arrays import HostOperand, distinct_elements, download
from gemmgen.runtime.product import Product, require_real
from gemmgen.runtime.request import Operand, Options, as_operand, check
from gemmgen.runtime.session import Session

_NAMES = ("a", "b", "out", "bias")
_READ_IN_PLACE = cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
_WRITE_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
_UPLOAD = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR


def signature(x: Any) -> tuple[Any, ...] | None:
    """All that a plan assumes of an operand."""
    if x is None:
        return None
    if isinstance(x, Array):
        return x.shape, x.strides, x.dtype, x.context, x.queue
    return x.shape, x.strides, x.dtype, None, x.flags.aligned


class Plan:
    """`plan(a, b, out)` multiplies operands that are laid out like those it was made for."""

    def __init__(
        self,
        operands: tuple[Operand, Operand, Operand | None, Operand | None],
        alpha: Any,
        beta: Any,
        options: Options,
    ) -> None:
        a, b, out, bias = operands
        require_real(alpha=alpha, beta=beta)
        self._request = request = check(a, b, out, bias, options)
        self._session, self._queue = request.session, request.queue
        self._context = request.session.context
        out_of_order = cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self._in_order = not self._queue.properties & out_of_order
        self._signature = tuple(map(signature, operands))
        self._alpha, self._beta = alpha, beta
        self.bias: Operand | None = None
        self._siblings: Recent[object, Plan] = Recent(16)

        self._result_on_host = not isinstance(a if out is None else out, Array)
        # A call that does not wait must not leave the device reading the caller's memory.
        self._in_place = self._result_on_host and self._session.shares_host_memory
        self._dense = Strided.contiguous(request.result, request.shape)
        self._results = DeviceResult(self._queue, self._dense, getattr(a, "allocator", None))
        self._a = self._input("a", a, request.element)
        self._b = self._input("b", b, request.element)
        self._bias = (
            None if bias is None else self._input("bias", bias, request.element.accumulator)
        )
        self._out = self._output(out)
        self._empty = not math.prod(request.shape)
        self._choice = self._source = None
        if not self._empty:
            self._product = self._make_product()
            offsets, overwritten = self._locate(a, b, out, bias)
            self._choice, executable = self._product.bind((*offsets, alpha, beta), overwritten)
            self._source = executable.schedule.source

    @property
    def profile(self) -> Profile | None:
        """None if the result is empty, so that no kernel runs."""
        return self._choice.profile if self._choice else None

    @property
    def origin(self) -> str:
        """What chose the profile: see docs/database.md."""
        return self._choice.origin if self._choice else "empty"

    @property
    def database(self) -> Path | None:
        return self._choice.database if self._choice else None

    @property
    def source(self) -> str:
        return self._source or ""

    def __call__(
        self,
        a: Any,
        b: Any,
        out: Any = None,
        *,
        alpha: Any = None,
        beta: Any = None,
        bias: Any = None,
    ) -> Any:
        if bias is None:
            bias = self.bias
        alpha = self._alpha if alpha is None else alpha
        beta = self._beta if beta is None else beta
        try:
            same = (signature(a), signature(b), signature(out), signature(bias)) == self._signature
        except AttributeError:
            same = False
        if same:
            return self.run(a, b, out, alpha, beta, bias)
        operands = checked_operands(a, b, out, bias)
        return self._sibling(operands).run(*operands[:3], alpha, beta, operands[3])

    def run(self, a: Any, b: Any, out: Any, alpha: Any, beta: Any, bias: Any) -> Any:
        """The call itself, for operands whose signatures are known to match."""
        if Session.forked:
            require_unforked()
        if out is None:
            if beta:
                raise OptionError("beta multiplies out, so a non-zero beta needs out=")
            result = self._new_result()
        else:
            result = out
            if self._result_on_host and not out.flags.writeable:
                raise OptionError("out is read-only")
        if not self._empty:
            offsets, overwritten = self._locate(a, b, out, bias)
            try:
                self._multiply(a, b, result, bias, (*offsets, alpha, beta), overwritten)
            except cl.Error as error:
                raise translated(error, Cause.LAUNCH) from None
        return result[()] if out is None and self._result_on_host and not result.ndim else result

    def _multiply(
        self, a: Any, b: Any, out: Any, bias: Any, scalars: Any, overwritten: tuple[str, ...]
    ) -> None:
        wait_for: list[cl.Event] = []
        buffers = (
            self._buffer(self._a, a, wait_for),
            self._buffer(self._b, b, wait_for),
            self._result_buffer(out, scalars[-1], wait_for),
            self._bias and self._buffer(self._bias, bias, wait_for),
        )
        event = self._product.run(
            self._queue, self._in_order, buffers, scalars, overwritten, wait_for
        )
        if not self._result_on_host:
            # It waited for the others, and add_event would block once there are a dozen.
            out.events[:] = (event,)
            return
        event.wait()
        if self._out is None:
            download(self._queue, buffers[2], out, self._dense)

    def _buffer(self, port: DeviceOperand | HostOperand, x: Any, wait_for: list[cl.Event]) -> Any:
        if isinstance(port, DeviceOperand):
            wait_for += x.events
            return x.base_data
        if not port.bytes:
            return None
        flags = _READ_IN_PLACE if self._in_place else _UPLOAD
        return cl.Buffer(self._context, flags, hostbuf=port.memory(x))

    def _result_buffer(self, out: Any, beta: Any, wait_for: list[cl.Event]) -> Any:
        if not self._result_on_host:
            wait_for += out.events
            return out.base_data
        if isinstance(self._out, HostOperand):
            return cl.Buffer(self._context, _WRITE_IN_PLACE, hostbuf=self._out.memory(out))
        if beta:
            old = np.ascontiguousarray(out, self._dense.element.dtype)
            return cl.Buffer(self._context, _UPLOAD, hostbuf=old.reshape(-1).view(np.uint8))
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, out.nbytes)

    def _locate(
        self, a: Any, b: Any, out: Any, bias: Any
    ) -> tuple[tuple[int, int, int, int], tuple[str, ...]]:
        """Each operand's offset, and the inputs that the result would overwrite."""
        offset, root, low, high = 0, None, 0, 0
        if isinstance(self._out, DeviceOperand):
            offset, root, low, high = self._out.locate(out)
        elif self._out:
            offset = self._out.offset
        offsets, overwritten = [], []
        for name, port, x in (("a", self._a, a), ("b", self._b, b), ("bias", self._bias, bias)):
            if isinstance(port, DeviceOperand):
                own_offset, own_root, own_low, own_high = port.locate(x)
                shared = own_root == root and own_low < high and low < own_high
            else:
                own_offset = port.offset if port else 0
                shared = self._in_place and np.may_share_memory(x, out)
            offsets.append(own_offset)
            if shared:
                overwritten.append(name)
        return (offsets[0], offsets[1], offset, offsets[2]), tuple(overwritten)

    def _new_result(self) -> Any:
        if self._result_on_host:
            return np.empty(self._dense.shape, self._dense.element.dtype)
        return self._results.new()

    def _input(self, name: str, x: Operand, element: Element) -> DeviceOperand | HostOperand:
        limits = self._session.device.limits
        if isinstance(x, Array):
            return DeviceOperand(name, x, limits.opencl > (1, 0))
        most = limits.allocation_bytes // element.size
        if not self._in_place:
            most = min(most, 2 * distinct_elements(x))
        return HostOperand(x, element, most_span=most)

    def _output(self, out: Operand | None) -> DeviceOperand | HostOperand | None:
        """None where the kernel writes to a new dense buffer."""
        if out is None:
            if not self._in_place:
                return None
            self._require_room(self._dense.span * self._dense.element.size)
            out = self._new_result()
        own = Strided(self._dense.element, out.shape, out.strides)
        if own.overlaps_itself:
            raise ShapeError("out has elements that share memory; pass an ordinary array")
        port = self._input("out", out, self._dense.element)
        usable = isinstance(port, DeviceOperand) or (self._in_place and port.as_it_lies)
        return port if usable else None

    def _make_product(self) -> Product:
        request, limits = self._request, self._session.device.limits
        ports = (self._a, self._b, self._out, self._bias)
        taken = [port.bytes for port in ports if isinstance(port, HostOperand)]
        if self._out is None:
            taken.append(self._dense.span * request.result.size)
        self._require_room(*taken)
        job = make_job(
            self._a.strided,
            self._b.strided,
            self._out.strided if self._out else self._dense,
            request.element,
            request.options.precision,
            self._bias.strided if self._bias else None,
            request.options.activation,
            vectors_need_alignment=limits.kind != "cpu",
        )
        room = min(limits.allocation_bytes, request.memory - sum(taken))
        return Product(self._session, job, request.ladder, room)

    def _require_room(self, *sizes: int) -> None:
        device, memory = self._session.device, self._request.memory
        if max(sizes, default=0) > device.limits.allocation_bytes or sum(sizes) > memory:
            raise DeviceError(
                f"the product needs buffers of {', '.join(map(str, sizes))} bytes, but {device} "
                f"allows {device.limits.allocation_bytes} in one and {memory} in all"
            )

    def _sibling(self, operands: tuple[Operand, Operand, Operand | None, Operand | None]) -> "Plan":
        """The plan for operands that differ only in their queue, or in whether `out` is given."""
        signatures = tuple(map(signature, operands))
        for name, given, planned in zip(_NAMES, signatures, self._signature, strict=True):
            if name == "out" and (given is None or planned is None):
                continue
            _require_same(name, given, planned)
        return self._siblings.get(signatures) or self._siblings.put(
            signatures, Plan(operands, self._alpha, 0, self._sibling_options(operands))
        )

    def _sibling_options(self, operands: tuple[Operand | None, ...]) -> Options:
        options = self._request.options._replace(dtype=self._dense.element.dtype)
        if any(isinstance(x, Array) for x in operands):
            return options
        return options._replace(device=self._queue)


def checked_operands(
    a: Any, b: Any, out: Any, bias: Any
) -> tuple[Operand, Operand, Operand | None, Operand | None]:
    if out is not None and not isinstance(out, np.ndarray | Array):
        raise DtypeError(f"out must be a NumPy or pyopencl array, not {type(out).__name__}")
    return (
        as_operand("a", a),
        as_operand("b", b),
        out,
        None if bias is None else as_operand("bias", bias),
    )


def _require_same(
    name: str, given: tuple[Any, ...] | None, planned: tuple[Any, ...] | None
) -> None:
    advice = "; make a new plan, or call gemmgen.matmul"
    if given is None or planned is None:
        if given != planned:
            raise OptionError(f"the plan was made without {name}{advice}")
        return
    for what, found, wanted, error in zip(
        ("shape", "strides", "dtype", "context"),
        given,
        planned,
        (ShapeError, ShapeError, DtypeError, DeviceError),
        strict=False,
    ):
        if (found is None) != (wanted is None) or found != wanted:
            raise error(f"{name} has the {what} {found}, but the plan is for {wanted}{advice}")
