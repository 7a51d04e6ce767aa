"""Moving host arrays to and from a device, through pinned memory and on several threads."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gemmgen.arithmetic import ceil_div, round_up
from gemmgen.device.limits import KIB, Limits
from gemmgen.elements import Element
from gemmgen.families.job import ALIGNMENT
from gemmgen.runtime.geometry import Strided
from gemmgen.runtime.operands import Host

# A chunk stays in a core's cache between its two copies.
_CHUNK_BYTES = 2 * KIB * KIB
# The driver copies less than this as quickly from ordinary memory.
_LEAST_PINNED_BYTES = 64 * KIB
# One thread copies about 10 GB/s and PCIe five times that, but waking one takes as long as
# copying this much.
_BYTES_A_THREAD = 4 * KIB * KIB
_MOST_THREADS = 8


class Load(NamedTuple):
    host: Host
    buffer: Any
    layout: Strided  # In the buffer.


class _Chunk(NamedTuple):
    where: tuple[int | slice, ...]  # In the host array.
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # These three count bytes.
    offset: int
    size: int


_Work = Sequence[_Chunk]


def layout_for(host: Host, element: Element) -> Strided:
    """How a host array lies on the device: in its own order, with long rows padded to alignment."""
    shape, strides = host.shape, host.strides
    if host.ndim > 1 and min(shape[-2:]) > 1 and abs(strides[-2]) < abs(strides[-1]):
        return _padded(host.mT.shape, element).transposed
    return _padded(shape, element)


class Channel:
    """One direction's queue, threads and pinned memory."""

    def __init__(self, context: cl.Context, handle: cl.Device, limits: Limits) -> None:
        self._queue = cl.CommandQueue(context, handle)
        self._drivers_queue = cl.CommandQueue(context, handle)
        # OpenCL 1.0's calls are not thread-safe.
        self._count = min(_MOST_THREADS, os.cpu_count() or 1) if limits.opencl > (1, 0) else 1
        self._threads = ThreadPoolExecutor(self._count, "gemmgen-copy")
        self._pins = limits.kind != "cpu"
        self._spare: list[Sequence[Host]] = []

    def upload(self, *loads: Load) -> None:
        plain = []
        for host, buffer, layout in loads:
            data = _few_plain_bytes(host, layout)
            if data is None:
                self._move(self._send, host, buffer, layout)
            else:
                plain.append((data, buffer))
        total = sum(data.size for data, _ in plain)
        if total >= _CHUNK_BYTES // 2:
            return self._share_with_driver(plain, total // 2)
        for data, buffer in plain:
            cl.enqueue_copy(self._queue, buffer, data)

    def download(self, load: Load) -> None:
        host, buffer, layout = load
        data = _few_plain_bytes(host, layout)
        if data is None:
            self._move(self._fetch, host, buffer, layout)
        elif data.size < _CHUNK_BYTES:
            cl.enqueue_copy(self._queue, data, buffer)
        else:
            with self._stages() as stages:
                stage = stages[0][: data.size // 2]
                theirs = data.size - stage.size
                cl.enqueue_copy(self._queue, stage, buffer, src_offset=theirs)
                copied = self._leave_to_driver(data[:theirs], buffer)
                data[theirs:] = stage
                copied.wait()

    def _share_with_driver(self, plain: list[tuple[Host, Any]], theirs: int) -> None:
        """It uploads the first `theirs` bytes, and we the rest."""
        copies, ours = [], []
        for data, buffer in plain:
            if theirs:
                copies.append(self._leave_to_driver(buffer, data[:theirs]))
            if theirs < data.size:
                ours.append((data, buffer, data.dtype, _runs(theirs, data.size)))
            theirs = max(theirs - data.size, 0)
        with self._stages() as stages:
            for part in ours:
                self._send(*part, stages)
        for copied in copies:
            copied.wait()

    def _leave_to_driver(self, target: Any, source: Any) -> cl.Event:
        """For too little to wake our threads: the driver's own copies a part while we do."""
        event = cl.enqueue_copy(self._drivers_queue, target, source, is_blocking=False)
        self._drivers_queue.flush()
        return event

    @contextmanager
    def _stages(self) -> Iterator[Sequence[Host]]:
        try:
            stages = self._spare.pop()
        except IndexError:
            stages = self._stage(), self._stage()
        yield stages
        self._spare.append(stages)  # Not after a failure: a copy may still be under way.

    def _send(
        self, host: Host, buffer: Any, dtype: Any, work: _Work, stages: Sequence[Host]
    ) -> None:
        """Fills one stage while the other is on its way."""
        underway: deque[cl.Event] = deque()
        for turn, chunk in enumerate(work):
            if len(underway) == len(stages):
                underway.popleft().wait()
            stage = stages[turn % len(stages)][: chunk.size]
            np.ndarray(chunk.shape, dtype, stage, 0, chunk.strides)[...] = host[chunk.where]
            underway.append(
                cl.enqueue_copy(
                    self._queue, buffer, stage, dst_offset=chunk.offset, is_blocking=False
                )
            )
            self._queue.flush()
        underway[-1].wait()

    def _fetch(
        self, host: Host, buffer: Any, dtype: Any, work: _Work, stages: Sequence[Host]
    ) -> None:
        """Empties one stage while the other is being filled."""

        def start(turn: int) -> cl.Event:
            stage, offset = stages[turn % len(stages)][: work[turn].size], work[turn].offset
            return cl.enqueue_copy(self._queue, stage, buffer, src_offset=offset, is_blocking=False)

        underway = deque([start(0)])
        for turn, chunk in enumerate(work):
            if turn + 1 < len(work):
                underway.append(start(turn + 1))
            underway.popleft().wait()
            stage = stages[turn % len(stages)]
            host[chunk.where] = np.ndarray(chunk.shape, dtype, stage, 0, chunk.strides)

    def _move(self, mover: Callable[..., None], host: Host, buffer: Any, layout: Strided) -> None:
        if not host.size:
            return
        if layout.strides[-1] != 1:
            host, layout = host.mT, layout.transposed
        size, chunks = layout.bytes, _chunks(layout)

        def move(work: _Work) -> None:
            if size < _LEAST_PINNED_BYTES:
                return mover(host, buffer, layout.element.dtype, work, [np.empty(size, np.uint8)])
            with self._stages() as stages:
                mover(host, buffer, layout.element.dtype, work, stages)

        threads = min(self._count, size // _BYTES_A_THREAD, len(chunks))
        if threads < 2:
            return move(chunks)
        share = ceil_div(len(chunks), threads)
        moves = [
            self._threads.submit(move, chunks[i : i + share]) for i in range(0, len(chunks), share)
        ]
        wait(moves)
        for finished in moves:
            finished.result()

    def _stage(self) -> Host:
        if self._pins:
            with suppress(cl.Error):  # Ordinary memory is slower, but no less right.
                buffer = cl.Buffer(self._queue.context, cl.mem_flags.ALLOC_HOST_PTR, _CHUNK_BYTES)
                both_ways: Any = cl.map_flags.READ | cl.map_flags.WRITE
                shape, byte = (_CHUNK_BYTES,), np.dtype(np.uint8)
                stage: Host = cl.enqueue_map_buffer(self._queue, buffer, both_ways, 0, shape, byte)[
                    0
                ]
                return stage
        return np.empty(_CHUNK_BYTES, np.uint8)


def _few_plain_bytes(host: Host, layout: Strided) -> Host | None:
    """`host`'s memory, if it is small and already just what the device holds."""
    strides = tuple(stride * host.itemsize for stride in layout.strides)
    alike = (host.dtype, host.strides) == (layout.element.dtype, strides)
    if alike and host.flags.forc and 0 < host.nbytes < 3 * _BYTES_A_THREAD:
        return host.ravel("K").view(np.uint8)
    return None


def _runs(start: int, stop: int) -> _Work:
    """Chunks of plain bytes."""
    sizes = ((at, min(_CHUNK_BYTES, stop - at)) for at in range(start, stop, _CHUNK_BYTES))
    return [_Chunk((slice(at, at + size),), (size,), (1,), at, size) for at, size in sizes]


@lru_cache(maxsize=256)
def _padded(shape: tuple[int, ...], element: Element) -> Strided:
    *outer, columns = shape
    pitch = round_up(columns, ALIGNMENT // element.size) if columns > 64 else columns
    return Strided(element, shape, Strided.contiguous(element, (*outer, pitch)).strides)


@lru_cache(maxsize=64)
def _chunks(layout: Strided) -> _Work:
    size = layout.element.size
    most = _CHUNK_BYTES if layout.bytes >= 2 * _BYTES_A_THREAD else _CHUNK_BYTES // 2
    # A chunk is a range along the first axis whose steps fit.
    axis = next(i for i, stride in enumerate(layout.strides) if stride * size <= most)
    count, strides = most // (layout.strides[axis] * size), layout.strides[axis:]
    chunks = []
    for outer in np.ndindex(layout.shape[:axis]):
        for first in range(0, layout.shape[axis], count):
            shape = (min(count, layout.shape[axis] - first), *layout.shape[axis + 1 :])
            start = sum(
                i * stride for i, stride in zip((*outer, first), layout.strides, strict=False)
            )
            span = Strided(layout.element, shape, strides).span
            where = (*outer, slice(first, first + count))
            chunks.append(
                _Chunk(where, shape, tuple(size * s for s in strides), size * start, size * span)
            )
    return chunks
