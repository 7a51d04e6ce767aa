"""Full-size operands on the device, and a spot check of their product."""

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from gemmgen.driver.errors import failing_as
from gemmgen.driver.session import Session
from gemmgen.errors import Cause, KernelError
from gemmgen.problem.geometry import dense_layouts
from gemmgen.problem.shapes import Problem
from gemmgen.problem.strides import Strided
from gemmgen.verify import reference

# Operands repeat this many random values. It is a prime, so that no two nearby rows are alike.
_PERIOD = 262_139
_NUMPY_ALIGNMENT = 16
_SPOT_ROWS, _SPOT_COLUMNS = 6, 24


class Workload:
    def __init__(self, session: Session, problem: Problem) -> None:
        self.problem = problem
        # A CPU works on NumPy's arrays in place, and those start part-way into a cache line.
        margin = _NUMPY_ALIGNMENT * (session.device.limits.kind == "cpu")
        self.offset = margin // problem.element.size
        self._queue = session.queue
        a_layout, b_layout, c_layout = dense_layouts(problem)
        rng = np.random.default_rng(0)
        values = rng.standard_normal((2, _PERIOD), np.float32).astype(problem.element.dtype)
        with failing_as(Cause.MEMORY):
            a, b, c = (
                cl.Buffer(session.context, cl.mem_flags.READ_WRITE, margin + size)
                for size in problem.operand_bytes
            )
            self._fill(a, values[0])
            self._fill(b, values[1])
        self.buffers = a, b, c, None, None
        shape = problem.shape
        rows = np.unique(np.linspace(0, shape.m - 1, _SPOT_ROWS).astype(np.int64))
        self._columns = np.unique(np.linspace(0, shape.n - 1, _SPOT_COLUMNS).astype(np.int64))
        self._row_offsets = [int(x) * problem.element.size for x in self._starts(c_layout, rows)]
        left = self._lines(a_layout, values[0], rows)
        right = self._lines(b_layout.transposed, values[1], self._columns).T
        self._expected, self._magnitude = left @ right, np.abs(left) @ np.abs(right)

    def poison(self) -> None:
        """Fill the rows that `check` reads with NaNs, to catch a kernel that writes nothing."""
        nans = np.full(self.problem.shape.n * self.problem.element.size, 0xFF, np.uint8)
        with failing_as(Cause.LAUNCH):
            for offset in self._row_offsets:
                cl.enqueue_copy(self._queue, self.buffers[2], nans, dst_offset=offset)

    def check(self, precision: str) -> None:
        problem = self.problem
        rows = np.empty((len(self._row_offsets), problem.shape.n), problem.element.dtype)
        with failing_as(Cause.LAUNCH):
            for row, offset in zip(rows, self._row_offsets, strict=True):
                cl.enqueue_copy(self._queue, row.view(np.uint8), self.buffers[2], src_offset=offset)
        slack = self._magnitude * reference.relative_error(
            problem.element, precision, problem.shape.k
        )
        if reference.mismatches(rows[:, self._columns], self._expected, slack).any():
            raise KernelError(Cause.WRONG, f"the result is wrong at {problem.shape}")

    def _starts(self, matrix: Strided, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """Where these rows of the batch's last matrix start, in elements."""
        batch_stride, row_stride, _ = matrix.strides
        first = self.offset + (self.problem.shape.batch - 1) * batch_stride
        return first + rows * row_stride

    def _lines(self, matrix: Strided, values: np.ndarray, rows: np.ndarray) -> reference.Values:
        along_k = np.arange(self.problem.shape.k) * matrix.strides[-1]
        where = self._starts(matrix, rows)[:, None] + along_k
        lines: reference.Values = reference.widened(values)[where % _PERIOD]
        return lines

    def _fill(self, buffer: cl.Buffer, values: np.ndarray) -> None:
        seed = values.view(np.uint8)[: buffer.size]
        cl.enqueue_copy(self._queue, buffer, seed)
        filled = seed.size
        while filled < buffer.size:
            count = min(filled, buffer.size - filled)
            cl.enqueue_copy(self._queue, buffer, buffer, byte_count=count, dst_offset=filled).wait()
            filled += count
