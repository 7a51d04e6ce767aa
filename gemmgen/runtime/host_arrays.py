"""NumPy arrays as operands."""

import math
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gemmgen.elements import Element
from gemmgen.runtime.geometry import Strided

Host = NDArray[Any]


class HostOperand:
    """How to get the data of arrays that share one shape, strides and dtype to the device.

    An array goes as it lies if it spans at most `most_span` elements, else as a dense copy.
    """

    def __init__(self, array: Host, element: Element, *, most_span: int) -> None:
        self._dtype = element.dtype
        self._bits = np.dtype(f"u{element.size}")  # bfloat16 has no buffer format of its own.
        size = array.itemsize
        own = Strided(element, array.shape, tuple(stride // size for stride in array.strides))
        self.as_it_lies = (
            array.dtype == self._dtype
            and array.flags.aligned
            and not any(stride % size for stride in array.strides)
            and own.span <= most_span
        )
        self._distinct = tuple(slice(None) if stride else slice(1) for stride in array.strides)
        self._ascending = tuple(slice(None, None, -1 if s < 0 else 1) for s in array.strides)
        self._contiguous = array.flags.forc
        self.strided = own
        if not self.as_it_lies:
            dense = Strided.contiguous(element, array[self._distinct].shape).strides
            strides = tuple(d if s else 0 for d, s in zip(dense, array.strides, strict=True))
            self.strided = Strided(element, array.shape, strides)
        self.offset = -self.strided.reach[0]
        self._span = self.strided.span
        self.bytes = self._span * element.size

    def memory(self, array: Host) -> Host:
        """The contiguous memory that `strided` and `offset` describe."""
        if not self.as_it_lies:
            return np.array(array[self._distinct], self._dtype, order="C").view(self._bits)
        if self._contiguous:
            return array.view(self._bits)
        return as_strided(array[self._ascending].view(self._bits), (self._span,), (array.itemsize,))


def distinct_elements(array: Host) -> int:
    sizes = zip(array.shape, array.strides, strict=True)
    return math.prod(size for size, stride in sizes if stride)


def download(queue: cl.CommandQueue, buffer: cl.Buffer, out: Host, dense: Strided) -> None:
    dtype = dense.element.dtype
    direct = out.flags.c_contiguous and out.dtype == dtype
    landing = out if direct else np.empty(out.shape, dtype)
    cl.enqueue_copy(queue, landing.view(f"u{dtype.itemsize}"), buffer)
    if not direct:
        out[...] = landing
