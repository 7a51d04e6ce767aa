"""Finding a driver's real limits by bisection, with kernels that strain one limit each."""

import math
from dataclasses import replace

from gemmgen.arithmetic import ceil_div, floor_power_of_two, powers_of_two
from gemmgen.device.architectures import KIB
from gemmgen.driver.worker import Worker
from gemmgen.errors import Cause, KernelError
from gemmgen.families.blocked import MOST_USEFUL_ITEMS, Blocked
from gemmgen.problem.shapes import Problem, Shape
from gemmgen.tuning.bench import Bench
from gemmgen.tuning.state import TuningState

_SMALLEST = Blocked(items_m=1, items_n=1, tile_m=1, tile_n=1, block_k=4, unroll_k=1, pad=0)
_PROBLEM = Problem(Shape(64, 64, 64))


def learn_work_items(state: TuningState) -> None:
    """Runs before any candidate is built: if the reported limit is true, it takes one kernel."""
    limits, profiles = state.catalogue.limits(Blocked.family), {}
    sizes = limits.work_item_sizes
    for items in powers_of_two(1, min(limits.work_items, MOST_USEFUL_ITEMS, math.prod(sizes[:2]))):
        across = max(floor_power_of_two(math.isqrt(items)), ceil_div(items, sizes[1]))
        across = min(across, floor_power_of_two(sizes[0]))
        profiles[items] = replace(_SMALLEST, items_n=across, items_m=items // across)
    if found := _largest_that_works(state, state.pool.workers[0], profiles):
        _tighten(state, f"work-groups of {found}", work_items=found)


def learn_local_bytes(state: TuningState, worker: Worker, suspect: int) -> None:
    """Find out whether a blocked kernel failed because it needs `suspect` bytes of local memory."""
    limit = state.catalogue.limits(Blocked.family).local_bytes
    if not max(state.pool.proven_local_bytes, KIB) < suspect <= limit:
        return
    # These kernels keep only 16 padded rows of A in local memory.
    profiles = {
        size: replace(
            _SMALLEST, tile_m=16, b_local=0, pad=min(size // 64 - _SMALLEST.block_k, 4096)
        )
        for size in (*powers_of_two(KIB, suspect - 1), suspect)
    }
    found = _largest_that_works(state, worker, profiles)
    state.pool.proven_local_bytes = found or suspect
    if found:
        _tighten(state, f"{found} bytes of local memory", local_bytes=found)


def _largest_that_works(
    state: TuningState, worker: Worker, by_size: dict[int, Blocked]
) -> int | None:
    """None if the largest size works; or if none does, which points to a broken toolchain."""
    sizes = list(by_size)
    works, fails, position = -1, len(sizes), len(sizes) - 1
    while fails - works > 1:
        try:
            state.pool.call(worker, Bench.verify, by_size[sizes[position]], _PROBLEM)
            works = position
        except KernelError as error:
            if error.cause in (Cause.TIMEOUT, Cause.CRASH, Cause.MEMORY):
                return None  # Such a failure says nothing about a limit.
            fails = position
        position = (works + fails) // 2
    return sizes[works] if 0 <= works < len(sizes) - 1 else None


def _tighten(state: TuningState, description: str, **limits: int) -> None:
    learned = replace(state.catalogue.learned(Blocked.family), **limits)
    state.writer.put_learned(state.device, Blocked.family, learned)
    state.progress.notice(f"{state.device} runs no more than {description}, less than it reports.")
