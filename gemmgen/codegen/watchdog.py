"""Keeping launches short where a display driver resets the GPU after about two seconds."""

import math
from dataclasses import replace

from gemmgen.arithmetic import ceil_div
from gemmgen.codegen.profile import MOST_PARTS, Profile
from gemmgen.device.limits import Limits
from gemmgen.device.rates import slowdown
from gemmgen.problem.formats import Element

# Float32 multiply-adds for one compute unit in one launch: half a second at a tenth of the peak of
# the weakest GPUs, which have 40 lanes at 600 MHz. NVIDIA's sm_50 and later have 64 or 128 lanes at
# 1 GHz or more.
_WEAK_UNIT = 10**9
_NVIDIA_UNIT = 2 * 10**10
# Some drivers count a launch's work-items in 32 bits.
_MOST_ITEMS = 2**31


def blocks_in_a_launch(profile: Profile, element: Element, k: int, limits: Limits) -> int:
    most = _MOST_ITEMS // profile.local_size[0]
    if not limits.watchdog:
        return most
    turns = max(_budget(profile, element, limits) // (math.prod(profile.block) * max(k, 1)), 1)
    return min(most, turns * limits.compute_units)


def with_short_blocks(profile: Profile, element: Element, k: int, limits: Limits) -> Profile:
    """`profile`, with k split if one block alone would take too long."""
    if not limits.watchdog:
        return profile
    parts = ceil_div(math.prod(profile.block) * k, _budget(profile, element, limits))
    return replace(profile, split_k=min(max(parts, profile.split_k), MOST_PARTS))


def _budget(profile: Profile, element: Element, limits: Limits) -> int:
    unit = _NVIDIA_UNIT if limits.nvidia_sm >= 50 else _WEAK_UNIT
    # A work-group that is narrower than the hardware leaves the other lanes idle.
    return unit * min(math.prod(profile.local_size), 32) // (32 * slowdown(element, limits))
