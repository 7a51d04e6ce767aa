"""Checking alpha and beta."""

import numbers
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from gemmgen.errors import OptionError
from gemmgen.problem.formats import Element

Scalars = tuple[Any, ...]  # In the order of SCALARS.


def scalar_checker(element: Element) -> Callable[[str, Any], Any]:
    """Makes a function that checks a named scalar and returns it as a Python number.

    NumPy calls `np.float16(0)` and `1e-8` equal, so only Python's numbers can tell whether a
    call's scalars are those of the call before.
    """
    most = float(np.finfo(element.accumulator.dtype).max)
    kind, wanted = (numbers.Complex, "") if element.is_complex else (numbers.Real, "real ")

    def checked(name: str, value: Any) -> Any:
        if (type(value) is int or type(value) is float) and -most <= value <= most:
            return value
        if not isinstance(value, kind | ml_dtypes.bfloat16):
            raise OptionError(f"{name} must be a {wanted}number, not {value!r}")
        if any(most < abs(_exact(part)) < float("inf") for part in (value.real, value.imag)):
            raise OptionError(f"{name} is too large for {element.accumulator}")
        return complex(value) if element.is_complex else float(value.real)

    return checked


def _exact(part: Any) -> Any:
    """NumPy would compare a narrow scalar in its own type, in which the limit overflows."""
    return part.astype(np.longdouble) if isinstance(part, np.generic) else part
