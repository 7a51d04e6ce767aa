"""A rough model of run time, to carry a measurement from one shape to another."""

import math
from dataclasses import replace

from gemmgen.arithmetic import ceil_div, powers_of_two
from gemmgen.codegen import last_wave
from gemmgen.codegen.profile import Profile
from gemmgen.device.limits import KIB, Limits
from gemmgen.problem.formats import Element
from gemmgen.problem.shapes import Problem

# All costs are in float32 multiply-adds of one compute unit; a million is about 4 µs on a GPU.
# These and the families' own come from timings on an H100, mostly by least squares, and are
# good to about 11%.
_LAUNCH = 1_160_000
_ENQUEUE = 1_870_000  # The host cannot launch faster.
_STORE = 12.6
_BYTE = 12  # To or from main memory.
_CACHED_BYTE = 4.4
_STRADDLING_BYTE = 4  # From the cache into a work-group, at best.
_CACHE_BYTES = 165 * KIB  # For each compute unit. Operands of this size are half cached.
_PARTIAL_SUM = 32  # Written, then read back.
_ARRIVAL_LATENCY = 390_000  # For a work-group to learn that it has the last part of its block.
_HELP_LATENCY = 320_000
_HELPERS_SUM = 9
_REGISTER_BYTES = 256 * KIB
_RESIDENT_ITEMS = 2048
_MOST_PARTS = 512


def cost(profile: Profile, problem: Problem, limits: Limits) -> float:
    """Arithmetic, waiting and memory, which partly overlap, plus each launch's own cost."""
    shape, element, units = problem.shape, problem.element, limits.compute_units
    block_m, block_n = profile.block
    step = profile.k_step(element)
    k_part = profile.k_part(shape.k, element)
    parts = ceil_div(shape.k, k_part)
    blocks = ceil_div(shape.m, block_m) * ceil_div(shape.n, block_n) * parts * shape.batch
    turns = ceil_div(blocks, units)

    per_k = _per_k(profile, element)
    if profile.straddles_cache_lines(problem):
        per_k = max(per_k, _STRADDLING_BYTE * profile.bytes_loaded(element))
    per_block = per_k * k_part
    arithmetic = turns * (per_block + _STORE * block_m * block_n * profile.k_slices)
    saved = 0.0
    if profile.shares_last_wave and parts == 1:
        _, remains = plan_last_wave(profile, element, blocks, shape.k, units)
        saved = (1 - remains) * per_block / arithmetic
    operands = sum(problem.operand_bytes) / units
    uncached = 1 - 1 / (1 + (operands / _CACHE_BYTES) ** 6)
    waiting = starving = 0.0
    if limits.kind == "gpu":
        rounds = ceil_div(turns, _resident_groups(profile, element, limits))
        waiting = rounds * (k_part / step * profile.turn_latency + profile.start_latency)
        if shape.m <= block_m or shape.n <= block_n:  # No other block brings the operand in.
            starving = uncached * rounds * k_part / step * profile.uncached_turn
    busy = math.hypot(arithmetic, waiting) * (1 - saved)
    memory = operands * (uncached * _BYTE + (1 - uncached) * _CACHED_BYTE)
    total = _LAUNCH + max(math.hypot(busy, memory), starving)

    passes = profile.passes(problem)
    total += sum(_LAUNCH + _BYTE * size / units for size in passes)
    leaves_parts = profile.leaves_parts(element, limits)
    if profile.split_k > 1:
        total += _PARTIAL_SUM * parts * shape.batch * shape.m * shape.n / units
        total += _LAUNCH if leaves_parts else _ARRIVAL_LATENCY + _STORE * parts * block_m * block_n
    on_host = (1.0 + len(passes) + leaves_parts) * _ENQUEUE
    # Nearly the larger of the two, but the other still breaks ties.
    return float((total**8 + on_host**8) ** (1 / 8))


def plan_last_wave(
    profile: Profile, element: Element, blocks: int, k: int, units: int
) -> tuple[last_wave.LastWave, float]:
    """How to share the last wave, and the fraction of its time that then remains."""
    step = profile.k_step(element)
    handover = _HELP_LATENCY + _HELPERS_SUM * math.prod(profile.block)
    in_turns = handover / _per_k(profile, element) / step
    wave, turns = last_wave.quickest(blocks, units, ceil_div(k, step), in_turns)
    return wave, turns / ceil_div(k, step)


def _per_k(profile: Profile, element: Element) -> float:
    loads = profile.load_cost * profile.bytes_loaded(element)
    return math.prod(profile.block) / profile.speedup(element) + loads


def _resident_groups(profile: Profile, element: Element, limits: Limits) -> int:
    items = math.prod(profile.local_size)
    by_registers = _REGISTER_BYTES // (items * (profile.private_bytes(element) + 128))
    by_local = limits.local_bytes // max(profile.local_bytes(element), 1)
    return max(min(by_registers, by_local, _RESIDENT_ITEMS // items, 32), 1)


def useful_splits(problem: Problem) -> tuple[int, ...]:
    most = min(_MOST_PARTS, problem.shape.k // 128)
    powers = powers_of_two(1, most)
    return tuple(sorted({*powers, *(3 * power for power in powers if 3 * power <= most)}))


def ranked_splits(profile: Profile, problem: Problem, limits: Limits) -> list[Profile]:
    splits = (replace(profile, split_k=parts) for parts in useful_splits(problem))
    return sorted(splits, key=lambda split: cost(split, problem, limits))


def with_best_split(profile: Profile, problem: Problem, limits: Limits) -> Profile:
    return ranked_splits(profile, problem, limits)[0]
