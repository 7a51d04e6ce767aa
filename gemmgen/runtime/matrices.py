"""Operands as stacks of matrices, so that one region of the product indexes them all."""

from typing import Any

import numpy as np
from pyopencl.array import Array

from gemmgen.driver.pyopencl_internals import unchecked_array
from gemmgen.problem.strides import Ints, Strided
from gemmgen.runtime.operands import OUT, Operands, shape_of, strided
from gemmgen.runtime.prepared import buffer_of
from gemmgen.transfer.panels import Region

_M, _N, _K = -3, -2, -1
_MATRIX_AXES = (_M, _K), (_K, _N), (_M, _N)  # Of A, B and the result. A vector lies along n.


def as_matrices(operands: Operands) -> Operands:
    """Views in which A, B and the result, which must be given, have at least two axes."""
    a, b, out, *vectors = operands
    if isinstance(out, np.ndarray):
        out = np.asarray(out)  # np.matrix cannot be indexed or flattened as we need.
    if b.ndim == 1:
        b, out = _with_axis(b, -1), _with_axis(out, -1)
    if a.ndim == 1:
        a, out = _with_axis(a, -2), _with_axis(out, -2)
    return a, b, out, *vectors


def sizes_of(matrices: Operands) -> Ints:
    """The batch's axes, then m, n and k."""
    return *shape_of(matrices[OUT]), shape_of(matrices[0])[-1]


def own_axes(matrices: Operands, position: int) -> Ints:
    """The axes of `sizes_of` along which an operand is not broadcast."""
    x, count = matrices[position], matrices[OUT].ndim + 1
    return tuple(
        axis % count
        for axis, size, stride in zip(_axes(position, x), x.shape, x.strides, strict=True)
        if axis >= _M or position == OUT or (size > 1 and stride)
    )


def parts_of(matrices: Operands, region: Region) -> Operands:
    """The part of each operand that `region`, which has the axes of `sizes_of`, needs."""
    return tuple(None if x is None else _part(i, x, region) for i, x in enumerate(matrices))


def without_overlap(operands: Operands) -> Operands:
    """With a copy of each host input that shares memory with a host result."""
    return tuple(
        x.copy("K")
        if i != OUT and isinstance(x, np.ndarray) and np.may_share_memory(x, operands[OUT])
        else x
        for i, x in enumerate(operands)
    )


def _axes(position: int, x: Any) -> Ints:
    last = _MATRIX_AXES[position] if position <= OUT else (_N,)
    return *range(_M - x.ndim + len(last), _M), *last


def _part(position: int, x: Any, region: Region) -> Any:
    pairs = zip(_axes(position, x), x.shape, strict=True)
    index = tuple(slice(0, 1) if size == 1 else region[axis] for axis, size in pairs)
    shape = tuple(each.stop - each.start for each in index)
    if shape == x.shape:
        return x  # A view of prepared weights would not be prepared.
    if not isinstance(x, Array):
        return x[index]
    offset = sum(each.start * int(stride) for each, stride in zip(index, x.strides, strict=True))
    return _view(x, strided(x)._replace(shape=shape), offset)


def _with_axis(x: Any, position: int) -> Any:
    if isinstance(x, Array):
        return _view(x, strided(x).with_axis(position), 0)
    return np.expand_dims(x, position)


def _view(x: Any, layout: Strided, offset: int) -> Array:
    start = int(x.offset) + offset
    return unchecked_array(x.context, x.queue, layout, None, buffer_of(x), start, x.events)
