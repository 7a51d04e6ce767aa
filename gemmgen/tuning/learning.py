"""Finding a driver's real limits by bisection, with kernels that ask for nothing else."""

import math
from collections.abc import Callable
from dataclasses import replace

from gemmgen.arithmetic import floor_power_of_two, powers_of_two
from gemmgen.device.architectures import KIB
from gemmgen.device.limits import Limits
from gemmgen.errors import Cause, KernelError
from gemmgen.families.blocked import MOST_USEFUL_ITEMS, Blocked

# Builds, launches and verifies a profile, or raises KernelError.
Attempt = Callable[[Blocked], None]

# A timeout, a crash or a lack of memory says nothing about a limit.
_TELLING = (Cause.BUILD, Cause.LAUNCH, Cause.WRONG)
_CANARY = Blocked(items_m=1, items_n=1, tile_m=1, tile_n=1, block_k=4, unroll_k=1, pad=0)


def learn_work_items(attempt: Attempt, limits: Limits) -> int | None:
    """The largest work-group that runs, if it is smaller than we believed."""
    most = min(limits.work_items, MOST_USEFUL_ITEMS, math.prod(limits.work_item_sizes[:2]))

    def canary(items: int) -> Blocked:
        across = max(floor_power_of_two(math.isqrt(items)), -(-items // limits.work_item_sizes[1]))
        across = min(across, floor_power_of_two(limits.work_item_sizes[0]))
        return replace(_CANARY, items_n=across, items_m=items // across)

    return _largest_that_works(attempt, powers_of_two(1, most), canary)


def learn_local_bytes(attempt: Attempt, suspect: int) -> int | None:
    """The most local memory that runs, if that is less than the `suspect` amount."""

    def canary(size: int) -> Blocked:
        # One padded row of A for each of 16 rows, and nothing else.
        pad = size // (16 * 4) - _CANARY.block_k
        return replace(_CANARY, tile_m=16, b_local=0, pad=min(pad, 4096))

    if suspect <= KIB:
        return None
    return _largest_that_works(attempt, (*powers_of_two(KIB, suspect - 1), suspect), canary)


def _largest_that_works(
    attempt: Attempt, sizes: tuple[int, ...], canary: Callable[[int], Blocked]
) -> int | None:
    """None if the largest works; or if none does, which points to a broken toolchain."""
    works, fails = -1, len(sizes)
    position = len(sizes) - 1
    while fails - works > 1:
        try:
            attempt(canary(sizes[position]))
            works = position
        except KernelError as error:
            if error.cause not in _TELLING:
                return None
            fails = position
        position = (works + fails) // 2
    return sizes[works] if 0 <= works < len(sizes) - 1 else None
