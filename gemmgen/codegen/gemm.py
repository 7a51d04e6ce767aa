"""One product as kernels see it: sizes, strides and what happens to each sum."""

import math
from dataclasses import dataclass, replace

from gemmgen.problem.formats import Element
from gemmgen.problem.shapes import Problem, Shape

# The widest load that a GPU has, and the least that its copy engines ask for.
ALIGNMENT = 16
CACHE_LINE = 128
# The buffers that a schedule lays out itself: for one call, and for all with the same weights.
TEMPORARIES = ("workspace", "prepared")
# For an offset, and for a distance from it, so that their sum fits in 32 bits.
NARROW_INDEX_LIMIT = 2**30


@dataclass(frozen=True)
class Form:
    """All that a kernel's source may know about a matrix."""

    element: Element
    order: str  # "N": rows are contiguous. "T": columns are. "S": neither.
    aligned: bool  # Every row ("N") or column ("T") starts on a multiple of ALIGNMENT bytes.


@dataclass(frozen=True)
class Matrix:
    """Where a matrix lies. Strides and the offset count elements."""

    buffer: str  # "a", "b", "c", "bias", or one of TEMPORARIES
    element: Element
    row_stride: int
    column_stride: int
    batch_strides: tuple[int, ...]
    aligned: bool = False
    offset: int = 0  # In a temporary. An operand's own offset arrives with each call.
    piece_stride: int = 0  # From each piece of a split operand to the next.
    constant: bool = False  # What is made from it may be kept for later calls.
    copy_first: bool = False  # The result lands on it, or the kernel reads a copy faster.
    # Decides the order when both strides are 1, so that transposing always swaps "N" and "T".
    flipped: bool = False

    @property
    def order(self) -> str:
        if self.row_stride == 1 and (self.column_stride != 1 or self.flipped):
            return "T"
        return "N" if self.column_stride == 1 else "S"

    @property
    def pitch(self) -> int:
        return self.column_stride if self.order == "T" else self.row_stride

    @property
    def form(self) -> Form:
        return Form(self.element, self.order, self.aligned)

    @property
    def transposed(self) -> "Matrix":
        rows, columns = self.column_stride, self.row_stride
        return replace(self, row_stride=rows, column_stride=columns, flipped=not self.flipped)

    def reach(self, batch: tuple[int, ...], rows: int, columns: int) -> tuple[int, int]:
        """The lowest and highest index, counted from the first element."""
        strides = (*self.batch_strides, self.row_stride, self.column_stride)
        return reach((*batch, rows, columns), strides)

    def strides_are_aligned(self, rows: int, columns: int) -> bool:
        if self.order == "S":
            return False
        unit = ALIGNMENT // self.element.size
        return self.pitch >= (columns if self.order == "N" else rows) and all(
            stride >= 0 and stride % unit == 0 for stride in (self.pitch, *self.batch_strides)
        )


def reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    steps = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(step for step in steps if step < 0), sum(step for step in steps if step > 0)


@dataclass(frozen=True)
class Vector:
    """One value for each row or each column of the result."""

    name: str
    axis: str  # "row" or "column"
    values: Matrix  # One row of them.


@dataclass(frozen=True)
class Epilogue:
    """activation(alpha * scales * sum + beta * c + bias), with each term optional."""

    alpha: bool = False
    beta: bool = False
    scales: tuple[Vector, ...] = ()
    bias: Vector | None = None
    activation: str | None = None

    @property
    def vectors(self) -> tuple[Vector, ...]:
        return (*self.scales, self.bias) if self.bias else self.scales


@dataclass(frozen=True)
class Guard:
    """Run only if an earlier launch of the same call has, or has not, raised a flag."""

    flag: Matrix
    raised: bool
    late: bool = False  # The multiplying kernel may raise it too, and so always runs.


@dataclass(frozen=True, kw_only=True)
class Job:
    m: int
    n: int
    k: int  # Zero leaves only the epilogue to do.
    batch: tuple[int, ...]  # At least one axis.
    element: Element
    precision: str
    a: Matrix
    b: Matrix
    c: Matrix
    epilogue: Epilogue
    wide: bool = False  # Indices need 64 bits.
    # Split-K: each of `parts` sums `k_part` of k into its own C, `part_stride` from the last.
    parts: int = 1
    k_part: int = 0
    part_stride: int = 0
    adds_up: bool = False  # Instead, the kernel adds the parts up itself, into the one C.
    guard: Guard | None = None

    @property
    def products(self) -> int:
        return math.prod(self.batch)

    @property
    def problem(self) -> Problem:
        # An operand with no contiguous side is copied to row-major order first.
        layout = (self.a.order + self.b.order).replace("S", "N")
        shape = Shape(self.m, self.n, max(self.k, 1), self.products)
        return Problem(shape, self.element, layout, self.precision).real

    @property
    def transposed(self) -> "Job":
        """The same product written as Cᵀ = Bᵀ Aᵀ."""
        bias = self.epilogue.bias
        if bias:
            bias = replace(bias, axis="row" if bias.axis == "column" else "column")
        return replace(
            self,
            m=self.n,
            n=self.m,
            a=self.b.transposed,
            b=self.a.transposed,
            c=self.c.transposed,
            epilogue=replace(self.epilogue, bias=bias),
        )
