"""From NumPy's shapes and strides to a job."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gemmgen.arithmetic import round_up
from gemmgen.codegen.gemm import ALIGNMENT, NARROW_INDEX_LIMIT, Epilogue, Job, Matrix, Vector, reach
from gemmgen.errors import ShapeError
from gemmgen.problem.formats import Element
from gemmgen.problem.shapes import Problem, Shape

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Strided:
    """An array as the device sees it. Strides count elements."""

    element: Element
    shape: Sizes
    strides: Sizes

    @classmethod
    def contiguous(cls, element: Element, shape: Sizes) -> "Strided":
        return cls(element, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

    @cached_property
    def reach(self) -> tuple[int, int]:
        return reach(self.shape, self.strides)

    @cached_property
    def byte_reach(self) -> tuple[int, int]:
        """The first byte and the one after the last, counted from the first element."""
        low, high = self.reach
        return low * self.element.size, (high + 1) * self.element.size

    @cached_property
    def span(self) -> int:
        """The elements from the lowest to the highest."""
        low, high = self.reach
        return high - low + 1 if all(self.shape) else 0

    @cached_property
    def bytes(self) -> int:
        return self.span * self.element.size

    @cached_property
    def byte_strides(self) -> Sizes:
        return tuple(stride * self.element.size for stride in self.strides)

    @cached_property
    def transposed(self) -> "Strided":
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return Strided(self.element, shape, strides)

    @property
    def overlaps_itself(self) -> bool:
        covered = 0
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride <= covered:
                return all(self.shape)
            covered += (size - 1) * stride
        return False

    def with_axis(self, position: int) -> "Strided":
        """With a new axis of size one, which ends up at the negative `position`."""
        cut = len(self.shape) + position + 1
        shape = (*self.shape[:cut], 1, *self.shape[cut:])
        return Strided(self.element, shape, (*self.strides[:cut], 0, *self.strides[cut:]))

    def batch_strides(self, axes: int) -> Sizes:
        pairs = zip(self.shape[:-2], self.strides[:-2], strict=True)
        own = tuple(stride if size > 1 else 0 for size, stride in pairs)
        return (0,) * (axes - len(own)) + own


def result_shape(a: Sizes, b: Sizes, out: Sizes | None = None) -> Sizes:
    """By numpy.matmul's rules, under which `out` may add to the batch."""
    if not a or not b:
        raise ShapeError("matmul does not take scalars; use alpha= or the * operator")
    inner = b[-2] if len(b) > 1 else b[0]
    if a[-1] != inner:
        raise ShapeError(
            f"cannot multiply {a} by {b}: a has {a[-1]} columns but b has {inner} rows; "
            "transpose or reshape one of them"
        )
    core = a[-2:-1] + (b[-1:] if len(b) > 1 else ())
    batch = _broadcast(a[:-2], b[:-2])
    if batch is None:
        raise ShapeError(f"the batch axes of {a} and {b} do not broadcast together")
    shape = batch + core
    if out is not None:
        out_batch = out[: len(out) - len(core)]
        if out_batch + core != out or _broadcast(batch, out_batch) != out_batch:
            raise ShapeError(f"out has the shape {out}, but the product has {shape}")
        shape = out
    Shape(*(max(size, 1) for size in (*((*core, 1, 1))[:2], inner, math.prod(batch))))
    return shape


def make_job(
    a: Strided,
    b: Strided,
    c: Strided,
    element: Element,
    precision: str,
    bias: Strided | None = None,
    activation: str | None = None,
    vectors_need_alignment: bool = True,
) -> Job:
    """The job for operands that start on aligned addresses, with no beta."""
    if len(b.shape) == 1:
        b, c = b.with_axis(-1), c.with_axis(-1)
    if len(a.shape) == 1:
        a, c = a.with_axis(-2), c.with_axis(-2)
    (m, k), n = a.shape[-2:], b.shape[-1]
    axes = len(c.shape) - 2
    batch = _merged(c.shape[:-2], *(x.batch_strides(axes) for x in (a, b, c)))
    a_rows, c_rows = a.strides[-2], c.strides[-2]
    if batch:
        # A stack of matrices times one matrix is one taller product.
        size, (a_step, b_step, c_step) = batch[-1]
        if b_step == 0 and (m == 1 or (a_step, c_step) == (m * a_rows, m * c_rows)):
            a_rows, c_rows = (a_step, c_step) if m == 1 else (a_rows, c_rows)
            m, batch = m * size, batch[:-1]
    batch = batch or [(1, (0, 0, 0))]

    def matrix(name: str, x: Strided, shape: tuple[int, int], row_stride: int) -> Matrix:
        steps = tuple(strides["abc".index(name)] for _, strides in batch)
        rows, columns = _canonical_strides(x.element, shape, row_stride, x.strides[-1])
        plain = Matrix(name, x.element, rows, columns, steps)
        return replace(plain, aligned=vectors_need_alignment and plain.strides_are_aligned(*shape))

    vector = None
    if bias:
        values = Matrix("bias", bias.element, 0, bias.strides[0], (0,) * len(batch))
        vector = Vector("bias", "column", values)
    job = Job(
        m=m,
        n=n,
        k=k,
        batch=tuple(size for size, _ in batch),
        element=element,
        precision=precision,
        a=matrix("a", a, (m, k), a_rows),
        b=matrix("b", b, (k, n), b.strides[-2]),
        c=matrix("c", c, (m, n), c_rows),
        epilogue=Epilogue(alpha=True, bias=vector, activation=activation),
        wide=any(x.span >= NARROW_INDEX_LIMIT for x in (a, b, c, bias) if x),
    )
    return job.transposed if job.c.order == "T" else job


def operands_of(problem: Problem) -> tuple[Strided, Strided, Strided]:
    """Dense A, B and C in the problem's layout."""
    shape = problem.shape

    def dense(rows: int, columns: int, order: str) -> Strided:
        if order == "T":
            return dense(columns, rows, "N").transposed
        return Strided.contiguous(problem.element, (shape.batch, rows, columns))

    a, b = tuple(problem.layout)
    return dense(shape.m, shape.k, a), dense(shape.k, shape.n, b), dense(shape.m, shape.n, "N")


def job_of(problem: Problem, device_kind: str) -> Job:
    aligned = device_kind != "cpu"
    a, b, c = operands_of(problem)
    return make_job(a, b, c, problem.element, problem.precision, vectors_need_alignment=aligned)


def _broadcast(first: Sizes, second: Sizes) -> Sizes | None:
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        return None


def _merged(shape: Sizes, *strides: Sizes) -> list[tuple[int, Sizes]]:
    """Batch axes as (size, each operand's stride), with as few of them as possible."""
    axes: list[tuple[int, Sizes]] = []
    for size, steps in zip(shape, zip(*strides, strict=True), strict=True):
        if axes and axes[-1][1] == tuple(size * step for step in steps):
            axes[-1] = axes[-1][0] * size, steps
        elif size > 1:
            axes.append((size, steps))
    return axes


def _canonical_strides(
    element: Element, shape: tuple[int, int], row_stride: int, column_stride: int
) -> tuple[int, int]:
    """A side of one has no stride of its own, so give it the one that suits kernels best."""
    rows, columns = shape
    unit = ALIGNMENT // element.size
    if rows == 1:
        contiguous = columns == 1 or column_stride == 1
        return (round_up(columns, unit), 1) if contiguous else (1, column_stride)
    if columns == 1:
        return (1, round_up(rows, unit)) if row_stride == 1 else (row_stride, 1)
    return row_stride, column_stride
