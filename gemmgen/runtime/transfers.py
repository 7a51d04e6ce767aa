"""Moving host arrays to and from a device, through pinned memory and on several threads."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import pyopencl as cl

from gemmgen.arithmetic import ceil_div, round_up
from gemmgen.device.limits import KIB, Limits
from gemmgen.elements import Element
from gemmgen.families.job import ALIGNMENT
from gemmgen.runtime.geometry import Strided
from gemmgen.runtime.operands import Host

_STAGE_BYTES = 4 * KIB * KIB
# Below this, handing work to a thread costs more than the copy.
_LEAST_CHUNK_BYTES = 512 * KIB
# One thread copies about 10 GB/s; PCIe carries five times that.
_MOST_THREADS = 8

_Chunk = tuple[Host, Strided, int]  # A part of a host array, its layout, and its byte offset.


def layout_for(host: Host, element: Element) -> Strided:
    """How a host array lies on the device: in its own order, with long rows padded to alignment."""
    if _is_transposed(host):
        return layout_for(host.mT, element).transposed
    *outer, columns = host.shape
    pitch = round_up(columns, ALIGNMENT // element.size) if columns > 64 else columns
    return Strided(element, host.shape, Strided.contiguous(element, (*outer, pitch)).strides)


class Channel:
    """One direction's queue and threads. Each thread has a pinned buffer of its own."""

    def __init__(self, context: cl.Context, handle: cl.Device, limits: Limits) -> None:
        self._queue = cl.CommandQueue(context, handle)
        # OpenCL 1.0's calls are not thread-safe.
        self._count = min(_MOST_THREADS, os.cpu_count() or 1) if limits.opencl > (1, 0) else 1
        self._threads = ThreadPoolExecutor(self._count, "gemmgen-copy")
        self._pins = limits.kind != "cpu"
        self._own = threading.local()

    def upload(self, host: Host, buffer: Any, layout: Strided) -> None:
        def send(part: Host, like: Strided, offset: int) -> None:
            stage, view = self._stage(like)
            np.copyto(view, part, casting="unsafe")
            cl.enqueue_copy(self._queue, buffer, stage, dst_offset=offset)

        self._each_chunk(send, host, layout)

    def download(self, host: Host, buffer: Any, layout: Strided) -> None:
        def fetch(part: Host, like: Strided, offset: int) -> None:
            stage, view = self._stage(like)
            cl.enqueue_copy(self._queue, stage, buffer, src_offset=offset)
            with np.errstate(over="ignore"):
                np.copyto(part, view, casting="unsafe")

        self._each_chunk(fetch, host, layout)

    def _each_chunk(self, move: Callable[..., None], host: Host, layout: Strided) -> None:
        if not host.size:
            return
        if host.ndim > 1 and layout.strides[-1] != 1:
            host, layout = host.mT, layout.transposed
        size = layout.span * layout.element.size
        most = min(max(ceil_div(size, self._count), _LEAST_CHUNK_BYTES), _STAGE_BYTES)
        chunks = list(_chunks(host, layout, 0, most))
        if len(chunks) == 1 or self._count == 1:
            for chunk in chunks:
                move(*chunk)
            return
        moves = [self._threads.submit(move, *chunk) for chunk in chunks]
        wait(moves)
        for finished in moves:
            finished.result()

    def _stage(self, like: Strided) -> tuple[Host, Host]:
        """Bytes to hand to the driver, and the same memory as an array of the layout `like`."""
        size = like.span * like.element.size
        if size < _LEAST_CHUNK_BYTES // 8 or not self._pins:
            memory = np.empty(size, np.uint8)
        else:
            if not hasattr(self._own, "memory"):
                self._own.memory = self._pinned()
            memory = self._own.memory[:size]
        strides = [stride * like.element.size for stride in like.strides]
        return memory, np.ndarray(like.shape, like.element.dtype, memory, 0, strides)

    def _pinned(self) -> Host:
        try:
            buffer = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, _STAGE_BYTES)
            both_ways: Any = cl.map_flags.READ | cl.map_flags.WRITE
            shape, byte = (_STAGE_BYTES,), np.dtype(np.uint8)
            memory: Host = cl.enqueue_map_buffer(self._queue, buffer, both_ways, 0, shape, byte)[0]
            return memory
        except cl.Error:
            return np.empty(_STAGE_BYTES, np.uint8)  # Slower, but no less right.


def _is_transposed(host: Host) -> bool:
    return (
        host.ndim > 1 and min(host.shape[-2:]) > 1 and abs(host.strides[-2]) < abs(host.strides[-1])
    )


def _chunks(host: Host, layout: Strided, offset: int, most: int) -> Iterator[_Chunk]:
    step = layout.strides[0] * layout.element.size
    if step > most:
        inner = Strided(layout.element, layout.shape[1:], layout.strides[1:])
        for index, part in enumerate(host):
            yield from _chunks(part, inner, offset + index * step, most)
        return
    count = most // step
    for first in range(0, len(host), count):
        part = host[first : first + count]
        yield part, Strided(layout.element, part.shape, layout.strides), offset + first * step
