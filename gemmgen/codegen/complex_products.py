"""Complex products as real ones.

Each row of A and each column of B becomes two real ones, one for each component. One real
product then holds the four sums that make up each value, and a last pass combines them.
"""

import math
from dataclasses import replace

from gemmgen.codegen import contract
from gemmgen.codegen.expressions import Size
from gemmgen.codegen.gemm import Gemm, Matrix
from gemmgen.codegen.passes import copy_arguments, distinct_batch, render_copy
from gemmgen.codegen.rendering import render
from gemmgen.codegen.schedule import Kernel, Schedule
from gemmgen.problem.epilogue import Epilogue

# The bytes of the real copies and sums, for each byte of the complex operand.
WORKSPACE = {"a": 1, "b": 1, "c": 2}


def as_real(gemm: Gemm, schedule: Schedule, no_product: bool) -> tuple[Gemm | None, Gemm]:
    """The real product, if there is one; and `gemm` with each vector as two real lines."""
    vectors = {}
    for term in gemm.epilogue.vectors:
        length = gemm.n if term.takes == "column" else gemm.m
        values = gemm.vectors[term.name]
        vectors[term.name] = _apart(gemm, schedule, values, 1, length, along_k=True)
    gemm = replace(gemm, vectors=vectors)
    if no_product:
        return None, gemm
    a = _apart(gemm, schedule, gemm.a, gemm.m, gemm.k, along_k=gemm.a.order != "T")
    b = _apart(gemm, schedule, gemm.b.transposed, gemm.n, gemm.k, along_k=gemm.b.order == "T")
    m, n, element = 2 * gemm.m, 2 * gemm.n, gemm.element.real
    sums, _ = schedule.allocate(element, gemm.batch, m, n)
    real = replace(gemm, m=m, n=n, element=element, a=a, b=b.transposed, c=sums)
    return replace(real, epilogue=Epilogue(), unit_alpha=True), gemm


def finish(gemm: Gemm, schedule: Schedule, real: Gemm | None) -> None:
    arguments = contract.sizes(m=gemm.m, n=gemm.n, products=gemm.products)
    if real:
        arguments += contract.matrix_arguments("sums", real.c)
    arguments += contract.output_arguments(gemm)
    arguments += [
        contract.index(f"{name}_row_stride", x.row_stride) for name, x in gemm.vectors.items()
    ]
    context = contract.output_context(gemm)
    text = render("passes/complex_finish", arguments, summed=bool(real), **context)
    schedule.add_pass(Kernel("complex_finish", text), arguments, gemm.products * gemm.m * gemm.n)


def _apart(
    gemm: Gemm, schedule: Schedule, source: Matrix, lines: Size, length: Size, along_k: bool
) -> Matrix:
    """`source`, which is `lines` by `length`, as twice as many real lines."""
    schedule, real = schedule.for_passes_over(source), gemm.element.real
    batch = distinct_batch(gemm, source)
    if along_k:
        target, _ = schedule.allocate(real, batch, 2 * lines, length)
    else:
        target = schedule.allocate(real, batch, length, 2 * lines)[0].transposed
    arguments = copy_arguments(gemm, source, target, (lines, length))
    text = render_copy("passes/complex_apart", gemm, source, arguments, target=target.form)
    schedule.add_pass(Kernel("complex_apart", text), arguments, math.prod(batch) * lines * length)
    return target
