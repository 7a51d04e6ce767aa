"""The hopper family: warpgroup multiplies (wgmma) fed by the tensor memory accelerator (TMA)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from gemmgen.codegen.gemm import Job
from gemmgen.codegen.profile import Refusal, Space, at_most, between, one_of
from gemmgen.codegen.schedule import Schedule
from gemmgen.device.limits import Limits
from gemmgen.families.hopper_launch import MAPS_BYTES, add_launch
from gemmgen.families.tensor import LINE_BYTES, SWIZZLE_BYTES, TensorProfile
from gemmgen.problem.formats import FLOAT32, FLOAT64, Element
from gemmgen.problem.shapes import Problem

_WARPGROUP = 128
_STORE_BYTES = 16 * LINE_BYTES  # A warp holds sixteen rows.
_BOOKKEEPING_BYTES = MAPS_BYTES + 256  # And two barriers for each stage.
_REGISTERS = 512  # For one work-item of each warpgroup together. They are shared out in eights.
_MOST_REGISTERS = 232
_ADDRESS_REGISTERS = 24
_COPYING_REGISTERS = 16
_SECTOR_BYTES = 32  # The least that the cache moves.
_ROWS_TO_COPY_B = 2000
_FLOPS_TO_COPY_B = 10**10


class Registers(NamedTuple):
    producer: int
    consumer: int


@dataclass(frozen=True, kw_only=True)
class Hopper(TensorProfile):
    family: ClassVar[str] = "hopper"
    rank: ClassVar[int] = 3
    shares_last_wave: ClassVar[bool] = True
    peak: ClassVar[float] = 17
    load_cost: ClassVar[float] = 1.3
    turn_latency: ClassVar[float] = 10_000
    start_latency: ClassVar[float] = 57_000

    tile_m: int = one_of(64, 128, default=64)
    block_n: int = one_of(64, 128, 192, 256, default=128)
    consumers: int = between(1, 2, default=2)
    alternate: int = between(0, 1, default=0)
    lead: int = between(0, 4, default=0)
    store_buffers: int = between(1, 4, default=2)
    a_registers: int = between(0, 1, default=0)
    raw: str = one_of("a", "ab", "none", default="none")
    producers: int = between(1, 2, default=1)

    @classmethod
    def suits(cls, problem: Problem, limits: Limits) -> bool:
        shape = problem.shape
        # Raw operands need no passes, and so pay on smaller products. With less k than this,
        # plain arithmetic rounds so seldom that the contract for "full" would have no margin.
        worth_raw = min(shape.m, shape.n) >= 32 and shape.k >= 96 and shape.flops >= 4 * 10**8
        pays = cls.pays(problem) or (problem.precision != "fma" and worth_raw)
        return limits.nvidia_sm == 90 and problem.element != FLOAT64 and pays

    @classmethod
    def space(cls, problem: Problem, limits: Limits) -> Space:
        mode = cls.mode_for(problem)
        arithmetic = cls(mode=mode).arithmetic(problem.element)
        split, exact = arithmetic.pieces > 1, arithmetic.compensated
        return {
            "mode": (mode,),
            "stages": (2, 3, 4, 5, 6, 8, 12),
            "band": (1, 2, 4, 8, 16),
            "tile_m": (64, 128),
            "block_n": (64, 128, 192, 256),
            "consumers": (1, 2),
            "alternate": (0, 1),
            "lead": (0,) if split else (0, 2, 3, 4),
            "store_buffers": (1, 2, 4),
            "a_registers": (0, 1) if split else (0,),
            "raw": ("a", "ab", "none") if exact else ("none",),
            "producers": (1, 2) if exact else (1,),
        }

    @classmethod
    def defaults(cls, problem: Problem, limits: Limits) -> Iterator[Self]:
        base, element = cls(mode=cls.mode_for(problem)), problem.element
        raw = replace(base, raw="ab", a_registers=1)
        for profile in (
            replace(base, block_n=256),
            replace(base, tile_m=128, alternate=1),
            replace(base, block_n=192),
            base,
            replace(raw, raw="a"),
            raw,
            replace(raw, block_n=64, producers=2),
            replace(raw, consumers=1),
            replace(base, block_n=64),
            replace(base, block_n=64, alternate=1),
            replace(base, consumers=1),
            replace(base, consumers=1, block_n=64),
        ):
            spare = limits.local_bytes - replace(profile, stages=2).local_bytes(element)
            stages = min(max(2 + spare // profile.stage_bytes(element), 2), 12)
            leads = profile.sharers == 2 and stages > 3 and not profile.needs_fallback(element)
            yield replace(profile, stages=stages, lead=3 if leads else 0)

    @property
    def block(self) -> tuple[int, int]:
        return self.tile_m * self.sharers, self.block_n

    @property
    def sharers(self) -> int:
        """The consumers that work on one block. Those that alternate have a block each."""
        return 1 if self.alternate else self.consumers

    @property
    def local_size(self) -> tuple[int, ...]:
        return (_WARPGROUP * self._warpgroups,)

    @property
    def raw_operands(self) -> str:
        return "" if self.raw == "none" else self.raw

    @property
    def store_bytes(self) -> int:
        return 4 * self.consumers * self.store_buffers * _STORE_BYTES

    def local_bytes(self, element: Element) -> int:
        stages = self.stages * self.stage_bytes(element)
        return SWIZZLE_BYTES + stages + self.store_bytes + _BOOKKEEPING_BYTES

    def private_bytes(self, element: Element) -> int:
        """Averaged over the work-group: the producers hold no sums."""
        return 4 * self._value_registers(element) * self.consumers // self._warpgroups

    @property
    def register_shares(self) -> Registers | None:
        """None if a lone producer and a lone consumer have all that they can use anyway."""
        if self._warpgroups == 2:
            return None
        # A producer that splits B holds a whole stage of it.
        values = self.block_n // 2 if self.raw == "ab" else _COPYING_REGISTERS
        producer = _ADDRESS_REGISTERS + values
        at_start = _REGISTERS // self._warpgroups // 8 * 8 * self._warpgroups
        consumer = (at_start - producer * self.producers) // self.consumers // 8 * 8
        return Registers(producer, min(consumer, _MOST_REGISTERS))

    @property
    def has_spare_sums(self) -> bool:
        """Whether a consumer of split float32 has room for a third set of sums."""
        return self._value_registers(FLOAT32) + self._sums <= self._value_room

    def own_refusals(self, problem: Problem, limits: Limits) -> Iterator[Refusal]:
        if limits.nvidia_sm != 90:
            found = f"sm_{limits.nvidia_sm}" if limits.nvidia_sm else "plain OpenCL"
            yield Refusal("architecture", "NVIDIA sm_90", found)
        if problem.element == FLOAT64:
            yield Refusal("dtype", "float64", "float32, as wgmma has no float64")
        registers = self._value_registers(problem.element)
        yield from at_most("private memory", registers, self._value_room, "registers")
        if self.raw_operands and not self.arithmetic(problem.element).compensated:
            yield Refusal("raw", 'float32 in mode "full"', f'{problem.element} in "{self.mode}"')
        if self.raw_operands and not self.a_registers:
            yield Refusal("raw", "a_registers=1", "0")
        if self.producers > 1 and self.raw != "ab":
            yield Refusal("producers", "raw=ab", self.raw)
        if self.alternate and self.consumers != 2:
            yield Refusal("alternation", "2 consumers", str(self.consumers))
        if self.lead:
            yield from at_most("lead", self.lead + 1, self.stages, "stages")
            if self.sharers != 2:
                yield Refusal("lead", "2 consumers that share a block", str(self.sharers))
            if self.needs_fallback(problem.element):
                yield Refusal("lead", "one product", "pieces")
        if self.a_registers and not self.needs_fallback(problem.element):
            yield Refusal("a_registers", "pieces that are used more than once", "one product")

    def simplified(self) -> Self:
        return replace(
            self,
            alternate=self.alternate if self.consumers == 2 else 0,
            lead=min(self.lead, self.stages - 1) if self.sharers == 2 else 0,
            producers=self.producers if self.raw == "ab" else 1,
            a_registers=1 if self.raw_operands else self.a_registers,
        )

    def copies_b(self, problem: Problem, pitch: int) -> bool:
        """Lines that start inside a sector cost a third of the speed, and most are B's."""
        element, k_contiguous = problem.element, problem.k_contiguous[1]
        if self.needs_fallback(element) or not self._reads(element, k_contiguous, self.block_n):
            return False
        reused = problem.shape.m >= _ROWS_TO_COPY_B and problem.flops >= _FLOPS_TO_COPY_B
        return reused and pitch % _SECTOR_BYTES > 0

    def add_launches(self, job: Job, schedule: Schedule) -> None:
        add_launch(self, job, schedule, sharing_warps=4 * self.sharers)

    @property
    def _warpgroups(self) -> int:
        return self.producers + self.consumers

    @property
    def _sums(self) -> int:
        return self.tile_m * self.block_n // _WARPGROUP

    @property
    def _value_room(self) -> int:
        shares = self.register_shares
        return (shares.consumer if shares else _MOST_REGISTERS) - _ADDRESS_REGISTERS

    def _value_registers(self, element: Element) -> int:
        pieces = self.arithmetic(element).pieces
        fragments = self.a_registers * pieces * self.tile_m // 4
        return self._sums * (2 if pieces > 1 else 1) + fragments
