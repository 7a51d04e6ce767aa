"""Products of Dask arrays, whose blocks the workers multiply."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gemmgen.errors import OptionError
from gemmgen.runtime.geometry import result_shape
from gemmgen.runtime.operands import Operands
from gemmgen.runtime.request import Options, check_types
from gemmgen.runtime.scalars import scalar_checker

Multiply = Callable[..., Any]


def is_dask(x: object) -> bool:
    return hasattr(x, "__dask_graph__") and hasattr(x, "chunks")


def multiply_lazily(
    matmul: Multiply, operands: Operands, alpha: Any, beta: Any, options: Options
) -> Any:
    import dask.array

    da: Any = dask.array
    if operands.out is not None or beta:
        raise OptionError("a product of Dask arrays is lazy, so it takes neither out nor beta")
    if not isinstance(options.device, str | int | tuple | None):
        raise OptionError("each Dask worker finds its own device; give its name or index")
    a, b, _, bias = (None if x is None else da.asarray(x) for x in operands)
    assert a is not None and b is not None
    shape = result_shape(a.shape, b.shape)
    element, result = check_types(Operands(a, b, None, bias), options)
    scalar_checker(element)("alpha", alpha)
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
    return sums.astype(result.dtype).reshape(shape)


def _block_product(matmul: Multiply, a: Any, b: Any, **keywords: Any) -> Any:
    return matmul(a, b, **keywords)[..., None, :, :]


def _block_epilogue(matmul: Multiply, sums: Any, bias: Any, **keywords: Any) -> Any:
    rows, columns = sums.shape[-2:]
    nothing = np.empty((rows, 0), sums.dtype), np.empty((0, columns), sums.dtype)
    return matmul(*nothing, np.array(sums), beta=1, bias=bias, **keywords)
