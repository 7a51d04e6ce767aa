"""The kernel contract: the arguments that every family's kernel takes.

templates/shared/contract.cl.j2 is the other half.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from gemmgen.arithmetic import ceil_div
from gemmgen.codegen.expressions import Size
from gemmgen.codegen.gemm import TEMPORARIES, Form, Gemm, Guard, Matrix
from gemmgen.codegen.rendering import render
from gemmgen.codegen.schedule import Argument, Kernel, Schedule
from gemmgen.problem.epilogue import ALPHA, Epilogue
from gemmgen.problem.formats import Element

# A number that no other call has. A flag is up while it holds this, so none needs clearing.
TICKET = Argument("const ulong", "ticket", slot="ticket")


class Variant(NamedTuple):
    """All that a kernel's source may know about a product."""

    real: Element
    wide: bool
    batch_axes: int
    a: Form
    b: Form
    c: Form
    epilogue: Epilogue
    vector_forms: tuple[Form, ...]  # In the order of the epilogue's vectors.
    guard: bool | None

    @classmethod
    def of(cls, gemm: Gemm) -> "Variant":
        forms = gemm.a.form, gemm.b.form, gemm.c.form
        vectors = tuple(gemm.vectors[term.name].form for term in gemm.epilogue.vectors)
        real, guard = gemm.element.real.accumulator, gemm.guard.raised if gemm.guard else None
        return cls(real, gemm.wide, len(gemm.batch), *forms, gemm.epilogue, vectors, guard)

    @property
    def forms(self) -> dict[str, Form]:
        """Each vector's, by its term's name."""
        names = (term.name for term in self.epilogue.vectors)
        return dict(zip(names, self.vector_forms, strict=True))


def block_count(gemm: Gemm, block_m: Size, block_n: Size) -> Size:
    return ceil_div(gemm.m, block_m) * ceil_div(gemm.n, block_n) * gemm.parts * gemm.products


def gemm_kernel(
    template: str, gemm: Gemm, schedule: Schedule, extra: Iterable[Argument], /, **context: Hashable
) -> tuple[Kernel, list[Argument]]:
    """A family's kernel and its arguments, with the ints in one struct where that is faster."""
    arguments = [*gemm_arguments(gemm), *extra]
    types = ("const int",) if gemm.wide else ("const int", "const index_t")
    ints = {x.name: x.value for x in arguments if x.type in types and not x.slot}
    bundled = tuple(ints) if schedule.limits.architecture.bundles_sizes else ()
    if bundled:
        others = (x for x in arguments if x.name not in ints)
        arguments = [Argument("const Sizes", "sizes", tuple(ints.values())), *others]
    source = render(template, arguments, bundled=bundled, variant=Variant.of(gemm), **context)
    return Kernel(f"gemm_{template.partition('/')[0]}", source), arguments


def gemm_arguments(gemm: Gemm) -> list[Argument]:
    return [
        *sizes(m=gemm.m, n=gemm.n, k=gemm.k, k_part=gemm.k_part, parts=gemm.parts),
        *matrix_arguments("a", gemm.a),
        *matrix_arguments("b", gemm.b),
        *output_arguments(gemm),
        index("c_part_stride", gemm.part_stride),
    ]


def output_arguments(gemm: Gemm) -> list[Argument]:
    """The batch, C and the epilogue's terms."""
    arguments = [
        *batch_arguments(gemm.batch),
        *matrix_arguments("c", gemm.c, written=True),
    ]
    scalar = "const complex_t" if gemm.element.is_complex else "const real"
    for term in gemm.epilogue.scalars:
        one = "complex_one" if gemm.element.is_complex else "one"
        slot = one if term == ALPHA and gemm.unit_alpha else term.name
        arguments.append(Argument(scalar, term.name, slot=slot))
    for term in gemm.epilogue.vectors:
        arguments += matrix_arguments(term.name, gemm.vectors[term.name], one_row=True)
    return arguments + guard_arguments(gemm.guard)


def guard_arguments(guard: Guard | None) -> list[Argument]:
    if guard is None:
        return []
    return [
        Argument("__global ulong *", "flag", slot=guard.flag.buffer),
        Argument("const ulong", "flag_offset", guard.flag.offset),
        TICKET,
    ]


def batch_arguments(batch: tuple[Size, ...]) -> list[Argument]:
    # The first axis needs no size: it is whatever the others leave over.
    return sizes(**{f"batch_size{axis}": size for axis, size in enumerate(batch) if axis})


def matrix_arguments(
    name: str, matrix: Matrix, *, written: bool = False, one_row: bool = False
) -> list[Argument]:
    pointer = f"{'' if written else 'const '}__global {matrix.element.storage} *restrict"
    arguments = [Argument(pointer, name, slot=matrix.buffer)]
    if matrix.buffer in TEMPORARIES:
        arguments.append(index(f"{name}_offset", matrix.offset))
    else:
        arguments.append(
            Argument("const index_t", f"{name}_offset", slot=f"{matrix.buffer}_offset")
        )
    if matrix.order != "T" and not one_row:
        arguments.append(index(f"{name}_row_stride", matrix.row_stride))
    if matrix.order != "N":
        arguments.append(index(f"{name}_column_stride", matrix.column_stride))
    for axis, stride in enumerate(matrix.batch_strides):
        arguments.append(index(f"{name}_batch_stride{axis}", stride))
    if matrix.piece_stride is not None:
        arguments.append(index(f"{name}_piece_stride", matrix.piece_stride))
    return arguments


def sizes(**values: Size) -> list[Argument]:
    return [Argument("const int", name, value) for name, value in values.items()]


def index(name: str, value: Size) -> Argument:
    return Argument("const index_t", name, value)
