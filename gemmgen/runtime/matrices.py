"""Operands as stacks of matrices, so that one region indexes them all."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pyopencl.array import Array

from gemmgen.problem.strides import Strided
from gemmgen.runtime.operands import Operands, device_layout, device_view
from gemmgen.runtime.prepared import buffer_of
from gemmgen.transfer.panels import Region, Sizes

_M, _N, _K = -3, -2, -1
_OWN_AXES = {"a": (_M, _K), "b": (_K, _N), "out": (_M, _N), "bias": (_N,)}


@dataclass(frozen=True)
class Matrices:
    operands: Operands

    @classmethod
    def of(cls, operands: Operands, result: Any) -> "Matrices":
        """`result` stands in where there is no `out`."""
        a, b, out, bias = operands
        out = result if out is None else out
        if isinstance(out, np.ndarray):
            out = np.asarray(out)  # np.matrix cannot be indexed or flattened as we need.
        if b.ndim == 1:
            b, out = _with_axis(b, -1), _with_axis(out, -1)
        if a.ndim == 1:
            a, out = _with_axis(a, -2), _with_axis(out, -2)
        return cls(Operands(a, b, out, bias))

    @property
    def sizes(self) -> Sizes:
        return (*self.operands.out.shape, self.operands.a.shape[-1])

    def axes(self, name: str) -> tuple[int, ...]:
        """The axes of `sizes` along which an operand has values of its own."""
        x = getattr(self.operands, name)
        triples = zip(self._positions(name), x.shape, x.strides, strict=True)
        return tuple(
            axis % len(self.sizes)
            for axis, size, stride in triples
            if axis >= _M or name == "out" or (size > 1 and stride)
        )

    def index(self, name: str, region: Region) -> Region:
        """Where `region`, which is over `sizes`, lies in an operand."""
        x = getattr(self.operands, name)
        pairs = zip(self._positions(name), x.shape, strict=True)
        return tuple(slice(0, 1) if size == 1 else region[axis] for axis, size in pairs)

    def parts(self, region: Region) -> Operands:
        pairs = zip(Operands._fields, self.operands, strict=True)
        return Operands(
            *(None if x is None else part_of(x, self.index(name, region)) for name, x in pairs)
        )

    def without_overlap(self) -> "Matrices":
        """With a copy of each host input that shares memory with a host result."""
        a, b, out, bias = self.operands
        a, b, bias = (
            x.copy("K") if isinstance(x, np.ndarray) and np.may_share_memory(x, out) else x
            for x in (a, b, bias)
        )
        return Matrices(Operands(a, b, out, bias))

    def _positions(self, name: str) -> tuple[int, ...]:
        own = _OWN_AXES[name]
        batch_axes = getattr(self.operands, name).ndim - len(own)
        return (*range(_M - batch_axes, _M), *own)


def part_of(x: Any, index: Region) -> Any:
    shape = tuple(each.stop - each.start for each in index)
    if shape == x.shape:
        return x  # So prepared weights stay prepared.
    if not isinstance(x, Array):
        return x[index]
    offset = sum(each.start * stride for each, stride in zip(index, x.strides, strict=True))
    layout = device_layout(x)
    return _like(x, Strided(layout.element, shape, layout.strides), offset)


def _with_axis(x: Any, position: int) -> Any:
    if isinstance(x, Array):
        return _like(x, device_layout(x).with_axis(position), 0)
    return np.expand_dims(x, position)


def _like(x: Array, layout: Strided, offset: int) -> Array:
    return device_view(x.queue or x.context, layout, buffer_of(x), x.offset + offset, x.events)
