"""Where a call's arrays lie, as buffers and offsets, and which inputs the result lands on."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gemmgen.driver.errors import translated
from gemmgen.driver.session import Session
from gemmgen.errors import Cause, ShapeError
from gemmgen.problem.epilogue import OPERANDS
from gemmgen.problem.strides import Ints
from gemmgen.runtime.operands import OUT
from gemmgen.runtime.prepared import buffer_of

# An allocation, the first byte and the one after the last in it, and the operand's position.
_Span = tuple[int, int, int, int]

_HOST, _SHARED_VIRTUAL_MEMORY = -1, 0  # Stand-ins for an allocation: addresses are absolute there.
_NOWHERE = -2, 0, 0, 0  # A span that overlaps no other.
# Inputs are READ_WRITE too, because Intel's runtime would copy a read-only buffer.
_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
# One type serves every size: ctypes keeps each array type that it has made.
_ALL_MEMORY = ctypes.c_char * (2 ** (8 * ctypes.sizeof(ctypes.c_void_p) - 1) - 1)


class Placement(NamedTuple):
    """Where a call's operands lie, in the order of OPERANDS."""

    buffers: list[Any]
    offsets: Ints
    overwritten: tuple[str, ...]  # The inputs that share memory with the result.


def place(arrays: Sequence[Any], extents: Sequence[Any], session: Session) -> Placement:
    """Finds each array that has an extent. A NumPy array gets a buffer over its own memory."""
    buffers: list[Any] = [None] * len(arrays)
    offsets = [0] * len(arrays)
    spans: list[_Span] = []
    for position, extent in enumerate(extents):
        if not extent or not extent[1] or (array := arrays[position]) is None:
            continue
        low, high = extent
        if isinstance(array, np.ndarray):
            allocation, first = _HOST, array.ctypes.data
            offsets[position] = -low // array.itemsize
        else:
            buffers[position] = buffer = buffer_of(array)
            allocation, origin = _allocation_of(buffer, session)
            start = int(array.offset)
            first, (offsets[position], stray) = origin + start, divmod(start, array.dtype.itemsize)
            if stray or start + low < 0 or start + high > buffer.size:
                raise ShapeError("a device array is misaligned or reaches outside its buffer")
        spans.append((allocation, first + low, first + high, position))
    spans.sort()
    overwritten: tuple[str, ...] = ()
    for group in _overlapping(spans):
        overwritten += _under_the_result(group)
        if group[0][0] == _HOST:
            _share(group, arrays, session, buffers, offsets)
    for _, start, end, position in spans:
        if buffers[position] is None:
            buffers[position] = _buffer_over(_bytes_at(start, end), session)
    return Placement(buffers, tuple(offsets), overwritten)


def _allocation_of(buffer: Any, session: Session) -> tuple[int, int]:
    """The allocation that a buffer is part of, and where in that it starts."""
    if hasattr(buffer, "svm_ptr"):
        return _SHARED_VIRTUAL_MEMORY, buffer.svm_ptr
    if session.has_sub_buffers and (parent := buffer.associated_memobject):
        return parent.int_ptr, buffer.offset
    return buffer.int_ptr, 0


def _overlapping(spans: list[_Span]) -> list[list[_Span]]:
    """The groups of two or more sorted spans that a chain of overlaps joins."""
    groups: list[list[_Span]] = []
    furthest = _NOWHERE  # The span of the present chain that ends last.
    for span in spans:
        if span[0] == furthest[0] and span[1] < furthest[2]:
            if not groups or furthest not in groups[-1]:
                groups.append([furthest])
            groups[-1].append(span)
            if span[2] <= furthest[2]:
                continue
        furthest = span
    return groups


def _under_the_result(group: list[_Span]) -> tuple[str, ...]:
    results = [span for span in group if span[3] == OUT]
    met = (x[3] for out in results for x in group if x != out and x[1] < out[2] and out[1] < x[2])
    return tuple(OPERANDS[position] for position in sorted(met))


def _share(
    group: list[_Span], arrays: Any, session: Session, buffers: list[Any], offsets: list[int]
) -> None:
    """OpenCL leaves overlapping host buffers undefined, so a group shares one buffer.

    If its members are not whole elements apart, or too far apart, the inputs are copied.
    """
    start, end = group[0][1], max(span[2] for span in group)
    whole = all((low - start) % arrays[position].itemsize == 0 for _, low, _, position in group)
    if whole and end - start <= session.device.limits.allocation_bytes:
        shared = _buffer_over(_bytes_at(start, end), session)
        for _, low, _, position in group:
            buffers[position] = shared
            offsets[position] += (low - start) // arrays[position].itemsize
        return
    for _, low, high, position in group:
        if position != OUT:
            buffers[position] = _buffer_over(np.array(_bytes_at(low, high)), session)


def _buffer_over(memory: Any, session: Session) -> cl.Buffer:
    try:
        return cl.Buffer(session.context, _IN_PLACE, 0, memory)
    except cl.Error as error:
        raise translated(error, Cause.LAUNCH) from None


def _bytes_at(start: int, end: int) -> memoryview:
    return memoryview(_ALL_MEMORY.from_address(start))[: end - start]
