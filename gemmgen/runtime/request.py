"""What a caller asks for, checked: the result's shape and type, and where the work is done."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike
from pyopencl.array import Array

from gemmgen.choice.catalogue import Catalogue
from gemmgen.codegen.profile import Profile
from gemmgen.device.selection import DeviceSpec, select, supports
from gemmgen.driver.queues import WorkQueue
from gemmgen.driver.session import Session, own_session, session_in
from gemmgen.errors import DeviceError, DtypeError, OptionError, ShapeError
from gemmgen.problem.formats import FLOAT32, FLOATS, Element, float_element, promote, stored_element
from gemmgen.problem.shapes import ACTIVATIONS, PRECISIONS, require_choice
from gemmgen.problem.strides import Sizes, Strided, result_shape
from gemmgen.runtime.ladder import Ladder
from gemmgen.runtime.operands import Operand, Operands, device_view
from gemmgen.store.files import PathSpec


class Options(NamedTuple):
    activation: str | None
    dtype: DTypeLike | None
    precision: str
    device: DeviceSpec | tuple[DeviceSpec, ...]
    db: PathSpec
    family: str | None
    profile: Profile | str | None
    memory_limit: int | None


@dataclass(frozen=True)
class Request:
    shape: Sizes
    element: Element  # What is multiplied.
    result: Element
    options: Options
    session: Session
    work_queue: WorkQueue
    ladder: Ladder

    @property
    def queue(self) -> cl.CommandQueue:
        return self.work_queue.queue

    @property
    def memory(self) -> int:
        """The bytes that the call may take on the device."""
        total = self.session.device.limits.global_bytes
        return min(total, int(self.options.memory_limit or total))

    @cached_property
    def dense_result(self) -> Strided:
        return Strided.contiguous(self.result, self.shape)

    def new_result(self, on_host: bool) -> Any:
        if on_host:
            return np.empty(self.shape, self.result.dtype)
        pool = self.session.result_pool()
        return device_view(self.queue, self.dense_result, allocator=pool)

    def for_part(self, out: Operand) -> "Request":
        """The same request for a part of the result."""
        return replace(self, shape=out.shape, result=float_element(out.dtype))

    def for_panel(self, out: Operand, last_of_k: bool, room: int) -> "Request":
        activation = self.options.activation if last_of_k else None
        options = self.options._replace(activation=activation, memory_limit=room)
        return replace(self.for_part(out), options=options)


def requests_for(operands: Operands, options: Options) -> list[Request]:
    """One request, or one for each device of a list."""
    element, result = check_types(operands, options)
    a, b, out, _ = operands
    shape = result_shape(a.shape, b.shape, None if out is None else out.shape)
    if out is not None and Strided(result, out.shape, out.strides).overlaps_itself:
        raise ShapeError("out has elements that share memory; pass an ordinary array")
    on_device = [x for x in (out, a, b, operands.bias) if isinstance(x, Array)]
    specs = options.device if isinstance(options.device, tuple) else (options.device,)
    if not specs or (len(specs) > 1 and on_device):
        raise DeviceError("a list of devices needs at least one device, and NumPy operands")
    profile = options.profile
    forced = profile if profile is None or isinstance(profile, Profile) else Profile.parse(profile)
    requests = []
    for session, queue in dict(place(spec, element, on_device) for spec in specs).items():
        for needed in (element, result, *(stored_element(x.dtype) for x in on_device)):
            if needed in FLOATS and not supports(session.device, needed):
                raise DeviceError(
                    f"{session.device} cannot compute in {needed}; choose another device, "
                    "or cast the operands with .astype(numpy.float32)"
                )
        ladder = Ladder(Catalogue(session.device, options.db), options.family, forced)
        work_queue = session.work_queue(queue)
        requests.append(Request(shape, element, result, options, session, work_queue, ladder))
    return requests


def check_types(operands: Operands, options: Options) -> tuple[Element, Element]:
    """The element that is multiplied, and the result's."""
    _check_options(options)
    a, b, out, bias = operands
    element, result = _elements(a, b, out, options.dtype)
    if element.is_complex and options.activation:
        raise OptionError(f"{options.activation} is not defined for complex numbers")
    if bias is not None:
        _check_bias(bias, b.shape[-1] if b.ndim > 1 else 1, element)
    return element, result


def place(
    spec: DeviceSpec, element: Element, arrays: list[Array]
) -> tuple[Session, cl.CommandQueue | None]:
    """Arrays that are on a device decide; `spec` may only agree, or name a queue for them.

    There is no queue if neither is there a device array nor does `spec` name one.
    """
    contexts = {array.context for array in arrays}
    if isinstance(spec, cl.CommandQueue):
        contexts.add(spec.context)
    if len(contexts) > 1:
        raise DeviceError("the operands and the queue must share one OpenCL context")
    if not contexts:
        session = own_session(spec if isinstance(spec, cl.Device) else select(spec, element))
        return session, None
    context = contexts.pop()
    assert context is not None
    queues = [spec, *(array.queue for array in arrays)]
    queue = next((queue for queue in queues if isinstance(queue, cl.CommandQueue)), None)
    session = session_in(context, queue.device if queue else context.devices[0])
    if spec is not None and select(spec, element).identity != session.device.identity:
        raise DeviceError(f"the operands are on {session.device}, but device={spec!r}")
    return session, queue or session.queue


def _check_options(options: Options) -> None:
    require_choice("precision", options.precision, PRECISIONS)
    if options.activation is not None:
        require_choice("activation", options.activation, ACTIVATIONS)
    limit = options.memory_limit
    if limit is not None and not (
        isinstance(limit, int | float | np.number) and 1 <= limit < 2**63
    ):
        raise OptionError(f"memory_limit must be a positive number of bytes, not {limit!r}")


def _elements(
    a: Operand, b: Operand, out: Operand | None, dtype: DTypeLike | None
) -> tuple[Element, Element]:
    element = promote(a.dtype, b.dtype)
    result = element if dtype is None else float_element(dtype)
    if out is not None:
        if dtype is not None and float_element(out.dtype) != result:
            raise DtypeError(f"out is {out.dtype}, but dtype={result}")
        result = float_element(out.dtype)
    narrower = result.real.size < element.real.size or element.is_complex > result.is_complex
    if narrower or (result != element and result.size == element.size == 2):
        raise DtypeError(
            f"a {element} product does not fit in {result}, and nothing is downcast; "
            f"cast the operands to {result} first"
        )
    # 16-bit operands are summed in float32 as they are; all others are widened first.
    return element if result == FLOAT32 else result, result


def _check_bias(bias: Operand, n: int, element: Element) -> None:
    if stored_element(bias.dtype).is_complex > element.is_complex:
        raise DtypeError("a complex bias needs a complex product; pass dtype=numpy.complex64")
    if bias.shape != (n,):
        raise ShapeError(f"bias must have the shape ({n},), one value a column, not {bias.shape}")
