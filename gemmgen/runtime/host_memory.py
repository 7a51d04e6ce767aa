"""NumPy arrays as buffers of a device that shares the host's memory."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from gemmgen.driver.session import Session
from gemmgen.problem.strides import Strided

# Intel's runtime copies a read-only buffer.
_IN_PLACE = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
_OUT = 2
# One type serves every size: ctypes keeps each array type that it has made.
_ALL_MEMORY = ctypes.c_char * (2 ** (8 * ctypes.sizeof(ctypes.c_void_p) - 1) - 1)


class HostMemory:
    """OpenCL leaves overlapping host buffers undefined, so arrays that overlap share one buffer."""

    def __init__(self, session: Session, layouts: Sequence[Strided | None]) -> None:
        """`layouts` are in the order of `Operands`, with None where no buffer is needed."""
        self._context = session.context
        self._most_bytes = session.device.limits.allocation_bytes
        # `out` goes first, because it alone cannot be replaced by a copy.
        order = sorted(range(len(layouts)), key=lambda position: position != _OUT)
        self._operands = [(i, *x.byte_reach, x.element.size) for i in order if (x := layouts[i])]

    def buffers(self, arrays: Sequence[Any]) -> tuple[list[Any], list[int]]:
        """Each array's buffer, and the offset of its first element in that."""
        buffers: list[Any] = [None] * len(arrays)
        offsets = [0] * len(arrays)
        groups: list[list[tuple[int, int, int, int, int]]] = []
        for position, low, high, size in self._operands:
            first = arrays[position].ctypes.data
            own = (first + low, first + high, first, size, position)
            met = [x for x in groups if any(y[0] < own[1] and own[0] < y[1] for y in x)]
            joined = sorted([own, *(member for group in met for member in group)])
            if met and not self._fit_one_buffer(joined):
                copy = np.array(_bytes_at(own[0], own[1]))
                buffers[position] = cl.Buffer(self._context, _IN_PLACE, 0, copy)
                offsets[position] = -low // size
            else:
                groups = [x for x in groups if x not in met] + [joined]
        for group in groups:
            start, end = group[0][0], max(member[1] for member in group)
            buffer = cl.Buffer(self._context, _IN_PLACE, 0, _bytes_at(start, end))
            for *_, first, size, position in group:
                buffers[position], offsets[position] = buffer, (first - start) // size
        return buffers, offsets

    def _fit_one_buffer(self, group: list[tuple[int, int, int, int, int]]) -> bool:
        start, end = group[0][0], max(member[1] for member in group)
        whole_elements = all((first - start) % size == 0 for _, _, first, size, _ in group)
        return whole_elements and end - start <= self._most_bytes


def _bytes_at(start: int, end: int) -> memoryview:
    return memoryview(_ALL_MEMORY.from_address(start))[: end - start]
