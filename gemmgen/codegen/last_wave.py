"""Keeping compute units busy in the last wave: those with no block help those with one.

A block's helpers each take an equal share of k, and its owner the rest. All owners are then at the
same place in k, as are all helpers, and so they still find each other's operands in the cache.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gemmgen.arithmetic import ceil_div

_MOST_HELPERS = 11
# In handovers. Small gains are lost again, as helpers share less of the cache.
_MARGIN = 1.5


class LastWave(NamedTuple):
    blocks: int = 0
    helpers: int = 0  # For each block.
    share: int = 0  # A helper's turns of the main loop.


def options(blocks: int, units: int, turns: int) -> Iterator[LastWave]:
    """The ways to share, from the most helpers to the fewest."""
    left = blocks % units
    if not left:
        return
    in_a_row = ceil_div(left, units - left)
    for helpers in range(min(max((units - left) // left, 1), _MOST_HELPERS), 0, -1):
        # Handing sums over takes time too, so a helper may be better off with less.
        even = turns // (helpers + in_a_row)
        yield from (LastWave(left, helpers, share) for share in range(even, max(even - 4, 0), -1))


def duration(wave: LastWave, units: int, turns: int, handover: float) -> float:
    """In turns. `handover` is the time to write one block's sums, or to read them back."""
    in_a_row = ceil_div(wave.blocks * wave.helpers, units - wave.blocks)
    owner, helper = turns - wave.helpers * wave.share, in_a_row * (wave.share + handover)
    return max(owner, helper) + wave.helpers * handover


def quickest(blocks: int, units: int, turns: int, handover: float) -> tuple[LastWave, float]:
    timed = ((x, duration(x, units, turns, handover)) for x in options(blocks, units, turns))
    worthwhile = (entry for entry in timed if entry[1] + _MARGIN * handover < turns)
    return min(worthwhile, key=lambda entry: entry[1], default=(LastWave(), turns))
