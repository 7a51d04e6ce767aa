"""The hopper family: warpgroup multiplies (wgmma) fed by the tensor memory accelerator (TMA)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from gemmgen.codegen.gemm import Gemm
from gemmgen.codegen.profile import Refusal, Space, at_most, between, one_of
from gemmgen.codegen.resources import Resources
from gemmgen.codegen.schedule import Schedule
from gemmgen.device.limits import Limits
from gemmgen.families.hopper.launch import add_launch
from gemmgen.families.hopper.tensor_maps import MAPS_BYTES, WARP_ROWS
from gemmgen.families.tensor import LINE_BYTES, TensorProfile, generation
from gemmgen.problem.formats import FLOAT32, FLOAT64, Element
from gemmgen.problem.shapes import Kind, Problem
from gemmgen.problem.strides import ALIGNMENT

_WARPGROUP = 128
_BOOKKEEPING_BYTES = MAPS_BYTES + 256  # The maps' drafts, and two barriers for each stage.
_REGISTERS = 512  # One work-item of each warpgroup has its share of these, a multiple of eight.
_MOST_REGISTERS = 232
_ADDRESS_REGISTERS = 24
_COPYING_REGISTERS = 16
_LEAST_TO_COPY_B = 2000, 10**10  # Rows and flops.


class Registers(NamedTuple):
    producer: int
    consumer: int


@dataclass(frozen=True, kw_only=True)
class Hopper(TensorProfile):
    family: ClassVar[str] = "hopper"
    instruction: ClassVar[str] = "wgmma"
    store_buffer_bytes: ClassVar[int] = WARP_ROWS * LINE_BYTES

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
    def space(cls, problem: Problem, limits: Limits) -> Space:
        mode = cls.mode_for(problem.precision)
        scheme = cls(mode=mode).scheme(problem.element)
        split, exact = scheme.pieces > 1, scheme.compensated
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
    def defaults(cls, kind: Kind, limits: Limits) -> Iterator[Self]:
        base, element = cls(mode=cls.mode_for(kind.precision)), kind.element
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
            spare = limits.local_bytes - replace(profile, stages=2).resources(element).local_bytes
            stages = min(max(2 + spare // profile.stage_bytes(element), 2), 12)
            leads = profile.sharers == 2 and stages > 3 and not profile.scheme(element).guarded
            yield replace(profile, stages=stages, lead=3 if leads else 0)

    @property
    def block(self) -> tuple[int, int]:
        return self.tile_m * self.sharers, self.block_n

    @property
    def sharers(self) -> int:
        """The consumers that work on one block. Those that alternate have a block each."""
        return 1 if self.alternate else self.consumers

    @property
    def raw_operands(self) -> str:
        return "" if self.raw == "none" else self.raw

    @property
    def store_bytes(self) -> int:
        return 4 * self.consumers * self.store_buffers * self.store_buffer_bytes

    def resources(self, element: Element, layout: str = "NN") -> Resources:
        # Averaged over the work-group: the producers hold no sums.
        private = 4 * self._value_registers(element) * self.consumers // self._warpgroups
        items, more_local = _WARPGROUP * self._warpgroups, self.store_bytes + _BOOKKEEPING_BYTES
        return self._resources(element, items, private, more_local)._replace(shares_last_wave=True)

    @property
    def register_shares(self) -> Registers | None:
        """Each work-item's registers, or None if two warpgroups leave enough for both."""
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

    def own_refusals(self, kind: Kind, limits: Limits) -> Iterator[Refusal]:
        if limits.nvidia_sm != 90:
            yield Refusal("architecture", "NVIDIA sm_90", generation(limits))
        if kind.element == FLOAT64:
            yield Refusal("dtype", "float64", "float32, as wgmma has no float64")
        registers = self._value_registers(kind.element)
        yield from at_most("private memory", registers, self._value_room, "registers")
        if self.raw_operands and not self.scheme(kind.element).compensated:
            yield Refusal("raw", 'float32 in mode "full"', f'{kind.element} in "{self.mode}"')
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
            if self.scheme(kind.element).guarded:
                yield Refusal("lead", "one product", "pieces")
        if self.a_registers and not self.scheme(kind.element).guarded:
            yield Refusal("a_registers", "pieces that are used more than once", "one product")

    def simplified(self) -> Self:
        return replace(
            self,
            alternate=self.alternate if self.consumers == 2 else 0,
            lead=min(self.lead, self.stages - 1) if self.sharers == 2 else 0,
            producers=self.producers if self.raw == "ab" else 1,
            a_registers=1 if self.raw_operands else self.a_registers,
        )

    def least_to_copy_b(self, kind: Kind) -> tuple[float, float]:
        """Lines that start inside a sector cost a third of the speed. Most loads are of B."""
        as_it_lies = self.reads("b", kind.element, kind.k_contiguous[1], aligned=True)
        if kind.alignments[1] == ALIGNMENT and as_it_lies and not self.scheme(kind.element).guarded:
            return _LEAST_TO_COPY_B
        return super().least_to_copy_b(kind)

    def add_launches(self, gemm: Gemm, schedule: Schedule) -> None:
        add_launch(self, gemm, schedule, sharing_warps=4 * self.sharers)

    @property
    def slabs(self) -> int:
        """A consumer's tile is this many slabs of 64 rows, which is what one wgmma multiplies."""
        return self.tile_m // 64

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
        pieces = self.scheme(element).pieces
        fragments = self.a_registers * pieces * self.tile_m // 4
        return self._sums * (2 if pieces > 1 else 1) + fragments
