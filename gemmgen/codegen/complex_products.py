"""Complex products as real ones.

Each row of A and each column of B becomes two real ones, its real and its imaginary parts. One
real product then holds all four partial products of every value, and a last pass combines them.
"""

import math
from dataclasses import replace

from gemmgen.codegen import contract
from gemmgen.codegen.gemm import Epilogue, Job, Matrix
from gemmgen.codegen.passes import distinct_batch, render_copy
from gemmgen.codegen.rendering import render
from gemmgen.codegen.schedule import Kernel, Schedule


def as_real(job: Job, schedule: Schedule) -> tuple[Job | None, Job]:
    """The real product, unless k is zero; and `job` with its bias as two real lines."""
    if bias := job.epilogue.bias:
        length = job.n if bias.axis == "column" else job.m
        bias = replace(bias, values=_apart(job, schedule, bias.values, 1, length, along_k=True))
        job = replace(job, epilogue=replace(job.epilogue, bias=bias))
    if job.k == 0:
        return None, job
    a = _apart(job, schedule, job.a, job.m, job.k, along_k=job.a.order != "T")
    b = _apart(job, schedule, job.b.transposed, job.n, job.k, along_k=job.b.order == "T")
    m, n, element = 2 * job.m, 2 * job.n, job.element.real
    sums, _ = schedule.allocate(element, job.batch, m, n)
    real = replace(job, m=m, n=n, element=element, a=a, b=b.transposed, c=sums, epilogue=Epilogue())
    return real, job


def finish(job: Job, schedule: Schedule, real: Job | None) -> None:
    arguments = contract.sizes(m=job.m, n=job.n, products=job.products)
    if real:
        arguments += contract.matrix_arguments("sums", real.c, job.wide)
    arguments += contract.output_arguments(job)
    if bias := job.epilogue.bias:
        arguments.append(contract.index("bias_row_stride", bias.values.row_stride, job.wide))
    variant = contract.Variant.of(replace(job, a=job.c, b=job.c))
    text = render("passes/complex_finish", arguments, variant=variant, summed=bool(real))
    schedule.add_helper(Kernel("complex_finish", text), arguments, job.products * job.m * job.n)


def _apart(
    job: Job, schedule: Schedule, source: Matrix, lines: int, length: int, along_k: bool
) -> Matrix:
    """`source`, which is `lines` by `length`, as twice as many real lines."""
    schedule, real = schedule.for_passes_over(source), job.element.real
    batch = distinct_batch(job, source)
    if along_k:
        target, _ = schedule.allocate(real, batch, 2 * lines, length)
    else:
        target = schedule.allocate(real, batch, length, 2 * lines)[0].transposed
    arguments = [
        *contract.sizes(lines=lines, length=length, products=math.prod(batch)),
        *contract.batch_arguments(batch),
        *contract.matrix_arguments("source", source, job.wide),
        *contract.matrix_arguments("target", target, job.wide, written=True),
    ]
    text = render_copy(
        "passes/complex_apart", job, source, arguments, target=target.form, real=real
    )
    schedule.add_helper(Kernel("complex_apart", text), arguments, math.prod(batch) * lines * length)
    return target
