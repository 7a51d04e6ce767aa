"""Where a call's device arrays lie, remembered for as long as they live."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pyopencl as cl

from gemmgen.driver.built_schedule import Repeater
from gemmgen.errors import ShapeError
from gemmgen.recent import Recent
from gemmgen.runtime.prepared import buffer_of
from gemmgen.runtime.product import INPUTS, Overwritten

Span = tuple[int, int] | None  # The bytes that an operand reaches, counted from its offset.
_NO_CALL = None, None, None
_KEPT = 256
# Unique among living objects, like id(), which is ten times slower once there is an audit hook.
_id = object.__hash__


class Placement:
    """Asking the driver where a buffer lies costs more than all the rest of a call."""

    __slots__ = ("arrays", "events", "last_call", "offsets", "overwritten", "successor")

    def __init__(self, arrays: tuple[Any, ...], spans: list[Span], has_sub_buffers: bool) -> None:
        """`arrays` and `spans` are in the order of `Operands`."""
        self.offsets = tuple(map(_offset, arrays, spans))
        self.overwritten = () if arrays[2] is None else _overwritten(arrays, spans, has_sub_buffers)
        # How to make the last call again, if that is known, and its alpha and beta.
        self.last_call: tuple[Repeater | None, Any, Any] = _NO_CALL
        self.events: list[cl.Event] = []  # What that call left in out.events.
        # Emptied when an array goes, which is before another can take its id.
        self.arrays: Sequence[Callable[[], Any]] = [
            type(None) if x is None else weakref.ref(x, self._expire) for x in arrays
        ]
        self.successor = self  # The placement of the call that followed, last time.

    def _expire(self, _: object) -> None:
        self.arrays, self.last_call = (), _NO_CALL


class Placements:
    """Those of one product."""

    def __init__(self, spans: list[Span], has_sub_buffers: bool) -> None:
        self.locate = partial(Placement, spans=spans, has_sub_buffers=has_sub_buffers)
        self._known: Recent[tuple[int, ...], Placement] = Recent(_KEPT)
        self._latest = self.locate((None,) * len(spans))

    def find(self, a: Any, b: Any, out: Any, bias: Any) -> Placement | None:
        """None unless these very arrays have been added. Calls tend to recur in one order."""
        guess = self._latest.successor
        # A reference to an array that is just going also gives None.
        if out is not None and (refs := guess.arrays):
            was_a, was_b, was_out, was_bias = refs
            if was_a() is a and was_b() is b and was_out() is out and was_bias() is bias:
                self._latest = guess
                return guess
        place = self._known.get((_id(a), _id(b), _id(out), _id(bias)))
        if not place or not place.arrays:
            return None
        self._latest.successor = self._latest = place
        return place

    def add(self, *arrays: Any) -> Placement:
        return self._known.put(tuple(map(_id, arrays)), self.locate(arrays))


def _offset(array: Any, span: Any) -> int:
    if array is None or not array.size:
        return 0
    start = array.offset
    offset, stray = divmod(start, array.dtype.itemsize)
    if stray or start + span[0] < 0 or start + span[1] > buffer_of(array).size:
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
    data, start = buffer_of(array), array.offset
    if hasattr(data, "svm_ptr"):
        root, start = 0, start + data.svm_ptr
    elif has_sub_buffers and (parent := data.associated_memobject):
        root, start = parent.int_ptr, start + data.offset
    else:
        root = data.int_ptr
    return root, start + span[0], start + span[1]
