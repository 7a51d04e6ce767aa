"""Products of Dask arrays, whose blocks the workers multiply."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from pyopencl.array import Array

from gemmgen.errors import DtypeError, OptionError, ShapeError
from gemmgen.problem.geometry import result_shape
from gemmgen.runtime.operands import Operands, as_operand, require_bias_shape
from gemmgen.runtime.prepared import Prepared
from gemmgen.runtime.scalars import scalar_checker
from gemmgen.runtime.setup import Options, check_types

Multiply = Callable[..., Any]

_ADVICE = "call compute_chunk_sizes() on the Dask arrays whose shape has a nan"


def is_dask(x: object) -> bool:
    return hasattr(x, "__dask_graph__") and hasattr(x, "chunks")


def multiply_lazily(
    matmul: Multiply, operands: Operands, alpha: Any, beta: Any, options: Options
) -> Any:
    import dask.array

    da: Any = dask.array
    a, b, out, bias = operands
    if out is not None or beta:
        raise OptionError("a product of Dask arrays is lazy, so it takes neither out nor beta")
    if not isinstance(options.device, str | int | tuple | None):
        raise OptionError("each Dask worker finds its own device; give its name or index")
    a, b = _as_dask("a", a), _as_dask("b", b)
    bias = None if bias is None else _as_dask("bias", bias)
    _check_shapes(a, b, bias)
    if bias is not None:
        require_bias_shape(bias, b)
    element, result = check_types((a, b, None, bias), options)
    scalar_checker(element)("alpha", alpha)
    without_new_axes = (..., *(0 if x.ndim == 1 else slice(None) for x in (a, b)))
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b

    # Sums over the blocks of k stay in the accumulator's type; the epilogue follows them once.
    sums_dtype = element.accumulator.dtype
    keywords = options._replace(activation=None, dtype=sums_dtype)._asdict()
    batch = tuple(range(3, max(a.ndim, b.ndim) + 1))
    m, n, k = 0, 1, 2
    sums = da.blockwise(
        partial(_block_product, matmul, alpha=alpha, **keywords),
        (*batch, k, m, n),
        a,
        (*batch[len(batch) + 2 - a.ndim :], m, k),
        b,
        (*batch[len(batch) + 2 - b.ndim :], k, n),
        adjust_chunks={k: 1},
        meta=np.empty((0,) * (len(batch) + 3), sums_dtype),
    ).sum(axis=-3, dtype=sums_dtype)
    if bias is not None or options.activation:
        finish = partial(_block_epilogue, matmul, **keywords | {"activation": options.activation})
        bias_index = None if bias is None else (n,)
        index = (*batch, m, n)
        sums = da.blockwise(finish, index, sums, index, bias, bias_index, meta=sums._meta)
    return sums.astype(result.dtype)[without_new_axes]


def _as_dask(name: str, x: Any) -> Any:
    import dask.array

    if isinstance(x, Array):
        kind, remedy = (
            ("prepared weights", "the NumPy array that they were prepared from")
            if isinstance(x, Prepared)
            else ("a pyopencl array", f"{name}.get()")
        )
        raise DtypeError(
            f"{name} is {kind} on this process's device, which Dask's workers cannot reach; "
            f"with a Dask array, pass {remedy}"
        )
    da: Any = dask.array
    # Whatever has a shape may be on disk, and Dask reads it a block at a time.
    return da.asarray(x if hasattr(x, "shape") else as_operand(name, x))


def _check_shapes(a: Any, b: Any, bias: Any) -> None:
    """Dask gives a size that it does not know as nan. Each block's product checks those."""
    shapes = [[1 if math.isnan(size) else size for size in x.shape] for x in (a, b)]
    k_axis = max(b.ndim - 2, 0)
    if a.ndim and b.ndim and math.isnan(a.shape[-1] + b.shape[k_axis]):
        both_unknown = math.isnan(a.shape[-1]) and math.isnan(b.shape[k_axis])
        blocks = a.numblocks[-1], b.numblocks[k_axis]
        if blocks[0] != blocks[1] or not (both_unknown or blocks[0] == 1):
            raise ShapeError(f"cannot match the chunks of {a.shape} and {b.shape}; {_ADVICE}")
        shapes[0][-1] = shapes[1][k_axis] = 1
    if bias is not None and math.isnan(bias.size + (b.shape[-1] if b.ndim > 1 else 1)):
        raise ShapeError(f"cannot match a bias of {bias.shape} to {b.shape}; {_ADVICE}")
    result_shape(tuple(shapes[0]), tuple(shapes[1]))


def _block_product(matmul: Multiply, a: Any, b: Any, **keywords: Any) -> Any:
    return matmul(a, b, **keywords)[..., None, :, :]


def _block_epilogue(matmul: Multiply, sums: Any, bias: Any, **keywords: Any) -> Any:
    rows, columns = sums.shape[-2:]
    nothing = np.empty((rows, 0), sums.dtype), np.empty((0, columns), sums.dtype)
    return matmul(*nothing, np.array(sums), beta=1, bias=bias, **keywords)
