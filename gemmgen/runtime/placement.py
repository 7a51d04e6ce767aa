"""Where a call's arrays lie, as buffers and offsets, and which inputs the result lands on."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array

from gemmgen.driver.session import Session
from gemmgen.errors import ShapeError
from gemmgen.problem.epilogue import OPERANDS
from gemmgen.runtime.binder import Placement
from gemmgen.runtime.prepared import buffer_of

# For each operand, its bytes as Strided.extent gives them; None if it has no buffer to find.
Extents = Sequence[tuple[int, int] | None]
# An allocation, the first byte and the one after the last in it, and the operand's position.
_Span = tuple[int, int, int, int]

_OUT = OPERANDS.index("c")
# Intel's runtime copies a read-only buffer.
_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
# One type serves every size: ctypes keeps each array type that it has made.
_ALL_MEMORY = ctypes.c_char * (2 ** (8 * ctypes.sizeof(ctypes.c_void_p) - 1) - 1)


def place(arrays: Sequence[Any], extents: Extents, session: Session) -> Placement:
    """A NumPy array with an extent gets a buffer over its own memory."""
    buffers: list[Any] = [None] * len(arrays)
    offsets = [0] * len(arrays)
    spans: list[_Span] = []
    for position, extent in enumerate(extents):
        if not extent or not extent[1]:
            continue
        array, (low, high) = arrays[position], extent
        if isinstance(array, Array):
            buffers[position] = buffer = buffer_of(array)
            first = array.offset
            offsets[position], stray = divmod(int(first), array.dtype.itemsize)
            if stray or first + low < 0 or first + high > buffer.size:
                raise ShapeError("a device array is misaligned or reaches outside its buffer")
            allocation, origin = _allocation_of(buffer, session)
            spans.append((allocation, origin + first + low, origin + first + high, position))
        else:
            first = array.ctypes.data
            spans.append((_HOST, first + low, first + high, position))
    spans.sort()
    overwritten: tuple[str, ...] = ()
    for group in _overlapping(spans):
        if len(group) > 1:
            overwritten += _under_the_result(group)
        if group[0][0] == _HOST:
            _wrap(group, arrays, extents, session, buffers, offsets)
    return Placement(buffers, tuple(offsets), overwritten)


_HOST, _SHARED_VIRTUAL_MEMORY = -1, 0


def _allocation_of(buffer: Any, session: Session) -> tuple[int, int]:
    """The allocation that a buffer is part of, and where in that it starts."""
    if hasattr(buffer, "svm_ptr"):
        return _SHARED_VIRTUAL_MEMORY, buffer.svm_ptr
    if session.has_sub_buffers and (parent := buffer.associated_memobject):
        return parent.int_ptr, buffer.offset
    return buffer.int_ptr, 0


def _overlapping(spans: list[_Span]) -> list[list[_Span]]:
    groups: list[list[_Span]] = []
    allocation, end = None, 0
    for span in spans:
        if span[0] == allocation and span[1] < end:
            groups[-1].append(span)
            end = max(end, span[2])
        else:
            groups.append([span])
            allocation, end = span[0], span[2]
    return groups


def _under_the_result(group: list[_Span]) -> tuple[str, ...]:
    results = [span for span in group if span[3] == _OUT]
    met = (x[3] for out in results for x in group if x != out and x[1] < out[2] and out[1] < x[2])
    return tuple(OPERANDS[position] for position in sorted(met))


def _wrap(
    group: list[_Span],
    arrays: Any,
    extents: Any,
    session: Session,
    buffers: list[Any],
    offsets: list[int],
) -> None:
    """OpenCL leaves overlapping host buffers undefined, so a group shares one buffer.

    If its members are not whole elements apart, or too far apart, the inputs are copied.
    """
    start, end = group[0][1], max([span[2] for span in group])
    shared = end - start <= session.device.limits.allocation_bytes
    for _, low, _, position in group:
        offsets[position], stray = divmod(
            low - extents[position][0] - start, arrays[position].itemsize
        )
        shared = shared and not stray
    buffer = shared and cl.Buffer(session.context, _IN_PLACE, 0, _bytes_at(start, end))
    for _, low, high, position in group:
        if not shared:
            memory = _bytes_at(low, high) if position == _OUT else np.array(_bytes_at(low, high))
            buffer = cl.Buffer(session.context, _IN_PLACE, 0, memory)
            offsets[position] = -extents[position][0] // arrays[position].itemsize
        buffers[position] = buffer


def _bytes_at(start: int, end: int) -> memoryview:
    return memoryview(_ALL_MEMORY.from_address(start))[: end - start]
