"""What the two tensor-core families share: their arithmetic, and operands in 128-byte lines."""

from dataclasses import dataclass, replace
from typing import ClassVar

from gemmgen.codegen.gemm import ALIGNMENT, CACHE_LINE, Guard, Job, Matrix
from gemmgen.codegen.passes import repack
from gemmgen.codegen.profile import Profile, between, one_of
from gemmgen.codegen.schedule import Schedule
from gemmgen.codegen.splitting import split_exactly, split_scaled
from gemmgen.problem.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Element
from gemmgen.problem.shapes import Problem

# Local memory holds operands in lines of this length, which is one turn of the main loop.
LINE_BYTES = 128
# The swizzle repeats every eight lines, so stages start on a multiple of that.
SWIZZLE_BYTES = 8 * LINE_BYTES
_THIN_ROWS = 64
# For the cost model: splitting a value in the kernel takes as long as loading this much.
_RAW_BYTES = {"a": 10, "b": 22}


@dataclass(frozen=True)
class Arithmetic:
    """How the tensor cores multiply an element type."""

    piece: Element
    ptx: str
    # Which pieces of A and B are multiplied. The tensor cores truncate, so the smallest go first.
    products: tuple[tuple[int, int], ...] = ((0, 0),)
    # Whether the long sum's rounding errors are carried into the next products, as Kahan's are.
    compensated: bool = False

    @property
    def pieces(self) -> int:
        return 1 + max(piece for piece, _ in self.products)

    @property
    def line(self) -> int:
        return LINE_BYTES // self.piece.size


_NATIVE = {
    FLOAT16: Arithmetic(FLOAT16, "f16"),
    BFLOAT16: Arithmetic(BFLOAT16, "bf16"),
    FLOAT64: Arithmetic(FLOAT64, "f64"),
}
_FLOAT32_MODES = {
    "full": Arithmetic(
        BFLOAT16, "bf16", ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0)), compensated=True
    ),
    "high": Arithmetic(FLOAT16, "f16", ((1, 0), (0, 1), (0, 0))),
    "tf32": Arithmetic(FLOAT32, "tf32"),
}


@dataclass(frozen=True)
class Tile:
    """One piece of one operand in one stage: `lines` lines, as many as the block's side is long.

    If k is contiguous, a line is one row's share of k. If not, the side is cut into squares whose
    lines are each one step of k.
    """

    name: str
    side: str
    lines: int
    k_contiguous: bool
    start: int  # The bytes from the start of the stage to the first piece.
    value_bytes: int  # In global memory.
    raw: bool  # The kernel splits this operand itself.

    @property
    def bytes(self) -> int:
        return self.lines * LINE_BYTES


