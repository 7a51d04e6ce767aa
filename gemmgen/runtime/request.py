"""What a caller asks for, checked: the result's shape and type, and where the work is done."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.typing import DTypeLike, NDArray
from pyopencl.array import Array

from gemmgen.device.selection import DeviceSpec, select, supports
from gemmgen.elements import FLOAT64, FLOATS, Element, float_element, promote, stored_element
from gemmgen.errors import DeviceError, DtypeError, OptionError, ShapeError
from gemmgen.families.profile import Profile
from gemmgen.problem import ACTIVATIONS, PRECISIONS, require_choice
from gemmgen.runtime.geometry import Sizes, result_shape
from gemmgen.runtime.ladder import Ladder
from gemmgen.runtime.session import Session, own_session, session_in
from gemmgen.store.files import PathSpec
from gemmgen.store.lookup import Catalogue

Operand = NDArray[Any] | Array


class Options(NamedTuple):
    activation: str | None
    dtype: DTypeLike | None
    precision: str
    device: DeviceSpec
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
    queue: cl.CommandQueue
    ladder: Ladder

    @property
    def memory(self) -> int:
        """The bytes that the call may take on the device."""
        total = self.session.device.limits.global_bytes
        return min(total, int(self.options.memory_limit or total))


def as_operand(name: str, value: Any) -> Operand:
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise DtypeError(f"{name} is a masked array; fill it first, with {name}.filled(0)")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ShapeError(f"{name} is not a rectangular array: {error}") from None
    except TypeError as error:
        raise DtypeError(f"{name} must be a NumPy or pyopencl array: {error}") from None


def check(
    a: Operand, b: Operand, out: Operand | None, bias: Operand | None, options: Options
) -> Request:
    _check_options(options)
    element, result = _elements(a, b, out, options.dtype)
    shape = result_shape(a.shape, b.shape, None if out is None else out.shape)
    if bias is not None:
        _check_bias(bias, b.shape[-1] if b.ndim > 1 else 1)
    on_device = [x for x in (out, a, b, bias) if isinstance(x, Array)]
    session, queue = place(options.device, element, on_device)
    for needed in (element, result, *(stored_element(x.dtype) for x in on_device)):
        if needed in FLOATS and not supports(session.device, needed):
            raise DeviceError(
                f"{session.device} cannot compute in {needed}; choose another device, "
                "or cast the operands with .astype(numpy.float32)"
            )
    profile = options.profile
    forced = profile if profile is None or isinstance(profile, Profile) else Profile.parse(profile)
    ladder = Ladder(Catalogue(session.device, options.db), options.family, forced)
    return Request(shape, element, result, options, session, queue, ladder)


def place(
    spec: DeviceSpec, element: Element, arrays: list[Array]
) -> tuple[Session, cl.CommandQueue]:
    """Arrays that are on a device decide; `spec` may only agree, or name a queue for them."""
    contexts = {array.context for array in arrays}
    if isinstance(spec, cl.CommandQueue):
        contexts.add(spec.context)
    if len(contexts) > 1:
        raise DeviceError("the operands and the queue must share one OpenCL context")
    if not contexts:
        session = own_session(spec if isinstance(spec, cl.Device) else select(spec, element))
        return session, session.queue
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
    if result != element and result.size <= element.size:
        raise DtypeError(
            f"a {element} product does not fit in {result}, and nothing is downcast; "
            f"cast the operands to {result} first"
        )
    return FLOAT64 if result == FLOAT64 else element, result


def _check_bias(bias: Operand, n: int) -> None:
    stored_element(bias.dtype)
    if bias.shape != (n,):
        raise ShapeError(f"bias must have the shape ({n},), one value a column, not {bias.shape}")
