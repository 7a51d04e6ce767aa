"""The right answer, and how far from it a kernel may land."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemmgen.codegen.schemes import FLOAT32_ON_MATRIX_UNITS
from gemmgen.problem.formats import FLOAT32, Element

Values = NDArray[Any]  # float64 or complex128


def widened(values: NDArray[Any]) -> Values:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def relative_error(element: Element, precision: str, k: int) -> float:
    """The error bound, relative to abs(A) @ abs(B). It allows for adders that truncate."""
    epsilon = float(np.finfo(element.accumulator.dtype).eps)
    scheme = FLOAT32_ON_MATRIX_UNITS.get(precision)
    products = scheme.product_error if scheme and element.real == FLOAT32 else 0
    return products + (16 + min(k, 16 * math.sqrt(k))) * epsilon


def mismatches(actual: NDArray[Any], expected: Values, slack: Values | None) -> NDArray[np.bool_]:
    """Where `actual` is wrong. Without `slack`, it must be `expected` correctly rounded."""
    with np.errstate(all="ignore"):
        rounded = widened(expected.astype(actual.dtype))
        found = widened(actual)
        right = (found == rounded) | (np.isnan(found) & np.isnan(expected))
        if actual.dtype.kind == "c":  # Which part is Inf and which NaN is not defined.
            right |= ~np.isfinite(found) & ~np.isfinite(expected)
        if slack is not None:
            info = ml_dtypes.finfo(actual.dtype)  # type: ignore[no-untyped-call]
            bound = slack + float(info.eps) * np.abs(expected) + float(info.smallest_subnormal)
            right |= np.isfinite(expected) & (np.abs(found - expected) <= bound)
    wrong: NDArray[np.bool_] = ~right
    return wrong
