"""The functions that users call to multiply."""

import os
from typing import Any, cast

import numpy as np
import pyopencl as cl
from numpy.typing import ArrayLike, DTypeLike
from pyopencl.array import Array

from gemmgen.device.selection import DeviceSpec
from gemmgen.elements import FLOAT32, FLOAT64, stored_element
from gemmgen.errors import Cause, OptionError
from gemmgen.families.profile import Profile
from gemmgen.recent import Recent
from gemmgen.runtime.driver_errors import failing_as
from gemmgen.runtime.plan import Plan, checked_operands, signature
from gemmgen.runtime.request import Options, as_operand, place
from gemmgen.runtime.session import on_eviction
from gemmgen.store.files import PathSpec

_PLANS_KEPT = 1024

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
    device: DeviceSpec = None,
    db: PathSpec = None,
    family: str | None = None,
    profile: Profile | str | None = None,
    memory_limit: int | None = None,
) -> Any:
    """`activation(alpha * (a @ b) + beta * out + bias)`, by numpy.matmul's rules.

    The result lives where `out` does, else where `a` does. docs/python.md has every keyword.
    """
    options = activation, dtype, precision, device, db, family, profile, memory_limit
    try:
        known = _plans.get(_key(a, b, out, bias, options))
    except (AttributeError, TypeError):  # Not arrays yet, or an option that Plan will refuse.
        known = None
    if known is None or type(a) is np.ma.MaskedArray or type(b) is np.ma.MaskedArray:
        a, b, out, bias = operands = checked_operands(a, b, out, bias)
        try:
            key = _key(*operands, options)
            known = _plans.get(key)
        except TypeError as error:
            raise OptionError(f"an option has the wrong type: {error}") from None
        known = known or _plans.put(key, Plan(operands, alpha, beta, Options(*options)))
    return known.run(a, b, out, alpha, beta, bias)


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
    device: DeviceSpec = None,
    db: PathSpec = None,
    family: str | None = None,
    profile: Profile | str | None = None,
    memory_limit: int | None = None,
) -> Plan:
    """Look up, build and check what `matmul` would run, without multiplying."""
    operands = checked_operands(a, b, out, bias)
    options = Options(activation, dtype, precision, device, db, family, profile, memory_limit)
    made = Plan(operands, alpha, beta, options)
    made.bias = operands[3]
    return made


def queue(device: DeviceSpec = None) -> cl.CommandQueue:
    """gemmgen's own queue for a device."""
    return place(device, FLOAT32, [])[1]


def to_device(array: ArrayLike, device: DeviceSpec = None) -> Array:
    """A copy of `array` on `queue(device)`. C and F order are kept."""
    host = as_operand("array", array)
    host = host.get() if isinstance(host, Array) else host
    element = stored_element(host.dtype)
    order = "F" if host.flags.f_contiguous and not host.flags.c_contiguous else "C"
    host = np.asarray(host, element.dtype, order="F" if order == "F" else "C")
    _, own = place(device, FLOAT64 if element == FLOAT64 else FLOAT32, [])
    with failing_as(Cause.MEMORY):
        copy: Any = Array(own, host.shape, host.dtype, order)
        if host.size:
            cl.enqueue_copy(own, copy.base_data, host.view(f"u{element.size}"))
    return cast(Array, copy)


def _key(a: Any, b: Any, out: Any, bias: Any, options: tuple[Any, ...]) -> object:
    environment = os.environ.get("GEMMGEN_DEVICE"), os.environ.get("GEMMGEN_DB")
    return signature(a), signature(b), signature(out), signature(bias), options, environment
