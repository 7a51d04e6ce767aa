"""Where a call's device arrays lie, remembered for as long as they live."""

import weakref
from typing import Any

import pyopencl as cl

from gemmgen.errors import ShapeError
from gemmgen.runtime.executable import Repeater
from gemmgen.runtime.product import INPUTS, Overwritten

Span = tuple[int, int] | None  # The bytes that an operand reaches, counted from its offset.
_NO_CALL = None, None, None


class Placement:
    """Asking the driver where a buffer lies costs more than all the rest of a call."""

    __slots__ = ("last_call", "offsets", "overwritten", "watchers")

    def __init__(self, arrays: tuple[Any, ...], spans: list[Span], has_sub_buffers: bool) -> None:
        """`arrays` and `spans` are in the order of `Operands`."""
        self.offsets = tuple(map(_offset, arrays, spans))
        self.overwritten = () if arrays[2] is None else _overwritten(arrays, spans, has_sub_buffers)
        # How to make the last call again, if that is known, and its alpha and beta.
        self.last_call: tuple[Repeater | None, Any, Any] = _NO_CALL
        # Emptied when an array goes, which is before another can take its id.
        self.watchers = [weakref.ref(x, self._expire) for x in arrays if x is not None]

    def _expire(self, _: object) -> None:
        self.watchers, self.last_call = [], _NO_CALL


def _offset(array: Any, span: Any) -> int:
    if array is None or not array.size:
        return 0
    start = array.offset
    offset, stray = divmod(start, array.dtype.itemsize)
    if stray or start + span[0] < 0 or start + span[1] > array.base_data.size:
        raise ShapeError("a device array is misaligned or reaches outside its buffer")
    return int(offset)


def _overwritten(arrays: tuple[Any, ...], spans: list[Span], has_sub_buffers: bool) -> Overwritten:
    a, b, out, bias = (_extent(*x, has_sub_buffers) for x in zip(arrays, spans, strict=True))
    return tuple(
        name
        for name, (root, low, high) in zip(INPUTS, (a, b, bias), strict=True)
        if root == out[0] and low < out[2] and out[1] < high
    )


def _extent(array: Any, span: Any, has_sub_buffers: bool) -> tuple[object, int, int]:
    """The allocation, and the bytes of it that are spanned."""
    if array is None or not array.size:
        return None, 0, 0
    data, start = array.base_data, array.offset
    if isinstance(data, cl.SVMPointer):
        root, start = 0, start + data.svm_ptr
    elif has_sub_buffers and (parent := data.associated_memobject):
        root, start = parent.int_ptr, start + data.offset
    else:
        root = data.int_ptr
    return root, start + span[0], start + span[1]
