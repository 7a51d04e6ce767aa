"""The kernel contract: the arguments that every family's kernel takes.

templates/shared/contract.cl.j2 is the other half.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from gemmgen.arithmetic import ceil_div
from gemmgen.codegen import watchdog
from gemmgen.codegen.gemm import TEMPORARIES, Form, Guard, Job, Matrix
from gemmgen.codegen.profile import Profile
from gemmgen.codegen.rendering import render
from gemmgen.codegen.schedule import Argument, Kernel, Launch, Schedule
from gemmgen.device.limits import Limits
from gemmgen.problem.formats import Element

# A number that no other call has. A flag is up while it holds this, so none needs clearing.
TICKET = Argument("const ulong", "ticket", slot="ticket")


@dataclass(frozen=True)
class VectorForm:
    name: str
    axis: str
    form: Form


@dataclass(frozen=True, kw_only=True)
class Variant:
    """All that a kernel's source may know about a job."""

    real: Element
    wide: bool
    batch_axes: int
    a: Form
    b: Form
    c: Form
    beta: bool
    scales: tuple[VectorForm, ...]
    bias: VectorForm | None
    activation: str | None
    guard: bool | None

    @classmethod
    def of(cls, job: Job) -> "Variant":
        epilogue = job.epilogue
        forms = {v: VectorForm(v.name, v.axis, v.values.form) for v in epilogue.vectors}
        return cls(
            real=job.element.real.accumulator,
            wide=job.wide,
            batch_axes=len(job.batch),
            a=job.a.form,
            b=job.b.form,
            c=job.c.form,
            beta=epilogue.beta,
            scales=tuple(forms[scale] for scale in epilogue.scales),
            bias=forms[epilogue.bias] if epilogue.bias else None,
            activation=epilogue.activation,
            guard=job.guard.raised if job.guard else None,
        )

    @property
    def vectors(self) -> tuple[VectorForm, ...]:
        return (*self.scales, self.bias) if self.bias else self.scales


def block_count(job: Job, block_m: int, block_n: int) -> int:
    return ceil_div(job.m, block_m) * ceil_div(job.n, block_n) * job.parts * job.products


def add_group_per_block(
    schedule: Schedule,
    job: Job,
    profile: Profile,
    template: str,
    extra: Iterable[Argument] = (),
    /,
    **context: Hashable,
) -> None:
    """Launch a work-group for each block, in as many launches as a watchdog calls for."""
    common = [*gemm_arguments(job), *extra]

    def starting_at(block: int) -> tuple[list[Argument], tuple[str, ...]]:
        return bundle_sizes([*common, *sizes(first_block=block)], schedule.limits)

    arguments, bundled = starting_at(0)
    source = render(
        f"{template}/gemm",
        arguments,
        bundled=bundled,
        profile=replace(profile, split_k=1),
        variant=Variant.of(job),
        **context,
    )
    kernel, local_size = Kernel(f"gemm_{template}", source), profile.local_size
    blocks = block_count(job, *profile.block)
    at_once = watchdog.blocks_in_a_launch(
        profile, job.element, job.k_part or job.k, schedule.limits
    )
    for first in range(0, blocks, at_once):
        global_size = (min(at_once, blocks - first) * local_size[0], *local_size[1:])
        own = tuple(starting_at(first)[0])
        schedule.launches.append(Launch(kernel, own, global_size, local_size))


def bundle_sizes(
    arguments: list[Argument], limits: Limits
) -> tuple[list[Argument], tuple[str, ...]]:
    """With the constant ints as one struct, and their names.

    Each argument slows NVIDIA's launch. Older and other drivers are not trusted with a struct.
    """
    if limits.nvidia_sm < 80:
        return arguments, ()
    ints = {x.name: x.value for x in arguments if isinstance(x.value, np.int32)}
    struct = Argument("const Sizes", "sizes", np.array([*ints.values()]).tobytes())
    return [struct, *(x for x in arguments if x.name not in ints)], tuple(ints)


def gemm_arguments(job: Job) -> list[Argument]:
    return [
        *sizes(m=job.m, n=job.n, k=job.k, k_part=job.k_part or job.k, parts=job.parts),
        *matrix_arguments("a", job.a, job.wide),
        *matrix_arguments("b", job.b, job.wide),
        *output_arguments(job),
        index("c_part_stride", job.part_stride, job.wide),
    ]


def output_arguments(job: Job) -> list[Argument]:
    """The batch, C and the epilogue's terms."""
    arguments = [
        *batch_arguments(job.batch),
        *matrix_arguments("c", job.c, job.wide, written=True),
    ]
    scalar = "const complex_t" if job.element.is_complex else "const real"
    if job.epilogue.alpha:
        arguments.append(Argument(scalar, "alpha", slot="alpha"))
    else:
        arguments.append(Argument(scalar, "alpha", job.element.accumulator.dtype.type(1)))
    if job.epilogue.beta:
        arguments.append(Argument(scalar, "beta", slot="beta"))
    for vector in job.epilogue.vectors:
        arguments += matrix_arguments(vector.name, vector.values, job.wide, one_row=True)
    return arguments + guard_arguments(job.guard)


def guard_arguments(guard: Guard | None) -> list[Argument]:
    if guard is None:
        return []
    return [
        Argument("__global ulong *", "flag", slot=guard.flag.buffer),
        Argument("const ulong", "flag_offset", np.uint64(guard.flag.offset)),
        TICKET,
    ]


def batch_arguments(batch: tuple[int, ...]) -> list[Argument]:
    # The first axis needs no size: it is whatever the others leave over.
    return sizes(**{f"batch_size{axis}": size for axis, size in enumerate(batch) if axis})


def matrix_arguments(
    name: str, matrix: Matrix, wide: bool, *, written: bool = False, one_row: bool = False
) -> list[Argument]:
    pointer = f"{'' if written else 'const '}__global {matrix.element.storage} *restrict"
    arguments = [Argument(pointer, name, slot=matrix.buffer)]
    if matrix.buffer in TEMPORARIES:
        arguments.append(index(f"{name}_offset", matrix.offset, wide))
    else:
        arguments.append(
            Argument("const index_t", f"{name}_offset", slot=f"{matrix.buffer}_offset")
        )
    if matrix.order != "T" and not one_row:
        arguments.append(index(f"{name}_row_stride", matrix.row_stride, wide))
    if matrix.order != "N":
        arguments.append(index(f"{name}_column_stride", matrix.column_stride, wide))
    for axis, stride in enumerate(matrix.batch_strides):
        arguments.append(index(f"{name}_batch_stride{axis}", stride, wide))
    if matrix.piece_stride:
        arguments.append(index(f"{name}_piece_stride", matrix.piece_stride, wide))
    return arguments


def sizes(**values: int) -> list[Argument]:
    return [Argument("const int", name, np.int32(value)) for name, value in values.items()]


def index(name: str, value: int, wide: bool) -> Argument:
    # A schedule whose temporaries overflow a narrow index is made again, wide, before it runs.
    return Argument("const index_t", name, np.int64(value).astype(np.int64 if wide else np.int32))
