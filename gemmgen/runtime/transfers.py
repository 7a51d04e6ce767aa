"""Moving host arrays to and from a device, through pinned memory and on several threads."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gemmgen.arithmetic import ceil_div
from gemmgen.device.limits import KIB, Limits
from gemmgen.runtime.chunks import Work, chunks_of, plain_bytes, runs
from gemmgen.runtime.driver_errors import await_success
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
# Up to here, the driver's thread is all the help that is worth waking.
_MOST_SHARED_BYTES = 3 * _BYTES_A_THREAD


class Load(NamedTuple):
    host: Host
    buffer: Any
    layout: Strided  # In the buffer.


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
        plain, total = [], 0
        for host, buffer, layout in loads:
            data = plain_bytes(host, layout)
            if data is None or not 0 < data.size < _MOST_SHARED_BYTES:
                self._move(self._send, host, buffer, layout)
            else:
                plain.append((data, buffer))
                total += data.size
        if total >= _CHUNK_BYTES // 2:
            return self._share_with_driver(plain, total // 2)
        for data, buffer in plain:
            cl.enqueue_copy(self._queue, buffer, data)

    def download(self, load: Load, ready: cl.Event) -> None:
        """`ready` must have been flushed."""
        host, buffer, layout = load
        data = plain_bytes(host, layout)
        if data is None or not 0 < data.size < _MOST_SHARED_BYTES:
            await_success(ready)
            self._move(self._fetch, host, buffer, layout)
        elif data.size < _CHUNK_BYTES:
            await_success(ready)
            cl.enqueue_copy(self._queue, data, buffer)
        else:
            # The driver's thread wakes while the kernel runs.
            copied = self._leave_to_driver(data[: data.size // 2], buffer, [ready])
            ours = runs(data.size // 2, data.size, _CHUNK_BYTES // 2)
            try:
                with self._stages() as stages:
                    await_success(ready)
                    self._fetch(data, buffer, data.dtype, ours, stages)
            finally:
                copied.wait()

    def _share_with_driver(self, plain: list[tuple[Host, Any]], theirs: int) -> None:
        """It uploads the first `theirs` bytes, and we the rest."""
        copies = []
        with self._stages() as stages:
            for data, buffer in plain:
                if theirs:
                    copies.append(self._leave_to_driver(buffer, data[:theirs]))
                if ours := runs(theirs, data.size, _CHUNK_BYTES):
                    self._send(data, buffer, data.dtype, ours, stages)
                theirs = max(theirs - data.size, 0)
        for copied in copies:
            copied.wait()

    def _leave_to_driver(self, target: Any, source: Any, wait_for: Any = None) -> cl.Event:
        queue = self._drivers_queue
        event = cl.enqueue_copy(queue, target, source, is_blocking=False, wait_for=wait_for)
        queue.flush()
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
        self, host: Host, buffer: Any, dtype: Any, work: Work, stages: Sequence[Host]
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
        self, host: Host, buffer: Any, dtype: Any, work: Work, stages: Sequence[Host]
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
        size = layout.bytes
        chunks = chunks_of(layout, _CHUNK_BYTES // (1 if size >= 2 * _BYTES_A_THREAD else 2))

        def move(work: Work) -> None:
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
