"""A rough model of run time, to carry a measurement from one shape to another."""

import math
from dataclasses import replace

from gemmgen.arithmetic import ceil_div, powers_of_two
from gemmgen.device.limits import KIB, Limits
from gemmgen.elements import Element
from gemmgen.families import last_wave
from gemmgen.families.profile import Profile
from gemmgen.problem import Problem

# All costs are in float32 multiply-adds of one compute unit; a million is about 4 µs on a GPU.
# These and the families' own are a least-squares fit to timings on an H100, good to about 12%.
_LAUNCH = 1_100_000
_ENQUEUE = 1_700_000  # The host cannot launch faster.
_STORE = 9
_BYTE = 13  # To or from main memory.
_PARTIAL_SUM = 40  # Written, then read back.
_HELP_LATENCY = 320_000
_CACHED_BYTES = 280 * KIB  # What stays in the cache, for each compute unit.
_UNCACHED_LATENCY = 2.2  # How much longer a turn waits for main memory.
_REGISTER_BYTES = 256 * KIB
_RESIDENT_ITEMS = 2048
_MOST_PARTS = 512


def cost(profile: Profile, problem: Problem, limits: Limits) -> float:
    """The slowest of arithmetic, waiting and main memory, plus each launch's own cost."""
    shape, element, units = problem.shape, problem.element, limits.compute_units
    block_m, block_n = profile.block
    step = profile.k_step(element)
    k_part = profile.k_part(shape.k, element)
    parts = ceil_div(shape.k, k_part)
    blocks = ceil_div(shape.m, block_m) * ceil_div(shape.n, block_n) * parts * shape.batch
    turns = ceil_div(blocks, units)

    per_block = _per_k(profile, element) * k_part
    arithmetic = turns * (per_block + _STORE * block_m * block_n)
    saved = 0.0
    if profile.shares_last_wave and parts == 1:
        _, remains = plan_last_wave(profile, element, blocks, shape.k, units)
        saved = (1 - remains) * per_block / arithmetic
    waiting = 0.0
    if limits.kind == "gpu":
        rounds = ceil_div(turns, _resident_groups(profile, element, limits))
        uncached = sum(problem.operand_bytes) > _CACHED_BYTES * units
        latency = profile.turn_latency * (_UNCACHED_LATENCY if uncached else 1)
        waiting = rounds * (k_part / step * latency + profile.start_latency)
    memory = _BYTE * sum(problem.operand_bytes) / units
    busy = (arithmetic**3 + waiting**3) * (1 - saved) ** 3
    total = _LAUNCH + float((busy + memory**3) ** (1 / 3))

    passes = profile.passes(problem)
    total += sum(_LAUNCH + _BYTE * size / units for size in passes)
    if profile.split_k > 1:
        total += _LAUNCH + _PARTIAL_SUM * parts * shape.batch * shape.m * shape.n / units
    launches = 1 + len(passes) + profile.leaves_parts(element, limits)
    return float((total**3 + (launches * _ENQUEUE) ** 3) ** (1 / 3))


def plan_last_wave(
    profile: Profile, element: Element, blocks: int, k: int, units: int
) -> tuple[last_wave.LastWave, float]:
    """How to share the last wave, and the fraction of its time that then remains."""
    step = profile.k_step(element)
    handover = (_HELP_LATENCY + _STORE * math.prod(profile.block)) / _per_k(profile, element) / step
    wave, turns = last_wave.quickest(blocks, units, ceil_div(k, step), handover)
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
