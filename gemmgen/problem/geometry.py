"""From NumPy's shapes and strides to the sizes that a schedule is evaluated at."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmgen.errors import ShapeError
from gemmgen.problem.formats import Element
from gemmgen.problem.shapes import MAX_SIDE, Problem, Shape
from gemmgen.problem.strides import CACHE_LINE, Ints, Strided, alignment_of

TRANSPOSED_ORDER = {"N": "T", "T": "N", "S": "S"}


class Arrangement(NamedTuple):
    """The facts about strides that a kernel's source depends on. Many shapes share them."""

    swapped: bool  # C's columns are contiguous, so kernels compute Cᵀ = Bᵀ Aᵀ.
    batch_axes: int
    # For the kernel's A, B and C, and then each vector. "N": rows are contiguous. "T": columns
    # are. "S": neither.
    orders: str
    alignments: Ints  # In bytes, of the rows or columns of the kernel's A, B and C.


class Geometry(NamedTuple):
    arrangement: Arrangement
    shape: Ints  # The kernel's m, n and k, and the number of products.
    # m, n, k and the batch's sizes; A's, B's and C's row, column and batch strides; and each
    # vector's stride. codegen/gemm.py names them in this order.
    sizes: Ints


def result_shape(a: Ints, b: Ints, out: Ints | None = None) -> Ints:
    """The result's shape by numpy.matmul's rules, under which `out` may add to the batch."""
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
    if out is not None and out != shape:
        out_batch = out[: len(out) - len(core)]
        if out_batch + core != out or _broadcast(batch, out_batch) != out_batch:
            raise ShapeError(f"out has the shape {out}, but the product has {shape}")
        shape = out
    if not 0 < inner * math.prod(shape) <= MAX_SIDE:  # Shape checks each limit, but slowly.
        sizes = (*(*core, 1, 1)[:2], inner, math.prod(batch))
        Shape(*(max(int(size), 1) for size in sizes))
    return shape


def geometry_of(layouts: Sequence[Strided | None], needs_alignment: bool) -> Geometry:
    """`layouts` are in the order of OPERANDS, and are taken to start on aligned addresses."""
    a, b, c, *vectors = layouts
    assert a and b and c
    if len(b.shape) == 1:
        b, c = b.with_axis(-1), c.with_axis(-1)
    if len(a.shape) == 1:
        a, c = a.with_axis(-2), c.with_axis(-2)
    (m, k), n = a.shape[-2:], b.shape[-1]
    (a_rows, a_columns), (b_rows, b_columns) = a.strides[-2:], b.strides[-2:]
    c_rows, c_columns = c.strides[-2:]
    batch: Sequence[Ints] = [(1,), (0,), (0,), (0,)]
    if axes := len(c.shape) > 2 and _merged_batch(a, b, c):
        size, a_step, b_step, c_step = axes[-1]
        if b_step == 0 and (m == 1 or (a_step, c_step) == (m * a_rows, m * c_rows)):
            # A stack of matrices times one matrix is one taller product.
            a_rows, c_rows = (a_step, c_step) if m == 1 else (a_rows, c_rows)
            m, axes = m * size, axes[:-1]
        batch = list(zip(*axes, strict=True)) or batch
    counts, a_steps, b_steps, c_steps = batch
    placed = [
        _placed(a.element, m, k, a_rows, a_columns, a_steps, needs_alignment),
        _placed(b.element, k, n, b_rows, b_columns, b_steps, needs_alignment),
        _placed(c.element, m, n, c_rows, c_columns, c_steps, needs_alignment),
    ]
    if swapped := placed[2][0] == "T":
        m, n = n, m
        placed = [_transposed(*placed[i]) for i in (1, 0, 2)]
    (a_order, a_alignment, a_sizes), (b_order, b_alignment, b_sizes), last = placed
    orders, sizes = a_order + b_order + last[0], (m, n, k, *counts, *a_sizes, *b_sizes, *last[2])
    for vector in vectors:
        if vector:
            orders += "N" if vector.strides[0] == 1 else "S"
            sizes += vector.strides
    arrangement = Arrangement(swapped, len(counts), orders, (a_alignment, b_alignment, last[1]))
    return Geometry(arrangement, (m, n, k or 1, math.prod(counts)), sizes)


def dense_layouts(problem: Problem) -> tuple[Strided, Strided, Strided]:
    """A, B and C without gaps, in the problem's layout."""
    shape = problem.shape

    def dense(element: Element, rows: int, columns: int, order: str) -> Strided:
        if order == "T":
            return dense(element, columns, rows, "N").transposed
        return Strided.contiguous(element, (shape.batch, rows, columns))

    a, b, c = (each.element for each in problem.formats)
    return (
        dense(a, shape.m, shape.k, problem.layout[0]),
        dense(b, shape.k, shape.n, problem.layout[1]),
        dense(c, shape.m, shape.n, "N"),
    )


def problem_of(geometry: Geometry, element: Element, precision: str) -> Problem:
    """The real problem that is looked up: a single column is multiplied as a single row."""
    # An operand with no contiguous side is copied to row-major order first.
    layout = geometry.arrangement.orders[:2].replace("S", "N")
    return Problem(Shape(*map(int, geometry.shape)), element, layout, precision).real


def as_looked_up(problem: Problem) -> Problem:
    geometry = geometry_of(dense_layouts(problem), needs_alignment=False)
    return problem_of(geometry, problem.element, problem.precision)


def _broadcast(first: Ints, second: Ints) -> Ints | None:
    if first == second or not first or not second:
        return first or second
    try:
        return np.broadcast_shapes(first, second)
    except ValueError:
        return None


def _merged_batch(a: Strided, b: Strided, c: Strided) -> list[Ints]:
    """Batch axes as (size, A's stride, B's, C's), with as few of them as possible."""
    count = len(c.shape) - 2
    strides = a.batch_strides(count), b.batch_strides(count), c.batch_strides(count)
    axes: list[Ints] = []
    for size, x, y, z in zip(c.shape, *strides, strict=False):
        if axes and axes[-1][1:] == (size * x, size * y, size * z):
            axes[-1] = axes[-1][0] * size, x, y, z
        elif size > 1:
            axes.append((size, x, y, z))
    return axes


def _placed(
    element: Element, rows: int, columns: int, down: int, across: int, steps: Ints, aligns: bool
) -> tuple[str, int, Ints]:
    """A matrix's order, alignment and strides. A side of one gets the stride that suits best."""
    size = element.size
    if across == 1 or columns == 1:
        order = "T" if down == 1 and columns == 1 < rows else "N"
    else:
        order = "T" if down == 1 or rows == 1 else "S"
    if order == "S":
        return order, 0, (down, across, *steps)
    lines, length, pitch = (rows, columns, down) if order == "N" else (columns, rows, across)
    if lines == 1:
        pitch = length + -length % (CACHE_LINE // size)
    alignment = 0
    if aligns and pitch >= length and min(steps) >= 0:
        alignment = alignment_of(size * math.gcd(pitch, *steps))
    return order, alignment, (pitch, 1, *steps) if order == "N" else (1, pitch, *steps)


def _transposed(order: str, alignment: int, strides: Ints) -> tuple[str, int, Ints]:
    return TRANSPOSED_ORDER[order], alignment, (strides[1], strides[0], *strides[2:])
