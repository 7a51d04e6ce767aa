"""Operands as stacks of matrices, so that one region indexes them all."""

from typing import Any, NamedTuple

import numpy as np
from pyopencl.array import Array

from gemmgen.driver.pyopencl_internals import unchecked_array
from gemmgen.problem.strides import Ints, Strided
from gemmgen.runtime.operands import Operands, device_layout
from gemmgen.runtime.prepared import buffer_of
from gemmgen.transfer.panels import Region

_M, _N, _K = -3, -2, -1
_OUT = 2
_OWN_AXES = {0: (_M, _K), 1: (_K, _N), _OUT: (_M, _N)}  # A vector runs along n.


class Matrices(NamedTuple):
    operands: Operands

    @classmethod
    def of(cls, operands: Operands, result: Any) -> "Matrices":
        """`result` stands in where there is no `out`."""
        a, b, out, *vectors = operands
        out = result if out is None else out
        if isinstance(out, np.ndarray):
            out = np.asarray(out)  # np.matrix cannot be indexed or flattened as we need.
        if b.ndim == 1:
            b, out = _with_axis(b, -1), _with_axis(out, -1)
        if a.ndim == 1:
            a, out = _with_axis(a, -2), _with_axis(out, -2)
        return cls((a, b, out, *vectors))

    @property
    def sizes(self) -> Ints:
        """The batch's axes, then m, n and k."""
        return (*self.operands[_OUT].shape, self.operands[0].shape[-1])

    def axes(self, position: int) -> Ints:
        """The axes of `sizes` along which an operand has values of its own."""
        x = self.operands[position]
        return tuple(
            axis % len(self.sizes)
            for axis, size, stride in zip(self._all_axes(position), x.shape, x.strides, strict=True)
            if axis >= _M or position == _OUT or (size > 1 and stride)
        )

    def parts(self, region: Region) -> Operands:
        """Where `region`, which is over `sizes`, lies in each operand."""

        def part(position: int, x: Any) -> Any:
            pairs = zip(self._all_axes(position), x.shape, strict=True)
            return _part_of(x, tuple(slice(0, 1) if size == 1 else region[i] for i, size in pairs))

        return tuple(None if x is None else part(i, x) for i, x in enumerate(self.operands))

    def without_overlap(self) -> "Matrices":
        """With a copy of each host input that shares memory with a host result."""
        out = self.operands[_OUT]
        return Matrices(
            tuple(
                x.copy("K")
                if i != _OUT and isinstance(x, np.ndarray) and np.may_share_memory(x, out)
                else x
                for i, x in enumerate(self.operands)
            )
        )

    def _all_axes(self, position: int) -> Ints:
        own = _OWN_AXES.get(position, (_N,))
        return (*range(_M - self.operands[position].ndim + len(own), _M), *own)


def _part_of(x: Any, index: Region) -> Any:
    shape = tuple(each.stop - each.start for each in index)
    if shape == x.shape:
        return x  # So prepared weights stay prepared.
    if not isinstance(x, Array):
        return x[index]
    offset = sum(each.start * stride for each, stride in zip(index, x.strides, strict=True))
    return _view(x, device_layout(x)._replace(shape=shape), offset)


def _with_axis(x: Any, position: int) -> Any:
    if isinstance(x, Array):
        return _view(x, device_layout(x).with_axis(position), 0)
    return np.expand_dims(x, position)


def _view(x: Any, layout: Strided, offset: int) -> Array:
    return unchecked_array(
        x.context, x.queue, layout, None, buffer_of(x), x.offset + offset, x.events
    )
