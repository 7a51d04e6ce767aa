"""Small, awkward products that need the same kernels as a given job."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmgen.arithmetic import round_up
from gemmgen.codegen.gemm import ALIGNMENT, Job, Matrix
from gemmgen.codegen.profile import Profile
from gemmgen.problem.formats import FLOATS

_GUARD_ELEMENTS = 64
_LONGEST_SIDE = 1201
_LONGEST_K = 2399


@dataclass(frozen=True)
class Storage:
    """A matrix inside poisoned memory, which a kernel must neither use nor change."""

    memory: NDArray[Any]
    offset: int
    matrix: Matrix
    shape: tuple[int, ...]

    def view(self, memory: NDArray[Any] | None = None) -> NDArray[Any]:
        memory = self.memory if memory is None else memory
        matrix, size = self.matrix, memory.itemsize
        strides = (*matrix.batch_strides, matrix.row_stride, matrix.column_stride)
        raw = memory.view(np.uint8)
        return np.ndarray(
            self.shape, memory.dtype, raw, self.offset * size, [stride * size for stride in strides]
        )


@dataclass(frozen=True)
class Probe:
    job: Job
    storage: dict[str, Storage]  # By buffer.
    exact: bool  # The values are small integers, so no sum is rounded.


def probes(profile: Profile, job: Job, with_infinity: bool) -> list[Probe]:
    block_m, block_n = profile.block
    step = profile.k_step(job.element.real)
    every_stage_twice = (2 * profile.pipeline_depth + 1) * step * min(profile.split_k, 3)
    cases = [
        ((2 * block_m + 3, block_n + block_n // 2 + 1, every_stage_twice + 3), 1, "integers"),
        ((9 * block_m + 1, block_n + 2, max(step - 1, 1)), 1, "integers"),
        # Edges that cut no vector.
        ((block_m + block_m // 2, block_n + block_n // 2, 3 * step), 1, "integers"),
        ((min(max(block_m - 1, 1), 37), 2 * block_n + 5, 2 * step + 1), 2, "normal"),
    ]
    if with_infinity:
        cases.append(((67, 131, 77), 1, "infinity"))
    rng = np.random.default_rng(0)
    return [_probe(job, sizes, repeats, data, rng) for sizes, repeats, data in cases]


def _probe(
    job: Job, sizes: tuple[int, int, int], repeats: int, data: str, rng: np.random.Generator
) -> Probe:
    m, n = (min(size, _LONGEST_SIDE) for size in sizes[:2])
    k = min(sizes[2], _LONGEST_K) if job.k else 0
    batch = tuple(repeats if axis < 3 else 1 for axis in range(len(job.batch)))
    storage: dict[str, Storage] = {}

    def place(like: Matrix, rows: int, columns: int, filled: bool = True) -> Matrix:
        placed = storage[like.buffer] = _storage(like, batch, rows, columns)
        if filled:
            floating = like.element in FLOATS
            placed.view()[...] = (
                rng.standard_normal(placed.shape, np.float32)
                if data == "normal" and floating
                else rng.integers(-3 if floating else 0, 4, placed.shape, np.int8)
            )
            if like.element.is_complex:
                placed.view().imag = rng.integers(-3, 4, placed.shape, np.int8)
        return placed.matrix

    a, b = place(job.a, m, k), place(job.b, k, n)
    c = place(job.c, m, n, filled=job.epilogue.beta)
    bias = job.epilogue.bias
    if bias:
        bias = replace(bias, values=place(bias.values, 1, n if bias.axis == "column" else m))
    if data == "infinity":
        # Constants are screened apart, when they are prepared.
        for operand in [x for x in (a, b) if x.element in FLOATS and not x.constant][:1]:
            storage[operand.buffer].view()[..., 1, 1] = np.inf
    epilogue = replace(job.epilogue, bias=bias)
    small = replace(job, m=m, n=n, k=k, batch=batch, a=a, b=b, c=c, epilogue=epilogue)
    return Probe(small, storage, exact=data != "normal" and epilogue.activation in (None, "relu"))


def _storage(like: Matrix, batch: tuple[int, ...], rows: int, columns: int) -> Storage:
    """Memory of the form of `like`, with gaps; misaligned unless that form promises otherwise."""

    def padded(size: int) -> int:
        return round_up(size + 2, ALIGNMENT // like.element.size) + (not like.aligned)

    row_stride, column_stride = {
        "N": (padded(columns), 1),
        "T": (1, padded(rows)),
        "S": (padded(2 * columns), 2),
    }[like.order]
    span = padded(rows * row_stride + columns * column_stride)
    batch_strides: list[int] = []
    for size, stride in zip(reversed(batch), reversed(like.batch_strides), strict=True):
        broadcast = stride == 0 and like.buffer != "c"
        batch_strides.insert(0, 0 if broadcast else span)
        span *= 1 if broadcast else size
    matrix = replace(
        like, row_stride=row_stride, column_stride=column_stride, batch_strides=tuple(batch_strides)
    )
    offset = padded(_GUARD_ELEMENTS)
    poison = np.nan if like.element in FLOATS else 99
    memory = np.full(offset + span + _GUARD_ELEMENTS, poison, like.element.dtype)
    return Storage(memory, offset, matrix, (*batch, rows, columns))