@dataclass(frozen=True, kw_only=True)
class TensorProfile(Profile):
    portable: ClassVar[bool] = False
    # 16-bit multiply-adds a cycle, as a multiple of plain float32 ones.
    peak: ClassVar[float]

    mode: str = one_of(*_FLOAT32_MODES, default="full")
    stages: int = between(2, 12, default=3)
    band: int = between(1, 64, default=8)

    @classmethod
    def mode_for(cls, problem: Problem) -> str:
        return problem.precision if problem.precision in _FLOAT32_MODES else "full"

    @classmethod
    def pays(cls, problem: Problem) -> bool:
        """Splitting the operands costs more than a small or thin product takes."""
        if problem.element != FLOAT32 or problem.precision == "tf32":
            return problem.precision != "fma"
        shape = problem.shape
        large = min(shape.m, shape.n) >= 128 and shape.k >= 128 and shape.flops >= 10**9
        return large and problem.precision != "fma"

    @property
    def raw_operands(self) -> str:
        """Those of "a" and "b" that the kernel splits itself, with no pass before it."""
        return ""

    def arithmetic(self, element: Element) -> Arithmetic:
        return _FLOAT32_MODES[self.mode] if element == FLOAT32 else _NATIVE[element]

    def precision(self, element: Element) -> str:
        return self.mode if element == FLOAT32 else "full"

    def speedup(self, element: Element) -> float:
        arithmetic = self.arithmetic(element)
        if element == FLOAT64:
            return 1
        return self.peak * 2 / arithmetic.piece.size / len(arithmetic.products)

    def bytes_loaded(self, element: Element) -> int:
        arithmetic = self.arithmetic(element)
        sizes = (
            _RAW_BYTES[name]
            if name in self.raw_operands
            else arithmetic.pieces * arithmetic.piece.size
            for name in "ab"
        )
        return sum(size * side for size, side in zip(sizes, self.block, strict=True))

    def k_step(self, element: Element) -> int:
        return self.arithmetic(element).line

    @property
    def pipeline_depth(self) -> int:
        return self.stages

    def stage_bytes(self, element: Element) -> int:
        b_bytes = self.arithmetic(element).pieces * self.block[1] * LINE_BYTES
        return self._a_bytes(element) + b_bytes

    def tiles(self, job: Job) -> tuple[Tile, Tile]:
        (block_m, block_n), piece = self.block, self.arithmetic(job.element).piece
        a, b = ((x.element.size, x.element != piece) for x in (job.a, job.b))
        return (
            Tile("a", "m", block_m, job.a.order == "N", 0, *a),
            Tile("b", "n", block_n, job.b.order == "T", self._a_bytes(job.element), *b),
        )

    def needs_fallback(self, element: Element) -> bool:
        return self.arithmetic(element).pieces > 1

    def passes(self, problem: Problem) -> list[int]:
        pieces, moved = self.arithmetic(problem.element).pieces, []
        for name, size, copied in zip(
            "ab", problem.operand_bytes, self._copied(problem), strict=False
        ):
            if pieces > 1 and name not in self.raw_operands:
                moved.append(size + size * pieces // 2)
            elif copied and (pieces == 1 or name == "a"):  # A raw B may lie anyhow.
                moved.append(2 * size)
        return [*moved, 0] if pieces > 1 else moved

    def straddles_cache_lines(self, problem: Problem) -> bool:
        return not self.needs_fallback(problem.element) and any(
            pitch % CACHE_LINE and not copied
            for pitch, copied in zip(problem.pitches, self._copied(problem), strict=True)
        )

    def prepare(self, job: Job, schedule: Schedule) -> Job:
        arithmetic = self.arithmetic(job.element)
        if arithmetic.pieces == 1:
            a = self._readable(job, schedule, job.a, job.m, self.block[0])
            b = self._readable(job, schedule, job.b.transposed, job.n, self.block[1]).transposed
            return replace(job, a=a, b=b)
        guard = Guard(schedule.allocate_flag(), raised=False, late=bool(self.raw_operands))
        guarded = replace(job, guard=guard)
        if self.mode == "high":
            return split_scaled(guarded, schedule)
        if self.raw_operands:
            guarded = replace(guarded, a=self._readable(job, schedule, job.a, job.m, self.block[0]))
        # Prepared pieces are half as large again, which would slow a thin product down.
        keeps_pieces = job.b.constant and self.block[0] > _THIN_ROWS
        return split_exactly(guarded, schedule, but=self.raw_operands[: 1 if keeps_pieces else 2])

    def _a_bytes(self, element: Element) -> int:
        """In one stage. Raw float32 takes the room of two pieces."""
        pieces = 2 if self.raw_operands else self.arithmetic(element).pieces
        return pieces * self.block[0] * LINE_BYTES

    def _copied(self, problem: Problem) -> tuple[bool, bool]:
        """Whether a dense A and a dense B are copied before the kernel reads them."""
        a, b = (
            pitch % ALIGNMENT > 0 or not self._reads(problem.element, contiguous, side)
            for pitch, contiguous, side in zip(
                problem.pitches, problem.k_contiguous, self.block, strict=True
            )
        )
        return a, b or self.copies_b(problem, problem.pitches[1])

    def _reads(self, element: Element, k_contiguous: bool, block_side: int) -> bool:
        """Whether the kernel can take an aligned operand as it lies."""
        arithmetic = self.arithmetic(element)
        # The hardware transposes only 16-bit values on their way to the tensor cores.
        return k_contiguous or (arithmetic.ptx != "tf32" and block_side % arithmetic.line == 0)

    def _readable(
        self, job: Job, schedule: Schedule, matrix: Matrix, side: int, block_side: int
    ) -> Matrix:
        """`matrix`, which is `side` by k, or a copy of it that the kernel can read."""
        as_it_lies = self._reads(job.element, matrix.order == "N", block_side)
        if as_it_lies and matrix.aligned:
            return matrix
        order = matrix.order if as_it_lies else "N"
        return repack(job, schedule, matrix, (side, job.k), job.element, order)
