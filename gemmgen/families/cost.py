"""A rough model of run time, to carry a measurement from one shape to another."""

import math
from dataclasses import replace

from gemmgen.arithmetic import ceil_div, powers_of_two, round_up
from gemmgen.device.limits import Limits
from gemmgen.families.profile import Profile
from gemmgen.problem import Problem

# All costs are in multiply-adds of one compute unit.
_STORE = 32
_PARTIAL_SUM = 40  # Written, then read back.
_BYTE = 10  # To or from main memory.
_LAUNCH = 1_000_000
# A GPU's compute unit needs about this many work-items to hide latency.
_SATURATING_ITEMS = 256
_MOST_PARTS = 512


def cost(profile: Profile, problem: Problem, limits: Limits) -> float:
    shape = problem.shape
    block_m, block_n = profile.block
    k_part = round_up(ceil_div(shape.k, profile.split_k), profile.k_step(problem.element))
    parts = ceil_div(shape.k, k_part)
    blocks = ceil_div(shape.m, block_m) * ceil_div(shape.n, block_n) * parts * shape.batch
    turns = ceil_div(blocks, limits.compute_units)
    if limits.kind == "gpu":
        items = min(_SATURATING_ITEMS, limits.work_items) // math.prod(profile.local_size)
        turns = max(turns, items)
    per_k = block_m * block_n / profile.speedup(problem.element) + profile.load_cost * (
        block_m + block_n
    )
    total = _LAUNCH + turns * (per_k * k_part + _STORE * block_m * block_n)
    total += sum(_LAUNCH + _BYTE * size / limits.compute_units for size in profile.passes(problem))
    if profile.split_k > 1:
        sums = parts * shape.batch * shape.m * shape.n
        total += _LAUNCH + _PARTIAL_SUM * sums / limits.compute_units
    return total


def useful_splits(problem: Problem) -> tuple[int, ...]:
    most = min(_MOST_PARTS, problem.shape.k // 128)
    powers = powers_of_two(1, most)
    return tuple(sorted({*powers, *(3 * power for power in powers if 3 * power <= most)}))


def ranked_splits(profile: Profile, problem: Problem, limits: Limits) -> list[Profile]:
    splits = (replace(profile, split_k=parts) for parts in useful_splits(problem))
    return sorted(splits, key=lambda split: cost(split, problem, limits))


def with_best_split(profile: Profile, problem: Problem, limits: Limits) -> Profile:
    return ranked_splits(profile, problem, limits)[0]
