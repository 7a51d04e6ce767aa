"""The mma family: warp-wide multiplies (mma.sync) fed by asynchronous copies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from gemmgen.codegen import contract
from gemmgen.codegen.gemm import Job
from gemmgen.codegen.profile import Refusal, Space, at_most, one_of
from gemmgen.codegen.schedule import Schedule
from gemmgen.device.limits import Limits
from gemmgen.families.tensor import SWIZZLE_BYTES, TensorProfile
from gemmgen.problem.formats import FLOAT64, Element
from gemmgen.problem.shapes import Problem

_WARP = 32
_ITEMS_A_LINE = 8  # Each copies 16 bytes.
_IN_FLIGHT_BYTES = 96 * 1024
_ADDRESS_REGISTERS = 24
# The chips on which the tensor cores double the float64 rate, and outrun plain float32 sixfold.
_DATA_CENTRE = (80, 90, 100)


@dataclass(frozen=True, kw_only=True)
class Mma(TensorProfile):
    family: ClassVar[str] = "mma"
    rank: ClassVar[int] = 2
    peak: ClassVar[float] = 10
    load_cost: ClassVar[float] = 1.6
    turn_latency: ClassVar[float] = 32_000
    start_latency: ClassVar[float] = 390_000

    warps_m: int = one_of(1, 2, 4, 8, default=2)
    warps_n: int = one_of(1, 2, 4, 8, default=2)
    tile_m: int = one_of(16, 32, 64, 128, default=32)
    tile_n: int = one_of(16, 32, 64, 128, default=32)
    double_k: int = one_of(4, 8, default=4)

    @classmethod
    def suits(cls, problem: Problem, limits: Limits) -> bool:
        demanding = problem.element == FLOAT64 or (
            problem.element.size == 4 and problem.precision == "full"
        )
        capable = limits.nvidia_sm in _DATA_CENTRE if demanding else limits.nvidia_sm >= 80
        return capable and cls.pays(problem)

    @classmethod
    def space(cls, problem: Problem, limits: Limits) -> Space:
        return {
            "mode": (cls.mode_for(problem),),
            "stages": (2, 3, 4, 6, 8, 12),
            "band": (1, 4, 8, 16),
            "warps_m": (1, 2, 4),
            "warps_n": (1, 2, 4, 8),
            "tile_m": (16, 32, 64),
            "tile_n": (16, 32, 64),
            "double_k": (4, 8) if problem.element == FLOAT64 and limits.nvidia_sm >= 90 else (4,),
        }

    @classmethod
    def defaults(cls, problem: Problem, limits: Limits) -> Iterator[Self]:
        for warps_m, warps_n, tile_m, tile_n in (
            (2, 4, 64, 64),
            (2, 2, 64, 64),
            (2, 4, 64, 32),
            (2, 2, 64, 32),
            (2, 2, 32, 64),
            (4, 2, 32, 32),
            (2, 2, 32, 32),
            (1, 4, 32, 16),
            (1, 4, 16, 16),
            (1, 2, 16, 16),
        ):
            profile = cls(
                mode=cls.mode_for(problem),
                warps_m=warps_m,
                warps_n=warps_n,
                tile_m=tile_m,
                tile_n=tile_n,
            )
            # Small stages need to be many, to keep enough loads in flight.
            room = min(limits.local_bytes - SWIZZLE_BYTES, _IN_FLIGHT_BYTES)
            stages = room // profile.stage_bytes(problem.element)
            yield replace(profile, stages=min(max(stages, 2), 8))

    @property
    def block(self) -> tuple[int, int]:
        return self.warps_m * self.tile_m, self.warps_n * self.tile_n

    @property
    def local_size(self) -> tuple[int, ...]:
        return (_WARP * self.warps_m * self.warps_n,)

    def instruction_k(self, element: Element) -> int:
        return self.double_k if element == FLOAT64 else 32 // self.arithmetic(element).piece.size

    def local_bytes(self, element: Element) -> int:
        return SWIZZLE_BYTES + self.stages * self.stage_bytes(element)

    def private_bytes(self, element: Element) -> int:
        arithmetic = self.arithmetic(element)
        sums = self.tile_m * self.tile_n * element.accumulator.size * (1 + arithmetic.compensated)
        step = (self.tile_m + self.tile_n) * self.instruction_k(element) * arithmetic.piece.size
        # One step's fragments are loaded while the last one's are multiplied.
        return (sums + 2 * arithmetic.pieces * step) // _WARP + 4 * _ADDRESS_REGISTERS

    def own_refusals(self, problem: Problem, limits: Limits) -> Iterator[Refusal]:
        line = self.arithmetic(problem.element).line
        if self.needs_fallback(problem.element) and min(self.block) < line:
            yield Refusal("block", f"sides of {line} for split operands", str(min(self.block)))
        least = 90 if self.double_k == 8 else 80
        if limits.nvidia_sm < least:
            found = f"sm_{limits.nvidia_sm}" if limits.nvidia_sm else "plain OpenCL"
            yield Refusal("architecture", f"NVIDIA sm_{least} or later", found)
        lines = self.local_size[0] // _ITEMS_A_LINE
        yield from at_most("copy", lines, min(self.block), "lines in the block's shorter side")

    def add_launches(self, job: Job, schedule: Schedule) -> None:
        a, b = self.tiles(job)
        tall_doubles = schedule.limits.nvidia_sm >= 90
        contract.add_group_per_block(
            schedule, job, self, "mma", element=job.element, tall_doubles=tall_doubles, a=a, b=b
        )
