"""pyopencl arrays as operands."""

import math
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from gemmgen.elements import stored_element
from gemmgen.errors import Cause, ShapeError
from gemmgen.runtime.driver_errors import translated
from gemmgen.runtime.geometry import Strided


class DeviceOperand:
    """How to find the data of arrays that share one shape, strides and dtype."""

    def __init__(self, name: str, array: Array, has_sub_buffers: bool) -> None:
        self._name = name
        self._has_sub_buffers = has_sub_buffers
        self._size = size = array.dtype.itemsize
        if any(stride % size for stride in array.strides):
            raise ShapeError(f"the strides of {name} are not whole elements; copy it first")
        strides = tuple(int(stride) // size for stride in array.strides)
        self.strided = Strided(stored_element(array.dtype), tuple(map(int, array.shape)), strides)
        low, high = self.strided.reach
        self._low, self._high = low * size, (high + 1) * size

    def locate(self, array: Array) -> tuple[int, object, int, int]:
        """The offset in elements; then the allocation, and the bytes of it that are spanned."""
        data: Any = array.base_data
        if data is None or not array.size:
            return 0, None, 0, 0
        start = array.offset
        offset, stray = divmod(start, self._size)
        if stray or start + self._low < 0 or start + self._high > data.size:
            raise ShapeError(f"{self._name} is misaligned or reaches outside its buffer")
        if isinstance(data, cl.SVMPointer):
            root, start = 0, start + data.svm_ptr
        elif self._has_sub_buffers and (parent := data.associated_memobject):
            root, start = parent.int_ptr, start + data.offset
        else:
            root = data.int_ptr
        return offset, root, start + self._low, start + self._high


class DeviceResult:
    """Makes new dense arrays, skipping the constructor's 10 µs of checks."""

    def __init__(self, queue: cl.CommandQueue, strided: Strided, allocator: Any) -> None:
        self._queue = queue
        self._context = queue.context
        self._allocator = allocator
        self._shape = strided.shape
        self._dtype = strided.element.dtype
        self._strides = tuple(stride * strided.element.size for stride in strided.strides)
        self._size = math.prod(strided.shape)

    def new(self) -> Array:
        try:
            return Array(
                None,
                self._shape,
                self._dtype,
                allocator=self._allocator,
                strides=self._strides,
                _fast=True,
                _size=self._size,
                _context=self._context,
                _queue=self._queue,
            )
        except cl.Error as error:
            raise translated(error, Cause.MEMORY) from None
