"""What one thread copies with: a queue, and stages of host memory that chunks go through."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from gemmgen.problem.strides import Host
from gemmgen.transfer.chunks import Chunks


class Copier(NamedTuple):
    queue: cl.CommandQueue
    stages: Sequence[Host]

    def send(self, host: Host, buffer: Any, dtype: Any, work: Chunks) -> None:
        """Fills one stage while the other is on its way."""
        queue, stages = self
        underway: deque[cl.Event] = deque()
        for turn, chunk in enumerate(work):
            if len(underway) == len(stages):
                underway.popleft().wait()
            stage = stages[turn % len(stages)][: chunk.size]
            np.ndarray(chunk.shape, dtype, stage, 0, chunk.strides)[...] = host[chunk.where]
            underway.append(
                cl.enqueue_copy(queue, buffer, stage, dst_offset=chunk.offset, is_blocking=False)
            )
            queue.flush()
        underway[-1].wait()

    def fetch(self, host: Host, buffer: Any, dtype: Any, work: Chunks) -> None:
        """Empties one stage while the other is being filled."""
        queue, stages = self

        def start(turn: int) -> cl.Event:
            stage, offset = stages[turn % len(stages)][: work[turn].size], work[turn].offset
            return cl.enqueue_copy(queue, stage, buffer, src_offset=offset, is_blocking=False)

        underway = deque([start(0)])
        for turn, chunk in enumerate(work):
            if turn + 1 < len(work):
                underway.append(start(turn + 1))
            underway.popleft().wait()
            stage = stages[turn % len(stages)]
            host[chunk.where] = np.ndarray(chunk.shape, dtype, stage, 0, chunk.strides)


def new_stage(queue: cl.CommandQueue, size: int, pinned: bool) -> Host:
    if pinned:
        with suppress(cl.Error):  # Ordinary memory is slower, but no less right.
            buffer = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, size)
            both_ways: Any = cl.map_flags.READ | cl.map_flags.WRITE
            mapped = cl.enqueue_map_buffer(queue, buffer, both_ways, 0, (size,), np.dtype("u1"))
            stage: Host = mapped[0]
            return stage
    return np.empty(size, np.uint8)
