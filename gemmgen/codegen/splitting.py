"""Passes that write float32 operands as sums of 16-bit pieces.

They raise the job's flag on a value that the pieces cannot carry.
"""

import math
from dataclasses import replace

from gemmgen.arithmetic import ceil_div
from gemmgen.codegen import contract
from gemmgen.codegen.gemm import Job, Matrix, Vector
from gemmgen.codegen.passes import copy_arguments, distinct_batch, render_copy
from gemmgen.codegen.schedule import Argument, Kernel, Launch, Schedule
from gemmgen.problem.formats import BFLOAT16, FLOAT16, FLOAT32, UINT16, Element

_RUN = 8  # The values that fill one 16-byte store.
# Work-items across and down a scaling work-group, which reads whole rows or a strip of columns.
_ALONG_ROWS = 64, 2
_DOWN_COLUMNS = 4, 256


def split_exactly(job: Job, schedule: Schedule, but: str) -> Job:
    """Three bfloat16 pieces hold all 24 bits. The operands named in `but` stay as they are."""

    def split(source: Matrix, rows: int, columns: int) -> Matrix:
        if source.order == "T":
            return split(source.transposed, columns, rows).transposed
        batch, runs = distinct_batch(job, source), ceil_div(columns, _RUN)
        owner = schedule.for_passes_over(source)
        target, arguments = _pieces(job, owner, source, (rows, columns), BFLOAT16, 3)
        text = render_copy("passes/split_exactly", job, source, arguments, real=FLOAT32)
        owner.add_helper(Kernel("split", text), arguments, math.prod(batch) * rows * runs)
        return target

    a = job.a if "a" in but else split(job.a, job.m, job.k)
    b = job.b if "b" in but else split(job.b, job.k, job.n)
    return replace(job, a=a, b=b)


def split_scaled(job: Job, schedule: Schedule) -> Job:
    """Two float16 pieces hold 22 bits, once each row of A and column of B is scaled into range."""

    def split(source: Matrix, side: int) -> tuple[Matrix, Matrix]:
        per_row = source.order == "N"
        stored, shape = (source, (side, job.k)) if per_row else (source.transposed, (job.k, side))
        batch = distinct_batch(job, source)
        owner = schedule.for_passes_over(source)
        target, arguments = _pieces(job, owner, stored, shape, FLOAT16, 2)
        scales, _ = owner.allocate(FLOAT32, batch, 1, side)
        arguments += contract.matrix_arguments(
            "scales", scales, job.wide, written=True, one_row=True
        )
        across, down = _ALONG_ROWS if per_row else _DOWN_COLUMNS
        owned = down if per_row else across * _RUN
        grid = {"per_row": per_row, "across": across, "down": down}
        text = render_copy("passes/split_scaled", job, stored, arguments, real=FLOAT32, **grid)
        items = across * down
        size = math.prod(batch) * ceil_div(side, owned) * items
        owner.launches.append(Launch(Kernel("split", text), tuple(arguments), (size,), (items,)))
        return target if per_row else target.transposed, scales

    a, row_scales = split(job.a, job.m)
    b, column_scales = split(job.b.transposed, job.n)
    scales = (
        Vector("row_scales", "row", row_scales),
        Vector("column_scales", "column", column_scales),
    )
    return replace(job, a=a, b=b.transposed, epilogue=replace(job.epilogue, scales=scales))


def _pieces(
    job: Job, schedule: Schedule, source: Matrix, shape: tuple[int, int], piece: Element, count: int
) -> tuple[Matrix, list[Argument]]:
    batch = distinct_batch(job, source)
    first, stride = schedule.allocate(piece, batch, *shape, copies=count)
    target = replace(first, piece_stride=stride)
    runs = ceil_div(shape[1], _RUN)
    arguments = copy_arguments(job, source, replace(target, element=UINT16), shape, runs)
    assert job.guard
    # Every schedule that has a flag for constants allocates it first.
    flag = (
        replace(job.guard.flag, buffer="prepared", offset=0) if source.constant else job.guard.flag
    )
    return target, arguments + contract.guard_arguments(replace(job.guard, flag=flag))
