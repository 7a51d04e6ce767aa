"""The packed family, for CPUs: a micro-kernel in wide registers under cache-sized blocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from gemmgen.arithmetic import ceil_div, floor_power_of_two, round_up
from gemmgen.codegen import contract
from gemmgen.codegen.gemm import Job, Matrix
from gemmgen.codegen.passes import copy_arguments, distinct_batch, render_copy
from gemmgen.codegen.profile import Profile, Refusal, Space, between, one_of
from gemmgen.codegen.rendering import render
from gemmgen.codegen.schedule import Argument, Kernel, Launch, Schedule
from gemmgen.device.limits import KIB, Limits
from gemmgen.problem.formats import Element
from gemmgen.problem.shapes import Problem

# A runtime deals work-groups to its threads in uneven lots, so there are spare ones, and those
# that start first take the blocks from a shared counter.
_GROUPS_A_CORE = 3
_WORTH_A_SECOND_CORE = 50_000  # Multiply-adds.
_STRIPS_IN_A_CHUNK = 16  # Of A, packed at a time.


@dataclass(frozen=True, kw_only=True)
class Packed(Profile):
    family: ClassVar[str] = "packed"
    rank: ClassVar[int] = 1
    load_cost: ClassVar[float] = 0  # Its loads issue beside the multiply-adds.

    tile_m: int = between(1, 32, default=6)
    tile_vectors: int = between(1, 16, default=2)
    vector: int = one_of(2, 4, 8, 16, default=4)
    block_m: int = between(1, 16384, default=1024)
    block_n: int = between(1, 16384, default=256)
    block_k: int = between(1, 8192, default=256)
    unroll_k: int = between(1, 16, default=1)
    pack_a: int = between(0, 1, default=0)
    pack_b: int = between(0, 1, default=1)
    prefetch: int = between(0, 1, default=0)
    dots: int = between(0, 1, default=0)

    @classmethod
    def suits(cls, problem: Problem, limits: Limits) -> bool:
        return limits.kind == "cpu" and limits.opencl >= (1, 1)

    @classmethod
    def space(cls, problem: Problem, limits: Limits) -> Space:
        native = _native_vector(problem.element, limits)
        return {
            "tile_m": (1, 2, 3, 4, 5, 6, 8, 12),
            "tile_vectors": (1, 2, 3, 4, 5, 6, 8),
            "vector": (max(native // 2, 2), native),
            "block_m": (64, 128, 256, 512, 1024, 2048, 4096),
            "block_n": (32, 64, 128, 192, 256, 384, 512, 1024, 2048, 4096),
            "block_k": (8, 16, 32, 64, 128, 256, 384, 512, 1024, 2048),
            "unroll_k": (1, 2, 4),
            "pack_a": (0, 1),
            "pack_b": (0, 1),
            "prefetch": (0, 1),
            "dots": (0, 1) if problem.layout == "NT" else (0,),
        }

    @classmethod
    def defaults(cls, problem: Problem, limits: Limits) -> Iterator[Self]:
        vector, shape = _native_vector(problem.element, limits), problem.shape
        # AVX2 has 16 registers. AVX-512 has 32, as has NEON, whose vectors hold 4 floats.
        roomy = limits.vector_width >= 16 or limits.vector_width == 4
        across = 4 if roomy else 2
        # Half of a core's own cache holds the packed B. Drivers report that cache or the last.
        panel_bytes = 512 * KIB if limits.vector_width >= 16 else 128 * KIB
        panel_bytes = min(panel_bytes, max(limits.cache_bytes // 2, 64 * KIB))
        # A transposed A is packed again for every block of columns, so those are made wider.
        block_k = 512 if panel_bytes > 128 * KIB and problem.layout[0] == "N" else 256
        block_n = panel_bytes // (block_k * problem.element.accumulator.size)
        base = cls(tile_vectors=across, vector=vector, block_k=block_k, block_n=block_n)
        base = replace(base, pack_a=int(problem.layout[0] == "T"))
        if shape.m <= 32 and problem.layout == "NT":
            rows = min(shape.m, across)
            yield replace(base, dots=1, tile_m=rows, tile_vectors=6 if roomy else 4).simplified()
        elif shape.m <= 6 and problem.layout[1] == "N":
            # B is read once, so it streams by in a few long rows.
            yield replace(base, tile_m=shape.m, pack_b=0, block_k=16, block_n=4096, prefetch=0)
        else:
            yield base
            yield replace(base, tile_m=4, tile_vectors=3 * across // 2)
            if roomy:
                yield replace(base, tile_m=8, tile_vectors=3)

    @property
    def tile_n(self) -> int:
        return self.tile_vectors * (1 if self.dots else self.vector)

    @property
    def block(self) -> tuple[int, int]:
        return self.tile_m, self.tile_n

    def k_step(self, element: Element) -> int:
        return self.vector

    @property
    def local_size(self) -> tuple[int, ...]:
        return (1,)

    def local_bytes(self, element: Element) -> int:
        return 0

    def private_bytes(self, element: Element) -> int:
        vectors = (self.tile_m + 1) * self.tile_vectors + 1
        return vectors * self.vector * element.accumulator.size

    def own_refusals(self, problem: Problem, limits: Limits) -> Iterator[Refusal]:
        if limits.opencl < (1, 1):
            yield Refusal("atomics", "OpenCL 1.1", "OpenCL 1.0")
        if self.dots and problem.layout != "NT":
            yield Refusal("dots", "k contiguous in A and B (NT)", f"layout {problem.layout}")

    def is_outgrown_by(self, problem: Problem) -> bool:
        """Far-apart rows of an unpacked B push each other out of the cache, for each strip of A."""
        unpacked = not self.pack_b and problem.layout[1] == "N"
        return unpacked and problem.shape.m >= 192 and problem.shape.n >= 1024

    def simplified(self) -> Self:
        if self.dots:
            return replace(self, pack_a=0, pack_b=0, prefetch=0, block_k=8, unroll_k=1)
        return self

    def add_launches(self, job: Job, schedule: Schedule) -> None:
        # Blocks start anywhere in a row, so its alignment promises nothing.
        job = replace(job, a=replace(job.a, aligned=False), b=replace(job.b, aligned=False))
        cores, real = schedule.limits.compute_units, job.element.accumulator
        block_m, block_n, block_k = self._fitted_blocks(job, schedule)
        blocks = contract.block_count(job, block_m, block_n)
        groups = 1 if blocks == 1 else _GROUPS_A_CORE * cores
        # The micro-kernel reads only sums' own type, and B only along n.
        pack_a = bool(self.pack_a) or job.element != real
        pack_b = bool(self.pack_b) or job.element != real or job.b.order == "T"
        in_panels = pack_b and job.b.constant and not self.dots
        if in_panels:
            job, pack_b = replace(job, b=self._panels(job, schedule)), False
        chunk_m = _STRIPS_IN_A_CHUNK * self.tile_m
        b_values = block_k * (block_n if pack_b else self.tile_n)
        a_values = round_up(block_k * chunk_m * pack_a + 16, 16)
        sums = block_m * block_n if block_k < (job.k_part or job.k) else self.tile_m * self.tile_n
        values = 1 if self.dots else round_up(b_values, 16) + a_values + sums
        scratch, _ = schedule.allocate(real, (1,), groups, values)
        arguments = [
            *contract.gemm_arguments(job),
            *contract.sizes(blocks=blocks, block_m=block_m, block_n=block_n),
            Argument("volatile __global uint *", "counter", slot="counter"),
        ]
        if not self.dots:
            arguments += [
                *contract.sizes(
                    block_k=block_k, b_values=round_up(b_values, 16), a_values=a_values
                ),
                *contract.matrix_arguments(
                    "scratch", replace(scratch, batch_strides=()), job.wide, written=True
                ),
            ]
        # Block sizes are arguments, so searching them costs no build.
        shown = replace(self, block_m=1, block_n=1, block_k=1, split_k=1)
        source = render(
            "packed/dots" if self.dots else "packed/gemm",
            arguments,
            profile=replace(shown, pack_a=int(pack_a), pack_b=int(pack_b)),
            variant=contract.Variant.of(job),
            chunk_m=chunk_m,
            in_panels=in_panels,
        )
        kernel = Kernel("gemm_packed", source)
        schedule.launches.append(Launch(kernel, tuple(arguments), (groups,), self.local_size))

    def _panels(self, job: Job, schedule: Schedule) -> Matrix:
        """A constant B, packed by a pass. Each row of the result is a panel."""
        real, count = job.element.accumulator, ceil_div(job.n, self.tile_n)
        once, batch = schedule.for_passes_over(job.b), distinct_batch(job, job.b)
        panels, _ = once.allocate(real, batch, count, job.k * self.tile_n)
        arguments = copy_arguments(job, job.b, panels, (job.k, job.n), count)
        sizes = {"width": self.vector, "tile_n": self.tile_n}
        source = render_copy("packed/weights", job, job.b, arguments, real=real, **sizes)
        items = (math.prod(batch) * count,)
        once.launches.append(Launch(Kernel("pack", source), tuple(arguments), items, (1,)))
        return replace(panels, aligned=False)

    def _fitted_blocks(self, job: Job, schedule: Schedule) -> tuple[int, int, int]:
        """Equal blocks no larger than the profile's, and enough of them to share out evenly."""
        cores, k = schedule.limits.compute_units, job.k_part or job.k
        tiles_m, tiles_n = ceil_div(job.m, self.tile_m), ceil_div(job.n, self.tile_n)
        down = ceil_div(tiles_m, ceil_div(self.block_m, self.tile_m))
        across = ceil_div(tiles_n, ceil_div(self.block_n, self.tile_n))
        others = job.parts * job.products
        if schedule.probing:
            return 2 * self.tile_m, self.tile_n * (1 + self.pack_b), min(k, self.vector + 1)

        def cost(cuts: tuple[int, int]) -> float:
            rows, columns = ceil_div(tiles_m, cuts[0]), ceil_div(tiles_n, cuts[1])
            blocks = ceil_div(tiles_m, rows) * ceil_div(tiles_n, columns) * others
            turns = blocks / cores + 1 / 4 if blocks > 8 * cores else ceil_div(blocks, cores)
            # Fetching a row of A or a column of B costs about as much as 12 or 24 uses of it.
            return turns * (rows * self.tile_m + 24) * (columns * self.tile_n + 12)

        more = [*range(8), *(cores * n // 8 for n in range(2, 9))]
        if job.m * job.n * k * others > _WORTH_A_SECOND_CORE:
            down, across = min(((down + i, across + j) for i in more for j in more), key=cost)
        block_k = round_up(ceil_div(k, ceil_div(k, self.block_k)), min(self.vector, self.block_k))
        return (
            ceil_div(tiles_m, down) * self.tile_m,
            ceil_div(tiles_n, across) * self.tile_n,
            block_k,
        )


def _native_vector(element: Element, limits: Limits) -> int:
    floats = min(max(floor_power_of_two(limits.vector_width), 4), 16)
    return floats * 4 // element.accumulator.size
