"""The packed family, for CPUs: a micro-kernel in wide registers under cache-sized blocks."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from gemmgen.arithmetic import ceil_div, floor_power_of_two, round_up
from gemmgen.codegen import contract
from gemmgen.codegen.expressions import Size, select, smaller
from gemmgen.codegen.gemm import Gemm, Matrix
from gemmgen.codegen.passes import copy_arguments, distinct_batch, render_copy
from gemmgen.codegen.profile import Profile, Refusal, Space, between, one_of
from gemmgen.codegen.resources import Resources
from gemmgen.codegen.schedule import Argument, Kernel, Launch, Schedule
from gemmgen.device.architectures import KIB
from gemmgen.device.limits import Limits
from gemmgen.problem.formats import Element
from gemmgen.problem.shapes import Kind, Problem

# A runtime deals work-groups to its threads in uneven lots, so spare work-groups are launched,
# and those that start first take the blocks from a shared counter.
_GROUPS_A_CORE = 3
_WORTH_A_SECOND_CORE = 50_000  # Multiply-adds.
_STRIPS_IN_A_CHUNK = 16  # The strips of A that are packed at a time.


@dataclass(frozen=True, kw_only=True)
class Packed(Profile):
    family: ClassVar[str] = "packed"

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
    def suits(cls, kind: Kind, limits: Limits) -> bool:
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
    def defaults(cls, kind: Kind, limits: Limits) -> Iterator[Self]:
        vector = _native_vector(kind.element, limits)
        # AVX2 has 16 registers. AVX-512 has 32, as has NEON, whose vectors hold 4 floats.
        roomy = limits.vector_width >= 16 or limits.vector_width == 4
        across = 4 if roomy else 2
        # Half of a core's own cache holds the packed B. Drivers report that cache or the last.
        panel_bytes = 512 * KIB if limits.vector_width >= 16 else 128 * KIB
        panel_bytes = min(panel_bytes, max(limits.cache_bytes // 2, 64 * KIB))
        # A transposed A is packed again for every block of columns, so those are made wider.
        block_k = 512 if panel_bytes > 128 * KIB and kind.layout[0] == "N" else 256
        block_n = panel_bytes // (block_k * kind.element.accumulator.size)
        base = cls(tile_vectors=across, vector=vector, block_k=block_k, block_n=block_n)
        base = replace(base, pack_a=int(kind.layout[0] == "T"))
        yield base
        yield replace(base, tile_m=4, tile_vectors=3 * across // 2)
        if roomy:
            yield replace(base, tile_m=8, tile_vectors=3)
        for rows in range(1, 7):  # Thin products.
            if kind.layout == "NT" and rows <= across:
                dots = replace(base, dots=1, tile_m=rows, tile_vectors=6 if roomy else 4)
                yield dots.simplified()
            elif kind.layout[1] == "N":
                # B is read once, so it streams by in a few long rows.
                yield replace(base, tile_m=rows, pack_b=0, block_k=16, block_n=4096, prefetch=0)

    @property
    def tile_n(self) -> int:
        return self.tile_vectors * (1 if self.dots else self.vector)

    def resources(self, element: Element, layout: str = "NN") -> Resources:
        real, packs = element.accumulator.size, self._packs(element, layout[1])
        registers = (self.tile_m + 1) * self.tile_vectors + 1
        return Resources(
            (self.tile_m, self.tile_n),
            self.vector,
            local_size=(1,),
            local_bytes=0,
            private_bytes=registers * self.vector * real,
            # A value of A is broadcast, which takes as long as loading a whole vector.
            loaded_bytes=real * (self.tile_m * (1 if self.dots else self.vector) + self.tile_n),
            instruction=element.multiply_add,
            k_slices=self.vector if self.dots else 1,
            k_in_registers=math.inf if self.dots else self.block_k,
            packs=packs,
            far_bytes=0 if self.dots or "b" in packs else real * self.tile_n,
        )

    def own_refusals(self, kind: Kind, limits: Limits) -> Iterator[Refusal]:
        if limits.opencl < (1, 1):
            yield Refusal("atomics", "OpenCL 1.1", "OpenCL 1.0")
        if self.dots and kind.layout != "NT":
            yield Refusal("dots", "k contiguous in A and B (NT)", f"layout {kind.layout}")

    def simplified(self) -> Self:
        if self.dots:
            return replace(self, pack_a=0, pack_b=0, prefetch=0, block_k=8, unroll_k=1)
        return self

    def add_launches(self, gemm: Gemm, schedule: Schedule) -> None:
        # Blocks start anywhere in a row, so loads cannot rely on the row's alignment.
        gemm = replace(gemm, a=replace(gemm.a, aligned=False), b=replace(gemm.b, aligned=False))
        block_m, block_n, block_k = self._fitted_blocks(gemm, schedule)
        blocks = contract.block_count(gemm, block_m, block_n)
        groups = select(blocks > 1, _GROUPS_A_CORE * schedule.limits.compute_units, 1)
        packs = self._packs(gemm.element, gemm.b.order)
        pack_a, pack_b = "a" in packs, "b" in packs
        if in_panels := pack_b and gemm.b.constant:
            gemm, pack_b = replace(gemm, b=self._panels(gemm, schedule)), False
        chunk_m, schedule.counters = _STRIPS_IN_A_CHUNK * self.tile_m, 1
        extra = contract.sizes(blocks=blocks, block_m=block_m, block_n=block_n)
        extra.append(Argument("volatile __global uint *", "counter", slot="counter"))
        if not self.dots:
            b_values = round_up(block_k * (block_n if pack_b else self.tile_n), 16)
            a_values = round_up(block_k * chunk_m * pack_a + 16, 16)
            sums = select(block_k < gemm.k_part, block_m * block_n, self.tile_m * self.tile_n)
            values = b_values + a_values + sums
            scratch, _ = schedule.allocate(gemm.element.accumulator, (1,), groups, values)
            extra += contract.sizes(block_k=block_k, b_values=b_values, a_values=a_values)
            scratch = replace(scratch, batch_strides=())
            extra += contract.matrix_arguments("scratch", scratch, written=True)
        # Block sizes are arguments, so searching them costs no build.
        shown = replace(
            self, block_m=1, block_n=1, block_k=1, pack_a=int(pack_a), pack_b=int(pack_b)
        )
        template = "packed/dots" if self.dots else "packed/gemm"
        context = {"profile": shown, "chunk_m": chunk_m, "in_panels": in_panels}
        context["width"] = self.vector
        kernel, arguments = contract.gemm_kernel(template, gemm, schedule, extra, **context)
        schedule.launches.append(Launch(kernel, arguments, groups, (1,)))

    def _packs(self, element: Element, b_order: str) -> str:
        """The operands to pack. The micro-kernel reads only the sums' type, and B only along n."""
        narrow = element != element.accumulator
        a, b = self.pack_a or narrow, self.pack_b or narrow or b_order == "T"
        return "" if self.dots else "a" * bool(a) + "b" * bool(b)

    def _panels(self, gemm: Gemm, schedule: Schedule) -> Matrix:
        """A constant B, packed by a pass. Each row of the result is a panel."""
        real, count = gemm.element.accumulator, ceil_div(gemm.n, self.tile_n)
        once, batch = schedule.for_passes_over(gemm.b), distinct_batch(gemm, gemm.b)
        panels, _ = once.allocate(real, batch, count, gemm.k * self.tile_n)
        arguments = copy_arguments(gemm, gemm.b, panels, (gemm.k, gemm.n), panels=count)
        sizes = {"width": self.vector, "tile_n": self.tile_n}
        source = render_copy("packed/weights", gemm, gemm.b, arguments, **sizes)
        items = math.prod(batch) * count
        once.launches.append(Launch(Kernel("pack", source), arguments, items, (1,)))
        return replace(panels, aligned=False)

    def _fitted_blocks(self, gemm: Gemm, schedule: Schedule) -> tuple[Size, Size, Size]:
        """Equal blocks no larger than the profile's, and enough of them to share out evenly."""
        cores, k, others = schedule.limits.compute_units, gemm.k_part, gemm.parts * gemm.products
        if schedule.probing:
            return 2 * self.tile_m, self.tile_n * (1 + self.pack_b), smaller(k, self.vector + 1)
        tiles_m, tiles_n = ceil_div(gemm.m, self.tile_m), ceil_div(gemm.n, self.tile_n)
        down = ceil_div(tiles_m, ceil_div(self.block_m, self.tile_m))
        across = ceil_div(tiles_n, ceil_div(self.block_n, self.tile_n))

        def cut(blocks_down: Size, blocks_across: Size) -> tuple[Size, Size, Size]:
            """The time that such a cut takes, and its block."""
            rows = ceil_div(tiles_m, blocks_down) * self.tile_m
            columns = ceil_div(tiles_n, blocks_across) * self.tile_n
            blocks = ceil_div(gemm.m, rows) * ceil_div(gemm.n, columns) * others
            # Fetching a row of A or a column of B costs about as much as 12 or 24 uses of it.
            return ceil_div(blocks, cores) * (rows + 24) * (columns + 12), rows, columns

        best = cut(down, across)
        shared = gemm.m * gemm.n * k * others > _WORTH_A_SECOND_CORE
        # Cores form a grid. One more round of narrower blocks can spare a nearly empty last block.
        grids = [(x, cores // x) for x in range(1, cores + 1) if cores % x == 0]
        for (x, y), rounds in itertools.product(grids, (0, 1)):
            other = cut(round_up(down, x), round_up(across, y) + rounds * y)
            better = shared * (other[0] < best[0])
            best = tuple(select(better, *pair) for pair in zip(other, best, strict=True))
        block_k = round_up(ceil_div(k, ceil_div(k, self.block_k)), min(self.vector, self.block_k))
        return best[1], best[2], block_k


def _native_vector(element: Element, limits: Limits) -> int:
    floats = min(max(floor_power_of_two(limits.vector_width), 4), 16)
    return floats * 4 // element.accumulator.size
