"""The functions that users call to multiply."""

import os
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike, DTypeLike
from pyopencl.array import Array

from gemmgen.codegen.profile import Profile
from gemmgen.device.discovery import record_of
from gemmgen.device.selection import DeviceSpec
from gemmgen.driver.errors import failing_as
from gemmgen.driver.session import on_eviction
from gemmgen.errors import Cause, OptionError
from gemmgen.problem.formats import FLOAT32, FLOATS, stored_element
from gemmgen.problem.shapes import PRECISIONS, require_choice
from gemmgen.problem.strides import Strided
from gemmgen.recent import Recent
from gemmgen.runtime.dask_arrays import is_dask, multiply_lazily
from gemmgen.runtime.operands import Operands, as_operand, signature
from gemmgen.runtime.plan import Plan
from gemmgen.runtime.prepared import Prepared, WeightsBuffer, buffer_of
from gemmgen.runtime.request import Options, place
from gemmgen.store.files import PathSpec
from gemmgen.transfer.channel import Load

_PLANS_KEPT = 1024
_TYPICAL_ROWS = 512

_plans: Recent[object, Plan] = Recent(_PLANS_KEPT)
forget_plans = _plans.clear
on_eviction.append(forget_plans)


def matmul(
    a: ArrayLike | Array,
    b: ArrayLike | Array,
    out: Any = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    bias: ArrayLike | Array | None = None,
    activation: str | None = None,
    dtype: DTypeLike | None = None,
    precision: str = "full",
    device: DeviceSpec | Sequence[DeviceSpec] = None,
    db: PathSpec = None,
    family: str | None = None,
    profile: Profile | str | None = None,
    memory_limit: int | None = None,
) -> Any:
    """`activation(alpha * (a @ b) + beta * out + bias)`, by numpy.matmul's rules.

    The result lives where `out` does, else where `a` does. docs/python.md has every keyword.
    """
    if type(device) is list:
        device = tuple(device)
    options = activation, dtype, precision, device, db, family, profile, memory_limit
    try:
        known = _plans.get(_key(a, b, out, bias, options))
    except (AttributeError, TypeError):  # Not arrays yet, or an option that Plan will refuse.
        known = None
    if known is None:
        if is_dask(a) or is_dask(b):
            return multiply_lazily(
                matmul, Operands(a, b, out, bias), alpha, beta, _options(options)
            )
        a, b, out, bias = operands = Operands.checked(a, b, out, bias)
        try:
            key = _key(*operands, options)
            known = _plans.get(key)
        except TypeError as error:
            raise OptionError(f"an option has the wrong type: {error}") from None
        known = known or _plans.put(key, Plan(operands, alpha, beta, _options(options)))
    scalar = known.scalar
    return known.run(a, b, out, scalar("alpha", alpha), scalar("beta", beta), bias)


def plan(
    a: ArrayLike | Array,
    b: ArrayLike | Array,
    out: Any = None,
    *,
    alpha: complex = 1,
    beta: complex = 0,
    bias: ArrayLike | Array | None = None,
    activation: str | None = None,
    dtype: DTypeLike | None = None,
    precision: str = "full",
    device: DeviceSpec | Sequence[DeviceSpec] = None,
    db: PathSpec = None,
    family: str | None = None,
    profile: Profile | str | None = None,
    memory_limit: int | None = None,
) -> Plan:
    """Look up, build and check what `matmul` would run, without multiplying."""
    operands = Operands.checked(a, b, out, bias)
    options = activation, dtype, precision, device, db, family, profile, memory_limit
    made = Plan(operands, alpha, beta, _options(options))
    made.bias = operands.bias
    return made


def queue(device: DeviceSpec = None) -> cl.CommandQueue:
    """gemmgen's own queue for a device."""
    session, named = place(device, FLOAT32, [])
    return named or session.queue


def to_device(array: ArrayLike | Array, device: DeviceSpec = None) -> Array:
    """A copy of `array` on `queue(device)`. C and F order are kept."""
    return _uploaded(array, device, prepared=False)


def prepare(
    weights: ArrayLike | Array,
    device: DeviceSpec = None,
    *,
    precision: str = "full",
    db: PathSpec = None,
) -> Prepared:
    """A constant operand: uploaded now, and packed or split once for each kernel that asks.

    The form that `x @ weights` needs at `precision` is made now.
    """
    if device is None and isinstance(weights, Array):
        device = weights.queue
    prepared = cast(Prepared, _uploaded(weights, device, prepared=True))
    prepared.original = prepared.size > 0
    require_choice("precision", precision, PRECISIONS)
    has_forms = record_of(cast(Any, prepared.queue).device).limits.nvidia_sm >= 80
    if has_forms and prepared.ndim == 2 and stored_element(prepared.dtype) in FLOATS:
        rows = to_device(np.zeros((_TYPICAL_ROWS, len(prepared)), prepared.dtype), prepared.queue)
        matmul(rows, prepared, precision=precision, db=db)
    return prepared


def _uploaded(array: Any, device: DeviceSpec, prepared: bool) -> Array:
    source = as_operand("array", array)
    host = _fetched(source) if isinstance(source, Array) else source
    element = stored_element(host.dtype)
    session, named = place(device, element if element in FLOATS else FLOAT32, [])
    order: Any = "F" if host.flags.f_contiguous and not host.flags.c_contiguous else "C"
    with failing_as(Cause.MEMORY), session.host_queue.staging() as staging:
        data = WeightsBuffer(session.context, host.nbytes) if prepared and host.size else None
        kind = Prepared if prepared else Array
        copy = kind(named or session.queue, host.shape, element.dtype, order, data=data)
        stored = np.atleast_1d(host.T if order == "F" else host)
        staging.up.upload(Load(stored, buffer_of(copy), Strided.contiguous(element, stored.shape)))
    return copy


def _fetched(array: Any) -> Any:
    """Any view, where pyopencl's own `get` takes only contiguous ones."""
    if not array.size:
        return np.empty(array.shape, array.dtype)
    memory = np.empty(buffer_of(array).size, np.uint8)
    _, own = place(None, FLOAT32, [array])
    assert own
    cl.enqueue_copy(own, memory, buffer_of(array), wait_for=array.events)
    return np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)


def _options(values: tuple[Any, ...]) -> Options:
    options = Options(*values)
    several = isinstance(options.device, list)
    return options._replace(device=tuple(cast(Any, options.device))) if several else options


def _key(a: Any, b: Any, out: Any, bias: Any, options: tuple[Any, ...]) -> object:
    environment = os.environ.get("GEMMGEN_DEVICE"), os.environ.get("GEMMGEN_DB")
    return signature(a), signature(b), signature(out), signature(bias), options, environment
