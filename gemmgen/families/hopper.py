"""The hopper family: warpgroup multiplies (wgmma) fed by the tensor memory accelerator (TMA)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from gemmgen.device.limits import Limits
from gemmgen.elements import FLOAT64, UINT64, Element
from gemmgen.errors import Cause, KernelError
from gemmgen.families import contract
from gemmgen.families.job import ALIGNMENT, Job
from gemmgen.families.launch import Kernel, Launch, Schedule
from gemmgen.families.profile import Refusal, Space, at_most, between, one_of
from gemmgen.families.rendering import render
from gemmgen.families.tensor import LINE_BYTES, SWIZZLE_BYTES, TensorProfile
from gemmgen.problem import Problem

_WARPGROUP = 128
_STORE_BYTES = 16 * LINE_BYTES  # A warp holds sixteen rows.
_MAP_BYTES = 128
_BOOKKEEPING_BYTES = 3 * _MAP_BYTES + 256  # The tensor maps, and two barriers for each stage.
_REGISTERS = 512  # For one work-item of each warpgroup together. They are shared out in eights.
_MOST_REGISTERS = 232
_CONSUMER_ADDRESSES, _PRODUCER_ADDRESSES = 24, 40
# A tensor map reaches a batch through a 32-bit coordinate that counts ALIGNMENT bytes.
_MOST_BUFFER_BYTES = ALIGNMENT * 2**31


class Registers(NamedTuple):
    producer: int
    consumer: int


@dataclass(frozen=True, kw_only=True)
class Hopper(TensorProfile):
    family: ClassVar[str] = "hopper"
    rank: ClassVar[int] = 3
    peak: ClassVar[float] = 15
    load_cost: ClassVar[float] = 0.94
    turn_latency: ClassVar[float] = 32_000
    start_latency: ClassVar[float] = 180_000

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
        return limits.nvidia_sm == 90 and problem.element != FLOAT64 and cls.pays(problem)

    @classmethod
    def space(cls, problem: Problem, limits: Limits) -> Space:
        mode = cls.mode_for(problem)
        return {
            "mode": (mode,),
            "stages": (2, 3, 4, 5, 6, 8, 12),
            "band": (1, 2, 4, 8, 16),
            "tile_m": (64, 128),
            "block_n": (64, 128, 192, 256),
            "consumers": (1, 2),
            "alternate": (0, 1),
            "store_buffers": (1, 2, 4),
            "a_registers": (0, 1) if cls(mode=mode).needs_fallback(problem.element) else (0,),
        }

    @classmethod
    def defaults(cls, problem: Problem, limits: Limits) -> Iterator[Self]:
        base = cls(mode=cls.mode_for(problem))
        for profile in (
            replace(base, block_n=256),
            replace(base, tile_m=128, alternate=1),
            replace(base, block_n=192),
            base,
            replace(base, block_n=64),
            replace(base, consumers=1),
            replace(base, consumers=1, block_n=64),
        ):
            spare = limits.local_bytes - replace(profile, stages=2).local_bytes(problem.element)
            stages = 2 + spare // profile.stage_bytes(problem.element)
            yield replace(profile, stages=min(max(stages, 2), 12))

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
        producer = _PRODUCER_ADDRESSES + (self.block_n // 2 if self.raw == "ab" else 0)
        at_start = _REGISTERS // self._warpgroups // 8 * 8 * self._warpgroups
        consumer = (at_start - producer * self.producers) // self.consumers // 8 * 8
        return Registers(producer, min(consumer, _MOST_REGISTERS))

    def own_refusals(self, problem: Problem, limits: Limits) -> Iterator[Refusal]:
        if limits.nvidia_sm != 90:
            found = f"sm_{limits.nvidia_sm}" if limits.nvidia_sm else "plain OpenCL"
            yield Refusal("architecture", "NVIDIA sm_90", found)
        if problem.element == FLOAT64:
            yield Refusal("dtype", "float64", "float32, as wgmma has no float64")
        registers = self._value_registers(problem.element)
        share = self.register_shares.consumer if self.register_shares else _MOST_REGISTERS
        yield from at_most("private memory", registers, share - _CONSUMER_ADDRESSES, "registers")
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
        if self.a_registers and not self.needs_fallback(problem.element):
            yield Refusal("a_registers", "pieces that are used more than once", "one product")

    def simplified(self) -> Self:
        return replace(
            self,
            alternate=self.alternate if self.consumers == 2 else 0,
            lead=self.lead if self.sharers == 2 else 0,
            producers=self.producers if self.raw == "ab" else 1,
            a_registers=1 if self.raw_operands else self.a_registers,
        )

    def add_launches(self, job: Job, schedule: Schedule) -> None:
        for matrix in (job.a, job.b, job.c):
            if matrix.reach(job.batch, 1, 1)[1] * matrix.element.size >= _MOST_BUFFER_BYTES:
                raise KernelError(Cause.MEMORY, "the batch is beyond the reach of a tensor map")
        blocks = contract.block_count(job, *self.block)
        groups = min(blocks, 2 if schedule.probing else schedule.limits.compute_units)
        maps, _ = schedule.allocate(UINT64, (1,), 1, groups * 3 * _MAP_BYTES // UINT64.size)
        arguments = [
            *contract.gemm_arguments(job),
            *contract.sizes(blocks=blocks),
            *contract.matrix_arguments(
                "maps", replace(maps, batch_strides=()), job.wide, written=True, one_row=True
            ),
        ]
        a, b = self.tiles(job)
        source = render(
            "hopper/gemm",
            arguments,
            profile=replace(self, split_k=1),
            variant=contract.Variant.of(job),
            element=job.element,
            a=a,
            b=b,
        )
        kernel = Kernel("gemm_hopper", source, retarget)
        global_size = (groups * self.local_size[0],)
        schedule.launches.append(Launch(kernel, tuple(arguments), global_size, self.local_size))

    @property
    def _warpgroups(self) -> int:
        return self.producers + self.consumers

    def _value_registers(self, element: Element) -> int:
        pieces = self.arithmetic(element).pieces
        sums = self.tile_m * self.block_n // _WARPGROUP
        fragments = self.a_registers * pieces * self.tile_m // 4
        return (2 * sums if pieces > 1 else sums) + fragments


def retarget(binary: bytes) -> bytes:
    """NVIDIA's compiler targets sm_90, but its binaries are PTX text, and sm_90a loads.

    The template writes what only sm_90a knows as marked comments.
    """
    ptx, targets = re.subn(rb"(?m)^\.target sm_90\b", b".target sm_90a", binary.rstrip(b"\0"))
    # setmaxnreg takes effect only if the kernel's register count is fixed at its entry.
    ptx, kernels = re.subn(rb"(?m)^\.reqntid .*$", rb"\g<0>\n.minnctapersm 1", ptx)
    if (targets, kernels) != (1, 1):
        raise KernelError(Cause.BUILD, "the driver's binary is not PTX for sm_90", "gemm_hopper")
    return ptx.replace(b"//sm90a ", b"")
